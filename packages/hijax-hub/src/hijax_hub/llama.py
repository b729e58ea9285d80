"""Llama, Mistral, Qwen2, Qwen3 and SmolLM in plain jax.numpy, with a KV cache.

Nothing here knows of hijax: `hijax.lift` runs this same code on quantized weights. The weights are a
flat dict under the names that Transformers uses, with matrices as [out, in].
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hijax_hub._described import Section
from hijax_hub._family import Config

__all__ = ["Llama"]

# One layer's keys and values, each of shape [kv_heads, length, head_size].
Past = tuple[Array, Array]


@dataclasses.dataclass(frozen=True)
class Llama:
    """A model's sizes. Calling it on weights and tokens gives logits.

    Attributes:
        frequencies: How far each pair of a head's entries turns from one position to the next.
        context: The most tokens that the model was made for.
        windows: For each layer, how many of the latest tokens it sees, or None if it sees all.
        rotated: For each layer, whether it has rotary positions.
        gain: What the rotation multiplies by, which is 1 except under YaRN.
    """

    layers: int
    kv_heads: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]
    context: int
    windows: tuple[int | None, ...]
    rotated: tuple[bool, ...]
    gain: float = 1.0

    @classmethod
    def from_config(cls, config: Mapping[str, object]) -> Self:
        """From the contents of a config.json. Another architecture is a `ValueError`."""
        found = Config.read(Section(config, "config.json"))
        return cls(
            layers=found.num_hidden_layers,
            kv_heads=found.kv_heads,
            head_size=found.head_size,
            epsilon=found.rms_norm_eps,
            frequencies=tuple(found.frequencies().tolist()),
            context=found.max_position_embeddings,
            windows=found.windows,
            rotated=found.rotated,
            gain=found.rope.gain,
        )

    def empty_cache(self, length: int) -> list[Past]:
        """Room for the keys and the values of `length` tokens, in each layer."""
        shape = self.kv_heads, length, self.head_size
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers)]

    def __call__(
        self,
        weights: Mapping[str, Array],
        tokens: Array,
        cache: Sequence[Past] | None = None,
        start: ArrayLike = 0,
        last: bool = False,
    ) -> tuple[Array, list[Past]]:
        """Logits for tokens that begin at position `start`, or for the `last` one; and the cache."""
        positions = jnp.arange(len(tokens)) + start
        angles = positions.astype(jnp.float32)[:, None, None] * jnp.array([[self.frequencies]])
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        if self.gain != 1:
            cos, sin = self.gain * cos, self.gain * sin
        seen = positions if cache is None else jnp.arange(cache[0][0].shape[1])

        def vector(name: str, like: Array) -> Array:
            return jnp.broadcast_to(weights[name].astype(like.dtype), like.shape)

        def norm(x: Array, name: str) -> Array:
            x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
            return x * vector(f"{name}.weight", x)

        def biased(y: Array, name: str) -> Array:
            return y + vector(f"{name}.bias", y) if f"{name}.bias" in weights else y

        def linear(x: Array, name: str) -> Array:
            return biased(x @ weights[f"{name}.weight"].astype(x.dtype).T, name)

        def heads(x: Array, name: str) -> Array:
            y = linear(x, f"{name}_proj").reshape(len(x), -1, self.head_size)
            return norm(y, f"{name}_norm") if f"{name}_norm.weight" in weights else y

        def rotate(x: Array) -> Array:
            a, b = jnp.split(x, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        def attention(x: Array, name: str, layer: int) -> tuple[Array, Past]:
            queries, keys, values = (heads(x, f"{name}.{part}") for part in "qkv")
            if self.rotated[layer]:
                queries, keys = rotate(queries), rotate(keys)
            queries, keys, values = (each.swapaxes(0, 1) for each in (queries, keys, values))
            if cache is not None:
                keys = jax.lax.dynamic_update_slice_in_dim(cache[layer][0], keys, start, axis=1)
                values = jax.lax.dynamic_update_slice_in_dim(cache[layer][1], values, start, axis=1)
            visible = seen[None] <= positions[:, None]
            if (window := self.windows[layer]) is not None:
                visible &= seen[None] > positions[:, None] - window
            # The heads that share keys are rows of one matrix, so XLA never transposes the scores.
            rows = queries.reshape(self.kv_heads, -1, self.head_size) / self.head_size**0.5
            mask = jnp.where(visible, 0.0, -jnp.inf)
            scores = rows @ keys.mT + jnp.tile(mask, (len(queries) // self.kv_heads, 1))[None]
            mixed = (jax.nn.softmax(scores) @ values).reshape(queries.shape).swapaxes(0, 1)
            return linear(mixed.reshape(len(x), -1), f"{name}.o_proj"), (keys, values)

        def feed_forward(x: Array, name: str) -> Array:
            gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
            return linear(jax.nn.silu(gate) * up, f"{name}.down_proj")

        x = weights["model.embed_tokens.weight"][tokens].astype(jnp.float32)
        written = []
        for n in range(self.layers):
            at = f"model.layers.{n}"
            mixed, past = attention(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn", n)
            written.append(past)
            x += mixed
            x += feed_forward(norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp")
        x = norm(x[-1:] if last else x, "model.norm")
        head = weights.get("lm_head.weight", weights["model.embed_tokens.weight"])
        return biased(x @ head.astype(x.dtype).T, "lm_head"), written
