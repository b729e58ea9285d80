"""Running a loop or a `shard_map` outside `jit` without compiling it again.

JAX finds a compiled program by the identity of its jaxpr, and a body that is traced anew has a new
one. So each jaxpr is exchanged for the first that was seen with the same structure. Unlike a cache
of functions, this is right when a body reads a variable that has changed.
"""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from jax._src import core
from jax._src import linear_util as lu

from hijax._adapter import tracing
from hijax._adapter.values import Tree

_JAXPRS = core.Jaxpr, core.ClosedJaxpr
_CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
_MOST_PROGRAMS = 256


class _Incomparable(Exception):
    """A jaxpr holds something that no other can share, or that must not be kept alive."""


@tracing.cache
def _seen(context: Hashable) -> dict[Hashable, Any]:
    return {}


def call(function: Callable[[], Tree], context: Hashable) -> Tree:
    """`function()`. `context` stands for whatever else decides what its equations compile to."""
    if tracing.is_staging() or tracing.is_jit_disabled():
        return function()
    staged = tracing.stage(function)
    with_rules = tracing.may_be_differentiated()
    seen = _seen((context, with_rules))

    def first(param: object) -> object:
        if type(param) is tuple:
            return tuple(map(first, param))
        if not isinstance(param, _JAXPRS):
            return param
        try:
            key = _structure(param, with_rules)
        except _Incomparable:
            return param
        seen[key] = found = seen.pop(key, param)
        while len(seen) > _MOST_PROGRAMS:
            seen.pop(next(iter(seen)), None)
        return found

    jaxpr = staged.program.opened()
    equations = [e.replace(params={k: first(v) for k, v in e.params.items()}) for e in jaxpr.eqns]
    program = tracing.Program(jaxpr.replace(eqns=equations), staged.program.consts)
    return staged.structure.unflatten(program())


def _structure(jaxpr: Any, with_rules: bool) -> Hashable:
    program = tracing.as_program(jaxpr)
    numbers = {var: n for n, var in enumerate(program.binders)}

    def atom(x: Any) -> Hashable:
        return (x.aval, _bits(x.val)) if isinstance(x, core.Literal) else numbers[x]

    def equation(e: Any) -> Hashable:
        params = e.params
        if e.primitive.name in _CUSTOM_DERIVATIVES and not with_rules:
            params = {"call_jaxpr": params["call_jaxpr"]}
        inputs = tuple(map(atom, e.invars))
        for var in e.outvars:
            numbers[var] = len(numbers)
        return e.primitive, e.ctx, inputs, param(params), tuple(var.aval for var in e.outvars)

    def param(x: object) -> Hashable:
        if isinstance(x, _JAXPRS):
            return _structure(x, with_rules)
        if isinstance(x, lu.WrappedFun) or not isinstance(x, Hashable | dict | list | np.ndarray):
            raise _Incomparable
        if isinstance(x, dict):
            return tuple((name, param(value)) for name, value in x.items())
        if isinstance(x, tuple | list):
            return type(x), *map(param, x)
        return type(x), _bits(x) if isinstance(x, float | complex | np.ndarray | np.generic) else x

    if any(isinstance(const, core.Tracer) for const in program.consts):
        raise _Incomparable
    # The jaxpr that is kept holds its constants, so that no other object can take their ids.
    constants = tuple(map(id, program.consts))
    inputs = tuple(var.aval for var in program.binders)
    body = tuple(map(equation, program.jaxpr.eqns))
    return type(jaxpr), constants, inputs, body, tuple(map(atom, program.jaxpr.outvars))


def _bits(number: Any) -> Hashable:
    array = np.asarray(number)
    return array.shape, array.dtype, array.tobytes()
