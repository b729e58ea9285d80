"""`activations="int8"`, against NumPy, with and without any kernels that are installed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import wide
from hijax_qarray import (
    dequantize,
    from_codes,
    matmul_q,
    quantize,
    quantize_like,
    quantize_tree,
    to_codes,
    with_activations,
)

RANDOM = np.random.default_rng(0)
X, W = np.float32(RANDOM.normal(size=(3, 80))), np.float32(RANDOM.normal(size=(80, 24)))
X[:, 7] *= 50


@pytest.fixture(params=[True, False], ids=["kernels", "xla"])
def kernels(request):
    with hijax.use_kernels(request.param):
        yield


def rounded(x):
    parts = []
    for block in np.split(np.float32(x), range(32, x.shape[-1], 32), axis=-1):
        largest = abs(block).max(axis=-1, keepdims=True)
        parts.append(np.rint(block / largest * 127) * np.float64(largest) / 127)
    return np.concatenate(parts, axis=-1)


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-6 * abs(wanted).max())


@pytest.mark.parametrize(
    ("format", "options"),
    [("int8", {}), ("int4", {"group_size": 32}), ("nf4", {"group_size": 10}), ("mxfp4", {})],
)
def test_blocks_of_32_whatever_the_groups(kernels, format, options):
    q = quantize(W, format, axis=0, activations="int8", **options)
    wanted = rounded(X) @ wide(q)
    assert abs(wanted - X @ wide(q)).max() > 0.1
    close(matmul_q(X, q), wanted)
    close(matmul_q(q.T, X.T).T, wanted)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("format", ["int4", "nf4"])
def test_a_row_with_an_outlier_keeps_its_small_entries(kernels, format, dtype):
    random = np.random.default_rng(1)
    x, w = random.normal(size=(4, 300)), random.normal(size=(300, 24))
    x[1, 5], x[2, 70], x[3, 299], w[[5, 299]] = 3000, 100, -2000, 0
    x = jnp.asarray(x, dtype)
    q = quantize(np.float32(w), format, axis=0, group_size=32, activations="int8")
    with jax.numpy_dtype_promotion("standard"):
        found = matmul_q(x, q)
    x = np.float64(x)
    once, exact = rounded(x) @ wide(q), x @ wide(q)
    close(found[::2], once[::2])
    assert abs(once - exact)[1::2].max() > 5
    assert abs(found - exact)[1::2].max() < 0.3


def test_blocks_run_through_several_axes_in_the_order_of_the_weight(kernels):
    q = quantize(W.reshape(4, 20, 24), axis=(0, 1), activations="int8")
    found = hijax.lift(jnp.einsum)("dbh,hdo->bo", X.reshape(3, 4, 20).transpose(2, 0, 1), q)
    close(found, rounded(X) @ wide(q).reshape(80, 24))


def test_zeros_extremes_and_nan(kernels):
    q = quantize(W * 1e-3, axis=0, activations="int8")
    x = np.stack([X[0] * 0, X[0] * 1e-30, X[0] * 1e36, X[0], X[0]])
    x[3, 40], x[4, 70] = np.nan, np.inf
    found = np.asarray(matmul_q(x, q))
    assert not found[0].any() and np.isnan(found[3:]).all()
    for row in 1, 2:
        close(found[row], rounded(x[row]) @ wide(q))


def test_derivatives_pass_straight_through(kernels):
    q, cotangent = quantize(W, axis=0, activations="int8"), np.float32(X[:, :24])
    x_ct, w_ct = jax.vjp(matmul_q, X, q)[1](cotangent)
    close(x_ct, cotangent @ wide(q).T)
    close(w_ct, rounded(X).T @ cotangent)
    close(jax.jvp(lambda x: matmul_q(x, q), (X,), (X[::-1],))[1], X[::-1] @ wide(q))
    mixed = jax.grad(lambda x: jax.grad(lambda q: matmul_q(x, q).sum())(q).sum())(X)
    close(mixed, np.full_like(X, 24))


def test_ragged_dot(kernels):
    q = quantize(np.stack([W, -W]), "int4", axis=1, group_size=32, activations="int8")
    f = hijax.lift(lambda x, w: jax.lax.ragged_dot(x, w, jnp.array([2, 1])), strict=True)
    found, backward = jax.vjp(f, X, q)
    experts, ones = wide(q)[[0, 0, 1]], np.ones((3, 24), np.float32)
    close(found, np.einsum("mk,mkn->mn", rounded(X), experts))
    close(backward(ones)[0], experts.sum(axis=2))
    close(backward(ones)[1][1], rounded(X)[2:].T @ ones[2:])


def test_a_quantized_operand_is_not_rounded_again(kernels):
    x, q = quantize(X, "nf4"), quantize(W, axis=0, activations="int8")
    close(matmul_q(x, q), wide(x) @ wide(q))


def test_each_shard_has_its_own_blocks(hijax_mesh):
    count = hijax_mesh.shape["i"]
    x, w = np.tile(X[:, :40], count), np.tile(W[:40], (count, 1))
    q = quantize(jax.device_put(w, jax.P("i")), axis=0, group_size=8, activations="int8")
    f = lambda q: matmul_q(jax.device_put(x, jax.P(None, "i")), q, out_sharding=jax.P())
    seen = np.tile(rounded(X[:, :40]), count)
    close(f(q), seen @ wide(q))
    close(jax.grad(lambda q: f(q).sum())(q), seen.T @ np.ones((3, 24)))


def test_it_is_part_of_the_type(tmp_path):
    q = quantize_tree({"w": W}, select="w", axis=0, activations="int8")["w"]
    assert str(jax.typeof(q)) == "q8[80,24]{axis=0,activations=int8}"
    hijax.save(tmp_path / "q.safetensors", q)
    codes = to_codes(q)._asdict()
    for same in hijax.load(tmp_path / "q.safetensors"), from_codes(**codes), quantize_like(W, q):
        assert jax.typeof(same) == jax.typeof(q)
    assert (2 * q.T[:8]).astype(jnp.bfloat16).activations == "int8"
    assert "activations" not in jax.typeof(quantize(W)).to_json()["static"]


@hijax.hitype("m n")
class Wrapper:
    base: jax.Array = hijax.component("m n")

    def materialize(self):
        return hijax.materialize(self.base)


def test_setting_it_afterwards():
    q = quantize(W, axis=0)
    tree = with_activations({"a": q, "b": Wrapper(q), "c": X, "d": q}, "int8", select="a|b|c")
    assert tree["a"].activations == tree["b"].base.activations == "int8"
    assert tree["a"].qvalue is q.qvalue and tree["c"] is X and tree["d"] is q
    assert jax.typeof(with_activations(tree["a"], None)) == jax.typeof(q)
    np.testing.assert_array_equal(dequantize(tree["a"]), dequantize(q))


def test_bad_arguments():
    with pytest.raises(ValueError, match='must be "int8", "fp8_e4m3", "mxfp8" or None'):
        quantize(W, activations="int4")
    with pytest.raises(ValueError, match='must be "int8", "fp8_e4m3", "mxfp8" or None'):
        with_activations(quantize(W), True)
    with pytest.raises(ValueError, match="found no QArray"):
        with_activations({"w": W}, "int8")
