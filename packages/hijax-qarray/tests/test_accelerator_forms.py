"""The forms that products take on accelerators give the dense product. They run here on the CPU."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import close, normal, wide
from hijax.operations import Dot
from hijax_qarray import QArray, dot_q, matmul_q, quantize
from hijax_qarray._array.qarray import opened
from hijax_qarray._products import accelerated
from hijax_qarray.kernels import Chip, Method, plain_form

H100, A100, TPU = Chip("cuda", 90), Chip("cuda", 80), Chip("tpu")
CAST, NARROW, SCALED, SUMMED, DECODED = Method


def form_of(x, q, dot, chip=H100):
    (primitive,) = hijax.primitives_of(lambda x, q: dot_q(x, q, dot=dot), x, q)
    return plain_form(primitive, chip)


def check(x, q, dot, method, rtol=1e-5, as_multiplied=None):
    """The form is chosen, and is right with the weight on either side."""
    assert form_of(x, q, dot).method == method
    swapped = Dot(dot.contracting[::-1], dot.batch[::-1], dot.dtype)
    plain = wide(x) if as_multiplied is None else as_multiplied
    x, coded = opened(x) if isinstance(x, QArray) else x, opened(q)
    run = lambda dot, side: accelerated.branches(x, coded, dot, side, (H100,))["cuda"](x, coded)
    right, left = jax.jit(lambda: (run(dot, 1), run(swapped, 0)))()
    arrays = jnp.asarray(plain, jnp.float32), jnp.asarray(wide(q), jnp.float32)
    close(right, dot(*arrays), rtol)
    close(left, swapped(*arrays[::-1]), rtol)


def along(axis, dtype=jnp.float32):
    return Dot(((1,), (axis,)), dtype=jnp.dtype(dtype))


@pytest.mark.parametrize(
    ("format", "options", "axis", "rows", "method"),
    [
        ("int8", {"axis": 0}, 0, 5, CAST),
        ("uint8", {"axis": 1, "symmetric": False}, 1, 70, CAST),
        ("int8", {"axis": None}, 0, 1, CAST),
        ("int4", {"axis": 0, "symmetric": False}, 0, 9, CAST),
        ("uint4", {"axis": 1}, 1, 9, CAST),
        ("fp8_e4m3", {"axis": 0}, 0, 3, CAST),
        ("fp8_e5m2", {"axis": 0}, 1, 3, CAST),
        ("uint4", {"axis": 0, "symmetric": False}, 1, 9, CAST),
        ("int8", {"axis": 0, "group_size": 64, "symmetric": False}, 0, 3, CAST),
        ("int4", {"axis": 0, "group_size": 64}, 0, 2, CAST),
        ("int4", {"axis": 0, "group_size": 32}, 0, 1, SUMMED),
        ("int4", {"axis": 0, "group_size": 32}, 1, 2, SUMMED),
        ("int3", {"axis": 1, "group_size": 32, "symmetric": False}, 1, 3, SUMMED),
        ("int6", {"axis": 1, "group_size": 7}, 0, 1, SUMMED),
        ("nf4", {"axis": 1, "group_size": 64}, 1, 8, SUMMED),
        ("nvfp4", {"axis": 1}, 0, 1, SUMMED),
    ],
    ids=str,
)
def test_a_product_with_floats(format, options, axis, rows, method):
    q = quantize(normal(128, 192) + 0.5, format, **options)
    check(normal(rows, q.shape[axis]), q, along(axis), method)


@pytest.mark.parametrize(
    ("spec", "rows", "group", "method"),
    [("keys", 3, None, CAST), ("values", 3, None, CAST), ("keys", 2, 16, SUMMED)],
)
def test_attention_over_a_cache(spec, rows, group, method):
    cache = quantize(normal(2, 40, 3, 32), group_size=group, symmetric=False)
    axis = {"keys": 3, "values": 1}[spec]
    dot = Dot(((3,), (axis,)), ((2, 0), (2, 0)), jnp.dtype("float32"))
    check(normal(2, rows, 3, cache.shape[axis]), cache, dot, method)


def test_several_contracted_axes():
    dot = Dot(((2, 0), (0, 1)), dtype=jnp.dtype("float32"))
    check(normal(32, 5, 4), quantize(normal(4, 32, 48), axis=(0, 1)), dot, CAST)
    check(normal(32, 1, 4), quantize(normal(4, 32, 48), "int5", axis=1), dot, SUMMED)


@pytest.mark.parametrize(
    ("own", "format", "options", "method"),
    [
        ({"format": "int8", "group_size": 32}, "int8", {"group_size": 64}, NARROW),
        ({"format": "int8"}, "uint4", {"group_size": 32, "symmetric": False}, NARROW),
        ({"format": "int4"}, "int4", {}, NARROW),
        ({"format": "fp8_e5m2"}, "fp8_e4m3", {}, NARROW),
        ({"format": "fp8_e4m3", "group_size": 64}, "mxfp8", {}, NARROW),
        ({"format": "mxfp8"}, "mxfp8", {}, SCALED),
        ({"format": "mxfp4"}, "mxfp4", {}, SCALED),
    ],
    ids=str,
)
def test_two_quantized_operands(own, format, options, method):
    q = quantize(normal(128, 192), format, axis=0, **options)
    check(quantize(normal(5, 128), **own), q, along(0), method)


def test_rounded_activations_are_multiplied_as_integers():
    x, q = normal(3, 128), quantize(normal(192, 128), "int4", group_size=64, activations="int8")
    blocks = np.asarray(x).reshape(3, 4, 32)
    step = np.abs(blocks).max(-1, keepdims=True) / 127
    check(x, q, along(1), NARROW, as_multiplied=(np.round(blocks / step) * step).reshape(3, 128))


def test_microscaled_weights_meet_bfloat16_in_a_scaled_dot():
    x, q = normal(3, 128, dtype="bfloat16"), quantize(normal(64, 128, dtype="bfloat16"), "mxfp4")
    check(x, q, along(1), SCALED)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "options",
    [{}, {"group_size": 128}, {"format": "fp8_e4m3"}, {"format": "mxfp8"}, {"activations": "int8"}],
    ids=str,
)
def test_the_lowered_dot_has_8_bit_operands(platform, options):
    x, w = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(64, 256), (256, 128)])
    q = jax.eval_shape(lambda w: quantize(w, axis=0, **options), w)
    x = x if "activations" in options else jax.eval_shape(lambda x: quantize(x, **options), x)
    text = hijax.jit(matmul_q).trace(x, q).lower(lowering_platforms=(platform,)).as_text()
    narrow = r"tensor<[\dx]+(?:i8|f8E4M3FN)>"
    assert re.search(rf"(dot_general|scaled_dot).*\({narrow}, {narrow}", text)


def test_the_choice_follows_the_chip_and_the_rows():
    w = jnp.ones((64, 1024), "bfloat16")
    form = lambda rows, q, chip: form_of(jnp.ones((rows, 1024), "bfloat16"), q, along(1), chip)
    fp8, nf4 = quantize(w, "fp8_e4m3"), quantize(w, "nf4", group_size=64)
    assert [form(16, fp8, chip).method for chip in (H100, A100)] == [CAST, DECODED]
    assert [form(8, nf4, chip).method for chip in (H100, TPU)] == [SUMMED, DECODED]
    assert form(8, nf4, H100).why_dense is None
    assert "with 512 rows, it is faster" in form(512, nf4, H100).why_dense


def test_a_gpus_cast_decodes_every_power_of_two():
    found = accelerated.powers_of_two(jnp.arange(1, 256, dtype=jnp.uint8))
    np.testing.assert_array_equal(found, [*2.0 ** np.arange(-126, 128), np.nan])
