"""Pytrees that hold Flax NNX objects, whose identity matters.

JAX flattens a variable that two layers share as two variables, and unflattens it as two. Here a tree
is cut at each NNX object into shells that link to one another, so that an object is taken apart and
put together once, however many paths lead to it.
"""

import collections
import dataclasses
import itertools
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from hijax._jax.lowering import is_hi
from hijax._jax.values import TreeDef
from hijax.typing import Tree

# JAX's keys, or the plain ones of another `Flatten`.
KeyPath = tuple[Hashable, ...]
# A leaf's shell, and its position there. Every path to a shared leaf ends at the same place.
Place = tuple[int, int]
# `jax.tree.flatten_with_path`, or a function like it.
Flatten = Callable[[Tree, Callable[[object], bool]], tuple[list[tuple[KeyPath, Any]], TreeDef]]
ROOT = -1


def loaded_nnx() -> types.ModuleType | None:
    """`flax.nnx`, if the user has imported it. Until then, nothing is an NNX object."""
    return sys.modules.get("flax.nnx")


def is_module(x: object) -> bool:
    return (nnx := loaded_nnx()) is not None and nnx.Pytree in type(x).__mro__


def is_variable(x: object) -> bool:
    return (nnx := loaded_nnx()) is not None and nnx.Variable in type(x).__mro__


def is_state(x: object) -> bool:
    """Whether `x` is a variable that changes as a model runs, and so no parameter."""
    return is_variable(x) and not isinstance(x, sys.modules["flax.nnx"].Param)


def is_object(x: object) -> bool:
    """Whether `x` is an NNX module, optimizer, stream of keys or variable."""
    return is_module(x) or is_variable(x)


@jax.tree_util.register_pytree_with_keys_class
class _Attributes:
    """The attributes of a module that was declared with `pytree=False`, as a pytree."""

    def __init__(self, attributes: Iterable[tuple[str, object]]) -> None:
        vars(self).update(attributes)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], object]:
        items = sorted(vars(self).items())
        data = {name: value for name, value in items if not _is_static(value)}
        static = tuple(item for item in items if item[0] not in data)
        return [(jax.tree_util.GetAttrKey(n), x) for n, x in data.items()], (tuple(data), static)

    @classmethod
    def tree_unflatten(cls, fields: tuple[Any, Any], children: Iterable[object]) -> Self:
        names, static = fields
        return cls([*zip(names, children), *static])


def _is_static(attribute: object) -> bool:
    leaves = jax.tree.leaves(attribute, is_leaf=is_object)
    arrays = jax.Array | np.ndarray | jax.ShapeDtypeStruct
    return bool(leaves) and not any(
        is_object(x) or is_hi(x) or isinstance(x, arrays) for x in leaves
    )


def as_pytree(node: object) -> object:
    """`node`, or a stand-in if it is a module that JAX cannot flatten."""
    is_opaque = is_module(node) and jax.tree_util.all_leaves([node])
    return _Attributes(vars(node).items()) if is_opaque else node


def refill(module: object, source: object) -> object:
    """Give a module the attributes of `source`, and no others."""
    vars(module).clear()
    vars(module).update(vars(source))
    return module


@dataclasses.dataclass(frozen=True)
class Link:
    """Stands for the object that has this index."""

    index: int


class Shell(NamedTuple):
    """An object, or the tree around all objects, flattened as far as the objects inside it."""

    kind: type
    structure: TreeDef
    items: list[Any]


class Graph:
    """A tree, taken apart.

    Attributes:
        objects: The NNX objects in it, after any that were `known`.
        shells: Each object's shell under its index, and that of the tree itself under `ROOT`.
    """

    def __init__(
        self,
        tree: object,
        known: Sequence[object] = (),
        is_leaf: Callable[[Any], bool] | None = None,
        flatten: Flatten = jax.tree.flatten_with_path,
    ) -> None:
        self._is_leaf, self._flatten = is_leaf or (lambda _: False), flatten
        self.objects = list(known)
        self.shells: dict[int, Shell] = {}
        self._keys: dict[int, list[KeyPath]] = {}
        self._indices = {id(node): index for index, node in enumerate(known)}
        self._open(ROOT, tree)
        for index, node in enumerate(self.objects):  # The list grows as objects are found.
            self._open(index, node)

    def _open(self, index: int, node: object) -> None:
        # The first node that is visited is the object itself, which must be opened.
        visits = itertools.count(index == ROOT)
        pairs, structure = self._flatten(
            node if index == ROOT else as_pytree(node),
            lambda x: next(visits) > 0 and (is_object(x) or self._is_leaf(x)),
        )
        self._keys[index] = [keys for keys, _ in pairs]
        items = [self._link(item) if is_object(item) else item for _, item in pairs]
        self.shells[index] = Shell(type(node), structure, items)

    def _link(self, node: object) -> Link:
        if id(node) not in self._indices:
            self._indices[id(node)] = len(self.objects)
            self.objects.append(node)
        return Link(self._indices[id(node)])

    def __getitem__(self, place: Place) -> Any:
        return self.shells[place[0]].items[place[1]]

    def __setitem__(self, place: Place, leaf: object) -> None:
        self.shells[place[0]].items[place[1]] = leaf

    def places(self) -> dict[Place, list[KeyPath]]:
        """Every path to each leaf, in the order of flattening."""
        found: dict[Place, list[KeyPath]] = {}
        for place, path, _ in self._walk((ROOT,), ()):
            if type(self[place]) is not Link:
                found.setdefault(place, []).append(path)
        return found

    def cycles(self) -> set[KeyPath]:
        """The paths that lead back to an object which they have passed through."""
        return {path for _, path, leads_back in self._walk((ROOT,), ()) if leads_back}

    def _walk(
        self, route: tuple[int, ...], prefix: KeyPath
    ) -> Iterator[tuple[Place, KeyPath, bool]]:
        index = route[-1]
        for position, (keys, item) in enumerate(zip(self._keys[index], self.shells[index].items)):
            is_link, path = type(item) is Link, (*prefix, *keys)
            yield (index, position), path, is_link and item.index in route
            if is_link and item.index not in route:
                yield from self._walk((*route, item.index), path)

    def untie(self, path: KeyPath) -> Place:
        """Copy each shared object on the way to a leaf, so that no other path leads to that."""
        while True:
            walk = [(place, at) for place, at, back in self._walk((ROOT,), ()) if not back]
            links = [(place, at) for place, at in walk if type(self[place]) is Link]
            uses = collections.Counter(self[place] for place, _ in links)
            shared = (p for p, at in links if at == path[: len(at)] and uses[self[p]] > 1)
            if (place := next(shared, None)) is None:
                return next(place for place, at in walk if at == path)
            old, new = self[place].index, len(self.objects)
            self.objects.append(self.objects[old])
            self.shells[new] = self.shells[old]._replace(items=list(self.shells[old].items))
            self._keys[new], self[place] = self._keys[old], Link(new)

    def build(self) -> Tree:
        """A copy of the tree, with the leaves that the shells hold now."""
        return Builder(self.shells, {}).build()


class Builder:
    """Puts shells together. A link to one of the `existing` objects needs no shell.

    Attributes:
        objects: The existing objects and those built so far, by index.
    """

    def __init__(self, shells: Mapping[int, Shell], existing: Mapping[int, object]) -> None:
        self._shells, self.objects = shells, dict(existing)

    def build(self, index: int = ROOT) -> Tree:
        """What one shell holds, with objects in place of its links."""
        _, structure, items = self._shells[index]
        return structure.unflatten([self._object(x.index) if type(x) is Link else x for x in items])

    def _object(self, index: int) -> object:
        if index not in self.objects:
            if issubclass(kind := self._shells[index].kind, sys.modules["flax.nnx"].Variable):
                self.objects[index] = self.build(index)
            else:
                # A module exists before its attributes do, because they may lead back to it.
                self.objects[index] = object.__new__(kind)
                refill(self.objects[index], self.build(index))
        return self.objects[index]


def leaves(tree: object) -> list[Any]:
    """`jax.tree.leaves`, with what is shared listed once."""
    graph = Graph(tree)
    return [graph[place] for place in graph.places()]


def map_leaves(
    f: Callable[[Any], object], tree: object, is_leaf: Callable[[Any], bool] | None = None
) -> Tree:
    """`jax.tree.map`, which visits what is shared once, and keeps it shared."""
    if loaded_nnx() is None:
        return jax.tree.map(f, tree, is_leaf=is_leaf)
    graph = Graph(tree, is_leaf=is_leaf)
    for shell in graph.shells.values():
        shell.items[:] = [item if type(item) is Link else f(item) for item in shell.items]
    return graph.build()


def shared_paths(tree: object) -> list[list[KeyPath]]:
    """The paths of each leaf that has several."""
    if loaded_nnx() is None:
        return []
    return [paths for paths in Graph(tree).places().values() if len(paths) > 1]


def box_paths(tree: object) -> set[KeyPath]:
    """The paths of Flax's boxes: NNX variables, and Linen's wrappers such as `Partitioned`."""
    if (meta := sys.modules.get("flax.core.meta")) is None:
        return set()
    is_box = lambda x: meta.AxisMetadata in type(x).__mro__
    graph, found = Graph(tree, is_leaf=is_box), set[KeyPath]()
    for place, paths in graph.places().items():
        if is_box(graph[place]):
            found.update(paths)
        elif place[0] != ROOT and is_variable(graph.objects[place[0]]):
            found.update(path[:-1] for path in paths)
    return found


def with_ties(result: Tree, like: object) -> Tree:
    """`result`, which JAX rebuilt from the leaves of `like`, sharing again what `like` shares.

    A shared leaf is taken from its first path.
    """
    if not shared_paths(like):
        return result
    graph, found = Graph(like), dict(jax.tree.leaves_with_path(result))
    for place, paths in graph.places().items():
        graph[place] = found.get(paths[0], graph[place])
    return graph.build()


def path_name(keys: KeyPath) -> str:
    """A path as users write it, such as "layers/0/kernel"."""
    return jax.tree_util.keystr(keys, simple=True, separator="/")
