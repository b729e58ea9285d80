"""GPTQ: `qweight` packed along the inputs, `qzeros` along the outputs, `scales` and `g_idx`."""

from typing import Any

import jax
import numpy as np

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._schemes import grouped
from hijax_hub._schemes.layer import FLOATS, Layer, Settings, cover, matches

MARKERS = [".qweight"]


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    for pattern, changes in settings.get("dynamic", dict, {}).items():
        if matches(pattern.removeprefix("+:").removeprefix("-:"), layer.name):
            settings = settings.updated(changes)
            break
    bits = settings.choice("bits", (2, 3, 4, 8))
    key = "checkpoint_format" if "checkpoint_format" in settings.values else "format"
    version = settings.choice(key, ("gptq", "gptq_v2"), "gptq")
    settings.choice("is_marlin_format", [False], False)

    rows = spec(layer.peek(".qweight")).shape[:1]
    inputs = spec(layer.peek(".g_idx")).size if ".g_idx" in layer else sum(rows) * 32 // bits
    packed = layer.take(".qweight", ["int32"], [_bits.words(inputs, bits), None])
    outputs, group = spec(packed).shape[1], settings.group("group_size", inputs)
    groups = cover(inputs, group)
    scales = layer.take(".scales", FLOATS, [groups, outputs])
    stored = layer.take(".qzeros", ["int32"], [groups, _bits.words(outputs, bits)])
    if settings.get("desc_act", bool, False) and groups > 1:
        layer.peek(".g_idx")

    carries = "gptqmodel" in str(settings.get("meta", dict, {}).get("quantizer"))
    read_zeros = lambda: _zeros(stored.read(), bits, outputs, version, carries)
    zeros = hijax.Entry(
        jax.ShapeDtypeStruct((groups, outputs), np.uint8), stored.nbytes, read_zeros
    )
    # Some tools write other zeros than the middle code although they say `sym`.
    symmetric = settings.get("sym", bool, True) and (read_zeros() == 2 ** (bits - 1)).all()
    parts = [Part(entry, 1) for entry in (packed, scales, zeros)]
    parts += grouped.scattering(layer, ".g_idx", inputs, group)
    return assemble(_build, parts, bits=bits, group=group, inputs=inputs, symmetric=bool(symmetric))


def _zeros(words: np.ndarray, bits: int, outputs: int, version: str, carries: bool) -> np.ndarray:
    """The first format stores each zero point less 1, so that 0 wraps around.

    GPTQModel subtracts from whole words, where a 0 also borrows from its neighbour.
    """
    if version == "gptq_v2":
        return _bits.unpack(words, bits, outputs)
    if carries and 32 % bits == 0:
        ones = np.uint32((2**32 - 1) // (2**bits - 1))
        return _bits.unpack(words.view(np.uint32) + ones, bits, outputs)
    return _bits.unpack(words, bits, outputs) + 1 & 2**bits - 1


def _build(
    packed: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    order: np.ndarray | None = None,
    *,
    bits: int,
    group: int,
    inputs: int,
    symmetric: bool,
) -> Any:
    codes = _bits.unpack(packed.T, bits, inputs)
    return grouped.weight(codes, scales.T, None if symmetric else zeros.T, order, bits, group)
