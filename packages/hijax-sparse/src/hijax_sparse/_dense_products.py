"""Products with a dense array."""

import math
from types import NotImplementedType

import jax
import jax.numpy as jnp
from jax import Array

import hijax
from hijax import operations as ops
from hijax_sparse._bilinear import positions, product
from hijax_sparse._entries import LARGEST, accumulator, by_xla
from hijax_sparse._type import SparseMatrix, is_array, is_sparse


def contract(
    a: SparseMatrix, op: ops.Dot, side: int, x: Array, out: hijax.ShapedArray
) -> Array | NotImplementedType:
    """`op` with `a` as operand `side`. Axes of `a` that `x` has no partner for are summed."""
    own, other = op.free(side, a.ndim), op.free(1 - side, x.ndim)
    kept = (*op.batch[side], *own)
    partners = (*op.batch[1 - side], *op.contracting[1 - side])
    paired = (*op.batch[side], *op.contracting[side])[: len(partners)]
    size, length = (math.prod(a.shape[axis] for axis in axes) for axes in (kept, paired))
    if {a.ndim - 2, a.ndim - 1} <= set(kept) or max(size, length) > LARGEST:
        return NotImplemented
    columns, dtype = [x.shape[axis] for axis in other], accumulator(out.dtype)

    def run(values: Array, rows: Array, cols: Array, x: Array) -> Array:
        targets, sources = (positions(a.shape, axes, rows, cols) for axes in (kept, paired))
        x = jnp.transpose(x, (*partners, *other)).reshape(length, math.prod(columns))
        y = product(values.astype(dtype).ravel(), targets, sources, x.astype(dtype), size=size)
        y = y.reshape([*(a.shape[axis] for axis in kept), *columns]).astype(out.dtype)
        # The left operand's axes come first.
        moved = range(len(op.batch[0]), len(kept))
        return jnp.moveaxis(y, moved, range(-len(own), 0)) if side else y

    return by_xla(run, out, a.values, a.rows, a.cols, x)


@hijax.overload(SparseMatrix, ops.Dot)
def dot(op: ops.Dot, left: Array, right: Array) -> Array | NotImplementedType:
    out = op.result_type(jax.typeof(left), jax.typeof(right))
    if is_sparse(left) and is_array(right):
        return contract(left, op, 0, right, out)
    return (
        contract(right, op, 1, left, out) if is_sparse(right) and is_array(left) else NotImplemented
    )
