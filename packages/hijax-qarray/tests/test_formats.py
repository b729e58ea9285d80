"""Every format and every kind of scale, against decoders written in NumPy."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from qarray_examples import (
    COLUMNS,
    E2M1,
    E4M3,
    FROM_CODES,
    IQ4,
    ROWS,
    integers,
)

import helpers
import hijax
from helpers import host_normal as normal
from hijax_qarray import (
    QArray,
    QuantizedOptimizer,
    dequantize,
    from_codes,
    matmul_q,
    quantize,
    quantize_like,
    to_codes,
)

P, F32, F16 = jax.P, np.float32, np.float16
# For each recipe: the bits that a weight takes, and the relative error on normal numbers.
RECIPES = {
    "int2": ({"group_size": 16, "calibration": "mse"}, 4, 0.43),
    "int3": ({"group_size": 32, "symmetric": False, "scale_dtype": "bfloat16"}, 4, 0.18),
    "int4": ({"group_size": 32, "calibration": "signed", "scale_dtype": "float16"}, 4.5, 0.088),
    "int5": ({"group_size": 32, "scale_dtype": jnp.float16}, 5.5, 0.046),
    "int6": ({"group_size": 64}, 6.5, 0.025),
    "int7": ({}, 7.125, 0.015),
    "uint4": ({"group_size": 32, "scale_dtype": "float16"}, 5, 0.08),
    "iq4_nl": ({"group_size": 32, "calibration": "signed", "scale_dtype": "float16"}, 4.5, 0.085),
    "fp4": ({"group_size": 32}, 5, 0.105),
    "mxfp4": ({}, 4.25, 0.12),
    "mxfp8": ({}, 8.25, 0.031),
    "nvfp4": ({}, 4.5 + 32 / (ROWS * COLUMNS), 0.1),
}
STORAGES = ["int5", "offsets", "two_levels", "packed_zero_points", "flat_scales", "mxfp4", "nvfp4"]


@functools.cache
def example(kind):
    if kind in FROM_CODES:
        return FROM_CODES[kind]()
    q = quantize(normal(ROWS, COLUMNS), kind)
    return q, np.asarray(dequantize(q))


def same(actual, expected):
    np.testing.assert_array_equal(hijax.materialize(actual), expected)


close = functools.partial(helpers.close, rtol=2e-5)


def relative_error(q, x):
    return np.linalg.norm(dequantize(q) - x) / np.linalg.norm(x)


@pytest.mark.parametrize("kind", FROM_CODES)
def test_codes_decode_exactly_and_come_back(kind, tmp_path):
    q, dense = example(kind)
    same(q, dense)
    hijax.save(tmp_path / "q", [q])
    for copy in (
        from_codes(**to_codes(q)._asdict()),
        hijax.load(tmp_path / "q")[0],
        pickle.loads(pickle.dumps(q)),
        hijax.from_arrays(hijax.to_arrays(q)),
    ):
        assert jax.typeof(copy) == jax.typeof(q)
        same(copy, dense)


@pytest.mark.parametrize("bits", range(2, 8))
@pytest.mark.parametrize("on_host", [True, False])
def test_codes_are_a_little_endian_stream_of_bits(bits, on_host):
    codes = integers(0, 2**bits, 3, rows=13)
    given = codes if on_host else jnp.asarray(codes)
    q = from_codes(given, np.ones(3), format=f"uint{bits}", blocks=(None, 1))
    for column, stored in zip(codes.T, np.asarray(q.qvalue).T):
        stream = sum(int(code) << n * bits for n, code in enumerate(column))
        assert int.from_bytes(stored.tobytes(), "little") == stream
    same(q, codes)


@pytest.mark.parametrize("format", RECIPES)
def test_size_and_error(format):
    (options, bits, error), x = RECIPES[format], normal(ROWS, COLUMNS)
    x[3, 40], x[5] = np.inf, 0
    q = quantize(x, format, **options)
    assert hijax.nbytes(q) * 8 == pytest.approx(bits * x.size)
    y = np.asarray(dequantize(q))
    lost = np.isnan(y)
    assert lost[3, 40] and lost.sum() == (q.blocks[1] or COLUMNS)
    assert not y[5].any()
    assert np.linalg.norm((y - x)[~lost]) / np.linalg.norm(x[~lost]) < error


@pytest.mark.parametrize(("format", "element", "top"), [("mxfp4", E2M1, 6), ("mxfp8", E4M3, 448)])
def test_microscaling_follows_its_specification(format, element, top):
    x = normal(64, 32) * F32(10.0 ** np.linspace(-20, 20, 64))[:, None]
    x[0, :7] = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]  # ties go to the even code
    exponent = np.floor(np.log2(np.abs(x).max(1, keepdims=True))) - np.floor(np.log2(top))
    scale = F32(2.0**exponent)
    q = quantize(x, format)
    same(q, F32(np.clip(x / scale, -top, top).astype(element)) * scale)
    np.testing.assert_array_equal(to_codes(q).scale, exponent + 127)


def test_nvfp4_follows_its_specification():
    x = normal(64, 16) * np.abs(normal(64, 1, seed=1))
    overall = np.abs(x).max() / F32(6 * 448)
    scale = F32((np.abs(x).max(1, keepdims=True) / 6 / overall).astype(E4M3)) * overall
    wanted = F32(np.clip(x / scale, -6, 6).astype(E2M1)) * scale
    np.testing.assert_allclose(dequantize(quantize(x, "nvfp4")), wanted, rtol=1e-6)
    assert relative_error(quantize(x, "nvfp4", calibration="mse"), x) < 0.95 * relative_error(
        quantize(x, "nvfp4"), x
    )


def test_a_signed_scale_puts_the_largest_magnitude_on_the_lowest_code():
    x = F32([[4, -1, 0.5, -3.9], [-2, 1, 0, 0.25]])
    parts = to_codes(quantize(x, "int4", calibration="signed", scale_dtype="float16"))
    np.testing.assert_array_equal(parts.scale, F16([-0.5, 0.25]))
    np.testing.assert_array_equal(parts.codes, [[-8, 2, -1, 7], [-8, 4, 0, 1]])


def test_an_offset_holds_a_constant_group_exactly():
    q = quantize(np.full((1, 5), 3, F32), "uint4", scale_dtype="float16")
    assert (q.scale, q.offset, q.zero_point) == (0, 3, None)


def test_float16_scales_at_the_ends_of_their_range():
    tiny, f = normal(4, 32) * 1e-7, functools.partial(quantize, scale_dtype="float16")
    assert np.abs(dequantize(f(tiny)) - tiny).max() <= 2.0**-25
    for format in "int8", "uint4", "nf4":
        with pytest.raises(ValueError, match="too small for the float16 scales"):
            f(tiny / 1000, format)
    with pytest.raises(ValueError, match="too small for the float16 scales"):
        quantize_like(tiny / 1000, f(tiny * 1e7))
    f(np.concatenate([tiny / 1000, normal(1, 32)])), f(tiny * 0)  # Dead rows are no error.
    huge = F32([[1e8, 1], [1, 2]])
    with pytest.raises(ValueError, match="too large for the float16 scales"):
        f(huge)
    np.testing.assert_array_equal(np.isnan(dequantize(jax.jit(f)(huge))), [[1, 1], [0, 0]])
    assert np.isnan(dequantize(jax.jit(f)(tiny / 1000))).all()


@pytest.mark.parametrize("kind", ["uint4", "two_levels"])
def test_each_mapped_array_that_float16_scales_would_lose_is_nan(kind):
    x = normal(ROWS, COLUMNS)
    like = example(kind)[0] if kind in FROM_CODES else None
    f = lambda x: quantize_like(x, like) if like is not None else quantize(x, kind, scale_dtype=F16)
    partly_dead = np.where(np.arange(ROWS)[:, None] < 16, x * 1e-12, x)
    lost, kept = dequantize(hijax.vmap(f)(np.stack([x * 1e-12, partly_dead])))
    assert np.isnan(lost).all() and np.isfinite(kept).all()


@pytest.mark.parametrize("format", ["int3", "int4", "uint4", "mxfp4", "nvfp4"])
def test_stochastic_rounding_has_no_bias(format):
    row = F32([1.9, -1.83, 0.4321, 0.013, -0.2])
    options = RECIPES[format][0]
    y = dequantize(quantize(np.tile(row, (20_000, 1)), format, key=jax.random.key(0), **options))
    y = np.asarray(y, float)
    assert y[:, 2].std() > 0
    assert (np.abs(y.mean(axis=0) - row) <= 4.5 * y.std(axis=0) / len(y) ** 0.5 + 1e-4).all()


@pytest.mark.parametrize("kind", [*STORAGES, "int2", "int6", "partial_blocks"])
def test_operations_agree_with_the_dense_array(kind):
    (q, dense), x, y = example(kind), normal(2, COLUMNS), normal(3, ROWS)
    rows, columns = np.array([5, 0, 23]), np.array([255, 7, 33, 8])

    def products(w):
        return x @ w.T, y @ w, y[:, :8] @ (-0.5 * w)[16:]

    def parts(w):
        return w[rows], w[:, columns], w[:, 64:160], w[3:7, 5:40], w.T

    with hijax.use_kernels(False):
        for found, wanted in zip(hijax.jit(hijax.lift(products, strict=True))(q), products(dense)):
            close(found, wanted)
    for found, wanted in zip(hijax.jit(hijax.lift(parts))(q), parts(dense)):
        same(found, wanted)


@pytest.mark.parametrize("kind", ["int3", "two_levels", "mxfp4", "nvfp4"])
def test_products_build_no_dense_weight(kind):
    small = example(kind)[0]

    def large():
        return (
            tiled(to_codes(small)) if kind != "nvfp4" else quantize(jnp.zeros((2048, 2048)), kind)
        )

    def tiled(parts):
        grow = lambda x: tiled(to_codes(x)) if hasattr(x, "blocks") else jnp.tile(x, (86, 8))
        own = {
            k: grow(v) for k in ("codes", "scale", "offset") if (v := getattr(parts, k)) is not None
        }
        return from_codes(**parts._asdict() | own)

    q = jax.eval_shape(large)
    for f, size in (matmul_q, q.shape[0]), (hijax.lift(lambda x, w: x @ w.T), q.shape[1]):
        compiled = hijax.jit(f).lower(jnp.zeros((1, size)), q).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < q.size * 4 / 10


@pytest.mark.parametrize("kind", ["int5", "two_levels", "flat_scales", "nvfp4"])
def test_sharded_products(kind):
    (q, dense), x = example(kind), normal(2, COLUMNS)
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        placed = hijax.device_put(q, P("i"))
        same(placed, dense)
        close(hijax.jit(matmul_q)(placed, x.T), dense @ x.T)
        again = quantize_like(jax.device_put(dense, P("i")), q)
        assert jax.typeof(again) == jax.typeof(placed)
        same(again, dense)
        if kind == "two_levels":
            with pytest.raises(ValueError, match="Make each piece a multiple of 256"):
                hijax.device_put(q, P(None, "i"))
        else:
            placed = hijax.device_put(q, P(None, "i"))
            close(matmul_q(placed, x.T, out_sharding=P()), dense @ x.T)


@pytest.mark.parametrize("kind", STORAGES[2:])
def test_stacks_can_be_made_and_scanned(kind):
    q, dense = example(kind)
    stack = hijax.vmap(lambda x: quantize_like(x, q))(np.stack([dense, normal(ROWS, COLUMNS)]))
    _, layers = hijax.scan(lambda _, w: (None, dequantize(w)), None, stack)
    same(layers[0], dense)
    assert relative_error(stack[1], normal(ROWS, COLUMNS)) < (0.4 if q.bits == 2 else 0.2)


@pytest.mark.parametrize("kind", [*STORAGES, "quantized_scales", "byte_zero_points"])
def test_requantizing_changes_only_the_groups_that_moved(kind):
    q, dense = example(kind)
    moved = np.array(dense)
    moved[0, :16] = normal(16) * np.abs(dense[0, :16]).max() / 9
    for x, kept in (dense, 0), (moved, 16):
        again = quantize_like(x, q, key=jax.random.key(0))
        assert jax.typeof(again) == jax.typeof(q)
        same(dequantize(again)[kept:], dense[kept:])


@pytest.mark.parametrize(
    ("format", "dtype", "symmetric", "calibration"),
    [
        ("int4", jnp.float32, True, "mse"),
        ("int8", jnp.bfloat16, False, "absmax"),
        ("nf4", jnp.bfloat16, False, "absmax"),
        ("fp8_e5m2", jnp.float16, True, "signed"),
    ],
)
def test_requantizing_is_idempotent(format, dtype, symmetric, calibration):
    x = jnp.asarray(normal(8, 32), dtype)
    q = quantize(x, format, symmetric=symmetric, calibration=calibration)
    trip = hijax.jit(lambda x, q: quantize_like(x, q, calibration=calibration))
    same(trip(dequantize(q), q), dequantize(q))
    same(trip(dequantize(q)[:, ::-1], q), dequantize(q)[:, ::-1])
    same(trip(x, q), dequantize(q))


def test_a_template_may_be_placed_anywhere():
    q, (first, second) = quantize(normal(4, 8), "int4"), jax.devices()[:2]
    x, rows = np.asarray(dequantize(q)), jax.NamedSharding(jax.make_mesh((2,), ("i",)), P("i"))
    same(quantize_like(jax.device_put(x, second), hijax.device_put(q, first)), x)
    same(quantize_like(x, hijax.device_put(q, rows)), x)
    with jax.set_mesh(rows.mesh):
        same(hijax.jit(quantize_like)(x, hijax.device_put(q, rows)), x)


def test_a_template_needs_no_values():
    x = normal(4, 8)
    outline = QArray(jax.ShapeDtypeStruct((4, 8), jnp.int8), jax.ShapeDtypeStruct((4,), F32))
    same(quantize_like(x, outline), dequantize(quantize(x)))


def test_training_moves_one_weight_and_keeps_a_frozen_one():
    q, dense = example("int5")
    optimizer = QuantizedOptimizer(optax.sgd(0.5), key=jax.random.key(0))
    target = normal(ROWS, COLUMNS) * dense.std()
    loss = hijax.lift(lambda p: jnp.sum((p["trained"] - target) ** 2) / 2)
    step = hijax.jit(lambda p, state: optimizer.step(jax.grad(loss)(p), state, p))
    state = optimizer.init(params := {"trained": q, "frozen": q})
    for _ in range(6):
        params, state = step(params, state)
    same(params["frozen"], dense)
    assert jax.typeof(params["trained"]) == jax.typeof(q)
    assert relative_error(params["trained"], target) < 0.25


CODES = np.zeros((2, 32), np.int8)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codes": CODES + 8}, "int4 codes run from -8 to 7, but these run from 8 to 8"),
        ({"codes": F32(CODES)}, "takes integer codes"),
        ({"scale": np.ones(2)}, r"need a scale of shape \(2, 1\), but it has shape \(2,\)"),
        ({"offset": 1.0, "zero_point": 1.0}, "not both"),
        ({"blocks": (1, 0)}, "positive integer or None"),
        ({"packed_axis": 2}, "does not fit codes with 2 axes"),
        ({"format": "table"}, "needs levels"),
        ({"format": "table", "levels": [1, 2, 3]}, "levels, not 3"),
        ({"levels": IQ4}, "has its own"),
        ({"format": "mxfp4"}, r"must be uint8\[2, 1\]"),
        ({"format": "nvfp4"}, "groups of 16 along one axis"),
    ],
)
def test_bad_codes(options, message):
    given = {"codes": CODES, "scale": np.ones((2, 1), F32), "format": "int4", "blocks": (1, 32)}
    with pytest.raises((TypeError, ValueError), match=message):
        from_codes(**given | options)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("mxfp4", {"group_size": 16}, "groups of 32.*or use fp4"),
        ("nvfp4", {"symmetric": False}, "no zero points"),
        ("int4", {"scale_dtype": "int8"}, 'scale_dtype must be "float16"'),
        ("uint4", {"calibration": "signed"}, "needs a symmetric format"),
    ],
)
def test_bad_options(format, options, message):
    with pytest.raises(ValueError, match=message):
        quantize(normal(2, 32), format, **options)


def test_the_constructor_refuses_half_a_pack():
    with pytest.raises(ValueError, match="`from_codes` packs codes"):
        QArray(np.zeros((2, 4), np.uint8), np.ones(2, F32), format="int3", packed_axis=1)
