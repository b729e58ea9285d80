"""Choosing the arrays of a pytree by their paths."""

import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from hijax._types.base import is_hi


def map_selected(
    f: Callable[[str, Any], Any], tree: Any, select: str | Callable[[str, Any], bool]
) -> Any:
    """Replace the chosen arrays and hi values of a pytree by `f(path, leaf)`.

    Args:
        f: Takes a leaf's path, such as "layers/0/kernel", and the leaf.
        tree: Any pytree.
        select: A regular expression that is searched in each path, or a function of the path and
            the leaf. Flax ends a boxed parameter's path in "/value", which an expression may
            ignore. Choosing nothing is an error.
    """
    pairs, structure = jax.tree.flatten_with_path(tree)
    leaves, seen, chosen = [leaf for _, leaf in pairs], [], False
    for index, (keys, leaf) in enumerate(pairs):
        if not isinstance(leaf, jax.Array | np.ndarray) and not is_hi(leaf):
            continue
        seen.append(path := jax.tree_util.keystr(keys, simple=True, separator="/"))
        if _is_selected(select, path, leaf):
            try:
                leaves[index], chosen = f(path, leaf), True
            except (TypeError, ValueError) as error:
                if type(error) in (TypeError, ValueError):
                    error.args = (f"At {path!r}, which `select` chose: {error}",)
                raise
    if not chosen:
        more = f", and {len(seen) - 20} more" if len(seen) > 20 else ""
        raise ValueError(f"select={select!r} matches no array. The paths are {seen[:20]}{more}.")
    return structure.unflatten(leaves)


def _is_selected(select: Any, path: str, leaf: Any) -> bool:
    if callable(select):
        return bool(select(path, leaf))
    try:
        return any(re.search(select, name) for name in (path, path.removesuffix("/value")))
    except re.error as error:
        raise ValueError(f"select={select!r} is not a regular expression: {error}.") from None
