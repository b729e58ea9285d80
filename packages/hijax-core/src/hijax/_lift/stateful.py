"""Keeping the changes that a lifted function makes to its arguments.

A lifted function runs on a copy of its arguments. Flax NNX objects change as they run, so each one
that did is returned from the trace and written back, and the others are left alone. Any other change
is an error, not a silent loss.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from hijax._jax import forwarding, values
from hijax._jax.lowering import is_hi
from hijax._trees import graph as _graphs
from hijax._trees.graph import ROOT, Builder, Graph, Link, Shell

T = TypeVar("T")
Shells = dict[int, Shell]


def copy(tree: object) -> Any:
    return Builder(Graph(tree).shells, {}).build()


def call_with_state(
    trace: Callable[[Callable[[Any], Any], Any], Any],
    function: Callable[..., T],
    args: Sequence[object],
) -> T:
    """`function(*args)`, run through `trace(g, x)`, which calls `g` on a rebuilt pytree `x`.

    `trace` must hand on the leaves that are not arrays as they are, in both directions.
    """
    graph = Graph(args)

    def pure(before: Shells) -> Shells:
        builder = Builder(before, {})
        copied = builder.build()
        copies = [builder.objects[index] for index in range(len(graph.objects))]
        result = function(*copied)
        _check_unchanged(before[ROOT], Graph(copied, copies).shells[ROOT])
        after, source = Graph(result, copies).shells, forwarding.tracer_sources()
        # Flax's transformations return all of a model's state, most of it just as it went in.
        for index in range(len(copies)):
            after[index].items[:] = map(source, after[index].items)
        return _changes(before, after)

    changes = _changes(graph.shells, trace(pure, graph.shells))
    changed = {n: node for n, node in enumerate(graph.objects) if n in changes}
    _check_optimizers(graph, changed, changes)
    builder = Builder(changes, dict(enumerate(graph.objects)))
    for index, node in changed.items():
        _write(node, builder.build(index))
    return builder.build()


def _changes(before: Shells, after: Shells) -> Shells:
    return {n: new for n, new in after.items() if n == ROOT or not _same(before.get(n), new)}


def _same(old: Shell | None, new: Shell) -> bool:
    return old is not None and _same_items(old, new) and old.structure == new.structure


def _same_items(old: Shell, new: Shell) -> bool:
    pairs = zip(old.items, new.items)
    return len(old.items) == len(new.items) and all(
        a is b or (type(a) is type(b) is Link and a == b) for a, b in pairs
    )


def _write(node: Any, source: Any) -> None:
    # Each branch starts with an assignment that Flax refuses if an outer trace owns the object.
    try:
        if _graphs.is_variable(node):
            node.set_raw_value(source.get_raw_value())
            node.update_from_state(source)
        else:
            sys.modules["flax.nnx"].Pytree.__setattr__(node, "_is_being_refilled", True)
            _graphs.refill(node, source)
    except sys.modules["flax.errors"].TraceContextError as error:
        error.add_note(
            "The lifted function changed a model that belongs outside the transformation around "
            "it. Pass the model as an argument of nnx.jit or nnx.grad, not of JAX's own function "
            "or in a closure. If it should not change, call its `eval()` first."
        )
        raise


def _check_unchanged(old: Shell, new: Shell) -> None:
    if old.structure.num_nodes != new.structure.num_nodes or not _same_items(old, new):
        raise TypeError(
            "The lifted function changed one of its arguments in place. It runs on a copy, so the "
            "change would be lost. Return the new value instead."
        )


def _check_optimizers(graph: Graph, changed: Mapping[int, object], changes: Shells) -> None:
    """Raise if an optimizer took a step, and left an array where a hi value was."""
    if (nnx := _graphs.loaded_nnx()) is None:
        return
    written = set(map(id, changed.values()))
    if not any(isinstance(x, nnx.Optimizer) and id(x.step) in written for x in graph.objects):
        return
    for index in (index for index, node in changed.items() if _graphs.is_variable(node)):
        for old, new in zip(graph.shells[index].items, changes[index].items):
            if is_hi(old) and not is_hi(new):
                raise TypeError(
                    f"An optimizer inside a lifted function would replace a {values.typeof(old)} "
                    "by a dense array, because an array is all that it sees there. Lift only the "
                    "loss, and update the model outside it with hijax.nnx.Optimizer."
                )
