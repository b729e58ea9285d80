"""Records of the operations that rearrange, repeat, cut or join whole axes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from hijax.operations._base import Axes, Examples, Operation, Sample
from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Transpose(Operation):
    """Axis `i` of the result is axis `permutation[i]` of the operand."""

    permutation: Axes

    def __call__(self, x: Value) -> jax.Array:
        return lax.transpose(x, self.permutation)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        if (ndim := len(on.shape)) > 1:
            yield cls((*range(ndim - 2), ndim - 1, ndim - 2)), (on.value,)


@dataclasses.dataclass(frozen=True)
class Reshape(Operation):
    """The same elements in row-major order, in a new shape."""

    shape: Axes

    def __call__(self, x: Value) -> jax.Array:
        return lax.reshape(x, self.shape)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        yield cls((1, *on.shape)), (on.value,)
        if on.shape and on.shape[-1] % 2 == 0:
            yield cls((*on.shape[:-1], 2, on.shape[-1] // 2)), (on.value,)


@dataclasses.dataclass(frozen=True)
class Broadcast(Operation):
    """Repeats the axes of size 1 to reach `shape`, which has the operand's rank."""

    shape: Axes

    def __call__(self, x: Value) -> jax.Array:
        return jnp.broadcast_to(x, self.shape)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        if 1 in on.shape:
            yield cls(tuple(3 if size == 1 else size for size in on.shape)), (on.value,)


@dataclasses.dataclass(frozen=True)
class Reverse(Operation):
    """The entries along each of `axes`, from last to first."""

    axes: Axes

    def __call__(self, x: Value) -> jax.Array:
        return lax.rev(x, self.axes)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        for axis in range(len(on.shape)):
            yield cls((axis,)), (on.value,)


@dataclasses.dataclass(frozen=True)
class Pad(Operation):
    """Puts the second operand, a scalar, before, after and between the entries of each axis.

    A negative `low` or `high` crops.
    """

    low: Axes
    high: Axes
    interior: Axes

    def __call__(self, x: Value, fill: Value) -> jax.Array:
        return lax.pad(x, fill, tuple(zip(self.low, self.high, self.interior)))

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        none = (0,) * len(on.shape)
        for axis in range(len(on.shape)):
            high = (*none[:axis], on.shape[axis], *none[axis + 1 :])
            yield cls(none, high, none), (on.value, jnp.zeros((), on.dtype))


@dataclasses.dataclass(frozen=True)
class Split(Operation):
    """Consecutive pieces along `axis`, one result for each of `sizes`."""

    axis: int
    sizes: Axes

    def __call__(self, x: Value) -> Sequence[jax.Array]:
        return list(lax.split(x, self.sizes, self.axis))

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        for axis, size in enumerate(on.shape):
            if size > 1:
                yield cls(axis, (size // 2, size - size // 2)), (on.value,)


@dataclasses.dataclass(frozen=True)
class Concatenate(Operation):
    """Any number of operands, end to end along `axis`."""

    axis: int

    def __call__(self, *operands: Value) -> jax.Array:
        return lax.concatenate(operands, self.axis)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        for axis in range(len(on.shape)):
            yield cls(axis), (on.value, on.other)


@dataclasses.dataclass(frozen=True)
class Stack(Operation):
    """Any number of operands of one shape, along a new axis."""

    axis: int

    def __call__(self, *operands: Value) -> jax.Array:
        return jnp.stack(operands, self.axis)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        for axis in dict.fromkeys((0, len(on.shape))):
            yield cls(axis), (on.value, on.other)
