"""The equations that have bodies, each with a way to apply it again around other bodies."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax._src import core, sharding_impls
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import conditionals

from hijax._jax import equations, tracing
from hijax._jax.equations import Equation
from hijax._jax.tracing import FlatFunction, Program, as_program
from hijax._jax.version import JAX
from hijax.typing import Tree, Value

Values = Sequence[Value]
_SOFTMAX = f"_softmax at {inspect.getfile(inspect.unwrap(jax.nn.softmax))}:"


class Inline(NamedTuple):
    """A call that means nothing more than its body."""

    body: Program


class Scan(NamedTuple):
    """The operands are `consts` constants, `carried` carries, and what is scanned."""

    body: Program
    consts: int
    carried: int
    options: dict[str, Any]


class While(NamedTuple):
    """The operands are `consts` constants and the carries.

    Each program takes its own range of the constants, and then the carries.
    """

    test: Program
    body: Program
    consts: int
    test_consts: slice
    body_consts: slice


class Cond(NamedTuple):
    """The first operand is the index, and `switch(index, functions)` chooses as this does."""

    branches: list[Program]
    switch: Callable[[Value, Sequence[Callable[[], Tree]]], Tree]


class Wrapper(NamedTuple):
    """A checkpoint, or a jit that has shardings.

    Attributes:
        apply: Wraps a flat function in the same way, and calls it. It takes the function, and for
            each of the equation's operands the values that take its place.
        fixed: The operands that must stay arrays.
        returns_arrays: Whether the results must stay as they are.
        takes_hi: Whether an operand may be a hi value, and not just its components.
    """

    body: Program
    apply: Callable[[FlatFunction, Sequence[Values]], Values]
    fixed: Sequence[int] = ()
    returns_arrays: bool = False
    takes_hi: bool = True


class ShardMap(NamedTuple):
    body: Program
    in_specs: tuple[jax.P, ...]
    out_specs: tuple[jax.P, ...]
    mesh: Any
    axis_names: frozenset[str]
    check_vma: bool


class LinearSolve(NamedTuple):
    """The operands are each body's constants, then the right-hand side, which each body takes too.

    Attributes:
        bodies: The product, its transpose, the solver and its transpose. Some may be missing.
        counts: How many constants each has.
        apply: Takes a flat function and its constants for each body, and the right-hand side.
    """

    bodies: list[Program | None]
    counts: tuple[int, ...]
    apply: Callable[[Sequence[FlatFunction | None], Sequence[Values], Values], Values]


class CustomDerivative(NamedTuple):
    """A function that has a `custom_vjp` if `is_reverse`, and otherwise a `custom_jvp`."""

    body: Program
    is_reverse: bool


Call = Inline | Scan | While | Cond | Wrapper | ShardMap | LinearSolve | CustomDerivative


def read(e: Equation) -> Call | None:
    """What an equation does with its bodies, or None if they cannot be replaced."""
    p = e.params
    match e.kind:
        case "jit":
            return _jit(e)
        case "closed_call" | "eval_jaxpr":
            return Inline(as_program(p["call_jaxpr"]))
        case "Einsum":
            return Inline(expansion(e))
        case "scan":
            options = {name: p[name] for name in ("length", "reverse", "unroll")}
            return Scan(as_program(p["jaxpr"]), *_scan_counts(p), options)
        case "while":
            return _while(e)
        case "cond":
            switch = functools.partial(_switch, p.get("branches_platforms"))
            return Cond(list(map(as_program, p["branches"])), switch)
        case "remat2":
            return Wrapper(as_program(p["jaxpr"]), functools.partial(_checkpoint, e))
        case "RematTraced":
            apply = functools.partial(_hi_checkpoint, e)
            return Wrapper(as_program(p["_prim"].jaxpr), apply, takes_hi=JAX >= (0, 12))
        case "shard_map":
            specs = tuple(p["in_specs"]), tuple(p["out_specs"])
            manual = p["mesh"], p["newly_manual_axes"], p["check_vma"]
            return ShardMap(as_program(p["jaxpr"]), *specs, *manual)
        case "custom_linear_solve":
            bodies = [None if jaxpr is None else as_program(jaxpr) for jaxpr in p["jaxprs"]]
            return LinearSolve(bodies, tuple(p["const_lengths"]), functools.partial(_solve, e))
        case "custom_jvp_call" | "custom_vjp_call":
            return CustomDerivative(as_program(p["call_jaxpr"]), e.kind == "custom_vjp_call")
    inner = p.get("_prim")
    while type(inner).__name__ == "VmapOf":
        inner = inner.prim
    if (name := type(inner).__name__) in ("CustomJVPTraced", "CustomVJPTraced", "CustomRoot"):
        return CustomDerivative(expansion(e), name == "CustomVJPTraced")
    return None


def plain_body(e: Equation) -> Program | None:
    """The body of a call that has no effect, and whose derivative is that of its body."""
    call = None if e.raw.effects else read(e)
    if isinstance(call, CustomDerivative):
        # JAX's softmax has a rule only to save memory.
        sources = (body.debug_info.func_src_info or "" for body in e.bodies())
        return call.body if any(source.startswith(_SOFTMAX) for source in sources) else None
    return call.body if isinstance(call, Inline) else None


def cannot_be_lowered(e: Equation) -> bool:
    """Whether JAX has let hi values into an equation that it cannot lower with them."""
    name = e.raw.primitive.name
    if name == "closed_call" and JAX < (0, 11):  # A checkpoint puts one around a scan.
        return any(body.is_high for body in e.bodies())
    return name == "custom_linear_solve" and any(ty.is_high for ty in e.in_types)


def expansion(e: Equation) -> Program:
    """What one of JAX's own hi primitives computes."""
    primitive = e.params["_prim"]
    expand = lambda *args: jax.tree.leaves(primitive.expand(*primitive.in_tree.unflatten(args)))
    return tracing.trace(expand, e.in_types)


def _trace(function: FlatFunction, args: Values) -> Program:
    return tracing.trace(function, list(map(core.typeof, args)))


def _close(program: Program) -> Any:
    if JAX < (0, 11):
        return core.ClosedJaxpr(program.jaxpr, program.consts)
    return pe.close_jaxpr(program.opened()).with_consts(program.consts)


def _flat(groups: Sequence[Values]) -> list[Value]:
    return [x for group in groups for x in group]


def _repeated(options: Sequence[Any], groups: Sequence[Values]) -> tuple[Any, ...]:
    """Each operand's option, once for each value that takes its place."""
    return tuple(option for option, group in zip(options, groups) for _ in group)


def _jit(e: Equation) -> Inline | Wrapper:
    p = e.params
    is_set = lambda sharding: not isinstance(sharding, sharding_impls.UnspecifiedValue)
    fixed = [n for n, sharding in enumerate(p["in_shardings"]) if is_set(sharding)]
    if not fixed and not any(map(is_set, p["out_shardings"])):
        return Inline(as_program(p["jaxpr"]))

    def apply(function: FlatFunction, groups: Sequence[Values]) -> Values:
        names = "in_shardings", "in_layouts", "donated_invars"
        changes = {name: _repeated(p[name], groups) for name in names}
        return e.bind(_flat(groups), jaxpr=_close(_trace(function, _flat(groups))), **changes)

    return Wrapper(as_program(p["jaxpr"]), apply, fixed, returns_arrays=True)


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def _while(e: Equation) -> While:
    test, body = (as_program(e.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    middle = e.params["cond_nconsts"]
    end = middle + e.params["body_nconsts"]
    if not test.out_avals[0].shape:
        return While(test, body, end, slice(middle), slice(middle, end))

    # Under vmap the predicate has one entry per example, and finished examples stand still.
    def step(*args: Value) -> Values:
        (mask,) = test(*args[:middle], *args[end:])
        return [
            lax.select(lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)), new, old)
            for new, old in zip(body(*args[middle:]), args[end:])
        ]

    any_going = tracing.trace(lambda *args: [test(*args)[0].any()], test.in_avals)
    masked = tracing.trace(step, [*test.in_avals[:middle], *body.in_avals])
    return While(any_going, masked, end, slice(middle), slice(end))


def _switch(platforms: Any, index: Value, branches: Sequence[Callable[[], Tree]]) -> Tree:
    return conditionals._switch_internal(index, branches, (), branches_platforms=platforms)


def _barrier(old: bool | Sequence[bool], body: Program, groups: Sequence[Values]) -> Any:
    return old if isinstance(old, bool) else (False,) * len(body.consts) + _repeated(old, groups)


def _checkpoint(e: Equation, function: FlatFunction, groups: Sequence[Values]) -> Values:
    body = _trace(function, _flat(groups))
    barrier = _barrier(e.params["prevent_cse"], body, groups)
    return e.bind([*body.consts, *_flat(groups)], jaxpr=body.opened(), prevent_cse=barrier)


def _hi_checkpoint(e: Equation, function: FlatFunction, groups: Sequence[Values]) -> Values:
    old, body = e.params["_prim"], _trace(function, _flat(groups))
    params = {**old.params, "jaxpr": pe.close_jaxpr(body.opened())}
    if "prevent_cse" in params:
        params["prevent_cse"] = _barrier(params["prevent_cse"], body, groups)
    return type(old)(**params)(*body.consts, *_flat(groups))


def _solve(
    e: Equation, functions: Sequence[FlatFunction | None], consts: Sequence[Values], b: Values
) -> Values:
    jaxprs = [f and _close(_trace(f, [*own, *b])) for f, own in zip(functions, consts)]
    group = type(e.params["jaxprs"])
    return e.bind(
        [*_flat(consts), *b], jaxprs=group(*jaxprs), const_lengths=group(*map(len, consts))
    )


def run_lowered(program: Program, args: Values) -> list[Value]:
    """Run a lowered program, without the copies that a scan would make of what it passes through.

    A residual that is a component of a scanned hi value is seen to be an input only once lowered.
    """

    def step(e: Equation, operands: list[Value]) -> Values:
        call = read(e) if e.kind == "scan" else None
        if not isinstance(call, Scan) or not _passes_inputs_through(call):
            return e.bind(operands)
        consts, end = operands[: call.consts], call.consts + call.carried

        def body(carry: Values, xs: Values) -> tuple[Values, Values]:
            results = call.body(*consts, *carry, *xs)
            return results[: call.carried], results[call.carried :]

        carry, ys = lax.scan(body, operands[call.consts : end], operands[end:], **call.options)
        return [*carry, *ys]

    return equations.replay(program, args, step)


def _passes_inputs_through(scan: Scan) -> bool:
    inputs = set(map(id, scan.body.binders))
    return any(id(var) in inputs for var in scan.body.jaxpr.outvars[scan.carried :])
