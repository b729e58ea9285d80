"""Operations whose result is as structured as their operand."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hijax
from hijax import operations
from hijax_rank1._parts import Parts, Structured
from hijax_rank1._ranges import Factors, fitted
from hijax_rank1._tangents import tangent_take, total
from hijax_rank1._types import Factored, as_matrices, of_same_class


@hijax.primitive(like=jnp.matrix_transpose, name="transpose_lr")
def transpose(a: Structured) -> Structured:
    parts = Parts.of(a)
    picks = tuple((right.mT, left.mT) for left, right in parts.picks)
    return Parts(parts.right.mT, parts.left.mT, parts.diagonal, picks).value(like=a)


@hijax.primitive(like=lambda a, *, dtype: a.astype(dtype), name="cast_lr")
def cast(a: Structured, *, dtype: np.dtype) -> Structured:
    parts = Parts.of(a)
    convert = lambda x: x if x is None or x.dtype == bool else x.astype(dtype)
    picks = tuple((convert(left), convert(right)) for left, right in parts.picks)
    return Parts(convert(parts.left), convert(parts.right), convert(parts.diagonal), picks).value(a)


@hijax.primitive(name="scale_lr")
def scale(a: Structured, factor: jax.Array) -> Structured:
    """`a` with its rows scaled. `factor` is a scalar, or has the shape `a.shape[:-1]`."""
    parts, factor = Parts.of(a), jnp.asarray(factor, a.dtype)
    column = factor[..., None] if factor.ndim else factor

    def scaled_pick(left: jax.Array, right: jax.Array) -> Factors:
        if left.dtype != bool:
            return left * column, right
        return left, right * jnp.where(left, column, 0).sum(-2)[..., None]

    left, right = fitted(parts.left, parts.right, a.dtype, left_scale=column)
    diagonal = None if parts.diagonal is None else parts.diagonal * factor
    picks = tuple(scaled_pick(*pick) for pick in parts.picks)
    return Parts(left, right, diagonal, picks).value(like=a)


def _scale_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    (a, factor), (a_dot, factor_dot) = primals, tangents
    # The second term is a product so that its transpose is one, which needs neither matrix dense.
    rows = tuple(range(factor.ndim))
    by_rows = operations.Dot(((), ()), (rows, rows))
    return scale(a, factor), total(
        (a_dot, lambda t: t * (factor[..., None] if rows else factor)),
        (factor_dot, lambda t: by_rows(t, hijax.materialize(a))),
    )


scale.defjvp(_scale_jvp, symbolic_zeros=True)


@hijax.primitive(like=lax.add, name="add_lr")
def add(a: Structured, b: Structured) -> Structured:
    first, second = Parts.of(a), Parts.of(b)
    if first.diagonal is None or second.diagonal is None:
        diagonal = second.diagonal if first.diagonal is None else first.diagonal
    else:
        diagonal = first.diagonal + second.diagonal
    left = jnp.concatenate([first.left, second.left], axis=-1)
    right = jnp.concatenate([first.right, second.right], axis=-2)
    return Parts(left, right, diagonal, first.picks + second.picks).value()


@hijax.primitive(like=lambda a, *, cut: cut(a), name="slice_lr")
def slice_(a: Factored, *, cut: operations.Slice) -> Factored:
    left, right = as_matrices(a)
    *batch, rows, columns = map(slice, cut.start, cut.stop, cut.step)
    return of_same_class(a, left[*batch, rows, :], right[*batch, :, columns])


@hijax.primitive(name="take_lr")
def take(a: Factored, indices: jax.Array, *, axis: int) -> Factored:
    """Rows (`axis=-2`) or columns (`axis=-1`)."""
    (left, right), pick = as_matrices(a), operations.Take(a.ndim + axis)
    if axis == -2:
        return of_same_class(a, pick(left, indices), right)
    return of_same_class(a, left, pick(right, indices))


@take.defjvp
def _take_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, axis: int) -> Any:
    (a, indices), (a_dot, _) = primals, tangents
    return take(a, indices, axis=axis), tangent_take(a_dot, indices, axis=axis)
