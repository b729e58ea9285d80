"""`LoRA`: any array-like base plus a low-rank update.

It is its own tangent type, so gradients reach the factors with no dense gradient in between, and
its operations are ordinary traced code on its fields.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax import operations
from hijax_rank1._algebra import casts_by_parts, slice_factors, take_factors, transposer
from hijax_rank1._contract import Term, contract, factor_terms, labels_of
from hijax_rank1._types import matrix_product


class LoRATy(hijax.DerivedType):
    """The type of a `LoRA`. It has the dtype of its base, so a model's dtypes do not change."""

    def describe(self) -> hijax.Layout:
        base, *update = self.components
        if not all(jnp.issubdtype(aval.dtype, jnp.floating) for aval in self.components):
            raise TypeError(f"A LoRA needs floating-point parts, but got {base} and {update}.")
        return dataclasses.replace(super().describe(), dtype=base.dtype)

    def str_short(self, short_dtypes: bool = False, mesh_axis_types: bool = False) -> str:
        base, left, _ = self.components
        return f"lora({base.str_short(short_dtypes, mesh_axis_types)},rank={left.shape[-1]})"


@hijax.hitype("... m n", tangent="self", type=LoRATy)
class LoRA:
    """The matrix `base + scale * left @ right`. `lora` makes one."""

    base: Any = hijax.component("... m n")
    left: jax.Array = hijax.component("... m r")
    right: jax.Array = hijax.component("... r n")
    scale: float = 1.0

    def materialize(self) -> jax.Array:
        return merged(self, self.base, self.left, self.right).astype(self.base.dtype)


def merged(w: Any, base: Any, left: jax.Array, right: jax.Array) -> jax.Array:
    """The matrix that the LoRA `w` with these parts stands for, in the widest of their dtypes."""
    inner = jnp.promote_types(left.dtype, right.dtype)
    update = w.scale * matrix_product(w)(left.astype(inner), right.astype(inner))
    dtype = jnp.promote_types(base.dtype, update.dtype)
    return hijax.materialize(base).astype(dtype) + update.astype(dtype)


def lora(base: Any, left: Any, right: Any, scale: float = 1.0) -> LoRA:
    """The value that stands for `base + scale * left @ right`.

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


def _product(dot: operations.Dot, side: int, *operands: Any) -> jax.Array:
    w, x = operands[side], operands[1 - side]
    base, left, right = hijax.unpack(w)
    result = hijax.materialize(hijax.lift(dot)(*((x, base) if side else (base, x))))
    *labels, out = labels_of(dot, [operand.ndim for operand in operands])
    dot = dataclasses.replace(
        dot, dtype=functools.reduce(jnp.promote_types, (result.dtype, left.dtype))
    )
    factors = factor_terms(left, right, labels[side], w.ndim + x.ndim, labels[1 - side])
    update = contract([Term(x, labels[1 - side]), *factors], out, dot, jax.typeof(result))
    return (result.astype(dot.dtype) + w.scale * update).astype(result.dtype)


def _on_parts(operation: Any, on_factors: Callable[..., Any]) -> Callable[..., Any]:
    def apply(w: Any, *rest: Any) -> Any:
        base, left, right = hijax.unpack(w)
        left, right = on_factors(left, right, *rest)
        return lora(hijax.lift(operation)(base, *rest), left, right, w.scale)

    return apply


def _leaves_to_product(base: Any, cast: operations.Cast) -> bool:
    """Whether a hi base declines this cast up, which `lift` then folds into the next product."""
    if not isinstance(base, hijax.HiType) or jnp.dtype(cast.dtype).itemsize <= base.dtype.itemsize:
        return False
    return not any(hijax.call_hook("hijax_overload", operation=cast, operand_types=(base,)))


def find(operation: Any, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    adapted = [isinstance(ty, LoRATy) for ty in types]
    if isinstance(operation, operations.Dot) and any(adapted):
        side = adapted.index(True)
        plain = isinstance(types[1 - side], hijax.ShapedArray)
        target = operation.out_sharding
        unreduced = target is not None and getattr(target, "spec", target).unreduced
        return functools.partial(_product, operation, side) if plain and not unreduced else None
    if not adapted[0]:
        return None
    ndim, sharded = types[0].ndim, any(types[0].sharding.spec.partitions)
    match operation:
        case operations.Transpose(permutation):
            swap = _on_parts(jnp.matrix_transpose, lambda left, right: (right.mT, left.mT))
            return transposer(ndim, permutation, swap)
        case operations.Cast(dtype) if casts_by_parts(types[0].dtype, dtype):
            waits = _leaves_to_product(types[0].components[0], operation)
            return None if waits else _on_parts(operation, lambda *factors: factors)
        case operations.Scale():
            return _on_parts(operation, lambda left, right, c: (left * c.astype(left.dtype), right))
        case operations.Slice() if not sharded:
            return _on_parts(operation, functools.partial(slice_factors, cut=operation))
        case operations.Take(axis) if axis >= ndim - 2 and not sharded:
            return _on_parts(operation, functools.partial(take_factors, axis=axis - ndim))
    return None
