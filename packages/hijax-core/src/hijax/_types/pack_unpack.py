"""`pack` and `unpack`: the component fields of a `@hitype` value, in traced code."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from hijax._jax import lowering, scope, values
from hijax._jax.lowering import stands_for_array
from hijax._jax.values import GradAccum
from hijax._primitives import autodiff
from hijax._primitives.builtin import Builtin
from hijax._types import parts as opened
from hijax._types import retraction, split_join, stand_ins
from hijax.typing import AxisData, Spec, Tree, Type, Value

Values = Sequence[Any]


def pack(cls: Any, /, *components: Value, **static: Any) -> Value:
    """Build a value of a `@hitype` class from components that may be traced.

    This is the constructor as a primitive, with derivative and batching rules.

    It copies nothing, so the value shares its buffers with the arguments, and donating one deletes
    the other.
    """
    if not hasattr(getattr(cls, "Type", None), "_declaration"):
        raise TypeError(f"hijax.pack builds values of a @hitype class, and {cls!r} is not one.")
    defaults = cls.Type._declaration.defaults
    return Pack(cls.Type.of(*map(values.typeof, components), **defaults | static))(*components)


def unpack(value: Value) -> tuple[Any, ...]:
    """The component fields of a `@hitype` value or tracer, in order.

    They can be differentiated if the type is its own tangent, or has a tangent of another type and
    an `apply_tangent` method. With dense tangents they cannot, and trying is an error.
    """
    value = stand_ins.unlift(value)
    if not lowering.is_declared(ty := values.typeof(value)):
        raise TypeError(f"hijax.unpack takes a value of a @hitype class, but got {ty}.")
    return Unpack(ty)(value)


def repack(ty: Type, components: Values) -> Value:
    """`pack`, with the class and static fields of the type `ty`."""
    found = ty.of(*map(values.typeof, components), **ty.static)
    return Pack(found._marked(ty._is_gradient))(*components)


def container(ty: Type, components: Values) -> Value:
    """An instance of the value class around these fields, traced or not."""
    value = object.__new__(ty._declaration.value_class)
    value.__dict__.update(zip(ty._declaration.components, components), **ty._state)
    return value


def dense_tangent(ty: Type, components: Values, tangents: Values) -> Value:
    """How the array that a value stands for changes with the value's fields."""

    def dense(*parts: Any) -> Value:
        with scope.expanding():
            return ty.materialize(container(ty, parts))

    return autodiff.push_forward(dense, components, tangents)[1]


def _fitted(ty: Type, parts: Values) -> Value:
    """The value of tangent type `ty` with these fields, some of which may be symbolic zeros."""
    return repack(ty, list(map(split_join.fit_derivative, parts, ty.components)))


def _fields_of_components(value: Value) -> list[Any]:
    arrays, avals = iter(lowering.components_of(value)), values.typeof(value).components
    return [split_join.from_components(a, [next(arrays) for _ in a.lo_ty()]) for a in avals]


class Pack(Builtin):
    aliases = True

    def __init__(self, ty: Type) -> None:
        super().__init__(ty.components, ty)

    def expand(self, *components: Value) -> Tree:
        return container(self.out_aval, list(map(strong, components)))

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        ty = self.out_aval
        if ty._tangent_kind == "fields":
            return self(*primals), _fitted(ty.to_tangent_aval(), tangents)
        if ty._tangent_kind == "other":
            raise NotImplementedError(
                f"Cannot differentiate building a {ty} from its components, since its tangent is a "
                f"{ty.to_tangent_aval()}. Build it in a primitive that has a rule, from `defjvp`."
            )
        if not stands_for_array(ty):
            raise NotImplementedError(
                f"Cannot derive the dense tangent of a {ty} from its components. Give its class a "
                '`materialize` method, declare tangent="self", or write a jvp rule.'
            )
        return self(*primals), dense_tangent(ty, primals, tangents)

    def transpose(self, cotangent: Tree, *components: Any) -> None:
        for target, part in zip(components, unpack(cotangent)):
            if isinstance(target, values.GradAccum):
                target.accum(part)

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        stacked = self.out_aval.inc_rank(axis_data.size, 0)
        return repack(stacked, [opened.move_batch_axis(axis_data, *x) for x in zip(args, dims)]), 0


class Unpack(Builtin):
    aliases = True

    def __init__(self, ty: Type) -> None:
        super().__init__((ty,), ty.components)

    def expand(self, value: Value) -> Tree:
        return tuple(getattr(value, name) for name in self.in_avals[0]._declaration.components)

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        (ty,) = self.in_avals
        if ty._tangent_kind == "fields":
            dots = unpack(*tangents)
        elif retraction.exists(ty):
            dots = autodiff.push_forward(_fields_of_components, primals, tangents)[1]
        else:
            dots = split_join.UndefinedTangent(ty, ty.components)(*tangents)
        return self(*primals), tuple(dots)

    def transpose(self, cotangent: Tree, total: GradAccum) -> None:
        total.accum(_fitted(total.aval, cotangent))

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        parts = unpack(opened.move_batch_axis(axis_data, *args, *dims))
        return parts, tuple(values.typeof(part).leading_axis_spec() for part in parts)


def strong(component: Value) -> Value:
    """A component without a weak type, which would make its arithmetic differ from its type's."""
    aval = values.typeof(component)
    if isinstance(aval, values.ShapedArray) and aval.weak_type:
        return lax.convert_element_type(component, aval.dtype)
    return component
