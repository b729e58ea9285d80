"""The hooks through which hijax finds this package."""

from typing import TYPE_CHECKING

import hijax
from hijax_sparse import _bilinear, _type

if TYPE_CHECKING:
    from hijax_testing import Case


@hijax.hookimpl
def hijax_types() -> dict[str, type]:
    return {"hijax-sparse/SparseMatrix": _type.SparseMatrixTy}


@hijax.hookimpl
def hijax_primitives() -> list[object]:
    return [_bilinear.product, _bilinear.sampled_product]


@hijax.hookimpl
def hijax_cases() -> "list[Case]":
    from hijax_sparse import _cases

    return _cases.CASES
