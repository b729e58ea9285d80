"""Choosing the arrays of a pytree by their paths."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hijax._jax.lowering import is_hi
from hijax._jax.values import Tree, Value
from hijax._trees.graph import Builder, Graph, is_state


def map_selected(
    f: Callable[[str, Any], Any],
    tree: Tree,
    select: str | Callable[[str, Any], bool],
    *,
    share_state: bool = False,
) -> Tree:
    """Replace the chosen arrays and hi values of a pytree by `f(path, leaf)`.

    A Flax NNX variable or module that is shared stays shared. It is chosen if any of its paths is,
    and `f` sees it once, under the first of those.

    Args:
        f: Takes a leaf's path, such as "layers/0/kernel", and the leaf.
        tree: Any pytree.
        select: A regular expression that is searched in each path, or a function of the path and
            the leaf. Flax ends a boxed parameter's path in "/value", which an expression may
            ignore. Choosing nothing is an error.
        share_state: Let the result hold the original's own NNX variables, where they are not
            parameters and `f` left them alone. Running it then moves the original's statistics,
            caches and random streams.
    """
    graph, seen, chosen, replaced = Graph(tree), [], False, set()
    for (index, position), routes in graph.places().items():
        items = graph.shells[index].items
        if not isinstance(leaf := items[position], jax.Array | np.ndarray) and not is_hi(leaf):
            continue
        paths = [jax.tree_util.keystr(keys, simple=True, separator="/") for keys in routes]
        seen += paths
        if selected := [path for path in paths if is_selected(select, path, leaf)]:
            items[position], chosen = _apply(f, selected[0], leaf), True
            if items[position] is not leaf:
                replaced.add(index)
    if not chosen:
        more = f", and {len(seen) - 20} more" if len(seen) > 20 else ""
        raise ValueError(f"select={select!r} matches no array. The paths are {seen[:20]}{more}.")
    unreplaced = ((n, node) for n, node in enumerate(graph.objects) if n not in replaced)
    kept = {n: node for n, node in unreplaced if share_state and is_state(node)}
    return Builder(graph.shells, kept).build()


def _apply(f: Callable[[str, Any], Any], path: str, leaf: object) -> object:
    try:
        return f(path, leaf)
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            error.args = (f"At {path!r}, which `select` chose: {error}",)
        raise


def is_selected(select: Any, path: str, leaf: Value) -> bool:
    if callable(select):
        return bool(select(path, leaf))
    if not isinstance(select, str | re.Pattern):
        raise TypeError(
            f'`select` is a regular expression, such as "up|down", or a function, not {select!r}.'
        )
    try:
        return any(re.search(select, name) for name in (path, path.removesuffix("/value")))
    except re.error as error:
        raise ValueError(f"select={select!r} is not a regular expression: {error}.") from None
