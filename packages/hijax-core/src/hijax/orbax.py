"""Orbax checkpoints that know their hi types. Only this module imports Orbax.

A template must have the saved hi types, and any other type is a `ValueError` that names both. Its
leaves may be values or types. Without a template, the result is made of dicts and lists. `Save` and
`Restore` may be items of an `ocp.args.Composite`.

A checkpoint that Orbax's own checkpointer made of `hijax.to_arrays(tree)` holds no types, so
nothing can tell nf4 codes from int4 codes in it. It is restored too, with a warning that the
template's types are taken on trust.
"""

import copy
import dataclasses
import inspect
import json
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar, overload

import jax
import orbax.checkpoint as ocp

from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi
from hijax._storage import contents, dtypes, encoding, paths, template
from hijax._storage.named import NamedTypes
from hijax._storage.upgrading import upgraded
from hijax._trees import graph as _graphs
from hijax._trees.arrays import from_arrays
from hijax._types.parts import Parts
from hijax.typing import Tree

if TYPE_CHECKING:
    from etils.epath import Path
    from orbax.checkpoint.future import Future

__all__ = ["Checkpointer", "Handler", "Restore", "Save"]

_T = TypeVar("_T")
_KEY = "hijax"
# A leaf's keys as strings, which is how Orbax tells leaves apart.
_Name = tuple[str, ...]


class Handler(ocp.StandardCheckpointHandler):
    """Orbax's `StandardCheckpointHandler`, for trees that hold hi values.

    A `CheckpointManager` uses it for the arguments `Save` and `Restore`. The arrays are laid out as
    `hijax.to_arrays` gives them, each written by the processes that hold it. The types go into the
    tree's custom metadata, under the key "hijax". A Flax NNX model is laid out as its state, so what
    it shares is stored once, and is restored shared.
    """

    async def async_save(self, directory: "Path", args: "Save") -> "list[Future] | None":  # type: ignore[override]
        stored, record = _taken_apart(args.item)
        metadata = {**(args.custom_metadata or {}), _KEY: record}
        own = ocp.args.StandardSave(stored, args.save_args, metadata)
        return await super().async_save(directory, args=own)

    def restore(self, directory: "Path", args: "Restore | None" = None) -> Tree:  # type: ignore[override]
        record = self._record(directory)
        args, saved = args or Restore(), _saved_types(record, directory)
        is_old = not isinstance(record, dict) or "revision" not in record
        finish = lambda tree: jax.tree.map(_upgraded, tree) if is_old else tree
        if (like := args.item) is None:
            return finish(_joined(super().restore(directory, args=args), saved or {}))
        plain = _without_objects(like)
        target = jax.tree.map(_as_target, plain)
        wanted = _named_leaves(target)
        if saved is not None:
            _check_types(saved, wanted, directory)
        args = copy.copy(args)
        args.item = target
        restored = super().restore(directory, args=args)
        if saved is None and any(isinstance(leaf, Parts) for leaf in wanted.values()):
            warnings.warn(
                f"{directory} records no types, so those of the template are taken on trust. Save "
                "it again with hijax.orbax to have them checked.",
                stacklevel=2,
            )
        join = lambda leaf, found: found if template.hi_type(leaf) is None else from_arrays(found)
        result = finish(jax.tree.map(join, plain, restored))
        return result if plain is like else _with_objects(like, result)

    def _record(self, directory: "Path") -> object:
        """The record of types, or None for a checkpoint that another handler wrote."""
        record = (self.metadata(directory).custom_metadata or {}).get(_KEY)
        # hijax-core 0.1 kept it with the checkpoint's own metadata, which a handler cannot write.
        if record is None and (file := directory / "_CHECKPOINT_METADATA").exists():
            record = (json.loads(file.read_text()).get("custom_metadata") or {}).get(_KEY)
        return record


@ocp.args.register_with_handler(Handler, for_save=True)
@dataclasses.dataclass
class Save(ocp.args.StandardSave):
    """As `ocp.args.StandardSave`, as in `manager.save(step, args=Save(tree))`.

    Raises:
        TypeError: No plugin names the type of a value.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        # By the time that it calls a handler, Orbax has made folders, and `force` has removed one.
        if _KEY in (self.custom_metadata or {}):
            raise ValueError(f"The key {_KEY!r} of custom_metadata holds the types. Use another.")
        _taken_apart(self.item)


@ocp.args.register_with_handler(Handler, for_restore=True)
@dataclasses.dataclass
class Restore(ocp.args.StandardRestore):
    """As `ocp.args.StandardRestore`, with a template as `Checkpointer.restore` takes it, or none."""


class Checkpointer(ocp.AsyncCheckpointer):
    """As Orbax's `StandardCheckpointer`, and with its options, for trees that hold hi values."""

    def __init__(self, **options: Any) -> None:
        own, handlers = (
            inspect.signature(cls).parameters.keys() for cls in (ocp.AsyncCheckpointer, Handler)
        )
        handler = Handler(**{k: x for k, x in options.items() if k in handlers or k not in own})
        super().__init__(handler, **{k: x for k, x in options.items() if k in own})

    def save(  # type: ignore[override]
        self,
        directory: str | os.PathLike[str],
        tree: object,
        *,
        custom_metadata: Mapping[str, object] | None = None,
        **options: Any,
    ) -> None:
        """Start to write a checkpoint. `wait_until_finished` waits for it.

        The options, such as `force=True`, are those of `StandardCheckpointer.save`.

        Raises:
            TypeError: No plugin names the type of a value. Nothing has been written.
        """
        metadata = None if custom_metadata is None else dict(custom_metadata)
        args = Save(tree, options.pop("save_args", None), metadata)
        super().save(directory, args=args, custom_metadata=metadata, **options)

    @overload  # type: ignore[override]
    def restore(self, directory: str | os.PathLike[str], *, strict: bool = True) -> Tree: ...

    @overload
    def restore(
        self, directory: str | os.PathLike[str], like: _T, *, strict: bool = True
    ) -> _T: ...

    def restore(
        self, directory: str | os.PathLike[str], like: Tree = None, *, strict: bool = True
    ) -> Tree:
        """Read a checkpoint.

        Args:
            directory: What `save` was given.
            like: A tree with the saved one's structure and hi types, which gives the result its
                classes and shardings. A hi value may be given as its type. Without it, the result
                is made of dicts and lists, sharded as it was saved.
            strict: As for `StandardCheckpointer.restore`. It does not relax the check of types.

        Raises:
            ValueError: A type in `like` is not the saved one, or needs a plugin that is missing.
        """
        self.wait_until_finished()
        return super().restore(directory, args=Restore(like, strict=strict))


def _taken_apart(tree: object) -> tuple[Tree, dict[str, object]]:
    """The tree as plain arrays, and the record of its types."""
    stored, types = jax.tree.map(_as_arrays, _without_objects(tree)), NamedTypes()
    records = [
        {
            "path": list(name),
            **encoding.hi_type(leaf.type, leaf.components, types, name),
            "components": [[dtypes.name_of(x.dtype), list(x.shape)] for x in leaf.components],
        }
        for name, leaf in _named_leaves(stored).items()
        if isinstance(leaf, Parts)
    ]
    return stored, {"version": 1, "revision": contents.REVISION, "values": records}


def _saved_types(record: object, directory: "Path") -> dict[_Name, Any] | None:
    match record:
        case None:
            return None
        case {"version": 1, "values": list(records)}:
            types = NamedTypes()
            try:
                return dict(_read_record(each, types) for each in records)
            except ValueError as error:
                raise ValueError(f"Cannot restore {directory}: {error}") from error
    raise ValueError(
        f"Cannot restore {directory}: its record of types is damaged, or comes from a newer "
        "hijax-core than this."
    )


def _upgraded(leaf: object) -> object:
    if not is_hi(leaf):
        return leaf
    arrays = (ty := values.typeof(leaf)).lower_val(leaf)
    return upgraded(lowering.unplaced(ty), arrays).raise_val(*arrays)


def _read_record(record: object, types: NamedTypes) -> tuple[_Name, Any]:
    match record:
        case {"path": list(keys), "type": ty, "components": list(parts)}:
            name = tuple(map(str, keys))
            avals = [contents.StoredArrayType(dtype, tuple(shape)) for dtype, shape in parts]
            return name, types.build(contents.read_type({"type": ty}), avals, paths.shown(name))
    raise ValueError("its record of types is damaged.")


def _as_arrays(leaf: object) -> object:
    if not is_hi(leaf):
        return leaf
    ty = values.typeof(leaf)
    return Parts(tuple(ty.lower_val(leaf)), lowering.unplaced(ty))


def _as_target(leaf: object) -> object:
    if (ty := template.hi_type(leaf)) is None or is_hi(leaf):
        return _as_arrays(leaf)
    pairs = zip(ty.lo_ty(), template.component_shardings(ty, leaf))
    parts = (jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=where) for aval, where in pairs)
    return Parts(tuple(parts), lowering.unplaced(ty))


def _name(keys: _graphs.KeyPath) -> _Name:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _named_leaves(tree: object) -> dict[_Name, Any]:
    pairs = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, Parts))
    return {_name(keys): leaf for keys, leaf in pairs}


def _check_types(
    saved: Mapping[_Name, Any], wanted: Mapping[_Name, Any], directory: object
) -> None:
    for name, leaf in wanted.items():
        found, expected = saved.get(name), leaf.type if isinstance(leaf, Parts) else None
        if found != expected:
            raise ValueError(
                f"Cannot restore {directory}: at {paths.shown(name)} it has "
                f"{found or 'no hi value'}, but the template has {expected or 'a plain array'}. "
                "Give a template with the saved types, or restore without one."
            )


def _joined(tree: object, saved: Mapping[_Name, Any]) -> Tree:
    """A tree that was restored without a template, with its hi values put together."""

    def join(keys: _graphs.KeyPath, node: Tree) -> object:
        ty = saved.get(_name(keys))
        return node if ty is None else from_arrays(Parts(tuple(node["components"]), ty))

    is_value = lambda keys, _: _name(keys) in saved
    return jax.tree.map_with_path(join, tree, is_leaf=is_value, is_leaf_takes_path=True)


def _without_objects(tree: object) -> object:
    """The tree itself or, if it has NNX modules or ties, nested dicts with each leaf once."""
    if not any(map(_graphs.is_object, jax.tree.leaves(tree, _graphs.is_object))):
        return tree
    graph = _graphs.Graph(tree)
    places = graph.places()
    if not any(map(_graphs.is_module, graph.objects)) and all(len(r) == 1 for r in places.values()):
        return tree
    nested: dict[str, Any] = {}
    for (index, position), routes in places.items():
        *parents, last = _name(routes[0])
        node = nested
        for key in parents:
            node = node.setdefault(key, {})
        node[last] = graph.shells[index].items[position]
    return nested


def _with_objects(like: object, nested: object) -> Tree:
    """Undo `_without_objects(like)`."""
    graph, leaves = _graphs.Graph(like), _named_leaves(nested)
    for (index, position), routes in graph.places().items():
        graph.shells[index].items[position] = leaves[_name(routes[0])]
    return _graphs.Builder(graph.shells, {}).build()
