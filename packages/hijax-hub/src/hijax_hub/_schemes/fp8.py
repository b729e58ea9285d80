"""FP8: a `weight` of 8-bit floats, times a scale for each block, each row or the whole tensor."""

import math
from typing import Any, Literal

import numpy as np

import hijax
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._described import Closed
from hijax_hub._schemes import makers
from hijax_hub._schemes.layer import FLOATS, FP8, Block, Layer, cover
from hijax_qarray import from_codes

# Both multiply, although one is named for the inverse of what quantizing multiplied by. The stacks
# of a layer's experts are parameters of their own, with no ".weight".
MARKERS = {".weight_scale_inv": ".weight", ".weight_scale": ".weight", "_scale_inv": ""}


class Settings(Closed):
    # The tensors' dtypes tell the formats of codes and scales.
    harmless = f"""
        {makers.GPTQMODEL} {makers.AUTO_ROUND} activation_scheme activation_scale_ub dequantize fmt
        scale_fmt format checkpoint_format bits group_size sym desc_act data_type meta pack_dtype
        modules_to_convert ignored_layers is_checkpoint_fp8_serialized
    """

    weight_block_size: Block | None = None
    expert_dtype: Literal["fp8"] = "fp8"
    weight_scale_method: Literal["tensor", "row", "block"] | None = None
    weight_scale_semantics: Literal["inverse"] | None = None


def read(layer: Layer, settings: Settings) -> hijax.Entry | None:
    if not MARKERS[layer.marker] and "" not in layer:
        return None
    # Only GPTQModel writes these two keys. Its `weight_scale_inv` is true to its name, and divides.
    divides = bool(settings.weight_scale_semantics or settings.weight_scale_method)
    return weight(layer, MARKERS[layer.marker], settings.weight_block_size, divides=divides)


def weight(
    layer: Layer, suffix: str, block: list[int] | None = None, *, divides: bool = False
) -> hijax.Entry:
    codes = layer.take(suffix, FP8, [None] * max(spec(layer.peek(suffix)).ndim, 2))
    *stack, outputs, inputs = spec(codes).shape
    found = spec(layer.peek(layer.marker))
    blocks: tuple[int | None, ...]
    if block is not None:
        blocks = height, width = block[0], block[1]
        shape = [*stack, cover(outputs, height), cover(inputs, width)]
    elif found.size == 1:
        blocks, shape = (None,) * spec(codes).ndim, list(found.shape)
    elif found.size == math.prod(stack):
        blocks, shape = (None, None), [*stack, 1, 1][: max(found.ndim, len(stack))]
    else:
        blocks, shape = (1, None), [*stack, outputs, 1][: max(found.ndim, len(stack) + 1)]
    scales = layer.take(layer.marker, [*FLOATS, "float8_e8m0fnu"], shape)
    parts = [Part(codes), Part(scales)]
    return assemble(_build, parts, at_once=True, blocks=blocks, dtype=layer.dtype, divides=divides)


def _build(
    codes: np.ndarray,
    scales: np.ndarray,
    *,
    blocks: tuple[int | None, ...],
    dtype: np.dtype,
    divides: bool,
) -> Any:
    if None in blocks:
        scales = scales.reshape(codes.shape[: -blocks.count(None)])
    if divides or scales.dtype.name not in FLOATS:
        scales = scales.astype(np.float32)
    if divides:
        scales = np.float32(1) / scales
    format = FP8[codes.dtype.name]
    return from_codes(codes.view(np.uint8), scales, format=format, blocks=blocks, dtype=dtype)
