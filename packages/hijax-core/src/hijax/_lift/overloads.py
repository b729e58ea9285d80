"""Applying an array operation to hi operands: a plugin's overload, or one that every type has."""

from collections.abc import Callable
from typing import Any

from jax import lax

from hijax import operations
from hijax._adapter import values
from hijax._components.permute import Axes, componentwise, transpose
from hijax._plugins import manager
from hijax._primitives import checks
from hijax._protocol import lowering
from hijax._protocol.lowering import stands_for_array
from hijax._types.derived import DerivedType


def find(operation: Any, types: tuple[Any, ...]) -> Callable[..., Any] | None:
    """The function that applies `operation` to operands of these types without materializing."""
    if generic := _on_batch_axes(operation, types[0]):
        return generic
    for plugin, function in manager.answers(
        "hijax_overload", operation=operation, operand_types=types
    ):
        return _checked(plugin, operation, function)
    return None


def _checked(plugin: Any, operation: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        types = [values.typeof(operand) for operand in operands]
        expected = lowering.result_type(operation, tuple(types))
        result = function(*operands)
        ty = values.typeof(result)
        if not lowering.is_hi_type(ty):
            ty = values.typeof(result := checks.fit(result, expected))
        dense = lowering.dense_type(ty) if stands_for_array(ty) else ty
        if not lowering.same_type(expected, dense):
            raise TypeError(
                f"The overload of {operation} for {types} from plugin {plugin} returned "
                f"{ty.str_short()}, but the operation on arrays gives {expected.str_short()}."
            )
        return result

    return apply


def _on_batch_axes(operation: Any, ty: Any) -> Callable[..., Any] | None:
    """An operation that touches only batch axes acts on each component in the same way."""
    if not isinstance(ty, DerivedType):
        return None
    whole = tuple(range(ty.ndim))
    match operation:
        case operations.Transpose(permutation) if ty.can_restructure(permutation):
            return lambda value: transpose(value, permutation)
        case operations.Take(axis) if _is_plain_batch_axis(ty, axis):
            return lambda value, indices: componentwise(
                value, ty, lambda x, axes: operations.Take(axes.index(axis))(x, indices)
            )
        case operations.Slice(start, stop, step):
            cuts = {a: (start[a], stop[a], step[a]) for a in whole}
            cuts = {a: cut for a, cut in cuts.items() if cut != (0, ty.shape[a], 1)}
            if all(_is_plain_batch_axis(ty, axis) for axis in cuts):
                return lambda value: componentwise(value, ty, lambda x, axes: _slice(x, axes, cuts))
        case operations.Reshape(shape):
            return _reshaper(ty, shape)
    return None


def _is_plain_batch_axis(ty: DerivedType, axis: int) -> bool:
    on_all = all(axis in axes for axes in ty.component_axes())
    return ty.is_batch_axis(axis) and on_all and values.partitions(ty.dense)[axis] is None


def _slice(array: Any, axes: Axes, cuts: dict[int, tuple[int, int, int]]) -> Any:
    for axis, (start, stop, step) in cuts.items():
        array = lax.slice_in_dim(array, start, stop, step, axes.index(axis))
    return array


def _reshaper(ty: DerivedType, shape: tuple[int, ...]) -> Callable[[Any], Any] | None:
    """Regroup one run of batch axes, where the axes before and after it stay as they are."""
    old = ty.shape
    for tail in range(min(len(old), len(shape)), -1, -1):
        if old[len(old) - tail :] != shape[len(shape) - tail :]:
            continue
        head = 0
        while head < min(len(old), len(shape)) - tail and old[head] == shape[head]:
            head += 1
        run, sizes = range(head, len(old) - tail), shape[head : len(shape) - tail]
        sources = (*range(head), *(None for _ in sizes), *range(run.stop, len(old)))
        if all(_is_plain_batch_axis(ty, axis) for axis in run) and ty.can_restructure(sources):
            break
    else:
        return None
    if any(not isinstance(c, DerivedType | values.ShapedArray) for c in ty.components):
        return None
    template = ty.restructured(sources, dict(enumerate(shape)))

    def change(array: Any, axes: Axes) -> Any:
        first = sum(axis is not None and axis < head for axis in axes)
        return lax.reshape(array, (*array.shape[:first], *sizes, *array.shape[first + len(run) :]))

    return lambda value: componentwise(value, template, change)
