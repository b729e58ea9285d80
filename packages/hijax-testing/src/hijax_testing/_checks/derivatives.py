"""An operation's derivatives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import Tree, Type, Value
from hijax_testing import _calculus, _trees
from hijax_testing._checks.registry import operation_check
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject, require

_BACKWARD = "the backward rule (vjp_bwd, or the transpose of jvp)"


@operation_check("the jvp rule")
def jvp(s: Subject) -> None:
    """Forward mode, computed directly."""
    s.require_differentiable()
    dots = _trees.tangents(s.args)
    result, tangent = jax.jvp(s.actual, s.args, dots)
    s.close("The result of jvp", result, s.value(s.args))
    s.close("The tangent", tangent, s.tangent(s.args, dots))


@operation_check(_BACKWARD)
def vjp(s: Subject) -> None:
    """Reverse mode, computed directly and under `jax.jit`."""
    s.require_differentiable()
    s.close("The result of vjp", jax.vjp(s.actual, *s.args)[0], s.value(s.args))
    gradient = _trees.grad(s.loss)
    s.close("The gradient", gradient(*s.args), s.gradient(s.args))
    s.close("The gradient under jit", jax.jit(gradient)(*s.args), s.gradient(s.args))


@operation_check("lin and linearized")
def linearize(s: Subject) -> None:
    """`jax.linearize`."""
    s.require_differentiable()
    dots = _trees.tangents(s.args)

    def both(args: Sequence[Tree], dots: Tree) -> Tree:
        result, linear = jax.linearize(s.actual, *args)
        return result, linear(*dots)

    s.close(
        "The linearization", jax.jit(both)(s.args, dots), (s.value(s.args), s.tangent(s.args, dots))
    )


@operation_check("a rule that calls `expand`, or a primitive without rules, in place of itself")
def second_order(s: Subject) -> None:
    """Forward and reverse mode, in all four orders."""
    s.require_differentiable()
    actual, smooth = s.actual, s.smooth
    loss, twin = (_calculus.curved(f, s.expected) for f in (actual, smooth))
    if not s.has_twin and not s.case.surrogate:
        loss, twin = _calculus.curved(actual, actual), None  # type: ignore[assignment]
    dots = _trees.tangents(s.args)
    _calculus.compare_second_derivatives(s, "The second derivative", loss, twin, s.args, dots)


@operation_check("the handling of `Zero` tangents, or of `nzs_in`")
def symbolic_zeros(s: Subject) -> None:
    """Each argument differentiated alone, and each result used alone."""
    s.require_differentiable()
    dots = _trees.tangents(s.args)
    positions = [n for n, arg in enumerate(s.args) if _trees.is_differentiable(arg)]

    def partials(function: Callable[..., Tree], args: Sequence[Tree], dots: Tree) -> Tree:
        found = []
        for n in positions:
            alone = lambda x, n=n: _trees.floats(function(*args[:n], x, *args[n + 1 :]))
            outputs, tangents = jax.jvp(alone, (args[n],), (dots[n],))
            losses = [
                lambda x, k=k, f=alone: _trees.weighted_sum(f(x)[k]) for k in range(len(outputs))
            ]
            found.append((tangents, [_trees.grad(loss)(args[n]) for loss in losses]))
        return found

    run = jax.jit(partials, static_argnums=0)
    pairs = zip(positions, run(s.actual, s.args, dots), run(s.smooth, s.args, dots))
    for n, actual, expected in pairs:
        s.close(f"The derivative in argument {n} alone", actual, expected)


@operation_check(f"the jvp rule and {_BACKWARD}, which disagree")
def adjoint(s: Subject) -> None:
    """Forward and reverse mode are transposes of each other."""
    s.require_differentiable()
    dots, cotangents = (
        _trees.tangents(s.args),
        _trees.tangents(_trees.floats(s.value(s.args)), seed=2),
    )
    function = lambda *args: _trees.floats(s.actual(*args))

    @jax.jit
    def both(args: Sequence[Tree], dots: Tree, cotangents: Any) -> Tree:
        return jax.jvp(function, args, dots)[1], jax.vjp(function, *args)[1](cotangents)

    pushed, pulled = both(s.args, dots, cotangents)
    forward, reverse = _trees.dot(pushed, cotangents), _trees.dot(dots, pulled)
    allowed = s.rtol * (np.abs(forward).sum() + np.abs(reverse).sum()) + s.case.atol
    require(
        abs(forward.sum() - reverse.sum()) <= allowed,
        f"<jvp(t), c> and <t, vjp(c)> differ.\n  expected: {forward.sum()}\n  actual:   {reverse.sum()}",
    )


def _is_tangent_of_view(value: Value, tangent_type: Type) -> bool:
    """For a `@hitype` value, whether its tangent stands for that of the array that it is seen as."""
    ty = jax.typeof(value)
    if type(tangent_type) is type(ty) or getattr(tangent_type, "shape", None) != ty.shape:
        return False
    can_step = hasattr(value, "apply_tangent") or hasattr(ty, "apply_tangent")
    if isinstance(tangent_type, hijax.HiType):
        return not can_step and hasattr(_trees.random_like(tangent_type, 0), "materialize")
    return hasattr(value, "materialize") or not can_step


def _direction(s: Subject, value: Value, dot: Any) -> Tree:
    """How the view of one argument moves along a tangent, found without any derivative rule."""
    ty, tangent_type = jax.typeof(value), jax.typeof(dot)
    is_derived, is_hi = isinstance(ty, hijax.DerivedType), isinstance(tangent_type, hijax.HiType)
    if not is_derived or _is_tangent_of_view(value, tangent_type):
        return s.view(dot) if is_hi else dot

    def moved(step: float) -> Tree:
        if type(tangent_type) is not type(ty):
            if not _trees.can_step(value):
                raise NotApplicable("the type has no `apply_tangent`")
            return s.view(hijax.apply_tangent(value, dot, step))
        fields = [
            s.view(x) + step * _direction(s, x, t) if _trees.is_differentiable(x) else x
            for x, t in zip(hijax.unpack(value), hijax.unpack(dot))
        ]
        return s.view(hijax.pack(type(value), *fields, **ty.static))

    # Richardson extrapolation allows a step that is large enough for float32.
    near, far = (
        jax.tree.map(lambda a, b, h=h: (a - b) / (2 * h), moved(h), moved(-h)) for h in (0.05, 0.1)
    )
    return jax.tree.map(lambda a, b: (4 * a - b) / 3, near, far)


@operation_check("the jvp rule")
def finite_differences(s: Subject) -> None:
    """Forward mode against central differences of the reference, or the surrogate, in float64."""
    s.require_differentiable()
    dots = _trees.tangents(s.args)
    actual = _trees.floats(
        jax.jit(lambda args, dots: jax.jvp(s.actual, args, dots)[1])(s.args, dots)
    )
    if s.has_twin or s.case.surrogate:
        differences = _differences_of_reference(s, dots)
    else:
        differences = _calculus.differences(lambda *xs: _trees.floats(s.actual(*xs)), s.args, dots)
    s.close("The tangent", actual, [d.astype(a.dtype) for d, a in zip(differences, actual)])


def _differences_of_reference(s: Subject, dots: Sequence[Tree]) -> list[np.ndarray]:
    points, tree = jax.tree.flatten(jax.device_get(s.view(s.args)))
    directions = jax.tree.leaves(jax.tree.map(lambda x, t: _direction(s, x, t), s.args, dots))
    function, step = s.case.surrogate or s.case.reference, 1e-6

    def at(distance: float) -> list[Any]:
        moved = [
            _calculus.widened(x) + distance * _calculus.widened(t)
            if _trees.is_float(jax.typeof(x))
            else x
            for x, t in zip(points, directions, strict=True)
        ]
        return jax.device_get(_trees.floats(function(*tree.unflatten(map(jnp.asarray, moved)))))

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return [(a - b) / (2 * step) for a, b in zip(at(step), at(-step))]
