"""`LoRA`: any array-like base plus a low-rank update.

It is its own tangent type, so gradients reach the factors with no dense gradient in between.
"""

import dataclasses
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import hijax
from hijax.operations import Dot
from hijax_rank1._ranges import widest, working_dtype
from hijax_rank1._types import explicit_sharding


class LoRATy(hijax.DerivedType):
    """The type of a `LoRA`. It has the dtype of its base, so a model's dtypes do not change."""

    @property
    def axis_groups(self) -> tuple[range, range, range]:
        """The batch axes, those of `left` (the rows), and those of `right` (the columns)."""
        base, left, right = self.components
        batch, split = left.ndim + right.ndim - 2 - base.ndim, left.ndim - 1
        return range(batch), range(batch, split), range(split, base.ndim)

    @property
    def input_axes(self) -> tuple[int, ...]:
        """Those of `left`, so that a second adapter is split as the first is."""
        return tuple(self.axis_groups[1])

    def describe(self) -> hijax.Layout:
        base, left, right = self.components
        if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in self.components):
            raise TypeError(
                f"A LoRA needs floating-point parts, but got {base} and {[left, right]}."
            )
        if base.ndim == left.ndim == right.ndim:
            with jax.numpy_dtype_promotion("standard"):  # The parts need no common dtype.
                return dataclasses.replace(super().describe(), dtype=base.dtype)
        batch, rows, columns = self.axis_groups
        sizes = lambda axes: tuple(base.shape[axis] for axis in axes)
        if not (
            0 <= rows.start < rows.stop < base.ndim
            and left.shape[:-1] == sizes((*batch, *rows))
            and right.shape == (*sizes(batch), left.shape[-1], *sizes(columns))
        ):
            raise TypeError(
                f"The components of LoRA disagree: `base` has shape {base.shape}, `left` "
                f"{left.shape} and `right` {right.shape}. They must be [..., m, n], [..., m, r] and "
                "[..., r, n], where m and n may each be several axes."
            )
        axes = tuple(range(base.ndim)), (*batch, *rows, None), (*batch, None, *columns)
        return hijax.Layout(base.shape, base.dtype, axes, len(batch), frozenset(batch))

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        base, left, right = self.components
        _, rows, columns = self.axis_groups
        notes = [base.str_short(short_dtypes, mesh_axis_types), f"rank={left.shape[-1]}"]
        if len(rows) > 1 or len(columns) > 1:
            notes.append(f"axis={list(rows)}".replace(" ", ""))
        if repr(self.scale) != "1.0":
            notes.append(f"scale={self.scale}")
        factors = {"left": left, "right": right}
        notes += [f"{name}={x.dtype}" for name, x in factors.items() if x.dtype != base.dtype]
        return f"lora({','.join(notes)})"


@hijax.hitype("... m n", tangent="self", type=LoRATy)
class LoRA(hijax.HiArray):
    """The matrix `base + scale * left @ right`. `lora` makes one.

    Under `jit`, training its factors builds no dense weight and no dense gradient. That holds
    through products, convolutions, `ragged_dot`, lookups, slices, splits, transpositions, scalings,
    and reshapes that keep inputs apart from outputs, wherever the base has a rule for the
    operation.

    The gradient with respect to a `LoRA` is a `LoRA` that holds the derivatives for `base`, `left`
    and `right` in those fields. It is not a matrix, so `w - 0.1 * g` is an error. Step with
    `hijax.apply_tangent`.
    """

    base: jax.Array = hijax.component("... m n")
    left: jax.Array = hijax.component("... m r")
    right: jax.Array = hijax.component("... r n")
    scale: float = 1.0

    def materialize(self) -> jax.Array:
        return _sum(self, self.base, self.left, self.right).astype(self.base.dtype)


def is_lora(x: object) -> TypeGuard[LoRA]:
    """Whether `x` is a `LoRA`, a tracer of one, or the type of one."""
    return isinstance(getattr(x, "aval", x), LoRA | LoRATy)


def _sum(w: LoRA, base: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    """What `w`, with these parts, stands for, in the working dtype. No stacked update is rounded."""
    dense = _sum(base, *hijax.unpack(base)) if is_lora(base) else hijax.materialize(base)
    dtype = working_dtype(dense.dtype, left.dtype, right.dtype)
    batch = tuple(jax.typeof(w).axis_groups[0])
    rank_axes = (left.ndim - 1,), (len(batch),)
    product = Dot(rank_axes, (batch, batch), out_sharding=explicit_sharding(w))
    return dense.astype(dtype) + w.scale * product(left.astype(dtype), right.astype(dtype))


def merged(w: LoRA) -> tuple[jax.Array, jax.Array]:
    """The array that `w` stands for, in the widest dtype of its parts, and its innermost base."""
    base: jax.Array = w
    dtypes: list[np.dtype] = []
    while is_lora(base):
        base, left, right = hijax.unpack(base)
        dtypes += [left.dtype, right.dtype]
    return _sum(w, *hijax.unpack(w)).astype(widest(base.dtype, *dtypes)), base


def lora(base: ArrayLike, left: ArrayLike, right: ArrayLike, scale: float = 1.0) -> LoRA:
    """The value that stands for `base + scale * left @ right`.

    Each of m and n may be several axes, as in an attention kernel of shape `[m, heads, size]`, whose
    `right` has shape `[r, heads, size]`.

    Args:
        base: An array, or any hi value that stands for one, of shape `[..., m, n]`.
        left: A factor of shape `[..., m, r]`.
        right: A factor of shape `[..., r, n]`.
        scale: A Python number. To learn a scale, multiply a factor by it.
    """
    if isinstance(scale, jax.core.Tracer):
        raise TypeError("The scale of a LoRA is static. Multiply `left` by a traced scale instead.")
    base = base if isinstance(jax.typeof(base), hijax.HiType) else jnp.asarray(base)
    return hijax.pack(LoRA, base, jnp.asarray(left), jnp.asarray(right), scale=float(scale))
