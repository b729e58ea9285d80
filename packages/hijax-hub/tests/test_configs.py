"""Whatever is wrong with a config, the error is a `ValueError` that says where."""

import copy
import json
import random
import re

import numpy as np
import pytest
import safetensors.numpy
import tiny_llama

import hijax
from hijax_hub import load_adapters, load_model, save_compressed_tensors, save_gguf
from hijax_hub._patterns import Patterns
from hijax_hub.llama import Llama

ODD = [
    None,
    True,
    False,
    0,
    -1,
    3,
    10**9,
    10**30,
    0.5,
    float("nan"),
    "",
    "(",
    "x",
    [],
    [[]],
    [1, 2],
]
ODD += [["x"], {}, {"x": 1}, {"x": {}}]
EDITS = 60


def places(node):
    if isinstance(node, dict | list):
        for key in list(node if isinstance(node, dict) else range(len(node)))[:16]:
            yield node, key
            yield from places(node[key])


def edited(document, seed):
    """Copies with one key removed or given an odd value."""
    choose = random.Random(seed)
    for _ in range(EDITS):
        node, key = choose.choice(list(places(changed := copy.deepcopy(document))))
        if choose.random() < 0.15:
            del node[key]
        else:
            node[key] = choose.choice(ODD)
        yield changed


def survives(file, use):
    """An error names the file or, where the tensors disagree with it, a tensor or a layer."""
    use()
    refused = 0
    for changed in edited(json.loads(file.read_text()), file.name):
        file.write_text(json.dumps(changed))
        try:
            use()
        except ValueError as error:
            assert re.search(rf"{file.name}|'(fc|model)\b", str(error)), error
            refused += 1
    assert refused > EDITS // 5


WORDS = {"qweight": np.zeros((4, 8), "i4"), "qzeros": np.zeros((1, 1), "i4")}
WORDS["scales"] = np.ones((1, 8), "f2")
FP8 = {"weight": np.ones((4, 32), "float8_e4m3fn"), "weight_scale": np.ones((1, 1), "f4")}
GROUP = {
    "targets": ["re:f."],
    "weights": {"type": "float", "strategy": "block", "block_structure": [4, 32]},
}
SIZES = {"bits": 4, "group_size": 32}
MLX = {
    "weight": np.zeros((2, 4), "u4"),
    "scales": np.ones((2, 1), "f4"),
    "biases": np.ones((2, 1), "f4"),
}


@pytest.mark.parametrize(
    ("tensors", "settings"),
    [
        (
            WORDS,
            {"quant_method": "gptq", **SIZES, "dynamic": {"fc": SIZES}, "meta": {"quantizer": []}},
        ),
        (WORDS, {"quant_method": "auto-round", **SIZES, "extra_config": {".*": SIZES}}),
        (FP8, {"quant_method": "fp8", "weight_block_size": [4, 32]}),
        (FP8, {"quant_method": "modelopt", "quantized_layers": {"fc": {"quant_algo": "FP8"}}}),
        (
            FP8,
            {
                "quant_method": "compressed-tensors",
                "format": "float-quantized",
                "config_groups": {"0": GROUP},
            },
        ),
        (MLX, {"quant_method": "mlx", **SIZES, "fc": {"mode": "affine", **SIZES}}),
    ],
)
def test_the_settings_of_a_scheme(folder, tensors, settings):
    tensors = {f"fc.{name}": x for name, x in tensors.items()}
    path = folder(tensors, json.loads(json.dumps(settings)), text_config={"dtype": "float32"})
    survives(path / "config.json", lambda: hijax.read_contents(path))


def test_the_settings_of_an_adapter(tmp_path):
    factors = {"fc.lora_A.weight": np.ones((2, 4), "f4"), "fc.lora_B.weight": np.ones((4, 2), "f4")}
    safetensors.numpy.save_file(factors, tmp_path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 2, "modules_to_save": ["score"]}
    config |= {"rank_pattern": {"fc": 2}, "alpha_pattern": {"fc": 2}, "init_lora_weights": "eva"}
    (file := tmp_path / "adapter_config.json").write_text(json.dumps(config))
    survives(file, lambda: load_adapters(tmp_path, {"fc.weight": np.ones((4, 4), "f4")}))


@pytest.mark.parametrize("name", ["config", "tokenizer", "tokenizer_config", "generation_config"])
def test_the_files_of_a_source(tmp_path, name):
    folder, tree = tiny_llama.write(tmp_path), tiny_llama.weights()
    usage = {"eos_token": {"content": "<unk>"}, "chat_template": [{"name": "a", "template": "b"}]}
    (folder / "tokenizer_config.json").write_text(json.dumps(usage))
    usage = {"eos_token_id": [1, 2], "do_sample": True, "temperature": 0.5, "top_k": 3}
    (folder / "generation_config.json").write_text(json.dumps(usage))

    def use():
        save_gguf(folder / "m.gguf", tree, source=folder)
        if name == "config":
            save_compressed_tensors(folder / "out", tree, source=folder)
            Llama.from_config(json.loads((folder / "config.json").read_text()))

    survives(folder / f"{name}.json", use)


def test_the_metadata_of_a_gguf_file(tmp_path):
    save_gguf(path := tmp_path / "m.gguf", tiny_llama.weights(), source=tiny_llama.write(tmp_path))
    tree, refused = hijax.load(path), 0
    for changed in edited(dict(hijax.read_contents(path).metadata), 0):
        path.unlink(missing_ok=True)
        try:
            save_gguf(path, tree, metadata=changed)
            Llama.from_config(load_model(path).config)
        except ValueError as error:
            assert re.search("m.gguf: .*(metadata|architecture|config|the model is)", str(error))
            refused += 1
    assert refused > EDITS // 5


@pytest.mark.parametrize("at_end", [False, True])
def test_filed_patterns_match_as_plain_ones_do(at_end):
    choose = random.Random(0)
    draw = lambda parts, most: "".join(choose.choices(parts, k=choose.randint(1, most)))
    for _ in range(200):
        ends = [(choose.choice(["", "^"]), choose.choice(["", "$"])) for _ in range(6)]
        patterns = [a + draw(["a", "1", ".", r"\.", "a", "1", ".*"], 3) + b for a, b in ends]
        name = draw("a1.", 5)
        whole = [rf"(.*\.)?({pattern})$" if at_end else pattern for pattern in patterns]
        expected = next((n for n, pattern in enumerate(whole) if re.match(pattern, name)), None)
        assert Patterns(patterns, at_end=at_end).first(name) == expected


def test_a_pattern_for_each_layer_is_not_tried_on_each_other_layer():
    class Counting(list):
        def __getitem__(self, index):
            tried.append(index)
            return super().__getitem__(index)

    names, tried = [f"model.layers.{n}.up_proj" for n in range(300)], []
    patterns = Patterns(names, at_end=True)
    patterns._compiled = Counting(patterns._compiled)
    assert list(map(patterns.first, names)) == tried == list(range(300))
