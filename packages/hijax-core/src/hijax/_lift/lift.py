"""Running code that was written for arrays on hi values."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import jax

from hijax._adapter import tracing, values
from hijax._lift import fusion, lazy, stateful
from hijax._lift.lazy import Lazy, Step
from hijax._protocol import lowering
from hijax._protocol.lowering import is_hi, stands_for_array


def lift(f: Callable[..., Any], *, strict: bool = False) -> Callable[..., Any]:
    """Let `f`, which was written for arrays, take hi values that stand for arrays.

    `f` is traced, as under `jax.jit`, with an array in place of each such value. Products,
    transpositions, casts, slices and lookups then run as the type's own operations, and anything
    else gets the materialized array. A result that is still one of the type's values, such as an
    argument passed through or transposed, comes back as a hi value.

    `f` may itself be a pytree that holds hi values, such as an Equinox or Flax NNX model. Leaves
    that are not arrays are passed as they are.

    Args:
        f: The function or model.
        strict: Raise `MaterializationError` where a dense array would be built.
    """
    if not callable(f):
        raise TypeError(f"hijax.lift takes a function or a callable model, but got {f!r}.")

    def lifted(*args: Any, **kwargs: Any) -> Any:
        owner, function = (f.__self__, f.__func__) if inspect.ismethod(f) else (f, None)

        def call(owner: Any, args: Any, kwargs: Any) -> Any:
            return owner(*args, **kwargs) if function is None else function(owner, *args, **kwargs)

        with lazy.watching(strict):
            return stateful.call_with_state(_call_lazily, call, (owner, args, kwargs))

    return functools.wraps(f, updated=())(lifted)


def _call_lazily(function: Callable[[Any], Any], argument: Any) -> Any:
    leaves, tree = jax.tree.flatten(argument)
    dense = [is_hi(leaf) and stands_for_array(values.typeof(leaf)) for leaf in leaves]
    inputs = [leaf for leaf, marked in zip(leaves, dense) if marked]
    left = []

    def flat(*arrays: Any) -> list[Any]:
        remaining = iter(arrays)
        result = function(
            tree.unflatten(next(remaining) if m else x for x, m in zip(leaves, dense))
        )
        outputs, out_tree = jax.tree.flatten(result)
        traced = [isinstance(out, values.Tracer) for out in outputs]
        left.append((out_tree, [None if t else out for out, t in zip(outputs, traced)], traced))
        return [out for out, marked in zip(outputs, traced) if marked]

    program = tracing.trace(flat, [lowering.dense_type(values.typeof(x)) for x in inputs])
    outputs = map(_hand_back, fusion.evaluate(program, [Lazy(x, returnable=True) for x in inputs]))
    out_tree, others, traced = left.pop()
    return out_tree.unflatten(next(outputs) if t else other for other, t in zip(others, traced))


def _hand_back(result: Any) -> Any:
    if isinstance(result, Lazy) and result.returnable and (settled := result.settled()) is not None:
        return settled.value if isinstance(settled, Lazy) else settled
    return lazy.force(result, None)


class Explanation(list[Step]):
    """The steps that `explain` found, in order. It prints as a table."""

    def __str__(self) -> str:
        rows: list[Sequence[str]] = [("", "operation", "value", "dense bytes", "source")]
        rows += [
            (
                "fused" if s.fused else "materialized",
                s.operation,
                str(s.type),
                f"{s.nbytes:,}",
                s.source,
            )
            for s in self
        ]
        widths = [max(len(row[column]) for row in rows) for column in range(5)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        built = [step.nbytes for step in self if not step.fused]
        total = f"{len(self) - len(built)} fused, {len(built)} materialized ({sum(built):,} bytes)"
        return "\n".join([*lines, total])

    def __repr__(self) -> str:
        return f"<Explanation of {len(self)} steps>"


def explain(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Print which operations of `lift(f)` are fused and which materialize, and return them.

    Nothing is computed, and a model's state does not change.
    """
    steps = Explanation()

    def run() -> list[Any]:
        owner, function = (f.__self__, f.__func__) if inspect.ismethod(f) else (f, None)
        owner, copied, named = stateful.copy((owner, args, kwargs))
        with lazy.watching(steps=steps):
            lift(owner if function is None else function.__get__(owner))(*copied, **named)
        return []

    tracing.trace(run, ())
    print(steps)
    return steps
