"""A small random model of the Llama family, as a folder."""

import json

import numpy as np
import safetensors.numpy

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


def weights(layers=1):
    shapes = {"embed_tokens": (272, 32), "norm": (32,)}
    shapes |= {f"layers.{n}.{name}": shape for n in range(layers) for name, shape in LAYER.items()}
    normal = np.random.default_rng(0).normal
    return {f"model.{k}.weight": normal(0, 0.5, shape).astype("f4") for k, shape in shapes.items()}


def write(folder, **changes):
    config = CONFIG | changes
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights(config["num_hidden_layers"]), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(tokenizer(False))
    return folder
