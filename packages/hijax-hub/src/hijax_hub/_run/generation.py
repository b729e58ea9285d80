"""Tokens from a model, with a cache that lasts from one prompt to the next.

Each new shape is compiled, so there are few: a prompt goes in by padded chunks, and the cache doubles.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import hijax
from hijax_hub.llama import Llama, Part, Past, Weights

CHUNK, LEAST_ROOM = 64, 512


@dataclasses.dataclass(frozen=True)
class Sampler:
    """`top_k` applies before `top_p`, and 0 turns it off."""

    temperature: float = 0
    top_p: float = 1
    top_k: int = 0
    seed: int = 0

    def __call__(self, logits: Array, position: int) -> Array:
        if not self.temperature:
            return _likeliest(logits)
        top_k = self.top_k if 0 < self.top_k < logits.size else logits.size
        temperature = max(self.temperature, float(np.finfo(np.float32).tiny))
        return _draw(logits, np.uint32(self.seed), position, temperature, float(self.top_p), top_k)


@jax.jit
def _likeliest(logits: Array) -> Array:
    return logits.argmax(axis=1)


@jax.jit
def _draw(
    logits: Array, seed: Array, position: int, temperature: float, top_p: float, top_k: int
) -> Array:
    logits = (logits - logits.max()) / temperature
    chances = jax.nn.softmax(logits)
    # Sorting a vocabulary takes as long as a small model's step. Positive floats are ordered as
    # their bits are, so 31 comparisons find the least likely token that is still needed.
    ranks = jax.lax.bitcast_convert_type(chances, jnp.int32)

    def fewest(are_enough: Callable[[Array], Array]) -> Array:
        def narrow(bit: Array, least: Array) -> Array:
            trial = least | 2**30 >> bit
            return jnp.where(are_enough(ranks >= trial), trial, least)

        return ranks >= jax.lax.fori_loop(jnp.int32(0), jnp.int32(31), narrow, jnp.int32(0))

    kept = fewest(lambda chosen: chosen.sum() >= top_k)
    mass = lambda chosen: jnp.where(chosen & kept, chances, 0).sum()
    needed = top_p * mass(kept)
    kept &= fewest(lambda chosen: chosen.any() & (mass(chosen) >= needed))
    key = jax.random.fold_in(jax.random.key(seed), position)
    return jax.random.categorical(key, jnp.where(kept, logits, -jnp.inf))


def _lifted(part: Part) -> Part:
    """Lifting each part, and not the whole, traces one layer in place of all of them."""
    return hijax.jit(hijax.lift(part))


@functools.partial(hijax.jit, static_argnums=0, donate_argnums=3)
def step(
    model: Llama, weights: Weights, tokens: Array, cache: list[Past], start: int
) -> tuple[Array, list[Past]]:
    return model(weights, tokens, cache, start, last=True, wrap=_lifted)


@functools.partial(hijax.jit, static_argnums=0, donate_argnums=3)
def _fill(
    model: Llama, weights: Weights, tokens: Array, cache: list[Past], start: int
) -> list[Past]:
    return model(weights, tokens, cache, start, last=True, wrap=_lifted)[1]


class Generator:
    def __init__(self, model: Llama, weights: Weights, sampler: Sampler) -> None:
        self._model, self._weights, self._sampler = model, weights, sampler
        self._cache = model.empty_cache(LEAST_ROOM)
        self._held: list[int] = []  # The tokens whose keys and values are in the cache.

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """`count` tokens after the prompt. Whatever start of it is in the cache is not run again."""
        model, held, last = self._model, self._held, len(prompt) - 1
        differences = (n for n, (old, new) in enumerate(zip(held, prompt[:last])) if old != new)
        del held[next(differences, last) :]
        self._reserve(last + CHUNK)
        for start in range(len(held), last, CHUNK):
            # No real token sees the padding, which comes after it and is written over later.
            chunk = prompt[start : min(start + CHUNK, last)]
            padded = np.pad(np.array(chunk, np.int32), (0, CHUNK - len(chunk)))
            self._cache = _fill(model, self._weights, padded, self._cache, start)
            held += chunk
        token = jnp.array(prompt[last:], jnp.int32)
        for position in range(last, last + count):
            self._reserve(position + 1)
            logits, self._cache = step(model, self._weights, token, self._cache, position)
            # The token is read after the next step has started, so Python works while JAX does.
            before, token = token, self._sampler(logits, position)
            held.append(before.item())
            if position > last:
                yield held[-1]
        yield token.item()

    def _reserve(self, length: int) -> None:
        if length > (room := self._cache[0][0].shape[1]):
            more = (0, 0), (0, 2 ** (length - 1).bit_length() - room), (0, 0)
            self._cache = jax.tree.map(lambda x: jnp.pad(x, more), self._cache)
