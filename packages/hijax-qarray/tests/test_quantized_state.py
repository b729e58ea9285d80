"""`quantized_state`, against the optimizers that it wraps, and short runs of each recipe."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hijax
from helpers import close, host_normal, import_nnx, normal
from hijax_qarray import QuantizedOptimizer, quantize_tree, quantized_state

each = pytest.mark.parametrize
PARAMS = {"w": normal(64, 128), "b": normal(128)}
# Its state is the last gradient, and it returns the one before, so it shows what rounding did.
DELAY = optax.GradientTransformation(
    lambda params: jax.tree.map(jnp.zeros_like, params), lambda new, old, _: (old, new)
)


def round_trip(x, count=0):
    tx = quantized_state(DELAY)
    state = tx.init(x)._replace(steps=jnp.uint32(count))
    return tx.update(x, tx.update(x, state)[1])[0]


def stepper(tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


def assert_same_bits(found, wanted):
    for x, y in zip(*(jax.tree.leaves(hijax.to_arrays(t)) for t in (found, wanted)), strict=True):
        assert np.asarray(x).tobytes() == np.asarray(y).tobytes()


@each("shape", [(64, 128), (4099,), (65, 65), (4096, 3), (3, 3, 32, 32)], ids=str)
def test_any_shape_takes_under_30_percent_and_small_entries_are_as_accurate_as_large(shape):
    x = jnp.asarray(host_normal(*shape) * 10 ** host_normal(*shape, seed=1).clip(-1, 1))
    assert hijax.nbytes(quantized_state(DELAY).init(x)) < 0.3 * x.nbytes
    np.testing.assert_allclose(round_trip(x), x, rtol=0.15)


def test_a_second_moment_never_becomes_zero_and_special_values_stay_where_they_are():
    x = np.float32(10 ** np.random.default_rng(0).uniform(-37, 38, (64, 128)))
    x[0], x[1, :2], x[2, 5], x[3] = 0, [0, np.inf], 0, 7
    x[4:6] = host_normal(2, 128)
    x[4, :4], x[5] = [np.nan, np.inf, -np.inf, 0], np.where(x[5] > 1, np.nan, 1)
    found, is_ordinary = np.asarray(round_trip(jnp.asarray(x))), np.isfinite(x) & (x != 0)
    np.testing.assert_array_equal(found[~is_ordinary], x[~is_ordinary])
    # 254 levels over 75 powers of ten are less than a factor of 2 apart.
    assert (np.abs(np.log2(found[is_ordinary] / x[is_ordinary])) < 1).all()
    assert (found[3] == 7).all()


def test_rounding_has_no_bias_and_is_new_at_each_step():
    x = normal(64, 128) ** 4
    draws = np.float64(jax.vmap(lambda n: round_trip(x, n))(jnp.arange(400))) / np.float64(x) - 1
    assert np.std(draws.mean(0)) < 1.2 * np.std(draws) / 20
    assert abs(draws.mean()) < 4 * np.std(draws) / np.sqrt(draws.size)


@pytest.mark.promotes
def test_adam_follows_gradients_of_very_different_sizes_as_they_shrink():
    sizes = jnp.asarray(10 ** np.random.default_rng(0).uniform(-6, 0, (64, 128)), jnp.float32)

    gradients = np.asarray(sizes) * (1 + host_normal(400, 64, 128))
    gradients[100:] /= 10

    def updates(tx):
        step = lambda state, gradient: tx.update(gradient, state)[::-1]
        return np.asarray(jax.lax.scan(step, tx.init(sizes), gradients)[1])

    adam = optax.adam(1.0, b2=0.99)
    found, wanted = updates(quantized_state(adam)), updates(adam)
    assert np.abs(found).max() < 1.5 * np.abs(wanted).max()
    for chosen in np.asarray(sizes < 1e-5), np.asarray(sizes > 0.1):
        np.testing.assert_allclose(found[-1][chosen].mean(), wanted[-1][chosen].mean(), rtol=0.03)


@each(
    "inner",
    [
        optax.adamw(1e-2, mu_dtype=jnp.bfloat16),
        optax.MultiSteps(optax.chain(optax.clip(1.0), optax.sgd(1e-2, momentum=0.9)), 2),
        optax.contrib.schedule_free_adamw(1e-2),
    ],
    ids=["adamw", "accumulation", "schedule-free"],
)
@pytest.mark.promotes
def test_other_optimizers(inner):
    moves = []
    for tx in inner, quantized_state(inner):
        params, state, step = PARAMS, tx.init(PARAMS), jax.jit(stepper(tx))
        for n in range(6):
            params, state = step(params, state, {"w": normal(64, 128, seed=n), "b": normal(128)})
        moves.append(jax.tree.map(jnp.subtract, params, PARAMS))
    close(moves[1]["w"], moves[0]["w"], 0.08)
    close(moves[1]["b"], moves[0]["b"], 1e-4)
    assert any(x.dtype == jnp.uint8 for x in jax.tree.leaves(state))


def test_extra_arguments_reach_the_optimizer():
    tx = optax.chain(quantized_state(optax.polyak_sgd()))
    found = tx.update(PARAMS, tx.init(PARAMS), PARAMS, value=3.0)[0]
    close(found["b"], -3 * PARAMS["b"] / optax.tree.norm(PARAMS) ** 2)


@each("through", ["hijax", "orbax"])
@pytest.mark.promotes
def test_a_donated_run_resumes_bit_for_bit(through, tmp_path):
    tx = quantized_state(optax.adam(1e-2))
    step = jax.jit(stepper(tx), donate_argnums=(0, 1))
    run = lambda pair: step(*step(*pair, PARAMS), jax.tree.map(jnp.sin, PARAMS))
    pair = run((jax.tree.map(jnp.copy, PARAMS), tx.init(PARAMS)))
    like = jax.eval_shape(lambda: (PARAMS, tx.init(PARAMS)))
    if through == "hijax":
        hijax.save(tmp_path / "run.safetensors", pair)
        restored = hijax.load(tmp_path / "run.safetensors", like=like)
    else:
        from orbax.checkpoint import StandardCheckpointer

        with StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "run", pair)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(tmp_path / "run", like)
    assert_same_bits(run(restored), run(pair))


@each("spec", [jax.P("i"), jax.P(None, "i")], ids=["rows", "through blocks"])
@pytest.mark.promotes
def test_the_codes_are_sharded_as_the_parameters(spec, hijax_mesh):
    tx, w = quantized_state(optax.adam(1e-2)), jax.device_put(PARAMS["w"], spec)
    step, start = jax.jit(stepper(tx)), tx.init(w)
    found, state = step(*step(w, start, w), w)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, start)
    assert jax.typeof(state.inner[0].nu).sharding == jax.typeof(w).sharding
    close(found - w, -2e-2 * jnp.sign(w), 0.05)


@pytest.mark.promotes
@each("has_master", [True, False])
def test_flax_nnx(has_master):
    nnx = import_nnx()
    import hijax.nnx

    model, tx, x = (
        nnx.Linear(64, 64, rngs=nnx.Rngs(0)),
        quantized_state(optax.adam(1e-2)),
        normal(8, 64),
    )
    if has_master:
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    else:
        model = quantize_tree(model, select="kernel", axis=0, gradients="int8")
        tx = QuantizedOptimizer(tx, key=jax.random.key(0))
        optimizer = hijax.nnx.Optimizer(model, tx, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(hijax.lift(lambda model: (model(x) ** 2).mean()))(model)
        optimizer.update(model, grads)
        return loss

    losses = [step(model, optimizer) for _ in range(20)]
    assert losses[-1] < losses[0] / 5
    assert sum(x.dtype == jnp.uint8 for x in jax.tree.leaves(nnx.state(optimizer))) == 2


def test_bad_arguments():
    with pytest.raises(TypeError, match="it goes inside"):
        quantized_state(QuantizedOptimizer(optax.adam(1.0)))
    with pytest.raises(ValueError, match="L-BFGS.*without quantized_state"):
        quantized_state(optax.lbfgs()).init(PARAMS)
    with pytest.raises(ValueError, match="at least 64"):
        quantized_state(optax.adam(1.0), min_size=8)
    with pytest.raises(TypeError, match="Get it from the `init`"):
        quantized_state(optax.adam(1.0)).update(PARAMS, optax.adam(1.0).init(PARAMS))


@pytest.mark.promotes
def test_each_recipe_learns_as_float32_does():
    """A network learns a noisy teacher from new examples at each step."""
    start, teacher = (
        {"in": normal(64, 64) / 8, "out": normal(64, 64, seed=1) / 8},
        normal(64, 64, seed=2) / 8,
    )

    def loss(params, key, count=128):
        x, noise = jax.random.normal(key, (2, count, 64))
        error = jnp.tanh(x @ params["in"]) @ params["out"] - jnp.tanh(x @ teacher) - 0.3 * noise
        return jnp.mean(error**2)

    def narrow(params, format="int8", gradients="int8"):
        return quantize_tree(
            params, format, select="", axis=0, activations=format, gradients=gradients
        )

    def train(optimizer, params, prepare=lambda params: params):
        def step(carry, key):
            grads = jax.grad(lambda params: hijax.lift(loss, strict=True)(prepare(params), key))
            return optimizer.step(grads(carry[0]), carry[1], carry[0]), None

        keys = jax.random.split(jax.random.key(0), 200)
        run = hijax.jit(
            lambda params: jax.lax.scan(step, (params, optimizer.init(params)), keys)[0]
        )
        params, state = run(params)
        held = hijax.nbytes((params, state)) / (2 * 64 * 64)
        return loss(hijax.materialize(params), jax.random.key(1), 4096), held

    adam = optax.adam(optax.cosine_decay_schedule(2e-2, 200))
    wanted, _ = train(hijax.Optimizer(adam), start)
    assert wanted < loss(start, jax.random.key(1), 4096) / 5
    fp8, _ = train(hijax.Optimizer(adam), start, lambda p: narrow(p, "fp8_e4m3", "fp8_e5m2"))
    optimizer = QuantizedOptimizer(quantized_state(adam), key=jax.random.key(2))
    no_master, held = train(optimizer, narrow(start))
    np.testing.assert_allclose([fp8, no_master], wanted, rtol=0.02)
    assert held < 3.5
