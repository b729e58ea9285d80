"""The array that a hi value stands for, not yet computed."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
from jax import lax
from jax.typing import DTypeLike

from hijax import operations
from hijax._jax import lowering, values
from hijax._jax.equations import Equation
from hijax._lift import registry, report
from hijax._types.materialize import Materialize, Rows
from hijax.typing import Type, Value


@dataclasses.dataclass(frozen=True)
class Origin:
    """What is known of a lazy array beside its entries.

    Attributes:
        path: The argument that it is or came from, for a report.
        is_asked: Whether it comes from `hijax.materialize`, and so must be returned as an array.
        is_rows: Whether it is rows that were looked up, which may be computed without a report.
        scaled_by: The equation of the first scaling that waits.
        is_summand: Whether it is the value in `update + value`, which must not become dense.
    """

    path: str = ""
    is_asked: bool = False
    is_rows: bool = False
    scaled_by: Equation | None = None
    is_summand: bool = False

    # Two lazy arrays are the same pytree wherever each came from.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Origin)

    def __hash__(self) -> int:
        return 0


class Source(NamedTuple):
    """A value's last `rank` axes are those of `stack`, and a vector of `indices` picks the others."""

    stack: Value
    indices: Value
    rank: int


@jax.tree_util.register_pytree_node_class
class Lazy:
    """The array of `value`, cast up to `wider`, transposed by `order`, and times each of `factors`.

    Those three wait, because a product can absorb them without touching the hi value. A factor has
    the array's rank and dtype, and broadcasts. `source` is where `value` was taken from, if that is
    known. It is no part of the pytree.
    """

    __slots__ = ("_dense", "factors", "order", "origin", "source", "value", "wider")

    def __init__(
        self,
        value: Value,
        origin: Origin = Origin(),
        order: Sequence[int] | None = None,
        wider: DTypeLike | None = None,
        factors: Sequence[Value] = (),
    ) -> None:
        self.value, self.origin, self.wider, self.factors = value, origin, wider, tuple(factors)
        self.order = None if order is None or list(order) == sorted(order) else tuple(order)
        self._dense: Value = None
        self.source: Source | None = None

    def tree_flatten(self) -> tuple[tuple[Value, tuple[Value, ...]], tuple[Any, ...]]:
        return (self.value, self.factors), (self.origin, self.order, self.wider)

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], children: Sequence[Any]) -> Self:
        origin, order, wider = static
        return cls(children[0], origin, order, wider, children[1])

    def but(self, **changes: Any) -> "Lazy":
        names = "value", "origin", "order", "wider", "factors"
        changed = Lazy(**{name: getattr(self, name) for name in names} | changes)
        changed.source = self.source if changed.value is self.value else None
        return changed

    def noting(self, **changes: Any) -> "Lazy":
        return self.but(origin=dataclasses.replace(self.origin, **changes))

    @property
    def type(self) -> Type:
        return values.typeof(self.value)

    @property
    def shape(self) -> tuple[int, ...]:
        shape = lowering.dense_type(self.type).shape
        return tuple(shape[axis] for axis in self.order) if self.order else shape

    def transposed(self, permutation: Sequence[int]) -> "Lazy":
        order = [self.order[axis] for axis in permutation] if self.order else permutation
        return self.but(order=order, factors=[lax.transpose(f, permutation) for f in self.factors])

    def in_order(self) -> "Lazy | None":
        """The same array with no transposition waiting, or None if the type cannot do it."""
        if self.order is None:
            return self
        answer = registry.apply(operations.Transpose(self.order), [self.value])
        is_hi = answer is not None and lowering.is_hi(answer.result)
        return self.but(value=answer.result, order=None) if answer and is_hi else None

    def settled(self) -> "Lazy | None":
        """The same array with nothing waiting, or None if the type cannot do what waits."""
        return None if self.wider is not None or self.factors else self.in_order()

    @property
    def obstacle(self) -> str:
        """Why it cannot be settled."""
        if self.factors:
            return "no rule takes this scaling, and something other than a product uses its result"
        waiting = "transposition" if self.wider is None else "cast"
        return f"no rule takes the {waiting} before it, which only a product can absorb"

    def dense(self) -> jax.Array:
        array = (Rows if self.origin.is_rows else Materialize)(self.type)(self.value)
        array = array if self.wider is None else lax.convert_element_type(array, self.wider)
        array = lax.transpose(array, self.order) if self.order else array
        for factor in self.factors:
            array = lax.mul(array, factor)
        return array

    def force(self, equation: Equation | None, reason: str) -> jax.Array:
        """The array, for an equation that no rule could replace."""
        if self._dense is None:
            if self.factors:
                equation, reason = self.origin.scaled_by, self.obstacle
            if not (self.origin.is_rows and self.type.is_implicit):
                report.materialized(equation, self.type, self.origin.path, reason)
            self._dense = self.dense()
        return self._dense


def is_lazy(x: object) -> bool:
    return isinstance(x, Lazy)


def force(x: Value, equation: Equation | None, reason: str) -> Value:
    return x.force(equation, reason) if isinstance(x, Lazy) else x


def result_of(x: Value) -> Value:
    """What a function returns for `x`: the hi value if there still is one, and otherwise the array."""
    if not isinstance(x, Lazy):
        return x
    if x.origin.is_asked:
        return x.force(None, "the function asked for it")
    settled = x.settled()
    return x.force(None, x.obstacle) if settled is None else settled.value
