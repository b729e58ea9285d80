"""Hi values as pytrees of arrays, for the JAX functions that would not take them whole."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from hijax._jax import batching, lowering, tracing, values
from hijax._jax.batching import AxisData
from hijax._jax.lowering import is_hi
from hijax._jax.values import Spec, Tree, Value
from hijax._types import batch_dims, split_join


@dataclasses.dataclass(frozen=True, eq=False)
class _Matched:
    """A type that is compared as JAX compares those of a loop's carry, or of two branches."""

    ty: values.Type

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Matched) and self.ty.normalize() == other.ty.normalize()

    def __hash__(self) -> int:
        return hash(self.ty.normalize())

    def __repr__(self) -> str:
        return repr(self.ty)


class _PrintsAsHiValue(type):
    """JAX names the class of a pytree node when two branches, or a loop's carries, differ."""

    def __repr__(cls) -> str:
        return "hi value"


@dataclasses.dataclass(frozen=True)
class Opened(metaclass=_PrintsAsHiValue):
    """The components and carriers of a hi value. `ty` serves only to join them again."""

    components: list[Any]
    carriers: list[Any]
    ty: Any

    def close(self) -> Value:
        return split_join.join(self.ty, self.components, self.carriers)


jax.tree_util.register_pytree_node(
    Opened,
    lambda x: ((x.components, x.carriers), _Matched(x.ty)),
    lambda matched, children: Opened(*children, matched.ty),  # type: ignore[call-arg]
)


def is_opened(x: Value) -> bool:
    return isinstance(x, Opened)


def open_value(value: Value, carry: bool) -> Opened:
    return Opened(*split_join.split(value, carry), lowering.unplaced(values.typeof(value)))


def open_tree(tree: Tree, carry: bool, only: Callable[[Any], bool] = lambda ty: True) -> Tree:
    """Open the hi leaves whose types `only` accepts, except those that would lose derivatives."""

    def visit(leaf: Value) -> Value:
        if not is_hi(leaf) or not only(ty := values.typeof(leaf)):
            return leaf
        return open_value(leaf, carry) if not carry or split_join.can_carry(ty) else leaf

    return jax.tree.map(visit, tree)


def close_tree(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.close() if is_opened(x) else x, tree, is_leaf=is_opened)


def _move_component(
    axis_data: batching.AxisData, array: values.Value, source: int | None, destination: int | None
) -> values.Value:
    if source is not None and destination is None and lowering.is_integer(values.typeof(array)):
        return lax.reduce_or(array, (source,))  # As in any sum of tangents.
    return batching.move_axis(axis_data, array, source, destination)


def move_batch_axis(
    axis_data: AxisData, value: Value, source: Spec, destination: Spec = 0
) -> Value:
    """In a batch rule, move the batch axis of an array or hi value.

    A `source` of None broadcasts the value, and a `destination` of None sums over the batch.
    """
    ty = values.typeof(value)
    if not lowering.is_hi_type(ty):
        return batching.move_axis(axis_data, value, source, destination)
    element = ty if source is None else ty.dec_rank(axis_data.size, source)
    destination = batch_dims.new_axis_spec(element, destination)
    old, new = (batch_dims.component_dims(element, spec) for spec in (source, destination))
    if old == new:
        return value
    components, carriers = split_join.split(value, tracing.may_be_differentiated())
    components = [_move_component(axis_data, *move) for move in zip(components, old, new)]
    if carriers:
        old, new = (split_join.carrier_dims(element, spec) for spec in (source, destination))
        carriers = [batching.move_axis(axis_data, *move) for move in zip(carriers, old, new)]
    stacked = element if destination is None else element.inc_rank(axis_data.size, destination)
    return split_join.join(stacked, components, carriers)
