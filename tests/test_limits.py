"""What JAX's own functions cannot do with hi values, as docs/limits.md lists it.

Each function here takes the module to use. With JAX it is a strict expected failure.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax._jax.version import JAX
from hijax_qarray import dequantize, quantize
from hijax_tuple import make_tup

P = jax.P
# Every row reaches 127, so that int8 holds each value exactly.
DENSE = np.arange(32, dtype=np.float32).reshape(8, 4) * [1, -1, 2, 0] + np.float32([0, 0, 0, 127])
FLAGS = np.arange(8) % 2 == 0


class Plain:
    """JAX's functions, under the names that hijax gives them."""

    def __getattr__(self, name):
        return getattr(jax, name, None) or getattr(lax, name)


def same(value, expected):
    assert_array_equal(hijax.materialize(value), expected)


def placed(value):
    assert value.qvalue.sharding.spec[:1] == ("i",)
    same(value, DENSE)


def split(q):
    return hijax.device_put(q, P("i"))


def rows():
    return jax.NamedSharding(jax.sharding.get_mesh(), P("i"))


def spec_of(q):
    return jax.typeof(q).partition_spec(P("i"))


def mapped_constant(m, q):
    same(m.vmap(lambda _: q)(FLAGS), [DENSE] * 8)


def mapped_cond(m, q):
    chosen = m.vmap(lambda flag, q: m.cond(flag, lambda: q, lambda: q * 2))(FLAGS, q)
    same(chosen, DENSE * (2 - FLAGS[:, None]))


def mapped_carry(m, q):
    same(m.vmap(lambda x: m.fori_loop(0, 2, lambda *_: x, quantize(jnp.ones(4))))(q), DENSE)


def mapped_jit(m, q):
    assert jax.typeof(jax.jit(m.vmap(m.jit(dequantize)))(split(q))).sharding.spec[0] == "i"


def mapped_shard_map(m, q):
    stack = hijax.device_put(hijax.vmap(lambda _: q)(jnp.ones(2)), P(None, "i"))
    f = m.shard_map(dequantize, in_specs=spec_of(q), out_specs=P("i"))
    same(jax.jit(m.vmap(f))(stack), [DENSE] * 2)


def scanned(m, q):
    same(m.scan(lambda total, x: (total + dequantize(x), None), jnp.zeros(4), q)[0], DENSE.sum(0))


def stopped(m, q):
    f = lambda q: (dequantize(m.stop_gradient(q)) * dequantize(q)).sum()
    same(jax.jit(jax.grad(f))(q), DENSE)


def in_shardings(m, q):
    f = m.jit(lambda q: q, in_shardings=rows())
    placed(f(hijax.device_get(q)))


def fetched(m, q):
    assert isinstance(getattr(m.device_get(q), "qvalue", None), np.ndarray)


def constrained(m, q):
    with jax.set_mesh(jax.make_mesh((8,), ("i",), (jax.sharding.AxisType.Auto,))):
        placed(jax.jit(lambda q: m.with_sharding_constraint(q, P("i")))(hijax.device_get(q)))


def plain_spec(m, q):
    same(jax.jit(m.shard_map(dequantize, in_specs=P("i"), out_specs=P("i")))(split(q)), DENSE)


def eager_shard_map(m, q):
    same(m.shard_map(dequantize, in_specs=spec_of(q), out_specs=P("i"))(split(q)), DENSE)


def gathered(m, q):
    gather = lambda q: dequantize(m.all_gather(q, "i", tiled=True))[None]
    same(hijax.shard_map(gather, in_specs=P("i"), out_specs=P("i"))(split(q)), [DENSE] * 8)


def auto_axes(m, q):
    transform = hijax.auto_axes if m is hijax else jax.sharding.auto_axes
    placed(jax.jit(transform(lambda q: q, out_sharding=P("i")))(q))


def checkpointed(m, q):
    same(jax.jit(lambda q: dequantize(m.checkpoint(lambda q: q * 2)(q)))(q), DENSE * 2)


def solved(m, q):
    def solve(q):
        return jax.scipy.sparse.linalg.cg(lambda v: 1e4 * v + q.T @ (q @ v), jnp.ones(4))[0]

    expected = np.linalg.solve(1e4 * np.eye(4) + DENSE.T @ DENSE, np.ones(4))
    assert_allclose(m.jit(solve)(q), expected, rtol=1e-3)


def leak_checked(m, q):
    with jax.checking_leaks():
        same(m.jit(lambda q: dequantize(q) + 1)(q), DENSE + 1)


def observed(m, q):
    seen = []
    jax.block_until_ready(jax.jit(lambda q: m.debug.callback(seen.append, q))(q))
    jax.effects_barrier()
    assert_array_equal([q.qvalue for q in seen], [DENSE])


def called_back(m, q):
    total = lambda q: np.sum(q.qvalue, dtype=np.float32)
    same(jax.jit(lambda q: m.pure_callback(total, jnp.ones(()), q))(q), DENSE.sum())


def exported(m, q):
    same(m.export.export(jax.jit(dequantize))(q).call(q), DENSE)


def jacobian(m, q):
    found = m.jacfwd(lambda t: t[0] * t[1])(make_tup(2.0, 3.0))
    assert (found[0], found[1]) == (3, 2)


def reverse_jacobian(m, q):
    found = m.jacrev(lambda t: t[0] * t[1])(make_tup(2.0, 3.0))
    assert (found[0], found[1]) == (3, 2)


def mapped(m, q):
    same(m.map(dequantize, q, batch_size=3), DENSE)


def out_shardings(m, q):
    placed(m.jit(lambda q: q, out_shardings=rows())(q))


def put(m, q):
    placed(m.device_put(q, P("i")))


def resharded(m, q):
    placed(m.reshard(q, P("i")))


REASON = "JAX's own function cannot do this with a hi value, as docs/limits.md lists"
# For each: what JAX's own function raises in this version, if anything.
LIMITS = {
    mapped_constant: AttributeError if JAX < (0, 11) else ValueError,
    mapped_cond: ValueError,
    mapped_carry: AttributeError if JAX < (0, 11) else ValueError,
    mapped_jit: AssertionError,
    mapped_shard_map: TypeError,
    scanned: ValueError,
    mapped: AssertionError if JAX < (0, 12) else ValueError,
    stopped: AttributeError,
    in_shardings: None if JAX < (0, 11) else NotImplementedError,
    out_shardings: None if JAX < (0, 11) else NotImplementedError,
    put: AttributeError if JAX < (0, 11) else NotImplementedError,
    fetched: hijax.MaterializationError,
    resharded: AssertionError if JAX < (0, 12) else None,
    constrained: NotImplementedError,
    plain_spec: TypeError,
    eager_shard_map: AttributeError,
    gathered: NotImplementedError,
    auto_axes: AssertionError if JAX < (0, 12) else None,
    checkpointed: ValueError if JAX < (0, 12) else None,
    solved: AttributeError,
    leak_checked: IndexError if JAX < (0, 11) else None,
    observed: AttributeError,
    called_back: AttributeError,
    exported: ValueError,
    jacobian: TypeError,
    reverse_jacobian: AttributeError,
}


@pytest.mark.parametrize("use", LIMITS)
def test_hijax_can(use, hijax_mesh):
    use(hijax, quantize(DENSE))


@pytest.mark.parametrize(
    "use",
    [
        pytest.param(use, marks=pytest.mark.xfail(bool(error), raises=error, reason=REASON))
        for use, error in LIMITS.items()
    ],
)
def test_jax_cannot(use, hijax_mesh):
    use(Plain(), quantize(DENSE))
