"""Noise for rounding at random, from a hash of the numbers that are rounded.

A backward pass and an optimizer's `update` get no PRNG key. But their numbers differ at every step,
in every layer and for every example, so a hash of them is new each time without one. It is the
same when they are computed again, as under `jax.checkpoint`, and it costs a few integer operations
that fuse into the rounding.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

# The last bits of a float differ from one compiled program to the next, and so do not count.
_UNSTEADY_BITS = 12


def _mixed(h: jax.Array) -> jax.Array:
    """MurmurHash3's last step, after which each bit depends on all of those of `h`."""
    h = (h ^ h >> 16) * np.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * np.uint32(0xC2B2AE35)
    return h ^ h >> 16


def _hashed(x: jax.Array, seed: jax.Array) -> jax.Array:
    """32 bits for each entry, from its value, its position and a uint32 `seed`."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32) >> _UNSTEADY_BITS
    position = jnp.zeros((1,) * x.ndim, jnp.uint32)
    for axis, size in enumerate(x.shape):
        along = [size if n == axis else 1 for n in range(x.ndim)]
        position = position * jnp.uint32(size) + lax.broadcasted_iota(jnp.uint32, along, axis)
    value = x.astype(jnp.uint32) * np.uint32(0x2C1B3C6D)
    return _mixed(value + position * np.uint32(0x9E3779B9) + _mixed(seed))


@jax.jit
def checksum(x: jax.Array) -> jax.Array:
    """A seed that changes with any entry of `x`."""
    return _hashed(x, jnp.uint32(0)).sum(dtype=jnp.uint32)


def uniform(x: jax.Array, seed: jax.Array) -> jax.Array:
    """A float32 from 0 up to 1 for each entry of `x`."""
    return (_hashed(x, seed) >> 8).astype(jnp.int32).astype(jnp.float32) * 2.0**-24
