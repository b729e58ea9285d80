"""Getting back the hi value that an array stands in for, while `lift` traces a function."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import NoReturn, Protocol

from hijax._jax import values
from hijax._jax.values import GradAccum
from hijax._primitives.builtin import Builtin
from hijax._types import facts
from hijax.typing import AxisData, Spec, Tree, Type, Value


class Lifting(Protocol):
    """One call of `lift` that is tracing its function."""

    def type_behind(self, tracer: Value) -> Type | None:
        """The hi type that a tracer of this call stands in for, if it does."""


_active: contextvars.ContextVar[tuple[Lifting, ...]] = contextvars.ContextVar("lifts", default=())


@contextlib.contextmanager
def tracing_for(lifting: Lifting) -> Iterator[None]:
    token = _active.set((lifting, *_active.get()))
    try:
        yield
    finally:
        _active.reset(token)


def is_inside_lift() -> bool:
    return bool(_active.get())


def may_stand_in(x: object) -> bool:
    is_tracer = isinstance(x, values.Tracer)
    return is_tracer and bool(_active.get()) and isinstance(values.typeof(x), values.ShapedArray)


def unlift(x: Value, cls: type | None = None) -> Value:
    """Inside `hijax.lift`, the hi value that the array `x` stands in for. Otherwise `x` itself.

    `hijax.unpack`, `hijax.to_arrays` and primitives do this themselves. Call it in a function that
    asks for its argument's type or methods.

    The argument of a loop's body, or of an inner `jit`, is a new array, and `lift` cannot tell what
    it stands for. There, close over the value, or give hijax's own loop the hi value, as in
    `hijax.scan(body, init, hijax.unlift(layers))`. A ref also takes `hijax.unlift(x)`, and not `x`.

    Args:
        x: Any value.
        cls: A value class or type class. With it, only a value of that class is given back.
    """
    if not may_stand_in(x):
        return x
    wanted = object if cls is None else getattr(cls, "Type", cls)
    found = [ty for lifting in _active.get() if (ty := lifting.type_behind(x)) is not None]
    return Unlift(values.typeof(x), found[0])(x) if found and isinstance(found[0], wanted) else x


def expose(x: Value) -> Value:
    """Mark `x` as an array that was asked for, in case it stands in for a hi value."""
    return Expose(values.typeof(x))(x) if may_stand_in(x) else x


class Unlift(Builtin):
    """From an array to the hi value behind it. Only `lift` can answer that, and it removes this."""

    def __init__(self, array: Type, ty: Type) -> None:
        super().__init__((array,), ty)

    def expand(self, x: Value) -> NoReturn:
        raise TypeError(
            f"A function that takes a {self.out_aval} was given a {self.in_avals[0]} that stands "
            "in for no such value. `hijax.explain` shows where a hi value becomes an array."
        )

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        if facts.of(self.out_aval).has_hi_tangent:
            raise TypeError(
                f"Inside hijax.lift, a derivative with respect to a {self.out_aval} is an array, "
                "which the type's own functions cannot take. Put `lift` inside the derivative."
            )
        return self(*primals), tangents[0]

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        spec = self.out_aval.leading_axis_spec() if dims[0] == 0 else dims[0]
        stacked = self.out_aval.inc_rank(axis_data.size, spec)
        return Unlift(values.typeof(args[0]), stacked)(*args), spec


class Marker(Builtin):
    """The identity on an array, for a pass or a policy to find."""

    def __init__(self, array: Type, **params: object) -> None:
        super().__init__((array,), array, **params)

    def expand(self, x: Value) -> Tree:
        return x

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        return self(*primals), tangents[0]

    def transpose(self, cotangent: Tree, total: GradAccum) -> None:
        total.accum(cotangent)

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        return type(self)(values.typeof(args[0]), **self.params)(*args), dims[0]


class Expose(Marker):
    """Where a lifted function called `hijax.materialize`."""
