"""Outside `jit`, loops, branches and `shard_map` compile once, and never run a stale program."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_qarray import dequantize, quantize

P = jax.P
COMPILATIONS = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: (
        event.endswith("backend_compile_duration") and COMPILATIONS.append(event)
    )
)


def size(q):
    return jnp.abs(dequantize(q)).sum()


def sharded(q, w):
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    body = lambda q: (size(q) + size(w) / 2)[None]
    return hijax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"))(q).sum()


# Each gives `size(q) + size(w)`, with new functions at each call, which close over `w`.
CALLS = {
    "scan": lambda q, w: hijax.scan(lambda c, x: (c + size(x) + size(w) / 2, ()), 0.0, q)[0],
    "map": lambda q, w: hijax.map(lambda x: size(x) + size(w) / 2, q, batch_size=1).sum(),
    "cond": lambda q, w: hijax.cond(True, lambda x: size(x) + size(w), size, q),
    "switch": lambda q, w: hijax.switch(1, [size, lambda x: size(x) + size(w)], q),
    "fori_loop": lambda q, w: hijax.fori_loop(0, 1, lambda _, c: c + size(w), size(q)),
    "while_loop": lambda q, w: hijax.while_loop(
        lambda c: c[0] < 1, lambda c: (c[0] + 1, c[1] + size(w)), (0, size(q))
    )[1],
    "shard_map": sharded,
}


def values(seed):
    return [quantize(x) for x in np.random.default_rng(seed).standard_normal((2, 2, 4), np.float32)]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jacfwd, jax.grad])
def test_a_second_call_compiles_nothing(name, transform):
    if transform is jax.grad and name == "while_loop":
        transform = lambda f: lambda q, w: jax.jvp(lambda q: f(q, w), (q,), (dequantize(q),))[1]
    f, first, second = transform(CALLS[name]), values(0), values(1)
    expected = transform(lambda q, w: size(q) + size(w))(*second)
    f(*first)
    assert COMPILATIONS
    before = len(COMPILATIONS)
    found = f(*second)
    assert len(COMPILATIONS) == before
    assert_allclose(found, expected, rtol=1e-6)


def test_a_body_with_a_custom_derivative_compiles_once(defaults):
    run = lambda q: hijax.map(lambda x: jax.checkpoint(jax.nn.relu)(dequantize(x)), q)
    first, second = values(0)
    run(first)
    before = len(COMPILATIONS)
    found = run(second)
    assert len(COMPILATIONS) == before
    assert_array_equal(found, np.maximum(dequantize(second), 0))


@pytest.mark.parametrize(
    "pair",
    [(2.0, 3.0), (0.0, -0.0), (np.float32(1), np.float32(2)), (np.ones(1), np.zeros(1))],
    ids=str,
)
def test_a_body_that_reads_a_changed_variable_gets_its_new_value(pair):
    state = {}
    body = lambda x: 1 / jax.jit(lambda x: x * state["factor"])(x).sum()
    for state["factor"] in pair:
        assert_allclose(hijax.map(body, jnp.ones(1))[0], body(jnp.ones(())))


def test_bodies_that_differ_only_inside_a_custom_derivative(defaults):
    for factor in 2.0, 3.0, np.float32([4]), np.float32([5]):
        f = jax.custom_jvp(lambda x, factor=factor: x * factor)
        f.defjvps(lambda dot, *_: dot)
        assert hijax.cond(True, f, f, jnp.ones(1)) == factor


def test_bodies_that_differ_only_in_a_derivative_rule(defaults):
    for slope in 2.0, 3.0:
        f = jax.custom_jvp(lambda x: x)
        f.defjvps(lambda dot, *_, slope=slope: slope * dot)
        hijax.cond(True, f, f, 1.0)
        assert jax.grad(lambda x, f=f: hijax.cond(True, f, f, x))(1.0) == slope


def test_bodies_that_differ_only_in_a_parameter():
    x = jnp.arange(8.0).reshape(2, 2, 2)
    for axis in 0, 1:
        assert_array_equal(hijax.map(lambda row, n=axis: row.sum(n), x), x.sum(axis + 1))
