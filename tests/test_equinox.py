"""`hijax.equinox`, against Equinox's own transformations of the dense model."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax import equinox as heqx
from hijax_qarray import QArray, quantize, quantize_tree
from hijax_tuple import make_tup

X = np.linspace(-1, 1, 8, dtype=np.float32)


def mlp(seed=0):
    model = eqx.nn.MLP(8, 4, 16, 1, key=jax.random.key(seed))
    return quantize_tree(model, "int4", select="weight", axis=-1)


def loss(model, x):
    return jnp.sum(model(x) ** 2)


def close(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        np.testing.assert_allclose(x, y, atol=1e-5)


def test_filter_jit_compiles_once_for_each_static_value():
    traces = []

    def scaled(model, x, factor):
        traces.append(factor)
        return factor * loss(model, x)

    lifted = hijax.lift(scaled, strict=True)
    for seed, factor in (0, 1), (1, 1), (1, 1.0):
        found = heqx.filter_jit(lifted)(mlp(seed), X, factor=factor)
        close(found, loss(hijax.materialize(mlp(seed)), X))
    assert list(map(type, traces)) == [int, float]


def test_filter_jit_returns_a_module_and_takes_one_as_the_function():
    model = heqx.filter_jit(mlp)(0)
    assert isinstance(model.layers[0].weight, QArray) and model.activation is jax.nn.relu
    for model in mlp(0), mlp(1):
        close(heqx.filter_jit(model)(X), hijax.materialize(model)(X))


def test_filter_jit_of_a_method():
    class Layer(eqx.Module):
        weight: jax.Array

        @heqx.filter_jit
        def __call__(self, x):
            return self.weight @ x

    q = quantize(jnp.outer(X, X))
    close(Layer(q)(X), hijax.materialize(q) @ X)


@pytest.mark.parametrize(
    "donate, deleted",
    [("none", [False, False]), ("all", [True, True]), ("warn-except-first", [False, True])],
)
def test_donation(donate, deleted):
    first, second = (quantize(n * jnp.outer(X, X)) for n in (1, 2))
    heqx.filter_jit(donate=donate)(lambda a, b: (2 * a, 2 * b))(b=second, a=first)
    assert [q.qvalue.is_deleted() for q in (first, second)] == deleted


def test_gradients_are_those_of_the_dense_model():
    model, lifted = mlp(), hijax.lift(loss, strict=True)
    expected = eqx.filter_jit(eqx.filter_value_and_grad(loss))(hijax.materialize(model), X)
    close(heqx.filter_jit(heqx.filter_value_and_grad(lifted))(model, X), expected)
    with_aux = heqx.filter_grad(has_aux=True)(lambda m, x: (heqx.filter_jit(lifted)(m, x), x))
    close(with_aux(model, x=X), (expected[1], X))


def test_the_filters():
    leaves = [quantize(jnp.ones((2, 2))), make_tup(1, 2.0), make_tup(1, 2), np.arange(2), X, 1.0]
    assert list(map(heqx.is_array, leaves)) == [True] * 5 + [False]
    assert list(map(heqx.is_inexact_array, leaves)) == [True, True, False, False, True, False]


def test_mistakes():
    with pytest.raises(ValueError, match="`donate` must be one of"):
        heqx.filter_jit(donate="first")
    with pytest.raises(ValueError, match="Only the first argument"):
        heqx.filter_grad(loss, argnums=1)


def test_serialising_a_module(tmp_path):
    hijax.save(tmp_path / "mlp.safetensors", mlp(0))
    like = eqx.filter_eval_shape(eqx.nn.MLP, 8, 4, 16, 1, key=jax.random.key(1))
    found = hijax.load(tmp_path / "mlp.safetensors", like=like)
    assert eqx.tree_equal(hijax.to_arrays(found), hijax.to_arrays(mlp(0)))


def test_a_jitted_module_shows_its_weights():
    jitted, model = heqx.filter_jit(mlp()), hijax.materialize(mlp())
    weights = lambda tree: jax.tree.leaves(eqx.filter(hijax.materialize(tree), eqx.is_array))
    close(weights(jitted), weights(eqx.filter_jit(model)))
    close(jitted(X), model(X))
