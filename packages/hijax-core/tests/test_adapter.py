"""What the adapter reads from JAX's programs, names and frames. A JAX that changes them fails here."""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import hijax
from hijax._jax import (
    calls,
    equations,
    forwarding,
    frames,
    matching,
    offsets,
    policies,
    records,
    structure,
    tracing,
)

X = jnp.arange(1.0, 4.0)


def program(f, *args):
    return tracing.trace(lambda *xs: jax.tree.leaves(f(*xs)), list(map(jax.typeof, args)))


def scanned(body, init=0.0):
    return lambda x: lax.scan(lambda c, y: (body(c, y), None), init, x)[0]


PAIR = jnp.ones(2), jnp.zeros(2)
DIFFERENT = {
    "the order of operands": (lambda c, y: c - y, lambda c, y: y - c),
    "a primitive": (lambda c, y: c + y, lambda c, y: c * y),
    "a literal": (lambda c, y: c + y * 2, lambda c, y: c + y * 3),
    "the sign of a zero": (lambda c, y: 1 / (y * 0.0), lambda c, y: 1 / (y * -0.0)),
    "a parameter": (lambda c, y: y**2, lambda c, y: y**3),
    "which value is returned": (lambda c, y: (c + y, c * y)[0], lambda c, y: (c + y, c * y)[1]),
    "an inner body": (
        lambda c, y: jax.jit(lambda y: y + 1)(y),
        lambda c, y: jax.jit(lambda y: y + 2)(y),
    ),
    "an inner constant": tuple(lambda c, y, a=a: jax.jit(lambda y: y + a.sum())(y) for a in PAIR),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_compiled_body_is_reused_only_for_the_same_program(name):
    for body in DIFFERENT[name]:
        found = hijax.scan(lambda c, y, body=body: (body(c, y), None), jnp.float32(0), X)[0]
        assert found == functools.reduce(body, X, jnp.float32(0))


def test_programs_are_compared_by_structure_and_types():
    def key(f, x):
        (equation,) = map(equations.Equation, program(f, x).jaxpr.eqns)
        return structure.of_equation(equation, with_rules=False)

    loop = lambda: scanned(lambda c, y: c + y.sum(), jnp.float32(0))
    assert key(loop(), X) == key(loop(), X) != key(loop(), X[:2])
    assert key(loop(), jnp.ones((3, 1))) != key(loop(), jnp.ones((3, 2)))


def loop_of(step):
    def run(a, b, limit, by):
        return lax.while_loop(lambda c: c[2] < limit, lambda c: step(*c, by), (a, b, 0.0))[:2]

    return run


# Each gives two results from the arguments `a, b, c, d`, and says which of those each equals.
FORWARDING = {
    "jit": (lambda a, b, c, d: jax.jit(lambda x, y: (y, -x))(a, b), [1, None]),
    "checkpoint": (lambda a, b, c, d: jax.checkpoint(lambda x, y: (y, x))(c, d), [3, 2]),
    "branches that agree": (
        lambda a, b, c, d: lax.cond(d > 0, lambda: (b, a), lambda: (b, c)),
        [1, None],
    ),
    "while": (loop_of(lambda a, b, n, by: (a + by, jax.jit(lambda x: x)(b), n + by)), [None, 1]),
    "while, checkpointed": (
        loop_of(lambda a, b, n, by: (jax.checkpoint(lambda x: x)(a), b * by, n + by)),
        [0, None],
    ),
    "while that swaps": (loop_of(lambda a, b, n, by: (b, a, n + by)), [None, None]),
    "while that takes a constant": (loop_of(lambda a, b, n, by: (by, by, n + by)), [None, None]),
    "scan": (
        lambda a, b, c, d: lax.scan(
            lambda s, _: ((s[0] + d, jax.checkpoint(lambda x: x)(s[1])), None), (a, b), length=2
        )[0],
        [None, 1],
    ),
    "scan that swaps": (
        lambda a, b, c, d: lax.scan(lambda s, _: (s[::-1], None), (a, b), length=3)[0],
        [None, None],
    ),
    "a custom derivative": (
        lambda a, b, c, d: (jax.custom_gradient(lambda x: (x, jnp.sin))(a), b),
        [None, 1],
    ),
}


@pytest.mark.parametrize("name", FORWARDING)
def test_a_result_is_traced_back_only_to_an_operand_that_it_equals(name):
    f, expected = FORWARDING[name]

    def run(*args):
        sources = map(forwarding.tracer_sources(), f(*args))
        assert [next((n for n, x in enumerate(args) if x is y), None) for y in sources] == expected

    jax.eval_shape(run, *[jnp.float32(1)] * 4)


OFFSETS = {
    "a sum": (lambda x, k: x + k, True),
    "a difference": (lambda x, k: k - x, True),
    "a literal": (lambda x, k: x + 1, True),
    "a constant alone": (lambda x, k: k, True),
    "an offset that is scaled later": (lambda x, k: k * jnp.flip(x + 1), True),
    "a join": (lambda x, k: jnp.concatenate([x, k]), True),
    "padding": (lambda x, k: jnp.pad(x, 1, constant_values=2), True),
    "a select": (lambda x, k: jnp.where(k > 1, x, k), True),
    "a write": (lambda x, k: k.at[jnp.array([1])].add(x[:1]), True),
    "a block": (lambda x, k: lax.dynamic_update_slice(x, k[:1], (1,)), True),
    "inside a jit": (lambda x, k: jax.jit(jnp.add)(x, k), True),
    "a product": (lambda x, k: x * k / k + k @ x, False),
    "zeros": (lambda x, k: x + jnp.zeros(3) + -jnp.zeros((3, 1)).sum(1), False),
    "a product with zero": (lambda x, k: x + (x + k) * 0, False),
    "a select of zeros": (lambda x, k: jnp.where(k > 1, x, 0), False),
    "a write into zeros": (lambda x, k: jnp.zeros(4).at[k.astype(int)].add(x), False),
    "a lookup": (lambda x, k: x[k.astype(int) - 1] + lax.dynamic_slice(x, (1,), (1,)), False),
}


@pytest.mark.parametrize("name", OFFSETS)
def test_an_added_constant_is_found(name):
    f, expected = OFFSETS[name]
    assert bool(f(jnp.zeros(3), X).any()) == expected
    assert offsets.has_offset(program(f, X, X), [True, False]) == expected


def test_a_backward_pass_and_a_derivative_are_told_from_other_code():
    f = lambda x: jnp.sin(x).sum()
    assert equations.has_backward_pass(program(jax.grad(f), X))
    assert not equations.has_backward_pass(program(jax.named_call(f, name="transpose(x)"), X))
    both = program(lambda x: (jax.grad(f)(x), jax.vmap(jnp.cos)(x)), X)
    assert [maker is not None for maker in equations.differentiated_results(both)] == [True, False]


def test_a_checkpoint_is_noticed():
    seen = []
    note = lambda x: seen.append(policies.is_in_checkpoint()) or x
    jax.eval_shape(lambda x: jax.checkpoint(lambda x: note(x))(note(x)), X)
    assert seen == [False, True]


@pytest.mark.parametrize("is_reverse", [False, True])
def test_custom_derivatives_are_recognised(is_reverse, defaults):
    f = jax.custom_gradient(lambda x: (x, jnp.sin)) if is_reverse else jax.nn.relu
    for g in f, jax.vmap(f):
        found = [calls.read(e) for e in equations.walk(program(g, X))]
        assert [c.is_reverse for c in found if isinstance(c, calls.CustomDerivative)] == [
            is_reverse
        ]


def test_calls_are_recognised_by_name_and_by_traceback():
    is_diag = lambda e, xs: [
        records.builds_from_little(e) and matching.single_call(e, jnp.diag, xs)
    ]
    assert all(equations.interpret(program(jnp.diag, X), [X], is_diag))

    def is_mean(f):
        found = []
        step = lambda e, xs: (
            found.append(bool(matching.equations_of_call(e, jnp.mean))) or e.bind(xs)
        )
        equations.replay(program(f, X), [X], step)
        return found

    assert is_mean(lambda x: -x.mean()) == [True, True, False]
    assert is_mean(lambda x: x.sum() / 3) == [False, False]


def test_the_callers_that_ask_for_an_array_are_recognised():
    class Probe:
        @property
        def __jax_array__(self):
            caller = sys._getframe(1)
            found = frames.is_array_operator(caller), frames.is_array_constructor(caller)
            seen.append((*found, frames.is_in_optax_update()))
            return lambda: X

        dtype, __add__ = np.dtype("float32"), lambda self, other: self

    for use, expected in [
        (lambda p: X * p, (True, False, False)),
        (lambda p: X @ p, (True, False, False)),
        (jnp.asarray, (False, True, False)),
        (jnp.array, (False, True, False)),
        (lambda p: jnp.einsum("i->", p), (False, False, False)),
        (lambda p: optax.apply_updates(p, X), (False, True, True)),
    ]:
        seen = []
        use(Probe())
        assert seen[0] == expected
