"""Replacing one array equation on lazy operands by the rules of their hi types."""

from collections.abc import Sequence
from typing import Any

from hijax import operations as ops
from hijax._jax import lowering, records, windows
from hijax._jax.values import Value
from hijax._lift import registry
from hijax._lift.lazy import Lazy
from hijax._lift.rules import entrywise, indexing, layout, products
from hijax._lift.site import Site


def as_function(site: Site, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The equation's results, if it is a call of a function that a type has a rule for."""
    types = [x.type for x in operands if isinstance(x, Lazy)]
    for function, positions in registry.functions_called(site.equation, types):
        if (found := site.attempt(function, *operands)) is not None:
            results = found if isinstance(found, list) else [found]
            return [results[n] for n in positions]
    return None


def as_record(site: Site, operands: Sequence[Any]) -> Sequence[Any] | None:
    """The equation's results, lazy or not, or None if its operands must be materialized."""
    match reading := records.read(site.equation):
        case records.Move():
            return layout.move(site, reading, operands)
        case records.Unstack(axis):
            return layout.unstack(site, operands[0], axis)
        case ops.Split():
            return layout.split(site, reading, operands[0])
    result = _one_result(site, reading, operands)
    return None if result is None else [result]


def _one_result(site: Site, reading: object, operands: Sequence[Any]) -> Value:
    first, equation = operands[0], site.equation
    if isinstance(
        reading, ops.Cast | ops.Reshape | ops.Slice | records.Spread
    ) and lowering.same_type(equation.in_types[0], equation.out_types[0]):
        return first
    has_plain_indices = not any(isinstance(x, Lazy) for x in operands[1:])
    match reading:
        case ops.Dot():
            return products.dot(site, reading, operands)
        case ops.RaggedDot() | ops.Convolution():
            return products.other_product(site, reading, operands)
        case ops.Cast():
            return entrywise.cast(site, reading, first)
        case ops.Elementwise():
            return entrywise.elementwise(site, reading, operands)
        case records.Select():
            return entrywise.elementwise(site, ops.Where(), [first, operands[2], operands[1]])
        case ops.Transpose(permutation):
            return first.transposed(permutation)
        case ops.Reshape() | ops.Reverse():
            return layout.sharded_as_declared(site, layout.select(site, reading, first))
        case records.Spread(axes):
            result = layout.broadcast(site, first, axes, equation.out_types[0].shape)
            return layout.sharded_as_declared(site, result)
        case records.Tile(counts):
            return layout.tile(site, first, counts)
        case ops.Stack():
            return layout.stack(site, reading, operands)
        case ops.Slice():
            return indexing.slice_(site, reading, first)
        case windows.DynamicSlice(sizes) if has_plain_indices:
            return indexing.dynamic_slice(site, sizes, first, operands[1:])
        case windows.Lookup() if has_plain_indices:
            return indexing.on_any_mesh(indexing.gather, site, reading, *operands)
        case windows.Write() if not isinstance(operands[1], Lazy):
            return indexing.on_any_mesh(indexing.scatter, site, reading, *operands)
        case ops.Operation():
            return site.attempt(reading, *operands)
    return None
