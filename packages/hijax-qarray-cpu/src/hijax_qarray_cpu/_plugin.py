"""The hooks through which hijax finds the kernels."""

from collections.abc import Callable
from typing import Any

import hijax
import hijax_qarray
from hijax_qarray_cpu import _kernel


@hijax.hookimpl
def hijax_kernel(primitive: Any, platform: str) -> Callable[..., Any] | None:
    products = hijax_qarray.dot_q, hijax_qarray.dot_q_general
    if platform == "cpu" and isinstance(primitive, products):  # type: ignore[arg-type]
        return _kernel.for_product(primitive.dot, primitive.in_avals, primitive.out_aval)
    return None


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_qarray_cpu import _cases

    return _cases.CASES
