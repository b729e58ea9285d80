"""Listing the primitives that a function applies."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from hijax._adapter import binding, equations, tracing


def primitives_of(f: Callable[..., Any], *args: Any) -> list[Any]:
    """The `HiPrim` instances that tracing `f(*args)` applies, in order, at any depth."""
    leaves, tree = jax.tree.flatten(args)
    flat = lambda *xs: jax.tree.leaves(f(*tree.unflatten(xs)))
    return list(_walk(tracing.trace(flat, list(map(jax.typeof, leaves))).jaxpr))


def _walk(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        if rules := binding.rules_of(equation):
            yield rules.primitive
        for inner in equations.sub_jaxprs(equation):
            yield from _walk(inner)
