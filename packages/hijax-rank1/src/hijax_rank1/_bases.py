"""Other factors of the same matrix, for computations in which the given ones would lose digits."""

import jax
import jax.numpy as jnp
from jax import lax

from hijax_rank1._contract import exact_matmul
from hijax_rank1._ranges import Factors, normalized


@jax.jit
def uncancelled(left: jax.Array, right: jax.Array) -> Factors:
    """From balanced factors, ones whose r terms do not cancel each other, as those of `a - b` may.

    Cancellation costs the dense matrix its digits once. A Gram matrix, or any other product of a
    right factor with a left one, costs them twice. Rotating by the eigenvectors of `R R^T` makes the
    rows of R orthogonal, so the terms cancel here, once. Factors that need none of this are kept.
    """
    if left.shape[-1] < 2:
        return left, right
    # An entry that is not finite must stay in its own row or column.
    finite = [jnp.where(jnp.isfinite(x), x, 0) for x in (left, right)]
    small_left, small_right, _ = normalized(*finite)
    left_gram = exact_matmul(small_left.mT, small_left)
    products = left_gram * exact_matmul(small_right, small_right.mT)
    eye = jnp.zeros_like(products) + lax.broadcast(
        jnp.eye(left.shape[-1], dtype=products.dtype), products.shape[:-2]
    )
    # The matrix's squared norm, against the sum of its terms' squared norms.
    cancels = 16 * products.sum((-2, -1)) < (products * eye).sum((-2, -1))

    def eigenvectors() -> jax.Array:
        unit = finite[1] / jnp.abs(finite[1]).max((-2, -1), keepdims=True, initial=0)
        unit = jnp.where(jnp.isnan(unit), 0, unit)
        vectors = jnp.linalg.svd(exact_matmul(unit, unit.mT))[0]
        return jnp.where(cancels[..., None, None], vectors, eye)

    rotation = lax.cond(cancels.any(), eigenvectors, lambda: eye)
    rotated = exact_matmul(left, rotation), exact_matmul(rotation.mT, right)
    return (
        jnp.where(cancels[..., None, None], rotated[0], left),
        jnp.where(cancels[..., None, None], rotated[1], right),
    )


@jax.jit
def orthogonalized(
    left: jax.Array, right: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """U, a small C, V and n, with orthonormal U and V and `left @ right = 2**n * U @ C @ V.mT`."""
    left, right, n = normalized(left, right)
    # QR would do, but before JAX 0.11 it cannot be batched along a sharded axis.
    (u, s, vt), (v, t, ut) = (jnp.linalg.svd(x, full_matrices=False) for x in (left, right.mT))
    return u, exact_matmul(s[..., None] * vt, (t[..., None] * ut).mT), v, n
