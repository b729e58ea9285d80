"""Sparse matrices for JAX, in code that was written for arrays."""

from hijax_sparse import _entrywise, _indexing, _products  # noqa: F401  They register the rules.
from hijax_sparse._construct import from_coo, sparse
from hijax_sparse._type import SparseMatrix, SparseMatrixTy

__all__ = ["SparseMatrix", "SparseMatrixTy", "from_coo", "sparse"]
