"""`quantize_tree`."""

import itertools
from collections.abc import Callable
from typing import Any

import jax

import hijax
from hijax.typing import Tree, Value
from hijax_qarray._array.qarray import QArray
from hijax_qarray._array.quantize import Axis, quantize
from hijax_qarray._codec import formats


def quantize_tree(
    tree: Tree,
    format: str = "int8",
    *,
    select: str | Callable[[str, Any], bool],
    axis: Axis | Callable[[str, Any], Axis],
    **options: Any,
) -> Any:
    """Quantize the chosen arrays of a pytree, such as a model's parameters.

    Args:
        tree: Any pytree.
        format: As for `quantize`.
        select: A regular expression that is searched in each array's "a/b/c" path, or a function
            of that path and the array, as for `hijax.map_selected`.
        axis: The input axis of the weights, or a function of the path and array that gives it. It
            is -2 for Flax's `Dense` and -1 for Equinox's `Linear`.
        **options: Passed to `quantize`. A `key` is split among the arrays.
    """
    formats.lookup(format)
    key, count = options.pop("key", None), itertools.count()

    def convert(path: str, leaf: Value) -> QArray:
        own = None if key is None else jax.random.fold_in(key, next(count))
        shared = axis(path, leaf) if callable(axis) else axis
        return quantize(leaf, format, axis=shared, key=own, **options)

    return hijax.map_selected(convert, tree, select)
