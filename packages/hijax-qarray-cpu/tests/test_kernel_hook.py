"""Which products reach the kernels. hijax-qarray's tests check their numbers."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import from_codes, matmul_q, quantize
from hijax_qarray.kernels import Declined
from hijax_qarray_cpu import _kernel, _matmul


def uses_kernel(f, *args):
    return "custom_call" in hijax.jit(hijax.lift(f)).lower(*args).as_text().replace("@Sharding", "")


def weight(*shape, format="int8", **options):
    return quantize(jnp.ones(shape), format, **options)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.promotes
def test_products_and_their_gradients_do(dtype, axis):
    x, q = jnp.ones((2, 64), dtype), weight(64, 64, format="int4", axis=axis, group_size=32)
    assert uses_kernel(lambda x, w: x @ w.T, x, q)
    assert uses_kernel(jax.grad(lambda x, w: (x @ w).sum()), x, q)
    assert uses_kernel(jax.vmap(lambda row, w: w @ row, (0, None)), x, q)


def test_attention_weights_do():
    assert uses_kernel(
        lambda x, w: jnp.einsum("bhd,hdo->bo", x, w),
        jnp.ones((2, 4, 16)),
        weight(4, 16, 64, axis=(0, 1)),
    )


def why_missed(f, *args):
    misses = hijax.explain(f, *args).misses
    assert uses_kernel(f, *args) != bool(misses)
    return " ".join(miss.reason for miss in misses)


def test_explain_says_what_they_decline_and_why(capsys):
    x, q = jnp.ones((2, 64)), weight(64, 64, axis=0)
    assert not why_missed(jnp.matmul, x, q)
    interleaved = functools.partial(jnp.einsum, "ac,abc->b")
    assert "interleaved" in why_missed(interleaved, x, weight(2, 8, 64))
    assert "small groups" in why_missed(matmul_q, x, weight(64, 64, axis=0, group_size=2))
    assert "int32" in why_missed(jnp.matmul, quantize(x), q)
    heads = lambda x, w: jnp.einsum("bd,dhk->bhk", x[:, :32], w[:32])
    assert not why_missed(heads, x, weight(64, 4, 16, axis=2))
    small, layers = weight(64, 64, axis=0, group_size=2), lambda x, ws: [x @ w for w in ws]
    assert len(hijax.explanation(layers, x, [q, small, q]).misses) == 1
    capsys.readouterr()
    with hijax.use_kernels(False):
        assert "use_kernels(False)" in why_missed(lambda x, w: x @ w @ w, x, q)
    assert re.search(
        r"matmul_q +f32\[2,64\], q8\[64,64\].*hook.py:\d+ +2 ", capsys.readouterr().out
    )


@pytest.mark.parametrize("format", ["int8", "int4", "nf4"])
@pytest.mark.parametrize("scale_dtype", ["float16", "bfloat16"])
def test_narrow_and_negative_scales_do(format, scale_dtype, monkeypatch):
    monkeypatch.setattr(_matmul, "why_slower", lambda *_: None)
    x, w = np.float32(np.random.default_rng(0).normal(size=(2, 64, 64)))
    options = {"group_size": 32, "scale_dtype": scale_dtype}
    q = quantize(w, format, axis=0, calibration="signed", **options)
    assert (q.scale < 0).any() and uses_kernel(jnp.matmul, x, q)
    for left in x[:2], quantize(x[:2], **options):
        wanted = np.float64(hijax.materialize(left)) @ np.float64(hijax.materialize(q))
        np.testing.assert_allclose(matmul_q(left, q), wanted, atol=2e-5)


def test_per_shard_on_either_kind_of_mesh(hijax_auto_mesh):
    x, q, spec = jnp.ones((2, 64)), weight(64, 256, axis=0), jax.P(None, "i")
    assert uses_kernel(jnp.matmul, x, hijax.device_put(q, jax.NamedSharding(hijax_auto_mesh, spec)))
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        assert not why_missed(matmul_q, x, hijax.device_put(q, spec))
        small = weight(64, 256, axis=0, group_size=2)
        on_shards = hijax.shard_map(jnp.matmul, in_specs=(jax.P(), spec), out_specs=spec)
        assert "small groups" in why_missed(on_shards, x, hijax.device_put(small, spec))
        text = hijax.jit(matmul_q).lower(x, hijax.device_put(q, spec)).as_text()
    assert any("custom_call" in line and "64x128xi8" in line for line in text.splitlines())


def test_a_matrix_gives_the_same_bits_on_one_thread_in_a_stack():
    rng = np.random.default_rng(0)
    codes, scales = rng.integers(-8, 8, (128, 2048)), np.float16(rng.random((3, 2048)))
    one = from_codes(codes, scales, format="int4", blocks=(48, 1))
    many = hijax.lift(jnp.stack, strict=True)([one] * 8)
    x = np.float32(rng.normal(size=(2, 128)))
    np.testing.assert_array_equal(matmul_q(x, one), matmul_q(np.stack([x] * 8), many)[0])


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_quantized_operands_the_smaller_is_decoded_if_it_is_small(order):
    def kernel(rows):
        pair = weight(rows, 128, format="nf4"), weight(128, 128, format="int4")
        dot, types = hijax.operations.Dot(((1,), (1,))), list(map(jax.typeof, pair))[::order]
        return _kernel.for_product(dot, types, dot.result_type(*types))

    assert callable(kernel(32))
    with pytest.raises(Declined, match="too large to decode"):
        kernel(33)
