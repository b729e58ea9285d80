"""Matrices that are stored as factors, and their constructors.

Tangents are dense, since a sum of low-rank matrices does not keep their rank.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeGuard

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax import operations
from hijax_rank1._stepping import stepped


class MatrixTy(hijax.DerivedType):
    """What the types with dense tangents share, which includes their rules for `lift`."""

    @property
    def input_axes(self) -> tuple[int]:
        """The axis of the rows. An adapter takes those before it for batch axes."""
        return (self.ndim - 2,)


class Rank1Ty(MatrixTy):
    """The type of a `Rank1`, such as `r1[6,5]`. `Rank1Ty(shape, sharding)` has float32 factors."""

    def __new__(cls, shape: Sequence[int], sharding: jax.NamedSharding | None = None) -> "Rank1Ty":
        dense = hijax.ShapedArray(tuple(shape), jnp.dtype(jnp.float32), sharding=sharding)

        def factor(axis: int) -> hijax.ShapedArray:
            spec = jax.P(*dense.sharding.spec[:-2], dense.sharding.spec[axis])
            sharding = dense.sharding.update(spec=spec)
            return dense.update(shape=(*shape[:-2], shape[axis]), sharding=sharding)

        return cls.of(factor(-2), factor(-1))

    rank = 1

    def describe(self) -> hijax.Layout:
        _check_floats("Rank1", self.components)
        return super().describe()


class LowRankTy(MatrixTy):
    """The type of a `LowRank`, such as `lr[6,5]{rank=2}`."""

    @property
    def rank(self) -> int:
        """The inner size of the factors, which bounds the matrix's rank."""
        return self.components[0].shape[-1]

    def describe(self) -> hijax.Layout:
        _check_floats("LowRank", self.components)
        return super().describe()


def _check_floats(name: str, factors: Sequence[Any]) -> None:
    arrays = all(isinstance(aval, hijax.ShapedArray) for aval in factors)
    dtypes = {aval.dtype for aval in factors}
    if not arrays or len(dtypes) > 1 or not jnp.issubdtype(dtypes.pop(), jnp.floating):
        raise TypeError(
            f"The factors of a {name} must be arrays of one floating-point dtype, but are "
            f"{' and '.join(aval.str_short() for aval in factors)}. Convert them with `.astype`."
        )


@hijax.hitype("... m n", name="r1", type=Rank1Ty)
class Rank1(hijax.HiArray):
    """The outer product of `col` and `row`. `outer` makes one."""

    col: jax.Array = hijax.component("... m")
    row: jax.Array = hijax.component("... n")

    rank = 1

    def materialize(self) -> jax.Array:
        return self.col[..., :, None] * self.row[..., None, :]

    def apply_tangent(self, tangent: jax.Array, step: ArrayLike) -> "Rank1":
        """The step of `hijax.apply_tangent`: the matrix of rank 1 that is near `self + step * tangent`."""
        left, right = stepped(*as_matrices(self), tangent, step)
        return Rank1(left[..., 0], right[..., 0, :])


@hijax.hitype("... m n", name="lr", type=LowRankTy)
class LowRank(hijax.HiArray):
    """The product `left @ right`. `low_rank` makes one."""

    left: jax.Array = hijax.component("... m rank")
    right: jax.Array = hijax.component("... rank n")

    @property
    def rank(self) -> int:
        """The inner size of the factors, which bounds the matrix's rank."""
        return jax.typeof(self).rank

    def materialize(self) -> jax.Array:
        return matrix_product(self)(self.left, self.right)

    def apply_tangent(self, tangent: jax.Array, step: ArrayLike) -> "LowRank":
        """The step of `hijax.apply_tangent`: a matrix of this rank that is near `self + step * tangent`."""
        return LowRank(*stepped(self.left, self.right, tangent, step))


Factored: TypeAlias = Rank1 | LowRank


def matrix_product(result: jax.Array) -> operations.Dot:
    """The product of a left and a right factor, sharded like the matrix `result`."""
    batch = tuple(range(result.ndim - 2))
    return operations.Dot(
        ((result.ndim - 1,), (result.ndim - 2,)),
        (batch, batch),
        precision="highest",  # A value must stand for the same matrix on every platform.
        out_sharding=explicit_sharding(result),
    )


def explicit_sharding(x: jax.Array) -> jax.NamedSharding | None:
    """The sharding of a value, if its mesh has explicit axes, and otherwise None."""
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None


def is_sharded(*types: hijax.ShapedArray | hijax.DerivedType) -> bool:
    """Whether an explicit mesh axis splits any array of these types."""
    return any(any(aval.sharding.spec.partitions) for ty in types for aval in ty.lo_ty())


def is_factored(x: object) -> TypeGuard[Factored]:
    """Whether `x` is a `Rank1` or `LowRank`, a tracer of one, or the type of one."""
    return isinstance(getattr(x, "aval", x), Rank1 | LowRank | Rank1Ty | LowRankTy)


def require_factored(function: str, x: object) -> Factored:
    """`x`, or inside `lift` the factored matrix that it stands in for."""
    x = x if is_factored(x) else hijax.unlift(x, MatrixTy)
    if not is_factored(x):
        raise TypeError(
            f"{function} takes a Rank1 or a LowRank, but got a {type(x).__name__}. Make one with "
            "`outer`, `low_rank` or `approximate`."
        )
    return x


def as_matrices(a: Factored) -> tuple[jax.Array, jax.Array]:
    """In a primitive's body, the `[..., m, r]` and `[..., r, n]` factors."""
    if isinstance(a, Rank1):
        return a.col[..., :, None], a.row[..., None, :]
    return a.left, a.right


def of_same_class(a: object, left: jax.Array, right: jax.Array) -> Factored:
    return Rank1(left[..., 0], right[..., 0, :]) if isinstance(a, Rank1) else LowRank(left, right)


def _promoted(*factors: ArrayLike) -> list[jax.Array]:
    arrays = list(map(jnp.asarray, factors))
    return [array.astype(jnp.result_type(*arrays)) for array in arrays]


@hijax.primitive(name="outer")
def outer_p(col: jax.Array, row: jax.Array) -> Rank1:
    return Rank1(col, row)


@hijax.primitive(name="low_rank")
def low_rank_p(left: jax.Array, right: jax.Array) -> LowRank:
    return LowRank(left, right)


# d(L R) = dL R + L dR. The transposes are products with the cotangent, which may then stay lazy.
low_rank_p.defjvps(
    lambda left_dot, a, left, right: matrix_product(a)(left_dot, right),
    lambda right_dot, a, left, right: matrix_product(a)(left, right_dot),
)
outer_p.defjvps(
    lambda col_dot, a, col, row: matrix_product(a)(col_dot[..., None], row[..., None, :]),
    lambda row_dot, a, col, row: matrix_product(a)(col[..., None], row_dot[..., None, :]),
)


def outer(col: ArrayLike, row: ArrayLike) -> Rank1:
    """The rank-1 matrix with entries `col[..., i] * row[..., j]`."""
    return outer_p(*_promoted(col, row))


def low_rank(left: ArrayLike, right: ArrayLike) -> LowRank:
    """The matrix `left @ right`, from factors of shapes `[..., m, r]` and `[..., r, n]`."""
    return low_rank_p(*_promoted(left, right))


def factors(a: Factored) -> tuple[jax.Array, jax.Array]:
    """`(col, row)` of a `Rank1`, or `(left, right)` of a `LowRank`, in traced code too.

    Differentiating them is an error. A matrix does not determine its factors, since `(2 * col,
    row / 2)` is the same matrix, so its dense tangent cannot say how they change.
    """
    first, second = hijax.unpack(require_factored("factors", a))
    return first, second
