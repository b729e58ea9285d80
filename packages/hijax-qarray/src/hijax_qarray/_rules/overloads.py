"""Array operations on quantized arrays, for `hijax.lift`.

Core already transposes them, and moves their entries along axes where each has its own scale.
"""

import jax
import jax.numpy as jnp

import hijax
from hijax import operations as ops
from hijax_qarray._array import rescaling
from hijax_qarray._array.operands import Answer, Operand, if_fit, is_fixed, is_real, is_sharded
from hijax_qarray._array.qarray import QArray, QArrayTy, is_quantized, recipe_of
from hijax_qarray._products import lookup
from hijax_qarray._rules import moves, writes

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


@hijax.overload(QArray, (ops.Reshape, ops.Reverse, ops.Split), traced=True)
def rearrange(op: ops.Operation, q: QArray) -> Answer:
    return if_fit(moves.move, q, op=op) if is_fixed(q) else NotImplemented


# Appending and writing


@hijax.overload(QArray, ops.Concatenate, traced=True)
def concatenate(op: ops.Concatenate, *pieces: Operand) -> Answer:
    types = list(map(jax.typeof, pieces))
    if not all(isinstance(ty, QArrayTy | hijax.ShapedArray) for ty in types):
        return NotImplemented
    if not all(map(is_quantized, pieces)):
        cache = next((ty for ty in types if isinstance(ty, QArrayTy) and ty.round_writes), None)
        if cache is None or cache._is_flat or cache._recipe.unit(op.axis) is None:
            return NotImplemented
        recipe = lambda x: cache._recipe.resized(op.axis, x.shape[op.axis])
        pieces = tuple(x if is_quantized(x) else writes.rounded(x, recipe(x)) for x in pieces)
        if cache.is_batch_axis(op.axis) and all(ty.round_writes for ty in types if ty.is_high):
            return hijax.lift(op)(*pieces)
    return if_fit(moves.move, *pieces, op=op) if is_fixed(*pieces) else NotImplemented


@hijax.overload(QArray, ops.Pad, traced=True)
def pad(op: ops.Pad, q: Operand, fill: jax.Array) -> Answer:
    """Makes room in a cache. Every format holds zeros exactly."""
    if not is_quantized(q) or isinstance(fill, jax.core.Tracer) or float(fill) or any(op.interior):
        return NotImplemented
    grown = {axis: ends for axis, ends in enumerate(zip(op.low, op.high)) if any(ends)}
    if (
        not is_fixed(q)
        or min(*op.low, *op.high) < 0
        or not all(map(jax.typeof(q).is_batch_axis, grown))
    ):
        return NotImplemented
    for axis, ends in grown.items():
        recipes = [recipe_of(q).resized(axis, size) for size in ends]
        low, high = (writes.rounded(jnp.zeros(own.coding.shape), own) for own in recipes)
        q = hijax.lift(ops.Concatenate(axis))(low, q, high)
    return q


@hijax.overload(QArray, ops.UpdateSlice, traced=True)
def update_slice(op: ops.UpdateSlice, q: Operand, update: Operand, *starts: jax.Array) -> Answer:
    if not is_quantized(q):
        return NotImplemented
    ty, recipe, corner = jax.typeof(q), recipe_of(q), []
    for axis, (start, size, whole) in enumerate(zip(starts, update.shape, q.shape)):
        if size == whole:
            corner.append(jnp.zeros((), jnp.int32))
            continue
        if _is_sharded_along(ty, axis) or not _covers_groups(ty, axis, start, size):
            return NotImplemented
        recipe = recipe.resized(axis, size)
        corner.append(jnp.clip(start, 0, whole - size).astype(jnp.int32))
    if (block := writes.fitted(update, recipe)) is None:
        return NotImplemented
    return moves.move(q, block, *corner, op=op)


def _is_sharded_along(ty: QArrayTy, axis: int) -> bool:
    return ty.sharding.spec.partitions[axis] is not None


def _covers_groups(ty: QArrayTy, axis: int, start: jax.Array, size: int) -> bool:
    """Whether a block along `axis` is sure to share no scale and no byte with the other entries."""
    if ty.is_batch_axis(axis):
        return True
    if ty._is_flat or isinstance(start, jax.core.Tracer) or (unit := ty._recipe.unit(axis)) is None:
        return False
    first = min(max(int(start), 0), ty.shape[axis] - size)
    return first % unit == 0 and (size % unit == 0 or first + size == ty.shape[axis])


@hijax.overload(QArray, ops.Scatter, traced=True)
def scatter(op: ops.Scatter, q: Operand, updates: Operand, *indices: jax.Array) -> Answer:
    ty = jax.typeof(q)
    if not is_quantized(q) or op.combine != "set" or not all(map(ty.is_batch_axis, op.axes)):
        return NotImplemented
    others = (axis for axis in range(q.ndim) if axis not in op.axes)
    wanted = ty.restructured((None, *others), {0: updates.shape[0]})
    block = writes.fitted(updates, wanted._recipe)
    # Core writes a block that has the right type, and comes here only with another.
    return (
        NotImplemented if block is None or block is updates else hijax.lift(op)(q, block, *indices)
    )
