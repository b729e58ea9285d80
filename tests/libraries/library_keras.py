"""KerasHub's Gemma, and Keras' own MobileNet."""

import jax
import keras
import keras_hub
import numpy as np
import optax
import pytest

import hijax
from helpers import close, host_normal
from hijax.keras import functional, get_weights, set_weights
from hijax_qarray import QArray, quantize_model

TOKENS = np.array([[5, 9, 200, 31, 7, 64, 90, 11]], np.int32)
BATCH = {"token_ids": TOKENS, "padding_mask": np.ones_like(TOKENS, bool)}
PROMPT = BATCH | {"padding_mask": np.arange(8)[None] < 3}


def build():
    keras.utils.set_random_seed(0)
    return keras_hub.models.GemmaCausalLM(keras_hub.models.GemmaBackbone(272, 2, 4, 2, 64, 256, 32))


def with_dense(weights):
    set_weights(twin := build(), jax.tree.map(lambda x: np.array(hijax.materialize(x)), weights))
    return twin


@pytest.fixture
def model():
    model = build()
    set_weights(model, quantize_model(functional(model), get_weights(model), BATCH, "int4"))
    return model


def test_predict_and_generate_keep_the_weights_quantized(model):
    twin = with_dense(get_weights(model))
    with hijax.lifting():
        found = model.predict(BATCH, verbose=0), model.generate(PROMPT, stop_token_ids=None)
    close(found[0], twin.predict(BATCH, verbose=0))
    expected = twin.generate(PROMPT, stop_token_ids=None)
    np.testing.assert_array_equal(found[1]["token_ids"], expected["token_ids"])
    assert all(isinstance(x, QArray) == (x.ndim > 1) for x in get_weights(model).values())


def test_adapters_are_trained_saved_and_restored(model, adapt, tmp_path):
    def loss(weights):
        found = functional(model)(weights, BATCH)
        return optax.softmax_cross_entropy_with_integer_labels(found[:, :-1], TOKENS[:, 1:]).mean()

    _, adapted = adapt(loss, get_weights(model), "kernel")
    hijax.save(tmp_path / "model.safetensors", adapted)
    set_weights(restored := build(), hijax.load(tmp_path / "model.safetensors"))
    with hijax.lifting():
        close(restored.predict(BATCH, verbose=0), with_dense(adapted).predict(BATCH, verbose=0))


def test_fit_trains_what_is_left_in_floats(model):
    before = get_weights(model)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    codes = {path: np.asarray(x.qvalue) for path, x in before.items() if isinstance(x, QArray)}
    with hijax.lifting():
        losses = model.fit(BATCH, np.roll(TOKENS, -1), epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    for path, old in codes.items():
        np.testing.assert_array_equal(get_weights(model)[path].qvalue, old)


def test_without_lifting_it_is_refused_and_nothing_is_lost(model):
    with pytest.raises(hijax.MaterializationError, match=r"with hijax.lifting\(\)"):
        model.predict(BATCH, verbose=0)
    assert all(isinstance(x, QArray) == (x.ndim > 1) for x in get_weights(model).values())


def test_a_convolutional_network():
    net = keras.applications.MobileNet((32, 32, 3), alpha=0.25, weights=None, classes=10)
    images, reports = host_normal(2, 32, 32, 3), []
    weights = quantize_model(
        functional(net), get_weights(net), images, "int4", report=reports.append
    )
    chosen = [choice for choice in reports[0] if choice.format]
    assert len(chosen) >= 10 and all(choice.bits <= 5 for choice in chosen)
    assert not any("conv_dw" in choice.name for choice in chosen)  # Nine entries to a scale.
    assert all(step.fused for step in hijax.explanation(functional(net), weights, images))


def test_weights_that_do_not_fit_are_refused(model):
    path, weight = next(iter(get_weights(model).items()))
    with pytest.raises(ValueError, match="has no weight 'kernel'"):
        set_weights(model, {"kernel": weight})
    with pytest.raises(ValueError, match=r"has the shape \(272, 64\), not \(64, 272\)"):
        set_weights(model, {path: weight.T})
