"""compressed-tensors, whose config gives each group of layers a format and a layout of scales."""

import functools
from fractions import Fraction
from typing import Annotated, Any, Literal, Self

import jax.numpy as jnp
import numpy as np
import pydantic

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._described import ANY_CASE, Closed, Described, Fault
from hijax_hub._patterns import Patterns, compiled
from hijax_hub._schemes import grouped, makers
from hijax_hub._schemes.layer import FLOATS, FP8, Block, Layer, cover, is_embedding
from hijax_qarray import from_codes

MARKERS = {".weight_scale": ".weight"}
Blocks = tuple[int | None, int | None]
_Format = Literal[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
    "dense",
]
_Strategy = Literal["tensor", "channel", "group", "tensor_group", "block"]


class _Weights(Closed):
    harmless = "dynamic actorder observer observer_kwargs scale_dtype zp_dtype"

    num_bits: Literal[2, 3, 4, 5, 6, 7, 8] = 8
    type: Annotated[Literal["int", "float"], ANY_CASE] = "int"
    symmetric: bool = True
    group_size: grouped.GroupSize | None = None
    strategy: Annotated[_Strategy, ANY_CASE] | None = None
    block_structure: Block | None = None

    @pydantic.model_validator(mode="after")
    def _whole(self) -> Self:
        if self.strategy == "block" and self.block_structure is None:
            raise Fault("block_structure", "the strategy 'block' needs it")
        if self.strategy in ("group", "tensor_group") and self.group_size is None:
            raise Fault("group_size", f"the strategy {self.strategy!r} needs it")
        return self


def _target(text: str) -> str:
    if text.startswith("re:"):
        compiled(text.removeprefix("re:"))
    return text


class _Group(Closed):
    harmless = "input_activations output_activations"

    targets: list[Annotated[str, pydantic.AfterValidator(_target)]]
    weights: _Weights | None = None
    format: _Format | None = None


class _Sparsity(Described):
    format: Literal["dense"] = "dense"


class Settings(Closed):
    harmless = f"""
        {makers.AUTO_ROUND} version quantization_status global_compression_ratio ignore dequantize
        kv_cache_scheme run_compressed use_optimized_inference
    """

    config_groups: dict[str, _Group] = pydantic.Field(default_factory=dict)
    format: _Format = "dense"
    sparsity_config: _Sparsity | None = None
    # Its groups are rotations, which the activations would need too.
    transform_config: Closed | None = None

    @functools.cached_property
    def targets(self) -> dict[str, _Group]:
        groups = [group for group in self.config_groups.values() if group.weights]
        return {target: group for group in groups for target in group.targets}

    @functools.cached_property
    def patterns(self) -> tuple[Patterns, list[str]]:
        targets = sorted(target for target in self.targets if target.startswith("re:"))
        return Patterns(target.removeprefix("re:") for target in targets), targets

    def group_of(self, name: str) -> _Group | None:
        """The group that targets a layer: by its name, by a pattern, or else by its class."""
        if name in self.targets:
            return self.targets[name]
        patterns, targets = self.patterns
        if (found := patterns.first(name)) is not None:
            return self.targets[targets[found]]
        groups = [group for group in self.config_groups.values() if group.weights]
        kind = "Embedding" if is_embedding(name) else "Linear"
        return self.targets.get(kind, groups[0] if len(groups) == 1 else None)


def read(layer: Layer, settings: Settings) -> hijax.Entry | None:
    if ".weight" in layer and spec(layer.peek(".weight")).dtype.name in FLOATS:
        return None  # Its scales have been chosen, but it was saved uncompressed.
    if (group := settings.group_of(layer.name)) is None or group.weights is None:
        layer.refuse("the weight is quantized, but none of config.json's config_groups targets it")
    if (format := group.format or settings.format) not in _FORMATS:
        layer.refuse(f"the weight is quantized, but config.json gives it the format {format!r}")
    return _FORMATS[format](layer, group.weights)


def _require(layer: Layer, args: _Weights, **allowed: tuple[object, ...]) -> None:
    for key, options in allowed.items():
        if (value := getattr(args, key)) not in options:
            layer.refuse(f"config.json has {key}={value!r}, which its format cannot hold")


def _scales(
    layer: Layer, args: _Weights, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS
) -> tuple[hijax.Entry, Blocks]:
    """The scales, and how many rows and columns share each."""
    outputs, inputs = shape
    strategy = args.strategy or ("group" if args.group_size else "tensor")
    if strategy == "tensor":
        single = [1] * spec(layer.peek(".weight_scale")).ndim
        return layer.take(".weight_scale", dtypes, single), (None, None)
    if strategy == "block" and args.block_structure:
        height, width = args.block_structure
    else:
        size = -1 if strategy == "channel" else args.group_size or -1
        height, width = 1, grouped.group_of(size, inputs)
    sizes = [cover(outputs, height), cover(inputs, width)]
    return layer.take(".weight_scale", dtypes, sizes), (height, width)


def _packed_integers(layer: Layer, args: _Weights) -> hijax.Entry:
    _require(layer, args, type=("int",))
    bits = args.num_bits
    outputs, inputs = layer.take(".weight_shape", ["int32", "int64"], [2]).read().tolist()
    packed = layer.take(".weight_packed", ["int32"], [outputs, _bits.words(inputs, bits)])
    scales, (height, group) = _scales(layer, args, (outputs, inputs))
    if height != 1 or group is None:
        parts = [Part(packed), Part(scales), *_plain_zeros(layer, args, scales)]
        blocks = height, group
        return assemble(_blocked, parts, at_once=True, bits=bits, inputs=inputs, blocks=blocks)
    parts = [Part(packed), Part(scales)]
    symmetric = args.symmetric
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


def _plain_zeros(layer: Layer, args: _Weights, scales: hijax.Entry) -> list[Part]:
    if not args.symmetric:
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


def _bytes(layer: Layer, args: _Weights) -> hijax.Entry:
    """One code in each byte: an integer, or an 8-bit float."""
    is_float, bits = args.type == "float", args.num_bits
    if is_float:
        _require(layer, args, num_bits=(8,))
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


def _microscaled(layer: Layer, args: _Weights) -> hijax.Entry:
    """MXFP4, MXFP8 and NVFP4: small floats, whose scales are 8-bit floats too."""
    bits, group = args.num_bits, args.group_size
    groups = (16, 32) if bits == 4 else (32,)
    _require(layer, args, type=("float",), symmetric=(True,), num_bits=(4, 8), group_size=groups)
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
