"""How an array is quantized, down to how its scales are stored."""

import math
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from hijax_qarray._codec.decoding import Coding

HALVES = jnp.dtype(jnp.float16), jnp.dtype(jnp.bfloat16)
WHOLE_NUMBERS = jnp.dtype(jnp.int8), jnp.dtype(jnp.uint8), jnp.dtype(jnp.int16)

Storage: TypeAlias = "np.dtype | Recipe"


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


def is_allowed(recipe: Recipe) -> bool:
    """Whether the format can have scales and shifts that are stored in this way."""
    coding, scale, shift = recipe

    def holds_floats(storage: Storage) -> bool:
        if isinstance(storage, Recipe):
            return storage.coding.dtype == coding.wide
        return storage in (coding.wide, *HALVES)

    if (fixed := coding.definition.scales) == "e8m0":
        return not isinstance(scale, Recipe) and scale == jnp.uint8
    if fixed and not (isinstance(scale, Recipe) and scale.coding.format == fixed):
        return False
    is_whole = not coding.additive and not isinstance(shift, Recipe) and shift in WHOLE_NUMBERS
    return holds_floats(scale) and (shift is None or holds_floats(shift) or is_whole)


def check_piece(recipe: Recipe, axis: int, size: int) -> None:
    """Raise unless shards of `size` along `axis` are quantized arrays in their own right."""
    coding = recipe.coding
    unit, block = coding.unit(axis), coding.blocks[axis]
    for part in recipe[1:]:
        if block and isinstance(part, Recipe) and len(part.coding.shape) == len(coding.scale_axes):
            unit = math.lcm(unit, block * part.coding.unit(coding.scale_axes.index(axis)))
    if size % unit or coding.shape[axis] % unit:
        packed = "a byte of two codes" if coding.grid.bits == 4 else "codes that share a byte"
        what = packed if block in (1, None) and unit == coding.unit(axis) else "a group of values"
        raise ValueError(
            f"Sharding axis {axis} of a {coding.format} array into pieces of {size} would cut "
            f"through {what}. Make each piece a multiple of {unit}, or shard another axis."
        )
