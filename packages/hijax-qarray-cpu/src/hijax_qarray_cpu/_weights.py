"""Seeing a quantized array's buffers as a stack of matrices, without moving anything."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import hijax
from hijax_qarray import QArray, QArrayTy
from hijax_qarray_cpu import _library
from hijax_qarray_cpu._matmul import Part, Quantized

# A QArray with any other field comes from a later hijax-qarray, and may mean something else.
_KNOWN_FIELDS = {"format_name", "dtype", "symmetric", "additive", "table", "activations"}
_KNOWN_FIELDS |= {"trailing_blocks", "packed_axis", "padded", "round_writes"}

# The least magnitude that rounds to infinity, and the formats that may be clipped there instead.
_FLOAT16_OVERFLOWS = 65520.0
_SATURATING = ("int8", "int4", "nf4", "fp8_e4m3", "fp8_e5m2")


class Declined(Exception):
    """The kernels leave a product to XLA. The message says why."""


class Matrices(NamedTuple):
    """The arguments of `matmul` that describe a weight's layout."""

    shape: tuple[int, int]
    format: str
    blocks: tuple[int, int]
    packed_axis: int | None
    contract: int
    stack: tuple[int, int]


def is_known(ty: QArrayTy) -> bool:
    is_new = set(ty.static) != _KNOWN_FIELDS or ty.activations not in (None, "int8")
    return not is_new and _library.knows(_format(ty))


def _format(ty: QArrayTy) -> str:
    return ty.format_name if ty.table is None else f"table{ty.bits}"


def as_matrices(q: QArrayTy, stacked: Sequence[int], contracted: Sequence[int]) -> Matrices:
    """Each entry of the axes `stacked` is a matrix, with `contracted` as its rows or its columns."""
    if not is_known(q) or (q.table is not None and q.bits != 4):
        levels = "" if q.table is None else f" of {len(q.table)} levels"
        raise Declined(f"there is no kernel for this {q.format_name} array{levels}")
    own = [axis for axis in range(q.ndim) if axis not in stacked]
    free = [axis for axis in own if axis not in contracted]
    if not free or not contracted:
        raise Declined("the weight is not used as a matrix")
    contract = int(own[0] in free)
    rows, cols = (free, sorted(contracted)) if contract else (sorted(contracted), free)
    outer, inner = range(rows[0]), range(rows[-1] + 1, cols[0])
    if [*outer, *rows, *inner, *cols] != list(range(q.ndim)):
        raise Declined("the weight's contracted, free and batch axes are interleaved")
    packed = None if q.packed_axis is None else q.packed_axis + q.ndim
    if packed in stacked or any(q.blocks[axis] != 1 for axis in stacked):
        raise Declined("the weight shares scales or bytes along a batch axis")
    blocks = [_merged_block(q, axes) for axes in (rows, cols)]
    if blocks[0] is None or blocks[1] is None:
        raise Declined("the weight's groups or bytes do not run along the rows of a matrix")
    size = lambda axes: math.prod(q.shape[axis] for axis in axes)
    return Matrices(
        (size(rows), size(cols)),
        _format(q),
        (blocks[0], blocks[1]),
        None if packed is None else int(packed in cols),
        contract,
        (size(outer), size(inner)),
    )


def _merged_block(q: QArrayTy, axes: Sequence[int]) -> int | None:
    """The block along the one axis that these make, if codes and scales each run along it."""
    packed = None if q.packed_axis is None else q.packed_axis + q.ndim
    if packed in axes and len(axes) > 1 and (packed != axes[-1] or q.padded):
        return None
    sizes, blocks, inner = [q.shape[a] for a in axes], [q.blocks[a] for a in axes], 1
    while blocks and blocks[-1] is None:
        blocks.pop()
        inner *= sizes.pop()
    if not blocks:
        return inner
    last = blocks.pop() or 1
    return None if set(blocks) - {1} or (blocks and sizes[-1] % last) else last * inner


def arguments(q: QArray, layout: Matrices) -> dict[str, Any]:
    """Everything that `matmul` needs to know of the weight."""
    affine: Any = q.affine
    is_array = isinstance(jax.typeof(affine), hijax.ShapedArray)
    if q.symmetric or is_array:
        scale, shift = _part(affine), None
    else:
        scale, shift = _part(affine.scale), _part(affine.shift)
    return {
        **layout._asdict(),
        "codes": q.qvalue,
        "paired": is_array and not q.symmetric,
        "scale": scale,
        "shift": shift,
        "table": q.levels,
        "additive": q.additive,
        "overflow": _FLOAT16_OVERFLOWS if q.dtype == jnp.float16 else math.inf,
        "saturates": is_array and not q.additive and q.format_name in _SATURATING,
    }


def _part(numbers: QArray | jax.Array) -> Part:
    """Quantized numbers stay so if they are one stream. XLA decodes any others."""
    if isinstance(numbers, QArray):
        ty = jax.typeof(numbers)
        affine, block = ty.components[1], _merged_block(ty, range(ty.ndim))
        is_plain = isinstance(affine, hijax.ShapedArray) and jnp.issubdtype(affine, jnp.floating)
        if block and is_known(ty) and is_plain and (ty.symmetric or ty.additive):
            inner = numbers.affine.reshape((-1,) if ty.symmetric else (-1, 2))
            return Quantized(numbers.qvalue, inner, _format(ty), block, numbers.levels)
        return numbers.materialize()
    return numbers
