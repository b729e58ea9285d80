"""Steps round into the weight that is there, and so neither drift nor lose its calibration."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from qarray_examples import COLUMNS, FROM_CODES, ROWS

import hijax
from helpers import host_normal as normal
from hijax_qarray import QuantizedOptimizer, Transformed, from_codes, quantize, quantize_like

MADE = {
    "int4": lambda w: quantize(w, "int4", group_size=32),
    "q4_0": lambda w: quantize(
        w, "int4", group_size=32, scale_dtype="float16", calibration="signed"
    ),
    "mse": lambda w: quantize(w, "int3", group_size=16, calibration="mse", symmetric=False),
    "bfloat16": lambda w: quantize(jnp.asarray(w, jnp.bfloat16), "uint8", scale_dtype="bfloat16"),
    "nvfp4": lambda w: quantize(w, "nvfp4"),
    "transformed": lambda w: Transformed(
        MADE["int4"](w), np.int8(normal(COLUMNS) * 6), np.True_, "oi", -1, 16
    ),
}
KINDS = [*MADE, "two_levels", "packed_zero_points", "flat_scales", "mxfp4"]
FEW = ["int4", "q4_0", "two_levels", "transformed"]
SLOPE = normal(ROWS, COLUMNS, seed=3)
step = hijax.jit(hijax.apply_tangent)


@functools.cache
def example(kind):
    q = MADE[kind](normal(ROWS, COLUMNS)) if kind in MADE else FROM_CODES[kind]()[0]
    return q, dense(q), np.float32(dense(q).std())


def dense(q):
    return np.asarray(hijax.materialize(q), np.float64)


def bits(q):
    return [np.asarray(x).tobytes() for x in jax.tree.leaves(hijax.to_arrays(q))]


def distance(a, b):
    return np.linalg.norm(a - b)


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_of_any_size(kind):
    q, before, size = example(kind)
    assert bits(step(q, SLOPE, np.float32(0))) == bits(q)

    tiny, now = size * np.float32(1e-6), q
    for _ in range(100):
        now = step(now, SLOPE, tiny)
    assert distance(dense(now), before) <= 200 * tiny * np.linalg.norm(SLOPE)

    for rate in size * np.float32([0.01, 0.1, 0.3, 1]):
        target = before + rate * SLOPE
        assert distance(dense(step(q, SLOPE, rate)), target) <= distance(before, target)

    # A weight that grows or shrinks gets new scales, about as good as those of a new array.
    for factor in 0.01, 30:
        target = np.float32(factor * size * SLOPE)
        found = dense(step(q, np.float32(target - before), np.float32(1)))
        assert distance(found, target) < (
            0.5 if kind == "packed_zero_points" else 0.2
        ) * np.linalg.norm(target)


@pytest.mark.parametrize("kind", [*FEW, "nvfp4"])
def test_random_rounding_has_no_bias_and_a_tiny_step_adds_little_noise(kind):
    q, before, size = example(kind)
    draw = lambda rate, n: dense(step(q, SLOPE, rate * size, key=jax.random.key(n)))
    assert bits(step(q, SLOPE, np.float32(0), key=jax.random.key(0))) == bits(q)
    assert distance(draw(1e-6, 0), before) < 0.01 * np.linalg.norm(before)
    for rate in 0.05, 1.0:
        errors = np.stack([draw(rate, n) for n in range(100)]) - (before + rate * size * SLOPE)
        # Without bias, the mean of 100 errors is a tenth as large as one is.
        assert np.sqrt(np.mean(errors.mean(0) ** 2) / np.mean(errors**2)) < 0.108


def test_a_value_at_the_end_of_its_grid_moves_outward_without_bias():
    q = quantize(np.tile(np.float32([7.499, 3, -2, 1]), (40_000, 1)), "int4")
    slope = np.broadcast_to(np.float32([0.25, 0.5, 0, 0]), q.shape)
    found = dense(hijax.apply_tangent(q, slope, key=jax.random.key(0)))
    np.testing.assert_allclose(found.mean(0), [7.25, 3.5, -2, 1], atol=0.01)


@pytest.mark.promotes
@pytest.mark.parametrize("kind", [*FEW, "bfloat16"])
def test_masters_add_up_small_steps_and_yield_to_edits(kind):
    q, before, size = example(kind)
    optimizer = QuantizedOptimizer(optax.sgd(0.01 * size))
    advance = hijax.jit(optimizer.step)
    now, state = advance(0 * SLOPE, optimizer.init(q), q)
    assert bits(now) == bits(q)
    for _ in range(60):
        now, state = advance(SLOPE, state, now)
    target = before - 0.6 * size * SLOPE
    np.testing.assert_allclose(state.master[0], target, atol=1e-4 * size)
    assert distance(dense(now), target) < 0.15 * np.linalg.norm(target)

    pruned = np.where(np.arange(ROWS)[:, None] < 2, 0, dense(now))
    for edit in pruned, dense(now) / 2, normal(ROWS, COLUMNS, seed=4) * size / 100:
        edited = quantize_like(jnp.asarray(edit, q.dtype), now)
        found, after = advance(0 * SLOPE, state, edited)
        assert distance(dense(found), dense(edited)) <= 1e-5 * np.linalg.norm(edit)
        if edit is pruned:  # The other rows keep what they have added up.
            np.testing.assert_array_equal(after.master[0][2:], state.master[0][2:])


def test_a_constant_weight_that_was_halved_stays_so():
    optimizer, ones = QuantizedOptimizer(optax.sgd(1e-6)), jnp.ones((2, 32))
    found, _ = optimizer.step(ones, optimizer.init(quantize(ones)), quantize(ones / 2))
    np.testing.assert_allclose(dense(found), 0.5, atol=1e-5)


def test_a_weight_of_zeros_starts_to_move():
    found = hijax.apply_tangent(quantize(np.zeros_like(SLOPE), "int4", group_size=32), SLOPE, 1e-9)
    assert distance(dense(found) * 1e9, SLOPE) < 0.1 * np.linalg.norm(SLOPE)


def test_what_is_not_finite_stays_in_its_group():
    q = quantize(np.float32([[1, 2], [np.nan, 1], [3, 4]]))
    assert bits(hijax.apply_tangent(q, jnp.ones((3, 2)), 0.0)) == bits(q)
    found = hijax.apply_tangent(q, np.float32([[np.inf, 0], [1, 1], [0, 0]]))
    np.testing.assert_array_equal(np.isnan(dense(found)), [[1, 1], [1, 1], [0, 0]])
    np.testing.assert_allclose(dense(quantize_like(jnp.ones((3, 2)), found)), 1, atol=0.02)


def test_a_sharded_step_is_the_same(hijax_mesh):
    q, _, size = example("int4")
    placed, slope = hijax.device_put((q, SLOPE), jax.P("i"))
    optimizer = QuantizedOptimizer(optax.sgd(-size))
    found, _ = hijax.jit(optimizer.step)(slope, optimizer.init(placed), placed)
    assert jax.typeof(found) == jax.typeof(placed)
    np.testing.assert_allclose(dense(found), dense(step(q, SLOPE, size)), atol=1e-5)
    assert jax.typeof(step(placed, slope, key=jax.random.key(0))) == jax.typeof(placed)


@pytest.mark.parametrize(
    ("shape", "options", "axes"),
    [
        ((8, 8), {"axis": 0, "group_size": 4}, (0,)),
        ((2, 8, 8), {}, (2,)),
        ((2, 8, 8), {"axis": (0, 1)}, (0, 1)),
        ((8, 8), {"axis": None}, None),
        ((2, 8, 8), {"axis": (1, 2), "group_size": 4}, None),
    ],
)
def test_the_input_axes(shape, options, axes):
    assert jax.eval_shape(lambda: quantize(jnp.zeros(shape), **options)).input_axes == axes


def test_a_step_of_zero_keeps_a_grid_although_a_finer_one_is_exact_too():
    # The levels are 4, 2, -1 and 1. Under two thirds of the scale they would be 6, 3, -1.5 and 1.5.
    codes = np.tile(np.uint8([6, 4, 10, 2]), (256, 2))
    q = from_codes(codes, np.exp(normal(256, 2)), format="fp4", blocks=(4,))
    assert bits(step(q, normal(256, 8), np.float32(0))) == bits(q)
