"""Transposing a matrix, and reading parts of it. Core moves batch axes itself."""

import functools
from types import NotImplementedType

import jax
import jax.numpy as jnp
from jax import Array

import hijax
from hijax import operations as ops
from hijax_sparse._entries import Entries, by_xla, each_matrix, kept, scattered
from hijax_sparse._type import SparseMatrix, entries_at, entries_of, matrix_of


@hijax.overload(SparseMatrix, ops.Transpose)
def transpose(op: ops.Transpose, a: SparseMatrix) -> SparseMatrix | NotImplementedType:
    if op.permutation[-2:] != (a.ndim - 1, a.ndim - 2):
        return NotImplemented
    moved = lambda x: jnp.transpose(x, (*op.permutation[:-2], a.ndim - 2))
    return SparseMatrix(moved(a.values), moved(a.cols), moved(a.rows), a.n, a.m)


@hijax.overload(SparseMatrix, ops.Slice)
def slice_(op: ops.Slice, a: SparseMatrix) -> SparseMatrix:
    *batch, down, across = map(slice, op.start, op.stop, op.step)
    values, rows, cols = (x[tuple(batch)] for x in entries_of(a))

    def within(index: Array, cut: slice) -> tuple[Array, Array, int]:
        position, rest = jnp.divmod(index - cut.start, cut.step)
        size = len(range(cut.start, cut.stop, cut.step))
        return (position >= 0) & (position < size) & (rest == 0), position, size

    (in_rows, rows, m), (in_cols, cols, n) = within(rows, down), within(cols, across)
    return matrix_of(kept(in_rows & in_cols, Entries(values, rows, cols), m, n), m, n)


@hijax.overload(SparseMatrix, ops.Reverse)
def reverse(op: ops.Reverse, a: SparseMatrix) -> SparseMatrix:
    batch = [axis for axis in op.axes if axis < a.ndim - 2]
    values, rows, cols = (jnp.flip(x, batch) for x in entries_of(a))
    down = a.m - 1 - rows if a.ndim - 2 in op.axes else rows
    across = a.n - 1 - cols if a.ndim - 1 in op.axes else cols
    return SparseMatrix(*kept(rows < a.m, Entries(values, down, across), a.m, a.n), a.m, a.n)


@hijax.overload(SparseMatrix, ops.Take)
def take(op: ops.Take, a: SparseMatrix, indices: Array) -> Array | NotImplementedType:
    """Rows or columns as an array, since how many entries they have is not known in advance."""
    if op.axis < a.ndim - 2:
        return NotImplemented
    axis, count = op.axis - (a.ndim - 2), len(indices)

    def run(indices: Array, *fields: Array) -> Array:
        # A row that is asked for several times is filled in once, and then copied.
        numbers = jnp.arange(count, dtype=jnp.int32)
        slots = jnp.full(a.shape[op.axis] + 1, count, jnp.int32).at[indices].min(numbers)

        def one(values: Array, *places: Array) -> Array:
            shape = count, a.shape[-1 - axis]
            found = scattered(shape, (slots[places[axis]], places[1 - axis]), values)
            return jnp.moveaxis(found[slots[indices]], 0, axis)

        return each_matrix(one, a.rows)(*fields)

    out = op.result_type(jax.typeof(a), jax.typeof(indices))
    return by_xla(run, out, indices, a.values, a.rows, a.cols)


@hijax.overload(SparseMatrix, ops.Gather)
def gather(op: ops.Gather, a: SparseMatrix, *indices: Array) -> Array | NotImplementedType:
    if sorted(op.axes) != [a.ndim - 2, a.ndim - 1]:
        return NotImplemented
    rows, cols = (
        jnp.broadcast_to(index.astype(jnp.int32), (*a.shape[:-2], len(index)))
        for index in (indices if op.axes[0] < op.axes[1] else indices[::-1])
    )
    return jnp.moveaxis(entries_at(a, rows, cols), -1, 0)


_diagonals = functools.partial(jnp.diagonal, axis1=-2, axis2=-1)
_traces = functools.partial(jnp.trace, axis1=-2, axis2=-1)


@hijax.overload(SparseMatrix, _diagonals)
def diagonals(a: SparseMatrix) -> Array:
    size = min(a.m, a.n)

    def one(values: Array, rows: Array, cols: Array) -> Array:
        return scattered((size,), (jnp.where(rows == cols, rows, size),), values)

    return each_matrix(one, a.rows)(a.values, a.rows, a.cols)


@hijax.overload(SparseMatrix, (jnp.diag, jnp.diagonal))
def diagonal(a: SparseMatrix) -> Array | NotImplementedType:
    return diagonals(a) if a.ndim == 2 else NotImplemented


@hijax.overload(SparseMatrix, _traces)
def traces(a: SparseMatrix) -> Array:
    return diagonals(a).sum(axis=-1)


@hijax.overload(SparseMatrix, jnp.trace)
def trace(a: SparseMatrix) -> Array | NotImplementedType:
    return traces(a) if a.ndim == 2 else NotImplemented
