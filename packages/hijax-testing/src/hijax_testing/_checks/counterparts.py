"""Hi values under hijax's `map`, Jacobians, callbacks and export, and in a Pallas kernel."""

import contextlib
import io
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax.typing import Tree, Value
from hijax_testing import _trees
from hijax_testing._checks.registry import HI_TANGENTS, Need, Values, several, type_check
from hijax_testing._subject import Subject, require_equal, require_identical
from hijax_testing._trees import grad, stack

_LOWERING = "lower_val or raise_val"


@type_check("dec_rank, inc_rank, or the batch rules behind the case's view")
def map_(s: Subject, values: Values) -> None:
    """`hijax.map` in batches that leave a remainder, with a hi result and a gradient."""
    rows, size = several(values, 3), s.size

    @jax.jit
    def run(stacked: Tree) -> Tree:
        total = lambda xs: hijax.map(size, xs, batch_size=2).sum()
        return hijax.map(lambda x: (x, rows[0]), stacked, batch_size=2), grad(total)(stacked)

    result, (gradient,) = run(stack(rows))
    require_identical("the result", result, (stack(rows), stack([rows[0]] * 3)))
    s.close("The gradient", gradient, stack([s.size_gradient(row) for row in rows]))


@type_check(
    "the tangent type, its inc_rank, or the derivative rules behind the case's view",
    needs=HI_TANGENTS,
)
def stacked_jacobians(s: Subject, values: Values) -> None:
    """hijax's `jacfwd`, `jacrev` and `hessian`, for a type whose tangents are hi values."""
    value, size = values(0), s.size
    both, dot = lambda x: size(x) * jnp.array([1.0, 2.0]), _trees.tangents(value)

    @jax.jit
    def run(x: Value, dot: Any) -> Tree:
        rows = hijax.jacfwd(both)(x), hijax.jacrev(both)(x)
        expected = grad(size)(x)[0], grad(lambda x: 2 * size(x))(x)[0]
        return rows, expected, hijax.hessian(size)(x), jax.jvp(grad(size), (x,), (dot,))[1][0]

    rows, expected, hessian, curvature = run(value, dot)
    s.close("A Jacobian", rows, (stack(expected),) * 2)
    directions = _trees.floats(hijax.to_arrays(dot))
    along = lambda block: sum(
        (part * jnp.broadcast_to(step, part.shape)).sum(range(part.ndim - step.ndim, part.ndim))
        for part, step in zip(_trees.floats(hijax.to_arrays(block)), directions)
    )
    found = [along(block) for block in hessian if block is not None]
    s.close("The Hessian times a tangent", found, _trees.floats(hijax.to_arrays(curvature)))


@type_check(_LOWERING)
def hi_callbacks(s: Subject, values: Values) -> None:
    """hijax's `debug.print`, `debug.callback`, `pure_callback` and `io_callback`."""
    first, second = several(values, 2)
    seen: list[object] = []

    def run(x: Value, y: Value) -> Tree:
        hijax.debug.print("seen {}", x)
        hijax.debug.callback(seen.append, y)
        pure = hijax.pure_callback(lambda x, y: y, jax.typeof(y), x, y=y)
        return pure, hijax.io_callback(lambda x: x, x, x)

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        results = jax.block_until_ready(jax.jit(run)(first, second))
        jax.effects_barrier()
    require_identical("the results of callbacks", [*results, *seen], [second, first, second])
    require_equal("What debug.print printed", printed.getvalue()[:5], "seen ")


@type_check(_LOWERING)
def hi_export(s: Subject, values: Values) -> None:
    """`hijax.export` with a hi argument and result, whose leading axis has a symbolic size."""
    rows = several(values, 3)
    ty = jax.typeof(rows[0])
    function = lambda xs: (xs, hijax.vmap(s.view, axis_size=3 if not ty.lo_ty() else None)(xs))
    exported = _trees.export_for_any_batch(function, rows[0])
    same, viewed = exported.call(stack(rows))
    require_identical("the hi result", same, stack(rows))
    s.close("The exported function", viewed, stack([s.view(row) for row in rows]))


def _has_blocks(ty: hijax.HiType) -> bool:
    stacked = ty.inc_rank(3, ty.leading_axis_spec())
    return hasattr(stacked, "shape") and all(aval.size for aval in ty.lo_ty())


@type_check(
    f"{_LOWERING}, component_axes, update or lower_block_spec",
    needs=Need(_has_blocks, "Pallas needs a shape, and components that are not empty"),
)
def pallas(s: Subject, values: Values) -> None:
    """An interpreted `pallas_call` that reads and writes a stack of values, a block at a time."""
    from jax.experimental import pallas as pl

    rows = several(values, 3)
    ty = jax.typeof(stacked := stack(rows))
    rest = (0,) * (ty.ndim - 1)
    read, write = (
        pl.BlockSpec((1, *ty.shape[1:]), index_map)
        for index_map in (lambda n: (2 - n, *rest), lambda n: (n, *rest))
    )

    def copy(source: Any, destination: Any) -> None:
        destination[...] = source[...]

    backwards = pl.pallas_call(
        copy, ty, grid=(3,), in_specs=[read], out_specs=write, interpret=True
    )
    require_identical("the kernel's result", jax.jit(backwards)(stacked), stack(rows[::-1]))
