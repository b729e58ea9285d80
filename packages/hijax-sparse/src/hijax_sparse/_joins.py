"""Matrices that are put together from others: joins, borders and Kronecker products."""

import itertools
from types import NotImplementedType

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import hijax
from hijax import operations as ops
from hijax_sparse._entries import (
    LARGEST,
    Entries,
    check_capacity,
    every_entry,
    joined,
    kept,
    resized,
)
from hijax_sparse._type import SparseMatrix, entries_of, is_array, is_sparse, matrix_of

Operand = SparseMatrix | Array


def are_blocks(*operands: Operand) -> bool:
    """Whether each is sparse or an array, and is not split across devices."""
    is_split = lambda x: any(jax.typeof(x).sharding.spec.partitions)
    return all((is_sparse(x) or is_array(x)) and not is_split(x) for x in operands)


def stored(x: Operand) -> Entries:
    return entries_of(x) if is_sparse(x) else every_entry(jnp.asarray(x))


def placed(x: Operand, row: Array | int, col: Array | int, m: int, n: int) -> Entries:
    """The entries of `x`, with its corner at this place of an `m` x `n` matrix."""
    values, rows, cols = stored(x)
    is_entry = rows < x.shape[-2]
    return Entries(values, jnp.where(is_entry, rows + row, m), jnp.where(is_entry, cols + col, n))


@hijax.overload(SparseMatrix, ops.Concatenate)
def concatenate(op: ops.Concatenate, *operands: Operand) -> SparseMatrix | NotImplementedType:
    *batch, m, n = op.result_type(*map(jax.typeof, operands)).shape
    if not are_blocks(*operands) or max(m, n) > LARGEST:
        return NotImplemented
    if op.axis < len(batch):
        matrices = [x for x in operands if is_sparse(x)]
        if len(matrices) < len(operands):
            return NotImplemented
        # Core has joined stacks of one capacity already.
        capacity = max(x.capacity for x in matrices)
        fields = zip(*(resized(entries_of(x), m, n, capacity) for x in matrices))
        return matrix_of(Entries(*(lax.concatenate(xs, op.axis) for xs in fields)), m, n)
    starts = itertools.accumulate((x.shape[op.axis] for x in operands), initial=0)
    corners = [(start, 0) if op.axis == len(batch) else (0, start) for start in starts]
    values, *places = joined(*(placed(x, *at, m, n) for x, at in zip(operands, corners)))
    # XLA would fuse joins of joins into one loop that branches at every entry.
    return matrix_of(Entries(values, *lax.optimization_barrier(places)), m, n)


@hijax.overload(SparseMatrix, ops.Pad)
def pad(op: ops.Pad, a: Operand, fill: Operand) -> SparseMatrix | NotImplementedType:
    *batch, m, n = op.result_type(jax.typeof(a), jax.typeof(fill)).shape
    widens_batch = any(any(widths[: len(batch)]) for widths in (op.low, op.high, op.interior))
    if not is_sparse(a) or isinstance(fill, jax.core.Tracer) or np.asarray(fill) != 0:
        return NotImplemented
    if widens_batch or max(m, n) > LARGEST:
        return NotImplemented
    values, *places = entries_of(a)
    rows, cols = (op.low[k] + (op.interior[k] + 1) * index for k, index in zip((-2, -1), places))
    inside = (places[0] < a.m) & (rows >= 0) & (rows < m) & (cols >= 0) & (cols < n)
    return matrix_of(kept(inside, Entries(values, rows, cols), m, n), m, n)


@hijax.overload(SparseMatrix, jnp.kron)
def kron(a: Operand, b: Operand) -> SparseMatrix | NotImplementedType:
    if not are_blocks(a, b) or (a.ndim, b.ndim) != (2, 2):
        return NotImplemented
    (m, n), (p, q), dtype = a.shape, b.shape, jnp.result_type(a.dtype, b.dtype)
    if max(m * p, n * q) > LARGEST:
        return NotImplemented
    outer = Entries(*(x[:, None] for x in stored(a)))
    inner = Entries(*(x[None, :] for x in stored(b)))
    check_capacity(outer.rows.size * inner.rows.size, "This Kronecker product")
    values = outer.values.astype(dtype) * inner.values.astype(dtype)
    pairs = Entries(values, outer.rows * p + inner.rows, outer.cols * q + inner.cols)
    pairs = kept((outer.rows < m) & (inner.rows < p), pairs, m * p, n * q)
    return matrix_of(Entries(*(x.ravel() for x in pairs)), m * p, n * q)
