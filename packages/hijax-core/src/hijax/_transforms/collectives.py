"""The collectives that only move data. They move a hi value's components, so devices exchange codes."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hijax._jax import lowering, tracing, values
from hijax._jax.lowering import is_hi
from hijax._transforms.placement import spread_spec
from hijax._transforms.through import through
from hijax._trees.arrays import materialize
from hijax._types import batch_dims, split_join
from hijax._types.derived import DerivedType
from hijax._types.parts import Parts, open_value
from hijax._types.stand_ins import unlift
from hijax.typing import Spec, Tree, Type, Value

AxisName = Hashable
Groups = Sequence[Sequence[int]] | None
# For each component and then each carrier, the axis of its own that stands for one of the value.
Dims = list[int | None]


def _stacked_dims(parts: Parts, element: Type, spec: Spec) -> Dims:
    """Where the new axis is, in values of the type `element` that `spec` stacks."""
    dims = batch_dims.component_dims(element, spec)
    dims += split_join.carrier_dims(element, spec) if parts.carriers else []
    if None in dims:
        raise ValueError(
            f"A stack of {element} shares a component, so the values of several devices do not "
            "make one. Send `hijax.to_arrays` of the value."
        )
    return dims


def _following(parts: Parts, axis: int, size: int) -> Dims:
    """The axes that follow `axis`, along which the value is cut into pieces of `size`."""
    spec = parts.type.partition_spec(jax.P(*[None] * axis, "cut"))
    if isinstance(parts.type, DerivedType):
        parts.type.check_piece(axis, size)
        parts.type.check_shard(spec)
    entries = [tuple(own.partitions) for own in spread_spec(parts.type, spec, bool(parts.carriers))]
    return [own.index("cut") if "cut" in own else None for own in entries]


def _require_shared(parts: Parts, name: str, axis_name: AxisName, dims: Dims) -> None:
    """Raise unless every device is known to hold the same of each component that has no dim."""
    names = set(axis_name if isinstance(axis_name, tuple | list) else [axis_name])
    is_known = names <= set(jax.sharding.get_abstract_mesh().manual_axes)
    is_known = is_known and tracing.checks_varying_axes()
    for array, dim in zip(parts.components, dims):
        if dim is None and (not is_known or names & values.varying_axes(values.typeof(array))):
            raise ValueError(
                f"{name} with tiled=True cannot join these {parts.type} into one value: they would "
                f"share a component, which may differ along {axis_name!r}. Use tiled=False, or an "
                "axis that every component follows. A component that in_specs leaves whole is "
                "known to be shared only in a shard_map with check_vma=True."
            )


def _resized(parts: Parts, arrays: Sequence[Value], shape: tuple[int, ...]) -> Value:
    value = parts.holding(arrays).close()
    if tuple(getattr(found := values.typeof(value), "shape", shape)[: len(shape)]) != shape:
        raise ValueError(
            f"The components of these {parts.type} make a {found}, and not a value of shape {shape}. "
            "Use tiled=False, or a batch axis."
        )
    return value


def _each(x: Tree, of_array: Callable[[Value], Value], of_hi: Callable[[Parts], Value]) -> Tree:
    def visit(leaf: Value) -> Value:
        return (
            of_hi(open_value(leaf, tracing.may_be_differentiated()))
            if is_hi(leaf := unlift(leaf))
            else of_array(leaf)
        )

    return jax.tree.map(visit, x)


def _group_size(axis_name: AxisName, groups: Groups) -> int:
    return lax.axis_size(axis_name) if groups is None else len(groups[0])


def _shape_and_axes(ty: Type, *axes: int) -> tuple[list[int], ...]:
    shape = list(getattr(ty, "shape", ()))
    if not all(-len(shape) <= axis < len(shape) for axis in axes):
        raise ValueError(f"A {ty} has no axis {', or '.join(map(str, axes))} to cut or join along.")
    return shape, [axis % len(shape) for axis in axes]


def all_gather(
    x: Tree,
    axis_name: AxisName,
    *,
    axis_index_groups: Groups = None,
    axis: int = 0,
    tiled: bool = False,
    to: str = "varying",
) -> Tree:
    """`jax.lax.all_gather`. Without `tiled`, `axis` must be a place for a batch axis."""
    gather = functools.partial(
        lax.all_gather, axis_name=axis_name, axis_index_groups=axis_index_groups, tiled=tiled, to=to
    )

    def of_hi(parts: Parts) -> Value:
        count, ty = _group_size(axis_name, axis_index_groups), parts.type
        if not tiled:
            spec = batch_dims.new_axis_spec(ty, axis)
            pairs = zip(parts.arrays, _stacked_dims(parts, ty, spec))
            return parts.holding(
                [gather(x, axis=dim) for x, dim in pairs], ty.inc_rank(count, spec)
            ).close()
        shape, (along,) = _shape_and_axes(ty, axis)
        dims = _following(parts, along, shape[along])
        _require_shared(parts, "all_gather", axis_name, dims)
        shape[along] *= count
        pairs = zip(parts.arrays, dims)
        return _resized(parts, [x if n is None else gather(x, axis=n) for x, n in pairs], (*shape,))

    return _each(x, functools.partial(gather, axis=axis), of_hi)


def all_to_all(
    x: Tree,
    axis_name: AxisName,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: Groups = None,
    tiled: bool = False,
) -> Tree:
    """`jax.lax.all_to_all`. Without `tiled`, both axes must be batch axes."""
    options: dict[str, Any] = {"axis_index_groups": axis_index_groups, "tiled": tiled}
    exchange = lambda x, split, concat: lax.all_to_all(x, axis_name, split, concat, **options)

    def tile(array: Value, split: int | None, concat: int | None, count: int) -> Value:
        if split is None:  # Every piece that this device sends comes with the whole of this array.
            return array if concat is None else all_gather(array, axis_name, axis=concat, **options)
        if concat is None:  # Every device sends the same piece.
            size = array.shape[split] // count
            return lax.slice_in_dim(exchange(array, split, split), 0, size, axis=split)
        return exchange(array, split, concat)

    def of_hi(parts: Parts) -> Value:
        count, ty = _group_size(axis_name, axis_index_groups), parts.type
        if not tiled:
            element = ty.dec_rank(count, old := ty.axis_spec(split_axis))
            new = batch_dims.new_axis_spec(element, concat_axis)
            dims = _stacked_dims(parts, element, old), _stacked_dims(parts, element, new)
            return parts.holding(
                [*map(exchange, parts.arrays, *dims)], element.inc_rank(count, new)
            ).close()
        shape, (split, concat) = _shape_and_axes(ty, split_axis, concat_axis)
        if shape[split] % count:
            raise ValueError(f"Cannot split axis {split} of {ty} evenly among {count} devices.")
        shape[split] //= count
        dims = _following(parts, split, shape[split]), _following(parts, concat, shape[concat])
        _require_shared(parts, "all_to_all", axis_name, dims[1])
        shape[concat] *= count
        return _resized(parts, [tile(*each, count) for each in zip(parts.arrays, *dims)], (*shape,))

    return _each(x, lambda x: exchange(x, split_axis, concat_axis), of_hi)


def pswapaxes(x: Tree, axis_name: AxisName, axis: int, *, axis_index_groups: Groups = None) -> Tree:
    """`jax.lax.pswapaxes`, along a batch axis."""
    return all_to_all(x, axis_name, axis, axis, axis_index_groups=axis_index_groups)


def ppermute(x: Tree, axis_name: AxisName, perm: Sequence[tuple[int, int]]) -> Tree:
    """`jax.lax.ppermute`. A device that is sent nothing gets zeros for components."""
    perm = list(perm)
    if len(perm) < lax.axis_size(axis_name):
        for ty in map(values.typeof, filter(is_hi, map(unlift, jax.tree.leaves(x)))):
            if lowering.stands_for_array(ty) and not _zeros_make_zero(lowering.unplaced(ty)):
                raise ValueError(
                    f"ppermute gives zeros to a device that is sent nothing, but a {ty} whose "
                    "components are zero is not. Send every device a value, and ignore the extra."
                )
    return through(lax.ppermute)(x, axis_name, perm)


@functools.lru_cache(maxsize=256)
def _zeros_make_zero(ty: Type) -> bool:
    def is_zero() -> jax.Array:
        zeros = [jnp.zeros(aval.shape, aval.dtype) for aval in ty.lo_ty()]
        return jnp.all(materialize(split_join.join(ty, zeros)) == 0)

    return bool(tracing.evaluate_apart(is_zero))


pshuffle = through(lax.pshuffle)


pbroadcast = through(lax.pbroadcast)
