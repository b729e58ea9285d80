"""`save`: from a tree to tensors and the JSON that describes them."""

import enum
import json
import os
import warnings
from typing import Any

import jax
import numpy as np

from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi, stands_for_array
from hijax._storage import container, contents, dtypes, encoding, paths, readers
from hijax._storage.encoding import refusal
from hijax._storage.named import NamedTypes
from hijax._storage.paths import Path
from hijax._types.derived import DerivedType
from hijax.typing import Tree, Type, Value


def save(path: str | os.PathLike[str], tree: Tree) -> None:
    """Write a pytree of arrays, hi values, numbers and strings to one safetensors file.

    The file is replaced in one step, so a failure or a kill leaves any earlier file whole. Leaves
    of a model that are code, such as its activation functions, are left for `load`'s `like`. A
    Flax NNX variable that several layers share is stored once.

    The data first goes into a folder named `.hijax-partial-*` beside the file, and is synced to
    disk. A kill leaves that folder behind, and you can delete it. A GGUF file is never replaced,
    because its tokenizer and config would be lost.

    These come back from `load` as they were:

    - A hi value whose type a plugin names.
    - A JAX or NumPy array or scalar of one of JAX's dtypes, typed PRNG keys included. While
      `jax_enable_x64` is off, a 64-bit array loads as a NumPy array.
    - None, a bool, int, float, complex, str or bytes. In a plain container, an enum member that is
      also a number or a string comes back as that number or string.
    - A dict, list or tuple, in order. A key may be anything in the item above, or a tuple of those.

    Arrays on a CPU are written in place, so the process's peak memory grows by at most 0.15 times
    the file's size. Arrays that are sharded or on an accelerator are first copied to the host, all
    at once.

    Raises:
        TypeError: `path` is not a path, or a leaf or key cannot be stored. Nothing has been written.
        ValueError: The tree is too deep, or its description too large, or `path` is a GGUF file.
        OSError: The file cannot be written.
    """
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(
            "The path comes first, as in hijax.save(path, tree), but the first argument is of "
            f"type {type(path).__name__}."
        )
    path = os.fsdecode(path)
    if readers.is_gguf(path):
        raise ValueError(
            f"Cannot save {path}: it is a GGUF file, whose tokenizer and config would be lost. Name "
            "another file, or use hijax_hub.save_gguf."
        )
    if path.endswith(".gguf"):
        warnings.warn(
            f"{path} will be a safetensors file, despite its name. For a file that llama.cpp opens, "
            "use hijax_hub.save_gguf.",
            stacklevel=2,
        )
    encoder = _Encoder(tree)
    document = {"version": contents.VERSION, "tree": encoder.tree(tree, (), False)}
    if encoder.shared:
        document["shared"] = encoder.shared
    metadata = json.dumps(document, separators=(",", ":"), allow_nan=False)
    tensors = {name: dtypes.to_tensor(*array) for name, array in encoder.arrays.items()}
    container.write(path, tensors, metadata)


class _Encoder:
    def __init__(self, tree: Tree) -> None:
        self.arrays: dict[str, tuple[Any, str]] = {}
        self.shared: list[list[object]] = []
        graph = paths.graph_of(tree)
        self._cycles = graph.cycles()
        self._first = {path: own[0] for own in graph.places().values() for path in own[1:]}
        self._types = NamedTypes()

    def tree(self, node: Tree, path: Path, in_model: bool) -> contents.Json:
        encoding.check_depth(len(path), path)
        if path in self._cycles:
            return {"omitted": type(node).__name__}
        if (found := paths.branch(node)) is not None:
            in_model |= type(node) is not found.plain
            items = found.children.items()
            children = [self.tree(child, (*path, key), in_model) for key, child in items]
            return encoding.branch(found, children, path, len(path))
        if isinstance(node, values.Tracer):
            raise refusal(path, "it is a tracer. Call save outside jit and other transformations.")
        is_array = isinstance(node, jax.Array | np.ndarray | np.generic) and not isinstance(
            node, str
        )
        if is_array or is_hi(node):
            if (first := self._first.get(path)) is not None:
                self.shared.append([encoding.dict_key(at, at, 0) for at in (path, first)])
                return {"omitted": "shared"}
            return (
                {"array": self._array(node, path)}
                if is_array
                else {"value": self._value(node, path)}
            )
        if encoding.is_scalar(node) and not (in_model and isinstance(node, enum.Enum)):
            return encoding.scalar(node)
        if in_model and paths.is_code(node):
            return {"omitted": type(node).__name__}
        raise refusal(
            path,
            f"it is a {type(node).__name__}. A file holds arrays, hi values, numbers, strings, "
            "bytes and None. Leave it out, or register its class as a pytree.",
        )

    def _array(self, array: Value, path: Path) -> dict[str, str]:
        if isinstance(array, np.ma.MaskedArray):
            raise refusal(path, "it is a masked array. Save its data and its mask separately.")
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            raise refusal(
                path, "other processes hold part of it. Gather it, or use hijax.orbax.Checkpointer."
            )
        dtype = encoding.dtype_name(array.dtype, path)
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

    def _value(self, value: Value, path: Path) -> dict[str, Any]:
        placed = values.typeof(value)
        arrays, ty = list(placed.lower_val(value)), lowering.unplaced(placed)
        if not all(isinstance(x, jax.Array | np.ndarray | np.generic) for x in arrays) or any(
            isinstance(x, values.Tracer) for x in arrays
        ):
            raise refusal(path, f"the components of this {ty} are not concrete arrays.")
        encoded = encoding.hi_type(ty, arrays, self._types, path)
        components = [self._array(x, (*path, *own)) for x, own in zip(arrays, _component_paths(ty))]
        shape = list(lowering.dense_type(ty).shape) if stands_for_array(ty) else None
        shown = {"label": ty.str_short(), "shape": shape}
        return {**encoded, "components": components, **shown, "revision": contents.REVISION}


def _component_paths(ty: Type) -> list[Path]:
    if not isinstance(ty, DerivedType):
        return [(i,) for i in range(len(ty.lo_ty()))] if lowering.is_hi_type(ty) else [()]
    fields = zip(ty._declaration.components, ty.components)
    return [(name, *rest) for name, aval in fields for rest in _component_paths(aval)]
