"""AWQ's GEMM layout: `qweight` and `qzeros` packed along the outputs, and `scales`."""

from fractions import Fraction
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

import hijax
from hijax_hub import _bits
from hijax_hub._assembly import Part, assemble, spec
from hijax_hub._described import ANY_CASE, Fault
from hijax_hub._schemes import grouped, makers
from hijax_hub._schemes.layer import FLOATS, Layer, cover

MARKERS = {".qweight": ".weight"}
_Gemm = Annotated[Literal["gemm"], ANY_CASE]


class Settings(makers.Grouped):
    # The zero points are stored and subtracted, whatever `zero_point` says.
    harmless = f"""{makers.Grouped.harmless} zero_point do_fuse fuse_max_seq_len modules_to_fuse"""

    version: _Gemm = "gemm"
    format: _Gemm = "gemm"
    checkpoint_format: _Gemm = "gemm"
    backend: str = ""

    @pydantic.model_validator(mode="after")
    def _is_gemm(self) -> "Settings":
        if self.backend == "llm-awq":
            raise Fault("backend", "it packs its codes in another order")
        return self


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    own = settings.for_layer(layer.name)
    return weight(layer, own.bits or settings.bits, own.group_size or settings.group_size)


def weight(layer: Layer, bits: int, group_size: int) -> hijax.Entry:
    if bits != 4:
        raise ValueError(
            f"its config has bits={bits}, and hijax-hub reads only AWQ's 4-bit layout. Use a copy of "
            "the model that is quantized so."
        )
    packed = layer.take(".qweight", ["int32"], [None, None])
    inputs, words = spec(packed).shape
    group = grouped.group_of(group_size, inputs)
    scales = layer.take(".scales", FLOATS, [cover(inputs, group), words * 8])
    zeros = layer.take(".qzeros", ["int32"], [cover(inputs, group), words])
    eighth = Fraction(1, 8)
    parts = [Part(packed, 1, eighth), Part(scales, 1), Part(zeros, 1, eighth)]
    return assemble(_build, parts, group=group)


def _columns(words: np.ndarray) -> np.ndarray:
    """The codes as `[N, rows]`. A word holds four even columns, and then the four odd ones."""
    codes = _bits.unpack(words, 4, words.shape[1] * 8).reshape(len(words), -1, 2, 4)
    return codes.transpose(1, 3, 2, 0).reshape(-1, len(words))


def _build(packed: np.ndarray, scales: np.ndarray, zeros: np.ndarray, *, group: int) -> Any:
    return grouped.weight(_columns(packed), scales.T, _columns(zeros), None, 4, group)
