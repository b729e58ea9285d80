"""The hooks through which hijax finds the kernels."""

from collections.abc import Callable
from typing import Any

import hijax
import hijax_qarray
from hijax.operations import Attention
from hijax_qarray.kernels import Declined
from hijax_qarray_cpu import _attention, _kernel


def _find(primitive: Any, platform: str) -> Callable[..., Any] | None:
    if platform != "cpu":
        return None
    is_one: Callable[[Any, Any], bool] = isinstance
    types = primitive.in_avals, primitive.out_aval
    if is_one(primitive, hijax_qarray.dot_q):
        return _kernel.for_product(primitive.dot, *types)
    if is_one(primitive, hijax_qarray.dot_q_taken):
        return _kernel.for_taken(primitive.dot, primitive.side, *types)
    if is_one(primitive, hijax_qarray.ragged_dot_q):
        return _kernel.for_ragged(primitive.ragged, *types)
    siblings = primitive.params.get("primitives") if "shared" in primitive.params else None
    if siblings and all(is_one(each, hijax_qarray.dot_q) for each in siblings):
        return _kernel.for_siblings(siblings, primitive.shared)
    if isinstance(operation := primitive.params.get("operation"), Attention):
        return _attention.for_attention(operation, primitive.in_avals)
    return None


@hijax.hookimpl
def hijax_kernel(primitive: Any, platform: str) -> Callable[..., Any] | None:
    try:
        return _find(primitive, platform)
    except Declined:
        return None


@hijax.hookimpl
def hijax_why_no_kernel(primitive: Any, platform: str) -> str | None:
    try:
        _find(primitive, platform)
    except Declined as reason:
        return str(reason)
    return None


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_qarray_cpu import _cases

    return _cases.CASES
