"""A diagonal plus a low-rank matrix: the form of the cotangents of traces and determinants.

It exists only inside gradients, so that under `hijax.jit` those need no n x n array either.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax import operations
from hijax_rank1._contract import Term, contract, factor_terms, labels_of
from hijax_rank1._types import as_matrices, is_factored


@hijax.hitype("... n n", name="shifted")
class Shifted:
    diagonal: jax.Array = hijax.component("... n")
    left: jax.Array = hijax.component("... n r")
    right: jax.Array = hijax.component("... r n")

    def materialize(self) -> jax.Array:
        return diagonal_matrix(self.diagonal) + self.left @ self.right


def diagonal_matrix(entries: jax.Array) -> jax.Array:
    on_diagonal = jnp.eye(entries.shape[-1], dtype=bool).reshape(
        (1,) * (entries.ndim - 1) + 2 * entries.shape[-1:]
    )
    return jnp.where(on_diagonal, entries[..., None], 0)


@hijax.primitive
def tangent_diagonal(tangent: jax.Array) -> jax.Array:
    """The diagonal of a square matrix's dense tangent, with a cotangent that can stay lazy."""
    return jnp.diagonal(tangent, axis1=-2, axis2=-1)


tangent_diagonal.defjvp(
    lambda primals, tangents: (tangent_diagonal(*primals), tangent_diagonal(*tangents))
)


@tangent_diagonal.deftranspose
def _tangent_diagonal_transpose(cotangent: jax.Array, total: Any) -> None:
    empty = cotangent[..., None][..., :0]
    total.accum(hijax.materialize(hijax.pack(Shifted, cotangent, empty, empty.mT)))


def _parts(a: Any) -> tuple[Any, jax.Array, jax.Array]:
    return (a.diagonal, a.left, a.right) if isinstance(a, Shifted) else (0, *as_matrices(a))


@hijax.primitive(like=lax.add)
def add_shifted(a: Any, b: Any) -> Shifted:
    diagonals, lefts, rights = zip(_parts(a), _parts(b))
    return Shifted(
        diagonals[0] + diagonals[1], jnp.concatenate(lefts, -1), jnp.concatenate(rights, -2)
    )


@hijax.primitive(like=lax.mul)
def scale_shifted(a: Shifted, factor: jax.Array) -> Shifted:
    return Shifted(a.diagonal * factor, a.left * factor, a.right)


@hijax.primitive(like=jnp.matrix_transpose)
def transpose_shifted(a: Shifted) -> Shifted:
    return Shifted(a.diagonal, a.right.mT, a.left.mT)


@hijax.primitive(like=lambda left, right, *, dot: dot(left, right), linear=(0, 1))
def matmul_shifted(left: Any, right: Any, *, dot: operations.Dot) -> jax.Array:
    side = int(isinstance(right, Shifted))
    a, x = (right, left) if side else (left, right)
    *labels, out = labels_of(dot, (left.ndim, right.ndim))
    own, theirs = labels[side], labels[1 - side]
    factors = factor_terms(a.left, a.right, own, left.ndim + right.ndim, theirs)
    # On the diagonal the contracted axis and the free one are the same axis.
    kept, summed = sorted(own[-2:], key=lambda label: label in theirs)
    scaled = [
        Term(x, [kept if n == summed else n for n in theirs]),
        Term(a.diagonal, [*own[:-2], kept]),
    ]
    return contract(scaled, out, dot) + contract([Term(x, theirs), *factors], out, dot)


def find(operation: Any, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    shifted = [isinstance(ty, Shifted.Type) for ty in types]  # type: ignore[attr-defined]
    if not any(shifted) or any(any(a.sharding.spec.partitions) for ty in types for a in ty.lo_ty()):
        return None
    side = shifted.index(True)
    ndim = types[side].ndim
    match operation:
        case operations.Add() if all(s or is_factored(ty) for s, ty in zip(shifted, types)):
            return add_shifted
        case operations.Scale():
            return scale_shifted
        case operations.Transpose(order) if order == (*range(ndim - 2), ndim - 1, ndim - 2):
            return transpose_shifted
        case operations.Dot(contracting, batch) if isinstance(types[1 - side], hijax.ShapedArray):
            matrix = [axis for axis in contracting[side] + batch[side] if axis >= ndim - 2]
            if len(matrix) == 1 and matrix[0] in contracting[side]:
                return functools.partial(matmul_shifted, dot=operation)
    return None
