"""`Parts`: a hi value as a pytree of arrays, for code that would not take it whole."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import jax
from jax import lax

from hijax._jax import batching, lowering, tracing, values
from hijax._jax.lowering import is_hi
from hijax._types import batch_dims, split_join
from hijax.typing import AxisData, Spec, Tree, Type, Value


class Kind:
    """A type, compared without the sizes that its components tell, as the shapes of leaves are."""

    def __init__(self, ty: Type) -> None:
        self.ty, self._key = ty, getattr(normal := ty.normalize(), "_structure", normal)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kind) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return repr(self.ty)

    def __reduce__(self) -> tuple[object, ...]:
        return Kind, (self.ty,)


class _PrintsAsHiValue(type):
    """JAX names the class of a pytree node when two branches, or a loop's carries, differ."""

    def __repr__(cls) -> str:
        return "hi value"


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Parts(metaclass=_PrintsAsHiValue):
    """The pytree node that stands in the place of a hi value.

    Attributes:
        components: The value's arrays.
        type: The value's type, without its sharding. It is static.
        carriers: The arrays that carry its derivatives, if one of hijax's transformations has opened
            it. It is None in a node from `to_arrays`, which those transformations leave as it is.
    """

    components: tuple[Value, ...]
    type: Type
    carriers: tuple[Value, ...] | None = None

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], Kind]:
        # Checkpoints hold these keys.
        names = ["components"] if self.carriers is None else ["components", "carriers"]
        return [(jax.tree_util.GetAttrKey(n), getattr(self, n)) for n in names], Kind(self.type)

    @classmethod
    def tree_unflatten(cls, kind: Kind, children: Sequence[tuple[Value, ...]]) -> "Parts":
        return cls(children[0], kind.ty, *children[1:])

    @property
    def arrays(self) -> tuple[Value, ...]:
        return *self.components, *(self.carriers or ())

    def holding(self, arrays: Iterable[object], ty: Type | None = None) -> "Parts":
        """The same node with something else for each of `arrays`, and perhaps another type."""
        arrays, count = tuple(arrays), len(self.components)
        return Parts(arrays[:count], self.type if ty is None else ty, arrays[count:])

    def close(self) -> Value:
        return split_join.join(self.type, self.components, self.carriers or ())


def is_opened(x: Value) -> bool:
    return isinstance(x, Parts) and x.carriers is not None


def open_value(value: Value, carry: bool) -> Parts:
    """With `carry`, derivatives pass through the node, at the price of arrays of the tangent's size."""
    components, carriers = map(tuple, split_join.split(value, carry))
    return Parts(components, lowering.unplaced(values.typeof(value)), carriers)


def open_tree(tree: Tree, carry: bool, only: Callable[[Type], bool] = lambda ty: True) -> Tree:
    """Open the hi leaves whose types `only` accepts, except those that would lose derivatives."""

    def visit(leaf: Value) -> Value:
        if not is_hi(leaf) or not only(ty := values.typeof(leaf)):
            return leaf
        return open_value(leaf, carry) if not carry or split_join.can_carry(ty) else leaf

    return jax.tree.map(visit, tree)


def close_tree(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.close() if is_opened(x) else x, tree, is_leaf=is_opened)


def _move_component(
    axis_data: AxisData, array: Value, source: int | None, destination: int | None
) -> Value:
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
