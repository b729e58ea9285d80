"""Attention in one call, which reads only the positions that the mask leaves.

The call's operands are the queries in float32; the keys and then the values, each followed by its
scales if it is int8; and the bias and the mask if there are any, in one shape. Its axes are those of
`hijax.operations.Attention`, with -1 for None. A block is how many features share a scale, or 0.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.operations import Attention
from hijax.typing import Type, Value
from hijax_qarray import QArray, QArrayTy
from hijax_qarray.kernels import Declined
from hijax_qarray_cpu import _library, _weights
from hijax_qarray_cpu._kernel import DTYPES, Kernel, is_distributed


def for_attention(operation: Attention, types: Sequence[Type | None]) -> Kernel:
    """The kernel for operands of these types. It raises `Declined` if there is none."""
    queries, keys, values = types[:3]
    assert queries is not None
    if any(map(is_distributed, jax.tree.leaves(types))):
        raise Declined("it is sharded")
    if not _can_read(keys) or not _can_read(values):
        raise Declined("the keys and the values must be floats, or int8 with scales along features")
    if _library.instruction_set() == "portable" and math.prod(queries.shape[:-1]) > 256:
        raise Declined("XLA is faster: the portable code is not tuned for many rows")
    return functools.partial(_run, operation)


def _can_read(ty: Type) -> bool:
    if not isinstance(ty, QArrayTy):
        return isinstance(ty, hijax.ShapedArray) and ty.dtype in DTYPES
    scales = ty.components[1]
    is_plain = ty.format_name == "int8" and ty.symmetric and not ty.activations
    # An entry of a float16 array may overflow, which the kernel would not notice.
    return (
        _weights.is_known(ty)
        and is_plain
        and ty.dtype in DTYPES - {jnp.dtype("float16")}
        and isinstance(scales, hijax.ShapedArray)
        and scales.dtype in DTYPES
        and set(ty.blocks[:-1]) <= {1, None}
    )


def _buffers(x: Value) -> tuple[list[jax.Array], int]:
    if not isinstance(x, QArray):
        return [x], 0
    blocks = jax.typeof(x).blocks
    scales = x.scale.reshape([-(-size // (block or size)) for size, block in zip(x.shape, blocks)])
    return [x.qvalue, scales], blocks[-1] or x.shape[-1]


def _run(
    operation: Attention,
    queries: jax.Array,
    keys: Value,
    values: Value,
    bias: jax.Array | None,
    mask: jax.Array | None,
) -> jax.Array:
    masks = [x for x in (bias, mask) if x is not None]
    shape = np.broadcast_shapes(*(x.shape for x in masks), (keys.shape[operation.key_axes[-1]],))
    (keys_in, key_block), (values_in, value_block) = _buffers(keys), _buffers(values)
    numbered = lambda axes: np.array([-1 if axis is None else axis for axis in axes], np.int64)
    result = jax.ShapeDtypeStruct((*queries.shape[:-1], values.shape[-1]), jnp.float32)
    return jax.ffi.ffi_call(_library.target("attention"), result, vmap_method="sequential")(
        queries,
        *keys_in,
        *values_in,
        *(jnp.broadcast_to(x, shape) for x in masks),
        key_axes=numbered(operation.key_axes),
        key_block=np.int64(key_block),
        value_axes=numbered(operation.value_axes),
        value_block=np.int64(value_block),
        has_bias=bias is not None,
        has_mask=mask is not None,
        fill=np.float32(operation.fill),
        isa=_library.isa(),
    )
