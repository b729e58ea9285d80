"""SmolLM2 in plain jax.numpy beside llama.cpp: decoding, and a prompt. Every logit is checked."""

import contextlib
import pathlib
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import contender
import numpy as np
from model_files import Files
from scipy.special import log_softmax
from timing import memory_bandwidth, table

import hijax
from hijax_qarray import with_activations

ROUNDS = {"decode": 5, "prompt": 3}
TOKENS = {"decode": contender.DECODED, "prompt": contender.PROMPT}
MOST_DIVERGENCE = 0.03

# The model's size, our format, and llama.cpp's. With no format of ours, both run the same file.
CASES = {
    "360M int4": ("360M", "int4", "Q4_0"),
    "360M int8": ("360M", "int8", "Q8_0"),
    "135M int4": ("135M", "int4", "Q4_0"),
    "360M Q4_K_M": ("360M", None, "Q4_K_M"),
}
STYLES = "fused", "[in, out]", "scanned", "scanned, [in, out], fused"


class Entry(NamedTuple):
    """What to run. Its logits must be those of the weights in `twin`, if that is another file."""

    file: pathlib.Path
    engine: str = "hijax"
    style: str = ""
    python: str = sys.executable
    twin: pathlib.Path | None = None


class Result(NamedTuple):
    """Tokens a second, seconds to the first token, and the KL divergence from the dense twin."""

    decode: float
    prompt: float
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


def race(files: Files, entries: Mapping[str, Entry]) -> dict[str, Result]:
    """The contenders take turns, after a round that warms up."""
    expected = {name: files.expected(e.twin or e.file) for name, e in entries.items()}
    with contextlib.ExitStack() as stack:
        servers = {name: stack.enter_context(started(files, e)) for name, e in entries.items()}
        rates: dict[str, list[float]] = {name: [] for name in entries}
        for work, rounds in ROUNDS.items():
            turns = [[server.ask(work) for server in servers.values()] for _ in range(rounds + 1)]
            for name, seconds in zip(entries, zip(*turns[1:])):
                rates[name].append(TOKENS[work] / statistics.median(seconds))
        results = {}
        path = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()), "logits.npz")
        for name, server in servers.items():
            server.ask(str(path))
            with np.load(path) as found:
                apart = [divergence(expected[name][work], found[work]) for work in ROUNDS]
            if not all(each < MOST_DIVERGENCE for each in apart):
                raise AssertionError(f"The logits of {name} are wrong: KL divergences {apart}.")
            results[name] = Result(*rates[name], server.first_token, apart[0])
        return results


def report(title: str, entries: Mapping[str, Entry], results: Mapping[str, Result]) -> str:
    """The last column of each pair is the first contender's speed over this one's."""
    bandwidth, first, rows = memory_bandwidth(), next(iter(results.values())), []
    for name, own in results.items():
        share = entries[name].file.stat().st_size * own.decode / bandwidth
        speeds = [f"{own.decode:.1f}", f"{first.decode / own.decode:.2f}", f"{share:.0%}"]
        speeds += [f"{own.prompt:.0f}", f"{first.prompt / own.prompt:.2f}"]
        rows.append([name, *speeds, f"{own.first_token:.1f}", f"{max(own.divergence, 0):.4f}"])
    header = ["Decoding", "First row over this", f"Of {bandwidth / 1e9:.0f} GB/s"]
    header += ["Prompt", "First row over this", "First token, s", "KL"]
    return table([title, *header], rows)


def peers(case: str, folder: pathlib.Path, baseline: str | None) -> tuple[Files, dict[str, Entry]]:
    size, format, kind = CASES[case]
    files = Files(size, folder)
    entries = {
        "hijax": Entry(files.quantized(format) if format else files.gguf(kind)),
        f"llama.cpp {kind}": Entry(files.gguf(kind), "llama.cpp"),
        f"llama.cpp {kind}, flash attention": Entry(files.gguf(kind), "llama.cpp", "flash"),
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
        parts.append(report(f"SmolLM2-{case}", entries, race(files, entries)))
    return "\n\n".join(parts)


def in_other_styles(folder: pathlib.Path) -> str:
    files, entries = styles(folder)
    return report("SmolLM2-360M int4", entries, race(files, entries))


def cost_of_rounding(folder: pathlib.Path) -> str:
    """The KL divergence that int8 activations add, over four windows of 512 tokens."""
    files, rows = Files("135M", folder), []
    windows = np.load(files.tokens())[:2048].reshape(4, 512)
    for format in "int4", "int8":
        rounding = hijax.load(files.quantized(format))
        exact = with_activations(rounding, None)
        found = [divergence(*(files.logits(w, own) for w in (exact, rounding))) for own in windows]
        rows.append([format, f"{np.mean(found):.4f}"])
    return table(["SmolLM2-135M", "KL divergence of int8 activations from float32 ones"], rows)
