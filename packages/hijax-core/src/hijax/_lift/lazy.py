"""An array that has not been computed, and the record of what became of each one."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

from jax import lax

from hijax import operations
from hijax._adapter import equations, values
from hijax._components.materialize import materialize_value
from hijax._errors import MaterializationError
from hijax._lift import overloads
from hijax._protocol import lowering


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation that met a hi value.

    Attributes:
        operation: The name of the array operation.
        type: The type of the hi value.
        fused: Whether the type's own operation ran, so that no dense array was built.
        nbytes: The size of the dense array that was built, or spared.
        source: The file and line of the operation.
    """

    operation: str
    type: Any
    fused: bool
    nbytes: int
    source: str


@dataclasses.dataclass(frozen=True)
class _Watch:
    strict: bool = False
    steps: list[Step] | None = None
    products_only: bool = False


_watch = contextvars.ContextVar("hijax_watch", default=_Watch())  # noqa: B039


@contextlib.contextmanager
def _under(watch: _Watch) -> Iterator[None]:
    token = _watch.set(watch)
    try:
        yield
    finally:
        _watch.reset(token)


def watching(strict: bool = False, steps: list[Step] | None = None) -> Any:
    """Forbid or record materializations, in overloads that use `lift` themselves too."""
    outer = _watch.get()
    return _under(_Watch(strict or outer.strict, outer.steps if steps is None else steps))


def in_tangent_code() -> Any:
    """Fuse only products. Another overload could turn a tangent into a hi value, and then it could
    not be transposed."""
    return _under(_Watch(products_only=True))


def is_tangent_code() -> bool:
    return _watch.get().products_only


def may_fuse(operation: Any) -> bool:
    return not is_tangent_code() or isinstance(operation, operations.Dot)


def report(equation: Any, value: Any, fused: bool) -> None:
    watch = _watch.get()
    if watch.steps is None and (fused or not watch.strict):
        return
    ty = values.typeof(value)
    dense = lowering.dense_type(ty)
    name = "return" if equation is None else equations.name_of(equation)
    source = "the end of a body" if equation is None else equations.source_of(equation)
    step = Step(name, ty, fused, dense.size * dense.dtype.itemsize, source)
    if watch.strict and not fused:
        raise MaterializationError(
            f"`{name}` at {source} needs the dense array of {ty} ({step.nbytes:,} bytes), which "
            "strict=True forbids. Keep that value dense, give its type a hijax_overload for the "
            "operation, or drop `strict`."
        )
    if watch.steps is not None:
        watch.steps.append(step)


class Lazy:
    """The array that a hi value stands for, perhaps transposed and cast up to the dtype `wider`.

    Both wait, because a product can absorb them without moving any data. `returnable` says that
    the hi value may be handed back in place of the array.
    """

    def __init__(
        self, value: Any, returnable: bool, order: Sequence[int] | None = None, wider: Any = None
    ) -> None:
        self.value, self.returnable, self.wider = value, returnable, wider
        self.order = None if order is None or list(order) == sorted(order) else tuple(order)
        self._dense: Any = None

    def transposed(self, permutation: Sequence[int]) -> "Lazy":
        order = [self.order[axis] for axis in permutation] if self.order else permutation
        return Lazy(self.value, self.returnable, order, self.wider)

    def widened(self, dtype: Any) -> "Lazy":
        """With another waiting cast in place of this one's, or with none if `dtype` is None."""
        return Lazy(self.value, self.returnable, self.order, dtype)

    def derived(self, result: Any) -> Any:
        """An overload's result, kept lazy if it is a hi value."""
        return (
            Lazy(result, self.returnable) if lowering.is_hi_type(values.typeof(result)) else result
        )

    def settled(self) -> Any:
        """The same array with nothing waiting, or None if the type cannot do what waits."""
        if self.wider is not None:
            return None
        if self.order is None:
            return self
        overload = overloads.find(operations.Transpose(self.order), (values.typeof(self.value),))
        return None if overload is None else self.derived(overload(self.value))

    def dense(self) -> Any:
        array = materialize_value(self.value)
        array = array if self.wider is None else lax.convert_element_type(array, self.wider)
        return lax.transpose(array, self.order) if self.order else array

    def force(self, equation: Any) -> Any:
        """The array, for an equation that no overload could replace."""
        if self._dense is None:
            report(equation, self.value, fused=False)
            self._dense = self.dense()
        return self._dense


def force(x: Any, equation: Any) -> Any:
    return x.force(equation) if isinstance(x, Lazy) else x
