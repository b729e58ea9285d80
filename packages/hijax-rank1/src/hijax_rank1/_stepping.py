"""A step along a dense tangent that keeps the rank, by alternating least squares.

Each half of a sweep holds one factor still, and adds to the other what brings their product nearest
to the target. So the result is never further from the target than the old matrix was, the cost is
that of a few products with the tangent, and a small step changes the factors by little.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

import hijax
from hijax_rank1._contract import exact_matmul
from hijax_rank1._ranges import Factors, balanced, fitted, peak_exponent, times_power

# One sweep is right to second order in the step. Another helps a step as large as the matrix.
SWEEPS = 2


def stepped(left: jax.Array, right: jax.Array, tangent: jax.Array, step: ArrayLike) -> Factors:
    """Factors like these, whose product is near `left @ right + step * tangent`."""
    if not left.size or not right.size:
        return left, right
    operands = left, right, hijax.materialize(tangent), jnp.asarray(step)
    if not any(any(jax.typeof(x).sharding.spec.partitions) for x in operands):
        return _stepped(*operands)
    shardings = jax.typeof(left).sharding, jax.typeof(right).sharding
    return jax.sharding.auto_axes(_stepped, out_sharding=shardings)(*operands)


@jax.jit
def _stepped(left: jax.Array, right: jax.Array, tangent: jax.Array, step: jax.Array) -> Factors:
    first, second = balanced(left, right)
    rest = step.astype(first.dtype) * tangent.astype(first.dtype)
    is_still = (rest == 0).all((-2, -1), keepdims=True)
    for _ in range(2 * SWEEPS):
        first, second, rest = _move_left(first, second, rest)
        first, second, rest = second.mT, first.mT, rest.mT
    first, second = fitted(first, second, left.dtype)
    return jnp.where(is_still, left, first), jnp.where(is_still, right, second)


def _move_left(
    left: jax.Array, right: jax.Array, rest: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The factors once the left one has taken up what it can of `rest`, and what remains of that."""
    # A combination of the rows of `right` that is zero, as at a start from zeros, could take up
    # nothing. Its part of `left` is unused, so clear that, and point the combination at `rest`.
    mixing, _, _, is_clear = _rows(right)
    idle = jnp.where(is_clear[..., None, :], 0, mixing)
    idle = exact_matmul(idle, idle.mT)
    noise = jax.random.normal(jax.random.key(0), left.shape[-2:], left.dtype)
    seeds = exact_matmul((jnp.zeros_like(left) + jnp.broadcast_to(noise, left.shape)).mT, rest)
    shift = peak_exponent(right, (-2, -1)) - peak_exponent(seeds, (-2, -1))
    left -= exact_matmul(left, idle)
    right += exact_matmul(idle, times_power(seeds, shift[..., None, None]))

    mixing, sizes, basis, is_clear = _rows(right)
    along = exact_matmul(rest, basis.mT) / jnp.where(is_clear, sizes, jnp.inf)[..., None, :]
    change = exact_matmul(along, mixing.mT)
    return left + change, right, rest - exact_matmul(change, right)


def _rows(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
    """The singular value decomposition, and which values are clear of rounding."""
    mixing, sizes, basis = jnp.linalg.svd(x, full_matrices=False)
    return mixing, sizes, basis, sizes > 16 * jnp.finfo(x.dtype).eps * sizes[..., :1]
