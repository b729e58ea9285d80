"""A factor that `lift` moves off a weight overflows no sooner than the scaled weight does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import dequantize, quantize


@pytest.mark.promotes
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("weight", [1e-30, 1e30])
@pytest.mark.parametrize("size", [1e-10, 1e10])
def test_an_extreme_gain_on_a_weight_that_makes_up_for_it(axis, weight, size):
    q = quantize(jnp.full((8, 8), weight), axis=0)
    f = lambda w, gain, x: x @ (jnp.expand_dims(gain, 1 - axis) * w)
    args = jnp.full(8, 1 / weight), jnp.full((2, 8), size)
    found = hijax.lift(f, strict=True)(q, *args)
    np.testing.assert_allclose(found, jax.jit(f)(dequantize(q), *args), rtol=1e-5)
