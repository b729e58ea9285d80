"""Sparse matrices for JAX, in code that was written for arrays."""

from hijax_sparse import (  # noqa: F401  They register the rules.
    _entrywise,
    _indexing,
    _joins,
    _matmul,
    _operators,
    _products,
    _reductions,
    _solving,
    _writes,
)
from hijax_sparse._construct import from_coo, sparse
from hijax_sparse._functions import (
    block_array,
    block_diag,
    diags,
    eye,
    hstack,
    kron,
    matmul,
    spsolve,
    vstack,
)
from hijax_sparse._type import SparseMatrix, SparseMatrixTy

__all__ = [
    "SparseMatrix",
    "SparseMatrixTy",
    "block_array",
    "block_diag",
    "diags",
    "eye",
    "from_coo",
    "hstack",
    "kron",
    "matmul",
    "sparse",
    "spsolve",
    "vstack",
]
