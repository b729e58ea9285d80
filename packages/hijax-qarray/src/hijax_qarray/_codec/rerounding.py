"""Rounding new values into an array that is quantized already.

Quantizing from scratch at each step would ruin a weight. A 4-bit grid is fitted so that a group's
largest value rounds down, so each new fit is smaller than the last. And a calibrated weight owes
its accuracy to scales and codes that no plain fit would choose again. So each group keeps its grid
while its values fit, and takes a new one only if that brings it closer to them.
"""

import functools
import math
from collections.abc import Callable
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
from hijax_qarray._codec.unfolding import folded, folded_array, unfolded, unfolded_array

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
    """For each group, the least and greatest values of its grid, and the widest step between two."""

    low: jax.Array
    high: jax.Array
    step: jax.Array

    def per_element(self, coding: Coding) -> "_Span":
        return _Span(*(per_element(x, coding) for x in self))


class _Cells(NamedTuple):
    """The sets of groups that change their grids together. Each method answers for every group.

    Attributes:
        coding: That of the array.
        blocks: For each axis of the scales, how many are in a cell, or None if all are. By default
            each group is a cell.
    """

    coding: Coding
    blocks: tuple[int | None, ...] | None = None

    def shared(self, reduce: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        """Reduce a number for each group to one for each cell."""
        if self.blocks is None:
            return x
        scales = self.coding._replace(shape=x.shape, blocks=self.blocks)
        return per_element(per_group(reduce, x, scales), scales) + jnp.zeros_like(x)

    def total(self, entries: jax.Array) -> jax.Array:
        return self.shared(jnp.sum, per_group(jnp.sum, entries, self.coding))

    def has(self, mask: jax.Array) -> jax.Array:
        return self.shared(jnp.max, any_in_group(mask, self.coding).astype(jnp.int8)) > 0

    def unit(self, x: jax.Array, old: _Span) -> jax.Array:
        """For each entry, a size in which errors can be squared, and whose reciprocal is normal."""
        step = jnp.where(jnp.isfinite(old.step), old.step, 0)
        size = jnp.maximum(per_group(jnp.max, jnp.abs(x), self.coding), step)
        tiny = float(jnp.finfo(size.dtype).tiny)
        return per_element(jnp.clip(self.shared(jnp.max, size), tiny, 2.0**-20 / tiny), self.coding)


@functools.partial(jax.jit, static_argnums=(3, 4))
def moved(
    old: Coded, change: jax.Array, noise: jax.Array | None, recipe: Recipe, calibration: str
) -> Coded:
    """`old + change`, rounded into `old`."""
    q, recipe = _unfolded(old, recipe)
    x = _taken_apart(q).values + unfolded_array(change, old.coding)
    noise = None if noise is None else unfolded_array(noise, old.coding)
    return folded(_round_into(x, noise, q, recipe, calibration), old.coding)


@functools.partial(jax.jit, static_argnums=(3, 4))
def round_into(
    x: jax.Array, noise: jax.Array | None, old: Coded, recipe: Recipe, calibration: str
) -> Coded:
    """Round `x` into `old`: to the nearest codes, or without bias to those that `noise` draws."""
    coding, (q, recipe) = recipe.coding, _unfolded(old, recipe)
    noise = None if noise is None else unfolded_array(noise, coding)
    return folded(_round_into(unfolded_array(x, coding), noise, q, recipe, calibration), coding)


def _round_into(
    x: jax.Array, noise: jax.Array | None, old: Coded, recipe: Recipe, calibration: str
) -> Coded:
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
            widest = family.shared(jnp.max, span.step)
            span = span._replace(step=jnp.where(span.step > 0, span.step, widest))
        x, noise = _drawn_at_the_ends(x, noise, span.per_element(coding))

    def regridded(was: _Rounding, kept: _Rounding, onto: Onto, cells: _Cells) -> _Rounding:
        new = _Rounding.of(*encoding.fitted(x, noise, recipe, calibration, onto), coding)
        if noise is None:
            takes = _is_closer(x, was, kept, new, cells, calibration == "mse")
        else:
            takes = _is_needed(x, start.values, kept, new, cells)
        return _chosen(takes, new, kept, coding)

    after = regridded(start, _on_its_grid(x, noise, start, coding), before.parts, _Cells(coding))
    if family is not None:
        # Quantized scales have a grid too, which only all the groups that share it can leave.
        # That of zero points holds whole numbers, and stays.
        onto = None, None if coding.additive else before.parts[1]
        after = after._replace(values=jnp.where(finite, after.values, 0))
        after = regridded(after, after, onto, family)
    result = encoding.assembled(after.codes, after.parts, coding)
    # A group that was not finite stays as it was, unless it was given other values or another scale.
    scale = result.numbers()[0]
    is_new = any_in_group(~is_same, coding) | (jnp.isfinite(scale) & (scale != old.numbers()[0]))
    return encoding.spoiled(result, ~finite & per_element(is_new, coding))


@functools.partial(jax.jit, static_argnums=2)
def reconciled(
    master: jax.Array, old: Coded, recipe: Recipe, slack: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """`master`, with the values of `old` in each group that `round_into` would not have left so.

    The second result is what rounding has dropped from the first. Each entry may have been off by
    `slack` when it was rounded, and by the precision of the dtype.
    """
    q, recipe = _unfolded(old, recipe)
    coding, own, grid = recipe.coding, _taken_apart(q), recipe.coding.grid
    span, precision = _span(own.parts, coding), float(jnp.finfo(coding.dtype).eps)
    precision += 4 * float(jnp.finfo(coding.wide).eps)
    allowed = precision * (jnp.abs(own.values) + per_element(span.step, coding))
    if slack is not None:
        allowed += unfolded_array(slack + jnp.zeros_like(master), old.coding).astype(coding.wide)
    master = unfolded_array(master, old.coding)
    x = master.astype(coding.wide)
    x -= jnp.clip(x - own.values, -allowed, allowed)
    has_other_code = (_on_its_grid(x, None, own, coding).codes != own.codes) | ~jnp.isfinite(x)

    # Beyond the ends of a grid, every value has the same code. But rounding would have taken a new
    # grid, unless clipping cost less than the half steps and the clipping of that one.
    def is_clipped(bound: jax.Array, cells: _Cells) -> jax.Array:
        unit = cells.unit(x, span)
        return cells.total((_overshoot(x, span, coding) / unit) ** 2 - (bound / unit) ** 2) > 0

    low, high = encoding.ranges(x, recipe)
    fitted = _span(encoding.fit(low, high, recipe, encoding.Aim(), own.parts), coding)
    bound = _overshoot(x, fitted, coding) + per_element(fitted.step / 2, coding)
    is_stale = any_in_group(has_other_code, coding) | is_clipped(bound, _Cells(coding))
    if (family := _family(q, recipe)) is not None:
        size = family.shared(jnp.max, jnp.maximum(-low, high))
        half_step = size * (grid.widest_step / (grid.high - grid.low))
        is_stale |= is_clipped(per_element(half_step, coding), family)
    exact = own.values.astype(master.dtype)
    master = jnp.where(per_element(is_stale, coding), exact, master)
    return folded_array(master, old.coding), folded_array(master - exact, old.coding)


def _unfolded(q: Coded, recipe: Recipe) -> tuple[Coded, Recipe]:
    q = unfolded(q)
    return q, recipe._replace(coding=q.coding)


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
    return _Span(jnp.minimum(*ends), jnp.maximum(*ends), jnp.abs(scale) * grid.widest_step)


def _overshoot(x: jax.Array, span: _Span, coding: Coding) -> jax.Array:
    """How far each value lies outside its grid."""
    low, high, _ = span.per_element(coding)
    return jnp.abs(x - jnp.clip(x, low, high))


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
    x: jax.Array, kept: _Rounding, old: _Span, new: _Span, cells: _Cells, margin: float
) -> tuple[jax.Array, jax.Array]:
    """Which cells have a value more than `margin` steps outside its grid, and which have shrunk."""
    reach = per_element(jnp.where(jnp.isfinite(old.step), margin * old.step, -1), cells.coding)
    is_outside = ~(_overshoot(x, old, cells.coding) <= reach) & (x != kept.values)
    has_shrunk = cells.shared(jnp.max, new.step) < _SHRUNK * cells.shared(jnp.max, old.step)
    return cells.has(is_outside), has_shrunk


def _is_closer(
    x: jax.Array, was: _Rounding, kept: _Rounding, new: _Rounding, cells: _Cells, least_error: bool
) -> jax.Array:
    """Which groups take the `new` grid when rounding to the nearest."""
    spans = _span(kept.parts, cells.coding), _span(new.parts, cells.coding)
    has_left, has_shrunk = _misfits(x, kept, *spans, cells, margin=0.5)
    # A value that has left is clipped only if the new grid would be further off than no step at all.
    rival = jnp.where(per_element(has_left, cells.coding), was.values, kept.values)
    rival, unit = kept.values if least_error else rival, cells.unit(x, spans[0])
    gain = cells.total((rival / unit - x / unit) ** 2 - (new.values / unit - x / unit) ** 2)
    # With a fused multiply-add, even two grids that are both exact can seem to differ.
    improves = (gain > 0) & cells.has(x != kept.values)
    # A NaN takes the new grid too: an old one is mended, and the overflow of a scale shows.
    return jnp.where(has_left, ~(gain <= 0), (has_shrunk | least_error) & improves)


def _is_needed(
    x: jax.Array, values: jax.Array, kept: _Rounding, new: _Rounding, cells: _Cells
) -> jax.Array:
    """Which groups take the `new` grid when rounding at random, given the old `values`.

    The codes that were drawn must not decide this, or the result would be biased.
    """
    coding = cells.coding
    old, fitted = _span(kept.parts, coding), _span(new.parts, coding)
    has_left, has_shrunk = _misfits(x, kept, old, fitted, cells, margin=0.0)
    # Quantized scales may lack the one that a group needs, and then the new grid is too short.
    is_short = cells.has(_overshoot(x, fitted, coding) > per_element(fitted.step / 100, coding))
    unit = cells.unit(x, old)
    old_step, new_step = (per_element(span.step, coding) / unit for span in (old, fitted))
    # A move of d adds a variance of at most d * step, and a new grid at most step ** 2 / 4.
    saved = cells.total(jnp.abs(x / unit - values / unit) * old_step - new_step**2 / 4)
    return has_left | (has_shrunk & ~is_short & (saved > 0))


def _chosen(takes: jax.Array, new: _Rounding, old: _Rounding, coding: Coding) -> _Rounding:
    """`new` in the groups that `takes` marks, and `old` in the others."""
    mask = per_element(takes, coding)
    pick = lambda first, second: jnp.where(mask, first, second)
    parts = _chosen_parts(takes, new.parts, old.parts)
    return _Rounding(pick(new.codes, old.codes), parts, pick(new.values, old.values))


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


def _family(q: Coded, recipe: Recipe) -> _Cells | None:
    """The groups whose scales or offsets share a scale in turn, if any do."""
    coding, scale, shift = recipe
    nested = [
        part for part in (scale, shift if coding.additive else None) if isinstance(part, Recipe)
    ]
    if not nested:
        return None
    # Scales that were flattened are shared across every axis but those of a stack.
    own = len(nested[0].coding.shape) - 1 if q.is_flat else len(coding.scale_axes)

    def block(axis: int) -> int | None:
        units = [part.unit(axis) if axis < own else None for part in nested]
        return None if None in units else math.lcm(*filter(None, units))

    return _Cells(coding, tuple(map(block, range(len(coding.scale_axes)))))
