"""Solves and determinants of a diagonal plus a low-rank matrix."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax_rank1._algebra import transpose
from hijax_rank1._linalg import diagonal_p
from hijax_rank1._parts import Parts, Shifted, diagonal_matrix
from hijax_rank1._products import entrywise
from hijax_rank1._ranges import fitted, widened
from hijax_rank1._tangents import times_tangent, total
from hijax_rank1._types import Factored, require_factored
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


def _solve_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
    # M x = b, so M dx = db - dM x.
    (d, a, b), (d_dot, a_dot, b_dot) = primals, tangents
    x = solve_p(d, a, b)
    change = total(
        (b_dot, lambda t: t),
        (d_dot, lambda t: -t[..., None] * x),
        (a_dot, lambda t: -times_tangent(t, x)),
    )
    return x, solve_p(d, a, change)


solve_p.defjvp(_solve_jvp, symbolic_zeros=True)


@solve_p.deftranspose
def _solve_transpose(cotangent: jax.Array, d: jax.Array, a: Square, b: hijax.GradAccum) -> None:
    b.accum(solve_p(d, transpose(a), cotangent))


def _dense_inverse(d: jax.Array, a: jax.Array) -> jax.Array:
    return jnp.linalg.inv(diagonal_matrix(widened(d)) + widened(a)).astype(a.dtype)


@hijax.primitive(like=_dense_inverse, name="inverse_lr")
def inverse_p(d: jax.Array, a: Square) -> Shifted:
    diagonal, left, right = _factorize(d, a).inverse()
    return Shifted(diagonal.astype(a.dtype), *fitted(left, right, a.dtype))


@hijax.primitive(name="slogdet_lr")
def slogdet_p(d: jax.Array, a: Square) -> tuple[jax.Array, jax.Array]:
    sign, size = _factorize(d, a).slogdet()
    return sign.astype(a.dtype), size.astype(a.dtype)


def _slogdet_jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    # d log|det M| = trace(M^-1 dM) = <dM, M^-T>.
    (d, a), (d_dot, a_dot) = primals, tangents
    inverse = inverse_p(d, a)
    size_dot = total(
        (d_dot, lambda t: (t * diagonal_p(inverse)).sum(-1)),
        (a_dot, lambda t: entrywise(a)(t, hijax.materialize(transpose(inverse)))),
    )
    return slogdet_p(d, a), (None, size_dot)


slogdet_p.defjvp(_slogdet_jvp, symbolic_zeros=True)


def _system(
    function: str, diagonal: ArrayLike, a: Factored, *others: jax.Array
) -> tuple[jax.Array, Factored]:
    require_factored(function, a)
    if a.shape[-1] != a.shape[-2]:
        raise TypeError(f"{function} needs a square matrix, but got {jax.typeof(a)}.")
    dtype = jnp.result_type(
        a.dtype, diagonal if jnp.isscalar(diagonal) else jnp.asarray(diagonal), *others
    )
    diagonal = _broadcast(function, "diagonal", jnp.asarray(diagonal, dtype), a.shape[:-1], a)
    return diagonal, a if a.dtype == dtype else a.astype(dtype)


def _broadcast(
    function: str, name: str, x: jax.Array, shape: tuple[int, ...], a: Factored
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
    b = jnp.asarray(b)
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
    return slogdet_p(*_system("slogdet", diagonal, a))


def logdet(diagonal: ArrayLike, a: Factored) -> jax.Array:
    """The log of the determinant of `diag(diagonal) + a`, or NaN if that is negative."""
    sign, size = slogdet(diagonal, a)
    return size + jnp.log(sign)
