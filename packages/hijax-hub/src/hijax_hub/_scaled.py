"""`Scaled`: a matrix with a gain for each row or column, which leaves the matrix as it is stored."""

import dataclasses
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax import operations


class ScaledTy(hijax.DerivedType):
    """The type of a `Scaled`. It has the dtype of its base, and its tangents are dense."""

    def describe(self) -> hijax.Layout:
        base, gains = self.components
        *batch, _, _ = axes = tuple(range(base.ndim))
        followed = (*batch, axes[self.axis]) if self.axis in (-2, -1) else ()
        if not followed or gains.shape != tuple(base.shape[axis] for axis in followed):
            raise TypeError(
                f"A Scaled {base} needs axis=-2 and a gain for each row, or axis=-1 and one for each "
                f"column, but got axis={self.axis} and {gains}."
            )
        return hijax.Layout(base.shape, base.dtype, (axes, followed), len(batch), frozenset(batch))

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        base = self.components[0].str_short(short_dtypes, mesh_axis_types)
        return f"scaled({base},{'rows' if self.axis == -2 else 'columns'})"


@hijax.hitype("... m n", type=ScaledTy)
class Scaled(hijax.HiArray):
    """The matrix `base`, with each row (`axis=-2`) or column (`axis=-1`) multiplied by its gain.

    A DoRA adapter loads as a `LoRA` on one of these. Under `hijax.lift`, a product scales its other
    operand or its result instead, so a quantized base keeps every bit.
    """

    base: jax.Array = hijax.component("... m n")
    gains: jax.Array = hijax.component("... k")
    axis: int = -2

    def materialize(self) -> jax.Array:
        dense = hijax.materialize(self.base)
        return _times(dense, self._spread()).astype(dense.dtype)

    def apply_tangent(self, tangent: jax.Array, step: ArrayLike, **rounding: Any) -> "Scaled":
        gains = self._spread()
        own = _times(tangent, jnp.where(gains == 0, 0, 1 / gains)).astype(tangent.dtype)
        return Scaled(hijax.apply_tangent(self.base, own, step, **rounding), self.gains, self.axis)

    def _spread(self) -> jax.Array:
        return jnp.expand_dims(self.gains, -3 - self.axis)


def _times(x: jax.Array, gains: jax.Array) -> jax.Array:
    with jax.numpy_dtype_promotion("standard"):
        return x * gains


def _along(x: jax.Array, gains: jax.Array, axis: int) -> jax.Array:
    return _times(x, gains.reshape([-1 if n == axis else 1 for n in range(x.ndim)])).astype(x.dtype)


@hijax.overload(Scaled, operations.Dot)
def _dot(dot: operations.Dot, *operands: jax.Array) -> jax.Array | NotImplementedType:
    side = 0 if isinstance(operands[0], Scaled) else 1
    w, x = operands[side], operands[1 - side]
    is_plain = isinstance(jax.typeof(x), hijax.ShapedArray) and jnp.issubdtype(x.dtype, jnp.inexact)
    if not isinstance(w, Scaled) or w.ndim != 2 or not is_plain:
        return NotImplemented
    shared, kept = dot.places(side, 2, x.ndim)
    if (axis := w.axis % 2) not in kept:
        x = _along(x, w.gains, shared[axis])
    # The gains come before the rounding to a narrow result.
    dtype = dot.result_type(*map(jax.typeof, operands)).dtype
    wide = dataclasses.replace(dot, dtype=jnp.float32) if dtype.itemsize < 4 else dot
    result = hijax.materialize(hijax.lift(wide)(*((x, w.base) if side else (w.base, x))))
    return (_along(result, w.gains, kept[axis]) if axis in kept else result).astype(dtype)


@hijax.overload(Scaled, operations.Take)
def _take(take: operations.Take, w: Scaled, indices: jax.Array) -> Scaled | NotImplementedType:
    if w.ndim != 2 or any(jax.typeof(w).sharding.spec.partitions):
        return NotImplemented
    gains = operations.Take(0)(w.gains, indices) if take.axis == w.axis % 2 else w.gains
    return Scaled(hijax.lift(take)(w.base, indices), gains, w.axis)
