"""A choice between two programs that waits until JAX lowers them, and so knows what for."""

from typing import Any

from jax._src import core
from jax._src.interpreters import mlir

from hijax._adapter.tracing import Program
from hijax._adapter.values import Type, Value

unless_exported_p: Any = core.Primitive("unless_exported")
unless_exported_p.multiple_results = True


def unless_exported(usual: Program, portable: Program, *arrays: Value) -> list[Value]:
    """`usual(*arrays)`, or `portable(*arrays)` if `jax.export` lowers it. Neither takes a ref."""
    jaxprs = {"usual": usual.opened(), "portable": portable.opened()}
    counts = len(usual.consts), len(portable.consts)
    operands = *usual.consts, *portable.consts, *arrays
    return unless_exported_p.bind(*operands, **jaxprs, counts=counts)


def _run(
    is_exported: bool, args: tuple[Value, ...], usual: Any, portable: Any, counts: tuple[int, int]
) -> list[Value]:
    if is_exported:
        return Program(portable, ())(*args[counts[0] :])
    return Program(usual, args[: counts[0]])(*args[sum(counts) :])


def _types(*avals: Type, usual: Any, portable: Any, counts: object) -> tuple[list[Type], Any]:
    return [var.aval for var in usual.outvars], usual.effects | portable.effects


def _lower(context: Any, *args: Any, **params: Any) -> Any:
    is_exported = context.module_context.lowering_parameters.for_export
    return mlir.lower_fun(lambda *xs: _run(is_exported, xs, **params))(context, *args)


unless_exported_p.def_impl(lambda *args, **params: _run(False, args, **params))
unless_exported_p.def_effectful_abstract_eval(_types)
mlir.register_lowering(unless_exported_p, _lower)
