"""The kernel's numbers and races, in Mosaic's interpreter, or on the GPU if there is one.

The reference is decoded in NumPy from the codes that each weight was made of.
"""

import dataclasses
import functools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

import hijax
from hijax._jax.version import JAX
from hijax_qarray import from_codes
from hijax_qarray.kernels import Chip, Declined, find_chip
from hijax_qarray_gpu import (
    KernelWarning,
    _choice,
    _instructions,
    _kernel,
    _plugin,
    _products,
    _trust,
    _weights,
)

HERE = find_chip("cuda")
pytestmark = pytest.mark.skipif(
    ((0, 11) if HERE.is_present else (0, 12)) > JAX, reason="Mosaic or its interpreter is too old."
)
AMPERE, HOPPER, BLACKWELL = (Chip("cuda", capability, 2) for capability in (80, 90, 100))
FLOATS = {"fp4": "float4_e2m1fn", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
FLOATS |= {"mxfp8": "float8_e4m3fn"}


def if_aligned(copied, shape, corner, width):
    """The hardware copies whole tiles, but the interpreter would start anywhere in one."""

    def checked(step):
        row, column = corner(step)
        is_aligned = (column % (width or 8) == 0) & (row % (8 if width else 1) == 0)
        return jnp.where(is_aligned, row, 2**30), column

    return copied(shape, checked, width)


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """It raises an error at a race, or at a copy from outside an array."""
    if HERE.is_present:
        return
    dot = functools.partial(jnp.dot, preferred_element_type=jnp.float32)
    monkeypatch.setattr(_instructions, "mma", lambda total, a, b: total + dot(a, b))
    # A read past the end would give NaN, or the largest code.
    gather = lambda ref, at, _: (
        ref[...].ravel().at[at].get(mode="fill", wrap_negative_indices=False)
    )
    monkeypatch.setattr(_instructions, "gather", gather)
    monkeypatch.setattr(_kernel, "_copied", functools.partial(if_aligned, _kernel._copied))
    params = plgpu.InterpretGPUParams(detect_races=True, uninitialized_memory="nan")
    monkeypatch.setattr(plgpu, "kernel", functools.partial(plgpu.kernel, interpret=params))


def weight(format, shape, blocks, shift=None, nested=None, dtype="bfloat16", seed=0, **options):
    """A QArray of random codes and scales, and its entries."""
    random = np.random.default_rng(seed)
    name = next((dtype for key, dtype in FLOATS.items() if format.endswith(key)), None)
    if format == "table":
        table = np.array(options["levels"])
        levels = table[codes := random.integers(0, len(table), shape)]
    elif name:
        typed = random.uniform(-6, 6, shape).astype(getattr(jnp, name))
        codes, levels = typed.view(np.uint8), typed.astype(float)
    else:
        count, is_signed = 2 ** int(format[-1]), format[0] == "i"
        codes = levels = random.integers(0, count, shape) - is_signed * count // 2
    counts = [-(-n // (block or n)) for n, block in zip(shape, blocks)]
    kept = [count for count, block in zip(counts, blocks) if block]

    def part(seed):
        if nested:
            stored, values = weight(nested[0], kept, nested[1], dtype="float32", seed=seed)
        elif format.startswith("mx"):
            stored = random.integers(122, 128, kept).astype(np.uint8)
            values = 2.0 ** (stored - 127.0)
        else:
            stored = values = (random.uniform(-1, 1, kept) / 8).astype(np.float16)
        at = np.ix_(*(np.arange(n) // (block or n) for n, block in zip(shape, blocks)))
        return stored, np.reshape(values, counts).astype(float)[at]

    scale, scales = part(1)
    dense = levels * scales
    if shift:
        options[shift], shifts = part(2)
        dense = dense + shifts if shift == "offset" else (levels - shifts) * scales
    return from_codes(codes, scale, format=format, blocks=blocks, dtype=dtype, **options), dense


def operand(*shape, dtype="bfloat16"):
    x = jnp.asarray(np.random.default_rng(3).standard_normal(shape), dtype)
    return x, np.asarray(x, float)


def by_kernel(f, x, q, *rest, chip=HOPPER):
    """`lift(f)` with its one product computed by the kernel, and that kernel's tiling."""
    found = []

    class Plugin:
        @hijax.hookimpl(tryfirst=True)
        def hijax_kernel(self, primitive, platform):
            if platform == ("cuda" if HERE.is_present else "cpu") and hasattr(
                primitive, "out_aval"
            ):
                try:
                    plan, kernel = _choice.find(primitive, HERE if HERE.is_present else chip)
                except Declined:
                    return None
                found.append(plan.tiling)
                return kernel

    hijax.register_plugin(Plugin(), "interpreted")
    try:
        return np.asarray(hijax.jit(hijax.lift(f))(x, q, *rest), float), found[0]
    finally:
        hijax.unregister_plugin("interpreted")


def close(found, expected, tolerance=0.008):
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def times(axis):
    return lambda x, w: lax.dot_general(x, w, (((1,), (axis,)), ((), ())), None, jnp.float32)


LEVELS = tuple(np.random.default_rng(4).uniform(-1, 1, 256).astype(np.float32).tolist())
PRODUCTS = {
    "int4 [out, in]": (("int4", (128, 512), (1, 128)), {}, 1, 16, HOPPER),
    "uint4 [in, out], zero points": (
        ("uint4", (256, 128), (32, 1), "zero_point"),
        {},
        0,
        9,
        AMPERE,
    ),
    "many rows": (("int4", (128, 256), (1, 32)), {}, 1, 40, HOPPER),
    "many rows without wgmma": (("int8", (128, 128), (64, 1)), {}, 0, 33, BLACKWELL),
    "a gradient": (("int4", (48, 256), (1, 32), "offset"), {}, 0, 3, HOPPER),
    "a gradient, [in, out]": (("int4", (128, 64), (32, 1)), {}, 1, 70, HOPPER),
    "overlapping tiles": (("int4", (88, 41 * 64), (1, 32)), {}, 1, 1, HOPPER),
    "overlapping tiles, [in, out]": (("int4", (80, 160), (16, 1)), {}, 0, 3, HOPPER),
    "overlapping tiles without copies": (("int4", (77, 224), (1, 32)), {}, 1, 1, HOPPER),
    "a short last group": (("int8", (104, 160), (48, 1)), {}, 0, 2, HOPPER),
    "odd groups, unaligned rows": (("int4", (64, 76), (1, 7)), {}, 1, 5, HOPPER),
    "square blocks": (("fp8_e4m3", (96, 64), (32, 32)), {}, 1, 8, AMPERE),
    "per channel": (("fp8_e5m2", (32, 128), (None, 1)), {}, 0, 8, AMPERE),
    "mxfp4": (("mxfp4", (64, 128), (32, 1)), {}, 0, 8, HOPPER),
    "a table": (("table", (64, 128), (1, 16)), {"levels": LEVELS[:16]}, 1, 8, HOPPER),
    "int2": (("int2", (64, 256), (1, 16)), {}, 1, 2, HOPPER),
    "int3 [out, in]": (("int3", (64, 384), (1, 32)), {}, 1, 8, HOPPER),
    "int5 [in, out]": (("int5", (128, 128), (32, 1)), {}, 0, 8, HOPPER),
    "int6 without copies": (("int6", (64, 128), (1, 16)), {}, 1, 8, AMPERE),
    "int7, a gradient": (("int7", (16, 1024), (1, 64)), {}, 0, 1, HOPPER),
    "Q4_K": (("uint4", (64, 512), (1, 32), "offset", ("uint6", (1, 8))), {}, 1, 4, HOPPER),
    "scales packed across": (
        ("int4", (128, 128), (32, 1), None, ("int3", (1, 16))),
        {},
        0,
        4,
        HOPPER,
    ),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_products(name):
    description, options, axis, rows, chip = PRODUCTS[name]
    (q, dense), (x, plain) = weight(*description, **options), operand(rows, description[1][axis])
    close(by_kernel(times(axis), x, q, chip=chip)[0], np.tensordot(plain, dense, (1, axis)))


@pytest.mark.parametrize("rows", [8, 24])
def test_a_long_sum_is_shared_and_reuses_its_buffers(rows):
    (q, dense), (x, plain) = weight("int8", (64, 2 * 64 * 21), (1, 64)), operand(rows, 2 * 64 * 21)
    found, tiling = by_kernel(times(1), x, q, chip=Chip("cuda", 90, 1))
    close(found, plain @ dense.T)
    assert HERE.is_present or (tiling.splits > 1 and tiling.steps > tiling.stages)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 4e-5), ("float16", 1e-3)])
def test_other_dtypes_keep_their_precision(dtype, tolerance):
    q, dense = weight("int4", (64, 128), (1, 32), "offset", dtype=dtype)
    x, plain = operand(3, 128, dtype=dtype)
    close(by_kernel(times(1), x, q)[0], plain @ dense.T, tolerance)


def test_a_nan_stays_in_its_row_and_its_column():
    codes = np.full((64, 64), 0x38, np.uint8)
    codes[5, 7] = 0xFF
    q = from_codes(codes, np.ones((64, 2), np.float32), format="fp8_e4m3", blocks=(1, 32))
    found, _ = by_kernel(times(1), jnp.ones((3, 64)).at[1, 9].set(jnp.nan), q)
    expected = np.full((3, 64), 64.0)
    expected[1] = expected[:, 5] = np.nan
    np.testing.assert_array_equal(found, expected)


def test_an_array_that_saturates_is_declined():
    ty = jax.typeof(weight("int4", (64, 128), (1, 32), dtype="float16")[0])
    with pytest.raises(Declined, match="no kernel for this int4"):
        _weights.matrices_of(ty.of(*ty.components, **ty.static | {"saturates": True}), (), (1,))


def test_rounded_activations():
    q, dense = weight("int4", (64, 64), (1, 32), dtype="float32", activations="int8")
    x, plain = operand(2, 64, dtype="float32")
    step = np.abs(blocks := plain.reshape(2, 2, 32)).max(-1, keepdims=True) / 127
    expected = (np.round(blocks / step) * step).reshape(2, 64) @ dense.T
    close(by_kernel(times(1), x, q)[0], expected, 4e-5)


def test_heads_between_the_axes_of_a_cache():
    (q, dense), (x, plain) = weight("int8", (2, 64, 3, 32), (1, 1, 1, 16)), operand(2, 3, 4, 32)
    spec = "bhqd,bthd->bhqt"
    close(by_kernel(functools.partial(jnp.einsum, spec), x, q)[0], np.einsum(spec, plain, dense))


def test_a_layer_is_read_in_its_stack():
    (q, dense), (x, plain) = weight("int4", (3, 64, 128), (1, 32, 1)), operand(2, 64)
    found, tiling = by_kernel(lambda x, w: lax.map(lambda layer: x @ layer, w), x, q)
    close(found, plain @ dense)
    assert tiling.matrices.stack == (3, 1)


@pytest.mark.parametrize("sizes", [(2, 0, 9, 1), (0, 0, 0, 0), (0, 20, 0, 3)], ids=str)
def test_experts(sizes):
    (q, dense), (x, plain) = weight("int4", (4, 32, 128), (1, 32, 1)), operand(21, 32)
    expected = np.zeros((21, 128))
    for row, expert in enumerate(np.repeat(range(4), sizes)[:21]):
        expected[row] = plain[row] @ dense[expert]
    close(by_kernel(lax.ragged_dot, x, q, jnp.array(sizes))[0], expected)


class TestTrust:
    @pytest.fixture(autouse=True)
    def present(self, monkeypatch):
        chip = HERE if HERE.is_present else HOPPER._replace(is_present=True)
        monkeypatch.setattr(_plugin, "find_chip", lambda _: chip)
        monkeypatch.setattr(_trust, "_first_warning", threading.Lock())
        _trust.fault.cache_clear()
        _products.in_runs.clear_cache()
        yield
        _trust.fault.cache_clear()
        _products.in_runs.clear_cache()

    def answers(self, q, f=jnp.matmul, rows=12):
        primitive = hijax.primitives_of(hijax.lift(f), operand(rows, q.shape[-2])[0], q)[-1]
        return _plugin.hijax_kernel(primitive, "cuda"), _plugin.hijax_why_no_kernel(
            primitive, "cuda"
        )

    @pytest.mark.filterwarnings("error")
    def test_a_sound_kernel_is_run_once(self, monkeypatch):
        runs, compare = [], _trust._compare
        monkeypatch.setattr(_trust, "_compare", lambda plan: runs.append(plan) or compare(plan))
        stack, _ = weight("mxfp8", (5, 32, 128), (1, 32, 1))
        for _ in range(2):
            kernel, why = self.answers(stack, lambda x, w: lax.ragged_dot(x, w, jnp.arange(5)))
            assert kernel and why is None
        assert [plan.weight for plan in runs].count(jax.typeof(stack)) == 1

    @pytest.mark.parametrize("fault", ["disagrees", "failed with ZeroDivisionError"])
    def test_a_faulty_kernel_is_dropped_with_one_warning(self, monkeypatch, fault):
        run = _kernel.run
        swapped = lambda x, codes, *rest: run(x, dataclasses.replace(codes, kind="uint"), *rest)
        monkeypatch.setattr(_kernel, "run", swapped if fault == "disagrees" else lambda *_: 1 / 0)
        with pytest.warns(KernelWarning, match=fault) as caught:
            found = [self.answers(weight("int4", (n, 128), (32, 1))[0]) for n in (64, 96)]
        assert len(caught) == 1
        assert all(kernel is None and fault in why for kernel, why in found)
