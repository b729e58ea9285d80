"""`Transformed` against the dense array that its definition gives."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_qarray import QuantizedOptimizer, Transformed, dequantize, quantize, quantize_like
from hijax_rank1 import attach_adapters, init_adapters, merge_adapters

P = jax.P


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def make(shape, roles, axis, block=8, dtype="float32"):
    """A value, and its array by NumPy. Of a stack, every other matrix is rotated."""
    base = quantize(jnp.asarray(normal(*shape), dtype), "int4", axis=axis, group_size=8)
    sizes = lambda kinds: [n if role in kinds else 1 for n, role in zip(shape, roles)]
    exponents = (normal(*sizes("si")) * 12 * ("i" in roles)).astype(np.int8)
    rotated = np.arange(np.prod(sizes("s"))).reshape(sizes("s")) % 2 == 0
    turn = np.kron(np.eye(shape[axis] // block), scipy.linalg.hadamard(block) / block**0.5)
    b = np.asarray(dequantize(base), np.float64)
    dense = np.where(rotated, np.moveaxis(np.tensordot(turn, b, (1, axis)), 0, axis), b)
    only = lambda x, kinds: x.reshape([n for n, role in zip(shape, roles) if role in kinds])
    parts = only(exponents, "si"), only(rotated, "s")
    w = Transformed(base, *parts, roles.lstrip("s"), axis - len(shape), block)
    return w, jnp.asarray(dense * 2.0 ** (exponents / 16), dtype)


MATRIX, STACK, HEADS = ((16, 6), "io", 0), ((3, 16, 6), "sio", 1), ((2, 16, 6), "iio", 1)
PROGRAMS = {
    "product": (MATRIX, lambda w, x: x @ w),
    "transposed": (MATRIX, lambda w, x: w @ x[:, :6].T),
    "unscaled": (((6, 16), "oo", 1), lambda w, x: w @ x.T),
    "heads": (HEADS, lambda w, x: jnp.einsum("thd,hdo->to", x.reshape(2, 2, 16), w)),
    "merged heads": (HEADS, lambda w, x: x.reshape(2, 32) @ w.reshape(32, 6)),
    "split outputs": (MATRIX, lambda w, x: jnp.einsum("ti,ihd->thd", x, w.reshape(16, 2, 3))),
    "slices": (MATRIX, lambda w, x: x[:, 8:] @ jnp.split(w, 2, axis=1)[1][8:] * 2),
    "scalings": (MATRIX, lambda w, x: x @ (-w * x[0, :, None])),
    "lookup": (((6, 16), "oi", 1), lambda w, x: w[jnp.array([4, 0, 4, 1])] * x),
    "lookup of inputs": (MATRIX, lambda w, x: w[jnp.array([9, 0])] * x[0, 0] + w[3][None]),
    "lookup of columns": (((6, 16), "oi", 1), lambda w, x: w[:, jnp.array([9, 0])] * x[0, 0]),
    "scan": (STACK, lambda w, x: lax.scan(lambda _, w: (None, x @ w), None, w)[1]),
    "middle stack": (((16, 3, 6), "iso", 0), lambda w, x: jnp.einsum("li,ilo->lo", x[:3], w)),
    "experts": (STACK, lambda w, x: jnp.einsum("ti,tio->to", x, w[jnp.array([2, 1, 1, 0])])),
    "ragged": (STACK, lambda w, x: lax.ragged_dot(x, w, jnp.array([1, 2, 1]))),
    "convolution": (
        ((6, 8, 2), "oio", 1),
        lambda w, x: lax.conv_general_dilated(x.T[None], w, (1,), "SAME", feature_group_count=2),
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_and_its_gradients_need_no_dense_weight(name):
    (w, dense), f = make(*PROGRAMS[name][0]), PROGRAMS[name][1]

    def with_gradients(f, w):
        total = lambda w, x: (jnp.sin(y := f(w, x)).sum(), y)
        return hijax.jit(jax.grad(total, (0, 1), has_aux=True))(w, normal(4, 16))

    found, expected = with_gradients(hijax.lift(f, strict=True), w), with_gradients(f, dense)
    for actual, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(actual, wanted, atol=2e-5 * np.abs(wanted).max())


def test_a_cut_through_a_rotation_is_dense_and_right():
    w, dense = make(*MATRIX)
    assert_allclose(hijax.lift(lambda w: w[3:9])(w), dense[3:9], atol=1e-5)
    with pytest.raises(hijax.MaterializationError, match="transformed"):
        hijax.lift(lambda w: w[3:9], strict=True)(w)


@pytest.mark.parametrize("name", ["scan", "experts"])
def test_a_stack_can_be_read_in_place(name):
    (w, _), f = make(*PROGRAMS[name][0]), PROGRAMS[name][1]
    assert "matmul_q_taken" in str(jax.make_jaxpr(hijax.lift(f))(w, normal(4, 16)))


def test_a_cast_to_float16_is_finite_where_the_entries_are():
    base = quantize(jnp.full((16, 2), 7e4), axis=0)
    w = Transformed(base, jnp.full(16, -64, "int8"), jnp.array(False), "io", -2, 8)
    f = lambda w: jnp.full(16, 1 / 32, "float16") @ w.astype("float16")
    assert_allclose(hijax.lift(f)(w), 7e4 / 16 / 2, rtol=2e-3)


def test_16_bits_keep_their_dtype():
    w, dense = make(*MATRIX, dtype="bfloat16")
    x = jnp.asarray(normal(4, 16), "bfloat16")
    expected = x.astype("float32") @ dense.astype("float32")
    found = hijax.lift(jnp.matmul, strict=True)(x, w)
    assert found.dtype == hijax.materialize(w).dtype == "bfloat16"
    assert_allclose(found.astype("float32"), expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize("spec", [P("i"), P(None, "i")])
def test_a_sharded_product(spec):
    w, dense = make(*MATRIX)
    with jax.set_mesh(jax.make_mesh((2,), ("i",))):
        product = hijax.lift(lambda x, w: jnp.dot(x, w, out_sharding=P()), strict=True)
        found = hijax.jit(product)(jax.device_put(normal(4, 16), P("i")), hijax.device_put(w, spec))
    assert_allclose(found, normal(4, 16) @ dense, atol=1e-4)


def test_a_shard_cannot_cut_a_rotation():
    mesh = jax.make_mesh((2,), ("i",))
    with pytest.raises(ValueError, match="cut through a rotation.*multiple of 16"):
        hijax.device_put(make(*MATRIX, block=16)[0], jax.NamedSharding(mesh, P("i")))


def test_adapters_train_and_merge_back_into_the_type():
    w, dense = make(*MATRIX)
    adapted = attach_adapters(
        {"w": w}, init_adapters(jax.random.key(0), {"w": w}, select="w", rank=2)
    )
    loss = hijax.lift(lambda p: jnp.sum((normal(4, 16) @ p["w"]) ** 2), strict=True)
    assert_allclose(loss(adapted), loss({"w": dense}), rtol=1e-5)
    assert np.abs(hijax.jit(jax.grad(loss))(adapted)["w"].right).min() > 0
    merged = merge_adapters(adapted, convert=quantize_like)["w"]
    assert jax.typeof(merged) == jax.typeof(w)
    assert_allclose(dequantize(merged), dense, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_what_changed_is_rounded_again(dtype):
    w, _ = make(*MATRIX, dtype=dtype)
    again = hijax.jit(quantize_like)(dequantize(w).at[:, 0].multiply(2), w)
    assert_array_equal(again.base.qvalue[:, 1:], w.base.qvalue[:, 1:])
    assert_array_equal(again.base.scale[:, 1:], w.base.scale[:, 1:])
    assert_allclose(again.base.scale[:, 0], 2 * w.base.scale[:, 0], rtol=0.1)


def test_a_step_rounds_in_the_same_basis():
    w, dense = make(*MATRIX)
    optimizer = QuantizedOptimizer(optax.sgd(1.0))
    stepped, _ = optimizer.step({"w": -dense}, optimizer.init({"w": w}), {"w": w})
    for doubled in hijax.apply_tangent(w, dense), stepped["w"]:
        assert jax.typeof(doubled) == jax.typeof(w)
        assert_array_equal(doubled.exponents, w.exponents)
        assert np.linalg.norm(dequantize(doubled) - 2 * dense) < 0.1 * np.linalg.norm(2 * dense)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base": jnp.zeros((16, 6))}, "must be a QArray"),
        ({"exponents": np.zeros(6, np.int8)}, r"`exponents`.*must be int8\[16\]"),
        ({"rotated": np.float32(1)}, "`rotated`.*must be bool"),
        ({"roles": "x"}, "do not fit"),
        ({"axis": 0}, "negative axis"),
        ({"block": 32}, "power of two that divides"),
    ],
)
def test_parts_that_do_not_fit(changes, message):
    w, _ = make(*MATRIX)
    names = "base", "exponents", "rotated", "roles", "axis", "block"
    with pytest.raises((TypeError, ValueError), match=message):
        Transformed(**{name: getattr(w, name) for name in names} | changes)
