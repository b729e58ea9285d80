"""What `lift` does with a `LoRA`: the base's own operation, and ordinary code on the factors."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax import operations
from hijax_rank1._contract import Term, contract, factor_terms, labels_of
from hijax_rank1._lora import LoRA, LoRATy, is_lora, lora
from hijax_rank1._ranges import balanced, fitted, widest, working_dtype


def product(dot: operations.Dot, left: Any, right: Any) -> jax.Array:
    """x (B + s L R) = x B + s (x L) R. Neither term is rounded or can overflow before the sum."""
    result = dot.result_type(jax.typeof(left), jax.typeof(right))
    wide = dataclasses.replace(dot, dtype=working_dtype(result.dtype, left.dtype, right.dtype))
    left_labels, right_labels, out = labels_of(dot, left.ndim, right.ndim)
    if is_lora(left):
        w, labels, x = left, left_labels, Term(right, right_labels)
    else:
        w, labels, x = right, right_labels, Term(left, left_labels)
    base, *factors = hijax.unpack(w)
    with_base = hijax.lift(wide)(*((base, right) if is_lora(left) else (left, base)))
    down, up = balanced(*factors, batch=len(jax.typeof(w).axis_groups[0]))
    update = contract([x, *factor_terms(down, up, labels, -1, out)], out, dot.precision, result)
    dtype = working_dtype(wide.dtype, update.dtype)
    total = hijax.materialize(with_base).astype(dtype) + w.scale * update.astype(dtype)
    return total.astype(result.dtype)


def transpose(operation: operations.Transpose, w: LoRA) -> LoRA:
    (base, left, right), (batch, rows, _) = hijax.unpack(w), jax.typeof(w).axis_groups
    order, rank = operation.permutation, w.ndim
    terms = factor_terms(left, right, list(range(w.ndim)), rank, ())
    first, second = terms if order[len(batch)] in rows else terms[::-1]
    split = first.array.ndim - 1
    left = jnp.einsum(*first, [*order[:split], rank])
    right = jnp.einsum(*second, [*order[: len(batch)], rank, *order[split:]])
    return lora(hijax.lift(operation)(base), left, right, w.scale)


def keeps_groups(ty: LoRATy, order: tuple[int, ...]) -> bool:
    batch, rows, columns = ty.axis_groups
    kinds = [(axis in rows) - (axis in columns) for axis in order]
    straight = [0] * len(batch) + [1] * len(rows) + [-1] * len(columns)
    return kinds in (straight, straight[: len(batch)] + straight[len(batch) :][::-1])


def cast(operation: operations.Cast, w: LoRA) -> LoRA:
    base, left, right = hijax.unpack(w)
    return lora(hijax.lift(operation)(base), left, right, w.scale)


def scale(operation: Any, w: LoRA, factor: jax.Array) -> LoRA:
    base, left, right = hijax.unpack(w)
    dtype, batch = widest(w.dtype, left.dtype, right.dtype), len(jax.typeof(w).axis_groups[0])
    left, right = fitted(left, right, dtype, left_scale=factor, batch=batch)
    return lora(hijax.lift(operation)(base, factor), left, right, w.scale)


def slice_(cut: operations.Slice, w: LoRA) -> LoRA:
    base, left, right = hijax.unpack(w)
    cuts = list(map(slice, cut.start, cut.stop, cut.step))
    batch, rows, columns = ([cuts[axis] for axis in axes] for axes in jax.typeof(w).axis_groups)
    return lora(hijax.lift(cut)(base), left[*batch, *rows], right[*batch, :, *columns], w.scale)


def take(pick: operations.Take, w: LoRA, indices: jax.Array) -> LoRA:
    (base, left, right), (_, rows, _) = hijax.unpack(w), jax.typeof(w).axis_groups
    if pick.axis in rows:
        left = pick(left, indices)
    else:
        right = operations.Take(pick.axis - len(rows) + 1)(right, indices)
    return lora(hijax.lift(pick)(base, indices), left, right, w.scale)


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
        return functools.partial(product, operation) if plain and not unreduced else None
    if not adapted[0]:
        return None
    from hijax_rank1._overloads import keeps_range

    ty, sharded = types[0], any(types[0].sharding.spec.partitions)
    rule: Any = None
    match operation:
        case operations.Transpose(order) if keeps_groups(ty, order):
            rule = transpose
        case operations.Cast(dtype) if keeps_range(ty.dtype, dtype):
            rule = None if _leaves_to_product(ty.components[0], operation) else cast
        case operations.Scale():
            rule = scale
        case operations.Slice() if not sharded:
            rule = slice_
        case operations.Take(axis) if axis not in ty.axis_groups[0] and not sharded:
            rule = take
    return rule and functools.partial(rule, operation)
