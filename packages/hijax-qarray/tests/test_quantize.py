import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hijax
from helpers import host_normal as normal
from hijax_qarray import (
    QArray,
    QArrayTy,
    dequantize,
    quantize,
    quantize_like,
    quantize_tree,
)

every_format = pytest.mark.parametrize("format", ["int8", "int4", "nf4", "fp8_e4m3", "fp8_e5m2"])
both_kinds = pytest.mark.parametrize("symmetric", [True, False])
seeded = functools.partial(settings, derandomize=True, deadline=None, database=None)

# The largest error of rounding to the nearest, as a share of a group's largest magnitude.
WORST = {"int8": 1 / 254, "int4": 1 / 14.99, "nf4": 0.152, "fp8_e4m3": 1 / 28, "fp8_e5m2": 1 / 14}


def roundtrip(x, *args, **options):
    return dequantize(quantize(x, *args, **options))


def test_the_default_scheme():
    q = quantize(jnp.array([[1.0, 2.0, 4.0], [-8.0, 3.0, 0.0]]))
    assert str(jax.typeof(q)) == "q8[2,3]"
    assert q.qvalue.dtype == jnp.int8
    np.testing.assert_array_equal(q.qvalue, [[32, 64, 127], [-127, 48, 0]])
    np.testing.assert_allclose(q.scale, [4 / 127, 8 / 127])
    assert jax.typeof(QArray(q.qvalue, q.scale)) == jax.typeof(q) == QArrayTy((2, 3))


def test_the_type_shows_the_format():
    q = quantize(jnp.ones((4, 64), jnp.bfloat16), "nf4", group_size=32, symmetric=False)
    assert str(jax.typeof(q)) == "qnf4[4,64]{bfloat16,groups=1x32,asymmetric}"
    assert q.qvalue.shape == (4, 32)
    assert q.scale.shape == q.zero_point.shape == (4, 2)


@seeded(max_examples=60)
@given(
    format=st.sampled_from(list(WORST)),
    shape=st.sampled_from([(7,), (3, 8), (5, 3, 4)]),
    axis=st.integers(0, 2),
    group_size=st.sampled_from([None, 2, 3, 100]),
    symmetric=st.booleans(),
    magnitude=st.sampled_from([1e-20, 1, 1e30]),
    seed=st.integers(0, 100),
)
def test_the_error_of_a_round_trip(format, shape, axis, group_size, symmetric, magnitude, seed):
    x, axis = normal(*shape, seed=seed) * np.float32(magnitude), axis % len(shape)
    error = np.abs(roundtrip(x, format, axis=axis, group_size=group_size, symmetric=symmetric) - x)
    cuts = range(group_size or 99, shape[axis], group_size or 99)
    for values, errors in zip(np.split(x, cuts, axis), np.split(error, cuts, axis)):
        assert (errors.max(axis) <= 1.001 * WORST[format] * np.abs(values).max(axis)).all()


def test_int4_codes_keep_their_signs():
    five = quantize(jnp.array([-7.0, 7, -1, 0, 3]), "int4")
    assert five.qvalue.nbytes == 3
    np.testing.assert_allclose(dequantize(five) / five.scale, [-7, 7, -1, 0, 3], rtol=1e-6)


@every_format
@both_kinds
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_spoils_only_its_group(format, symmetric, bad):
    x = normal(2, 8)
    f = functools.partial(roundtrip, format=format, group_size=4, symmetric=symmetric)
    clean, spoiled = np.array(f(x)), np.array(f(jnp.asarray(x).at[0, 1].set(bad)))
    assert not np.isfinite(spoiled[0, :4]).any()
    np.testing.assert_array_equal(spoiled.ravel()[4:], clean.ravel()[4:])


@every_format
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_narrow_and_extreme_floats(format, dtype):
    top = float(jnp.finfo(dtype).max)
    x = jnp.asarray(np.vstack([np.abs(normal(64, 4)), [top, -top, 0, 1]]), dtype)
    y = roundtrip(x, format)
    assert y.dtype == dtype
    assert jnp.isfinite(y).all()
    assert (y[np.arange(65), x.argmax(axis=1)] > 0).all()


@pytest.mark.parametrize(("format", "top"), [("fp8_e4m3", 448), ("fp8_e5m2", 57344)])
def test_fp8_saturates(format, top):
    assert np.abs(dequantize(q := quantize(normal(64), format)) / q.scale).max() == pytest.approx(
        top
    )
    assert np.isfinite(roundtrip(normal(64, 64), format, calibration="mse")).all()


@every_format
@both_kinds
def test_a_short_last_group(format, symmetric):
    x = np.abs(normal(2, 70)) + 1
    q = quantize(x, format, group_size=32, symmetric=symmetric)
    assert (q.shape, q.scale.shape) == ((2, 70), (2, 3))
    np.testing.assert_array_equal(
        q.scale[:, 2], quantize(x[:, 64:], format, symmetric=symmetric).scale
    )
    assert isinstance(q.T, QArray)
    np.testing.assert_array_equal(dequantize(q.T), dequantize(q).T)


@pytest.mark.parametrize(
    ("options", "scales"),
    [
        ({"axis": None}, ()),
        ({"axis": 1}, (4, 5)),
        ({"axis": (0, 1)}, (5,)),
        ({"axis": (2, 0), "group_size": (2, 3)}, (2, 6, 3)),
    ],
)
def test_scales_on_any_axes(options, scales):
    x = normal(4, 6, 5)
    q = quantize(x, "int4", **options)
    assert q.scale.shape == scales
    assert np.abs(dequantize(q) - x).max() < np.abs(x).max() / 14
    np.testing.assert_array_equal(
        dequantize(q.transpose(2, 0, 1)), dequantize(q).transpose(2, 0, 1)
    )


def test_nf4_error_on_normal_weights():
    x = normal(1024, 1024)
    assert np.abs(roundtrip(x, "nf4", group_size=64) - x).mean() <= 0.0738


@every_format
@both_kinds
def test_mse_is_never_worse_in_any_group_and_zeros_stay_zeros(format, symmetric):
    x = normal(32, 64) ** 3
    x[0] = 0
    with jax.debug_nans(True):
        absmax, mse = (
            ((roundtrip(x, format, symmetric=symmetric, calibration=c) - x) ** 2).sum(axis=1)
            for c in ("absmax", "mse")
        )
    assert absmax[0] == mse[0] == 0
    assert (mse <= absmax * 1.0001).all()
    assert mse.sum() < absmax.sum()


@every_format
@both_kinds
def test_stochastic_rounding_has_no_bias(format, symmetric):
    row = np.array([1.0, -0.83, 0.4321, 0.013, -0.2], np.float32)
    y = np.asarray(
        roundtrip(np.tile(row, (20_000, 1)), format, symmetric=symmetric, key=jax.random.key(0)),
        float,
    )
    assert y[:, 2].std() > 0
    assert (np.abs(y.mean(axis=0) - row) <= 4.5 * y.std(axis=0) / len(y) ** 0.5 + 1e-6).all()


@pytest.mark.parametrize("format", ["int8", "nf4", "fp8_e4m3"])
@pytest.mark.parametrize("shape", [(0, 4), (3, 0)])
@pytest.mark.parametrize("group_size", [None, 2])
def test_an_empty_axis(format, shape, group_size):
    q = quantize(jnp.zeros(shape), format, group_size=group_size)
    assert dequantize(q).shape == shape
    np.testing.assert_array_equal(q @ jnp.ones((shape[1], 2)), np.zeros((shape[0], 2)))


@every_format
def test_numpy_float64_is_treated_as_jnp_would(format):
    x = np.linspace(-1, 1, 8)
    assert roundtrip(x, format).dtype == jnp.float32
    with jax.enable_x64(True):
        assert roundtrip(x, format).dtype == jnp.float64


@pytest.mark.parametrize("x", [[0.3, -1.0, 2.0], [0.0, 0.0, 0.0]], ids=str)
def test_derivatives_pass_straight_through(x):
    x, format = jnp.array(x), "int4"
    gradient = jax.grad(lambda x: roundtrip(x, format) @ jnp.array([1.0, 2, 3]))(x)
    assert gradient.dtype == jnp.float32
    np.testing.assert_array_equal(gradient, [1, 2, 3])
    energy = lambda x: jnp.sum(roundtrip(x, format) ** 2)
    np.testing.assert_array_equal(jax.jacfwd(energy)(x), jax.jacrev(energy)(x))
    np.testing.assert_array_equal(jax.hessian(energy)(x), 2 * np.eye(3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: quantize(jnp.arange(3)),
            "takes float32, bfloat16, float16 or float64, but got int32",
        ),
        (
            lambda: quantize(normal(3), "int9"),
            "Unknown format 'int9'. The formats are int2, int3, .*nf4",
        ),
        (lambda: quantize(1.0), "at least one axis, but got a scalar"),
        (lambda: quantize(normal(3), axis=1), "from -1 to 0"),
        (lambda: quantize(normal(3), axis=(0, -1)), "none twice"),
        (lambda: quantize(normal(3), group_size=0), "positive integer"),
        (lambda: quantize(normal(3), axis=None, group_size=2), "name the axis"),
        (lambda: quantize(normal(3), calibration="kl"), "'absmax', 'mse'"),
        (
            lambda: quantize(normal(3), calibration="mse", key=jax.random.key(0)),
            "could not be unbiased",
        ),
        (lambda: quantize(quantize(normal(3))), "already quantized"),
        (lambda: dequantize(normal(3)), "takes a QArray"),
        (lambda: quantize_like(normal(4), quantize(normal(3))), r"shape \(4,\) like q8\[3\]"),
        (lambda: QArray(jnp.zeros((2, 3), jnp.int8), jnp.ones(3)), r"scales.*must be float32\[2\]"),
        (
            lambda: quantize_tree({"a": {"w": normal(3)}}, select="kernel", axis=0),
            r"matches no array.*'a/w'",
        ),
        (
            lambda: quantize_tree({"b": normal(3)}, select="b", axis=-2),
            "At 'b', which `select` chose: axis=-2",
        ),
        (lambda: quantize_tree({"b": normal(3)}, select="(", axis=0), "not a regular expression"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_quantize_tree():
    tree = {"layers": [{"w": normal(4, 6), "b": normal(6)}, {"w": normal(4, 6), "f": jnp.tanh}]}
    axis = lambda path, leaf: 0 if path == "layers/0/w" else 1
    first, second = quantize_tree(tree, "nf4", select=lambda _, x: x.ndim == 2, axis=axis)["layers"]
    assert (first["w"].blocks, second["w"].blocks) == ((None, 1), (1, None))
    assert first["b"] is tree["layers"][0]["b"] and second["f"] is jnp.tanh
    first, second = quantize_tree(tree, select="w$", axis=0, key=jax.random.key(0))["layers"]
    assert (first["w"].qvalue != second["w"].qvalue).any()


@pytest.mark.parametrize("vmap", [jax.vmap, hijax.vmap])
@pytest.mark.parametrize("axis", [1, -2])
def test_mapping_other_axes(vmap, axis):
    x = normal(2, 3, 5)
    q = vmap(lambda x: quantize(x, "int4", group_size=2), axis, -1)(x)
    expected = roundtrip(x, "int4", group_size=2).transpose(0, 2, 1)
    np.testing.assert_array_equal(dequantize(q), expected)
    np.testing.assert_array_equal(vmap(dequantize, -1, -1)(q), expected)
    with pytest.raises(ValueError, match="Cannot map axis 1"):
        vmap(dequantize, 1)(q)


@every_format
@pytest.mark.parametrize(
    "overflow", [lambda w: w / 0.0, lambda w: w * jnp.inf, lambda w: (w * 1e6).astype(jnp.float16)]
)
def test_real_overflow_is_infinite(format, overflow):
    q = quantize(jnp.array([[1.0, -0.5, 0.25, 0.0]]), format)
    wanted, rows = overflow(dequantize(q)), jnp.array([0])
    np.testing.assert_array_equal(hijax.materialize(overflow(q)), wanted)
    np.testing.assert_array_equal(overflow(q)[rows], wanted)


@every_format
@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32])
def test_rounding_alone_does_not_overflow(format, dtype):
    x = jnp.asarray(np.clip(normal(64, 4), -1, 1) * float(jnp.finfo(dtype).max), dtype)
    for options in {"calibration": "mse"}, {"key": jax.random.key(0)}:
        assert jnp.isfinite(roundtrip(x, format, symmetric=False, **options)).all()


def test_a_cast_through_16_bits_rounds():
    q, error = quantize(normal(4, 8)), lambda w: w - w.astype(jnp.bfloat16).astype(jnp.float32)
    np.testing.assert_array_equal(hijax.lift(error)(q), error(dequantize(q)))
