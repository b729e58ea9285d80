"""The one JAX primitive that carries every hijax primitive.

Its only parameter, `rules`, answers each of JAX's questions on flat lists, in a form that is the
same for every JAX version.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax._src import api_util, checkify, core, source_info_util
from jax._src import linear_util as lu
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe
from jax._src.state.types import AbstractRef

from hijax._jax import tracing
from hijax._jax.version import JAX
from hijax.typing import AxisData, Tree, Value

Values = Sequence[Any]
Linearization = tuple[Values, Sequence[bool], Values, Callable[..., Values]]
# What a backward rule reports, for `with_logs` of the function that `jax.vjp` returns.
Logs = dict[str, Any] | None

HAS_LOGS = LINEARIZES_CONSTANTS = JAX >= (0, 11)


class Named(NamedTuple):
    """Residuals, with the structured ones that `jax.vjp` shows its caller from JAX 0.11 on."""

    residuals: Any
    structured: Any


class Rules(Protocol):
    """One application of a primitive."""

    @property
    def name(self) -> str: ...
    @property
    def params(self) -> dict[str, Any]: ...
    @property
    def out_types(self) -> Values: ...
    @property
    def effects(self) -> frozenset[Any]: ...
    @property
    def skips_constants(self) -> bool: ...
    def stage(self, trace: Any, source: Any, args: Values) -> Values: ...
    def expand(self, args: Values) -> Values: ...
    def expansion(self, args: Values) -> tracing.Program: ...
    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]: ...
    def linearize(self, is_vjp: bool, nonzero: Sequence[bool], args: Values) -> Linearization: ...
    def transpose(self, cotangents: Values, args: Values) -> Logs: ...
    def batch(self, axis: AxisData, args: Values, dims: Values) -> tuple[Values, Values]: ...
    def dce(
        self, used: Sequence[bool], live: Sequence[bool] | None
    ) -> tuple[Sequence[bool], Sequence[bool], Any] | None: ...
    def remat(self, policy: Any, args: Values) -> tuple[Values, Values, Callable[..., Values]]: ...


hijax_p: Any = core.Primitive("hijax")
hijax_p.multiple_results = True
hijax_p.skip_canonicalization = True
hijax_p.is_high = lambda *_, rules: True
hijax_p.is_effectful = lambda params: bool(params["rules"].effects)
hijax_p.def_effectful_abstract_eval(lambda *_, rules: (list(rules.out_types), rules.effects))


def bind(rules: Rules, args: Values) -> list[Any]:
    return hijax_p.bind(*args, rules=rules)


def rules_of(equation: Any) -> Any:
    """The `rules` of an equation that applies a hijax primitive, and otherwise None."""
    return equation.params["rules"] if equation.primitive is hijax_p else None


def linearize(
    jvp: Callable[[Values, Values], object], nonzero: Sequence[bool], primals: Values
) -> Linearization:
    """Split a flat jvp rule into its primal and linear parts.

    Returns the outputs, which of them have tangents, residuals, and `apply(residuals, *tangents)`.
    """
    split: Callable[..., Any] = ad.linearize_from_jvp
    info = api_util.debug_info("hijax", jvp, (None, None), {}).with_unknown_names()
    rule, extra = (lu.wrap_init(jvp, debug_info=info), ()) if JAX < (0, 12, 2) else (jvp, (info,))
    outputs, nonzero_out, residuals, *_, apply = split(
        rule, True, nonzero, False, False, primals, {}, *extra
    )
    if JAX < (0, 11):
        return outputs, nonzero_out, residuals, apply
    return outputs, nonzero_out, residuals, lambda res, *tangents: apply(res, None, *tangents)


def linearize_function(function: tracing.FlatFunction, *primals: Value) -> tuple[Values, Tree]:
    """`jax.linearize`. JAX 0.11 has only a jvp for a mapped function under `jax_custom_jvp3`."""
    if JAX[:2] != (0, 11):
        return jax.linearize(function, *primals)
    jvp = lambda xs, dots: jax.jvp(function, list(xs), list(dots))
    outputs, _, residuals, apply = linearize(jvp, [True] * len(primals), primals)
    linear = lambda saved, *dots: list(map(ad.instantiate_zeros, apply(saved, *dots)))
    return outputs, jax.tree_util.Partial(linear, residuals)


def saves_only_arrays(primitive: Any, *_: Any, **params: Any) -> bool:
    """A checkpoint policy that recomputes hi values and nothing else."""
    return primitive is not hijax_p or not any(a.is_high for a in params["rules"].out_types)


def emit(rules: Rules, trace: Any, source: Any, args: Values) -> list[Any]:
    """Record the equation."""
    # JAX's default would keep `rules`, and whatever its params hold, in a global cache.
    params = {"rules": rules}
    return trace.emit_eqn(args, list(rules.out_types), hijax_p, params, rules.effects, source)


def _stage(trace: Any, source: Any, *args: Tree, rules: Rules) -> Values:
    return rules.stage(trace, source, args)


def _expand_in_jit(rules: Rules, args: Values) -> list[Any]:
    """Before 0.12, lowering a shard_map gives no spec to a new array constant, so a jit holds it."""
    types = list(map(core.typeof, args))

    def lowered(avals: Values, xs: Values) -> list[Any]:
        return [lo for aval, x in zip(avals, xs) for lo in aval.lower_val(x)]

    def expand(*arrays: Value) -> list[Any]:
        return lowered(rules.out_types, rules.expand(pe.raise_lo_outs(types, arrays)))

    arrays = lowered(types, args)
    program = tracing.trace(expand, list(map(core.typeof, arrays)), lower=True)
    run = jax.jit(program.__call__) if program.consts else program
    return list(pe.raise_lo_outs(rules.out_types, run(*arrays)))


def _to_lojax(*args: Tree, rules: Rules) -> list[Any]:
    trace = core.trace_ctx.trace
    is_affected = JAX < (0, 12) and jax.sharding.get_abstract_mesh().manual_axes
    outputs = _expand_in_jit(rules, args) if is_affected else list(rules.expand(args))
    if not isinstance(trace, pe.DynamicJaxprTrace):
        return outputs
    # Before 0.12, lowering assumes that no array result is a constant.
    source = source_info_util.current()
    return [
        out if aval.is_high else trace.to_jaxpr_tracer(core.dtypes.canonicalize_value(out), source)
        for out, aval in zip(outputs, rules.out_types)
    ]


def _linearize(is_vjp: bool, nonzero: Sequence[bool], *args: Tree, rules: Rules) -> tuple[Any, ...]:
    is_constant = not any(nonzero) and rules.skips_constants
    if is_constant and not any(isinstance(core.typeof(x), AbstractRef) for x in args):
        outputs: Values = bind(rules, args)
        zeros = [ad.Zero(aval) for aval in rules.out_types]  # JAX reads only their class.
        return outputs, [False] * len(outputs), None, None, lambda *_: zeros
    outputs, nonzero_out, residuals, apply = rules.linearize(is_vjp, nonzero, args)
    if JAX < (0, 11):
        return outputs, nonzero_out, residuals, apply
    if isinstance(residuals, Named):
        return outputs, nonzero_out, *residuals, lambda r, s, *dots: apply(Named(r, s), *dots)
    return outputs, nonzero_out, residuals, None, lambda res, _, *tangents: apply(res, *tangents)


def _dce(used: Sequence[bool], *live_inputs_and_equation: Any) -> tuple[list[bool], Any]:
    *live, equation = live_inputs_and_equation
    rules = equation.params["rules"]
    answer = rules.dce(used, live[0] if live else None)
    if answer is None:
        return [False] * len(equation.invars), None
    needed, produced, new_rules = answer
    if new_rules is not rules:
        equation = equation.replace(
            invars=[var for var, keep in zip(equation.invars, needed) if keep],
            outvars=[var for var, keep in zip(equation.outvars, produced) if keep],
            params={"rules": new_rules},
        )
    return list(needed), equation


def remat_by_rules(policy_or_trace: Any, *args: Tree, rules: Rules) -> tuple[Any, ...]:
    policy = policy_or_trace if JAX < (0, 11) else policy_or_trace.policy
    outputs, residuals, recompute = rules.remat(policy, args)
    if JAX < (0, 12):
        return outputs, functools.partial(recompute, residuals)
    return outputs, residuals, recompute


def _checkify(*args: Tree, rules: Rules) -> tuple[Any, list[Any]]:
    # The checks come from the expansion and the values from the primitive, whose rules still hold.
    count = 2 if JAX < (0, 11) else 3
    (*context, error, enabled), values = args[:count], args[count:]
    program = rules.expansion(values)
    closed = pe.close_jaxpr(program.opened())
    consts = map(jax.lax.stop_gradient, program.consts)
    error, _ = checkify.checkify_jaxpr(*context, closed, enabled, error, *consts)
    return error, bind(rules, values)


def _print(equation: Any, context: Any, settings: Any) -> Any:
    rules = equation.params["rules"]
    shown = equation.replace(primitive=core.Primitive(rules.name), params=rules.params)
    return core._pp_eqn(shown, context, settings)


hijax_p.to_lojax = _to_lojax
pe.custom_staging_rules[hijax_p] = _stage
pe.dce_rules[hijax_p] = _dce
ad.primitive_jvps[hijax_p] = lambda primals, tangents, *, rules: rules.jvp(primals, tangents)
ad.primitive_linearizations[hijax_p] = _linearize
if LINEARIZES_CONSTANTS:
    vars(ad)["linearize_on_zero_tangents"].add(hijax_p)
ad.fancy_transposes[hijax_p] = lambda cotangents, *args, rules: rules.transpose(cotangents, args)
batching.fancy_primitive_batchers[hijax_p] = lambda axis, args, dims, *, rules: rules.batch(
    axis, args, dims
)
checkify.error_checks[hijax_p] = _checkify
core.pp_eqn_rules[hijax_p] = _print
