"""The selected weights, and which matrix of which one a product used."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from hijax_qarray._array.qarray import QArray, coding_of
from hijax_qarray._calibration.watching import Axes, Sighting
from hijax_qarray._codec.decoding import Coding

Array = TypeVar("Array", np.ndarray, jax.Array)


@dataclasses.dataclass(frozen=True, eq=False)
class Weight:
    """An array that was selected, its plain rounding, and the number of its first matrix."""

    path: str
    values: jax.Array
    plain: QArray
    first: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def end(self) -> int:
        return self.first + math.prod(self.shape[:-2])

    @property
    def grouped(self) -> Axes:
        """The axes along which its entries share a scale."""
        return tuple(axis for axis, block in enumerate(self.plain.blocks) if block != 1)

    def coordinates(self, addresses: np.ndarray) -> np.ndarray:
        """`[count, ndim]` from `[count, 3]`."""
        stack = np.unravel_index(addresses[:, 0] - self.first, (1, *self.shape[:-2]))[1:]
        return np.stack([*stack, addresses[:, 1], addresses[:, 2]], axis=1)


class Use(NamedTuple):
    """How products treat a weight's axes. Those that are not named here are outputs.

    Attributes:
        inputs: The axes that are summed over, with any that are grouped last.
        stack: Those along which each matrix has inputs of its own.
        channels: The inputs that can be transformed. A convolution's window cannot.
    """

    inputs: Axes
    stack: Axes
    channels: Axes

    def order(self, ndim: int) -> Axes:
        """The axes, with the inputs first."""
        return (*self.inputs, *(axis for axis in range(ndim) if axis not in self.inputs))

    def as_matrix(self, x: Array) -> Array:
        """`[inputs, outputs]`, from an array with the weight's axes."""
        count = math.prod(x.shape[axis] for axis in self.inputs)
        return x.transpose(self.order(x.ndim)).reshape(count, -1)

    def as_stored(self, x: Array, shape: Sequence[int]) -> Array:
        """The inverse."""
        order = self.order(len(shape))
        return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


class Matrix(NamedTuple):
    """One matrix of a weight, at `place` along the axes of its stack."""

    weight: Weight
    use: Use
    place: tuple[int, ...]

    @property
    def inputs(self) -> int:
        return math.prod(self.weight.shape[axis] for axis in self.use.inputs)

    @property
    def coding(self) -> Coding:
        """That of its plain rounding, with each axis of its stack of size 1."""
        coding = coding_of(self.weight.plain)
        for axis in self.use.stack:
            coding = coding.resized(axis, 1)
        return coding

    @property
    def region(self) -> tuple[slice, ...]:
        """Where it is in the weight."""
        return self.slices(range(len(self.weight.shape)))

    def values(self) -> np.ndarray:
        """`[inputs, outputs]`, in at least float32."""
        own = np.asarray(self.weight.values)[self.region]
        return self.use.as_matrix(np.asarray(own, self.coding.wide))

    def slices(self, axes: Sequence[int | None]) -> tuple[slice, ...]:
        """Where it is in an array that has these axes of the weight."""
        found = {axis: slice(n, n + 1) for axis, n in zip(self.use.stack, self.place)}
        return tuple(slice(None) if axis is None else found.get(axis, slice(None)) for axis in axes)

    @property
    def name(self) -> str:
        shape, index = self.weight.shape, dict(zip(self.use.stack, self.place))
        if not (long := [axis for axis in index if shape[axis] > 1]):
            return self.weight.path
        place = ", ".join(str(index.get(axis, ":")) for axis in range(max(long) + 1))
        return f"{self.weight.path}[{place}]"


class Share(NamedTuple):
    """The share of a product that one matrix took: its inputs `own` met the operand's `theirs`."""

    matrix: Matrix
    own: np.ndarray
    theirs: np.ndarray


class Directory:
    """Finds weights by the addresses of their entries."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights, self._ends = weights, np.array([weight.end for weight in weights])

    def owner(self, matrix: int) -> Weight:
        return self._weights[int(np.searchsorted(self._ends, matrix, "right"))]

    def _by_owner(self, addresses: np.ndarray) -> list[np.ndarray]:
        owners = np.searchsorted(self._ends, addresses[:, 0], "right")
        return [np.flatnonzero(owners == owner) for owner in np.unique(owners)]

    def parts(self, product: Sighting) -> Iterator[Share]:
        """There are several if weights were joined before they were multiplied."""
        # An address is the sum of a term for its row and a term for its column.
        steps = product.rows - product.rows.min(axis=0)
        for outputs in self._by_owner(product.columns):
            columns = product.columns[outputs]
            for theirs in self._by_owner(steps + columns[0]):
                down, across = steps[theirs] + columns[0], steps[theirs[0]] + columns
                weight = self.owner(down[0, 0])
                if not weight.first <= across[:, 0].min() <= across[:, 0].max() < weight.end:
                    continue
                down, across = weight.coordinates(down), weight.coordinates(across)
                if use := _use(weight, down, across, product.window):
                    sizes = [weight.shape[axis] for axis in use.inputs]
                    own = np.ravel_multi_index(tuple(down[:, use.inputs].T), sizes)
                    index = tuple(down[0, list(use.stack)].tolist())
                    yield Share(Matrix(weight, use, index), own, theirs)


def _varying(coordinates: np.ndarray) -> list[int]:
    return np.flatnonzero(np.ptp(coordinates, axis=0)).tolist()


def _use(weight: Weight, down: np.ndarray, across: np.ndarray, window: int | None) -> Use | None:
    """From the coordinates down one column of a product's matrix, and across one row."""
    inputs, outputs, ty = _varying(down), _varying(across), jax.typeof(weight.plain)
    if not inputs or set(inputs) & set(outputs):
        return None
    grouped, channels = weight.grouped, _varying(down[::window])
    inputs.sort(key=lambda axis: (axis in grouped, axis))
    # Matrices that share scales cannot be rounded apart, so they share their statistics too.
    fixed = (axis for axis in range(ty.ndim) if axis not in (*inputs, *outputs))
    stack = tuple(filter(ty.is_batch_axis, fixed))
    return Use(tuple(inputs), stack, tuple(axis for axis in inputs if axis in channels))
