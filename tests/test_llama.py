"""The Llama example on a small random model, from a folder and through GGUF."""

import importlib
import json
import pathlib
import sys

import gguf
import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
from numpy.testing import assert_allclose, assert_array_equal

import hijax
from hijax_hub import load_model, save_compressed_tensors, save_gguf

EXAMPLES = pathlib.Path(__file__).resolve().parents[1] / "docs" / "examples"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 272,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "rms_norm_eps": 2**-17,
    "tie_word_embeddings": True,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 128,
    },
}
LAYER = {
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
    **{f"self_attn.{name}_proj": (n, 32) for name, n in zip("qkvo", (32, 16, 16, 32))},
    **{f"mlp.{name}_proj": (64, 32) for name in ("gate", "up")},
    "mlp.down_proj": (32, 64),
}
SHAPES = {
    "embed_tokens": (272, 32),
    "norm": (32,),
    **{f"layers.0.{k}": v for k, v in LAYER.items()},
}


def tokenizer(by_character, adds_space=True):
    merges = [["t", "h"], ["th", "e"], ["h", "e"]]
    if by_character:
        tokens = ["<unk>", *(f"<0x{n:02X}>" for n in range(256)), "▁", *"the"]
        replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        steps = [{"type": "Prepend", "prepend": "▁"}] * adds_space + [replace]
        stages = {"normalizer": {"type": "Sequence", "normalizers": steps}}
    else:
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        tokens = ["<unk>", *map(chr, [*printable, *range(256, 324)])]
        level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
        stages = {"pre_tokenizer": level, "decoder": level}
    vocabulary = {token: n for n, token in enumerate([*tokens, *map("".join, merges)])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "byte_fallback": by_character}
    added = [{"id": 0, "content": "<unk>", "special": True, **flags}]
    return json.dumps({"version": "1.0", "model": model, "added_tokens": added, **stages})


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module("llama")


@pytest.fixture
def folder(tmp_path):
    normal = np.random.default_rng(0).normal
    weights = {
        f"model.{k}.weight": normal(0, 0.5, shape).astype("f4") for k, shape in SHAPES.items()
    }
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    (tmp_path / "tokenizer.json").write_text(tokenizer(False))
    return tmp_path


def test_a_model_is_the_same_after_gguf(example, folder):
    weights = example.quantized(load_model(folder).weights, "int4")
    save_gguf(path := folder / "model.gguf", weights, source=folder)
    found = load_model(path)
    jax.tree.map(assert_array_equal, *hijax.materialize((found.weights, weights)))
    before, after = map(example.Llama.from_config, (CONFIG, found.config))
    assert_allclose(after.frequencies, before.frequencies, rtol=1e-6)
    assert vars(after) | {"frequencies": ()} == vars(before) | {"frequencies": ()}

    [keys] = [t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.attn_k.weight"]
    ours = np.asarray(hijax.materialize(weights["model.layers.0.self_attn.k_proj.weight"]))
    rows = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    assert_array_equal(gguf.dequantize(keys.data, keys.tensor_type), ours[rows])


def test_a_gguf_file_serves_as_the_source_just_as_its_folder_does(example, folder):
    save_gguf(path := folder / "model.gguf", hijax.load(folder), source=folder)
    weights = example.quantized(load_model(path).weights, "int4")
    save_gguf(wanted := folder / "wanted.gguf", weights, source=folder)
    save_gguf(found := folder / "found.gguf", weights, source=path)
    assert found.read_bytes() == wanted.read_bytes()
    with pytest.raises(ValueError, match="it is the source, whose weights would be lost"):
        save_gguf(path, weights, source=path)


@pytest.mark.parametrize("save", [save_gguf, save_compressed_tensors])
@pytest.mark.parametrize("source", ["model.safetensors", "absent"])
def test_a_source_that_has_no_config(folder, save, source):
    with pytest.raises(ValueError, match="no folder with a config.json"):
        save(folder / "new", hijax.load(folder), source=folder / source)


@pytest.mark.parametrize(
    "kind", [[False], [True], [True, False]], ids=["bytes", "space", "no space"]
)
def test_a_tokenizer_is_the_same_after_gguf(folder, kind):
    (folder / "tokenizer.json").write_text(original := tokenizer(*kind))
    save_gguf(folder / "model.gguf", hijax.load(folder), source=folder)
    texts = original, load_model(folder / "model.gguf").tokenizer
    before, after = (tokenizers.Tokenizer.from_str(text).compile() for text in texts)
    text = "he saw the 12 thé"
    found = list(after.encode(text, add_special_tokens=False).ids)
    assert found == list(before.encode(text).ids) and after.decode(found) == text


def test_the_cache_and_the_quantized_products_change_no_token(example, folder):
    weights, config, _ = load_model(folder)
    model, weights = example.Llama.from_config(config), example.quantized(weights, "int4")
    tokens = [5, 6, 7, *example.generate(model, weights, [5, 6, 7], 5)]
    logits, _ = jax.jit(model)(hijax.materialize(weights), np.array(tokens[:-1]))
    assert logits.argmax(axis=1)[2:].tolist() == tokens[3:]


def test_the_command_reports_bytes_and_speed(example, folder, monkeypatch, capsys):
    save_gguf(
        path := folder / "a.gguf", example.quantized(hijax.load(folder), "int4"), source=folder
    )
    monkeypatch.setattr(sys, "argv", ["llama.py", str(path), "--prompt", "the", "--tokens", "7"])
    example.main()
    text = capsys.readouterr().out
    assert text.startswith("the") and "tokens a second" in text
    assert f"held in {9216 * 18 // 32 + 272 * 34 + 3 * 32 * 4:,} bytes" in text


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({"model_type": "gpt2"}, {}, "'gpt2'.*`metadata`"),
        ({"num_key_value_heads": 4}, {}, r"k_proj.weight' has the shape \[16, 32\]"),
        ({"tie_word_embeddings": False}, {}, "lacks 'lm_head.weight'"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, {}, "'dynamic' rope scaling"),
        ({"rope_scaling": {"rope_type": "linear"}}, {}, "config.json has no rope_scaling.factor"),
        ({}, {"extra": np.ones(2)}, "no place for 'extra'"),
    ],
)
def test_a_model_that_llama_cpp_could_not_run_is_not_written(folder, config, weights, message):
    (folder / "config.json").write_text(json.dumps(CONFIG | config))
    with pytest.raises(ValueError, match=message):
        save_gguf(folder / "model.gguf", hijax.load(folder) | weights, source=folder)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "nf4"])
def test_the_example_quantizes_to_each_kind_of_format(example, folder, format):
    weights = example.quantized(hijax.load(folder), format)
    assert weights["model.layers.0.self_attn.k_proj.weight"].format_name == format


def test_a_name_on_the_hub_is_not_a_path():
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        load_model("owner/model")


def test_a_file_that_is_gguf_only_by_its_name(folder):
    with pytest.warns(UserWarning, match="despite its name"):
        hijax.save(path := folder / "model.gguf", hijax.load(folder))
    with pytest.raises(ValueError, match="no GGUF file of a model"):
        load_model(path)
