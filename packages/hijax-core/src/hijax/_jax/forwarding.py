"""Seeing through calls, loops and branches that return an operand as it is."""

from collections.abc import Callable

from jax._src import core, sharding_impls
from jax._src.interpreters import partial_eval as pe

from hijax._jax.calls import _scan_counts
from hijax._jax.tracing import as_program
from hijax._jax.values import Value

Equation = core.JaxprEqn | pe.TracingEqn


def tracer_sources() -> Callable[[Value], Value]:
    """A function from a staged tracer to the earliest one that it is known to equal.

    It remembers the bodies that it has read, so use one for all the results of a trace.
    """
    known: dict[int, tuple[Equation, list[int | None]]] = {}

    def source(x: Value) -> Value:
        while isinstance(x, pe.DynamicJaxprTracer) and (equation := x.parent) is not None:
            if id(equation) not in known:
                known[id(equation)] = equation, _forwarded(equation)
            if (operand := known[id(equation)][1][equation.outvars.index(x.val)]) is None:
                break
            x = equation.in_tracers[operand]
        return x

    return source


def _forwarded(equation: Equation) -> list[int | None]:
    """For each result, the position of the operand that it equals, or None."""
    params = equation.params
    match equation.primitive.name:
        case "remat2":
            return _through(params["jaxpr"])
        case "jit":
            shardings = (*params["in_shardings"], *params["out_shardings"])
            if all(isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings):
                return _through(params["jaxpr"])
        case "cond":
            choices = map(set, zip(*map(_through, params["branches"])))
            return [None if None in c or len(c) > 1 else 1 + min(c) for c in choices]  # type: ignore[type-var,operator]
        case "while":
            first, consts = params["cond_nconsts"], params["body_nconsts"]
            carry = enumerate(_through(params["body_jaxpr"]), consts)
            return [first + own if n == own else None for own, n in carry]
        case "scan":
            consts, carried = _scan_counts(params)
            found = _through(params["jaxpr"])
            kept = [n if n == own else None for own, n in enumerate(found[:carried], consts)]
            is_sliced = lambda n: n is not None and n >= consts + carried
            return kept + [n if is_sliced(n) else None for n in found[carried:]]
    return [None] * len(equation.outvars)


def _through(jaxpr: object) -> list[int | None]:
    """For each result of a body, the position of the argument that it equals, or None."""
    body = as_program(jaxpr)
    sources = {id(var): n for n, var in enumerate(body.binders[len(body.consts) :])}
    for equation in body.jaxpr.eqns:
        for var, n in zip(equation.outvars, _forwarded(equation)):
            if n is not None and id(equation.invars[n]) in sources:
                sources[id(var)] = sources[id(equation.invars[n])]
    return [sources.get(id(var)) for var in body.jaxpr.outvars]
