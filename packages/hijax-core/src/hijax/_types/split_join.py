"""`split` and `join`: from a hi value to plain arrays and back, in traced code.

A type's tangent need not have anything to do with its components, so derivatives cannot flow
through those. They flow through *carriers*: zeros with the types of the tangent's components, which
nothing reads and the compiler drops. A transparent type, whose tangent is just the tangents of its
components, needs none.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

from hijax._jax import batching, lowering, scope, values
from hijax._jax.lowering import components_of, stands_for_array
from hijax._jax.values import GradAccum, fill
from hijax._primitives import autodiff, checks
from hijax._primitives.autodiff import any_nonzero, zero_tangents
from hijax._primitives.builtin import Builtin
from hijax._types import batch_dims, facts, retraction
from hijax.typing import AxisData, Spec, Tree, Type, Value

Values = Sequence[Any]


def can_carry(ty: Type) -> bool:
    """Whether derivatives of this type survive `split` and `join` with carriers."""
    tangent = lowering.tangent_or_none(ty)
    return tangent is None or facts.of(tangent).adds_componentwise


def carrier_types(ty: Type) -> list[Any]:
    tangent = lowering.tangent_or_none(ty)
    if tangent is None or facts.of(ty).is_transparent or not can_carry(ty):
        return []
    return [aval for aval in lowering.lo_types(tangent) if lowering.is_inexact(aval)]


def for_carriers(ty: Type, per_tangent_component: Values) -> list[Any]:
    """Of one entry per component of the tangent, those that belong to carriers."""
    avals = lowering.lo_types(ty.to_tangent_aval())
    return [x for x, aval in zip(per_tangent_component, avals) if lowering.is_inexact(aval)]


def carrier_dims(element: Type, spec: Spec) -> list[int | None]:
    if spec is None:
        return [None] * len(carrier_types(element))
    return batch_dims.marked_axes(carrier_types(element.inc_rank(batch_dims.MARKER, spec)))


def split(value: Value, carry: bool = False) -> tuple[list[Any], list[Any]]:
    """The components of a hi value and, with `carry`, the carriers of its derivatives."""
    ty = values.typeof(value)
    return Split(ty, carrier_types(ty) if carry else [])(value)


def join(ty: Type, components: Values, carriers: Values = ()) -> Value:
    """The value with these components. `ty` gives its static parts, and they give its shape."""
    return Join(ty, [*map(values.typeof, components)], [*map(values.typeof, carriers)])(
        list(components), list(carriers)
    )


def from_components(ty: Type, components: Values) -> Value:
    return join(ty, components) if lowering.is_hi_type(ty) else components[0]


def fit_derivative(part: Any, aval: Type) -> Value:
    """A component of type `aval` for a tangent, from a derivative that may be a symbolic zero."""
    if lowering.is_float0(aval) or lowering.is_integer(aval):
        return values.instantiate_zeros(values.Zero(aval))
    return checks.fit(values.instantiate_zeros(part), aval)


class Split(Builtin):
    aliases = True

    def __init__(self, ty: Type, carriers: list[Any]) -> None:
        super().__init__((ty,), (list(ty.lo_ty()), carriers))

    def expand(self, value: Value) -> Tree:
        zeros = [values.instantiate_zeros(values.Zero(aval)) for aval in self.out_aval[1]]
        return list(self.in_avals[0].lower_val(value)), zeros

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        (ty,), (tangent,), (avals, carriers) = self.in_avals, tangents, self.out_aval
        if carriers:
            dots = zero_tangents(avals), for_carriers(ty, components_of(tangent))
        elif facts.of(ty).is_transparent:
            dots = components_of(tangent), []
        elif retraction.exists(ty):
            dots = list(retraction.component_tangents(ty, primals[0], tangent)), []
        else:
            dots = UndefinedTangent(ty, avals)(tangent), []
        return self(*primals), dots

    def transpose(self, cotangent: Tree, total: GradAccum) -> None:
        parts = map(fit_derivative, cotangent[0], total.aval.lo_ty())
        total.accum(join(total.aval, list(parts)))

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        (ty,), (spec,), carry = self.in_avals, dims, bool(self.out_aval[1])
        out_dims = batch_dims.component_dims(ty, spec), carrier_dims(ty, spec) if carry else []
        return split(args[0], carry), out_dims


class UndefinedTangent(Builtin):
    """The tangents of components that have none. It fails only if something needs them."""

    def __init__(self, ty: Type, components: Values) -> None:
        avals = [aval.to_tangent_aval() for aval in components]
        super().__init__((ty.to_tangent_aval(),), avals, of=ty)

    def _refuse(self, *args: Tree) -> NoReturn:
        ty, advice = self.params["of"], "Use the type's operations or hijax.materialize"
        if facts.of(ty).tangent_kind == "other":
            advice = "Give its class an `apply_tangent` that does not round, write a jvp rule"
        raise TypeError(
            f"Cannot differentiate the components of {ty}: its tangent, a {self.in_avals[0]}, does "
            f"not say how they change. {advice}, or apply hijax.stop_gradient to the value first."
        )

    expand = jvp = transpose = batch = _refuse  # type: ignore[assignment]


class Join(Builtin):
    aliases = True

    def __init__(self, ty: Type, components: list[Any], carriers: list[Any]) -> None:
        super().__init__((components, carriers), lowering.retype(ty, components))

    def expand(self, components: Values, carriers: Values) -> Tree:
        return self.out_aval.raise_val(*components)

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        ty, (components, carriers) = self.out_aval, primals
        tangent_type = ty.to_tangent_aval()
        if not any_nonzero(tangents[1] if carriers else tangents[0]):
            tangent = values.Zero(tangent_type)
        elif carriers or facts.of(ty).is_transparent:
            avals = lowering.lo_types(tangent_type)
            mask = [not carriers or lowering.is_inexact(aval) for aval in avals]
            parts = fill(mask, tangents[1] if carriers else tangents[0], [*map(values.Zero, avals)])
            tangent = from_components(tangent_type, list(map(fit_derivative, parts, avals)))
        elif has_dense_tangent(ty):
            tangent = dense_tangent(ty, components, tangents[0])
        else:
            raise TypeError(
                f"Cannot differentiate a {ty} with respect to its components, since its tangent is "
                f"a {tangent_type}. Build it with one of the type's own primitives."
            )
        return self(*primals), tangent

    def transpose(self, cotangent: Tree, components: Any, carriers: Any) -> None:
        for target, part in zip(components, components_of(cotangent)):
            if isinstance(target, values.GradAccum):
                target.accum(part)

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        ty = self.out_aval
        spec = ty.leading_axis_spec()
        wanted = batch_dims.component_dims(ty, spec), carrier_dims(ty, spec)
        components, carriers = (
            [batching.move_axis(axis_data, *move) for move in zip(*moves)]
            for moves in zip(args, dims, wanted)
        )
        return join(ty.inc_rank(axis_data.size, spec), components, carriers), spec


def has_dense_tangent(ty: Type) -> bool:
    """Whether a tangent is the tangent of the array that the value stands for."""
    is_array = not facts.of(ty).has_hi_tangent and facts.of(ty).tangent_kind != "other"
    return is_array and stands_for_array(ty)


def dense_tangent(ty: Type, components: Values, tangents: Values) -> Value:
    """How the array that a value stands for changes with the value's components."""

    def dense(*arrays: Value) -> Value:
        with scope.expanding():
            return ty.materialize(*lowering.raise_all([ty], arrays))

    return autodiff.push_forward(dense, components, tangents)[1]
