"""Records of the operations that compute each entry from the entries at the same place."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from hijax.operations._base import Operation
from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Cast(Operation):
    """A conversion to `dtype`."""

    dtype: DTypeLike

    def __call__(self, x: Value) -> jax.Array:
        return lax.convert_element_type(x, self.dtype)


@dataclasses.dataclass(frozen=True)
class Scale(Operation):
    """A product with the second operand, a scalar of the same dtype."""

    def __call__(self, x: Value, factor: Value) -> jax.Array:
        return lax.mul(x, factor)


@dataclasses.dataclass(frozen=True)
class ScaleAxis(Operation):
    """A product with the second operand, a vector of the same dtype that runs along `axis`."""

    axis: int

    def __call__(self, x: Value, vector: Value) -> jax.Array:
        return lax.mul(x, lax.expand_dims(vector, [a for a in range(x.ndim) if a != self.axis]))


@dataclasses.dataclass(frozen=True)
class Add(Operation):
    """The sum of two operands of the same shape and dtype."""

    def __call__(self, left: Value, right: Value) -> jax.Array:
        return lax.add(left, right)


@dataclasses.dataclass(frozen=True)
class AddDiagonal(Operation):
    """`x + jnp.diag(diagonal)`, for square matrices and one vector. `x + s * jnp.eye(n)` is one too."""

    def __call__(self, x: Value, diagonal: Value) -> jax.Array:
        return lax.add(x, lax.broadcast_to_rank(jnp.diag(diagonal), x.ndim))


@dataclasses.dataclass(frozen=True)
class Elementwise(Operation):
    """A function of one or more operands, each a scalar or of the result's rank.

    Axes of size 1 broadcast. A constant that the program spells out, such as the 0 in
    `jnp.maximum(x, 0)`, is never a tracer.

    Attributes:
        name: The function's name in `jax.lax`, such as "exp", "mul" or "max". "round" takes ties
            away from zero, and "round_even" to the even neighbour.
        exponent: The power, if `name` is "integer_pow".
    """

    name: str
    exponent: int | None = None

    def __call__(self, *operands: Value) -> jax.Array:
        if self.name == "integer_pow":
            return lax.integer_pow(operands[0], self.exponent)  # type: ignore[arg-type]
        if self.name == "round_even":
            return lax.round(operands[0], lax.RoundingMethod.TO_NEAREST_EVEN)
        return getattr(lax, self.name)(*operands)


@dataclasses.dataclass(frozen=True)
class Compare(Elementwise):
    """A comparison of two operands, which gives booleans."""

    name: Literal["eq", "ne", "lt", "le", "gt", "ge"]


@dataclasses.dataclass(frozen=True)
class Where(Elementwise):
    """`jnp.where(condition, x, y)`."""

    name: str = "where"

    def __call__(self, *operands: Value) -> jax.Array:
        condition, x, y = operands
        return jnp.where(condition, x, y)
