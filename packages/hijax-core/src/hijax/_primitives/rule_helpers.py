"""Rules that are derived from other rules, as assignments in a class body."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import jax

from hijax._jax import binding, tracing, values
from hijax._jax.values import fill
from hijax._primitives import autodiff, checks
from hijax._primitives.autodiff import is_zero, zero_tangents
from hijax._primitives.base import application_of
from hijax._primitives.rules import Resolved
from hijax.typing import Tree, Value

Values = Sequence[Any]


@jax.tree_util.register_static
class Static:
    """A constant that rides among residuals without becoming an array."""

    def __init__(self, value: Value) -> None:
        self.value = value


def _from(source: str) -> Callable[[Any], Any]:
    def mark(function: Any) -> Any:
        function.derived_from = source
        return function

    return mark


class RulePair(NamedTuple):
    """Two methods, to be unpacked in a class body."""

    forward: Callable[..., Any]
    second: Callable[..., Any]

    def __call__(self, *args: Tree, **kwargs: Any) -> NoReturn:
        raise TypeError(
            "This helper is a pair of methods. Unpack it in the class body, as in "
            "`lin, linearized = linearize_from_jvp` or `vjp_fwd, vjp_bwd_retval = vjp_from_jvp`."
        )


def transpose_tangent_map(
    applied: Resolved,
    tangent_map: Callable[[Values], Values],
    mask: Sequence[bool],
    cotangent: Tree,
) -> tuple[Any, ...]:
    """The input cotangents, given the linear map from flat input tangents to output tangents."""
    zeros = zero_tangents(applied.in_types)
    cotangents = applied.out_tree.flatten_up_to(cotangent)

    def live_outputs(*present: Any) -> list[Any]:
        outputs = zip(tangent_map(fill(mask, present, zeros)), cotangents)
        return [values.instantiate_zeros(out) for out, ct in outputs if not is_zero(ct)]

    avals = [zero.aval for zero, marked in zip(zeros, mask) if marked]
    found = tracing.transpose(live_outputs, avals, autodiff.nonzero(cotangents))
    return applied.in_tree.unflatten(fill(mask, found, zeros))


@_from("jvp")
def _lin_from_jvp(self: Any, nzs_in: Any, *args: Tree) -> tuple[Any, Any, Any]:
    rule = functools.partial(autodiff.call_jvp, application_of(self))
    outputs, mask, residuals, apply = binding.linearize(
        rule, jax.tree.leaves(nzs_in), jax.tree.leaves(args)
    )
    unflatten = application_of(self).out_tree.unflatten
    return unflatten(outputs), (residuals, Static(apply)), unflatten(mask)


def _linearized_from_jvp(self: Any, residuals: Tree, *tangents: Tree) -> Tree:
    arrays, apply = residuals
    return application_of(self).out_tree.unflatten(
        apply.value(arrays, *application_of(self).in_tree.flatten_up_to(tangents))
    )


@_from("linearize")
def jvp_from_lin(self: Any, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
    """As `jvp = jvp_from_lin`, derives forward mode from `lin` and `linearized`."""
    lin, linearized = application_of(self).require("linearize")
    result, residuals, *rest = lin(jax.tree.map(lambda t: not is_zero(t), tangents), *primals)
    saved = autodiff.as_arguments(autodiff.with_structured(residuals, rest))
    return result, linearized(*saved, *tangents)


@_from("jvp")
def _forward_from_jvp(self: Any, nzs_in: Any, *args: Tree) -> tuple[Any, Any]:
    return self(*args), (args, Static(jax.tree.leaves(nzs_in)))


def _backward_from_jvp(self: Any, residuals: Tree, cotangent: Tree) -> tuple[Any, ...]:
    args, mask = residuals
    tangent_map = lambda tangents: autodiff.call_jvp(
        application_of(self), jax.tree.leaves(args), tangents
    )[1]
    return transpose_tangent_map(application_of(self), tangent_map, mask.value, cotangent)


@_from("linearize")
def _forward_from_lin(self: Any, nzs_in: Any, *args: Tree) -> tuple[Any, ...]:
    result, residuals, *rest = application_of(self).require("linearize")[0](nzs_in, *args)
    saved = autodiff.as_arguments(autodiff.with_structured(residuals, rest))
    return result, (saved, Static(jax.tree.leaves(nzs_in))), *rest[:1]


def _backward_from_lin(self: Any, residuals: Tree, cotangent: Tree) -> tuple[Any, ...]:
    inner, mask = residuals
    _, linearized = application_of(self).require("linearize")

    def tangent_map(tangents: Values) -> Values:
        answer = linearized(*inner, *application_of(self).in_tree.unflatten(tangents))
        return checks.tangents(application_of(self), "linearized", answer)

    return transpose_tangent_map(application_of(self), tangent_map, mask.value, cotangent)


linearize_from_jvp = RulePair(_lin_from_jvp, _linearized_from_jvp)
"""As `lin, linearized = linearize_from_jvp`, splits `jvp` into its primal and linear parts."""

vjp_from_jvp = RulePair(_forward_from_jvp, _backward_from_jvp)
"""As `vjp_fwd, vjp_bwd_retval = vjp_from_jvp`, saves the inputs and transposes `jvp` later."""

vjp_from_lin = RulePair(_forward_from_lin, _backward_from_lin)
"""As `vjp_fwd, vjp_bwd_retval = vjp_from_lin`, saves `lin`'s residuals and transposes later."""
