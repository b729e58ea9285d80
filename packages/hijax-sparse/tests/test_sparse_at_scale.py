"""Large products, solvers and training, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from jax.scipy.sparse.linalg import bicgstab, cg, gmres
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_sparse import from_coo, sparse

pytestmark = pytest.mark.slow


def uneven(size, count):
    """Some rows are very long and some empty, and nothing is in column 0."""
    random = np.random.default_rng(0)
    rows, cols = (size * random.random(count) ** 3).astype(int), random.integers(1, size, count)
    return scipy.sparse.coo_array(
        (random.normal(size=count), (rows, cols)), (size + 5, size)
    ).tocsr()


@pytest.mark.parametrize(("size", "count", "columns"), [(9000, 80_000, 64), (4000, 150_000, 40)])
def test_products_too_large_to_do_at_once(size, count, columns, exact):
    matrix, random = uneven(size, count), np.random.default_rng(1)
    x, w = (random.normal(size=(rows, columns)) for rows in (size, size + 5))

    @jax.jit
    def run(a, x):
        y, pull = jax.vjp(lambda a, x: a @ x, a, x)
        return y, *pull(w)

    coo = matrix.tocoo()
    twice = (np.append(field, field[:9]) for field in (*coo.coords, coo.data))
    padded = jax.jit(from_coo, static_argnums=3)(*twice, coo.shape)
    matrix.data[:9] *= 2
    y, of_a, of_x = run(padded, x)
    assert_allclose(y, matrix @ x, atol=1e-11)
    assert_allclose(of_x, matrix.T @ w, atol=1e-11)
    assert_allclose(of_a.values, np.append((w[coo.row] * x[coo.col]).sum(1), [0] * 9), atol=1e-11)
    x[0] = np.inf
    assert_allclose(run(padded, x)[0], y, atol=1e-11)


@pytest.mark.parametrize("solver", [cg, gmres, bicgstab])
def test_solvers_and_their_gradients(solver, exact):
    random, n = np.random.default_rng(2), 40
    noise = scipy.sparse.random_array((n, n), density=0.1, rng=random)
    matrix = ((noise + noise.T if solver is cg else noise) + 9 * scipy.sparse.eye_array(n)).tocsc()
    b, w = random.normal(size=(2, n))

    def loss(a, b):
        x = solver(a, b, tol=1e-13)[0]
        return w @ x, x

    run = jax.jit(jax.grad(hijax.lift(loss, strict=True), (0, 1), has_aux=True))
    (of_a, of_b), x = run(sparse(matrix), b)
    expected, adjoint = (
        scipy.sparse.linalg.spsolve(matrix, b),
        np.linalg.solve(matrix.toarray().T, w),
    )
    assert_allclose(x, expected, atol=1e-11)
    assert_allclose(of_b, adjoint, atol=1e-11)
    assert_allclose(
        hijax.materialize(of_a), -np.outer(adjoint, expected) * (matrix.toarray() != 0), atol=1e-11
    )


def test_a_solver_needs_no_lift():
    a, b = sparse(np.array([[2.0, 1, 0], [1, 2, 0], [0, 0, 4]])), jnp.array([3.0, 3, 4])
    for solve in cg, hijax.jit(cg):
        assert_allclose(solve(a, b)[0], 1, rtol=1e-5)


def test_training_takes_memory_in_proportion_to_the_entries():
    n, random = 200_000, np.random.default_rng(3)
    rows = np.repeat(np.arange(n), 3)
    a = from_coo(rows, random.integers(n, size=3 * n), np.zeros(3 * n), (n, n))
    x, y = jnp.ones(n), jnp.asarray(random.normal(size=n))
    loss = hijax.lift(lambda a, x, y: jnp.sum((a @ x - y) ** 2), strict=True)
    step = jax.jit(lambda a, x, y: hijax.apply_tangent(a, jax.grad(loss)(a, x, y), -1 / 6))
    step = step.lower(a, x, y).compile()
    assert step.memory_analysis().temp_size_in_bytes < 64 * a.capacity
    trained = a
    for _ in range(12):
        trained = step(trained, x, y)
    assert_array_equal(trained.cols, a.cols)
    assert_allclose(trained.to_scipy() @ np.asarray(x), y, atol=1e-4)


@pytest.mark.parametrize("apart", [1, 1 << 20], ids=["dense rows", "few rows of very many"])
def test_a_sum_finds_shared_places_in_long_and_empty_rows(apart):
    whole = uneven(1000, 20_000).tocoo()
    (rows, cols), values = whole.coords, whole.data.astype("f")
    shape = 1005 * apart, 1000
    # Every sixth place is in both.
    a, b = (from_coo(rows[::n] * apart, cols[::n], values[::n], shape) for n in (2, 3))
    found_rows, found_cols, found = (a.with_capacity(whole.nnz) + b).to_coo()
    times = sum(np.arange(whole.nnz) % n == 0 for n in (2, 3))
    order = np.lexsort((found_cols, found_rows))
    assert_array_equal(found_rows[order], rows[times > 0] * apart)
    assert_array_equal(found[order], (times * values)[times > 0])


def test_a_step_follows_places_and_not_positions():
    a, other = sparse(np.array([[1.0, 2], [0, 3]])), sparse(np.array([[10.0, 0], [30, 5]]))
    assert_array_equal(hijax.apply_tangent(a, other.T).toarray(), [[11, 32], [0, 8]])


def test_as_the_base_of_a_lora(exact):
    rank1 = pytest.importorskip("hijax_rank1")
    matrix, random = uneven(30, 90), np.random.default_rng(4)
    left, right, x = (random.normal(size=shape) for shape in ((35, 2), (2, 30), (30,)))
    apply = hijax.lift(lambda w: jnp.sum((w @ x) ** 2), strict=True)
    loss = lambda base, left: apply(rank1.lora(base, left, right))
    value, (of_base, of_left) = jax.jit(jax.value_and_grad(loss, (0, 1)))(sparse(matrix), left)
    y = matrix @ x + left @ right @ x
    assert_allclose(value, y @ y)
    assert_allclose(of_left, 2 * np.outer(y, right @ x))
    assert_allclose(hijax.materialize(of_base), 2 * np.outer(y, x) * (matrix.toarray() != 0))
