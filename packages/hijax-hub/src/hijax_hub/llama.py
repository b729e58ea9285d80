"""Llama, Mistral, Qwen2, Qwen3 and SmolLM in plain jax.numpy, with a KV cache.

Nothing here knows of hijax: `hijax.lift` runs this same code on quantized weights. The weights are a
flat dict under the names that Transformers uses, with matrices as [out, in].
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from hijax_hub._described import Section
from hijax_hub._family import EMBEDDING, Config

__all__ = ["Llama"]

# One layer's keys and values, each of shape [kv_heads, length, head_size].
Past = tuple[Array, Array]
Weights = Mapping[str, Array]
Part = Callable[..., Any]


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
        weights: Weights,
        tokens: Array,
        cache: Sequence[Past] | None = None,
        start: ArrayLike = 0,
        last: bool = False,
        wrap: Callable[[Part], Part] = lambda part: part,
    ) -> tuple[Array, list[Past]]:
        """Logits for tokens that begin at position `start`, or for the `last` one; and the cache.

        `tokens` is one sequence, and must end within the cache. Past its end, a Python `start` is an
        error, and a traced one makes the logits NaN.

        `wrap` transforms each part that reads weights: the embedding, a layer, and the head. With
        `jax.jit`, say, layers that are alike are traced once.
        """
        _check(weights, tokens, cache, start)
        positions = jnp.arange(len(tokens)) + start
        angles = positions.astype(jnp.float32)[:, None, None] * jnp.array([[self.frequencies]])
        turn = jnp.cos(angles), jnp.sin(angles)
        if self.gain != 1:
            turn = self.gain * turn[0], self.gain * turn[1]
        seen = positions if cache is None else jnp.arange(cache[0][0].shape[1])
        ago = positions[:, None] - seen[None]
        visible = {
            n: (ago >= 0) & (ago < n) if n else ago >= 0 for n in dict.fromkeys(self.windows)
        }

        x = wrap(_embed)(weights[EMBEDDING], tokens)
        if cache is not None:
            x = jnp.where(positions[-1] < len(seen), x, jnp.nan)
        layer, written = wrap(self._layer), []
        for n in range(self.layers):
            at = f"model.layers.{n}."
            own = {name.removeprefix(at): w for name, w in weights.items() if name.startswith(at)}
            past = None if cache is None else cache[n]
            rotation = turn if self.rotated[n] else None
            x, past = layer(own, x, past, start, rotation, visible[self.windows[n]])
            written.append(past)
        ends = {name: w for name, w in weights.items() if not name.startswith("model.layers.")}
        return wrap(self._head)(ends, x[-1:] if last else x), written

    def _layer(
        self,
        weights: Weights,
        x: Array,
        past: Past | None,
        start: ArrayLike,
        turn: tuple[Array, Array] | None,
        visible: Array,
    ) -> tuple[Array, Past]:
        def heads(x: Array, name: str) -> Array:
            y = _linear(weights, x, f"{name}_proj").reshape(len(x), -1, self.head_size)
            return self._norm(weights, y, f"{name}_norm") if f"{name}_norm.weight" in weights else y

        normed = self._norm(weights, x, "input_layernorm")
        queries, keys, values = (heads(normed, f"self_attn.{part}") for part in "qkv")
        if turn is not None:
            queries, keys = _rotated(queries, *turn), _rotated(keys, *turn)
        keys, values = keys.swapaxes(0, 1), values.swapaxes(0, 1)
        if past is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(past[0], keys, start, axis=1)
            values = jax.lax.dynamic_update_slice_in_dim(past[1], values, start, axis=1)
        # The heads that share keys are rows of one matrix, so XLA never transposes the scores.
        queries = queries.swapaxes(0, 1)
        rows = queries.reshape(self.kv_heads, -1, self.head_size) / self.head_size**0.5
        mask = jnp.where(visible, 0.0, -jnp.inf)
        scores = rows @ keys.mT + jnp.tile(mask, (len(queries) // self.kv_heads, 1))[None]
        mixed = (jax.nn.softmax(scores) @ values).reshape(queries.shape).swapaxes(0, 1)
        x += _linear(weights, mixed.reshape(len(x), -1), "self_attn.o_proj")

        normed = self._norm(weights, x, "post_attention_layernorm")
        gate, up = (_linear(weights, normed, f"mlp.{part}_proj") for part in ("gate", "up"))
        return x + _linear(weights, jax.nn.silu(gate) * up, "mlp.down_proj"), (keys, values)

    def _head(self, weights: Weights, x: Array) -> Array:
        tied = {"lm_head.weight": weights[EMBEDDING], **weights}
        return _linear(tied, self._norm(weights, x, "model.norm"), "lm_head")

    def _norm(self, weights: Weights, x: Array, name: str) -> Array:
        x = x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        return x * _spread(weights[f"{name}.weight"], x)


def _check(weights: Weights, tokens: Array, cache: Sequence[Past] | None, start: ArrayLike) -> None:
    if EMBEDDING not in weights:
        raise ValueError(
            f"The weights have no {EMBEDDING!r}. Read them with hijax_hub.load_model, which gives "
            "a GGUF file's tensors the names that Transformers uses."
        )
    if len(shape := jnp.shape(tokens)) != 1 or not shape[0]:
        raise ValueError(
            f"The tokens must be one sequence, of shape [length], but have the shape {list(shape)}. "
            "For a batch, use vmap."
        )
    end = len(tokens) + (start if isinstance(start, int) else 0)
    if cache is not None and end > (room := cache[0][0].shape[1]):
        raise ValueError(
            f"{end} tokens do not fit in a cache of {room}. Give empty_cache a greater length."
        )


def _embed(embedding: Array, tokens: Array) -> Array:
    return embedding[tokens].astype(jnp.float32)


def _linear(weights: Weights, x: Array, name: str) -> Array:
    y = x @ weights[f"{name}.weight"].astype(x.dtype).T
    return y + _spread(weights[f"{name}.bias"], y) if f"{name}.bias" in weights else y


def _spread(vector: Array, like: Array) -> Array:
    return jnp.broadcast_to(vector.astype(like.dtype), like.shape)


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
