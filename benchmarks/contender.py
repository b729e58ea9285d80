"""One contender of whole_model.py, in a process of its own. It also runs on hijax 0.1.0.

    contender.py quantize FOLDER FILE OPTIONS       write a model, by quantize_tree's JSON options
    contender.py ENGINE FOLDER FILE STYLE TOKENS    serve

A server answers once when it has its first token. Then, for each line "decode" or "prompt", it does
that work and answers with the seconds. For any other line, it saves its logits under that name.
"""

import functools
import json
import os
import pathlib
import sys
import time
from collections.abc import Callable

import numpy as np

sys.path.append(str(pathlib.Path(__file__).parents[1] / "docs" / "examples"))

DECODED, PROMPT = 64, 256
ROOM = {"decode": 128, "prompt": PROMPT}  # the length of the KV cache

# Takes tokens and the position of the first, and gives the logits after the last.
Step = Callable[[np.ndarray, int], np.ndarray]
Begin = Callable[[int], Step]


def quantize(folder: str, file: str, options: str) -> None:
    import hijax
    from hijax_qarray import quantize_tree

    weights = hijax.load(pathlib.Path(folder, "model.safetensors"))
    weights = {name: w.astype("float32") for name, w in weights.items()}
    for select, own in json.loads(options).items():
        weights = quantize_tree(weights, select=select, axis=-1, **own)
    hijax.save(file, weights)


def with_hijax(folder: str, file: str, style: str) -> Begin:
    import jax
    from llama_model import Llama
    from llamas import OtherLlama

    import hijax
    import hijax_qarray

    if file.endswith(".gguf"):
        from hijax_hub import load_model

        weights = hijax_qarray.with_activations(load_model(file).weights, "int8")
    else:
        weights = hijax.load(file)
    config = json.loads(pathlib.Path(folder, "config.json").read_text())
    model = (
        OtherLlama.from_config(config, style) if "layers" in weights else Llama.from_config(config)
    )
    run = hijax.jit(hijax.lift(functools.partial(model, last=True), strict=True), donate_argnums=2)

    def begin(room: int) -> Step:
        cache = model.empty_cache(room)
        if "int8 cache" in style:
            cache = jax.tree.map(lambda x: hijax_qarray.quantize(x, round_writes=True), cache)
        jax.block_until_ready(cache)

        def step(tokens: np.ndarray, start: int) -> np.ndarray:
            nonlocal cache
            logits, cache = run(weights, tokens, cache, start)
            return np.asarray(logits)[0]

        return step

    return begin


def with_llama_cpp(folder: str, file: str, style: str) -> Begin:
    import llama_cpp

    threads = getattr(os, "process_cpu_count", os.cpu_count)()
    options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    model = llama_cpp.Llama(file, n_ctx=512, flash_attn=style == "flash", **options)

    def step(tokens: np.ndarray, start: int) -> np.ndarray:
        model.n_tokens = start
        model.eval(tokens.tolist())
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),)).copy()

    return lambda room: step


def serve(begin: Begin, tokens: np.ndarray) -> None:
    print(begin(ROOM["decode"])(tokens[:1], 0).argmax(), flush=True)
    runs = {"decode": [(n, n + 1) for n in range(DECODED)], "prompt": [(0, PROMPT)]}
    logits = {}
    for line in map(str.strip, sys.stdin):
        if line not in runs:
            np.savez(line, **logits)
            print(0, flush=True)
            continue
        step, began = begin(ROOM[line]), time.perf_counter()
        logits[line] = [step(tokens[start:end], start) for start, end in runs[line]]
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    if job == "quantize":
        quantize(*arguments)
    else:
        engine = {"hijax": with_hijax, "llama.cpp": with_llama_cpp}[job]
        serve(engine(*arguments[:3]), np.load(arguments[3]))
