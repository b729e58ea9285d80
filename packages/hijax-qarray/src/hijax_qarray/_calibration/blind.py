"""Meeting a budget with no model to run, from the weights' own errors, one array at a time."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from hijax_qarray._array.qarray import QArray, closed, coding_of
from hijax_qarray._array.quantize import quantize
from hijax_qarray._calibration import bases, knapsack, ladder, rounding
from hijax_qarray._calibration.budget import Budget
from hijax_qarray._calibration.weights import Matrix, Use, Weight
from hijax_qarray._codec.recipes import Recipe

# An array counts by its size to this power, so that of two alike the smaller gets the spare bits.
_POWER = 0.9


def plan(
    arrays: Mapping[str, Callable[[], jax.Array]],
    budget: Budget,
    rest: int,
    options: Mapping[str, Any],
) -> dict[str, Recipe]:
    """A recipe for each array. `options` are `quantize`'s, and `rest` the bytes of all the others."""
    ladders, losses, entries = {}, [], 0
    for name, read in arrays.items():
        x = read()
        weight = Weight(name, x, quantize(x, "int4", **options), 0)
        matrix = Matrix(weight, _use(coding_of(weight.plain).blocks), ())
        if not np.isfinite(w := matrix.values()).all():
            raise ValueError(f"{name} holds a NaN or an infinity. Leave it out of --select.")
        given = options.get("scale_dtype")
        dtype = jax.numpy.dtype(given) if given else ladder.scale_dtype([weight])
        ladders[name] = list(ladder.recipes(weight, None if given else (), ladder.FORMATS, dtype))
        basis, ones = bases.identity(x.shape, matrix.use, None), np.ones(len(w), np.float32)
        w = w / (np.abs(w).max() or 1)
        unit = bases.predicted_error(w, ones, matrix.coding, matrix.use.inputs)
        unit /= np.square(w).sum(dtype=float) or 1
        losses.append(ladder.errors(matrix, basis, ones, ladders[name]) * unit * x.size**_POWER)
        entries += x.size
    sizes = [np.array(list(map(ladder.nbytes, own))) for own in ladders.values()]
    budget.check(sum(int(own.min()) for own in sizes), entries, rest)
    chosen = knapsack.best(sizes, losses, budget.room(entries, rest))
    return {name: own[n] for (name, own), n in zip(ladders.items(), chosen)}


def rounded(x: jax.Array, recipe: Recipe) -> QArray:
    """With the scale that suits each group best."""
    use = _use(recipe.coding.blocks)
    ones = np.ones([x.shape[axis] for axis in use.inputs], np.float32).ravel()
    return closed(rounding.rounded(x, ones, None, recipe, use)[0])


def _use(blocks: tuple[int | None, ...]) -> Use:
    return Use(tuple(n for n, block in enumerate(blocks) if block != 1) or (0,), (), ())
