"""Arrays whose values are all too small for float16 scales.

No float16 scale is under 6e-8, so what is far smaller rounds to zero. That is ordinary rounding in a
dead group, which trained weights have. But an array that has only such groups would be lost whole.
"""

import functools

import jax
import jax.numpy as jnp

from hijax_qarray._codec import encoding
from hijax_qarray._codec.decoding import Coded
from hijax_qarray._codec.recipes import Recipe


def is_possible(recipe: Recipe) -> bool:
    """Whether the scales are float16, or are quantized in turn under scales that are."""
    scale = recipe.scale
    return is_possible(scale) if isinstance(scale, Recipe) else scale == jnp.float16


@functools.partial(jax.jit, static_argnums=2)
def spoiled_if_lost(q: Coded, x: jax.Array, ndim: int) -> Coded:
    """`q`, which was rounded from `x`, with NaN throughout each array that it has lost.

    The last `ndim` axes make one array, and any others a stack of them.
    """
    stack, scale = x.ndim - ndim, q.parts[0]
    while isinstance(scale, Coded):
        scale = scale.parts[0]

    def largest(y: jax.Array) -> jax.Array:
        return jnp.abs(y.astype(q.coding.wide)).max(range(stack, y.ndim), initial=0)

    is_finest = largest(scale) <= float(jnp.finfo(jnp.float16).smallest_subnormal)
    is_lost = is_finest & (largest(q.wide() - x.astype(q.coding.wide)) > largest(x) / 4)
    return encoding.spoiled(q, jnp.expand_dims(is_lost, range(stack, x.ndim)) & jnp.isfinite(x))
