"""Taking pytrees apart one level at a time, and naming their leaves."""

import enum
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from hijax._jax.lowering import is_hi
from hijax._jax.values import Tree, TreeDef
from hijax._trees import graph as _graphs

Path = tuple[Any, ...]


class Branch(NamedTuple):
    """A pytree node. `plain` is the built-in container that stands for it in a file."""

    plain: type
    children: dict[Any, Any]
    rebuild: Callable[[list[Any]], Any]


def branch(node: Tree) -> Branch | None:
    """The node's children by key, or None for a leaf. None itself is a leaf."""
    # JAX would sort a dict, which loses its order and fails on keys of mixed types.
    if type(node) is dict:
        return Branch(dict, node, lambda children: dict(zip(node, children)))
    if type(node) in (list, tuple):
        return Branch(type(node), dict(enumerate(node)), type(node))
    if node is None or jax.tree_util.all_leaves([node := _graphs.as_pytree(node)]):
        return None
    structure: TreeDef
    visits = itertools.count()
    pairs, structure = jax.tree_util.tree_flatten_with_path(node, lambda _: next(visits) > 0)
    entries = [path[0] for path, _ in pairs]
    children = {_key(entry): child for entry, (_, child) in zip(entries, pairs)}
    is_sequence = entries and entries == [*map(jax.tree_util.SequenceKey, range(len(entries)))]
    if is_sequence or len(children) != len(pairs):
        return Branch(list, dict(enumerate(child for _, child in pairs)), structure.unflatten)
    return Branch(dict, children, structure.unflatten)


def _key(entry: object) -> Hashable:
    match entry:
        case jax.tree_util.GetAttrKey():
            return entry.name
        case jax.tree_util.SequenceKey():
            return entry.idx
        case jax.tree_util.DictKey() | jax.tree_util.FlattenedIndexKey():
            return entry.key
    return entry if isinstance(entry, str | int) else str(entry)


class Route(NamedTuple):
    """The way to a node: its path, and the id and depth of each NNX object around it."""

    path: Path = ()
    owners: tuple[tuple[int, int], ...] = ()

    def child(self, parent: object, key: object) -> "Route":
        entered = ((id(parent), len(self.path)),) if _graphs.is_object(parent) else ()
        return Route((*self.path, key), self.owners + entered)

    def leads_back_to(self, node: object) -> bool:
        return any(owner == id(node) for owner, _ in self.owners)

    @property
    def slot(self) -> tuple[int | None, Path]:
        """What the routes to a leaf have in common, if a shared NNX object holds it."""
        owner, depth = self.owners[-1] if self.owners else (None, 0)
        return owner, self.path[depth:]


ROOT = Route()


def routes(tree: Tree, route: Route = ROOT) -> Iterator[tuple[Route, Any]]:
    """Each leaf, by every route that has no cycle."""
    if (node := branch(tree)) is None:
        yield route, tree
    elif not route.leads_back_to(tree):
        for key, child in node.children.items():
            yield from routes(child, route.child(tree, key))


def leaves(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    return ((route.path, leaf) for route, leaf in routes(tree, Route(path)))


def map_leaves(function: Callable[[Path, Any], Any], tree: Tree, path: Path = ()) -> Tree:
    if (node := branch(tree)) is None:
        return function(path, tree)
    items = node.children.items()
    return node.rebuild([map_leaves(function, child, (*path, key)) for key, child in items])


def joined(path: Path) -> str:
    return "/".join(map(str, path))


def shown(path: Path) -> str:
    """A path as errors print it."""
    return repr(joined(path)[:200]) if path else "the root"


def is_code(leaf: object) -> bool:
    """Whether a leaf is part of a model's definition, like an activation, and holds no arrays."""
    if isinstance(leaf, type | enum.Enum | np.dtype) or type(leaf) is object:
        return True
    if not callable(leaf) or is_hi(leaf):
        return False
    return not _holds_arrays(leaf, {})


def _holds_arrays(leaf: object, seen: dict[int, object]) -> bool:
    if isinstance(leaf, jax.Array | np.ndarray) or is_hi(leaf):
        return True
    if id(leaf) in seen or isinstance(leaf, type | enum.Enum | types.ModuleType):
        return False
    seen[id(leaf)] = leaf
    held = list(getattr(leaf, "__dict__", {}).values())
    if isinstance(leaf, functools.partial):
        held += leaf.func, leaf.args, leaf.keywords
    # A pytree's own method belongs to the model, whose arrays are saved under their own paths.
    if isinstance(leaf, types.MethodType) and branch(leaf.__self__) is None:
        held.append(leaf.__self__)
    return any(_holds_arrays(x, seen) for _, x in leaves(held))
