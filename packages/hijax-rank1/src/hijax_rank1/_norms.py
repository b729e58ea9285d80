"""Diagonals, traces and norms."""

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax_rank1._algebra import scale
from hijax_rank1._bases import orthogonalized
from hijax_rank1._contract import exact_matmul
from hijax_rank1._parts import Parts, Shifted, Structured, least
from hijax_rank1._products import entrywise
from hijax_rank1._ranges import peak_exponent, times_power, widened
from hijax_rank1._tangents import tangent_diagonal
from hijax_rank1._types import Factored, require_factored


@hijax.primitive(name="diagonal_lr")
def diagonal_p(a: Structured) -> jax.Array:
    parts, n = Parts.of(a), min(a.shape[-2:])

    def of_product(left: jax.Array, right: jax.Array) -> jax.Array:
        left, right = left[..., :n, :], right[..., :n].mT
        if left.dtype == bool or right.dtype == bool:
            chosen, entries = (left, right) if left.dtype == bool else (right, left)
            return jnp.where(chosen, widened(entries), 0).sum(-1)
        return jnp.sum(widened(left) * widened(right), axis=-1)

    entries = sum((of_product(*pick) for pick in parts.picks), of_product(parts.left, parts.right))
    return (entries if parts.diagonal is None else entries + widened(parts.diagonal)).astype(
        a.dtype
    )


def _diagonal_tangent(a_dot: jax.Array, entries: jax.Array, a: Structured) -> jax.Array:
    n = entries.shape[-1]
    return tangent_diagonal(a_dot[..., :n, :n])


diagonal_p.defjvps(_diagonal_tangent)


def trace(a: Factored) -> jax.Array:
    """The sum of the diagonal of a factored matrix."""
    return diagonal_p(require_factored("trace", a)).sum(axis=-1)


@hijax.primitive(name="norm_lr")
def norm_p(a: Factored | Shifted) -> jax.Array:
    parts = Parts.of(a)
    if parts.diagonal is None:
        return _product_norm(parts.left, parts.right).astype(a.dtype)
    return _shifted_norm(*map(widened, (parts.diagonal, parts.left, parts.right))).astype(a.dtype)


@jax.jit
def length(x: jax.Array) -> jax.Array:
    """The Euclidean norm along the last axis, in the working dtype, at any scale."""
    peak = peak_exponent(x, (-1,))
    return times_power(jnp.linalg.norm(times_power(x, -peak[..., None]), axis=-1), peak)


@jax.jit
def _product_norm(left: jax.Array, right: jax.Array) -> jax.Array:
    # Gram matrices would square the cancellation in a difference of nearly equal matrices.
    _, core, _, n = orthogonalized(left, right)
    return times_power(length(length(core)), n)


@jax.jit
def _shifted_norm(diagonal: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    # L R can cancel only r entries of D, so the rows of the r largest are formed. In the other rows,
    # |D + L R|^2 = |L R|^2 - |diag(L R)|^2 + |D + diag(L R)|^2, and no term exceeds 4 |M|^2.
    chosen = least(-jnp.abs(diagonal), left.shape[-1])
    formed = exact_matmul(exact_matmul(chosen.astype(left.dtype), left), right)
    formed += jnp.where(chosen, diagonal[..., None, :], 0)
    is_formed = chosen.any(-2)
    diagonal, left = jnp.where(is_formed, 0, diagonal), jnp.where(is_formed[..., None], 0, left)
    own = jnp.sum(left * right.mT, axis=-1)
    whole, on_diagonal = _product_norm(left, right), length(own)
    off_diagonal = jnp.sqrt(jnp.maximum(whole - on_diagonal, 0)) * jnp.sqrt(whole + on_diagonal)
    return length(jnp.stack([length(length(formed)), off_diagonal, length(diagonal + own)], -1))


def _norm_tangent(a_dot: jax.Array, size: jax.Array, a: Factored | Shifted) -> jax.Array:
    # d|A| = <dA, A / |A|>. Dividing first keeps the sum in range, and 1 / |A| itself may not be.
    root = lax.rsqrt(jnp.where(size > 0, size, 1))
    root = jnp.broadcast_to(root[..., None], a.shape[:-1]) if root.ndim else root
    return entrywise(a)(a_dot, hijax.materialize(scale(scale(a, root), root)))


norm_p.defjvps(_norm_tangent)


def norm(a: Factored) -> jax.Array:
    """The Frobenius norm of a factored matrix. At zero its gradient is zero."""
    return norm_p(require_factored("norm", a))
