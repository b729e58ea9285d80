"""Re-applying an equation that has bodies, with each body replaced.

Operands keep their number and order, but some may change type. `run(body, positions, values)`
evaluates a body, where `positions[i]` says which operand `values[i]` came from, or is None for a
loop's carry. Carries and results keep their types, except for those that a scan stacks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import core, sharding_impls
from jax._src.interpreters import partial_eval as pe

from hijax._adapter import equations, tracing
from hijax._adapter.tracing import Program, as_program
from hijax._adapter.version import JAX

Run = Callable[[Program, Sequence[int | None], Sequence[Any]], list[Any]]


def inlinable_body(equation: Any) -> Program | None:
    """The body of a call that means nothing more than its body."""
    params = equation.params
    match equation.primitive.name:
        case "jit":
            shardings = (*params["in_shardings"], *params["out_shardings"])
            plain = all(isinstance(s, sharding_impls.UnspecifiedValue) for s in shardings)
            return as_program(params["jaxpr"]) if plain else None
        case "closed_call" | "eval_jaxpr":
            return as_program(params["call_jaxpr"])
    return None


def roles(equation: Any) -> list[str] | None:
    """What each operand is to the bodies: "whole", "sliced", "fixed" (must stay an array), or a
    partition spec. None if the bodies cannot be replaced."""
    params, count = equation.params, len(equation.invars)
    match equation.primitive.name:
        case "scan":
            consts, carry = _scan_counts(params)
            return ["whole"] * consts + ["fixed"] * carry + ["sliced"] * (count - consts - carry)
        case "while":
            consts = params["cond_nconsts"] + params["body_nconsts"]
            return ["whole"] * consts + ["fixed"] * (count - consts)
        case "cond":
            return ["fixed"] + ["whole"] * (count - 1)
        case "remat2":
            return ["whole"] * count
        case "jit":
            unspecified = sharding_impls.UnspecifiedValue
            return [
                "whole" if isinstance(s, unspecified) else "fixed" for s in params["in_shardings"]
            ]
        case "shard_map":
            return list(params["in_specs"])
    return None


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def reenter(equation: Any, args: Sequence[Any], run: Run, shard_map: Any) -> list[Any]:
    """Apply `equation` to `args`, with `run` in place of each body."""
    params, everything = equation.params, range(len(args))

    def retrace(jaxpr: Any, positions: Sequence[int]) -> Program:
        body = as_program(jaxpr)
        avals = [
            aval if (aval := core.typeof(args[position])).is_high else old
            for position, old in zip(positions, body.in_avals)
        ]
        return tracing.trace(lambda *values: run(body, positions, values), avals)

    match equation.primitive.name:
        case "scan":
            return _scan(params, args, run)
        case "while":
            return _while(params, args, run)
        case "cond":
            branches = tuple(_close(retrace(b, everything[1:])) for b in params["branches"])
            return equations.rebind(equation, args, branches=branches)
        case "jit":
            return equations.rebind(
                equation, args, jaxpr=_close(retrace(params["jaxpr"], everything))
            )
        case "remat2":
            body = retrace(params["jaxpr"], everything)
            barrier = params["prevent_cse"]
            if isinstance(barrier, tuple):
                barrier = (False,) * len(body.consts) + barrier
            return equations.rebind(
                equation, [*body.consts, *args], jaxpr=body.opened(), prevent_cse=barrier
            )
    inner = as_program(params["jaxpr"])
    return list(
        shard_map(
            lambda *values: tuple(run(inner, everything, values)),
            mesh=params["mesh"],
            in_specs=tuple(params["in_specs"]),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*args)
    )


def _close(program: Program) -> Any:
    if JAX < (0, 11):
        return core.ClosedJaxpr(program.jaxpr, program.consts)
    return pe.close_jaxpr(program.opened()).with_consts(program.consts)


def _scan(params: dict[str, Any], args: Sequence[Any], run: Run) -> list[Any]:
    consts, carried = _scan_counts(params)
    first_x = consts + carried
    positions = [None if consts <= i < first_x else i for i in range(len(args))]

    def step(carry: Any, xs: Any) -> Any:
        out = run(as_program(params["jaxpr"]), positions, [*args[:consts], *carry, *xs])
        return out[:carried], out[carried:]

    carry, ys = lax.scan(
        step,
        list(args[consts:first_x]),
        list(args[first_x:]),
        length=params["length"],
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *ys]


def _while(params: dict[str, Any], args: Sequence[Any], run: Run) -> list[Any]:
    middle = params["cond_nconsts"]
    end = middle + params["body_nconsts"]

    def part(name: str, consts: range, carry: Any) -> list[Any]:
        positions = [*consts, *(None for _ in carry)]
        return run(as_program(params[name]), positions, [*(args[i] for i in consts), *carry])

    def keep_going(carry: Any) -> Any:
        return part("cond_jaxpr", range(middle), carry)[0]

    def step(carry: Any) -> Any:
        new = part("body_jaxpr", range(middle, end), carry)
        if not batched:
            return new
        mask = keep_going(carry)
        return [
            lax.select(lax.broadcast_in_dim(mask, old.shape, range(mask.ndim)), value, old)
            for value, old in zip(new, carry)
        ]

    # Under vmap the predicate has one entry per example, and finished examples stand still.
    batched = bool(as_program(params["cond_jaxpr"]).out_avals[0].shape)
    return lax.while_loop(lambda c: jax.numpy.any(keep_going(c)), step, list(args[end:]))


def stacked_results(equation: Any) -> range:
    """The positions of the results that a scan stacks. Other equations have none."""
    is_scan = equation.primitive.name == "scan"
    return range(_scan_counts(equation.params)[1], len(equation.outvars)) if is_scan else range(0)


def run_lowered(program: Program, args: Sequence[Any]) -> list[Any]:
    """Run a lowered program, without the copies that a scan would make of what it passes through.

    A residual that is a component of a scanned hi value is seen to be an input only once lowered.
    """
    env = dict(zip(program.binders, [*program.consts, *args], strict=True))
    read = lambda atom: atom.val if isinstance(atom, core.Literal) else env[atom]
    for equation in program.jaxpr.eqns:
        operands = list(map(read, equation.invars))
        with equations.context_of(equation):
            if _passes_inputs_through(equation):
                results = _scan(equation.params, operands, lambda body, _, values: body(*values))
            else:
                results = equations.rebind(equation, operands)
        env.update(zip(equation.outvars, results))
    return list(map(read, program.jaxpr.outvars))


def _passes_inputs_through(equation: Any) -> bool:
    if not (positions := stacked_results(equation)):
        return False
    body = as_program(equation.params["jaxpr"])
    inputs = set(map(id, body.binders))
    return any(id(body.jaxpr.outvars[n]) in inputs for n in positions)


def scan_length(equation: Any) -> int:
    return equation.params["length"]


def manual_context(equation: Any) -> tuple[Any, Any, bool]:
    """The mesh, manual axes and `check_vma` of a `shard_map`."""
    params = equation.params
    return params["mesh"], params["newly_manual_axes"], params["check_vma"]


def plain_checkpoint(equation: Any) -> tuple[Program, dict[str, Any]] | None:
    """The body and options of a checkpoint that is yet to be differentiated."""
    params = equation.params
    if equation.primitive.name != "remat2" or params["differentiated"]:
        return None
    barrier = params["prevent_cse"]
    barrier = any(barrier) if isinstance(barrier, tuple) else barrier
    return as_program(params["jaxpr"]), {"policy": params["policy"], "prevent_cse": barrier}
