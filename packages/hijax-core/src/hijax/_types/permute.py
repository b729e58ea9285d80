"""Rearranging the movable axes of a `@hitype` value, by doing the same to each component."""

from collections.abc import Sequence
from typing import Any

from jax import lax

from hijax._jax import values
from hijax._jax.values import GradAccum
from hijax._primitives.builtin import Builtin
from hijax._types.parts import move_batch_axis
from hijax.typing import AxisData, Spec, Tree, Type, Value


def transpose(value: Value, permutation: tuple[int, ...]) -> Value:
    if permutation == tuple(sorted(permutation)):
        return value
    return Permute(values.typeof(value), permutation)(value)


class Permute(Builtin):
    permutation: tuple[int, ...]

    def __init__(self, ty: Type, permutation: tuple[int, ...]) -> None:
        super().__init__((ty,), ty.restructured(permutation), permutation=permutation)

    def expand(self, value: Value) -> Tree:
        moved = [axis for place, axis in enumerate(self.permutation) if axis != place]
        span = range(min(moved), max(moved) + 1)

        def change(array: Value, axes: Any) -> Value:
            slots = [n for n, axis in enumerate(axes) if axis in span]
            order = iter(sorted(slots, key=lambda n: self.permutation.index(axes[n])))
            return lax.transpose(
                array, [next(order) if n in slots else n for n in range(len(axes))]
            )

        (ty,) = self.in_avals
        return self.out_aval.raise_val(*map(change, ty.lower_val(value), ty.component_axes()))

    def jvp(self, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
        moved = self.permutation[: self.in_avals[0]._layout.movable]
        order = (*moved, *range(len(moved), tangents[0].ndim))
        return self(*primals), tangents[0].transpose(order)

    def transpose(self, cotangent: Tree, total: GradAccum) -> None:
        total.accum(
            transpose(cotangent, tuple(map(self.permutation.index, sorted(self.permutation))))
        )

    def batch(
        self, axis_data: AxisData, args: Sequence[Tree], dims: Sequence[Spec]
    ) -> tuple[Tree, Spec]:
        value = move_batch_axis(axis_data, *args, *dims)
        return transpose(value, (0, *(axis + 1 for axis in self.permutation))), 0
