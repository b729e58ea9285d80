"""What only a caller's frame can tell. Nothing is changed there, and an unfamiliar one tells nothing.

In some places JAX takes a hi value for one of a type that it holds, without comparing them. It only
asks for the value's components, and its frame is the one sign of what they are for.
"""

import itertools
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

import jax
from jax._src import core, stages
from jax._src.numpy import array_constructors, array_methods, util
from jax._src.state import primitives

from hijax._jax import values
from hijax.typing import Type, Value

_SWAP = primitives._swap_to_lojax.__code__
_COMPILED = stages.Compiled.call.__code__


class Handover(NamedTuple):
    """A value that is about to be taken for one of the type `declared`, by `receiver`."""

    receiver: str
    declared: Type
    value: Value


def is_in_optax_update() -> bool:
    """Whether `optax.apply_updates` has called `jnp.asarray`, which is asking for an array."""
    if "optax" not in sys.modules:
        return False
    return any(
        frame.f_code.co_qualname.startswith("apply_updates.")
        and frame.f_globals["__name__"].startswith("optax.")
        for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(1)), 8)
    )


def is_array_operator(frame: FrameType) -> bool:
    """Whether this is an operator of JAX's arrays, which defers to an operand that it cannot take."""
    return frame.f_globals.get("__name__") == array_methods.__name__


def summed_with(frame: FrameType) -> jax.Array | None:
    """If this is `array + other` or `array - other`, taking the array of a tracer: the first array."""
    caller = frame.f_back  # The tracer's `__jax_array__` lies between.
    if caller is None or not is_array_operator(caller):
        return None
    is_sum = caller.f_code.co_name in ("_operator_add", "_operator_sub")
    return caller.f_locals.get("self") if is_sum else None


def is_argument_check(frame: FrameType) -> bool:
    """Whether `jax.numpy` is asking a tracer for `__jax_array__`, and will raise if it has none."""
    caller = frame.f_back  # The tracer's `__jax_array__` lies between.
    return caller is not None and caller.f_code is util._arraylike.__code__


def is_array_constructor(frame: FrameType) -> bool:
    """Whether this is `jnp.asarray` or `jnp.array`, with which libraries convert what they store."""
    return frame.f_globals.get("__name__") == array_constructors.__name__


def is_choosing_constants(frame: FrameType) -> bool:
    """Whether JAX is asking a constant's size, to pass a large one to the executable as one array.

    From 0.12 it asks a hi value too, if another library's primitive holds the jaxpr, as Lineax's
    does for a function's closure.
    """
    return frame.f_code is core.is_hoistable.__code__


def is_jax(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_globals.get("__name__", "").startswith("jax.")


def under_way(caller: FrameType, ty: Type, value: Value) -> Iterator[Handover]:
    """What JAX's function `caller` is handing over, as it calls `ty.lower_val(value)`."""
    if caller.f_code is _SWAP:
        known = caller.f_locals
        if "val" in known and getattr(known.get("ref"), "_refs", None) is value:
            yield Handover("ref", values.contents_type(known["ref"]), known["val"])
        return
    frame: FrameType | None = caller
    for _ in range(3):  # A ref's type, and a list comprehension, may lie between.
        if frame is None or not is_jax(frame):
            break
        if frame.f_code is _COMPILED:
            yield from _arguments(frame, value)
            return
        frame = frame.f_back
    yield Handover("program", ty, value)


def _arguments(frame: FrameType, value: Value) -> Iterator[Handover]:
    """Every hi argument of a compiled function, once: when the first of them is lowered."""
    known = frame.f_locals
    declared, args = getattr(known.get("params"), "in_types", None), known.get("hi_args_flat", ())
    if declared is None or len(declared[1]) != len(args):
        return
    found = (
        Handover("compiled", getattr(aval, "inner_aval", aval), _contents(arg))
        for aval, arg in zip(declared[1], args)
        if aval.is_high
    )
    if (first := next(found, None)) is not None and first.value is value:
        yield first
        yield from found


def _contents(x: Value) -> Value:
    return x._refs if isinstance(x, core.Ref) else x
