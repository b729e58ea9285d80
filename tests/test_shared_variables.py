"""What a Flax NNX model shares stays shared."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import hijax
from hijax_qarray import QArray, quantize_tree
from hijax_rank1 import attach_adapters, init_adapters

X = np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 8)


class Layers:
    """`first` and `second` share a kernel, and `again` is `other`."""

    def __init__(self, seed=0, tied=True):
        rngs = nnx.Rngs(seed)
        self.first, self.second, self.other = (nnx.Linear(8, 8, rngs=rngs) for _ in range(3))
        self.again = self.other if tied else nnx.Linear(8, 8, rngs=rngs)
        if tied:
            self.second.kernel = self.first.kernel

    def __call__(self, x):
        for layer in self.first, self.second, self.other, self.again:
            x = jnp.tanh(layer(x))
        return jnp.sum(x**2)


class Tied(Layers, nnx.Module):
    pass


class Opaque(Layers, nnx.Module, pytree=False):
    pass


class Cyclic(Tied):
    def __init__(self, seed=0):
        super().__init__(seed)
        self.first.owner = self.itself = self


every_model = pytest.mark.parametrize("make", [Tied, Opaque, Cyclic])


def is_tied(model):
    return (
        model.first.kernel is model.second.kernel
        and model.first.bias is not model.second.bias
        and model.again is model.other
        and getattr(model, "itself", model) is getattr(model.first, "owner", model) is model
    )


@every_model
def test_quantizing_keeps_ties_and_leaves_the_original(make):
    model = make()
    quantized = quantize_tree(model, select="kernel", axis=0)
    assert is_tied(quantized) and type(quantized) is make
    assert isinstance(quantized.second.kernel.get_value(), QArray)
    assert isinstance(model.second.kernel.get_value(), jax.Array)
    assert quantized.first.bias is not model.first.bias


def test_any_path_chooses_a_shared_leaf_and_it_is_seen_once():
    seen = []
    model = hijax.map_selected(lambda path, x: seen.append(path) or 2 * x, Tied(), "second/kernel")
    assert seen == ["second/kernel/value"]
    np.testing.assert_array_equal(model.first.kernel[...], 2 * Tied().first.kernel[...])


def test_sharing_state_with_the_original():
    model = nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    view = hijax.map_selected(lambda _, x: 2 * x, model, "scale|var", share_state=True)
    assert [n for n in ("bias", "mean", "scale", "var") if vars(view)[n] is vars(model)[n]] == [
        "mean"
    ]
    hijax.lift(view)(X)
    np.testing.assert_allclose(model.mean[...], 0.01 * X.mean(0), atol=1e-6)


def test_ties_between_the_models_of_one_tree():
    model = Tied()
    both = quantize_tree({"model": model, "head": [model.other]}, select="kernel", axis=0)
    assert both["head"][0] is both["model"].other


@every_model
def test_a_tied_weight_has_one_adapter(make):
    model = quantize_tree(make(), select="kernel", axis=0)
    adapters = init_adapters(jax.random.key(0), model, select="(first|second)/kernel", rank=2)
    assert len(adapters) == 1
    assert is_tied(attach_adapters(model, adapters))


def test_a_tied_gradient_is_the_sum_over_its_uses():
    model = quantize_tree(Tied(), select="kernel", axis=0)
    found = nnx.jit(nnx.grad(hijax.lift(Tied.__call__, strict=True)))(model, X)
    apart = jax.jit(jax.grad(Tied.__call__))(jax.tree.map(hijax.materialize, model), X)
    for name, twin in ("first", "second"), ("again", "other"):
        total = getattr(apart, name).kernel[...] + getattr(apart, twin).kernel[...]
        np.testing.assert_allclose(found[name].kernel[...], total, atol=1e-5)
