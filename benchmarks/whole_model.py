"""SmolLM2 in plain jax.numpy beside llama.cpp: decoding, and a prompt. Every logit is checked."""

import contextlib
import functools
import os
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import contender
import jax
import numpy as np
from model_files import Files
from scipy.special import log_softmax
from timing import interleaved, memory_bandwidth, table

import hijax
from hijax_hub.llama import Llama
from hijax_qarray import with_activations

ROUNDS = {"decode": 7, "prompt": 3, "long": 3}
USUAL = "decode", "prompt"
MOST_DIVERGENCE = 0.03

# The model's size, our format, and llama.cpp's. With no format of ours, both run the same file.
CASES = {
    "360M int4": ("360M", "int4", "Q4_0"),
    "360M int8": ("360M", "int8", "Q8_0"),
    "135M int4": ("135M", "int4", "Q4_0"),
    "360M Q4_K_M": ("360M", None, "Q4_K_M"),
}
STYLES = "einsum", "repeated heads", "dot_product_attention", "fused", "[in, out]", "scanned"


class Entry(NamedTuple):
    """What to run. Its logits must be those of the weights in `twin`, if that is another file."""

    file: pathlib.Path
    engine: str = "hijax"
    style: str = ""
    python: str = sys.executable
    twin: pathlib.Path | None = None


class Result(NamedTuple):
    """Each round's tokens a second, seconds to the first token, and the KL from the dense twin."""

    rates: Mapping[str, np.ndarray]
    first_token: float
    divergence: float


class Server:
    """A running contender."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        began, self._process = time.perf_counter(), process
        self._answer()
        self.first_token = time.perf_counter() - began

    def _answer(self) -> float:
        if not (line := self._process.stdout.readline()):
            raise RuntimeError(f"This contender has failed: {self._process.args}")
        return float(line)

    def ask(self, line: str) -> float:
        print(line, file=self._process.stdin, flush=True)
        return self._answer()


@contextlib.contextmanager
def started(files: Files, entry: Entry) -> Iterator[Server]:
    arguments = entry.engine, files.source, entry.file, entry.style, files.tokens()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([entry.python, contender.__file__, *arguments], **pipes) as process:
        yield Server(process)


def divergence(reference: np.ndarray, logits: np.ndarray) -> float:
    p, q = (log_softmax(np.asarray(x), axis=-1) for x in (reference, logits))
    return float((np.exp(p) * (p - q)).sum(axis=-1).mean())


def race(
    files: Files, entries: Mapping[str, Entry], works: Sequence[str] = USUAL
) -> dict[str, Result]:
    """The contenders take turns, after a round that warms up."""
    expected = {
        name: {work: files.expected(e.twin or e.file, work) for work in works}
        for name, e in entries.items()
    }
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(started(files, e)) for name, e in entries.items()}
        seconds = {work: take_turns(list(servers.values()), work) for work in works}
        results = {}
        path = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()), "logits.npz")
        for n, (name, server) in enumerate(servers.items()):
            server.ask(str(path))
            with np.load(path) as found:
                apart = [divergence(expected[name][work], found[work]) for work in works]
            if not all(each < MOST_DIVERGENCE for each in apart):
                raise AssertionError(f"The logits of {name} are wrong: KL divergences {apart}.")
            rates = {w: len(contender.WORK[w].positions) / seconds[w][:, n] for w in works}
            results[name] = Result(rates, server.first_token, max(apart))
        return results


def take_turns(servers: Sequence[Server], work: str) -> np.ndarray:
    """Seconds, for each round and server."""
    return np.array([[server.ask(work) for server in servers] for _ in range(ROUNDS[work] + 1)])[1:]


def report(title: str, entries: Mapping[str, Entry], results: Mapping[str, Result]) -> str:
    """Each speed is followed by the first contender's over this one's, as a median of the rounds."""
    bandwidth, first, rows = memory_bandwidth(), next(iter(results.values())), []
    for name, own in results.items():
        share = entries[name].file.stat().st_size * np.median(own.rates["decode"]) / bandwidth
        speeds = [
            f"{np.median(rates):.1f} ({np.median(first.rates[work] / rates):.2f})"
            for work, rates in own.rates.items()
        ]
        rest = f"{share:.0%}", f"{own.first_token:.1f}", f"{max(own.divergence, 0):.4f}"
        rows.append([name, *speeds, *rest])
    header = f"Decoding, of {bandwidth / 1e9:.0f} GB/s", "First token, s", "KL"
    return table([title, *first.rates, *header], rows)


def peers(case: str, folder: pathlib.Path, baseline: str | None) -> tuple[Files, dict[str, Entry]]:
    size, format, kind = CASES[case]
    files = Files(size, folder)
    entries = {
        "hijax": Entry(files.quantized(format) if format else files.gguf(kind)),
        f"llama.cpp {kind}": Entry(files.gguf(kind), "llama.cpp"),
    }
    if baseline and format:
        entries["baseline"] = Entry(files.quantized(format, baseline), python=baseline)
    return files, entries


def styles(folder: pathlib.Path) -> tuple[Files, dict[str, Entry]]:
    files = Files("360M", folder)
    usual = files.quantized("int4")
    entries = {"as in the example": Entry(usual), "int8 cache": Entry(usual, style="int8 cache")}
    entries |= {s: Entry(files.arranged("int4", s), style=s, twin=usual) for s in STYLES}
    entries["iq4_nl"] = Entry(files.quantized("iq4_nl"))
    entries["scaled and rotated inputs"] = Entry(files.transformed("int4"))
    return files, entries


def beside_llama_cpp(folder: pathlib.Path, baseline: str | None) -> str:
    import llama_cpp

    parts = [llama_cpp.llama_print_system_info().decode()]
    for case in CASES:
        files, entries = peers(case, folder, baseline)
        works = list(ROUNDS) if case == "360M int4" else USUAL
        parts.append(report(f"SmolLM2-{case}", entries, race(files, entries, works)))
    return "\n\n".join(parts)


def in_other_styles(folder: pathlib.Path) -> str:
    files, entries = styles(folder)
    return report("SmolLM2-360M int4", entries, race(files, entries))


def cost_of_rounding(folder: pathlib.Path) -> str:
    """The KL divergence that int8 activations add, in four windows of 64 tokens."""
    rows = []
    for size, format in ("360M", "int4"), ("360M", "int8"), ("135M", "int4"):
        files = Files(size, folder)
        rounding = hijax.load(files.quantized(format))
        windows = np.load(files.tokens())[:2048].reshape(4, -1)[:, :64]
        exact, found = (
            np.stack([files.logits(w, own) for own in windows])
            for w in (with_activations(rounding, None), rounding)
        )
        first, later = (
            max(map(divergence, exact[:, 0], found[:, 0])),
            divergence(exact[:, 1:], found[:, 1:]),
        )
        rows.append([f"{size} {format}", f"{first:.4f}", f"{later:.4f}"])
    return table(["KL divergence of int8 activations", "First token, at most", "Others"], rows)


def first_token(folder: pathlib.Path) -> str:
    """Seconds until `hijax-hub run` prints something, starting with nothing in its cache."""
    files, rows = Files("135M", folder), []
    for name, model in ("Its folder", files.source), ("Q4_0", files.gguf("Q4_0")):
        command = [sys.executable, "-m", "hijax_hub", "run", model, "-n", "2", "-p", "Hello!"]
        with tempfile.TemporaryDirectory() as cache:
            # An ordinary install has bytecode, and an editable one only if Python may write it.
            env = os.environ | {"XDG_CACHE_HOME": cache, "PYTHONDONTWRITEBYTECODE": ""}
            first, *later = (_seconds_to_output(command, env) for _ in range(4))
        rows.append([name, f"{first:.1f}", f"{statistics.median(later):.1f}"])
    return table(["SmolLM2-135M, seconds to the first token", "First run", "Later runs"], rows)


def _seconds_to_output(command: Sequence[str | pathlib.Path], env: Mapping[str, str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as process:
        process.stdout.read(1)
        seconds = time.perf_counter() - began
        process.stdout.read()
    if process.returncode:
        raise RuntimeError(f"This has failed: {command}")
    return seconds


def tracing(folder: pathlib.Path) -> str:
    """Tracing and lowering a decoding step, lifted and quantized, over the same with floats."""
    files = Files("135M", folder)
    model, weights = Llama.from_config(files.config), hijax.load(files.quantized("int4"))
    dense = {name: jax.ShapeDtypeStruct(w.shape, w.dtype) for name, w in weights.items()}
    rest = np.zeros(1, np.int32), model.empty_cache(128), 0

    def lower(jit: Callable[..., Any], wrap: Callable[..., Any], weights: object) -> None:
        jax.clear_caches()
        jit(wrap(functools.partial(model, last=True))).lower(weights, *rest)

    contenders = {
        "lifted": functools.partial(lower, hijax.jit, hijax.lift, weights),
        "dense": functools.partial(lower, jax.jit, lambda f: f, dense),
    }
    found = interleaved(contenders, 3)
    rows = [[name, f"{s:.2f}", f"{s / found['dense']:.2f}"] for name, s in found.items()]
    return table(["SmolLM2-135M, tracing and lowering", "Seconds", "Over dense"], rows)
