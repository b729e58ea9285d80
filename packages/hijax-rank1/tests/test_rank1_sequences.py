"""Many sums, many steps, and gradients that cancel. References are NumPy's, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from helpers import wide
from hijax_rank1 import factors, logdet, lora, low_rank, outer

pytestmark = pytest.mark.slow


def drawn(seed, *shape):
    return jnp.float32(np.random.default_rng(seed).normal(size=shape))


def error(found, wanted):
    return np.linalg.norm(wide(hijax.materialize(found)) - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize("shape", [(7, 5), (5, 7)])
def test_a_rank_never_outgrows_the_matrix(shape):
    def orthogonalize(x):
        for _ in range(5):
            x = 1.5 * x - 0.5 * x @ x.T @ x
        return x

    left, right = drawn(0, shape[0], 2) / 4, drawn(1, 2, shape[1]) / 4
    found = hijax.jit(hijax.lift(orthogonalize, strict=True))(low_rank(left, right))
    assert found.rank == 5
    assert error(found, orthogonalize(wide(left) @ wide(right))) < 1e-5


def test_repeated_inverses_do_not_outgrow_it_either():
    def invert(a):
        a += 3 * jnp.eye(4)
        for _ in range(4):
            a = jnp.linalg.inv(a)
        return a

    a = outer(drawn(2, 4), drawn(3, 4))
    found = hijax.jit(hijax.lift(invert, strict=True))(a)
    assert hijax.nbytes(found) <= 4 * (4 + 16 + 16)
    assert error(found, wide(hijax.materialize(a)) + 3 * np.eye(4)) < 1e-5


def test_a_sum_of_full_rank_keeps_an_infinity_in_its_line():
    a = low_rank(drawn(4, 3, 2).at[0, 0].set(jnp.inf), drawn(5, 2, 3).at[1, 2].set(jnp.inf))
    dense = hijax.materialize(a)
    assert_array_equal(np.isfinite(hijax.materialize(a + a)), np.isfinite(dense))


def test_a_sum_of_full_rank_keeps_its_sharding(hijax_mesh):
    left, right = drawn(6, 8, 5), drawn(7, 5, 8)
    for spec in jax.P("i"), jax.P(None, "i"):
        a = hijax.device_put(low_rank(left, right), spec)
        total = a + a
        assert (total.rank, jax.typeof(total).sharding) == (8, jax.typeof(a).sharding)
        assert error(total, 2 * wide(left) @ wide(right)) < 1e-6


def test_a_product_has_the_lower_rank():
    thin, thick = outer(drawn(8, 6), drawn(9, 6)), low_rank(drawn(10, 6, 3), drawn(11, 3, 6))
    first, second = (wide(hijax.materialize(x)) for x in (thin, thick))
    for found, wanted in (thin @ thick, first @ second), (thick @ thin, second @ first):
        assert found.rank == 1 and error(found, wanted) < 1e-6


def nearest(matrix, rank):
    u, s, vt = np.linalg.svd(matrix)
    return (u[:, :rank] * s[:rank]) @ vt[:rank]


def test_a_step_lands_by_the_nearest_matrix_of_its_rank():
    a, tangent = low_rank(1e6 * drawn(12, 9, 2), 1e-6 * drawn(13, 2, 7)), drawn(14, 9, 7)
    dense = wide(hijax.materialize(a))
    for step, tolerance in (1e-3, 1e-6), (0.1, 1e-5):
        moved = hijax.apply_tangent(a, tangent, step)
        assert jax.typeof(moved) == jax.typeof(a)
        assert error(moved, nearest(dense + step * wide(tangent), 2)) < tolerance
    target = dense + wide(tangent)
    assert error(hijax.apply_tangent(a, tangent), target) < 1.02 * error(nearest(target, 2), target)
    for old, new in zip(factors(a), factors(hijax.apply_tangent(a, tangent, 0.0))):
        assert_array_equal(old, new)


@pytest.mark.parametrize("zeros", [(0, 0), (0, 1), (1, 0)])
def test_a_step_leaves_zero(zeros):
    a = low_rank(zeros[0] * drawn(15, 6, 2), zeros[1] * drawn(16, 2, 5))
    target = (drawn(17, 6, 2).at[:2].set(0)) @ drawn(18, 2, 5).at[:, :2].set(0)
    assert error(hijax.apply_tangent(a, target), wide(target)) < 1e-5


def test_gradient_descent_on_the_matrix_itself():
    target = jnp.outer(drawn(19, 6), drawn(20, 5))
    loss = hijax.lift(lambda a: jnp.sum((a - target) ** 2))
    step = lambda _, a: hijax.apply_tangent(a, jax.grad(loss)(a), -0.2)
    trained = hijax.fori_loop(0, 60, step, outer(jnp.ones(6), jnp.ones(5)))
    assert error(trained, wide(target)) < 1e-5


@pytest.mark.promotes
def test_the_gradient_of_a_log_determinant_is_accurate_at_a_large_condition_number():
    u, v, noise = drawn(21, 300, 3), 1 + drawn(22, 300) / 8, 1e-4

    def likelihood(k, y):
        c = v[:, None] * (2 * k) * v + noise * jnp.eye(300)
        return -0.5 * (y @ jnp.linalg.solve(c, y) + jnp.linalg.slogdet(c)[1])

    def gradients(u):
        direct = lambda u: logdet(noise, low_rank(u, u.T))
        twice = lambda u: (lambda k: logdet(noise, k) + logdet(2 * noise, k))(low_rank(u, u.T))
        lifted = lambda u: hijax.lift(likelihood)(low_rank(u, u.T), jnp.zeros(300))
        return [jax.grad(f)(u) for f in (direct, twice, lifted)]

    by_factor = lambda w, s: 2 * np.linalg.solve(w @ w.T + s * np.eye(300), w)
    scale = 2**0.5 * wide(v)[:, None]
    wanted = (
        by_factor(wide(u), noise),
        by_factor(wide(u), noise) + by_factor(wide(u), 2 * noise),
        -0.5 * scale * by_factor(scale * wide(u), noise),
    )
    errors = list(map(error, hijax.jit(gradients)(u), wanted))
    assert_allclose(errors, 0, atol=1e-3)


@pytest.mark.promotes
def test_that_gradient_is_accurate_for_a_stack_and_builds_no_matrix():
    u, weights, noise = drawn(23, 3, 100, 3), jnp.array([1.0, 0, -3]), 1e-4
    v = u.mT + drawn(24, 3, 3, 100) / 4
    loss = lambda k: weights @ logdet(noise, k)

    def gradients(u, v):
        from_the_left = u.mT @ jax.grad(loss)(low_rank(u, v))
        return *jax.grad(lambda u, v: loss(low_rank(u, v)), (0, 1))(u, v), from_the_left

    found = hijax.jit(hijax.lift(gradients, strict=True))(u, v)
    inverses = np.linalg.inv(wide(u) @ wide(v) + noise * np.eye(100))
    by_matrix = wide(weights)[:, None, None] * inverses.mT
    wanted = by_matrix @ wide(v).mT, wide(u).mT @ by_matrix, wide(u).mT @ by_matrix
    assert_allclose(list(map(error, found, wanted)), 0, atol=1e-3)


@pytest.mark.promotes
@pytest.mark.parametrize("kind", ["low rank", "shifted", "lora on sparse"])
def test_an_optimizer_lowers_the_loss_and_keeps_the_type(kind):
    optax, sparse = pytest.importorskip("optax"), pytest.importorskip("hijax_sparse").sparse
    left, right = drawn(23, 5, 2), drawn(24, 2, 5)
    start = {
        "low rank": lambda: low_rank(left, right),
        "shifted": lambda: hijax.lift(lambda a: a + jnp.eye(5))(low_rank(left, right)),
        "lora on sparse": lambda: lora(sparse(np.eye(5, dtype="float32")), left, right),
    }[kind]()
    optimizer, loss = (
        hijax.Optimizer(optax.adam(0.05)),
        hijax.lift(lambda a: jnp.sum((a @ left) ** 2)),
    )
    step = lambda _, carry: optimizer.step(jax.grad(loss)(carry[0]), carry[1], carry[0])
    trained, _ = hijax.fori_loop(0, 100, step, (start, optimizer.init(start)))
    assert jax.typeof(trained) == jax.typeof(start)
    assert loss(trained) < 0.01 * loss(start)
