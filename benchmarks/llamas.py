"""A Llama written in other ways than hijax_hub.llama, to see that the speed holds."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Weights = Mapping[str, Any]
Cache = Any  # keys and values: a pair for each layer, or a pair of stacks

FUSED = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}


@dataclasses.dataclass(frozen=True)
class OtherLlama:
    """Its cache is [position, head, feature], and its first three fields are how it is written."""

    scanned: bool
    in_out: bool
    fused: bool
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
            q = rotate(q).reshape(len(x), self.kv_heads, -1, self.head_size) / self.head_size**0.5
            is_past = jnp.arange(len(keys)) <= positions[:, None]
            scores = jnp.where(is_past, jnp.einsum("thgd,shd->hgts", q, keys), -jnp.inf)
            mixed = jnp.einsum("hgts,shd->thgd", jax.nn.softmax(scores), values)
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
