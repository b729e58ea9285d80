"""Operations that keep a matrix factored, for `hijax.lift` and the operators."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax import operations
from hijax_rank1._products import product_p, tangent_product
from hijax_rank1._types import LowRank, as_matrices, is_factored, of_same_class


@hijax.primitive(like=jnp.matrix_transpose, name="transpose_lr")
def transpose(a: Any) -> Any:
    left, right = as_matrices(a)
    return of_same_class(a, right.mT, left.mT)


@hijax.primitive(like=lambda a, *, dtype: a.astype(dtype), name="cast_lr")
def cast(a: Any, *, dtype: Any) -> Any:
    return of_same_class(a, *(factor.astype(dtype) for factor in as_matrices(a)))


@hijax.primitive(name="scale_lr")
def scale(a: Any, factor: jax.Array) -> Any:
    left, right = as_matrices(a)
    return of_same_class(a, left * factor, right)


def _scale_jvp(primals: Any, tangents: Any) -> Any:
    (a, factor), (a_dot, factor_dot) = primals, tangents
    terms = [] if isinstance(a_dot, hijax.Zero) else [a_dot * factor]
    if not isinstance(factor_dot, hijax.Zero):
        # As a product, its transpose is an inner product, which needs neither matrix dense.
        terms.append(operations.Dot(((), ()))(factor_dot, hijax.materialize(a)))
    return scale(a, factor), sum(terms[1:], terms[0])


scale.defjvp(_scale_jvp, symbolic_zeros=True)


@hijax.primitive(like=lax.add, name="add_lr")
def add(a: Any, b: Any) -> LowRank:
    lefts, rights = zip(as_matrices(a), as_matrices(b))
    return LowRank(jnp.concatenate(lefts, axis=-1), jnp.concatenate(rights, axis=-2))


@hijax.primitive(like=lambda a, *, cut: cut(a), name="slice_lr")
def slice_(a: Any, *, cut: operations.Slice) -> Any:
    return of_same_class(a, *slice_factors(*as_matrices(a), cut))


def slice_factors(left: jax.Array, right: jax.Array, cut: operations.Slice) -> list[jax.Array]:
    *batch, rows, columns = map(slice, cut.start, cut.stop, cut.step)
    return [left[*batch, rows, :], right[*batch, :, columns]]


@hijax.primitive(name="take_lr")
def take(a: Any, indices: jax.Array, *, axis: int) -> Any:
    """Rows (`axis=-2`) or columns (`axis=-1`)."""
    return of_same_class(a, *take_factors(*as_matrices(a), indices, axis))


def take_factors(
    left: jax.Array, right: jax.Array, indices: jax.Array, axis: int
) -> list[jax.Array]:
    pick = operations.Take(left.ndim + axis)
    return [pick(left, indices), right] if axis == -2 else [left, pick(right, indices)]


@take.defjvp
def _take_jvp(primals: Any, tangents: Any, *, axis: int) -> Any:
    a, indices = primals
    # A lookup is a product with one-hot rows, and so its cotangent has low rank.
    one_hot = jax.nn.one_hot(indices, a.shape[axis], dtype=a.dtype)
    dot = operations.Dot(((a.ndim + axis,), (1,)), precision=lax.Precision.HIGHEST)
    picked = tangent_product(tangents[0], one_hot, dot=dot, side=0)
    return take(a, indices, axis=axis), picked.mT if axis == -2 else picked


def transposer(ndim: int, permutation: tuple[int, ...], swap: Any) -> Callable[[Any], Any] | None:
    """A permutation that swaps the last two axes, and perhaps reorders the batch axes too."""
    if permutation[-2:] != (ndim - 1, ndim - 2):
        return None
    return lambda a: swap(a).transpose((*permutation[:-2], ndim - 2, ndim - 1))


def casts_by_parts(source: Any, target: Any) -> bool:
    """Whether a cast may go to a matrix's parts. In a narrower range, they could overflow alone."""
    if not jnp.issubdtype(target, jnp.floating):
        return False
    return jnp.finfo(target).bits > 8 and jnp.finfo(target).maxexp >= jnp.finfo(source).maxexp


def find(operation: Any, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    if isinstance(operation, operations.Dot):
        return _find_product(operation, types)
    if not is_factored(ty := types[0]):
        return None
    sharded = any(any(aval.sharding.spec.partitions) for aval in ty.lo_ty())
    match operation:
        case operations.Transpose(permutation):
            return transposer(ty.ndim, permutation, transpose)
        case operations.Cast(dtype) if casts_by_parts(ty.dtype, dtype):
            return functools.partial(cast, dtype=jnp.dtype(dtype))
        case operations.Scale():
            return scale
        case operations.Add() if is_factored(types[1]) and _alike(*types):
            return add
        case operations.Slice() if not sharded:
            return functools.partial(slice_, cut=operation)
        case operations.Take(axis) if axis >= ty.ndim - 2 and not sharded:
            return functools.partial(take, axis=axis - ty.ndim)
    return None


def _alike(a: Any, b: Any) -> bool:
    """Whether the factors can be concatenated: sharded the same, and not along the rank."""
    ranks = [ty.components[0].sharding.spec.partitions[ty.ndim - 1 :] for ty in (a, b)]
    same = a.sharding.spec.partitions == b.sharding.spec.partitions
    return same and not any(entry for entries in ranks for entry in entries)


def _find_product(dot: operations.Dot, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    factored = list(map(is_factored, types))
    if not any(factored) or not all(
        f or isinstance(t, hijax.ShapedArray) for f, t in zip(factored, types)
    ):
        return None
    dtype = dot.result_type(*types).dtype
    if not jnp.issubdtype(dtype, jnp.inexact):
        return None
    side = factored.index(True)
    if not types[1 - side].shape and {ty.dtype for ty in types} == {dtype} and not dot.out_sharding:
        return lambda *operands: scale(operands[side], operands[1 - side])
    return functools.partial(product_p, dot=dot)
