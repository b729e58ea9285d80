"""Seeing through calls, loops and branches that return an operand as it is."""

from collections.abc import Callable, Sequence

from jax._src.interpreters import partial_eval as pe

from hijax._jax import calls, equations
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax.typing import Value


def tracer_sources() -> Callable[[Value], Value]:
    """A function from a staged tracer to the earliest one that it is known to equal.

    It remembers the bodies that it has read, so use one for all the results of a trace.
    """
    known: dict[int, tuple[object, Sequence[Value]]] = {}

    def source(x: Value) -> Value:
        while isinstance(x, pe.DynamicJaxprTracer) and (made := x.parent) is not None:
            if id(made) not in known:
                equation = Equation(equations.finished(made))
                known[id(made)] = made, _forwarded(equation, made.in_tracers)
            if not isinstance(operand := known[id(made)][1][made.outvars.index(x.val)], type(x)):
                break
            x = operand
        return x

    return source


def _forwarded(e: Equation, operands: Sequence[object]) -> Sequence[object]:
    """For each result, the operand that it equals, or None."""
    match calls.read(e):
        case calls.Inline(body) | calls.Wrapper(body, returns_arrays=False):
            return _through(body, operands)
        case calls.Cond(branches):
            choices = zip(*(_through(branch, operands[1:]) for branch in branches))
            return [first if all(x is first for x in rest) else None for first, *rest in choices]
        case calls.While(_, body, consts, _, body_consts):
            return _kept(body, operands[body_consts], operands[consts:], ())
        case calls.Scan(body, consts, carried):
            end = consts + carried
            return _kept(body, operands[:consts], operands[consts:end], operands[end:])
    return [None] * len(e.out_types)


def _through(body: Program, operands: Sequence[object]) -> list[object]:
    return equations.replay(body, operands, _forwarded)


def _kept(body: Program, *groups: Sequence[object]) -> list[object]:
    """A loop forwards a carry that stays in its place, and the slices that it stacks up again."""
    # One operand may be in several places, so the body runs on a token for each place.
    consts, carries, slices = ({object(): x for x in group} for group in groups)
    found = _through(body, [*consts, *carries, *slices])
    kept = [x if token is result else None for (token, x), result in zip(carries.items(), found)]
    return [*kept, *(slices.get(y) if type(y) is object else None for y in found[len(kept) :])]
