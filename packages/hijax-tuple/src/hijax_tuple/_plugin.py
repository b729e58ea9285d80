"""The hooks through which hijax finds this package."""

from typing import Any

import hijax
from hijax_tuple import _value


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {"hijax-tuple/HiTup": _value.TupTy}


@hijax.hookimpl
def hijax_primitives() -> list[Any]:
    return [_value.make_p, _value.get_p, _value.add_at_p]


@hijax.hookimpl
def hijax_cases() -> list[Any]:
    from hijax_tuple import _cases

    return _cases.CASES
