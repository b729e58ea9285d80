"""The primitives that apply to a value of any hi type: `materialize` and `stop_gradient`."""

import contextlib
import contextvars
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from hijax._errors import DenseWarning, MaterializationError
from hijax._jax import frames, lowering, scope, values
from hijax._jax.values import GradAccum
from hijax._primitives import autodiff, checks
from hijax._primitives.base import application_of
from hijax._primitives.builtin import Builtin, BuiltinApplication
from hijax._types import batch_dims, facts, pack_unpack, retraction, split_join, transposition
from hijax.typing import AxisData, Spec, Tree, Type, Value

_LARGE = 2**20  # Bytes.


class _NamedMaterialize(BuiltinApplication):
    def __init__(self, primitive: Builtin) -> None:
        super().__init__(primitive)
        self.name = "materialize"


class Materialize(Builtin):
    def __init__(self, ty: Type) -> None:
        ty.check_is_array()
        super().__init__((ty,), lowering.dense_type(ty))

    def expand(self, value: Value) -> Tree:
        (ty,) = self.in_avals
        array = checks.fit(ty.materialize(value), self.out_aval)
        if not lowering.same_type(self.out_aval, actual := values.typeof(array)):
            raise TypeError(
                f"{type(value).__name__}.materialize returned {actual.str_short()}, but {ty} "
                f"stands for {self.out_aval}. Correct it, or the axes and dtype in @hitype."
            )
        return array

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        (ty,), (value,), (tangent,) = self.in_avals, primals, tangents
        if not split_join.has_dense_tangent(ty):
            tangent = _through_components(ty, value, tangent)
        return self(value), tangent

    def transpose(self, cotangent: Tree, total: GradAccum) -> None:
        (ty,) = self.in_avals
        if not facts.of(ty).is_transparent:
            raise NotImplementedError(f"Cannot transpose materializing a {ty}. Use hijax.unpack.")
        transposition.transpose_expansion(application_of(self), cotangent, [total])

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        marked = lowering.dense_type(self.in_avals[0].inc_rank(batch_dims.MARKER, dims[0]))
        return type(self)(values.typeof(args[0]))(*args), batch_dims.marked_axes([marked])[0]


class Rows(Materialize):
    """Rows that `lift` has looked up. They are meant to be an array, so `jit` need not try again."""

    _applied_as = _NamedMaterialize


class Convert(Materialize):
    """An array that one of JAX's functions took of a hi value, and that the user did not ask for.

    `lift`, `hijax.jit` and `lifting` replace it by the type's rules, so it runs only without them.
    """

    _applied_as = _NamedMaterialize

    def expand(self, value: Value) -> Tree:
        (ty,), array = self.in_avals, self.out_aval
        if not ty.is_implicit:
            raise refusal(ty)
        if isinstance(array.size, int) and array.size * array.dtype.itemsize >= _LARGE:
            _warn_of_dense(value.__class__)
        return super().expand(value)


class Summand(Convert):
    """The array that `update + value` took. As in `value + update`, a dense sum is refused.

    Python asks only the left operand when both are tracers, so the value's own operator never runs.
    """

    def expand(self, value: Value) -> NoReturn:
        raise dense_sum_refusal(self.in_avals[0])


def dense_sum_refusal(ty: Type) -> MaterializationError:
    return MaterializationError(
        f"The sum or difference of a {ty} and something of its shape would be a dense array. To take "
        "a step and keep the type, use hijax.apply_tangent, or hijax.Optimizer or "
        "hijax.nnx.Optimizer in place of the library's own update. For the dense result, call "
        "hijax.materialize first, or run this code under hijax.lift."
    )


@functools.cache
def _warn_of_dense(value_class: type) -> None:
    warnings.warn(
        f"A large {value_class.__name__} is being made dense, because JAX's own functions do not "
        "know its rules. Run the function as hijax.jit(hijax.lift(f)) or, if a library owns the "
        "jax.jit, inside `with hijax.lifting():`. If you want the array, call hijax.materialize.",
        DenseWarning,
        stacklevel=1,
    )


def refusal(ty: Type) -> MaterializationError:
    return MaterializationError(
        f"A {ty} does not become an array unasked{'' if ty.is_implicit else ', and is implicit=False'}. "
        "For the array, call hijax.materialize. To keep the type, use hijax.lift to run code, "
        "hijax.apply_tangent to take a step, hijax.device_get to fetch it, and hijax.save or "
        "hijax.orbax to store it."
    )


def _through_components(ty: Type, value: Value, tangent: Value) -> Value:
    if facts.of(ty).tangent_kind == "fields":
        return pack_unpack.dense_tangent(ty, pack_unpack.unpack(value), pack_unpack.unpack(tangent))
    if facts.of(ty).is_transparent:
        return split_join.dense_tangent(ty, *map(lowering.components_of, (value, tangent)))
    other = values.typeof(tangent)
    if lowering.is_declared(ty):
        is_dense = lowering.stands_for_array(other) and other.shape == ty.shape
        if retraction.exists(ty) or not is_dense:
            components, dots = autodiff.push_forward(lowering.components_of, [value], [tangent])
            return split_join.dense_tangent(ty, components, dots)
    # A tangent that is a hi value of some other make stands for the dense tangent.
    return materialize_value(tangent)


_notice: contextvars.ContextVar[Callable[[Type], None] | None]
_notice = contextvars.ContextVar("hijax_materializing", default=None)


@contextlib.contextmanager
def noticed_by(notice: Callable[[Type], None]) -> Iterator[None]:
    """Tell `notice` the type of each value that is materialized here, outside any primitive."""
    level = scope.level()
    token = _notice.set(lambda ty: notice(ty) if scope.level() == level else None)
    try:
        yield
    finally:
        _notice.reset(token)


def notice(ty: Type) -> None:
    if (tell := _notice.get()) is not None:
        tell(ty)


def noticing(method: Callable[[Value], Value]) -> Callable[[Value], Value]:
    """A value class's `materialize`, which a rule may call in place of `hijax.materialize`."""

    @functools.wraps(method)
    def materialize(value: Value) -> Value:
        if _notice.get() is not None and scope.is_expanding():
            notice(values.typeof(value))
        return method(value)

    return materialize


def materialize_value(value: Value) -> Value:
    notice(ty := values.typeof(value))
    return Materialize(ty)(value)


def convert(value: Value) -> Value:
    """What JAX gets from `__jax_array__`. A primitive's body, or a rule, knows what it is doing."""
    if scope.is_expanding():
        return materialize_value(value)
    if frames.is_in_optax_update():
        raise refusal(values.typeof(value))  # It would pass the sum of two hi values as an array.
    return Convert(values.typeof(value))(value)


class StopGradient(Builtin):
    def __init__(self, ty: Type) -> None:
        super().__init__((ty,), ty)

    def expand(self, value: Value) -> Tree:
        return value

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        return self(*primals), None

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        return StopGradient(values.typeof(args[0]))(*args), dims[0]
