"""`@overload`: a rule for `lift`, from a function."""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from hijax import operations
from hijax._define.rule_runner import RuleRunner, run_traced
from hijax._jax import matching
from hijax._jax.values import ShapedArray
from hijax._lift import registry
from hijax._lift.registry import Target
from hijax._types.base import HiType
from hijax.typing import Tree, Type, Value

F = TypeVar("F", bound=Callable[..., Any])


def overload(
    cls: type, target: Target | tuple[Target, ...], *, traced: bool = False
) -> Callable[[F], F]:
    """Make a function the rule for an operation on a type, under `lift` and in its operators.

    The rule is asked whenever any operand is of the type. It returns an array or a hi value, a
    sequence of them if there are several results, or `NotImplemented` to decline. Its hi operands
    are instances of their classes, inside a transformation and outside it. It may read their fields
    and call the constructor. A later rule is asked before an earlier one.

    A function as the target may be a single operation, a `jax.jit` function as those of
    `jnp.linalg` are, or a named function of one array, such as `jax.nn.softmax`. It is recognised
    as a method and inside other `jit` functions too. A call under a `vmap` or `grad` that is inside
    `lift` has already been transformed, and may not be recognised. For a type with `implicit=False`
    that is an error, since the steps of `jnp.mean`, say, would not make a masked mean. If hijax can
    tell that a rule will never run, registering it gives a warning.

    A function such as `jax.nn.relu` has a custom derivative that was written for arrays. Unless the
    type has a rule for the whole function, `lift` runs its body by the type's rules and keeps that
    derivative. The result keeps its type if the type's tangent is an array, or if it has one field
    of floats with the value's own shape. For any other type the result is dense or, with
    `implicit=False`, keeps its type and cannot be differentiated.

    Args:
        cls: A `@hitype` class, or a `HiType` subclass.
        target: A record class of `hijax.operations`, for a rule that takes the record and then the
            operands. A base class stands for its whole family. Or a function of arrays, such as
            `jnp.linalg.solve` or `jnp.mean`, for a rule with the same arguments. The options `axis`,
            `keepdims`, `dtype`, `ddof`, `kth`, `q`, `where` and `weights` come as keywords, if the call
            gives them. Bind any other with `functools.partial`. Or a tuple of targets.
        traced: Give the rule tracers in place of instances. It then reads no field and calls the
            type's primitives, so derivatives come from their rules.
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

    for one in targets:
        if (reason := _why_unreachable(cls, one)) is not None:
            name = getattr(one, "__name__", repr(one))
            warnings.warn(
                f"A rule of {cls.__name__} for {name} will not run: {reason}.", stacklevel=2
            )

    def register(function: F) -> F:
        name = getattr(function, "__name__", type(function).__name__)
        title = f"the rule {getattr(function, '__module__', cls.__module__)}.{name}"
        for one in targets:
            if isinstance(one, type) and issubclass(one, operations.Operation):
                _check_room(function, one, _fewest_operands(one))
        parameters = matching.parameters(function)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        options = [*matching.STATIC_OPTIONS, *matching.ARRAY_OPTIONS] if takes_any else parameters

        def add(targets: Iterable[Target], rule: Callable[..., Tree]) -> None:
            run = (
                functools.partial(run_traced, rule)
                if traced
                else RuleRunner(type_class, rule, name)
            )
            for one in targets:
                registry.register(type_class, registry.Rule(one, run, title, options))

        if operations.MatMul in targets and operations.TransposedMatMul not in targets:
            add([operations.TransposedMatMul], _transposed(_as_rule(function)))
        add(targets, _as_rule(function))
        return function

    return register


def _why_unreachable(cls: type, target: Target) -> str | None:
    """What can be told without knowing the operands. JAX's jitted functions are always seen."""
    if hasattr(cls, "Type") and not hasattr(cls, "materialize"):
        return "its class has no `materialize`, so lift does not take its values for arrays"
    if isinstance(target, type):
        return None if issubclass(target, operations.Operation) else "a class is no operation"
    function = matching.unwrapped(target)
    module = getattr(function, "__module__", None) or type(function).__module__
    if module.partition(".")[0] in ("numpy", "scipy"):
        return "lift sees only JAX's functions. Use the one of that name in jax.numpy or jax.scipy"
    if matching.is_compiled(target):
        return None

    parameters = matching.parameters(target).values()
    count = sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    if (
        program := matching.traced(target, (ShapedArray((1, 3, 3), np.dtype("float32")),) * count)
    ) is None:
        return None
    if not program.jaxpr.eqns:
        return "it computes nothing, so it leaves no trace in a program"
    is_anonymous = getattr(function, "__name__", "") == "<lambda>"
    if len(program.jaxpr.eqns) > 1 and (count > 1 or is_anonymous):
        return (
            "it is several operations, which lift recognises only in a call of a named function of "
            "one array. Decorate the function that programs call with jax.jit"
        )
    return None


def overloads_of(ty: Type) -> dict[Target, tuple[str, ...]]:
    """The record classes and functions that `@overload` has given a hi type rules for.

    Each comes with the names of its rules, as the steps of `explain` give them.
    """
    found: dict[Target, tuple[str, ...]] = {}
    for rule in registry.rules_for([ty]):
        found[rule.target] = (*found.get(rule.target, ()), rule.name)
    return found


def _fewest_operands(record: type[operations.Operation]) -> int:
    call = inspect.getattr_static(record, "__call__", None)
    parameters = list(matching.parameters(call).values())[1:] if inspect.isfunction(call) else []
    return max(
        1, sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters)
    )


def _check_room(function: Callable[..., Tree], record: type, operands: int) -> None:
    """Refuse a rule that has too few parameters for a record and this many operands."""
    if not inspect.isfunction(function):
        return
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        signature.bind_partial(*range(1 + operands))
    except TypeError:
        raise TypeError(
            f"The rule {function.__name__}({', '.join(signature.parameters)}) has too few "
            f"parameters. A rule for {record.__name__} takes the record first, as in "
            f"`(op, *operands)`, and here {operands} operand{'s follow' if operands > 1 else ' follows'} it."
        ) from None


def _as_rule(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """`function`, taking a record in any case and returning None to decline."""

    def rule(operation: operations.Operation, *operands: Value) -> Tree:
        if not isinstance(operation, operations.Function):
            try:
                result = function(operation, *operands)
            except TypeError:
                _check_room(function, type(operation), len(operands))
                raise
        else:
            # A call may pass an option as an array, as `x.trace()` does its offset.
            args, kwargs = operation.arguments(*operands)
            result = function(*args, **kwargs) if _takes(function, args, kwargs) else None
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


def _takes(function: Callable[..., Tree], args: Iterable[Value], kwargs: dict[str, object]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
