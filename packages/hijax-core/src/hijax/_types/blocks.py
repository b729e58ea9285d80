"""A value's blocks, as `pallas_call` cuts them: the type of one, and each component's share of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hijax._jax import lowering, values
from hijax.typing import Type


def resized(ty: Type, shape: Sequence[int]) -> Type:
    """The type of a block of this shape. A shorter shape has lost the leading batch axes."""
    whole, shape = ty, tuple(shape)
    while ty.ndim > len(shape):
        ty = ty.dec_rank(ty.shape[0], ty.leading_axis_spec())
    if ty.ndim != len(shape):
        raise ValueError(f"A {whole} has no block of shape {shape}.")
    cut = [axis for axis, size in enumerate(shape) if size != ty.shape[axis]]
    if not cut:
        return ty
    followed = ty.component_axes()
    for axis in cut:
        if not any(axis in axes for axes in followed):
            raise _refusal(whole, shape, f"no component follows its axis {axis}")
        if lowering.is_declared(ty):
            ty._check_sharded_axis(axis, shape[axis])

    def share(size: int, axis: int | None) -> int:
        if axis not in cut:
            return size
        if size * shape[axis] % ty.shape[axis]:
            raise _refusal(whole, shape, f"that would cut through an entry along axis {axis}")
        return size * shape[axis] // ty.shape[axis]

    parts = [
        values.ShapedArray(tuple(map(share, aval.shape, axes)), aval.dtype)
        for aval, axes in zip(ty.lo_ty(), followed)
    ]
    block = lowering.retype(ty, parts)
    if block.shape != shape:
        raise _refusal(whole, shape, f"its components would make a {block}")
    return block


def _refusal(ty: Type, shape: tuple[int, ...], reason: str) -> ValueError:
    return ValueError(
        f"Cannot cut a {ty} into blocks of shape {shape}: {reason}. Choose another block shape, or "
        "pass the components as arrays."
    )


def component_specs(block: Type, spec: Any) -> list[Any]:
    """One `BlockSpec` for each component, from that of the value. `block` is one block's type."""
    kinds = [type(size).__name__ for size in spec.block_shape]
    squeezed = len(kinds) - block.ndim
    if kinds != ["Squeezed"] * squeezed + ["Blocked"] * block.ndim:
        raise ValueError(
            f"The block shape of a {block} must be integers, after None for any of its leading batch "
            f"axes, but is {spec.block_shape}."
        )
    stacked = block
    for _ in range(squeezed):
        stacked = stacked.inc_rank(1, stacked.leading_axis_spec())

    def for_component(aval: Type, axes: Sequence[int | None]) -> Any:
        def index_map(*program_ids: Any) -> tuple[Any, ...]:
            found = spec.index_map(*program_ids)
            indices = found if isinstance(found, tuple | list) else (found,)
            by_axis: dict[int | None, Any] = dict(enumerate(indices))
            return tuple(by_axis.get(axis, 0) for axis in axes)

        sizes = [None if axis in range(squeezed) else n for n, axis in zip(aval.shape, axes)]
        return dataclasses.replace(spec, block_shape=tuple(sizes), index_map=index_map)

    return list(map(for_component, stacked.lo_ty(), stacked.component_axes()))
