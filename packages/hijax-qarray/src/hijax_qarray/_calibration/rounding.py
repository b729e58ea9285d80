"""Choosing scales and codes that keep a matrix's outputs, given the moments H of its inputs.

The squared error of the outputs is `trace(E.T H E)`, for an error E in the matrix `[inputs, outputs]`.
Write `H = (I + U) D (I + U).T`, with U strictly upper triangular and D diagonal. That error is then
the sum over rows j of `D[j] * |E[j] + sum(U[i, j] * E[i] for i < j)| ** 2`. So each row in turn is
rounded towards itself plus the weighted errors of the rows before it. This is GPTQ (Frantar et al.,
2022) in the form of LDLQ (Chee et al., 2023).

Which scale suits a group depends on where that feedback pushes its entries. So a short group is
rounded once with each candidate scale, and keeps the one that did best.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # It imports `linalg` at first use, which spares other programs a third of a second.
from jax import lax

from hijax_qarray._calibration.watching import Axes
from hijax_qarray._calibration.weights import Use
from hijax_qarray._codec import encoding, formats
from hijax_qarray._codec.axes import replaced
from hijax_qarray._codec.decoding import Coded, Coding, per_element, per_group, values_of
from hijax_qarray._codec.recipes import Recipe

# A longer group takes its scale before any feedback.
_LONGEST_TRIED = 128
# How many rows are rounded between two matrix products, where groups do not decide it.
_RUN = 32
# About how many numbers the trials of one group hold at a time, so that they stay in the cache.
_TILE = 2**17

# Each group's values as `level * scale + offset`.
_Affine = tuple[jax.Array, jax.Array | None]


class Feedback(NamedTuple):
    """U and D for the inputs in the order of `runs`, which are filled out with one past the last."""

    runs: np.ndarray
    upper: np.ndarray
    diagonal: np.ndarray

    @property
    def importance(self) -> np.ndarray:
        """D, in the inputs' own order."""
        return self.diagonal[np.argsort(self.runs.ravel())[: np.count_nonzero(self.diagonal)]]


def tried_size(coding: Coding, inputs: Axes) -> int | None:
    """The length of the groups, if each is a short run of inputs for one output."""
    axis = inputs[-1]
    others = (block for n, block in enumerate(coding.blocks) if n != axis and coding.shape[n] > 1)
    size = min(coding.blocks[axis] or math.inf, coding.shape[axis])
    return int(size) if set(others) <= {1} and 1 < size <= _LONGEST_TRIED else None


def cholesky(moments: np.ndarray) -> np.ndarray:
    """The lower factor. LAPACK reads a transpose without copying it, and is then much quicker."""
    return scipy.linalg.cholesky(moments.T, check_finite=False).T


def feedback(moments: np.ndarray, coding: Coding, inputs: Axes) -> Feedback:
    """The largest inputs go first, since the most rows are then left to make up for them."""
    count, importance = len(moments), np.append(moments.diagonal(), 0)
    if size := tried_size(coding, inputs):
        length = coding.shape[inputs[-1]]
        runs = np.arange(count).reshape(-1, length)
        runs = np.pad(runs, ((0, 0), (0, -length % size)), constant_values=count).reshape(-1, size)
        runs = np.take_along_axis(runs, np.argsort(-importance[runs], kind="stable"), axis=1)
        runs = runs[np.argsort(-importance[runs].sum(axis=1), kind="stable")]
    else:
        runs = np.argsort(-importance[:count], kind="stable")
        runs = np.pad(runs, (0, -count % _RUN), constant_values=count).reshape(-1, _RUN)
    is_real = runs.ravel() < count
    backward = runs.ravel()[is_real][::-1]
    factor = cholesky(moments.take(backward, 0).take(backward, 1))[::-1, ::-1]
    roots = factor.diagonal()
    upper, diagonal = (factor / roots).astype(np.float32), np.zeros(runs.size, np.float32)
    np.fill_diagonal(upper, 0)
    diagonal[is_real] = roots**2
    if not is_real.all():
        upper, real = np.zeros((runs.size,) * 2, np.float32), upper
        upper[np.ix_(is_real, is_real)] = real
    return Feedback(runs.astype(np.int32), upper, diagonal)


def _is_signed(coding: Coding) -> bool:
    """Whether a negative scale is allowed, and gives other levels than a positive one."""
    is_lopsided = not isinstance(coding.grid, formats.Floats)
    return coding.symmetric and not coding.definition.scales and is_lopsided


def _factors(coding: Coding) -> np.ndarray:
    """Pairs of factors to try on the two ends of a group's range. Negative ones turn it over."""
    grid = coding.grid
    if coding.definition.scales == "e8m0":
        return np.array([[0.5] * 2, [1] * 2, [2] * 2])
    size = math.prod(min(block or n, n) for n, block in zip(coding.shape, coding.blocks))
    # A step of the grid, as a share of its reach. A long group gains by clipping several.
    step = 0.25 if isinstance(grid, formats.Floats) else 2.0 ** (1 - grid.bits)
    least = max(-step * max(1.2, math.log2(size) - 3.8), -1.2)
    most = step * (1.2 if size <= _LONGEST_TRIED else 0.2)
    tries = lambda count: np.exp(np.linspace(least, min(most, 0.2), count))
    if not coding.symmetric:
        return np.stack(np.meshgrid(tries(5), tries(5)), axis=-1).reshape(-1, 2)
    turned = tries(8 * _is_signed(coding)) * grid.low / grid.high
    factors = np.concatenate([tries(24 - len(turned)), turned])
    return np.stack([factors, factors], axis=1)


def _candidates(w: jax.Array, recipe: Recipe) -> encoding.Parts:
    """The stored scales and shifts to try, along a new first axis."""
    coding, (low, high) = recipe.coding, encoding.ranges(w, recipe)
    aim, middle = encoding.Aim(_is_signed(coding)), low / 2 + high / 2 if coding.additive else 0
    if isinstance(recipe.scale, Recipe) and recipe.scale.coding.grid.bits <= 4:
        # A scale has so few levels that each is tried.
        grid, _ = encoding.fit(low, high, recipe, aim)
        assert isinstance(grid, Coded)
        with_code = lambda code: dataclasses.replace(grid, stored=jnp.full_like(grid.stored, code))
        return jax.vmap(with_code)(jnp.arange(2**grid.coding.grid.bits, dtype=jnp.uint8)), None
    # Scales that are quantized in turn must all be on one grid.
    kept = encoding.fit(low * 1.25, high * 1.25, recipe, aim)

    def fit(factors: jax.Array) -> encoding.Parts:
        ends = [middle + (end - middle) * factors[n] for n, end in enumerate((low, high))]
        return encoding.fit(jnp.minimum(*ends), jnp.maximum(*ends), recipe, aim, kept)

    return jax.vmap(fit)(jnp.asarray(_factors(coding), w.dtype))


def _chosen(candidates: encoding.Parts, choice: jax.Array) -> encoding.Parts:
    def pick(part: jax.Array) -> jax.Array:
        is_per_group = part.shape[1:] == choice.shape
        return (jnp.take_along_axis(part, choice[None], 0, mode="clip") if is_per_group else part)[
            0
        ]

    return jax.tree.map(pick, candidates)


def _affine(parts: encoding.Parts, coding: Coding) -> _Affine:
    scale, shift = encoding.numbers_of(parts, coding)
    return scale, shift if shift is None or coding.additive else -shift * scale


def _nearest(x: jax.Array, affine: _Affine, grid: formats.Grid) -> jax.Array:
    scale, offset = affine
    x = (x if offset is None else x - offset) / encoding.nonzero(scale)
    if isinstance(grid, formats.Table):
        levels = sorted(grid.levels)
        level = jnp.full_like(x, levels[0])
        for below, above in zip(levels, levels[1:]):  # noqa: RUF007
            level = jnp.where(x > (below + above) / 2, above, level)
    else:
        x = jnp.clip(x, grid.low, grid.high)
        level = jnp.round(x) if grid.is_integer else grid.decode(grid.encode(x, None), x.dtype)
    return level * scale if offset is None else level * scale + offset


def _searched(
    w: jax.Array, importance: jax.Array, candidates: encoding.Parts, coding: Coding
) -> encoding.Parts:
    """For each group, the candidate with the least weighted error when rounding to the nearest."""

    def error(parts: encoding.Parts) -> jax.Array:
        affine = jax.tree.map(lambda x: per_element(x, coding), _affine(parts, coding))
        return per_group(jnp.sum, importance * (_nearest(w, affine, coding.grid) - w) ** 2, coding)

    return _chosen(candidates, _least(lax.map(error, candidates)))


def _least(errors: jax.Array) -> jax.Array:
    """A scale that overflows its dtype gives NaN."""
    return jnp.argmin(jnp.where(jnp.isnan(errors), jnp.inf, errors), axis=0)


def _sweep(
    w: jax.Array, affine: _Affine, plan: Feedback, grid: formats.Grid
) -> tuple[jax.Array, jax.Array]:
    """Round `w[runs, rows, outputs]`, with scales `[runs, rows or 1, candidates, outputs]`.

    Returns the rounded values, and the candidate that each run and output chose.
    """
    (count, size, outputs), (_, own_rows, tries, _) = w.shape, affine[0].shape
    product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)
    columns = jnp.asarray(plan.upper, w.dtype).T.reshape(count, size, count * size)
    diagonal = jnp.asarray(plan.diagonal, w.dtype).reshape(count, size)

    def run(errors: jax.Array, n: jax.Array) -> tuple[jax.Array, jax.Array]:
        targets = w[n] + product(columns[n], errors.reshape(-1, outputs))
        within = lax.dynamic_slice_in_dim(columns[n], n * size, size, axis=1)

        def row(j: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            trials, loss = state
            pushed = product(within[j], trials.reshape(size, -1)).reshape(loss.shape)
            target = targets[j][None] + pushed
            own = jax.tree.map(lambda x: x[n, j if own_rows > 1 else 0], affine)
            value = _nearest(target, own, grid)
            loss += diagonal[n, j] * (target - value) ** 2
            return trials.at[j].set(w[n, j][None] - value), loss

        start = jnp.zeros((size, tries, outputs), w.dtype), jnp.zeros((tries, outputs), w.dtype)
        trials, loss = lax.fori_loop(0, size, row, start)
        choice = _least(loss)
        best = jnp.take_along_axis(trials, choice[None, None], axis=1, mode="clip")[:, 0]
        return errors.at[n].set(best), choice

    errors, choices = lax.scan(run, jnp.zeros_like(w), jnp.arange(count))
    return w - errors, choices


def _in_tiles(
    w: jax.Array, affine: _Affine, plan: Feedback, grid: formats.Grid
) -> tuple[jax.Array, jax.Array]:
    """`_sweep`, a few outputs at a time."""
    outputs = w.shape[-1]
    count = -(-outputs * w.shape[1] * affine[0].shape[2] // _TILE)
    width = -(-outputs // count)

    def split(x: jax.Array) -> jax.Array:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, count * width - outputs)])
        return jnp.moveaxis(x.reshape(*x.shape[:-1], count, width), -2, 0)

    found = lax.map(
        lambda tile: _sweep(tile[0], tile[1], plan, grid), jax.tree.map(split, (w, affine))
    )
    values, choices = (lax.collapse(jnp.moveaxis(x, 0, -2), x.ndim - 2) for x in found)
    return values[..., :outputs], choices[..., :outputs]


def _in_runs(x: jax.Array, use: Use, plan: Feedback) -> jax.Array:
    return use.as_matrix(x).at[plan.runs].get(mode="fill", fill_value=0)


def _trying_scales(
    w: jax.Array, candidates: encoding.Parts, plan: Feedback, coding: Coding, use: Use, size: int
) -> tuple[jax.Array, encoding.Parts]:
    """Feedback in which each run is a group of this size, and tries every candidate."""
    axis = use.inputs[-1]
    length = w.shape[axis]
    per_line = -(-length // size)
    groups = plan.runs[:, 0] // length * per_line + plan.runs[:, 0] % length // size
    shape = replaced(w.shape, axis, per_line)

    def by_run(parts: encoding.Parts) -> _Affine:
        return jax.tree.map(
            lambda x: use.as_matrix(x.reshape(shape))[groups], _affine(parts, coding)
        )

    affine = jax.tree.map(lambda x: x[:, None], jax.vmap(by_run, out_axes=1)(candidates))
    values, choices = _in_tiles(_in_runs(w, use, plan), affine, plan, coding.grid)
    choices = use.as_stored(choices[jnp.argsort(groups)], shape)
    return values, _chosen(candidates, choices.reshape(coding.scale_shape))


def _with_scales(
    w: jax.Array, parts: encoding.Parts, plan: Feedback, coding: Coding, use: Use
) -> jax.Array:
    """Feedback with scales that are already chosen."""
    spread = lambda x: _in_runs(jnp.broadcast_to(per_element(x, coding), w.shape), use, plan)
    affine = jax.tree.map(lambda x: spread(x)[:, :, None], _affine(parts, coding))
    return _in_tiles(_in_runs(w, use, plan), affine, plan, coding.grid)[0]


def _unpacked(recipe: Recipe) -> Recipe:
    """With a byte for the code of each scale, so that each group can choose its own."""
    if not isinstance(inner := recipe.scale, Recipe):
        return recipe
    return recipe._replace(scale=inner._replace(coding=inner.coding._replace(packed_axis=None)))


def _packed(parts: encoding.Parts, recipe: Recipe) -> encoding.Parts:
    (scale, shift), inner = parts, recipe.scale
    if not isinstance(scale, Coded) or not isinstance(inner, Recipe):
        return parts
    return encoding.assembled(scale.stored, scale.parts, inner.coding), shift


@functools.partial(jax.jit, static_argnums=(3, 4))
def rounded(
    w: jax.Array, importance: jax.Array, plan: Feedback | None, recipe: Recipe, use: Use
) -> tuple[Coded, jax.Array]:
    """`w` quantized, and the values that this stands for. `importance` is D, or H's diagonal."""
    coding, w = recipe.coding, w.astype(recipe.coding.wide)
    candidates = _candidates(w, _unpacked(recipe))
    if plan is not None and (size := tried_size(coding, use.inputs)):
        values, parts = _trying_scales(w, candidates, plan, coding, use, size)
    else:
        shape = tuple(size if axis in use.inputs else 1 for axis, size in enumerate(w.shape))
        parts = _searched(w, use.as_stored(importance.astype(w.dtype), shape), candidates, coding)
        values = w if plan is None else _with_scales(w, parts, plan, coding, use)
    if plan is not None:
        order = jnp.argsort(plan.runs.ravel())[: len(importance)]
        values = use.as_stored(lax.collapse(values, 0, 2)[order], w.shape)
    numbers = encoding.numbers_of(parts, coding)
    codes = encoding.codes_for(values, *numbers, coding, None)
    parts = _packed(parts, recipe)
    return encoding.assembled(codes, parts, coding), values_of(codes, *numbers, coding)
