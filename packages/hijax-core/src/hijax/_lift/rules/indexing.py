"""Rewriting the equations that read or write chosen entries of a lazy array."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hijax import operations as ops
from hijax._jax import tracing, values, windows
from hijax._lift import deferred, lazy, out_of_bounds
from hijax._lift.lazy import Lazy
from hijax._lift.rules import entrywise, layout
from hijax._lift.site import Site, rewrite, skips_zeros
from hijax._transforms import axis_types, control
from hijax._types.derived import DerivedType
from hijax.typing import Type, Value


def _is_vector(sizes: Iterable[int]) -> bool:
    return sum(size != 1 for size in sizes) <= 1


def _is_entrywise(ty: Type) -> bool:
    return isinstance(ty, DerivedType) and all(map(ty.is_batch_axis, range(ty.ndim)))


def _as_rows(source: Lazy, rows: Value, is_lookup: bool) -> Value:
    """Rows of a matrix are what the program wants, so computing them is not reported.

    Those at indices that are computed, as an embedding's are, go on to be used as activations. They
    become an array at once, so that the code which gets them from `table[tokens]` need not be lifted.
    """
    if not isinstance(rows, Lazy) or not rows.type.is_implicit:
        return rows
    if not _is_entrywise(source.type):
        rows = rows.noting(is_rows=True)
        return rows.dense() if is_lookup else rows
    # Such a value has no rows to decode: a piece of it is just a smaller value.
    return rows if _is_vector(source.shape) else rows.noting(is_rows=True)


@rewrite.register
def _slice(op: ops.Slice, site: Site, x: Lazy) -> Value:
    if site.changes_nothing:
        return x
    is_row = _is_vector(site.equation.out_types[0].shape)
    result = layout.sharded_as_declared(site, layout.select(site, op, x, is_rows=is_row))
    return _as_rows(x, result, is_lookup=False) if is_row else result


@rewrite.register
def _dynamic_slice(window: windows.DynamicSlice, site: Site, x: Value, *starts: Value) -> Value:
    if any(map(lazy.is_lazy, starts)):
        return None
    sizes = window.sizes
    cut = [axis for axis, size in enumerate(sizes) if size != x.shape[axis]]
    is_rows = _is_vector(sizes) or (
        len(cut) == 1 and _is_vector(x.shape[: cut[0]] + x.shape[cut[0] + 1 :])
    )
    result: Any = None if 0 in sizes else x
    for axis in cut:
        if result is not None:
            start = windows.widened(deferred.plain(starts[axis]))
            indices = jnp.clip(start, 0, x.shape[axis] - sizes[axis])
            indices += jnp.arange(sizes[axis], dtype=start.dtype)
            result = layout.select(site, ops.Take(axis), result, indices, is_rows=is_rows)
    is_lookup = any(deferred.constant(starts[axis]) is None for axis in cut)
    return _as_rows(x, result, is_lookup) if _is_vector(sizes) else result


@rewrite.register
def _on_any_mesh(
    reading: windows.Lookup | windows.Write, site: Site, x: Value, starts: Value, *updates: Value
) -> Value:
    """A gather or scatter. On an explicit mesh every device gets every index, since no rule is told
    how its result should be sharded."""
    if isinstance(starts, Lazy):
        return None
    index: Callable[..., Value] = _scatter if updates else _gather
    types, (out,) = site.equation.in_types, site.equation.out_types
    if not any(any(values.partitions(ty)) for ty in (*types, out)):
        return index(site, reading, x, starts, *updates)
    site.obstacle = "it indexes along a sharded axis, or the type cannot with this sharding"
    if any(values.partitions(types[0])[axis] for axis in reading.windows.cut):
        return None if updates else _across_shards(site, reading, x, deferred.whole(starts))
    if any(values.partitions(types[1])):
        starts = jax.reshard(deferred.whole(starts), types[1].sharding.update(spec=jax.P()))
    try:
        result = index(site, reading, x, starts, *updates)
    except values.ShardingTypeError:
        return None
    if isinstance(result, Lazy):
        result = result.in_order()
    return layout.sharded_as_declared(site, result)


def _across_shards(site: Site, lookup: Any, x: Lazy, starts: Value) -> Value:
    """A lookup along a sharded axis. The compiler exchanges only the components that are chosen."""
    if (settled := x.settled()) is None or not x.type.is_implicit:
        return None

    def look_up(value: Value, starts: Value) -> Value:
        found = _gather(site, lookup, Lazy(value, x.origin), starts)
        return None if found is None else site.force(found)

    out_sharding = site.equation.out_types[0].sharding
    return axis_types.auto_axes(look_up, out_sharding=out_sharding)(settled.value, starts)


def _gather(site: Site, lookup: windows.Lookup, x: Lazy, starts: Value) -> Value:
    grid, cut, whole = lookup.windows.grid, lookup.windows.cut, lookup.windows.whole
    indices, counts = lookup.windows.indices(deferred.plain(starts))
    spans = [size for label, size in grid.items() if label >= 0]
    is_rows = _is_vector(x.shape[axis] for axis in whole) and _is_vector(spans)
    rows, place = None, cut[0]
    if len(cut) == 1:
        rows = layout.select(site, ops.Take(place), x, *indices, is_rows=is_rows)
    if rows is None:
        rows, place = layout.select(site, ops.Gather(cut), x, *indices, is_rows=is_rows), 0
    if rows is None:
        return None
    rows = _as_rows(x, rows, is_lookup=True) if is_rows else rows
    if counts is not None and lookup.fill is None:
        rows, counts = out_of_bounds.without_gradient(rows, counts.ravel(), place), None
    labels = [*whole[:place], *grid, *whole[place:]]
    shape = [grid[label] if label in grid else x.shape[label] for label in labels]
    result = layout.reshape(site, rows, shape)
    result = site.force(rows).reshape(shape) if result is None else result
    if counts is not None:
        mask = counts.reshape([grid.get(label, 1) for label in labels])
        result = _filled(site, result, mask, lookup.fill)
    return layout.transpose(result, list(map(labels.index, lookup.windows.labels)))


def _filled(site: Site, rows: Value, mask: Value, fill: Any) -> Value:
    """Put `fill` where an index was out of bounds."""
    dtype = site.equation.out_types[0].dtype
    if isinstance(rows, Lazy) and not rows.type.is_implicit:
        found = site.attempt(ops.Where(), mask, rows, np.asarray(fill, dtype))
        if found is not None:
            return found
    elif isinstance(rows, Lazy) and fill != fill and not rows.origin.is_rows:
        factor = jnp.where(mask, jnp.ones((), dtype), jnp.asarray(fill, dtype))
        cut_off = _without_derivative(site, rows, mask)
        if (
            cut_off is not None
            and (result := entrywise.multiply(site, cut_off, factor)) is not None
        ):
            return result
    site.obstacle = 'an index out of bounds would be filled in. Pass mode="clip"'
    return jnp.where(mask, site.force(rows), jnp.asarray(fill, dtype))


def _without_derivative(site: Site, rows: Lazy, kept: Value) -> Lazy | None:
    """The same rows, with no derivative outside `kept`, which would be NaN times something."""
    if not tracing.may_be_differentiated():
        return rows
    bare = rows.but(wider=None, factors=())
    found = site.attempt(ops.Where(), kept, bare, control.stop_gradient(bare))
    return rows.but(value=found.value, order=None) if isinstance(found, Lazy) else None


def _scatter(site: Site, write: windows.Write, x: Value, starts: Value, updates: Value) -> Value:
    found, starts = write.windows, deferred.plain(starts)
    result = _as_one_block(site, found, x, starts, updates) if write.combine == "set" else None
    if result is not None or not found.cut:
        return result
    indices, counts = found.indices(starts)
    if counts is not None:
        indices[0] = jnp.where(counts.ravel(), indices[0], found.shape[found.cut[0]])
    shape = [math.prod(found.grid.values()), *(found.shape[axis] for axis in found.whole)]
    clears = (
        write.combine == "set" and len(found.shape) == len(shape) == 2 and deferred.is_zero(updates)
    )
    if clears and skips_zeros(x):
        updates = site.as_sparse(updates, x, shape)
    else:
        order = list(map(found.labels.index, [*found.grid, *found.whole]))
        updates = layout.transpose(updates, order)
    if (updates := layout.reshape(site, updates, shape)) is None:
        return None
    return site.attempt(ops.Scatter(found.cut, write.combine), x, updates, *indices)


def _as_one_block(
    site: Site, found: windows.Windows, x: Value, starts: Value, updates: Value
) -> Value:
    """Write one window that is sure to be written as an `UpdateSlice`."""
    is_one = all(size == 1 for label, size in found.grid.items() if label < 0)
    is_sure = found.clamps or not found.columns or found.known_starts(starts) is not None
    if not is_one or not is_sure or (block := layout.reshape(site, updates, found.sizes)) is None:
        return None
    given = dict(zip(found.columns, starts.reshape(len(found.columns))))
    corner = [given.get(axis, np.zeros((), starts.dtype)) for axis in range(len(found.shape))]
    return site.attempt(ops.UpdateSlice(), x, block, *corner)
