"""`explain`: what `lift` would do with each hi value."""

import inspect
from collections.abc import Callable
from typing import Any

from hijax import _tables
from hijax._adapter import tracing
from hijax._lift import report, stateful
from hijax._lift.lift import lift
from hijax._lift.report import Step


class Explanation(list[Step]):
    """The steps that `explain` found, in order. It prints as a table."""

    def __str__(self) -> str:
        built = [step.nbytes for step in self if not step.fused]
        total = f"{len(self) - len(built)} fused, {len(built)} materialized ({sum(built):,} bytes)"
        if not self:
            return f"{total}: no hi value meets an operation here."
        rows = [["", "operation", "argument", "value", "dense bytes", "source", "why"]]
        for s in self:
            status, size = "fused" if s.fused else "materialized", f"{s.nbytes:,}"
            rows.append([status, s.operation, s.path, str(s.type), size, s.source, s.reason])
        return "\n".join([*_tables.table(rows), total])

    def __repr__(self) -> str:
        return f"<Explanation of {len(self)} steps>"


def explain(f: Callable[..., object], *args: Any, **kwargs: Any) -> Explanation:
    """Print which operations of `lift(f)` are fused and which materialize, and return them.

    Nothing is computed, and a model's state does not change.
    """
    steps = Explanation()

    def run() -> list[Any]:
        owner, function = (f.__self__, f.__func__) if inspect.ismethod(f) else (f, None)
        owner, copied, named = stateful.copy((owner, args, kwargs))
        with report.changed(steps=steps):
            lift(owner if function is None else function.__get__(owner))(*copied, **named)
        return []

    tracing.trace(run, ())
    print(steps)
    return steps
