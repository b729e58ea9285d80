"""Rearranging the movable axes of a `@hitype` value, by doing the same to each component."""

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from hijax._adapter import tracing, values
from hijax._components import split_join
from hijax._components.opened import move_batch_axis
from hijax._primitives.builtin import Builtin
from hijax._protocol import lowering

Axes = Sequence[int | None]


def componentwise(value: Any, template: Any, change: Callable[[Any, Axes], Any]) -> Any:
    """Apply `change(array, axes)` to each component and carrier, where `axes` are the value's."""
    ty = values.typeof(value)
    components, carriers = split_join.split(value, tracing.may_be_differentiated())
    components = list(map(change, components, ty.component_axes()))
    if carriers:
        tangent = ty.to_tangent_aval()
        axes = tangent.component_axes() if lowering.is_hi_type(tangent) else [range(tangent.ndim)]
        axes = [tuple(a if a is not None and a < ty.ndim else None for a in own) for own in axes]
        carriers = list(map(change, carriers, split_join.for_carriers(ty, axes)))
    return split_join.join(template, components, carriers)


def transpose(value: Any, permutation: tuple[int, ...]) -> Any:
    if permutation == tuple(sorted(permutation)):
        return value
    return Permute(values.typeof(value), permutation)(value)


class Permute(Builtin):
    permutation: tuple[int, ...]

    def __init__(self, ty: Any, permutation: tuple[int, ...]) -> None:
        super().__init__((ty,), ty.restructured(permutation), permutation=permutation)

    def expand(self, value: Any) -> Any:
        moved = [axis for place, axis in enumerate(self.permutation) if axis != place]
        span = range(min(moved), max(moved) + 1)

        def change(array: Any, axes: Any) -> Any:
            slots = [n for n, axis in enumerate(axes) if axis in span]
            order = iter(sorted(slots, key=lambda n: self.permutation.index(axes[n])))
            return lax.transpose(
                array, [next(order) if n in slots else n for n in range(len(axes))]
            )

        (ty,) = self.in_avals
        return self.out_aval.raise_val(*map(change, ty.lower_val(value), ty.component_axes()))

    def jvp(self, primals: Any, tangents: Any) -> Any:
        moved = self.permutation[: self.in_avals[0]._layout.movable]
        order = (*moved, *range(len(moved), tangents[0].ndim))
        return self(*primals), tangents[0].transpose(order)

    def transpose(self, cotangent: Any, total: Any) -> None:
        total.accum(
            transpose(cotangent, tuple(map(self.permutation.index, sorted(self.permutation))))
        )

    def batch(self, axis_data: Any, args: Any, dims: Any) -> Any:
        value = move_batch_axis(axis_data, *args, *dims)
        return transpose(value, (0, *(axis + 1 for axis in self.permutation))), 0
