"""What JAX's own functions cannot do with hi values, as docs/limits.md lists it.

Each is a strict expected failure, beside the hijax form that works.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hijax
from hijax._adapter.version import JAX
from hijax_qarray import dequantize, quantize
from hijax_rank1 import lora
from hijax_tuple import make_tup

P = jax.P


class Plain:
    """JAX's functions, under the names that hijax gives them."""

    def __getattr__(self, name):
        return getattr(jax, name, None) or getattr(lax, name)


def placed(value):
    assert value.qvalue.sharding.spec[0] == "i"


def fetched(m, q):
    assert isinstance(m.device_get(q).qvalue, np.ndarray)


def leak_checked(m, q):
    with jax.checking_leaks():
        m.jit(lambda q: dequantize(q) + 1)(q)


def constrained(m, q):
    mesh = jax.make_mesh((8,), ("i",), (jax.sharding.AxisType.Auto,))
    with jax.set_mesh(mesh):
        jax.jit(lambda q: m.with_sharding_constraint(q, P("i")))(q)


def split(q):
    return hijax.device_put(q, P("i"))


def rows():
    return jax.NamedSharding(jax.sharding.get_mesh(), P("i"))


def mapped_shard_map(m, q):
    spec = jax.typeof(q).partition_spec(P("i"))
    stack = hijax.device_put(hijax.vmap(lambda _: q)(jnp.ones(2)), P(None, "i"))
    jax.jit(m.vmap(m.shard_map(dequantize, in_specs=spec, out_specs=P("i"))))(stack)


def mapped_jit(m, q):
    assert jax.typeof(jax.jit(m.vmap(m.jit(dequantize)))(split(q))).sharding.spec[0] == "i"


def eager_shard_map(m, q):
    m.shard_map(dequantize, in_specs=jax.typeof(q).partition_spec(P("i")), out_specs=P("i"))(
        split(q)
    )


def solved(q):
    return jax.scipy.sparse.linalg.cg(lambda v: v + v @ q[:4], jnp.ones(4))[0]


FLAGS = np.arange(8) % 2 == 0
ALWAYS = True

# For each: a call that takes the module to use, and whether this JAX's own function fails.
LIMITS = {
    "vmap with a constant result": (lambda m, q: m.vmap(lambda _: q)(FLAGS), ALWAYS),
    "vmap of cond": (
        lambda m, q: m.vmap(lambda f, q: m.cond(f, lambda: q, lambda: q * 2))(FLAGS, q),
        ALWAYS,
    ),
    "vmap of a carry that becomes batched": (
        lambda m, q: m.vmap(lambda x: m.fori_loop(0, 2, lambda *_: x, quantize(jnp.ones(4))))(q),
        ALWAYS,
    ),
    "vmap of jit along a sharded axis": (mapped_jit, ALWAYS),
    "vmap of shard_map": (mapped_shard_map, ALWAYS),
    "scan without length": (lambda m, q: m.scan(lambda c, x: (c, x), 0, q), ALWAYS),
    "stop_gradient": (lambda m, q: jax.jit(lambda q: dequantize(m.stop_gradient(q)))(q), ALWAYS),
    "in_shardings": (lambda m, q: m.jit(dequantize, in_shardings=rows())(split(q)), JAX >= (0, 11)),
    "out_shardings": (
        lambda m, q: placed(m.jit(lambda q: q, out_shardings=rows())(q)),
        JAX >= (0, 11),
    ),
    "device_put": (lambda m, q: placed(m.device_put(q, P("i"))), ALWAYS),
    "device_get": (fetched, ALWAYS),
    "reshard": (lambda m, q: placed(m.reshard(q, P("i"))), ALWAYS),
    "with_sharding_constraint": (constrained, ALWAYS),
    "shard_map with a plain spec": (
        lambda m, q: jax.jit(m.shard_map(dequantize, in_specs=P("i"), out_specs=P("i")))(split(q)),
        ALWAYS,
    ),
    "eager shard_map": (eager_shard_map, ALWAYS),
    "checkpoint with a hi result": (
        lambda m, q: jax.jit(lambda q: dequantize(m.checkpoint(lambda q: q * 2)(q)))(q),
        JAX < (0, 12),
    ),
    "cg": (lambda m, q: m.jit(solved)(q), ALWAYS),
    "checking_leaks": (leak_checked, JAX < (0, 11)),
}


@pytest.mark.parametrize("name", LIMITS)
def test_hijax_can(name, hijax_mesh):
    LIMITS[name][0](hijax, quantize(np.ones((8, 4))))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.xfail(fails, reason="use hijax's function"))
        for name, (_, fails) in LIMITS.items()
    ],
)
def test_jax_cannot(name, hijax_mesh):
    LIMITS[name][0](Plain(), quantize(np.ones((8, 4))))


@pytest.mark.xfail(reason="use hijax.to_arrays")
@pytest.mark.parametrize(
    "use",
    [
        lambda q: jax.jit(lambda q: jax.debug.print("{}", q))(q),
        lambda q: jax.jit(lambda q: jax.pure_callback(np.float32, jnp.ones(()), q))(q),
        lambda q: jax.export.export(jax.jit(dequantize))(q).call(q),
    ],
    ids=["debug.print", "callbacks", "export"],
)
def test_functions_that_know_only_arrays(use):
    jax.block_until_ready(use(quantize(np.ones((8, 4)))))


@pytest.mark.parametrize("jacobian", [jax.jacfwd, jax.hessian])
@pytest.mark.parametrize(
    "opened", [True, pytest.param(False, marks=pytest.mark.xfail(reason="use hijax.to_arrays"))]
)
def test_jacobians_of_values_whose_tangents_are_not_arrays(jacobian, opened):
    ones = jnp.ones((2, 2))
    for value, f in (make_tup(1.0, 2.0), lambda t: t[0] * t[1]), (lora(ones, ones, ones), jnp.sum):
        found = jacobian(lambda x, f=f: f(hijax.from_arrays(x)))(
            hijax.to_arrays(value) if opened else value
        )
        assert any(leaf.any() for leaf in jax.tree.leaves(found))
