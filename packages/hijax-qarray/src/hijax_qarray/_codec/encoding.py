"""Choosing scales and codes for an array.

Scales are stored first, and codes are then chosen against what was stored. So the error of a
16-bit or quantized scale is not added to that of the codes.
"""

import functools
import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hijax_qarray._codec import decoding, formats, packing
from hijax_qarray._codec.axes import flattened
from hijax_qarray._codec.decoding import Coded, Coding, Part, any_in_group, per_element, per_group
from hijax_qarray._codec.recipes import Recipe, Storage

CALIBRATIONS = ("absmax", "mse", "signed")
# The calibration of `_operand`, which users do not choose.
OPERAND = "operand"

# The factors on a group's range that "mse" tries. They lie closest near 1, where 8 bits do best.
_SHRINKS = tuple(1 - 0.55 * (n / 24) ** 1.5 for n in range(1, 25)) + (1.01, 1.02, 1.04, 1.07)

Parts: TypeAlias = "tuple[Part, Part | None]"
# Earlier scales and shifts. Where those are quantized in turn, new ones go on the same grid.
Onto: TypeAlias = "tuple[Part | None, Part | None]"
ANEW: Onto = None, None


class Aim(NamedTuple):
    """`signed` is the calibration. With `exact`, nothing is clipped, so rounding has no bias."""

    signed: bool = False
    exact: bool = False


def check_calibration(calibration: str, coding: Coding, *, is_random: bool) -> None:
    if calibration not in CALIBRATIONS:
        raise ValueError(f"Unknown calibration {calibration!r}. The choices are {CALIBRATIONS}.")
    if calibration == "signed" and (not coding.symmetric or coding.definition.scales):
        raise ValueError(
            'calibration="signed" needs a symmetric format whose scales can be negative, and this '
            f'{coding.format} is not one. Use "absmax" or "mse".'
        )
    if is_random and calibration == "mse":
        raise ValueError(
            'calibration="mse" clips large values, so rounding with `key` could not be '
            "unbiased. Use one or the other."
        )


def noise_for(key: jax.Array | None, x: jax.Array, coding: Coding) -> jax.Array | None:
    """Uniform noise with which to round `x` at random, or None without a key."""
    if key is None:
        return None
    sharding = jax.typeof(x).sharding
    placed = sharding if any(sharding.spec.partitions) else None
    noise = jax.random.uniform(key, x.shape, decoding.wide_dtype(x.dtype), out_sharding=placed)
    return noise.astype(coding.wide)


@functools.partial(jax.jit, static_argnums=(2, 3))
def encode(x: jax.Array, noise: jax.Array | None, recipe: Recipe, calibration: str) -> Coded:
    """Quantize `x`: to the nearest codes, or to those that uniform `noise` draws."""
    x = x.astype(recipe.coding.wide)
    if calibration == OPERAND:
        return _operand(x, noise, recipe)
    finite = jnp.isfinite(x)
    codes, parts = fitted(jnp.where(finite, x, 0), noise, recipe, calibration)
    return spoiled(assembled(codes, parts, recipe.coding), ~finite)


def _operand(x: jax.Array, noise: jax.Array | None, recipe: Recipe) -> Coded:
    """A product's input or cotangent in a symmetric format of 8 bits, of which nothing is clipped.

    This runs for each product of each step, so it finds range and faults in one reduction.
    """
    coding = recipe.coding
    largest = per_group(jnp.max, jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)), coding)
    scale, _ = fit(-largest, largest, recipe, Aim(exact=True))
    assert not isinstance(scale, Coded)
    scale = jnp.where(jnp.isinf(largest), _not_a_number(scale), scale)
    codes = codes_for(
        jnp.where(jnp.isfinite(x), x, 0), *numbers_of((scale, None), coding), coding, noise
    )
    return Coded(codes, scale, coding)


def _not_a_number(scale: jax.Array) -> float:
    return 255 if scale.dtype == jnp.uint8 else jnp.nan


def fitted(
    x: jax.Array, noise: jax.Array | None, recipe: Recipe, calibration: str, onto: Onto = ANEW
) -> tuple[jax.Array, Parts]:
    """Unpacked codes for a finite `x`, and the scales and shifts that were chosen for it."""
    coding, (low, high) = recipe.coding, ranges(x, recipe)
    if calibration == "mse":
        low, high, onto = _least_error(x, low, high, recipe, onto)
    parts = fit(low, high, recipe, Aim(calibration == "signed", noise is not None), onto)
    # Only a grid that was fitted exactly is sure to end within the range of its group.
    if calibration == "mse" or not coding.symmetric or recipe.scale != coding.wide:
        return finite_codes(x, parts, coding, noise), parts
    return codes_for(x, *numbers_of(parts, coding), coding, noise), parts


def finite_codes(x: jax.Array, parts: Parts, coding: Coding, noise: jax.Array | None) -> jax.Array:
    """Codes for `x` under these scales, of which none overflows the dtype unless `x` does."""
    scale, shift = numbers_of(parts, coding)
    fits = per_group(jnp.max, jnp.abs(x), coding) <= float(jnp.finfo(coding.dtype).max)
    return codes_for(x, scale, shift, coding, noise, _finite_levels(scale, shift, fits, coding))


def spoiled(q: Coded, bad: jax.Array) -> Coded:
    """A group that held a NaN or an infinity must never come back as plausible numbers."""
    groups = any_in_group(bad, q.coding)

    def spoil(part: Part) -> Part:
        if isinstance(part, Coded):
            own = shaped(groups, part.coding)
            if (nan := getattr(part.coding.grid, "nan", None)) is None:
                return spoiled(part, own)
            return Coded(jnp.where(own, nan, part.stored), part.affine, part.coding)
        own = groups if part.ndim == groups.ndim else groups[..., None]
        return jnp.where(own, _not_a_number(part), part)

    if isinstance(q.affine, tuple):
        return Coded(q.stored, (spoil(q.affine[0]), q.affine[1]), q.coding)
    return Coded(q.stored, spoil(q.affine), q.coding)


def shaped(per_block: jax.Array, inner: Coding) -> jax.Array:
    """One number for each block, in the shape in which the scales are quantized."""
    same = per_block.shape == inner.shape
    return per_block if same else flattened(per_block, len(inner.shape) - 1)


def assembled(codes: jax.Array, parts: Parts, coding: Coding) -> Coded:
    if coding.packed_axis is not None:
        codes = packing.pack(codes, coding.packed_axis, coding.grid.bits)
    return Coded.of(codes, *parts, coding)


def numbers_of(parts: Parts, coding: Coding) -> tuple[jax.Array, jax.Array | None]:
    scale, shift = parts
    return decoding.scales_of(scale, coding), None if shift is None else decoding.numbers(
        shift, coding
    )


def narrowed(x: jax.Array, dtype: np.dtype) -> jax.Array:
    # XLA may drop a conversion that another one undoes.
    return lax.optimization_barrier(x.astype(dtype))


def ranges(x: jax.Array, recipe: Recipe) -> tuple[jax.Array, jax.Array]:
    """What each group's grid must cover. That includes zero, unless an offset can go anywhere."""
    coding = recipe.coding
    if not coding.additive or isinstance(recipe.shift, Recipe) or not x.size:
        return per_group(jnp.min, x, coding), per_group(jnp.max, x, coding)
    return per_group(jnp.min, x, coding, math.inf), per_group(jnp.max, x, coding, -math.inf)


def nonzero(scale: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(scale) > 0, scale, 1)


def _least_scale(low: jax.Array, high: jax.Array, coding: Coding) -> jax.Array:
    """The smallest normal number, or its negative if unsigned codes stand for negative values."""
    is_negative = (high < -low) & (coding.symmetric and coding.grid.low >= 0)
    return jnp.where(is_negative, -1, 1).astype(low.dtype) * jnp.finfo(low.dtype).tiny


def _symmetric_scale(low: jax.Array, high: jax.Array, coding: Coding, aim: Aim) -> jax.Array:
    grid, largest = coding.grid, jnp.maximum(-low, high)
    if grid.low >= 0:
        return jnp.where(high >= -low, high, low) / grid.high
    if not aim.signed:
        return largest / min(grid.high if aim.exact else grid.reach, -grid.low)
    size = largest / -grid.low
    if aim.exact:
        size = jnp.maximum(size, jnp.minimum(-low, high) / grid.high)
    return jnp.where(high > -low, -size, size)


def fit(
    low: jax.Array,
    high: jax.Array,
    recipe: Recipe,
    aim: Aim,
    onto: Onto = ANEW,
) -> Parts:
    """The stored scales and shifts that map each range onto the grid."""
    coding, grid = recipe.coding, recipe.coding.grid

    def store_scale(scale: jax.Array) -> Part:
        # XLA flushes a subnormal scale to zero, which would erase its group.
        is_lost = (scale == 0) & (high > low)
        scale = jnp.where(is_lost, _least_scale(low, high, coding), scale)
        # The two that round to the nearest do so by their definitions.
        nearest = not aim.exact and (aim.signed or coding.definition.scales is not None)
        return _store(scale, recipe.scale, None if nearest else scale > 0, onto[0])

    if coding.definition.scales == "e8m0":
        # The specification clips a group's largest values by up to an eighth, which biases training.
        exponents = _exponents(jnp.maximum(-low, high), grid, aim.exact or bool(coding.gradients))
        return _store(exponents, recipe.scale, None, onto[0]), None
    if recipe.shift is None:
        return store_scale(_symmetric_scale(low, high, coding, aim)), None
    if coding.additive:
        steps = grid.high - grid.low
        wanted = low - grid.low * (high / steps - low / steps)
        shift = _store(wanted, recipe.shift, jnp.zeros_like(low, bool), onto[1])
        offset = decoding.numbers(shift, coding)
        # Halves, since a range may be wider than the largest float.
        scale = jnp.maximum((high / 2 - offset / 2) / (grid.high / 2), 0)
        if grid.low < 0:
            scale = jnp.maximum(scale, (low / 2 - offset / 2) / (grid.low / 2))
        return store_scale(scale), shift
    # Rounding an integer zero point shifts the range by up to half a step.
    margin = 0.5 if aim.exact and grid.is_integer else 0.0
    steps = grid.high - grid.low - 2 * margin
    stored = store_scale(high / steps - low / steps)
    scale = decoding.numbers(stored, coding)
    start = jnp.where(scale < 0, high, low) / nonzero(scale)
    zero_point = jnp.where(jnp.abs(scale) > 0, grid.low + margin - start, 0)
    zero_point = jnp.round(zero_point) if grid.is_integer else zero_point
    return stored, _store(zero_point, recipe.shift, None, onto[1], whole=True)


def _exponents(largest: jax.Array, grid: formats.Grid, exact: bool) -> jax.Array:
    """E8M0 scales, which put each largest magnitude in the grid's last binade."""
    exponent, (top_fraction, top) = formats.exponent_of(largest) + 1, math.frexp(grid.high)
    if exact:
        info, whole = jnp.finfo(largest.dtype), jnp.dtype(f"int{8 * largest.dtype.itemsize}")
        mantissa = lax.bitcast_convert_type(largest, whole) & (2**info.nmant - 1)
        exponent += (mantissa > int((2 * top_fraction - 1) * 2**info.nmant)).astype(jnp.int32)
    # Code 0 is a subnormal number, which XLA reads as zero.
    return jnp.where(largest > 0, jnp.clip(exponent - top + 127, 1, 254), 0)


def _store(
    wanted: jax.Array,
    storage: Storage,
    up: jax.Array | None,
    onto: "Part | None",
    whole: bool = False,
) -> Part:
    """Round scales or shifts to their storage: `up` or down, or with None to the nearest."""
    if isinstance(storage, Recipe):
        return _quantized(wanted, storage, up, onto, whole)
    if jnp.issubdtype(storage, jnp.integer):
        info = jnp.iinfo(storage)
        new = jnp.clip(
            wanted if wanted.dtype.kind == "i" else jnp.round(wanted), info.min, info.max
        )
        return new.astype(storage)
    return wanted if storage == wanted.dtype else _in_16_bits(wanted, storage, up)


def _in_16_bits(wanted: jax.Array, dtype: np.dtype, up: jax.Array | None) -> jax.Array:
    nearest = narrowed(wanted, dtype)
    got = nearest.astype(wanted.dtype)
    if up is None:  # A subnormal may be far too small, and would clip its group.
        outward = jnp.abs(got) < jnp.minimum(jnp.abs(wanted), float(jnp.finfo(dtype).tiny))
        step = outward.astype(jnp.int16)
    else:
        wrong = jnp.where(up, got < wanted, got > wanted)
        step = jnp.where(jnp.abs(got) < jnp.abs(wanted), 1, -1) * wrong.astype(jnp.int16)
    moved = lax.bitcast_convert_type(lax.bitcast_convert_type(nearest, jnp.int16) + step, dtype)
    moved = jnp.where(jnp.isinf(moved), nearest, moved)
    return jnp.where(jnp.isfinite(nearest), moved, jnp.nan)


def _quantized(
    wanted: jax.Array, recipe: Recipe, up: jax.Array | None, onto: "Part | None", whole: bool
) -> Coded:
    """Quantize scales or shifts. With `whole`, they are zero points, which round to the nearest."""
    coding, grid = recipe.coding, recipe.coding.grid
    x = shaped(wanted, coding)
    aim = Aim(exact=True)
    parts = onto.parts if isinstance(onto, Coded) else fit(*ranges(x, recipe), recipe, aim)
    scale, shift = numbers_of(parts, coding)
    noise = None
    if up is None and not whole and grid.is_integer:
        up = wanted > 0  # The nearest may be zero, which would erase a group.
    if up is not None:
        noise = (shaped(up, coding) != per_element(scale > 0, coding)).astype(x.dtype)
    return assembled(codes_for(x, scale, shift, coding, noise), parts, coding)


def _levels(x: jax.Array, scale: jax.Array, shift: jax.Array | None, coding: Coding) -> jax.Array:
    """Where `x` falls on the grid."""
    # XLA may multiply by a reciprocal, and that of a huge scale would be flushed to zero.
    # With an offset, the range itself may be more than the largest float.
    huge = jnp.abs(scale) > jnp.finfo(scale.dtype).max / (1024 if coding.additive else 8)
    shrink = per_element(jnp.where(huge, 0.125, 1).astype(scale.dtype), coding)
    divisor = nonzero(per_element(scale, coding) * shrink)
    if shift is None:
        return x * shrink / divisor
    if coding.additive:
        return (x * shrink - per_element(shift, coding) * shrink) / divisor
    return x * shrink / divisor + per_element(shift, coding)


def codes_for(
    x: jax.Array,
    scale: jax.Array,
    shift: jax.Array | None,
    coding: Coding,
    noise: jax.Array | None,
    bounds: tuple[jax.Array, jax.Array] | None = None,
) -> jax.Array:
    grid = coding.grid
    low, high = (per_element(x, coding) for x in bounds) if bounds else (grid.low, grid.high)
    return grid.encode(jnp.clip(_levels(x, scale, shift, coding), low, high), noise)


def _finite_levels(
    scale: jax.Array, shift: jax.Array | None, fits: jax.Array, coding: Coding
) -> tuple[jax.Array, jax.Array]:
    """The least and greatest levels whose values are finite, for each group that `fits` the dtype."""
    grid, info = coding.grid, jnp.finfo(coding.dtype)
    each = coding._replace(shape=scale.shape, blocks=(1,) * scale.ndim)
    ends = [_levels(jnp.full_like(scale, side * info.max), scale, shift, each) for side in (-1, 1)]

    def inward(level: jax.Array, last: float, noise: int) -> jax.Array:
        level = jnp.clip(level, grid.low, grid.high)
        nearest, rounded = grid.encode(level, None), grid.encode(level, jnp.full_like(level, noise))
        finite = jnp.isfinite(
            narrowed(decoding.in_dtype(nearest, scale, shift, each), coding.dtype)
        )
        level = grid.decode(jnp.where(finite, nearest, rounded), scale.dtype)
        return jnp.where(fits & (jnp.abs(scale) > 0), level, last)

    return inward(jnp.minimum(*ends), grid.low, 0), inward(jnp.maximum(*ends), grid.high, 1)


def _least_error(
    x: jax.Array, low: jax.Array, high: jax.Array, recipe: Recipe, onto: Onto
) -> tuple[jax.Array, jax.Array, Parts]:
    """The ranges that give the least squared error, and the parts that the whole ranges give."""
    coding = recipe.coding
    size = per_element(nonzero(jnp.maximum(-low, high)), coding)
    first = fit(low, high, recipe, Aim(), onto)
    factors = _SHRINKS + (1.15, 1.3, 1.5) * (coding.definition.scales is not None)

    def shrunk(shrink: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not coding.additive:
            return low * shrink, high * shrink
        inset = (high / 2 - low / 2) * (1 - shrink)
        return low + inset, high - inset

    def error(shrink: jax.Array) -> jax.Array:
        parts = fit(*shrunk(shrink), recipe, Aim(), first)
        numbers = numbers_of(parts, coding)
        difference = decoding.values_of(codes_for(x, *numbers, coding, None), *numbers, coding) - x
        return per_group(jnp.sum, (difference / size) ** 2, coding)

    def consider(
        best: tuple[jax.Array, jax.Array], shrink: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], None]:
        found = error(shrink)
        better = found < best[0]
        return (jnp.where(better, found, best[0]), jnp.where(better, shrink, best[1])), None

    start = error(jnp.ones((), x.dtype)), jnp.ones_like(high)
    (_, shrink), _ = lax.scan(consider, start, jnp.asarray(factors, x.dtype))
    return *shrunk(shrink), first
