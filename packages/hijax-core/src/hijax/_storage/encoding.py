"""The JSON for types, containers, keys and scalars, which `contents` reads back."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hijax._jax import lowering, values
from hijax._storage import contents, dtypes, paths
from hijax._storage.named import NamedTypes
from hijax._storage.paths import Path
from hijax.typing import Tree, Type


def hi_type(ty: Type, arrays: Sequence[jax.Array], types: NamedTypes, path: Path) -> dict[str, Any]:
    """The node for the type of the value at `path`, whose components are `arrays`."""
    encoded = _params(ty, types, path, 0)
    # A file that cannot be read back must not replace one that can.
    avals = [contents.StoredArrayType(dtype_name(x.dtype, path), x.shape) for x in arrays]
    try:
        types.build(contents.read_type(encoded), avals, paths.shown(path))
    except ValueError as error:
        raise refusal(path, f"it would not load again, because {error}") from error
    return encoded


def _params(node: Tree, types: NamedTypes, path: Path, depth: int) -> contents.Json:
    check_depth(depth, path)
    if isinstance(node, values.ShapedArray):
        shape = list(map(int, node.shape))
        return {"array_type": {"dtype": dtype_name(node.dtype, path), "shape": shape}}
    if lowering.is_hi_type(node):
        if type(node) not in types.names:
            raise refusal(
                path,
                f"no plugin names the type {type(node).__name__}, so `load` could not find it. "
                "Return it from a plugin's `hijax_types` hook; `hijax.register_plugin` adds a "
                "plugin without installing one.",
            )
        try:
            params = node.to_json()
        except NotImplementedError as error:
            raise refusal(path, str(error)) from None
        name = types.names[type(node)]
        return {"type": {"name": name, "params": _params(params, types, path, depth + 1)}}
    if is_scalar(node):
        return scalar(node)
    if (found := paths.branch(node)) is None or type(node) is not found.plain:
        raise refusal(path, f"its type's `to_json` returned {node!r}, which is not JSON data.")
    children = [_params(child, types, path, depth + 1) for child in found.children.values()]
    return branch(found, children, path, depth)


def refusal(path: Path, reason: str) -> TypeError:
    return TypeError(f"Cannot save {paths.shown(path)}: {reason}")


def check_depth(depth: int, path: Path) -> None:
    if depth > paths.MAX_DEPTH:
        raise ValueError(
            f"Cannot save {paths.shown(path)}: it is nested more than {paths.MAX_DEPTH} levels "
            "deep, which is the limit. Flatten the tree, and check that it does not contain itself."
        )


def dtype_name(dtype: np.dtype, path: Path) -> str:
    if (name := dtypes.name_of(dtype)) is None:
        raise refusal(path, f"its dtype, {dtype}, is not one of JAX's own. Convert it.")
    return name


def branch(found: paths.Branch, children: list[Any], path: Path, depth: int) -> contents.Json:
    if found.plain is dict:
        keys = [dict_key(key, path, depth + 1) for key in found.children]
        return {"dict": [[key, child] for key, child in zip(keys, children)]}
    return {"tuple": children} if found.plain is tuple else children


def dict_key(key: object, path: Path, depth: int) -> contents.Json:
    check_depth(depth, path)
    if isinstance(key, tuple):
        return {"tuple": [dict_key(part, path, depth + 1) for part in key]}
    if is_scalar(plain := key.item() if isinstance(key, np.generic) else key):
        return scalar(plain)
    raise refusal(
        path,
        f"its key {key!r} is a {type(key).__name__}, which loading would have to import. Use a "
        "string, number, bytes, None or a tuple of those.",
    )


def is_scalar(x: object) -> bool:
    return x is None or isinstance(x, int | float | complex | str | bytes)


def scalar(x: object) -> contents.Json:
    if isinstance(x, bytes):
        return {"bytes": x.hex()}
    if isinstance(x, complex):
        return {"complex": struct.pack(">dd", x.real, x.imag).hex()}
    if isinstance(x, float) and not math.isfinite(x):
        return {"float": struct.pack(">d", x).hex()}
    return x
