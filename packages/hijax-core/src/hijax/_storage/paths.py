"""Taking pytrees apart one level at a time, and naming their leaves."""

import enum
import functools
import itertools
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from hijax._jax.lowering import is_hi
from hijax._jax.values import TreeDef
from hijax._trees import graph
from hijax.typing import Tree

Path = tuple[Hashable, ...]

MAX_DEPTH = 64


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
    if node is None or jax.tree_util.all_leaves([node := graph.as_pytree(node)]):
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


class _Structure(NamedTuple):
    """How `_flatten` took a node apart. A leaf has no branch."""

    branch: Branch | None = None
    children: Sequence["_Structure"] = ()

    def unflatten(self, leaves: Iterable[object]) -> Tree:
        rest = iter(leaves)
        if self.branch is None:
            return next(rest)
        return self.branch.rebuild([child.unflatten(rest) for child in self.children])


def _flatten(
    node: Tree, is_leaf: Callable[[object], bool] = lambda _: False, path: Path = ()
) -> tuple[list[tuple[Path, Any]], _Structure]:
    """`jax.tree.flatten_with_path`, by `branch`. What is too deep for a file stays whole."""
    if is_leaf(node) or len(path) > MAX_DEPTH or (found := branch(node)) is None:
        return [(path, node)], _Structure()
    parts = [_flatten(child, is_leaf, (*path, key)) for key, child in found.children.items()]
    pairs = [pair for own, _ in parts for pair in own]
    return pairs, _Structure(found, [structure for _, structure in parts])


def graph_of(tree: Tree) -> graph.Graph:
    """A model, taken apart under the paths that files use."""
    return graph.Graph(tree, flatten=_flatten)


def leaves(tree: Tree) -> list[tuple[Path, Any]]:
    """Each leaf of a tree that holds no Flax NNX objects."""
    return _flatten(tree)[0]


def map_leaves(function: Callable[[Path, Any], object], tree: Tree) -> Tree:
    pairs, structure = _flatten(tree)
    return structure.unflatten(itertools.starmap(function, pairs))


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
    found = graph_of(held)
    return any(_holds_arrays(found[place], seen) for place in found.places())
