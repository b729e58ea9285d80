"""Every kind of quantized array through the kernels, against its dense array in float64."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from hijax_qarray import from_codes, quantize, with_activations

rng = np.random.default_rng(0)
N, K = 37, 512


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def coded(format, scale, block, lead=(N,), size=K, **options):
    """Random codes of a format, in blocks along the last axis."""
    bits = int(re.search(r"\d", format + "4")[0])
    low = -(2 ** (bits - 1)) if format.startswith("int") else 0
    codes = rng.integers(low, low + 2**bits, (*lead, size))
    return from_codes(codes, scale, format=format, blocks=(block,), **options)


def halves(block, lead=(N,)):
    return np.float16(normal(*lead, K // block))


def nested(format, block, lead=(N,)):
    return coded(format, halves(256, lead), 256 // block, lead, K // block)


def on_grid(*shape):
    """Activations that round to known values, with those values."""
    codes = rng.integers(-126, 127, shape).astype(np.float32)
    off = rng.uniform(-0.4, 0.4, shape).astype(np.float32)
    codes[..., ::32], off[..., ::32] = 127, 0
    steps = np.repeat(rng.uniform(0.5, 2, (*shape[:-1], shape[-1] // 32)), 32, -1)
    return np.float32((codes + off) * steps), codes * steps


WEIGHTS = {
    "Q4_0": lambda: coded("int4", halves(32), 32),
    "Q4_1": lambda: coded("uint4", halves(32), 32, offset=halves(32)),
    "Q5_0": lambda: coded("int5", halves(32), 32),
    "Q8_0": lambda: coded("int8", halves(32), 32),
    "Q2_K": lambda: coded("uint2", nested("uint4", 16), 16, offset=nested("uint4", 16)),
    "Q3_K": lambda: coded("int3", nested("int6", 16), 16),
    "Q4_K": lambda: coded("uint4", nested("uint6", 32), 32, offset=nested("uint6", 32)),
    "Q5_K": lambda: coded("uint5", nested("uint6", 32), 32, offset=nested("uint6", 32)),
    "Q6_K": lambda: coded("int6", nested("int8", 16), 16),
    "IQ4_XS": lambda: coded("iq4_nl", nested("int6", 32), 32),
    "GPTQ": lambda: coded("int4", halves(128), 128, zero_point=np.int8(halves(128))),
    "MLX": lambda: coded("uint8", halves(64), 64, offset=halves(64)),
    "bitsandbytes": lambda: coded("nf4", quantize(normal(N * K // 64), group_size=256), 64),
    "table": lambda: coded("table", halves(64), 64, levels=np.sort(normal(16))),
    "mxfp4": lambda: quantize(normal(N, K), "mxfp4"),
    "nvfp4": lambda: quantize(normal(N, K), "nvfp4"),
    "mxfp8": lambda: quantize(normal(N, K), "mxfp8"),
    "fp8": lambda: quantize(normal(N, K), "fp8_e5m2"),
}


def assert_close(got, x, w):
    x, w = np.float64(x), np.float64(w)
    assert np.all(abs(got - x @ w) <= 2e-6 * (abs(x) @ (abs(w) + abs(w).mean())))


def run(f, *args):
    """`f` under `lift`, where no product may miss its kernel."""
    assert not hijax.explain(f, *args).misses
    return hijax.jit(hijax.lift(f, strict=True))(*args)


@pytest.mark.parametrize("name", WEIGHTS)
def test_each_format_with_exact_and_with_rounded_activations(name):
    q, (x, rounded), y = WEIGHTS[name](), on_grid(7, K), normal(2, N)
    dense = hijax.materialize(q)
    products = lambda w, fast: (x[:1] @ w.T, x @ w.T, y @ w, x[:1] @ fast.T, x @ fast.T)
    found = run(products, q, with_activations(q, "int8"))
    for got, left in zip(found, (x[:1], x, y, rounded[:1], rounded), strict=True):
        assert_close(got, left, dense if left is y else dense.T)


def layers_of_experts(x, stack, chosen):
    def layer(_, experts):
        return None, jnp.einsum("tk,tenk->ten", x, experts[chosen])

    return lax.scan(layer, None, stack, reverse=True)[1]


@pytest.mark.parametrize("scales", [halves, lambda *args: nested("uint6", *args)])
def test_layers_and_experts_are_read_in_place(scales):
    lead = 3, 4, N
    stack = coded("uint4", scales(32, lead), 32, lead, offset=scales(32, lead))
    stack = with_activations(stack, "int8")
    (x, rounded), chosen = on_grid(2, K), np.array([[3, 0], [-2, 9]])
    dense = np.asarray(hijax.materialize(stack))
    found = run(layers_of_experts, x, stack, chosen)
    for layer, token, e in np.ndindex(3, 2, 2):
        expert = dense[layer, min(chosen[token, e], 3)]
        assert_close(found[layer, token, e], rounded[token], expert.T)
    compiled = hijax.jit(hijax.lift(layers_of_experts)).lower(x, stack, chosen).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < N * K // 2
    assert_close(run(lambda w: x @ w[2][1].T, stack), rounded, dense[2, 1].T)


def test_reading_in_place_changes_no_derivative_and_no_mapping():
    stack, x = quantize(normal(3, 4, 8, 32), axis=-1), normal(2, 32)
    chosen = np.array([[3, 0], [1, 1]])
    loss = lambda x, stack, chosen: (layers_of_experts(x, stack, chosen) ** 2).sum()

    def everything(f, stack):
        by_rows = jax.vmap(f, (0, None, None))(jnp.stack([x, -2 * x]), stack, chosen)
        by_experts = jax.vmap(f, (None, None, 0))(x, stack, jnp.stack([chosen, 3 - chosen]))
        return jax.grad(f, (0, 1))(x, stack, chosen), by_rows, by_experts

    found = hijax.jit(lambda stack: everything(hijax.lift(loss), stack))(stack)
    wanted = jax.jit(lambda stack: everything(loss, stack))(hijax.materialize(stack))
    for got, want in zip(jax.tree.leaves(found), jax.tree.leaves(wanted), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("sizes", [(2, 0, 9), (0, 0, 0), (1, 3, 2), (9, 9, 9)])
def test_ragged_dot(sizes):
    (x, rounded), ends = on_grid(11, K), np.cumsum(sizes)
    q = quantize(normal(3, K, N), "int4", axis=1, group_size=32, activations="int8")
    found = run(lax.ragged_dot, x, q, np.int32(sizes))
    for w, start, end in zip(hijax.materialize(q), ends - sizes, ends):
        assert_close(found[start:end], rounded[start:end], w)
    assert not found[ends[-1] :].any()


@pytest.mark.parametrize("order", ["bhsd", "bshd"])
def test_attention_over_an_int8_cache(order):
    sizes = {"b": 2, "h": 3, "s": 50, "d": 32}
    cache, queries = quantize(normal(*map(sizes.get, order))), normal(2, 3, 4, 32)

    def attend(cache):
        shares = jax.nn.softmax(jnp.einsum(f"bhgd,{order}->bhgs", queries, cache) / 8)
        return jnp.einsum(f"bhgs,{order}->bhgd", shares, cache)

    np.testing.assert_allclose(run(attend, cache), attend(hijax.materialize(cache)), atol=1e-5)
