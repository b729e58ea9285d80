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

# The factors on a group's range that "mse" tries. They lie closest near 1, where 8 bits do best.
_SHRINKS = tuple(1 - 0.55 * (n / 24) ** 1.5 for n in range(1, 25)) + (1.01, 1.02, 1.04, 1.07)

Storage: TypeAlias = "np.dtype | Recipe"
Parts: TypeAlias = "tuple[Part, Part | None]"


class Recipe(NamedTuple):
    """A coding, and how its scales and shifts are stored: in a dtype, or quantized in turn."""

    coding: Coding
    scale: Storage
    shift: "Storage | None"

    def stacked(self, size: int) -> "Recipe":
        """The recipe for `size` such arrays along a new first axis."""
        old = self.coding
        packed = None if old.packed_axis is None else old.packed_axis + 1
        new = old._replace(shape=(size, *old.shape), blocks=(1, *old.blocks), packed_axis=packed)
        scale, shift = (p.stacked(size) if isinstance(p, Recipe) else p for p in self[1:])
        return Recipe(new, scale, shift)  # type: ignore[arg-type]

    def resized(self, axis: int, size: int) -> "Recipe":
        """The recipe for `size` entries along an axis that the scales have too."""
        new = self.coding.resized(axis, size)
        own = new.scale_axes.index(axis)
        count = new.scale_shape[own]
        scale, shift = (p.resized(own, count) if isinstance(p, Recipe) else p for p in self[1:])
        return Recipe(new, scale, shift)  # type: ignore[arg-type]

    def unit(self, axis: int) -> int | None:
        """Runs of this many entries along `axis` share nothing. It is None if they all do."""
        coding, unit = self.coding, self.coding.unit(axis)
        if (block := coding.blocks[axis]) is None:
            return None
        for part in self[1:]:
            if isinstance(part, Recipe):
                if (inner := part.unit(coding.scale_axes.index(axis))) is None:
                    return None
                unit = math.lcm(unit, block * inner)
        return unit


class _Kept(NamedTuple):
    """Earlier scales or shifts, and the groups that keep theirs.

    With no `groups` none does, but if they are quantized, the new ones go on their grid.
    """

    part: Part
    groups: jax.Array | None


class _Aim(NamedTuple):
    """`signed` is the calibration. With `exact`, nothing is clipped, so rounding has no bias."""

    signed: bool = False
    exact: bool = False


@functools.partial(jax.jit, static_argnums=(3, 4))
def encode(
    x: jax.Array, noise: jax.Array | None, like: Coded | None, recipe: Recipe, calibration: str
) -> Coded:
    """Quantize `x`. Each group that lies on the grid that it has in `like` keeps that grid."""
    coding, source = recipe.coding, x.dtype
    x = x.astype(decoding.wide_dtype(source))
    finite = jnp.isfinite(x)
    given, x = x.astype(coding.wide), jnp.where(finite, x, 0).astype(coding.wide)
    low, high = _range(x, recipe)
    fits = jnp.maximum(-low, high) <= _limit(coding.dtype)
    aim = _Aim(calibration == "signed", noise is not None)
    kept: tuple[_Kept | None, ...] = None, None
    if like is not None:
        old_codes, on_grid = _matched(given, like, source)
        kept = _keeping(like.parts, stay := ~any_in_group(~on_grid, coding))
    if calibration == "mse":
        low, high, first = _least_error(x, low, high, recipe)
        kept = _keeping(first, None) if like is None else kept
    parts = _fit(low, high, recipe, aim, kept)
    scale, shift = _numbers(parts, coding)
    # Only a grid that was fitted exactly is sure to end within the range of its group.
    overshoots = calibration == "mse" or not coding.symmetric or recipe.scale != coding.wide
    bounds = _finite_levels(scale, shift, fits, coding) if overshoots else None
    codes = _codes(x, scale, shift, coding, noise, bounds)
    if like is not None:
        for new, old in zip((scale, shift), like.numbers()):
            stay &= True if new is None else new == old
        codes = jnp.where(per_element(stay, coding), old_codes, codes)
    return _spoiled(_assembled(codes, parts, coding), ~jnp.isfinite(given))


def _spoiled(q: Coded, bad: jax.Array) -> Coded:
    """A group that held a NaN or an infinity must never come back as plausible numbers."""
    groups = any_in_group(bad, q.coding)

    def spoil(part: Part) -> Part:
        if isinstance(part, Coded):
            own = _shaped(groups, part.coding)
            if (nan := getattr(part.coding.grid, "nan", None)) is None:
                return _spoiled(part, own)
            return Coded(jnp.where(own, nan, part.stored), part.affine, part.coding)
        own = groups if part.ndim == groups.ndim else groups[..., None]
        return jnp.where(own, 255 if part.dtype == jnp.uint8 else jnp.nan, part)

    if isinstance(q.affine, tuple):
        return Coded(q.stored, (spoil(q.affine[0]), q.affine[1]), q.coding)
    return Coded(q.stored, spoil(q.affine), q.coding)


def _shaped(per_block: jax.Array, inner: Coding) -> jax.Array:
    """One number for each block, in the shape in which the scales are quantized."""
    same = per_block.shape == inner.shape
    return per_block if same else flattened(per_block, len(inner.shape) - 1)


def _assembled(codes: jax.Array, parts: Parts, coding: Coding) -> Coded:
    if coding.packed_axis is not None:
        codes = packing.pack(codes, coding.packed_axis, coding.grid.bits)
    return Coded.of(codes, *parts, coding)


def _keeping(parts: Parts, groups: jax.Array | None) -> tuple[_Kept | None, ...]:
    return tuple(None if part is None else _Kept(part, groups) for part in parts)


def _numbers(parts: Parts, coding: Coding) -> tuple[jax.Array, jax.Array | None]:
    scale, shift = parts
    return decoding.scales_of(scale, coding), None if shift is None else decoding.numbers(
        shift, coding
    )


def _matched(x: jax.Array, like: Coded, source: np.dtype) -> tuple[jax.Array, jax.Array]:
    """Codes for `x` under the scales of `like`, and where they give `x` back."""
    coding, numbers = like.coding, like.numbers()

    def gives_x(codes: jax.Array) -> jax.Array:
        wide = decoding.in_dtype(codes, *numbers, coding._replace(dtype=coding.wide))
        same = x == wide
        for dtype in {source, coding.dtype}:
            if dtype.itemsize < coding.wide.itemsize:
                same |= _narrowed(wide, dtype).astype(x.dtype) == x
        return same & jnp.isfinite(x)

    own, nearest = like.codes(), _codes(x, *numbers, coding, None)
    same = gives_x(own)
    return jnp.where(same, own, nearest), same | gives_x(nearest)


def _narrowed(x: jax.Array, dtype: np.dtype) -> jax.Array:
    # XLA may drop a conversion that another one undoes.
    return lax.optimization_barrier(x.astype(dtype))


def _range(x: jax.Array, recipe: Recipe) -> tuple[jax.Array, jax.Array]:
    """What each group's grid must cover. That includes zero, unless an offset can go anywhere."""
    coding = recipe.coding
    if not coding.additive or isinstance(recipe.shift, Recipe) or not x.size:
        return per_group(jnp.min, x, coding), per_group(jnp.max, x, coding)
    return per_group(jnp.min, x, coding, math.inf), per_group(jnp.max, x, coding, -math.inf)


def _nonzero(scale: jax.Array) -> jax.Array:
    return jnp.where(jnp.abs(scale) > 0, scale, 1)


def _symmetric_scale(low: jax.Array, high: jax.Array, coding: Coding, aim: _Aim) -> jax.Array:
    grid, largest = coding.grid, jnp.maximum(-low, high)
    if grid.low >= 0:
        return jnp.where(high >= -low, high, low) / grid.high
    if not aim.signed:
        return largest / min(grid.high if aim.exact else grid.reach, -grid.low)
    size = largest / -grid.low
    if aim.exact:
        size = jnp.maximum(size, jnp.minimum(-low, high) / grid.high)
    return jnp.where(high > -low, -size, size)


def _fit(
    low: jax.Array,
    high: jax.Array,
    recipe: Recipe,
    aim: _Aim,
    kept: tuple[_Kept | None, ...] = (None, None),
) -> Parts:
    """The stored scales and shifts that map each range onto the grid."""
    coding, grid = recipe.coding, recipe.coding.grid

    def store_scale(scale: jax.Array) -> Part:
        # The two that round to the nearest do so by their definitions.
        nearest = not aim.exact and (aim.signed or coding.definition.scales is not None)
        return _store(scale, recipe.scale, None if nearest else scale > 0, kept[0])

    if coding.definition.scales == "e8m0":
        exponents = _exponents(jnp.maximum(-low, high), grid, aim.exact)
        return _store(exponents, recipe.scale, None, kept[0]), None
    if recipe.shift is None:
        return store_scale(_symmetric_scale(low, high, coding, aim)), None
    if coding.additive:
        steps = grid.high - grid.low
        wanted = low - grid.low * (high / steps - low / steps)
        shift = _store(wanted, recipe.shift, jnp.zeros_like(low, bool), kept[1])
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
    start = jnp.where(scale < 0, high, low) / _nonzero(scale)
    zero_point = jnp.where(jnp.abs(scale) > 0, grid.low + margin - start, 0)
    zero_point = jnp.round(zero_point) if grid.is_integer else zero_point
    return stored, _store(zero_point, recipe.shift, None, kept[1], whole=True)


def _exponents(largest: jax.Array, grid: formats.Grid, exact: bool) -> jax.Array:
    """E8M0 scales, which put each largest magnitude in the grid's last binade."""
    (fraction, exponent), (top_fraction, top) = jnp.frexp(largest), math.frexp(grid.high)
    exponent += (exact & (fraction > top_fraction)).astype(exponent.dtype)
    # Code 0 is a subnormal number, which XLA reads as zero.
    return jnp.where(largest > 0, jnp.clip(exponent - top + 127, 1, 254), 0)


def _store(
    wanted: jax.Array,
    storage: Storage,
    up: jax.Array | None,
    kept: _Kept | None,
    whole: bool = False,
) -> Part:
    """Round scales or shifts to their storage: `up` or down, or with None to the nearest."""
    if isinstance(storage, Recipe):
        return _quantized(wanted, storage, up, kept, whole)
    if jnp.issubdtype(storage, jnp.integer):
        info = jnp.iinfo(storage)
        new = jnp.clip(
            wanted if wanted.dtype.kind == "i" else jnp.round(wanted), info.min, info.max
        )
        new = new.astype(storage)
    else:
        new = wanted if storage == wanted.dtype else _in_16_bits(wanted, storage, up)
    if kept is None or kept.groups is None or isinstance(kept.part, Coded):
        return new
    return jnp.where(kept.groups, kept.part, new)


def _in_16_bits(wanted: jax.Array, dtype: np.dtype, up: jax.Array | None) -> jax.Array:
    nearest = _narrowed(wanted, dtype)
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
    wanted: jax.Array, recipe: Recipe, up: jax.Array | None, kept: _Kept | None, whole: bool
) -> Coded:
    """Quantize scales or shifts. With `whole`, earlier ones keep their grid of whole numbers."""
    coding, grid = recipe.coding, recipe.coding.grid
    x = _shaped(wanted, coding)
    old, same, outer = None, None, (None, None)
    if kept is not None and isinstance(kept.part, Coded):
        old, stay = kept.part, jnp.ones(coding.scale_shape, bool)
        if kept.groups is not None:
            same = _shaped(kept.groups, coding)
        if same is not None and not whole:
            # A grid stays if a value needs it, and if it still has room for those that moved.
            level = _levels(x, *old.numbers(), coding)
            scaleless = per_element(old.numbers()[0] == 0, coding)
            room = (level >= grid.low) & (level <= grid.high) & ~scaleless
            needed = any_in_group(same & (x != 0), coding) | ~any_in_group(~same, coding)
            stay &= needed & ~any_in_group(~same & ~room, coding)
        outer = _keeping(old.parts, stay)  # type: ignore[assignment]
    parts = _fit(*_range(x, recipe), recipe, _Aim(exact=True), outer)
    scale, shift = _numbers(parts, coding)
    noise = None
    if up is None and not whole and grid.is_integer:
        up = wanted > 0  # The nearest may be zero, which would erase a group.
    if up is not None:
        noise = (_shaped(up, coding) != per_element(scale > 0, coding)).astype(x.dtype)
    codes = _codes(x, scale, shift, coding, noise)
    if old is not None and same is not None:
        codes = jnp.where(same & per_element(stay, coding), old.codes(), codes)
    return _assembled(codes, parts, coding)


def _levels(x: jax.Array, scale: jax.Array, shift: jax.Array | None, coding: Coding) -> jax.Array:
    """Where `x` falls on the grid."""
    # XLA may multiply by a reciprocal, and that of a huge scale would be flushed to zero.
    # With an offset, the range itself may be more than the largest float.
    huge = jnp.abs(scale) > jnp.finfo(scale.dtype).max / (1024 if coding.additive else 8)
    shrink = per_element(jnp.where(huge, 0.125, 1).astype(scale.dtype), coding)
    divisor = _nonzero(per_element(scale, coding) * shrink)
    if shift is None:
        return x * shrink / divisor
    if coding.additive:
        return (x * shrink - per_element(shift, coding) * shrink) / divisor
    return x * shrink / divisor + per_element(shift, coding)


def _codes(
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


def _limit(dtype: np.dtype) -> float:
    return float(jnp.finfo(dtype).max)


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
            _narrowed(decoding.in_dtype(nearest, scale, shift, each), coding.dtype)
        )
        level = grid.decode(jnp.where(finite, nearest, rounded), scale.dtype)
        return jnp.where(fits & (jnp.abs(scale) > 0), level, last)

    return inward(jnp.minimum(*ends), grid.low, 0), inward(jnp.maximum(*ends), grid.high, 1)


def _least_error(
    x: jax.Array, low: jax.Array, high: jax.Array, recipe: Recipe
) -> tuple[jax.Array, jax.Array, Parts]:
    """The ranges that give the least squared error, and the parts that the whole ranges give."""
    coding = recipe.coding
    size = per_element(_nonzero(jnp.maximum(-low, high)), coding)
    first = _fit(low, high, recipe, _Aim())
    factors = _SHRINKS + (1.15, 1.3, 1.5) * (coding.definition.scales is not None)

    def shrunk(shrink: jax.Array) -> tuple[jax.Array, jax.Array]:
        if not coding.additive:
            return low * shrink, high * shrink
        inset = (high / 2 - low / 2) * (1 - shrink)
        return low + inset, high - inset

    def error(shrink: jax.Array) -> jax.Array:
        parts = _fit(*shrunk(shrink), recipe, _Aim(), _keeping(first, None))
        numbers = _numbers(parts, coding)
        difference = decoding.values_of(_codes(x, *numbers, coding, None), *numbers, coding) - x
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
