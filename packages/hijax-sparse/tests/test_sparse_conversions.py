"""Making a SparseMatrix and converting it back, against SciPy and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_sparse import SparseMatrix, from_coo, sparse
from hijax_sparse._entries import check_capacity

DENSE = np.array([[0, 2.5, 0, 1], [0, 0, 0, 0], [-3, 0, 0, 4]])
STACK = np.stack([DENSE, 0 * DENSE, DENSE[::-1] * (DENSE[::-1] > 0)])


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("name", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
def test_every_scipy_format(name, kind, exact):
    a = sparse(getattr(scipy.sparse, f"{name}_{kind}")(DENSE))
    assert a.dtype == np.float64
    assert_array_equal(a.to_scipy().toarray(), DENSE)


@pytest.mark.parametrize(
    "dense",
    [DENSE * (1 - 2j), DENSE > 0, DENSE.astype(np.int8), STACK, np.zeros((2, 3)), np.zeros((0, 3))],
    ids=["complex", "bool", "int8", "stack", "no entries", "no rows"],
)
def test_round_trips(dense, exact):
    a = sparse(dense)
    assert (a.shape, a.dtype) == (dense.shape, dense.dtype)
    assert a.capacity == np.count_nonzero(dense, axis=(-2, -1)).max()
    assert_array_equal(hijax.materialize(a), dense)
    assert_array_equal(a.to_scipy().toarray(), dense)
    for other in a.to_scipy(), a.to_bcoo(), a.to_bcsr():
        assert jax.typeof(sparse(other)) == jax.typeof(a)
        assert_array_equal(hijax.materialize(sparse(other)), dense)


def test_jax_reads_what_it_is_given():
    a = hijax.lift(lambda a: (a.mT + a.mT)[:, 1:])(sparse(STACK))
    for other in jax.jit(lambda a: (a.to_bcoo(), a.to_bcsr()))(a):
        assert_array_equal(other.todense(), 2 * STACK.swapaxes(1, 2)[:, 1:])


@pytest.mark.parametrize(
    "make",
    [
        lambda x: BCOO.fromdense(x, nse=12),
        lambda x: BCOO.fromdense(x, n_batch=1, n_dense=1),
        lambda x: BCOO.fromdense(x, n_batch=2),
        lambda x: BCSR.fromdense(x, n_batch=1, nse=6),
    ],
)
def test_every_layout_of_jaxs_formats(make):
    matrix = make(jnp.asarray(STACK))
    assert_array_equal(hijax.materialize(sparse(matrix)), STACK)
    assert_array_equal(hijax.materialize(jax.jit(sparse)(matrix)), STACK)


@pytest.mark.parametrize("seed", range(6))
def test_duplicates_are_summed_in_any_order(seed, exact):
    random = np.random.default_rng(seed)
    rows, cols = random.integers(4, size=(2, 20)), random.integers(5, size=20)
    values, order = random.normal(size=(2, 20)), random.permutation(20)
    expected = [
        scipy.sparse.coo_array((v, (r, cols)), (6, 5)).toarray() for v, r in zip(values, rows)
    ]
    known = from_coo(rows, cols, values, (6, 5))
    shuffled = from_coo(rows[:, order], cols[order], values[:, order], (2, 6, 5))
    traced = jax.jit(from_coo, static_argnums=3)(rows, cols, values, (6, 5))
    for a in known, shuffled, traced:
        assert_allclose(hijax.materialize(a), expected, atol=1e-14)
        assert_array_equal(sparse(a).rows, known.rows)
        assert_array_equal(sparse(a).cols, known.cols)


def test_values_are_differentiated_through_from_coo():
    rows, cols, x = np.array([1, 0, 1]), np.array([2, 0, 2]), jnp.array([1.0, 2.0, 3.0])
    loss = lambda values, rows: (from_coo(rows, cols, values, (2, 3)) @ x) @ x[:2]
    for gradient in jax.grad(loss), jax.jit(jax.grad(loss)):
        assert_array_equal(gradient(jnp.ones(3), rows), [6, 1, 6])


def test_a_stored_zero_stays_and_can_be_trained():
    a = from_coo([0, 1], [1, 0], [0.0, 2.0], (2, 2))
    assert_array_equal(hijax.materialize(jax.grad(lambda a: a.sum())(a)), [[0, 1], [1, 0]])
    assert from_coo([], [], [], (2, 2)).capacity == 0


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        (([0, 3], [0, 0], [1, 1], (3, 4)), IndexError, r"rows\[1\] is 3.* 3 rows"),
        (([0], [-1], [1], (3, 4)), IndexError, r"cols\[0\] is -1.* 4 columns"),
        (([2**32], [0], [1], (3, 4)), IndexError, "is 4294967296"),
        (([0, 1], [0], [1, 1], (3, 4)), ValueError, r"one length.*cols has shape \(1,\)"),
        (([[0]] * 2, [0], [[1]] * 3, (3, 4)), ValueError, "batch axes disagree"),
        (([[0]] * 2, [0], [1], (1, 3, 4)), ValueError, "batch axes disagree"),
        (([0.5], [0], [1], (3, 4)), TypeError, "rows must be integers"),
        (([0], [0], ["1"], (3, 4)), TypeError, "values must be numbers"),
        (([0], [0], [1], (3,)), ValueError, "two or more axes"),
        (([0], [0], [1], (3, 2**31)), ValueError, "sizes from 0 to"),
        (([0], [0], [1], 3), TypeError, "sequence of integers"),
    ],
)
def test_bad_coordinates_are_named(args, error, message):
    with pytest.raises(error, match=message):
        from_coo(*args)


def test_a_traced_index_is_checked_when_it_runs():
    make = jax.jit(lambda rows: from_coo(rows, np.arange(2), np.ones(2), (3, 4)))
    with pytest.raises(Exception, match=r"rows\[1\] is 7"):
        make(jnp.array([0, 7])).block_until_ready()


def test_what_sparse_cannot_take():
    with pytest.raises(TypeError, match="from_coo"):
        jax.jit(sparse)(DENSE)
    with pytest.raises(TypeError, match="takes an array or a sparse matrix"):
        sparse({"a": 1})
    with pytest.raises(ValueError, match="two or more axes"):
        sparse(np.ones(3))
    with pytest.raises(TypeError, match="disagree"):
        sparse(DENSE).with_values(jnp.ones(3))


def test_save_and_load(tmp_path):
    tree = {"stack": sparse(STACK), "complex": sparse(DENSE * 1j), "empty": sparse(0 * DENSE)}
    hijax.save(tmp_path / "a.safetensors", tree)
    for name, a in hijax.load(tmp_path / "a.safetensors").items():
        assert isinstance(a, SparseMatrix) and jax.typeof(a) == jax.typeof(tree[name])
        assert_array_equal(hijax.materialize(a), tree[name].toarray())


def test_new_values_leave_the_spare_room_empty():
    a = sparse(DENSE).with_capacity(6).with_values(jnp.ones(6))
    assert a.values.tolist() == [1, 1, 1, 1, 0, 0]


def test_the_greatest_capacity_is_allowed():
    check_capacity(2**31 - 1, "It")
    with pytest.raises(ValueError, match="It needs room for 2,147,483,648 entries"):
        check_capacity(2**31, "It")
