"""The ways in which a weight can be stored under a budget, and what each would cost.

A 16-bit scale for every 32 entries takes half a bit from each. So a scale may instead be one of 16
multiples of a number that a whole output shares. Rounding tries all 16, and the error is then about a
tenth larger for a third of a bit less, which is worth four times that.
"""

import functools
import math
from collections.abc import Collection, Iterator, Sequence

import jax.numpy as jnp
import numpy as np

from hijax_qarray._array.qarray import QArray, recipe_of
from hijax_qarray._array.quantize import quantize_p
from hijax_qarray._calibration import bases
from hijax_qarray._calibration.weights import Matrix, Weight
from hijax_qarray._codec import formats, packing
from hijax_qarray._codec.axes import replaced
from hijax_qarray._codec.decoding import Coding
from hijax_qarray._codec.recipes import Recipe, check_piece

# The best format of each width that the kernels multiply as integers.
FORMATS = ("int2", "int3", "iq4_nl", "int5", "int6", "int8")

# The signs alternate, because a grid turned over has other levels. The sizes lie closest where the
# groups of a rotated row do, and are small so that the number they multiply suits float16.
_SIZES = (128, 123, 118, 113, 108, 103, 99, 94, 89, 84, 78, 71, 63, 54, 44, 32)
_LEVELS = tuple(sorted((-1) ** n * size / 8192 for n, size in enumerate(_SIZES)))
# What is tried for a scale of its own, as multiples of the one that just reaches the largest entry.
_FACTORS = np.geomspace(1.15, 0.65, 24) * (-1) ** np.arange(24)
# How many outputs a recipe is tried on.
_SAMPLE = 16


def check_formats(names: Sequence[str]) -> None:
    for name in names:
        if (definition := formats.lookup(name)).scales or definition.grid.low >= 0:
            raise ValueError(
                f"A budget cannot use {name}, whose scales or offsets have a fixed cost. Leave out "
                f"`format`, or name signed formats with free scales, such as {', '.join(FORMATS)}."
            )


def scale_dtype(weights: Collection[Weight]) -> np.dtype:
    """float16 if it surely holds every scale, since it has more digits to tune than bfloat16."""
    largest = (float(jnp.abs(weight.values).max(initial=0)) for weight in weights)
    return jnp.dtype("float16" if all(not x or 2**-10 < x < 2**6 for x in largest) else "bfloat16")


def recipes(
    weight: Weight, inputs: Collection[int] | None, names: Sequence[str], dtype: np.dtype
) -> Iterator[Recipe]:
    """All have the groups of the plain rounding. Along `inputs`, small scales share a large one."""
    plain, grouped = recipe_of(weight.plain).coding, weight.grouped
    storages: list[np.dtype | Recipe] = [dtype]
    if inputs is not None and len(grouped) == 1 and plain.blocks[grouped[0]]:
        shared = {*grouped, *(axis for axis in inputs if plain.shape[axis] > 1)}
        blocks = tuple(None if axis in shared else 1 for axis in range(len(plain.shape)))
        inner = Coding("table", plain.scale_shape, blocks, grouped[0], True, plain.wide)
        storages.append(Recipe(inner._replace(table=_LEVELS), dtype, None))
    piece = weight.values.sharding.shard_shape(weight.shape)
    for name in names:
        packed = (
            max(grouped, default=len(piece) - 1) if formats.lookup(name).grid.bits < 8 else None
        )
        coding = plain._replace(format=name, packed_axis=packed)
        yield from (r for s in storages if _fits(r := Recipe(coding, s, None), piece))


def _fits(recipe: Recipe, piece: Sequence[int]) -> bool:
    try:
        for axis, size in enumerate(piece):
            if size < recipe.coding.shape[axis]:
                check_piece(recipe, axis, size)
    except ValueError:
        return False
    return True


def keeps_apart(recipe: Recipe, stack: Collection[int]) -> bool:
    """Whether the matrices along these axes share no number, and so can be rounded one by one."""
    inner = recipe.scale
    return not isinstance(inner, Recipe) or all(inner.coding.blocks[axis] == 1 for axis in stack)


def nbytes(recipe: Recipe) -> int:
    coding, scale, _ = recipe
    shape, axis = coding.shape, coding.packed_axis
    if axis is not None:
        shape = replaced(shape, axis, packing.packed_size(shape[axis], coding.grid.bits))
    if isinstance(scale, Recipe):
        return math.prod(shape) + nbytes(scale)
    return math.prod(shape) + math.prod(coding.scale_shape) * scale.itemsize


def rounded_plainly(weight: Weight, recipe: Recipe) -> QArray:
    if recipe == recipe_of(weight.plain):
        return weight.plain
    return quantize_p(weight.values, None, None, recipe=recipe, calibration="signed")


def errors(
    matrix: Matrix, basis: bases.HostBasis, importance: np.ndarray, choices: Sequence[Recipe]
) -> np.ndarray:
    """The squared error that each recipe should leave, as a share of `typical_error`'s."""
    w = matrix.values()
    b = basis.into(w[:, :: -(-w.shape[1] // _SAMPLE)])
    if not b.any():
        return guessed_errors(choices)
    starts = bases.group_starts(matrix.coding, matrix.use.inputs)
    b, lengths = b / np.abs(b).max(), np.diff(starts, append=len(b))
    largest = np.maximum.reduceat(np.abs(b), starts) + 1e-12

    def error(recipe: Recipe) -> float:
        grid = recipe.coding.grid
        if isinstance(recipe.scale, Recipe):
            factors, reach = np.divide(_LEVELS, max(_LEVELS)), largest.max(0) + 0 * largest
        else:
            factors, reach = _FACTORS, largest
        scales = (factors[:, None, None] * reach / -grid.low).astype(b.dtype).repeat(lengths, 1)
        squares = np.square(_nearest(b / scales, grid) * scales - b) * importance[:, None]
        return float(np.add.reduceat(squares, starts, axis=1).min(axis=0).sum(dtype=float))

    unit = bases.predicted_error(b, importance, matrix.coding, matrix.use.inputs)
    return np.array(list(map(error, choices))) / unit


def guessed_errors(choices: Sequence[Recipe]) -> np.ndarray:
    """`errors` for a matrix of which nothing is known: each bit halves a uniform noise."""
    penalty = lambda recipe: 1.2 if isinstance(recipe.scale, Recipe) else 1
    return np.array([penalty(recipe) / 4**recipe.coding.grid.bits / 3 for recipe in choices])


@functools.cache
def _levels(grid: formats.Grid) -> np.ndarray:
    levels = np.asarray(grid.decode(jnp.arange(2**grid.bits).astype(jnp.uint8), jnp.float32))
    return np.unique(levels[np.isfinite(levels)])


def _nearest(x: np.ndarray, grid: formats.Grid) -> np.ndarray:
    if grid.is_integer:
        return np.clip(np.rint(x), grid.low, grid.high)
    levels = _levels(grid)
    return levels[np.searchsorted(levels[1:] / 2 + levels[:-1] / 2, x)]
