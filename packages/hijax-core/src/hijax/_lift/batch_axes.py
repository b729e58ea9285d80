"""The operations that every `@hitype` has: those that move data along its batch axes alone.

They act on each component in the same way.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hijax import operations as ops
from hijax._jax import lowering, tracing, values
from hijax._types import permute, split_join
from hijax._types.derived import DerivedType
from hijax.typing import Tree, Type, Value

# For each axis of a component, the axis of the value that it follows.
Axes = Sequence[int | None]
Rule = Callable[..., Tree] | None


def find(operation: ops.Operation, types: tuple[Type, ...]) -> Rule:
    return _find(operation, *types) if any(isinstance(t, DerivedType) for t in types) else None


def componentwise(template: Type, change: Callable[..., Value], *operands: Value) -> Value:
    """Apply `change(axes, *arrays)` to the operands' matching components and carriers."""
    ty, carry = values.typeof(operands[0]), tracing.may_be_differentiated()
    components, carriers = zip(*(split_join.split(x, carry) for x in operands))
    changed, carried = list(map(change, ty.component_axes(), *components)), []
    if carriers[0]:
        tangent = ty.to_tangent_aval()
        axes = tangent.component_axes() if lowering.is_hi_type(tangent) else [range(tangent.ndim)]
        axes = [tuple(a if a is not None and a < ty.ndim else None for a in own) for own in axes]
        carried = list(map(change, split_join.for_carriers(ty, axes), *carriers))
    return split_join.join(template, changed, carried)


def _are_batch(ty: Type, axes: Iterable[int]) -> bool:
    """Whether the value is a plain stack along each of these axes, and is not sharded there."""
    return isinstance(ty, DerivedType) and all(
        ty.is_batch_axis(axis)
        and all(axis in followed for followed in ty.component_axes())
        and values.partitions(ty.dense)[axis] is None
        for axis in axes
    )


def _element(ty: Type, axes: Sequence[int]) -> Type | None:
    """What a value is a stack of along `axes`, wherever it is placed."""
    if not _are_batch(ty, axes):
        return None
    try:
        return lowering.unplaced(ty.restructured(tuple(a for a in range(ty.ndim) if a not in axes)))
    except ValueError:
        return None


def _are_alike(types: Sequence[Type], axes: Sequence[int]) -> bool:
    elements = {_element(ty, axes) for ty in types}
    return len(elements) == 1 and None not in elements


def _along(axes: Axes, entries: Sequence[Any], other: Callable[[int], Any]) -> list[Any]:
    """For each axis of a component, the value's entry for it, or else `other(its position)`."""
    return [other(n) if a is None or entries[a] is None else entries[a] for n, a in enumerate(axes)]


@functools.singledispatch
def _find(operation: ops.Operation, *types: Type) -> Rule:
    return None


@_find.register
def _transpose(op: ops.Transpose, ty: Type) -> Rule:
    can = ty.can_restructure(op.permutation)
    return (lambda x: permute.transpose(x, op.permutation)) if can else None


@_find.register
def _take(op: ops.Take, ty: Type, _: Type) -> Rule:
    if not _are_batch(ty, [op.axis]):
        return None
    return lambda x, i: componentwise(ty, lambda axes, c: ops.Take(axes.index(op.axis))(c, i), x)


@_find.register
def _slice(op: ops.Slice, ty: Type) -> Rule:
    bounds = enumerate(zip(op.start, op.stop, op.step))
    cuts = {axis: cut for axis, cut in bounds if cut != (0, ty.shape[axis], 1)}

    def change(axes: Axes, array: Value) -> Value:
        for axis, cut in cuts.items():
            array = lax.slice_in_dim(array, *cut, axis=axes.index(axis))
        return array

    return functools.partial(componentwise, ty, change) if _are_batch(ty, cuts) else None


@_find.register
def _reverse(op: ops.Reverse, ty: Type) -> Rule:
    change = lambda axes, array: lax.rev(array, [axes.index(axis) for axis in op.axes])
    return functools.partial(componentwise, ty, change) if _are_batch(ty, op.axes) else None


@_find.register
def _broadcast(op: ops.Broadcast, ty: Type) -> Rule:
    grown = [new if new != old else None for old, new in zip(ty.shape, op.shape)]
    if not _are_batch(ty, (axis for axis, size in enumerate(grown) if size is not None)):
        return None
    change = lambda axes, c: jnp.broadcast_to(c, _along(axes, grown, c.shape.__getitem__))
    return functools.partial(componentwise, ty, change)


@_find.register
def _concatenate(op: ops.Concatenate, *types: Type) -> Rule:
    change = lambda axes, *arrays: lax.concatenate(arrays, axes.index(op.axis))
    can = _are_alike(types, [op.axis])
    return functools.partial(componentwise, types[0], change) if can else None


@_find.register
def _where(op: ops.Where, condition: Type, *types: Type) -> Rule:
    if condition.is_high or types[0].shape != types[1].shape:
        return None
    varying = [axis for axis, size in enumerate(condition.shape) if size != 1]
    fits = all(condition.shape[axis] == types[0].shape[axis] for axis in varying)
    if not fits or not _are_alike(types, varying):
        return None

    def apply(mask: Value, x: Value, y: Value) -> Value:
        def change(axes: Axes, first: Value, second: Value) -> Value:
            shape = [condition.shape[axis] if axis in varying else 1 for axis in axes]
            return jnp.where(jnp.reshape(mask, shape), first, second)

        return componentwise(types[0], change, x, y)

    return apply


@_find.register
def _update_slice(op: ops.UpdateSlice, ty: Type, update: Type, *_: Type) -> Rule:
    cut = [axis for axis, size in enumerate(ty.shape) if size != update.shape[axis]]
    if not _are_alike([ty, update], cut):
        return None

    def apply(x: Value, block: Value, *starts: Value) -> Value:
        zero = np.zeros((), values.typeof(starts[0]).dtype if starts else int)
        moved = [start if axis in cut else None for axis, start in enumerate(starts)]
        change = lambda axes, old, new: op(old, new, *_along(axes, moved, lambda _: zero))
        return componentwise(ty, change, x, block)

    return apply


def _looked_up(ty: Type, axes: Sequence[int], count: int) -> Type | None:
    """The type of `count` pieces, each at one index along every one of `axes`."""
    if _element(ty, axes) is None:
        return None
    return ty.restructured((None, *(a for a in range(ty.ndim) if a not in axes)), {0: count})


@_find.register
def _gather(op: ops.Gather, ty: Type, *indices: Type) -> Rule:
    if (template := _looked_up(ty, op.axes, indices[0].shape[0])) is None:
        return None

    def apply(x: Value, *indices: Value) -> Value:
        change = lambda axes, c: ops.Gather(tuple(map(axes.index, op.axes)))(c, *indices)
        return componentwise(template, change, x)

    return apply


@_find.register
def _scatter(op: ops.Scatter, ty: Type, updates: Type, *_: Type) -> Rule:
    element = _element(ty, op.axes)
    if op.combine != "set" or element is None or element != _element(updates, [0]):
        return None

    def apply(x: Value, updates: Value, *indices: Value) -> Value:
        # Of several updates to one place, every component must take the same one.
        indices = _without_repeats(indices, [ty.shape[axis] for axis in op.axes])

        def change(axes: Axes, old: Value, new: Value) -> Value:
            return ops.Scatter(tuple(map(axes.index, op.axes)))(old, new, *indices)

        return componentwise(ty, change, x, updates)

    return apply


def _without_repeats(indices: Sequence[Value], sizes: Sequence[int]) -> tuple[Value, ...]:
    """Put out of bounds each update that a later one overwrites."""
    if (count := indices[0].shape[0]) == 1:
        return tuple(indices)
    order = jnp.arange(count, dtype=jnp.int32)
    last = jnp.zeros(sizes, jnp.int32).at[tuple(indices)].max(order, mode="drop")
    is_last = last.at[tuple(indices)].get(mode="clip") == order
    return jnp.where(is_last, indices[0], sizes[0]), *indices[1:]


@_find.register
def _reshape(op: ops.Reshape, ty: Type) -> Rule:
    """Regroup one run of batch axes, where the axes before and after it stay as they are."""
    old, shape = ty.shape, op.shape
    for tail in range(min(len(old), len(shape)), -1, -1):
        if old[len(old) - tail :] != shape[len(shape) - tail :]:
            continue
        head = 0
        while head < min(len(old), len(shape)) - tail and old[head] == shape[head]:
            head += 1
        run, sizes = range(head, len(old) - tail), shape[head : len(shape) - tail]
        sources = (*range(head), *(None for _ in sizes), *range(run.stop, len(old)))
        if _are_batch(ty, run) and ty.can_restructure(sources):
            break
    else:
        return None
    if any(not isinstance(c, DerivedType | values.ShapedArray) for c in ty.components):
        return None

    def change(axes: Axes, array: jax.Array) -> jax.Array:
        first = sum(axis is not None and axis < head for axis in axes)
        return lax.reshape(array, (*array.shape[:first], *sizes, *array.shape[first + len(run) :]))

    return functools.partial(
        componentwise, ty.restructured(sources, dict(enumerate(shape))), change
    )
