"""`hijax.Optimizer` and `hijax.apply_tangent` keep every type, and every tie."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import hijax
from helpers import host_normal as normal
from helpers import import_nnx
from hijax_qarray import QuantizedOptimizer, quantize, quantize_tree
from hijax_rank1 import lora
from hijax_sparse import sparse

pytestmark = pytest.mark.promotes
X = normal(8, 3)


@hijax.hitype("... n")
class Eighths:
    """A type that rounds, and knows nothing of keys or masters."""

    count: jax.Array = hijax.component("... n")
    dtype = jnp.dtype("float32")

    def materialize(self):
        return self.count.astype(jnp.float32) / 8

    def apply_tangent(self, tangent, step):
        return Eighths(self.count + jnp.round(8 * step * tangent).astype(self.count.dtype))


def run(optimizer, params, loss, steps):
    advance = hijax.jit(lambda p, state: optimizer.step(jax.grad(hijax.lift(loss))(p), state, p))
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = advance(params, state)
    return params, state


@pytest.mark.parametrize("key", [None, 0])
def test_each_type_keeps_its_kind(key):
    pattern = np.float32(np.eye(8))
    params = {
        "sparse": sparse(pattern),
        "lora": lora(quantize(normal(8, 8), "int4"), normal(8, 2), normal(2, 8) / 9),
        "eighths": Eighths(jnp.zeros((8, 8), jnp.int8)),
    }
    key = None if key is None else jax.random.key(key)
    optimizer = QuantizedOptimizer(optax.sgd(0.01), key=key, frozen="lora/base")
    found, _ = run(optimizer, params, lambda p: sum((w @ X).sum() for w in p.values()), 20)
    assert jax.tree.map(jax.typeof, found) == jax.tree.map(jax.typeof, params)
    slope, dense = np.broadcast_to(X.sum(1), (8, 8)), hijax.materialize(found)
    np.testing.assert_allclose(dense["sparse"], pattern * (1 - 0.2 * slope), atol=1e-5)
    np.testing.assert_allclose(dense["eighths"], -0.2 * slope, atol=1 / 16)
    np.testing.assert_array_equal(found["lora"].base.qvalue, params["lora"].base.qvalue)
    assert (dense["lora"] @ X).sum() < (hijax.materialize(params["lora"]) @ X).sum() - 1


def test_any_type_that_was_edited_replaces_its_master():
    optimizer, slope = hijax.Optimizer(optax.sgd(0.01)), jnp.ones(3)
    _, state = optimizer.step(slope, optimizer.init(w := Eighths(jnp.int8([0, 0, 0]))), w)
    found, state = optimizer.step(slope, state, Eighths(jnp.int8([0, 8, 0])))
    assert found.count.tolist() == [0, 8, 0]
    np.testing.assert_allclose(state.master[0], [-0.02, 0.99, -0.02], atol=1e-6)


def test_mistakes():
    optimizer, ones = hijax.Optimizer(optax.sgd(1.0)), jnp.ones(4)
    with pytest.raises(ValueError, match="'w' became a q8.* after its optimizer was made"):
        optimizer.step({"w": ones}, optimizer.init({"w": ones}), {"w": quantize(ones)})
    with pytest.raises(ValueError, match="is for 1 parameters, but there are 2"):
        optimizer.step([ones] * 2, optimizer.init([ones]), [ones] * 2)
    with pytest.raises(TypeError, match="calibraton"):
        hijax.apply_tangent(quantize(ones), ones, calibraton="mse")
    with pytest.raises(ValueError, match="Unknown calibration"):
        QuantizedOptimizer(optax.sgd(1.0), calibration="max")


@pytest.fixture
def tied():
    nnx = import_nnx()
    first, second = (nnx.Linear(8, 8, rngs=nnx.Rngs(n)) for n in (0, 1))
    second.kernel = first.kernel
    return nnx.Sequential(first, second)


def kernel(model):
    assert model.layers[0].kernel is model.layers[1].kernel
    return hijax.materialize(model.layers[0].kernel.get_value())


def test_a_shared_variable_moves_by_the_sum_of_its_gradients(tied):
    loss = lambda model: model(X.T).sum()
    biases = [layer.bias[...] for layer in tied.layers]
    slope = jax.grad(lambda w: ((X.T @ w + biases[0]) @ w + biases[1]).sum())(kernel(tied))
    grads, optimizer = jax.grad(loss)(tied), hijax.Optimizer(optax.sgd(0.1))
    stepped, _ = optimizer.step(grads, optimizer.init(tied), tied)
    for model in stepped, hijax.apply_tangent(tied, grads, -0.1):
        np.testing.assert_allclose(kernel(model), kernel(tied) - 0.1 * slope, atol=1e-5)
    # Tangents that share the variable too have it once.
    np.testing.assert_array_equal(kernel(hijax.apply_tangent(tied, tied)), 2 * kernel(tied))


@pytest.mark.parametrize("move", [hijax.device_put, hijax.device_get])
def test_placing_keeps_a_tie(tied, move):
    for model in tied, quantize_tree(tied, select="kernel", axis=0):
        np.testing.assert_array_equal(kernel(move(model)), kernel(model))


def test_map_selected_unties_only_what_differs(tied):
    same = hijax.map_selected(lambda _, w: w, tied, "kernel", untie=True)
    np.testing.assert_array_equal(kernel(same), kernel(tied))
    apart = hijax.map_selected(lambda path, w: w + int(path[7]), tied, "kernel", untie=True)
    for n, layer in enumerate(apart.layers):
        np.testing.assert_array_equal(layer.kernel[...], kernel(tied) + n)
    assert hijax.map_selected(abs, {"a": 1}, "b", required=False) == {"a": 1}
