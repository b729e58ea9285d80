"""Products with a quantized operand, for `hijax.lift`."""

import dataclasses
import functools
from collections.abc import Callable
from types import NotImplementedType

import jax
import jax.numpy as jnp

import hijax
from hijax import operations as ops
from hijax_qarray._array.operands import (
    Answer,
    Operand,
    if_fit,
    is_array,
    is_fixed,
    is_real,
    is_sharded,
)
from hijax_qarray._array.qarray import QArray, is_quantized
from hijax_qarray._products import convolution as _convolution
from hijax_qarray._products import dot as _dot
from hijax_qarray._products import ragged as _ragged
from hijax_qarray._products import taken


@hijax.overload(QArray, ops.Dot, traced=True)
def dot(op: ops.Dot, left: Operand, right: Operand) -> Answer:
    is_known = all(is_quantized(x) or is_array(x) for x in (left, right))
    if not is_known or not (op.dtype is None or jnp.issubdtype(op.dtype, jnp.inexact)):
        return NotImplemented
    return _dot.dot_q(left, right, dot=op)


@hijax.overload(QArray, ops.TakenDot, traced=True)
def taken_dot(
    op: ops.TakenDot, left: Operand, right: Operand, stack: QArray, at: jax.Array
) -> Answer:
    q, x = (right, left) if op.side else (left, right)
    if not (is_quantized(q) and is_array(x) and is_real(x.dtype, op.dot.dtype)):
        return NotImplemented
    if not is_fixed(x, q, stack, at) or op.dot.out_sharding is not None:
        return NotImplemented
    return taken.dot_q_taken(left, right, stack, at, dot=op.dot, side=op.side)


@hijax.overload(QArray, ops.RaggedDot, traced=True)
def ragged_dot(
    op: ops.RaggedDot, x: Operand, q: Operand, sizes: jax.Array
) -> jax.Array | NotImplementedType:
    batch = len(op.batch[0])
    free = [axis for axis in range(x.ndim) if axis not in (*op.contracting[0], *op.batch[0])]
    if not is_quantized(q) or op.group is None or free != [op.ragged] or 0 in (x.size, q.size):
        return NotImplemented
    if is_sharded(x, sizes) or not is_fixed(q) or not is_real(x.dtype, op.dtype):
        return NotImplemented
    if op.batch != (tuple(range(batch)),) * 2 or not all(
        map(jax.typeof(q).is_batch_axis, op.batch[1])
    ):
        return NotImplemented
    left, right = (tuple(axis - batch for axis in axes) for axes in op.contracting)
    dtype = op.result_type(*map(jax.typeof, (x, q, sizes))).dtype
    one = ops.RaggedDot(
        (left, right), ((), ()), op.ragged - batch, op.group - batch, dtype, op.precision
    )
    product: Callable[..., jax.Array] = functools.partial(_ragged.ragged_dot, ragged=one)
    for _ in range(batch):
        product = hijax.vmap(product, in_axes=(0, 0, 0 if sizes.ndim > 1 else None))
    return if_fit(product, hijax.materialize(x), q, sizes)


@hijax.overload(QArray, ops.Convolution, traced=True)
def convolution(op: ops.Convolution, x: Operand, q: Operand) -> jax.Array | NotImplementedType:
    if not is_quantized(q) or not is_fixed(q) or not is_real(x.dtype, op.dtype) or not q.size:
        return NotImplemented
    spec = jax.typeof(x).sharding.spec.partitions
    if spec[op.input_axes[1]] or (op.batch_groups > 1 and any(spec)):
        return NotImplemented
    op = dataclasses.replace(op, dtype=op.result_type(jax.typeof(x), jax.typeof(q)).dtype)
    return if_fit(_convolution.convolve, hijax.materialize(x), q, conv=op)
