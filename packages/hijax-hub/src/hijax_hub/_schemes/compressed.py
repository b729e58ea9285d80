"""compressed-tensors, whose config gives each group of layers a format and a layout of scales."""

from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._schemes import grouped
from hijax_hub._schemes.layer import FLOATS, FP8, Layer, Settings, cover, is_embedding, matches
from hijax_qarray import from_codes

MARKERS = [".weight_scale"]
Blocks = tuple[int | None, int | None]


def read(layer: Layer, settings: Settings) -> hijax.Entry | None:
    if Settings(settings.get("transform_config", dict, {})).values.get("config_groups"):
        raise ValueError(
            "its config has a transform_config, whose rotations hijax-hub cannot apply. Use a copy "
            "of the model that was quantized without transforms."
        )
    Settings(settings.get("sparsity_config", dict, {})).choice("format", ["dense"], "dense")
    if ".weight" in layer and spec(layer.peek(".weight")).dtype.name in FLOATS:
        return None  # Its scales have been chosen, but it was saved uncompressed.
    scheme = _scheme(layer, settings)
    own = scheme if scheme.values.get("format") else settings
    reader = _FORMATS[own.choice("format", _FORMATS)]
    return reader(layer, Settings(scheme.get("weights", dict)))


def _scheme(layer: Layer, settings: Settings) -> Settings:
    """The group that targets a layer: by its name, by a pattern, or else by its class."""
    groups = Settings(settings.get("config_groups", dict))
    schemes = [Settings(groups.get(key, dict)) for key in groups.values]
    schemes = [scheme for scheme in schemes if scheme.values.get("weights")]
    targets = {str(target): scheme for scheme in schemes for target in scheme.get("targets", list)}
    if layer.name in targets:
        return targets[layer.name]
    for target in sorted(targets):
        if target.startswith("re:") and matches(target.removeprefix("re:"), layer.name):
            return targets[target]
    if (kind := "Embedding" if is_embedding(layer.name) else "Linear") in targets:
        return targets[kind]
    if len(schemes) != 1:
        layer.refuse("the weight is quantized, but none of the config_groups targets it")
    return schemes[0]


def _scales(
    layer: Layer, args: Settings, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS
) -> tuple[hijax.Entry, Blocks]:
    """The scales, and how many rows and columns share each."""
    (outputs, inputs), size = shape, args.get("group_size", int, 0)
    implied = "group" if size > 0 else "channel" if size < 0 else "tensor"
    strategy = args.choice(
        "strategy", ("tensor", "channel", "group", "tensor_group", "block"), implied
    )
    if strategy == "tensor":
        single = [1] * spec(layer.peek(".weight_scale")).ndim
        return layer.take(".weight_scale", dtypes, single), (None, None)
    if strategy == "block":
        height, width = args.sizes("block_structure", 2)
    else:
        height, width = 1, inputs if strategy == "channel" else args.group("group_size", inputs)
    sizes = [cover(outputs, height), cover(inputs, width)]
    return layer.take(".weight_scale", dtypes, sizes), (height, width)


def _packed_integers(layer: Layer, args: Settings) -> hijax.Entry:
    args.choice("type", ["int"], "int")
    bits = args.choice("num_bits", range(2, 9), 8)
    outputs, inputs = layer.take(".weight_shape", ["int32", "int64"], [2]).read().tolist()
    packed = layer.take(".weight_packed", ["int32"], [outputs, _bits.words(inputs, bits)])
    scales, (height, group) = _scales(layer, args, (outputs, inputs))
    if height != 1 or group is None:
        parts = [Part(packed), Part(scales), *_plain_zeros(layer, args, scales)]
        blocks = height, group
        return assemble(_blocked, parts, at_once=True, bits=bits, inputs=inputs, blocks=blocks)
    parts = [Part(packed), Part(scales)]
    symmetric = args.get("symmetric", bool, True)
    if symmetric:
        _no_zeros(layer)
    else:
        shape = [_bits.words(outputs, bits), cover(inputs, group)]
        # Early releases left the zero points unpacked.
        if spec(layer.peek(".weight_zero_point")).dtype == np.int8:
            parts.append(Part(layer.take(".weight_zero_point", ["int8"], spec(scales).shape)))
        else:
            zeros = layer.take(".weight_zero_point", ["int32"], shape)
            parts.append(Part(zeros, 0, Fraction(bits, 32)))
    parts += grouped.scattering(layer, ".weight_g_idx", inputs, group)
    return assemble(_grouped, parts, bits=bits, inputs=inputs, group=group, symmetric=symmetric)


def _no_zeros(layer: Layer) -> None:
    if ".weight_zero_point" in layer:
        if layer.peek(".weight_zero_point").read().any():
            layer.refuse("the config says symmetric, but its weight_zero_point is not zero")
        del layer.tensors[f"{layer.name}.weight_zero_point"]


def _plain_zeros(layer: Layer, args: Settings, scales: hijax.Entry) -> list[Part]:
    if not args.get("symmetric", bool, True):
        return [Part(layer.take(".weight_zero_point", ["int8"], spec(scales).shape))]
    _no_zeros(layer)
    return []


def _grouped(
    packed: np.ndarray,
    scales: np.ndarray,
    *rest: np.ndarray,
    bits: int,
    inputs: int,
    group: int,
    symmetric: bool,
) -> Any:
    zeros, order, *_ = (None, *rest, None) if symmetric else (*rest, None)
    if zeros is not None and zeros.dtype == np.int8:
        zeros = zeros.view(np.uint8) + np.uint8(2 ** (bits - 1))
    elif zeros is not None:
        zeros = _bits.unpack(zeros.T, bits, len(scales)).T
    return grouped.weight(_bits.unpack(packed, bits, inputs), scales, zeros, order, bits, group)


def _blocked(packed: np.ndarray, *rest: np.ndarray, bits: int, inputs: int, blocks: Blocks) -> Any:
    codes = _bits.signed(_bits.unpack(packed, bits, inputs), bits)
    return _scaled(codes, *rest, format=f"int{bits}", blocks=blocks)


def _bytes(layer: Layer, args: Settings) -> hijax.Entry:
    """One code in each byte: an integer, or an 8-bit float."""
    is_float = args.choice("type", ["int", "float"], "int") == "float"
    bits = args.choice("num_bits", [8] if is_float else range(2, 9), 8)
    weight = layer.take(".weight", FP8 if is_float else ["int8"], [None, None])
    scales, blocks = _scales(layer, args, spec(weight).shape)
    if ".weight_g_idx" in layer:
        layer.refuse("weight_g_idx scatters the groups, which only pack-quantized can do")
    parts = [Part(weight), Part(scales), *_plain_zeros(layer, args, scales)]
    format = FP8.get(spec(weight).dtype.name, f"int{bits}")
    return assemble(_scaled, parts, at_once=True, format=format, blocks=blocks)


def _scaled(
    codes: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray | None = None,
    *,
    format: str,
    blocks: Blocks,
) -> Any:
    if blocks == (1, codes.shape[1]):
        blocks = 1, None
    shape = [size for size, block in zip((*scales.shape, 1, 1), blocks) if block is not None]
    return from_codes(
        codes.view(np.uint8) if codes.dtype.name in FP8 else codes,
        scales.reshape(shape),
        zero_point=None if zeros is None else zeros.reshape(shape),
        format=format,
        blocks=blocks,
        dtype=scales.dtype,
    )


def _microscaled(layer: Layer, args: Settings) -> hijax.Entry:
    """MXFP4, MXFP8 and NVFP4: small floats, whose scales are 8-bit floats too."""
    args.choice("type", ["float"])
    args.choice("symmetric", [True], True)
    bits = args.choice("num_bits", [4, 8])
    group = args.choice("group_size", [16, 32] if bits == 4 else [32])
    suffix, dtype = (".weight_packed", "uint8") if bits == 4 else (".weight", "float8_e4m3fn")
    packed = layer.take(suffix, [dtype], [None, None])
    outputs, width = spec(packed).shape
    exponents = ("uint8", "float8_e8m0fnu") if group == 32 else ("float8_e4m3fn",)
    scales, _ = _scales(layer, args, (outputs, width * 8 // bits), exponents)
    _no_zeros(layer)
    parts = [Part(packed), Part(scales)]
    if group == 16:
        single = [1] * spec(layer.peek(".weight_global_scale")).ndim
        divisor = layer.take(".weight_global_scale", ["float32"], single)
        parts.append(Part(divisor, None))
    return assemble(_floats, parts, bits=bits)


def _floats(
    packed: np.ndarray, scales: Any, divisor: np.ndarray | None = None, *, bits: int
) -> Any:
    codes = _bits.unpack(packed, bits, packed.shape[1] * 8 // bits)
    format, group, scales = f"mxfp{bits}", 32, scales.view(np.uint8)
    if divisor is not None:
        factor = (1 / divisor).reshape(())
        scales = from_codes(scales, factor, format="fp8_e4m3", blocks=(None, None))
        format, group = "nvfp4", 16
    return from_codes(codes, scales, format=format, blocks=(1, group), dtype=jnp.bfloat16)


_FORMATS = {
    "pack-quantized": _packed_integers,
    "int-quantized": _bytes,
    "float-quantized": _bytes,
    "naive-quantized": _bytes,
    "mxfp4-pack-quantized": _microscaled,
    "mxfp8-quantized": _microscaled,
    "nvfp4-pack-quantized": _microscaled,
}
