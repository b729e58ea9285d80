"""Llama, Mistral, Qwen2 and Qwen3 in plain jax.numpy, with a KV cache.

The weights are a flat dict under the names that Transformers uses, with matrices as [out, in].
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Llama:
    """A model's sizes. Calling it on weights and tokens gives logits."""

    layers: int
    kv_heads: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]
    context: int

    @classmethod
    def from_config(cls, config):
        """From the contents of a config.json."""
        if config.get("model_type") not in ("llama", "mistral", "qwen2", "qwen3"):
            raise ValueError(f"This is a {config.get('model_type')} model, and not one like Llama.")
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        # Within its window, attention over a sliding window is ordinary attention.
        window = config.get("use_sliding_window", True) and config.get("sliding_window")
        return cls(
            layers=config["num_hidden_layers"],
            kv_heads=config.get("num_key_value_heads") or heads,
            head_size=head_size,
            epsilon=config["rms_norm_eps"],
            frequencies=tuple(rotary_frequencies(config, head_size).tolist()),
            context=min(config["max_position_embeddings"], window or np.inf),
        )

    def empty_cache(self, length):
        """Room for the keys and the values of `length` tokens, in each layer."""
        shape = self.kv_heads, length, self.head_size
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers)]

    def __call__(self, weights, tokens, cache=None, start=0, last=False):
        """Logits for tokens that begin at position `start`, or for the `last` one; and the cache."""
        positions = start + jnp.arange(len(tokens))
        angles = positions.astype(jnp.float32)[:, None, None] * jnp.array([[self.frequencies]])
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def vector(name, like):
            return jnp.broadcast_to(weights[name].astype(like.dtype), like.shape)

        def norm(x, name):
            x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
            return x * vector(f"{name}.weight", x)

        def linear(x, name):
            y = x @ weights[f"{name}.weight"].astype(x.dtype).T
            return y + vector(f"{name}.bias", y) if f"{name}.bias" in weights else y

        def heads(x, name):
            y = linear(x, f"{name}_proj").reshape(len(x), -1, self.head_size)
            return norm(y, f"{name}_norm") if f"{name}_norm.weight" in weights else y

        def rotate(x):
            a, b = jnp.split(x, 2, axis=-1)
            return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)

        def attention(x, name, past):
            queries = rotate(heads(x, f"{name}.q")).swapaxes(0, 1)
            keys = rotate(heads(x, f"{name}.k")).swapaxes(0, 1)
            values = heads(x, f"{name}.v").swapaxes(0, 1)
            seen = positions
            if past is not None:
                keys = jax.lax.dynamic_update_slice_in_dim(past[0], keys, start, axis=1)
                values = jax.lax.dynamic_update_slice_in_dim(past[1], values, start, axis=1)
                past, seen = (keys, values), jnp.arange(keys.shape[1])
            # The heads that share keys are rows of one matrix, so XLA never transposes the scores.
            rows = queries.reshape(self.kv_heads, -1, self.head_size) / self.head_size**0.5
            mask = jnp.where(seen[None] <= positions[:, None], 0.0, -jnp.inf)
            scores = rows @ keys.mT + jnp.tile(mask, (len(queries) // self.kv_heads, 1))[None]
            mixed = (jax.nn.softmax(scores) @ values).reshape(queries.shape).swapaxes(0, 1)
            return linear(mixed.reshape(len(x), -1), f"{name}.o_proj"), past

        def feed_forward(x, name):
            gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
            return linear(jax.nn.silu(gate) * up, f"{name}.down_proj")

        x = weights["model.embed_tokens.weight"][tokens].astype(jnp.float32)
        cache = list(cache or [None] * self.layers)
        for n in range(self.layers):
            at = f"model.layers.{n}"
            mixed, cache[n] = attention(
                norm(x, f"{at}.input_layernorm"), f"{at}.self_attn", cache[n]
            )
            x += mixed
            x += feed_forward(norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp")
        head = "lm_head" if "lm_head.weight" in weights else "model.embed_tokens"
        return linear(norm(x[-1:] if last else x, "model.norm"), head), cache


def rotary_frequencies(config, head_size):
    """How far each pair of a head's entries turns from one position to the next."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config.get("rope_theta", 1e4))
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    match rope.get("rope_type", rope.get("type", "default")):
        case "default":
            return frequencies
        case "linear":
            return frequencies / rope["factor"]
        case "llama3":
            turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
            bounds = rope["low_freq_factor"], rope["high_freq_factor"]
            return frequencies * np.interp(turns, bounds, (1 / rope["factor"], 1))
        case "longrope" if rope.get("attention_factor") == 1 and (
            rope["short_factor"] == rope["long_factor"]
        ):
            return frequencies / np.array(rope["short_factor"])
        case kind:
            raise ValueError(f"This model has {kind} rope scaling, which is not written here.")
