"""Bonsai's Qwen3, which is written in Flax NNX."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
import tiny_llama
from bonsai.models.qwen3 import modeling
from flax import nnx

import hijax
from helpers import close, normal
from hijax_hub import Arranged, from_model, into_model, load_model, save_gguf
from hijax_hub.llama import Llama
from hijax_qarray import QArray, quantize_model

CONFIG = modeling.ModelConfig(2, 272, 64, 128, 4, 32, 2, 1_000_000, 1, 1e4, 1e-6, False)
TOKENS = np.array([[5, 9, 200, 31, 7, 64, 90, 11]])
NAMES = {
    "embedder/embedding": "model.embed_tokens.weight",
    r"layers/(\d+)/attn/(\w+)/\w+": r"model.layers.\1.self_attn.\2.weight",
    r"layers/(\d+)/mlp/(\w+)/kernel": r"model.layers.\1.mlp.\2.weight",
    r"layers/(\d+)/(\w+_layernorm)/scale": r"model.layers.\1.\2.weight",
    "final_norm/scale": "model.norm.weight",
    "lm_head/kernel": "lm_head.weight",
}
HUB_CONFIG = tiny_llama.CONFIG | {
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "rope_scaling": None,
    "tie_word_embeddings": False,
}


def build():
    return modeling.Qwen3(CONFIG, rngs=nnx.Rngs(0))


def logits(model, tokens):
    cache = modeling.init_cache(CONFIG, *tokens.shape, 0, jnp.float32)
    return model(tokens, cache=cache, segment_ids=jnp.ones_like(tokens))


def generate(model):
    """With the library's own `forward`, which has its own `jax.jit`."""
    cache, tokens, found = modeling.init_cache(CONFIG, 1, 8, 4, jnp.float32), TOKENS, []
    for _ in range(4):
        last, cache = modeling.forward(model, cache, tokens, 0)
        tokens = last.argmax(-1)[:, None]
        found.append(last)
    return jnp.stack(found)


@pytest.fixture(scope="module")
def model():
    return quantize_model(logits, build(), TOKENS, "int4")


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "config.json").write_text(json.dumps(HUB_CONFIG))
    (folder / "tokenizer.json").write_text(tiny_llama.tokenizer(False))
    return folder


def as_the_hub_means(path):
    weights, config, _ = load_model(path)
    ours = Llama.from_config(config)
    return hijax.jit(ours)(
        jax.tree.map(hijax.materialize, weights), TOKENS[0], ours.empty_cache(8), 0
    )[0]


def test_every_matrix_is_quantized_and_the_librarys_loop_reads_the_codes(model):
    leaves = jax.tree.leaves(model)
    assert all(isinstance(x, QArray) == (x.ndim > 1) for x in leaves)
    assert all(8 * hijax.nbytes(x) / x.size == 4.5 for x in leaves if x.ndim > 1)
    with hijax.lifting():
        found = generate(model)
    close(found, generate(jax.tree.map(hijax.materialize, model)))
    assert all(step.fused for step in hijax.explanation(logits, model, TOKENS))


def test_adapters_are_trained_saved_and_restored(model, adapt, tmp_path):
    def loss(model):
        found = logits(model, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(found[:, :-1], TOKENS[:, 1:]).mean()

    adapters, adapted = adapt(loss, model, "_proj")
    shapes = jax.tree.map(jnp.shape, adapters["layers/0/attn/o_proj/kernel/value"])
    assert shapes == {"left": (4, 32, 2), "right": (2, 64)}
    hijax.save(tmp_path / "model.safetensors", adapted)
    restored = hijax.load(tmp_path / "model.safetensors", like=nnx.eval_shape(build))
    with hijax.lifting():
        np.testing.assert_array_equal(generate(restored), generate(adapted))


def test_the_model_goes_out_to_gguf_and_comes_back(model, folder, tmp_path):
    save_gguf(
        file := tmp_path / "model.gguf", from_model(logits, model, TOKENS, NAMES), source=folder
    )
    expected = hijax.lift(logits)(model, TOKENS)
    close(as_the_hub_means(file), expected[0])
    back = into_model(logits, nnx.eval_shape(build), TOKENS, load_model(file).weights, NAMES)
    assert hijax.nbytes(back) == hijax.nbytes(model)
    close(hijax.lift(logits, strict=True)(back, TOKENS), expected)


@pytest.mark.parametrize("is_scattered", [False, True])
def test_a_gptq_folder_loads_by_the_same_names(folder, is_scattered):
    rng, tensors = np.random.default_rng(0), {}
    for name, w in from_model(logits, build(), TOKENS, NAMES).items():
        if "_proj" not in name:
            tensors[name] = np.ascontiguousarray(w)
            continue
        (n, k), layer = w.shape, name.removesuffix("weight")
        tensors[layer + "qweight"] = rng.integers(-(2**31), 2**31, (k // 8, n), np.int32)
        tensors[layer + "qzeros"] = np.full((k // 32, n // 8), 0x77777777, np.int32)
        tensors[layer + "scales"] = np.asarray(normal(k // 32, n) / 32, np.float16)
        tensors[layer + "g_idx"] = np.int32(rng.permutation(k) if is_scattered else range(k)) // 32
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": is_scattered}
    (folder / "config.json").write_text(json.dumps(HUB_CONFIG | {"quantization_config": settings}))
    loaded = into_model(logits, nnx.eval_shape(build), TOKENS, load_model(folder).weights, NAMES)
    kernel = loaded.layers[0].attn.q_proj.kernel.get_value()
    assert isinstance(kernel, Arranged if is_scattered else QArray)
    # The file's weights are float16, to which only the dense twin is rounded.
    close(hijax.lift(logits, strict=True)(loaded, TOKENS)[0], as_the_hub_means(folder), rtol=2e-3)
