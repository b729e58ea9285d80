"""The operators and methods that make a hi value, and its tracers, behave like an array."""

import dataclasses
import operator
from collections.abc import Callable, Container
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from hijax._errors import MaterializationError, refuse_jacobian
from hijax._jax import values
from hijax._jax.lowering import is_hi
from hijax._jax.values import Value
from hijax._lift.lift import keeping_types, lift
from hijax._trees.arrays import nbytes
from hijax._types.materialize import materialize_value
from hijax._types.permute import transpose as permute

BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]
UNARY = ["neg", "pos", "abs"]
OPERATORS = [*BINARY, *(f"r{name}" for name in BINARY), *COMPARISONS, *UNARY, "getitem"]
_UPDATES = ["get", "set", "add", "subtract", "multiply", "divide", "power", "min", "max", "apply"]
_METHODS = [
    *("astype", "reshape", "squeeze", "swapaxes", "take", "ravel", "flatten", "repeat", "dot"),
    *("sum", "mean", "max", "min", "var", "std", "prod", "ptp", "all", "any", "argmax", "argmin"),
    *("cumsum", "cumprod", "clip", "round", "conj", "sort", "argsort", "diagonal", "trace"),
]


def _binary(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    function = getattr(operator, name)

    def method(self: Value, other: object) -> Value:
        if is_hi(other):
            if name in ("eq", "ne") and not isinstance(self, values.Tracer):
                return NotImplemented  # Caches compare the hi values that they hold as keys.
        elif not isinstance(other, jax.Array | np.ndarray | np.generic | int | float | complex):
            return NotImplemented
        return lift(function)(other, self) if reflected else lift(function)(self, other)

    return method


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


def _to_numpy(self: Value, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
    if copy is False:
        raise ValueError(f"A {type(self).__name__} cannot become an array without a copy.")
    return np.asarray(materialize_value(self), dtype)


def _no_truth(self: Value) -> bool:
    return bool(materialize_value(self))


def _refuse_conversion(self: Value, *args: object, **kwargs: object) -> NoReturn:
    raise MaterializationError(
        f"The type {values.typeof(self)} is implicit=False, so it does not become an array unasked. "
        "Run this code under hijax.lift, or call hijax.materialize."
    )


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
            return keeping_types(call)(self.value, args)

        return update


def _block_until_ready(self: Value) -> Value:
    """Wait for every component to be computed."""
    jax.block_until_ready(values.typeof(self).lower_val(self))
    return self


def _of_type(name: str) -> property:
    return property(lambda self: getattr(values.typeof(self), name), doc=f"The value's {name}.")


EVERY_VALUE: dict[str, Any] = {
    **{name: _of_type(name) for name in ("shape", "ndim", "size", "dtype")},
    "nbytes": property(nbytes, doc="The bytes that the value's components take up."),
    "__repr__": lambda self: f"{type(self).__name__}({values.typeof(self)})",
    "block_until_ready": _block_until_ready,
    "transpose": transpose,
    "_split": refuse_jacobian,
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
    "__array_priority__": 1000,
    "T": property(lambda self: self.transpose()),
    "mT": property(lambda self: lift(jnp.matrix_transpose)(self)),
}


IMPLICIT = {"__bool__": _no_truth, "__jax_array__": materialize_value, "__array__": _to_numpy}
# Without `__jax_array__`, an array on the left of an operator leaves it to the hi value.
EXPLICIT = {"__bool__": _refuse_conversion, "__array__": _refuse_conversion}


def for_tracers(value_class: type, hidden: Container[str]) -> dict[str, Any]:
    """Attributes for a type that give its tracers the methods and operators of its values."""
    found: dict[str, Any] = {}
    for name in dir(value_class):
        attribute: Any = getattr(value_class, name, None)
        if name in hidden or attribute is getattr(object, name, None):
            continue
        if name.strip("_") in (*OPERATORS, "len", "iter") and name.startswith("__"):
            found[name[1:-2]] = staticmethod(attribute)
        elif name.startswith("_") and name != "__jax_array__":
            continue
        elif isinstance(attribute, property):
            found[name] = values.aval_property(attribute.fget)
        elif callable(attribute) and not isinstance(attribute, type):
            found[name] = values.aval_method(attribute)
    return found
