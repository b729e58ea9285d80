"""A small view of one equation, and the loops that visit a program's equations."""

import collections
import contextlib
import dataclasses
import functools
import traceback
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

from jax._src import core, source_info_util

from hijax._jax.binding import Rules, hijax_p, rules_of
from hijax._jax.tracing import Program, as_program
from hijax._jax.version import JAX
from hijax.typing import Type, Value

_BODIES = {"jit": "jaxpr", "scan": "jaxpr", "while": "body_jaxpr"}


def _is_installed(file_name: str) -> bool:
    return "site-packages" in file_name or "dist-packages" in file_name


class Equation:
    """One step of a program. Its `raw` and `params` are JAX's, and only the adapter reads them.

    Attributes:
        caller: The call whose body this is in, if that body is being run in the call's place.
        run: The run of a program that it is a step of, if there is one.
    """

    __slots__ = ("caller", "raw", "run")

    def __init__(
        self, raw: Any, caller: "Equation | None" = None, run: "Run | None" = None
    ) -> None:
        self.raw, self.caller, self.run = raw, caller, run

    params = property(lambda self: self.raw.params)
    rules = property(lambda self: rules_of(self.raw), doc="Its rules, if it is hijax's.")

    @property
    def kind(self) -> str:
        """The primitive's name or, for one of JAX's own hi primitives, the name of its class."""
        inner = self.raw.params.get("_prim")
        is_own = inner is not None and type(inner).__module__.startswith("jax._src.")
        return type(inner).__name__ if is_own else self.raw.primitive.name

    @property
    def name(self) -> str:
        """What a report calls it."""
        return self.rules.name if self.raw.primitive is hijax_p else self.kind

    @property
    def in_types(self) -> list[Type]:
        return [var.aval for var in self.raw.invars]

    @property
    def out_types(self) -> list[Type]:
        return [var.aval for var in self.raw.outvars]

    @property
    def transformations(self) -> list[str]:
        """The transformations that made it out of the user's code, such as "jvp" or "transpose"."""
        stack = self.raw.source_info.name_stack.stack
        return [entry.name for entry in stack if isinstance(entry, source_info_util.Transform)]

    def _library_call(self) -> "Equation | None":
        """The outermost of the calls of library functions that lead straight to this equation."""
        found, caller = None, self.caller
        while caller is not None and "jaxpr" in caller.params:
            info = as_program(caller.params["jaxpr"]).jaxpr.debug_info
            if not _is_installed(info.func_src_info or ""):
                break
            found, caller = caller, caller.caller
        return found

    @property
    def within(self) -> str | None:
        """The library function that this is a part of, such as "solve"."""
        call = self._library_call()
        return None if call is None else call.params.get("name", "").lstrip("_") or None

    @property
    def source(self) -> str:
        """The nearest line of the user's own code or, if there is none, of a library's."""
        # A library's jitted function is traced once, so the lines in it are its first caller's.
        recorded = (self._library_call() or self).raw.source_info.traceback
        lines = [(f.file_name, f.start_line) for f in source_info_util.user_frames(recorded)]
        # JAX records no frame from outside the trace, which is where a library's model was called.
        running = [(f.f_code.co_filename, line) for f, line in traceback.walk_stack(None)]
        lines += [line for line in running if source_info_util.is_user_filename(line[0])]
        lines = [line for line in lines if not _is_installed(line[0])] or lines
        return "{}:{}".format(*lines[0]) if lines else "unknown line"

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        """Attribute new equations to the source line and settings of this one."""
        info = self.raw.source_info
        names = source_info_util.current_name_stack() + info.name_stack
        with source_info_util.user_context(info.traceback, name_stack=names), self.raw.ctx.manager:
            yield

    def bind(self, args: Sequence[Value], **changes: object) -> list[Value]:
        """Apply the equation to other operands."""
        primitive = self.raw.primitive
        result = primitive.bind(*args, **primitive.get_bind_params({**self.raw.params, **changes}))
        return list(result) if primitive.multiple_results else [result]

    def bodies(self) -> Iterator[Any]:
        """The jaxprs among its parameters."""
        if (inner := self.raw.params.get("_prim")) is None:
            return core.jaxprs_in_params(self.raw.params)
        return core.jaxprs_in_params(
            {name: getattr(x, "jaxpr", x) for name, x in inner.params.items()}
        )

    def whole_call(self) -> tuple[Program, list[int]] | None:
        """For a `jit`, its body before unused results were dropped, and which are left."""
        known = [found for var in self.raw.outvars if (found := _RESULTS.get(id(var)))]
        if not known or len(known) != len(self.raw.outvars):
            return None
        body = as_program(known[0].body)
        is_complete = len(body.in_avals) == len(self.raw.invars)
        return (body, [found.position for found in known]) if is_complete else None


Step = Callable[[Equation, list[Any]], Sequence[Any]]


@dataclasses.dataclass(frozen=True)
class _Result:
    """Which result of which body a variable is.

    To recognise a call of `slogdet` we compare bodies, but pruning a program cuts a body down to
    the results that are used. It keeps the call's variables, so we note the whole body under those.
    """

    var: Any
    body: Any
    position: int


# A variable cannot be referred to weakly, so each entry lives as long as the jaxpr that it is in.
_RESULTS: weakref.WeakValueDictionary[int, _Result] = weakref.WeakValueDictionary()
_OWNERS: weakref.WeakKeyDictionary[Any, list[_Result]] = weakref.WeakKeyDictionary()


def _remember_calls(jaxpr: Any) -> None:
    if jaxpr not in _OWNERS:
        _OWNERS[jaxpr] = _results_of_calls(jaxpr.eqns)


def _results_of_calls(raws: Sequence[Any]) -> list[_Result]:
    for raw in raws:
        for body in Equation(raw).bodies() if raw.params else ():
            _remember_calls(body)
    return [
        _RESULTS.setdefault(id(var), _Result(var, raw.params["jaxpr"], position))
        for raw in raws
        if raw.primitive.name == "jit"
        for position, var in enumerate(raw.outvars)
    ]


def interpret(
    program: Program,
    args: Sequence[object],
    step: Step,
    caller: Equation | None = None,
    prunes: bool = True,
) -> list[Any]:
    """Run the equations that a program's results need, or all, through `step(equation, operands)`."""
    _remember_calls(program.jaxpr)
    return replay(program.pruned() if prunes else program, args, step, caller)


def replay(
    program: Program, args: Sequence[object], step: Step, caller: Equation | None = None
) -> list[Any]:
    """Run every equation of a program through `step`."""
    env = dict(zip(program.binders, [*program.consts, *args], strict=True))
    return Run(program.jaxpr.eqns, env).evaluate(program.jaxpr.outvars, step, caller)


class Run:
    """One run through a list of equations: the only loop over them that gives them values."""

    def __init__(self, raws: Sequence[Any], env: dict[Any, Any]) -> None:
        self.raws, self.env = raws, env
        # The results of equations that a rule for a whole function has answered ahead of their turn.
        self.answered: dict[int, Sequence[object]] = {}

    def read(self, atom: object) -> Any:
        return atom.val if isinstance(atom, core.Literal) else self.env[atom]

    def evaluate(self, outputs: Sequence[object], step: Step, caller: Equation | None) -> list[Any]:
        # Outside jit the values are real arrays, so each is dropped soon after its last use. Not
        # at once: a function may read an option, such as `weights`, before it reaches a hi value.
        spent: collections.deque[object] = collections.deque()
        last_use = {id(var): raw for raw in self.raws for var in raw.invars}
        last_use.update((id(var), None) for var in outputs)
        for raw in self.raws:
            if (results := self.answered.get(id(raw))) is None:
                equation = Equation(raw, caller, self)
                with equation.context():
                    results = step(equation, list(map(self.read, raw.invars)))
            self.env.update(zip(raw.outvars, results))
            spent += (
                v for v in raw.invars if last_use[id(v)] is raw and type(v) is not core.Literal
            )
            while len(spent) > 6:
                self.env.pop(spent.popleft(), None)
        return list(map(self.read, outputs))


def variable_of(tracer: Value) -> object:
    """What names a tracer in the program that is being recorded. A constant has no name."""
    return None if isinstance(tracer.val, core.Literal) else tracer.val


class History(NamedTuple):
    """The equations behind a tracer, in a program that is still being recorded.

    Attributes:
        inputs: The type of each variable that they start from.
        outputs: Every variable that they define.
    """

    inputs: dict[object, Type]
    outputs: list[object]
    raws: list[Any]

    def interpret(self, args: Sequence[object], step: Step) -> list[Any]:
        _kept_alive = _results_of_calls(self.raws)
        env = dict(zip(self.inputs, args, strict=True))
        return Run(self.raws, env).evaluate(self.outputs, step, None)


def finished(made: Any) -> core.JaxprEqn:
    """The equation behind a tracer, as it will be once its program has been recorded."""
    invars = [operand.val for operand in made.in_tracers]
    parts = made.outvars, made.primitive, made.params, made.effects
    return core.JaxprEqn(invars, *parts, made.source_info, made.ctx)


def history(tracer: Value, known: Container[object]) -> History:
    """Go back from a tracer as far as the variables in `known`, and the program's inputs."""
    found, seen, pending = History({}, [], []), set(), [(tracer, False)]
    while pending:
        tracer, is_ready = pending.pop()
        var, made = variable_of(tracer), tracer.parent
        if is_ready:
            found.raws.append(finished(made))
            found.outputs.extend(made.outvars)
        elif var is not None and (made is None or var in known):
            found.inputs[var] = tracer.aval
        elif var is not None and id(made) not in seen:
            seen.add(id(made))
            pending += [(tracer, True), *((operand, False) for operand in made.in_tracers)]
    return found


def join_siblings(
    program: Program,
    place: Callable[[Equation], int | None],
    join: Callable[[Sequence[Equation]], Rules | None],
) -> Program:
    """The program with one equation for each group that shares an operand, also in loops and jits.

    Args:
        place: Which of its operands an equation of hijax's may share, if any.
        join: What takes a group's operands and gives its results, in order, or None to leave it.
    """

    @functools.cache
    def in_body(body: Any) -> Any:
        return body.replace(jaxpr=rewritten(body.jaxpr)) if JAX < (0, 11) else rewritten(body)

    def rewritten(jaxpr: Any) -> Any:
        raws: list[Any] = list(jaxpr.eqns)
        born = {id(var): n for n, raw in enumerate(raws) for var in raw.outvars}
        groups: dict[object, list[int]] = {}
        for n, raw in enumerate(raws):
            name = _BODIES.get(raw.primitive.name)
            if name and raw.params[name].is_high:
                raws[n] = raw.replace(params={**raw.params, name: in_body(raw.params[name])})
            elif (shared := place(Equation(raw))) is not None:
                group = groups.setdefault((shared, id(raw.invars[shared])), [])
                # A group runs in the place of its first, where every operand must exist already.
                if not group or all(born.get(id(var), -1) < group[0] for var in raw.invars):
                    group.append(n)
        for first, *others in (group for group in groups.values() if len(group) > 1):
            members = [raws[n] for n in (first, *others)]
            if (rules := join(list(map(Equation, members)))) is not None:
                invars = [var for raw in members for var in raw.invars]
                outvars = [var for raw in members for var in raw.outvars]
                raws[first] = raws[first].replace(invars, outvars, params={"rules": rules})
                for n in others:
                    raws[n] = None
        return jaxpr.replace(eqns=[raw for raw in raws if raw is not None])

    return Program(rewritten(program.jaxpr), program.consts)


def walk(program: Program) -> Iterator[Equation]:
    """Every equation of a program, at any depth."""
    for raw in program.jaxpr.eqns:
        yield from walk_from(Equation(raw))


def walk_from(equation: Equation) -> Iterator[Equation]:
    yield equation
    for body in equation.bodies():
        yield from walk(Program(body, ()))


class Search:
    """A memoized test of whether code, or `only_hi` code, has a matching equation at any depth."""

    def __init__(self, matches: Callable[[Equation], bool], only_hi: bool = True) -> None:
        self._matches, self._only_hi = matches, only_hi
        self._known: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

    def finds_in(self, program: Program) -> bool:
        return self._search(program.jaxpr)

    def finds_inside(self, equation: Equation) -> bool:
        return any(map(self._search, equation.bodies()))

    def _search(self, jaxpr: Any) -> bool:
        if jaxpr not in self._known:
            self._known[jaxpr] = (jaxpr.is_high or not self._only_hi) and any(
                self._matches(e) or self.finds_inside(e) for e in map(Equation, jaxpr.eqns)
            )
        return self._known[jaxpr]


def has_backward_pass(program: Program) -> bool:
    """Whether any equation, at any depth, came from reverse-mode differentiation."""
    return any("transpose" in e.transformations for e in walk(program))


def differentiated_results(program: Program) -> list[Equation | None]:
    """For each result of a program, the equation that gives it, if a differentiation made that."""
    made = [e for e in map(Equation, program.jaxpr.eqns) if "jvp" in e.transformations]
    makers = {id(var): e for e in made for var in e.raw.outvars}
    return [makers.get(id(var)) for var in program.jaxpr.outvars]


def summed_arguments(program: Program) -> list[set[int | None] | None]:
    """For each result that is a sum, the positions of the arguments that are its terms."""
    positions = {id(var): n for n, var in enumerate(program.binders[len(program.consts) :])}
    sums = (raw for raw in program.jaxpr.eqns if raw.primitive.name in ("add", "add_any"))
    terms = {id(raw.outvars[0]): {positions.get(id(x)) for x in raw.invars} for raw in sums}
    return [terms.get(id(var)) for var in program.jaxpr.outvars]
