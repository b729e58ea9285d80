"""Telling whether an equation is a call of a given function."""

from collections.abc import Callable
from typing import NamedTuple

import jax

from hijax._jax import tracing
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program, as_program
from hijax._jax.values import Tree, Type


class Traced(NamedTuple):
    """A function at some types. `equation` is all that it does, or None if it takes several."""

    equation: Equation | None
    returned: list[int]


@tracing.cache
def traced(function: Callable[..., Tree], types: tuple[Type, ...]) -> Traced | None:
    """None if the function does not take arguments of these types."""
    try:
        program = tracing.trace(lambda *args: jax.tree.leaves(function(*args)), types)
    except Exception:  # Each function has its own way to refuse, and most calls are refused.
        return None
    raws = program.jaxpr.eqns
    if (
        len(raws) != 1
        or program.consts
        or list(map(id, raws[0].invars)) != list(map(id, program.binders))
    ):
        return Traced(None, [])
    made = list(map(id, raws[0].outvars))
    if not all(id(var) in made for var in program.jaxpr.outvars):
        return Traced(None, [])
    return Traced(Equation(raws[0]), [made.index(id(var)) for var in program.jaxpr.outvars])


def signature(e: Equation) -> tuple[str, object]:
    """What all calls of one function share, at any types."""
    return e.kind, e.params.get("name")


def results_of_call(e: Equation, call: Traced) -> list[int] | None:
    """If `e` does what `call` does, which of the function's results each of its own is."""
    if call.equation is None or signature(e) != signature(call.equation):
        return None
    theirs, positions = call.equation.params, list(range(len(e.raw.outvars)))
    if e.kind == "jit":
        if (whole := e.whole_call()) is None:
            return None
        body, positions = whole
        is_same = _same_body(body, as_program(theirs["jaxpr"]))
    elif "call_jaxpr" in theirs:
        is_same = _same_body(as_program(e.params["call_jaxpr"]), as_program(theirs["call_jaxpr"]))
    else:
        is_same = e.params == theirs
    if not is_same or not set(positions) <= set(call.returned):
        return None
    return [call.returned.index(position) for position in positions]


def _same_body(first: Program, second: Program) -> bool:
    # JAX's cache usually gives the very same jaxpr. A name alone would confuse `upper=True` with
    # `upper=False`, and a user's `solve` with NumPy's.
    if first.jaxpr is second.jaxpr:
        return True
    sources = {program.jaxpr.debug_info.func_src_info for program in (first, second)}
    has_constants = bool(first.consts or second.consts)
    return len(sources) == 1 and not has_constants and str(first.jaxpr) == str(second.jaxpr)
