"""Where it is safe to put tracers inside a value class, and the guard for everywhere else."""

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from hijax._jax import tracing


class _State(threading.local):
    depth = 0
    running = 0
    depth_of_rule: int | None = None


_state = _State()


@contextlib.contextmanager
def expanding() -> Iterator[None]:
    """Mark code that works on components, and so may build value classes around tracers."""
    _state.depth += 1
    try:
        yield
    finally:
        _state.depth -= 1


@contextlib.contextmanager
def running_primitive() -> Iterator[None]:
    _state.running += 1
    try:
        yield
    finally:
        _state.running -= 1


@contextlib.contextmanager
def running_rule() -> Iterator[None]:
    """Mark a rule of a `@primitive`, in which a field means `unpack` and a constructor `pack`."""
    outer, _state.depth_of_rule = _state.depth_of_rule, _state.depth
    try:
        yield
    finally:
        _state.depth_of_rule = outer


def is_in_rule() -> bool:
    """False again in the body of a primitive that the rule calls."""
    return _state.depth_of_rule == _state.depth


def level() -> tuple[object, int]:
    """What differs between some code and the bodies of the primitives or functions that it calls."""
    return tracing.current_trace(), _state.running


def is_expanding() -> bool:
    return _state.depth > 0


def forbids_tracers() -> bool:
    return not _state.depth and tracing.keeps_hi_values()


def check_no_tracers(cls: type, components: Iterable[Any]) -> None:
    if any(map(tracing.is_hi_level_tracer, components)):
        raise TypeError(
            f"A {cls.__name__} was constructed around traced arrays, outside a primitive. JAX "
            "treats it as one constant, so the transformation would lose track of them. Call "
            f"hijax.pack({cls.__name__}, ...) with the same arguments if it is a @hitype, or a primitive "
            f"that returns a {cls.__name__}. Only a primitive's body (its `expand`) or an @overload "
            "rule may call the constructor on traced arrays. So may a rule of a @primitive, if the "
            "class is a @hitype."
        )
