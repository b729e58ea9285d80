"""What a file holds, read from its header without any plugin or tensor data."""

import dataclasses
import json
import struct
from typing import Any, TypeAlias

import numpy as np

from hijax._storage import dtypes, paths
from hijax._storage.container import Reader, Tensor
from hijax._storage.paths import MAX_DEPTH
from hijax.typing import Tree

# What `json.loads` gives. It comes from a file, so it is matched against patterns before use.
Json: TypeAlias = Any

VERSION = 1
# A hi value that has no revision was stored by a release before 0.2.
REVISION = 2
FORMS = ("jax", "weak", "numpy", "scalar")


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """An array. `form`, one of `FORMS`, says which kind of Python object it was."""

    tensor: Tensor
    dtype: str
    shape: tuple[int, ...]
    form: str = "jax"

    def held_as(self, where: str) -> np.dtype:
        """The dtype itself. `where` names the array in the error, if JAX has no such dtype."""
        if self.tensor.code not in dtypes.NATIVE:
            raise ValueError(f"{where} has the packed dtype {self.dtype}, which hijax cannot read.")
        return dtypes.from_name(self.dtype)


@dataclasses.dataclass(frozen=True)
class StoredArrayType:
    dtype: str
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class StoredType:
    """A hi type: its stable name, and `to_json`'s result with records in place of types."""

    name: str
    params: Tree


@dataclasses.dataclass(frozen=True)
class StoredValue:
    """A hi value. `label` and `shape` are only for display."""

    type: StoredType
    components: tuple[StoredArray, ...]
    label: str
    shape: tuple[int, ...] | None
    is_old: bool = True


@dataclasses.dataclass(frozen=True)
class Omitted:
    """A leaf, such as a function, that only `like=` can supply."""

    label: str


def read(file: Reader) -> Tree:
    """The saved tree, with the records above in place of its arrays and hi values."""
    if file.metadata is None:
        return {name: _plain(tensor) for name, tensor in sorted(file.tensors.items())}
    try:
        document = json.loads(file.metadata)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None
    except ValueError as error:
        raise ValueError(f"its hijax metadata is damaged: it is not JSON ({error}).") from None
    match document:
        case {"version": int(version)} if version > VERSION:
            raise ValueError(
                f"it has format version {version}, and this hijax-core reads up to version "
                f"{VERSION}. Upgrade hijax-core."
            )
        case {"version": 1, "tree": node}:
            unused = dict(file.tensors)
            tree = _with_shared(_node(node, unused, 0), document.get("shared", []))
        case _:
            raise _damaged(document, "a version and a tree")
    if unused:
        raise ValueError(
            f"its hijax metadata does not mention the tensor {next(iter(unused))!r}, so another "
            "program has changed the file."
        )
    return tree


def _with_shared(tree: Tree, pairs: Json) -> Tree:
    """The tree with each shared leaf's one record under all of its paths."""
    if not isinstance(pairs, list):
        raise _damaged(pairs, "a list of shared leaves")
    if not pairs:
        return tree
    found, records = dict(paths.leaves(tree)), {}
    for pair in pairs:
        match _node(pair, None, 0):
            case [tuple(at), tuple(first)] if (
                _is_key((at, first))
                and isinstance(found.get(at), Omitted)
                and isinstance(found.get(first), StoredArray | StoredValue)
            ):
                records[at] = found[first]
            case _:
                raise _damaged(pair, "the paths of an omitted leaf and of a stored one")
    return paths.map_leaves(records.get, tree)


def read_type(node: Json) -> StoredType:
    if not isinstance(found := _node(node, None, 0), StoredType):
        raise _damaged(node, "a type")
    return found


_TOO_DEEP = f"its hijax metadata is nested more than {MAX_DEPTH} levels deep, which is the limit."


def _damaged(found: Json, expected: str) -> ValueError:
    import reprlib

    return ValueError(f"its hijax metadata is damaged: {reprlib.repr(found)} is not {expected}.")


def _plain(tensor: Tensor) -> StoredArray:
    return StoredArray(tensor, dtypes.NATIVE.get(tensor.code, tensor.code), tensor.shape)


def _node(node: Json, unused: dict[str, Tensor] | None, depth: int) -> Tree:
    """Decode a node of the tree or, if `unused` is None, of a type's parameters."""
    if depth > MAX_DEPTH:
        raise ValueError(_TOO_DEEP)
    if isinstance(node, list):
        return [_node(child, unused, depth + 1) for child in node]
    if not isinstance(node, dict):
        return node
    match node if len(node) == 1 else None:
        case {"tuple": list(children)}:
            return tuple(_node(child, unused, depth + 1) for child in children)
        case {"dict": list(pairs)}:
            return _dict(pairs, unused, depth + 1)
        case {"float": str(bits)} if len(data := _bytes(bits)) == 8:
            return struct.unpack(">d", data)[0]
        case {"complex": str(bits)} if len(data := _bytes(bits)) == 16:
            return complex(*struct.unpack(">dd", data))
        case {"bytes": str(digits)}:
            return _bytes(digits)
        case {"type": {"name": str(name), "params": params}} if unused is None:
            return StoredType(name, _node(params, None, depth + 1))
        case {"array_type": {"dtype": str(dtype), "shape": shape}} if unused is None:
            return StoredArrayType(dtype, _shape(shape))
        case {"omitted": str(label)} if unused is not None:
            return Omitted(label)
        case {"array": fields} if unused is not None:
            return _array(fields, unused)
        case {
            "value": {
                "type": ty,
                "components": list(parts),
                "label": str(label),
                "shape": shape,
            } as fields
        } if unused is not None:
            components = tuple(_array(part, unused) for part in parts)
            shape = None if shape is None else _shape(shape)
            return StoredValue(
                read_type({"type": ty}), components, label, shape, "revision" not in fields
            )
    raise _damaged(node, "a node that can occur there")


def _bytes(digits: str) -> bytes:
    try:
        return bytes.fromhex(digits)
    except ValueError:
        raise _damaged(digits, "hexadecimal") from None


def _shape(shape: Json) -> tuple[int, ...]:
    if not isinstance(shape, list) or not all(type(n) is int and 0 <= n < 2**63 for n in shape):
        raise _damaged(shape, "a shape")
    return tuple(shape)


def _dict(pairs: list[Any], unused: dict[str, Tensor] | None, depth: int) -> dict[Any, Any]:
    found = {}
    for pair in pairs:
        if not isinstance(pair, list) or len(pair) != 2:
            raise _damaged(pair, "a key and a value")
        key = _node(pair[0], None, depth)
        if not _is_key(key) or key in found:
            raise _damaged(pair[0], "a new key")
        found[key] = _node(pair[1], unused, depth)
    return found


def _is_key(key: object) -> bool:
    if isinstance(key, tuple):
        return all(map(_is_key, key))
    return key is None or isinstance(key, int | float | complex | str | bytes)


def _array(fields: Json, unused: dict[str, Tensor]) -> StoredArray:
    if not isinstance(fields, dict) or not all(isinstance(x, str) for x in fields.values()):
        raise _damaged(fields, "an array")
    if (tensor := unused.pop(fields.get("tensor", "__metadata__"), None)) is None:
        raise _damaged(fields.get("tensor"), "a tensor of this file, or is used twice")
    if (form := fields.get("form", "jax")) not in FORMS:
        raise _damaged(form, f"one of {FORMS}")
    plain = _plain(tensor)
    if (dtype := fields.get("dtype")) is None:
        return dataclasses.replace(plain, form=form)
    held_as, added = dtypes.holder(dtype)
    rank = len(tensor.shape) - len(added)
    if plain.dtype != held_as or rank < 0 or tensor.shape[rank:] != added:
        raise ValueError(
            f"the tensor {tensor.name!r}, {plain.dtype}{list(tensor.shape)}, cannot hold an array "
            f"of {dtype}."
        )
    return StoredArray(tensor, dtype, tensor.shape[:rank], form)
