"""Exchanging codes and scales with other tools, with nothing requantized."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

import hijax
from hijax.typing import Value
from hijax_qarray._array.pair import Pair, PairTy
from hijax_qarray._array.qarray import (
    QArray,
    check_roundings,
    checked,
    coding_of,
    is_quantized,
    static_fields,
)
from hijax_qarray._codec import formats, packing
from hijax_qarray._codec.decoding import Coding, wide_dtype
from hijax_qarray._codec.recipes import HALVES, WHOLE_NUMBERS


class Codes(NamedTuple):
    """What `to_codes` returns: the arguments of `from_codes`."""

    codes: jax.Array
    scale: jax.Array | QArray
    format: str
    blocks: tuple[int | None, ...]
    zero_point: jax.Array | QArray | None
    offset: jax.Array | QArray | None
    dtype: np.dtype
    levels: tuple[float, ...] | None
    packed_axis: int | None
    round_writes: bool = False
    activations: str | None = None
    gradients: str | None = None


def from_codes(
    codes: ArrayLike,
    scale: ArrayLike | QArray,
    *,
    format: str,
    blocks: Sequence[int | None],
    zero_point: ArrayLike | QArray | None = None,
    offset: ArrayLike | QArray | None = None,
    dtype: DTypeLike = jnp.float32,
    levels: Sequence[float] | np.ndarray | None = None,
    packed_axis: int | None = None,
    round_writes: bool = False,
    activations: str | None = None,
    gradients: str | None = None,
) -> QArray:
    """The array `(level - zero_point) * scale`, or `level * scale + offset`, from its codes.

    Scales, zero points and offsets are kept in the form in which they are given: an array of
    float32, float16 or bfloat16, or a `QArray`. Each has one entry for each block, and lacks the
    axes whose block is None. NumPy codes are checked, and packed without compiling anything.

    Scales that are a `QArray` with one axis stay whole on each device. So `shard_map` cannot cut
    such a value, and transposing or slicing it decodes them.

    Args:
        codes: One integer for each entry: the signed or unsigned number of an integer format, the
            index of a table's level, or the bit pattern of a float.
        scale: For "mxfp4" and "mxfp8", the E8M0 bytes. A `QArray` of scales may also have just one
            axis, which runs through them all in row-major order.
        format: As for `quantize`, or "table" with `levels`.
        blocks: For each of the last axes, how many entries share a scale, or None if all do.
        zero_point: This may also be an array of int8, uint8 or int16.
        offset: Added to each block. It cannot be combined with `zero_point`.
        dtype: The dtype of the array that the result stands for.
        levels: For "table", the 4, 8, ... or 256 numbers that the codes index.
        packed_axis: The axis along which codes under 8 bits are packed. The default is the last
            one whose block is not 1.
        round_writes: As for `quantize`.
        activations: As for `quantize`.
        gradients: As for `quantize`.
    """
    table = None if levels is None else tuple(np.asarray(levels, np.float64).ravel().tolist())
    grid = formats.lookup(format, table).grid
    if zero_point is not None and offset is not None:
        raise ValueError("from_codes takes zero_point or offset, but not both.")
    codes = codes if isinstance(codes, jax.Array) else np.asarray(codes)
    sizes = _blocks(blocks, codes.shape)
    packed = _packed_axis(packed_axis, sizes) if grid.bits < 8 else None
    shift = offset if zero_point is None else zero_point
    check_roundings(activations=activations, gradients=gradients)
    coding = Coding(
        format,
        codes.shape,
        sizes,
        packed,
        shift is None,
        jnp.dtype(dtype),
        offset is not None,
        table,
        bool(round_writes),
        activations,
        gradients=gradients,
    )
    e8m0 = (jnp.dtype(jnp.uint8),) if coding.definition.scales == "e8m0" else None
    affine = _part("scale", scale, coding, e8m0 or HALVES)
    if shift is not None:
        name, kinds = (
            ("offset", HALVES) if coding.additive else ("zero_point", HALVES + WHOLE_NUMBERS)
        )
        affine = _paired(affine, _part(name, shift, coding, kinds))
    stored = _stored(codes, coding)
    return hijax.pack(QArray, _on_device(stored), _on_device(affine), **static_fields(coding))


def _blocks(blocks: Sequence[int | None], shape: tuple[int, ...]) -> tuple[int | None, ...]:
    is_size = lambda b: b is None or (isinstance(b, int | np.integer) and b > 0)
    if (
        not isinstance(blocks, Sequence)
        or not 0 < len(blocks) <= len(shape)
        or not all(map(is_size, blocks))
    ):
        raise ValueError(
            f"blocks={blocks!r} does not fit codes of shape {shape}. Give a positive integer or "
            "None for each axis."
        )
    return (1,) * (len(shape) - len(blocks)) + tuple(b and int(b) for b in blocks)


def _packed_axis(axis: int | None, blocks: tuple[int | None, ...]) -> int:
    ndim = len(blocks)
    if axis is None:
        return max((n for n, block in enumerate(blocks) if block != 1), default=ndim - 1)
    if not -ndim <= axis < ndim:
        raise ValueError(f"packed_axis={axis} does not fit codes with {ndim} axes.")
    return operator.index(axis) % ndim


def _stored(codes: jax.Array | np.ndarray, coding: Coding) -> jax.Array | np.ndarray:
    grid, axis = coding.grid, coding.packed_axis
    least = int(grid.low) if grid.is_integer else 0
    if not jnp.issubdtype(codes.dtype, jnp.integer):
        raise TypeError(
            f"from_codes takes integer codes, but got {codes.dtype}. View floats of 8 bits as uint8, "
            "and use `quantize` for numbers that are not codes yet."
        )
    if isinstance(codes, np.ndarray) and codes.size:
        low, high = int(codes.min()), int(codes.max())
        if low < least or high >= least + 2**grid.bits:
            raise ValueError(
                f"{coding.format} codes run from {least} to {least + 2**grid.bits - 1}, but these "
                f"run from {low} to {high}. Give them unpacked, one for each entry."
            )
    if axis is None:
        return codes.astype(grid.storage)
    if isinstance(codes, np.ndarray):
        return packing.pack_on_host(codes, axis, grid.bits)
    return packing.pack(codes.astype(np.uint8) & (2**grid.bits - 1), axis, grid.bits)


def _part(name: str, given: Any, coding: Coding, kinds: Sequence[np.dtype]) -> Any:
    """Scales or shifts, in one of the dtypes `kinds` if they come so, and otherwise as floats."""
    shape, wide = coding.scale_shape, wide_dtype(coding.dtype)
    if not is_quantized(given) and not isinstance(given, jax.Array):
        given = np.array(given)
    flat = name == "scale" and is_quantized(given) and coding.symmetric
    if given.shape != shape and not (flat and given.size == math.prod(shape)):
        raise ValueError(
            f"Codes of shape {coding.shape} in blocks of {coding.blocks} need a {name} of shape "
            f"{shape}, but it has shape {given.shape}."
        )
    if is_quantized(given) or given.dtype in kinds or coding.definition.scales:
        return given
    if jnp.issubdtype(given.dtype, jnp.complexfloating):
        raise TypeError(f"The {name} must be real, but is {given.dtype}.")
    return given.astype(wide)


def _paired(scale: Any, shift: Any) -> Any:
    if is_quantized(scale) or is_quantized(shift) or scale.dtype != shift.dtype:
        return hijax.pack(Pair, _on_device(scale), _on_device(shift))
    on_host = isinstance(scale, np.ndarray) and isinstance(shift, np.ndarray)
    return (np.stack if on_host else jnp.stack)([scale, shift], axis=-1)


def _on_device(x: Value) -> Any:
    return jax.device_put(x) if isinstance(x, np.ndarray) else x


def to_codes(q: QArray) -> Codes:
    """The unpacked codes of `q`, and its scales as they are stored. `from_codes` is the inverse."""
    q = checked("to_codes", q)
    coding, (codes, affine) = coding_of(q), hijax.unpack(q)
    if coding.symmetric:
        scale, shift = affine, None
    elif isinstance(jax.typeof(affine), PairTy):
        scale, shift = hijax.unpack(affine)
    else:
        scale, shift = affine[..., 0], affine[..., 1]
    zero_point, offset = (None, shift) if coding.additive else (shift, None)
    codes = _unpacked(codes, coding)
    rest = coding.dtype, coding.table, coding.packed_axis, coding.round_writes, coding.activations
    return Codes(
        codes, scale, coding.format, coding.blocks, zero_point, offset, *rest, coding.gradients
    )


@functools.partial(jax.jit, static_argnums=1)
def _unpacked(stored: jax.Array, coding: Coding) -> jax.Array:
    grid, axis = coding.grid, coding.packed_axis
    if axis is None:
        return jnp.copy(stored)
    codes = packing.unpack(stored, axis, grid.bits, coding.shape[axis])
    return grid.decode(codes, jnp.int8) if grid.is_integer and grid.low else codes
