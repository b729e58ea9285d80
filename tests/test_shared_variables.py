"""What a Flax NNX model shares stays shared."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import hijax
from helpers import import_nnx
from hijax_qarray import QArray, quantize_tree
from hijax_rank1 import attach_adapters, init_adapters

nnx = import_nnx()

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


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def same_weights(found, expected):
    leaves = (jax.tree.leaves(hijax.to_arrays(nnx.state(model))) for model in (found, expected))
    for x, y in zip(*leaves, strict=True):
        np.testing.assert_array_equal(x, y)


@every_model
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_shared_weight_is_stored_once_and_loads_shared(make, file):
    model = quantize_tree(make(), select="kernel", axis=0)
    hijax.save(file, model)
    stored = sum(x.nbytes for x in safetensors.numpy.load_file(file).values())
    assert stored == hijax.nbytes(nnx.state(model))
    loaded = hijax.load(file, like=nnx.eval_shape(lambda: make(1)))
    assert is_tied(loaded)
    same_weights(loaded, model)
    with pytest.warns(UserWarning, match="like=model") as caught:
        plain = hijax.load(file)
    assert caught[0].filename == __file__
    assert plain["second"]["kernel"]["value"] is plain["first"]["kernel"]["value"] is not None


def test_a_model_and_its_state_are_templates_of_each_other(file):
    hijax.save(file, nnx.state(Tied()))
    loaded = hijax.load(file, like=Tied(1))
    assert is_tied(loaded)
    same_weights(loaded, Tied())
    hijax.save(file, Tied())
    same_weights(hijax.load(file, like=nnx.state(Tied(1))), Tied())


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_file_with_equal_copies_loads_tied(file):
    model = quantize_tree(Tied(), select="kernel", axis=0)
    hijax.save(file, jax.tree.map(lambda x: x, model))
    loaded = hijax.load(file, like=Tied(1))
    assert is_tied(loaded)
    same_weights(loaded, model)


def test_a_tied_template_loses_no_value_of_an_untied_file(file):
    hijax.save(file, model := Tied(tied=False))
    with pytest.warns(UserWarning, match="the file has a different value for each"):
        same_weights(hijax.load(file, like=Tied(1)), model)


def test_an_untied_template_gets_copies(file):
    hijax.save(file, Tied())
    with pytest.warns(UserWarning, match="`like` has two, so each gets a copy"):
        loaded = hijax.load(file, like=jax.eval_shape(Tied))
    assert loaded.first.kernel.get_value() is not loaded.second.kernel.get_value()
    np.testing.assert_array_equal(loaded.second.kernel[...], Tied().first.kernel[...])


@pytest.mark.parametrize("shared", [3, [3], [[{"tuple": ["nowhere"]}, {"tuple": [[]]}]]])
def test_a_damaged_list_of_shared_leaves(file, shared):
    hijax.save(file, Tied())
    with safetensors.safe_open(file, "numpy") as opened:
        document = json.loads(opened.metadata()["hijax"]) | {"shared": shared}
    tensors = safetensors.numpy.load_file(file)
    safetensors.numpy.save_file(tensors, file, {"hijax": json.dumps(document)})
    with pytest.raises(ValueError, match="metadata is damaged"):
        hijax.load(file)


@every_model
def test_functions_on_trees_keep_ties(make):
    model = quantize_tree(make(), select="kernel", axis=0)
    assert is_tied(hijax.materialize(model))
    assert is_tied(hijax.from_arrays(hijax.to_arrays(model)))
    assert hijax.nbytes(model) == 2 * (64 + 8 * 4) + 3 * 8 * 4
