"""Solves and determinants of a diagonal plus a low-rank matrix."""

import dataclasses
import typing

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax.operations import Dot
from hijax_rank1._algebra import transpose
from hijax_rank1._anchors import Anchors
from hijax_rank1._norms import diagonal_p
from hijax_rank1._parts import Anchored, Parts, Shifted, diagonal_matrix
from hijax_rank1._products import entrywise
from hijax_rank1._ranges import fitted, is_per_device, widened
from hijax_rank1._tangents import times_tangent
from hijax_rank1._types import Factored, is_sharded, require_factored
from hijax_rank1._woodbury import Woodbury

Square = Factored | Shifted


def _factorize(d: jax.Array, a: Square) -> Woodbury:
    """Of M = diag(d) + a, as everywhere below."""
    parts = Parts.of(a)
    d = widened(d) if parts.diagonal is None else widened(d) + widened(parts.diagonal)
    return Woodbury.of(d, parts.left, parts.right)


@hijax.primitive(name="solve_lr")
def solve_p(d: jax.Array, a: Square, b: jax.Array) -> jax.Array:
    return _factorize(d, a).solve(widened(b)).astype(b.dtype)


# M x = b, so dx = M^-1 (db - dM x).
solve_p.defjvps(
    lambda d_dot, x, d, a, b: solve_p(d, a, -d_dot[..., None] * x),
    lambda a_dot, x, d, a, b: solve_p(d, a, -times_tangent(a_dot, x)),
    lambda b_dot, x, d, a, b: solve_p(d, a, b_dot),
)


@solve_p.deftranspose
def _solve_transpose(cotangent: jax.Array, d: jax.Array, a: Square, b: hijax.GradAccum) -> None:
    b.accum(solve_p(d, transpose(a), cotangent))


@hijax.primitive(name="inverse_lr")
def inverse_p(d: jax.Array, a: Square, *, anchored: bool = False) -> Shifted | Anchored:
    """With `anchored`, its products with the factors of `a` are accurate at any condition number."""
    own = _factorize(d, a)
    diagonal, left, right = own.inverse()
    left, right = fitted(left, right, a.dtype)
    parts = Parts(left, right, diagonal.astype(a.dtype)).within_size()
    # Anchors of 16 bits would be less accurate than what they replace.
    is_plain = not is_sharded(jax.typeof(d), jax.typeof(a)) and not is_per_device()
    if anchored and is_plain and own.left.size and a.dtype == own.left.dtype:
        transposed = Woodbury.of(own.diagonal, own.right.mT, own.left.mT)
        first, second = (Anchors(x.left, x.solve_for_left()) for x in (own, transposed))
        parts = dataclasses.replace(parts, anchors=(first, second))
    return typing.cast(Shifted | Anchored, parts.value())


def _inverse_tangent(m_dot: jax.Array, inverse: Shifted, *_: object, anchored: bool) -> jax.Array:
    # d(M^-1) = -M^-1 dM M^-1.
    dense, batch = hijax.materialize(inverse), tuple(range(m_dot.ndim - 2))
    times = Dot(((m_dot.ndim - 1,), (m_dot.ndim - 2,)), (batch, batch), precision="highest")
    return -times(times(dense, m_dot), dense)


inverse_p.defjvps(
    lambda d_dot, *rest, **params: _inverse_tangent(diagonal_matrix(d_dot), *rest, **params),
    _inverse_tangent,
)


@hijax.primitive(name="slogdet_lr")
def slogdet_p(d: jax.Array, a: Square) -> tuple[jax.Array, jax.Array]:
    sign, size = _factorize(d, a).slogdet()
    return sign.astype(a.dtype), size.astype(a.dtype)


# The sign is constant, and d log|det M| = trace(M^-1 dM) = <dM, M^-T>.
slogdet_p.defjvps(
    lambda d_dot, _, d, a: (None, (d_dot * diagonal_p(inverse_p(d, a))).sum(-1)),
    lambda a_dot, _, d, a: (
        None,
        entrywise(a)(a_dot, hijax.materialize(transpose(inverse_p(d, a, anchored=True)))),
    ),
)


def _system(
    function: str, diagonal: ArrayLike, a: Square, *others: jax.Array
) -> tuple[jax.Array, Square]:
    if a.shape[-1] != a.shape[-2]:
        raise TypeError(f"{function} needs a square matrix, but got {jax.typeof(a)}.")
    dtype = jnp.result_type(
        a.dtype, diagonal if jnp.isscalar(diagonal) else jnp.asarray(diagonal), *others
    )
    if jnp.issubdtype(dtype, jnp.complexfloating):
        raise TypeError(
            f"{function} takes real numbers, but got {dtype}. Use jnp.linalg on hijax.materialize "
            "of the matrix or, for a complex b, solve for its two parts."
        )
    diagonal = _broadcast(function, "diagonal", jnp.asarray(diagonal, dtype), a.shape[:-1], a)
    return diagonal, a if a.dtype == dtype else a.astype(dtype)


def _broadcast(
    function: str, name: str, x: jax.Array, shape: tuple[int, ...], a: Square
) -> jax.Array:
    try:
        return jnp.broadcast_to(x, shape)
    except ValueError:
        raise TypeError(
            f"For {jax.typeof(a)}, the {name} of {function} must broadcast to {shape}, but has "
            f"shape {x.shape}."
        ) from None


def solve(diagonal: ArrayLike, a: Factored, b: ArrayLike) -> jax.Array:
    """Solve `(diag(diagonal) + a) @ x = b` by the Woodbury identity, in time linear in the size.

    Args:
        diagonal: A scalar or the diagonal's entries. Some may be small or zero, if the whole matrix
            is well conditioned.
        a: A square factored matrix.
        b: A vector, or a matrix with one system in each column, as for `jnp.linalg.solve`.
    """
    return solve_any(diagonal, require_factored("solve", a), jnp.asarray(b))


def solve_any(diagonal: ArrayLike, a: Square, b: jax.Array) -> jax.Array:
    diagonal, a = _system("solve", diagonal, a, b)
    columns = b[:, None] if b.ndim == 1 else b
    if b.ndim == 0 or columns.shape[-2] != a.shape[-1]:
        raise TypeError(f"solve needs {a.shape[-1]} rows in b, but b has shape {b.shape}.")
    columns = _broadcast(
        "solve", "b", columns.astype(a.dtype), (*a.shape[:-1], columns.shape[-1]), a
    )
    x = solve_p(diagonal, a, columns)
    return x[..., 0] if b.ndim == 1 else x


def slogdet(diagonal: ArrayLike, a: Factored) -> tuple[jax.Array, jax.Array]:
    """The sign and the log of the absolute determinant of `diag(diagonal) + a`. See `solve`."""
    return slogdet_p(*_system("slogdet", diagonal, require_factored("slogdet", a)))


def logdet(diagonal: ArrayLike, a: Factored) -> jax.Array:
    """The log of the determinant of `diag(diagonal) + a`, or NaN if that is negative."""
    sign, size = slogdet(diagonal, a)
    return size + jnp.log(sign)
