"""The hooks through which hijax finds this package."""

from typing import TYPE_CHECKING

import hijax
from hijax_masked._array import MaskedArrayTy

if TYPE_CHECKING:
    from hijax_testing import Case


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {"hijax-masked/MaskedArray": MaskedArrayTy}


@hijax.hookimpl
def hijax_cases() -> "list[Case]":
    from hijax_masked import _cases

    return _cases.CASES
