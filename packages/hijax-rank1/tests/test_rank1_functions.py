"""JAX's own functions on structured matrices, under strict `lift`, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.stats

import hijax
import hijax_rank1 as lr
from helpers import close, fused, normal, wide

pytestmark = pytest.mark.slow

N = 6

# Each is written once, for `xp` either jax.numpy or NumPy.
ON_ANY = {
    "trace and diagonal": lambda xp, a, v: (
        xp.trace(a),
        xp.diag(a),
        a.diagonal(),
        a.trace(),
        xp.linalg.trace(a),
    ),
    "norms": lambda xp, a, v: (
        xp.linalg.norm(a),
        xp.linalg.norm(a, "fro"),
        xp.linalg.matrix_norm(a),
    ),
    "sums": lambda xp, a, v: (a.sum(), a.sum(0), a.mean(1, keepdims=True)),
    "scalings": lambda xp, a, v: (xp.trace(v[:, None] * a / (2 + v**2)), xp.linalg.norm(a * v)),
    "products": lambda xp, a, v: (v @ a.T, a[1:4, 1:4] @ v[:3], xp.tensordot(a, a.T)),
}
ON_SHIFTED = {
    "solve": lambda xp, c, v: (xp.linalg.solve(c, v), xp.linalg.solve(c.T, xp.outer(v, v))),
    "determinants": lambda xp, c, v: (*xp.linalg.slogdet(v[0] * c), xp.linalg.det(c)),
    "inverse": lambda xp, c, v: (xp.linalg.inv(c) @ v, xp.diag(xp.linalg.inv(c))),
}
SHIFTS = {
    "none": lambda xp, k, v: k,
    "identity": lambda xp, k, v: k + (4 + v[0] ** 2) * xp.eye(N),
    "diagonal": lambda xp, k, v: xp.diag(4 + v**2) - k,
}


@pytest.mark.parametrize(
    ("shift", "name"),
    [(shift, name) for shift in ("none", "diagonal") for name in ON_ANY]
    + [("identity", name) for name in ON_SHIFTED],
)
@pytest.mark.promotes
def test_values_and_gradients_need_no_dense_matrix(shift, name):
    def f(xp, k, v):
        return (ON_ANY | ON_SHIFTED)[name](xp, SHIFTS[shift](xp, k, v), v)

    def loss(left, right, v):
        results = hijax.lift(lambda k, v: f(jnp, k, v), strict=True)(lr.low_rank(left, right), v)
        return sum(jnp.sin(x / 100).sum() for x in results), results

    args = normal(N, 2), normal(2, N), normal(N)
    gradients, results = hijax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*args)

    def exact(step):
        left, right, v = (wide(x) + step * wide(normal(*x.shape, seed=1)) for x in args)
        return f(np, left @ right, v)

    for found, wanted in zip(results, exact(0), strict=True):
        close(found, wanted)
    ahead, behind = (sum(np.sin(x / 100).sum() for x in exact(step)) for step in (1e-6, -1e-6))
    slope = sum(np.vdot(g, normal(*g.shape, seed=1)) for g in gradients)
    close(slope, (ahead - behind) / 2e-6, 1e-3)


def test_batches():
    a, v, b = lr.low_rank(normal(3, N, 2), normal(3, 2, N)), normal(3, N), normal(3, N, 2)

    def f(xp, a, v, b):
        c = a * v[:, None, :] + (5 * xp.eye(N))[None]
        sizes = xp.linalg.norm(a), xp.linalg.norm(c, axis=(-2, -1)), a.sum((0, 2))
        return *sizes, xp.linalg.trace(c), xp.linalg.solve(c, b), xp.linalg.slogdet(c)[1]

    found = fused(lambda *args: f(jnp, *args))(a, v, b)
    jax.tree.map(close, found, f(np, wide(a), wide(v), wide(b)))


def test_the_norm_of_a_diagonal_that_the_factors_cancel():
    u = jnp.eye(N, 2) + 1e-3 * normal(N, 2)
    d = -jnp.eye(N, 2).sum(1)
    found = fused(lambda k, d: jnp.linalg.norm(k + jnp.diag(d)))(lr.low_rank(u, u.T), d)
    close(found, np.linalg.norm(wide(u) @ wide(u).T + np.diag(d)), 1e-4)


def test_this_packages_functions_work_inside_lift():
    a, v = lr.low_rank(normal(N, 2), normal(2, N)), normal(N)
    f = lambda a: (lr.norm(a.T), lr.matmul_r1(v, a), lr.solve(4.0, a, v), lr.factors(a)[0])
    dense = wide(a)
    wanted = (
        np.linalg.norm(dense),
        wide(v) @ dense,
        np.linalg.solve(dense + 4 * np.eye(N), v),
        a.left,
    )
    jax.tree.map(close, fused(f)(a), wanted)


@pytest.mark.parametrize(
    "f", [lambda a: a * jnp.arange(6.0), lambda a: a + 2 * jnp.eye(N), lambda a: jnp.split(a, 2)[0]]
)
@pytest.mark.promotes
def test_results_stay_factored(f):
    a = lr.low_rank(normal(N, 2), normal(2, N))
    kept = hijax.lift(f)(a)
    assert not isinstance(kept, jax.Array)
    close(kept, f(wide(a)))


def test_a_shifted_matrix_is_stored(tmp_path):
    c = hijax.lift(lambda k: k + jnp.eye(N), strict=True)(lr.outer(normal(N), normal(N)))
    hijax.save(tmp_path / "c.safetensors", c)
    loaded = hijax.load(tmp_path / "c.safetensors")
    assert str(jax.typeof(loaded)) == "diag+lr[6,6]{rank=1}"
    close(fused(jnp.linalg.solve)(loaded, normal(N)), np.linalg.solve(wide(c), normal(N)))


def log_likelihood(k, noise, y):
    c = k + noise * jnp.eye(len(y))
    return -0.5 * (y @ jnp.linalg.solve(c, y) + jnp.linalg.slogdet(c)[1])


@hijax.jit
def likelihood_and_gradient(u, noise, y):
    f = lambda u, noise: hijax.lift(log_likelihood, strict=True)(lr.low_rank(u, u.T), noise, y)
    return jax.value_and_grad(f, (0, 1))(u, noise)


def test_a_likelihood_in_float64():
    with jax.enable_x64(True):
        u, y = normal(40, 3, dtype=float), normal(40, dtype=float)
        value, (by_u, by_noise) = likelihood_and_gradient(u, 0.1, y)
    u, y = np.asarray(u), np.asarray(y)
    c = u @ u.T + 0.1 * np.eye(40)
    x, inverse = scipy.linalg.solve(c, y), scipy.linalg.inv(c)
    wanted = scipy.stats.multivariate_normal(cov=c).logpdf(y) + 20 * np.log(2 * np.pi)
    np.testing.assert_allclose(value, wanted, rtol=1e-11)
    np.testing.assert_allclose(by_u, (np.outer(x, x) - inverse) @ u, rtol=0, atol=1e-10)
    np.testing.assert_allclose(by_noise, (x @ x - np.trace(inverse)) / 2, rtol=1e-10)


def test_a_likelihood_of_50_000_points():
    n, rank, noise = 50_000, 16, 0.5
    u, y = normal(n, rank) / 50, normal(n)
    compiled = likelihood_and_gradient.lower(u, noise, y).compile()
    memory = compiled.memory_analysis()
    held = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    assert held < 100e6
    value, (by_u, by_noise) = compiled(u, noise, y)
    # With U = Q S V^T, the covariance has the eigenvalues S^2 + noise on Q, and noise elsewhere.
    u, y = wide(u), wide(y)
    q, s, _ = scipy.linalg.svd(u, full_matrices=False)
    solve = lambda b: (b - (q * s**2 / (s**2 + noise)) @ (q.T @ b)) / noise
    eigenvalues = np.concatenate([s**2 + noise, np.full(n - rank, noise)])
    x = solve(y[:, None])[:, 0]
    close(value, -0.5 * (y @ x + np.log(eigenvalues).sum()), 1e-5)
    close(by_u, np.outer(x, x @ u) - solve(u), 1e-3)
    close(by_noise, (x @ x - (1 / eigenvalues).sum()) / 2)


@pytest.mark.promotes
def test_complex_systems_are_refused():
    a = lr.low_rank(normal(3, 1), normal(1, 3))
    with pytest.raises(TypeError, match="solve takes real numbers, but got complex64"):
        lr.solve(1.0, a, jnp.ones(3, jnp.complex64))
