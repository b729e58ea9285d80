"""Comparing equations and programs by what they compute, although JAX compares them by identity."""

from collections.abc import Hashable

import jax
import numpy as np
from jax._src import core
from jax._src import linear_util as lu

from hijax._jax import calls, tracing
from hijax._jax.equations import Equation
from hijax._jax.version import JAX

_JAXPRS = (core.Jaxpr, core.ClosedJaxpr) if JAX < (0, 11) else core.Jaxpr
_CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"


class Incomparable(Exception):
    """A program holds something that no other can share, or that must not be kept alive."""


class _Same:
    """An object by its identity. It is kept alive, so that no other can take its id."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __hash__(self) -> int:
        return id(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._held is other._held


def of_equation(e: Equation, with_rules: bool) -> Hashable:
    """A key for all of an equation but its operands.

    Args:
        with_rules: Whether custom derivative rules count. They are new functions at each trace, so
            an equation that has one then equals no other.
    """

    def param(x: object) -> Hashable:
        if isinstance(x, _JAXPRS):
            return of_program(tracing.as_program(x), with_rules)
        if isinstance(x, lu.WrappedFun) or not isinstance(x, Hashable | dict | list | np.ndarray):
            raise Incomparable
        if isinstance(x, dict):
            return tuple((name, param(value)) for name, value in x.items())
        if isinstance(x, tuple | list):
            return type(x), *map(param, x)
        if isinstance(x, np.integer):
            return param(int(x))  # `vmap` leaves NumPy's integers among axes.
        is_number = isinstance(x, float | complex | np.ndarray | np.generic)
        return x.__class__.__name__, bits(x) if is_number else x

    primitive = e.raw.primitive
    if not with_rules and e.kind != primitive.name:
        # One of JAX's own hi primitives, whose params are new functions at each call.
        return primitive, e.raw.ctx, of_program(calls.expansion(e), with_rules)
    if not with_rules and primitive.name in _CUSTOM_DERIVATIVES:
        body = tracing.as_program(e.params["call_jaxpr"]).pruned()
        return primitive, e.raw.ctx, of_program(body, with_rules)
    return primitive, e.raw.ctx, param(e.params), tuple(e.out_types)


def of_program(program: tracing.Program, with_rules: bool) -> Hashable:
    if any(isinstance(const, core.Tracer) for const in program.consts):
        raise Incomparable
    raws = program.jaxpr.eqns
    defined = [*program.binders, *(var for raw in raws for var in raw.outvars)]
    numbers = {var: n for n, var in enumerate(defined)}
    atom = lambda x: (x.aval, bits(x.val)) if isinstance(x, core.Literal) else numbers[x]
    return (
        tuple(map(_Same, program.consts)),
        tuple(var.aval for var in program.binders),
        tuple((of_equation(Equation(raw), with_rules), *map(atom, raw.invars)) for raw in raws),
        tuple(map(atom, program.jaxpr.outvars)),
    )


def bits(number: jax.typing.ArrayLike) -> Hashable:
    """A constant as a key, in which NaN equals itself and -0.0 does not equal 0.0."""
    if isinstance(number, jax.Array) and jax.dtypes.issubdtype(number.dtype, jax.dtypes.extended):
        raise Incomparable
    array = np.asarray(number)
    return array.shape, array.dtype, array.tobytes()
