"""The hooks through which hijax finds this package."""

from collections.abc import Callable
from typing import Any, cast

import hijax
from hijax_qarray import (
    _activations,
    _convolution,
    _dot,
    _moves,
    _overloads,
    _pair,
    _quantize,
    _ragged,
    _rescale,
    _taken,
    _transformed,
    _type,
)

_PRODUCTS = _dot.dot_q, _dot.dot_q_general, _taken.dot_q_taken, _ragged.ragged_dot


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {
        "hijax-qarray/QArray": _type.QArrayTy,
        "hijax-qarray/Pair": _pair.PairTy,
        "hijax-qarray/Transformed": _transformed.TransformedTy,
    }


@hijax.hookimpl
def hijax_primitives() -> list[Any]:
    rescalings = [_rescale.cast, _rescale.scale, _rescale.with_plain_scales, _activations.relabel]
    parts = [_moves.slice_, _moves.take, _moves.move, _transformed.base_of, _transformed.wrap]
    return [_quantize.quantize_p, *rescalings, *_PRODUCTS, _convolution.convolve, *parts]


@hijax.hookimpl
def hijax_overload(operation: Any, operand_types: tuple[Any, ...]) -> Callable[..., Any] | None:
    return _overloads.find_cast(operation, operand_types[0])


@hijax.hookimpl(trylast=True)
def hijax_why_no_kernel(primitive: Any, platform: str) -> str | None:
    is_product = any(isinstance(primitive, cast(Any, product)) for product in _PRODUCTS)
    is_missed = is_product and platform == "cpu"
    return "no plugin with kernels is loaded, such as hijax-qarray-cpu" if is_missed else None


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_qarray import _cases

    return _cases.CASES
