"""`@overload`: a rule for `lift`, from a function."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from hijax import operations
from hijax._adapter import values
from hijax._adapter.values import Tree, Type, Value
from hijax._errors import UnreadableComponentError
from hijax._lift import overloads, report
from hijax._lift.overloads import Target
from hijax._lift.site import PRODUCTS
from hijax._protocol import lowering, scope
from hijax._short import auto_jvp
from hijax._short.primitive import Primitive, primitive
from hijax._types.base import HiType

F = TypeVar("F", bound=Callable[..., Any])


def overload(cls: type, target: Target | tuple[Target, ...]) -> Callable[[F], F]:
    """Make a function the rule for an operation on a type, under `lift` and in its operators.

    The rule is asked whenever any operand is of the type. It returns an array or a hi value, a
    sequence of them if there are several results, or `NotImplemented` to decline. It may read its
    operands' fields and call their constructor, as the body of a primitive may. A later rule is asked
    before an earlier one.

    Args:
        cls: A `@hitype` class, or a `HiType` subclass.
        target: A record class of `hijax.operations`, for a rule that takes the record and then the
            operands. A base class stands for its whole family. Or a function of arrays, such as
            `jnp.linalg.solve`, for a rule with the same arguments. It must be a single operation or
            a `jax.jit` function, with any other options bound as by `functools.partial`. Or a tuple
            of targets.
    """
    type_class = getattr(cls, "Type", cls)
    if not (isinstance(type_class, type) and issubclass(type_class, HiType)):
        raise TypeError(f"@hijax.overload takes a @hitype class or a HiType subclass, not {cls!r}.")
    targets = target if isinstance(target, tuple) else (target,)
    for one in targets:
        if isinstance(one, operations.Operation):
            raise TypeError(f"@hijax.overload takes the class {type(one).__name__}, and not {one}.")
        if not callable(one):
            raise TypeError(f"@hijax.overload takes a record class or a function, not {one!r}.")

    def register(function: F) -> F:
        name = getattr(function, "__name__", type(function).__name__)
        run = _Rule(function, name)
        for one in targets:
            title = f"the rule {getattr(function, '__module__', cls.__module__)}.{name}"
            overloads.register(type_class, overloads.Rule(one, run, title))
        return function

    return register


def overloads_of(ty: Type) -> list[Target]:
    """The record classes and functions that `@overload` has given a hi type rules for."""
    return list(dict.fromkeys(rule.target for rule in overloads.rules_for([ty])))


class _Declined(Exception):
    pass


class _Rule:
    """Runs an author's function so that it can read fields, and derivatives stay right."""

    def __init__(self, function: Callable[..., Tree], name: str) -> None:
        self._function, self._name = function, name

    def __call__(self, operation: operations.Operation, *operands: Value) -> Tree:
        try:
            return self._in_place(operation, operands)
        except _Declined:
            return None

    def _in_place(self, operation: operations.Operation, operands: tuple[Value, ...]) -> Tree:
        try:
            with scope.expanding(), report.changed(keeps_types=True):
                result = self._body(
                    *map(_readable_if_differentiable, operands), operation=operation
                )
                return jax.tree.map(lowering.as_one_value, result)
        except UnreadableComponentError:
            # No derivative reaches those fields, but the rule must have the dense operation's.
            wrapped = self._product if isinstance(operation, PRODUCTS) else self._primitive
            return wrapped(*operands, operation=operation)

    def _body(self, *operands: Value, operation: operations.Operation) -> Tree:
        record = () if isinstance(operation, operations.Function) else (operation,)
        result = self._function(*record, *operands)
        if result is None or result is NotImplemented:
            raise _Declined
        return result

    def _as_primitive(self, linear: tuple[int, ...]) -> Primitive:
        body = lambda *xs, operation: jax.tree.leaves(self._body(*xs, operation=operation))
        like = lambda *xs, operation: jax.tree.leaves(operation(*xs))
        return primitive(like=like, linear=linear, name=self._name)(body)

    _primitive = functools.cached_property(lambda self: self._as_primitive(()))
    _product = functools.cached_property(lambda self: self._as_primitive((0, 1)))


def _readable_if_differentiable(x: Value) -> Value:
    """A value that is its own tangent, as its class around the tracers of its fields."""
    ty = values.typeof(x)
    is_own = lowering.is_declared(ty) and lowering.tangent_kind(ty) == "fields"
    return auto_jvp.readable(x) if is_own else x
