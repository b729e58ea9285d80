import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from helpers import close, normal
from hijax_rank1 import (
    LowRank,
    Rank1,
    Rank1Ty,
    approximate,
    factors,
    inner,
    logdet,
    lora,
    low_rank,
    matmul_r1,
    norm,
    outer,
    recompress,
    slogdet,
    solve,
    trace,
)


def test_types_and_factors():
    r1, lr = outer(normal(6), normal(5)), low_rank(normal(3, 6, 2), normal(3, 2, 5))
    assert (str(jax.typeof(r1)), str(jax.typeof(lr))) == ("r1[6,5]", "lr[3,6,5]{rank=2}")
    assert jax.typeof(r1) == Rank1Ty((6, 5)) == jax.typeof(Rank1(*jax.jit(factors)(r1)))
    assert jax.grad(lambda a: matmul_r1(normal(2, 6), a).sum())(r1).shape == (6, 5)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, functools.partial(hijax.lift, strict=True)])
@pytest.mark.parametrize(
    ("expression", "cls", "rank"),
    [
        (lambda a, b: a.mT, LowRank, 2),
        (lambda a, b: -b / 4, Rank1, 1),
        (lambda a, b: a - 2 * b, LowRank, 3),
        (lambda a, b: a @ b.mT, LowRank, 1),
        (lambda a, b: (a + b)[1, 1:4], LowRank, 3),
        (lambda a, b: b.astype(jnp.bfloat16), Rank1, 1),
    ],
)
def test_operators_keep_it_factored(expression, cls, rank, wrap):
    a, b = low_rank(normal(3, 6, 2), normal(3, 2, 5)), outer(normal(3, 6), normal(3, 5))
    result = wrap(expression)(a, b)
    assert (type(result), result.rank) == (cls, rank)
    close(
        hijax.materialize(result),
        expression(*hijax.materialize((a, b))),
        1e-2 if result.dtype == jnp.bfloat16 else 1e-5,
    )


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_linear_algebra_with_batch_axes(dtype):
    a = low_rank(normal(3, 6, 2).astype(dtype) / 4, normal(3, 2, 6).astype(dtype))
    dense = np.asarray(a.left, float) @ np.asarray(a.right, float)
    system, b, rtol = (
        dense + 3 * np.eye(6),
        normal(6).astype(dtype),
        1e-5 if dtype == jnp.float32 else 2e-2,
    )
    results = trace(a), norm(a), inner(a, a), solve(3.0, a, b), logdet(3.0, a), recompress(a, 2)
    references = (
        np.trace(dense, axis1=1, axis2=2),
        np.linalg.norm(dense, axis=(1, 2)),
        (dense**2).sum(axis=(1, 2)),
        np.linalg.solve(system, np.asarray(b, float)),
        np.linalg.slogdet(system)[1],
        dense,
    )
    for result, reference in zip(results, references):
        assert result.dtype == dtype
        close(result, reference, rtol)


def test_a_negative_determinant():
    a = outer(jnp.array([-3.0, 0]), jnp.array([1.0, 0]))
    close(slogdet(1.0, a), [-1, np.log(2)])
    assert jnp.isnan(logdet(1.0, a))


def test_the_norm_of_a_small_difference():
    left, right = normal(50, 3), normal(3, 40)
    close(
        norm(low_rank(left * 1.001, right) - low_rank(left, right)),
        jnp.linalg.norm(left @ right) / 1000,
        1e-2,
    )
    assert not jax.grad(norm)(outer(jnp.zeros(2), jnp.zeros(2))).any()


@pytest.mark.parametrize("values", [(2, 2, 1, 1), (1, 1, 1, 1), (3, 0, 0, 0), (0, 0, 0, 0)])
def test_gradients_are_finite_where_singular_values_repeat(values):
    x = jnp.diag(jnp.array(values, float))
    loss = lambda x: jnp.sum(hijax.materialize(approximate(x, 2)) * normal(4, 4))
    gradient = jax.grad(loss)(x)
    assert jnp.isfinite(gradient).all()
    if values == (2, 2, 1, 1):
        step = 1e-2 * normal(4, 4, seed=1)
        close(jnp.vdot(gradient, step), (loss(x + step) - loss(x - step)) / 2, 1e-2)


N = 50_000
MIXED = hijax.lift(lambda x, a: jax.lax.dot(x, a, preferred_element_type=jnp.float32))
LOSSES = {
    "rank 1": lambda u, v, x: jnp.sum(matmul_r1(x, outer(u[:, 0], v[0])) ** 2),
    "operators": lambda u, v, x: jnp.sum(
        hijax.lift(jnp.matmul)(x, 2 * low_rank(u, v).T + outer(u[:, 1], v[0])) ** 2
    ),
    "narrow operand": lambda u, v, x: jnp.sum(MIXED(x.astype("bfloat16"), low_rank(u, v)) ** 2),
    "factored product": lambda u, v, x: jnp.sum(
        matmul_r1(x, low_rank(u, v) @ low_rank(v.T, u.T)) ** 2
    ),
    "rows": lambda u, v, x: jnp.sum(low_rank(u, v)[jnp.array([5, 2])] * x[:2]),
    "scalars": lambda u, v, x: (lambda a: trace(a) + norm(a * u[0, 0]) + inner(a, a.T))(
        low_rank(u, v)
    ),
    "gaussian": lambda u, v, x: (lambda a: x[0] @ solve(2 + v[0] ** 2, a, x[0]) + logdet(2.0, a))(
        low_rank(u, u.T)
    ),
    "recompress": lambda u, v, x: jnp.sum(matmul_r1(x, recompress(low_rank(u, v), 2)) ** 2),
}


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_that_end_on_the_factors_stay_small(name):
    gradient = jax.grad(LOSSES[name], (0, 1))
    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((N, 4), (4, N), (8, N))]
    assert hijax.jit(gradient).lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 100e6
    args = normal(12, 4), normal(4, 12), normal(8, 12)
    jax.tree.map(close, hijax.jit(gradient)(*args), jax.jit(gradient)(*args))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: outer(jnp.arange(2), jnp.arange(2)), "floating-point dtype"),
        (lambda: low_rank(normal(4, 2), normal(3, 4)), "rank is 2 in `left`, but 3"),
        (
            lambda: matmul_r1(normal(2, 3), outer(normal(4), normal(4))),
            "must agree on the contracted axis",
        ),
        (lambda: trace(normal(2, 2)), "takes a Rank1 or a LowRank"),
        (lambda: solve(1.0, outer(normal(2), normal(3)), normal(2)), "needs a square matrix"),
        (
            lambda: solve(normal(3), outer(normal(2), normal(2)), normal(2)),
            "diagonal of solve must broadcast",
        ),
        (lambda: solve(1.0, outer(normal(2), normal(2)), normal(3)), "needs 2 rows in b"),
        (lambda: recompress(outer(normal(4), normal(4)), 2), "from 1 to 1"),
        (lambda: approximate(normal(4), 1), "floating-point matrix"),
        (lambda: hijax.vmap(norm)(outer(normal(4), normal(4))), "Cannot map axis 0 of r1"),
        (
            lambda: jax.grad(lambda a: factors(a)[0].sum())(outer(normal(2), normal(2))),
            "Cannot differentiate the components",
        ),
    ],
)
def test_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_third_derivative_of_recompress_is_refused():
    f = lambda t: norm(recompress(low_rank(t * normal(4, 2), normal(2, 4)), 1))
    with pytest.raises(NotImplementedError, match="recompress has two derivatives"):
        jax.jit(jax.jacfwd(jax.jacfwd(jax.jacfwd(f)))).trace(1.0)


def test_shardings_come_from_the_factors(hijax_mesh):
    col = jax.device_put(normal(8), jax.P("i"))
    a = outer(col, normal(5))
    assert str(jax.typeof(a)) == "r1[8@i,5]"
    with pytest.raises(TypeError, match="uses a mesh axis twice"):
        outer(col, col)
    x = jax.device_put(normal(2, 8), jax.P(None, "i"))
    with pytest.raises(TypeError, match="Pass `out_sharding`"):
        matmul_r1(x, a)
    close(matmul_r1(x, a, out_sharding=jax.P()), normal(2, 8) @ np.asarray(hijax.materialize(a)))


@pytest.mark.parametrize(
    ("dtype", "entry", "weight"), [(jnp.float32, 1 + 2j, 1.0), (jnp.float16, 1e4, 1e-8)]
)
@pytest.mark.promotes
def test_gradients_with_mixed_dtypes(dtype, entry, weight):
    w, x = outer(jnp.ones(2, dtype), jnp.ones(3, dtype)), jnp.array([[entry, entry]])
    loss = lambda w, product=jnp.matmul: jnp.abs(product(x, w)).sum() * weight
    wanted = jax.grad(loss)(hijax.materialize(w))
    close(jax.grad(hijax.lift(loss))(w), wanted)
    close(jax.grad(loss)(w, matmul_r1), wanted)


def test_a_cast_to_a_narrower_range_converts_the_whole_matrix():
    big, small = jnp.full((2, 1), 1e6), jnp.full((1, 2), 1e-6)
    cancelling = lora(jnp.full((2, 2), 1e6), big, -jnp.ones((1, 2)))
    for a in outer(big[:, 0], small[0]), low_rank(big, small), cancelling:
        wanted = hijax.materialize(a).astype(jnp.float16)
        np.testing.assert_array_equal(hijax.materialize(a.astype(jnp.float16)), wanted)


@pytest.mark.parametrize("rank_axis", [None, "i"])
def test_materializing_a_batch_of_one_on_a_mesh(hijax_mesh, rank_axis):
    base, left, right = normal(1, 4, 3), normal(1, 4, 8), normal(1, 8, 3)
    wanted = np.asarray(left) @ np.asarray(right)
    left = jax.device_put(left, jax.P(None, None, rank_axis))
    right = jax.device_put(right, jax.P(None, rank_axis))
    close(hijax.materialize(low_rank(left, right)), wanted)
    close(hijax.materialize(lora(base, left, right)), np.asarray(base) + wanted)


def test_an_unreduced_product_with_a_lora(hijax_mesh):
    base, left = (jax.device_put(normal(8, n), jax.P("i")) for n in (4, 2))
    w, x = lora(base, left, normal(2, 4)), jax.device_put(normal(3, 8), jax.P(None, "i"))

    def product(w):
        partial = jnp.einsum("ij,jk->ik", x, w, out_sharding=jax.P(unreduced={"i"}))
        return jax.reshard(partial, jax.P())

    close(jax.jit(hijax.lift(product))(w), np.asarray(x) @ np.asarray(hijax.materialize(w)))


def test_a_lora_on_a_16_bit_low_rank_base_stays_factored_when_cast_up():
    left, right = (normal(*shape).astype(jnp.bfloat16) for shape in [(4, 2), (2, 3)])
    cast = hijax.lift(lambda w: w.astype(jnp.float32), strict=True)
    found = cast(lora(low_rank(left, right), np.float32(left), np.float32(right)))
    assert isinstance(found.base, LowRank)
    close(hijax.materialize(found), 2 * np.float32(left) @ np.float32(right))


@pytest.mark.parametrize("side", [0, 1])
def test_a_stack_meets_an_array_whose_batch_axis_is_elsewhere(side):
    a, x = low_rank(normal(3, 4, 2), normal(3, 2, 4)), normal(5, 3, 4)
    f = lambda a, x: jax.lax.dot_general(
        *((x, a) if side else (a, x)), (((2,), (2,)), ((1,), (0,)) if side else ((0,), (1,)))
    )
    shifted = hijax.lift(lambda a: a + 8 * jnp.eye(4)[None])(a)
    for matrix in a, hijax.lift(jnp.linalg.inv)(shifted):
        found = hijax.jit(hijax.lift(f, strict=True))(matrix, x)
        close(hijax.materialize(found), f(hijax.materialize(matrix), x))
