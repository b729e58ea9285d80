"""The state of JAX's tracer, and conversions between functions and jaxprs."""

from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
from jax._src import api_util, config, core, dtypes, effects, source_info_util, traceback_util, util
from jax._src import linear_util as lu
from jax._src.interpreters import ad, batching
from jax._src.interpreters import partial_eval as pe

from hijax._jax.version import JAX
from hijax.typing import Tree, Value

FlatFunction = Callable[..., Sequence[Any]]

# Whether JAX would dispatch a jit from C++. It is false inside `hijax.lifting`.
is_untouched: Callable[[], bool] = core.trace_state_clean


def at_top_level() -> bool:
    """Whether operations are simply evaluated, under no transformation."""
    return is_untouched() or (
        type(trace := current_trace()) is not core.EvalTrace and _evaluates(trace)
    )


def _evaluates(trace: object) -> bool:
    return isinstance(trace, core.EvalTrace)


def hide_frames(directory: str) -> None:
    """Attribute equations to the callers of the code in `directory`."""
    source_info_util.register_exclusion(directory)
    traceback_util.register_exclusion(__file__)


def cache(function: Callable[..., Any]) -> Callable[..., Any]:
    """Memoize `function` on its arguments and on every setting that affects tracing."""
    return util.cache(max_size=4096)(function)


def current_trace() -> Any:
    return core.trace_ctx.trace


def under_trace(trace: Any) -> AbstractContextManager[Any]:
    return core.set_current_trace(trace)


def evaluate_apart(function: Callable[[], Any]) -> Any:
    """Compile and run a function of constants, outside any transformation and mesh."""
    # Traces, meshes and JAX's other settings belong to a thread.
    run = jax.enable_x64(config.enable_x64.value)(jax.jit(function))
    with futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def keeps_hi_values() -> bool:
    """Whether the innermost transformation sees hi values, not their components."""
    trace = core.trace_ctx.trace
    return trace is not None and not trace.requires_low and not _evaluates(trace)


def is_hi_level_tracer(x: Value) -> bool:
    """Whether `x` is traced by a transformation that cannot see inside a value class."""
    return isinstance(x, core.Tracer) and not x._trace.requires_low


def is_traced_by(x: object, trace: object) -> bool:
    return isinstance(x, core.Tracer) and x._trace is trace


def is_traced_here(x: object) -> bool:
    return is_traced_by(x, core.trace_ctx.trace)


def has_state(found: Iterable[Any]) -> bool:
    """Whether `jax.checkpoint` could not differentiate one of these effects, or would repeat it."""
    return any(not isinstance(effect, core.NamedAxisEffect) for effect in found)


def is_staging() -> bool:
    """Whether operations are being recorded, and so might be transposed later."""
    return isinstance(core.trace_ctx.trace, pe.DynamicJaxprTrace | pe.JaxprTrace)


def is_under_staging() -> bool:
    """Whether operations end up being recorded, once the transformations around them are done."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace | pe.JaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


def _below_vmaps() -> Any:
    trace = core.trace_ctx.trace
    while isinstance(trace, batching.BatchTrace):
        trace = trace.parent_trace
    return trace


def is_only_staged() -> bool:
    """Whether operations are recorded, with no transformation on the way but `vmap`."""
    return isinstance(_below_vmaps(), pe.DynamicJaxprTrace)


def may_be_differentiated() -> bool:
    """False if no derivative can ever be taken of the operations that run now."""
    trace = _below_vmaps()
    return not trace.requires_low and not _evaluates(trace)


def is_jit_disabled() -> bool:
    return config.disable_jit.value


def checks_varying_axes() -> bool:
    """Whether this is the body of a `shard_map` with `check_vma=True`."""
    return config._check_vma.value


class Program(NamedTuple):
    """A jaxpr, with the values of its leading binders."""

    jaxpr: Any
    consts: Sequence[Any]

    @property
    def binders(self) -> list[Any]:
        return [*self.jaxpr.constvars, *self.jaxpr.invars]

    @property
    def in_avals(self) -> list[Any]:
        return [var.aval for var in self.binders[len(self.consts) :]]

    @property
    def out_avals(self) -> list[Any]:
        return [var.aval for var in self.jaxpr.outvars]

    @property
    def effects(self) -> frozenset[Any]:
        local = effects.JaxprInputEffect, core.InternalMutableArrayEffect
        return frozenset(e for e in self.jaxpr.effects if not isinstance(e, local))

    @property
    def has_state(self) -> bool:
        return has_state(self.jaxpr.effects)

    def __call__(self, *args: Tree) -> list[Any]:
        return core.eval_jaxpr(self.opened(), (), *self.consts, *args)

    def opened(self) -> core.Jaxpr:
        """The jaxpr with its constants as leading arguments."""
        return pe.convert_constvars_jaxpr(self.jaxpr) if self.jaxpr.constvars else self.jaxpr

    def pruned(self) -> "Program":
        """The same program without the equations that no output needs."""
        whole = self.opened()
        if len(whole.debug_info.arg_names or whole.invars) != len(whole.invars):
            # The body of a custom derivative has no names for what it closes over, and JAX checks.
            whole = whole.replace(debug_info=whole.debug_info.with_unknown_names())
        jaxpr, _ = pe.dce_jaxpr(whole, [True] * len(whole.outvars), instantiate=True)
        return Program(jaxpr, self.consts)

    def lowered(self) -> "Program":
        """The same program on components, with every hi primitive expanded."""
        if not self.jaxpr.is_high:
            return self
        opened = Program(self.opened(), ())
        if config.check_tracer_leaks.value:
            # Before 0.12, JAX's own lowering keeps tracers in its locals, and reports them.
            lowered = opened._lowered_by_tracing()
        else:
            lowered = as_program(pe.lower_jaxpr2(pe.close_jaxpr(opened.jaxpr)))
        consts = [lo for c in self.consts for lo in core.typeof(c).lower_val(c)]
        return Program(lowered.jaxpr, [*lowered.consts, *map(dtypes.canonicalize_value, consts)])

    def _lowered_by_tracing(self) -> "Program":
        def run(*arrays: Value) -> list[Any]:
            outputs = self(*pe.raise_lo_outs(self.in_avals, arrays))
            return [lo for aval, out in zip(self.out_avals, outputs) for lo in aval.lower_val(out)]

        return trace(run, [lo for aval in self.in_avals for lo in aval.lo_ty()], lower=True)


def as_program(jaxpr: Any) -> Program:
    """Wrap a jaxpr, closed or not, from an equation's parameters."""
    if JAX < (0, 11) and isinstance(jaxpr, core.Jaxpr):
        return Program(jaxpr, ())
    return Program(jaxpr.jaxpr, jaxpr.consts)


def _wrap(function: Callable[..., Any], count: int) -> Any:
    info = api_util.debug_info("hijax", function, (None,) * count, {}).with_unknown_names()
    return lu.wrap_init(function, debug_info=info)


def trace(function: FlatFunction, avals: Sequence[Any], *, lower: bool = False) -> Program:
    """Trace a function of flat arguments. With `lower`, hi primitives expand as they are met."""
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(_wrap(function, len(avals)), avals, lower=lower)
    return Program(jaxpr, consts)


class Staged(NamedTuple):
    """A function of pytrees, traced once. `structure` is that of its result."""

    program: Program
    structure: Any

    def __call__(self, *args: Tree) -> Tree:
        return self.structure.unflatten(self.program(*jax.tree.leaves(args)))

    @property
    def out_types(self) -> Tree:
        return self.structure.unflatten(self.program.out_avals)


def stage(function: Callable[..., Tree], *types: Tree) -> Staged:
    """Trace a function on arguments that are given as pytrees of types."""
    avals, tree = jax.tree.flatten(types)
    structure = None

    def flat(*args: Tree) -> list[Any]:
        nonlocal structure
        leaves, structure = jax.tree.flatten(function(*tree.unflatten(args)))
        return leaves

    return Staged(trace(flat, avals), structure)


def transpose(function: FlatFunction, avals: Sequence[Any], cotangents: Sequence[Any]) -> list[Any]:
    """`jax.linear_transpose`, for hi types and symbolic zeros too."""
    unknowns = [pe.PartialVal.unknown(aval) for aval in avals]
    jaxpr, _, consts = pe.trace_to_jaxpr_nounits(
        _wrap(function, len(avals)), unknowns, instantiate=True
    )
    jaxpr = Program(jaxpr, consts).pruned().jaxpr
    sums = [ad.ValAccum(aval.to_ct_aval()) for aval in avals]
    ad.backward_pass3(jaxpr, False, (), [*consts, *sums], cotangents)
    return [total.freeze() for total in sums]


def trace_call(jitted: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Program, Any]:
    """The program of a call to a `jax.jit` function, and the structure of its result."""
    traced = jitted.trace(*args, **kwargs)
    program = as_program(traced._params["jaxpr"])
    return Program(program.jaxpr, [*program.consts, *traced._consts]), traced.out_tree


def inputs_needed(program: Program, outputs: Sequence[bool]) -> list[bool]:
    """Which arguments of a program the marked outputs depend on."""
    _, used = pe.dce_jaxpr(program.opened(), list(outputs))
    return list(used[len(program.consts) :])
