"""`@overload`: a rule for `lift`, from a function."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from hijax import operations
from hijax._define.rule_runner import RuleRunner
from hijax._jax.values import Tree, Type, Value
from hijax._lift import registry
from hijax._lift.registry import Target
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
        title = f"the rule {getattr(function, '__module__', cls.__module__)}.{name}"
        if operations.MatMul in targets and operations.TransposedMatMul not in targets:
            run = RuleRunner(_transposed(_as_rule(function)), name)
            registry.register(type_class, registry.Rule(operations.TransposedMatMul, run, title))
        run = RuleRunner(_as_rule(function), name)
        for one in targets:
            registry.register(type_class, registry.Rule(one, run, title))
        return function

    return register


def overloads_of(ty: Type) -> list[Target]:
    """The record classes and functions that `@overload` has given a hi type rules for."""
    return list(dict.fromkeys(rule.target for rule in registry.rules_for([ty])))


def _as_rule(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, taking a record in any case and returning None to decline."""

    def rule(operation: operations.Operation, *operands: Value) -> Tree:
        if not isinstance(operation, operations.Function):
            result = function(operation, *operands)
        else:
            # A call may pass an option as an array, as `x.trace()` does its offset.
            result = function(*operands) if _takes(function, len(operands)) else None
        return None if result is NotImplemented else result

    return rule


def _transposed(rule: Callable[..., Tree]) -> Callable[..., Tree]:
    """The rule for `matrix.T @ columns` that follows from one for `matrix @ columns`."""

    def transposed(op: operations.TransposedMatMul, matrix: Value, columns: jax.Array) -> Tree:
        product = lambda x: rule(operations.MatMul(op.precision), matrix, x)
        like = jnp.zeros_like(columns, shape=(matrix.shape[1], columns.shape[1]))
        if not jnp.issubdtype(like.dtype, jnp.inexact) or jax.eval_shape(product, like) is None:
            return None
        try:
            return jax.linear_transpose(product, like)(columns)[0]
        except Exception:  # JAX has no one error for a function that is not linear.
            return None

    return transposed


def _takes(function: Callable[..., Tree], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True
