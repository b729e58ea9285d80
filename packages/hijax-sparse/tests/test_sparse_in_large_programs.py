"""Ordinary code on a matrix whose dense form would take 40 GB."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse as ss
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_sparse import sparse

N = 100_000
strict = functools.partial(hijax.lift, strict=True)
BAND = ss.diags_array(np.float32([1, 2, 3]), offsets=[-1, 0, 2], shape=(N, N), dtype="f").tocsr()
D, EDGE = np.linspace(1, 2, N, dtype="f"), np.arange(0, N, 10)
EYE, SCALE = ss.eye_array(N), ss.diags_array(D)
INSIDE = ss.diags_array(np.float32(np.arange(N) % 10 > 0))
eye, zeros = functools.partial(jnp.eye, N), functools.partial(jnp.zeros, (N, N))

PROGRAMS = {
    "diagonal products": (
        lambda a, d: jnp.diag(d) @ a.T @ jnp.diag(d),
        lambda a: SCALE @ a.T @ SCALE,
    ),
    "diagonals first": (lambda a, d: jnp.diag(d) @ (2 * eye()) @ a, lambda a: 2 * SCALE @ a),
    "blocks": (
        lambda a, d: jnp.block([[zeros(), eye()], [-a, jnp.diag(d)]]),
        lambda a: ss.block_array([[None, EYE], [-a, SCALE]]),
    ),
    "kron": (
        lambda a, d: jnp.kron(jnp.eye(5000), a[:9, :9]),
        lambda a: ss.kron(ss.eye_array(5000), a[:9, :9]),
    ),
    "boundary": (
        lambda a, d: a.at[EDGE].set(0).at[:, EDGE].set(0).at[EDGE, EDGE].set(1),
        lambda a: INSIDE @ a @ INSIDE + EYE - INSIDE,
    ),
    "into zeros": (
        lambda a, d: zeros().at[5:, 5:].set(a[5:, 5:]),
        lambda a: ss.block_diag([ss.csr_array((5, 5)), a[5:, 5:]]),
    ),
}


@pytest.mark.promotes
@pytest.mark.parametrize("name", PROGRAMS)
def test_eye_diag_and_zeros_stay_sparse(name):
    (ours, theirs), a = PROGRAMS[name], sparse(BAND)
    compiled = hijax.jit(strict(ours)).lower(a, D).compile()
    memory = compiled.memory_analysis()
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes < 500 * N
    assert abs(compiled(a, D).tocsr() - theirs(BAND)).max() < 1e-5


def test_a_diagonal_times_an_array_is_not_built_either():
    layer = strict(lambda a, d, x: jnp.diag(d) @ (a @ (x @ jnp.diag(d))))
    compiled = hijax.jit(layer).lower(a := sparse(BAND), D, D).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 500 * N
    assert_allclose(compiled(a, D, D), D * (BAND @ D**2), rtol=1e-5)


def test_a_matrix_past_the_end_of_a_stack_is_all_nan():
    dense, index, x = np.float32([np.eye(3), np.zeros((3, 3))]), jnp.array([0, 7]), jnp.ones(3)
    taken = lambda stack: jnp.take(stack, index, axis=0)
    assert_array_equal(strict(lambda s: taken(s) @ x)(sparse(dense)), taken(dense) @ x)
    for use in lambda s: s, lambda s: s.sum(1), lambda s: jnp.einsum("pij,pj", s, jnp.ones((2, 3))):
        found = hijax.lift(lambda s, use=use: use(taken(s)))(sparse(dense))
        assert_array_equal(hijax.materialize(found), use(taken(dense)))
