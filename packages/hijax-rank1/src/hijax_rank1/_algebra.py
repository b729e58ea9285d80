"""Operations whose result is as structured as their operand."""

import typing

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hijax
from hijax import operations
from hijax_rank1._anchors import Anchors
from hijax_rank1._parts import Parts, Shifted, Structured
from hijax_rank1._ranges import Factors, fitted
from hijax_rank1._tangents import tangent_take
from hijax_rank1._types import Factored, as_matrices, of_same_class

S = typing.TypeVar("S", bound=Structured)


@hijax.primitive(like=jnp.matrix_transpose, name="transpose_lr")
def transpose(a: S) -> S:
    return typing.cast(S, Parts.of(a).transposed().value(like=a))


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
    anchors = parts.anchors
    if anchors is not None:
        # (F A) X = F (A X), and (F A)^T (X / F) = A^T X.
        own, transposed = anchors
        anchors = (
            own._replace(images=own.images * column),
            transposed._replace(probes=transposed.probes / column)
            if factor.ndim
            else transposed._replace(images=transposed.images * factor),
        )
    return Parts(left, right, diagonal, picks, anchors).value(like=a)


def _by_matrix(a_dot: jax.Array, _: Structured, a: Structured, factor: jax.Array) -> jax.Array:
    return a_dot * (factor[..., None] if factor.ndim else factor)


def _by_factor(factor_dot: jax.Array, _: Structured, a: Structured, factor: jax.Array) -> jax.Array:
    # It is written as a product so that its transpose is one, which needs neither matrix dense.
    rows = tuple(range(factor.ndim))
    return operations.Dot(((), ()), (rows, rows), precision="highest")(
        factor_dot, hijax.materialize(a)
    )


scale.defjvps(_by_matrix, _by_factor)


@hijax.primitive(like=lax.add, name="add_lr")
def add(a: Structured, b: Structured) -> Structured:
    first, second = Parts.of(a), Parts.of(b)
    if first.diagonal is None or second.diagonal is None:
        diagonal = second.diagonal if first.diagonal is None else first.diagonal
    else:
        diagonal = first.diagonal + second.diagonal
    left = jnp.concatenate([first.left, second.left], axis=-1)
    right = jnp.concatenate([first.right, second.right], axis=-2)
    anchors = None
    if first.anchors or second.anchors:
        anchors = (
            _joint_anchors(first, second),
            _joint_anchors(first.transposed(), second.transposed()),
        )
    return Parts(left, right, diagonal, first.picks + second.picks, anchors).within_size().value()


def _joint_anchors(first: Parts, second: Parts) -> Anchors:
    probes = jnp.concatenate([x.anchors[0].probes for x in (first, second) if x.anchors], axis=-1)
    return Anchors(probes, first.times(probes) + second.times(probes))


def add_diagonal(a: Structured, entries: jax.Array) -> Structured:
    """`a + diag(entries)`, with the diagonal as a scaled identity, whose derivative stays small."""
    ones = jnp.ones(a.shape[:-1], a.dtype)
    empty = ones[..., None][..., :0]
    identity = hijax.pack(Shifted, ones, empty, empty.mT)
    return add(a, scale(identity, jnp.broadcast_to(entries, ones.shape)))


@hijax.primitive(like=lambda a, *, cut: cut(a), name="slice_lr")
def slice_(a: Factored | Shifted, *, cut: operations.Slice) -> Structured:
    """A `Shifted` must lose the same rows as columns."""
    parts = Parts.of(a)
    *batch, rows, columns = map(slice, cut.start, cut.stop, cut.step)
    diagonal = None if parts.diagonal is None else parts.diagonal[*batch, rows]
    return Parts(parts.left[*batch, rows, :], parts.right[*batch, :, columns], diagonal).value(a)


@hijax.primitive(name="take_lr")
def take(a: Factored, indices: jax.Array, *, axis: int) -> Factored:
    """Rows (`axis=-2`) or columns (`axis=-1`)."""
    (left, right), pick = as_matrices(a), operations.Take(a.ndim + axis)
    if axis == -2:
        return of_same_class(a, pick(left, indices), right)
    return of_same_class(a, left, pick(right, indices))


take.defjvps(lambda a_dot, _, a, indices, axis: tangent_take(a_dot, indices, axis=axis), None)
