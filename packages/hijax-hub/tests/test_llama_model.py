"""`Llama`, against the same model written one token and one head at a time in float64."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import tiny_llama
from numpy.testing import assert_allclose
from tiny_llama import CONFIG

from hijax_hub.llama import Llama

TOKENS = np.array([5, 200, 7, 7, 31, 90], np.int32)
PLAIN = CONFIG | {"rope_scaling": None, "num_hidden_layers": 2}
USUAL = 1e4 ** -(np.arange(4) / 4)


def reference(weights, frequencies=USUAL, gain=1, windows=(9, 9), rotated=(True, True)):
    w = lambda name: weights[f"model.{name}.weight"].astype(float)
    norm = lambda x, name: w(name) * x / np.sqrt((x**2).mean(-1, keepdims=True) + 2**-17)
    x = w("embed_tokens")[TOKENS]
    for layer in range(2):
        at = f"layers.{layer}"
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = ((h @ w(f"{at}.self_attn.{n}_proj").T).reshape(len(x), -1, 8) for n in "qkv")
        # The halves of a head are the real and imaginary parts of numbers that the position turns.
        q, k = (each[..., :4] + 1j * each[..., 4:] for each in (q, k))
        mixed = np.zeros((len(x), 4, 8))
        for now, head in np.ndindex(len(x), 4):
            past = np.arange(max(now + 1 - windows[layer], 0), now + 1)
            turns = (
                gain**2 * np.exp(1j * np.outer(now - past, frequencies)) if rotated[layer] else 1
            )
            scores = np.exp((q[now, head] * k[past, head // 2].conj() * turns).real.sum(1) / 8**0.5)
            mixed[now, head] = scores / scores.sum() @ v[past, head // 2]
        x = x + mixed.reshape(len(x), -1) @ w(f"{at}.self_attn.o_proj").T
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (h @ w(f"{at}.mlp.{n}_proj").T for n in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w(f"{at}.mlp.down_proj").T
    return norm(x, "norm") @ w("embed_tokens").T


SLIDING = {"model_type": "qwen2", "sliding_window": 2, "max_window_layers": 1}
# With 1,024 tokens at first, pairs 0.7 and 2.2 turn 32 times and once, so it blends from 0 to 3.
YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (SLIDING, {}),
        (SLIDING | {"use_sliding_window": True}, {"windows": (9, 2)}),
        ({"model_type": "mistral", "sliding_window": 3}, {"windows": (3, 3)}),
        (
            {"model_type": "smollm3", "no_rope_layer_interval": 2, "rope_theta": 1e4},
            {"rotated": (True, False)},
        ),
        (
            {"rope_parameters": YARN},
            {"frequencies": USUAL * [1, 0.75, 0.5, 0.25], "gain": 1 + 0.1 * np.log(4)},
        ),
    ],
)
def test_logits_with_and_without_a_cache(changes, expected):
    model, weights = Llama.from_config(PLAIN | changes), tiny_llama.weights(2)

    @jax.jit
    def both(weights):
        _, cache = model(weights, TOKENS[:4], model.empty_cache(8))
        return model(weights, TOKENS)[0], model(weights, TOKENS[4:], cache, 4, last=True)[0]

    whole, last = both(weights)
    assert_allclose(whole, wanted := reference(weights, **expected), atol=2e-4)
    assert_allclose(last, wanted[-1:], atol=2e-4)


def test_tokens_past_the_end_of_the_cache_give_no_wrong_logits():
    model, weights = Llama.from_config(PLAIN), tiny_llama.weights(2)
    run = jax.jit(lambda start: model(weights, TOKENS[:2], model.empty_cache(4), start)[0])
    assert np.isfinite(run(2)).all() and np.isnan(run(3)).all()
    assert jax.eval_shape(lambda n: model(weights, TOKENS, model.empty_cache(6), n), 0)
    with pytest.raises(ValueError, match="5 tokens do not fit in a cache of 4"):
        model(weights, TOKENS[:2], model.empty_cache(4), 3)


def test_other_names_and_batches_are_refused():
    model, weights = Llama.from_config(PLAIN), tiny_llama.weights(2)
    with pytest.raises(ValueError, match="load_model"):
        model({"token_embd.weight": np.ones((2, 2))}, TOKENS)
    for tokens in TOKENS[None], TOKENS[0], TOKENS[:0]:
        with pytest.raises(ValueError, match="one sequence"):
            model(weights, tokens)


def test_a_mistral_has_a_window_unless_its_config_says_null():
    assert Llama.from_config(PLAIN | {"model_type": "mistral"}).windows == (4096, 4096)
    changes = {"model_type": "mistral", "sliding_window": None}
    assert Llama.from_config(PLAIN | changes).windows == (None, None)


def test_it_knows_nothing_of_hijax():
    code = "import sys, hijax_hub.llama; sys.exit('hijax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
