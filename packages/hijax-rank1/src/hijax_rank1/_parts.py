"""Sums of a low-rank matrix with a diagonal or with a few rows, and one view of all these types."""

import dataclasses
from collections.abc import Collection
from typing import TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax_rank1._contract import Labels, Term, exact_matmul, factor_terms
from hijax_rank1._ranges import Factors, widened
from hijax_rank1._types import LowRank, MatrixTy, Rank1, as_matrices, of_same_class


class ShiftedTy(MatrixTy):
    """The type of a `Shifted`."""


@hijax.hitype("... n n", name="diag+lr", type=ShiftedTy)
class Shifted(hijax.HiArray):
    """`diag(diagonal) + left @ right`: a covariance with noise, or the gradient of a determinant."""

    diagonal: jax.Array = hijax.component("... n")  # type: ignore[assignment]
    left: jax.Array = hijax.component("... n rank")
    right: jax.Array = hijax.component("... rank n")

    def materialize(self) -> jax.Array:
        product = exact_matmul(self.left, self.right)
        return (diagonal_matrix(widened(self.diagonal)) + product).astype(self.diagonal.dtype)


class PickedTy(MatrixTy):
    """The type of a `Picked`."""


@hijax.hitype("... m n", name="picked", type=PickedTy)
class Picked(hijax.HiArray):
    """`rest + left @ right`, where one factor is boolean and puts the other's vectors in place.

    It is the cotangent of a lookup. As a `LowRank`, one infinity would reach the rows not read.
    """

    rest: "Structured" = hijax.component("... m n")
    left: jax.Array = hijax.component("... m k")
    right: jax.Array = hijax.component("... k n")

    def materialize(self) -> jax.Array:
        rest = hijax.materialize(self.rest)
        return rest + exact_matmul(self.left, self.right).astype(rest.dtype)


Structured: TypeAlias = Rank1 | LowRank | Shifted | Picked


def is_structured(x: object) -> TypeGuard[Structured]:
    """Whether `x` is a `Structured` value, a tracer of one, or the type of one."""
    return isinstance(getattr(x, "aval", x), Structured | MatrixTy)


def is_shifted(x: object) -> TypeGuard[Shifted]:
    return isinstance(getattr(x, "aval", x), Shifted | ShiftedTy)


def diagonal_matrix(entries: jax.Array) -> jax.Array:
    on_diagonal = lax.expand_dims(jnp.eye(entries.shape[-1], dtype=bool), range(entries.ndim - 1))
    return jnp.where(on_diagonal, entries[..., None], 0)


def least(entries: jax.Array, count: int) -> jax.Array:
    """A boolean `[..., k, n]` matrix whose rows pick the `count` least of n entries, or all."""
    indices = jnp.argsort(entries)[..., :count]
    return jax.nn.one_hot(indices, entries.shape[-1], dtype=bool)


@dataclasses.dataclass(frozen=True)
class Parts:
    """In a primitive's body, any `Structured` value: `left @ right + diag(diagonal) + picks`."""

    left: jax.Array
    right: jax.Array
    diagonal: jax.Array | None = None
    picks: tuple[Factors, ...] = ()

    @classmethod
    def of(cls, a: Structured) -> "Parts":
        if isinstance(a, Picked):
            rest = cls.of(a.rest)
            return dataclasses.replace(rest, picks=(*rest.picks, (a.left, a.right)))
        return cls(a.left, a.right, a.diagonal) if isinstance(a, Shifted) else cls(*as_matrices(a))

    def value(self, like: Structured | None = None) -> Structured:
        """The simplest value with these parts. It is a `Rank1` only if `like` is one."""
        total: Structured = (
            of_same_class(like, self.left, self.right)
            if self.diagonal is None
            else Shifted(self.diagonal, self.left, self.right)
        )
        for left, right in self.picks:
            total = Picked(total, left, right)
        return total

    def summands(self, labels: Labels, rank: int, out: Collection[int]) -> list[list[Term]]:
        """The matrix as a sum of products, for `contract`."""
        pairs = (self.left, self.right), *self.picks
        found = [factor_terms(left, right, labels, rank, out) for left, right in pairs]
        return found if self.diagonal is None else [*found, [Term(self.diagonal, labels)]]
