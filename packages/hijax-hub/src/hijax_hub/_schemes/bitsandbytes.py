"""bitsandbytes' nf4 and fp4: a flattened `weight`, with its tables and settings in other tensors."""

import functools
import json
import math
from fractions import Fraction
from typing import Annotated, Any, Literal

import jax.numpy as jnp
import numpy as np
import pydantic

import hijax
from hijax_hub._assembly import Part, assemble, constant, spec
from hijax_hub._described import Closed, Section, Size
from hijax_hub._schemes.layer import FLOATS, Layer, cover
from hijax_qarray import from_codes

MARKERS = dict.fromkeys(
    (".weight.quant_state.bitsandbytes__nf4", ".weight.quant_state.bitsandbytes__fp4", ".SCB"),
    ".weight",
)


class Settings(Closed):
    # Each weight carries its own settings, in a tensor.
    harmless = """
        quant_method load_in_4bit load_in_8bit _load_in_4bit _load_in_8bit bnb_4bit_compute_dtype
        bnb_4bit_quant_storage bnb_4bit_quant_type bnb_4bit_use_double_quant llm_int8_threshold
        llm_int8_enable_fp32_cpu_offload llm_int8_has_fp16_weight llm_int8_skip_modules
    """


class _State(Closed):
    harmless = "quant_type nested_dtype"

    shape: Annotated[list[Size], pydantic.Field(min_length=2, max_length=2)]
    blocksize: Size
    dtype: Literal["float16", "bfloat16", "float32"]


class _NestedState(_State):
    nested_blocksize: Size
    nested_offset: float


def read(layer: Layer, settings: Settings) -> hijax.Entry:
    if layer.marker == ".SCB":
        raise ValueError(
            "the weight is in bitsandbytes' 8-bit format, and hijax-hub reads its "
            "nf4 and fp4. Use a 4-bit copy of the model, or quantize the original."
        )
    state = _state(layer)
    shape, block = state.shape, state.blocksize
    count = math.prod(shape)
    packed = layer.take(".weight", ["uint8", *FLOATS], [None, 1])
    if packed.nbytes != cover(count, 2):
        layer.refuse(
            f"the weight has {packed.nbytes:,} bytes, which is not 4 bits for {list(shape)}"
        )
    options: dict[str, Any] = {
        "inputs": shape[1],
        "block": block,
        "dtype": jnp.dtype(state.dtype),
        "levels": _table(layer, ".weight.quant_map", 16),
    }
    nested = isinstance(state, _NestedState)
    absmax = layer.take(".weight.absmax", ["uint8" if nested else "float32"], [cover(count, block)])
    parts = [
        Part(packed, 0, Fraction(shape[1], 2 * spec(packed).dtype.itemsize)),
        Part(absmax, 0, Fraction(shape[1], block)),
    ]
    if isinstance(state, _NestedState):
        run = state.nested_blocksize
        outer = layer.take(".weight.nested_absmax", ["float32"], [cover(spec(absmax).size, run)])
        parts.append(Part(outer, 0, Fraction(shape[1], block * run)))
        table = _table(layer, ".weight.nested_quant_map", 256)
        offset = np.float32(state.nested_offset)
        parts.append(constant(np.asarray(offset), 0))
        options |= {"run": run, "nested_levels": table}
    return assemble(_build, parts, **options)


def _state(layer: Layer) -> _State:
    tensor = f"the tensor {layer.name + layer.marker!r}"
    data = layer.take(layer.marker, ["uint8"], [None]).read().tobytes()
    try:
        values = dict(json.loads(data))
    except (TypeError, ValueError, RecursionError):
        layer.refuse(f"{tensor} does not hold a JSON object")
    return (_NestedState if "nested_blocksize" in values else _State).read(Section(values, tensor))


def _table(layer: Layer, suffix: str, size: int) -> tuple[float, ...]:
    return tuple(layer.take(suffix, ["float32"], [size]).read().tolist())


def _build(
    packed: np.ndarray,
    absmax: np.ndarray,
    outer: np.ndarray | None = None,
    offset: np.ndarray | None = None,
    *,
    inputs: int,
    block: int,
    dtype: np.dtype,
    levels: tuple[float, ...],
    run: int = 0,
    nested_levels: tuple[float, ...] = (),
) -> Any:
    xp, data = packed.__array_namespace__(), packed.reshape(-1).view(np.uint8)
    codes = xp.stack([data >> 4, data & 15], axis=-1).reshape(-1)
    codes = codes[: codes.size // inputs * inputs].reshape(-1, inputs)
    # Blocks run on from one row into the next, so each is split into pieces that do not.
    piece = math.gcd(inputs, block)
    scales: Any = xp.repeat(absmax, block // piece)[: codes.size // piece]
    if outer is None:
        scales = scales.reshape(len(codes), -1)
    else:
        scales = from_codes(
            scales,
            outer,
            offset=xp.broadcast_to(offset, outer.shape),
            format="table",
            levels=nested_levels,
            blocks=(run * block // piece,),
        )
    table = {"format": "nf4"} if levels == _nf4() else {"format": "table", "levels": levels}
    return from_codes(codes, scales, blocks=(1, piece), dtype=dtype, **table)


@functools.cache
def _nf4() -> tuple[float, ...]:
    example = from_codes(np.zeros(2, np.uint8), np.ones(1, np.float32), format="nf4", blocks=(2,))
    return tuple(np.array(example.levels, np.float32).tolist())
