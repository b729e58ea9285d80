"""Sums, which are products with ones, and extremes, in which the zeros that are not stored count."""

import functools
import math
from types import NotImplementedType

import jax
import jax.numpy as jnp
from jax import Array

import hijax
from hijax import operations as ops
from hijax_sparse._bilinear import positions, spread, summed
from hijax_sparse._construct import summing_duplicates
from hijax_sparse._dense_products import contract
from hijax_sparse._entries import LARGEST, accumulator, by_xla, masked
from hijax_sparse._type import SparseMatrix, entries_of, matrix_of


@hijax.overload(SparseMatrix, ops.Reduce)
def sum_(op: ops.Reduce, a: SparseMatrix) -> Array | SparseMatrix | NotImplementedType:
    if op.name != "sum":
        return NotImplemented
    kept = [axis for axis in range(a.ndim) if axis not in op.axes]
    if kept[-2:] != [a.ndim - 2, a.ndim - 1]:
        one = jnp.ones((), a.dtype)
        return contract(a, ops.Dot((op.axes, ())), 0, one, op.result_type(jax.typeof(a)))
    batch = [a.shape[axis] for axis in kept[:-2]]
    capacity = a.capacity * math.prod(a.shape[axis] for axis in op.axes)
    joined = lambda x: jnp.transpose(x, (*kept[:-2], *op.axes, x.ndim - 1)).reshape(
        *batch, capacity
    )
    total = summing_duplicates(joined(a.values), joined(a.rows), joined(a.cols), a.m, a.n)
    return matrix_of(entries_of(total), a.m, a.n)


@hijax.overload(SparseMatrix, ops.Reduce)
def extreme(op: ops.Reduce, a: SparseMatrix) -> Array | NotImplementedType:
    name = {"max": "max", "any": "max", "min": "min", "all": "min"}.get(op.name)
    kept = [axis for axis in range(a.ndim) if axis not in op.axes]
    out, length = op.result_type(jax.typeof(a)), math.prod(a.shape[axis] for axis in op.axes)
    if name is None or jnp.issubdtype(a.dtype, jnp.complexfloating):
        return NotImplemented
    if kept[-2:] == [a.ndim - 2, a.ndim - 1] or out.size > LARGEST:
        return NotImplemented
    if not out.size or not length:
        return op(jnp.zeros(a.shape, a.dtype))

    def run(values: Array, rows: Array, cols: Array) -> Array:
        targets = positions(a.shape, kept, rows, cols)
        return _extremes(name, out.size, length, values.ravel(), targets).reshape(out.shape)

    return by_xla(run, out, *entries_of(a))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _extremes(name: str, size: int, length: int, values: Array, targets: Array) -> Array:
    """The "max" or "min" of each of `size` lines, which have `length` places each."""
    start = jnp.zeros(size, values.dtype)
    # Zero takes part in every line but a full one, where any of its own entries may stand in for it.
    if length <= values.size and not (name == "max" and values.dtype == bool):
        is_full = _counts(targets, size) == length
        own = lambda: masked(is_full, start.at[targets].set(values, mode="drop"))
        start = jax.lax.cond(is_full.any(), own, lambda: masked(is_full, start))
    return getattr(start.at[targets], name)(values, mode="drop", wrap_negative_indices=False)


def _counts(targets: Array, size: int) -> Array:
    return summed(jnp.ones_like(targets), targets, size)


@_extremes.defjvp
def _(
    name: str, size: int, length: int, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # As for an array, places that tie share the derivative. Those that are not stored tie at zero.
    values, targets = primals
    best = _extremes(name, size, length, values, targets)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return best, jnp.zeros(size, jax.dtypes.float0)
    is_tied, dtype = values == spread(best, targets), accumulator(values.dtype)
    ties = summed(is_tied.astype(jnp.int32), targets, size).astype(dtype)
    ties += masked(best == 0, float(length) - _counts(targets, size).astype(dtype))
    total = summed(masked(is_tied, tangents[0]).astype(dtype), targets, size)
    return best, (total / ties).astype(values.dtype)
