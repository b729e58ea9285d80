"""Showing a hijax primitive that computes a product to checkpoint policies as JAX's own product."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax._src import ad_checkpoint, core
from jax._src.interpreters import partial_eval as pe
from jax._src.interpreters import remat
from jax._src.lax import lax as lax_internal

from hijax import operations as ops
from hijax._jax import binding, tracing
from hijax._jax.version import JAX
from hijax.typing import Value


def is_in_checkpoint() -> bool:
    """Whether the function that is being traced is inside a `jax.checkpoint`."""
    trace = tracing.current_trace()
    while trace is not None:
        info = getattr(getattr(trace, "frame", None), "debug_info", None)
        if info is not None and "remat" in info.traced_for:
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def _as_product(rules: binding.Rules) -> tuple[Any, dict[str, object]] | None:
    """The primitive and parameters of JAX's that equal a record among the params."""
    if any(ty.is_high for ty in rules.out_types):
        return None
    for record in rules.params.values():
        match record:
            case ops.Dot(contracting, batch, dtype, precision, out_sharding):
                numbers = {"dimension_numbers": (contracting, batch), "precision": precision}
                result = {"preferred_element_type": dtype, "out_sharding": out_sharding}
                return lax.dot_general_p, numbers | result
            case ops.Convolution():
                return lax.conv_general_dilated_p, {}
            case ops.RaggedDot():
                return lax_internal.ragged_dot_general_p, {}
    return None


def _verdict(policy: Callable[..., Any], rules: binding.Rules, avals: Sequence[Any]) -> Any:
    primitive, params = _as_product(rules) or (binding.hijax_p, {"rules": rules})
    return pe.ensure_enum(policy(primitive, *avals, **params))


def _put(arrays: Sequence[Value], memory_kind: str) -> list[Value]:
    return jax.device_put(list(arrays), core.mem_kind_to_space(memory_kind), may_alias=False)


def _as_equation(function: tracing.FlatFunction, invars: Sequence[Any]) -> Any:
    (equation,) = tracing.trace(jax.jit(function), [var.aval for var in invars]).jaxpr.eqns
    return equation.replace(invars=list(invars))


def _split(policy: Any, unknown: Sequence[bool], kept: Sequence[bool], equation: Any) -> Any:
    """The equation's part in the forward pass and in the backward pass, and what passes between."""
    rules, outvars = equation.params["rules"], equation.outvars
    yes, no = [True] * len(outvars), [False] * len(outvars)
    needed = [x for x, has in zip(equation.invars, kept) if type(x) is core.Var and not has]
    if any(unknown):
        return None, equation, yes, yes, needed
    verdict = _verdict(policy, rules, [var.aval for var in equation.invars])
    if tracing.has_state(equation.effects) or isinstance(verdict, pe.SaveableType):
        return equation, None, no, no, []
    if not isinstance(verdict, pe.Offloadable) or _as_product(rules) is None:
        return equation, equation, no, yes, needed

    def and_offloaded(*args: Value) -> list[Value]:
        results = binding.bind(rules, args)
        return [*results, *_put(results, verdict.dst)]

    forward = _as_equation(and_offloaded, equation.invars)
    saved = forward.outvars[len(outvars) :]
    backward = _as_equation(lambda *xs: _put(xs, verdict.src), saved)
    forward, backward = (
        forward.replace(outvars=[*outvars, *saved]),
        backward.replace(outvars=outvars),
    )
    return forward, backward, no, yes, saved


def _remat(policy_or_trace: Any, *args: Value, rules: binding.Rules) -> tuple[Any, ...]:
    """The same choice under `jax_remat3`."""
    policy = policy_or_trace if JAX < (0, 11) else policy_or_trace.policy
    is_asked = policy is not None and _as_product(rules) is not None
    verdict = _verdict(policy, rules, list(map(core.typeof, args))) if is_asked else pe.Recompute
    is_offloaded = isinstance(verdict, pe.Offloadable)
    if isinstance(verdict, pe.RecomputeType) or (is_offloaded and JAX < (0, 11)):
        return binding.remat_by_rules(policy_or_trace, *args, rules=rules)
    results = binding.bind(rules, args)
    saved = _put(results, verdict.dst) if is_offloaded else results

    def again(saved: Sequence[Value], *args: Value) -> list[Value]:
        values = _put(saved, verdict.src) if is_offloaded else saved
        return list(map(ad_checkpoint.primal_left_tangent_right, values, binding.bind(rules, args)))

    return (results, saved, again) if JAX >= (0, 12) else (results, lambda *xs: again(saved, *xs))


pe.partial_eval_jaxpr_custom_rules[binding.hijax_p] = _split
remat.rules[binding.hijax_p] = _remat
