"""Gathers and scatters, as one vector of indices for each axis that they cut."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hijax._jax.equations import Equation
from hijax.typing import Value


def widened(indices: Value) -> jax.Array:
    indices = jnp.asarray(indices)
    return indices.astype(jnp.int32) if indices.dtype.itemsize < 4 else indices


class DynamicSlice(NamedTuple):
    """One window of `sizes`. The other operands are its starts, clamped so that it fits."""

    sizes: tuple[int, ...]


class Windows(NamedTuple):
    """Equal windows into an operand. Each row of an index array says where one starts.

    The array that holds the windows has *labels* for axes. Label `a >= 0` runs along axis `a` of
    the operand, and label `-1 - b` along axis `b` of the index array.

    Attributes:
        shape: The operand's shape.
        sizes: A window's shape.
        labels: The label of each axis of the array that holds the windows.
        grid: The size of each label that chooses among the cut axes' entries.
        columns: The operand's axis for each column of the index array.
        paired: The operand's axes that simply follow an axis of the index array, with its label.
        clamps: Whether a window that does not fit is moved until it does.
    """

    shape: tuple[int, ...]
    sizes: tuple[int, ...]
    labels: tuple[int, ...]
    grid: dict[int, int]
    columns: tuple[int, ...]
    paired: dict[int, int]
    clamps: bool

    @classmethod
    def of(
        cls, e: Equation, held: Sequence[int], numbers: Sequence[Sequence[int]], clamps: bool
    ) -> "Windows":
        """`numbers` are a gather's or a scatter's dimension numbers, which correspond."""
        inside, dropped, columns, paired, followed = numbers
        shape, counts = e.in_types[0].shape, e.in_types[1].shape[:-1]
        kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *paired)]
        own, outer = dict(zip(inside, kept)), iter(range(len(counts)))
        labels = tuple(own[n] if n in own else -1 - next(outer) for n in range(len(held)))
        sizes = tuple(held[labels.index(a)] if a in kept else 1 for a in range(len(shape)))
        grid = {-1 - axis: count for axis, count in enumerate(counts)}
        grid |= {axis: sizes[axis] for axis in kept if sizes[axis] != shape[axis]}
        follows = {axis: -1 - n for axis, n in zip(paired, followed)}
        return cls(shape, sizes, labels, grid, tuple(columns), follows, clamps)

    @property
    def whole(self) -> tuple[int, ...]:
        """The operand's axes that every window spans."""
        return tuple(label for label in self.labels if label not in self.grid)

    @property
    def cut(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.whole)

    def _room(self) -> list[int]:
        return [self.shape[axis] - self.sizes[axis] for axis in self.columns]

    def indices(self, starts: Value) -> tuple[list[jax.Array], jax.Array | None]:
        """The indices along each cut axis, flat and within bounds, and which of them count.

        The second has the shape of the grid, and is None if all count.
        """
        grid, labels = tuple(self.grid.values()), list(self.grid)
        fit = self.clamps or self.known_starts(starts) is not None
        starts = widened(starts)
        *counts_shape, width = starts.shape
        starts = starts.reshape(*counts_shape, *(1 for label in labels if label >= 0), width)
        found = {axis: jnp.zeros(grid, starts.dtype) for axis in self.cut}
        counts = None if fit else jnp.ones(grid, bool)
        for column, (axis, room) in enumerate(zip(self.columns, self._room())):
            start = starts[..., column]
            if counts is not None:
                counts &= (start >= 0) & (start <= room)
            if axis in found:
                found[axis] = jnp.broadcast_to(jnp.clip(start, 0, room), grid)
        for axis in found:
            if (label := self.paired.get(axis, axis)) in labels:
                found[axis] += lax.broadcasted_iota(starts.dtype, grid, labels.index(label))
        return [index.reshape(math.prod(grid)) for index in found.values()], counts

    def known_starts(self, starts: Value) -> np.ndarray | None:
        """The starts, if they are constants with which every window fits."""
        if not isinstance(starts, np.ndarray) or not all(type(n) is int for n in self._room()):
            return None
        return starts if ((starts >= 0) & (starts <= self._room())).all() else None


class Lookup(NamedTuple):
    """A gather. A window that does not fit, and is not clamped, gets no gradient.

    It is all `fill` or, if that is None, the nearest window that fits.
    """

    windows: Windows
    fill: Any

    @classmethod
    def of(cls, e: Equation) -> "Lookup | None":
        p, n = e.params, e.params["dimension_numbers"]
        numbers = (
            n.offset_dims,
            n.collapsed_slice_dims,
            n.start_index_map,
            n.operand_batching_dims,
            n.start_indices_batching_dims,
        )
        clamps = p["mode"] == lax.GatherScatterMode.CLIP
        fill = p["fill_value"] if p["mode"] == lax.GatherScatterMode.FILL_OR_DROP else None
        windows = Windows.of(e, e.out_types[0].shape, numbers, clamps)
        return cls(windows, fill) if windows.cut else None


class Write(NamedTuple):
    """A scatter. A window that does not fit, and is not clamped, is dropped."""

    windows: Windows
    combine: Any

    @classmethod
    def of(cls, e: Equation, combine: str) -> "Write":
        p, n = e.params, e.params["dimension_numbers"]
        numbers = (
            n.update_window_dims,
            n.inserted_window_dims,
            n.scatter_dims_to_operand_dims,
            n.operand_batching_dims,
            n.scatter_indices_batching_dims,
        )
        clamps = p["mode"] == lax.GatherScatterMode.CLIP
        return cls(Windows.of(e, e.in_types[2].shape, numbers, clamps), combine)
