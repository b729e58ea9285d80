"""`+`, `-` and `@` between two matrices whose patterns are known.

A rule's result has a capacity that follows from types alone, so that it is the same in every mode.
An operator outside any transformation can look at the patterns, and so keeps a Python loop such as
`a = a - 0.1 * gradient` from doubling the capacity at every step.
"""

import functools
from collections.abc import Callable

import numpy as np

from hijax_sparse._functions import matmul
from hijax_sparse._host import are_known
from hijax_sparse._type import SparseMatrix

Operator = Callable[[SparseMatrix, SparseMatrix], SparseMatrix]


def _where_known(
    better: Callable[[Operator, SparseMatrix, SparseMatrix], SparseMatrix], name: str
) -> None:
    general = getattr(SparseMatrix, name)

    @functools.wraps(general)
    def method(a: SparseMatrix, b: object) -> object:
        if isinstance(b, SparseMatrix) and are_known(a.rows, a.cols, b.rows, b.cols):
            return better(general, a, b)
        return general(a, b)

    setattr(SparseMatrix, name, method)


def _sum(general: Operator, a: SparseMatrix, b: SparseMatrix) -> SparseMatrix:
    if a.shape == b.shape and np.array_equal(a.rows, b.rows) and np.array_equal(a.cols, b.cols):
        return general(a, SparseMatrix(b.values, a.rows, a.cols, a.m, a.n))
    total = general(a, b)
    if not isinstance(total, SparseMatrix) or not are_known(total.rows):
        return total
    needed = int(np.sum(np.asarray(total.rows) < total.m, axis=-1).max(initial=0))
    return total.with_capacity(needed) if 2 * needed < total.capacity else total


_where_known(_sum, "__add__")
_where_known(_sum, "__sub__")
_where_known(lambda _, a, b: matmul(a, b), "__matmul__")
