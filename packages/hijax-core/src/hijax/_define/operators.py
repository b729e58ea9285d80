"""The operators and methods that make a hi value, and its tracers, behave like an array."""

import dataclasses
import functools
import operator
import sys
from collections.abc import Callable, Container
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from hijax._errors import MaterializationError, refuse_jacobian
from hijax._jax import frames, interception, scope, tracing, values
from hijax._jax.lowering import is_hi, stands_for_array
from hijax._lift.lift import lift
from hijax._trees.arrays import nbytes
from hijax._types import stand_ins
from hijax._types.base import HiType
from hijax._types.materialize import Summand, convert, dense_sum_refusal, materialize_value, refusal
from hijax._types.permute import transpose as permute
from hijax.typing import Value

BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
UNARY = ["neg", "pos", "abs", "invert"]
OPERATORS = [*BINARY, *(f"r{name}" for name in BINARY), *COMPARISONS, *UNARY, "getitem"]
_ARRAYS = jax.Array, np.ndarray, np.generic, int, float, complex
_UPDATES = ["get", "set", "add", "subtract", "multiply", "divide", "power", "min", "max", "apply"]
_METHODS = [
    *("astype", "reshape", "squeeze", "swapaxes", "take", "ravel", "flatten", "repeat", "dot"),
    *("sum", "mean", "max", "min", "var", "std", "prod", "ptp", "all", "any", "argmax", "argmin"),
    *("cumsum", "cumprod", "clip", "round", "conj", "sort", "argsort", "diagonal", "trace"),
]


def _binary(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    function = getattr(operator, f"__{name}__")

    def method(self: Value, other: object) -> Value:
        if not isinstance(other, _ARRAYS) and not (
            is_hi(other) and stands_for_array(values.typeof(other))
        ):
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        if name not in ("add", "sub") or not _looks_like_a_step(self, other):
            return lift(function)(*operands)
        try:
            return lift(function, strict=True)(*operands)
        except MaterializationError:
            raise dense_sum_refusal(values.typeof(self)) from None

    return method


def _looks_like_a_step(value: Value, other: Value) -> bool:
    """Optimizers add an update of a weight's own shape to it, and store whatever comes out."""
    is_users_code = not stand_ins.is_inside_lift() and not scope.is_expanding()
    ty = values.typeof(value)
    return is_users_code and ty.is_implicit and bool(ty.shape) and np.shape(other) == ty.shape


def _unary(name: str) -> Callable[[Any], Any]:
    return lambda self: lift(getattr(operator, name))(self)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Value, *args: object, **kwargs: object) -> Value:
        return lift(lambda x, args: getattr(x, name)(*args, **kwargs))(self, args)

    method.__name__, method.__doc__ = name, f"`jax.Array.{name}`, through `hijax.lift`."
    return method


def transpose(self: Value, *axes: Any) -> Value:
    """Reorder the axes, as `jax.Array.transpose` does."""
    ty = values.typeof(self)
    if len(axes) == 1 and not isinstance(axes[0], int):
        axes = () if axes[0] is None else tuple(axes[0])
    order = tuple(int(a) + ty.ndim * (a < 0) for a in axes) or tuple(reversed(range(ty.ndim)))
    if sorted(order) != list(range(ty.ndim)):
        raise ValueError(f"{axes} is not a permutation of the axes of {ty}.")
    batch = ty._layout.movable
    if ty.can_restructure(order) or (axes and set(order[:batch]) != set(range(batch))):
        # The second case is an error. vmap moves axes with this method, and needs the same type.
        return permute(self, order)
    return lift(lambda x: x.transpose(order))(self)


def _length(self: Value) -> int:
    if not self.shape:
        raise TypeError("len() of a value with no axes")
    return self.shape[0]


def _truth(self: Value) -> bool:
    if not values.typeof(self).is_implicit:
        _refuse_conversion(self)
    return bool(materialize_value(self))


def _refuse_conversion(self: Value, *args: object, **kwargs: object) -> NoReturn:
    raise refusal(values.typeof(self))


def _may_convert(ty: HiType) -> bool:
    """JAX's functions take the array of a tracer whose type has `__jax_array__`."""
    return stands_for_array(ty) and (ty.is_implicit or interception.is_on())


def _jax_array(self: Value) -> Callable[[], jax.Array]:
    if frames.is_array_operator(caller := sys._getframe(1)):
        raise AttributeError("__jax_array__")  # So `x @ value` reaches the value's own operator.
    # In traced code, `lift` or `hijax.jit` can still apply the type's rules to what follows.
    is_traced = tracing.is_under_staging() or scope.is_expanding()
    is_stored = not is_traced and frames.is_array_constructor(caller)
    if is_stored or not _may_convert(values.typeof(self)):
        return functools.partial(_refuse_conversion, self)
    return functools.partial(convert, self)


def _jax_array_of_tracers(ty: HiType) -> object:
    if _may_convert(ty):
        return values.aval_method(_convert_tracer)
    if stands_for_array(ty) and frames.is_argument_check(sys._getframe(1)):
        raise refusal(ty)  # JAX's own error names neither the type nor `lift`.
    return None


def _convert_tracer(tracer: Value) -> jax.Array:
    other = frames.summed_with(sys._getframe(1))
    if other is not None and _looks_like_a_step(tracer, other):
        return Summand(values.typeof(tracer))(tracer)
    return convert(tracer)


@dataclasses.dataclass(frozen=True)
class _At:
    """`value.at[index]`. What it writes stays a hi value wherever the type has a rule."""

    value: Value
    index: object = ...

    def __getitem__(self, index: object) -> "_At":
        return _At(self.value, index)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _UPDATES:
            raise AttributeError(f"`.at[]` has no method {name!r}. It has {', '.join(_UPDATES)}.")

        def update(*args: object, **options: object) -> Value:
            call = lambda x, args: getattr(x.at[self.index], name)(*args, **options)
            return lift(call)(self.value, args)

        return update


def _block_until_ready(self: Value) -> Value:
    """Wait for every component to be computed."""
    jax.block_until_ready(values.typeof(self).lower_val(self))
    return self


def _nbytes(self: Value) -> int:
    """The bytes that the value's components take up."""
    return 0 if frames.is_choosing_constants(sys._getframe(1)) else nbytes(self)


def _of_type(name: str) -> property:
    return property(lambda self: getattr(values.typeof(self), name), doc=f"The value's {name}.")


EVERY_VALUE: dict[str, Any] = {
    **{name: _of_type(name) for name in ("shape", "ndim", "size", "dtype")},
    "nbytes": property(_nbytes),
    "__repr__": lambda self: f"{type(self).__name__}({values.typeof(self)})",
    "block_until_ready": _block_until_ready,
    "transpose": transpose,
    "_split": refuse_jacobian,
    # These refuse where they can. Without them NumPy would read a value row by row, or wrap it as an object,
    # and Equinox would leave it out of a checkpoint.
    "__jax_array__": property(_jax_array),
    "__array__": _refuse_conversion,
}

ARRAY_LIKE: dict[str, Any] = {
    **{f"__{name}__": _binary(name) for name in (*BINARY, *COMPARISONS)},
    **{f"__r{name}__": _binary(name, reflected=True) for name in BINARY},
    **{f"__{name}__": _unary(name) for name in UNARY},
    **{name: _method(name) for name in _METHODS},
    "__getitem__": lambda self, index: lift(lambda x: x[index])(self),
    "__iter__": lambda self: (self[n] for n in range(_length(self))),
    "__len__": _length,
    "at": property(_At, doc="`jax.Array.at`, through `hijax.lift`."),
    "__bool__": _truth,
    "__array_priority__": 1000,
    "T": property(lambda self: self.transpose()),
    "mT": property(lambda self: lift(jnp.matrix_transpose)(self)),
}


def for_tracers(value_class: type, hidden: Container[str]) -> dict[str, Any]:
    """Attributes for a type that give its tracers the methods and operators of its values."""
    found: dict[str, Any] = {}
    for name in dir(value_class):
        attribute: Any = getattr(value_class, name, None)
        if name in hidden or attribute is getattr(object, name, None):
            continue
        if name.strip("_") in (*OPERATORS, "len", "iter") and name.startswith("__"):
            found[name[1:-2]] = staticmethod(attribute)
        elif attribute is EVERY_VALUE["__jax_array__"]:
            found[name] = property(_jax_array_of_tracers)
        elif name == "__jax_array__":
            found[name] = values.aval_method(attribute)
        elif name.startswith("_"):
            continue
        elif isinstance(attribute, property):
            found[name] = values.aval_property(attribute.fget)
        elif callable(attribute) and not isinstance(attribute, type):
            found[name] = values.aval_method(attribute)
    return found
