"""GPTQ: `qweight` packed along the inputs, `qzeros` along the outputs, `scales` and `g_idx`."""

from typing import Annotated, Any, Literal

import jax
import numpy as np
import pydantic

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._described import ANY_CASE, either
from hijax_hub._schemes import grouped, makers
from hijax_hub._schemes.layer import FLOATS, Layer, cover

MARKERS = {".qweight": ".weight"}


class Settings(makers.Grouped):
    version: Annotated[Literal["gptq", "gptq_v2"], ANY_CASE] = pydantic.Field(
        "gptq", validation_alias=either("checkpoint_format", "format")
    )


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    own = settings.for_layer(layer.name)
    is_scattered = settings.desc_act if own.desc_act is None else own.desc_act
    return weight(
        layer,
        own.bits or settings.bits,
        own.group_size or settings.group_size,
        says_symmetric=settings.sym if own.sym is None else own.sym,
        is_less_one=settings.version == "gptq",
        is_scattered=is_scattered,
        carries="gptqmodel" in str(settings.meta.get("quantizer")),
    )


def weight(
    layer: Layer,
    bits: int,
    group_size: int,
    *,
    says_symmetric: bool,
    is_less_one: bool,
    is_scattered: bool = False,
    carries: bool = False,
) -> hijax.Entry:
    rows = spec(layer.peek(".qweight")).shape[:1]
    inputs = spec(layer.peek(".g_idx")).size if ".g_idx" in layer else sum(rows) * 32 // bits
    packed = layer.take(".qweight", ["int32"], [_bits.words(inputs, bits), None])
    outputs, group = spec(packed).shape[1], grouped.group_of(group_size, inputs)
    groups = cover(inputs, group)
    scales = layer.take(".scales", FLOATS, [groups, outputs])
    stored = layer.take(".qzeros", ["int32"], [groups, _bits.words(outputs, bits)])
    if is_scattered and groups > 1:
        layer.peek(".g_idx")

    read_zeros = lambda: _zeros(stored.read(), bits, outputs, is_less_one, carries)
    zeros = hijax.Entry(
        jax.ShapeDtypeStruct((groups, outputs), np.uint8), stored.nbytes, read_zeros
    )
    # A symmetric weight's zero is the middle code, so its stored zeros show which of the two
    # formats it is in, and many are mislabelled. Some tools say `sym` and write other zeros.
    middle, found = 2 ** (bits - 1), np.unique(_bits.unpack(stored.read(), bits, outputs)).tolist()
    labelled = [middle - is_less_one]
    symmetric = found == labelled or (says_symmetric and found in ([middle - 1], [middle]))
    parts = [Part(entry, 1) for entry in (packed, scales, zeros)]
    parts += grouped.scattering(layer, ".g_idx", inputs, group)
    return assemble(_build, parts, bits=bits, group=group, inputs=inputs, symmetric=symmetric)


def _zeros(
    words: np.ndarray, bits: int, outputs: int, is_less_one: bool, carries: bool
) -> np.ndarray:
    """The first format stores each zero point less 1, so that 0 wraps around.

    GPTQModel subtracts from whole words, where a 0 also borrows from its neighbour.
    """
    if not is_less_one:
        return _bits.unpack(words, bits, outputs)
    if carries and 32 % bits == 0:
        ones = np.uint32((2**32 - 1) // (2**bits - 1))
        return _bits.unpack(words.view(np.uint32) + ones, bits, outputs)
    return _bits.unpack(words, bits, outputs) + 1 & 2**bits - 1


def _build(
    packed: np.ndarray,
    scales: np.ndarray,
    zeros: np.ndarray,
    order: np.ndarray | None = None,
    *,
    bits: int,
    group: int,
    inputs: int,
    symmetric: bool,
) -> Any:
    codes = _bits.unpack(packed.T, bits, inputs)
    return grouped.weight(codes, scales.T, None if symmetric else zeros.T, order, bits, group)
