"""The pass that evaluates a program while keeping materialized hi values lazy."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from hijax._adapter import binding, calls, equations, tracing, values
from hijax._adapter.tracing import Program
from hijax._components.materialize import Materialize
from hijax._components.permute import Permute
from hijax._lift import lazy, rewrite
from hijax._lift.lazy import Lazy
from hijax._primitives.dispatch import Application
from hijax._protocol import lowering
from hijax._transforms import control
from hijax._transforms.shard_map import shard_map
from hijax._types.derived import DerivedType


def _primitive_of(equation: Any) -> Any:
    rules = binding.rules_of(equation)
    return rules.primitive if isinstance(rules, Application) else None


materializes = equations.searcher(lambda eqn: isinstance(_primitive_of(eqn), Materialize))


def evaluate(program: Program, args: Sequence[Any]) -> list[Any]:
    """Run a program. Its arguments and results may be `Lazy` where it has arrays."""
    program = program.pruned()
    env = dict(zip(program.binders, [*program.consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, equations.Literal) else env[atom]

    # What to use if a transposed hi value is materialized, so that a product need not move data.
    transposed: dict[Any, Lazy] = {}
    last_use = {id(var): eqn for eqn in program.jaxpr.eqns for var in eqn.invars}
    last_use.update((id(var), None) for var in program.jaxpr.outvars)
    for equation in program.jaxpr.eqns:
        operands, primitive = list(map(read, equation.invars)), _primitive_of(equation)
        if isinstance(primitive, Materialize | Permute):
            array = transposed.get(equation.invars[0]) or Lazy(operands[0], returnable=False)
        if isinstance(primitive, Materialize):
            env[equation.outvars[0]] = array
            continue
        if isinstance(primitive, Permute):
            transposed[equation.outvars[0]] = array.transposed(primitive.permutation)
        with equations.context_of(equation):
            env.update(zip(equation.outvars, _step(equation, operands)))
        for var in equation.invars:
            if last_use[id(var)] is equation and not isinstance(var, equations.Literal):
                env.pop(var, None)
    return list(map(read, program.jaxpr.outvars))


def evaluate_dense(program: Program, args: Sequence[Any]) -> list[Any]:
    return [lazy.force(out, None) for out in evaluate(program, args)]


def fused_tangent(function: Callable[..., Sequence[Any]], args: Sequence[Any]) -> list[Any]:
    """Call a flat function that computes tangents, fusing the products in it."""
    with lazy.in_tangent_code():
        return evaluate_dense(tracing.trace(function, list(map(values.typeof, args))), args)


def _step(equation: Any, operands: list[Any]) -> Sequence[Any]:
    has_lazy = any(isinstance(x, Lazy) for x in operands)
    if has_lazy or any(map(materializes, equations.sub_jaxprs(equation))):
        if body := calls.inlinable_body(equation):
            return evaluate(body, operands)
        if (roles := calls.roles(equation)) is not None:
            return _enter(equation, operands, roles)
        # Other bodies stay as they are: inlining a custom_jvp or custom_vjp would lose its rule.
    if has_lazy and (result := rewrite.rewrite(equation, operands)) is not None:
        return [result]
    return equations.rebind(equation, [lazy.force(x, equation) for x in operands])


def _enter(equation: Any, operands: list[Any], roles: Sequence[Any]) -> list[Any]:
    """Apply a loop, branch or other call, passing hi values into its bodies in place of arrays."""
    passed = [_passed(x, role, equation) for x, role in zip(operands, roles)]
    waiting = {n: (x.order, x.wider) for n, x in enumerate(passed) if isinstance(x, Lazy)}
    stacked: dict[int, Any] = {}

    def run(body: Program, positions: Sequence[int | None], args: Sequence[Any]) -> list[Any]:
        inputs = [
            Lazy(x, False, *waiting[n]) if n in waiting else x for n, x in zip(positions, args)
        ]
        outputs = evaluate(body, inputs)
        # A derivative of a scan stacks each step's weights for its backward pass. They stay hi.
        for n in calls.stacked_results(equation):
            if isinstance(out := outputs[n], Lazy) and _can_stack(values.typeof(out.value)):
                stacked[n] = out.order and (0, *(axis + 1 for axis in out.order)), out.wider
                outputs[n] = out.value
        return [lazy.force(out, None) for out in outputs]

    args = [x.value if isinstance(x, Lazy) else x for x in passed]
    found = calls.plain_checkpoint(equation)
    if found and any(lowering.has_hi_tangent(values.typeof(args[n])) for n in waiting):
        # Before JAX 0.12, only hijax's checkpoint can return a hi cotangent.
        body, options = found
        return control.checkpoint(lambda *xs: run(body, range(len(xs)), xs), **options)(*args)
    results = calls.reenter(equation, args, run, shard_map)
    return [Lazy(x, False, *stacked[n]) if n in stacked else x for n, x in enumerate(results)]


def _can_stack(ty: Any) -> bool:
    return isinstance(ty, DerivedType) and ty.can_restructure((None, *range(ty.ndim)))


def _passed(operand: Any, role: Any, equation: Any) -> Any:
    if not isinstance(operand, Lazy) or role == "whole":
        return operand
    settled = None if role == "fixed" else operand.widened(None).settled()
    if isinstance(settled, Lazy) and _can_cut(values.typeof(settled.value), role, equation):
        return settled.widened(operand.wider)
    return operand.force(equation)


def _can_cut(ty: Any, role: Any, equation: Any) -> bool:
    try:
        if isinstance(role, jax.P):
            spec = ty.partition_spec(role)
            if isinstance(ty, DerivedType):
                mesh, axes, check_vma = calls.manual_context(equation)
                ty.shard(mesh, axes, check_vma, spec)
        else:
            ty.dec_rank(calls.scan_length(equation), ty.leading_axis_spec())
    except (NotImplementedError, TypeError, ValueError):
        return False
    return True
