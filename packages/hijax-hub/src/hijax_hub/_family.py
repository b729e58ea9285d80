"""The config.json of the Llama family, and the tensors that it calls for."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, ClassVar, Literal, Protocol, Self

import numpy as np
import pydantic

from hijax_hub._described import Closed, Described, Fault, Index, Positive, Size, either

Kind = Literal["llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3"]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
# Where Transformers' defaults differ from Llama's.
_DEFAULTS: dict[str, dict[str, object]] = {
    "mistral": {"sliding_window": 4096},
    "ministral": {"sliding_window": 4096},
    "qwen2": {"sliding_window": 4096},
    "qwen3": {"sliding_window": 4096, "head_dim": 128},
    "smollm3": {"rope_theta": 2e6, "tie_word_embeddings": True},
}
# Files hold these beside the weights, and a model with float activations needs none of them.
_SPARE = re.compile(
    r"\.(rotary_emb\.inv_freq|(input|output|[qkv]|kv)(_global)?_(scale|zero_point))$"
)
_MOST_LAYERS, _WIDEST_HEAD = 10_000, 2**16


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


class Rope(Closed):
    """How a model stretches its rotary positions over a longer context than it first had."""

    harmless = "finetuned"

    rope_type: Literal["default", "linear", "dynamic", "llama3", "yarn", "longrope"] = (
        pydantic.Field(default="default", validation_alias=either("rope_type", "type"))
    )
    rope_theta: Annotated[Positive, pydantic.Field(gt=1)] | None = None
    partial_rotary_factor: Annotated[float, pydantic.Field(ge=1, le=1)] = 1
    factor: Positive = 1
    original_max_position_embeddings: Size | None = None
    low_freq_factor: Positive = 1
    high_freq_factor: Positive = 4
    attention_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    mscale: Annotated[float, pydantic.Field(ge=0, lt=1e3)] = 0
    mscale_all_dim: Annotated[float, pydantic.Field(ge=0, lt=1e3)] = 0
    truncate: bool = True
    short_factor: list[Positive] = pydantic.Field(default_factory=list)
    long_factor: list[Positive] = pydantic.Field(default_factory=list)

    @pydantic.model_validator(mode="after")
    def _whole(self) -> Self:
        needed = {
            "default": [],
            "llama3": ["factor", "low_freq_factor", "high_freq_factor"],
            "longrope": ["short_factor", "attention_factor"],
        }
        for key in needed.get(self.rope_type, ["factor"]):
            if key not in self.model_fields_set:
                raise Fault(key, f"{self.rope_type} rope scaling needs it")
        if self.short_factor != self.long_factor:
            raise Fault("long_factor", "frequencies that change with the length are not supported")
        return self

    def yarn_gain(self, strength: float = 1) -> float:
        return 1 + 0.1 * strength * math.log(max(self.factor, 1))

    @property
    def gain(self) -> float:
        """What the rotated queries and keys are multiplied by."""
        if self.rope_type not in ("yarn", "longrope"):
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.yarn_gain(self.mscale) / self.yarn_gain(self.mscale_all_dim)
        return self.yarn_gain()


class Config(Described):
    """What decides the numbers of a Llama, Mistral, Qwen2, Qwen3 or SmolLM."""

    advice: ClassVar[str] = "hijax-hub runs and converts no other kind of model."

    model_type: Kind
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Annotated[Size, pydantic.Field(le=_MOST_LAYERS)]
    num_attention_heads: Size
    max_position_embeddings: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, pydantic.Field(ge=0, lt=1)] = 1e-6
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    rope_theta: Annotated[Positive, pydantic.Field(gt=1)] = 1e4
    rope: Rope = pydantic.Field(
        default_factory=Rope, validation_alias=either("rope_scaling", "rope_parameters")
    )
    original_max_position_embeddings: Size | None = None
    partial_rotary_factor: Annotated[float, pydantic.Field(ge=1, le=1)] = 1
    sliding_window: Size | None = None
    use_sliding_window: bool = False
    max_window_layers: Index = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    no_rope_layers: list[Literal[0, 1]] | None = None
    no_rope_layer_interval: Size = 4

    @classmethod
    def with_defaults(cls, values: dict[str, object]) -> dict[str, object]:
        # A null window means that there is none, even where a missing one means 4096.
        given = {k: x for k, x in values.items() if x not in (None, {}) or k == "sliding_window"}
        return _DEFAULTS.get(str(values.get("model_type")), {}) | given

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if not 0 < self.head_size <= _WIDEST_HEAD or self.head_size % 2:
            key = "head_dim" if self.head_dim else "hidden_size"
            raise Fault(key, f"a head of {self.head_size} entries cannot be rotated in pairs")
        if self.num_attention_heads % self.kv_heads:
            raise Fault("num_key_value_heads", "it must divide num_attention_heads")
        for key in ("layer_types", "no_rope_layers"):
            if getattr(self, key) is not None and len(getattr(self, key)) < self.num_hidden_layers:
                raise Fault(key, f"it needs an entry for each of {self.num_hidden_layers} layers")
        if self.rope.rope_type == "longrope" and 2 * len(self.rope.short_factor) != self.head_size:
            raise Fault("rope_scaling", f"it needs {self.head_size // 2} numbers in short_factor")
        return self

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def first_context(self) -> int:
        """The context that the model had before its positions were stretched."""
        first = self.original_max_position_embeddings or self.rope.original_max_position_embeddings
        return first or self.max_position_embeddings

    @property
    def rotated(self) -> tuple[bool, ...]:
        """Whether each layer has rotary positions. Some of SmolLM3's do without."""
        layers = range(self.num_hidden_layers)
        if self.model_type != "smollm3":
            return (True,) * len(layers)
        if self.no_rope_layers is not None:
            return tuple(bool(self.no_rope_layers[n]) for n in layers)
        return tuple((n + 1) % self.no_rope_layer_interval != 0 for n in layers)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, how many tokens it attends to, or None if that is all of them."""
        kind, layers = self.model_type, range(self.num_hidden_layers)
        if kind == "llama" or (
            kind not in ("mistral", "ministral") and not self.use_sliding_window
        ):
            slides = [False] * len(layers)
        elif self.layer_types is not None:
            slides = [self.layer_types[n] == "sliding_attention" for n in layers]
        elif kind == "smollm3":
            slides = [not rotated for rotated in self.rotated]
        else:
            slides = [not kind.startswith("qwen") or n >= self.max_window_layers for n in layers]
        return tuple(self.sliding_window if each else None for each in slides)

    def frequencies(self) -> np.ndarray:
        """How far each pair of a head's entries turns from one position to the next."""
        return self._unstretched() / self.slowdowns()

    def _unstretched(self) -> np.ndarray:
        return self.base ** -(np.arange(0, self.head_size, 2) / self.head_size)

    def slowdowns(self) -> np.ndarray:
        """What the rope scaling divides each frequency by.

        Llama 3 and YaRN have one idea: waves that turn often within the first context keep their
        speed, those that turn seldom slow down by the factor, and the speeds between are blended.
        """
        rope, pairs = self.rope, np.arange(self.head_size // 2)
        match rope.rope_type:
            case "linear":
                return np.full(len(pairs), float(rope.factor))
            case "longrope":
                return np.array(rope.short_factor)
            case "llama3":
                turns = self.first_context * self._unstretched() / (2 * np.pi)
                bounds = rope.low_freq_factor, rope.high_freq_factor
                return 1 / np.interp(turns, bounds, (1 / rope.factor, 1))
            case "yarn":
                # The pairs that turn `beta_fast` and `beta_slow` times, between which it blends.
                waves = self.first_context / (
                    2 * np.pi * np.array([rope.beta_fast, rope.beta_slow])
                )
                first, last = len(pairs) * np.log(waves) / np.log(self.base)
                if rope.truncate:
                    first, last = math.floor(first), math.ceil(last)
                first, last = max(first, 0), min(last, self.head_size - 1)
                slowed = np.clip((pairs - first) / (last - first or 1e-3), 0, 1)
                return 1 / (1 - slowed + slowed / rope.factor)
        # Dynamic scaling begins only past max_position_embeddings.
        return np.ones(len(pairs))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of every weight, the head included."""
        width, inner = self.hidden_size, self.intermediate_size
        queries, keys = (n * self.head_size for n in (self.num_attention_heads, self.kv_heads))
        layer = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (inner, width),
            "mlp.up_proj": (inner, width),
            "mlp.down_proj": (width, inner),
        }
        if self.model_type == "qwen3":
            layer |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (self.head_size,))
        return {
            EMBEDDING: (self.vocab_size, width),
            **{
                f"model.layers.{n}.{name}.weight": shape
                for n in range(self.num_hidden_layers)
                for name, shape in layer.items()
            },
            "model.norm.weight": (width,),
            HEAD: (self.vocab_size, width),
        }

    def has_bias(self, name: str) -> bool:
        """Whether Transformers gives this projection a bias."""
        if self.model_type == "qwen2":
            return re.search(r"\.[qkv]_proj\.", name) is not None
        if ".self_attn." in name:
            return self.attention_bias and self.model_type in ("llama", "qwen3", "smollm3")
        return ".mlp." in name and self.mlp_bias and self.model_type in ("llama", "smollm3")

    def check(self, tree: Mapping[str, Shaped]) -> list[str]:
        """Refuse a tree that is not this whole model. Return the names that the model reads."""
        shapes = self.shapes()
        for name in shapes:
            if name not in tree and not (name == HEAD and self.tie_word_embeddings):
                raise ValueError(
                    f"the tree lacks {name!r}, which its config calls for (num_hidden_layers="
                    f"{self.num_hidden_layers}, tie_word_embeddings={self.tie_word_embeddings}). "
                    "Pass the whole model, under its own names."
                )
        for name, shape in list(shapes.items()):
            if len(shape) == 2 and name != EMBEDDING:
                shapes[name.removesuffix("weight") + "bias"] = shape[:1]
        for name, value in tree.items():
            if name not in shapes and not _SPARE.search(name):
                raise ValueError(
                    f"a {self.model_type} with num_hidden_layers={self.num_hidden_layers} has no "
                    f"place for {name!r}. Correct the config, or leave the tensor out."
                )
            if tuple(value.shape) != shapes.get(name, tuple(value.shape)):
                raise ValueError(
                    f"{name!r} has the shape {list(value.shape)}, and the config calls for "
                    f"{list(shapes[name])}. Use the config that came with the weights, and give "
                    "matrices as [out, in]."
                )
        return [name for name in tree if name in shapes]
