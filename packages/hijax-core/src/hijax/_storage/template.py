"""Fitting a file's leaves to the `like` argument of `load`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi, stands_for_array
from hijax._storage import paths
from hijax._storage.contents import Omitted, StoredArray
from hijax._storage.paths import Path
from hijax._storage.ties import is_record
from hijax._transforms import placement
from hijax.typing import Tree, Type, Value


def pair(stored: Mapping[Path, Any], like: Tree) -> dict[Path, Any]:
    """The leaves of `like` that the file replaces, if the two have the same paths."""
    graph = paths.graph_of(like)
    held = {path for path, x in stored.items() if x is not None and not isinstance(x, Omitted)}
    wanted: dict[Path, Any] = {}
    for place, uses in graph.places().items():
        # What is shared needs only one of its paths in the file, which is all that `nnx.state` has.
        found = [path for path in uses if path in held]
        if (leaf := graph[place]) is not None and (found or not paths.is_code(leaf)):
            wanted |= dict.fromkeys(found or uses, leaf)
    taken = {id(stored[path]) for path in wanted if is_record(stored.get(path))}
    missing = [path for path in wanted if path not in held]
    extra = [path for path in stored if path in held and path not in wanted]
    extra = [path for path in extra if id(stored[path]) not in taken]
    if missing or extra:
        faults = [f"The file lacks {_some(missing)}."] * bool(missing)
        faults += [f"`like` lacks {_some(extra)}."] * bool(extra)
        raise ValueError(
            f"its paths differ from those of `like`. {' '.join(faults)} Give a template with the "
            "structure that was saved, which `hijax inspect` lists."
        )
    return wanted


def _some(found: list[Path]) -> str:
    # The keys are printed one by one, so that ("a/b",) differs from ("a", "b"), and 0 from "0".
    listed = ["".join(f"[{key!r}]" for key in path)[:200] or "the root" for path in found[:5]]
    return ", ".join(listed) + (f" and {len(found) - 5} more" if len(found) > 5 else "")


def hi_type(leaf: object) -> Type:
    """That of a template's leaf, which may be a hi value or its type. Otherwise None."""
    return values.typeof(leaf) if is_hi(leaf) else leaf if lowering.is_hi_type(leaf) else None


def _outline(leaf: object) -> str:
    """What a leaf of the file and its template must share."""
    if (ty := hi_type(leaf)) is not None:
        if stands_for_array(ty):
            return f"shape {tuple(lowering.dense_type(ty).shape)}"
        return f"a {type(ty).__name__} with components of shapes {[a.shape for a in ty.lo_ty()]}"
    if isinstance(leaf, int | float | complex):
        return "shape ()"
    if isinstance(leaf, str | bytes) or not hasattr(leaf, "shape"):
        return f"a {type(leaf).__name__}"
    return f"shape {tuple(leaf.shape)}"


def check(path: Path, found: object, like: object) -> None:
    """Raise unless `like` can stand for `found`: a hi type, a `StoredArray` or a Python scalar."""
    if _outline(found) != _outline(like):
        raise ValueError(
            f"at {paths.shown(path)} the file has {_outline(found)}, but `like` has "
            f"{_outline(like)}. Build the template with the sizes of the saved model."
        )


def form(stored: StoredArray, like: object) -> str:
    """Whether an array comes back as JAX's or as NumPy's. The template decides, if it is either."""
    if isinstance(like, np.ndarray | np.generic):
        return "numpy" if isinstance(like, np.ndarray) else "scalar"
    if hasattr(like, "shape") and stored.form != "weak":
        return "jax"
    return stored.form


def sharding(like: Value) -> jax.sharding.Sharding | None:
    """Where the array that `like` is, or stands for, is placed. None leaves that to JAX."""
    if (ty := hi_type(like)) is None:
        if isinstance(like, jax.Array) and not isinstance(like, values.Tracer):
            return like.sharding if like.committed else None
        return _concrete(getattr(like, "sharding", None))
    parts = _own_shardings(like)
    named = [part for part in parts if isinstance(part, jax.NamedSharding)]
    if not named:
        return next(filter(None, parts), None)
    entries = {
        axis: entry
        for axes, part in zip(ty.component_axes(), parts)
        if isinstance(part, jax.NamedSharding)
        for axis, entry in zip(axes, part.spec.partitions)
        if axis is not None and entry is not None
    }
    return named[0].update(spec=jax.P(*map(entries.get, range(max(entries, default=-1) + 1))))


def component_shardings(ty: Type, like: Value) -> list[Any]:
    """Where the components of a value of type `ty` go, for it to be placed as `like` is."""
    own = hi_type(like)
    if type(own) is type(ty) and [a.shape for a in own.lo_ty()] == [a.shape for a in ty.lo_ty()]:
        return _own_shardings(like)
    return placement.spread(ty, sharding(like))


def _own_shardings(like: Value) -> list[Any]:
    parts = values.typeof(like).lower_val(like) if is_hi(like) else like.lo_ty()
    return [sharding(part) for part in parts]


def _concrete(found: jax.sharding.Sharding | None) -> jax.sharding.Sharding | None:
    """A type knows only the names and sizes of its mesh, so the current mesh gives the devices."""
    if not isinstance(found, jax.NamedSharding) or isinstance(found.mesh, jax.sharding.Mesh):
        return found
    if found.mesh.empty:
        return None
    if (mesh := jax.sharding.get_mesh()).shape == found.mesh.shape:
        return jax.NamedSharding(mesh, found.spec)
    if any(found.spec.partitions):
        raise ValueError(
            f"`like` has a type that is sharded as {found.spec} over {found.mesh}, which names no "
            "devices. Call load inside `jax.set_mesh` with such a mesh."
        )
    return None
