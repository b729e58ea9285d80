"""Running NumPy and SciPy on arrays that may be traced."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

import hijax
from hijax.typing import AxisData

if TYPE_CHECKING:
    import scipy.sparse

R = TypeVar("R")
Vectors = TypeVar("Vectors", Array, np.ndarray)


def are_known(*arrays: object) -> bool:
    return not any(isinstance(x, jax.core.Tracer) for x in arrays)


def call(
    f: Callable[..., Sequence[np.ndarray]], like: Sequence[jax.ShapeDtypeStruct], *arrays: Array
) -> list[Array]:
    """`f` of NumPy arrays, whose results have the types in `like` and the first array's batch axes.

    Known arrays go to it at once, so that what it raises reaches the caller as it is.
    """
    if are_known(*arrays):
        return list(map(jnp.asarray, f(*map(np.asarray, arrays))))
    dtypes = [x.dtype for x in arrays]

    def run(*words: Array) -> list[np.ndarray]:
        results = f(*(_from_words(np.asarray(x), dtype) for x, dtype in zip(words, dtypes)))
        return list(map(_in_words, results))

    shapes = [jax.eval_shape(_in_words, x) for x in like]
    words = [_in_words(_on_every_device(x)) for x in arrays]
    found = jax.pure_callback(run, shapes, *words, vmap_method="sequential")
    return [_placed_like(_from_words(x, ty.dtype), arrays) for x, ty in zip(found, like)]


def stacking(primitive: Callable[..., R]) -> Callable[..., tuple[R, int]]:
    """The batch rule of a primitive whose arguments and results all have the same batch axes."""

    def rule(axis_data: AxisData, args: object, dims: object, **params: object) -> tuple[R, int]:
        stacked = jax.tree.map(functools.partial(hijax.move_batch_axis, axis_data), args, dims)
        return primitive(*stacked, **params), 0

    return rule


def _on_every_device(x: Array) -> Array:
    sharding = jax.typeof(x).sharding
    return jax.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec.partitions) else x


def _placed_like(result: Array, arrays: Sequence[Array]) -> Array:
    """A callback's result knows no sharding, and in `shard_map` would pass for one that all share."""
    sharding = jax.typeof(arrays[0]).sharding
    if any(batch := sharding.spec.partitions[:-1]):
        result = jax.reshard(result, sharding.update(spec=jax.P(*batch)))
    if sharding.mesh.manual_axes:
        result += sum(jnp.zeros_like(x, result.dtype, shape=()) for x in arrays)
    return result


# `with jax.enable_x64()` does not reach the thread that runs a callback, where JAX would round to 32
# bits. So wider numbers travel as 32-bit words, along one more axis.


def _needs_x64(dtype: np.dtype) -> bool:
    return dtype in (np.float64, np.complex128, np.int64, np.uint64)


def _in_words(x: Vectors) -> Vectors:
    return x[..., None].view(np.uint32) if _needs_x64(x.dtype) else x


def _from_words(x: Vectors, dtype: np.dtype) -> Vectors:
    return x.view(dtype)[..., 0] if _needs_x64(dtype) else x


def checked(result: Array, is_wrong: Array, explain: Callable[..., None], *facts: Array) -> Array:
    """The integers `result`, unless `is_wrong` holds anywhere. Then `explain(*facts)` raises.

    Compiled code calls the host only in that case. Under `vmap` it always does, so the test is made
    there again.
    """

    def on_host(is_wrong: Array, *facts: Array) -> np.ndarray:
        if np.any(np.asarray(is_wrong)):
            explain(*map(np.asarray, facts))
        return np.zeros((), np.int32)

    if are_known(is_wrong, *facts):
        on_host(is_wrong, *facts)
        return result
    zero, any_wrong = jnp.zeros((), jnp.int32), jnp.any(is_wrong)
    operands = any_wrong, *map(_on_every_device, facts)
    report = lambda: jax.pure_callback(on_host, zero, *operands, vmap_method="sequential")
    # The result has to depend on the call, or XLA would drop that as unused.
    return result + lax.cond(any_wrong, report, lambda: zero)


def wide(dtype: np.dtype) -> np.dtype:
    """SciPy adds one number after another, so it keeps float32's digits only in float64."""
    return np.promote_types(dtype, np.float64) if dtype.kind in "fc" else dtype


def csr(
    values: np.ndarray, rows: np.ndarray, cols: np.ndarray, shape: tuple[int, int]
) -> "scipy.sparse.csr_array":
    """One matrix, without its padding."""
    import scipy.sparse

    if not (is_entry := rows < shape[0]).all():
        values, rows, cols = values[is_entry], rows[is_entry], cols[is_entry]
    return scipy.sparse.csr_array((values, (rows, cols)), shape=shape)
