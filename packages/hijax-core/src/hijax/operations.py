"""The array operations that a plugin can take over through `hijax_overload`.

Each record is callable on arrays, and that call defines what it means. Axes are never negative.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

__all__ = ["Add", "Cast", "Dot", "Reshape", "Scale", "Slice", "Take", "Transpose"]

_Axes = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Dot:
    """A product of two operands, as `jax.lax.dot_general` defines it.

    `contracting` and `batch` hold the left operand's axes, then the right operand's. The result
    has the batch axes, the left operand's other axes and the right operand's other axes.
    """

    contracting: tuple[_Axes, _Axes]
    batch: tuple[_Axes, _Axes] = ((), ())
    dtype: Any = None
    precision: Any = None
    out_sharding: Any = None

    def __call__(self, left: Any, right: Any) -> jax.Array:
        return lax.dot_general(
            left,
            right,
            (self.contracting, self.batch),
            precision=self.precision,
            preferred_element_type=self.dtype,
            out_sharding=self.out_sharding,
        )

    def free(self, side: int, ndim: int) -> _Axes:
        """The axes of operand `side` (0 or 1) that are neither contracted nor batch axes."""
        used = (*self.contracting[side], *self.batch[side])
        return tuple(axis for axis in range(ndim) if axis not in used)


@dataclasses.dataclass(frozen=True)
class Transpose:
    """Axis `i` of the result is axis `permutation[i]` of the operand."""

    permutation: _Axes

    def __call__(self, x: Any) -> jax.Array:
        return lax.transpose(x, self.permutation)


@dataclasses.dataclass(frozen=True)
class Cast:
    """A conversion to `dtype`."""

    dtype: Any

    def __call__(self, x: Any) -> jax.Array:
        return lax.convert_element_type(x, self.dtype)


@dataclasses.dataclass(frozen=True)
class Reshape:
    """The same elements in row-major order, in a new shape."""

    shape: _Axes

    def __call__(self, x: Any) -> jax.Array:
        return lax.reshape(x, self.shape)


@dataclasses.dataclass(frozen=True)
class Slice:
    """`x[start:stop:step]` on every axis, with `0 <= start <= stop <= size` and `step > 0`."""

    start: _Axes
    stop: _Axes
    step: _Axes

    def __call__(self, x: Any) -> jax.Array:
        return lax.slice(x, self.start, self.stop, self.step)


@dataclasses.dataclass(frozen=True)
class Take:
    """A lookup along `axis`. The second operand is a vector of indices, all within bounds."""

    axis: int

    def __call__(self, x: Any, indices: Any) -> jax.Array:
        return jnp.take(x, indices, axis=self.axis, mode="clip")


@dataclasses.dataclass(frozen=True)
class Scale:
    """A product with the second operand, a scalar of the same dtype."""

    def __call__(self, x: Any, factor: Any) -> jax.Array:
        return lax.mul(x, factor)


@dataclasses.dataclass(frozen=True)
class Add:
    """The sum of two operands of the same shape and dtype."""

    def __call__(self, left: Any, right: Any) -> jax.Array:
        return lax.add(left, right)
