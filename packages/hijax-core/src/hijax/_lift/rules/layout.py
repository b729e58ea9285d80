"""Rewriting the equations that rearrange, cut, join or place a lazy array."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hijax import operations as ops
from hijax._jax import lowering, records, tracing, values
from hijax._lift import deferred, lazy
from hijax._lift.lazy import Lazy
from hijax._lift.site import Site, rewrite
from hijax._transforms import control, placement
from hijax._types.parts import close_tree, is_opened, open_tree
from hijax.typing import Tree, Value


def shape_of(x: Value) -> tuple[int, ...]:
    if isinstance(x, deferred.Deferred):
        return x.equation.out_types[0].shape
    return x.shape if isinstance(x, Lazy) else values.typeof(x).shape


def select(site: Site, op: ops.Operation, x: Value, *indices: Value, is_rows: bool = False) -> Tree:
    """Apply an operation that only picks or rearranges entries, ahead of a waiting cast or scaling."""
    if not isinstance(x, Lazy) or (x.wider is None and not x.factors):
        return site.attempt(op, x, *indices, is_rows=is_rows)
    factors = [selected(op, factor, x.shape, indices) for factor in x.factors]
    if any(factor is None for factor in factors):
        return None
    result = site.attempt(op, x.but(wider=None, factors=()), *indices, is_rows=is_rows)

    def finish(y: Value) -> Value:
        if isinstance(y, Lazy):
            return y.but(wider=x.wider, factors=factors).noting(scaled_by=x.origin.scaled_by)
        y = y if x.wider is None else lax.convert_element_type(y, x.wider)
        for factor in factors:
            y = lax.mul(y, factor)
        return y

    return jax.tree.map(finish, result, is_leaf=lazy.is_lazy)


def selected(
    op: ops.Operation, factor: Value, shape: Sequence[int], indices: Sequence[Value]
) -> Value:
    """What becomes of a waiting factor, or None if it would have to grow."""
    match op:
        case ops.Take(axis):
            return factor if factor.shape[axis] == 1 else op(factor, *indices)
        case ops.Slice():
            bounds = zip(op.start, op.stop, op.step)
            cuts = [(0, 1, 1) if size == 1 else cut for size, cut in zip(factor.shape, bounds)]
            return lax.slice(factor, *zip(*cuts))
        case ops.Reshape(new) if [n for n in shape if n != 1] == [n for n in new if n != 1]:
            sizes = iter(own for own, size in zip(factor.shape, shape) if size != 1)
            return lax.reshape(factor, [1 if size == 1 else next(sizes) for size in new])
        case ops.Reshape(new) if all(isinstance(size, int) and size for size in shape):
            return _reshaped_factor(factor, shape, new)
    return None


def _reshaped_factor(factor: Value, old: Sequence[int], new: Sequence[int]) -> Value:
    """Spread a factor over the least run of axes that both shapes have, unless that is all of them."""
    before, after = ([math.prod(s[:n]) for n in range(len(s) + 1)] for s in (old, new))
    varying = [axis for axis, size in enumerate(factor.shape) if size != 1] or [len(old)]
    low = max(n for n in before[: varying[0] + 1] if n in after)
    high = min((n for n in before[varying[-1] + 1 :] if n in after), default=low)
    if high // low == before[-1]:
        return None
    own = lambda shape, ends: [n if low < end <= high else 1 for n, end in zip(shape, ends[1:])]
    return lax.reshape(jnp.broadcast_to(factor, own(old, before)), own(new, after))


def reshape(site: Site, x: Value, shape: Sequence[int]) -> Value:
    if x is None or shape_of(x) == tuple(shape):
        return x
    return select(site, ops.Reshape(tuple(shape)), x)


def transpose(x: Value, permutation: Sequence[int]) -> Value:
    if isinstance(x, Lazy):
        return x.transposed(permutation)
    is_same = list(permutation) == sorted(permutation)
    return x if is_same else lax.transpose(deferred.whole(x), permutation)


@rewrite.register
def _transpose(op: ops.Transpose, site: Site, x: Lazy) -> Lazy:
    return x.transposed(op.permutation)


@rewrite.register
def _rearrange(op: ops.Reshape | ops.Reverse, site: Site, x: Lazy) -> Value:
    if isinstance(op, ops.Reshape) and site.changes_nothing:
        return x
    try:
        return sharded_as_declared(site, select(site, op, x))
    except values.ShardingTypeError:  # No rule is told the `out_sharding` that JAX would need.
        site.obstacle = "the type cannot be reshaped so with this sharding"
        return None


@rewrite.register
def _broadcast(spread: records.Spread, site: Site, x: Lazy) -> Value:
    sizes, shape = dict(zip(spread.axes, x.shape)), site.equation.out_types[0].shape
    result = reshape(site, x, [sizes.get(axis, 1) for axis in range(len(shape))])
    if result is not None and shape_of(result) != shape:
        result = select(site, ops.Broadcast(shape), result)
    return sharded_as_declared(site, result)


@rewrite.register
def _tile(tile: records.Tile, site: Site, x: Value) -> Value:
    for axis, count in enumerate(tile.counts):
        if count != 1 and x is not None:
            x = site.attempt(ops.Concatenate(axis), *[x] * count) if count else None
    return x


@rewrite.register
def _split(op: ops.Split, site: Site, x: Lazy) -> Sequence[Any] | None:
    if not x.factors and (pieces := select(site, op, x)) is not None:
        return pieces
    pieces, start = [], 0
    for size in op.sizes:
        bounds = [(start, start + size) if n == op.axis else (0, m) for n, m in enumerate(x.shape)]
        cut = ops.Slice(*zip(*bounds), step=(1,) * len(bounds))  # type: ignore[misc]
        if (piece := select(site, cut, x)) is None:
            return None
        pieces.append(piece)
        start += size
    return pieces


@rewrite.register
def _unstack(unstack: records.Unstack, site: Site, x: Lazy) -> Sequence[Any] | None:
    axis = unstack.axis
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    pieces = _split(ops.Split(axis, (1,) * x.shape[axis]), site, x) or [None]
    pieces = [reshape(site, piece, shape) for piece in pieces]
    return None if any(piece is None for piece in pieces) else pieces


@rewrite.register
def _stack(op: ops.Stack, site: Site, *operands: Value) -> Tree:
    if (result := site.attempt(op, *operands)) is not None:
        return result
    shape = shape_of(operands[0])
    pieces = [reshape(site, x, (*shape[: op.axis], 1, *shape[op.axis :])) for x in operands]
    if any(piece is None for piece in pieces):
        return None
    return site.attempt(ops.Concatenate(op.axis), *pieces)


@rewrite.register
def _move(how: records.Move, site: Site, *given: Value) -> Sequence[Any] | None:
    operands, results = list(map(deferred.whole, given)), None
    if how.kind == "label":
        results = _labelled(operands, how.argument) if how.argument else operands
    elif how.kind == "stop_gradient":
        results = control.stop_gradient(operands)
    elif how.kind == "vary":
        (x,) = operands
        factors = [values.vary(factor, how.argument) for factor in x.factors]
        results = [x.but(value=placement.vary(x.value, how.argument), factors=factors)]
    else:
        results = [_placed(site, how.kind, x, to) for x, to in zip(operands, how.argument)]
    return None if any(result is None for result in results) else list(results)


def _labelled(operands: Sequence[Any], label: Any) -> Sequence[Any]:
    """Label the components, and not the carriers, which nothing may keep alive."""
    opened = open_tree(operands, tracing.may_be_differentiated())
    leaves, tree = jax.tree.flatten(opened, is_leaf=is_opened)
    parts = [x.components if is_opened(x) else None if lowering.is_hi(x) else x for x in leaves]
    labelled = [
        dataclasses.replace(x, components=new) if is_opened(x) else x if new is None else new
        for x, new in zip(leaves, label(parts))
    ]
    return close_tree(tree.unflatten(labelled))


def _placed(site: Site, kind: str, x: Value, target: object) -> Value:
    place = getattr(placement, kind)
    if not isinstance(x, Lazy):
        return place(x, target)
    ordered = x.in_order() if isinstance(target, jax.NamedSharding) else x
    if ordered is None or x.factors:
        site.obstacle = x.obstacle
        return None
    try:
        return ordered.but(value=place(ordered.value, target))
    except (TypeError, ValueError) as error:
        site.obstacle = f"the type cannot be placed so, though its array can ({error})"
        return None


def sharded_as_declared(site: Site, result: Any) -> Value:
    """Apply the `out_sharding` of a reshape or broadcast, which no rule is told."""
    (declared,) = site.equation.out_types
    if result is None or declared.sharding.mesh.empty or getattr(result, "order", None):
        return result
    found = lowering.dense_type(result.type if isinstance(result, Lazy) else values.typeof(result))
    if values.partitions(found) == values.partitions(declared):
        return result
    return _placed(site, "reshard", result, declared.sharding)
