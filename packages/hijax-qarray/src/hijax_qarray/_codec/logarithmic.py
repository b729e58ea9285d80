"""One byte for each number, with the same relative error for small and large ones.

An optimizer divides one running average by the root of another, so an entry that is a millionth of
its neighbour matters just as much. Each block therefore has its own levels, in equal ratios from
its least magnitude that is not zero to its greatest.

A code's *level* is 0 for zero, the highest for infinity, and a magnitude in between. A block with no
negative number and no NaN gives all 8 bits to the level. In any other the top bit is the sign, and
minus zero stands for NaN. Such a block is marked by a negative lower bound.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from hijax_qarray._codec import noise
from hijax_qarray._codec.axes import in_groups, on_automatic_axes, ungrouped
from hijax_qarray._codec.decoding import wide_dtype

# The fewest entries in a block, which shares two bounds.
BLOCK = 64
# A dead weight's momentum decays without end, and would make its neighbours' levels ever coarser.
# So in a block with signs, what is this much smaller than the greatest becomes zero.
_NEGLIGIBLE = 2.0**-32
_SIGN = 128


class _Layout(NamedTuple):
    """The axes from `axis` on are merged into one of `length`, and cut into `pieces` blocks."""

    shape: tuple[int, ...]
    axis: int
    length: int
    pieces: int

    @classmethod
    def of(cls, shape: tuple[int, ...]) -> "_Layout":
        axis = max(a for a in range(len(shape)) if math.prod(shape[a:]) >= BLOCK)
        length = math.prod(shape[axis:])
        return cls(shape, axis, length, -(-length // -(-length // (length // BLOCK))))

    def in_blocks(self, x: jax.Array) -> jax.Array:
        rows = x.reshape(*self.shape[: self.axis], self.length)
        return in_groups(rows, self.axis, -(-self.length // self.pieces))

    def whole(self, blocks: jax.Array) -> jax.Array:
        return ungrouped(blocks, self.axis, self.length).reshape(self.shape)

    def of_bounds(self, sharding: jax.NamedSharding) -> jax.NamedSharding:
        """The bounds are sharded as the array is, as far as its shards hold whole blocks."""
        if not any(spec := sharding.spec.partitions):
            return sharding.update(spec=jax.P())
        shards = self.shape[self.axis] // sharding.shard_shape(self.shape)[self.axis]
        return sharding.update(spec=jax.P(*spec[: self.axis + (self.pieces % shards == 0)]))


class _Levels(NamedTuple):
    """For each block: level 1 is `low`, level `top` is `high`, and the one after it is infinity."""

    low: jax.Array
    high: jax.Array
    is_signed: jax.Array

    @classmethod
    def of(cls, bounds: jax.Array) -> "_Levels":
        bounds = bounds.astype(wide_dtype(bounds.dtype))
        return cls(jnp.abs(bounds[..., :1]), bounds[..., 1:], bounds[..., :1] < 0)

    @property
    def top(self) -> jax.Array:
        return jnp.where(self.is_signed, _SIGN - 2, 2 * _SIGN - 2).astype(self.low.dtype)

    @property
    def step(self) -> jax.Array:
        """The logarithm of the ratio of neighbours."""
        return (jnp.log(self.high) - jnp.log(self.low)) / (self.top - 1)


@jax.jit
def encode(x: jax.Array, seed: jax.Array) -> tuple[jax.Array, jax.Array]:
    """uint8 codes in the shape of `x`, and each block's two bounds in its dtype.

    An average that moves by less than half a level would never move if it were rounded to the
    nearest. So it is rounded at random, without bias.
    """
    layout, sharding = _Layout.of(x.shape), jax.typeof(x).sharding
    out = sharding, layout.of_bounds(sharding)
    return on_automatic_axes(functools.partial(_encode, layout=layout), x, seed, out=out)


def _encode(x: jax.Array, seed: jax.Array, layout: _Layout) -> tuple[jax.Array, jax.Array]:
    blocks = layout.in_blocks(x).astype(wide_dtype(x.dtype))
    is_nan, size = jnp.isnan(blocks), jnp.abs(blocks)
    finite = jnp.where(jnp.isfinite(size), size, 0)
    is_signed = ((blocks < 0) | is_nan).any(-1, keepdims=True)
    high = finite.max(-1, keepdims=True)
    high = jnp.where(high > 0, high, 1)
    counts = (finite > 0) & (finite >= jnp.where(is_signed, high * _NEGLIGIBLE, 0))
    low = jnp.where(counts, finite, high).min(-1, keepdims=True)
    levels = _Levels(low, high, is_signed)

    step = jnp.where(levels.step > 0, levels.step, 1)
    place = (jnp.log(jnp.where(counts, finite, low)) - jnp.log(low)) / step
    below = jnp.floor(place)
    # The share of the way to the next level, measured in the numbers and not in their logarithms.
    chance = jnp.expm1((place - below) * step) / jnp.expm1(step)
    is_up = chance > noise.uniform(blocks, seed).astype(chance.dtype)
    level = jnp.minimum(below + jnp.where(is_up, 2, 1).astype(below.dtype), levels.top)
    level = jnp.where(counts, level, jnp.where(jnp.isinf(size), levels.top + 1, 0))
    has_sign = is_nan | ((blocks < 0) & (level > 0))
    codes = (level.astype(jnp.int32) + _SIGN * has_sign.astype(jnp.int32)).astype(jnp.uint8)
    bounds = jnp.concatenate([jnp.where(is_signed, -low, low), high], -1)
    return layout.whole(codes), bounds.astype(x.dtype)


@jax.jit
def decode(codes: jax.Array, bounds: jax.Array) -> jax.Array:
    """The array that `encode` was given, rounded."""
    return on_automatic_axes(_decode, codes, bounds, out=jax.typeof(codes).sharding)


def _decode(codes: jax.Array, bounds: jax.Array) -> jax.Array:
    layout, levels = _Layout.of(codes.shape), _Levels.of(bounds)
    blocks = layout.in_blocks(codes)
    has_sign = levels.is_signed & (blocks >= _SIGN)
    level = jnp.where(has_sign, blocks - _SIGN, blocks).astype(levels.low.dtype)
    size = jnp.exp(jnp.log(levels.low) + (level - 1) * levels.step)
    # The ends are exact, or a state that stands still would drift.
    size = jnp.where(level == 1, levels.low, jnp.clip(size, levels.low, levels.high))
    size = jnp.where(level < levels.top, size, jnp.where(level == levels.top, levels.high, jnp.inf))
    size = jnp.where(level > 0, size, jnp.where(has_sign, jnp.nan, 0).astype(size.dtype))
    return layout.whole(jnp.where(has_sign, -size, size)).astype(bounds.dtype)
