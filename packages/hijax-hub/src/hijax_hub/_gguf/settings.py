"""The config of a model of the Llama family as GGUF's metadata, and back."""

import math
from collections.abc import Mapping
from typing import Annotated, Literal, NoReturn

import numpy as np
import pydantic

import hijax
from hijax_hub._described import Closed, Index, Positive, Section, Size, either, refuse
from hijax_hub._family import Config
from hijax_hub._files import Json
from hijax_hub._gguf import metadata as typed
from hijax_hub._gguf.architectures import ARCHITECTURES, ROPE_FACTORS, architecture_of
from hijax_hub._gguf.vocabulary import Vocabulary

_UNSET = Annotated[float, pydantic.Field(ge=0, lt=1e38)]  # llama.cpp takes 0 for "not set".


class _Metadata(Closed):
    """The keys under the architecture's name."""

    advice = "hijax.load reads its tensors under their own names."
    harmless = "vocab_size rope.scaling.finetuned pooling_type tensor_data_layout"

    context_length: Size
    embedding_length: Size
    feed_forward_length: Size
    block_count: Size
    heads: Size = pydantic.Field(validation_alias="attention.head_count")
    epsilon: float = pydantic.Field(validation_alias="attention.layer_norm_rms_epsilon")
    kv_heads: Size | None = pydantic.Field(None, validation_alias="attention.head_count_kv")
    key_length: Size | None = pydantic.Field(None, validation_alias="attention.key_length")
    value_length: Size | None = pydantic.Field(None, validation_alias="attention.value_length")
    window: Index = pydantic.Field(0, validation_alias="attention.sliding_window")
    causal: Literal[True] = pydantic.Field(True, validation_alias="attention.causal")
    expert_count: Literal[0] = 0
    expert_used_count: Literal[0] = 0
    rotated: Size | None = pydantic.Field(None, validation_alias="rope.dimension_count")
    base: Positive = pydantic.Field(1e4, validation_alias="rope.freq_base")
    scaling: Literal["none", "linear", "yarn"] = pydantic.Field(
        "linear", validation_alias="rope.scaling.type"
    )
    factor: _UNSET = pydantic.Field(
        0, validation_alias=either("rope.scaling.factor", "rope.scale_linear")
    )
    first_context: Index = pydantic.Field(
        0, validation_alias="rope.scaling.original_context_length"
    )
    gain: Positive = pydantic.Field(1, validation_alias="rope.scaling.attn_factor")
    yarn_gain: _UNSET = pydantic.Field(0, validation_alias="rope.scaling.yarn_attn_factor")
    beta_fast: Positive = pydantic.Field(32, validation_alias="rope.scaling.yarn_beta_fast")
    beta_slow: Positive = pydantic.Field(1, validation_alias="rope.scaling.yarn_beta_slow")
    truncate: bool = pydantic.Field(True, validation_alias="rope.scaling.yarn_truncate")


def to_metadata(
    config: Config, source: Section, given: Mapping[str, object]
) -> tuple[Json, dict[str, np.ndarray]]:
    """A config as GGUF's metadata, and as the tensors that GGUF has in place of settings."""
    name, width = ARCHITECTURES[config.model_type], config.head_size

    def lacks(key: str, what: str, advice: str = "Use save_compressed_tensors.") -> NoReturn:
        key = "rope_parameters" if key == "rope_scaling" and not source.values.get(key) else key
        refuse(source, key, f"llama.cpp's {name} has no {what}", advice)

    values: Json = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": width,
        "attention.value_length": width,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": width,
        "rope.freq_base": float(config.base),
    }
    if name == "qwen2" and width * config.num_attention_heads != config.hidden_size:
        lacks("head_dim", "heads of another size than hidden_size / num_attention_heads")
    if name == "smollm3" and any(x != (n % 4 != 3) for n, x in enumerate(config.rotated)):
        lacks("no_rope_layers", "choice of layers but every fourth")
    if window := min(filter(None, config.windows), default=None):
        # llama.cpp attends to the whole context, which is the same model only within the window.
        context = given.get(f"{name}.context_length", config.max_position_embeddings)
        if not isinstance(context, int | np.integer) or context > window:
            advice = f'To stop there, pass metadata={{"{name}.context_length": {window}}}.'
            lacks("sliding_window", f"window, and would differ after {window} tokens", advice)
        if name == "llama" and all(config.windows):
            values["attention.sliding_window"] = window

    rope, tensors = config.rope, {}
    if rope.rope_type in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope.rope_type, "rope.scaling.factor": float(rope.factor)}
    if rope.rope_type == "yarn":
        if (rope.beta_fast, rope.beta_slow, rope.truncate) != (32, 1, True) or rope.factor < 1:
            lacks("rope_scaling", "YaRN but with its usual beta_fast, beta_slow and truncate")
        values["rope.scaling.original_context_length"] = config.first_context
        gain = rope.gain / rope.yarn_gain()  # llama.cpp multiplies by the usual one itself.
    else:
        gain = rope.gain
    if gain != 1:
        values["rope.scaling.attn_factor"] = float(gain)
    if rope.rope_type in ("llama3", "longrope") and name == "llama":
        tensors[ROPE_FACTORS] = config.slowdowns().astype(np.float32)
    elif rope.rope_type not in ("default", "linear", "yarn"):
        lacks("rope_scaling", f"{rope.rope_type!r} rope scaling")
    prefixed = {f"{name}.{key}": value for key, value in values.items()}
    return {"general.architecture": name, **prefixed}, tensors


def of_file(contents: hijax.Contents) -> Json:
    """Undo `to_metadata`: the config.json of a GGUF file."""
    metadata, entries = contents.metadata, contents.entries
    name = architecture_of(metadata)
    own = _Metadata.read(section := typed.section(metadata, name))
    width = own.key_length or own.embedding_length // own.heads
    for key, size in (
        ("attention.value_length", own.value_length),
        ("rope.dimension_count", own.rotated),
    ):
        if size not in (None, width):
            refuse(section, key, f"the Hub's {name} has only its keys' size, {width}", own.advice)
    if own.window and name != "llama" and own.window < own.context_length:
        refuse(section, "attention.sliding_window", "it does not say in which layers", own.advice)
    if not (embedding := entries.get("token_embd.weight")) or not embedding.type.shape:
        raise ValueError("it lacks the tensor 'token_embd.weight'. Download it again.")
    vocabulary = Vocabulary.of(metadata)
    stops = vocabulary.stops
    config: Json = {
        "model_type": "mistral" if own.window and name == "llama" else name,
        "vocab_size": embedding.type.shape[0],
        "max_position_embeddings": own.context_length,
        "hidden_size": own.embedding_length,
        "intermediate_size": own.feed_forward_length,
        "num_hidden_layers": own.block_count,
        "num_attention_heads": own.heads,
        "num_key_value_heads": own.kv_heads or own.heads,
        "head_dim": width,
        "hidden_act": "silu",
        "rms_norm_eps": own.epsilon,
        "rope_theta": own.base,
        "tie_word_embeddings": "output.weight" not in entries,
        "attention_bias": "blk.0.attn_q.bias" in entries,
        "mlp_bias": "blk.0.ffn_up.bias" in entries,
        "bos_token_id": vocabulary.roles.get("bos"),
        "eos_token_id": stops if len(stops) > 1 else next(iter(stops), None),
    }
    if config["model_type"] == "mistral":
        config["sliding_window"] = own.window
    factors = None
    if ROPE_FACTORS in entries:
        factors = np.asarray(hijax.materialize(entries[ROPE_FACTORS].read()), np.float32)
    if own.scaling == "yarn" and factors is not None:
        refuse(section, "rope.scaling.type", f"the Hub has none beside {ROPE_FACTORS}", own.advice)
    if scaling := _rope_scaling(own, factors, width):
        config["rope_scaling"] = scaling
    Config.read(Section(config, "the config that its metadata makes"))
    return config


def _rope_scaling(own: _Metadata, factors: np.ndarray | None, width: int) -> Json | None:
    factor = 1.0 if own.scaling == "none" else own.factor or 1.0
    if own.scaling == "yarn":
        usual = 1 + 0.1 * math.log(max(factor, 1))
        extras = {"beta_fast": own.beta_fast, "beta_slow": own.beta_slow, "truncate": own.truncate}
        if own.yarn_gain or own.gain != 1:
            extras["attention_factor"] = own.gain * (own.yarn_gain or usual)
        first = {"original_max_position_embeddings": own.first_context or own.context_length}
        return {"rope_type": "yarn", "factor": factor, **first, **extras}
    if factors is None and own.gain == 1:
        return {"rope_type": "linear", "factor": factor} if factor != 1 else None
    # Of the Hub's kinds, only this one takes a number for each frequency, or a gain.
    each = (factor * (np.ones(min(width, 2**16) // 2) if factors is None else factors)).tolist()
    return {
        "rope_type": "longrope",
        "short_factor": each,
        "long_factor": each,
        "attention_factor": float(own.gain),
        "factor": 1.0,
        "original_max_position_embeddings": own.context_length,
    }
