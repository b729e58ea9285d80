"""Choosing the arrays of a pytree by their paths."""

import re
from collections.abc import Callable

import jax
import numpy as np

from hijax._jax.lowering import is_hi
from hijax._trees.graph import Builder, Graph, KeyPath, is_state, path_name
from hijax.typing import Tree, Value

# A regular expression for paths, or a function of a path and its leaf.
Select = str | re.Pattern[str] | Callable[[str, Value], bool]
_Array = jax.Array | np.ndarray | jax.ShapeDtypeStruct


def map_selected(
    f: Callable[[str, Value], object],
    tree: Tree,
    select: Select,
    *,
    share_state: bool = False,
    untie: bool = False,
    required: bool = True,
) -> Tree:
    """Replace the chosen arrays and hi values of a pytree by `f(path, leaf)`.

    A Flax NNX variable or module that is shared stays shared. It is chosen if any of its paths is,
    and `f` sees it once, under the first of those.

    Args:
        f: Takes a leaf's path, such as "layers/0/kernel", and the leaf.
        tree: Any pytree.
        select: A regular expression that is searched in each path, or a function of the path and
            the leaf. Flax ends a boxed parameter's path in "/value", which an expression may
            ignore.
        share_state: Let the result hold the original's own NNX variables, where they are not
            parameters and `f` left them alone. Running it then moves the original's statistics,
            caches and random streams.
        untie: Call `f` for each chosen path of a shared leaf. A path for which it returns another
            object than for the first gets a variable of its own.
        required: Whether choosing nothing is an error.
    """
    graph, chosen = Graph(tree), False
    seen: list[str] = []
    replaced: set[int] = set()
    apart: list[tuple[KeyPath, object]] = []
    for place, routes in graph.places().items():
        if not isinstance(leaf := graph[place], _Array) and not is_hi(leaf):
            continue
        seen += map(path_name, routes)
        selected = [keys for keys in routes if is_selected(select, path_name(keys), leaf)]
        if not selected:
            continue
        first, chosen = _apply(f, path_name(selected[0]), leaf), True
        others = [(keys, _apply(f, path_name(keys), leaf)) for keys in selected[1:] if untie]
        apart += [(keys, result) for keys, result in others if result is not first]
        if first is not leaf:
            graph[place] = first
            replaced.add(place[0])
    for keys, result in apart:
        graph[place := graph.untie(keys)] = result
        replaced.add(place[0])
    if required and not chosen:
        more = f", and {len(seen) - 20} more" if len(seen) > 20 else ""
        raise ValueError(f"select={select!r} matches no array. The paths are {seen[:20]}{more}.")
    unreplaced = ((n, node) for n, node in enumerate(graph.objects) if n not in replaced)
    kept = {n: node for n, node in unreplaced if share_state and is_state(node)}
    return Builder(graph.shells, kept).build()


def _apply(f: Callable[[str, Value], object], path: str, leaf: object) -> object:
    try:
        return f(path, leaf)
    except (TypeError, ValueError) as error:
        if type(error) in (TypeError, ValueError):
            error.args = (f"At {path!r}, which `select` chose: {error}",)
        raise


def is_selected(select: Select, path: str, leaf: Value) -> bool:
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
