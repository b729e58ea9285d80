"""`Permuted`: a matrix whose columns are stored in another order."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax import operations


class PermutedTy(hijax.DerivedType):
    """The type of a `Permuted`. Its tangents are dense."""

    def describe(self) -> hijax.Layout:
        base, order = self.components
        if not jnp.issubdtype(order.dtype, jnp.integer) or base.shape[-1:] != order.shape[-1:]:
            raise TypeError(f"The order of {base} needs one integer a column, but is {order}.")
        return dataclasses.replace(super().describe(), dtype=base.dtype)

    def check_piece(self, axis: int, size: int) -> None:
        if axis == self.ndim - 1 and size != self.shape[-1]:
            raise ValueError(
                "The columns of a Permuted matrix cannot be sharded, since each group of them is "
                "scattered over the whole row. Shard its rows."
            )

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        return f"permuted({self.components[0].str_short(short_dtypes, mesh_axis_types)})"


@hijax.hitype("... m n", type=PermutedTy)
class Permuted(hijax.HiArray):
    """The matrix whose column `order[j]` is column `j` of `base`.

    GPTQ may put any columns in one group. They load as a `QArray` with each group's columns side
    by side, inside one of these. Under `hijax.lift`, a product reorders its other operand instead.

    It can be sharded by rows only, and no writer takes one. A stack of them multiplies with no
    dense weight under `scan` or `vmap`, but not in one `einsum`.
    """

    base: Any = hijax.component("... m k")
    order: jax.Array = hijax.component("... n")

    def materialize(self) -> jax.Array:
        sources = jnp.argsort(self.order)[..., None, :]
        return jnp.take_along_axis(hijax.materialize(self.base), sources, axis=-1)

    def apply_tangent(self, tangent: jax.Array, step: ArrayLike, **rounding: Any) -> "Permuted":
        moved = hijax.apply_tangent(self.base, self._as_stored(tangent), step, **rounding)
        return Permuted(moved, self.order)

    def reconciled(self, master: jax.Array) -> tuple[jax.Array, ...]:
        """An optimizer's float copy without what has gone stale, and its distance from this value."""
        if not hasattr(self.base, "reconciled"):
            return self.materialize().astype(master.dtype), jnp.zeros_like(master)
        found = self.base.reconciled(self._as_stored(master))
        return tuple(Permuted(x, self.order).materialize() for x in found)

    def _as_stored(self, dense: jax.Array) -> jax.Array:
        return jnp.take_along_axis(dense, self.order[..., None, :], axis=-1)


def _apply(dot: operations.Dot, side: int, w: Any, x: Any) -> jax.Array:
    return dot(x, w) if side else dot(w, x)


@hijax.primitive(linear=1, name="dot_permuted")
def product(w: Permuted, x: jax.Array, *, dot: operations.Dot, side: int) -> jax.Array:
    """`dot`, with the matrix `w` as operand `side` and `x` as the other."""
    multiply = hijax.lift(functools.partial(_apply, dot, side))
    if 1 in dot.contracting[side]:
        axis = dot.contracting[1 - side][dot.contracting[side].index(1)]
        return multiply(w.base, operations.Take(axis)(x, w.order))
    result = multiply(w.base, x)
    axis = result.ndim - 1 if side else len(dot.batch[0]) + dot.free(0, 2).index(1)
    return operations.Take(axis)(result, jnp.argsort(w.order))


product.defjvps(
    lambda w_dot, _, w, x, *, dot, side: _apply(dot, side, w_dot, x),
    lambda x_dot, _, w, x, *, dot, side: product(w, x_dot, dot=dot, side=side),
)


@hijax.overload(Permuted, operations.Dot, traced=True)
def _dot(dot: operations.Dot, *operands: Any) -> jax.Array | None:
    types = [jax.typeof(operand) for operand in operands]
    side = 0 if isinstance(types[0], PermutedTy) else 1
    plain = isinstance(types[1 - side], hijax.ShapedArray)
    if not plain or types[side].ndim != 2 or 1 in dot.batch[side]:
        return None
    return product(operands[side], operands[1 - side], dot=dot, side=side)


@hijax.overload(Permuted, operations.Cast)
def _cast(cast: operations.Cast, w: Permuted) -> Permuted | None:
    # `lift` leaves a cast up to the next product.
    if jnp.dtype(cast.dtype).itemsize > jax.typeof(w).dtype.itemsize:
        return None
    base = hijax.lift(cast)(w.base)
    return Permuted(base, w.order) if isinstance(jax.typeof(base), hijax.HiType) else None
