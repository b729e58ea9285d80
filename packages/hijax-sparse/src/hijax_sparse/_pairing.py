"""The product of two sparse matrices and its derivatives, in NumPy and SciPy.

Which entries meet depends on the patterns, so the work has no size that XLA could know. Every
function here takes stacks. `sizes` is (m, k, n), for an m x k matrix times a k x n one.
"""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NoReturn

import numpy as np

from hijax_sparse import _host
from hijax_sparse._entries import LARGEST

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Sizes = tuple[int, int, int]
Arrays = Sequence[np.ndarray]

# How many pairs of entries a derivative lists at a time.
BLOCK = 1 << 21


def multiply(sizes: Sizes, least: int, most: int, *fields: np.ndarray) -> Arrays:
    """The values, rows and columns of the product, from those of the operands.

    It gets the slots that it needs, but `least` or more. To need more than `most` is an error.
    """
    (m, k, n), batch, dtype = sizes, fields[0].shape[:-1], fields[0].dtype
    products = []
    for at in np.ndindex(batch):
        a, b = (
            _host.csr(values[at].astype(_host.wide(dtype)), rows[at], cols[at], shape)
            for (values, rows, cols), shape in ((fields[:3], (m, k)), (fields[3:], (k, n)))
        )
        products.append(_multiply_one(a, b, most))
    room = (*batch, max([least, *(c.nnz for c in products)]))
    values, rows, cols = np.zeros(room, dtype), np.empty(room, np.int32), np.empty(room, np.int32)
    for at, c in zip(np.ndindex(batch), products):
        values[at][: c.nnz], cols[at][: c.nnz] = c.data, c.indices
        rows[at][: c.nnz] = np.repeat(np.arange(m, dtype=np.int32), np.diff(c.indptr))
        rows[at][c.nnz :], cols[at][c.nnz :] = m, n
    return values, rows, cols


def _multiply_one(a: "csr_array", b: "csr_array", most: int) -> "csr_array":
    # A column of `a` times its row of `b` is a full block. One hub would otherwise exhaust memory.
    blocks = np.bincount(a.indices, minlength=a.shape[1]) * np.diff(b.indptr)
    if (largest := blocks.max(initial=0)) > most:
        _refuse(f"at least {largest:,}", most)
    # SciPy leaves out a sum that comes to zero, but that has a derivative, and so needs its place.
    places = lambda x: type(x)((np.ones(x.nnz, bool), x.indices, x.indptr), shape=x.shape)
    with ThreadPoolExecutor(1) as beside:
        pending = beside.submit(lambda: places(a) @ places(b))
        c, pattern = a @ b, pending.result()
    if pattern.nnz > most:
        _refuse(f"{pattern.nnz:,}", most)
    if c.nnz == pattern.nnz:
        return c
    c.sort_indices()
    pattern.data = c[pattern.tocoo().coords]
    return pattern


def _refuse(needed: str, most: int) -> NoReturn:
    remedy = (
        ""
        if most == LARGEST
        else "give it more with `hijax_sparse.matmul(a, b, capacity=...)`, or "
    )
    raise ValueError(
        f"The product of two sparse matrices has {needed} entries, but room for only {most:,}. You "
        f"can {remedy}multiply by one matrix at a time, as in `a @ (b @ x)`."
    )


def derivative(sizes: Sizes, wanted: int, *fields: np.ndarray) -> np.ndarray:
    """The derivative of `sum(a[i, k] * b[k, j] * c[i, j])` by the entries of one of the three.

    `wanted` is its number. `fields` are the values of the other two, then the rows and the columns
    of each of the three. With `wanted=2` the result is `a @ b`, at the places of `c`.
    """
    first, second, *places = fields
    total = np.zeros(places[2 * wanted].shape, _host.wide(first.dtype))
    for at in np.ndindex(total.shape[:-1]):
        for slots in _meetings(sizes, [index[at] for index in places]):
            targets = slots.pop(wanted)
            terms = first[at][slots[0]].astype(total.dtype) * second[at][slots[1]]
            np.add.at(total[at], targets, terms)
    return total.astype(first.dtype)


def _meetings(sizes: Sizes, places: Arrays) -> Iterator[list[np.ndarray]]:
    """In blocks, the slots in `a`, `b` and `c` of every term `a[i, k] * b[k, j] * c[i, j]`."""
    (m, k, n), (a_rows, a_cols, b_rows, b_cols, c_rows, c_cols) = sizes, places
    b = _host.csr(np.arange(len(b_rows)), b_rows, b_cols, (k, n))
    c = _host.csr(np.arange(len(c_rows)), c_rows, c_cols, (m, n))
    in_a = np.flatnonzero(a_rows < m)
    starts, counts = b.indptr[a_cols[in_a]], np.diff(b.indptr)[a_cols[in_a]]
    ends = np.cumsum(counts)
    cuts = np.searchsorted(ends, np.arange(0, counts.sum(), BLOCK), side="right")
    for low, high in itertools.pairwise([*np.unique(cuts), len(in_a)]):
        each, before = counts[low:high], ends[low:high] - counts[low:high]
        of_a = np.repeat(in_a[low:high], each)
        of_b = np.arange(before[0], ends[high - 1]) + np.repeat(starts[low:high] - before, each)
        yield [of_a, b.data[of_b], c[a_rows[of_a], b.indices[of_b]]]
