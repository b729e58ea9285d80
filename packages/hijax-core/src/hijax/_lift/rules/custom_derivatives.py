"""Passing lazy arrays into a `custom_jvp` or `custom_vjp` function, and into its rules.

The function gets a new rule, which differentiates the old equation and fuses what that traces to.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from hijax._jax import binding, calls, lowering, tracing, values
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax._jax.values import Tree, Type, Value, fill
from hijax._lift import lazy, report
from hijax._lift.lazy import Lazy
from hijax._lift.rules.calls import Evaluate
from hijax._primitives.rule_helpers import Static
from hijax._transforms import control
from hijax._types import split_join
from hijax._types.parts import close_tree, open_tree

Values = Sequence[Value]


def apply(
    equation: Equation, call: calls.CustomDerivative, operands: Sequence[Any], evaluate: Evaluate
) -> list[Any]:
    arrays, structure = jax.tree.flatten(open_tree(list(operands), carry=True))
    function = _Function(equation, call.body, structure, list(map(values.typeof, arrays)), evaluate)
    wrapped: Any = (jax.custom_vjp if call.is_reverse else jax.custom_jvp)(function.primal)
    if call.is_reverse:
        wrapped.defvjp(function.forward, function.backward, symbolic_zeros=True)
    else:
        wrapped.defjvp(function.jvp, symbolic_zeros=True)
    results = wrapped(*arrays)
    if not any(function.is_hi):
        return results
    # A hi result takes its components from the body, and its derivative from the rule.
    return [
        found.but(value=split_join.join(found.type, lowering.components_of(found.value), [carrier]))
        if isinstance(found, Lazy)
        else carrier
        for found, carrier in zip(function.body(*control.stop_gradient(arrays)), results)
    ]


class _Function:
    """The equation as a function of plain arrays. A hi result's place is taken by its carrier."""

    def __init__(
        self,
        equation: Equation,
        body: Program,
        structure: Any,
        types: Sequence[Type],
        evaluate: Evaluate,
    ) -> None:
        self._equation, self._evaluate = equation, evaluate
        # The rules run later, when a derivative is taken, and `strict` must hold in them too.
        self._settings = report.Settings(strict=report.settings().strict)
        self._structure = structure
        self.body = tracing.stage(
            lambda *arrays: list(map(self._result, evaluate(body, self._closed(arrays)))),
            *types,
        )
        self.is_hi = list(map(lazy.is_lazy, self.body.out_types))

    def _closed(self, arrays: Values) -> list[Any]:
        return close_tree(self._structure.unflatten(arrays))

    def _result(self, x: Value) -> Value:
        if isinstance(x, Lazy) and (settled := x.settled()) is not None:
            tangent = lowering.tangent_or_none(settled.type)
            if tangent is not None and not lowering.is_hi_type(tangent):
                return settled.noting(
                    returned=min(x.origin.returned, lazy.Returned.IF_KEEPING_TYPES)
                )
        return lazy.force(x, self._equation, "the function's own rule gives a dense derivative")

    def _with_carriers(self, results: Sequence[Any]) -> list[Value]:
        """A carrier stands for a hi result, so that an outer derivative passes through it too."""
        with report.under(self._settings):
            kept = [self._result(x) if is_hi else x for x, is_hi in zip(results, self.is_hi)]
        return self._arrays(
            [
                split_join.split(x.value, carry=True)[1][0] if is_hi and isinstance(x, Lazy) else x
                for x, is_hi in zip(kept, self.is_hi)
            ]
        )

    def primal(self, *arrays: Value) -> list[Value]:
        return self._with_carriers(self.body(*arrays))

    def _original(self, moving: Sequence[bool], arrays: Values) -> Callable[..., list[Value]]:
        """The old equation, as a function of the arrays that `moving` marks."""

        def call(*moved: Value) -> list[Value]:
            operands = self._closed(fill(moving, moved, arrays))
            return self._equation.bind([x.dense() if isinstance(x, Lazy) else x for x in operands])

        return call

    def _fused(self, function: Callable[..., Tree], *args: Tree, is_linear: bool = False) -> Tree:
        """Call a function of arrays on arguments that may be lazy. Its results may be too."""
        leaves, tree = jax.tree.flatten(args, is_leaf=lazy.is_lazy)
        staged = tracing.stage(function, *tree.unflatten(map(_array_type, leaves)))
        with report.under(dataclasses.replace(self._settings, is_linear=is_linear)):
            return staged.structure.unflatten(self._evaluate(staged.program, leaves))

    def _arrays(self, xs: Sequence[Any]) -> list[Value]:
        with report.under(self._settings):
            return [lazy.force(x, self._equation, "its derivative rule returns it") for x in xs]

    def _first_half(
        self, split: Callable[..., Any], moving: Sequence[bool], arrays: Values
    ) -> tuple[Values, Tree]:
        """The results, and the linear function that `split` gives, whose residuals may be lazy."""

        run = lambda arrays: split(self._original(moving, arrays), *_chosen(arrays, moving))
        results, linear = self._fused(run, list(arrays))
        return self._with_carriers(results), linear

    def jvp(self, primals: Values, tangents: Values) -> tuple[Values, Values]:
        moving = [_is_moving(t, not isinstance(t, SymbolicZero)) for t in tangents]

        results, linear = self._first_half(binding.linearize_function, moving, primals)
        dots = _chosen(tangents, moving)
        found = self._fused(lambda linear, dots: linear(*dots), linear, dots, is_linear=True)
        return results, self._arrays(found)

    def forward(self, *args: Tree) -> tuple[Values, Tree]:
        moving = [_is_moving(arg.value, arg.perturbed) for arg in args]

        results, pullback = self._first_half(jax.vjp, moving, [arg.value for arg in args])
        return results, (open_tree(pullback, carry=True), Static(moving))

    def backward(self, residuals: Tree, cotangents: Values) -> tuple[Value, ...]:
        pullback, moving = close_tree(residuals[0]), residuals[1].value
        cotangents = [
            values.instantiate_zeros(values.Zero(x.aval)) if isinstance(x, SymbolicZero) else x
            for x in cotangents
        ]
        found = self._fused(lambda pullback, cotangents: pullback(cotangents), pullback, cotangents)
        return tuple(fill(moving, self._arrays(found), [None] * len(moving)))


def _is_moving(x: Value, is_perturbed: bool) -> bool:
    return is_perturbed and (lowering.is_hi(x) or lowering.is_inexact(values.typeof(x)))


def _chosen(xs: Values, mask: Sequence[bool]) -> list[Value]:
    return [x for x, marked in zip(xs, mask) if marked]


def _array_type(x: Value) -> Type:
    if not isinstance(x, Lazy):
        return values.typeof(x)
    return tracing.stage(Lazy.dense, jax.tree.map(values.typeof, x)).out_types
