"""Listing the primitives that a function applies."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from hijax._jax import equations, lowering, tracing
from hijax._primitives.base import HiPrim, application_of
from hijax._primitives.rules import METHODS, Resolved
from hijax.typing import Tree


def primitives_of(f: Callable[..., Any], *args: Tree) -> list[Any]:
    """The `HiPrim` instances that tracing `f(*args)` applies, in order, at any depth."""
    return [applied.primitive for applied in _applications(f, args)]


def rule_origins(primitive: HiPrim) -> dict[str, str]:
    """Where each rule of one of `primitives_of` comes from: "own", "plugin NAME" or "derived".

    The keys are "jvp", "vjp", "linearize", "batch" and "transpose", less those that it lacks.
    """
    found = {name: application_of(primitive).find(name) for name in METHODS}
    return {name: rule.origin for name, rule in found.items() if rule is not None}


def _applications(f: Callable[..., Any], args: Sequence[Tree]) -> Iterator[Resolved]:
    leaves, tree = jax.tree.flatten(args)
    flat = lambda *xs: jax.tree.leaves(f(*tree.unflatten(xs)))
    for equation in equations.walk(tracing.trace(flat, list(map(jax.typeof, leaves)))):
        if rules := equation.rules:
            yield rules if isinstance(rules, Resolved) else rules.applied


def can_transpose(f: Callable[..., Any], *args: Any) -> bool:
    """Whether each primitive in `f` that combines an array with a hi value has a transpose rule."""
    return all(
        applied.find("transpose")
        for applied in _applications(f, args)
        if len(set(map(lowering.is_hi_type, applied.in_types))) == 2
    )
