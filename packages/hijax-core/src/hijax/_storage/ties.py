"""Filling a template with a file's leaves, with care for Flax NNX variables and their ties."""

import collections
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hijax._jax import values
from hijax._jax.lowering import is_hi
from hijax._storage import paths
from hijax._storage.contents import StoredArray, StoredValue
from hijax._storage.paths import Path
from hijax._trees.graph import ROOT, Place, loaded_nnx
from hijax.typing import Tree, Value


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
    graph = paths.graph_of(like)
    places = graph.places()
    # In the file's own tree, a record that is shared is one object in several places.
    loaded: dict[tuple[object, int], object] = {}

    def value_at(place: Place, path: Path) -> object:
        key = None if is_record(graph[place]) else place, id(stored[path])
        if key not in loaded:
            loaded[key] = read[path]()
        return loaded[key]

    found = {
        place: {path: value_at(place, path) for path in uses if path in read}
        for place, uses in places.items()
    }
    _warn_of_lost_ties([uses[0] for place, uses in places.items() if place[0] != ROOT], stored)
    copies = [own for own in found.values() if len(set(map(id, own.values()))) > 1]
    for place, own in found.items():
        graph[place] = next(iter(own.values()), graph[place])
    if _were_saved_untied(copies):
        for path, value in (item for own in copies for item in own.items()):
            graph[graph.untie(path)] = value
    return graph.build()


def warn_of_unboxed_variables(stored: Mapping[Path, object]) -> None:
    """For a load with no template. `nnx.update` takes anything for a variable's value, unchecked."""
    if loaded_nnx() is None:
        return
    sizes = collections.Counter(path[:-1] for path in stored)
    for path in (path for path, leaf in stored.items() if is_record(leaf) and len(path) > 1):
        if path[-1] == "value" and sizes[path[:-1]] == 1:
            warnings.warn(
                f'{paths.shown(path[:-1])} loads as the dict {{"value": ...}}. If it is a Flax NNX '
                "variable, nnx.update and nnx.merge would take that dict for its value. Call "
                "hijax.load(path, like=model), or pass like=nnx.state(model) for a state.",
                stacklevel=3,
            )
            return


def _were_saved_untied(copies: list[dict[Path, object]]) -> bool:
    """Whether the file's several copies of any shared leaf differ."""
    for (first, value), *others in (own.items() for own in copies):
        for path, other in others:
            if not _equal(value, other):
                _warn(
                    f"`like` shares one variable between {paths.shown(first)} and "
                    f"{paths.shown(path)}, but the file has a different value for each, so "
                    "the model comes back untied, as it was saved. Assign one variable to the "
                    "other to tie them."
                )
                return True
    return False


def _warn_of_lost_ties(variables: list[Path], stored: Mapping[Path, object]) -> None:
    seen: dict[int, Path] = {}
    for at in (path for path in variables if is_record(stored.get(path))):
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
