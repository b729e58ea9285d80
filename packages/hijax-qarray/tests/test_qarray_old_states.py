"""Optimizer states that releases saved resume, and reach what the dense run does.

The files in data/states come from running this file with each release installed, as
`python test_qarray_old_states.py 0.1.0`.
"""

import pathlib
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hijax
import hijax_qarray
from hijax_qarray import QuantizedOptimizer, quantize, quantize_tree

DATA = pathlib.Path(__file__).absolute().parent / "data" / "states"
RELEASES = "0.1.0", "0.1.1", "0.2.0"
# A step moves an entry by a fiftieth of an int4 code, so most of the progress is in the masters.
TX, STEPS = optax.adam(4e-3), 10


def wave(*shape):
    return jnp.sin(jnp.arange(np.prod(shape), dtype=jnp.float32).reshape(shape) ** 2)


def start(release):
    params = {"bias": wave(4), "kernel": quantize(wave(16, 4), "int4", axis=0, group_size=8)}
    params["half"] = quantize(wave(4, 8).astype(jnp.bfloat16), "nf4", symmetric=False)
    if release != "0.1.0":
        parts = jnp.int8(wave(16) * 9), jnp.array(True)
        params["rotated"] = hijax_qarray.Transformed(params["kernel"], *parts, "io", -2, 8)
        scale = hijax_qarray.from_codes(
            np.arange(1, 9).reshape(4, 2), np.full(4, 0.125), format="uint6", blocks=(None,)
        )
        options = {"format": "uint4", "blocks": (1, 8), "offset": -np.ones((4, 2), np.float32)}
        params["nested"] = hijax_qarray.from_codes(
            np.arange(64).reshape(4, 16) % 16, scale, **options
        )
    return params


def slopes(params):
    """They do not depend on the weights, so rounding does not change the path."""
    return jax.tree.map(lambda w: wave(*w.shape[::-1]).T + 0.1, params)


def train(optimizer, params, state):
    step = jax.jit(lambda params, state: optimizer.step(slopes(params), state, params))
    for _ in range(STEPS):
        params, state = step(params, state)
    return params, state


def dense_run(params):
    params = jax.tree.map(lambda w: w.astype(jnp.float32), hijax.materialize(params))
    state, update = TX.init(params), jax.jit(TX.update)
    for _ in range(2 * STEPS):
        updates, state = update(slopes(params), state)
        params = optax.apply_updates(params, updates)
    return params


def check_resumes(release, params, state):
    params, state = train(QuantizedOptimizer(TX), params, state)
    assert state.inner[0].count == 2 * STEPS
    first = start(release)
    for (name, wanted), master in zip(dense_run(first).items(), state.master, strict=True):
        assert jax.typeof(params[name]) == jax.typeof(first[name])
        # The masters of a bfloat16 weight began with more digits than it shows.
        found = params[name] if master is None else master
        np.testing.assert_allclose(found, wanted, atol=4e-3 if name == "half" else 1e-5)


def template(release, key=None):
    return start(release), QuantizedOptimizer(TX, key=key).init(start(release))


@pytest.mark.promotes
@pytest.mark.parametrize("release", RELEASES)
def test_masters_resume(release):
    check_resumes(release, *hijax.load(DATA / f"{release}.safetensors", like=template(release)))


@pytest.mark.promotes
@pytest.mark.parametrize("release", RELEASES)
def test_a_pickle_holds_the_same(release):
    params, (master, is_state) = pickle.loads((DATA / f"{release}.pickle").read_bytes())
    saved, state = hijax.load(DATA / f"{release}.safetensors", like=template(release))
    assert jax.tree.map(jax.typeof, params) == jax.tree.map(jax.typeof, saved)
    assert is_state is type(state)
    found, wanted = hijax.materialize([(params, master), (saved, state.master)])
    jax.tree.map(np.testing.assert_array_equal, found, wanted)


@pytest.mark.promotes
@pytest.mark.parametrize("release", RELEASES)
def test_a_key_resumes(release):
    like = template(release, jax.random.key(5))
    before, state = hijax.load(DATA / f"{release}-key.safetensors", like=like)
    params, state = train(QuantizedOptimizer(TX, key=jax.random.key(5)), before, state)
    assert state.master is None and state.inner[0].count == 2 * STEPS
    np.testing.assert_allclose(params["bias"], dense_run(start(release))["bias"], atol=1e-5)
    change = hijax.materialize(params["kernel"]) - hijax.materialize(before["kernel"])
    assert 0.02 < -jnp.mean(change * jnp.sign(slopes(params)["kernel"])) < 0.06


def nnx_start():
    from flax import nnx

    import hijax.nnx

    model = nnx.Linear(16, 4, kernel_init=lambda _, shape, dtype: wave(*shape), rngs=nnx.Rngs(0))
    model = quantize_tree(model, "int4", select="kernel", axis=0)
    return model, hijax.nnx.Optimizer(model, TX, wrt=nnx.Param)


def nnx_train(model, optimizer):
    from flax import nnx

    step = nnx.jit(lambda model, opt: opt.update(model, slopes(nnx.state(model))))
    for _ in range(STEPS):
        step(model, optimizer)
    return model, optimizer


@pytest.mark.promotes
@pytest.mark.parametrize("release", RELEASES[1:])
def test_residuals_resume(release):
    pytest.importorskip("flax.nnx", reason="it fails on JAX 0.12.2", exc_type=ImportError)
    model, optimizer = nnx_train(*hijax.load(DATA / f"{release}-nnx.safetensors", like=nnx_start()))
    found = hijax.materialize(model.kernel.get_value()) + optimizer.residuals["kernel"][...]
    np.testing.assert_allclose(found, dense_run(nnx_start()[0].kernel.get_value()), atol=1e-5)


def after_two_gradients(tx, state=None):
    first, second = wave(2, 64, 64)
    state = jax.jit(tx.update)(first, tx.init(first))[1] if state is None else state
    return state, jax.jit(tx.update)(second, state)[0]


@pytest.mark.promotes
@pytest.mark.parametrize("release", RELEASES[2:])
def test_an_8_bit_state_resumes(release):
    small = hijax_qarray.quantized_state(TX)
    state = hijax.load(DATA / f"{release}-8-bit.safetensors", like=small.init(wave(64, 64)))
    found, wanted = after_two_gradients(small, state)[1], after_two_gradients(TX)[1]
    assert jnp.linalg.norm(found - wanted) < 0.05 * jnp.linalg.norm(wanted)


if __name__ == "__main__":
    release = sys.argv[1]
    DATA.mkdir(exist_ok=True)
    params, state = train(QuantizedOptimizer(TX), *template(release))
    hijax.save(DATA / f"{release}.safetensors", (params, state))
    (DATA / f"{release}.pickle").write_bytes(pickle.dumps((params, (state.master, type(state)))))
    key = jax.random.key(0)
    hijax.save(
        DATA / f"{release}-key.safetensors",
        train(QuantizedOptimizer(TX, key=key), *template(release, key)),
    )
    if release != "0.1.0":
        hijax.save(DATA / f"{release}-nnx.safetensors", nnx_train(*nnx_start()))
    if release in RELEASES[2:]:
        state = after_two_gradients(hijax_qarray.quantized_state(TX))[0]
        hijax.save(DATA / f"{release}-8-bit.safetensors", state)
