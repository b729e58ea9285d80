"""Filling a template with a file's leaves, so that the Flax NNX objects it shares stay shared."""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hijax._jax import values
from hijax._jax.lowering import is_hi
from hijax._jax.values import Tree, Value
from hijax._storage import paths
from hijax._storage.contents import StoredArray, StoredValue
from hijax._storage.paths import Path, Route
from hijax._trees import graph as _graphs


def is_record(leaf: object) -> bool:
    """Whether a leaf of a file's contents has tensors. A shared one is the same object throughout."""
    return isinstance(leaf, StoredArray | StoredValue)


def filled(
    like: Tree, stored: Mapping[Path, object], read: Mapping[Path, Callable[[], Any]]
) -> Tree:
    """`like`, with `read[path]()` in place of each leaf that has one.

    Args:
        like: A template, or the file's own tree of records.
        stored: The file's records.
        read: The function that reads each leaf.
    """
    slots: dict[object, list[Route]] = {}
    for route, leaf in paths.routes(like):
        slots.setdefault(id(leaf) if is_record(leaf) else route.slot, []).append(route)
    found: dict[Path, object] = {}
    copied: list[list[Route]] = []
    for routes in slots.values():
        if held := [route.path for route in routes if route.path in read]:
            readers = {id(stored[at]): read[at] for at in reversed(held)}
            loaded = {record: reader() for record, reader in readers.items()}
            for route in routes:
                found[route.path] = loaded[
                    id(stored[route.path if route.path in read else held[0]])
                ]
            if len(loaded) > 1:
                copied.append(routes)
    _warn_of_lost_ties([routes[0] for routes in slots.values() if routes[0].owners], stored)
    return _rebuilt(like, (), found, {}, _untied(copied, found))


def _untied(copied: list[list[Route]], found: Mapping[Path, object]) -> set[int]:
    """The objects to take apart, given the shared leaves of which the file has several copies."""
    for first, *others in copied:
        for other in others:
            if not _equal(found[first.path], found[other.path]):
                _warn(
                    f"`like` shares one variable between {paths.shown(first.path)} and "
                    f"{paths.shown(other.path)}, but the file has a different value for each, so "
                    "the model comes back untied, as it was saved. Assign one variable to the "
                    "other to tie them."
                )
                return {owner for routes in copied for route in routes for owner, _ in route.owners}
    return set()


def _warn_of_lost_ties(variables: list[Route], stored: Mapping[Path, object]) -> None:
    seen: dict[int, Path] = {}
    for at in (route.path for route in variables if is_record(stored.get(route.path))):
        if (first := seen.setdefault(id(stored[at]), at)) != at:
            _warn(
                f"The saved model shared one variable between {paths.shown(first)} and "
                f"{paths.shown(at)}, but `like` has two, so each gets a copy. To keep them tied, "
                "make the template with `nnx.eval_shape`; JAX's own functions take ties apart."
            )
            return


_warn = functools.partial(warnings.warn, stacklevel=4)


def _equal(a: Value, b: Value) -> bool:
    if a is b:
        return True
    if is_hi(a) or is_hi(b):
        ty = values.typeof(a)
        return ty == values.typeof(b) and all(map(_equal, ty.lower_val(a), ty.lower_val(b)))
    same_dtype = getattr(a, "dtype", type(a)) == getattr(b, "dtype", type(b))
    return same_dtype and bool(np.all((a == b) | ((a != a) & (b != b))))


def _rebuilt(
    node: Tree, path: Path, found: Mapping[Path, object], built: dict[int, object], apart: set[int]
) -> Tree:
    if (branch := paths.branch(node)) is None:
        return found.get(path, node)
    if id(node) in built:
        return built[id(node)]
    if _graphs.is_module(node):
        # A module exists before its attributes do, because they may lead back to it.
        built[id(node)] = object.__new__(type(node))
    items = branch.children.items()
    result = branch.rebuild([_rebuilt(x, (*path, key), found, built, apart) for key, x in items])
    if _graphs.is_module(node):
        result = _graphs.refill(built.pop(id(node)), result)
    if _graphs.is_object(node) and id(node) not in apart:
        built[id(node)] = result
    return result
