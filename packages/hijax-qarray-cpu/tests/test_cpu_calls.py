"""What surrounds the arithmetic: errors, the choice of code, threads, imports and `shard_map`."""

import dataclasses
import os
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pytest

from hijax_qarray_cpu import _library, _matmul, instruction_set
from hijax_qarray_cpu._matmul import matmul, why_slower

LAYOUT = dict(shape=(6, 4), format="int4", blocks=(4, 1), packed_axis=0, contract=0)
OPERANDS = dict(
    x=np.ones((2, 6), np.float32),
    codes=np.full((3, 4), 0x21, np.uint8),
    scale=np.ones((2, 4), np.float32),
)
USUAL = dict(m=1, shape=(512, 512), format="int4", blocks=(32, 1))
INT8_X = dict(x=np.ones((2, 6), np.int8), x_scale=np.ones((2, 1), np.float32), x_block=32)
NESTED = _matmul.Quantized(np.ones(8, np.int8), np.ones(3, np.float32), "int8", 4)
STACK = dict(stack=(2, 1), codes=np.ones((6, 4), np.uint8), scale=np.ones((4, 4), np.float32))


def run_python(source, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            dict(x=np.ones((2, 5), np.float32)),
            r"x must have shape \[2, 6\], but has shape \[2, 5\]",
        ),
        (dict(x=np.ones((2, 6), np.float16)), "x must have dtype float32 or bfloat16"),
        (dict(x=np.ones((2, 6), np.int8)), "or int8 with an x_scale"),
        (dict(x=np.ones(6, np.float32)), "needs two matrices"),
        (dict(contract=2), "contract=0 or contract=1"),
        (dict(codes=np.ones((3, 4), np.int8)), "codes must have dtype uint8"),
        (dict(codes=np.ones((6, 4), np.uint8)), r"codes must have shape \[3, 4\]"),
        (dict(format="int8"), "codes must have dtype int8"),
        (dict(format="int9"), "there is no format named 'int9'"),
        (dict(format="int5"), r"codes must have shape \[5, 4\]"),
        (dict(format="nf4"), "table must have 16 entries for nf4, but has 0"),
        (dict(packed_axis=None), "packed_axis must be 0 or 1"),
        (dict(blocks=(0, 1)), "blocks must be two positive sizes"),
        (dict(scale=np.ones((2, 4), np.int32)), "scale must have dtype float32"),
        (dict(shift=np.ones((2, 3), np.int8)), r"shift must have shape \[2, 4\]"),
        (dict(scale=NESTED), r"scale of quantized numbers must have shape \[2\]"),
        (dict(scale=dataclasses.replace(NESTED, format="int6")), "scale must have dtype uint8"),
        (dict(scale=dataclasses.replace(NESTED, block=0)), "needs a positive block"),
        (STACK, "a stack needs indices or sizes"),
        (STACK | dict(indices=np.zeros(3, np.int32)), "indices must divide x"),
        (STACK | dict(indices=np.zeros(2, np.int8)), "indices must have dtype int32"),
        (STACK | dict(sizes=np.zeros(3, np.int32)), r"sizes must have shape \[2\]"),
        (dict(scale=np.ones(4, np.float32)), r"scale must have shape \[2, 4\]"),
        (dict(scale=np.ones((2, 4, 3), np.float32)), r"scale must have shape \[2, 4, 2\]"),
        (INT8_X | dict(x=OPERANDS["x"]), "x must have dtype int8 when there is an x_scale"),
        (INT8_X | dict(x_block=None), "x_scale needs a positive x_block"),
        (INT8_X | dict(x_block=2), r"x_scale must have shape \[2, 3\]"),
        (INT8_X | dict(x_scale=np.ones((2, 1), np.int32)), "x_scale must have dtype float32"),
    ],
)
def test_bad_arguments_are_reported(change, message):
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        matmul(**(OPERANDS | LAYOUT | change)).block_until_ready()


def test_vmap():
    x = np.arange(36, dtype=np.float32).reshape(3, 2, 6)
    got = jax.vmap(lambda x: matmul(**(OPERANDS | LAYOUT | dict(x=x))))(x)
    np.testing.assert_array_equal(got, x @ np.tile([[1], [2]], (3, 4)))


def test_the_widest_instruction_set_is_the_default(monkeypatch):
    monkeypatch.delenv("HIJAX_CPU_ISA", raising=False)
    assert instruction_set() == _library.available_instruction_sets()[-1]
    monkeypatch.setenv("HIJAX_CPU_ISA", "portable")
    assert instruction_set() == "portable"


@pytest.mark.parametrize(
    ("name", "problem"), [("sse", "is not an instruction set"), ("avx512", "this CPU lacks")]
)
def test_an_instruction_set_that_cannot_run_is_reported(monkeypatch, name, problem):
    monkeypatch.setattr(_library, "available_instruction_sets", lambda: ("portable", "avx2"))
    monkeypatch.setenv("HIJAX_CPU_ISA", name)
    with pytest.raises(ValueError, match=f"'{name}', which {problem}.*one of: portable, avx2"):
        instruction_set()


@pytest.mark.parametrize(
    ("isa", "change", "expected"),
    [
        ("avx2", dict(m=4096, format="nf4"), True),
        ("avx2", dict(m=4096, shape=(512, 10)), False),
        ("avx2", dict(blocks=(2, 1)), False),
        ("avx2", dict(blocks=(2, 1), m=8), True),
        ("avx2", dict(blocks=(6, 1), shape=(6, 4)), True),
        ("portable", dict(m=16), True),
        ("portable", dict(m=17), False),
        ("portable", dict(format="nf4"), False),
    ],
)
def test_what_xla_does_faster_is_declined(monkeypatch, isa, change, expected):
    monkeypatch.setattr(_matmul, "instruction_set", lambda: isa)
    assert (why_slower(**USUAL | change) is None) is expected


def test_importing_loads_nothing_and_starts_no_backend():
    # Starting a backend would fail, since there is none of this name.
    source = """
        from hijax_qarray_cpu import _library, _matmul

        assert _library._library.cache_info().currsize == 0
        assert _library.instruction_set()
    """
    run_python(source, JAX_PLATFORMS="absent")


def test_results_do_not_depend_on_the_threads():
    # Independent products run on the pool's own threads, and from several Python threads at once.
    source = """
        import hashlib, os
        from concurrent.futures import ThreadPoolExecutor

        if os.environ["ONE_CPU"] and hasattr(os, "sched_setaffinity"):
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

        import jax, numpy as np
        from hijax_qarray_cpu._matmul import matmul

        rng = np.random.default_rng(0)
        codes = rng.integers(-128, 128, (1100, 1100), np.int8)
        scale = rng.random((1, 1100), np.float32)
        xs = [rng.standard_normal((m, 1100), np.float32) for m in (1, 2, 8, 40)]
        layout = dict(shape=codes.shape, format="int8", blocks=(1100, 1), packed_axis=None)

        @jax.jit
        def products(xs, codes, scale):
            return [matmul(x, codes, scale, contract=c, **layout) for x in xs for c in (0, 1)]

        def digest(_):
            return hashlib.sha256(np.concatenate(products(xs, codes, scale))).hexdigest()

        with ThreadPoolExecutor(4) as threads:
            [only] = set(threads.map(digest, range(12)))
        print(only)
    """
    assert run_python(source, ONE_CPU="1") == run_python(source, ONE_CPU="", NPROC="8")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_helpers_fall_asleep():
    source = """
        import pathlib, time
        import numpy as np
        from hijax_qarray_cpu._matmul import matmul

        layout = dict(shape=(512, 512), format="int8", blocks=(1, 512), packed_axis=None, contract=1)
        x, codes = np.ones((1, 512), np.float32), np.ones((512, 512), np.int8)
        matmul(x, codes, x.T, **layout).block_until_ready()
        time.sleep(0.5)
        for task in pathlib.Path("/proc/self/task").iterdir():
            if "(hijax-kernels)" in (stat := (task / "stat").read_text()):
                print(stat.split()[2])
    """
    assert set(run_python(source, NPROC="4").split()) == {"S"}


def test_shard_map_result_varies_over_the_axes_of_all_operands():
    source = """
        import jax, numpy as np
        from hijax_qarray_cpu._matmul import matmul

        rng = np.random.default_rng(0)
        x = rng.integers(-9, 9, (4, 8)).astype(np.float32)
        codes = rng.integers(-9, 9, (8, 6), np.int8)
        scale = np.full((1, 1), 2, np.float32)

        def shard(x, codes, scale):
            out = matmul(
                x, codes, scale,
                shape=(8, 3), format="int8", blocks=(8, 3), packed_axis=None, contract=0,
            )
            assert jax.typeof(out).manual_axis_type.varying == {"data", "model"}
            return out

        specs = jax.P("data"), jax.P(None, "model"), jax.P()
        with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
            f = jax.shard_map(shard, in_specs=specs, out_specs=jax.P("data", "model"))
            operands = jax.device_put((x, codes, scale), specs)
            for g in (f, jax.jit(f)):
                np.testing.assert_array_equal(g(*operands), 2 * x @ codes)
    """
    run_python(source, JAX_NUM_CPU_DEVICES="4")
