"""One contender of whole_model.py, in a process of its own. It also runs on hijax 0.1.0.

    contender.py quantize FOLDER FILE OPTIONS       write a model, by quantize_tree's JSON options
    contender.py ENGINE FOLDER FILE STYLE TOKENS    serve

A server answers once when it has its first token. Then, for each line that names some `WORK`, it
does that and answers with the seconds. For any other line, it saves its logits under that name.
"""

import functools
import itertools
import json
import os
import pathlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

ROOT = pathlib.Path(__file__).parents[1]
# hijax 0.1.0 has no hijax-hub. It gets the model, which needs no hijax, from the source.
sys.path += [str(ROOT / "docs" / "examples"), str(ROOT / "packages" / "hijax-hub" / "src")]

DECODED, PROMPT, LONG = 64, 256, 2048


class Work(NamedTuple):
    """The positions that are timed, how many go into one step, and the length of the KV cache."""

    positions: range
    step: int
    room: int


WORK = {
    "decode": Work(range(DECODED), 1, 128),
    "prompt": Work(range(PROMPT), PROMPT, PROMPT),
    "long": Work(range(LONG - DECODED, LONG), 1, LONG),
}

# Takes tokens and the position of the first, and gives a row of logits for the last.
Step = Callable[[np.ndarray, int], ArrayLike]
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
    from llamas import OtherLlama

    import hijax
    import hijax_qarray
    from hijax_hub.llama import Llama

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

        def step(tokens: np.ndarray, start: int) -> ArrayLike:
            nonlocal cache
            logits, cache = run(weights, tokens, cache, start)
            return logits

        return step

    return begin


def with_llama_cpp(folder: str, file: str, style: str) -> Begin:
    import llama_cpp

    threads = getattr(os, "process_cpu_count", os.cpu_count)()
    options = {"n_threads": threads, "n_threads_batch": threads, "verbose": False}
    # Flash attention is llama.cpp's own default, which this binding turns off.
    model = llama_cpp.Llama(file, n_ctx=LONG, flash_attn=True, **options)

    def step(tokens: np.ndarray, start: int) -> np.ndarray:
        model.n_tokens = start
        model.eval(tokens.tolist())
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (1, model.n_vocab())).copy()

    return lambda room: step


def one_behind(results: Iterable[ArrayLike]) -> Iterator[np.ndarray]:
    """Waits for each result only once the next step has been started, as the example does."""
    for result, _ in itertools.pairwise(itertools.chain(results, [None])):
        yield np.asarray(result)[0]


def serve(begin: Begin, tokens: np.ndarray) -> None:
    print(np.asarray(begin(WORK["decode"].room)(tokens[:1], 0)).argmax(), flush=True)

    # A contender's rounds of one kind are consecutive, and each writes over the one before.
    @functools.lru_cache(maxsize=1)
    def filled(work: Work) -> Step:
        step = begin(work.room)
        for start in range(0, work.positions.start, PROMPT):
            np.asarray(step(tokens[start : start + PROMPT], start))
        return step

    logits = {}
    for line in map(str.strip, sys.stdin):
        if (work := WORK.get(line)) is None:
            np.savez(line, **logits)
            print(0, flush=True)
            continue
        step, began = filled(work), time.perf_counter()
        starts = work.positions[:: work.step]
        logits[line] = list(one_behind(step(tokens[n : n + work.step], n) for n in starts))
        print(time.perf_counter() - began, flush=True)


if __name__ == "__main__":
    job, *arguments = sys.argv[1:]
    if job == "quantize":
        quantize(*arguments)
    else:
        engine = {"hijax": with_hijax, "llama.cpp": with_llama_cpp}[job]
        serve(engine(*arguments[:3]), np.load(arguments[3]))
