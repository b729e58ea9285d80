"""Products that share their input share a call, and give what they give apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import dot_q, matmul_q, quantize

RANDOM = np.random.default_rng(0)
K = 320


def weight(n, format="int4", axis=-1, activations="int8", **options):
    w = RANDOM.normal(size=(n, K) if axis else (K, n)).astype(np.float32)
    return quantize(w, format, axis=axis, group_size=32, activations=activations, **options)


def run(f, *args):
    """The results, and how many calls of the kernel the compiled program has."""
    compiled = hijax.jit(hijax.lift(f, strict=True)).lower(*args).compile()
    return compiled(*args), compiled.as_text().count('target="hijax_qarray_cpu_matmul"')


@pytest.mark.parametrize("rows", [1, 9])
@pytest.mark.parametrize(
    "options",
    [{}, {"axis": 0}, {"symmetric": False}, {"format": "nf4"}, {"activations": None}],
    ids=str,
)
def test_weights_of_one_kind_share_a_call(options, rows):
    x = RANDOM.normal(size=(rows, K)).astype(np.float32)
    x[0, 3] = 1e4  # An outlier, for which each product runs again.
    weights = [weight(n, **options) for n in (200, 33, 64)]
    product = lambda x, w: x @ (w if "axis" in options else w.T)
    found, calls = run(lambda x, ws: [product(x, w) for w in ws], x, weights)
    assert calls == 1
    for y, w in zip(found, weights, strict=True):
        np.testing.assert_array_equal(y, run(product, x, w)[0])


def test_other_kinds_and_later_weights_have_their_own_calls():
    x = RANDOM.normal(size=(2, K)).astype(np.float32)
    a, b, c, d = weight(40), weight(40, "int8"), weight(24), weight(40)

    def f(x, a, b, c, d):
        first = x @ a.T
        return first, x @ b.T, x @ c.T, x @ (d * first[0, 0]).T

    found, calls = run(f, x, a, b, c, d)
    assert calls == 3
    expected = [matmul_q(x, w.T) for w in (a, b, c, d)]
    expected[3] *= expected[0][0, 0]
    for y, wanted in zip(found, expected):
        np.testing.assert_allclose(y, wanted, atol=1e-5 * abs(wanted).max())


def test_another_plugin_keeps_the_products_that_it_takes():
    class Zeros:
        @hijax.hookimpl(tryfirst=True)
        def hijax_kernel(self, primitive):
            if isinstance(primitive, dot_q):
                return lambda x, q: jnp.zeros(primitive.out_aval.shape)

    hijax.register_plugin(Zeros(), "zeros")
    try:
        found, calls = run(lambda x, a, b: x @ a.T + x @ b.T, jnp.ones(K), weight(8), weight(8))
    finally:
        hijax.unregister_plugin("zeros")
    assert calls == 0 and not found.any()


def test_in_a_loop_and_under_a_gradient():
    x = RANDOM.normal(size=(2, K)).astype(np.float32)
    weights = [weight(K, activations=None) for _ in range(2)]

    def f(x, gate, up):
        step = lambda x, _: (jnp.tanh(x @ gate.T / K) * (x @ up.T) / 16, None)
        return jax.lax.scan(step, x, length=2)[0].sum()

    found, calls = run(f, x, *weights)
    assert calls == 1
    np.testing.assert_allclose(found, f(x, *hijax.materialize(weights)), rtol=1e-4)
    slope = hijax.jit(jax.grad(hijax.lift(f)))(x, *weights)
    np.testing.assert_allclose(slope, jax.grad(f)(x, *hijax.materialize(weights)), atol=1e-7)
