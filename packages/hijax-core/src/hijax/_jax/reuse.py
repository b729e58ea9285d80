"""Running a loop or a `shard_map` outside `jit` without compiling it again.

JAX finds a compiled program by the identity of its jaxpr, and a body that is traced anew has a new
one. So an equation that has bodies runs as the `jit` of the first that had the same structure.
Unlike a cache of functions, this is right when a body reads a variable that has changed.
"""

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax._src import core, source_info_util
from jax._src import linear_util as lu

from hijax._jax import calls, tracing
from hijax._jax.equations import Equation
from hijax._jax.values import Tree, Value
from hijax._jax.version import JAX

_JAXPRS = (core.Jaxpr, core.ClosedJaxpr) if JAX < (0, 11) else core.Jaxpr
_CUSTOM_DERIVATIVES = "custom_jvp_call", "custom_vjp_call"
_MOST_PROGRAMS = 256


class _Incomparable(Exception):
    """A jaxpr holds something that no other can share, or that must not be kept alive."""


class _Same:
    """An object by its identity. It is kept alive, so that no other can take its id."""

    def __init__(self, held: object) -> None:
        self._held = held

    def __hash__(self) -> int:
        return id(self._held)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._held is other._held


@tracing.cache
def _seen(context: Hashable) -> dict[Hashable, Any]:
    return {}


def call(function: Callable[[], Tree], context: Hashable) -> Tree:
    """`function()`. `context` stands for whatever else decides what its equations compile to."""
    if tracing.is_under_staging() or tracing.is_jit_disabled():
        return function()
    staged = tracing.stage(function)
    with_rules = tracing.may_be_differentiated()
    seen, jaxpr = _seen((context, with_rules)), staged.program.jaxpr
    known = dict(zip(staged.program.binders, staged.program.consts))
    read = lambda x: x.val if isinstance(x, core.Literal) else known[x]
    for e in jaxpr.eqns:
        run = _binder(e.primitive, e.params)
        with contextlib.suppress(_Incomparable):
            if any(True for _ in core.jaxprs_in_params(e.params)):
                key = _operation(e, with_rules)
                seen[key] = run = seen.pop(key, None) or jax.jit(run)
        with source_info_util.user_context(e.source_info.traceback), e.ctx.manager:
            known.update(zip(e.outvars, run(*map(read, e.invars))))
    for key in list(seen)[:-_MOST_PROGRAMS]:
        seen.pop(key, None)
    return staged.structure.unflatten(map(read, jaxpr.outvars))


def _binder(primitive: Any, params: dict[str, object]) -> tracing.FlatFunction:
    def bind(*args: Value) -> list[Value]:
        result = primitive.bind(*args, **primitive.get_bind_params(params))
        return list(result) if primitive.multiple_results else [result]

    bind.__name__ = primitive.name
    return bind


def _operation(e: Any, with_rules: bool) -> Hashable:
    """All of an equation but its operands."""

    def param(x: object) -> Hashable:
        if isinstance(x, _JAXPRS):
            return _structure(tracing.as_program(x), with_rules)
        if isinstance(x, lu.WrappedFun) or not isinstance(x, Hashable | dict | list | np.ndarray):
            raise _Incomparable
        if isinstance(x, dict):
            return tuple((name, param(value)) for name, value in x.items())
        if isinstance(x, tuple | list):
            return type(x), *map(param, x)
        is_number = isinstance(x, float | complex | np.ndarray | np.generic)
        return x.__class__.__name__, _bits(x) if is_number else x

    if not with_rules and Equation(e).kind != e.primitive.name:
        # One of JAX's own hi primitives, whose params are new functions at each call.
        return e.primitive, e.ctx, _structure(calls.expansion(Equation(e)), with_rules)
    ignores_rules = e.primitive.name in _CUSTOM_DERIVATIVES and not with_rules
    params = e.params["call_jaxpr"] if ignores_rules else e.params
    return e.primitive, e.ctx, param(params), tuple(var.aval for var in e.outvars)


def _structure(program: tracing.Program, with_rules: bool) -> Hashable:
    if any(isinstance(const, core.Tracer) for const in program.consts):
        raise _Incomparable
    equations = program.jaxpr.eqns
    defined = [*program.binders, *(var for e in equations for var in e.outvars)]
    numbers = {var: n for n, var in enumerate(defined)}
    atom = lambda x: (x.aval, _bits(x.val)) if isinstance(x, core.Literal) else numbers[x]
    return (
        tuple(map(_Same, program.consts)),
        tuple(var.aval for var in program.binders),
        tuple((_operation(e, with_rules), *map(atom, e.invars)) for e in equations),
        tuple(map(atom, program.jaxpr.outvars)),
    )


def _bits(number: Any) -> Hashable:
    if isinstance(number, jax.Array) and jax.dtypes.issubdtype(number.dtype, jax.dtypes.extended):
        raise _Incomparable
    array = np.asarray(number)
    return array.shape, array.dtype, array.tobytes()
