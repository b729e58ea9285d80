"""A whole model through GGUF and compressed-tensors: its config, tokenizer and what goes with them."""

import json

import gguf
import jax
import numpy as np
import pytest
import tiny_llama
import tokenizers
from numpy.testing import assert_allclose, assert_array_equal
from tiny_llama import CONFIG, tokenizer

import hijax
from hijax_hub import load_model, save_compressed_tensors, save_gguf
from hijax_hub._gguf import vocabulary
from hijax_hub._run.loading import quantized
from hijax_hub.llama import Llama
from hijax_qarray import from_codes

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.fixture
def folder(tmp_path):
    return tiny_llama.write(tmp_path)


def through_gguf(folder, **options):
    save_gguf(folder / "model.gguf", hijax.load(folder), source=folder, **options)
    return load_model(folder / "model.gguf"), hijax.read_contents(folder / "model.gguf").metadata


def change(file, **changes):
    earlier = json.loads(file.read_text()) if file.exists() else {}
    file.write_text(json.dumps(earlier | changes))


def encode(text, string):
    return list(tokenizers.Tokenizer.from_str(text).compile().encode(string).ids)


def test_a_model_is_the_same_after_gguf(folder):
    weights = quantized(load_model(folder).weights, "int4")
    save_gguf(path := folder / "model.gguf", weights, source=folder)
    found = load_model(path)
    jax.tree.map(assert_array_equal, *hijax.materialize((found.weights, weights)))
    before, after = map(Llama.from_config, (CONFIG, found.config))
    assert_allclose(after.frequencies, before.frequencies, rtol=1e-6)
    assert vars(after) | {"frequencies": ()} == vars(before) | {"frequencies": ()}

    [keys] = [t for t in gguf.GGUFReader(path).tensors if t.name == "blk.0.attn_k.weight"]
    ours = np.asarray(hijax.materialize(weights["model.layers.0.self_attn.k_proj.weight"]))
    rows = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
    assert_array_equal(gguf.dequantize(keys.data, keys.tensor_type), ours[rows])


def test_a_gguf_file_serves_as_the_source_just_as_its_folder_does(folder):
    save_gguf(path := folder / "model.gguf", hijax.load(folder), source=folder)
    weights = quantized(load_model(path).weights, "int4")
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


def test_a_name_on_the_hub_is_not_a_path():
    with pytest.raises(FileNotFoundError, match="snapshot_download"):
        load_model("owner/model")


def test_a_file_that_is_gguf_only_by_its_name(folder):
    with pytest.warns(UserWarning, match="despite its name"):
        hijax.save(path := folder / "model.gguf", hijax.load(folder))
    with pytest.raises(ValueError, match="no GGUF file of a model"):
        load_model(path)


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_scaling": YARN},
        {"rope_scaling": YARN | {"attention_factor": 1.5}, "model_type": "qwen2"},
        {"rope_scaling": {"type": "linear", "factor": 2}, "rope_theta": None},
        {"rope_scaling": None, "model_type": "smollm3", "num_hidden_layers": 4},
        {"model_type": "mistral", "sliding_window": 64},
    ],
)
def test_the_settings_of_attention_survive(tmp_path, changes):
    found, _ = through_gguf(tiny_llama.write(tmp_path, **changes))
    before, after = (vars(Llama.from_config(each)) for each in (CONFIG | changes, found.config))
    for key in ("frequencies", "gain"):
        assert_allclose(after.pop(key), before.pop(key), rtol=1e-6)
    assert after == before


def test_a_window_that_llama_cpp_would_ignore_needs_a_shorter_context(tmp_path):
    folder = tiny_llama.write(tmp_path, model_type="mistral", sliding_window=8)
    with pytest.raises(ValueError, match='sliding_window=8.*"llama.context_length": 8'):
        through_gguf(folder)
    config = through_gguf(folder, metadata={"llama.context_length": 8})[0].config
    assert (config["sliding_window"], config["max_position_embeddings"]) == (8, 8)


def test_metadata_that_may_change_the_numbers_is_refused(folder):
    with pytest.raises(ValueError, match="metadata has llama.attention.scale=0.5"):
        through_gguf(folder, metadata={"llama.attention.scale": 0.5})


def test_nvfp4s_factor_for_a_whole_tensor_is_applied(folder):
    metadata, tree = through_gguf(folder)[1], hijax.load(folder / "model.gguf")
    codes, ones = np.full((32, 64), 2, "u1"), np.full((32, 4), 0x38, "u1")
    scales = from_codes(ones, 1.0, format="fp8_e4m3", blocks=(None, None))
    tree["blk.0.ffn_down.weight"] = from_codes(codes, scales, format="nvfp4", blocks=(16,))
    tree |= {f"blk.0.ffn_down.{kind}": np.float32([3]) for kind in ("scale", "input_scale")}
    save_gguf(folder / "model.gguf", tree, metadata=metadata)
    w = load_model(folder / "model.gguf").weights["model.layers.0.mlp.down_proj.weight"]
    assert w.format_name == "nvfp4"
    assert_array_equal(hijax.materialize(w), 3)


def test_every_stop_token_and_template_survives(folder):
    change(folder / "config.json", eos_token_id=[5, 6])
    change(folder / "generation_config.json", eos_token_id=7, do_sample=True, temperature=0.5)
    change(folder / "tokenizer_config.json", chat_template="stale", eos_token={"content": "<unk>"})
    with pytest.raises(ValueError, match=r"stop tokens \[0, 7, 5, 6\], and GGUF holds three"):
        through_gguf(folder)
    change(folder / "config.json", eos_token_id=5)
    (folder / "chat_template.jinja").write_text("{{ é }}", "utf-8-sig")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates" / "tools.jinja").write_text("tools")
    found, metadata = through_gguf(folder)
    assert found.config["eos_token_id"] == [0, 7, 5]
    assert metadata["tokenizer.chat_template"] == "{{ é }}"
    assert metadata["tokenizer.chat_template.tools"] == "tools"
    assert metadata["general.sampling.temp"] == 0.5
    for _ in range(2):
        save_compressed_tensors(folder / "out", found.weights, source=folder)
    assert (folder / "out" / "additional_chat_templates" / "tools.jinja").read_text() == "tools"


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("by_character", [False, True])
def test_the_added_end_and_the_normalizer_survive(folder, version, by_character):
    document = json.loads(tokenizer(by_character))
    text, end = (
        {"Sequence": {"id": "A", "type_id": 0}},
        {"SpecialToken": {"id": "<unk>", "type_id": 0}},
    )
    ends = {"<unk>": {"id": "<unk>", "ids": [0], "tokens": ["<unk>"]}}
    document["normalizer"] = {"type": "NFC"}
    document["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [text, end],
        "special_tokens": ends,
    }
    document["post_processor"]["pair"] = [text, {"Sequence": {"id": "B", "type_id": 0}}]
    if by_character:
        document["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": "first",
        }
    original = json.dumps(document)
    written = original if version == "1.0" else tokenizers.Tokenizer.from_str(original).to_str()
    (folder / "tokenizer.json").write_text(written, "utf-8-sig")
    expected = encode(load_model(folder).tokenizer, "the thé")
    assert (
        expected[-1] == 0 and encode(through_gguf(folder)[0].tokenizer, "the the\u0301") == expected
    )


def test_a_normalizer_that_gguf_cannot_describe(folder):
    change(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(ValueError, match="tokenizer.json has a Lowercase step"):
        through_gguf(folder)


def test_tekken_cuts_words_at_capitals_and_is_recognized_again(folder):
    text = through_gguf(folder, metadata={"tokenizer.ggml.pre": "tekken"})[0].tokenizer
    document = json.loads(text)
    words = document["model"]["vocab"]
    words |= {
        "aB": words.pop("[PAD270]"),
        "Bc": words.pop("[PAD271]"),
    }  # It takes a whole word if it has one.
    assert encode(json.dumps(document), "aBc") == [*encode(text, "a"), 271]
    (folder / "tokenizer.json").write_text(text)
    assert through_gguf(folder)[1]["tokenizer.ggml.pre"] == "tekken"


@pytest.mark.parametrize(("pre", "start"), [("llama-bpe", [1]), ("tekken", [1]), ("qwen2", [])])
def test_whether_a_text_gets_a_start_token_if_the_file_does_not_say(pre, start):
    keys = {"model": "gpt2", "pre": pre, "tokens": ["a", "<s>"], "merges": [], "bos_token_id": 1}
    found = vocabulary.to_tokenizer({vocabulary.PREFIX + key: x for key, x in keys.items()})
    added = found.get("post_processor", {}).get("special_tokens", {})
    assert [token["ids"][0] for token in added.values()] == start


def test_a_head_that_has_left_the_embedding_is_no_longer_tied(folder):
    tree = hijax.load(folder)
    for shift, is_tied in (0, True), (1, False):
        tree["lm_head.weight"] = tree["model.embed_tokens.weight"] + shift
        save_compressed_tensors(folder / "out", tree, source=folder)
        assert hijax.read_contents(folder / "out").metadata["tie_word_embeddings"] == is_tied


@pytest.mark.parametrize("save", [save_gguf, save_compressed_tensors])
@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({"vocab_size": 10**9}, {}, "vocab_size=1000000000|calls for \\[1000000000"),
        ({"num_hidden_layers": 10**9}, {}, "num_hidden_layers=1000000000"),
        ({"num_hidden_layers": 2}, {}, "num_hidden_layers=2"),
        ({"intermediate_size": 32}, {}, "the config calls for"),
        ({"tie_word_embeddings": False}, {}, "lacks 'lm_head.weight'"),
        ({}, {"lm_head.bias": np.ones(272, "f4")}, "'lm_head.bias'"),
    ],
)
def test_a_config_that_disagrees_with_the_tree_is_not_written(
    folder, save, config, weights, message
):
    tree = hijax.load(folder) | weights
    change(folder / "config.json", **config)
    with pytest.raises(ValueError, match=message):
        save(folder / "new", tree, source=folder)
    assert not (folder / "new").exists()


@pytest.mark.parametrize("save", [save_gguf, save_compressed_tensors])
def test_a_bias_of_zeros_needs_no_place(tmp_path, save):
    folder = tiny_llama.write(tmp_path, model_type="qwen2", rope_scaling=None)
    tree = hijax.load(folder) | {"model.layers.0.mlp.up_proj.bias": np.zeros(64, "f4")}
    save(folder / "new", tree, source=folder)
    assert load_model(folder / "new").weights.keys() >= hijax.load(folder).keys()
