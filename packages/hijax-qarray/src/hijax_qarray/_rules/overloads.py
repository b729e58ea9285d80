"""Array operations on quantized arrays, for `hijax.lift`.

Core already transposes them, and moves their entries along axes where each has its own scale.
"""

import jax
import jax.numpy as jnp

import hijax
from hijax import operations as ops
from hijax_qarray._array import rescaling
from hijax_qarray._array.operands import Answer, Operand, if_fit, is_fixed, is_real, is_sharded
from hijax_qarray._array.qarray import QArray, is_quantized
from hijax_qarray._products import lookup
from hijax_qarray._rules import moves

# Casts and scalings


@hijax.overload(QArray, ops.Cast)
def cast(op: ops.Cast, q: QArray) -> Answer:
    if not is_real(op.dtype):
        return NotImplemented
    # A cast only relabels, so widening from 16 bits would undo the rounding to them.
    source, target = jnp.finfo(q.dtype).bits, jnp.finfo(op.dtype).bits
    is_exact = target == 16 if source == 16 else target >= 16
    return rescaling.cast(q, dtype=jnp.dtype(op.dtype)) if is_exact else NotImplemented


@hijax.overload(QArray, ops.Scale, traced=True)
def scale(op: ops.Scale, q: Operand, factor: jax.Array) -> Answer:
    return rescaling.scale(q, factor) if is_quantized(q) else NotImplemented


@hijax.overload(QArray, ops.ScaleAxis, traced=True)
def scale_axis(op: ops.ScaleAxis, q: Operand, vector: jax.Array) -> Answer:
    if not is_quantized(q) or jax.typeof(q).blocks[op.axis] != 1:
        return NotImplemented
    # A matrix can only meet a dot, onto whose other operand or result core moves the vector. That
    # is cheaper, also for its gradient, but core does not do it in float16 or across devices.
    if q.ndim <= 2 and q.dtype != jnp.float16 and not is_sharded(q, vector):
        return NotImplemented
    others = [axis for axis in range(q.ndim) if axis != op.axis]
    return rescaling.scale(q, jnp.expand_dims(vector, others))


# Picking and rearranging entries


@hijax.overload(QArray, ops.Transpose, traced=True)
def transpose(op: ops.Transpose, q: QArray) -> Answer:
    """Core does this itself, unless the scales were flattened."""
    return rescaling.with_plain_scales(q).transpose(op.permutation)


@hijax.overload(QArray, ops.Slice, traced=True)
def slice_(op: ops.Slice, q: QArray) -> Answer:
    return NotImplemented if is_sharded(q) else moves.slice_(q, cut=op)


@hijax.overload(QArray, ops.Take, traced=True)
def take(op: ops.Take, q: Operand, indices: jax.Array) -> Answer:
    if not is_quantized(q) or is_sharded(q):
        return NotImplemented
    is_rows = sum(size != 1 for axis, size in enumerate(q.shape) if axis != op.axis) <= 1
    may_stay = is_fixed(q, indices) and (jax.typeof(q).round_writes or not is_rows)
    result = if_fit(moves.move, q, indices, op=op) if may_stay else NotImplemented
    return lookup.take(q, indices, take=op) if result is NotImplemented else result


@hijax.overload(QArray, ops.Reshape, traced=True)
def reshape(op: ops.Reshape, q: QArray) -> Answer:
    has_sizes = all(isinstance(size, int) for size in q.shape)
    return if_fit(moves.move, q, op=op) if has_sizes else NotImplemented


@hijax.overload(QArray, (ops.Reverse, ops.Split), traced=True)
def rearrange(op: ops.Operation, q: QArray) -> Answer:
    return if_fit(moves.move, q, op=op) if is_fixed(q) else NotImplemented
