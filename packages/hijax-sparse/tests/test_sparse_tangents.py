"""Derivatives whose places are not those of their matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hijax
from hijax_sparse import sparse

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
    partly = np.float32([[5, 0, 7], [0, 0, 0], [0, 9, 0]])
    assert_array_equal(push(sparse(partly)), (partly * (DENSE.T != 0)) @ X)


def test_a_cotangent_is_read_by_its_places():
    a = sparse(DENSE)
    _, pull = jax.vjp(lambda values: a.with_values(values).T, a.values)
    assert_array_equal(*pull(sparse(DENSE.T)), [1, 2, 3])
