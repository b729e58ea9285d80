"""`quantize_tree`."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

import hijax
from hijax.typing import Tree, Value
from hijax_qarray._array.qarray import QArray
from hijax_qarray._array.quantize import Axis, quantize
from hijax_qarray._codec import formats
from hijax_qarray._models import planning

# With fewer entries, no axis may be long enough, and a few more bytes harm nothing.
_TINY = 256


def quantize_tree(
    tree: Tree,
    format: str = "int8",
    *,
    select: str | Callable[[str, Any], bool],
    axis: Axis | Callable[[str, Any], Axis],
    **options: Any,
) -> Any:
    """Quantize the chosen arrays of a pytree. For a model, `quantize_model` finds them for you.

    An array of 256 entries or more is refused if it would take more than about twice the bits of
    `format`, since its `axis` is almost surely wrong.

    Args:
        tree: Any pytree.
        format: As for `quantize`.
        select: A regular expression that is searched in each array's "a/b/c" path, or a function
            of that path and the array, as for `hijax.map_selected`.
        axis: The input axis of the weights, or a function of the path and array that gives it. It
            is 0 for Flax's `Dense` and its attention's query, key and value, and -1 for Equinox.
        **options: Passed to `quantize`. A `key` is split among the arrays.
    """
    formats.lookup(format)
    key, count = options.pop("key", None), itertools.count()

    def convert(path: str, leaf: Value) -> QArray:
        own = None if key is None else jax.random.fold_in(key, next(count))
        shared = axis(path, leaf) if callable(axis) else axis
        q = quantize(leaf, format, axis=shared, key=own, **options)
        _check_bits(q, format, {**options, "axis": shared})
        return q

    return hijax.map_selected(convert, tree, select)


def _check_bits(q: QArray, format: str, options: Mapping[str, Any]) -> None:
    ty, most = jax.typeof(q), planning.most_bits(formats.lookup(format).grid.bits)
    if any(map(jax.export.is_symbolic_dim, ty.shape)) or ty.size < _TINY:
        return
    if 8 * hijax.nbytes(ty) <= most * ty.size:
        return
    size = options.get("group_size")
    single = {**options, "group_size": max(size) if isinstance(size, Sequence) else size}
    fits = lambda axis: planning.true_bits(ty.dense, format, single | {"axis": axis}) <= most
    axes = sorted(filter(fits, range(ty.ndim)), key=lambda axis: -ty.shape[axis])
    fix = f"its input axis, such as axis={axes[0]}" if axes else "larger groups, or several axes"
    raise ValueError(
        f"with axis={options['axis']}, this {format} array of shape {ty.shape} would take "
        f"{8 * hijax.nbytes(ty) / ty.size:.1f} bits an entry, since few entries share each scale. "
        f"Pass {fix}. If it has few inputs, leave it out of `select`, as quantize_model would."
    )
