"""Rewriting casts and elementwise functions of lazy arrays.

The special forms are offered first, since a type that knows nothing else may know those.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from hijax import operations as ops
from hijax._jax import lowering, records, values
from hijax._lift import deferred, report
from hijax._lift.lazy import Lazy
from hijax._lift.rules.layout import shape_of
from hijax._lift.site import Site, rewrite, skips_zeros
from hijax.typing import Value


@rewrite.register
def _cast(op: ops.Cast, site: Site, x: Lazy) -> Value:
    """The type's own cast. If it has none, a cast that keeps every value waits for a product."""
    if site.changes_nothing:
        return x
    stored = lowering.dense_type(x.type).dtype
    if op.dtype == stored and not x.factors:
        return x.but(wider=None)
    result = site.attempt(op, x)
    is_exact = stored in ("bfloat16", "float16", "float32") and op.dtype in ("float32", "float64")
    return (
        x.but(wider=op.dtype)
        if result is None and is_exact and x.type.is_implicit and not x.factors
        else result
    )


@rewrite.register
def _select(_: records.Select, site: Site, condition: Value, false: Value, true: Value) -> Value:
    return _elementwise(ops.Where(), site, condition, true, false)


@rewrite.register
def _elementwise(op: ops.Elementwise, site: Site, *operands: Value) -> Value:
    (out,) = site.equation.out_types
    is_plain = all(ty.dtype == out.dtype for ty in site.equation.in_types)
    result = None
    if op.name in ("add", "sub") and is_plain:
        result = _sum(site, op, *operands)
    scaling = (
        _as_scaling(site, op.name, operands) if is_plain and lowering.is_inexact(out) else None
    )
    if scaling is not None:
        result = scale(site, *scaling)
    if result is None:
        small = list(map(deferred.compact, operands))
        spans = jnp.broadcast_shapes(*map(shape_of, small)) == out.shape
        result = site.attempt(op, *(small if spans else operands))
    return _wait(site, *scaling) if result is None and scaling is not None else result


def _sum(site: Site, op: ops.Elementwise, left: Value, right: Value) -> Value:
    (out,) = site.equation.out_types
    if op.name == "sub" and not lowering.is_inexact(out):
        return None
    is_square = all(shape_of(x)[-2:] == out.shape[-2:] for x in (left, right))
    negated = lambda x: site.attempt(ops.Scale(), x, jnp.asarray(-1, out.dtype))
    for x, other in (left, right), (right, left):
        if (
            (diagonal := deferred.diagonal_of(other)) is not None
            and is_square
            and x.shape == out.shape
        ):
            entries = lax.neg(diagonal()) if op.name == "sub" and other is right else diagonal()
            x = negated(x) if op.name == "sub" and x is right else x
            if (
                x is not None
                and (result := site.attempt(ops.AddDiagonal(), x, entries)) is not None
            ):
                return result
    if shape_of(left) != shape_of(right):
        return None
    right = negated(right) if op.name == "sub" else right
    return None if right is None else site.attempt(ops.Add(), left, right)


def _as_scaling(site: Site, name: str, operands: Sequence[Any]) -> tuple[Lazy, Value] | None:
    """The lazy operand and what it is multiplied by, if that is plain and does not grow it."""
    (out,) = site.equation.out_types
    if name == "neg":
        return operands[0], jnp.asarray(-1, out.dtype)
    if name not in ("mul", "div"):
        return None
    x, other = operands if isinstance(operands[0], Lazy) or name == "div" else operands[::-1]
    if not isinstance(x, Lazy) or isinstance(other, Lazy) or x.shape != out.shape:
        return None
    factor = deferred.compact(other)
    if len(_varying(factor)) > 1 and shape_of(factor) == out.shape:
        return None
    if name == "mul":
        return x, jnp.asarray(factor, out.dtype)
    return (x, 1 / jnp.asarray(factor, out.dtype)) if jnp.finfo(out.dtype).bits >= 32 else None


def _varying(factor: Value) -> list[int]:
    return [axis for axis, size in enumerate(shape_of(factor)) if size != 1]


def scale(site: Site, x: Lazy, factor: Value) -> Value:
    match _varying(factor):
        case []:
            return site.attempt(ops.Scale(), x, factor.reshape(()) if factor.ndim else factor)
        case [axis]:
            return site.attempt(ops.ScaleAxis(axis), x, factor.ravel())
    return None


def _wait(site: Site, x: Lazy, factor: Value) -> Lazy | None:
    """Leave a scaling for a product. In float16, the other operand might overflow under it."""
    types = *site.equation.in_types, *site.equation.out_types
    is_sharded = any(any(values.partitions(ty)) for ty in types)
    if factor.dtype not in ("bfloat16", "float32", "float64") or is_sharded:
        return None
    if report.settings().is_linear or not x.type.is_implicit:
        return None
    waiting = x.but(factors=[*x.factors, lax.broadcast_to_rank(factor, len(x.shape))])
    return waiting.noting(scaled_by=x.origin.scaled_by if x.factors else site.equation)


def multiply(site: Site, x: Lazy, factor: Value) -> Value:
    """Scale by what may be NaN. That must wait if the type would keep its zeros through it."""
    result = None if skips_zeros(x) else scale(site, x, factor)
    return _wait(site, x, factor) if result is None else result
