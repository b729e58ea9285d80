"""Array operations on quantized arrays, for `hijax.lift`.

Core already transposes them, and slices or reshapes axes along which each entry has its own scale.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax import operations
from hijax_qarray import _dot, _indexing
from hijax_qarray._coded import Coded
from hijax_qarray._rescale import cast, scale, with_plain_scales
from hijax_qarray._type import QArray, QArrayTy, closed, opened


@hijax.primitive(like=lambda q, *, cut: cut(q), name="slice_q")
def slice_(q: QArray, *, cut: operations.Slice) -> Any:
    """Quantized if the cut splits no group and no byte. Otherwise dense, from the groups it meets."""
    part, rest = opened(q), []
    for axis, (start, stop) in enumerate(zip(cut.start, cut.stop)):
        rest.append(offset := start % part.coding.unit(axis))
        if (start, stop) != (0, q.shape[axis]):
            part = _indexing.cut(part, axis, start - offset, stop - start + offset)
    result = closed(part)
    if any(rest) or set(cut.step) != {1}:
        return lax.slice(result.materialize(), rest, result.shape, cut.step)
    return result


@hijax.primitive(like=lambda q, indices, *, take: take(q, indices), name="take_q")
def take(q: QArray, indices: jax.Array, *, take: operations.Take) -> jax.Array:
    return _taken(opened(q), indices, take.axis)


@functools.partial(jax.jit, static_argnums=2)
def _taken(q: Coded, indices: jax.Array, axis: int) -> jax.Array:
    return _indexing.take(q, indices, axis).dense()


def find(operation: Any, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    quantized = [isinstance(ty, QArrayTy) for ty in types]
    if isinstance(operation, operations.Dot) and any(quantized):
        plain = all(q or isinstance(ty, hijax.ShapedArray) for q, ty in zip(quantized, types))
        inexact = operation.dtype is None or jnp.issubdtype(operation.dtype, jnp.inexact)
        return functools.partial(_dot.product, dot=operation) if plain and inexact else None
    if not quantized[0]:
        return None
    sharded = any(types[0].sharding.spec.partitions)
    match operation:
        case operations.Cast(dtype) if jnp.issubdtype(dtype, jnp.floating):
            # A cast only relabels, so widening from 16 bits would undo the rounding to them.
            source, target = jnp.finfo(types[0].dtype).bits, jnp.finfo(dtype).bits
            fused = target == 16 if source == 16 else target >= 16
            return functools.partial(cast, dtype=jnp.dtype(dtype)) if fused else None
        case operations.Transpose(order):  # Core does this unless the scales were flattened.
            return lambda q: with_plain_scales(q).transpose(order)
        case operations.Scale():
            return scale
        case operations.Slice() if not sharded:
            return functools.partial(slice_, cut=operation)
        case operations.Take() if not sharded:
            return functools.partial(take, take=operation)
    return None
