"""Running a loop or a `shard_map` outside `jit` without compiling it again.

JAX finds a compiled program by the identity of its jaxpr, and a body that is traced anew has a new
one. So an equation that has bodies runs as the `jit` of the first that had the same structure.
Unlike a cache of functions, this is right when a body reads a variable that has changed.
"""

import contextlib
from collections.abc import Callable, Hashable, Sequence

import jax

from hijax._jax import equations, structure, tracing
from hijax._jax.equations import Equation
from hijax.typing import Tree, Value

_MOST_PROGRAMS = 256


@tracing.cache
def _seen(context: Hashable) -> dict[Hashable, tracing.FlatFunction]:
    """The compiled equations, from the least recently used to the most."""
    return {}


def call(function: Callable[[], Tree], context: Hashable) -> Tree:
    """`function()`. `context` stands for whatever else decides what its equations compile to."""
    if tracing.is_under_staging() or tracing.is_jit_disabled():
        return function()
    staged, with_rules = tracing.stage(function), tracing.may_be_differentiated()
    seen = _seen((context, with_rules))

    def step(e: Equation, operands: list[Value]) -> Sequence[Value]:
        run = _binder(Equation(e.raw))
        with contextlib.suppress(structure.Incomparable):
            if any(e.bodies()):
                key = structure.of_equation(e, with_rules)
                seen[key] = run = seen.pop(key, None) or jax.jit(run)
        return run(*operands)

    results = equations.replay(staged.program, (), step)
    for key in list(seen)[:-_MOST_PROGRAMS]:
        seen.pop(key, None)
    return staged.structure.unflatten(results)


def _binder(e: Equation) -> tracing.FlatFunction:
    bind = lambda *operands: e.bind(operands)
    bind.__name__ = e.raw.primitive.name
    return bind
