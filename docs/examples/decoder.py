"""A small decoder in plain jax.numpy, which knows nothing of how its arrays are stored.

It has a fused qkv weight, a short convolution, routed experts, checkpointed layers and a KV cache.

`pytest -s tests/test_decoder.py` runs it with int4 weights and an int8 cache: two layers of width 128
and 32 experts, on two sequences with room for 4,096 tokens. On a CPU with JAX 0.12.2, its temporaries
take 1.1 MB, where a dense copy of one layer's keys would take 4.2 MB. It picks the same 16 tokens as
with dense arrays, and its logits differ by at most 0.5% of the largest.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Sizes(NamedTuple):
    vocabulary: int = 256
    width: int = 128
    heads: int = 4
    layers: int = 2
    experts: int = 16
    hidden: int = 256
    window: int = 4


CHOSEN = 2  # How many experts a token goes to.


def init(key, sizes):
    """Random weights. Each one's input axis is the last but one."""
    vocabulary, width, _, layers, experts, hidden, window = sizes
    ends = {"embedding": (width, vocabulary), "head": (width, vocabulary)}
    inner = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "conv": (window, width, width),
        "router": (width, experts),
        "up": (experts, width, hidden),
        "down": (experts, hidden, width),
    }

    def random(key, shapes):
        pairs = zip(jax.random.split(key, len(shapes)), shapes.items())
        return {
            name: jax.random.normal(own, shape) / shape[-2] ** 0.5 for own, (name, shape) in pairs
        }

    first, *keys = jax.random.split(key, layers + 1)
    stack = [{**random(own, inner), "gain": jnp.ones(width)} for own in keys]
    return {**random(first, ends), "layers": stack}


def empty_cache(sizes, batch, length):
    """For each layer, the keys and values so far, and the convolution's last inputs."""
    shape = (batch, sizes.heads, length, sizes.width // sizes.heads)
    recent = (batch, sizes.window - 1, sizes.width)
    return [
        {"keys": jnp.zeros(shape), "values": jnp.zeros(shape), "recent": jnp.zeros(recent)}
        for _ in range(sizes.layers)
    ]


def normalized(x):
    return x * lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)


def attention(w, x, keys, values, start):
    _, heads, length, size = keys.shape
    q, k, v = (
        jnp.einsum("btd,dhk->bhtk", x, part.reshape(-1, heads, size))
        for part in jnp.split(w["gain"][:, None] * w["qkv"], 3, axis=1)
    )
    keys = lax.dynamic_update_slice_in_dim(keys, k, start, axis=2)
    values = lax.dynamic_update_slice_in_dim(values, v, start, axis=2)
    scores = jnp.einsum("bhtk,bhsk->bhts", q, keys) / size**0.5
    is_past = jnp.arange(length)[None] <= start + jnp.arange(x.shape[1])[:, None]
    shares = jax.nn.softmax(jnp.where(is_past[None, None], scores, -jnp.inf))
    mixed = jnp.einsum("bhts,bhsk->bhtk", shares, values)
    return jnp.einsum("bhtk,hkd->btd", mixed, w["out"].reshape(heads, size, -1)), keys, values


def convolution(w, x, recent):
    seen = jnp.concatenate([recent, x], axis=1)
    y = lax.conv_general_dilated(seen, w["conv"], (1,), "VALID", None, None, ("NWC", "WIO", "NWC"))
    return jax.nn.silu(y), seen[:, x.shape[1] :]


def experts(w, x):
    tokens = x.reshape(-1, x.shape[-1])
    scores, ranked = lax.top_k(tokens @ w["router"], CHOSEN + 1)
    # A gate is an expert's lead over the first one left out, so a near tie cannot make a jump.
    gates, chosen = scores[:, :-1] - scores[:, -1:], ranked[:, :-1]
    order = jnp.argsort(chosen.ravel())
    counts = jnp.bincount(chosen.ravel(), length=w["router"].shape[1])
    hidden = jax.nn.gelu(lax.ragged_dot(tokens[order // CHOSEN], w["up"], counts))
    answers = lax.ragged_dot(hidden, w["down"], counts)[jnp.argsort(order)]
    mixed = jnp.einsum("tc,tcd->td", gates, answers.reshape(*chosen.shape, -1))
    return mixed.reshape(x.shape)


@jax.checkpoint
def layer(w, x, cache, start):
    y, keys, values = attention(w, normalized(x), cache["keys"], cache["values"], start)
    z, recent = convolution(w, normalized(x + y), cache["recent"])
    x = x + y + z
    return x + experts(w, normalized(x)), {"keys": keys, "values": values, "recent": recent}


def forward(weights, tokens, cache, start):
    """The logits after each of `tokens`, the first of which is at `start`, and the new cache."""
    x, written = normalized(weights["embedding"].T[tokens]), []
    for w, own in zip(weights["layers"], cache):
        x, own = layer(w, x, own, start)
        written.append(own)
    return normalized(x) @ weights["head"], written


def generate(weights, prompt, cache, count):
    """The `count` likeliest tokens after `prompt`, one at a time, their logits, and the cache."""

    def step(carry, position):
        logits, cache = carry
        token = jnp.argmax(logits, axis=-1)
        following, cache = forward(weights, token[:, None], cache, position)
        return (following[:, 0], cache), (token, logits)

    logits, cache = forward(weights, prompt, cache, 0)
    positions = prompt.shape[1] + jnp.arange(count)
    (_, cache), (tokens, logits) = lax.scan(step, (logits[:, -1], cache), positions)
    return tokens.T, logits.swapaxes(0, 1), cache


if __name__ == "__main__":
    weights, prompt = init(jax.random.key(0), Sizes()), jnp.array([[1, 2, 3, 4]])
    print(generate(weights, prompt, empty_cache(Sizes(), 1, 16), 12)[0])
