"""Compiled for a GPU, the three products of training multiply 8 bits, and 8 bits are saved."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import hijax
from hijax_qarray import quantize
from hijax_testing import compile_for_gpu

N, TOKENS = 2048, 8192
each = pytest.mark.parametrize
GRADIENTS = {"int8": "int8", "fp8_e4m3": "fp8_e5m2", "mxfp8": "mxfp8"}
# The operands of the forward product, and of the two backward ones.
OPERANDS = {
    "int8": [["s8", "s8"]] * 3,
    "fp8_e4m3": [["f8e4m3fn", "f8e4m3fn"]] + [["f8e4m3fn", "f8e5m2"]] * 2,
    "mxfp8": [["f8e4m3fn", "f8e4m3fn"]] * 3,
}


def shape(*sizes, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(sizes, dtype)


def narrow(f, format, axis):
    options = {"axis": axis, "activations": format, "gradients": GRADIENTS[format]}
    return lambda x, w, *rest: hijax.lift(f)(x, quantize(w, format, **options), *rest)


def both_passes(f):
    def run(x, w, *rest):
        result, backward = jax.vjp(lambda x, w: f(x, w, *rest), x, w)
        return result, backward(jnp.sin(result))

    return run


def operands_of_products(text):
    """The dtypes of the first two operands of each dot, whether XLA or cuBLAS computes it."""
    dtypes = dict(re.findall(r"%([\w.\-]+) = (\w+)\[", text))
    calls = r"dot\(%([\w.\-]+), %([\w.\-]+)|custom-call\(%([\w.\-]+), %([\w.\-]+).*__cublas"
    return sorted(sorted(dtypes[name] for name in own if name) for own in re.findall(calls, text))


def skip_without_float8(format, chip):
    if chip == "A100" and format != "int8":
        pytest.skip("It has no float8 arithmetic.")


@pytest.mark.sampled(2)
@each("format", GRADIENTS)
@each(
    ("spec", "x", "w", "axis"),
    [
        ("btd,df->btf", (4, TOKENS // 4, N), (N, 2 * N), 0),
        ("btd,dhk->bthk", (4, TOKENS // 4, N), (N, 16, 128), 0),
        ("ecd,efd->ecf", (8, TOKENS // 8, N), (8, N, N), 2),
    ],
    ids=["dense", "heads", "experts"],
)
def test_all_three_products(spec, x, w, axis, format, chip):
    skip_without_float8(format, chip)
    f = narrow(lambda x, w: jnp.einsum(spec, x, w), format, axis)
    found = compile_for_gpu(both_passes(f), shape(*x), shape(*w), chip=chip)
    assert operands_of_products(found.text) == OPERANDS[format]


@each("format", ["int8", "fp8_e4m3"])
def test_ragged_experts(format, chip):
    skip_without_float8(format, chip)
    args = shape(TOKENS, N), shape(8, N, N), shape(8, dtype="int32")
    found = compile_for_gpu(both_passes(narrow(lax.ragged_dot, format, 1)), *args, chip=chip)
    assert operands_of_products(found.text) == OPERANDS[format]


@pytest.mark.sampled(2)
@each("format", GRADIENTS)
def test_the_inputs_are_kept_in_8_bits(format, chip):
    """Each further layer needs memory for its input. Run with `-s`, this prints how much."""
    skip_without_float8(format, chip)

    def bytes_an_entry(product):
        def loss(x, weights):
            if chip == "B200":
                # There XLA puts off the gradients of unrolled int8 weights, and holds their cotangents.
                x = lax.scan(lambda x, w: (product(x, w), None), x, jnp.stack(weights))[0]
            else:
                x = functools.reduce(product, weights, x)
            return jnp.sum(x.astype(jnp.float32) ** 2)

        sizes = [
            compile_for_gpu(
                jax.grad(loss, 1), shape(8 * TOKENS, N), [shape(N, N)] * layers, chip=chip
            ).temporary_bytes
            for layers in (4, 8)
        ]
        return (sizes[1] - sizes[0]) / (4 * 8 * TOKENS * N)

    dense, found = bytes_an_entry(jnp.matmul), bytes_an_entry(narrow(jnp.matmul, format, 0))
    print(f"{format}: {found:.2f} bytes for each entry of an input, and bfloat16 {dense:.2f}")
    assert found < 0.6 * dense
