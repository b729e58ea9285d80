"""`@hitype`: a type from a declaration of its components."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, Literal, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np

from hijax._define import operators
from hijax._define.rule_runner import RuleRunner
from hijax._errors import UnreadableComponentError
from hijax._jax import lowering, scope, tracing, values
from hijax._primitives import checks
from hijax._types import base, pack_unpack, tangents
from hijax._types.derived import Declaration, DerivedType
from hijax._types.layout import Pattern
from hijax._types.materialize import noticing
from hijax.typing import Value

T = TypeVar("T")


def component(axes: str | None = None) -> Any:
    """Declare a field of a `@hitype` class that holds an array, or a hi value that stands for one.

    Args:
        axes: Names for its axes, such as "... m r". A name that the value's axes also use is the
            same axis. Leave it out if the type's `describe` relates the axes instead.
    """
    return dataclasses.field(metadata={"hijax": None if axes is None else Pattern.parse(axes)})


@dataclass_transform(frozen_default=True, field_specifiers=(component,))
def hitype(
    axes: str | None = None,
    *,
    name: str | None = None,
    tangent: Literal["dense", "self"] = "dense",
    dtype: jax.typing.DTypeLike | None = None,
    type: type[DerivedType] = DerivedType,
    implicit: bool = True,
) -> Callable[[type[T]], type[T]]:
    """Make a class into a JAX value, and derive its type, which becomes its `Type` attribute.

    The class becomes a frozen dataclass. Fields made with `component` hold arrays, and the others
    are static and must be hashable. If it has a `materialize` method, its values stand for that
    array and gain an array's operators. Its own methods and operators work on tracers too.

    A classmethod `promote(cls, array, like)` lets `lift` take a plain array into the type, where the
    two meet in a select, a join, a branch or a loop's carry. `like` is a value of the class, of which
    only the type is meaningful. It is written like a rule, and may return `NotImplemented`.

    With `tangent="self"`, any integers that you put in a tangent are replaced by the value's own.
    The gradient of a value that the function never uses is zero throughout, integers included. Two
    operands of a rule hold the same object in an integer field if both got it from one value, so a
    test such as `a.rows is b.rows` works while the rule is traced.

    If the type has a tangent of another type and the class has no `apply_tangent` method, a tangent
    that stands for an array of the value's shape is taken for the tangent of the value's array.

    Args:
        axes: Names for the value's axes, such as "... m n". The "..." stands for batch axes, which
            `vmap` and `scan` need. A name in no component takes its size from a static field.
        name: What the type prints as. The default is the class's name.
        tangent: "dense" for an array of the value's shape, or "self" for a value of this class
            whose components are the tangents of the components, and whose integer components are
            the value's own. For any other type, override `to_tangent_aval` in `type`.
        dtype: The value's dtype. The default is the static field `dtype` if there is one, and
            otherwise the common dtype of the floating-point components. If there is none, it is
            that of `materialize`.
        type: A `DerivedType` subclass, to override parts of the type.
        implicit: False for a type whose bare array would be wrong, such as a quantity with a unit.
            Only `hijax.materialize` then gives the array, and an operation with no rule is an error.
    """
    if axes is not None and not isinstance(axes, str):
        raise TypeError('@hitype needs the value\'s axes, as in @hijax.hitype("... m n").')
    if tangent not in ("dense", "self"):
        raise ValueError(f'tangent must be "dense" or "self", not {tangent!r}.')
    pattern = None if axes is None else Pattern.parse(axes)

    def decorate(cls: Any) -> Any:
        has_init = "__init__" in vars(cls)
        cls = dataclasses.dataclass(frozen=True, eq=False, init=not has_init, repr=False)(cls)
        found = dataclasses.fields(cls)
        components = {f.name: f.metadata["hijax"] for f in found if "hijax" in f.metadata}
        static = tuple(f.name for f in found if f.name not in components)
        declaration = Declaration(
            cls, name or cls.__name__, pattern, components, static, tangent == "dense", dtype
        )
        _check(declaration, type)
        _complete_value_class(declaration)
        cls.Type = _complete_type(declaration, type)
        cls.Type.is_implicit &= implicit
        if hasattr(cls, "promote"):
            promote = lambda _, array, like: cls.promote(array, like)
            cls.Type._promote = RuleRunner(cls.Type, promote, "promote")
        base.claim(cls, cls.__module__, functools.partial(_typeof, declaration))
        return cls

    return decorate


def _check(declared: Declaration, type_class: type) -> None:
    owner = declared.value_class.__name__
    if not declared.components:
        raise TypeError(
            f'{owner} has no components. Declare one, as in `x = hijax.component("n")`.'
        )
    if clash := {"format", "sharding", "aval"} & {*declared.static, *declared.components}:
        raise TypeError(
            f"JAX gives `.{clash.pop()}` a meaning of its own. Rename that field of {owner}."
        )
    if not issubclass(type_class, DerivedType) or "_declaration" in vars(type_class):
        raise TypeError(f"The `type` of {owner} must be a DerivedType subclass of its own.")
    if type_class.describe is not DerivedType.describe:
        return
    patterns: list[Any] = [declared.axes, *declared.components.values()]
    if None in patterns:
        raise TypeError(f"Give the axes of {owner} and of each component, or override `describe`.")
    if len({pattern.batched for pattern in patterns}) > 1:
        raise TypeError(f'Start the axes of {owner} and of every component with "...", or of none.')
    known = {name for pattern in patterns[1:] for name in pattern.names} | set(declared.static)
    if unknown := [name for name in patterns[0].names if name not in known]:
        raise TypeError(
            f"The axis {unknown[0]!r} of {owner} has no size. Use it in a component's axes, or add "
            f"a static field `{unknown[0]}: int`."
        )


def _typeof(declared: Declaration, value: Value) -> DerivedType:
    state = value.__dict__
    if (ty := state.get("_type")) is None:
        components = [values.contents_type(state[name]) for name in declared.components]
        ty = value.Type.of(*components, **{name: state[name] for name in declared.static})
        state["_type"] = ty = ty._marked("_is_gradient" in state)
    return ty


def _as_component(owner: str, name: str, x: Value) -> Value:
    if isinstance(x, np.ndarray | np.generic | list | tuple | bool | int | float | complex):
        x = jnp.asarray(x)
    if not isinstance(x, jax.Array | jax.ShapeDtypeStruct) and not lowering.is_hi(x):
        raise TypeError(f"{owner}.{name} must be an array, but got a {type(x).__name__}.")
    return x if isinstance(x, jax.ShapeDtypeStruct) else pack_unpack.strong(x)


def _complete_value_class(declared: Declaration) -> None:
    cls: Any = declared.value_class
    initialize = cls.__init__

    @functools.wraps(initialize)
    def __init__(self: Value, *args: object, **kwargs: object) -> None:
        initialize(self, *args, **kwargs)
        state = self.__dict__
        if scope.forbids_tracers():
            scope.check_no_tracers(cls, jax.tree.leaves([state[n] for n in declared.components]))
        with jax.ensure_compile_time_eval() if scope.forbids_tracers() else scope.expanding():
            for name in declared.components:
                state[name] = _as_component(cls.__name__, name, state[name])
        for name in declared.static:
            if not isinstance(x := state[name], Hashable) and isinstance(x, jax.Array | np.ndarray):
                raise TypeError(
                    f"{cls.__name__}.{name} is a static field, so it cannot hold an array. Declare "
                    f'it as a component, as in `{name}: jax.Array = hijax.component("... n")`.'
                )
            checks.check_hashable(cls.__name__, name, x)
        values.typeof(self)

    def __getstate__(self: Value) -> dict[str, Any]:
        names = (*declared.components, *declared.static, "_is_gradient")
        return {name: self.__dict__[name] for name in names if name in self.__dict__}

    cls.__init__ = __init__
    if cls.__new__ is object.__new__:
        cls.__new__ = staticmethod(_packing_in_rules(initialize))
    if hasattr(cls, "materialize") and not declared.dense_tangent:
        cls.materialize = _refusing_gradients(cls.materialize)
    extras = {"__getstate__": __getstate__, **operators.EVERY_VALUE}
    if hasattr(cls, "materialize"):
        cls.materialize = noticing(cls.materialize)
        extras |= operators.ARRAY_LIKE
    taken = {name for ancestor in cls.__mro__[:-1] for name in vars(ancestor)}
    for name, attribute in extras.items():
        if name not in taken and name not in (*declared.components, *declared.static):
            setattr(cls, name, attribute)


def _packing_in_rules(initialize: Callable[..., None]) -> Callable[..., Value]:
    """A `__new__` that gives a primitive's rule one tracer, which JAX can follow wherever it goes."""

    @functools.wraps(initialize)  # `inspect` takes the class's signature from here.
    def __new__(cls: type, /, *args: object, **kwargs: object) -> Value:
        packs = scope.is_in_rule() and tracing.keeps_hi_values()
        if not (packs and any(map(tracing.is_hi_level_tracer, jax.tree.leaves((args, kwargs))))):
            return object.__new__(cls)
        with scope.expanding():
            return lowering.as_one_value(cls(*args, **kwargs))

    return __new__


def _refusing_gradients(materialize: Callable[..., T]) -> Callable[..., T]:
    @functools.wraps(materialize)
    def checked(self: object, *args: object, **kwargs: object) -> T:
        if "_is_gradient" in vars(self):
            values.typeof(self).check_is_array()
        return materialize(self, *args, **kwargs)

    return checked


class _TracerHasNoMethod(UnreadableComponentError, TypeError):
    pass


def _materialize(self: DerivedType, value: Value = None) -> jax.Array:
    if value is None:  # A tracer answers `x.materialize` with this method of its type.
        raise _TracerHasNoMethod(
            f"A traced {self} has no `materialize()`. Use `hijax.materialize(x)`."
        )
    return value.materialize()


def _vspace_zero(self: DerivedType) -> Value:
    zeros = [values.instantiate_zeros(values.Zero(aval)) for aval in self.components]
    return pack_unpack.repack(self, zeros)


def _vspace_add(self: DerivedType, x: Value, y: Value) -> Value:
    def add(a: Value, b: Value) -> Value:
        if lowering.is_integer(aval := values.typeof(a)):
            return tangents.Union(aval)(a, b)
        return a if lowering.is_float0(aval) else values.add_tangents(a, b)

    return pack_unpack.repack(self, list(map(add, pack_unpack.unpack(x), pack_unpack.unpack(y))))


def _complete_type(declared: Declaration, type_class: type[DerivedType]) -> type[DerivedType]:
    cls = declared.value_class
    if type_class is DerivedType:
        names = {"__module__": cls.__module__, "__qualname__": f"{cls.__qualname__}.Type"}
        type_class = type(f"{cls.__name__}Type", (DerivedType,), names)
    type_class._declaration = declared
    derived: dict[str, Any] = {}
    if hasattr(cls, "materialize"):
        derived["materialize"] = _materialize
    if not declared.dense_tangent or type_class.to_tangent_aval is not DerivedType.to_tangent_aval:
        derived |= {"vspace_zero": _vspace_zero, "vspace_add": _vspace_add}
    for name, method in derived.items():
        if getattr(type_class, name) is getattr(base.HiType, name):
            setattr(type_class, name, method)
    hidden = {*dir(type_class), *DerivedType.__annotations__, *declared.static, "block_until_ready"}
    hidden -= {f"__{name}__" for name in operators.OPERATORS}
    for name, attribute in operators.for_tracers(cls, hidden).items():
        if not hasattr(type_class, name):
            setattr(type_class, name, attribute)
    return type_class
