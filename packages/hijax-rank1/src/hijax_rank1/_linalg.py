"""Traces, norms, and systems whose matrix is a diagonal plus a low-rank matrix."""

from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax_rank1._algebra import transpose
from hijax_rank1._products import entrywise, times_tangent
from hijax_rank1._shifted import diagonal_matrix, tangent_diagonal
from hijax_rank1._types import LowRank, as_matrices, require_factored


def widened(x: jax.Array) -> jax.Array:
    """Decompositions need at least float32."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def orthogonalized(a: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """In a primitive's body: U, a small matrix C and V, with orthonormal columns and a = U C V^T."""
    left, right = map(widened, as_matrices(a))
    # QR would do, but before JAX 0.11 it cannot be batched along a sharded axis.
    (u, s, vt), (v, t, ut) = (jnp.linalg.svd(x, full_matrices=False) for x in (left, right.mT))
    return u, (s[..., None] * vt) @ (t[..., None] * ut).mT, v


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, hijax.Zero)


@hijax.primitive(name="diagonal_lr")
def diagonal_p(a: Any) -> jax.Array:
    (left, right), n = as_matrices(a), min(a.shape[-2:])
    return jnp.sum(left[..., :n, :] * right[..., :n].mT, axis=-1)


@diagonal_p.defjvp
def _diagonal_jvp(primals: Any, tangents: Any) -> Any:
    n = min(primals[0].shape[-2:])
    return diagonal_p(*primals), tangent_diagonal(tangents[0][..., :n, :n])


def trace(a: Any) -> jax.Array:
    """The sum of the diagonal of a factored matrix."""
    return diagonal_p(require_factored("trace", a)).sum(axis=-1)


@hijax.primitive(name="norm_lr")
def norm_p(a: Any) -> jax.Array:
    # Gram matrices would square the cancellation in a difference of nearly equal matrices.
    _, core, _ = orthogonalized(a)
    return jnp.linalg.norm(core, axis=(-2, -1)).astype(a.dtype)


@norm_p.defjvp
def _norm_jvp(primals: Any, tangents: Any) -> Any:
    (a,), result = primals, norm_p(*primals)
    (a_dot,) = tangents
    return result, entrywise(a)(a_dot, hijax.materialize(a)) / jnp.where(result > 0, result, 1)


def norm(a: Any) -> jax.Array:
    """The Frobenius norm of a factored matrix. At zero its gradient is zero."""
    return norm_p(require_factored("norm", a))


def _woodbury(d: jax.Array, a: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With M = D + L R and C = I + R D^-1 L, M^-1 = D^-1 - (D^-1 L) C^-1 (R D^-1).

    Returns D^-1 L, C and R D^-1.
    """
    d, (left, right) = widened(d), map(widened, as_matrices(a))
    scaled = left / d[..., :, None]
    core = right @ scaled
    return (
        scaled,
        core + diagonal_matrix(jnp.ones_like(core, shape=core.shape[:-1])),
        right / d[..., None, :],
    )


@hijax.primitive(name="solve_lr")
def solve_p(d: jax.Array, a: Any, b: jax.Array) -> jax.Array:
    left, core, right = _woodbury(d, a)
    wide = widened(b)
    return (wide / widened(d)[..., None] - left @ jnp.linalg.solve(core, right @ wide)).astype(
        b.dtype
    )


def _solve_jvp(primals: Any, tangents: Any) -> Any:
    # M x = b, so M x_dot = b_dot - M_dot x.
    (d, a, _), (d_dot, a_dot, b_dot), x = primals, tangents, solve_p(*primals)
    terms = [] if _is_zero(b_dot) else [b_dot]
    terms += [] if _is_zero(d_dot) else [-d_dot[..., None] * x]
    terms += [] if _is_zero(a_dot) else [-times_tangent(a_dot, x)]
    return x, solve_p(d, a, sum(terms[1:], terms[0]))


solve_p.defjvp(_solve_jvp, symbolic_zeros=True)


@solve_p.deftranspose
def _solve_transpose(cotangent: jax.Array, d: Any, a: Any, b: Any) -> None:
    b.accum(solve_p(d, transpose(a), cotangent))


def _dense_correction(d: jax.Array, a: jax.Array) -> jax.Array:
    inverse = jnp.linalg.inv(widened(diagonal_matrix(d) + a)).astype(a.dtype)
    return diagonal_matrix(1 / d) - inverse


@hijax.primitive(like=_dense_correction)
def inverse_correction(d: jax.Array, a: Any) -> LowRank:
    """D^-1 - (D + A)^-1."""
    left, core, right = _woodbury(d, a)
    return LowRank(left.astype(a.dtype), jnp.linalg.solve(core, right).astype(a.dtype))


@hijax.primitive(name="slogdet_lr")
def slogdet_p(d: jax.Array, a: Any) -> tuple[jax.Array, jax.Array]:
    sign, size = jnp.linalg.slogdet(_woodbury(d, a)[1])
    size += jnp.log(jnp.abs(widened(d))).sum(axis=-1)
    return (sign * jnp.sign(d).prod(axis=-1)).astype(a.dtype), size.astype(a.dtype)


def _slogdet_jvp(primals: Any, tangents: Any) -> Any:
    # The tangent is the trace of M^-1 M_dot, where M^-1 = D^-1 - K.
    (d, a), (d_dot, a_dot) = primals, tangents
    k = inverse_correction(d, a)
    terms = [] if _is_zero(d_dot) else [(d_dot * (1 / d - diagonal_p(k))).sum(axis=-1)]
    if not _is_zero(a_dot):
        terms.append((tangent_diagonal(a_dot) / d).sum(axis=-1))
        terms.append(-entrywise(a)(a_dot, hijax.materialize(transpose(k))))
    return slogdet_p(d, a), (None, sum(terms[1:], terms[0]))


slogdet_p.defjvp(_slogdet_jvp, symbolic_zeros=True)


def _system(function: str, diagonal: Any, a: Any, *others: Any) -> tuple[jax.Array, Any]:
    require_factored(function, a)
    if a.shape[-1] != a.shape[-2]:
        raise TypeError(f"{function} needs a square matrix, but got {jax.typeof(a)}.")
    dtype = jnp.result_type(
        a.dtype, diagonal if jnp.isscalar(diagonal) else jnp.asarray(diagonal), *others
    )
    diagonal = _broadcast(function, "diagonal", jnp.asarray(diagonal, dtype), a.shape[:-1], a)
    return diagonal, a if a.dtype == dtype else a.astype(dtype)


def _broadcast(function: str, name: str, x: jax.Array, shape: tuple[int, ...], a: Any) -> jax.Array:
    try:
        return jnp.broadcast_to(x, shape)
    except ValueError:
        raise TypeError(
            f"For {jax.typeof(a)}, the {name} of {function} must broadcast to {shape}, but has "
            f"shape {x.shape}."
        ) from None


def solve(diagonal: Any, a: Any, b: Any) -> jax.Array:
    """Solve `(diag(diagonal) + a) @ x = b` by the Woodbury identity, in time linear in the size.

    Args:
        diagonal: A scalar or the diagonal's entries, none of which may be zero. Accuracy falls as
            they become small beside `a`.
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


def slogdet(diagonal: Any, a: Any) -> tuple[jax.Array, jax.Array]:
    """The sign and the log of the absolute determinant of `diag(diagonal) + a`. See `solve`."""
    return slogdet_p(*_system("slogdet", diagonal, a))


def logdet(diagonal: Any, a: Any) -> jax.Array:
    """The log of the determinant of `diag(diagonal) + a`, or NaN if that is negative."""
    sign, size = slogdet(diagonal, a)
    return size + jnp.log(sign)
