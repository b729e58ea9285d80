"""Finding the rule that applies an operation to hi operands, and checking what it returns."""

import dataclasses
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from hijax import operations
from hijax._jax import lowering, matching, tracing, values
from hijax._jax.equations import Equation
from hijax._jax.values import Tree, Type, Value
from hijax._lift import batch_axes, report
from hijax._plugins import manager
from hijax._primitives import checks
from hijax._primitives.inspection import can_transpose
from hijax.operations import Operation

BY_CORE = "core"
Target = type[Operation] | Callable[..., Tree]


@dataclasses.dataclass(eq=False)
class Rule:
    """One target of one `@overload`. `run(operation, *operands)` returns None to decline.

    Attributes:
        signature: For a function, what its calls look like, once it has been traced.
    """

    target: Target
    run: Callable[..., Tree]
    name: str
    signature: object = None

    @property
    def is_for_record(self) -> bool:
        return isinstance(self.target, type) and issubclass(self.target, Operation)

    def takes(self, operation: Operation) -> bool:
        if isinstance(operation, operations.Function):
            return operation.function is self.target
        return self.is_for_record and isinstance(operation, self.target)  # type: ignore[arg-type]


def register(type_class: Any, rule: Rule) -> None:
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
        if (result := function(*operands)) is not None:
            return Answer(_checked(name, operation, types, result), name)
    return None


def accepts(operation: Operation, types: Sequence[Type]) -> bool:
    def probe(*operands: Value) -> tuple[()] | None:
        with report.under(report.Settings(is_linear=report.settings().is_linear)):
            return None if apply(operation, operands) is None else ()

    return tracing.stage(probe, *types).out_types is not None


def _offers(operation: Operation, types: tuple[Type, ...]) -> Iterator[tuple[str, Any]]:
    first = next(type(ty) for ty in types if ty.is_high)
    before, after = manager.hooks_around("hijax_overload", first)
    yield from _from_hooks(operation, types, before)
    for rule in rules_for(types):
        if rule.takes(operation):
            yield rule.name, lambda *operands, run=rule.run: run(operation, *operands)
    yield from _from_hooks(operation, types, after)


class _Unheard(Operation):
    """A record that no hook can know."""


def _from_hooks(
    operation: Operation, types: tuple[Type, ...], hooks: Sequence[manager.Hook]
) -> Iterator[Any]:
    if isinstance(operation, operations.Function):
        return
    for plugin, hook in hooks:
        if not operation._is_basic and _takes_anything(hook, types):
            continue
        if (function := hook(operation=operation, operand_types=types)) is not None:
            yield f"plugin {plugin}", function


def _takes_anything(hook: Callable[..., object], types: tuple[Type, ...]) -> bool:
    """Whether a hook assumes that there are only the first eight records, as 0.1.0 let it."""
    try:
        return hook(operation=_Unheard(), operand_types=types) is not None
    except Exception:
        return True


def _checked(name: str, operation: Operation, types: tuple[Type, ...], result: Tree) -> Tree:
    expected = lowering.result_type(operation, types)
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


def functions_called(equation: Equation, types: Sequence[Type]) -> Iterator[tuple[Any, list[int]]]:
    """The functions with a rule for these types that `equation` is a call of, each with the
    positions of the equation's results among the function's."""
    seen = []
    for rule in rules_for(types):
        is_other = rule.signature not in (None, matching.signature(equation))
        if rule.is_for_record or is_other or rule.target in seen:
            continue
        seen.append(rule.target)
        call = matching.traced(rule.target, tuple(equation.in_types))
        if call is not None and call.equation is not None:
            rule.signature = matching.signature(call.equation)
            if (positions := matching.results_of_call(equation, call)) is not None:
                yield operations.Function(rule.target), positions
        elif call is not None and rule.signature is None:
            _warn_of_no_call(rule, equation.in_types)


def _warn_of_no_call(rule: Rule, types: Sequence[Type]) -> None:
    # With operands of mixed types, the extra steps may be only casts and broadcasts.
    if len({(ty.shape, ty.dtype) for ty in types}) == 1 and lowering.is_inexact(types[0]):
        warnings.warn(
            f"lift cannot see calls of {getattr(rule.target, '__name__', rule.target)}, so {rule.name} "
            "will not run. The function must be one operation, or be decorated with jax.jit.",
            stacklevel=1,
        )
