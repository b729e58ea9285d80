"""Functions of each entry that leave zero as it is, and so need only the stored entries."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import hijax
from hijax import operations as ops
from hijax_sparse._type import (
    SparseMatrix,
    by_xla,
    coordinates,
    distinct,
    each_matrix,
    is_array,
    is_sparse,
    keeping,
    masked,
    scattered,
    slots_of,
    values_in,
)

Operand = Any  # A SparseMatrix or an array.


def _sampled(x: Array, pattern: SparseMatrix) -> Array:
    """The entries, at the places of `pattern`, of an array that broadcasts to its shape."""
    if not jnp.ndim(x):
        return jnp.full_like(pattern.rows, x, jnp.result_type(x))
    if not x.size:
        return jnp.zeros_like(pattern.rows, x.dtype)
    # Clipping takes care of padding, and of axes of size 1.
    read = lambda x, rows, cols: x.at[coordinates(rows, cols)].get(mode="clip")
    return by_xla(read, jax.typeof(pattern.rows), jnp.asarray(x), pattern.rows, pattern.cols)


def _broadcast(a: SparseMatrix, shape: Sequence[int]) -> SparseMatrix:
    grow = lambda x: jnp.broadcast_to(x, (*shape[:-2], a.capacity))
    return SparseMatrix(grow(a.values), grow(a.rows), grow(a.cols), a.m, a.n)


def _joined(a: SparseMatrix, b: SparseMatrix) -> SparseMatrix:
    fields = zip((a.values, a.rows, a.cols), (b.values, b.rows, b.cols))
    values, rows, cols = (jnp.concatenate(pair, axis=-1) for pair in fields)
    return SparseMatrix(values, rows, cols, a.m, a.n)


def _union(matrices: Sequence[SparseMatrix]) -> tuple[SparseMatrix, list[Array]]:
    """A pattern with the places of them all, and the values of each at those places."""
    matrices = list(map(distinct, matrices))
    pattern, found = matrices[0], [matrices[0].values]
    for b in matrices[1:]:
        room, slots = pattern.capacity, slots_of(pattern, b.rows, b.cols)
        is_new = (slots == room) & (b.rows < b.m)
        extra = keeping(is_new, jnp.zeros_like(b.rows, pattern.dtype), b.rows, b.cols, b.m, b.n)
        shared = each_matrix(functools.partial(scattered, (room,)), slots)((slots,), b.values)
        found = [jnp.concatenate([x, jnp.zeros_like(b.rows, x.dtype)], axis=-1) for x in found]
        found.append(jnp.concatenate([shared, masked(is_new, b.values)], axis=-1))
        pattern = _joined(pattern, extra)
    return pattern, found


def _intersection(
    a: SparseMatrix, b: SparseMatrix | None = None
) -> tuple[SparseMatrix, list[Array]]:
    """A pattern with the places that they share, and the values of each at those places."""
    if b is None:
        return a, [a.values]
    if b.capacity < a.capacity:
        pattern, found = _intersection(b, a)
        return pattern, found[::-1]
    slots = slots_of(b, a.rows, a.cols)
    pattern = keeping(slots < b.capacity, a.values, a.rows, a.cols, a.m, a.n)
    return pattern, [a.values, values_in(b, slots)]


def _keeps_zero(op: Callable[..., Array], operands: Sequence[Operand]) -> bool:
    """Whether the result is sure to be zero where all the sparse operands are."""
    if isinstance(op, ops.Where):
        chosen = operands[2:] if is_sparse(operands[0]) else operands[1:]
        return all(_keeps_zero(jnp.asarray, [x]) for x in chosen)
    if any(is_array(x) and (isinstance(x, jax.core.Tracer) or jnp.size(x) != 1) for x in operands):
        return False
    with jax.core.eval_context():
        zeros = [jnp.zeros((), x.dtype) if is_sparse(x) else jnp.reshape(x, ()) for x in operands]
        return not op(*zeros)


def _applied(op: ops.Operation, pattern: SparseMatrix, entries: Sequence[Array]) -> SparseMatrix:
    # Masking the operands keeps a NaN in the derivative at padding, as of `sqrt`, from spreading.
    is_entry = pattern.rows < pattern.m
    values = masked(is_entry, op(*(masked(is_entry, x) for x in entries)))
    return SparseMatrix(values, pattern.rows, pattern.cols, pattern.m, pattern.n)


@hijax.overload(SparseMatrix, ops.Elementwise)
def elementwise(op: ops.Elementwise, *operands: Operand) -> SparseMatrix | None:
    shape = jnp.broadcast_shapes(*(jax.typeof(x).shape for x in operands))
    if not all(is_array(x) or (is_sparse(x) and x.shape[-2:] == shape[-2:]) for x in operands):
        return None
    operands = tuple(x if is_array(x) else _broadcast(x, shape) for x in operands)
    matrices = [x for x in operands if is_sparse(x)]
    # As in SciPy, an entry that is not stored stays zero whatever it is multiplied or divided by.
    if op.name == "mul" or (op.name == "div" and is_array(operands[1])):
        pattern, entries = _intersection(*matrices)
    elif _keeps_zero(op, operands):
        pattern, entries = _union(matrices)
    else:
        return None
    stored = iter(entries)
    return _applied(
        op, pattern, [_sampled(x, pattern) if is_array(x) else next(stored) for x in operands]
    )


@hijax.overload(SparseMatrix, ops.Cast)
def cast(op: ops.Cast, a: SparseMatrix) -> SparseMatrix:
    return SparseMatrix(op(a.values), a.rows, a.cols, a.m, a.n)


@hijax.overload(SparseMatrix, ops.Scale)
def scale(op: ops.Scale, a: Operand, factor: Operand) -> SparseMatrix | None:
    return elementwise(ops.Elementwise("mul"), a, factor)


@hijax.overload(SparseMatrix, ops.ScaleAxis)
def scale_axis(op: ops.ScaleAxis, a: SparseMatrix, vector: Array) -> SparseMatrix | None:
    others = [axis for axis in range(a.ndim) if axis != op.axis]
    return elementwise(ops.Elementwise("mul"), a, jnp.expand_dims(vector, others))


@hijax.overload(SparseMatrix, ops.Add)
def add(op: ops.Add, left: Operand, right: Operand) -> SparseMatrix | None:
    return elementwise(ops.Elementwise("add"), left, right)


@hijax.overload(SparseMatrix, ops.AddDiagonal)
def add_diagonal(op: ops.AddDiagonal, a: SparseMatrix, diagonal: Array) -> SparseMatrix:
    """The stored part of the diagonal changes in place, and the rest is appended."""
    a, diagonal = distinct(a), jnp.expand_dims(diagonal, range(a.ndim - 1))
    is_hit = (a.rows == a.cols) & (a.rows < a.m)
    values = a.values + masked(is_hit, _sampled(diagonal, a))
    changed = SparseMatrix(values, a.rows, a.cols, a.m, a.n)
    is_stored = each_matrix(functools.partial(scattered, (a.n,)), a.rows)((a.rows,), is_hit)
    places = jnp.broadcast_to(jnp.arange(a.n, dtype=jnp.int32), is_stored.shape)
    return _joined(changed, keeping(~is_stored, diagonal[..., 0, :], places, places, a.m, a.n))
