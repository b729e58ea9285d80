"""Derivatives whose places are not those of their matrix."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_sparse import from_coo, sparse

DENSE, EYE = np.float32([[0, 1, 0], [0, 0, 2], [3, 0, 0]]), np.eye(3, dtype=np.float32)
X = np.float32([1, 10, 100])
plus_eye = hijax.lift(lambda a: a + jnp.eye(3), strict=True)
UNUSED = {
    "ignored": lambda a: 1.0,
    "not taken": lambda a: jax.lax.cond(False, lambda: (a @ X).sum(), lambda: 0.0),
    "not taken in hijax.cond": lambda a: hijax.cond(False, lambda: (a @ X).sum(), lambda: 0.0),
}


@pytest.mark.parametrize("name", UNUSED)
def test_the_gradient_of_an_unused_matrix_is_a_sound_zero(name):
    gradient = jax.grad(UNUSED[name])(a := sparse(DENSE))
    stepped = a - 0.1 * gradient
    assert not gradient.to_coo()[-1].any()
    assert len(stepped.to_coo()[-1]) == 3
    assert_array_equal(hijax.materialize(plus_eye(gradient)), EYE)
    assert_array_equal(hijax.materialize(plus_eye(stepped)), DENSE + EYE)
    assert_array_equal(hijax.materialize(gradient + sparse(EYE)), EYE)
    assert_array_equal(hijax.materialize(hijax.apply_tangent(gradient, a)), DENSE)


@pytest.mark.parametrize("compile_", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_tangent_is_read_by_its_places(compile_):
    a = sparse(DENSE).T
    push = compile_(lambda tangent: jax.jvp(lambda a: a @ X, (a,), (tangent,))[1])
    assert_array_equal(push(sparse(DENSE.T)), DENSE.T @ X)
    partly = from_coo([2, 0, 0], [1, 0, 2], np.float32([9, 0, 7]), (3, 3))
    assert_array_equal(push(partly), partly.toarray() @ X)


def test_a_tangent_outside_the_pattern_is_not_ignored():
    push = lambda tangent: jax.jvp(lambda a: a @ X, (sparse(DENSE),), (tangent,))[1]
    with pytest.raises(ValueError, match="does not store"):
        push(sparse(EYE))
    assert np.isnan(jax.jit(push)(sparse(EYE))).all()


def test_a_step_outside_the_pattern_is_refused_and_the_advice_works():
    a, tangent = sparse(DENSE).with_capacity(6), sparse(DENSE + EYE)
    with pytest.raises(ValueError, match="does not store"):
        hijax.apply_tangent(a, tangent)
    with pytest.raises(Exception, match="does not store"):
        jax.jit(hijax.apply_tangent)(a, tangent).block_until_ready()
    within = a.with_values(tangent[a.rows, a.cols])
    assert_array_equal(hijax.apply_tangent(a, within).toarray(), 2 * DENSE)
    stack = sparse(np.stack([DENSE, EYE]))
    assert_array_equal(hijax.vmap(hijax.apply_tangent)(stack, stack).values, 2 * stack.values)


def test_an_optimizer_reads_a_gradient_by_its_places():
    a, optimizer = sparse(DENSE), hijax.Optimizer(optax.sgd(0.5))
    step = lambda gradient: optimizer.step(gradient, optimizer.init(a), a)[0].toarray()
    for run in step, hijax.jit(step):
        assert_array_equal(run(sparse(DENSE.T).T), DENSE / 2)
    with pytest.raises(ValueError, match="does not store"):
        step(sparse(EYE))


@pytest.mark.parametrize("dense", [DENSE, DENSE * (DENSE == 2)], ids=["three entries", "one"])
def test_second_derivatives_in_every_order(dense):
    a, loss = sparse(dense), lambda a: jnp.sum((a @ X) ** 2)
    of_scale = lambda t: loss(a.with_values(t * a.values))
    orders = itertools.product([jax.jacfwd, jax.jacrev], repeat=2)
    found = jax.jit(lambda t: [outer(inner(of_scale))(t) for outer, inner in orders])(0.5)
    assert_allclose(found, 2 * loss(dense), rtol=1e-6)
    stepped = lambda a: loss(hijax.apply_tangent(a, jax.grad(loss)(a), -1e-5))
    twin = jax.grad(lambda a: loss(a - 1e-5 * jax.grad(loss)(a) * np.sign(dense)))(dense)
    assert_allclose(jax.jit(jax.grad(stepped))(a).toarray(), twin * np.sign(dense), rtol=1e-5)


def test_a_cotangent_is_read_by_its_places():
    a = sparse(DENSE)
    _, pull = jax.vjp(lambda values: a.with_values(values).T, a.values)
    assert_array_equal(*pull(sparse(DENSE.T)), [1, 2, 3])
