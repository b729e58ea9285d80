"""The hooks through which hijax finds this package."""

from collections.abc import Callable
from typing import Any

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
    _transformed,
    _type,
)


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
    products = [_dot.dot_q, _dot.dot_q_general, _ragged.ragged_dot, _convolution.convolve]
    parts = [_moves.slice_, _moves.take, _moves.move, _transformed.base_of, _transformed.wrap]
    return [_quantize.quantize_p, *rescalings, *products, *parts]


@hijax.hookimpl
def hijax_overload(operation: Any, operand_types: tuple[Any, ...]) -> Callable[..., Any] | None:
    return _overloads.find_cast(operation, operand_types[0])


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_qarray import _cases

    return _cases.CASES
