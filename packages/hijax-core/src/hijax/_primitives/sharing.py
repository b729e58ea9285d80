"""Keeping a new value from sharing a buffer with an old one, since donation would delete both.

Under `jit` the compiler sees to that. A value that holds another whole, as a tuple or a `LoRA`
does, shares with it as any container would.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import jax

from hijax._jax import lowering, scope, tracing, values
from hijax.typing import Tree, Value


class _State(threading.local):
    is_deferred = False


_state = _State()


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Spare intermediate values their copies. The caller passes its results to `unshared`."""
    outer, _state.is_deferred = _state.is_deferred, _state.is_deferred or tracing.at_top_level()
    try:
        yield
    finally:
        _state.is_deferred = outer


def unshared(results: Tree, arguments: Sequence[Value]) -> Tree:
    """The results, with a copy of each array that they took out of a hi value among `arguments`.

    A result that is one of the arguments is no new value, and stays as it is.
    """
    if _state.is_deferred or scope.is_expanding() or tracing.is_staging():
        return results
    taken = {id(array) for x in arguments if _is_concrete_hi(x) for array in _arrays(x)}
    if not taken:
        return results
    whole = set(map(id, arguments))

    def own(array: Value) -> Value:
        is_shared = id(array) in taken and isinstance(array, jax.Array)
        is_shared = is_shared and not isinstance(array, values.Tracer)
        return jax.device_put(array, may_alias=False) if is_shared else array

    def visit(result: Value) -> Value:
        if id(result) in whole:
            return result
        if not _is_concrete_hi(result):
            return own(result)
        arrays = _arrays(result)
        if taken.isdisjoint(map(id, arrays)):
            return result
        return values.typeof(result).raise_val(*map(own, arrays))

    return jax.tree.map(visit, results)


def _is_concrete_hi(x: Value) -> bool:
    return not isinstance(x, values.Tracer) and lowering.is_hi(x)


def _arrays(value: Value) -> list[Value]:
    return lowering.components_if_known(values.typeof(value), value)
