"""One equation that meets a lazy array, and the attempts to replace it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hijax import operations
from hijax._errors import MaterializationError
from hijax._jax import lowering, records, tracing, values
from hijax._jax.equations import Equation
from hijax._lift import deferred, lazy, misses, registry, report, stacks
from hijax._lift.lazy import Lazy, Origin
from hijax._types import materialize
from hijax.operations import Operation
from hijax.typing import Tree, Type, Value

PRODUCTS = (
    operations.Dot,
    operations.MatMul,
    operations.TransposedMatMul,
    operations.RaggedDot,
    operations.Convolution,
)


# The operations that put entries of several operands side by side, and which operands those are.
_JOINED: dict[type, slice] = {
    operations.Where: slice(1, None),
    operations.Concatenate: slice(None),
    operations.Stack: slice(None),
    operations.UpdateSlice: slice(2),
    operations.Scatter: slice(2),
}
_TAKE_BLOCKS = operations.Concatenate | operations.UpdateSlice | operations.Function


class Site:
    """Asks for rules on behalf of an equation, and remembers what to report."""

    def __init__(self, equation: Equation) -> None:
        self.equation = equation
        self._fused: tuple[Lazy, str] | None = None
        self._declined: list[tuple[Operation, list[Type]]] = []
        self.obstacle: str | None = None

    @property
    def changes_nothing(self) -> bool:
        """For a cast, reshape, slice or broadcast: whether its result is just its operand."""
        return lowering.same_type(self.equation.in_types[0], self.equation.out_types[0])

    def attempt(self, operation: Operation, *operands: Value, is_rows: bool = False) -> Tree:
        """The result of `operation`, with lazy arrays for hi values, or None if no rule takes it.

        With `is_rows`, an array may come back without a report.
        """
        if not may_fuse(operation, operands):
            return None
        if isinstance(operation, operations.UpdateSlice | operations.Scatter):
            # A type may round a write, or refuse it. Neither suits an array that was asked for.
            origin = getattr(operands[0], "origin", None)
            if origin is not None and (origin.is_asked or origin.is_rows):
                return None
        if (result := self._with_sparse_constants(operation, operands)) is not None:
            return result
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
        earlier = len(report.settings().steps or ())
        with self._watching(lazies):
            answer = registry.apply(operation, plain)
        if answer is None:
            self._declined.append((operation, [x.type for x in lazies]))
            return self._with_promotion(operation, plain, lazies[0])
        first, results = lazies[0], jax.tree.leaves(answer.result)
        is_copy = operation._keeps_entries and not is_rows and any(map(_holds_numbers, results))
        if is_copy and first.type.is_implicit and not all(x.origin.is_rows for x in lazies):
            reason = f"{answer.rule} gave an array"
            report.materialized(self.equation, first.type, first.origin.path, reason, answer.rule)
        elif reason := _why_dense(operation, plain, earlier):
            weight = max(lazies, key=lambda x: x.type.size)
            report.materialized(self.equation, weight.type, weight.origin.path, reason, answer.rule)
        elif self._fused is None:
            self._fused = first, answer.rule
        is_asked = any(x.origin.is_asked for x in lazies)
        origin = Origin(first.origin.path, is_asked, all(x.origin.is_rows for x in lazies))
        result = jax.tree.map(lambda x: Lazy(x, origin) if lowering.is_hi(x) else x, answer.result)
        stacks.trace_back(operation, settled, result)
        return result

    def _with_sparse_constants(self, operation: Operation, operands: Sequence[Value]) -> Tree:
        """Try a join, a write or a function with `jnp.eye` and `jnp.zeros` in a sparse type's form."""
        like = next((x for x in operands if skips_zeros(x)), None)
        if like is None or not isinstance(operation, _TAKE_BLOCKS):
            return None
        taken = [self.as_sparse(x, like) for x in operands]
        is_changed = any(new is not old for new, old in zip(taken, operands))
        return self.attempt(operation, *taken) if is_changed else None

    def as_sparse(self, x: Value, like: Lazy, shape: Sequence[int] | None = None) -> Value:
        """A matrix that is mostly zeros in the type of `like`, and anything else as it is."""
        if not deferred.is_mostly_zeros(x):
            return x
        (out,) = x.equation.out_types
        if len(shape := tuple(shape or out.shape)) != 2:
            return x
        if x.joined is not None:
            blocks = (self.as_sparse(block, like) for block in x.operands)
            found = self.attempt(operations.Concatenate(x.joined), *blocks)
            return x if found is None else found
        entries = x.diagonal() if x.diagonal else jnp.zeros(0, out.dtype)
        return Lazy(like.type.from_diagonal(entries, shape), like.origin)

    def _with_promotion(self, operation: Operation, operands: list[Value], like: Lazy) -> Tree:
        """Try a select or a join again, with its plain arrays taken into the type of `like`."""
        places = range(len(operands))[_JOINED.get(type(operation), slice(0))]
        plain = [n for n in places if not lowering.is_hi(operands[n])]
        if not plain or len(plain) == len(places) or not registry.can_promote(like.type):
            return None
        model = next(operands[n] for n in places if n not in plain)
        for n in plain:
            is_small = isinstance(operation, operations.Where)  # Only a select broadcasts.
            array = jnp.broadcast_to(operands[n], model.shape) if is_small else operands[n]
            if (promoted := registry.promote(array, model)) is None:
                return None
            operands[n] = promoted
        wrap = lambda x: Lazy(x, like.origin) if lowering.is_hi(x) else x
        return self.attempt(operation, *map(wrap, operands))

    def as_primitive(self, operands: Sequence[Value]) -> Sequence[Value] | None:
        """The last resort, for an equation that no rule has been asked about yet."""
        record = records.as_primitive(self.equation)
        found = None if self._declined else self.attempt(record, *operands)
        return found if found is None or isinstance(found, list) else [found]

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
        titles = dict.fromkeys(_title(operation) for operation, _ in self._declined)
        reason = f"no rule takes {' or '.join(titles) or 'this'} here"
        try:
            return lazy.force(x, self.equation, self.obstacle or reason)
        except MaterializationError as error:
            if asked := dict.fromkeys(
                rule.name
                for operation, types in self._declined
                for rule in registry.rules_for(types)
                if rule.takes(operation)
            ):
                error.add_note(
                    f"It was declined by {' and '.join(asked)}. A rule declines when it returns "
                    "NotImplemented, or None as one without `return` does."
                )
            raise

    def report_success(self) -> None:
        if self._fused is not None:
            operand, rule = self._fused
            report.fused(self.equation, operand.type, operand.origin.path, rule)


@functools.singledispatch
def rewrite(reading: object, site: Site, *operands: Value) -> Tree:
    """The equation's result or results, lazy or not, or None if no rule takes it.

    `reading` is what the adapter's table says of the equation. A record is offered to the rules as
    it is, unless a file in `rules` has registered better forms for its class.
    """
    return site.attempt(reading, *operands) if isinstance(reading, Operation) else None


def skips_zeros(x: Value) -> bool:
    """Whether `x` is of a type that leaves zeros unstored, which it says by having `from_diagonal`."""
    return isinstance(x, Lazy) and hasattr(type(x.type), "from_diagonal")


def may_fuse(operation: Operation, operands: Sequence[Any]) -> bool:
    """In code that may be transposed, a tangent must not become part of a hi value."""
    if not report.settings().is_linear or isinstance(operation, PRODUCTS):
        return True
    arrays = [deferred.plain(x) for x in operands if not isinstance(x, Lazy)]
    return not any(lowering.is_inexact(values.typeof(x)) for x in arrays)


def _why_dense(operation: Operation, operands: Sequence[Value], earlier: int) -> str:
    """Why a product that a rule has taken builds a dense array on this accelerator all the same."""
    now = report.settings()
    is_asked = now.strict or now.steps is not None
    if not is_asked or not isinstance(operation, (*PRODUCTS, operations.TakenDot)):
        return ""
    # A `lift` inside the rule may have said so already.
    if misses.platform() == "cpu" or not all(step.fused for step in (now.steps or [])[earlier:]):
        return ""
    with report.under(report.Settings()):
        again = tracing.trace(lambda: jax.tree.leaves(registry.apply(operation, operands))[:1], ())
    reason = misses.why_dense(again)
    return f"on {misses.platform()}, {reason}" if reason else ""


def _holds_numbers(result: Value) -> bool:
    return not lowering.is_hi(result) and values.typeof(result).dtype != bool


def _title(operation: Operation) -> str:
    if isinstance(operation, operations.Function):
        return getattr(operation.function, "__name__", "the function")
    name = None if isinstance(operation, operations.Where) else getattr(operation, "name", None)
    return type(operation).__name__ + (f"({name!r})" if name else "")
