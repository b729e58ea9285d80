"""Whether the array that a value stands for is a linear function of its components."""

import functools

import jax

from hijax._jax import lowering, offsets, scope, tracing
from hijax._jax.values import Type, Value


@functools.lru_cache(maxsize=4096)
def materializes_linearly(ty: Type) -> bool:
    """With the integer components held still. Only then does a gradient stand for an array."""
    avals = ty.lo_ty()
    moving = list(map(lowering.is_inexact, avals))

    def dense(*arrays: Value) -> list[Value]:
        with scope.expanding():
            return [ty.materialize(*lowering.raise_all([ty], arrays))]

    try:
        program = tracing.trace(dense, avals, lower=True).pruned()
    except Exception:  # The author's error belongs to whoever materializes, not to every gradient.
        return True
    if offsets.has_offset(program, moving):
        return False

    def slope(*arrays: Value) -> list[Value]:
        point, direction = arrays[: len(avals)], arrays[len(avals) :]
        return jax.jvp(program.__call__, point, direction)[1]

    try:
        derivative = tracing.trace(slope, [*avals, *(a.to_tangent_aval() for a in avals)])
    except (NotImplementedError, TypeError, ValueError):
        return False
    needed = tracing.inputs_needed(derivative, [True])
    return not any(used and is_float for used, is_float in zip(needed, moving))
