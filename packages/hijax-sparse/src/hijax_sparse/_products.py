"""Products with a dense array, and sums along axes, which are products with ones.

Two primitives do the work. Each is linear in either of its two arrays of numbers, and the three
transposes of a product are one another, so derivatives of any order cost only the entries.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import hijax
from hijax import operations as ops
from hijax.typing import AxisData, Value
from hijax_sparse import _loops
from hijax_sparse._construct import summing_duplicates
from hijax_sparse._type import SparseMatrix, by_xla, coordinates, is_array, is_sparse


@hijax.primitive(name="sparse_product")
def product(values: Array, targets: Array, sources: Array, x: Array, *, size: int) -> Array:
    """The `size` rows with `y[targets[e]] += values[e] * x[sources[e]]`."""
    return _loops.accumulate(values, targets, sources, x, size)


@hijax.primitive(name="sampled_product")
def sampled_product(targets: Array, sources: Array, y: Array, x: Array) -> Array:
    """The entries of `y @ x.T` at `targets` and `sources`."""
    return _loops.sample(targets, sources, y, x)


product.defjvps(
    lambda dot, _, values, targets, sources, x, size: product(dot, targets, sources, x, size=size),
    None,
    None,
    lambda dot, _, values, targets, sources, x, size: product(
        values, targets, sources, dot, size=size
    ),
)
sampled_product.defjvps(
    None,
    None,
    lambda dot, _, targets, sources, y, x: sampled_product(targets, sources, dot, x),
    lambda dot, _, targets, sources, y, x: sampled_product(targets, sources, y, dot),
)


@product.deftranspose
def _(
    cotangent: Array, values: Any, targets: Array, sources: Array, x: Value, *, size: int
) -> None:
    cotangent = hijax.instantiate_zeros(cotangent)
    if isinstance(values, hijax.GradAccum):
        values.accum(sampled_product(targets, sources, cotangent, x))
    else:
        x.accum(product(values, sources, targets, cotangent, size=x.aval.shape[0]))


@sampled_product.deftranspose
def _(cotangent: Array, targets: Array, sources: Array, y: Value, x: Value) -> None:
    if not isinstance(y, hijax.GradAccum):
        targets, sources, y, x = sources, targets, x, y
    cotangent = hijax.instantiate_zeros(cotangent)
    y.accum(product(cotangent, targets, sources, x, size=y.aval.shape[0]))


@product.defbatch
def _(axis_data: AxisData, args: Sequence[Array], dims: Sequence[int | None], *, size: int) -> Any:
    values, targets, sources, x = args
    if all(dim is None for dim in dims[:3]) and axis_data.explicit_mesh_axis is None:
        # More vectors are more columns.
        x = jnp.moveaxis(x, dims[3] or 0, 1)
        columns = x.reshape(len(x), x.shape[1] * x.shape[2])
        return product(values, targets, sources, columns, size=size).reshape(size, *x.shape[1:]), 1
    return _mapped_product(*args, size=size, dims=tuple(dims)), 0


@hijax.primitive(linear=(0, 3))
def _mapped_product(*args: Array, size: int, dims: tuple[int | None, ...]) -> Array:
    return jax.vmap(functools.partial(_loops.accumulate, size=size), dims)(*args)


def _contract(
    a: SparseMatrix, op: ops.Dot, side: int, x: Array, out: hijax.ShapedArray
) -> Array | None:
    """`op` with `a` as operand `side`. Axes of `a` that `x` has no partner for are summed."""
    own, other = op.free(side, a.ndim), op.free(1 - side, x.ndim)
    kept = (*op.batch[side], *own)
    partners = (*op.batch[1 - side], *op.contracting[1 - side])
    paired = (*op.batch[side], *op.contracting[side])[: len(partners)]
    size, length = (math.prod(a.shape[axis] for axis in axes) for axes in (kept, paired))
    if {a.ndim - 2, a.ndim - 1} <= set(kept) or max(size, length) > np.iinfo(np.int32).max:
        return None
    columns, dtype = [x.shape[axis] for axis in other], _accumulator(out.dtype)

    def run(values: Array, rows: Array, cols: Array, x: Array) -> Array:
        targets, sources = (_positions(a.shape, axes, rows, cols) for axes in (kept, paired))
        x = jnp.transpose(x, (*partners, *other)).reshape(length, math.prod(columns))
        y = product(values.astype(dtype).ravel(), targets, sources, x.astype(dtype), size=size)
        y = y.reshape([*(a.shape[axis] for axis in kept), *columns]).astype(out.dtype)
        # The left operand's axes come first.
        moved = range(len(op.batch[0]), len(kept))
        return jnp.moveaxis(y, moved, range(-len(own), 0)) if side else y

    return by_xla(run, out, a.values, a.rows, a.cols, x)


def _positions(shape: Sequence[int], axes: Sequence[int], rows: Array, cols: Array) -> Array:
    """Each entry's position in an array with just these axes, or that array's size for padding."""
    along, index = coordinates(rows, cols), jnp.zeros_like(rows)
    if len(shape) == 2 and len(axes) == 1:
        return along[axes[0]]
    for axis in axes:
        index = index * shape[axis] + along[axis]
    return jnp.where(rows < shape[-2], index, math.prod(shape[axis] for axis in axes)).ravel()


def _accumulator(dtype: np.dtype) -> np.dtype:
    is_narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32 if is_narrow else np.int32 if dtype == np.bool_ else dtype)


@hijax.overload(SparseMatrix, ops.Dot)
def dot(op: ops.Dot, left: Array, right: Array) -> Array | None:
    out = op.result_type(jax.typeof(left), jax.typeof(right))
    if is_sparse(left) and is_array(right):
        return _contract(left, op, 0, right, out)
    return _contract(right, op, 1, left, out) if is_sparse(right) and is_array(left) else None


@hijax.overload(SparseMatrix, ops.Reduce)
def sum_(op: ops.Reduce, a: SparseMatrix) -> Array | SparseMatrix | None:
    if op.name != "sum":
        return None
    kept = [axis for axis in range(a.ndim) if axis not in op.axes]
    if kept[-2:] != [a.ndim - 2, a.ndim - 1]:
        one = jnp.ones((), a.dtype)
        return _contract(a, ops.Dot((op.axes, ())), 0, one, op.result_type(jax.typeof(a)))
    batch = [a.shape[axis] for axis in kept[:-2]]
    capacity = a.capacity * math.prod(a.shape[axis] for axis in op.axes)
    joined = lambda x: jnp.transpose(x, (*kept[:-2], *op.axes, x.ndim - 1)).reshape(
        *batch, capacity
    )
    return summing_duplicates(joined(a.values), joined(a.rows), joined(a.cols), a.m, a.n)
