"""The product of a matrix and a quantized weight, on plain arrays.

The weight `W` has the logical shape `[R, C]`. An entry is `(level - zero_point) * scale`, or
`level * scale + offset` if it is `additive`.

`codes` is row-major, and int8 for "int8" and otherwise uint8. Codes under 8 bits are a stream of bits
along `packed_axis`, as in a `QArray`. The codes that pad it may hold anything.

With `blocks = (br, bc)`, element `(r, c)` uses `scale[r // br, c // bc]`. `scale` is floats of 16 or
32 bits, E8M0 bytes, or `Quantized`. Zero points or offsets are either the second entries of a last
axis of two in `scale`, which is then `paired`, or `shift`, which may also be small integers. Codes,
scales and shifts may have several axes, or none, in place of either of their two.

With `stack = (outer, inner)` there are that many matrices, stored as `[outer * R, inner * C]`.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hijax_qarray_cpu import _library
from hijax_qarray_cpu._library import instruction_set


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """Scales or shifts in row-major order, as one stream of codes.

    Attributes:
        affine: A scale for each `block` codes or, along a last axis, a scale and an offset.
    """

    codes: jax.Array
    affine: jax.Array
    format: str = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(metadata={"static": True})
    table: tuple[float, ...] | None = dataclasses.field(default=None, metadata={"static": True})


Part = jax.Array | Quantized


class Weight(NamedTuple):
    """What may differ between the weights of one call."""

    shape: Sequence[int]
    codes: jax.Array
    scale: Part
    shift: Part | None = None


def matmul(
    x: jax.Array,
    codes: jax.Array,
    scale: Part,
    *,
    shape: Sequence[int],
    shift: Part | None = None,
    **options: Any,
) -> jax.Array:
    """`matmuls` for one weight."""
    return matmuls(x, [Weight(shape, codes, scale, shift)], **options)[0]


def matmuls(
    x: jax.Array,
    weights: Sequence[Weight],
    *,
    format: str,
    blocks: Sequence[int],
    packed_axis: int | None,
    contract: int,
    table: Sequence[float] | np.ndarray | None = None,
    paired: bool | None = None,
    additive: bool = False,
    x_scale: jax.Array | None = None,
    x_block: int | None = None,
    rounds: bool = False,
    overflow: float = np.inf,
    saturates: bool = False,
    stack: tuple[int, int] = (1, 1),
    indices: jax.Array | None = None,
    sizes: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns `x @ W` (`contract=0`) or `x @ W.T` (`contract=1`) for each weight, in float32.

    `x` is a float32 or bfloat16 matrix, which with `rounds` is rounded to int8, once for all. It
    may instead be int8, with one float32 `x_scale` for every `x_block` values of a row. `table` is
    needed only for "nf4" and "table4". Entries of `W` from the magnitude `overflow` on are infinite,
    unless it `saturates` as a `QArray` of float16 does.

    A stack needs int32 `indices`, which give the matrix for each of as many equal runs of the rows
    of `x`, or `sizes`, which give the length of each matrix's run. The compiled handler checks every
    dtype and shape when the product runs.
    """
    shape, _, scale, shift = weights[0]
    if len(shape) != 2 or contract not in (0, 1) or np.ndim(x) != 2:
        raise ValueError(
            "The product needs two matrices and contract=0 or contract=1, but x has shape "
            f"{np.shape(x)}, the weight has shape {tuple(shape)} and contract is {contract}."
        )
    operands = jax.tree.leaves([[w[1:] for w in weights], x, x_scale, indices, sizes])
    varying = frozenset().union(*map(_varying_axes, operands))
    results = [jax.ShapeDtypeStruct((len(x), w.shape[1 - contract]), jnp.float32) for w in weights]
    call = jax.ffi.ffi_call(_library.target("matmul"), results, vmap_method="sequential")
    outs = call(
        *(_vary(operand, varying) for operand in operands),
        shape=np.ravel([w.shape for w in weights]).astype(np.int64),
        format=format,
        blocks=np.asarray(blocks, np.int64),
        packed_axis=np.int64(-1 if packed_axis is None else packed_axis),
        contract=np.int64(contract),
        table=_levels(table),
        **_storage("scale", scale),
        paired=getattr(scale, "ndim", 0) == 3 if paired is None else paired,
        has_shift=shift is not None,
        **_storage("shift", shift),
        additive=bool(additive),
        overflow=np.float32(overflow),
        saturates=bool(saturates),
        x_block=np.int64(-1 if x_scale is None else x_block or 0),
        rounds=bool(rounds),
        stack=np.asarray(stack, np.int64),
        select="indices" if indices is not None else "" if sizes is None else "sizes",
        isa=_library.isa(),
    )
    return [_vary(out, varying) for out in outs]


def _levels(table: Sequence[float] | np.ndarray | None) -> np.ndarray:
    return np.asarray([] if table is None else table, np.float32).ravel()


def _storage(name: str, part: Part | None) -> dict[str, str | np.int64 | np.ndarray]:
    format, block, table = "", 0, None
    if isinstance(part, Quantized):
        format, block, table = part.format, part.block, part.table
    elif name == "scale" and part is not None and part.dtype == jnp.uint8:
        format = "e8m0"
    return {
        f"{name}_format": format,
        f"{name}_block": np.int64(block),
        f"{name}_table": _levels(table),
    }


def multiplies_integers(
    shape: Sequence[int], format: str, blocks: Sequence[int], packed_axis: int | None, contract: int
) -> bool:
    """Returns whether activations that are rounded meet this weight as integers, not as floats."""
    is_grouped = blocks[contract] % 16 == 0 or blocks[contract] >= shape[contract]
    is_suited = is_grouped and packed_axis in (None, contract) and _library.is_whole(format)
    return is_suited and instruction_set() != "portable"


def why_slower(m: int, shape: Sequence[int], format: str, blocks: Sequence[int]) -> str | None:
    """Returns why XLA beats the float kernels on this product, if it does."""
    if instruction_set() == "portable" and (format == "nf4" or m > 16):
        return "the portable code has no table lookup, and is not tuned for many rows"
    if m > 256 and min(shape) <= 256:
        return "so thin a weight does not repay rearranging so many rows"
    if m < 8 and blocks[0] * blocks[1] < min(8 if blocks[1] == 1 else 16, *shape):
        return "spreading the scales of such small groups takes longer than the product"
    return None


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """Marks `x` as varying over the given axes of a `shard_map`."""
    missing = tuple(sorted(axes - _varying_axes(x), key=str))
    return jax.lax.pcast(x, missing, to="varying") if missing else x
