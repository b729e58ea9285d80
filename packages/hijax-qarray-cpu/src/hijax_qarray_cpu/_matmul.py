"""The product of a matrix and a quantized weight, on plain arrays.

The weight `W` has the logical shape `[R, C]`, and `W[r, c] = (decode(code) - zero_point) * scale`.

`codes` is row-major. For "int8" it is int8 `[R, C]`. For "int4" (two's complement) and "nf4" (an
index into `table`) it is uint8, with two codes in each byte along `packed_axis` and the even index
in the low nibble. The nibble that pads an odd size may hold anything.

With `blocks = (br, bc)`, element `(r, c)` uses `scale[r // br, c // bc]`. `scale` is float32, and
for an asymmetric weight has a last axis of two: the scale, then the zero point.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from hijax_qarray_cpu._library import INSTRUCTION_SETS, instruction_set, matmul_target


def matmul(
    x: jax.Array,
    codes: jax.Array,
    scale: jax.Array,
    *,
    shape: Sequence[int],
    format: str,
    blocks: Sequence[int],
    packed_axis: int | None,
    contract: int,
    table: Sequence[float] | np.ndarray | None = None,
    x_scale: jax.Array | None = None,
    x_block: int | None = None,
    overflow: float = np.inf,
) -> jax.Array:
    """Returns `x @ W` (`contract=0`) or `x @ W.T` (`contract=1`), in float32.

    `x` is a float32 or bfloat16 matrix. It may instead be int8, with one float32 `x_scale` for
    every `x_block` values of a row. `packed_axis` is ignored for "int8", and `table` is needed only
    for "nf4". Entries of `W` from the magnitude `overflow` on are infinite. The compiled handler
    checks every dtype and shape when the product runs.
    """
    if len(shape) != 2 or contract not in (0, 1) or np.ndim(x) != 2:
        raise ValueError(
            "The product needs two matrices and contract=0 or contract=1, but x has shape "
            f"{np.shape(x)}, the weight has shape {tuple(shape)} and contract is {contract}."
        )
    operands = [x, codes, scale] + ([] if x_scale is None else [x_scale])
    varying = frozenset().union(*map(_varying_axes, operands))
    result = jax.ShapeDtypeStruct((x.shape[0], shape[1 - contract]), jnp.float32)
    call = jax.ffi.ffi_call(matmul_target(), result, vmap_method="sequential")
    out = call(
        *(_vary(operand, varying) for operand in operands),
        shape=np.asarray(shape, np.int64),
        format=format,
        blocks=np.asarray(blocks, np.int64),
        packed_axis=np.int64(-1 if packed_axis is None else packed_axis),
        contract=np.int64(contract),
        table=np.asarray([] if table is None else table, np.float32).ravel(),
        overflow=np.float32(overflow),
        x_block=np.int64(x_block or 0),
        isa=np.int64(INSTRUCTION_SETS.index(instruction_set())),
    )
    return _vary(out, varying)


def supports(
    *,
    m: int,
    x_dtype: DTypeLike,
    shape: Sequence[int],
    format: str,
    blocks: Sequence[int],
    packed_axis: int | None,
    contract: int,
    symmetric: bool,
    x_block: int | None = None,
) -> bool:
    """Returns whether `matmul` computes this product, with `m` rows of `x`, faster than XLA."""
    if len(shape) != 2 or len(blocks) != 2 or min(blocks) < 1 or contract not in (0, 1):
        return False
    if format != "int8" and (format not in ("int4", "nf4") or packed_axis not in (0, 1)):
        return False
    if x_block is None:
        if np.dtype(x_dtype) not in (jnp.float32, jnp.bfloat16):
            return False
    elif not (
        np.dtype(x_dtype) == jnp.int8
        and x_block >= 1
        and format != "nf4"
        and symmetric
        and blocks[contract] >= min(shape[contract], 2)
    ):
        return False
    return _is_faster(m, shape, format, blocks)


def _is_faster(m: int, shape: Sequence[int], format: str, blocks: Sequence[int]) -> bool:
    if instruction_set() == "portable" and (format == "nf4" or m > 16):
        # Generic vectors have no table lookup, and XLA's own dot is tuned for the machine.
        return False
    if m > 256 and min(shape) <= 256:
        # Rearranging a tall x and its result costs more than so thin a weight repays.
        return False
    # With few rows of x, spreading the scales of tiny blocks takes longer than the product.
    tiny_blocks = blocks[0] * blocks[1] < min(8 if blocks[1] == 1 else 16, *shape)
    return m >= 8 or not tiny_blocks


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _vary(x: jax.Array, axes: frozenset[str]) -> jax.Array:
    """Marks `x` as varying over the given axes of a `shard_map`."""
    missing = tuple(sorted(axes - _varying_axes(x), key=str))
    return jax.lax.pcast(x, missing, to="varying") if missing else x
