"""Casting and scaling a quantized array, which leave its codes as they are."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hijax
from hijax_qarray._array.qarray import QArray, closed, opened
from hijax_qarray._codec import pieces
from hijax_qarray._codec.axes import at_most
from hijax_qarray._codec.decoding import Coded, Part, any_in_group, wide_dtype

# How many entries are decoded at a time, to look for an overflow.
_PIECE = 2**14


@hijax.primitive(like=lambda q, *, dtype: q.astype(dtype), name="cast_q")
def cast(q: QArray, *, dtype: np.dtype) -> QArray:
    own, dtype = opened(q), jnp.dtype(dtype)
    if jnp.finfo(dtype).maxexp > jnp.finfo(q.dtype).maxexp:
        own = _with_lasting_overflow(own)
    own = relabelled(own, dtype)
    if jnp.finfo(dtype).maxexp < jnp.finfo(q.dtype).maxexp:
        own = _with_visible_overflow(own, jnp.bool_(True))
    return closed(own)


@hijax.primitive(like=lax.mul, name="scale_q")
def scale(q: QArray, factor: jax.Array) -> QArray:
    """`factor` is a scalar, or has the rank of `q` and varies only along axes whose block is 1."""
    return closed(_scaled(opened(q), factor))


@hijax.primitive(like=lambda q: q, name="plain_scales_q")
def with_plain_scales(q: QArray) -> QArray:
    """The same array with its scales decoded, so that each axis can be moved and sharded."""
    return closed(opened(q).with_plain_scales())


def relabelled(q: Coded, dtype: np.dtype) -> Coded:
    """The same codes and scales, standing for an array of `dtype`."""
    wide = wide_dtype(dtype)

    def converted(part: Part) -> Part:
        if isinstance(part, Coded):
            return relabelled(part, wide)
        return part.astype(wide) if part.dtype == q.coding.wide else part

    return Coded(q.stored, q.map_parts(converted), q.coding._replace(dtype=dtype))


@jax.jit
def _scaled(q: Coded, factor: jax.Array) -> Coded:
    # Narrow or quantized scales could not hold the product.
    q = _with_lasting_overflow(q.with_plain_scales())
    (scale, shift), factor = q.numbers(), factor.astype(q.coding.wide)
    if factor.ndim:
        factor = factor.reshape([factor.shape[axis] for axis in q.coding.scale_axes])
    if shift is not None and q.coding.additive:
        shift = shift * factor
    scaled = Coded.of(q.stored, scale * factor, shift, q.coding)
    return _with_visible_overflow(scaled, jnp.abs(factor) > 1)


@jax.jit
def _with_visible_overflow(q: Coded, has_grown: jax.Array) -> Coded:
    """Give an infinite scale to each group that `has_grown` so little that decoding would clip it."""
    return _spoiled(q, Coded.would_saturate, has_grown) if q.coding.saturates else q


@jax.jit
def _with_lasting_overflow(q: Coded) -> Coded:
    """Give each group that has overflowed the dtype an infinite scale.

    Scales are wider than what they stand for, so a smaller factor or a wider dtype would otherwise
    bring an infinity back as a number.
    """
    return _spoiled(q, lambda q: jnp.isinf(lax.optimization_barrier(q.dense())), jnp.bool_(True))


def _spoiled(q: Coded, is_lost: Callable[[Coded], jax.Array], among: jax.Array) -> Coded:
    """Give an infinite scale to each group `among` these with an overflowed entry that `is_lost`."""
    coding = q.coding
    if isinstance(q.parts[0], Coded) or coding.definition.scales:
        q = q.with_plain_scales()
    (stored, stored_shift), (scale, shift) = q.parts, q.numbers()
    assert not isinstance(stored, Coded)
    reach, extra = max(coding.grid.high, -coding.grid.low), 0 if shift is None else jnp.abs(shift)
    bound = reach * jnp.abs(scale) + extra if coding.additive else (reach + extra) * jnp.abs(scale)

    lost = among & _overflowed(q, is_lost, (bound > float(jnp.finfo(coding.dtype).max)).any())
    infinite = jnp.copysign(jnp.inf, scale).astype(stored.dtype)
    return Coded.of(q.stored, jnp.where(lost, infinite, stored), stored_shift, q.coding)


def _overflowed(q: Coded, is_lost: Callable[[Coded], jax.Array], possible: jax.Array) -> jax.Array:
    """Which groups have an entry that `is_lost`. Unless that is `possible`, few codes are read."""

    def within(q: Coded) -> jax.Array:
        return any_in_group(is_lost(q), q.coding)

    def repeat(
        count: jax.Array, q: Coded, body: Callable[[jax.Array, jax.Array], jax.Array]
    ) -> jax.Array:
        # JAX can batch this on a mesh, but not a `cond`, nor a counter that starts as a constant.
        step = lambda carry: (carry[0] - 1, body(carry[0] - 1, carry[1]))
        start = count, jnp.zeros_like(within(q))
        return lax.while_loop(lambda carry: carry[0] > 0, step, start)[1]

    def at_once(q: Coded, needed: jax.Array) -> jax.Array:
        return repeat(needed, q, lambda *_: within(q))

    def in_pieces(q: Coded, needed: jax.Array) -> jax.Array:
        axis, step = pieces.pieces(q, _PIECE)
        count, rest = divmod(coding.shape[axis], step)

        def add_piece(index: int | jax.Array, found: jax.Array, size: int = step) -> jax.Array:
            own = within(pieces.cut(q, axis, index * step, size))
            if (block := coding.blocks[axis]) is None:
                return found | own
            first, along = index * step // block, coding.scale_axes.index(axis)
            return lax.dynamic_update_slice_in_dim(found, own, first, along)

        found = repeat(needed * count, q, add_piece) if count else jnp.zeros_like(within(q))
        return add_piece(count, found, rest) if rest else found

    coding, needed = q.coding, possible.astype(jnp.int32)
    if at_most(math.prod(coding.shape), _PIECE) or any(jax.typeof(q.stored).sharding.spec):
        return at_once(q, needed)
    return pieces.by_platform(in_pieces, at_once, q, needed)
