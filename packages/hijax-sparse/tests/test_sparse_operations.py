"""Operations under strict lift on random patterns, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_sparse import SparseMatrix, from_coo, sparse

N = 6
strict = functools.partial(hijax.lift, strict=True)

# Each takes NumPy or jax.numpy, two sparse operands and a dense one.
STAY_SPARSE = {
    "transpose": lambda xp, a, b, x: a.mT,
    "scalars": lambda xp, a, b, x: -(x.ravel()[0] * a) / 3,
    "rows and columns": lambda xp, a, b, x: x[..., :1] * a / x[..., :1, :],
    "times an array": lambda xp, a, b, x: x * a,
    "sum": lambda xp, a, b, x: a + b - 2 * a.mT,
    "intersection": lambda xp, a, b, x: a.mT * b + a * a,
    "keeps zero": lambda xp, a, b, x: xp.tanh(a) ** 3 + xp.expm1(a),
    "plus a diagonal": lambda xp, a, b, x: a + xp.diag(x.ravel()[:N])[(None,) * (a.ndim - 2)],
    "slice": lambda xp, a, b, x: a[..., 1:5, 1::2],
    "where": lambda xp, a, b, x: xp.where(a.real > 0, b, 0) + xp.where(x.real > 0, a, b),
    "reverse": lambda xp, a, b, x: a[..., ::-1, :] + xp.flip(b),
    "sparse product": lambda xp, a, b, x: a @ b.mT,
    "joins": lambda xp, a, b, x: xp.block([[a, b[..., :2]], [b.mT, x[..., :2]]]),
    "border": lambda xp, a, b, x: xp.pad(a, [(0, 0)] * (a.ndim - 2) + [(1, 0), (2, 3)]),
}
GIVE_ARRAYS = {
    "inner": lambda xp, a, b, x: xp.einsum("...ij,...ji->...", a, b),
    "extremes": lambda xp, a, b, x: a.real.max(-1) + b.real.min(-2) + (-abs(a)).max(),
    "products": lambda xp, a, b, x: a @ x + x @ b + a.mT @ x + x @ (a + b).mT,
    "vectors": lambda xp, a, b, x: a @ x.ravel()[:N] + x.ravel()[:N] @ b,
    "einsum": lambda xp, a, b, x: xp.einsum("...ij,...ij->...", a, x),
    "sums": lambda xp, a, b, x: a.sum(-1) + b.mean(-2) + a.sum(),
    "diagonal": lambda xp, a, b, x: xp.diagonal(a, axis1=-2, axis2=-1),
    "entries": lambda xp, a, b, x: a.mT[..., np.arange(N), np.array([0, 5, 2, 2, 1, 0])],
}
ONE_MATRIX = {
    "rows": lambda xp, a, b, x: a[np.array([4, 0, 4, -1])] + xp.take(b, np.arange(4), axis=0),
    "one row": lambda xp, a, b, x: a[2] + a[:, 3] + a[1, 1],
    "columns": lambda xp, a, b, x: a[:, np.array([1, 1, 0])],
    "diag": lambda xp, a, b, x: xp.diag(a) + xp.diagonal(b[:, :4]).sum() + xp.trace(a),
    "norm": lambda xp, a, b, x: xp.linalg.norm(a) + xp.abs(b).sum(),
}
OPERATIONS = STAY_SPARSE | GIVE_ARRAYS | ONE_MATRIX
traced_from_coo = jax.jit(from_coo, static_argnums=3)


def numbers(random, shape, dtype):
    real, imaginary = random.normal(size=(2, *shape))
    return real + 1j * imaginary if dtype is complex else real


def matrix(random, batch, dtype, count=14):
    """With empty rows and padding, and from a few places to many. Then its array."""
    rows, cols = (random.choice(N, random.integers(1, 2 * N)) for _ in "rc")
    rows, cols = (random.choice(pool, (*batch, count)) for pool in (rows, cols))
    values, dense = numbers(random, rows.shape, dtype), np.zeros((*batch, N, N), dtype)
    np.add.at(dense, (*np.indices(rows.shape)[:-1], rows, cols), values)
    return traced_from_coo(rows, cols, values, (N, N)), dense


def operands(seed, batch=(), dtype=float, count=14):
    random = np.random.default_rng(seed)
    (a, dense_a), (b, dense_b) = (matrix(random, batch, dtype, count) for _ in "ab")
    x = numbers(random, (*batch, N, N), dtype)
    return (a, b, x), (dense_a, dense_b, x)


@pytest.mark.parametrize(
    ("batch", "dtype", "count"), [((), float, 14), ((2,), complex, 14), ((), float, 0)], ids=str
)
def test_results_on_random_patterns(batch, dtype, count, exact):
    table = STAY_SPARSE | GIVE_ARRAYS if batch else OPERATIONS
    run = jax.jit(strict(lambda *xs: {name: f(jnp, *xs) for name, f in table.items()}))
    for seed in range(25 if count else 1):
        ours, dense = operands(seed, batch, dtype, count)
        for name, result in run(*ours).items():
            assert isinstance(result, SparseMatrix) == (name in STAY_SPARSE), name
            if name in STAY_SPARSE:
                places = np.stack(result.to_coo()[:-1])
                assert np.unique(places, axis=1).shape == places.shape, name
                result = result.to_scipy().toarray()
            assert_allclose(result, table[name](np, *dense), rtol=1e-12, atol=1e-12, err_msg=name)


@pytest.mark.parametrize(
    ("dtype", "names"), [(float, list(OPERATIONS)), (complex, ["vectors", "times an array"])]
)
def test_gradients_are_the_dense_ones_on_the_pattern(dtype, names, exact):
    def loss(*xs):
        return sum(jnp.sum(jnp.sin(OPERATIONS[name](jnp, *xs) / 9).real) for name in names)

    ours, dense = (jax.jit(jax.grad(f, (0, 1, 2))) for f in (strict(loss), loss))
    for seed in range(10):
        values, arrays = operands(seed, dtype=dtype)
        for value, array, actual, expected in zip(values, arrays, ours(*values), dense(*arrays)):
            assert_allclose(
                hijax.materialize(actual), np.where(array != 0, expected, 0), rtol=1e-9, atol=1e-11
            )
            if isinstance(value, SparseMatrix):
                assert_array_equal(actual.rows, value.rows)
                assert_array_equal(actual.cols, value.cols)


def test_batch_axes(exact):
    (a, _, x), (dense, _, _) = operands(0, (2, 3))

    def f(xp, a):
        summed = xp.einsum("pqij,qjk->kpi", a, x[0])
        return a.sum(0), a.sum((1, 2)), a[1] + a[0], a + a[:1], a.transpose(1, 0, 3, 2), summed

    for actual, expected in zip(jax.jit(strict(lambda a: f(jnp, a)))(a), f(np, dense)):
        assert_allclose(hijax.materialize(actual), expected, atol=1e-13)


@pytest.mark.parametrize(
    "f",
    [jnp.exp, lambda a: a + 1, lambda a: jnp.maximum(a, 0.5), lambda a: a == 0],
)
def test_what_fills_the_matrix_is_right_and_reported(f):
    dense = jnp.array([[0.0, 2.0], [-1.0, 0.0]])
    assert_array_equal(hijax.lift(f)(sparse(dense)), f(dense))
    with pytest.raises(hijax.MaterializationError, match="sparse"):
        strict(f)(sparse(dense))


def test_a_traced_bound_is_not_taken_for_zero():
    a = sparse(np.array([[0.0, 2.0], [-1.0, 0.0]]))
    assert_array_equal(jax.jit(hijax.lift(jnp.maximum))(a, 0.5), [[0.5, 2], [0.5, 0.5]])
    assert_array_equal(hijax.materialize(strict(lambda a: jnp.maximum(a, 0))(a)), [[0, 2], [0, 0]])


def test_what_is_not_stored_meets_no_infinity():
    a = traced_from_coo(jnp.array([0, 0]), jnp.array([1, 1]), jnp.array([1.0, 3.0]), (2, 2))
    assert_array_equal(a @ jnp.array([jnp.nan, 2.0]), [8, 0])
    assert_array_equal(
        hijax.materialize(strict(lambda a: a / a.sum(1, keepdims=True))(a)), [[0, 1], [0, 0]]
    )
    assert_array_equal(jax.grad(strict(lambda a: jnp.sqrt(a).sum()))(a).values, [0.25, 0])


def test_a_row_out_of_range_is_filled_as_for_an_array():
    dense = jnp.array([[0.0, 2.0], [-1.0, 0.0]])
    take = lambda a, i: jnp.take(a, i, axis=0)
    assert_array_equal(
        strict(take)(sparse(dense), jnp.array([1, 5])), take(dense, jnp.array([1, 5]))
    )


@pytest.mark.promotes
def test_narrow_floats_are_summed_in_float32():
    a = sparse(jnp.ones((1, 1000), jnp.bfloat16))
    assert (a @ jnp.ones(1000, jnp.bfloat16)).tolist() == [1000]
    assert (sparse(np.eye(2, dtype=bool)) @ jnp.array([2.5, 3])).tolist() == [2.5, 3]


def test_a_sharded_dense_operand(hijax_mesh):
    dense, x = np.triu(np.arange(16.0).reshape(4, 4)), np.arange(32.0).reshape(4, 8)
    y = jax.jit(strict(jnp.matmul))(sparse(dense), jax.device_put(x, jax.P(None, "i")))
    assert jax.typeof(y).sharding.spec == jax.P(None, "i")
    assert_array_equal(y, dense @ x)


@pytest.mark.promotes
def test_a_stack_sharded_along_its_batch_axis(hijax_mesh):
    dense = np.triu(np.arange(72.0).reshape(8, 3, 3) % 5)
    f = lambda a, x: ((a + a.mT) * x + jnp.eye(3)).sum(-1)
    a, x = hijax.device_put((sparse(dense), jnp.asarray(dense + 1)), jax.P("i"))
    y = jax.jit(strict(f))(a, x)
    assert jax.typeof(y).sharding.spec == jax.P("i", None)
    assert_array_equal(y, f(dense, dense + 1))
    assert_array_equal(jax.jit(lambda a: a[:, np.array([2, 0])])(a), dense[:, [2, 0]])


def test_a_constant_keeps_zero_inside_a_derivative_rule():
    lower = lambda a, s: s * jnp.where(jnp.tri(N, dtype=bool), a, 0).sum()
    f = jax.custom_jvp(lower)
    f.defjvp(lambda primals, dots: (f(*primals), jax.jvp(lower, primals, dots)[1]))
    slope = lambda a, s: jax.jvp(lambda s: hijax.lift(f)(a, s), (s,), (s,))[1]
    with jax.set_mesh(jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))):
        assert hijax.jit(jax.grad(slope, 1))(sparse(jnp.eye(N)), 2.0) == N
