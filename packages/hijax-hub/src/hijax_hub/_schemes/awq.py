"""AWQ's GEMM layout: `qweight` and `qzeros` packed along the outputs, and `scales`."""

from fractions import Fraction
from typing import Any

import numpy as np

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._schemes import grouped
from hijax_hub._schemes.layer import FLOATS, Layer, Settings, cover

MARKERS = [".qweight"]


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    older = "w_bit" in settings.values
    settings.choice("w_bit" if older else "bits", [4])
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    packed = layer.take(".qweight", ["int32"], [None, None])
    inputs, words = spec(packed).shape
    group = settings.group("q_group_size" if older else "group_size", inputs)
    scales = layer.take(".scales", FLOATS, [cover(inputs, group), words * 8])
    zeros = layer.take(".qzeros", ["int32"], [cover(inputs, group), words])
    eighth = Fraction(1, 8)
    parts = [Part(packed, 1, eighth), Part(scales, 1), Part(zeros, 1, eighth)]
    return assemble(_build, parts, group=group)


def _columns(words: np.ndarray) -> np.ndarray:
    """The codes as `[N, rows]`. A word holds four even columns, and then the four odd ones."""
    codes = _bits.unpack(words, 4, words.shape[1] * 8).reshape(len(words), -1, 2, 4)
    return codes.transpose(1, 3, 2, 0).reshape(-1, len(words))


def _build(packed: np.ndarray, scales: np.ndarray, zeros: np.ndarray, *, group: int) -> Any:
    return grouped.weight(_columns(packed), scales.T, _columns(zeros), None, 4, group)
