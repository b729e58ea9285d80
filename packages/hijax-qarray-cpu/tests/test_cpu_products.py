"""The product against NumPy in float64, on every instruction set that the machine can run."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hijax_qarray_cpu._library import INSTRUCTION_SETS, available_instruction_sets
from hijax_qarray_cpu._matmul import matmul

# Every byte of every entry matters, so a lookup that drops one is noticed.
TABLE = np.random.default_rng(0).uniform(-1, 1, 16).astype(np.float32)
STORAGE = [("int8", None), ("int4", 0), ("int4", 1), ("nf4", 0), ("nf4", 1)]
# The formats of usual weights, each with the axis along which it shares scales.
USUAL = list(itertools.product(["int8", "int4", "nf4"], [0, 1]))
WHOLE = 10**9


@pytest.fixture(autouse=True, params=INSTRUCTION_SETS)
def isa(request, monkeypatch):
    if request.param not in available_instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    monkeypatch.setenv("HIJAX_CPU_ISA", request.param)


@dataclasses.dataclass
class Weight:
    """A quantized weight before packing, with one integer for each element."""

    format: str
    packed_axis: int | None
    blocks: tuple[int, int]
    integers: np.ndarray
    scale: np.ndarray

    def codes(self):
        if self.format == "int8":
            return self.integers.astype(np.int8)
        nibbles = np.moveaxis(self.integers & 15, self.packed_axis, 0)
        if len(nibbles) % 2:
            nibbles = np.concatenate([nibbles, np.full_like(nibbles[:1], 11)])
        return np.moveaxis(nibbles[::2] + 16 * nibbles[1::2], 0, self.packed_axis).astype(np.uint8)

    def dense(self):
        """Returns the weight, and the magnitude of each element."""
        values = TABLE[self.integers] if self.format == "nf4" else self.integers
        rows, cols = (np.arange(n) // b for n, b in zip(values.shape, self.blocks))
        scale = self.scale.astype(np.float64)[rows][:, cols]
        scale, zero = np.moveaxis(scale, 2, 0) if scale.ndim == 3 else (scale, 0)
        return (values - zero) * scale, abs((values - zero) * scale)

    def product(self, contract, **options):
        return functools.partial(
            matmul,
            shape=self.integers.shape,
            format=self.format,
            blocks=self.blocks,
            packed_axis=self.packed_axis,
            contract=contract,
            table=TABLE if self.format == "nf4" else None,
            **options,
        )


def random_weight(rng, format, packed_axis, shape, blocks, symmetric=True):
    low, high = {"int8": (-128, 128), "int4": (-8, 8), "nf4": (0, 16)}[format]
    scale = rng.uniform(0.5, 2, [-(-n // b) for n, b in zip(shape, blocks)])
    scale *= rng.choice([-1, 1], scale.shape)
    if not symmetric:
        scale = np.stack([scale, rng.uniform(-4, 4, scale.shape)], axis=-1)
    integers = rng.integers(low, high, shape)
    return Weight(format, packed_axis, blocks, integers, scale.astype(np.float32))


def usual_weight(rng, format, axis, k, n, group=32, symmetric=True):
    shape, blocks = ((k, n), (group, 1)) if axis == 0 else ((n, k), (1, group))
    return random_weight(rng, format, axis, shape, blocks, symmetric)


def random_x(rng, m, w, contract, dtype=np.float32):
    return rng.standard_normal((m, w.integers.shape[contract])).astype(dtype)


def check(*cases):
    """Checks (weight, contract, x) or (weight, contract, x, x_scale, x_block), compiling once."""

    def run(operands):
        return [
            w.product(contract, x_scale=x_scale, x_block=rest[-1] if x_scale is not None else None)(
                x, codes, scale
            )
            for (w, contract, *rest), (x, codes, scale, x_scale) in zip(cases, operands)
        ]

    operands = [(x, w.codes(), w.scale, rest[0] if rest else None) for w, _, x, *rest in cases]
    for (w, contract, x, *rest), got in zip(cases, jax.jit(run)(operands)):
        label = f"{x.dtype}{x.shape} {w.integers.shape} {w.blocks} {w.scale.shape} {contract=}"
        x = x.astype(np.float64)
        if rest:
            x = x * rest[0][:, np.arange(x.shape[1]) // rest[1]]
        dense, size = (a.T if contract else a for a in w.dense())
        want, got = x @ dense, np.asarray(got)
        assert (got.dtype, got.shape) == (np.float32, want.shape), label
        np.testing.assert_array_equal(np.isnan(got), np.isnan(want), label)
        assert not np.any(abs(got - want) > 2e-6 * (abs(x) @ size)), label


@pytest.mark.parametrize("contract", [0, 1])
@pytest.mark.parametrize(("format", "packed_axis"), STORAGE)
def test_any_blocks(format, packed_axis, contract):
    rng = np.random.default_rng(1)
    blocks = [(1, 1), (3, 5), (32, 32), (WHOLE, WHOLE), (64, WHOLE)]
    for size in (2, 10, 16, 32, 33, 96, WHOLE):
        blocks += [(size, 1), (1, size)]
    cases = []
    for block, symmetric in itertools.product(blocks, [True, False]):
        w = random_weight(rng, format, packed_axis, (141, 299), block, symmetric)
        cases += [(w, contract, random_x(rng, m, w, contract)) for m in (2, 7)]
    check(*cases)


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_every_tail(format, axis):
    rng = np.random.default_rng(2)
    cases = []
    for size in range(1, 67):
        w = usual_weight(rng, format, axis, 64 + size, 131 - size, symmetric=size % 3 > 0)
        cases += [(w, axis, random_x(rng, m, w, axis)) for m in (1, size)]
        cases.append((w, 1 - axis, random_x(rng, 1 + size % 9, w, 1 - axis)))
    check(*cases)


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_every_small_batch(format, axis):
    rng = np.random.default_rng(9)
    cases = []
    for group, symmetric in itertools.product([8, 32, 96, WHOLE], [True, False]):
        w = usual_weight(rng, format, axis, 203, 197, group, symmetric)
        cases += [(w, axis, random_x(rng, m, w, axis)) for m in range(1, 18)]
    check(*cases)


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_products_that_are_divided_into_many_tasks(format, axis):
    rng = np.random.default_rng(3)
    sizes = [(1, 1100, 700), (8, 2100, 200), (2, 70, 4200), (3, 12000, 9), (531, 2200, 21)]
    sizes += [(1, 40000, 5), (40, 300, 300)]
    cases = []
    for (m, k, n), group in zip(sizes, itertools.cycle([96, WHOLE, 32])):
        w = usual_weight(rng, format, axis, k, n, group)
        cases += [(w, c, random_x(rng, m, w, c)) for c in (0, 1)]
    check(*cases)


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_empty_and_tiny(format, axis):
    rng = np.random.default_rng(4)
    cases = []
    for m, k, n in itertools.product([0, 1, 5], repeat=3):
        w = usual_weight(rng, format, axis, k, n)
        cases.append((w, axis, random_x(rng, m, w, axis)))
    check(*cases)


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_bfloat16(format, axis):
    rng = np.random.default_rng(5)
    w = usual_weight(rng, format, axis, 133, 70)
    check(*((w, c, random_x(rng, m, w, c, jnp.bfloat16)) for m in (1, 7, 20) for c in (0, 1)))


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_nan_reaches_exactly_the_results_that_depend_on_it(format, axis):
    rng = np.random.default_rng(6)
    w = usual_weight(rng, format, axis, 133, 133)
    w.scale[1, 2] = w.scale[-1, -1] = np.nan
    cases = []
    for m, contract in itertools.product([1, 2, 7, 20], [0, 1]):
        x = random_x(rng, m, w, contract)
        x[0, 5] = np.nan
        cases += [(w, contract, x), (w, contract, np.zeros_like(x))]
    check(*cases)


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_very_large_and_very_small_activations(format, axis):
    rng = np.random.default_rng(7)
    w = usual_weight(rng, format, axis, 128, 64)
    sizes = itertools.product([1, 7], np.float32([1e-32, 1e33]))
    check(*((w, axis, random_x(rng, m, w, axis) * size) for m, size in sizes))


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_a_large_activation_that_meets_a_zero_weight_costs_no_accuracy(format, axis):
    rng = np.random.default_rng(11)
    w = usual_weight(rng, format, axis, 128, 128, symmetric=False)
    codes = np.take(w.integers, [5], axis)
    np.moveaxis(w.scale, axis, 0)[0, :, 1] = (TABLE[codes] if format == "nf4" else codes).ravel()
    cases = []
    for m, large in itertools.product([1, 3, 16], [1e9, np.inf]):
        x = random_x(rng, m, w, axis)
        x[:, 5] = large
        cases.append((w, axis, x))
    with np.errstate(invalid="ignore"):
        check(*cases)


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_decoding_is_exact(format, axis):
    w = usual_weight(np.random.default_rng(8), format, axis, 64, 64)
    w.scale[:] = 1
    dense = w.dense()[0].T if axis else w.dense()[0]
    for m in (1, 7, 64):
        got = w.product(axis)(np.eye(m, 64, dtype=np.float32), w.codes(), w.scale)
        np.testing.assert_array_equal(got, dense[:m])


@pytest.mark.parametrize(("format", "axis"), USUAL)
def test_int8_activations(format, axis):
    rng = np.random.default_rng(9)
    sizes = [(1, 128, 64), (3, 301, 135), (8, 4500, 70), (20, 100, 33), (2, 7, 3), (2, 0, 3)]
    cases = []
    for (m, k, n), group, x_block in itertools.product(sizes, [32, 96, 20, WHOLE], [32, WHOLE]):
        w = usual_weight(rng, format, axis, k, n, group)
        x = rng.integers(-128, 128, (m, k), np.int8)
        x_scale = rng.uniform(0.5, 2, (m, -(-k // x_block))).astype(np.float32)
        cases.append((w, axis, x, x_scale, x_block))
    w = usual_weight(rng, format, axis, 128, 64)
    w.scale[1, 2] = np.nan
    check(*cases, (w, axis, np.zeros((1, 128), np.int8), np.ones((1, 4), np.float32), 32))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("format", "limit"), [("int8", 128), ("int4", 8)])
def test_int8_activations_do_not_saturate(format, limit, axis):
    w = usual_weight(np.random.default_rng(10), format, axis, 256, 64)
    w.scale[:] = 1
    product = w.product(axis, x_scale=np.ones((1, 8), np.float32), x_block=32)
    for code, value in itertools.product([-limit, limit - 1], [-128, 127]):
        w.integers[:] = code
        got = product(np.full((1, 256), value, np.int8), w.codes(), w.scale)
        np.testing.assert_array_equal(got, 256 * code * value)
