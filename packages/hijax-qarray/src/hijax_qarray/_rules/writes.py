"""Writing into a quantized array, and appending to one. A write stays quantized, or is refused."""

from typing import NoReturn

import jax
import jax.numpy as jnp

import hijax
from hijax import operations as ops
from hijax_qarray._array.operands import Answer, Operand, if_fit, is_fixed
from hijax_qarray._array.qarray import QArray, QArrayTy, is_quantized, recipe_of
from hijax_qarray._array.quantize import quantize_p
from hijax_qarray._codec.recipes import Recipe
from hijax_qarray._rules import moves


@hijax.overload(QArray, ops.Concatenate, traced=True)
def concatenate(op: ops.Concatenate, *pieces: Operand) -> Answer:
    types = list(map(jax.typeof, pieces))
    if not all(isinstance(ty, QArrayTy | hijax.ShapedArray) for ty in types):
        return NotImplemented
    cache = next((ty for ty in types if isinstance(ty, QArrayTy) and ty.round_writes), None)
    if not all(map(is_quantized, pieces)):
        if cache is None:
            return NotImplemented
        if cache._is_flat or cache._recipe.unit(op.axis) is None:
            _refuse(cache, _shared_along(cache, op.axis))
        recipe = lambda x: cache._recipe.resized(op.axis, x.shape[op.axis])
        pieces = tuple(x if is_quantized(x) else _rounded(x, recipe(x)) for x in pieces)
        if cache.is_batch_axis(op.axis) and all(ty.round_writes for ty in types if ty.is_high):
            return hijax.lift(op)(*pieces)
    result = if_fit(moves.move, *pieces, op=op) if is_fixed(*pieces) else NotImplemented
    if result is NotImplemented and cache is not None:
        _refuse(
            cache, f"its groups along axis {op.axis} do not line up with those of the new entries"
        )
    return result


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
        low, high = (_rounded(jnp.zeros(own.coding.shape), own) for own in recipes)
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
        if _is_sharded_along(ty, axis):
            _refuse(ty, f"axis {axis} is sharded. Shard an axis that is written whole")
        if not _covers_groups(ty, axis, start, size):
            _refuse(ty, _shared_along(ty, axis))
        recipe = recipe.resized(axis, size)
        corner.append(jnp.clip(start, 0, whole - size).astype(jnp.int32))
    return moves.move(q, _fitted(update, recipe, ty), *corner, op=op)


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
    # Adding to entries is arithmetic, which gives an array unless `q` was made to be written into.
    if not is_quantized(q) or (op.combine != "set" and not ty.round_writes):
        return NotImplemented
    if op.combine != "set":
        _refuse(ty, f"it can be set, but not combined by {op.combine}. Read, combine and set")
    for axis in op.axes:
        if not ty.is_batch_axis(axis):
            _refuse(ty, _shared_along(ty, axis))
    others = (axis for axis in range(q.ndim) if axis not in op.axes)
    wanted = ty.restructured((None, *others), {0: updates.shape[0]})
    # Core writes a block that has the right type, so it comes here with one only if it could not.
    if (block := _fitted(updates, wanted._recipe, ty)) is updates:
        _refuse(ty, "the new entries are not sharded as it is")
    return hijax.lift(op)(q, block, *indices)


def _fitted(update: QArray | jax.Array, recipe: Recipe, ty: QArrayTy) -> QArray:
    """`update` as an array that follows `recipe`, to be written into one of type `ty`."""
    rounds = recipe.coding.round_writes
    if is_quantized(update):
        own = recipe_of(update)
        if own == recipe:
            return update
        if own._replace(coding=own.coding._replace(round_writes=rounds)) == recipe:
            return moves.move(update, op=ops.Concatenate(0), round_writes=rounds)  # type: ignore[return-value]
    if not rounds:
        _refuse(
            ty,
            f"a {jax.typeof(update).str_short()} would have to be rounded. Quantize it in the same "
            "way first, or make the array with quantize(..., round_writes=True)",
        )
    return _rounded(update, recipe)


def _rounded(update: QArray | jax.Array, recipe: Recipe) -> QArray:
    dense = jnp.asarray(hijax.materialize(update), recipe.coding.dtype)
    return quantize_p(dense, None, None, recipe=recipe, calibration="absmax")


def _refuse(ty: QArrayTy, reason: str) -> NoReturn:
    raise hijax.MaterializationError(
        f"Cannot write into a {ty} and keep it quantized: {reason}. For a dense result, call "
        "hijax.materialize on it first, outside `lift`."
    )


def _shared_along(ty: QArrayTy, axis: int) -> str:
    return (
        f"the write would change scales or bytes that other entries along axis {axis} share. "
        "Quantize along another axis, or write whole groups from a constant position"
    )
