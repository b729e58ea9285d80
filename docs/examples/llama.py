"""Generate text with a Llama whose weights stay quantized, in a program of your own.

    python docs/examples/llama.py [NAME] [--prompt TEXT] [--format int4]

NAME is a model with float weights on the Hugging Face Hub, or its folder. The model itself is plain
jax.numpy, and knows nothing of quantization. `hijax-hub run` takes these same steps, and adds chat
templates, sampling, adapters and GGUF files.
"""

import argparse
import functools
import pathlib

import jax
import numpy as np
from huggingface_hub import snapshot_download

import hijax
from hijax_hub import load_model
from hijax_hub.llama import Llama
from hijax_qarray import quantize_tree, with_activations

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROJECTIONS = r"_proj\.weight$"
ENDS = r"(embed_tokens|lm_head)\.weight$"


def fetch(name):
    """A model's folder, which is downloaded unless it is on this machine."""
    wanted = {
        "allow_patterns": ["*.json", "*.jinja", "model*.safetensors"],
        "ignore_patterns": "*/*",
    }
    return pathlib.Path(name if pathlib.Path(name).exists() else snapshot_download(name, **wanted))


def quantized(weights, format):
    """Projections in groups of 32, as llama.cpp has them, and the embeddings in int8."""
    groups = {"axis": -1, "group_size": 32, "scale_dtype": "float16"}
    weights = quantize_tree(weights, format, select=PROJECTIONS, calibration="signed", **groups)
    return quantize_tree(weights, "int8", select=ENDS, **groups)


@functools.partial(hijax.jit, static_argnums=0, donate_argnums=3)
def step(model, weights, tokens, cache, start):
    # With strict=True, anything that would build a dense weight is an error.
    run = hijax.lift(functools.partial(model, last=True), strict=True)
    logits, cache = run(weights, tokens, cache, start)
    return logits.argmax(axis=1), cache


def generate(model, weights, prompt, count):
    """Yield the `count` likeliest tokens after the prompt, one at a time."""
    cache = model.empty_cache(len(prompt) + count)
    chosen, cache = step(model, weights, np.array(prompt, np.int32), cache, 0)
    for start in range(len(prompt), len(prompt) + count - 1):
        # The next step is started before this token is read, so Python works while JAX does.
        before, (chosen, cache) = chosen, step(model, weights, chosen, cache, start)
        yield before.item()
    yield chosen.item()


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description="Generate text from a quantized Llama.")
    parser.add_argument("model", nargs="?", default=DEFAULT)
    parser.add_argument("--prompt", default="The river rose in the night, and by morning")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--format", choices=["int8", "int4", "iq4_nl"], default="int8")
    options = parser.parse_args()

    weights, config, text = load_model(fetch(options.model))
    weights = with_activations(quantized(weights, options.format), "int8")
    tokenizer = Tokenizer.from_str(text).compile()  # This needs version 1 of `tokenizers`.
    prompt = list(tokenizer.encode(options.prompt).ids)
    tokens = generate(Llama.from_config(config), weights, prompt, options.tokens)
    print(tokenizer.decode([*prompt, *tokens]))
    count = sum(w.size for w in jax.tree.leaves(weights))
    print(f"\n{count:,} weights, {8 * hijax.nbytes(weights) / count:.2f} bits each")


if __name__ == "__main__":
    main()
