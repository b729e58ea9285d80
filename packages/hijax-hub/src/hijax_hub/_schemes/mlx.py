"""MLX: `weight` packed along the inputs, with `scales` and, in its affine mode, `biases`."""

from typing import Any

import numpy as np

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._schemes.layer import FLOATS, Layer, Settings
from hijax_qarray import from_codes

MARKERS = [".scales"]
_MODES = {"affine": (2, 3, 4, 5, 6, 8), "mxfp4": (4,), "mxfp8": (8,), "nvfp4": (4,)}


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    if isinstance(own := settings.values.get(layer.name), dict):
        settings = settings.updated({"mode": "affine"} | own)
    mode = settings.choice("mode", _MODES, "affine")
    bits, group = settings.choice("bits", _MODES[mode]), settings.size("group_size")
    if ".global_scale" in layer:
        raise ValueError(
            "there is a global_scale, which hijax-hub does not read from MLX. "
            "Use a copy of the model in MLX's affine mode, or in compressed-tensors."
        )
    scales = layer.take(".scales", FLOATS if mode == "affine" else ["uint8"])
    *rows, groups = spec(scales).shape or [0]
    packed = layer.take(
        ".weight", ["uint32"], [*(rows or [None]), _bits.words(groups * group, bits)]
    )
    parts = [Part(packed), Part(scales)]
    if mode != "affine":
        return assemble(_floats, parts, bits=bits, group=group, mode=mode, dtype=layer.dtype)
    biases = layer.take(".biases", FLOATS, spec(scales).shape)
    return assemble(_affine, [*parts, Part(biases)], bits=bits, group=group)


def _affine(
    packed: np.ndarray, scales: np.ndarray, biases: np.ndarray, *, bits: int, group: int
) -> Any:
    codes = _bits.unpack(packed, bits, scales.shape[-1] * group)
    return from_codes(
        codes, scales, offset=biases, format=f"uint{bits}", blocks=(group,), dtype=scales.dtype
    )


def _floats(
    packed: np.ndarray, scales: Any, *, bits: int, group: int, mode: str, dtype: np.dtype
) -> Any:
    codes = _bits.unpack(packed, bits, scales.shape[-1] * group)
    if mode == "nvfp4":
        scales = from_codes(scales, 1.0, format="fp8_e4m3", blocks=(None,) * scales.ndim)
    return from_codes(codes, scales, format=mode, blocks=(group,), dtype=dtype)
