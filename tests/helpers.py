"""Inputs and comparisons that the tests of every package share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax


def import_nnx():
    """`flax.nnx`, or a skip of the test or module that asks for it."""
    reason = "Flax 0.12.12 cannot import flax.nnx on JAX 0.12.2"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


def host_normal(*shape, seed=0):
    """A NumPy array, which a test may write to."""
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def normal(*shape, seed=0, dtype=jnp.float32):
    return jnp.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape), dtype)


def wide(x):
    return np.asarray(hijax.materialize(x), np.float64)


def close(actual, expected, rtol=1e-4):
    """One array is within `rtol` of the largest expected entry."""
    expected = wide(expected)
    assert np.isfinite(expected).all()
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(wide(actual), expected, rtol=0, atol=rtol * np.abs(expected).max())


def alike(actual, expected, rtol):
    """Two trees are `close`, and have the same dtypes and the same NaNs."""
    found, wanted = (jax.tree.leaves(hijax.materialize(x)) for x in (actual, expected))
    for got, want in zip(found, wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        size = np.nanmax(np.abs(wide(want)), initial=0)
        np.testing.assert_allclose(wide(got), wide(want), atol=rtol * size)


def fused(f):
    return hijax.jit(hijax.lift(f, strict=True))


@contextlib.contextmanager
def turned_on(*flags):
    """Those of the flags that this JAX has."""
    before = {name: jax.config.values[name] for name in flags if name in jax.config.values}
    try:
        for name in before:
            jax.config.update(name, True)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)
