"""Describing a quantized array's buffers to the compiled library, without moving anything."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import hijax
from hijax.typing import Type
from hijax_qarray import QArray, QArrayTy
from hijax_qarray.kernels import Declined, Matrices, merged_block
from hijax_qarray_cpu import _library
from hijax_qarray_cpu._matmul import Part, Quantized

# Any other field that is set, such as `gradients`, may change what a product means.
_KNOWN_FIELDS = {"format_name", "dtype", "symmetric", "additive", "table", "activations", "inputs"}
_KNOWN_FIELDS |= {"trailing_blocks", "packed_axis", "padded", "round_writes", "saturates"}

# The least magnitude that rounds to infinity.
_FLOAT16_OVERFLOWS = 65520.0


class Layout(NamedTuple):
    """The arguments of `matmul` that describe a weight's layout."""

    shape: tuple[int, int]
    format: str
    blocks: tuple[int, int]
    packed_axis: int | None
    contract: int
    stack: tuple[int, int]


def is_known(ty: QArrayTy) -> bool:
    is_new = any(ty.static[name] for name in ty.static.keys() - _KNOWN_FIELDS)
    is_new = is_new or ty.activations not in (None, "int8")
    return not is_new and _library.knows(_format(ty))


def _format(ty: QArrayTy) -> str:
    return ty.format_name if ty.table is None else f"table{ty.bits}"


def as_matrices(q: QArrayTy, stacked: Sequence[int], contracted: Sequence[int]) -> Layout:
    """Each entry of the axes `stacked` is a matrix, with `contracted` as its rows or its columns."""
    if not is_known(q) or (q.table is not None and q.bits != 4):
        levels = "" if q.table is None else f" of {len(q.table)} levels"
        raise Declined(f"there is no kernel for this {q.format_name} array{levels}")
    return Layout(format=_format(q), **Matrices.of(q, stacked, contracted)._asdict())


def kind_of(ty: Type) -> Hashable:
    """What is the same for weights that can share a call: all but the sizes of their axes."""
    if not isinstance(ty, hijax.DerivedType):
        return ty.dtype, ty.ndim
    # For scales that are quantized in turn, the length of their blocks may depend on the sizes.
    inner = [merged_block(x, range(x.ndim)) for x in ty.components if isinstance(x, QArrayTy)]
    return tuple(ty.static.items()), *inner, *map(kind_of, ty.components)


def arguments(q: QArray, layout: Layout) -> dict[str, Any]:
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
        "saturates": q.saturates,
    }


def _part(numbers: QArray | jax.Array) -> Part:
    """Quantized numbers stay so if they are one stream. XLA decodes any others."""
    if isinstance(numbers, QArray):
        ty = jax.typeof(numbers)
        affine, block = ty.components[1], merged_block(ty, range(ty.ndim))
        is_plain = isinstance(affine, hijax.ShapedArray) and jnp.issubdtype(affine, jnp.floating)
        if block and is_known(ty) and is_plain and (ty.symmetric or ty.additive):
            inner = numbers.affine.reshape((-1,) if ty.symmetric else (-1, 2))
            return Quantized(numbers.qvalue, inner, _format(ty), block, numbers.levels)
        return numbers.materialize()
    return numbers
