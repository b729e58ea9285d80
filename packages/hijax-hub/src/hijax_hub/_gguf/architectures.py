"""The Llama family on the Hub and in GGUF: the same models, with other names for their tensors."""

import re
from collections.abc import Mapping

import jax
import numpy as np

from hijax_hub._exact import is_zero
from hijax_hub._family import Config

ARCHITECTURES = {"mistral": "llama", "ministral": "llama"}
ARCHITECTURES |= {name: name for name in ("llama", "qwen2", "qwen3", "smollm3")}
ROPE_FACTORS = "rope_freqs.weight"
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
# The biases that llama.cpp reads, beside those of q, k and v.
_BIASES = {"llama": ("attn_output", "ffn_gate", "ffn_up", "ffn_down"), "qwen2": ("output",)}


def known(kind: object) -> str:
    """llama.cpp's name for a `model_type`."""
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ValueError(
            f"the model is a {kind!r}, and hijax-hub knows llama.cpp's names only for "
            f"{', '.join(sorted(ARCHITECTURES))}. Use the file's own names, with hijax.load and with "
            "save_gguf's `metadata`."
        )
    return ARCHITECTURES[kind]


def architecture_of(metadata: Mapping[str, object]) -> str:
    if "general.architecture" not in metadata:
        raise ValueError(
            "it is no GGUF file of a model, since it names no architecture. hijax.load reads its "
            "tensors, and save_gguf writes a model."
        )
    return known(metadata["general.architecture"])


def modules(config: Config) -> dict[str, str]:
    """GGUF's name for each module that such a model may have on the Hub."""
    return _ENDS | {
        f"model.layers.{layer}.{ours}": f"blk.{layer}.{theirs}"
        for layer in range(config.num_hidden_layers)
        for ours, theirs in _LAYERS.items()
    }


def gguf_names(config: Config, tree: Mapping[str, jax.Array]) -> dict[str, str]:
    """GGUF's name for each tensor of a whole model that has the shapes of its config."""
    table, name = modules(config), ARCHITECTURES[config.model_type]
    biased, names = ("attn_q", "attn_k", "attn_v", *_BIASES.get(name, ())), {}
    for ours in config.check(tree):
        module, _, kind = ours.rpartition(".")
        if kind == "bias" and table[module].rpartition(".")[2] not in biased:
            if is_zero(tree[ours]):
                continue
            raise ValueError(
                f"llama.cpp's {name} has no place for {ours!r}. Use save_compressed_tensors."
            )
        names[ours] = f"{table[module]}.{kind}"
    return names


def row_order(config: Config, name: str) -> np.ndarray | slice:
    """For each row of GGUF's tensor `name`, the Hub's row.

    The Hub rotates each entry of a head with the one half a head later, and llama.cpp's Llama and
    SmolLM3 rotate neighbours.
    """
    found = re.fullmatch(r"blk\.\d+\.attn_([qk])\.(weight|bias)", name)
    if not found or config.model_type.startswith("qwen"):
        return slice(None)
    heads = config.num_attention_heads if found[1] == "q" else config.kv_heads
    return np.arange(heads * config.head_size).reshape(heads, 2, -1).swapaxes(1, 2).reshape(-1)
