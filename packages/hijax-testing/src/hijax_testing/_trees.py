"""Making and rearranging pytrees of hi values, without the rules that are under test."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import Tree, Type, Value
from hijax_testing._platform import NotApplicable


def is_hi(x: Value) -> bool:
    return isinstance(jax.typeof(x), hijax.HiType)


def hi_leaves(tree: Tree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_hi(leaf)]


def stands_for_array(value: Value | Type) -> bool:
    return not isinstance(jax.eval_shape(hijax.materialize, value), hijax.HiType)


def can_step(tree: Tree) -> bool:
    """Whether each hi value has an `apply_tangent`, or can be moved field by field."""

    def one(value: Value) -> bool:
        ty = jax.typeof(value)
        if hasattr(value, "apply_tangent") or hasattr(ty, "apply_tangent"):
            return True  # Whatever it raises is then a fault.
        try:
            jax.eval_shape(hijax.apply_tangent, ty, ty.to_tangent_aval())
        except TypeError:
            return False
        return True

    return all(one(value) for value in hi_leaves(tree) if is_differentiable(value))


def is_float(aval: Type) -> bool:
    return aval.dtype != jax.dtypes.float0 and jnp.issubdtype(aval.dtype, jnp.inexact)


def _is_key(x: Value) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)


def components(value: Value) -> list[Any]:
    return list(jax.typeof(value).lower_val(value))


def is_differentiable(tree: Tree) -> bool:
    types = [jax.typeof(leaf).to_tangent_aval() for leaf in jax.tree.leaves(tree)]
    return any(is_float(aval) for ty in types for aval in ty.lo_ty())


def random_like(types: Any, seed: int, integer_size: int = 4) -> Tree:
    """Values of a tree of tangent types. They depend on the seed and the shapes alone."""
    rng = np.random.default_rng(seed)

    def array(aval: Type) -> Any:
        if aval.dtype == jax.dtypes.float0:
            return np.zeros(aval.shape, aval.dtype)
        sample = rng.standard_normal(aval.shape) * (1 if is_float(aval) else integer_size)
        if jnp.issubdtype(aval.dtype, jnp.complexfloating):
            sample = sample + 1j * rng.standard_normal(aval.shape)
        placed = aval.sharding.spec if any(aval.sharding.spec) else None
        return jax.device_put(np.asarray(sample).astype(aval.dtype), placed)

    return jax.tree.map(lambda ty: ty.raise_val(*map(array, ty.lo_ty())), types)


def tangents(tree: Tree, seed: int = 1) -> Tree:
    """Their integers are zeros, which is what a tangent holds until it meets its value."""
    return random_like(jax.tree.map(lambda x: jax.typeof(x).to_tangent_aval(), tree), seed, 0)


def stack(trees: Sequence[Any], axis: int = 0) -> Tree:
    """Stack like trees, component by component."""

    def join(*arrays: Any) -> Any:
        if _is_key(arrays[0]):
            return jnp.stack(arrays, axis)
        stacked = np.stack(arrays, axis)
        return stacked if stacked.dtype == jax.dtypes.float0 else jnp.asarray(stacked)

    return hijax.from_arrays(jax.tree.map(join, *map(hijax.to_arrays, trees)))


def row(tree: Tree, index: int) -> Tree:
    """One of the trees that `stack` joined."""
    return hijax.from_arrays(jax.tree.map(lambda x: x[index], hijax.to_arrays(tree)))


def is_telling(result: Tree) -> bool:
    """Whether an expected result holds anything but zeros and NaNs, which a wrong rule gives too."""
    arrays = (np.asarray(x, complex) for x in jax.tree.leaves(result) if not _is_key(x))
    return any((np.isfinite(x) & (x != 0)).any() for x in arrays)


def contents(tree: Tree) -> list[tuple[tuple[int, ...], str, bytes]]:
    """The shape, dtype and bits of each array in a tree, components included."""
    bits = lambda x: np.asarray(jax.random.key_data(x) if _is_key(x) else x).tobytes()
    arrays = jax.tree.leaves(hijax.to_arrays(tree))
    return [(np.shape(x), str(jax.typeof(x).dtype), bits(x)) for x in arrays]


def floats(tree: Tree) -> list[Any]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(jax.typeof(leaf))]


def coarsest(tree: Tree) -> np.dtype | None:
    """The least precise float dtype in a tree of arrays."""
    dtypes = (jax.typeof(x).dtype for x in floats(tree))
    return min(dtypes, key=lambda dtype: jnp.finfo(dtype).nmant, default=None)


def weighted_sum(tree: Tree) -> jax.Array:
    """A fixed linear function of every float in a tree of arrays, with unequal weights."""
    total = jnp.zeros((), jnp.float32)
    parts = [x for z in floats(tree) for x in ((z.real, z.imag) if jnp.iscomplexobj(z) else (z,))]
    for index, leaf in enumerate(parts):
        weights = np.cos(np.arange(leaf.size) * 1.7 + index).reshape(leaf.shape)
        dtype = np.promote_types(total.dtype, "f8" if jnp.finfo(leaf.dtype).bits > 32 else "f4")
        total = total.astype(dtype) + jnp.sum(leaf.astype(dtype) * weights.astype(dtype))
    return total


def dot(first: Tree, second: Tree) -> np.ndarray:
    """The products of matching components of a tangent and a cotangent, in float64."""
    arrays = (floats(hijax.to_arrays(tree)) for tree in (first, second))
    products = [
        (np.asarray(a, complex) * np.asarray(b, complex)).real.ravel() for a, b in zip(*arrays)
    ]
    return np.concatenate([np.zeros(1), *products])


def grad(f: Callable[..., Any]) -> Callable[..., Any]:
    """The gradient of a scalar function with respect to all of its arguments."""

    def gradient(*args: Tree) -> Tree:
        result, pull = jax.vjp(f, *args)
        return pull(jnp.ones_like(result))

    return gradient


def export_for_any_batch(function: Callable[..., object], *rows: object) -> hijax.export.Exported:
    """Export a function of stacks of these. Code may need the size as a number, as some of JAX does."""

    def exported(size: object) -> hijax.export.Exported:
        stacked = lambda x: (ty := jax.typeof(x)).inc_rank(size, ty.leading_axis_spec())
        return hijax.export.export(function)(*jax.tree.map(stacked, rows))

    try:
        return exported(*jax.export.symbolic_shape("count"))
    except Exception as error:
        exported(3)
        raise NotApplicable(f"it can be exported only for a batch of one size: {error}") from None
