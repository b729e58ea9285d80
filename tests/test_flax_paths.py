"""The "/value" that Flax adds to a path is not the name of attention's value projection."""

import jax.numpy as jnp
import optax
import pytest

import hijax
from helpers import import_nnx
from hijax_qarray import quantize_model

nnx = import_nnx()
linen = pytest.importorskip("flax.linen")

W = jnp.ones((32, 32))


def layers(box):
    return {"attention": {name: {"kernel": box(W + 0)} for name in ("key", "query", "value")}}


def chosen(tree, select):
    found = []
    hijax.map_selected(lambda path, x: found.append(path), tree, select, short_paths=True)
    return [path.split("/")[1] for path in found]


@pytest.mark.parametrize("box", [nnx.Param, lambda x: linen.Partitioned(x, (None, None))])
def test_a_pattern_sees_the_suffix_only_after_a_name(box):
    for select in "value", "/value", ".*value.*", ".*/value", "attention/value", "value/kernel$":
        assert chosen(layers(box), select) == ["value"], select
    for select in "key/kernel/value$", lambda path, _: path.endswith("key/kernel/value"):
        assert chosen(layers(box), select) == ["key"]
    with pytest.raises(ValueError, match="'attention/key/kernel',"):
        chosen(layers(box), "value$")


def test_a_plain_array_may_be_named_value():
    assert chosen({"attention": {"key": W, "value": W}}, "value$") == ["value"]


def test_formats_and_frozen_weights_are_chosen_by_the_layers_name():
    model, choices = layers(nnx.Param), []
    f = lambda model, x: [x @ layer["kernel"][...] for layer in model["attention"].values()]
    quantize_model(f, model, W, {"value": "int8", "": "int4"}, report=choices.extend)
    assert [(c.name, c.format) for c in choices[1:]] == [
        ("attention/query/kernel", "int4"),
        ("attention/value/kernel", "int8"),
    ]
    state = hijax.Optimizer(optax.trace(0.9), frozen="value").init(model)
    assert hijax.nbytes(state) == 2 * W.nbytes
