"""The primitives that pick or rearrange the entries of quantized arrays."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax import operations as ops
from hijax_qarray._array.qarray import QArray, closed, opened
from hijax_qarray._codec import rearranging
from hijax_qarray._codec.decoding import Coded


@hijax.primitive(like=lambda q, *, cut: cut(q), name="slice_q")
def slice_(q: QArray, *, cut: ops.Slice) -> QArray | jax.Array:
    """Quantized if the cut splits no group. Otherwise dense, from the groups that it meets."""
    part, bounds = opened(q), list(zip(cut.start, cut.stop, cut.step))
    keeps_groups = all(
        block in (1, None) or (start % (block or 1) == 0 and step == 1)
        for block, (start, _, step) in zip(part.coding.blocks, bounds)
    )
    offsets = [0 if keeps_groups else n % part.coding.unit(a) for a, n in enumerate(cut.start)]
    for axis, ((start, stop, step), offset) in enumerate(zip(bounds, offsets)):
        if keeps_groups and step > 1:
            part = rearranging.taken(part, jnp.arange(start, stop, step), axis)
        elif (start, stop) != (0, q.shape[axis]):
            part = rearranging.sliced(part, axis, start - offset, stop - start + offset)
    result = closed(part)
    if keeps_groups:
        return result
    return lax.slice(result.materialize(), offsets, result.shape, cut.step)


@hijax.primitive(like=lambda *operands, op, round_writes: op(*operands), name="move_q")
def move(
    *operands: QArray | jax.Array, op: ops.Operation, round_writes: bool | None = None
) -> QArray | list[QArray]:
    """`op`, with quantized results, or `Unfit`. They inherit `round_writes` unless it is given."""

    def finished(q: Coded) -> QArray:
        rounds = q.coding.round_writes if round_writes is None else round_writes
        return closed(Coded(q.stored, q.affine, q.coding._replace(round_writes=rounds)))

    result = _moved(op, [opened(x) if isinstance(x, QArray) else x for x in operands])
    return finished(result) if isinstance(result, Coded) else list(map(finished, result))


@functools.partial(jax.jit, static_argnums=0)
def _moved(op: ops.Operation, operands: Sequence[Any]) -> Coded | list[Coded]:
    q = operands[0]
    match op:
        case ops.Reshape(shape):
            return rearranging.reshaped(q, shape)
        case ops.Concatenate(axis):
            return rearranging.concatenated(operands, axis)
        case ops.Split(axis, sizes):
            return [
                rearranging.sliced(q, axis, sum(sizes[:n]), size) for n, size in enumerate(sizes)
            ]
        case ops.Take(axis):
            return rearranging.taken(q, operands[1], axis)
        case ops.Reverse(axes):
            for axis in axes:
                q = rearranging.taken(q, jnp.arange(q.coding.shape[axis])[::-1], axis)
            return q
        case ops.UpdateSlice():
            return rearranging.updated(q, operands[1], operands[2:])
    raise NotImplementedError(op)
