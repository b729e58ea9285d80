"""The hooks through which hijax finds this package."""

from collections.abc import Callable
from typing import Any, cast

import hijax
from hijax_qarray._array import pair, quantize, rescaling
from hijax_qarray._array import qarray as _qarray
from hijax_qarray._products import activations, convolution, dot, lookup, partitioned, ragged, taken
from hijax_qarray._products.chips import find_chip
from hijax_qarray._products.plain import plain_form
from hijax_qarray._rules import moves
from hijax_qarray._transformed import matrix

_PRODUCTS = dot.dot_q, taken.dot_q_taken, ragged.ragged_dot


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {
        "hijax-qarray/QArray": _qarray.QArrayTy,
        "hijax-qarray/Pair": pair.PairTy,
        "hijax-qarray/Transformed": matrix.TransformedTy,
    }


@hijax.hookimpl
def hijax_primitives() -> list[Any]:
    rescalings = [rescaling.cast, rescaling.scale, rescaling.with_plain_scales, activations.relabel]
    parts = [moves.slice_, lookup.take, moves.move, matrix.base_of, matrix.wrap]
    return [quantize.quantize_p, *rescalings, *_PRODUCTS, convolution.convolve, *parts]


@hijax.hookimpl(trylast=True)
def hijax_kernel(primitive: Any, platform: str) -> Callable[..., Any] | None:
    """As a kernel, this is kept out of exports, which could not call back into Python."""
    if not isinstance(primitive, cast(Any, dot.dot_q)):
        return None
    return partitioned.find(primitive.in_avals, primitive.dot, primitive.out_aval, platform)


@hijax.hookimpl(trylast=True)
def hijax_why_no_kernel(primitive: Any, platform: str) -> str | None:
    if platform == "cuda" and hijax_why_dense(primitive, platform):
        if find_chip(platform).capability is None:
            return "this GPU is not known"
        return "no plugin with kernels is loaded, such as hijax-qarray-gpu"
    is_product = any(isinstance(primitive, cast(Any, product)) for product in _PRODUCTS)
    is_missed = is_product and platform == "cpu"
    return "no plugin with kernels is loaded, such as hijax-qarray-cpu" if is_missed else None


@hijax.hookimpl
def hijax_why_dense(primitive: Any, platform: str) -> str | None:
    if isinstance(primitive, cast(Any, (quantize.quantize_p, activations.relabel))):
        return ""  # A product rounds its input with these, and core need not look inside them.
    form = plain_form(primitive, find_chip(platform))
    return None if form is None else form.why_dense


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_qarray import _cases

    return _cases.CASES
