"""How components change along a tangent of another type: the derivative of `apply_tangent` at 0."""

import inspect
from collections.abc import Callable, Sequence

from hijax._jax import lowering, scope, tracing, values
from hijax._primitives import autodiff
from hijax._types import facts
from hijax.typing import Type, Value

Step = Callable[[Value, Value, Value], Value]


def step_method(ty: Type, value_class: type) -> Step | None:
    """The `apply_tangent` of a type or else of its value class, as `(value, tangent, step)`."""
    if inspect.isfunction(getattr(type(ty), "apply_tangent", None)):
        return ty.apply_tangent
    return getattr(value_class, "apply_tangent", None)


@tracing.cache
def _program(ty: Type) -> tracing.Program | None:
    """From the components of a value and of a tangent to those of the moved value."""
    method, tangent = step_method(ty, ty._declaration.value_class), ty.to_tangent_aval()
    if method is None or not facts.of(tangent).adds_componentwise:
        return None

    def move(*arrays: Value) -> list[Value]:
        with scope.expanding():
            value, direction = lowering.raise_all([ty, tangent], arrays)
            return lowering.lower(ty, method(value, direction, 1.0))

    own = ty.lo_ty()
    program = tracing.trace(move, [*own, *lowering.lo_types(tangent)], lower=True)
    needed = tracing.inputs_needed(program, list(map(lowering.is_integer, own)))
    rounds = any(needed[len(own) :])
    return None if rounds else program


def exists(ty: Type) -> bool:
    """Whether this type's `apply_tangent` is what says how its components change."""
    return facts.of(ty).tangent_kind == "other" and _program(ty) is not None


def component_tangents(ty: Type, value: Value, tangent: Value) -> Sequence[Value]:
    components, direction = map(lowering.components_of, (value, tangent))
    origin = [values.instantiate_zeros(values.Zero(values.typeof(x))) for x in direction]
    return autodiff.push_forward(lambda *xs: _program(ty)(*components, *xs), origin, direction)[1]
