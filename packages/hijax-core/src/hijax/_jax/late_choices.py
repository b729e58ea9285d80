"""Choices that wait until JAX lowers a program, and so know what it is lowered for."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax._src import config, core
from jax._src.interpreters import ad, batching, mlir
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import sdy

from hijax._jax import tracing
from hijax._jax.tracing import FlatFunction, Program
from hijax._jax.values import fill
from hijax.typing import Type, Value

_BACKWARD = 2  # Shardy's number for this direction of propagation.


class Purpose(NamedTuple):
    """What an equation is being lowered for.

    Attributes:
        is_exported: `jax.export` is lowering it.
        has_auto_axes: It is on a mesh that lets the compiler choose shardings.
        is_placed_late: It runs on several devices, but its types know no mesh, as when only
            `in_shardings` names one. The compiler then chooses shardings too.
    """

    is_exported: bool
    has_auto_axes: bool
    is_placed_late: bool


choice_p: Any = core.Primitive("choose_when_lowered")
choice_p.multiple_results = True


def choose(
    usual: FlatFunction, other: FlatFunction, when: Callable[[Purpose], bool], *arrays: Value
) -> list[Value]:
    """`usual(*arrays)`, or `other(*arrays)` for a purpose that `when` accepts.

    `other` must close over no traced value. A derivative is that of `usual`.
    """
    program = tracing.trace(usual, list(map(core.typeof, arrays)), lower=True)
    params = {"other": other, "when": when, "consts": len(program.consts)}
    return choice_p.bind(*program.consts, *arrays, usual=program.opened(), **params)


def chooses_on(platform: str, when: Callable[[Purpose], bool], params: Mapping[str, Any]) -> bool:
    """Whether these are the params of a `platform_dependent` that makes this choice there."""
    branches = zip(params.get("branches_platforms") or (), params.get("branches", ()))
    own = (branch.jaxpr.eqns for names, branch in branches if platform in (names or ()))
    return any(equation.params.get("when") is when for equation in itertools.chain(*own))


def has_auto_axes(avals: Sequence[Type]) -> bool:
    return any(mesh.shape[name] > 1 for mesh in _meshes(avals) for name in mesh.auto_axes)


def _meshes(avals: Sequence[Type]) -> list[jax.sharding.AbstractMesh]:
    return [jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)]


def _types(*avals: Type, usual: Any, **_: object) -> tuple[list[Type], Any]:
    return [var.aval for var in usual.outvars], usual.effects


def _lower(
    context: Any, *args: ir.Value, usual: Any, other: FlatFunction, when: Any, consts: int
) -> Any:
    module, avals = context.module_context, context.avals_in[consts:]
    is_spread = getattr(module.axis_context, "num_devices", 1) > 1
    is_placed_late = is_spread and all(mesh.empty for mesh in _meshes(avals))
    purpose = Purpose(module.lowering_parameters.for_export, has_auto_axes(avals), is_placed_late)
    if not when(purpose):
        return mlir.lower_fun(lambda *xs: Program(usual, ())(*xs))(context, *args)
    program = tracing.trace(other, avals, lower=True)
    return mlir.lower_fun(lambda *xs: program(*xs[consts:]))(context, *args)


def _batch(
    args: Sequence[Value],
    dims: Sequence[int | None],
    usual: Any,
    other: Any,
    when: Any,
    consts: int,
) -> tuple[list[Value], list[int]]:
    functions = lambda *xs: Program(usual, ())(*xs), lambda *xs: other(*xs[consts:])
    first, second = (jax.vmap(function, tuple(dims)) for function in functions)
    return (results := choose(first, second, when, *args)), [0] * len(results)


def _jvp(primals: Sequence[Value], tangents: Sequence[Value], usual: Any, **_: object) -> Any:
    dots = list(map(ad.instantiate_zeros, tangents))
    return jax.jvp(lambda *xs: Program(usual, ())(*xs), list(primals), dots)


def _transpose(cotangents: Sequence[Value], *args: Value, usual: Any, **_: object) -> None:
    mask = [isinstance(x, ad.GradAccum) for x in args]
    sums = list(itertools.compress(args, mask))
    linear = lambda *xs: Program(usual, ())(*fill(mask, xs, args))
    for total, found in zip(sums, tracing.transpose(linear, [x.aval for x in sums], cotangents)):
        total.accum(found)


choice_p.def_impl(lambda *args, usual, **_: Program(usual, ())(*args))
choice_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(choice_p, _lower)
batching.primitive_batchers[choice_p] = _batch
ad.primitive_jvps[choice_p] = _jvp
ad.fancy_transposes[choice_p] = _transpose

barrier_p: Any = core.Primitive("propagation_barrier")


def sharded_by_its_uses(array: Value) -> Value:
    """The array, behind a barrier that its own sharding does not pass."""
    return barrier_p.bind(array)


def _lower_barrier(context: Any, x: ir.Value) -> list[Any]:
    if not config.use_shardy_partitioner.value:
        return [x]
    direction = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _BACKWARD)
    return [sdy.PropagationBarrierOp(x, direction).result]


barrier_p.def_impl(lambda x: x)
barrier_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(barrier_p, _lower_barrier)
batching.defvectorized(barrier_p)
