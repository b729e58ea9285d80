"""Generate text with a Llama whose weights stay quantized.

    pip install huggingface_hub "tokenizers>=1"
    python docs/examples/llama.py [MODEL] [--prompt TEXT] [--format int4]

MODEL is a GGUF file, a folder, a name on the Hugging Face Hub, or NAME/FILE.gguf there. A name on
the Hub needs a connection each time. The model itself, in hijax_hub.llama, is plain jax.numpy and
knows nothing of quantization.
"""

import argparse
import functools
import pathlib
import sys
import time

import jax
import numpy as np

import hijax
from hijax_hub import load_adapters, load_model
from hijax_hub.llama import Llama
from hijax_qarray import quantize_tree, with_activations

DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROJECTIONS = r"_proj\.weight$"
ENDS = r"(embed_tokens|lm_head)\.weight$"


def fetch(name):
    """The path of a model, which is downloaded unless it is on this machine."""
    if pathlib.Path(name).exists():
        return pathlib.Path(name)
    if name.endswith(".gguf") and name.count("/") < 2:
        raise FileNotFoundError(
            f"There is no file {name}. On the Hub, name it as OWNER/MODEL/FILE."
        )
    if not name.endswith(".gguf"):
        return download(name, "*.json", "model*.safetensors")[0].parent
    owner, model, file = name.split("/", 2)
    return download(f"{owner}/{model}", file.replace("-00001-of-", "-*-of-"))[0]


def download(repository, *patterns):
    from huggingface_hub import hf_hub_download, list_repo_files

    matches = lambda file: any(pathlib.Path("/", file).match(f"/{own}") for own in patterns)
    if not (files := sorted(filter(matches, list_repo_files(repository)))):
        raise FileNotFoundError(f"{repository} has no file like {' or '.join(patterns)}.")
    return [pathlib.Path(hf_hub_download(repository, file)) for file in files]


def quantized(weights, format):
    """Projections in groups of 32, as llama.cpp has them, and the embeddings in int8."""
    groups = {"group_size": 32, "scale_dtype": "float16"}
    options = {} if format.startswith(("mx", "nv")) else groups  # Those formats fix their own.
    if format.startswith(("int", "iq")):
        options = options | {"calibration": "signed"}
    weights = quantize_tree(weights, format, select=PROJECTIONS, axis=-1, **options)
    return quantize_tree(weights, "int8", select=ENDS, axis=-1, **groups)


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


def run(options):
    from tokenizers import Tokenizer

    weights, config, vocabulary = load_model(fetch(options.model))
    if vocabulary is None:
        raise ValueError(f"{options.model} has no tokenizer that can be read.")
    model, tokenizer = Llama.from_config(config), Tokenizer.from_str(vocabulary).compile()
    prompt = list(tokenizer.encode(options.prompt).ids)
    if not prompt or not 1 <= options.tokens <= model.context - len(prompt):
        raise ValueError(f"Give a prompt, and from 1 to {model.context - len(prompt)} --tokens.")
    is_plain = all(isinstance(w, jax.Array) for w in weights.values())
    if options.format not in (None, "none") and not is_plain:
        raise ValueError(f"{options.model} is quantized already. Leave out --format.")
    if is_plain and options.format != "none":
        weights = quantized(weights, options.format or "int8")
    if options.activations == "int8" and not (is_plain and options.format == "none"):
        weights = with_activations(weights, "int8")
    if options.adapters:
        weights = load_adapters(options.adapters, weights)

    tokens, times, shown = list(prompt), [time.perf_counter()], ""
    for token in generate(model, weights, prompt, options.tokens):
        times.append(time.perf_counter())
        if token in np.ravel(config.get("eos_token_id")):
            break
        tokens.append(token)
        # A character may take several tokens, and decodes as U+FFFD until it is whole.
        text = tokenizer.decode(tokens).rstrip("\ufffd")
        print(text[len(shown) :], end="", flush=True)
        shown = text

    held, count = hijax.nbytes(weights), sum(w.size for w in weights.values())
    print(f"\n\n{count:,} weights held in {held:,} bytes, {8 * held / count:.2f} bits each")
    if len(times) > 3:  # The first two steps compile.
        print(f"{1 / np.median(np.diff(times[2:])):.1f} tokens a second")


def main():
    parser = argparse.ArgumentParser(description="Generate text from a quantized Llama.")
    add = parser.add_argument
    add("model", nargs="?", default=DEFAULT, help="a GGUF file, a folder or a name on the Hub")
    add("--prompt", default="The river rose in the night, and by morning")
    add("--tokens", type=int, default=48, help="how many to generate, at most")
    add("--format", help="what to quantize float weights to, or none (default: int8)")
    rounding = "int8 rounds them in each product, as llama.cpp does, and is faster (default: int8)"
    add("--activations", choices=["int8", "float"], default="int8", help=rounding)
    add("--adapters", metavar="FOLDER", help="a PEFT adapter to apply")
    try:
        run(parser.parse_args())
    except (OSError, ValueError) as error:
        sys.exit(f"llama.py: {error}")


if __name__ == "__main__":
    main()
