"""Records of the operations that compute each entry from the entries at the same place."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from hijax.operations._base import Examples, Operation, Sample
from hijax.typing import Value


@dataclasses.dataclass(frozen=True)
class Cast(Operation):
    """A conversion to `dtype`."""

    dtype: DTypeLike

    def __call__(self, x: Value) -> jax.Array:
        return lax.convert_element_type(x, self.dtype)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        yield cls(jnp.dtype(jnp.float32 if on.dtype != jnp.float32 else jnp.float16)), (on.value,)


@dataclasses.dataclass(frozen=True)
class Scale(Operation):
    """A product with the second operand, a scalar of the same dtype."""

    def __call__(self, x: Value, factor: Value) -> jax.Array:
        return lax.mul(x, factor)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        yield cls(), (on.value, jnp.asarray(-1.5, on.dtype))


@dataclasses.dataclass(frozen=True)
class ScaleAxis(Operation):
    """A product with the second operand, a vector of the same dtype that runs along `axis`."""

    axis: int

    def __call__(self, x: Value, vector: Value) -> jax.Array:
        return lax.mul(x, lax.expand_dims(vector, [a for a in range(x.ndim) if a != self.axis]))

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        for axis, size in enumerate(on.shape):
            yield cls(axis), (on.value, on.array(size))


@dataclasses.dataclass(frozen=True)
class Add(Operation):
    """The sum of two operands of the same shape and dtype."""

    def __call__(self, left: Value, right: Value) -> jax.Array:
        return lax.add(left, right)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        yield cls(), (on.value, on.other)


@dataclasses.dataclass(frozen=True)
class AddDiagonal(Operation):
    """`x + jnp.diag(diagonal)`, for square matrices and one vector. `x + s * jnp.eye(n)` is one too."""

    def __call__(self, x: Value, diagonal: Value) -> jax.Array:
        return lax.add(x, lax.broadcast_to_rank(jnp.diag(diagonal), x.ndim))

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        if len(on.shape) > 1 and on.shape[-1] == on.shape[-2]:
            yield cls(), (on.value, on.array(on.shape[-1]))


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

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        for name in "neg", "abs", "tanh", "exp":
            yield cls(name), (on.value,)
        yield cls("integer_pow", 3), (on.value,)
        yield cls("max"), (on.value, jnp.zeros((), on.dtype))
        yield cls("sub"), (on.value, on.other)
        yield cls("mul"), (on.value, on.other)
        yield cls("mul"), (on.array(*on.shape), on.value)


@dataclasses.dataclass(frozen=True)
class Compare(Elementwise):
    """A comparison of two operands, which gives booleans."""

    name: Literal["eq", "ne", "lt", "le", "gt", "ge"]

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        yield cls("lt"), (on.value, on.other)
        yield cls("ge"), (on.value, jnp.zeros((), on.dtype))


@dataclasses.dataclass(frozen=True)
class Where(Elementwise):
    """`jnp.where(condition, x, y)`."""

    name: str = "where"

    def __call__(self, *operands: Value) -> jax.Array:
        condition, x, y = operands
        return jnp.where(condition, x, y)

    @classmethod
    def examples(cls, on: Sample) -> Examples:
        condition = on.array(*on.shape).real > 0
        yield cls(), (condition, on.value, on.other)
        yield cls(), (condition, on.value, jnp.zeros((), on.dtype))
