"""Products of entries with a dense array, and sums and lookups, on plain arrays.

`product` and `sampled_product` are each linear in either of their two arrays of numbers, and the
three transposes of a product are one another, so derivatives of any order cost only the entries.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import hijax
from hijax.typing import AxisData, Value
from hijax_sparse import _loops
from hijax_sparse._entries import accumulator, coordinates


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


def positions(shape: Sequence[int], axes: Sequence[int], rows: Array, cols: Array) -> Array:
    """Each entry's position in an array with just these axes, or that array's size for padding."""
    along, index = coordinates(rows, cols), jnp.zeros_like(rows)
    if len(shape) == 2 and len(axes) == 1:
        return along[axes[0]]
    for axis in axes:
        index = index * shape[axis] + along[axis]
    return jnp.where(rows < shape[-2], index, math.prod(shape[axis] for axis in axes)).ravel()


def summed(values: Array, targets: Array, size: int) -> Array:
    """The vector with `y[targets[e]] += values[e]`, which keeps its digits over many terms."""
    wide = values.astype(accumulator(values.dtype))
    one = jnp.ones((1, 1), wide.dtype)
    return product(wide, targets, jnp.zeros_like(targets), one, size=size)[:, 0].astype(
        values.dtype
    )


@hijax.primitive(name="sparse_spread")
def spread(x: Array, targets: Array) -> Array:
    """`x[targets]`, or zero for padding. The gradient of plain indexing would lose digits."""
    return x.at[targets].get(mode="fill", fill_value=0, wrap_negative_indices=False)


spread.defjvps(lambda dot, _, x, targets: spread(dot, targets), None)


@spread.deftranspose
def _(cotangent: Array, x: hijax.GradAccum, targets: Array) -> None:
    x.accum(summed(hijax.instantiate_zeros(cotangent), targets, x.aval.shape[0]))  # type: ignore[attr-defined]
