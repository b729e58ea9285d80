"""Sums of a low-rank matrix with a diagonal or with a few rows, and one view of all these types."""

import dataclasses
from collections.abc import Collection
from typing import TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

import hijax
from hijax_rank1._anchors import Anchors, anchored_product
from hijax_rank1._contract import Labels, Term, contract, exact_matmul, factor_terms
from hijax_rank1._ranges import Factors, balanced, fitted, is_per_device, widened
from hijax_rank1._stepping import stepped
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

    def apply_tangent(self, tangent: jax.Array, step: ArrayLike) -> "Shifted":
        """The step of `hijax.apply_tangent`. The diagonal takes up what the factors cannot."""
        left, right = stepped(self.left, self.right, tangent, step)
        own = lambda left, right: jnp.sum(widened(left) * widened(right).mT, axis=-1)
        wanted = widened(jnp.diagonal(hijax.materialize(tangent), axis1=-2, axis2=-1))
        rest = jnp.asarray(step, wanted.dtype) * wanted - (
            own(left, right) - own(self.left, self.right)
        )
        return Shifted((widened(self.diagonal) + rest).astype(self.dtype), left, right)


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


class AnchoredTy(MatrixTy):
    """The type of an `Anchored`."""


@hijax.hitype("... n n", name="anchored", type=AnchoredTy)
class Anchored(hijax.HiArray):
    """The matrix `rest`, with the `Anchors` of itself and of its transpose.

    It is the cotangent of a determinant.
    """

    rest: "Structured" = hijax.component("... n n")
    probes: jax.Array = hijax.component("... n k")
    images: jax.Array = hijax.component("... n k")
    transposed_probes: jax.Array = hijax.component("... n k")
    transposed_images: jax.Array = hijax.component("... n k")

    def materialize(self) -> jax.Array:
        return hijax.materialize(self.rest)


Structured: TypeAlias = Rank1 | LowRank | Shifted | Picked | Anchored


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
    # Of the matrix and of its transpose. An operation that leaves them out loses only accuracy.
    anchors: tuple[Anchors, Anchors] | None = None

    @classmethod
    def of(cls, a: Structured) -> "Parts":
        if isinstance(a, Anchored):
            anchors = Anchors(a.probes, a.images), Anchors(a.transposed_probes, a.transposed_images)
            return dataclasses.replace(cls.of(a.rest), anchors=anchors)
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
        if self.anchors is not None:
            fields = (x.astype(self.left.dtype) for side in self.anchors for x in side)
            total = Anchored(total, *fields)
        return total

    def transposed(self) -> "Parts":
        picks = tuple((right.mT, left.mT) for left, right in self.picks)
        anchors = self.anchors and (self.anchors[1], self.anchors[0])
        return Parts(self.right.mT, self.left.mT, self.diagonal, picks, anchors)

    def within_size(self) -> "Parts":
        """The same matrix, with no more terms than it has rows or columns.

        Each sum adds its operands' ranks, so a loop would otherwise double them without end.
        """
        (m, rank), n = self.left.shape[-2:], self.right.shape[-1]
        is_symbolic = any(map(jax.export.is_symbolic_dim, (m, rank, n)))
        # Inside `shard_map` the sizes are one device's, and a shared factor must stay shared.
        if is_symbolic or rank <= min(m, n) or is_per_device():
            return self
        if m < n:
            return self.transposed().within_size().transposed()
        left, right = _whole_and_identity(self.left, self.right)
        return dataclasses.replace(self, left=left, right=right)

    def times(self, x: jax.Array) -> jax.Array:
        """The product with a matrix that has the same batch axes, in the working dtype."""
        batch = list(range(4, x.ndim + 2))
        out, columns = [*batch, 0, 2], Term(x, [*batch, 1, 2])
        summands = self.summands([*batch, 0, 1], 3, out)
        first, *others = (contract([columns, *terms], out, "highest") for terms in summands)
        estimate = sum(others, first)
        return anchored_product(self.anchors[0], x, estimate) if self.anchors else estimate

    def summands(self, labels: Labels, rank: int, out: Collection[int]) -> list[list[Term]]:
        """The matrix as a sum of products, for `contract`."""
        pairs = (self.left, self.right), *self.picks
        found = [factor_terms(left, right, labels, rank, out) for left, right in pairs]
        return found if self.diagonal is None else [*found, [Term(self.diagonal, labels)]]


def _whole_and_identity(left: jax.Array, right: jax.Array) -> Factors:
    """Factors of rank n, placed like these, of a matrix with n columns."""
    # A column that is not finite is marked in the identity, or it would spoil every row.
    is_sound = jnp.isfinite(right).all(-2)
    whole = exact_matmul(*balanced(left, jnp.where(is_sound[..., None, :], right, 0)))
    eye = lax.expand_dims(jnp.eye(right.shape[-1], dtype=bool), range(right.ndim - 2))
    identity = jnp.where(eye, jnp.where(is_sound, 1, jnp.nan).astype(whole.dtype)[..., None, :], 0)
    if any(jax.typeof(whole).sharding.spec.partitions):
        whole = jax.reshard(whole, jax.typeof(left).sharding)
    return fitted(whole, identity, left.dtype)
