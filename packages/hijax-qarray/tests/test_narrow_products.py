"""`gradients=` and float8 `activations=`, against NumPy and against float training."""

import functools
import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import hijax
from helpers import close, host_normal, wide
from hijax_qarray import from_codes, matmul_q, quantize, quantize_like, to_codes, with_activations
from hijax_testing import described_gpu

each = pytest.mark.parametrize
X, W, G = host_normal(40, 64), host_normal(64, 48, seed=1), host_normal(40, 48, seed=2)
SIZES = np.int32([10, 0, 27])  # One expert gets no rows, and three rows get no expert.
EXPERTS = host_normal(3, 64, 48, seed=3) * np.float32([1, 2, 1e-3])[:, None, None]
RECIPES = {
    "int8": {"format": "int8", "activations": "int8", "gradients": "int8"},
    "fp8": {"format": "fp8_e4m3", "activations": "fp8_e4m3", "gradients": "fp8_e5m2"},
    "mxfp8": {"format": "mxfp8", "activations": "mxfp8", "gradients": "mxfp8"},
}
# Bounds on a gradient's relative error, from the spacing of each format's levels.
ERRORS = {"int8": 0.02, "fp8": 0.1, "mxfp8": 0.06}
INT8, FP8 = RECIPES["int8"], RECIPES["fp8"]


@pytest.fixture
def as_on_accelerators(monkeypatch):
    """Runs their form of the products here. Such a test has shapes of its own, since traces are cached."""
    monkeypatch.setattr(lax, "platform_dependent", lambda *args, default, **_: default(*args))

    def scaled_dot(a, b, lhs_scale, rhs_scale, dimension_numbers, preferred_element_type):
        """JAX's own goes through bfloat16, whose batched dot the CPU of JAX 0.10 lacks."""
        pairs = (a, lhs_scale), (b, rhs_scale)
        a, b = (x.astype("float32") * s.astype("float32").repeat(32, -1) for x, s in pairs)
        return lax.dot_general(a, b, dimension_numbers)

    monkeypatch.setattr(lax, "scaled_dot", scaled_dot)


def ragged(x, w):
    return lax.ragged_dot(x, w, SIZES)


def narrow(f, axis=-2, **options):
    return lambda x, w: hijax.lift(f, strict=True)(x, quantize(w, axis=axis, **options))


def products(f, x, w, cotangent):
    result, backward = jax.vjp(f, x, w)
    return result, *backward(cotangent)


def run(f, *args):
    return jax.jit(functools.partial(products, f))(*args)


def error(found, wanted):
    size = np.abs(wide(wanted)).max()
    return np.linalg.norm((wide(found) - wide(wanted)) / size) / np.linalg.norm(wide(wanted) / size)


def near(found, wanted, bound):
    for a, b in zip(found, wanted, strict=True):
        assert jax.typeof(a) == jax.typeof(b)
        assert error(a, b) < bound


def rounded(x, format):
    """Each row to the nearest, or for mxfp8 each 32 entries."""
    blocks = np.float64(x).reshape(len(x), -1, 32 if format == "mxfp8" else x.shape[1])
    scale = np.abs(blocks).max(-1, keepdims=True) / (127 if format == "int8" else 448)
    scale = 2 ** np.ceil(np.log2(scale)) if format == "mxfp8" else scale
    levels = blocks / scale
    levels = np.rint(levels) if format == "int8" else levels.astype(ml_dtypes.float8_e4m3fn)
    return (np.float64(levels) * scale).reshape(x.shape)


@each("name", RECIPES)
def test_the_product_rounds_to_the_nearest_and_the_gradients_have_no_bias(name):
    q = quantize(W, axis=0, **RECIPES[name])
    x = rounded(X, q.activations)
    # An outlier puts the rest of its row below the first level of int8.
    g = np.where(np.arange(48) == 5, 300 * G, G)
    # The noise follows the numbers, so these are independent draws, whose mean is 20 times as close.
    factors = np.linspace(1, 2, 400, dtype=np.float32)[:, None, None]
    draw = functools.partial(products, matmul_q, X, q)
    result, *gradients = jax.jit(jax.vmap(draw))(factors * g)
    close(result[0], x @ wide(q), 1e-5)
    for draws, wanted in zip(gradients, [g @ wide(q).T, x.T @ g]):
        draws = wide(draws) / factors
        single = np.mean([error(one, wanted) for one in draws[::10]])
        assert 1e-3 < single < 2 * ERRORS[name]  # The outlier makes its row's levels coarser.
        assert error(draws.mean(0), wanted) < 1.5 * single / 20


def test_a_key_seeds_all_the_noise_and_it_averages_out():
    # Both saved operands have to be rounded as well: the weight for its groups, and the float input.
    options = {"format": "int4", "group_size": 16, "gradients": "int8"}
    draw = lambda key: products(narrow(jnp.matmul, key=key, **options), X, W, G)
    keys = jax.random.split(jax.random.key(0), 100)
    draws = jax.jit(jax.vmap(draw))(keys.at[1].set(keys[0]))
    for found, wanted in zip(draws, [X @ W, G @ W.T, X.T @ G]):
        np.testing.assert_array_equal(found[0], found[1])
        assert error(found.mean(0), wanted) < 1.5 * error(found[0], wanted) / 10


def test_a_new_batch_brings_new_noise_for_the_same_weight_and_cotangent():
    q = quantize(W, axis=0, **INT8)
    gradient = jax.jit(lambda x: products(matmul_q, x, q, G)[1])
    assert error(gradient(X), gradient(X[::-1])) > ERRORS["int8"] / 4


@each(
    ("spec", "x_shape", "w_shape", "axis", "name"),
    [
        ("btd,dhk->bhtk", (2, 20, 64), (64, 3, 16), 0, "int8"),
        ("bthk,dhk->btd", (2, 20, 2, 32), (48, 2, 32), (1, 2), "fp8"),
        ("ecd,edf->ecf", (2, 20, 64), (2, 64, 24), 1, "int8"),
        ("bekh,ehkd->bed", (20, 2, 32, 2), (2, 2, 32, 24), 2, "mxfp8"),
    ],
)
def test_attention_and_experts(spec, x_shape, w_shape, axis, name, as_on_accelerators):
    f, x, w = functools.partial(jnp.einsum, spec), X.reshape(x_shape), W.reshape(w_shape)
    g = host_normal(*jax.eval_shape(f, x, w).shape)
    near(run(narrow(f, axis, **RECIPES[name]), x, w, g), run(f, x, w, g), ERRORS[name])


@each("name", ["int8", "mxfp8"])
def test_ragged_experts(name):
    x, g = X.copy(), G.copy()
    g[10:] *= 1e-6
    wanted = run(ragged, x, EXPERTS, g)
    x[37:] = g[37:] = np.nan
    found = run(narrow(ragged, **RECIPES[name]), x, EXPERTS, g)
    for rows in slice(10), slice(10, None):
        near([y[rows] for y in found[:2]], [y[rows] for y in wanted[:2]], ERRORS[name])
    near([found[2][0], found[2][2]], [wanted[2][0], wanted[2][2]], ERRORS[name])
    assert not found[2][1].any()


def operand_dtypes(f, *args, platform):
    text = jax.jit(f).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    pattern = r"(?:dot_general|ragged_dot|composite).*\(tensor<[\dx]*x(\w+)>, tensor<[\dx]*x(\w+)>.*x(\w+)>"
    return sorted(re.findall(pattern, text))


@each("platform", ["cuda", "tpu"])
@each(("f", "w"), [(jnp.matmul, W), (ragged, EXPERTS)], ids=["dot", "ragged"])
def test_accelerators_multiply_8_bits_and_sum_in_32(f, w, platform):
    def dtypes(options):
        all_three = functools.partial(products, narrow(f, **options))
        return operand_dtypes(all_three, X, w, G, platform=platform)

    assert dtypes(INT8) == [("i8", "i8", "i32")] * 3
    found = sorted((*sorted(operands), result) for *operands, result in dtypes(FP8))
    assert found == [("f8E4M3FN", "f8E4M3FN", "f32")] + [("f8E4M3FN", "f8E5M2", "f32")] * 2


@each(("f", "w", "name"), [(jnp.matmul, W, "mxfp8"), (ragged, EXPERTS, "fp8")])
def test_sizes_that_fill_no_block(f, w, name, as_on_accelerators):
    args = X[:, :50], w[..., :50, :45], G[:, :45]
    near(run(narrow(f, **RECIPES[name]), *args), run(f, *args), ERRORS[name])


def test_strict_refuses_a_forward_product_that_a_gpu_would_do_in_floats():
    f, args = jnp.matmul, [jax.ShapeDtypeStruct((512, 512), jnp.float32)] * 2
    with described_gpu():
        assert jax.eval_shape(narrow(f, **FP8), *args).shape == (512, 512)
        with pytest.raises(hijax.MaterializationError, match="on cuda"):
            jax.eval_shape(narrow(f, **FP8, group_size=32), *args)


def test_a_sum_over_many_tokens_does_not_overflow_int32(as_on_accelerators):
    count = 140_000
    x, w = np.ones((count, 2), np.float32), np.ones((1, 2, 2), np.float32)
    for f in lambda x, w: x @ w[0], lambda x, w: lax.ragged_dot(x, w, np.int32([count])):
        close(run(narrow(f, **INT8), x, w, x)[2], w * count, 1e-5)


@each("options", [*RECIPES.values(), {"gradients": "int8"}, {"activations": "fp8_e4m3"}], ids=str)
def test_what_is_saved_is_narrow(options):
    backward = jax.eval_shape(lambda: jax.vjp(narrow(jnp.matmul, **options), X, W)[1])
    assert hijax.nbytes(jax.tree.leaves(backward)) < 0.28 * (X.nbytes + W.nbytes)


@each("format", ["fp8_e4m3", "mxfp8"])
def test_float8_activations_alone_leave_the_gradients_exact(format):
    q, x = quantize(W, format, axis=0, activations=format), rounded(X, format)
    for found, wanted in zip(run(matmul_q, X, q, G), [x @ wide(q), G @ wide(q).T, x.T @ G]):
        close(found, wanted, 1e-5)


@each("name", RECIPES)
def test_zeros_extremes_infinities_and_nans(name):
    f = jax.jit(functools.partial(products, narrow(jnp.matmul, **RECIPES[name])))
    assert not any(y.any() for y in f(X, W, 0 * G)[1:])
    assert not any(y.any() for y in f(0 * X, 0 * W, G))
    for a, b, c in (1e30, 1e-25, 1e-3), (1e-20, 1e20, 1e-10), (1, 1, 1e-28), (1e-2, 1e-2, 1e37):
        args = [np.float32(factor) * y for factor, y in [(a, X), (b, W), (c, G)]]
        x, w, g = map(np.float64, args)
        for found, wanted in zip(f(*args), [x @ w, g @ w.T, x.T @ g]):
            assert error(found, wanted) < ERRORS[name]
    for bad in np.nan, np.inf:
        for n in range(3):
            args = [X.copy(), W.copy(), G.copy()]
            args[n][3, 4] = bad
            for found, wanted in zip(f(*args), products(jnp.matmul, *args)):
                lost, expected = ~np.isfinite(found), ~np.isfinite(wanted)
                assert (lost >= expected).all() and lost.any() == expected.any()
                assert n < 2 or (lost == expected).all()


def layers(x, stack, wrap=lambda f: f):
    return lax.scan(wrap(lambda x, w: (jnp.tanh(x @ w), None)), x, stack)[0]


def test_scan_and_checkpoint(defaults):
    args = X, host_normal(3, 64, 64) / 8, X[::-1]
    plain = run(narrow(layers, **INT8), *args)
    near(plain, run(layers, *args), 2 * ERRORS["int8"])
    wrap = functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
    near(run(narrow(functools.partial(layers, wrap=wrap), **INT8), *args), plain, 1e-5)


@each(("f", "w"), [(jnp.matmul, W), (ragged, EXPERTS)], ids=["dot", "ragged"])
def test_other_derivatives_and_gradients_of_each_example(f, w):
    def derivatives(f):
        loss = lambda x, w: (f(x, w) ** 2).sum()
        gradient = jax.grad(loss, (0, 1))
        second = jax.jvp(gradient, (X, w), (X[::-1], w[::-1]))[1]
        reverse = jax.grad(lambda x: jnp.vdot(gradient(x, w)[1], w))(X)
        return jax.jvp(f, (X, w), (X[::-1], w[::-1]))[1], *second, reverse

    # JAX cannot differentiate its own ragged_dot twice.
    choice = np.repeat(np.eye(4, 3, dtype=np.float32), [*SIZES, 3], axis=0)
    dense = (lambda x, w: jnp.einsum("me,mk,ekn->mn", choice, x, w)) if f is ragged else f
    near(*(jax.jit(derivatives, static_argnums=0)(g) for g in (narrow(f, **INT8), dense)), 0.03)
    batches = np.stack([X, X[::-1]])
    found = jax.jit(jax.vmap(lambda x: products(narrow(f, **INT8), x, w, G)))(batches)
    near([y[1] for y in found], run(f, batches[1], w, G), ERRORS["int8"])


@each(
    ("x", "w"),
    [(X[0], W), (X[:0], W), (X.astype(jnp.bfloat16), W.astype(jnp.bfloat16))],
    ids=["vector", "empty", "bfloat16"],
)
def test_other_operands(x, w):
    g = (x @ w).astype(x.dtype)
    for found, wanted in zip(run(narrow(jnp.matmul, **FP8), x, w, g), run(jnp.matmul, x, w, g)):
        assert jax.typeof(found) == jax.typeof(wanted)
        assert error(found, wanted) < ERRORS["fp8"] if wanted.any() else not found.any()


@each(
    ("specs", "name"),
    [
        (("i", None, None, None), "mxfp8"),
        ((None, "i", "i", None), "int8"),
        (("i", None, None, "i"), "fp8"),
    ],
    ids=["data", "inputs", "data and weights"],
)
def test_explicit_shardings(specs, name, hijax_mesh):
    w = np.tile(W, (4, 1))
    x, out = np.tile(X, 4), jax.P(specs[0])
    args = jax.device_put([x, w, G], [jax.P(*specs[:2]), jax.P(*specs[2:]), out])
    f = functools.partial(jnp.matmul, out_sharding=out)
    near(run(narrow(f, **RECIPES[name]), *args), run(f, *args), ERRORS[name])


def test_automatic_shardings_change_nothing(hijax_auto_mesh):
    f, rows = narrow(jnp.matmul, **FP8), jax.NamedSharding(hijax_auto_mesh, jax.P("i"))
    for found, wanted in zip(run(f, *jax.device_put([X, W, G], rows)), run(f, X, W, G)):
        close(found, wanted, 1e-5)


@each(
    "f",
    [narrow(jnp.matmul, **RECIPES["mxfp8"]), lambda x, w: matmul_q(x, quantize(w, axis=0, **INT8))],
    ids=["lift", "matmul_q"],
)
def test_shard_map_sums_the_weights_gradient(f, hijax_mesh):
    x, g = jax.device_put([X, G], jax.P("i"))
    sharded = lambda f: jax.shard_map(f, in_specs=(jax.P("i"), jax.P()), out_specs=jax.P("i"))
    near(run(sharded(f), x, W, g), run(sharded(jnp.matmul), x, W, g), ERRORS["mxfp8"])


def test_it_is_part_of_the_type(tmp_path):
    q = quantize(W, axis=0, **FP8)
    assert str(jax.typeof(q)) == "qfp8_e4m3[64,48]{axis=0,activations=fp8_e4m3,gradients=fp8_e5m2}"
    hijax.save(path := tmp_path / "q.safetensors", q)
    for same in hijax.load(path), from_codes(**to_codes(q)._asdict()), quantize_like(W, q):
        assert jax.typeof(same) == jax.typeof(q)
    assert with_activations(q, "int8").gradients is None
    assert with_activations(q, None, gradients="int8").gradients == "int8"
    assert "gradients" not in jax.typeof(quantize(W)).to_json()["static"]
    with pytest.raises(ValueError, match='gradients must be "int8", "fp8_e5m2", .* not .int4'):
        quantize(W, gradients="int4")
