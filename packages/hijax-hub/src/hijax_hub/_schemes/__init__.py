"""The ways in which a safetensors folder holds quantized layers.

A scheme is a module with `MARKERS`, the suffixes of the tensors that mark a quantized layer, and
`read(layer, settings)`, which takes that layer's tensors and returns the entry of its weight.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

import jax
import jax.numpy as jnp

import hijax
from hijax_hub._files import Json
from hijax_hub._schemes import awq, bitsandbytes, compressed, fp8, gptq, mlx, mxfp4
from hijax_hub._schemes.layer import Layer, Settings

SCHEMES = {
    "awq": awq,
    "bitsandbytes": bitsandbytes,
    "compressed-tensors": compressed,
    "fp8": fp8,
    "gptq": gptq,
    "mlx": mlx,
    "mxfp4": mxfp4,
}
_SCALES = re.compile(r"(.*)[._](?:q?scales?|scale_inv|q?scale_weight|absmax)")
_WEIGHTS = re.compile(r"(weight(_packed|_compressed|\.?_data)?|[._]blocks|\.W_q|\.codes|qzeros)$")


def combine(
    tensors: dict[str, hijax.Entry], settings: Json | None, config: Json
) -> dict[str, hijax.Entry]:
    """The entries, with each quantized layer's tensors made into one `NAME.weight`."""
    rest, weights = dict(tensors), {}
    if settings is not None:
        method = str(settings["quant_method"]).lower()
        if method not in SCHEMES:
            example = next((f", as in {name!r}" for name in _codes_among(rest, True)), "")
            raise ValueError(
                f"its config has the quant_method {settings['quant_method']!r}{example}, and "
                f"hijax-hub reads {', '.join(SCHEMES)}. Use a copy of the model in one of those."
            )
        scheme = SCHEMES[method]
        for tensor in tensors:
            for marker in scheme.MARKERS:
                if tensor in rest and tensor.endswith(marker):
                    layer = Layer(tensor.removesuffix(marker), marker, rest, config)
                    with _naming(layer):
                        entry = scheme.read(layer, Settings(settings))
                    if entry is not None:
                        read = _naming(layer)(entry.read)
                        weights[f"{layer.name}.weight"] = dataclasses.replace(entry, read=read)
    for name in rest.keys() & weights.keys():
        raise ValueError(f"it holds {name!r} both quantized and plain. Download it again.")
    for name in _codes_among(rest, settings is not None):
        cause = "no quantization_config says how to decode them"
        if settings is not None:
            cause = f"is no part of a whole {settings['quant_method']} layer that hijax-hub knows"
        raise ValueError(
            f"the tensor {name!r} holds codes and not weights, but {cause}. Check that the folder "
            "has the model's own config.json and every shard, or use a copy of it in GGUF."
        )
    return dict(sorted((rest | weights).items()))


@contextlib.contextmanager
def _naming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if str(error).startswith("Cannot load "):
            raise
        raise ValueError(f"in the layer {layer.name!r}, {error}") from None


def _codes_among(tensors: dict[str, hijax.Entry], quantized: bool) -> Iterator[str]:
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
