"""Products that a structured matrix knows better than its parts can tell.

The gradient of `log det(D + L R)` is `M^-T`, and it ends on the factors as `M^-T R^T` and `L^T M^-T`.
Those are small, by the condition number, beside the terms that the Woodbury form of the inverse
would sum for them, so rounding swamps them. The factorization gives them directly, though. They
travel with the inverse as its anchors, and a product with any combination of the same vectors uses them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from hijax_rank1._contract import exact_matmul
from hijax_rank1._ranges import peak_exponent, times_power, widened

# A vector lies among the probes if no more than this many roundings of it lie outside.
ROUNDINGS = 16


class Anchors(NamedTuple):
    """`a @ probes` is `images`. Both have the shape `[..., n, k]`."""

    probes: jax.Array
    images: jax.Array


def _lengths(columns: jax.Array) -> jax.Array:
    return jnp.linalg.norm(columns, axis=-2, keepdims=True)


def _near_one(columns: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Finite columns whose entries peak near 1, and the exponents that were taken out."""
    peaks = peak_exponent(columns, (-2,))[..., None, :]
    return jnp.where(jnp.isfinite(columns), times_power(columns, -peaks), 0), peaks


@jax.jit
def anchored_product(anchors: Anchors, x: jax.Array, estimate: jax.Array) -> jax.Array:
    """`a @ x`, from the anchors for the columns that they cover, and from `estimate` for the rest."""
    (probes, scales), (columns, peaks) = _near_one(anchors.probes), _near_one(x)
    basis, sizes, mixing = jnp.linalg.svd(probes, full_matrices=False)
    tolerance = ROUNDINGS * jnp.finfo(probes.dtype).eps
    is_clear = (sizes > tolerance * sizes[..., :1])[..., None]
    along = lambda y: jnp.where(is_clear, exact_matmul(basis.mT, y), 0)
    # A second projection takes out the rounding of the first one's long sums.
    weights = along(columns)
    weights += along(columns - exact_matmul(basis, weights))
    is_covered = _lengths(columns - exact_matmul(basis, weights)) <= tolerance * _lengths(columns)
    weights = exact_matmul(mixing.mT, weights / jnp.where(is_clear, sizes[..., None], 1))
    known = times_power(exact_matmul(times_power(anchors.images, -scales), weights), peaks)
    is_finite = jnp.isfinite(known + widened(x)).all(-2, keepdims=True)
    return jnp.where(is_covered & is_finite, known.astype(estimate.dtype), estimate)
