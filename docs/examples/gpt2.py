"""GPT-2 on quantized weights, beside float32.

    python docs/examples/gpt2.py [--format int4 --group-size 32] [--model FOLDER]

`model` is plain jax.numpy and knows nothing of quantization. `hijax.lift` runs it on both.
"""

import argparse
import functools
import json
import pathlib
import time

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer
from tqdm import tqdm

import hijax
from hijax_qarray import quantize_tree

TEXT = pathlib.Path(__file__).with_name("text.txt")
BLOCK_MATRICES = r"(c_attn|c_proj|c_fc)\.weight$"
HEAD_SIZE = 64


def model(params, tokens, cache=None, start=0):
    """Logits for tokens that begin at position `start`, and each layer's keys and values.

    `params["h"]` is one dict of stacked layers, which is scanned, or a list, which is unrolled.
    """
    positions = start + jnp.arange(len(tokens))

    def norm(x, p, name):
        return jax.nn.standardize(x, algorithm="stable") * p[f"{name}.weight"] + p[f"{name}.bias"]

    def linear(x, p, name):
        return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

    def block(x, layer):
        p, past = layer
        qkv = linear(norm(x, p, "ln_1"), p, "attn.c_attn").reshape(len(x), 3, -1, HEAD_SIZE)
        query, kv = qkv[:, 0], qkv[:, 1:].transpose(1, 2, 0, 3)
        if past is not None:
            kv = jax.lax.dynamic_update_slice_in_dim(past, kv, start, axis=2)
        scores = jnp.einsum("thd,hsd->hts", query, kv[0]) / HEAD_SIZE**0.5
        weights = jax.nn.softmax(scores, where=jnp.arange(kv.shape[2]) <= positions[:, None])
        x += linear(jnp.einsum("hts,hsd->thd", weights, kv[1]).reshape(x.shape), p, "attn.c_proj")
        x += linear(jax.nn.gelu(linear(norm(x, p, "ln_2"), p, "mlp.c_fc")), p, "mlp.c_proj")
        return x, None if past is None else kv

    x = params["wte.weight"][tokens] + params["wpe.weight"][positions]
    if isinstance(params["h"], list):
        cache = list(cache or [None] * len(params["h"]))
        for index, layer in enumerate(params["h"]):
            x, cache[index] = block(x, (layer, cache[index]))
    else:
        x, cache = jax.lax.scan(block, x, (params["h"], cache))
    return jnp.einsum("vd,td->vt", params["wte.weight"], norm(x, params, "ln_f")).T, cache


def fetch(name, file):
    """A file of a model, from a folder or from the Hugging Face Hub."""
    if pathlib.Path(name).is_dir():
        return str(pathlib.Path(name, file))
    from huggingface_hub import hf_hub_download

    return hf_hub_download(name, file)


def read_tokenizer(name):
    return Tokenizer.from_file(fetch(name, "tokenizer.json")).compile()


def read_params(path):
    """The parameters in a checkpoint, quantized or not, with the layers as a list."""
    params, layers = {}, {}
    for name, value in hijax.load(path).items():
        prefix, _, rest = name.removeprefix("transformer.").partition(".")
        if prefix != "h":
            params[f"{prefix}.{rest}"] = value
        elif not rest.endswith((".attn.bias", ".attn.masked_bias")):
            index, _, rest = rest.partition(".")
            layers.setdefault(int(index), {})[rest] = value
    return {**params, "h": [layers[index] for index in sorted(layers)]}


def stacked(params):
    layers = jax.tree.map(lambda *arrays: jnp.stack(arrays), *hijax.to_arrays(params["h"]))
    return {**params, "h": hijax.from_arrays(layers)}


def quantized(params, format="int8", **options):
    """Each block matrix with scales along its input axis, and the tied embedding in int8."""
    params = quantize_tree(params, format, select=BLOCK_MATRICES, axis=-2, **options)
    # A few features are huge after the last norm, so each feature needs a scale of its own.
    return quantize_tree(params, "int8", select="wte", axis=0, symmetric=False)


@hijax.jit
def score(params, tokens):
    """The loss of each next token, and the token that the model thinks likeliest."""
    logits, _ = hijax.lift(model, strict=True)(params, tokens[:-1])
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[1:, None], axis=1)
    return losses[:, 0], logits.argmax(axis=1)


def evaluate(params, tokens, label, window=256):
    """Perplexity and top-1 predictions, over consecutive windows of the text."""
    starts = tqdm(range(0, len(tokens) - 1, window), desc=f"scoring {label}", leave=False)
    results = [jax.device_get(score(params, tokens[n : n + window + 1])) for n in starts]
    losses, choices = map(np.concatenate, zip(*results))
    return float(np.exp(losses.mean())), choices


@functools.partial(hijax.jit, donate_argnums=2)
def step(params, tokens, cache, start):
    logits, cache = hijax.lift(model, strict=True)(params, tokens, cache, start)
    return logits[-1:].argmax(axis=1), cache


def generate(params, prompt, count, label=None):
    """Greedy tokens after the prompt, with a KV cache, and the rate once it has compiled."""
    shape = 2, params["wte.weight"].shape[1] // HEAD_SIZE, len(prompt) + count, HEAD_SIZE
    token, cache = step(params, prompt, [jnp.zeros(shape) for _ in params["h"]], 0)
    tokens, times = [int(token[0])], []
    for n in tqdm(range(count - 1), desc=f"decoding {label}", leave=False, disable=not label):
        began = time.perf_counter()
        token, cache = step(params, token, cache, len(prompt) + n)
        tokens.append(int(np.asarray(token)[0]))
        times.append(time.perf_counter() - began)
    return tokens, 1 / np.median(times[1:])


def main():
    parser = argparse.ArgumentParser(description="Run GPT-2 on quantized weights, beside float32.")
    parser.add_argument("--model", default="openai-community/gpt2", help="a Hub name or a folder")
    parser.add_argument("--quantized", help="use this output of hijax-qarray, and quantize nothing")
    parser.add_argument("--format", default="int8")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--text", type=pathlib.Path, default=TEXT, help="a UTF-8 file to score")
    parser.add_argument("--tokens", type=int, default=1024, help="how much of the text to score")
    parser.add_argument("--prompt", default="The river rose in the night, and by morning")
    parser.add_argument("--generate", type=int, default=32, help="how many tokens to add")
    options = parser.parse_args()

    tokenizer = read_tokenizer(options.model)
    limit = json.loads(pathlib.Path(fetch(options.model, "config.json")).read_text())["n_positions"]
    text = np.array(tokenizer.encode(options.text.read_text("utf-8-sig")).ids)[: options.tokens + 1]
    prompt = np.array(tokenizer.encode(options.prompt).ids, np.int32)
    if len(text) < 2 or not len(prompt) or not 3 <= options.generate <= limit - len(prompt):
        parser.error(
            f"give a text, a prompt, and from 3 to {limit - len(prompt)} tokens to generate"
        )

    dense = read_params(fetch(options.model, "model.safetensors"))
    if options.quantized:
        label, small = "quantized", read_params(options.quantized)
    else:
        label, small = (
            options.format,
            quantized(dense, options.format, group_size=options.group_size),
        )
    scanned = stacked(small)
    print("One stack of weights:", jax.typeof(scanned["h"]["mlp.c_fc.weight"]), "\n")

    rows, reference = [], None
    for name, params, layers in ("float32", dense, stacked(dense)), (label, small, scanned):
        perplexity, choices = evaluate(layers, text, name)
        reference = choices if reference is None else reference
        tokens, rate = generate(params, prompt, options.generate, name)
        print(f"{name}: {options.prompt}{tokenizer.decode(tokens)!r}")
        agreement, size = np.mean(choices == reference), hijax.nbytes(params) / 1e6
        rows.append(f"{name:<10}{perplexity:>12.2f}{agreement:>17.1%}{size:>8.0f}{rate:>10.1f}")
    print(
        f"\n{'':<10}{'perplexity':>12}{'top-1 agreement':>17}{'MB':>8}{'tokens/s':>10}",
        *rows,
        sep="\n",
    )


if __name__ == "__main__":
    main()
