"""Replacing one array equation on lazy operands by the operations of their hi types."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from hijax import operations
from hijax._adapter import equations, values
from hijax._lift import lazy, overloads
from hijax._lift.lazy import Lazy
from hijax._primitives.inspection import can_transpose
from hijax._protocol import lowering
from hijax._transforms import control, placement


def rewrite(equation: Any, operands: Sequence[Any]) -> Any:
    """The equation's one result, lazy or not, or None if its operands must be materialized."""
    first = operands[0]
    if operation := equations.operation_of(equation):
        if isinstance(operation, operations.Transpose):
            return first.transposed(operation.permutation)
        if isinstance(operation, operations.Dot):
            return _dot(equation, operation, operands)
        if _changes_nothing(operation, equation):
            return first
        if isinstance(operation, operations.Cast):
            return _cast(equation, operation, first)
        apply = _select if isinstance(operation, operations.Reshape | operations.Slice) else _apply
        result = apply(equation, operation, *operands)
        return _as_lookup(operation, _sharded_like(equation.outvars[0].aval, result))
    if isinstance(first, Lazy) and not any(isinstance(x, Lazy) for x in operands[1:]):
        if move := equations.placement_of(equation):
            return _move(first, *move)
        if lookup := equations.lookup_of(equation, operands[1:]):
            take = operations.Take(lookup.axis)
            rows = _select(equation, take, first, lookup.indices)
            if rows is None or lookup.finish is None:
                return _as_lookup(take, rows)
            return lookup.finish(rows.dense() if isinstance(rows, Lazy) else rows)
    return _arithmetic(equation, operands)


def _changes_nothing(operation: Any, equation: Any) -> bool:
    unary = isinstance(operation, operations.Cast | operations.Reshape | operations.Slice)
    return unary and lowering.same_type(equation.invars[0].aval, equation.outvars[0].aval)


def _cast(equation: Any, cast: operations.Cast, operand: Lazy) -> Any:
    """The type's own cast. If it has none, a cast that keeps every value waits for a product."""
    stored, dtype = operand.widened(None), lowering.dense_type(values.typeof(operand.value)).dtype
    if cast.dtype == dtype:
        return stored
    result = _apply(equation, cast, operand)
    is_exact = dtype in ("bfloat16", "float16", "float32") and cast.dtype in ("float32", "float64")
    if result is None and is_exact and lazy.may_fuse(cast):
        return stored.widened(cast.dtype)
    return result


def _select(equation: Any, operation: Any, operand: Lazy, *indices: Any) -> Any:
    """Apply an operation that only picks or rearranges entries, so that a cast can follow it."""
    result = _apply(equation, operation, operand.widened(None), *indices)
    if result is None or operand.wider is None:
        return result
    if isinstance(result, Lazy):
        return result.widened(operand.wider)
    return lax.convert_element_type(result, operand.wider)


def _sharded_like(aval: Any, result: Any) -> Any:
    """Apply the `out_sharding` of a reshape or broadcast, which no overload is told."""
    if result is None:
        return None
    found = lowering.dense_type(values.typeof(result.value if isinstance(result, Lazy) else result))
    if values.partitions(found) == values.partitions(aval):
        return result
    if isinstance(result, Lazy):
        return _move(result, "reshard", aval.sharding)
    return placement.reshard(result, aval.sharding)


def _as_lookup(operation: Any, result: Any) -> Any:
    """A single row that was cut out is wanted as an array, and is no materialization."""
    if isinstance(operation, operations.Slice | operations.Take) and isinstance(result, Lazy):
        shape = lowering.dense_type(values.typeof(result.value)).shape
        if sum(size != 1 for size in shape) <= 1:
            return result.dense()
    return result


def _apply(equation: Any, operation: Any, *operands: Any) -> Any:
    """Ask for an overload, once the operands' waiting transpositions are done."""
    if not lazy.may_fuse(operation):
        return None
    settled = [x.settled() if isinstance(x, Lazy) else x for x in operands]
    if any(x is None for x in settled):
        return None
    lazies = [x for x in settled if isinstance(x, Lazy)]
    plain = [x.value if isinstance(x, Lazy) else x for x in settled]
    if not lazies:
        return operation(*plain)
    overload = overloads.find(operation, tuple(map(values.typeof, plain)))
    if overload is None or (lazy.is_tangent_code() and not can_transpose(overload, *plain)):
        return None
    lazy.report(equation, lazies[0].value, fused=True)
    return min(lazies, key=lambda x: x.returnable).derived(overload(*plain))


def _dot(equation: Any, dot: operations.Dot, operands: Sequence[Any]) -> Any:
    result = _dot_through_transpositions(equation, dot, operands)
    if result is not None or not all(isinstance(x, Lazy) for x in operands):
        return result
    # No plugin knows both types. Materialize one side, the smaller if the other can then be kept.
    dense_types = [var.aval for var in equation.invars]
    for side in sorted((0, 1), key=lambda side: dense_types[side].size):
        kept = Lazy(operands[1 - side].value, False, operands[1 - side].order)
        folded, _ = _fold(dot, [kept if n != side else None for n in (0, 1)], dense_types)
        types = [values.typeof(kept.value) if n != side else dense_types[n] for n in (0, 1)]
        if overloads.find(folded, tuple(types)):
            mixed = [x.force(equation) if n == side else x for n, x in enumerate(operands)]
            return _dot_through_transpositions(equation, dot, mixed)
    return None


def _dot_through_transpositions(equation: Any, dot: operations.Dot, operands: Sequence[Any]) -> Any:
    folded, order = _fold(dot, operands, [var.aval for var in equation.invars])
    if order != sorted(order) and dot.out_sharding is not None:
        return _apply(equation, dot, *operands)
    bare = [Lazy(x.value, x.returnable) if isinstance(x, Lazy) else x for x in operands]
    result = _apply(equation, folded, *bare)
    if result is None:
        return None if folded == dot else _apply(equation, dot, *operands)
    if isinstance(result, Lazy):
        return result.transposed(order)
    return result if order == sorted(order) else lax.transpose(result, order)


def _fold(
    dot: operations.Dot, operands: Sequence[Any], avals: Sequence[Any]
) -> tuple[Any, list[int]]:
    """The product on the operands as they are stored, and the permutation that its result needs."""
    contracting, batch, order = [], [], list(range(len(dot.batch[0])))
    for side, (operand, aval) in enumerate(zip(operands, avals)):
        stored = getattr(operand, "order", None) if isinstance(operand, Lazy) else None
        stored = stored or range(aval.ndim)
        contracting.append(tuple(stored[axis] for axis in dot.contracting[side]))
        batch.append(tuple(stored[axis] for axis in dot.batch[side]))
        free = [stored[axis] for axis in dot.free(side, aval.ndim)]
        order += [len(order) + sorted(free).index(axis) for axis in free]
    return dataclasses.replace(dot, contracting=tuple(contracting), batch=tuple(batch)), order  # type: ignore[arg-type]


def _move(operand: Lazy, kind: str, parameter: Any) -> Any:
    if kind in ("reshard", "constraint"):
        settled = operand.settled()
        if not isinstance(settled, Lazy):
            return None
        move = placement.reshard if kind == "reshard" else placement.with_sharding_constraint
        try:
            return settled.derived(move(settled.value, parameter))
        except (TypeError, ValueError):
            return None  # The type cannot be sharded in this way, but its array can.
    value = operand.value
    if kind == "stop_gradient":
        value = control.stop_gradient(value)
    elif kind == "pvary":
        value = placement.vary(value, parameter)
    return Lazy(value, operand.returnable, operand.order, operand.wider)


def _arithmetic(equation: Any, operands: Sequence[Any]) -> Any:
    """Negation, subtraction, and products and quotients with a scalar, as `Scale` and `Add`."""
    name, avals = equations.name_of(equation), [var.aval for var in equation.invars]
    if name not in ("neg", "sub", "mul", "div"):
        return None
    out = equation.outvars[0].aval
    if not lowering.is_inexact(out) or any(aval.dtype != out.dtype for aval in avals):
        return None

    def scale(x: Any, factor: Any) -> Any:
        return _apply(equation, operations.Scale(), x, jnp.asarray(factor, out.dtype))

    def is_scalar(side: int) -> bool:
        return not isinstance(operands[side], Lazy) and not avals[side].shape

    if name == "neg":
        return scale(operands[0], -1)
    if name == "mul" and (is_scalar(0) or is_scalar(1)):
        return scale(*(operands[::-1] if is_scalar(0) else operands))
    if name == "div" and is_scalar(1) and jnp.finfo(out.dtype).bits >= 32:
        return scale(operands[0], 1 / jnp.asarray(operands[1]))
    if name == "sub" and avals[0].shape == avals[1].shape:
        negated = scale(operands[1], -1)
        return None if negated is None else _apply(equation, operations.Add(), operands[0], negated)
    return None
