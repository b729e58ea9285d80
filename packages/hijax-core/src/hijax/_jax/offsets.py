"""Finding where a jaxpr adds a constant to values that should be linear in its inputs.

JAX's transposition refuses an operation that is not linear, but drops an added constant silently.
"""

import enum
from collections.abc import Sequence

import numpy as np
from jax._src import core

from hijax._jax import calls, equations
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax.typing import Value


class _Kind(enum.Enum):
    ZERO = enum.auto()
    CONSTANT = enum.auto()
    LINEAR = enum.auto()
    AFFINE = enum.auto()


_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}
_ALL, _FIRST, _REST = slice(None), slice(1), slice(1, None)
# For operations that are linear in several operands together: which operands those are.
_JOINT = {
    **dict.fromkeys(["add", "add_any", "sub", "concatenate", "stack", "pad", "complex"], _ALL),
    **dict.fromkeys(["scatter", "scatter-add", "scatter-sub"], slice(0, 3, 2)),
    **dict.fromkeys(
        [
            "broadcast_in_dim",
            "convert_element_type",
            "copy",
            "div",
            "dynamic_slice",
            "gather",
            "neg",
            "pvary",
            "reduce_sum",
            "reshape",
            "reshard",
            "rev",
            "slice",
            "squeeze",
            "transpose",
        ],
        _FIRST,
    ),
    "dynamic_update_slice": slice(2),
    "select_n": _REST,
}


def has_offset(program: Program, linear: Sequence[bool]) -> bool:
    """Whether a result may be nonzero when the arguments that `linear` marks are zero."""
    kinds = [_Kind.LINEAR if marked else _Kind.CONSTANT for marked in linear]
    results = map(_kind, equations.replay(program, kinds, _step))
    return any(kind in (_Kind.CONSTANT, _Kind.AFFINE) for kind in results)


def _kind(value: Value) -> _Kind:
    """What is known of a result, a literal or a constant."""
    if isinstance(value, _Kind):
        return value
    aval = core.typeof(value)
    if isinstance(value, core.Tracer) or aval.is_high or not isinstance(aval.dtype, np.dtype):
        return _Kind.CONSTANT
    is_zero = aval.dtype == core.dtypes.float0 or not np.any(value)
    return _Kind.ZERO if is_zero else _Kind.CONSTANT


def _step(e: Equation, operands: Sequence[Value]) -> list[_Kind]:
    if isinstance(call := calls.read(e), calls.Inline):
        return equations.replay(call.body, operands, _step)
    return [_result(e, list(map(_kind, operands)))] * len(e.out_types)


def _result(e: Equation, operands: list[_Kind]) -> _Kind:
    name = e.kind
    if name in _PRODUCTS and _Kind.ZERO in operands:
        return _Kind.ZERO
    if _Kind.AFFINE in operands:
        return _Kind.AFFINE
    data = set(operands[_JOINT[name]]) if name in _JOINT else None
    if _Kind.LINEAR in operands:
        return _Kind.AFFINE if data and {_Kind.CONSTANT, _Kind.LINEAR} <= data else _Kind.LINEAR
    if e.rules is not None and e.name in ("pack", "join"):
        data = set(operands)
    return _Kind.ZERO if data == {_Kind.ZERO} else _Kind.CONSTANT
