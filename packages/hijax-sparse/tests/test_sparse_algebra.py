"""Products of sparse matrices, solves, extremes, joins and writes, against dense arrays and SciPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import hijax
import hijax_sparse as hs
from hijax_sparse import SparseMatrix, _pairing, from_coo, sparse
from hijax_sparse._solving import solve_p

strict = functools.partial(hijax.lift, strict=True)
MODES = pytest.mark.parametrize("compile_", [lambda f: f, hijax.jit], ids=["eager", "jit"])


def drawn(seed, *shape, density=0.4):
    random = np.random.default_rng(seed)
    return random.normal(size=shape) * (random.random(shape) < density)


def padded(dense):
    return sparse(dense).with_capacity(dense.shape[-2] * dense.shape[-1] - 1)


def assert_like_dense(f, *arrays, is_sparse=True):
    """`f` gives a list. Compare it, and its gradient on the patterns, with those of the arrays."""

    def measured(f):
        def loss(*xs):
            results = f(*xs)
            return sum(jnp.sum(jnp.sin(y + 1)) for y in hijax.materialize(results)), results

        return jax.jit(jax.grad(loss, range(len(arrays)), has_aux=True))

    gradients, results = measured(strict(f))(*map(padded, arrays))
    wanted_gradients, wanted = measured(f)(*arrays)
    for number, (found, expected) in enumerate(zip(results, wanted, strict=True)):
        assert isinstance(found, SparseMatrix) == is_sparse, number
        assert_allclose(hijax.materialize(found), expected, atol=1e-11, err_msg=str(number))
        if is_sparse:
            places = np.stack(found.to_coo()[:-1])
            assert np.unique(places, axis=1).shape == places.shape, number
    for found, expected, array in zip(gradients, wanted_gradients, arrays):
        assert_allclose(found.toarray(), np.where(array != 0, expected, 0), atol=1e-10)


def test_sparse_products(exact, monkeypatch):
    monkeypatch.setattr(_pairing, "BLOCK", 3)

    def products(a, b, stack):
        each = jnp.einsum("pji,pjk->pik", stack, stack)
        return [a @ b, a.T @ a, stack @ b, each, hs.matmul(a, stack.mT, capacity=15)]

    assert_like_dense(products, drawn(0, 4, 5), drawn(1, 5, 6), drawn(2, 2, 3, 5))


def test_a_sum_that_cancels_keeps_its_place_and_its_derivative(exact):
    a, b = np.array([[1.0, 1, 0], [0, 2, 0]]), np.array([[3.0, 1], [-3, 0], [0, 5]])
    assert (sparse(a) @ sparse(b)).nnz == 3
    assert_like_dense(lambda a, b: [a @ b], a, b)


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.complex64])
def test_sparse_products_in_other_dtypes(dtype):
    dense = jnp.asarray(np.round(2 * drawn(3, 5, 5))).astype(dtype)
    for product in sparse(dense) @ sparse(dense), jax.jit(lambda a: a @ a)(sparse(dense)):
        assert product.dtype == dtype
        assert_array_equal(product.toarray(), dense @ dense)


def arrow(n):
    """Its square has every entry."""
    rim = np.arange(n)
    return from_coo(np.r_[rim, 0 * rim], np.r_[0 * rim, rim], np.ones(2 * n), (n, n))


def test_the_capacity_of_a_product():
    band = hs.diags([1.0, 2.0, 1.0], [-1, 0, 1], (20_000, 20_000))
    expected = band.tocsr() @ band.tocsr()
    known, traced = band @ band, hijax.jit(strict(jnp.matmul))(band, band)
    tight = hijax.jit(strict(lambda a: hs.matmul(a, a, capacity=expected.nnz)))(band)
    assert known.capacity == tight.capacity == expected.nnz
    assert traced.capacity < 4 * expected.nnz
    assert not any((c.tocsr() != expected).nnz for c in (known, traced, tight))
    assert hijax.jit(strict(jnp.matmul))(arrow(200), arrow(200)).nnz == 200**2
    assert strict(jnp.matmul)(arrow(400), arrow(400)).nnz == 400**2


def test_a_product_that_does_not_fit_is_refused():
    with pytest.raises(Exception, match=r"at least 160,000 entries.*capacity="):
        hijax.jit(strict(jnp.matmul))(arrow(400), arrow(400)).block_until_ready()
    with pytest.raises(ValueError, match="has 3 entries, but room for only 2"):
        hs.matmul(hs.eye(3), hs.eye(3), capacity=2)
    with pytest.raises(ValueError, match="one matrix at a time"):
        arrow(100_000) @ arrow(100_000)


@MODES
def test_with_capacity(compile_):
    a = sparse(drawn(4, 5, 5))
    both = strict(lambda a: a + a.T)(a)
    count = both.nnz
    tight = compile_(lambda x: x.with_capacity(count))(both)
    assert tight.capacity == both.nnz
    assert_array_equal(tight.toarray(), both.toarray())
    with pytest.raises(Exception, match=f"has {both.nnz} entries"):
        compile_(lambda x: x.with_capacity(count - 1).sum())(both).block_until_ready()


def test_a_python_loop_of_updates_does_not_grow():
    a = start = hs.diags([1.0, 2.0], [0, 3], (50, 50))
    for _ in range(3):
        a = a - 0.1 * jax.grad(lambda a: (a @ jnp.ones(50)).sum())(a)
    assert a.capacity == start.capacity
    for _ in range(4):
        a = a + a.T
    assert a.capacity <= 2 * a.nnz


def test_a_capacity_never_exceeds_the_places():
    def mix(a):
        for _ in range(3):
            a = (a + a.T + jnp.eye(4)) / 4
        return a, a[:1], a[:0], jnp.stack([a, a.T]).sum(0)

    dense = np.float32(drawn(5, 4, 4))
    results = hijax.jit(strict(mix))(sparse(dense))
    assert [x.capacity for x in results] == [16, 4, 0, 16]
    for found, expected in zip(results, mix(dense)):
        assert_allclose(found.toarray(), expected, rtol=1e-5)


@pytest.mark.promotes
def test_solves(exact):
    def solves(a, stack, b):
        vector, columns = b.sum(1), b @ jnp.ones((3, 2))
        return [
            jnp.linalg.solve(a, vector),
            jax.scipy.linalg.solve(a.T, columns),
            jnp.linalg.solve(stack, vector),
            hs.spsolve(a, jnp.stack([columns, 2 * columns])),
        ]

    shift = 4 * np.eye(5)
    arrays = drawn(6, 5, 5) + shift, drawn(7, 2, 5, 5) + shift[::-1], drawn(8, 5, 3)
    assert_like_dense(solves, *arrays, is_sparse=False)


def test_a_complex_solve_and_its_gradient(exact):
    dense, b = drawn(9, 4, 4) * (1 + 2j) + 3 * np.eye(4), np.arange(4) * 1j
    loss = lambda a: jnp.abs(jnp.linalg.solve(a, b)).sum()
    expected = jax.grad(loss)(dense) * (dense != 0).astype(complex)
    assert_allclose(jax.grad(strict(loss))(sparse(dense)).toarray(), expected, atol=1e-13)


def laplacian(weights):
    graph = scipy.sparse.diags_array([weights, weights], offsets=[-1, 1])
    return scipy.sparse.csgraph.laplacian(graph)


@pytest.mark.parametrize(
    ("matrix", "reason"),
    [
        (np.array([[1.0, 2], [0, 0]]), "row 1 is zero"),
        (np.array([[0.0, 2], [0, 1]]), "column 0 is zero"),
        (np.array([[1.0, 2], [2, 4]]), "SuperLU"),
        (np.arange(1.0, 10).reshape(3, 3) / 7, ""),
        (laplacian(np.random.default_rng(0).uniform(1, 2, 300)), ""),
    ],
)
def test_a_singular_matrix_is_named(matrix, reason, exact):
    a, b = sparse(matrix), jnp.ones(matrix.shape[0])
    with pytest.raises(np.linalg.LinAlgError, match=f"singular: {reason}"):
        hs.spsolve(a, b)
    with pytest.raises(Exception, match=f"singular: {reason}"):
        hijax.jit(strict(jnp.linalg.solve))(a, b).block_until_ready()


def test_bad_units_are_not_singularity_and_rounding_is_pointed_out():
    rows, units = np.float32([[1e-15, 1, 1e15], [1e-3, 1, 1e3]])
    dense = rows[:, None] * np.float32([[2, 1, 0], [1, 2, 1], [0, 1, 2]]) * units[None, ::-1]
    assert_allclose(hs.spsolve(dense, dense @ units), units, rtol=1e-5)
    assert np.isnan(hs.spsolve(hs.diags(jnp.array([1, jnp.nan])), jnp.ones(2))).all()
    rounded = laplacian(np.random.default_rng(0).uniform(1, 2, 50)).astype(np.float32)
    with pytest.warns(scipy.linalg.LinAlgWarning, match="may be singular"):
        hs.spsolve(rounded, jnp.ones(51))


def test_extremes_count_the_zeros_that_are_not_stored(exact):
    dense = np.array([[-1.0, -2, -3], [0, -4, 0], [0, 0, 0], [5, 0, 5], [1, 2, 3]])
    axes = 0, 1, None
    extremes = lambda a: [f(a, axis) for f in (jnp.max, jnp.min) for axis in axes]
    assert_like_dense(extremes, dense, is_sparse=False)
    assert_like_dense(lambda a: [a.max((0, 2))], np.stack([dense, -dense]), is_sparse=False)
    flags = lambda a: [f(a, axis) for f in (jnp.any, jnp.all) for axis in axes]
    others = lambda a: flags(a) + flags(a > 0) + extremes(a.astype(jnp.int8))
    for found, expected in zip(hijax.jit(strict(others))(padded(dense)), others(dense)):
        assert_array_equal(found, expected, strict=True)


def test_a_stored_zero_shares_the_derivative_of_a_maximum():
    a = from_coo([0, 0, 1], [0, 1, 1], np.float32([0, -1, np.nan]), (2, 3))
    assert_array_equal(a.max(1), [0, np.nan])
    assert_array_equal(jax.grad(lambda a: a[:1].max())(a).values, [0.5, 0, 0])


def test_relu(exact):
    assert_like_dense(lambda a: [jax.nn.relu(a), jax.nn.relu(a.T - 2 * a)], drawn(16, 4, 4))


def test_joins_and_kronecker_products(exact):
    def build(a, b):
        joins = jnp.hstack([a, b.T[:3]]), jnp.vstack([a, a[:0], a[::2]]), jnp.tile(a, (2, 2))
        products = jnp.kron(a, b), jnp.kron(jnp.ones((2, 1)), a), hs.kron(b, a.T)
        return [*joins, *products, jnp.stack([a, b[:, :3].T]), hs.block_diag([a, b])]

    assert_like_dense(build, drawn(10, 3, 4), drawn(11, 4, 5))


def test_writes(exact):
    rows, cols, line = np.array([0, 3, 3, 9, -1]), np.array([1, 2, 2, 0, 0]), np.array([2, 0, 7])

    def write(a, b):
        x, ys = b.sum(), b.sum(0)
        single = [getattr(a.at[rows, cols], how)(ys) for how in ("add", "subtract", "min", "max")]
        return [
            *single,
            a.at[1, 2].set(x),
            a.at[rows, cols].set(x),
            a.at[1].set(ys),
            a.at[:, 3].set(0),
            a.at[line].set(b[:3]),
            a.at[line].add(b[:3]),
            a.at[:, line].set(x),
            a.at[1:3, 2:].set(b[:2, :3]),
            a.at[1:3].add(b[2:]),
        ]

    assert_like_dense(write, drawn(12, 4, 5), drawn(13, 4, 5))


def test_writes_at_traced_places_in_a_stack():
    def write(a, i):
        return a.at[:, i, i].set(1.0), a.at[:, i].multiply(2.0), a.at[:, :, i[0]].set(3.0)

    dense, i = np.float32(drawn(14, 2, 4, 4)), jnp.array([3, 1, 1])
    results = hijax.jit(strict(write))(sparse(dense), i)
    for found, expected in zip(results, write(jnp.asarray(dense), i)):
        assert_array_equal(found.toarray(), expected)


def test_empty_pieces(exact):
    pieces = lambda a: [a[:0], a[:, 2:2].T @ a.T, a[:, :0] @ a[:0], jnp.vstack([a[:0], a]) ** 2]
    assert_like_dense(lambda a: [f for f in pieces(a[:, :3])], drawn(15, 3, 4))


@pytest.mark.promotes
def test_scipys_names():
    dense = np.float32([[0, 2, 0], [-1, 0, 3]])
    a, theirs = padded(dense), scipy.sparse.csr_array(dense)
    assert (a.nnz, (0 * a).nnz, (0 * a).count_nonzero()) == (3, 3, 0)
    assert jax.jit(lambda a: a.nnz + a.count_nonzero())(a) == 6
    assert_array_equal(a.nonzero(), theirs.nonzero())
    assert [x.format for x in (a.tocsr(), a.tocsc(), a.tocoo())] == ["csr", "csc", "coo"]
    for name, argument in ("multiply", dense), ("power", 2), ("maximum", 0), ("minimum", 0):
        expected = getattr(theirs, name)(argument).toarray()
        assert_array_equal(getattr(a, name)(argument).todense(), expected)
    pairs = [
        (hs.eye(3, 4, k=1), scipy.sparse.eye_array(3, 4, k=1)),
        (hs.diags([[1.0, 2], [3.0]], [-1, 2]), np.diag([1, 2], -1) + np.diag([3], 2)),
        (jax.jit(hs.diags)(dense[1]), np.diag(dense[1])),
        (hs.hstack([a, theirs, dense]), np.hstack([dense] * 3)),
        (hs.vstack([a, theirs]), np.vstack([dense] * 2)),
        (hs.block_diag([a, a.T]), scipy.linalg.block_diag(dense, dense.T)),
        (
            hs.block_array([[None, a], [a.T, None]]),
            scipy.sparse.bmat([[None, theirs], [theirs.T, None]]),
        ),
        (hs.kron(np.eye(2), theirs), np.kron(np.eye(2), dense)),
    ]
    for found, expected in pairs:
        assert_array_equal(found.toarray(), scipy.sparse.coo_array(expected).toarray())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hs.diags([1.0, 2.0], [0]), "2 diagonals"),
        (lambda: hs.diags(1.0), "needs a `shape`"),
        (lambda: hs.diags(np.ones(3), 1, (3, 3)), "has 2 entries"),
        (lambda: hs.block_array([[hs.eye(2), None]]), "not None"),
        (lambda: hs.eye(2).with_capacity(-1), "0 or more"),
        (lambda: hs.kron(*[arrow(30_000)] * 2), "at most"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_long_sums_keep_their_digits():
    # One row and one column hold nearly all the entries, so their average length says nothing.
    n, tenth = 300_000, float(np.float32(0.1))
    a, ones = arrow(n).with_values(jnp.full(2 * n - 1, tenth)), jnp.ones(n)

    def sums(a, x):
        scaled = jax.grad(lambda v: hijax.lift(lambda a: (a * v[None]).sum())(a))(x)
        return (a @ x)[0], (a.T @ x)[0], a.sum(0)[0], scaled[0], a.sum() / 2

    repeated = lambda values: from_coo(*np.zeros((2, n), int), values, (1, 1)).sum()
    found = *hijax.jit(sums)(a, ones), repeated(tenth * ones), jax.jit(repeated)(tenth * ones)
    assert_allclose(found, n * tenth, rtol=2e-5)
    assert_allclose((a[:1] @ a[:, :1]).values, n * tenth**2, rtol=2e-5)
    assert_allclose((a @ jnp.arange(1.0, n + 1))[1:], tenth)


def test_right_hand_sides_are_mapped_along_any_axis():
    dense, b = np.float32(drawn(0, 4, 4) + 5 * np.eye(4)), np.float32(drawn(1, 4, 3, density=1))
    a = sparse(dense)
    found = jax.vmap(lambda b: solve_p(a.values, a.rows, a.cols, b), 2, 2)(b[:, None])[:, 0]
    assert_allclose(found, np.linalg.solve(dense, b), atol=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (0, 3)])
def test_scaling_by_an_array_of_one_entry_or_none(shape):
    dense = np.float32(drawn(0, 2 * shape[0], 3, density=1))
    found = strict(jnp.multiply)(sparse(dense), jnp.full(shape, 3.0))
    assert_allclose(hijax.materialize(found), 3 * dense)
