"""FP8: a `weight` of 8-bit floats, times a scale for each block, each row or the whole tensor."""

from typing import Any

import numpy as np

import hijax
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._schemes.layer import FLOATS, FP8, Layer, Settings, cover
from hijax_qarray import from_codes

# Both multiply, although one is named for the inverse of what quantizing multiplied by.
MARKERS = [".weight_scale_inv", ".weight_scale"]


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    weight = layer.take(".weight", FP8, [None] * max(spec(layer.peek(".weight")).ndim, 2))
    *stack, outputs, inputs = spec(weight).shape
    found = spec(layer.peek(layer.marker))
    blocks: tuple[int | None, ...]
    if settings.values.get("weight_block_size") is not None:
        blocks = height, width = settings.sizes("weight_block_size", 2)
        shape = [*stack, cover(outputs, height), cover(inputs, width)]
    elif found.size == 1:
        blocks, shape = (None,) * spec(weight).ndim, list(found.shape)
    else:
        blocks, shape = (1, None), [*stack, outputs, 1][: max(found.ndim, len(stack) + 1)]
    scales = layer.take(layer.marker, [*FLOATS, "float8_e8m0fnu"], shape)
    parts = [Part(weight), Part(scales)]
    return assemble(_build, parts, at_once=True, blocks=blocks, dtype=layer.dtype)


def _build(
    weight: np.ndarray, scales: np.ndarray, *, blocks: tuple[int | None, ...], dtype: np.dtype
) -> Any:
    if None in blocks:
        scales = scales.reshape(weight.shape[: -blocks.count(None)])
    if scales.dtype.name not in FLOATS:
        scales = scales.astype(np.float32)
    format = FP8[weight.dtype.name]
    return from_codes(weight.view(np.uint8), scales, format=format, blocks=blocks, dtype=dtype)
