"""Getting back the hi value that an array stands in for, while `lift` traces a function."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence
from typing import NoReturn, Protocol

from hijax._jax import lowering, values
from hijax._jax.batching import AxisData
from hijax._jax.values import GradAccum, Spec, Tree, Type, Value
from hijax._primitives.builtin import Builtin


class Lifting(Protocol):
    """One call of `lift` that is tracing its function."""

    @property
    def types(self) -> Sequence[Type]:
        """The types of its hi arguments."""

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


def may_stand_in(x: object) -> bool:
    is_tracer = isinstance(x, values.Tracer)
    return is_tracer and bool(_active.get()) and isinstance(values.typeof(x), values.ShapedArray)


def unlift(x: Value, cls: type | None = None) -> Value:
    """Inside `hijax.lift`, the hi value that the array `x` stands in for. Otherwise `x` itself.

    `hijax.unpack`, `hijax.to_arrays` and primitives do this themselves. Call it in a function that
    asks for its argument's type or methods.

    Args:
        x: Any value.
        cls: The value class or type class to expect, for where an array would be an error. With it,
            `x` may also be an argument of a loop body or of a transformed function, provided that
            just one of the lifted function's types, or their leading-axis slices, fits.
    """
    if not may_stand_in(x):
        return x
    wanted = object if cls is None else getattr(cls, "Type", cls)
    found = [ty for lifting in _active.get() if (ty := lifting.type_behind(x)) is not None]
    if not found and cls is not None:
        found = list(_types_that_fit(values.typeof(x)))
    found = list(dict.fromkeys(ty for ty in found if isinstance(ty, wanted)))
    return Unlift(values.typeof(x), found[0])(x) if len(found) == 1 else x


def alternatives(args: Sequence[Value]) -> Iterator[list[Value]]:
    """The arguments with hi values in place of arrays, from the surest reading to the least."""
    known = list(map(unlift, args))
    if any(new is not old for new, old in zip(known, args)):
        yield known
    guessed = [unlift(x, values.HiType) for x in known]
    places = [n for n, x in enumerate(guessed) if x is not known[n]]
    for place in places:
        yield [guessed[n] if n == place else x for n, x in enumerate(known)]
    if len(places) > 1:
        yield guessed


def _types_that_fit(array: Type) -> Iterator[Type]:
    for ty in dict.fromkeys(ty for lifting in _active.get() for ty in lifting.types):
        dense = lowering.dense_type(ty)
        extra = dense.ndim - array.ndim
        if extra >= 0 and (dense.shape[extra:], dense.dtype) == (array.shape, array.dtype):
            with contextlib.suppress(NotImplementedError, ValueError):
                for size in dense.shape[:extra]:
                    ty = ty.dec_rank(size, ty.leading_axis_spec())
                yield ty


def expose(x: Value) -> Value:
    """Mark `x` as an array that was asked for, in case it stands in for an `implicit=False` value."""
    is_needed = may_stand_in(x) and not all(t.is_implicit for c in _active.get() for t in c.types)
    return Expose(values.typeof(x))(x) if is_needed else x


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
        if lowering.has_hi_tangent(self.out_aval):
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
    pass
