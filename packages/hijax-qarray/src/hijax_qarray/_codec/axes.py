"""Splitting an axis into groups and joining them again, keeping its sharding."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")


def replaced(entries: tuple[T, ...], axis: int, *new: T) -> tuple[T, ...]:
    return (*entries[:axis], *new, *entries[axis + 1 :])


def _reshape(x: jax.Array, axis: int, count: int, sizes: tuple[int, ...]) -> jax.Array:
    """Replace `count` axes by axes of these sizes, of which the first keeps the sharding."""
    sharding = jax.typeof(x).sharding
    spec = tuple(sharding.spec.partitions)
    spec = (*spec[: axis + 1], *[None] * (len(sizes) - 1), *spec[axis + count :])
    out = sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return lax.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + count :]), out_sharding=out)


def in_groups(x: jax.Array, axis: int, size: int, fill: float = 0) -> jax.Array:
    """`axis` as two: the groups, and the `size` entries of each. `fill` completes the last."""
    if extra := -x.shape[axis] % size:
        x = jnp.pad(x, replaced(((0, 0),) * x.ndim, axis, (0, extra)), constant_values=fill)
    return _reshape(x, axis, 1, (x.shape[axis] // size, size))


def ungrouped(x: jax.Array, axis: int, size: int) -> jax.Array:
    """The first `size` entries of what `in_groups` split."""
    x = _reshape(x, axis, 2, (x.shape[axis] * x.shape[axis + 1],))
    return x if x.shape[axis] == size else lax.slice_in_dim(x, 0, size, axis=axis)


def flattened(x: jax.Array, kept: int) -> jax.Array:
    """All but the first `kept` axes as one, which is not sharded."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec.partitions[kept:]):
        x = jax.reshard(x, sharding.update(spec=jax.P(*sharding.spec.partitions[:kept])))
    return lax.collapse(x, kept)


def on_automatic_axes(f: Callable[..., T], *args: Any, out: Any) -> T:
    """`f(*args)`, with the shardings inside it left to the compiler. `out` has those of its result."""
    shardings = [*jax.tree.leaves(out), *(jax.typeof(x).sharding for x in jax.tree.leaves(args))]
    meshes = [jax.sharding.get_abstract_mesh(), *(sharding.mesh for sharding in shardings)]
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return f(*args)
    specs = jax.tree.map(lambda sharding: sharding.spec, out)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(f, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def at_most(size: int, limit: int) -> bool:
    """`size <= limit`, where a symbolic size counts as larger than any number."""
    if jax.export.is_symbolic_dim(size) or jax.export.is_symbolic_dim(limit):
        return not jax.export.is_symbolic_dim(size)
    return size <= limit
