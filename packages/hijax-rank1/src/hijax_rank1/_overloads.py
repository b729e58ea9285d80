"""Which array operations keep a matrix structured."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike

import hijax
from hijax import operations
from hijax_rank1 import _algebra
from hijax_rank1._parts import is_structured
from hijax_rank1._products import product_p
from hijax_rank1._types import is_factored, is_sharded


def keeps_range(source: DTypeLike, target: DTypeLike) -> bool:
    """Whether a cast may go to a matrix's parts. In a narrower range, they could overflow alone."""
    if not jnp.issubdtype(target, jnp.floating):
        return False
    return jnp.finfo(target).bits > 8 and jnp.finfo(target).maxexp >= jnp.finfo(source).maxexp


def _casts_by_parts(ty: Any, dtype: DTypeLike) -> bool:
    """Several terms may cancel, and then rounding each would lose the matrix."""
    is_one_term = is_factored(ty) and ty.rank <= 1
    return keeps_range(ty.dtype, dtype) and (
        is_one_term or jnp.finfo(dtype).nmant >= jnp.finfo(ty.dtype).nmant
    )


def find(operation: Any, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    if any(is_structured(ty) and not is_factored(ty) for ty in types) and is_sharded(*types):
        return None
    if isinstance(operation, operations.Dot):
        return _find_product(operation, types)
    if not is_structured(ty := types[0]):
        return None
    ndim = ty.ndim
    match operation:
        case operations.Transpose(order) if order[-2:] == (ndim - 1, ndim - 2):
            return lambda a: _algebra.transpose(a).transpose((*order[:-2], ndim - 2, ndim - 1))
        case operations.Cast(dtype) if _casts_by_parts(ty, dtype):
            return functools.partial(_algebra.cast, dtype=jnp.dtype(dtype))
        case operations.Scale():
            return _algebra.scale
        case operations.Add() if is_structured(types[1]) and _alike(*types):
            return _algebra.add
        case operations.Slice() if is_factored(ty) and not is_sharded(ty):
            return functools.partial(_algebra.slice_, cut=operation)
        case operations.Take(axis) if axis >= ndim - 2 and is_factored(ty) and not is_sharded(ty):
            return functools.partial(_algebra.take, axis=axis - ndim)
    return None


def _alike(a: Any, b: Any) -> bool:
    """Whether the factors can be concatenated: sharded the same, and not along the rank."""
    ranks = [ty.components[0].sharding.spec.partitions[ty.ndim - 1 :] for ty in (a, b)]
    same = a.sharding.spec.partitions == b.sharding.spec.partitions
    return same and not any(entry for entries in ranks for entry in entries)


def _find_product(dot: operations.Dot, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    structured = list(map(is_structured, types))
    if not any(structured) or not all(
        f or isinstance(t, hijax.ShapedArray) for f, t in zip(structured, types)
    ):
        return None
    dtype = dot.result_type(*types).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return None
    side = structured.index(True)
    if not types[1 - side].shape and {ty.dtype for ty in types} == {dtype} and not dot.out_sharding:
        return lambda *operands: _algebra.scale(operands[side], operands[1 - side])
    sums = [n for n in (0, 1) if structured[n] and not is_factored(types[n])]
    if any(max(dot.contracting[n], default=-1) < types[n].ndim - 2 for n in sums):
        return None
    if len(sums) == 2 and any(dot.free(n, types[n].ndim) for n in sums):
        return None
    return functools.partial(product_p, dot=dot)
