"""The buffers of a `QArray`, as the kernel's arguments. Nothing is copied, but for rare scales."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray import QArray, QArrayTy
from hijax_qarray.kernels import Declined, Matrices

#: Every table is padded to this length, which a block's threads can copy together.
TABLE = 256

# Any other field that is set, such as `gradients` or `saturates`, may change what a product means.
_KNOWN_FIELDS = {"format_name", "dtype", "symmetric", "additive", "table", "activations", "inputs"}
_KNOWN_FIELDS |= {"trailing_blocks", "packed_axis", "padded", "round_writes"}
_STATIC = {"static": True}
_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_KINDS = {f"{kind}{bits}": kind for kind in ("int", "uint") for bits in range(2, 9)}
_KINDS |= dict.fromkeys(["nf4", "iq4_nl", "table", "fp4", "mxfp4", "nvfp4"], "table")
_KINDS |= {"fp8_e4m3": "e4m3", "mxfp8": "e4m3", "fp8_e5m2": "e5m2"}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Numbers:
    """Scales or shifts as plain numbers: of every `stride` of `values`, the one at `offset`."""

    values: jax.Array
    stride: int = dataclasses.field(metadata=_STATIC)
    offset: int = dataclasses.field(metadata=_STATIC)
    are_exponents: bool = dataclasses.field(metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codes:
    """A quantized array: the weight, or its scales or shifts. In the kernel the arrays are refs.

    Attributes:
        stored: The bytes.
        kind: How a code gives a level: "int", "uint", "e4m3", "e5m2", or by `table`.
    """

    stored: jax.Array
    scale: "Numbers | Codes"
    shift: "Numbers | Codes | None"
    table: jax.Array | None
    matrices: Matrices = dataclasses.field(metadata=_STATIC)
    kind: str = dataclasses.field(metadata=_STATIC)
    bits: int = dataclasses.field(metadata=_STATIC)
    is_additive: bool = dataclasses.field(metadata=_STATIC)


def matrices_of(q: QArrayTy, stacked: Sequence[int], contracted: Sequence[int]) -> Matrices:
    """Raises `Declined` if the kernel cannot read such a weight."""
    is_new = any(q.static[name] for name in q.static.keys() - _KNOWN_FIELDS)
    is_new = is_new or q.activations not in (None, "int8")
    if is_new or q.format_name not in _KINDS:
        raise Declined(f"there is no kernel for this {q.format_name} array")
    if max(part.size for part in q.lo_ty()) >= 2**32:
        raise Declined("its codes take 4 GiB or more")
    return Matrices.of(q, stacked, contracted)


def codes_of(q: QArray, stacked: Sequence[int], contracted: Sequence[int]) -> Codes:
    ty, affine = jax.typeof(q), q.affine

    def part(stored: Any) -> Numbers | Codes:
        if not isinstance(stored, QArray):
            is_byte = stored.dtype == jnp.uint8 and ty.format_name.startswith("mx")
            return Numbers(stored, 1, 0, is_byte)
        # Quantized scales are decoded in the kernel too, if they have the weight's axes.
        if stored.ndim == q.ndim and stored.dtype == jnp.float32:
            try:
                return codes_of(stored, stacked, contracted)
            except Declined:
                pass
        return part(hijax.materialize(stored))

    shift: Numbers | Codes | None
    if q.symmetric:
        scale, shift = part(affine), None
    elif isinstance(jax.typeof(affine), hijax.ShapedArray):
        scale, shift = (Numbers(affine, 2, offset, False) for offset in (0, 1))
    else:
        scale, shift = part(affine.scale), part(affine.shift)  # type: ignore[attr-defined]
    matrices, kind = matrices_of(ty, stacked, contracted), _KINDS[ty.format_name]
    table = None
    if kind == "table":
        levels = np.asarray(q.levels or _FP4, np.float32)
        table = jnp.asarray(np.pad(levels, (0, TABLE - len(levels))))
    return Codes(q.qvalue, scale, shift, table, matrices, kind, ty.bits, q.additive)
