"""The number formats. To add one, define its grid here and list it in `FORMATS`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Format:
    """A grid of numbers from `low` to `high`, and the codes that stand for them.

    Codes of 4 bits are the numbers 0 to 15 in a uint8, and are stored two to a byte.
    """

    bits: int
    storage: Any
    low: float
    high: float

    is_integer = False

    @property
    def reach(self) -> float:
        """Where a group's largest magnitude is put, when rounding to the nearest."""
        return self.high

    @property
    def widest_step(self) -> float:
        """The largest distance between neighbours on the grid."""
        return 1.0

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        """Codes for values within the grid: the nearest, or one drawn by uniform `noise`."""
        raise NotImplementedError

    def decode(self, codes: jax.Array, dtype: Any) -> jax.Array:
        raise NotImplementedError

    def decode_on_cpu(self, codes: jax.Array, dtype: Any) -> jax.Array:
        """`decode`, for a piece of a weight on one CPU device."""
        return self.decode(codes, dtype)


class _Integers(Format):
    is_integer = True

    @property
    def reach(self) -> float:
        # With so few levels, the outer halves of the last steps are worth using. Stopping just
        # short of them keeps the largest value off a tie, which a last bit would decide.
        return self.high + 0.499 if self.bits == 4 else self.high

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        codes = _round(x, noise).astype(jnp.int8)
        return (codes & 15).astype(jnp.uint8) if self.bits == 4 else codes

    def decode(self, codes: jax.Array, dtype: Any) -> jax.Array:
        signed = (codes.astype(jnp.int32) ^ 8) - 8 if self.bits == 4 else codes
        return signed.astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Floats(Format):
    """Stored as bit patterns, since XLA on CPU widens a whole float8 array in order to slice it."""

    float8: Any

    @property
    def widest_step(self) -> float:
        info = jnp.finfo(self.float8)
        return 2.0 ** (info.maxexp - 1 - info.nmant)

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        if noise is not None:
            info = jnp.finfo(self.float8)
            exponent = jnp.maximum(jnp.frexp(x)[1] - 1, info.minexp)
            step = jnp.ldexp(jnp.ones_like(x), exponent - info.nmant)
            x = _round(x / step, noise) * step
        return lax.bitcast_convert_type(x.astype(self.float8), jnp.uint8)

    def decode(self, codes: jax.Array, dtype: Any) -> jax.Array:
        # The fields fit in those of a float16, which processors convert far faster than float8.
        info, half, bits = jnp.finfo(self.float8), jnp.finfo(jnp.float16), codes.astype(jnp.uint16)
        bits = (bits & 0x80) << 8 | (bits & 0x7F) << (half.nmant - info.nmant)
        value = lax.bitcast_convert_type(bits, jnp.float16).astype(dtype)
        return value * 2.0 ** (info.minexp - half.minexp)


@dataclasses.dataclass(frozen=True)
class _Table(Format):
    levels: tuple[float, ...]

    @property
    def widest_step(self) -> float:
        return max(up - below for below, up in zip(self.levels, self.levels[1:]))

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        share = 0.5 if noise is None else noise
        steps = zip(self.levels, self.levels[1:])
        above = [(x > below + share * (up - below)).astype(jnp.uint8) for below, up in steps]
        return sum(above[1:], above[0])

    def decode(self, codes: jax.Array, dtype: Any) -> jax.Array:
        # Unlike a gather, a tree of selects can be fused into a product and needs no sharding rule.
        def pick(levels: Sequence[float]) -> jax.Array:
            if (half := len(levels) // 2) == 0:
                return jnp.asarray(levels[0], dtype)
            return jnp.where(codes & half != 0, pick(levels[half:]), pick(levels[:half]))

        return pick(self.levels)

    def decode_on_cpu(self, codes: jax.Array, dtype: Any) -> jax.Array:
        return jnp.asarray(self.levels, dtype).at[codes].get(mode="promise_in_bounds")


def _round(x: jax.Array, noise: jax.Array | None) -> jax.Array:
    if noise is None:
        return jnp.round(x)
    below = jnp.floor(x)
    return jnp.where(x - below > noise, below + 1, below)


# The NormalFloat4 levels of QLoRA (Dettmers et al., 2023): quantiles of a normal distribution.
NF4_LEVELS = (
    -1.0,
    -0.6961928009986877,
    -0.5250730514526367,
    -0.39491748809814453,
    -0.28444138169288635,
    -0.18477343022823334,
    -0.09105003625154495,
    0.0,
    0.07958029955625534,
    0.16093020141124725,
    0.24611230194568634,
    0.33791524171829224,
    0.44070982933044434,
    0.5626170039176941,
    0.7229568362236023,
    1.0,
)

FORMATS: dict[str, Format] = {
    "int8": _Integers(8, jnp.int8, -128, 127),
    "int4": _Integers(4, jnp.uint8, -8, 7),
    "nf4": _Table(4, jnp.uint8, -1, 1, NF4_LEVELS),
    "fp8_e4m3": _Floats(8, jnp.uint8, -448, 448, jnp.float8_e4m3fn),
    "fp8_e5m2": _Floats(8, jnp.uint8, -57344, 57344, jnp.float8_e5m2),
}


def lookup(name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}. The formats are {', '.join(FORMATS)}.")
    return FORMATS[name]
