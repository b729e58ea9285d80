"""The gradient of `w[i]` for an index that is out of bounds.

JAX reads the nearest row, and drops its gradient. A rule gets only clamped indices, so the gradient
is dropped on its way back to the rule. The forward pass gains no work.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from hijax._jax import lowering, tracing, values
from hijax._jax.values import GradAccum
from hijax._lift import batch_axes
from hijax._lift.lazy import Lazy
from hijax._primitives.builtin import Builtin
from hijax._types import split_join
from hijax._types.parts import move_batch_axis
from hijax.typing import AxisData, Spec, Tree, Type, Value


class MaskGradient(Builtin):
    """The identity on an array, whose cotangent is zero where a mask of the same rank is false."""

    def __init__(self, array: Type, mask: Type) -> None:
        super().__init__((array, mask), array)

    def expand(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        return x

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        return self(*primals), _masked(values.instantiate_zeros(tangents[0]), primals[1])

    def transpose(self, cotangent: jax.Array, total: GradAccum, mask: jax.Array) -> None:
        total.accum(jnp.where(mask, cotangent, jnp.zeros((), cotangent.dtype)))

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        return _masked(*(move_batch_axis(axis_data, *pair) for pair in zip(args, dims))), 0


def _masked(x: jax.Array, mask: jax.Array) -> jax.Array:
    return MaskGradient(values.typeof(x), values.typeof(mask))(x, mask)


def without_gradient(rows: Value, kept: jax.Array, axis: int) -> Value:
    """`rows`, which may be lazy, with a gradient only where the vector `kept` is true along `axis`."""

    def change(axes: batch_axes.Axes, array: jax.Array) -> jax.Array:
        shape = [size if own == axis else 1 for own, size in zip(axes, array.shape)]
        follows = axis in axes and array.shape[axes.index(axis)] == kept.shape[0]
        if not follows or not lowering.is_inexact(values.typeof(array)):
            return array
        return _masked(array, kept.reshape(shape))

    if not tracing.may_be_differentiated():
        return rows
    if not isinstance(rows, Lazy):
        return change(range(rows.ndim), rows)
    if not split_join.can_carry(rows.type):
        return rows
    masked = rows.but(
        value=batch_axes.componentwise(rows.type, change, rows.value),
        factors=[change(range(factor.ndim), factor) for factor in rows.factors],
    )
    masked.source = rows.source
    return masked
