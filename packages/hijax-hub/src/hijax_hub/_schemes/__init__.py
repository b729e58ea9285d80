"""The ways in which a safetensors folder holds quantized layers.

A scheme is a module with three names:

- `MARKERS` maps the suffix of a tensor that marks a quantized layer to the suffix of its weight.
- `Settings` describes its config, and refuses a key that may change the numbers.
- `read(layer, settings)` takes a layer's tensors and returns the entry of its weight.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_hub._described import Described, Section, refuse
from hijax_hub._schemes import (
    auto_round,
    awq,
    bitsandbytes,
    compressed,
    fp8,
    gptq,
    mlx,
    modelopt,
    mxfp4,
)
from hijax_hub._schemes.layer import Layer

SCHEMES: dict[str, ModuleType] = {
    "auto-round": auto_round,
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "mlx": mlx,
    "modelopt": modelopt,
    "mxfp4": mxfp4,
}
# What a quantized layer may have beside its weight: a bias, and numbers for rounding activations.
_COMPANIONS = re.compile(r"bias|(input|output|act|activation|[qkv]|kv)_\w+|weight_(shape|format)")
_SCALES = re.compile(r"(.*?)(?:_weight)?[._](?:q?scales?|scale_inv|q?scale_weight|absmax)")
_WEIGHTS = re.compile(r"(weight(_packed|_compressed|\.?_data)?|[._]blocks|\.W_q|\.codes|qzeros)$")


def combine(
    tensors: dict[str, hijax.Entry],
    method: str | None,
    sections: Sequence[Section],
    dtype: np.dtype,
) -> dict[str, hijax.Entry]:
    """The entries, with each quantized layer's tensors made into one weight."""
    rest, weights = dict(tensors), {}
    if method is not None:
        if method not in SCHEMES:
            known = f"hijax-hub reads {', '.join(SCHEMES)}"
            refuse(sections[0], "quant_method", known, "Use a copy of the model in one of those.")
        scheme = SCHEMES[method]
        settings = _agreed(scheme.Settings, sections)
        for tensor in tensors:
            marker = next(filter(tensor.endswith, scheme.MARKERS), None)
            if marker is not None and tensor in rest:
                layer = Layer(tensor.removesuffix(marker), marker, rest, dtype)
                with _naming(layer):
                    entry = scheme.read(layer, settings)
                if entry is not None:
                    entry = dataclasses.replace(entry, read=_naming(layer)(entry.read))
                    weights[layer.name + scheme.MARKERS[marker]] = entry
    for name in rest.keys() & weights.keys():
        raise ValueError(f"it holds {name!r} both quantized and plain. Download it again.")
    for name in codes_among(rest, method is not None):
        cause = "no quantization_config says how to decode them"
        if method is not None:
            cause = f"is no part of a whole {method} layer that hijax-hub knows"
        raise ValueError(
            f"the tensor {name!r} holds codes and not weights, but {cause}. Check that the folder "
            "has the model's own config.json and every shard, or use a copy of it in GGUF."
        )
    for name in rest:
        owner, _, own = name.rpartition(".")
        if f"{owner}.weight" in weights and not _COMPANIONS.fullmatch(own):
            raise ValueError(
                f"the {method} layer {owner!r} also has the tensor {own!r}, which hijax-hub cannot "
                "apply, and which may change the numbers. Use a copy of the model without it."
            )
    return dict(sorted((rest | weights).items()))


def _agreed(description: type[Described], sections: Sequence[Section]) -> Described:
    """The settings of config.json and a side file. Tools differ in which they prefer."""
    settings = description.read(*sections)
    if len(sections) > 1:
        other = description.read(*reversed(sections))
        for key, field in description.model_fields.items():
            if not field.exclude and getattr(settings, key) != getattr(other, key):
                raise ValueError(
                    f"{sections[0].file} has {key}={getattr(settings, key)!r}, and "
                    f"{sections[-1].file} has {getattr(other, key)!r}. Correct the wrong one."
                )
    return settings


@contextlib.contextmanager
def _naming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if hasattr(error, "filename"):
            raise
        raise ValueError(f"in the layer {layer.name!r}, {error}") from None


def codes_among(tensors: dict[str, hijax.Entry], quantized: bool) -> Iterator[str]:
    """The tensors that are no weights as they stand, judging by their dtypes and their names."""
    scales = {found[1] for name in tensors if (found := _SCALES.fullmatch(name))}
    for name, entry in tensors.items():
        if not isinstance(ty := entry.type, jax.ShapeDtypeStruct) or ty.dtype == bool:
            continue
        is_integer, is_weight = jnp.issubdtype(ty.dtype, jnp.integer), bool(_WEIGHTS.search(name))
        is_scaled = name in scales or (
            is_weight and (quantized or name.rpartition(".")[0] in scales)
        )
        # bitsandbytes can store its bytes under a float dtype.
        if (
            (is_integer and is_weight)
            or ((is_integer or ty.dtype.itemsize == 1) and is_scaled)
            or f"{name}.absmax" in tensors
        ):
            yield name
