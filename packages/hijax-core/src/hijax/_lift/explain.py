"""`explain`: what `lift` would do with each hi value."""

import collections
import inspect
from collections.abc import Callable, Sequence

from hijax import _tables
from hijax._jax import tracing
from hijax._jax.lowering import is_hi
from hijax._lift import misses, report, stateful
from hijax._lift.lift import lift
from hijax._lift.misses import Miss
from hijax._lift.report import Step
from hijax._trees import graph as _graphs
from hijax.typing import Value


class Explanation(list[Step]):
    """The steps that `explain` found, in order. It prints as a table.

    Attributes:
        misses: The primitives that run without their kernel. Each has its name as `primitive`, the
            `types` of its operands, a `source` line and a `reason`.
    """

    misses: Sequence[Miss] = ()
    _was_given_hi_value = True

    def __str__(self) -> str:
        if not self.misses:
            return self._steps()
        rows = [["no kernel for", "operands", "source", "times", "why"]]
        for miss, times in collections.Counter(self.misses).items():
            operands = ", ".join(ty.str_short(short_dtypes=True) for ty in miss.types)
            rows.append([miss.primitive, operands, miss.source, str(times), miss.reason])
        return "\n".join([self._steps(), "", *_tables.format_table(rows)])

    def _steps(self) -> str:
        built = [step.nbytes for step in self if not step.fused]
        total = f"{len(self) - len(built)} fused, {len(built)} materialized ({sum(built):,} bytes)"
        if not self and not self._was_given_hi_value:
            return (
                f"{total}: there is no hi value among the arguments, so the function runs on plain "
                "arrays. Pass the converted parameters, not the original ones."
            )
        if not self:
            return f"{total}: no hi value meets an operation here."
        rows = [["", "operation", "argument", "value", "dense bytes", "source", "why"]]
        for s in self:
            status, size = "fused" if s.fused else "materialized", f"{s.nbytes:,}"
            rows.append([status, s.operation, s.path, str(s.type), size, s.source, s.reason])
        return "\n".join([*_tables.format_table(rows), total])

    def __repr__(self) -> str:
        return f"<Explanation of {len(self)} steps>"


def explain(f: Callable[..., object], *args: object, **kwargs: object) -> Explanation:
    """Print which operations of `lift(f)` are fused and which materialize, and return them.

    It also lists the products that miss their kernel, and why. Nothing is computed, and a
    model's state does not change.
    """
    print(found := explanation(f, *args, **kwargs))
    return found


def explanation(f: Callable[..., object], *args: object, **kwargs: object) -> Explanation:
    """What `explain` returns, with nothing printed."""
    model, function = (f.__self__, f.__func__) if inspect.ismethod(f) else (f, None)
    steps = Explanation()
    steps._was_given_hi_value = any(map(is_hi, _graphs.leaves((model, args, kwargs))))

    def run() -> list[Value]:
        owner, copied, named = stateful.copy((model, args, kwargs))
        with report.changed(steps=steps):
            lift(owner if function is None else function.__get__(owner))(*copied, **named)
        return []

    steps.misses = misses.find(tracing.trace(run, ()))
    return steps
