"""The hooks through which hijax finds this package."""

from collections.abc import Callable
from typing import Any

import hijax
from hijax_qarray import _dot, _overloads, _quantize, _type


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {"hijax-qarray/QArray": _type.QArrayTy}


@hijax.hookimpl
def hijax_primitives() -> list[Any]:
    conversions = [_quantize.quantize_p, _quantize.cast]
    return [*conversions, _dot.dot_q, _overloads.scale, _overloads.slice_, _overloads.take]


@hijax.hookimpl
def hijax_overload(operation: Any, operand_types: tuple[Any, ...]) -> Callable[..., Any] | None:
    return _overloads.find(operation, operand_types)


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_qarray import _cases

    return _cases.CASES
