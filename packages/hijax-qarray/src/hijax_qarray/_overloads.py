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
from hijax_qarray import _codec
from hijax_qarray._dot import dot_q
from hijax_qarray._quantize import cast
from hijax_qarray._type import QArray, QArrayTy, assemble, coding_of


@hijax.primitive(like=lax.mul, name="scale_q")
def scale(q: QArray, factor: jax.Array) -> QArray:
    factor = factor.astype(q.affine.dtype)
    if not q.symmetric:
        is_scale = (jnp.arange(2) == 0).reshape((1,) * q.scale.ndim + (2,))
        factor = jnp.where(is_scale, factor, 1)
    return assemble(q.qvalue, q.affine * factor, coding_of(q), q.dtype)


@hijax.primitive(like=lambda q, *, cut: cut(q), name="slice_q")
def slice_(q: QArray, *, cut: operations.Slice) -> Any:
    """Quantized if the cut splits no group and no byte. Otherwise dense, from the groups it meets."""
    parts, rest = (q.qvalue, q.affine, coding_of(q)), []
    for axis, (start, stop) in enumerate(zip(cut.start, cut.stop)):
        units, offset = divmod(start, parts[2].unit(axis))
        if (start, stop) != (0, q.shape[axis]):
            parts = _codec.cut(*parts, axis, units, stop - start + offset)
        rest.append(offset)
    result = assemble(*parts, q.dtype)
    if any(rest) or set(cut.step) != {1}:
        return lax.slice(result.materialize(), rest, result.shape, cut.step)
    return result


@hijax.primitive(like=lambda q, indices, *, take: take(q, indices), name="take_q")
def take(q: QArray, indices: jax.Array, *, take: operations.Take) -> jax.Array:
    axis, coding = take.axis, coding_of(q)
    block, packed = coding.blocks[axis], coding.packed_axis
    codes = take(q.qvalue, indices // 2 if axis == packed else indices)
    if axis == packed:
        shape = [indices.size if n == axis else 1 for n in range(q.ndim)]
        codes = (codes >> (indices % 2 * 4).astype(jnp.uint8).reshape(shape)) & 15
    elif packed is not None:
        codes = _codec.unpack(codes, packed, q.shape[packed])
    affine, blocks = q.affine, list(coding.blocks)
    if block is not None:
        affine = operations.Take(coding.scale_axes.index(axis))(affine, indices // block)
        blocks[axis] = 1
    rows = coding._replace(shape=codes.shape, blocks=tuple(blocks))
    return _codec.in_dtype(codes, affine, rows, q.dtype)


def find(operation: Any, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    quantized = [isinstance(ty, QArrayTy) for ty in types]
    if isinstance(operation, operations.Dot) and any(quantized):
        plain = all(q or isinstance(ty, hijax.ShapedArray) for q, ty in zip(quantized, types))
        inexact = operation.dtype is None or jnp.issubdtype(operation.dtype, jnp.inexact)
        return functools.partial(dot_q, dot=operation) if plain and inexact else None
    if not quantized[0]:
        return None
    sharded = any(types[0].sharding.spec.partitions)
    match operation:
        case operations.Cast(dtype) if jnp.issubdtype(dtype, jnp.floating):
            # A cast only relabels, so widening from 16 bits would undo the rounding to them.
            source, target = jnp.finfo(types[0].dtype).bits, jnp.finfo(dtype).bits
            fused = target == 16 if source == 16 else target >= 16
            return functools.partial(cast, dtype=jnp.dtype(dtype)) if fused else None
        case operations.Scale():
            return scale
        case operations.Slice() if not sharded:
            return functools.partial(slice_, cut=operation)
        case operations.Take() if not sharded:
            return functools.partial(take, take=operation)
    return None
