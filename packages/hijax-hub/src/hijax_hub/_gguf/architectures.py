"""The Llama family on the Hub and in GGUF: the same models, with other names for everything."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from hijax_hub._files import Json
from hijax_hub._schemes.layer import Settings

_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_SIZES = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
}
_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYERS = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
ROPE_FACTORS = "rope_freqs.weight"


def _sizes(config: Json) -> dict[str, int]:
    settings = Settings(config)
    heads = settings.size("num_attention_heads")
    defaults = {"num_key_value_heads": heads, "head_dim": settings.size("hidden_size") // heads}
    return {key: settings.size(key, defaults.get(key)) for key in _SIZES}


def known(kind: object) -> str:
    if not isinstance(kind, str) or kind not in _ARCHITECTURES:
        raise ValueError(
            f"the model is a {kind!r}, and hijax-hub knows llama.cpp's names only for "
            f"{', '.join(_ARCHITECTURES)}. Use the file's own names, with hijax.load and with "
            "save_gguf's `metadata`."
        )
    return _ARCHITECTURES[kind]


def to_metadata(config: Json) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A config as GGUF's metadata, and as the tensors that GGUF has in place of settings."""
    name, sizes = known(config.get("model_type")), _sizes(config)
    Settings(config).choice("hidden_act", ["silu"], "silu")
    rope: Any = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base, width = float(rope.get("rope_theta", config.get("rope_theta", 1e4))), sizes["head_dim"]
    values: dict[str, Any] = {_SIZES[key]: size for key, size in sizes.items()}
    values |= {
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": width,
        "rope.freq_base": base,
    }
    tensors, number = {}, Settings(rope).number
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        # Waves that turn often within the original context keep their speed, those that turn
        # seldom slow down by the factor, and the speeds between are blended.
        frequencies = base ** -(np.arange(0, width, 2) / width)
        turns = number("original_max_position_embeddings") * frequencies / (2 * np.pi)
        bounds = number("low_freq_factor"), number("high_freq_factor")
        speeds = np.interp(turns, bounds, (1 / number("factor"), 1))
        tensors[ROPE_FACTORS] = (1 / speeds).astype(np.float32)
    elif kind == "linear":
        values |= {"rope.scaling.type": kind, "rope.scaling.factor": number("factor")}
    elif kind != "default":
        raise ValueError(
            f"its config has {kind!r} rope scaling, and only linear and llama3 can be converted. "
            "Use llama.cpp's converter once, and pass that file's metadata as `metadata`."
        )
    prefixed = {f"{name}.{key}": value for key, value in values.items()}
    return {"general.architecture": name, **prefixed}, tensors


def to_config(metadata: Mapping[str, Any], tensors: Mapping[str, Any]) -> Json:
    """Undo `to_metadata`."""
    name = known(metadata.get("general.architecture"))
    plain = lambda value: value.item() if isinstance(value, np.generic) else value
    own = {key.removeprefix(f"{name}."): plain(value) for key, value in metadata.items()}
    config = {"model_type": name, **{key: own.get(theirs) for key, theirs in _SIZES.items()}}
    if "token_embd.weight" in tensors:
        config["vocab_size"] = tensors["token_embd.weight"].shape[0]
    config |= _sizes(config)
    config |= {
        "hidden_act": "silu",
        "rms_norm_eps": Settings(own).get("attention.layer_norm_rms_epsilon", float),
        "rope_theta": own.get("rope.freq_base", 1e4),
        "tie_word_embeddings": "output.weight" not in tensors,
        "bos_token_id": own.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": own.get("tokenizer.ggml.eos_token_id"),
    }
    Settings(own).choice("rope.dimension_count", [config["head_dim"]], config["head_dim"])
    kind = Settings(own).choice("rope.scaling.type", ("none", "linear"), "linear")
    factor = (
        own.get("rope.scaling.factor", own.get("rope.scale_linear")) if kind != "none" else None
    )
    if ROPE_FACTORS in tensors:
        factors = (np.asarray(tensors[ROPE_FACTORS]) * (factor or 1)).tolist()
        config["rope_scaling"] = {
            "rope_type": "longrope",
            "short_factor": factors,
            "long_factor": factors,
            "attention_factor": 1.0,
            "factor": 1.0,
            "original_max_position_embeddings": config["max_position_embeddings"],
        }
    elif factor:
        config["rope_scaling"] = {"rope_type": "linear", "factor": factor}
    return config


def names(config: Json) -> dict[str, str]:
    """GGUF's name for each tensor that such a model may have on the Hub."""
    modules = _ENDS | {
        f"model.layers.{layer}.{ours}": f"blk.{layer}.{theirs}"
        for layer in range(config["num_hidden_layers"])
        for ours, theirs in _LAYERS.items()
    }
    return {f"{a}.{kind}": f"{b}.{kind}" for a, b in modules.items() for kind in ("weight", "bias")}


def gguf_names(config: Json, tree: Mapping[str, Any]) -> dict[str, str]:
    """GGUF's name for each tensor of a whole model that has the shapes of its config."""
    table, sizes = names(config), _sizes(config)
    width, inner = sizes["hidden_size"], sizes["intermediate_size"]
    queries, keys = (
        sizes[f"num_{n}_heads"] * sizes["head_dim"] for n in ("attention", "key_value")
    )
    shapes = {
        **dict.fromkeys(("token_embd", "output"), (sizes["vocab_size"], width)),
        **dict.fromkeys(("output_norm", "attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_k", "attn_v"), (keys, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (inner, width)),
        **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (sizes["head_dim"],)),
        "attn_q": (queries, width),
        "attn_output": (width, queries),
        "ffn_down": (width, inner),
    }
    optional = [] if config["model_type"] == "qwen3" else ["attn_q_norm", "attn_k_norm"]
    optional += ["output"] if config.get("tie_word_embeddings") else []
    for name, theirs in table.items():
        *_, module, kind = theirs.split(".")
        shape = shapes[module][: 1 if kind == "bias" else 2]
        if name not in tree and kind == "weight" and module not in optional:
            raise ValueError(f"the tree lacks {name!r}. Pass the whole model, under its own names.")
        if name in tree and tuple(tree[name].shape) != shape:
            raise ValueError(
                f"{name!r} has the shape {list(tree[name].shape)}, and the config calls for "
                f"{list(shape)}. Pass the folder that the weights came from, with matrices [out, in]."
            )
    for name in tree:
        if name not in table and not name.endswith("rotary_emb.inv_freq"):
            raise ValueError(f"llama.cpp has no place for {name!r}. Leave it out of the tree.")
    return {name: table[name] for name in tree if name in table}


def row_order(config: Json, name: str) -> np.ndarray | slice:
    """For each row of GGUF's tensor `name`, the Hub's row.

    The Hub rotates each entry of a head with the one half a head later, and llama.cpp's Llama
    rotates neighbours.
    """
    found = re.fullmatch(r"blk\.\d+\.attn_([qk])\.(weight|bias)", name)
    if not found or known(config["model_type"]) != "llama":
        return slice(None)
    sizes = _sizes(config)
    heads = sizes["num_attention_heads" if found[1] == "q" else "num_key_value_heads"]
    return np.arange(heads * sizes["head_dim"]).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)
