"""A Llama written in other ways than hijax_hub.llama, to see that the speed holds."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Weights = Mapping[str, Any]
Cache = Any  # keys and values: a pair for each layer, or a pair of stacks

FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}

# From queries, keys and values as [position, head, feature], and which keys each query sees.
Attention = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def grouped(q: jax.Array, k: jax.Array, v: jax.Array, seen: jax.Array) -> jax.Array:
    q = q.reshape(len(q), k.shape[1], -1, q.shape[-1]) / q.shape[-1] ** 0.5
    scores = jnp.where(seen, jnp.einsum("thgd,shd->hgts", q, k), -jnp.inf)
    return jnp.einsum("hgts,shd->thgd", jax.nn.softmax(scores), v)


def by_hand(q: jax.Array, k: jax.Array, v: jax.Array, seen: jax.Array) -> jax.Array:
    k, v = (jnp.repeat(x, q.shape[1] // x.shape[1], 1).swapaxes(0, 1) for x in (k, v))
    scores = q.swapaxes(0, 1) @ k.mT / jnp.sqrt(q.shape[-1]) + jnp.where(seen, 0, -1e9)
    weights = jnp.exp(scores - scores.max(-1, keepdims=True))
    return (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(0, 1)


def built_in(q: jax.Array, k: jax.Array, v: jax.Array, seen: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, mask=seen[None])


ATTENTIONS = {"repeated heads": by_hand, "dot_product_attention": built_in}


@dataclasses.dataclass(frozen=True)
class OtherLlama:
    """Its cache is [position, head, feature], and its first four fields are how it is written."""

    scanned: bool
    in_out: bool
    fused: bool
    attention: Attention
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float
    theta: float

    @classmethod
    def from_config(cls, config: Mapping[str, Any], style: str) -> "OtherLlama":
        heads = config["num_attention_heads"]
        return cls(
            *(word in style for word in ("scanned", "[in, out]", "fused")),
            next((f for word, f in ATTENTIONS.items() if word in style), grouped),
            config["num_hidden_layers"],
            heads,
            config["num_key_value_heads"],
            config["hidden_size"] // heads,
            config["rms_norm_eps"],
            config["rope_theta"],
        )

    def arrange(self, weights: Weights) -> Weights:
        """Its own weights, from those of Transformers."""
        layers = []
        for n in range(self.layers):
            own = {
                name.split(".")[-2].removesuffix("_proj"): w
                for name, w in weights.items()
                if name.startswith(f"model.layers.{n}.")
            }
            for name, parts in FUSED.items() if self.fused else ():
                own[name] = jnp.concatenate([own.pop(part) for part in parts])
            layers.append({name: w.T if self.in_out else w for name, w in own.items()})
        stack = lambda *ws: jnp.stack(ws)
        return {
            "layers": jax.tree.map(stack, *layers) if self.scanned else layers,
            "embedding": weights["model.embed_tokens.weight"],
            "norm": weights["model.norm.weight"],
        }

    def empty_cache(self, length: int) -> Cache:
        shape = length, self.kv_heads, self.head_size
        if self.scanned:
            return jnp.zeros((self.layers, *shape)), jnp.zeros((self.layers, *shape))
        return [(jnp.zeros(shape), jnp.zeros(shape)) for _ in range(self.layers)]

    def __call__(
        self, weights: Weights, tokens: jax.Array, cache: Cache, start: jax.Array, last: bool
    ) -> tuple[jax.Array, Cache]:
        positions = start + jnp.arange(len(tokens))
        turns = self.theta ** -(jnp.arange(0, self.head_size, 2) / self.head_size)
        angles = jnp.tile(positions[:, None, None] * turns, 2)
        cos, sin = jnp.cos(angles), jnp.sin(angles)

        def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
            return x * lax.rsqrt((x**2).mean(-1, keepdims=True) + self.epsilon) * gain

        def rotate(x: jax.Array) -> jax.Array:
            first, second = jnp.split(x, 2, -1)
            return x * cos + jnp.concatenate([-second, first], -1) * sin

        def linear(x: jax.Array, w: jax.Array) -> jax.Array:
            return jnp.einsum("ti,io->to" if self.in_out else "ti,oi->to", x, w)

        def several(x: jax.Array, w: Weights, name: str, cuts: Any) -> list[jax.Array]:
            if self.fused:
                return jnp.split(linear(x, w[name]), cuts, -1)
            return [linear(x, w[part]) for part in FUSED[name]]

        def layer(x: jax.Array, own: tuple[Weights, Cache]) -> tuple[jax.Array, Cache]:
            w, (keys, values) = own
            cuts = [n * self.head_size for n in (self.heads, self.heads + self.kv_heads)]
            parts = several(norm(x, w["input_layernorm"]), w, "qkv", cuts)
            q, k, v = (part.reshape(len(x), -1, self.head_size) for part in parts)
            keys = lax.dynamic_update_slice_in_dim(keys, rotate(k), start, 0)
            values = lax.dynamic_update_slice_in_dim(values, v, start, 0)
            is_past = jnp.arange(len(keys)) <= positions[:, None]
            mixed = self.attention(rotate(q), keys, values, is_past)
            x += linear(mixed.reshape(len(x), -1), w["o"])
            gate, up = several(norm(x, w["post_attention_layernorm"]), w, "gate_up", 2)
            return x + linear(jax.nn.silu(gate) * up, w["down"]), (keys, values)

        x = weights["embedding"][tokens]
        if self.scanned:
            x, cache = lax.scan(layer, x, (weights["layers"], cache))
        else:
            cache = list(cache)
            for n, w in enumerate(weights["layers"]):
                x, cache[n] = layer(x, (w, cache[n]))
        return norm(x[-1:] if last else x, weights["norm"]) @ weights["embedding"].T, cache
