"""Diagonals, traces and norms."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax_rank1._algebra import scale
from hijax_rank1._bases import orthogonalized
from hijax_rank1._parts import Parts, Structured
from hijax_rank1._products import entrywise
from hijax_rank1._ranges import peak_exponent, times_power, widened
from hijax_rank1._tangents import tangent_diagonal
from hijax_rank1._types import Factored, as_matrices, require_factored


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


@diagonal_p.defjvp
def _diagonal_jvp(
    primals: Sequence[Structured], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (a,), (a_dot,) = primals, tangents
    n = min(a.shape[-2:])
    return diagonal_p(a), tangent_diagonal(a_dot[..., :n, :n])


def trace(a: Factored) -> jax.Array:
    """The sum of the diagonal of a factored matrix."""
    return diagonal_p(require_factored("trace", a)).sum(axis=-1)


@hijax.primitive(name="norm_lr")
def norm_p(a: Factored) -> jax.Array:
    # Gram matrices would square the cancellation in a difference of nearly equal matrices.
    _, core, _, n = orthogonalized(*as_matrices(a))
    peak = peak_exponent(core, (-2, -1))
    size = jnp.linalg.norm(times_power(core, -peak[..., None, None]), axis=(-2, -1))
    return times_power(size, n + peak).astype(a.dtype)


@norm_p.defjvp
def _norm_jvp(
    primals: Sequence[Factored], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # d|A| = <dA, A / |A|>. Dividing first keeps the sum in range, and 1 / |A| itself may not be.
    (a,), (a_dot,) = primals, tangents
    size = norm_p(a)
    root = lax.rsqrt(jnp.where(size > 0, size, 1))
    root = jnp.broadcast_to(root[..., None], a.shape[:-1]) if root.ndim else root
    return size, entrywise(a)(a_dot, hijax.materialize(scale(scale(a, root), root)))


def norm(a: Factored) -> jax.Array:
    """The Frobenius norm of a factored matrix. At zero its gradient is zero."""
    return norm_p(require_factored("norm", a))
