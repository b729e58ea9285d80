"""Float weights calibrated to a budget. That takes minutes, so the result is kept for the next run."""

import hashlib
import pathlib
import sys
from collections.abc import Mapping
from importlib import metadata
from typing import NamedTuple

import jax
import numpy as np
import platformdirs

import hijax
from hijax_hub._run.text import Text
from hijax_hub.llama import Llama
from hijax_qarray import calibrate

Weights = Mapping[str, jax.Array]
WINDOW, TOKENS = 512, 8192


class Budget(NamedTuple):
    """`calibrate`'s `bits` or `size`, and the text to calibrate on."""

    bits: float | None
    size: int | None
    samples: str


def reference_manual() -> str:
    """Each paragraph of prose in the Python Language Reference, which every Python comes with."""
    from pydoc_data.topics import topics

    paragraphs = (text for _, topic in sorted(topics.items()) for text in topic.split("\n\n"))
    prose = (" ".join(text.split()) for text in paragraphs if not text.startswith(" "))
    return "\n\n".join(dict.fromkeys(text for text in prose if len(text) > 100))


def calibrated(model: Llama, weights: Weights, text: Text, budget: Budget) -> Weights:
    tokens = np.array(text.encode(budget.samples, with_ends=True)[:TOKENS], np.int32)
    window = min(WINDOW, model.context)
    if len(tokens) < window:
        raise ValueError(f"--samples has {len(tokens)} tokens, and must have at least {window}.")
    batches = tokens[: len(tokens) // window * window].reshape(-1, window)
    if (path := _kept_at(model, weights, batches, budget)).is_file():
        return hijax.load(path)
    logits = lambda weights, tokens: model(weights, tokens)[0]
    found = calibrate(logits, weights, batches, bits=budget.bits, size=budget.size, divergence="kl")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        hijax.save(path, found)
        print(f"Calibrated on {batches.size:,} tokens, and kept in {path}", file=sys.stderr)
    except OSError as error:
        print(f"The result cannot be kept for the next run: {error}", file=sys.stderr)
    return found


def _kept_at(model: Llama, weights: Weights, batches: np.ndarray, budget: Budget) -> pathlib.Path:
    """The name depends on all that the result does."""
    settings = model, budget.bits, budget.size, metadata.version("hijax-qarray")
    digest = hashlib.sha256(repr(settings).encode() + batches.tobytes())
    for name, weight in sorted(weights.items()):
        digest.update(f"{name}{weight.dtype}{weight.shape}".encode())
        digest.update(np.ascontiguousarray(weight).view(np.uint8).data)
    folder = platformdirs.user_cache_path("hijax-hub", appauthor=False) / "calibrated"
    return folder / f"{digest.hexdigest()[:32]}.safetensors"
