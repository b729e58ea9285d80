"""The linear primitives that keep what a tangent holds besides its numbers.

A tangent of a type with integer components holds those too, so that it is a valid value. They are
no coordinates: a zero has 0 there, and a sum has their bitwise or. What makes them right is
`Align`, through which every tangent and cotangent passes as it enters or leaves a primitive.
"""

from collections.abc import Sequence

from hijax._jax import lowering, values
from hijax._primitives import autodiff
from hijax._primitives.builtin import Builtin, BuiltinApplication
from hijax._types.parts import move_batch_axis
from hijax.typing import AxisData, Tree, Type, Value


class _Unaligned(BuiltinApplication):
    aligns_tangents = False


class Align(Builtin):
    """A tangent or cotangent, with the integer components of the value that it belongs to."""

    _applied_as = _Unaligned

    def __init__(self, ty: Type, tangent: Type) -> None:
        super().__init__((ty, tangent), tangent)

    def expand(self, value: Value, tangent: Value) -> Value:
        return self.in_avals[0].align_tangent(value, tangent)

    def jvp(self, primals: Tree, tangents: Tree) -> tuple[Value, Value]:
        moved = None if autodiff.is_zero(tangents[1]) else align(primals[0], tangents[1])
        return self(*primals), moved

    def transpose(self, cotangent: Value, value: Value, total: values.GradAccum) -> None:
        is_known = not isinstance(value, values.GradAccum)
        total.accum(align(value, cotangent) if is_known else cotangent)

    def batch(self, axis_data: AxisData, args: Tree, dims: Tree) -> tuple[Value, object]:
        stacked = align(*(move_batch_axis(axis_data, *pair) for pair in zip(args, dims)))
        return stacked, self.out_aval.leading_axis_spec()


def align(value: Value, tangent: Value) -> Value:
    return Align(values.typeof(value), values.typeof(tangent))(value, tangent)


class Union(Builtin):
    """The integer component of a sum of tangents. Unlike `|`, it can be transposed, to nothing."""

    def __init__(self, aval: Type) -> None:
        super().__init__((aval, aval), aval)

    def expand(self, x: Value, y: Value) -> Value:
        return x | y

    def transpose(self, cotangent: Value, *args: Value) -> None:
        pass

    def batch(self, axis_data: AxisData, args: Tree, dims: Tree) -> tuple[Value, int]:
        x, y = (move_batch_axis(axis_data, *pair) for pair in zip(args, dims))
        return Union(values.typeof(x))(x, y), 0


class Relabel(Builtin):
    """A derivative as the type `target`: marked as a gradient or not, and integers for float0."""

    def __init__(self, ty: Type, target: Type) -> None:
        super().__init__((ty,), target)

    def expand(self, value: Value) -> Value:
        (ty,), target = self.in_avals, self.out_aval
        return target.raise_val(*map(_as_type, ty.lower_val(value), target.lo_ty()))

    def jvp(self, primals: Tree, tangents: Tree) -> tuple[Value, Value]:
        return self(*primals), tangents[0]

    def transpose(self, cotangent: Value, total: values.GradAccum) -> None:
        total.accum(cotangent)

    def batch(self, axis_data: AxisData, args: Tree, dims: Tree) -> tuple[Value, object]:
        return relabel(args[0], self.out_aval.inc_rank(axis_data.size, dims[0])), dims[0]


def _as_type(array: Value, aval: Type) -> Value:
    is_same = values.typeof(array).dtype == aval.dtype
    return array if is_same else values.instantiate_zeros(values.Zero(aval))


def relabel(derivative: Value, target: Type) -> Value:
    """Give a derivative the type `target`, if only its label differs. Its placement stays."""
    ty = values.typeof(derivative)
    if type(ty) is not type(target) or not _shapes_agree(ty.lo_ty(), target.lo_ty()):
        return derivative
    parts = [
        wanted if _is_stand_in(own, wanted) or _is_stand_in(wanted, own) else own
        for own, wanted in zip(ty.lo_ty(), target.lo_ty())
    ]
    if any(part.dtype != wanted.dtype for part, wanted in zip(parts, target.lo_ty())):
        return derivative
    target = lowering.retype(target, parts)
    if target == ty or not lowering.same_type(target, lowering.retype(ty, parts)):
        return derivative
    return Relabel(ty, target)(derivative)


def _is_stand_in(aval: Type, other: Type) -> bool:
    return lowering.is_float0(aval) and lowering.is_integer(other)


def _shapes_agree(first: Sequence[Type], second: Sequence[Type]) -> bool:
    return [aval.shape for aval in first] == [aval.shape for aval in second]
