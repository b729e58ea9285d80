"""Passing lazy arrays into a `custom_jvp` or `custom_vjp` function, and into its rules.

The function gets a new rule, which differentiates the old equation and fuses what that traces to.

The function's own rule gives the derivative of the array. A hi result takes its components from the
body, and must then be given that derivative. That is possible if its tangent is an array, and if it
is a *wrapper*: one array of floats, whose entries are those of the value, up to a factor.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from hijax._errors import MaterializationError
from hijax._jax import binding, calls, lowering, records, tracing, values
from hijax._jax.equations import Equation
from hijax._jax.tracing import Program
from hijax._jax.values import fill
from hijax._lift import lazy, report
from hijax._lift.lazy import Lazy
from hijax._lift.rules.calls import Evaluate
from hijax._primitives.rule_helpers import Static
from hijax._transforms import control
from hijax._types import facts, split_join
from hijax._types.parts import close_tree, open_tree
from hijax.typing import Tree, Type, Value

Values = Sequence[Value]


def apply(
    equation: Equation, call: calls.CustomDerivative, operands: Sequence[Value], evaluate: Evaluate
) -> list[Value]:
    arrays, structure = jax.tree.flatten(open_tree(list(operands), carry=True))
    function = _Function(equation, call.body, structure, list(map(values.typeof, arrays)), evaluate)
    if (ty := _misread(call, operands, function.body.out_types)) is not None:
        return _without_derivative(equation, ty, function.body, arrays)
    wrapped: Any = (jax.custom_vjp if call.is_reverse else jax.custom_jvp)(function.primal)
    if call.is_reverse:
        wrapped.defvjp(function.forward, function.backward, symbolic_zeros=True)
    else:
        wrapped.defjvp(function.jvp, symbolic_zeros=True)
    results = wrapped(*arrays)
    if not any(function.is_hi):
        return results
    return [
        found.but(value=_with_derivative(found.value, carrier))
        if isinstance(found, Lazy)
        else carrier
        for found, carrier in zip(function.body(*control.stop_gradient(arrays)), results)
    ]


def _is_wrapper(ty: Type) -> bool:
    floats = [aval.shape for aval in ty.lo_ty() if lowering.is_inexact(aval)]
    if facts.of(ty).tangent_kind != "fields" or floats not in ([], [ty.shape]):
        return False
    return all(map(ty.is_batch_axis, range(ty.ndim))) and facts.of(ty).is_linear


def _has_array_tangent(ty: Type) -> bool:
    return isinstance(lowering.tangent_or_none(ty), values.ShapedArray)


def _misread(call: calls.CustomDerivative, operands: Values, results: Values) -> Type | None:
    """A type here that means more than its array, and that the function's rule would get wrong."""
    for ty in (x.value for x in results if isinstance(x, Lazy)):
        if not ty.is_implicit and not _has_array_tangent(ty) and not _is_wrapper(ty):
            return ty
    # The rule sees no mask, say. That is harmless only if it treats each entry alone.
    for ty in (x.type for x in operands if isinstance(x, Lazy)):
        if not ty.is_implicit and len(ty.lo_ty()) > 1 and not records.is_entrywise(call.body):
            return ty
    return None


def _without_derivative(equation: Equation, ty: Type, body: tracing.Staged, arrays: Values) -> Tree:
    source = equation.source

    def refuse(*_: Tree) -> NoReturn:
        raise MaterializationError(
            f"The function at {source} has a derivative rule for arrays, which does not say how a "
            f"{ty} changes. Give the type a rule for that function, with @hijax.overload."
        )

    staged = tracing.stage(
        lambda *xs: open_tree(body(*xs), carry=True), *map(values.typeof, arrays)
    )
    function = jax.custom_jvp(staged.program.__call__)
    function.defjvp(refuse)
    return close_tree(staged.structure.unflatten(function(*arrays)))


@jax.custom_jvp
def _moving_as(array: jax.Array, other: jax.Array) -> jax.Array:
    """`array`, with the derivative of `other`."""
    return array


_moving_as.defjvp(lambda primals, tangents: (_moving_as(*primals), tangents[1]))


def _with_derivative(value: Value, carrier: jax.Array) -> Value:
    """`value`, whose array is to change as `carrier` does."""
    ty, components = values.typeof(value), lowering.components_of(value)
    if _has_array_tangent(ty):
        return split_join.join(ty, components, [carrier] * len(split_join.carrier_types(ty)))
    for n in (n for n, aval in enumerate(ty.lo_ty()) if lowering.is_inexact(aval)):
        ones = [jnp.ones_like(x) if m == n else values.Zero(ty) for m, x in enumerate(components)]
        slope = split_join.dense_tangent(ty, components, ones)
        moved = jnp.where(slope == 0, 0, carrier / jnp.where(slope == 0, 1, slope))
        components[n] = _moving_as(components[n], moved.astype(components[n].dtype))
    return split_join.join(ty, components)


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
            ty = settled.type
            if _has_array_tangent(ty) or _is_wrapper(ty) or not ty.is_implicit:
                return settled
        reason = "the function's own rule gives a dense derivative, and the type has no rule for it"
        return lazy.force(x, self._equation, reason)

    def _with_carriers(self, results: Values) -> list[Value]:
        """A carrier stands for a hi result, so that an outer derivative passes through it too."""

        def carrier(x: Value, is_hi: bool) -> Value:
            x = self._result(x) if is_hi else x
            if not is_hi or not isinstance(x, Lazy):
                return x
            carriers = (
                split_join.split(x.value, carry=True)[1] if _has_array_tangent(x.type) else ()
            )
            return carriers[0] if carriers else x.dense()

        with report.under(self._settings):
            return self._arrays(list(map(carrier, results, self.is_hi)))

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
