"""A value that is stepped or updated: once, twice over, and a hundred times."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax.typing import Tree, Value
from hijax_testing import _calculus, _trees
from hijax_testing._checks.registry import HI_TANGENTS, Values, reused, several, type_check
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject, require, require_equal

TIMES = 100
# Coordinates, or a pair of full factors, take a few times the array's bytes. Nothing needs more.
MOST_DENSE_COPIES = 8

Update = Callable[[Value, Value], Value]

# Each gives its first argument back, exactly, if that is an array.
_ROUND_TRIPS: dict[str, Update] = {
    "-(-x)": lambda x, y: jnp.negative(-x),
    "x * 2 * 0.5": lambda x, y: x * 2 * 0.5,
    "x * 0.5 + x * 0.5": lambda x, y: x * 0.5 + x * 0.5,
    "x.T.T": lambda x, y: (x.T * 1).T,
    "x.at[0].set(x[0])": lambda x, y: x.at[0].set(x[0]) if x.ndim else x,
}
_UPDATES: dict[str, Update] = {
    "x + 0.01 * y": lambda x, y: x + 0.01 * y,
    "x - 0.01 * jnp.tanh(x)": lambda x, y: x - 0.01 * jnp.tanh(x),
    "x * y": lambda x, y: x * y,
    "x @ x": lambda x, y: x @ x,
}


def _require_steps(value: Value) -> None:
    if not _trees.is_differentiable(value):
        raise NotApplicable("the type has no floating-point tangent")
    if not _trees.can_step(value):
        raise NotApplicable("the type has no `apply_tangent`")


def _stepper() -> Callable[[Value, Value, float], Value]:
    return reused("step", lambda: jax.jit(lambda x, dot, by: hijax.apply_tangent(x, dot, by)))


@type_check("apply_tangent", each_value=True)
def apply_tangent(s: Subject, values: Values) -> None:
    """A step keeps the type, depends on `step` times the tangent, and at zero changes nothing."""
    _require_steps(value := values(0))
    tangent, move = _trees.tangents(value), _stepper()
    doubled = jax.typeof(tangent).vspace_add(tangent, tangent)
    moved = hijax.apply_tangent(value, tangent, 0.25)
    require_equal("The type after a step", jax.typeof(moved), jax.typeof(value))
    s.close("A step of zero", s.view(move(value, tangent, 0.0)), s.view(value))
    s.close(
        "Half a step of twice the tangent",
        s.view(move(value, doubled, 0.125)),
        s.view(move(value, tangent, 0.25)),
    )


@type_check(
    "apply_tangent, align_tangent, or the derivative rules behind the case's view",
    needs=HI_TANGENTS,
)
def second_order(s: Subject, values: Values) -> None:
    """Where tangents are hi values: second derivatives, in all four orders, through two steps."""
    _require_steps(value := values(0))
    dot = _trees.tangents(value)
    try:
        jax.eval_shape(
            lambda x, dot: jax.jvp(hijax.apply_tangent, (x, dot), (dot, dot)), value, dot
        )
    except NotImplementedError as error:
        raise NotApplicable(f"its steps have no derivative, as when they round: {error}") from None

    def loss(x: Value, dot: Value, steps: jax.Array) -> jax.Array:
        x = hijax.apply_tangent(x, dot, steps[0])
        return s.size(hijax.apply_tangent(x, _trees.grad(s.size)(x)[0], steps[1]))

    args = value, dot, jnp.array([0.05, -0.02])
    what = "The second derivative through two steps"
    dots = _trees.tangents(args, 2)
    compare = lambda: _calculus.compare_second_derivatives(s, what, loss, None, args, dots)
    # It is slow to compile, and what it tests is shared by the types of a class.
    reused(("two steps", type(jax.typeof(value)), s.case.view), compare)


@type_check("apply_tangent, or the rules behind the expression that is named", each_value=True)
def many_steps(s: Subject, values: Values) -> None:
    """A hundred zero or tiny steps, round trips or updates neither drift nor grow."""
    value, other = several(values, 2)
    can_step = _trees.is_differentiable(value) and _trees.can_step(value)
    if can_step:
        _compare_after_steps(s, value)
    ty = jax.typeof(value)
    trip = reused(("trips", ty), lambda: _bounded_round_trips(value))
    if trip is not None:
        names, run = trip
        last = value
        for _ in range(TIMES):
            last = run(last, other)
        s.close(f"The value after {TIMES} rounds of {names}", s.view(last), s.view(value))
    elif not can_step:
        raise NotApplicable("the type has no `apply_tangent`, and no rule for a round trip")


def _compare_after_steps(s: Subject, value: Value) -> None:
    start, tangent, move = s.view(value), _trees.tangents(value), _stepper()
    size = max(
        (float(np.abs(np.nan_to_num(x)).max(initial=0)) for x in _trees.floats(start)), default=1
    )
    # All the tiny steps together move the value by less than any dtype's tolerance.
    for name, step in ("zero", 0.0), ("tiny", s.rtol * min(size, 1) / TIMES / 1000):
        last = value
        for _ in range(TIMES):
            last = move(last, tangent, step)
        s.close(f"The value after {TIMES} {name} steps", s.view(last), start)


def _bounded_round_trips(value: Value) -> tuple[str, Update] | None:
    """Those round trips that keep the type's rules, as one function, once no update grows it."""
    if not _trees.stands_for_array(value) or not _trees.is_float(jax.typeof(value)):
        return None
    kept = {}
    for name, update in (_ROUND_TRIPS | _UPDATES).items():
        if _is_bounded(name, update, value) and name in _ROUND_TRIPS:
            kept[name] = update

    def all_of_them(x: Value, y: Value) -> Value:
        for update in kept.values():
            x = hijax.lift(update)(x, y)
        return x

    return (", ".join(kept), jax.jit(all_of_them)) if kept else None


def _is_bounded(name: str, update: Update, value: Value) -> bool:
    """Follow the type through repeated updates. False if the first already gives no hi value."""
    first = ty = jax.typeof(value)
    most = hijax.nbytes(value) + MOST_DENSE_COPIES * ty.size * max(ty.dtype.itemsize, 4)
    for count in range(1, TIMES + 1):
        try:
            after: Tree = jax.eval_shape(hijax.lift(update), ty, first)
        except (TypeError, ValueError):  # The shapes do not fit, or the type refuses.
            return False
        if not isinstance(after, hijax.HiType) or after == ty:
            return isinstance(after, hijax.HiType) or count > 1
        require(
            hijax.nbytes(ty := after) <= most,
            f"After {count} rounds of `x = {name}`, a {first} has grown to a {ty} of "
            f"{hijax.nbytes(ty):,} bytes. Its array takes {ty.size * ty.dtype.itemsize:,}.",
        )
    return True
