"""Giving a primitive the hi values that its arguments stood in for when `lift` traced it."""

import copy
from collections.abc import Sequence
from typing import Any

import jax

from hijax._jax import lowering, tracing, values
from hijax._jax.equations import Equation
from hijax._lift import deferred
from hijax._lift.lazy import Lazy
from hijax._primitives.base import HiPrim, application_of
from hijax._primitives.dispatch import Application
from hijax.typing import Value


def unlifted(equation: Equation, operand: Lazy) -> Value:
    """The result of an `Unlift`."""
    (wanted,), settled = equation.out_types, operand.settled()
    if settled is None or not lowering.same_type(wanted, settled.type):
        raise TypeError(
            f"The function at {equation.source} took its argument for a {wanted}, but it is "
            f"{f'an array: {operand.obstacle}' if settled is None else f'a {settled.type}'}. Call "
            "that function before what changed the value, or give the type an overload that keeps "
            "it."
        )
    return settled.value


@tracing.cache
def _needs_hi_values(applied: Application) -> bool:
    """Whether a primitive that was built for arrays reads attributes that no array has."""
    try:
        tracing.trace(lambda *args: applied.expansion(args)(), applied.in_types)
    except AttributeError:
        return True
    except jax.errors.ConcretizationTypeError:
        pass
    return False


def on_hi_values(applied: Application, operands: Sequence[Any]) -> list[Value] | None:
    """Apply a primitive to hi values, if it cannot be meant for the arrays that it was built for."""
    settled = [x.settled() if isinstance(x, Lazy) else x for x in operands]
    if any(x is None for x in settled) or not _needs_hi_values(applied):
        return None
    args = [x.value if isinstance(x, Lazy) else deferred.whole(x) for x in settled]
    primitive = copy.copy(applied.primitive)
    primitive.in_avals = applied.in_tree.unflatten(map(values.typeof, args))
    HiPrim.__init__(primitive)
    return jax.tree.leaves(application_of(primitive)(*applied.in_tree.unflatten(args)))
