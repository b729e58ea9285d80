"""Inputs and comparisons that these tests share."""

import jax.numpy as jnp
import numpy as np

import hijax


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def wide(x):
    return np.asarray(hijax.materialize(x), np.float64)


def close(actual, expected, rtol=1e-4):
    """Within `rtol` of the largest expected entry."""
    expected = wide(expected)
    assert np.isfinite(expected).all()
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(wide(actual), expected, rtol=0, atol=rtol * np.abs(expected).max())


def fused(f):
    return hijax.jit(hijax.lift(f, strict=True))
