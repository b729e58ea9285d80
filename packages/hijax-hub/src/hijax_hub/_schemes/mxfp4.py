"""MXFP4 as gpt-oss has it: `NAME_blocks` of 16 bytes, each with an exponent in `NAME_scales`."""

from typing import Any

import numpy as np

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._described import Closed
from hijax_hub._schemes.layer import Layer
from hijax_qarray import from_codes

MARKERS = {"_blocks": ".weight", ".blocks": ".weight"}


class Settings(Closed):
    harmless = "quant_method modules_to_not_convert dequantize"


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    suffix = layer.marker.replace("blocks", "scales")
    scales = layer.take(suffix, ["uint8"], [None] * max(spec(layer.peek(suffix)).ndim, 2))
    blocks = layer.take(layer.marker, ["uint8"], [*spec(scales).shape, 16])
    return assemble(_build, [Part(blocks), Part(scales)], dtype=layer.dtype)


def _build(blocks: np.ndarray, scales: np.ndarray, *, dtype: np.dtype) -> Any:
    codes = _bits.unpack(blocks, 4, 32).reshape(*scales.shape[:-1], -1)
    return from_codes(codes, scales, format="mxfp4", blocks=(32,), dtype=dtype)
