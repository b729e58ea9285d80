"""MLX: `weight` packed along the inputs, with `scales` and, in its affine mode, `biases`."""

from typing import Any, Literal, Self

import numpy as np
import pydantic

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._described import Closed, Described, Fault, Size
from hijax_hub._schemes.layer import FLOATS, Layer
from hijax_qarray import from_codes

MARKERS = {".scales": ".weight"}
_Mode = Literal["affine", "mxfp4", "mxfp8", "nvfp4"]
_Bits = Literal[2, 3, 4, 5, 6, 8]
_BITS_OF_FLOATS = {"mxfp4": 4, "mxfp8": 8, "nvfp4": 4}


class _Own(Closed):
    """One layer's settings. It takes the model's sizes, but not its mode."""

    mode: _Mode = "affine"
    bits: _Bits | None = None
    group_size: Size | None = None


class Settings(Described):
    """Every other key is a layer's name, with its settings or with whether it is quantized."""

    model_config = pydantic.ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Own | bool] = pydantic.Field(init=False)

    quant_method: str = "mlx"
    mode: _Mode = "affine"
    bits: _Bits
    group_size: Size

    @pydantic.model_validator(mode="after")
    def _names_layers(self) -> Self:
        for key, value in self.__pydantic_extra__.items():
            if value is True and "." not in key and key != "lm_head":
                raise Fault(key, "it is no layer, and may change the numbers")
        return self


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    if not isinstance(own := settings.__pydantic_extra__.get(layer.name), _Own):
        own = _Own(mode=settings.mode)
    mode, bits, group = own.mode, own.bits or settings.bits, own.group_size or settings.group_size
    if _BITS_OF_FLOATS.get(mode, bits) != bits:
        layer.refuse(f"config.json has mode={mode!r} with bits={bits}, which MLX does not have")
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
