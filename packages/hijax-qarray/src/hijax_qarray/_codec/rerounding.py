"""Rounding new values into an array that is quantized already.

Quantizing from scratch at each step would ruin a weight. A 4-bit grid is fitted so that a group's
largest value rounds down, so each new fit is smaller than the last. And a calibrated weight owes
its accuracy to scales and codes that no plain fit would choose again. So each group keeps its grid
while its values fit, and takes a new one only if that brings it closer to them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hijax_qarray._codec import encoding
from hijax_qarray._codec.decoding import (
    Coded,
    Coding,
    Part,
    any_in_group,
    per_element,
    per_group,
    values_of,
)
from hijax_qarray._codec.encoding import Onto, Parts
from hijax_qarray._codec.recipes import Recipe

# A group has shrunk once a new fit would need less than this share of its scale.
_SHRUNK = 7 / 8


class _Rounding(NamedTuple):
    """Unpacked codes, their scales and shifts, and the numbers that they stand for."""

    codes: jax.Array
    parts: Parts
    values: jax.Array

    @classmethod
    def of(cls, codes: jax.Array, parts: Parts, coding: Coding) -> "_Rounding":
        return cls(codes, parts, values_of(codes, *encoding.numbers_of(parts, coding), coding))


class _Span(NamedTuple):
    """For each entry, the least and greatest values of its grid, and the widest step between two."""

    low: jax.Array
    high: jax.Array
    step: jax.Array


@functools.partial(jax.jit, static_argnums=(3, 4))
def moved(
    old: Coded, change: jax.Array, noise: jax.Array | None, recipe: Recipe, calibration: str
) -> Coded:
    """`old + change`, rounded into `old`."""
    return round_into(_taken_apart(old).values + change, noise, old, recipe, calibration)


@functools.partial(jax.jit, static_argnums=(3, 4))
def round_into(
    x: jax.Array, noise: jax.Array | None, old: Coded, recipe: Recipe, calibration: str
) -> Coded:
    """Round `x` into `old`: to the nearest codes, or without bias to those that `noise` draws."""
    coding, before, family = recipe.coding, _taken_apart(old), _family(old, recipe)
    is_same = _is_same(x, old, before.values)
    x = jnp.where(is_same, before.values, x.astype(coding.wide))
    finite = jnp.isfinite(x)
    x = jnp.where(finite, x, 0)
    # Entries that are not finite get no say in the choice of a grid.
    start = before._replace(values=jnp.where(finite, before.values, 0))
    if noise is not None:
        span = _span(before.parts, coding)
        if family is not None:  # A group with no scale must not regrid the others for a tiny step.
            widest = per_element(per_group(jnp.max, _spread(span.step, x), family), family)
            span = span._replace(step=jnp.where(span.step > 0, span.step, widest))
        x, noise = _drawn_at_the_ends(x, noise, span)

    def regridded(was: _Rounding, kept: _Rounding, onto: Onto, cell: Coding) -> _Rounding:
        new = _Rounding.of(*encoding.fitted(x, noise, recipe, calibration, onto), coding)
        if noise is None:
            takes = _is_closer(x, was, kept, new, coding, cell, calibration == "mse")
        else:
            takes = _is_needed(x, start.values, kept, new, coding, cell)
        return _chosen(_spread(per_element(takes, cell), x), new, kept, coding)

    after = regridded(start, _on_its_grid(x, noise, start, coding), before.parts, coding)
    if family is not None:
        # Quantized scales have a grid too, which only all the groups that share it can leave.
        # That of zero points holds whole numbers, and stays.
        onto = None, None if coding.additive else before.parts[1]
        after = after._replace(values=jnp.where(finite, after.values, 0))
        after = regridded(after, after, onto, family)
    result = encoding.assembled(after.codes, after.parts, coding)
    was_touched = per_element(any_in_group(~is_same, coding), coding)
    return encoding.spoiled(result, ~finite & (was_touched | jnp.isfinite(result.wide())))


@functools.partial(jax.jit, static_argnums=2)
def reconciled(
    master: jax.Array, q: Coded, recipe: Recipe, slack: jax.Array | float = 0.0
) -> tuple[jax.Array, jax.Array]:
    """`master`, with the values of `q` in each group that `round_into` would not have left so.

    The second result is what rounding has dropped from the first. Each entry may have been off by
    `slack` when it was rounded, and by the precision of the dtype.
    """
    coding, own, x = recipe.coding, _taken_apart(q), master.astype(recipe.coding.wide)
    span, grid = _span(own.parts, coding), coding.grid
    precision = float(jnp.finfo(coding.dtype).eps) + 4 * float(jnp.finfo(coding.wide).eps)
    slack = slack + precision * (jnp.abs(own.values) + span.step)
    x -= jnp.clip(x - own.values, -slack, slack)
    has_other_code = (_on_its_grid(x, None, own, coding).codes != own.codes) | ~jnp.isfinite(x)

    # Beyond the ends of a grid, every value has the same code. But rounding would have taken a new
    # grid, unless clipping cost less than the half steps and the clipping of that one.
    clipping = lambda span: jnp.abs(x - jnp.clip(x, span.low, span.high))

    def is_clipped(allowed: jax.Array, cell: Coding) -> jax.Array:
        unit = _unit(x, own.values, cell)
        excess = (clipping(span) / unit) ** 2 - (allowed / unit) ** 2
        return per_element(per_group(jnp.sum, excess, cell) > 0, cell)

    fitted = _span(
        encoding.fit(*encoding.ranges(x, recipe), recipe, encoding.Aim(), own.parts), coding
    )
    is_stale = has_other_code | is_clipped(clipping(fitted) + fitted.step / 2, coding)
    if (family := _family(q, recipe)) is not None:
        size = per_element(per_group(jnp.max, jnp.abs(x), family), family)
        is_stale |= is_clipped(size * (grid.widest_step / (grid.high - grid.low)), family)
    is_stale = per_element(any_in_group(is_stale, coding), coding)
    master = jnp.where(is_stale, own.values.astype(master.dtype), master)
    return master, master - own.values.astype(master.dtype)


def _spread(part: jax.Array, x: jax.Array) -> jax.Array:
    """`part`, with the shape and the sharding of `x`."""
    return part + jnp.zeros_like(x, part.dtype)


def _taken_apart(q: Coded) -> _Rounding:
    own = _Rounding.of(q.codes(), q.parts, q.coding)
    # Decoding brings back some of the values that overflow on the way.
    dense = q.dense().astype(q.coding.wide)
    return own._replace(values=jnp.where(jnp.isfinite(own.values), own.values, dense))


def _is_same(x: jax.Array, old: Coded, values: jax.Array) -> jax.Array:
    """Where `x` is what `old` stands for, exactly or as a narrower dtype shows it."""
    coding, wide = old.coding, x.astype(values.dtype)
    is_same = (wide == values) | (jnp.isnan(wide) & jnp.isnan(values))
    for dtype in {np.dtype(x.dtype), coding.dtype}:
        if dtype.itemsize < coding.wide.itemsize:
            shown = encoding.narrowed(old.dense() if dtype == coding.dtype else values, dtype)
            is_same |= shown.astype(wide.dtype) == wide
    return is_same


def _span(parts: Parts, coding: Coding) -> _Span:
    grid, (scale, shift) = coding.grid, encoding.numbers_of(parts, coding)
    each = coding._replace(shape=scale.shape, blocks=(1,) * scale.ndim)
    ends = [
        values_of(grid.encode(jnp.full_like(scale, level), None), scale, shift, each)
        for level in (grid.low, grid.high)
    ]
    per_grid = jnp.minimum(*ends), jnp.maximum(*ends), jnp.abs(scale) * grid.widest_step
    return _Span(*(per_element(x, coding) for x in per_grid))


def _on_its_grid(
    x: jax.Array, noise: jax.Array | None, old: _Rounding, coding: Coding
) -> _Rounding:
    """`x` under the old scales. An entry keeps its code on a tie, as between 0 and -0."""
    new = _Rounding.of(encoding.finite_codes(x, old.parts, coding, noise), old.parts, coding)
    stays = x == old.values
    if noise is None:
        stays |= jnp.abs(x - old.values) <= jnp.abs(x - new.values)
    codes = jnp.where(stays, old.codes, new.codes)
    return _Rounding(codes, old.parts, jnp.where(stays, old.values, new.values))


def _drawn_at_the_ends(x: jax.Array, noise: jax.Array, span: _Span) -> tuple[jax.Array, jax.Array]:
    """Round each value that lies just outside its grid to the end, or to one step beyond it.

    A new grid rounds the whole group afresh. In this way a tiny step outward brings one only with
    a tiny probability. The noise that comes back is uniform again, whichever way a value went.
    """
    end = jnp.clip(x, span.low, span.high)
    beyond = end + jnp.sign(x - end) * span.step
    chance = jnp.abs(x - end) / encoding.nonzero(span.step)
    is_drawn = (chance > 0) & (chance < 1) & (span.step > 0) & jnp.isfinite(beyond)
    leaves = noise < chance
    rest = jnp.where(leaves, noise, noise - chance) / jnp.where(leaves, chance, 1 - chance)
    drawn = jnp.where(leaves, beyond, end)
    return jnp.where(is_drawn, drawn, x), jnp.where(is_drawn, rest, noise)


def _misfits(
    x: jax.Array, kept: _Rounding, new: _Rounding, coding: Coding, cell: Coding, margin: float
) -> tuple[jax.Array, jax.Array]:
    """Which cells have a value more than `margin` steps outside its grid, and which have shrunk."""
    span = _span(kept.parts, coding)
    is_inside = (x >= span.low - margin * span.step) & (x <= span.high + margin * span.step)
    is_outside = ~(is_inside & jnp.isfinite(span.step)) & (x != kept.values)
    old_step, new_step = (
        per_group(jnp.max, _spread(step, x), cell)
        for step in (span.step, _span(new.parts, coding).step)
    )
    return any_in_group(is_outside, cell), new_step < _SHRUNK * old_step


def _unit(x: jax.Array, old: jax.Array, cell: Coding) -> jax.Array:
    """A size for each cell in which errors can be squared, and whose reciprocal is normal."""
    size = jnp.maximum(jnp.abs(x), jnp.where(jnp.isfinite(old), jnp.abs(old), 0))
    tiny = float(jnp.finfo(x.dtype).tiny)
    return per_element(jnp.clip(per_group(jnp.max, size, cell), tiny, 2.0**-20 / tiny), cell)


def _is_closer(
    x: jax.Array,
    was: _Rounding,
    kept: _Rounding,
    new: _Rounding,
    coding: Coding,
    cell: Coding,
    least_error: bool,
) -> jax.Array:
    """Which cells take the `new` grid when rounding to the nearest."""
    has_left, has_shrunk = _misfits(x, kept, new, coding, cell, margin=0.5)
    unit = _unit(x, was.values, cell)
    error = lambda own: per_group(jnp.sum, (own.values / unit - x / unit) ** 2, cell)
    if least_error:
        return jnp.where(has_left, ~(error(new) >= error(kept)), error(new) < error(kept))
    # A value that has left is clipped only if the new grid would be further off than no step at
    # all. A NaN takes the new grid too: an old one is mended, and a scale's overflow shows.
    return jnp.where(has_left, ~(error(new) >= error(was)), has_shrunk & (error(new) < error(kept)))


def _is_needed(
    x: jax.Array, old: jax.Array, kept: _Rounding, new: _Rounding, coding: Coding, cell: Coding
) -> jax.Array:
    """Which cells take the `new` grid when rounding at random.

    The codes that were drawn must not decide this, or the result would be biased.
    """
    has_left, has_shrunk = _misfits(x, kept, new, coding, cell, margin=0.0)
    unit, span = _unit(x, old, cell), _span(new.parts, coding)
    # Quantized scales may lack the one that a group needs, and then the new grid is too short.
    has_shrunk &= ~any_in_group(
        jnp.abs(x - jnp.clip(x, span.low, span.high)) > span.step / 100, cell
    )
    old_step, new_step = _span(kept.parts, coding).step / unit, span.step / unit
    # A move of d adds a variance of at most d * step, and a new grid at most step ** 2 / 4.
    saved = jnp.abs(x / unit - old / unit) * old_step - new_step**2 / 4
    return has_left | (has_shrunk & (per_group(jnp.sum, saved, cell) > 0))


def _chosen(takes: jax.Array, new: _Rounding, old: _Rounding, coding: Coding) -> _Rounding:
    """`new` at the entries that `takes` marks, which are whole groups, and `old` elsewhere."""
    parts = _chosen_parts(any_in_group(takes, coding), new.parts, old.parts)
    codes = jnp.where(takes, new.codes, old.codes)
    return _Rounding(codes, parts, jnp.where(takes, new.values, old.values))


def _chosen_parts(takes: jax.Array, new: Parts, old: Parts) -> Parts:
    def chosen(new: Part, old: Part) -> Part:
        if isinstance(new, Coded) and isinstance(old, Coded):
            own = encoding.shaped(takes, new.coding)
            parts = _chosen_parts(any_in_group(own, new.coding), new.parts, old.parts)
            return encoding.assembled(jnp.where(own, new.codes(), old.codes()), parts, new.coding)
        assert not isinstance(new, Coded) and not isinstance(old, Coded)
        return jnp.where(takes, new, old)

    shift = None if new[1] is None or old[1] is None else chosen(new[1], old[1])
    return chosen(new[0], old[0]), shift


def _family(q: Coded, recipe: Recipe) -> Coding | None:
    """The blocks of entries whose scales or offsets share a scale in turn, if any do."""
    coding, scale, shift = recipe
    shift = shift if coding.additive else None
    if not isinstance(scale, Recipe) and not isinstance(shift, Recipe):
        return None
    axes = range(len(coding.shape))
    if isinstance(scale, Recipe) and q.is_flat:
        stack = len(scale.coding.shape) - 1
        return coding._replace(blocks=tuple(scale.unit(a) if a < stack else None for a in axes))
    return coding._replace(blocks=tuple(map(Recipe(coding, scale, shift).unit, axes)))
