"""A weight's result, which starts as its plain rounding and takes each matrix as it is solved."""

import math
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray._array.qarray import QArray, opened, recipe_of
from hijax_qarray._calibration.report import Cost
from hijax_qarray._calibration.solving import Problem, solve
from hijax_qarray._calibration.weights import Matrix, Use, Weight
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


def transform_bytes(weight: Weight, frame: Frame | None) -> int:
    return 0 if frame is None else sum(x.nbytes for x in _blanks(weight, frame))


def _view(x: np.ndarray, matrix: Matrix, axes: Sequence[int | None]) -> np.ndarray:
    """The matrix's part of an array that has these axes of the weight. It can be written to."""
    return x[matrix.slices(axes)] if x.ndim else x


class Assembly:
    """Holds the arrays on the host. `use` is None for a weight that met no product."""

    def __init__(self, weight: Weight, plain: QArray, use: Use | None, frame: Frame | None) -> None:
        self.weight, self.use, self.frame = weight, use or Use(weight.grouped, (), ()), frame
        self._type, self._recipe = jax.typeof(plain), recipe_of(plain)
        arrays = self._type.lower_val(plain)
        self._arrays = [np.array(x) for x in arrays]
        self._placed = [x.sharding if x.committed else None for x in arrays]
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

    def solve(self, problem: Problem) -> None:
        matrix = problem.matrix
        solution = solve(problem, self._recipe, opened(self._type.raise_val(*self._views(matrix))))
        if solution.coded is not None:
            for view, new in zip(self._views(matrix), jax.tree.leaves(solution.coded), strict=True):
                view[...] = new
        exponents, is_rotated = solution.basis.exponents, solution.basis.block > 1
        if self.frame is not None:
            view = _view(self._basis[0], matrix, self.frame.exponent_axes)
            view[...] = exponents.transpose(*np.argsort(self.use.inputs)).reshape(view.shape)
            self._basis[1][matrix.place] = is_rotated
        notes = ["scaled"] * bool(exponents.any()) + ["rotated"] * is_rotated
        errors = math.sqrt(solution.plain_error), math.sqrt(solution.error)
        self._found[matrix] = math.ceil(problem.moments.count), *errors, ", ".join(notes)

    def costs(self, effects: np.ndarray) -> Iterator[Cost]:
        """`effects` has the axes of the stack."""
        stored = sum(x.nbytes for x in (*self._arrays, *self._basis))
        bits = 8 * stored / max(self.weight.values.size, 1)
        for matrix in self.matrices():
            found = self._found.get(matrix, (0, math.nan, math.nan, ""))
            effect = float(effects[matrix.place])
            yield Cost(matrix.name, bits, *found, self._type.format_name, effect)

    @property
    def error(self) -> float:
        """The typical relative error of its matrices' outputs."""
        errors = [found[2] for found in self._found.values()]
        return sum(errors) / max(len(errors), 1)

    @property
    def output_shape(self) -> tuple[int, ...] | None:
        """The shape of a factor on each output that its scales can take up, if they are floats."""
        scales, axes = self._arrays[-1], self._type.component_axes()[-1]
        if not jnp.issubdtype(scales.dtype, jnp.floating):
            return None
        own = {axis for axis, size in zip(axes, scales.shape) if axis not in self.use.inputs}
        blocks = enumerate(zip(self.weight.shape, self._type.blocks))
        return tuple(size if axis in own and block == 1 else 1 for axis, (size, block) in blocks)

    def _rescaled(self, factors: np.ndarray) -> np.ndarray:
        old, axes = self._arrays[-1], self._type.component_axes()[-1]
        factors = factors.reshape([1 if axis is None else factors.shape[axis] for axis in axes])
        new = (old.astype(self._recipe.coding.wide) * factors).astype(old.dtype)
        if not self._type.symmetric and not self._type.additive:
            new[..., 1] = old[..., 1]  # A zero point counts steps, whatever their size.
        return np.where(np.isfinite(new), new, old)

    def result(self, factors: np.ndarray | None = None) -> QArray | Transformed:
        """It is placed as the weight was. `factors` has the `output_shape`."""
        scales = self._arrays[-1] if factors is None else self._rescaled(factors)
        base = self._type.raise_val(
            *map(jax.device_put, [*self._arrays[:-1], scales], self._placed)
        )
        if self.frame is None:
            return base
        exponents, rotated = map(jnp.asarray, self._basis)
        value = Transformed(base, exponents, rotated, **self.frame.static_fields())
        is_sharded = any(self._type.sharding.spec.partitions)
        return hijax.device_put(value, self.weight.values.sharding) if is_sharded else value
