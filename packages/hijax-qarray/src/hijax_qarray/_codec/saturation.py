"""The rule by which arrays in old files come back finite, although their codes overflow.

Version 0.1.0 could round a finite number to a code just past the largest number of its dtype, and
clipped that when it decoded. An array that has such a code gets `saturates=True` as it is loaded.
No other array has the field set, so in any other an entry that overflows is infinite.
"""

import jax
import jax.numpy as jnp
import numpy as np

from hijax_qarray._codec.formats import Grid

# The formats of version 0.1.0.
FORMATS = "int8", "int4", "nf4", "fp8_e4m3", "fp8_e5m2"
# Its "mse" fitted a grid to at most 1.07 times the range of its group.
_WIDEST_FIT = 1.0701


def rounded_past_range(
    steps: jax.Array, scale: jax.Array, zero_point: jax.Array | None, grid: Grid, dtype: np.dtype
) -> jax.Array:
    """Where rounding a finite number may explain that `steps * scale` is too large for `dtype`."""
    # Halves, since the dtype may be as wide as the one in which this is computed.
    half_limit, half = float(jnp.finfo(dtype).max) / 2, jnp.abs(scale) / 2
    extent: float | jax.Array = grid.reach
    if zero_point is not None:
        extent = jnp.maximum(grid.high - zero_point, zero_point - grid.low) - int(grid.is_integer)
    # Rounding adds at most a step, and under a quarter to a value that is its group's largest.
    least = jnp.abs(steps) - jnp.minimum(grid.widest_step, jnp.abs(steps) / 4)
    return (extent * half <= _WIDEST_FIT * half_limit) & (least * half <= half_limit)


def may_overflow(
    scale: jax.Array, zero_point: jax.Array | None, grid: Grid, dtype: np.dtype
) -> jax.Array:
    """Whether any grid reaches past the range of `dtype`. Few do, and the others' codes need no look."""
    extent = max(grid.high, -grid.low) + (0 if zero_point is None else jnp.abs(zero_point))
    return (extent * jnp.abs(scale) > float(jnp.finfo(dtype).max)).any()
