"""Remembering which entries of a stack a value is, so that a product can read them in place.

XLA fuses a slice into its own products, but must copy one for a kernel. That would triple the memory
traffic of a scan over layers, or of a lookup of experts.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from hijax import operations as ops
from hijax._jax import lowering, tracing, values
from hijax._lift import registry
from hijax._lift.lazy import Lazy, Source
from hijax._transforms import control
from hijax.typing import Value


def is_stack(x: object) -> bool:
    """Whether `x` has several matrices on one device, and a rule that could read them there."""
    if not isinstance(x, Lazy) or len(x.shape) < 3:
        return False
    is_fixed = all(isinstance(size, int) and size for size in x.shape)
    is_whole = not any(values.partitions(lowering.dense_type(x.type)))
    rules = registry.rules_for([x.type])
    return is_fixed and is_whole and any(rule.target is ops.TakenDot for rule in rules)


def taken(x: Lazy, indices: Value) -> Source:
    """The source of the entries of `x` at a vector of indices along its first axis."""
    rank, indices = len(x.shape) - 1, jnp.asarray(indices).astype(jnp.int32)
    if x.source is not None and x.source.rank > rank:
        return Source(x.source.stack, x.source.indices * x.shape[0] + indices, rank)
    return Source(x.value, indices, rank)


def for_scan(x: Lazy) -> Source:
    """The same for all its entries. Derivatives go through the slices, and not through the stack."""
    source = taken(x, np.arange(x.shape[0], dtype=np.int32))
    if not tracing.may_be_differentiated():
        return source
    return source._replace(stack=control.stop_gradient(source.stack))


def trace_back(operation: ops.Operation, operands: Sequence[Value], result: object) -> None:
    """Give `result` its source, if it has one. No operand has anything waiting."""
    x = operands[0]
    if not isinstance(result, Lazy) or not isinstance(x, Lazy):
        return
    match operation:
        case ops.Take(0) if is_stack(x):
            result.source = taken(x, operands[1])
        case ops.Slice(start, stop, step) if result.shape[1:] == x.shape[1:] and is_stack(x):
            result.source = taken(x, np.arange(start[0], stop[0], step[0], dtype=np.int32))
        case ops.Reshape(shape) if x.source is not None:
            if tuple(shape[-x.source.rank :]) == x.shape[-x.source.rank :]:
                result.source = x.source


def offer(dot: ops.Dot, operands: Sequence[object]) -> tuple[ops.TakenDot, Lazy, Value] | None:
    """A product as a `TakenDot`, with the two operands that it adds."""
    for side, x in enumerate(operands):
        if isinstance(x, Lazy) and x.source and not isinstance(operands[1 - side], Lazy):
            stack, indices, rank = x.source
            leading = lowering.dense_type(x.type).shape[:-rank]
            if math.prod(leading):
                return ops.TakenDot(dot, side), Lazy(stack, x.origin), indices.reshape(leading)
    return None
