"""Making, reading and storing masked arrays, and what drawn programs do not reach."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from hijax_masked import MaskedArray, masked

pytestmark = pytest.mark.promotes
NAN = np.nan
A = np.ma.masked_invalid(np.float32([[1, NAN, 3, -2], [NAN] * 4, [0.5, 4, NAN, 2]]))


def same(found, expected):
    assert isinstance(found, MaskedArray)
    np.testing.assert_array_equal(found.mask, np.ma.getmaskarray(expected))
    np.testing.assert_allclose(found.filled(0), np.ma.filled(expected, 0), rtol=1e-5, atol=1e-6)


def test_the_ways_to_make_one():
    same(masked(A), A)
    same(masked(A.data, A.mask), A)
    same(masked([1, 2]), np.ma.array([1, 2]))
    first_column = np.arange(4) == 0
    same(masked(masked(A), first_column), np.ma.array(A, mask=A.mask | first_column))
    same(masked(np.ones((3, 4)), masked(A) > 2), np.ma.masked_where(A > 2, np.ones((3, 4))))
    np.testing.assert_array_equal(masked(A).data, A.data)
    assert (masked(A).to_numpy() == A).all() and masked([1, 2]).dtype == jnp.int32


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        ([0, 1, 0], TypeError, "must hold booleans.*`mask != 0`"),
        ([True, False], ValueError, r"shape \(2,\) does not fit data of shape \(3,\)"),
        ([[True] * 3] * 2, ValueError, "does not fit"),
    ],
)
def test_a_mask_that_does_not_fit(mask, error, message):
    with pytest.raises(error, match=message):
        masked(jnp.ones(3), mask)


@pytest.mark.parametrize(("dtype", "value"), [("int32", NAN), ("uint8", -999), ("bool", 0.5)])
def test_a_fill_value_that_does_not_fit(dtype, value):
    x = masked(np.ones(2, dtype), [False, True])
    assert x.filled(0.0).tolist() == [1, 0]
    with pytest.raises(ValueError, match=f"{dtype} cannot hold the fill value {value}.*astype"):
        x.filled(value)


def test_it_is_made_and_read_under_transformations():
    def present_total(data):
        x = masked(data, jnp.isnan(data))
        return x.filled(0).sum() + x.mask.sum() + 0 * x.data.size

    for f in present_total, hijax.lift(lambda x: present_total(hijax.unlift(x).data)):
        argument = A.data if f is present_total else masked(A)
        np.testing.assert_allclose(jax.jit(jax.vmap(f))(argument), [3, 4, 7.5])
    np.testing.assert_array_equal(jax.grad(present_total)(A.data), ~A.mask)


def test_it_prints_as_numpy_does():
    assert repr(masked([1, 2], [False, True])) == "MaskedArray([1 --], dtype=int32)"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "bool", "complex64"])
def test_it_is_saved_and_loaded(dtype, tmp_path):
    x = masked(jnp.asarray(A.filled(7)).astype(dtype), A.mask)
    hijax.save(tmp_path / "x.safetensors", {"x": x})
    back = hijax.load(tmp_path / "x.safetensors")["x"]
    assert back.dtype == dtype and (back.data == x.data).all() and (back.mask == A.mask).all()


@pytest.mark.parametrize("name", ["sum", "prod", "max", "min", "mean", "var", "std", "cumsum"])
@pytest.mark.parametrize("axis", [None, 1])
def test_integers(name, axis):
    x = np.ma.array(A.filled(9).astype("int32"), mask=A.mask)
    same(getattr(masked(x), name)(axis=axis), getattr(x, name)(axis=axis))


def test_an_integer_division_by_zero_is_missing():
    x, y = np.ma.array([7, -7, 7], mask=[0, 0, 1]), np.ma.array([0, 2, 2])
    same(masked(x) // masked(y), x // y)
    same(masked(x) % masked(y), np.ma.remainder(x, y))


def test_a_nan_that_is_present_spreads():
    x = masked([1.0, NAN, 2.0], [False, False, True])
    for f in jnp.sum, jnp.mean, jnp.median, jnp.max:
        assert np.isnan(hijax.lift(f)(x).filled(0))


def test_an_entry_that_ties_with_the_stand_in_for_a_missing_one():
    x = masked([0.0, -np.inf], [True, False])
    assert x.argmax() == 1 and (-x).argmin() == 1
    same(hijax.lift(jnp.sort)(-x), np.ma.array([np.inf, 0], mask=[0, 1]))
    assert hijax.lift(lambda x: lax.top_k(x, 1)[1])(x) == 1


def test_functions_that_jax_builds_from_others():
    exponentials = np.ma.exp(A)
    same(hijax.lift(jax.nn.softmax)(masked(A)), exponentials / exponentials.sum(1, keepdims=True))
    same(hijax.lift(jax.nn.relu)(masked(A)), np.ma.maximum(A, 0))
    same(hijax.lift(jnp.linalg.norm)(masked(A)), np.ma.sqrt((A * A).sum()))
    same(hijax.lift(jnp.average)(masked(A)), A.mean())
    same(hijax.lift(jnp.log2)(masked(A)), np.ma.log2(A))
    same(
        hijax.lift(lambda x: x.mean(1, where=A.data > 0))(masked(A)),
        np.ma.masked_less(A, 0).mean(1),
    )
    same(hijax.lift(lambda x: jax.nn.logsumexp(x, 1))(masked(A)), np.ma.log(exponentials.sum(1)))


def test_weights_and_ranks_count_only_what_is_present():
    weights = np.float32([1, 2, 3, 4])
    same(hijax.lift(jnp.average)(masked(A[::2]), 1, weights), np.ma.average(A[::2], 1, weights))
    for f, q in (jnp.quantile, 0.3), (jnp.percentile, 30):
        same(hijax.lift(f)(masked(A), q), np.ma.asarray(np.quantile(A.compressed(), 0.3)))


def test_a_quantile_along_an_axis():
    found = hijax.lift(lambda x: jnp.percentile(x, jnp.array([50, 100]), axis=1))(masked(A))
    same(found, np.ma.stack([np.ma.median(A, 1), A.max(1)]))
    same(hijax.lift(lambda x: jnp.quantile(x, 0.5, axis=0))(masked(A)), np.ma.median(A, 0))


def test_covariances_count_the_pairs_that_are_present():
    x = np.ma.masked_greater(np.sin(np.arange(24, dtype="float32") ** 2).reshape(3, 8), 0.7)
    same(hijax.lift(jnp.cov)(masked(x)), np.ma.cov(x))
    deviations = np.sqrt(np.diag(np.ma.cov(x)))
    same(hijax.lift(jnp.corrcoef)(masked(x)), np.ma.cov(x) / np.outer(deviations, deviations))
    with pytest.raises(hijax.MaterializationError, match="has a rule for `cov`"):
        hijax.lift(lambda x: jnp.cov(x, rowvar=False))(masked(x))


def test_top_k():
    values, places = hijax.lift(lambda x: lax.top_k(x, 2))(masked(A))
    same(values, -np.ma.sort(-A, 1)[:, :2])
    assert places[0].tolist() == [2, 0]


def test_lookups_and_padding():
    x = masked(A)
    same(hijax.lift(lambda x, n: lax.dynamic_slice(x, (n, n), (2, 2)))(x, jnp.int32(1)), A[1:, 1:3])
    same(hijax.lift(lambda x: jnp.pad(x[0], 1))(x), np.ma.concatenate([[0], A[0], [0]]))
    same(hijax.lift(lambda x: jnp.roll(x, 1, 1))(x), A[:, [3, 0, 1, 2]])
    same(hijax.lift(jnp.tril)(x), np.ma.where(np.tri(3, 4), A, 0))
    filled = hijax.lift(lambda x: x[0].at[jnp.array([1, 2, 9])].get(mode="fill", fill_value=1))(x)
    same(filled, np.ma.concatenate([A[0, 1:3], [1]]))


def test_a_loop_or_a_branch_that_starts_from_a_plain_array():
    total = lambda xs: lax.scan(lambda carry, x: (carry + x, None), jnp.zeros(4), xs)[0]
    same(hijax.lift(total)(masked(A[::2])), A[0] + A[2])
    either = hijax.lift(lambda flag, x: lax.cond(flag, lambda: x, lambda: jnp.ones((3, 4))))
    same(either(True, masked(A)), A)
    same(either(False, masked(A)), np.ma.ones((3, 4)))


@pytest.mark.parametrize(
    "f",
    [
        lambda x: jnp.log(x) * jnp.sqrt(x) / x,
        lambda x: x * A.data,
        lambda x: jax.nn.softmax(x) + jax.nn.relu(x) + jax.nn.softplus(x) + jax.nn.gelu(x),
        lambda x: x.std(1) + x.max(1) + x.prod(1) + jnp.median(x, 1) + lax.cumlogsumexp(x, 1)[:, 3],
        lambda x: jnp.sort(x) @ x.T,
    ],
)
def test_what_lies_under_the_mask_changes_no_derivative(f):
    loss = lambda data: (hijax.lift(f)(masked(data, A.mask)).filled(0) ** 2).sum()
    derivatives = jax.jit(lambda data: (jax.grad(loss)(data), jax.hessian(loss)(data)))
    for with_nan, with_seven in zip(derivatives(A.data), derivatives(A.filled(7))):
        assert np.isfinite(with_nan).all() and with_nan.any()
        np.testing.assert_array_equal(with_nan, with_seven)


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["plain", "jit"])
def test_a_mean_that_was_differentiated_as_a_plain_one_is_refused(compile_):
    gradient = compile_(jax.grad(lambda levels, x: jnp.mean((x - levels) ** 2)))
    with pytest.raises(hijax.MaterializationError, match="Put lift inside"):
        hijax.lift(gradient)(jnp.zeros(4), masked(A))


@pytest.mark.parametrize(
    "f", [jnp.fft.fft, lambda x: jnp.arange(9.0)[x.astype(int)], lambda x: jnp.linalg.inv(x[:, :3])]
)
def test_what_has_no_rule_is_refused(f):
    with pytest.raises(hijax.MaterializationError):
        hijax.lift(f)(masked(A))


def test_a_lookup_of_windows_moves_the_mask_with_them():
    windows = lambda x: jax.vmap(lambda at: lax.dynamic_slice(x, at, (2, 2)))(
        np.array([[0, 1], [1, 2]])
    )
    same(hijax.lift(windows)(masked(A)), np.ma.stack([A[:2, 1:3], A[1:, 2:]]))


def test_what_fills_in_for_a_window_out_of_bounds_is_not_missing():
    whole, starts = lax.GatherDimensionNumbers((1, 2), (), (0,)), np.array([[0], [9]])
    f = lambda x: lax.gather(x, starts, whole, A.shape, mode="fill", fill_value=5)
    same(hijax.lift(f)(masked(A)), np.ma.stack([A, np.full(A.shape, 5)]))
