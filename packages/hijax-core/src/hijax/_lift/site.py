"""One equation that meets a lazy array, and the attempts to replace it."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from hijax import operations
from hijax._errors import MaterializationError
from hijax._jax import lowering, values
from hijax._jax.equations import Equation
from hijax._jax.values import Tree, Type, Value
from hijax._lift import deferred, lazy, registry, report, stacks
from hijax._lift.lazy import Lazy, Origin, Returned
from hijax._types import materialize
from hijax.operations import Operation

PRODUCTS = (
    operations.Dot,
    operations.MatMul,
    operations.TransposedMatMul,
    operations.RaggedDot,
    operations.Convolution,
)


class Site:
    """Asks for rules on behalf of an equation, and remembers what to report."""

    def __init__(self, equation: Equation) -> None:
        self.equation = equation
        self._fused: tuple[Lazy, str] | None = None
        self._declined: list[str] = []
        self.obstacle: str | None = None

    def attempt(self, operation: Operation, *operands: Value, is_rows: bool = False) -> Tree:
        """The result of `operation`, with lazy arrays for hi values, or None if no rule takes it.

        With `is_rows`, an array may come back without a report.
        """
        if not may_fuse(operation, operands):
            return None
        settled = []
        for x in operands:
            settled.append(x.settled() if isinstance(x, Lazy) else deferred.plain(x))
            if settled[-1] is None:
                self.obstacle = x.obstacle
                return None
        lazies = [x for x in settled if isinstance(x, Lazy)]
        plain = [x.value if isinstance(x, Lazy) else x for x in settled]
        if not lazies:
            return operation(*plain)
        with self._watching(lazies):
            answer = registry.apply(operation, plain)
        if answer is None:
            self._declined.append(_title(operation))
            return None
        first, results = lazies[0], jax.tree.leaves(answer.result)
        is_copy = operation._keeps_entries and not is_rows and any(map(_holds_numbers, results))
        if is_copy and first.type.is_implicit and not all(x.origin.is_rows for x in lazies):
            reason = f"{answer.rule} gave an array"
            report.materialized(self.equation, first.type, first.origin.path, reason, answer.rule)
        elif self._fused is None:
            self._fused = first, answer.rule
        origin = Origin(
            min(x.origin.returned for x in lazies),
            first.origin.path,
            all(x.origin.is_rows for x in lazies),
        )
        result = jax.tree.map(lambda x: Lazy(x, origin) if lowering.is_hi(x) else x, answer.result)
        stacks.trace_back(operation, settled, result)
        only_moved = answer.rule == registry.BY_CORE and operation._is_basic
        return result if only_moved else made_by(operation, result)

    @contextlib.contextmanager
    def _watching(self, lazies: Sequence[Lazy]) -> Iterator[None]:
        """Report a rule that materializes an operand, and tell the line of one that raises."""
        path = lazies[0].origin.path

        unseen = {x.type for x in lazies if x.type.is_implicit}

        def notice(ty: Type) -> None:
            if ty in unseen:
                unseen.remove(ty)
                report.materialized(
                    self.equation, ty, path, "its rule asked for the array", "a rule"
                )

        try:
            with materialize.noticed_by(notice), report.changed(path=path):
                yield
        except MaterializationError:
            raise
        except (TypeError, ValueError) as error:
            if len(error.args) == 1 and isinstance(error.args[0], str):
                where = f"This is `{self.equation.name}` at {self.equation.source}."
                error.args = (f"{error.args[0]}\n{where}",)
            raise

    def force(self, x: Value) -> Value:
        """An operand as an array, because nothing took it."""
        if not isinstance(x, Lazy):
            return deferred.whole(x)
        reason = "no rule can take this operation"
        if self._declined:
            reason = f"no rule takes {' or '.join(dict.fromkeys(self._declined))} here"
        return lazy.force(x, self.equation, self.obstacle or reason)

    def report_success(self) -> None:
        if self._fused is not None:
            operand, rule = self._fused
            report.fused(self.equation, operand.type, operand.origin.path, rule)


def may_fuse(operation: Operation, operands: Sequence[Any]) -> bool:
    """In code that may be transposed, a tangent must not become part of a hi value."""
    if not report.settings().is_linear or isinstance(operation, PRODUCTS):
        return True
    arrays = [deferred.plain(x) for x in operands if not isinstance(x, Lazy)]
    return not any(lowering.is_inexact(values.typeof(x)) for x in arrays)


def made_by(operation: Operation, result: Tree) -> Tree:
    """Hold back the lazy results whose type has plain `lift` return an array for `operation`."""

    def visit(x: Value) -> Value:
        if isinstance(x, Lazy) and x.origin.returned and x.type.returns_array(operation):
            return x.noting(returned=Returned.IF_KEEPING_TYPES)
        return x

    return jax.tree.map(visit, result, is_leaf=lazy.is_lazy)


def _holds_numbers(result: Value) -> bool:
    return not lowering.is_hi(result) and values.typeof(result).dtype != bool


def _title(operation: Operation) -> str:
    if isinstance(operation, operations.Function):
        return getattr(operation.function, "__name__", "the function")
    name = None if isinstance(operation, operations.Where) else getattr(operation, "name", None)
    return type(operation).__name__ + (f"({name!r})" if name else "")
