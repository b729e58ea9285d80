"""Factored operations go wrong only where the dense ones do. References are NumPy's, in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import close, fused, normal, wide
from hijax_rank1 import (
    Rank1,
    approximate,
    factors,
    inner,
    logdet,
    lora,
    low_rank,
    norm,
    outer,
    recompress,
    slogdet,
    solve,
    trace,
)

half, brain, single = jnp.float16, jnp.bfloat16, jnp.float32
TOLERANCE = {half: 3e-3, brain: 2e-2, single: 1e-5}


def lopsided(left_size, right_size, dtype, shape=(6, 2, 5)):
    m, r, n = shape
    sized = lambda size, *shape: jnp.asarray(size * (1.5 + np.tanh(wide(normal(*shape)))), dtype)
    return sized(left_size, m, r), sized(right_size, r, n)


def as_lora(left, right):
    return lora(jnp.zeros((len(left), right.shape[1]), left.dtype), left, right)


@pytest.mark.parametrize("make", [low_rank, as_lora])
@pytest.mark.parametrize(
    ("dtype", "big", "small", "amount"),
    [(half, 300, 1e-3, 1000), (brain, 1e30, 1e-30, 1e20), (single, 1e30, 1e-30, 1e20)],
)
def test_factors_of_very_different_sizes(make, dtype, big, small, amount):
    f = fused(lambda w, c, x, y: (w * c, x @ w, w @ y))
    for sizes, c in ((big, small), amount), ((small, big), 1 / amount), ((small, big), amount):
        left, right = lopsided(*sizes, dtype)
        c, dense = jnp.asarray(c, dtype), wide(left) @ wide(right)
        x, y = jnp.full(6, c), jnp.full(5, c)
        expected = dense * wide(c), wide(x) @ dense, dense @ wide(y)
        for found, wanted in zip(f(make(left, right), c, x, y), expected):
            assert found.dtype == dtype
            close(found, wanted, TOLERANCE[dtype])


def test_a_scaling_in_range_touches_only_the_left_factor():
    u, v = normal(4), normal(3)
    np.testing.assert_array_equal(np.concatenate(factors(outer(u, v) * 3)), [*(u * 3), *v])


def test_small_entries_survive_beside_large_ones():
    a = outer(jnp.array([1e30, 1e-30]), jnp.ones(2))
    np.testing.assert_allclose(a @ jnp.ones(2), [2e30, 2e-30], rtol=1e-6)


def test_a_scaling_that_overflows_says_so():
    a = outer(jnp.array([70, 1, 0], half), jnp.array([1, 0.5], half)) * 1024
    assert isinstance(a, Rank1)
    np.testing.assert_array_equal(wide(a), [[np.inf, 35840], [1024, 512], [0, 0]])


@pytest.mark.parametrize("c", [65536.0, 1e-8, 1e20, 1 / 3])
def test_narrow_adapters_do_not_limit_a_wide_base(c):
    left, right = normal(4, 2, dtype=half) * 300, normal(2, 3, dtype=half) * 300
    dense = wide(normal(4, 3)) + wide(left) @ wide(right)
    close(lora(normal(4, 3), left, right) * c, dense * c, 1e-6)


@pytest.mark.parametrize(("dtype", "size"), [(half, 300), (single, 1e25)])
def test_an_untrained_adapter_adds_nothing(dtype, size):
    w = lora(
        jnp.eye(512, 4, dtype=dtype), jnp.full((512, 1), size, dtype), jnp.zeros((1, 4), dtype)
    )
    x = jnp.full(512, size, dtype)
    np.testing.assert_array_equal(fused(jnp.matmul)(x, w), x[:4])


def test_a_base_that_its_update_cancels_in_a_product():
    w = lora(jnp.full((4, 2), 1001, half), jnp.full((4, 1), -1000, half), jnp.ones((1, 2), half))
    np.testing.assert_array_equal(fused(jnp.matmul)(jnp.full(4, 100, half), w), [400, 400])


@pytest.mark.parametrize(("dtype", "big"), [(half, 300), (single, 1e30)])
def test_a_product_of_two_lopsided_matrices(dtype, big):
    first, second = lopsided(big, 1 / big, dtype), lopsided(big, 1 / big, dtype, (5, 2, 3))
    flipped = low_rank(*first).T
    dense = wide(first[0]) @ wide(first[1])
    close(flipped @ flipped.T, dense.T @ dense, TOLERANCE[dtype])
    close(
        flipped.T @ low_rank(*second), dense @ wide(second[0]) @ wide(second[1]), TOLERANCE[dtype]
    )


def difference(step, m=16, n=16):
    u, v = normal(m, 3), normal(3, n)
    moved = u + step * normal(m, 3, seed=1)
    return low_rank(moved, v) - low_rank(u, v), (wide(moved) - wide(u)) @ wide(v)


def test_a_small_difference_survives_a_narrowing_cast():
    a, dense = difference(1e-3)
    close(a.astype(brain), dense, 2**-8)
    with pytest.raises(hijax.MaterializationError):
        fused(lambda a: a.astype(brain) @ jnp.ones(16, brain))(a)


def test_a_small_difference_cancels_only_once():
    small, exact = difference(1e-3)
    for a, dense in (small, exact), (small.T, exact.T):
        close(inner(a, a), (dense**2).sum(), 1e-3)
        close(a @ a.T, dense @ dense.T, 1e-3)
        close(
            solve(1.0, a * 100, normal(16)),
            np.linalg.solve(np.eye(16) + 100 * dense, normal(16)),
            1e-3,
        )


def test_a_nan_stays_in_its_row_and_column_of_a_product():
    a, _ = difference(1e-3)
    left, right = factors(a)
    found = low_rank(left.at[2, 0].set(jnp.nan), right) @ low_rank(
        left, right.at[1, 5].set(jnp.nan)
    )
    rows, columns = np.indices((16, 16))
    np.testing.assert_array_equal(np.isnan(wide(found)), (rows == 2) | (columns == 5))


@pytest.mark.parametrize(
    "use",
    [
        lambda a, rows: a[rows],
        lambda a, rows: a[:, rows].T,
        lambda a, rows: (2 * a.T)[rows] + a[rows] * 0.5,
        lambda a, rows: (a @ a.T)[rows],
    ],
)
def test_an_infinite_cotangent_of_a_lookup_reaches_what_it_does_when_dense(use):
    left, right, rows = normal(6, 2), normal(2, 6), jnp.array([1, 2, 1])
    weights = normal(3, 6).at[0, 3].set(jnp.inf)
    loss = lambda a: jnp.sum(use(a, rows) * weights)
    lifted = hijax.lift(loss, strict=True)
    found = hijax.jit(jax.grad(lambda f: lifted(low_rank(*f))))((left, right))
    wanted = jax.grad(lambda f: loss(f[0] @ f[1]))((left, right))
    pairs = [
        *zip(found, wanted),
        (jax.grad(lifted)(low_rank(left, right)), jax.grad(loss)(left @ right)),
    ]
    for got, want in pairs:
        np.testing.assert_array_equal(np.isfinite(got), finite := np.isfinite(want))
        np.testing.assert_allclose(got[finite], want[finite], rtol=1e-4, atol=1e-5)


def test_a_lookup_of_a_finite_tangent_is_finite():
    tangent = jnp.ones((4, 3)).at[0].set(jnp.inf)
    found = jax.jvp(
        lambda a: hijax.materialize(a[jnp.array([1, 2])]),
        (outer(normal(4), normal(3)),),
        (tangent,),
    )
    np.testing.assert_array_equal(found[1], np.ones((2, 3)))


SIZES = {
    single: [(1, 1), (1e16, 1e16), (1e-17, 1e-17), (1e30, 1e-30), (1e-5, 1e30)],
    half: [(1, 1), (30, 30), (0.02, 0.02), (1e3, 1e-3)],
}


@pytest.mark.parametrize("dtype", SIZES)
def test_norms_at_any_scale(dtype):
    f = hijax.jit(jax.value_and_grad(lambda a: norm(a)))
    for sizes in SIZES[dtype]:
        left, right = lopsided(*sizes, dtype)
        dense = wide(left) @ wide(right)
        size, gradient = f(low_rank(left, right))
        close(size, np.linalg.norm(dense), TOLERANCE[dtype])
        close(gradient, dense / np.linalg.norm(dense), TOLERANCE[dtype])


def test_terms_of_opposite_imbalance():
    left, right = (
        normal(5, 2) * jnp.array([[1e25, 1e-25]]),
        normal(2, 5) * jnp.array([[1e-25], [1e25]]),
    )
    a, dense = low_rank(left, right), wide(left) @ wide(right)
    close(norm(a), np.linalg.norm(dense))
    close(trace(a), np.trace(dense))
    close(recompress(a, 2), dense)
    close(logdet(9.0, a), np.linalg.slogdet(9 * np.eye(5) + dense)[1])


def truncated(x, rank):
    u, s, vt = np.linalg.svd(x, full_matrices=False)
    return (u[:, :rank] * s[:rank]) @ vt[:rank]


@pytest.mark.parametrize("opened", [lambda a: a, hijax.materialize], ids=["factored", "dense"])
@pytest.mark.parametrize("dtype", SIZES)
def test_truncations_at_any_scale(dtype, opened):
    direction = normal(6, 5, seed=3, dtype=dtype)
    cut = lambda a: hijax.materialize(approximate(a, 1))
    f = hijax.jit(lambda a: jax.jvp(cut, (opened(a),), (direction,)))
    for left_size, right_size in [*SIZES[dtype], (1e19, 5e18) if dtype == single else (100, 100)]:
        left, right = normal(6, 2, dtype=dtype) * left_size, normal(2, 5, dtype=dtype) * right_size
        dense = wide(left) @ wide(right)
        step = 1e-6 * np.abs(dense).max()
        ahead, behind = (truncated(dense + h * wide(direction), 1) for h in (step, -step))
        value, tangent = f(low_rank(left, right))
        close(value, truncated(dense, 1), TOLERANCE[dtype])
        close(tangent, (ahead - behind) / (2 * step), 3 * TOLERANCE[dtype])


@hijax.jit
def solved(d, a, b):
    gradient = jax.grad(lambda d, a: slogdet(d, a)[1] + solve(d, a, b) @ b, (0, 1))(d, a)
    return solve(d, a, b), slogdet(d, a), gradient


def check_system(d, left, right, b, rtol):
    m = np.diag(wide(d)) + wide(left) @ wide(right)
    x, (sign, size), (by_d, by_a) = solved(d, low_rank(left, right), b)
    inverse, wanted = np.linalg.inv(m), np.linalg.slogdet(m)
    gradient = inverse.T - np.outer(inverse.T @ wide(b), inverse @ wide(b))
    close(x, inverse @ wide(b), rtol)
    assert float(sign) == float(wanted.sign)
    np.testing.assert_allclose(wide(size), wanted.logabsdet, rtol=rtol, atol=rtol)
    close(by_a, gradient, 10 * rtol)
    np.testing.assert_allclose(
        wide(by_d), np.diag(gradient), atol=10 * rtol * np.abs(gradient).max()
    )


@pytest.mark.parametrize("dtype", SIZES)
def test_systems_at_any_scale(dtype):
    for left_size, right_size in SIZES[dtype]:
        left, right = normal(6, 2, dtype=dtype) * left_size, normal(2, 6, dtype=dtype) * right_size
        size = left_size * right_size
        d, b = (8 + normal(6, dtype=dtype)) * size, normal(6, seed=1, dtype=dtype) * size**0.5
        check_system(d, left, right, b, TOLERANCE[dtype])


@pytest.mark.parametrize(("n", "rank"), [(6, 2), (3, 4)])
def test_well_conditioned_systems_with_small_and_zero_diagonal_entries(n, rank):
    rng, checked = np.random.default_rng(0), 0
    for _ in range(100):
        d = rng.choice([-1, 1], n) * rng.uniform(0.5, 2, n)
        d[rng.integers(n, size=rank)] *= rng.choice([0, 1e-30, 1e-8, 1e-4, 1e-2], rank)
        parts = d, rng.normal(size=(n, rank)), rng.normal(size=(rank, n)), rng.normal(size=n)
        d, left, right, b = (jnp.asarray(x, single) for x in parts)
        if (condition := np.linalg.cond(np.diag(wide(d)) + wide(left) @ wide(right))) < 100:
            check_system(d, left, right, b, 5e-7 * condition)
            checked += 1
    assert checked > 30


def test_a_singular_system():
    a = outer(jnp.ones(3), jnp.ones(3))
    np.testing.assert_array_equal(slogdet(jnp.array([0.0, 0, 1]), a), [0, -np.inf])
    assert not jnp.isfinite(solve(jnp.array([0.0, 0, 1]), a, jnp.arange(3.0))).all()
