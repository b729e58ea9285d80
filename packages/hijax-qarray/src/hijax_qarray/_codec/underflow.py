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


def _least_reach(q: Coded) -> float:
    """The largest magnitude that its grid holds under the least float16 scale."""
    scale, grid = q.parts[0], q.coding.grid
    least = float(jnp.finfo(jnp.float16).smallest_subnormal)
    return max(grid.high, -grid.low) * (_least_reach(scale) if isinstance(scale, Coded) else least)


@functools.partial(jax.jit, static_argnums=2)
def spoiled_if_lost(q: Coded, x: jax.Array, ndim: int) -> Coded:
    """`q`, which was rounded from `x`, with NaN throughout each array that it has lost.

    The last `ndim` axes make one array, and any others a stack of them.
    """
    x, axes = x.astype(q.coding.wide), range(x.ndim - ndim, x.ndim)
    size, error = (jnp.abs(y).max(axes, keepdims=True, initial=0) for y in (x, q.wide() - x))
    is_lost = (size <= _least_reach(q)) & (error > size / 4)
    return encoding.spoiled(q, is_lost & jnp.isfinite(x))
