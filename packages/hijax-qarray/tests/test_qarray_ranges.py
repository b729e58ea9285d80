"""Overflow, underflow and donation: a quantized array behaves as the dense one does."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import QuantizedOptimizer, dequantize, matmul_q, quantize

RECIPES = [
    ("int4", {}),
    ("nf4", {"symmetric": False}),
    ("int8", {"scale_dtype": "float16", "calibration": "signed"}),
    ("uint5", {}),
    ("nvfp4", {}),
]


def both(f, q):
    with_codes = hijax.materialize(hijax.jit(hijax.lift(f))(q))
    return np.asarray(with_codes, float), np.asarray(f(dequantize(q)), float)


@pytest.mark.parametrize(("format", "options"), RECIPES[2:])  # The next test has the other formats.
@pytest.mark.parametrize(
    ("dtype", "f"),
    [
        (jnp.float32, lambda w: (w * 1024).astype(jnp.float16)),
        (jnp.float16, lambda w: w * 1024),
        (jnp.float32, lambda w: w * 2.0**122),
    ],
)
def test_an_entry_that_barely_overflows_is_infinite(format, options, dtype, f):
    q = quantize(jnp.asarray([[72, 30, -8, 16], [1, 2, 3, 4]], dtype), format, **options)
    if dtype == jnp.float32 and format == "uint5":
        q = quantize(jnp.asarray([[70, 30, 8, 16], [1, 2, 3, 4]], dtype), format, **options)
    found, wanted = both(f, q)
    assert np.isinf(wanted).sum() == 1
    np.testing.assert_allclose(found, wanted, rtol=2e-3)


@pytest.mark.parametrize(("format", "symmetric"), [("int8", True), ("nf4", False), ("int4", False)])
def test_no_overflow_is_too_slight_to_show(format, symmetric):
    x = jnp.float32([[66, 30, 0, 16], [1, 2, 3, 4]])
    q, half = (quantize(y, format, symmetric=symmetric) for y in (x, x.astype(jnp.float16)))
    for found, wanted in (
        both(lambda w: (w * 1024).astype(jnp.float16), q),
        both(lambda w: w * 1024, half),
        both(lambda w: w * 2.0**122, q),
    ):
        assert np.isinf(wanted).sum() == 1
        np.testing.assert_allclose(found, wanted, rtol=2e-3)


def test_a_slight_overflow_is_stored_as_it_is(tmp_path):
    q = quantize(jnp.float32([[66000, 1000]])).astype(jnp.float16)
    hijax.save(tmp_path / "q.safetensors", q)
    for again in hijax.load(tmp_path / "q.safetensors"), pickle.loads(pickle.dumps(q)):
        assert np.isinf(dequantize(again)).tolist() == [[True, False]]


@pytest.mark.parametrize("format", ["int8", "uint4", "fp8_e5m2", "nvfp4"])
def test_values_whose_scale_would_be_subnormal_do_not_become_zero(format):
    x = np.float32([[8, -4, 2, 0]]) * np.float32(2.0**-124)
    np.testing.assert_allclose(np.float64(dequantize(quantize(x, format))), x, atol=2.0**-125)


@pytest.mark.parametrize(("format", "size"), [("int4", 17), ("int2", 5), ("int2", 1), ("nf4", 3)])
def test_an_odd_packed_axis_may_be_a_batch_axis_of_a_product(format, size):
    rng = np.random.default_rng(0)
    q, x = quantize(np.float32(rng.normal(size=(3, 8, size))), format), np.ones((3, size), "f")
    found, wanted = both(lambda w: jnp.einsum("kc,kmc->mc", x, w), q)
    np.testing.assert_allclose(found, wanted, atol=1e-5)


@pytest.mark.parametrize(
    ("format", "options", "rows"), [(*RECIPES[0], 2), *((*recipe, 601) for recipe in RECIPES)]
)
def test_a_smaller_factor_does_not_undo_an_overflow(format, options, rows):
    x = jnp.ones((rows, 32), jnp.float16).at[0, 1].set(72).at[-1, 0].set(-72)
    found, wanted = both(lambda w: w * 1024 / 1024, quantize(x, format, **options))
    assert np.isinf(wanted).sum() == 2
    assert not np.isfinite(found[np.isinf(wanted)]).any()
    np.testing.assert_allclose(found[1:-1], wanted[1:-1], rtol=2e-3)


def test_scaling_a_sharded_stack_of_large_arrays(hijax_mesh):
    x = jax.device_put(np.ones((8, 600, 32), np.float32), jax.P("i"))
    q = quantize(x, "int4")
    wanted = 2 * dequantize(q)
    np.testing.assert_array_equal(dequantize(hijax.vmap(lambda w: 2 * w)(q)), wanted)
    each = hijax.shard_map(lambda w: 2 * w, in_specs=jax.P("i"), out_specs=jax.P("i"))
    np.testing.assert_array_equal(dequantize(hijax.jit(each)(q)), wanted)


def test_scaling_builds_no_dense_weight():
    q = jax.eval_shape(lambda: quantize(jnp.zeros((2048, 2048)), "int4", axis=0, group_size=32))
    f = hijax.jit(hijax.lift(lambda x, w: x @ (0.5 * w), strict=True))
    temporary = f.lower(jnp.zeros(2048), q).compile().memory_analysis().temp_size_in_bytes
    assert temporary < 2048 * 2048 * 4 / 5


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_product_overflows_where_the_dense_one_does(kernels, axis):
    w = jnp.ones((128, 128)).at[3, 3].set(70)
    oriented = lambda q: q if axis == 0 else q.T
    narrow = (quantize(w, axis=axis) * 1024).astype(jnp.float16)
    tiny, huge = quantize(w * 1e-10, axis=axis), jnp.full((1, 128), 3e37)
    with hijax.use_kernels(kernels):
        found = matmul_q(jnp.full((1, 128), 1e-3), oriented(narrow))
        np.testing.assert_array_equal(np.isinf(found[0]), np.arange(128) == 3)
        wanted = huge @ dequantize(oriented(tiny))
        np.testing.assert_allclose(matmul_q(huge, oriented(tiny)), wanted, rtol=1e-5)


def test_two_small_int8_operands_do_not_underflow():
    x = quantize(jnp.full((2, 4), 1e-18))
    np.testing.assert_allclose(matmul_q(x, x.T), np.full((2, 2), 4e-36), rtol=1e-5)


@pytest.mark.parametrize("format", ["int3", "uint4", "iq4_nl", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.bfloat16])
def test_rounding_alone_does_not_overflow(format, dtype):
    x = np.clip(np.random.default_rng(0).normal(size=(64, 4)), -1, 1) * float(jnp.finfo(dtype).max)
    options = {} if "fp4" in format else {"scale_dtype": dtype}
    q = quantize(jnp.asarray(x, dtype), format, key=jax.random.key(0), **options)
    assert jnp.isfinite(dequantize(q)).all()


class Remembers:
    """An optimizer whose state starts as the very arrays that it was given."""

    def init(self, params):
        return params

    def update(self, grads, state, params):
        return grads, state


@pytest.mark.parametrize("stochastic", [True, False])
def test_donating_a_state_deletes_nothing_else(stochastic):
    optimizer = QuantizedOptimizer(Remembers(), key=jax.random.key(0) if stochastic else None)
    params = {"w": quantize(jnp.eye(4)), "b": jnp.ones(4)}
    step = hijax.jit(optimizer.step, donate_argnums=1)
    grads = {"w": jnp.ones((4, 4)), "b": jnp.ones(4)}
    first, second = (step(grads, optimizer.init(params), params)[0] for _ in range(2))
    np.testing.assert_array_equal(dequantize(first["w"]), dequantize(second["w"]))
    np.testing.assert_array_equal(params["b"], np.ones(4))
