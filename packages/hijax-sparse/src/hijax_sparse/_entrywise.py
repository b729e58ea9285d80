"""Functions of each entry that leave zero as it is, and so need only the stored entries."""

import functools
from collections.abc import Callable, Sequence
from types import NotImplementedType

import jax
import jax.numpy as jnp
from jax import Array

import hijax
from hijax import operations as ops
from hijax_sparse._bilinear import positions, spread
from hijax_sparse._entries import (
    Entries,
    by_xla,
    coordinates,
    each_matrix,
    joined,
    kept,
    masked,
    scattered,
)
from hijax_sparse._type import (
    SparseMatrix,
    entries_of,
    have_one_pattern,
    is_array,
    is_sparse,
    matrix_of,
    slots_of,
    values_in,
)

Operand = SparseMatrix | Array


def _sampled(x: Array, pattern: SparseMatrix) -> Array:
    """The entries, at the places of `pattern`, of an array that broadcasts to its shape."""
    if jnp.size(x) == 1:
        return jnp.full_like(pattern.rows, jnp.reshape(x, ()), jnp.result_type(x))
    if not x.size:
        return jnp.zeros_like(pattern.rows, x.dtype)

    def read(x: Array, rows: Array, cols: Array) -> Array:
        if x.shape == pattern.shape or not jnp.issubdtype(x.dtype, jnp.inexact):
            # Clipping takes care of padding, and of axes of size 1.
            return x.at[coordinates(rows, cols)].get(mode="clip")
        varying = [axis for axis, size in enumerate(x.shape) if size != 1]
        return spread(x.ravel(), positions(pattern.shape, varying, rows, cols)).reshape(rows.shape)

    return by_xla(read, jax.typeof(pattern.rows), jnp.asarray(x), pattern.rows, pattern.cols)


def _broadcast(a: SparseMatrix, shape: tuple[int, ...]) -> SparseMatrix:
    if a.shape == shape:
        return a
    grow = lambda x: jnp.broadcast_to(x, (*shape[:-2], a.capacity))
    return SparseMatrix(grow(a.values), grow(a.rows), grow(a.cols), a.m, a.n)


def _union(matrices: Sequence[SparseMatrix]) -> tuple[SparseMatrix, list[Array]]:
    """A pattern with the places of them all, and the values of each at those places."""
    first, m, n = matrices[0], matrices[0].m, matrices[0].n
    if all(have_one_pattern(first, b) for b in matrices):
        return first, [b.values for b in matrices]
    pattern = SparseMatrix(*entries_of(first), m, n)
    found = [pattern.values]
    for values, rows, cols in map(entries_of, matrices[1:]):
        room, slots = pattern.capacity, slots_of(pattern, rows, cols)
        is_new = (slots == room) & (rows < m)
        extra = kept(is_new, Entries(jnp.zeros_like(rows, pattern.dtype), rows, cols), m, n)
        shared = each_matrix(functools.partial(scattered, (room,)), slots)((slots,), values)
        found = [jnp.concatenate([x, jnp.zeros_like(rows, x.dtype)], axis=-1) for x in found]
        found.append(jnp.concatenate([shared, masked(is_new, values)], axis=-1))
        old = Entries(pattern.values, pattern.rows, pattern.cols)
        pattern = SparseMatrix(*joined(old, extra), m, n)
    return pattern, found


def _intersection(
    a: SparseMatrix, b: SparseMatrix | None = None
) -> tuple[SparseMatrix, list[Array]]:
    """A pattern with the places that they share, and the values of each at those places."""
    if b is None:
        return a, [a.values]
    if have_one_pattern(a, b):
        return a, [a.values, b.values]
    if b.capacity < a.capacity:
        pattern, found = _intersection(b, a)
        return pattern, found[::-1]
    slots = slots_of(b, a.rows, a.cols)
    shared = kept(slots < b.capacity, Entries(a.values, a.rows, a.cols), a.m, a.n)
    return SparseMatrix(*shared, a.m, a.n), [a.values, values_in(b, slots)]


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
def elementwise(op: ops.Elementwise, *operands: Operand) -> SparseMatrix | NotImplementedType:
    shape = jnp.broadcast_shapes(*(jax.typeof(x).shape for x in operands))
    if not all(is_array(x) or (is_sparse(x) and x.shape[-2:] == shape[-2:]) for x in operands):
        return NotImplemented
    operands = tuple(_broadcast(x, shape) if is_sparse(x) else x for x in operands)
    matrices = [x for x in operands if is_sparse(x)]
    # As in SciPy, an entry that is not stored stays zero whatever it is multiplied or divided by.
    if op.name == "mul" or (op.name == "div" and is_array(operands[1])):
        pattern, entries = _intersection(*matrices)
    elif _keeps_zero(op, operands):
        pattern, entries = _union(matrices)
    else:
        return NotImplemented
    stored = iter(entries)
    arguments = [_sampled(x, pattern) if is_array(x) else next(stored) for x in operands]
    result = _applied(op, pattern, arguments)
    if any(have_one_pattern(result, x) for x in matrices):
        return result
    return matrix_of(Entries(result.values, result.rows, result.cols), result.m, result.n)


@hijax.overload(SparseMatrix, ops.Cast)
def cast(op: ops.Cast, a: SparseMatrix) -> SparseMatrix:
    return SparseMatrix(op(a.values), a.rows, a.cols, a.m, a.n)


@hijax.overload(SparseMatrix, ops.Scale)
def scale(op: ops.Scale, a: Operand, factor: Operand) -> SparseMatrix | NotImplementedType:
    return elementwise(ops.Elementwise("mul"), a, factor)


@hijax.overload(SparseMatrix, ops.ScaleAxis)
def scale_axis(
    op: ops.ScaleAxis, a: SparseMatrix, vector: Array
) -> SparseMatrix | NotImplementedType:
    others = [axis for axis in range(a.ndim) if axis != op.axis]
    return elementwise(ops.Elementwise("mul"), a, jnp.expand_dims(vector, others))


@hijax.overload(SparseMatrix, ops.Add)
def add(op: ops.Add, left: Operand, right: Operand) -> SparseMatrix | NotImplementedType:
    return elementwise(ops.Elementwise("add"), left, right)


@hijax.overload(SparseMatrix, ops.AddDiagonal)
def add_diagonal(op: ops.AddDiagonal, a: SparseMatrix, diagonal: Array) -> SparseMatrix:
    """The stored part of the diagonal changes in place, and the rest is appended."""
    (values, rows, cols), diagonal = entries_of(a), jnp.expand_dims(diagonal, range(a.ndim - 1))
    is_hit = (rows == cols) & (rows < a.m)
    changed = Entries(values + masked(is_hit, _sampled(diagonal, a)), rows, cols)
    is_stored = each_matrix(functools.partial(scattered, (a.n,)), rows)((rows,), is_hit)
    places = jnp.broadcast_to(jnp.arange(a.n, dtype=jnp.int32), is_stored.shape)
    rest = kept(~is_stored, Entries(diagonal[..., 0, :], places, places), a.m, a.n)
    return matrix_of(joined(changed, rest), a.m, a.n)


@hijax.overload(SparseMatrix, jax.nn.relu)
def relu(a: SparseMatrix) -> SparseMatrix:
    """On the values, it brings its own derivative at a stored zero."""
    return SparseMatrix(jax.nn.relu(a.values), a.rows, a.cols, a.m, a.n)
