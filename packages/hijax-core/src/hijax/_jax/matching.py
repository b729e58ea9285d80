"""Telling whether equations are a call of a given function, and with which options.

A jaxpr does not say which function its equations came from. So we trace the function ourselves, and
look for the same equations, joined in the same way. That alone would take `x.sum() / n` for a mean,
so a function that is not one equation must also appear in their tracebacks.
"""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import api_util, core

from hijax._jax import equations, structure, tracing
from hijax._jax.equations import Equation, Run
from hijax._jax.tracing import Program, as_program
from hijax._jax.values import ShapedArray
from hijax.typing import Tree, Type, Value

Function = Callable[..., Tree]
Options = tuple[tuple[str, Hashable], ...]
# The options that can be recognised, and for those that are arrays, which arrays they may be.
STATIC_OPTIONS = "axis", "keepdims", "dtype", "kth"
ARRAY_OPTIONS: dict[str, Callable[[ShapedArray], bool]] = {
    "where": lambda ty: ty.dtype == bool,
    "ddof": lambda ty: not ty.shape and ty.dtype != bool,
    "q": lambda ty: ty.ndim < 2 and ty.dtype != bool,
    "weights": lambda ty: bool(ty.shape) and ty.dtype != bool,
}


class Call(NamedTuple):
    """A call of a function, found among the equations of a run.

    Attributes:
        options: Its options that are not arrays.
        keywords: The names of its options that are arrays, which are the last of `operands`.
        raws: Its equations. The last gives its results.
        positions: Which of the function's results each result of that last equation is.
    """

    options: Options
    keywords: tuple[str, ...]
    operands: list[Value]
    raws: list[Any]
    positions: list[int]

    def answer(self, e: Equation, results: Sequence[Value]) -> Sequence[Value]:
        """Give all the call's equations their results, and return those of `e`, the first to run."""
        found = {id(raw): [None] * len(raw.outvars) for raw in self.raws}
        found[id(self.raws[-1])] = [results[n] for n in self.positions]
        if e.run is not None:
            e.run.answered.update(found)
        return found[id(e.raw)]


@tracing.cache
def traced(
    function: Function,
    types: tuple[Type, ...],
    options: Options = (),
    keywords: tuple[str, ...] = (),
) -> Program | None:
    """None if the function does not take arguments of these types."""
    count = len(types) - len(keywords)
    call = lambda *xs: function(*xs[:count], **dict([*options, *zip(keywords, xs[count:])]))
    try:
        return tracing.trace(lambda *xs: jax.tree.leaves(call(*xs)), types)
    except Exception:  # Each function has its own way to refuse, and most calls are refused.
        return None


def signature(e: Equation) -> tuple[str, object]:
    """What all calls of a function that is one equation share, at any types."""
    return e.kind, e.params.get("name")


def as_one_equation(pattern: Program | None) -> Equation | None:
    """All that a function does, if that is to apply one equation to its arguments."""
    if pattern is None or len(raws := pattern.jaxpr.eqns) != 1 or pattern.consts:
        return None
    takes_arguments = list(map(id, raws[0].invars)) == list(map(id, pattern.binders))
    return Equation(raws[0]) if takes_arguments else None


def single_call(e: Equation, function: Function, operands: Sequence[Value]) -> Call | None:
    """`e` as a call of `function`, with the equation's operands as its arguments and no options."""
    pattern = traced(function, tuple(e.in_types))
    if as_one_equation(pattern) is None:
        return None
    positions = _Unifier(pattern, [e.raw]).results(e.raw)
    return None if positions is None else Call((), (), list(operands), [e.raw], positions)


def parameters(function: Function) -> dict[str, inspect.Parameter]:
    with contextlib.suppress(TypeError, ValueError):
        return dict(inspect.signature(function).parameters)
    return {}


def unwrapped(function: Function) -> Function:
    function = inspect.unwrap(function)
    return unwrapped(function.func) if isinstance(function, functools.partial) else function


def is_compiled(function: Function) -> bool:
    """Whether this is a `jax.jit` function, perhaps with some options bound."""
    return hasattr(getattr(function, "func", function), "_jit_info")


def is_inlined_jit(function: Function) -> bool:
    """Whether JAX copies the function's body into its caller, under the caller's traceback."""
    return getattr(getattr(function, "_jit_info", None), "inline", False) is True


def equations_of_call(e: Equation, function: Function) -> list[Any]:
    """The equations around `e` that a call of `function` made, or none if it did not make `e`."""
    code = getattr(unwrapped(function), "__code__", None)

    def is_inside(raw: Any) -> bool:
        if is_compiled(function) and _source(raw) == (source := api_util.fun_sourceinfo(function)):
            # `jax.jit(jnp.median)` has the same source, but the call that we want is inside it.
            return all(_source(inner) != source for inner in next(Equation(raw).bodies()).eqns)
        if (traceback := raw.source_info.traceback) is None:
            return False
        if is_inlined_jit(function):
            return traceback is e.raw.source_info.traceback
        return any(frame is code for frame in traceback.raw_frames()[0])

    if e.run is None or not is_inside(e.raw):
        return []
    start = next(n for n, raw in enumerate(e.run.raws) if raw is e.raw)
    before = itertools.takewhile(is_inside, reversed(e.run.raws[:start]))
    return [*reversed(list(before)), *itertools.takewhile(is_inside, e.run.raws[start:])]


def call_with_options(e: Equation, function: Function, first: int, raws: list[Any]) -> Call | None:
    """The call among `raws` whose first argument is the operand of `e` at the position `first`."""
    x, run = e.raw.invars[first], e.run or Run((), {})
    for options, arrays in _candidates(function, x.aval, raws):
        pattern = traced(function, (x.aval, *arrays.values()), options, tuple(arrays))
        for last in raws if pattern is not None else ():
            found = _Unifier(pattern, raws)
            if (positions := found.results(last)) is None or found.inputs[0] is not x:
                continue
            is_known = all(isinstance(a, core.Literal) or a in run.env for a in found.inputs)
            if is_known and any(raw is e.raw for raw in found.raws):
                operands = list(map(run.read, found.inputs))
                return Call(options, tuple(arrays), operands, found.raws, positions)
    return None


def _candidates(
    function: Function, x: ShapedArray, raws: Sequence[Any]
) -> Iterator[tuple[Options, dict[str, ShapedArray]]]:
    """The options that could have led to these equations, with the defaults first."""
    bound = getattr(function, "keywords", {})
    free = {name: p.default for name, p in parameters(function).items() if name not in bound}
    results = [var.aval for raw in raws for var in raw.outvars if type(var.aval) is ShapedArray]
    made = {id(var) for raw in raws for var in raw.outvars}
    given = dict.fromkeys(a.aval for raw in raws for a in raw.invars if id(a) not in made)

    # A sum inside shows the order in which the caller listed several axes.
    inner = [e for raw in raws for e in equations.walk_from(Equation(raw))]
    axes = [tuple(e.params["axes"]) for e in inner if e.kind == "reduce_sum"]
    axes += [c for n in range(x.ndim) for c in itertools.combinations(range(x.ndim), n + 1)]
    choices: dict[str, list[Any]] = {
        "axis": [None, *(axis[0] if len(axis) == 1 else axis for axis in axes)],
        "keepdims": [False, True],
        "dtype": [ty.dtype for ty in results if ty.dtype != bool],
        "kth": [e.params["k"] - 1 for e in inner if e.kind == "top_k"],
        **{name: list(filter(fits, given)) for name, fits in ARRAY_OPTIONS.items()},
    }
    names = [name for name in (*ARRAY_OPTIONS, *reversed(STATIC_OPTIONS)) if name in free]
    for values in itertools.product(*(dict.fromkeys([..., *choices[name]]) for name in names)):
        chosen = {name: value for name, value in zip(names, values) if value is not ...}
        if "keepdims" in free and "axis" in free:
            shape = _reduced(x.shape, *({**free, **chosen}[name] for name in ("axis", "keepdims")))
            leading = getattr(chosen.get("q"), "shape", ())
            if all(ty.shape != (*leading, *shape) for ty in results):
                continue  # That spares a trace for each wrong set of axes.
        arrays = {name: chosen.pop(name) for name in ARRAY_OPTIONS if name in chosen}
        yield tuple(chosen.items()), arrays


def _reduced(shape: Sequence[int], axis: object, keepdims: object) -> tuple[int, ...]:
    axes = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else [axis]
    is_kept = lambda n: n not in axes and n - len(shape) not in axes
    return tuple(
        size if is_kept(n) else 1 for n, size in enumerate(shape) if keepdims or is_kept(n)
    )


def _source(raw: Any) -> str | None:
    """Where the function of a call was written. Equal bodies may still have different rules."""
    body = raw.params.get("jaxpr") or raw.params.get("call_jaxpr")
    return None if body is None else as_program(body).jaxpr.debug_info.func_src_info


class _Unifier:
    """Follows a traced function and a program back from their results, while they agree.

    Attributes:
        inputs: What the program has in the place of each of the function's arguments.
        raws: The program's equations that were passed, each after those that it uses.
    """

    def __init__(self, pattern: Program, raws: Sequence[Any]) -> None:
        self._pattern, self._binders = pattern, pattern.binders[len(pattern.consts) :]
        made = lambda raws: {id(v): (raw, n) for raw in raws for n, v in enumerate(raw.outvars)}
        self._ours, self._theirs = made(pattern.jaxpr.eqns), made(raws)
        self._bound: dict[int, Any] = {}
        self._pairs: dict[int, tuple[Any, list[int] | None]] = {}

    inputs = property(lambda self: [self._bound[id(var)] for var in self._binders])
    raws = property(lambda self: [raw for raw, _ in self._pairs.values()])

    def results(self, last: Any) -> list[int] | None:
        """If `last` ends a call, which of the function's results each of its own is."""
        made = [self._ours.get(id(var), (None, 0)) for var in self._pattern.jaxpr.outvars]
        if not made or any(raw is None or raw is not made[0][0] for raw, _ in made):
            return None
        returned, positions = [n for _, n in made], self._equation(made[0][0], last)
        if positions is None or len(self._bound) < len(self._binders):
            return None
        return list(map(returned.index, positions)) if set(positions) <= set(returned) else None

    def _equation(self, ours: Any, theirs: Any) -> list[int] | None:
        if id(ours) not in self._pairs:
            positions = _same_operation(Equation(ours), Equation(theirs))
            is_same = positions is not None and all(map(self._atom, ours.invars, theirs.invars))
            self._pairs[id(ours)] = theirs, positions if is_same else None
        paired, positions = self._pairs[id(ours)]
        return positions if paired is theirs else None

    def _atom(self, ours: Any, theirs: Any) -> bool:
        if isinstance(ours, core.Literal):
            is_literal = isinstance(theirs, core.Literal)
            return is_literal and structure.bits(ours.val) == structure.bits(theirs.val)
        if any(ours is var for var in self._binders):
            return self._bound.setdefault(id(ours), theirs) is theirs
        if id(ours) not in self._ours or id(theirs) not in self._theirs:
            return False
        (first, wanted), (second, found) = self._ours[id(ours)], self._theirs[id(theirs)]
        positions = self._equation(first, second)
        return positions is not None and positions[found] == wanted


def _same_operation(ours: Equation, theirs: Equation) -> list[int] | None:
    """If the two do the same, which result of the first each result of the second is."""
    if signature(ours) != signature(theirs) or _source(ours.raw) != _source(theirs.raw):
        return None
    if [ty.shape for ty in ours.in_types] != [ty.shape for ty in theirs.in_types]:
        return None
    with contextlib.suppress(structure.Incomparable):
        if ours.kind != "jit":
            keys = (structure.of_equation(e, with_rules=False) for e in (ours, theirs))
            return list(range(len(ours.out_types))) if len(set(keys)) == 1 else None
        if (whole := theirs.whole_call()) is not None:
            # JAX's cache usually gives the very same body.
            bodies = as_program(ours.params["jaxpr"]), whole[0]
            keys = (structure.of_program(body, with_rules=False) for body in bodies)
            return whole[1] if bodies[0].jaxpr is bodies[1].jaxpr or len(set(keys)) == 1 else None
    return None
