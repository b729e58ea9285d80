"""From several stored tensors to one hi value, with little memory to spare.

A scheme gives a function from the tensors to the value, written in what NumPy and `jax.numpy`
share. Tracing it gives the value's type before anything is read. Running it on a few rows at a
time keeps the unpacked codes small.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import jax
import numpy as np

import hijax

WEIGHTS_AT_ONCE = 2**21


class Part(NamedTuple):
    """A stored tensor. Along `axis`, it has `per_row` entries for each row of the weight.

    With no axis, every row needs all of it.
    """

    entry: hijax.Entry
    axis: int | None = 0
    per_row: Fraction = Fraction(1)

    def rows(self, array: np.ndarray, start: int, stop: int) -> np.ndarray:
        if self.axis is None:
            return array
        cut = slice(int(start * self.per_row), math.ceil(stop * self.per_row))
        return array[(slice(None),) * self.axis + (cut,)]


def constant(array: np.ndarray, nbytes: int) -> Part:
    """A small tensor that has been read already, and that every row needs."""
    ty = jax.ShapeDtypeStruct(array.shape, array.dtype)
    return Part(hijax.Entry(ty, nbytes, lambda: array), None)


def spec(entry: hijax.Entry) -> jax.ShapeDtypeStruct:
    """The shape and dtype of an entry that must be an array."""
    if not isinstance(entry.type, jax.ShapeDtypeStruct):
        raise ValueError(f"it has a {entry.type} where another tool's plain tensor belongs.")
    return entry.type


def assemble(
    build: Callable[..., Any],
    parts: Sequence[Part],
    label: str = "",
    *,
    at_once: bool = False,
    **options: Hashable,
) -> hijax.Entry:
    """The entry whose value is `build(*tensors, **options)`. `at_once` forbids cutting it up."""
    specs = tuple(spec(part.entry) for part in parts)
    ty = _type(build, specs, tuple(options.items()))
    read = functools.partial(_read, functools.partial(build, **options), parts, ty, at_once)
    return hijax.Entry(ty, sum(part.entry.nbytes for part in parts), read, label)


@functools.lru_cache(maxsize=1024)
def _type(
    build: Callable[..., Any],
    specs: tuple[jax.ShapeDtypeStruct, ...],
    options: tuple[tuple[str, Hashable], ...],
) -> hijax.DerivedType:
    arrays = jax.eval_shape(lambda *xs: hijax.to_arrays(build(*xs, **dict(options))), *specs)
    return arrays.type


def _read(
    build: Callable[..., Any], parts: Sequence[Part], ty: hijax.DerivedType, at_once: bool
) -> Any:
    arrays = [part.entry.read() for part in parts]
    rows, *others = ty.shape
    # A piece of a matrix starts at a whole byte of whatever is packed along the rows.
    unit = math.lcm(8 if len(others) == 1 else 1, *(part.per_row.denominator for part in parts))
    step = max(WEIGHTS_AT_ONCE // max(math.prod(others) * unit, 1), 1) * unit
    if at_once or rows <= step:
        return build(*arrays)
    whole = [np.empty(aval.shape, aval.dtype) for aval in ty.lo_ty()]
    filled = [0] * len(whole)
    for start in range(0, rows, step):
        stop = min(start + step, rows)
        value = build(*(part.rows(array, start, stop) for part, array in zip(parts, arrays)))
        for index, piece in enumerate(jax.typeof(value).lower_val(value)):
            if piece.shape == whole[index].shape:
                whole[index][...] = piece
            else:
                whole[index][filled[index] : filled[index] + len(piece)] = piece
                filled[index] += len(piece)
    return ty.raise_val(*whole)
