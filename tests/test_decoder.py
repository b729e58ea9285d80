"""The example decoder, with int4 weights and an int8 cache. With -s, this prints its figures."""

import functools
import pathlib
import runpy
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hijax
from hijax_qarray import QArray, dequantize, quantize, quantize_tree

SOURCE = pathlib.Path(__file__).parents[1] / "docs/examples/decoder.py"
decoder = types.SimpleNamespace(**runpy.run_path(str(SOURCE)))
SIZES, PROMPT = decoder.Sizes(experts=32), jnp.array([[1, 2, 3, 4], [9, 8, 7, 6]])
LENGTH = 4096
generate = functools.partial(decoder.generate, count=8)


@pytest.fixture(scope="module")
def model():
    @hijax.jit
    def build(cache):
        weights = decoder.init(jax.random.key(0), SIZES)
        weights = quantize_tree(weights, "int4", select="^(?!.*gain)", axis=-2, group_size=32)
        return weights, quantize_tree(cache, select="keys|values", axis=-1, round_writes=True)

    weights, cache = build(decoder.empty_cache(SIZES, len(PROMPT), LENGTH))
    strict = hijax.jit(hijax.lift(generate, strict=True), donate_argnums=2)
    return weights, cache, strict.lower(weights, PROMPT, cache).compile()


def test_it_is_plain_jax():
    assert "hijax" not in SOURCE.read_text().lower()


def test_it_holds_no_dense_copy_of_the_experts_or_the_cache(model):
    weights, cache, compiled = model
    memory = compiled.memory_analysis()
    experts, keys = 4 * weights["layers"][0]["up"].size, 4 * cache[0]["keys"].size
    print(f"\ntemporaries {memory.temp_size_in_bytes}; dense: experts {experts}, keys {keys}")
    print(f"weights {hijax.nbytes(weights)}, cache {hijax.nbytes(cache)}")
    # Less than just one layer's keys, or one of its two stacks of experts, would take.
    assert memory.temp_size_in_bytes < min(experts, keys)
    assert memory.alias_size_in_bytes == hijax.nbytes(cache)


def test_it_agrees_with_its_dense_twin(model):
    weights, cache, compiled = model
    dense_weights, dense_cache = hijax.jit(hijax.materialize)((weights, cache))
    wanted_tokens, wanted, wanted_cache = jax.jit(generate)(dense_weights, PROMPT, dense_cache)
    tokens, logits, written = compiled(weights, PROMPT, hijax.jit(lambda x: x)(cache))
    print(f"\nlargest difference {np.abs(logits - wanted).max()} in {np.abs(wanted).max()}")
    np.testing.assert_array_equal(tokens, wanted_tokens)
    # The twins differ only by the rounding of the cache, which is 1/254 of a row's largest entry.
    np.testing.assert_allclose(logits, wanted, atol=0.01 * np.abs(wanted).max())
    assert isinstance(written[0]["keys"], QArray)
    rounded = dequantize(quantize(wanted_cache[0]["keys"]))
    np.testing.assert_allclose(dequantize(written[0]["keys"]), rounded, atol=rounded.max() / 100)
