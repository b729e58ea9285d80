"""Equimo's vision transformer, which is written in Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from equimo.vision.models import VisionTransformer

import hijax
from helpers import close, normal
from hijax_qarray import quantize_model

IMAGES = normal(4, 3, 32, 32)


def build():
    return VisionTransformer(32, 3, 64, 8, 2, [2], num_classes=16, key=jax.random.key(0))


def logits(model, images):
    return jax.vmap(lambda x: model(x, key=jax.random.key(0), inference=True))(images)


@pytest.fixture(scope="module")
def quantized():
    reports = []
    return quantize_model(logits, build(), IMAGES, "int4", report=reports.append), reports[0]


def test_the_layers_are_quantized_and_the_positions_are_not(quantized):
    model, report = quantized
    left = {choice.name for choice in report if choice.format is None}
    assert left == {"patch_embed/proj/bias", "global_pos_embed/weight", "cls_token", "reg_tokens"}
    assert all(choice.bits <= 5 for choice in report if choice.format)
    dense = hijax.map_selected(lambda _, x: hijax.materialize(x), model, "")
    found = hijax.equinox.filter_jit(hijax.lift(logits, strict=True))(model, IMAGES)
    close(found, eqx.filter_jit(logits)(dense, IMAGES))


def test_adapters_are_trained_saved_and_restored(quantized, adapt, tmp_path):
    def loss(model):
        found = logits(model, IMAGES)
        return optax.softmax_cross_entropy_with_integer_labels(found, jnp.arange(4)).mean()

    model, report = quantized
    names = [choice.name for choice in report if choice.format]
    _, adapted = adapt(loss, model, lambda path, _: path in names)
    hijax.save(tmp_path / "model.safetensors", adapted)
    restored = hijax.load(tmp_path / "model.safetensors", like=build())
    run = hijax.equinox.filter_jit(hijax.lift(logits))
    np.testing.assert_array_equal(run(restored, IMAGES), run(adapted, IMAGES))
