"""Records of the operations that rearrange, repeat, cut or join whole axes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from hijax.operations._base import Axes, Operation
from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Transpose(Operation):
    """Axis `i` of the result is axis `permutation[i]` of the operand."""

    permutation: Axes

    def __call__(self, x: Value) -> jax.Array:
        return lax.transpose(x, self.permutation)


@dataclasses.dataclass(frozen=True)
class Reshape(Operation):
    """The same elements in row-major order, in a new shape."""

    shape: Axes

    def __call__(self, x: Value) -> jax.Array:
        return lax.reshape(x, self.shape)


@dataclasses.dataclass(frozen=True)
class Broadcast(Operation):
    """Repeats the axes of size 1 to reach `shape`, which has the operand's rank."""

    shape: Axes

    def __call__(self, x: Value) -> jax.Array:
        return jnp.broadcast_to(x, self.shape)


@dataclasses.dataclass(frozen=True)
class Reverse(Operation):
    """The entries along each of `axes`, from last to first."""

    axes: Axes

    def __call__(self, x: Value) -> jax.Array:
        return lax.rev(x, self.axes)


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


@dataclasses.dataclass(frozen=True)
class Split(Operation):
    """Consecutive pieces along `axis`, one result for each of `sizes`."""

    axis: int
    sizes: Axes

    def __call__(self, x: Value) -> Sequence[jax.Array]:
        return list(lax.split(x, self.sizes, self.axis))


@dataclasses.dataclass(frozen=True)
class Concatenate(Operation):
    """Any number of operands, end to end along `axis`."""

    axis: int

    def __call__(self, *operands: Value) -> jax.Array:
        return lax.concatenate(operands, self.axis)


@dataclasses.dataclass(frozen=True)
class Stack(Operation):
    """Any number of operands of one shape, along a new axis."""

    axis: int

    def __call__(self, *operands: Value) -> jax.Array:
        return jnp.stack(operands, self.axis)
