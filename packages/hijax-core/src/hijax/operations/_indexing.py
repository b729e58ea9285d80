"""Records of the operations that read or write chosen entries."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from hijax.operations._base import Axes, Operation
from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Slice(Operation):
    """`x[start:stop:step]` on every axis, with `0 <= start <= stop <= size` and `step > 0`."""

    start: Axes
    stop: Axes
    step: Axes

    def __call__(self, x: Value) -> jax.Array:
        return lax.slice(x, self.start, self.stop, self.step)


@dataclasses.dataclass(frozen=True)
class Take(Operation):
    """A lookup along `axis`. The second operand is a vector of indices, all within bounds."""

    axis: int

    def __call__(self, x: Value, indices: Value) -> jax.Array:
        return jnp.take(x, indices, axis=self.axis, mode="clip")


@dataclasses.dataclass(frozen=True)
class Gather(Operation):
    """A lookup along several axes at once, as `x[i, j]`, by one vector of indices for each.

    The indices are within bounds. The result has their axis, then the operand's other axes.
    """

    axes: Axes

    def __call__(self, x: Value, *indices: Value) -> jax.Array:
        others = tuple(range(1, 1 + x.ndim - len(self.axes)))
        numbers = lax.GatherDimensionNumbers(others, self.axes, self.axes)
        sizes = [1 if axis in self.axes else size for axis, size in enumerate(x.shape)]
        return lax.gather(x, jnp.stack(indices, axis=-1), numbers, sizes, mode="clip")


@dataclasses.dataclass(frozen=True)
class UpdateSlice(Operation):
    """`jax.lax.dynamic_update_slice`, with the operands `x, update, *starts`.

    A start is clamped so that the update fits. One that the program spells out is never a tracer.
    """

    def __call__(self, x: Value, update: Value, *starts: Value) -> jax.Array:
        return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


@dataclasses.dataclass(frozen=True)
class Scatter(Operation):
    """`.at[]` along `axes`, with the operands `x, updates, *indices`.

    `updates` is laid out as the result of `Gather`. No index is negative, and an update with one
    that is too large is dropped.
    """

    axes: Axes
    combine: Literal["set", "add", "subtract", "multiply", "min", "max"] = "set"

    def __call__(self, x: Value, updates: Value, *indices: Value) -> jax.Array:
        others = [axis for axis in range(x.ndim) if axis not in self.axes]
        numbers = lax.ScatterDimensionNumbers(
            tuple(range(1, 1 + len(others))), self.axes, self.axes
        )
        suffix = {"set": "", "subtract": "_sub", "multiply": "_mul"}.get(self.combine)
        scatter = getattr(lax, "scatter" + (f"_{self.combine}" if suffix is None else suffix))
        return scatter(x, jnp.stack(indices, axis=-1), updates, numbers, mode="drop")
