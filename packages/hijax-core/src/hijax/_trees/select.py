"""Choosing the arrays of a pytree by their paths."""

import re
from collections.abc import Callable, Container
from typing import NamedTuple, Self

import jax
import numpy as np

from hijax._jax.lowering import is_hi
from hijax._trees.graph import Builder, Graph, KeyPath, box_paths, is_state, path_name
from hijax.typing import Tree, Value

# A regular expression for paths, or a function of a path and its leaf.
Select = str | re.Pattern[str] | Callable[[str, Value], bool]
_Array = jax.Array | np.ndarray | jax.ShapeDtypeStruct
_SUFFIX = "/value"
# An expression means the suffix only if it writes it out after a name, and not after ".*".
_WRITES_SUFFIX = re.compile(rf"(?<!\.[*+]){_SUFFIX}")


class Path(NamedTuple):
    """Where a leaf is, or a field of one.

    Attributes:
        stem: The leaf's path, without the suffix.
        suffix: "/value" if the leaf is in one of Flax's boxes, and otherwise empty.
        field: The path within the leaf, such as "/base".
    """

    stem: str
    suffix: str
    field: str = ""

    @classmethod
    def of(cls, keys: KeyPath, boxes: Container[KeyPath]) -> Self:
        name = path_name(keys)
        if name.endswith(_SUFFIX) and keys[:-1] in boxes:
            return cls(name.removesuffix(_SUFFIX), _SUFFIX)
        return cls(name, "")

    @property
    def full(self) -> str:
        return "".join(self)

    @property
    def short(self) -> str:
        return self.stem + self.field


def map_selected(
    f: Callable[[str, Value], object],
    tree: Tree,
    select: Select,
    *,
    share_state: bool = False,
    untie: bool = False,
    required: bool = True,
    short_paths: bool = False,
) -> Tree:
    """Replace the chosen arrays and hi values of a pytree by `f(path, leaf)`.

    A Flax NNX variable or module that is shared stays shared. It is chosen if any of its paths is,
    and `f` sees it once, under the first of those.

    Args:
        f: Takes a leaf's path, such as "layers/0/kernel", and the leaf.
        tree: Any pytree.
        select: A regular expression that is searched in each path, or a function of the path and
            the leaf. Flax ends a boxed parameter's path in "/value". A function gets that suffix.
            An expression sees it only by writing it after a name, as in "kernel/value", so "value"
            chooses just the layers of that name.
        share_state: Let the result hold the original's own NNX variables, where they are not
            parameters and `f` left them alone. Running it then moves the original's statistics,
            caches and random streams.
        untie: Call `f` for each chosen path of a shared leaf. A path for which it returns another
            object than for the first gets a variable of its own.
        required: Whether choosing nothing is an error.
        short_paths: Give `f` each path without Flax's suffix, as it is shown to users.
    """

    def apply(path: Path, leaf: Value) -> object:
        try:
            return f(path.short if short_paths else path.full, leaf)
        except (TypeError, ValueError) as error:
            if type(error) in (TypeError, ValueError):
                cause = ", which `select` chose" if required else ""
                error.args = (f"At {path.short!r}{cause}: {error}",)
            raise

    graph, boxes, chosen = Graph(tree), box_paths(tree), False
    seen: list[str] = []
    replaced: set[int] = set()
    apart: list[tuple[KeyPath, object]] = []
    for place, routes in graph.places().items():
        if not isinstance(leaf := graph[place], _Array) and not is_hi(leaf):
            continue
        paths = {keys: Path.of(keys, boxes) for keys in routes}
        seen += (path.short for path in paths.values())
        selected = [keys for keys in routes if is_selected(select, paths[keys], leaf)]
        if not selected:
            continue
        first, chosen = apply(paths[selected[0]], leaf), True
        others = [(keys, apply(paths[keys], leaf)) for keys in selected[1:] if untie]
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


def is_selected(select: Select, path: Path, leaf: Value) -> bool:
    if callable(select):
        return bool(select(path.full, leaf))
    if not isinstance(select, str | re.Pattern):
        raise TypeError(
            f'`select` is a regular expression, such as "up|down", or a function, not {select!r}.'
        )
    try:
        pattern = re.compile(select)
    except re.error as error:
        raise ValueError(f"select={select!r} is not a regular expression: {error}.") from None
    if not path.suffix:
        # A box that was loaded without a template is a dict, whose key may be ignored too.
        return any(map(pattern.search, (path.full, path.full.removesuffix(_SUFFIX))))
    if pattern.search(path.short):
        return True
    match = _WRITES_SUFFIX.search(pattern.pattern) and pattern.search(path.full)
    return match is not None and match.start() < len(path.stem)
