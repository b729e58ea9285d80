"""`save`: from a tree to tensors and the JSON that describes them."""

import enum
import json
import math
import os
import struct
from typing import Any

import jax
import numpy as np

from hijax._adapter import values
from hijax._protocol import lowering
from hijax._protocol.lowering import is_hi, stands_for_array
from hijax._storage import container, contents, dtypes, paths
from hijax._storage.named import NamedTypes
from hijax._storage.paths import Path
from hijax._types.derived import DerivedType


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a pytree of arrays, hi values, numbers and strings to one safetensors file.

    The file is replaced in one step, so a failure or a kill leaves any earlier file whole. Leaves
    of a model that are code, such as its activation functions, are left for `load`'s `like`. A
    Flax NNX variable that several layers share is stored once.

    Raises:
        TypeError: `path` is not a path, or a leaf or key cannot be stored. Nothing has been written.
        ValueError: The tree is too deep, or its description too large.
        OSError: The file cannot be written.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            "The path comes first, as in hijax.save(path, tree), but the first argument is of "
            f"type {type(path).__name__}."
        )
    path = os.fsdecode(path)
    encoder = _Encoder()
    document = {"version": contents.VERSION, "tree": encoder.tree(tree, paths.ROOT, False)}
    if encoder.shared:
        document["shared"] = encoder.shared
    metadata = json.dumps(document, separators=(",", ":"), allow_nan=False)
    tensors = {name: dtypes.to_tensor(*array) for name, array in encoder.arrays.items()}
    container.write(path, tensors, metadata)


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, tuple[Any, str]] = {}
        self.shared: list[list[object]] = []
        self._stored_at: dict[object, Path] = {}
        self._types = NamedTypes()

    def tree(self, node: Any, route: paths.Route, in_model: bool) -> Any:
        path = route.path
        _check_depth(len(path), path)
        if route.leads_back_to(node):
            return {"omitted": type(node).__name__}
        if (found := paths.branch(node)) is not None:
            in_model |= type(node) is not found.plain
            items = found.children.items()
            children = [self.tree(child, route.child(node, key), in_model) for key, child in items]
            return _container(found, children, path, len(path))
        if isinstance(node, values.Tracer):
            raise _refusal(path, "it is a tracer. Call save outside jit and other transformations.")
        is_array = isinstance(node, jax.Array | np.ndarray | np.generic) and not isinstance(
            node, str
        )
        if is_array or is_hi(node):
            if (first := self._stored_at.setdefault(route.slot, path)) != path:
                self.shared.append([_key(at, at, 0) for at in (path, first)])
                return {"omitted": "shared"}
            return (
                {"array": self._array(node, path)}
                if is_array
                else {"value": self._value(node, path)}
            )
        if _is_scalar(node) and not (in_model and isinstance(node, enum.Enum)):
            return _scalar(node)
        if in_model and paths.is_code(node):
            return {"omitted": type(node).__name__}
        raise _refusal(
            path,
            f"it is a {type(node).__name__}. A file holds arrays, hi values, numbers, strings, "
            "bytes and None. Leave it out, or register its class as a pytree.",
        )

    def _array(self, array: Any, path: Path) -> dict[str, str]:
        if isinstance(array, np.ma.MaskedArray):
            raise _refusal(path, "it is a masked array. Save its data and its mask separately.")
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            raise _refusal(
                path, "other processes hold part of it. Gather it, or use hijax.orbax.Checkpointer."
            )
        dtype = _dtype_name(array.dtype, path)
        fields = {"tensor": self._free_name(path)}
        self.arrays[fields["tensor"]] = array, dtype
        if dtype not in dtypes.NATIVE.values():
            fields["dtype"] = dtype
        if not isinstance(array, jax.Array):
            fields["form"] = "scalar" if isinstance(array, np.generic) else "numpy"
        elif values.typeof(array).weak_type:
            fields["form"] = "weak"
        return fields

    def _free_name(self, path: Path) -> str:
        name = paths.joined(path).encode(errors="backslashreplace").decode() or "value"
        unique, count = name, 1
        while unique in self.arrays or unique == "__metadata__":
            count += 1
            unique = f"{name}~{count}"
        return unique

    def _value(self, value: Any, path: Path) -> dict[str, Any]:
        placed = values.typeof(value)
        arrays, ty = list(placed.lower_val(value)), lowering.unplaced(placed)
        if not all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in arrays) or any(
            isinstance(x, values.Tracer) for x in arrays
        ):
            raise _refusal(path, f"the components of this {ty} are not concrete arrays.")
        encoded = self._params(ty, path, 0)
        # A file that cannot be read back must not replace one that can.
        avals = [contents.StoredArrayType(_dtype_name(x.dtype, path), x.shape) for x in arrays]
        try:
            self._types.build(contents.read_type(encoded), avals, paths.shown(path))
        except ValueError as error:
            raise _refusal(path, f"it would not load again, because {error}") from error
        components = [self._array(x, (*path, *own)) for x, own in zip(arrays, _component_paths(ty))]
        shape = list(lowering.dense_type(ty).shape) if stands_for_array(ty) else None
        return {**encoded, "components": components, "label": ty.str_short(), "shape": shape}

    def _params(self, node: Any, path: Path, depth: int) -> Any:
        _check_depth(depth, path)
        if isinstance(node, values.ShapedArray):
            shape = list(map(int, node.shape))
            return {"array_type": {"dtype": _dtype_name(node.dtype, path), "shape": shape}}
        if lowering.is_hi_type(node):
            if type(node) not in self._types.names:
                raise _refusal(
                    path,
                    f"no plugin names the type {type(node).__name__}, so `load` could not find it. "
                    "Return it from a plugin's `hijax_types` hook; `hijax.register_plugin` adds a "
                    "plugin without installing one.",
                )
            try:
                params = node.to_json()
            except NotImplementedError as error:
                raise _refusal(path, str(error)) from None
            name = self._types.names[type(node)]
            return {"type": {"name": name, "params": self._params(params, path, depth + 1)}}
        if _is_scalar(node):
            return _scalar(node)
        if (found := paths.branch(node)) is None or type(node) is not found.plain:
            raise _refusal(path, f"its type's `to_json` returned {node!r}, which is not JSON data.")
        children = [self._params(child, path, depth + 1) for child in found.children.values()]
        return _container(found, children, path, depth)


def _refusal(path: Path, reason: str) -> TypeError:
    return TypeError(f"Cannot save {paths.shown(path)}: {reason}")


def _check_depth(depth: int, path: Path) -> None:
    if depth > contents.MAX_DEPTH:
        raise ValueError(
            f"Cannot save {paths.shown(path)}: it is nested more than {contents.MAX_DEPTH} levels "
            "deep, which is the limit. Flatten the tree, and check that it does not contain itself."
        )


def _dtype_name(dtype: Any, path: Path) -> str:
    if (name := dtypes.name_of(dtype)) is None:
        raise _refusal(path, f"its dtype, {dtype}, is not one of JAX's own. Convert it.")
    return name


def _component_paths(ty: Any) -> list[Path]:
    if not isinstance(ty, DerivedType):
        return [(i,) for i in range(len(ty.lo_ty()))] if lowering.is_hi_type(ty) else [()]
    fields = zip(ty._declaration.components, ty.components)
    return [(name, *rest) for name, aval in fields for rest in _component_paths(aval)]


def _container(found: paths.Branch, children: list[Any], path: Path, depth: int) -> Any:
    if found.plain is dict:
        keys = [_key(key, path, depth + 1) for key in found.children]
        return {"dict": [[key, child] for key, child in zip(keys, children)]}
    return {"tuple": children} if found.plain is tuple else children


def _key(key: Any, path: Path, depth: int) -> Any:
    _check_depth(depth, path)
    if isinstance(key, tuple):
        return {"tuple": [_key(part, path, depth + 1) for part in key]}
    if _is_scalar(plain := key.item() if isinstance(key, np.generic) else key):
        return _scalar(plain)
    raise _refusal(
        path,
        f"its key {key!r} is a {type(key).__name__}, which loading would have to import. Use a "
        "string, number, bytes, None or a tuple of those.",
    )


def _is_scalar(x: Any) -> bool:
    return x is None or isinstance(x, int | float | complex | str | bytes)


def _scalar(x: Any) -> Any:
    if isinstance(x, bytes):
        return {"bytes": x.hex()}
    if isinstance(x, complex):
        return {"complex": struct.pack(">dd", x.real, x.imag).hex()}
    if isinstance(x, float) and not math.isfinite(x):
        return {"float": struct.pack(">d", x).hex()}
    return x
