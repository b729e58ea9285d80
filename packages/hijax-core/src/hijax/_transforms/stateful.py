"""Keeping the changes that a lifted function makes to its arguments.

A lifted function runs on a copy of its arguments. Flax NNX models change as they run, so their new
state is returned from the trace and written back. Any other change is an error, not a silent loss.
"""

import sys
from collections.abc import Callable
from typing import Any

import jax


def _nnx() -> Any:
    # If the user has not imported NNX, no argument is an NNX object.
    return sys.modules.get("flax.nnx")


def _is_node(x: Any) -> bool:
    nnx = _nnx()
    return nnx is not None and isinstance(x, nnx.Pytree | nnx.Variable)


def _separate(tree: Any) -> tuple[list[Any], list[Any], Callable[[Any, Any], Any]]:
    """The NNX objects in a tree, its other leaves, and the function that puts them together."""
    leaves, structure = jax.tree.flatten(tree, is_leaf=_is_node)
    mask = list(map(_is_node, leaves))

    def combine(nodes: Any, others: Any) -> Any:
        sources = iter(others), iter(nodes)
        return structure.unflatten(next(sources[marked]) for marked in mask)

    return [x for x in leaves if _is_node(x)], [x for x in leaves if not _is_node(x)], combine


def copy(tree: Any) -> Any:
    nodes, others, combine = _separate(tree)
    return combine(_nnx().clone(nodes), others) if nodes else tree


def call_with_state(
    trace: Callable[[Callable[[Any], Any], Any], Any], function: Callable[..., Any], args: Any
) -> Any:
    """`function(*args)`, run through `trace(g, x)`, which calls `g` on a rebuilt pytree `x`."""
    nodes, others, combine = _separate(args)
    nnx = _nnx()
    graph, state = nnx.split(nodes) if nodes else (None, None)

    def pure(inputs: Any) -> Any:
        state, others = inputs
        before = {path: jax.tree.leaves(v) for path, v in nnx.to_flat_state(state)} if nodes else {}
        copies = nnx.merge(graph, state) if nodes else []
        rebuilt = combine(copies, others)
        result = function(*rebuilt)
        _check_unchanged(rebuilt, args, others)
        if not nodes:
            return result, None
        after = nnx.to_flat_state(nnx.state(copies))
        changed = [(p, v) for p, v in after if not _identical(before.get(p), jax.tree.leaves(v))]
        return result, nnx.from_flat_state(changed) if changed else None

    result, changes = trace(pure, (state, others))
    if changes is not None:
        nnx.update(nodes, changes)
    return result


def _identical(old: list[Any] | None, new: list[Any]) -> bool:
    return old is not None and len(old) == len(new) and all(a is b for a, b in zip(old, new))


def _check_unchanged(rebuilt: Any, original: Any, others: list[Any]) -> None:
    structures = [jax.tree.structure(tree, is_leaf=_is_node) for tree in (rebuilt, original)]
    if structures[0].num_nodes != structures[1].num_nodes or not _identical(
        others, _separate(rebuilt)[1]
    ):
        raise TypeError(
            "The lifted function changed one of its arguments in place. It runs on a copy, so the "
            "change would be lost. Return the new value instead."
        )
