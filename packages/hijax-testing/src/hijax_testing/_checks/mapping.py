"""An operation under `vmap`, against a Python loop."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax.typing import Tree
from hijax_testing import _trees
from hijax_testing._checks.registry import operation_check
from hijax_testing._subject import Subject
from hijax_testing._trees import stack

SIZE = 3


def _mixed(s: Subject, mapped: Any) -> tuple[list[Any], tuple[Any, ...], tuple[Any, ...]]:
    """Samples that differ in the marked arguments alone, their stack, and its `in_axes`."""
    rows = [tuple(x if m else y for x, y, m in zip(row, s.args, mapped)) for row in s.samples(SIZE)]
    stacked = tuple(x if m else y for x, y, m in zip(stack(rows), s.args, mapped))
    return rows, stacked, tuple(0 if m else None for m in mapped)


@operation_check("the batch rule")
def vmap(s: Subject) -> None:
    """Every mix of mapped and unmapped arguments."""
    for mapped in itertools.product((True, False), repeat=len(s.args)):
        rows, stacked, axes = _mixed(s, mapped)
        some = jax.jit(hijax.vmap(s.case.operation, axes, axis_size=SIZE))
        result = (s.modes.vmap if all(mapped) else some)(*stacked)
        viewed = hijax.vmap(s.view, axis_size=SIZE)(result)
        s.close(f"vmap with in_axes={axes}", viewed, stack([s.value(row) for row in rows]))


@operation_check("the batch rule, where the batch axis is not the first")
def vmap_axes(s: Subject) -> None:
    """Array arguments mapped along their last axis, and results put there."""
    rows = s.samples(SIZE)
    axes = jax.tree.map(lambda x: 0 if _trees.is_hi(x) else -1, s.args)
    stacked = jax.tree.map(
        lambda x, axis: jnp.moveaxis(x, 0, axis) if axis else x, stack(rows), axes
    )
    result = jax.jit(hijax.vmap(s.actual, axes, out_axes=-1))(*stacked)
    s.close("vmap along the last axis", result, stack([s.value(row) for row in rows], -1))


@operation_check("the batch rule, applied to its own result")
def vmap_nested(s: Subject) -> None:
    """Two nested maps, the outer of which leaves all arguments but the first alone."""
    rows = s.samples(SIZE + 1)
    grid = [[(rows[i + j][0], *rows[j][1:]) for j in range(SIZE)] for i in range(2)]
    first = stack([stack([row[0] for row in line]) for line in grid])
    axes = (0, *[None] * (len(s.args) - 1))
    result = jax.jit(hijax.vmap(hijax.vmap(s.actual), axes))(first, *stack(rows[:SIZE])[1:])
    s.close("Nested vmap", result, stack([stack([s.value(row) for row in line]) for line in grid]))


@operation_check("the batch rule, or the batch rules of primitives that derivative rules apply")
def vmap_and_derivatives(s: Subject) -> None:
    """`vmap` of `grad`, `grad` of `vmap`, and `jvp` of `vmap` over closed-over constants."""
    s.require_differentiable()
    rows = s.samples(SIZE)
    expected = stack([s.gradient(row) for row in rows])
    s.close("vmap of grad", jax.jit(hijax.vmap(_trees.grad(s.loss)))(*stack(rows)), expected)
    total = lambda *args: hijax.vmap(s.loss)(*args).sum()
    s.close("grad of vmap", jax.jit(_trees.grad(total))(*stack(rows)), expected)

    rows, stacked, axes = _mixed(s, [n == 0 for n in range(len(s.args))])
    dots = [_trees.tangents(row[0], seed) for seed, row in enumerate(rows)]

    def pushed(function: Callable[..., Tree], first: Tree, dot: Any) -> Tree:
        return _trees.floats(jax.jvp(lambda x: function(x, *s.args[1:]), (first,), (dot,))[1])

    run = jax.jit(pushed, static_argnums=0)
    looped = [run(s.smooth, row[0], dot) for row, dot in zip(rows, dots)]
    s.close("jvp of vmap", run(hijax.vmap(s.actual, axes), stacked[0], stack(dots)), stack(looped))
