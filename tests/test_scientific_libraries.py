"""Sparse, low-rank and quantized matrices in Lineax, Diffrax and NumPyro, against dense arrays."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import numpyro
import pytest
import scipy.linalg

import hijax
from helpers import close, normal, wide
from hijax_qarray import quantize
from hijax_rank1 import low_rank
from hijax_sparse import diags, sparse

pytestmark = [pytest.mark.promotes, pytest.mark.slow]

N = 8
strict = functools.partial(hijax.lift, strict=True)
BAND = np.float32(4 * np.eye(N) - np.eye(N, k=1) - 2 * np.eye(N, k=-1))
U, B = normal(N, 2), normal(N)
MATRICES = {
    "sparse": lambda: sparse(BAND),
    "low rank": lambda: hijax.lift(lambda k: k + 9 * jnp.eye(N))(low_rank(U, U[::-1].T)),
    "quantized": lambda: quantize(BAND, "int4"),
}


def shifted(u):
    return hijax.lift(lambda k: k + jnp.eye(len(u)))(low_rank(u, u.T))


@pytest.mark.parametrize("kind", MATRICES)
def test_an_operator_is_solved_and_differentiated(kind):
    def loss(a, b):
        x = lx.linear_solve(hijax.lineax.operator(a), b, lx.GMRES(1e-5, 1e-5)).value
        return jnp.sum(x**2), x

    a = MATRICES[kind]()
    (of_a, of_b), x = hijax.jit(jax.grad(loss, (0, 1), has_aux=True))(a, B)
    expected = np.linalg.solve(wide(a), B)
    adjoint = np.linalg.solve(wide(a).T, 2 * expected)
    close(x, expected)
    close(of_b, adjoint)
    close(of_a, -np.outer(adjoint, expected) * (BAND != 0 if kind == "sparse" else 1))


def test_what_else_lineax_asks_of_an_operator():
    dense = BAND[:, :5] * (1 + 1j)
    op = hijax.lineax.operator(sparse(dense))
    assert (op.out_size(), op.in_size(), lx.is_symmetric(op)) == (N, 5, False)
    np.testing.assert_array_equal(lx.conj(op).T.as_matrix(), dense.conj().T)
    np.testing.assert_array_equal(lx.materialise(op).matrix, dense)
    square = hijax.lineax.operator(sparse(BAND), lx.tridiagonal_tag)
    close(lx.diagonal(square), np.diag(BAND))
    close(
        np.concatenate(lx.tridiagonal(square)),
        np.concatenate([np.diag(BAND, k) for k in (0, -1, 1)]),
    )
    lower = hijax.lineax.operator(sparse(np.tril(BAND)), lx.lower_triangular_tag)
    assert lx.is_upper_triangular(lower.T) and not lx.is_lower_triangular(lower.T)
    with pytest.raises(TypeError, match="one matrix"):
        hijax.lineax.operator(sparse(np.stack([BAND, BAND])))


OPERATORS = {
    "matrix": lambda a, tag: lx.MatrixLinearOperator(a, tag),
    "function": lambda a, tag: lx.FunctionLinearOperator(
        lambda x: a @ x, jax.ShapeDtypeStruct((N,), a.dtype), tag
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_lift_reaches_into_a_solve(name):
    def loss(a):
        op = OPERATORS[name](a + a.T, lx.positive_semidefinite_tag)
        return jnp.sum(lx.linear_solve(op, B, lx.CG(1e-6, 1e-6)).value ** 2)

    value, gradient = hijax.jit(jax.value_and_grad(strict(loss)))(sparse(BAND))
    twin = jax.value_and_grad(lambda a: jnp.sum(jnp.linalg.solve(a + a.T, B) ** 2))(BAND)
    close(value, twin[0])
    close(gradient, twin[1] * (BAND != 0))


def closing_over(x, tag):
    with jax.core.eval_context():
        pattern = diags(np.ones(len(x), "f"))
    product = lambda y: pattern.with_values(2 + x[:, 0] ** 2) @ y
    return lx.FunctionLinearOperator(product, jax.ShapeDtypeStruct((len(x),), x.dtype), tag)


LARGE = {
    "sparse": lambda x, tag: hijax.lineax.operator(diags(2 + x[:, 0] ** 2), tag),
    "closed over": closing_over,
    "low rank": lambda x, tag: hijax.lineax.operator(shifted(x), tag),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_solve_and_its_gradient_take_linear_memory(name):
    def loss(x):
        op = LARGE[name](x, lx.positive_semidefinite_tag)
        return lx.linear_solve(op, jnp.ones(len(x)), lx.CG(1e-4, 1e-4)).value.sum()

    x = normal(20_000, 1) / 100
    compiled = hijax.jit(jax.grad(loss)).lower(x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500 * len(x)
    by_hand = lambda x: len(x) - x.sum() ** 2 / (1 + jnp.sum(x**2))
    twin = by_hand if name == "low rank" else lambda x: jnp.sum(1 / (2 + x**2))
    close(compiled(x), jax.grad(twin)(x), 1e-3)


@pytest.mark.parametrize("product", [jnp.dot, hijax.jit(hijax.lift(jnp.dot))], ids=["jax", "hijax"])
def test_a_solve_closes_over_a_matrix_that_jax_would_pass_as_an_argument(product):
    diagonal = np.linspace(1, 2, 300, dtype="f")
    a, b = diags(diagonal), jnp.ones(300)
    op = lx.FunctionLinearOperator(
        lambda x: product(a, x), jax.eval_shape(lambda: b), lx.positive_semidefinite_tag
    )
    close(lx.linear_solve(op, b, lx.CG(1e-6, 1e-6)).value, 1 / diagonal)
    assert a.nbytes == 3 * diagonal.nbytes


@pytest.mark.parametrize(("kind", "solver"), [("sparse", "Tsit5"), ("low rank", "Euler")])
def test_a_diffrax_integration(kind, solver):

    def final(a):
        term = diffrax.ODETerm(lambda t, y, a: -(a @ y))
        solution = diffrax.diffeqsolve(
            term, getattr(diffrax, solver)(), 0, 0.1, 1e-3, B, a, max_steps=128
        )
        return solution.ys[-1].sum()

    a = MATRICES[kind]()
    value, gradient = hijax.jit(jax.value_and_grad(strict(final)))(a)
    exact, slope = scipy.linalg.expm_frechet(-0.1 * wide(a).T, np.outer(np.ones(N), B))
    tolerance = 1e-4 if solver == "Tsit5" else 2e-2
    close(value, (exact.T @ B).sum(), tolerance)
    close(gradient, -0.1 * slope * (BAND != 0 if kind == "sparse" else 1), tolerance)


def test_a_numpyro_model():
    from numpyro import distributions, infer

    def model(design, y):
        weights = numpyro.sample("weights", distributions.Normal().expand([N]))
        numpyro.sample("y", distributions.Normal(design @ weights, 1.0), obs=y)

    sampler = infer.MCMC(infer.NUTS(model), num_warmup=150, num_samples=400, progress_bar=False)
    sampler.run(jax.random.key(0), sparse(BAND), 5 * B)
    mean = np.linalg.solve(BAND.T @ BAND + np.eye(N), BAND.T @ (5 * B))
    np.testing.assert_allclose(sampler.get_samples()["weights"].mean(0), mean, atol=0.1)


def test_a_numpyro_density_with_a_low_rank_covariance():

    def model(covariance):
        u = numpyro.sample("u", numpyro.distributions.Normal().expand([N, 2]))
        likelihood = strict(lambda c: B @ jnp.linalg.solve(c, B) + jnp.linalg.slogdet(c)[1])
        numpyro.factor("y", -0.5 * likelihood(covariance(u)))

    def gradient(covariance):
        density = lambda u: numpyro.infer.util.log_density(model, (covariance,), {}, {"u": u})[0]
        return hijax.jit(jax.grad(density))(U)

    close(gradient(shifted), gradient(lambda u: u @ u.T + jnp.eye(N)))
