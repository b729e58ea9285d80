"""The number formats. To add one, give it a line in `FORMATS`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


@dataclasses.dataclass(frozen=True)
class Grid:
    """Numbers from `low` to `high`, and the codes of `bits` bits that stand for them."""

    bits: int
    low: float
    high: float

    is_integer = False

    @property
    def storage(self) -> np.dtype:
        return np.dtype(np.uint8)

    @property
    def reach(self) -> float:
        """Where a group's largest magnitude is put, when rounding to the nearest."""
        return self.high

    @property
    def widest_step(self) -> float:
        """The largest distance between neighbours."""
        return 1.0

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        """Codes for values within the grid: the nearest, or one drawn by uniform `noise`.

        Noise of 0 always rounds up, and noise of 1 down.
        """
        raise NotImplementedError

    def decode(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        raise NotImplementedError

    def looked_up(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        """`decode`, which may index a table. That is quicker, but XLA fuses it into no dot."""
        return self.decode(codes, dtype)


class Integers(Grid):
    """Unsigned, or in two's complement."""

    is_integer = True

    @property
    def storage(self) -> np.dtype:
        return np.dtype(np.int8 if self.bits == 8 and self.low else np.uint8)

    @property
    def reach(self) -> float:
        # With so few levels, the outer halves of the last steps are worth using. Stopping just
        # short of them keeps the largest value off a tie, which a last bit would decide.
        return self.high + 0.499 if self.bits < 8 else self.high

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        codes = _round(x, noise).astype(jnp.int32)
        return (codes if self.bits == 8 else codes & (2**self.bits - 1)).astype(self.storage)

    def decode(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        if self.low and self.bits < 8:
            sign = 2 ** (self.bits - 1)
            codes = (codes.astype(jnp.int32) ^ sign) - sign
        return codes.astype(dtype)


@dataclasses.dataclass(frozen=True)
class Floats(Grid):
    """Stored as bit patterns, since XLA on CPU widens a whole float8 array in order to slice it."""

    mantissa_bits: int
    least_exponent: int
    nan: int | None = None

    @property
    def widest_step(self) -> float:
        return 2.0 ** (math.frexp(self.high)[1] - 1 - self.mantissa_bits)

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        exponent = jnp.maximum(exponent_of(x), self.least_exponent)
        steps = _round(x * _power_of_two(self.mantissa_bits - exponent, x.dtype), noise)
        # A count of steps that reaches the next power of two carries into the exponent's field.
        size = jnp.abs(steps).astype(jnp.int32)
        size += (exponent - self.least_exponent) << self.mantissa_bits
        return (size | jnp.signbit(steps).astype(jnp.int32) << (self.bits - 1)).astype(jnp.uint8)

    def decode(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        # The fields fit in those of a float16, which processors convert far faster than float8.
        half, bits, sign = jnp.finfo(jnp.float16), codes.astype(jnp.uint16), 2 ** (self.bits - 1)
        size = (bits & (sign - 1)) << (half.nmant - self.mantissa_bits)
        if self.nan is not None:
            size = jnp.where(bits & (sign - 1) == self.nan, 0x7E00, size)
        value = lax.bitcast_convert_type(size, jnp.float16).astype(dtype)
        value *= 2.0 ** (self.least_exponent - half.minexp)
        # The sign comes last, or XLA would move that factor into the scale, which may overflow.
        return jnp.where(bits & sign != 0, -value, value)


@dataclasses.dataclass(frozen=True)
class Table(Grid):
    """Codes that index `levels`, which may be in any order."""

    levels: tuple[float, ...]

    @property
    def widest_step(self) -> float:
        return max(up - below for below, up in itertools.pairwise(sorted(self.levels)))

    def encode(self, x: jax.Array, noise: jax.Array | None) -> jax.Array:
        share = 0.5 if noise is None else noise
        ordered = sorted(set(self.levels))
        if self.bits <= 4:
            steps = itertools.pairwise(ordered)
            above = [(x > below + share * (up - below)).astype(jnp.uint8) for below, up in steps]
            rank = sum(above[1:], above[0])
        else:
            rank = jnp.zeros_like(x, jnp.uint8)
            for bit in reversed(range(self.bits)):
                trial = rank | 2**bit
                below = _gather(ordered[:-1] + [math.inf], trial - 1, x.dtype)
                rank = jnp.where(x > below, jnp.minimum(trial, len(ordered) - 1), rank)
            below, up = (_gather(ordered, n, x.dtype) for n in (jnp.maximum(rank, 1) - 1, rank))
            rank = jnp.where((x > below + share * (up - below)) | (rank == 0), rank, rank - 1)
        if tuple(ordered) == self.levels:
            return rank
        return _gather([self.levels.index(level) for level in ordered], rank, jnp.uint8)

    def decode(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        # Unlike a gather, a tree of selects can be fused into a product on any platform.
        def pick(levels: Sequence[float]) -> jax.Array:
            if (half := len(levels) // 2) == 0:
                return jnp.asarray(levels[0], dtype)
            return jnp.where(codes & half != 0, pick(levels[half:]), pick(levels[:half]))

        return pick(self.levels) if self.bits <= 4 else _gather(self.levels, codes, dtype)

    def looked_up(self, codes: jax.Array, dtype: DTypeLike) -> jax.Array:
        table = _beside(codes, self.levels, dtype)
        return table.at[codes].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _beside(index: jax.Array, table: Sequence[float], dtype: DTypeLike) -> jax.Array:
    """The table as an array. JAX can map a lookup over a sharded axis only if the table has it too."""
    if not jax.typeof(index).sharding.mesh.explicit_axes:
        return jnp.asarray(table, dtype)
    return jnp.asarray(table, dtype) + index[None][:0].sum(dtype=dtype)


def _gather(table: Sequence[float], index: jax.Array, dtype: DTypeLike) -> jax.Array:
    sharding = jax.typeof(index).sharding
    placed = sharding if any(sharding.spec.partitions) else None
    return (
        _beside(index, table, dtype)
        .at[index.astype(jnp.int32)]
        .get(mode="clip", out_sharding=placed)
    )


def _round(x: jax.Array, noise: jax.Array | None) -> jax.Array:
    if noise is None:
        return jnp.round(x)
    below = jnp.floor(x)
    return jnp.where(x - below > noise, below + 1, below)


def exponent_of(x: jax.Array) -> jax.Array:
    """`floor(log2(abs(x)))` for a normal number, from its bits. `frexp` is ten times the work."""
    size = jnp.abs(x)
    info = jnp.finfo(size.dtype)
    bits = lax.bitcast_convert_type(size, jnp.dtype(f"int{info.bits}"))
    return (bits >> info.nmant).astype(jnp.int32) + (info.minexp - 1)


def _power_of_two(exponent: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Exactly `2 ** exponent`, within the normal range of float32."""
    return lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Format:
    """A grid, and whatever its specification fixes about the scales.

    Attributes:
        group_size: How many values share a scale.
        scales: "e8m0" for powers of two, or the format in which the scales are quantized.
        plain: The format with the same grid that fixes neither.
    """

    grid: Grid
    group_size: int | None = None
    scales: str | None = None
    plain: str | None = None


def _table(levels: Sequence[float]) -> Table:
    return Table(len(levels).bit_length() - 1, min(levels), max(levels), tuple(map(float, levels)))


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

# The levels of GGUF's IQ4_NL and IQ4_XS.
IQ4_NL_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)

_E2M1 = Floats(4, -6, 6, mantissa_bits=1, least_exponent=0)
_E4M3 = Floats(8, -448, 448, mantissa_bits=3, least_exponent=-6, nan=0x7F)
_E5M2 = Floats(8, -57344, 57344, mantissa_bits=2, least_exponent=-14)

FORMATS: dict[str, Format] = {
    **{f"int{n}": Format(Integers(n, -(2 ** (n - 1)), 2 ** (n - 1) - 1)) for n in range(2, 9)},
    **{f"uint{n}": Format(Integers(n, 0, 2**n - 1)) for n in range(2, 9)},
    "nf4": Format(_table(NF4_LEVELS)),
    "iq4_nl": Format(_table(IQ4_NL_LEVELS)),
    "fp4": Format(_E2M1),
    "fp8_e4m3": Format(_E4M3),
    "fp8_e5m2": Format(_E5M2),
    "mxfp4": Format(_E2M1, group_size=32, scales="e8m0", plain="fp4"),
    "mxfp8": Format(_E4M3, group_size=32, scales="e8m0", plain="fp8_e4m3"),
    "nvfp4": Format(_E2M1, group_size=16, scales="fp8_e4m3", plain="fp4"),
}


def lookup(name: object, table: tuple[float, ...] | None = None) -> Format:
    """The format of this name. The one named "table" has the levels that come with the value."""
    if table is not None:
        if name != "table":
            raise ValueError(f'Only format="table" takes levels, and {name!r} has its own.')
        return _own_table(table)
    if name == "table":
        raise ValueError(
            'format="table" needs levels. Give them to `from_codes`, and use `quantize_like` to '
            "round an array to its result."
        )
    if not isinstance(name, str) or name not in FORMATS:
        raise ValueError(f"Unknown format {name!r}. The formats are {', '.join(FORMATS)}.")
    return FORMATS[name]


@functools.lru_cache(maxsize=64)
def _own_table(levels: tuple[float, ...]) -> Format:
    if len(levels) not in [2**bits for bits in range(2, 9)]:
        raise ValueError(f"A table has 4, 8, 16, 32, 64, 128 or 256 levels, not {len(levels)}.")
    if not all(map(math.isfinite, levels)) or not 0 < max(levels) > min(levels):
        raise ValueError(
            "A table's levels must be finite, not all equal, and one must be positive."
        )
    return Format(_table(levels))
