import jax
import jax.numpy as jnp
import optax
import pytest

import hijax
from hijax_qarray import QArray, QuantizedOptimizer, dequantize, quantize, quantize_like


def problem(dtype=jnp.float32):
    keys = jax.random.split(jax.random.key(0), 3)
    x = jax.random.normal(keys[0], (256, 32))
    target, start = (jax.random.normal(key, (32, 8)) / 32**0.5 for key in keys[1:])
    loss = lambda p: jnp.mean((x @ p["w"] + p["b"] - x @ target) ** 2)
    return hijax.lift(loss), {"w": quantize(start.astype(dtype), axis=0), "b": jnp.ones(8)}


def train(step, carry):
    return hijax.jit(lambda carry: hijax.fori_loop(0, 3000, lambda _, c: step(*c), carry))(carry)


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.promotes
def test_small_updates_add_up(stochastic):
    loss, params = problem(jnp.bfloat16)
    optimizer = QuantizedOptimizer(optax.adam(7e-4), key=jax.random.key(1) if stochastic else None)
    step = lambda params, state: optimizer.step(jax.grad(loss)(params), state, params)
    trained, state = train(step, (params, optimizer.init(params)))
    assert jax.typeof(trained["w"]) == jax.typeof(params["w"])
    assert (state.master is None) == stochastic
    assert loss(params) > 2 and loss(trained) < 0.02


@pytest.mark.parametrize(("rate", "learns"), [(7e-4, False), (7e-3, True)])
@pytest.mark.promotes
def test_plain_requantizing_loses_them_but_keeps_large_ones(rate, learns):
    loss, params = problem()
    optimizer = optax.adam(rate)

    def step(params, state):
        updates, state = optimizer.update(jax.grad(loss)(params), state)
        w = quantize_like(dequantize(params["w"]) + updates["w"], params["w"])
        return {"w": w, "b": params["b"] + updates["b"]}, state

    trained, _ = train(step, (params, optimizer.init(hijax.materialize(params))))
    assert isinstance(trained["w"], QArray)
    assert loss(trained) < 0.02 if learns else loss(trained) > 0.5


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_apply_tangent_keeps_the_type(format):
    x, tangent = jax.random.normal(jax.random.key(0), (2, 4, 32))
    q = quantize(x.astype(jnp.bfloat16), format)
    wanted = quantize_like(
        dequantize(quantize(x.astype(jnp.bfloat16).astype("f4"), format)) - tangent / 2, q
    )
    for step in hijax.apply_tangent, hijax.jit(hijax.apply_tangent):
        moved = step(q, tangent, -0.5)
        assert jax.typeof(moved) == jax.typeof(q)
        assert (dequantize(moved) == dequantize(wanted)).all()
        assert (dequantize(step(q, tangent, 0.0)) == dequantize(q)).all()
