"""NVIDIA's ModelOpt: FP8 with a scale for each tensor or row, and NVFP4."""

from typing import Any, Literal

import numpy as np
import pydantic

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._described import Closed
from hijax_hub._schemes import fp8
from hijax_hub._schemes.layer import Layer
from hijax_qarray import from_codes

MARKERS = {".weight_scale": ".weight"}
_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "NVFP4", "W4A16_NVFP4"]


class _Own(Closed):
    # The shape of the scales is checked against NVFP4's groups of 16.
    harmless = "group_size"

    quant_algo: _Algorithm


class Settings(Closed):
    # `config_groups` repeats `quant_algo` in compressed-tensors' words.
    harmless = """
        quant_method producer config_groups ignore exclude_modules group_size kv_cache_scheme
        kv_cache_quant_algo kv_cache_quantized_layers kv_cache_schema_version
        kv_cache_deployment_supported
    """

    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"] | None = None
    quantized_layers: dict[str, _Own] = pydantic.Field(default_factory=dict)


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    algorithm = settings.quantized_layers.get(layer.name, settings).quant_algo
    if algorithm in (None, "MIXED_PRECISION"):
        layer.refuse("the weight is quantized, but its config gives it no quant_algo")
    if "NVFP4" not in str(algorithm):
        return fp8.weight(layer, ".weight")
    packed = layer.take(".weight", ["uint8"], [None, None])
    outputs, width = spec(packed).shape
    scales = layer.take(".weight_scale", ["float8_e4m3fn"], [outputs, -(-width // 8)])
    single = [1] * spec(layer.peek(".weight_scale_2")).ndim
    factor = layer.take(".weight_scale_2", ["float32"], single)
    return assemble(_nvfp4, [Part(packed), Part(scales), Part(factor, None)], dtype=layer.dtype)


def _nvfp4(packed: np.ndarray, scales: np.ndarray, factor: np.ndarray, *, dtype: np.dtype) -> Any:
    whole = factor.reshape(())
    nested = from_codes(scales.view(np.uint8), whole, format="fp8_e4m3", blocks=(None, None))
    codes = _bits.unpack(packed, 4, 2 * packed.shape[1])
    return from_codes(codes, nested, format="nvfp4", blocks=(1, 16), dtype=dtype)
