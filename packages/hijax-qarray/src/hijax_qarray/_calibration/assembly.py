"""A weight's result, which starts as its plain rounding and takes each matrix as it is solved."""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray._array.qarray import QArray, opened
from hijax_qarray._calibration.report import Cost
from hijax_qarray._calibration.solving import Solution
from hijax_qarray._calibration.weights import Matrix, Use, Weight
from hijax_qarray._codec.decoding import Coded
from hijax_qarray._transformed.matrix import Frame, Transformed


def untransformed(weight: Weight, frame: Frame | None) -> QArray | Transformed:
    """Plain rounding, in the type that has this frame."""
    if frame is None:
        return weight.plain
    exponents, rotated = map(jnp.asarray, _blanks(weight, frame))
    return Transformed(weight.plain, exponents, rotated, **frame.static_fields())


def _blanks(weight: Weight, frame: Frame) -> tuple[np.ndarray, np.ndarray]:
    zeros = lambda axes, dtype: np.zeros([weight.shape[axis] for axis in axes], dtype)
    return zeros(frame.exponent_axes, np.int8), zeros(frame.stack_axes, bool)


def _view(x: np.ndarray, matrix: Matrix, axes: Sequence[int | None]) -> np.ndarray:
    """The matrix's part of an array that has these axes of the weight. It can be written to."""
    return x[matrix.slices(axes)] if x.ndim else x


class Assembly:
    """Holds the arrays on the host. `use` is None for a weight that met no product."""

    def __init__(self, weight: Weight, use: Use | None, frame: Frame | None) -> None:
        self.weight, self.use, self.frame = weight, use or Use((), (), ()), frame
        self._type = jax.typeof(weight.plain)
        self._arrays = [np.array(x) for x in self._type.lower_val(weight.plain)]
        self._basis = [] if frame is None else list(_blanks(weight, frame))
        self._found: dict[Matrix, tuple[int, float, float, str]] = {}

    def matrices(self) -> Iterator[Matrix]:
        indices = np.ndindex(*(self.weight.shape[axis] for axis in self.use.stack))
        return (Matrix(self.weight, self.use, index) for index in indices)

    def unsolved(self) -> list[Matrix]:
        return [matrix for matrix in self.matrices() if matrix not in self._found]

    def _views(self, matrix: Matrix) -> list[np.ndarray]:
        axes = self._type.component_axes()
        return [_view(x, matrix, own) for x, own in zip(self._arrays, axes)]

    def plain(self, matrix: Matrix) -> Coded:
        """One matrix as it is before `put`, with each axis of its stack of size 1."""
        return opened(self._type.raise_val(*self._views(matrix)))

    def put(self, matrix: Matrix, solution: Solution, samples: float) -> None:
        if solution.coded is not None:
            for view, new in zip(self._views(matrix), jax.tree.leaves(solution.coded), strict=True):
                view[...] = new
        exponents, is_rotated = solution.basis.exponents, solution.basis.block > 1
        if self.frame is not None:
            view = _view(self._basis[0], matrix, self.frame.exponent_axes)
            view[...] = exponents.transpose(np.argsort(self.use.inputs)).reshape(view.shape)
            self._basis[1][matrix.place] = is_rotated
        notes = ["scaled"] * bool(exponents.any()) + ["rotated"] * is_rotated
        errors = math.sqrt(solution.plain_error), math.sqrt(solution.error)
        self._found[matrix] = math.ceil(samples), *errors, ", ".join(notes)

    def costs(self) -> Iterator[Cost]:
        stored = sum(x.nbytes for x in (*self._arrays, *self._basis))
        bits = 8 * stored / max(self.weight.values.size, 1)
        for matrix in self.matrices():
            yield Cost(matrix.name, bits, *self._found.get(matrix, (0, math.nan, math.nan, "")))

    def result(self) -> QArray | Transformed:
        """It is placed as the weight was."""
        old = self._type.lower_val(self.weight.plain)
        placed = (x.sharding if x.committed else None for x in old)
        base = self._type.raise_val(*map(jax.device_put, self._arrays, placed))
        if self.frame is None:
            return base
        exponents, rotated = map(jnp.asarray, self._basis)
        value = Transformed(base, exponents, rotated, **self.frame.static_fields())
        is_sharded = any(self._type.sharding.spec.partitions)
        return hijax.device_put(value, self.weight.values.sharding) if is_sharded else value
