"""Finding the rule that applies an operation to hi operands, and checking what it returns."""

import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

import jax

from hijax import operations
from hijax._jax import lowering, tracing, values
from hijax._lift import batch_axes, report
from hijax._plugins import manager
from hijax._primitives import checks
from hijax._primitives.inspection import can_transpose
from hijax._types.base import HiType
from hijax.operations import Operation
from hijax.typing import Tree, Type, Value

BY_CORE = "core"
Target = type[Operation] | Callable[..., Tree]


@dataclasses.dataclass(eq=False)
class Rule:
    """One target of one `@overload`. `run(operation, *operands)` returns None to decline.

    Attributes:
        options: For a function, the options that the rule has parameters for.
        signature: For a function that is one equation, what that looks like, once it is known.
    """

    target: Target
    run: Callable[..., Tree]
    name: str
    options: Container[str] = ()
    signature: object = None

    @property
    def is_for_function(self) -> bool:
        return not (isinstance(self.target, type) and issubclass(self.target, Operation))

    def takes(self, operation: Operation) -> bool:
        if not isinstance(operation, operations.Function):
            return not self.is_for_function and isinstance(operation, self.target)  # type: ignore[arg-type]
        given = *dict(operation.options), *operation.keywords
        return operation.function is self.target and all(name in self.options for name in given)


def register(type_class: type[HiType], rule: Rule) -> None:
    type_class._overloads = (rule, *vars(type_class).get("_overloads", ()))


def rules_for(types: Sequence[Type]) -> list[Rule]:
    """The rules of the classes of these types, each class's latest first."""
    manager.is_implemented("hijax_overload")  # A plugin may have rules for another's type.
    classes = dict.fromkeys(cls for ty in types if ty.is_high for cls in type(ty).__mro__)
    return [rule for cls in classes for rule in vars(cls).get("_overloads", ())]


class Answer(NamedTuple):
    """A result, or a list of them, and the rule that gave it."""

    result: Tree
    rule: str


def apply(operation: Operation, operands: Sequence[Value]) -> Answer | None:
    """Run the first rule that takes `operation` on these operands."""
    types = tuple(map(values.typeof, operands))
    if generic := batch_axes.find(operation, types):
        return Answer(generic(*operands), BY_CORE)
    for ty in filter(lowering.is_hi_type, types):
        ty.check_is_array()
    for name, function in _offers(operation, types):
        if report.settings().is_linear and not can_transpose(function, *operands):
            continue
        try:
            result = function(*operands)
        except RecursionError as error:
            _name_the_cycle(error, name, operation)
            raise
        if result is not None:
            return Answer(_checked(name, operation, types, result), name)
    return None


def _name_the_cycle(error: RecursionError, name: str, operation: Operation) -> None:
    """A rule may rightly be entered twice at the same types, so a cycle shows only in the end."""
    passed = vars(error).setdefault("rules_passed", [])
    passed.append(name)
    if passed.count(name) == 2:
        error.args = (
            f"For {type(operation).__name__}, {name} calls itself without end: an operator or a "
            "lifted function that it applies to a hi value leads back to it. Compute from the "
            "value's fields, or from hijax.materialize of it.",
        )


def accepts(operation: Operation, types: Sequence[Type]) -> bool:
    def probe(*operands: Value) -> tuple[()] | None:
        with report.under(report.Settings(is_linear=report.settings().is_linear)):
            return None if apply(operation, operands) is None else ()

    return tracing.stage(probe, *types).out_types is not None


def _offers(
    operation: Operation, types: tuple[Type, ...]
) -> Iterator[tuple[str, Callable[..., Tree]]]:
    """Plugins' hooks come first, since a hook is the way to improve on another package's rule."""
    if not isinstance(operation, operations.Function):
        asked = manager.answers("hijax_overload", operation=operation, operand_types=types)
        yield from ((f"plugin {plugin}", function) for plugin, function in asked)
    for rule in rules_for(types):
        if rule.takes(operation):
            yield rule.name, functools.partial(rule.run, operation)


@dataclasses.dataclass(frozen=True)
class Promote(Operation):
    """A plain array as a value of the second operand's type. Only `promote` is asked about it."""

    def __call__(self, array: jax.Array, like: Value) -> jax.Array:
        return array


def can_promote(ty: Type) -> bool:
    return hasattr(type(ty), "_promote")


def promote(array: jax.Array, like: Value) -> Value | None:
    """`array` as a value of the class of `like`, or None if the class declines."""
    types = values.typeof(array), values.typeof(like)
    if (result := type(types[1])._promote(Promote(), array, like)) is None:
        return None
    if type(values.typeof(result)) is not type(types[1]):
        raise TypeError(
            f"The `promote` of {types[1]} returned a {values.typeof(result).str_short()}. It must "
            "return a value of its own class, or NotImplemented."
        )
    return _checked("its `promote`", Promote(), types, result)


def _checked(name: str, operation: Operation, types: tuple[Type, ...], result: Tree) -> Tree:
    expected = operation.result_type(*types)
    wanted, found = jax.tree.leaves(expected), jax.tree.leaves(result)
    fitted = [x if lowering.is_hi(x) else checks.fit(x, ty) for x, ty in zip(found, wanted)]
    actual = [checks.typeof(f"A result of {name}", x) for x in (*fitted, *found[len(wanted) :])]
    dense = [lowering.dense_type(ty) if lowering.stands_for_array(ty) else ty for ty in actual]
    if len(dense) != len(wanted) or not all(map(lowering.same_type, wanted, dense)):
        shown = lambda avals: ", ".join(aval.str_short() for aval in avals)
        raise TypeError(
            f"The overload of {operation} for {list(types)} from {name} returned {shown(actual)}, "
            f"but the operation on arrays gives {shown(wanted)}."
        )
    return fitted[0] if isinstance(expected, values.ShapedArray) else fitted
