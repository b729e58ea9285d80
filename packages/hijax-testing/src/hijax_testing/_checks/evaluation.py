"""An operation's results and declared types."""

from collections.abc import Sequence
from typing import Any

import jax

import hijax
from hijax.typing import Tree
from hijax_testing import _platform, _trees
from hijax_testing._checks.registry import Need, operation_check
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject, describe, require, require_equal


@operation_check("expand")
def eager(s: Subject) -> None:
    """The result, computed directly."""
    for args in s.samples(2):
        result = s.case.operation(*args)
        s.close("The result", s.view(result), s.value(args))
        s.judge("The result", result, s.case.reference, args)
        require(
            s.is_judged,
            "The oracle declines the case's reference, and there is no invariant, so nothing says "
            "whether the result is right.",
        )


@operation_check("expand, when it is traced")
def jit(s: Subject) -> None:
    """The result under `jax.jit` and `hijax.jit`, with hi results crossing the boundary."""
    for name, compiled in ("jax.jit", s.modes.jit), ("hijax.jit", s.modes.hijax_jit):
        for args in s.samples(2):
            s.close(f"The result under {name}", s.view(compiled(*args)), s.value(args))


@operation_check(
    "expand or the batch rule, which may treat tracers and concrete values differently"
)
def modes(s: Subject) -> None:
    """One value and one type: eagerly, and under `jax.jit`, `hijax.jit`, `vmap` and `scan`."""
    s.agree("the result", s.modes.results(s.sample(0), s.sample(1)))


@operation_check("expand, when it is traced")
def ahead_of_time(s: Subject) -> None:
    """A function compiled for one sample and run on another."""
    compiled = hijax.jit(s.case.operation).lower(*s.args).compile()
    s.close("The compiled result", s.view(compiled(*s.sample(1))), s.value(s.sample(1)))


@operation_check(
    "the function that applies the primitive",
    needs=Need(lambda case: case.primitive is not None, "the case names no primitive"),
)
def one_equation(s: Subject) -> None:
    """The jaxpr is one application of the case's primitive."""
    jaxpr = jax.make_jaxpr(s.case.operation)(*s.args)
    require_equal(f"The number of equations in {jaxpr}", len(jaxpr.eqns), 1)
    applied = hijax.primitives_of(s.case.operation, *s.args)
    named = len(applied) == 1 and isinstance(applied[0], s.case.primitive)
    require(named, f"The operation applies {applied}, and not {s.case.primitive}.")


def compare_declared_types(s: Subject, args: Sequence[Tree]) -> None:
    declared = jax.make_jaxpr(s.case.operation)(*args).out_avals
    for ty, value in zip(declared, jax.tree.leaves(s.case.operation(*args)), strict=True):
        real = [describe(jax.typeof(array)) for array in _trees.components(value)]
        require_equal(f"The declared type {ty}", list(map(describe, ty.lo_ty())), real)


@operation_check("out_aval")
def declared_types(s: Subject) -> None:
    """The types that tracing declares are those of the real results."""
    compare_declared_types(s, s.args)


@operation_check("expand, or a rule, which keeps a tracer after it returns")
def no_leaks(s: Subject) -> None:
    """Tracing under `jax.checking_leaks` and `jax.enable_checks`."""
    with jax.checking_leaks(), jax.enable_checks(True):
        hijax.jit(lambda *args: s.case.operation(*args)).lower(*s.args)
        if s.is_differentiable:
            hijax.jit(_trees.grad(s.loss)).lower(*s.args)


@operation_check("hijax_kernel")
def kernels(s: Subject) -> None:
    """Each kernel for this platform against `expand`, for the result and the gradient."""
    functions: list[Any] = [s.actual, *[_trees.grad(s.loss)] * s.is_differentiable]
    names = {"gpu": ("cuda", "rocm")}.get(here := _platform.platform(), (here,))
    found = False
    for function in functions:
        if any(
            any(hijax.call_hook("hijax_kernel", primitive=primitive, platform=name))
            for primitive in hijax.primitives_of(function, *s.args)
            for name in names
        ):
            found, compiled = True, jax.jit(lambda *args, f=function: f(*args))
            with hijax.use_kernels(False):
                expanded = compiled(*s.args)
            s.close("The kernel's result", compiled(*s.args), expanded)
    if not found:
        raise NotApplicable(f"no plugin has a kernel for this case on {here}")


@operation_check("expand, or a kernel that is offered for the wrong platform")
def lowers_for_accelerators(s: Subject) -> None:
    """The operation and its gradient lower for `cuda` and `tpu`, which needs no such device."""
    gradient = _trees.grad(s.loss) if s.is_differentiable else lambda *args: ()
    traced = jax.jit(lambda *args: (s.case.operation(*args), gradient(*args))).trace(*s.args)
    for name in ("cuda", "tpu"):
        traced.lower(lowering_platforms=(name,))


@operation_check("expand, or the batch rule")
def export(s: Subject) -> None:
    """`vmap` of the operation, exported for a batch of any size."""
    rows = s.samples(3)
    exported = _trees.export_for_any_batch(hijax.vmap(s.actual), *s.args)
    expected = _trees.stack([s.value(row) for row in rows])
    s.close("The exported function", exported.call(*_trees.stack(rows)), expected)
