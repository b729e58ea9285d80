"""Good options for `quantize`, given a format and what the model does with a weight."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

import hijax
from hijax_qarray._array.quantize import quantize
from hijax_qarray._codec import formats
from hijax_qarray._models.tracing import Found

# An array with fewer entries has too little to gain.
LEAST_SIZE = 1024
# The most that scales may add to each entry, in bits, when the choice of groups is ours.
_MOST_EXTRA = 1
# The scales of shorter groups would take more than that.
_SHORTEST_GROUP = 16


def plan(weight: Found, format: str, options: Mapping[str, Any]) -> dict[str, Any] | None:
    """The keywords of `quantize`, or None if its scales would take too much. `options` win."""
    given = _defaults(format, options) | dict(options)
    if "axis" in options:
        return given
    nominal = formats.lookup(format).grid.bits
    # Groups that the caller chose may cost more, but not as much as the codes twice over.
    is_chosen = "group_size" in options or "scale_dtype" in options
    most = most_bits(nominal) if is_chosen else nominal + _MOST_EXTRA
    candidates = (given | groups for groups in _groupings(weight, format, options))
    return next((c for c in candidates if true_bits(weight.leaf, format, c) <= most), None)


def most_bits(nominal: int) -> float:
    """Beyond this many bits for an entry, a format's name would mislead."""
    return 2 * nominal + 2


def true_bits(x: jax.Array | np.ndarray, format: str, options: Mapping[str, Any]) -> float:
    """What `quantize` would store for each entry of `x`, scales and padding included."""
    names = "axis", "group_size", "symmetric", "scale_dtype"
    hashable = lambda value: tuple(value) if isinstance(value, list) else value
    layout = tuple((name, hashable(options[name])) for name in names if name in options)
    return 8 * _nbytes(x.shape, x.dtype, format, layout) / max(x.size, 1)


@functools.lru_cache(maxsize=1024)
def _nbytes(
    shape: tuple[int, ...], dtype: np.dtype, format: str, layout: tuple[tuple[str, Any], ...]
) -> int:
    convert = functools.partial(quantize, format=format, **dict(layout))
    (ty,) = jax.make_jaxpr(convert)(jax.ShapeDtypeStruct(shape, dtype)).out_avals
    return hijax.nbytes(ty)


def _has_shifts(format: str, options: Mapping[str, Any]) -> bool:
    return formats.lookup(format).grid.low >= 0 or not options.get("symmetric", True)


def _defaults(format: str, options: Mapping[str, Any]) -> dict[str, Any]:
    definition = formats.lookup(format)
    if definition.scales or (definition.grid.bits == 8 and not options.get("group_size")):
        return {}
    # Unlike float16, this holds the scale of any float32 weight. Codes are fitted to it as rounded.
    found: dict[str, Any] = {"scale_dtype": "bfloat16"}
    # A grid that reaches further below zero than above has a level to spare for the largest entry.
    if -definition.grid.low > definition.grid.high and not _has_shifts(format, options):
        found["calibration"] = "signed"
    return found


def _groupings(weight: Found, format: str, options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Values of `axis` and `group_size`, the most accurate and quickest first."""
    definition, shape = formats.lookup(format), weight.leaf.shape
    # Groups run along the innermost input. A window's places are few, and differ most in size.
    order = sorted(weight.inputs, key=lambda axis: (axis in weight.window, -axis))
    if definition.group_size:
        yield from ({"axis": axis} for axis in order)
        return
    usual = None if definition.grid.bits == 8 else 64 if _has_shifts(format, options) else 32
    size = options.get("group_size", usual)
    if size is not None and not (isinstance(size, int | np.integer) and size > 0):
        raise ValueError(f"group_size={size!r} must be a positive integer, unless `axis` is given.")
    if size is not None:
        for axis in order:
            cut = weight.cuts[axis] if weight.cuts[axis] < shape[axis] else 0
            if (fitting := _fitting(int(size), cut)) and fitting <= shape[axis]:
                yield {"axis": axis, "group_size": fitting}
                if "group_size" in options:
                    return
    for count in range(1 if size else len(order), len(order) + 1):
        yield {"axis": tuple(sorted(order[:count])), "group_size": None}


def _fitting(size: int, cut: int) -> int | None:
    """The length of group nearest to `size` that divides `cut`. Kernels like multiples of 16."""
    if not cut or cut % size == 0:
        return size
    lengths = (n for n in range(_SHORTEST_GROUP, min(cut, 4 * size) + 1) if cut % n == 0)
    return min(lengths, key=lambda n: (n % 16 != 0, abs(math.log(n / size)), -n), default=None)
