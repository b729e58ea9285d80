"""An operation on a mesh."""

from collections.abc import Callable
from typing import Any

import jax

import hijax
from hijax.typing import Tree
from hijax_testing import _platform, _trees
from hijax_testing._checks.evaluation import compare_declared_types
from hijax_testing._checks.registry import Need, operation_check
from hijax_testing._subject import Subject, require_equal
from hijax_testing._trees import stack

SPLIT = jax.P("i")


@operation_check(
    "the sharding in out_aval, or in a derivative rule",
    needs=Need(lambda case: case.shardings is not None, "the case gives no shardings"),
)
def explicit_sharding(s: Subject) -> None:
    """The case's own shardings: declared types, results and gradients."""
    with jax.set_mesh(_platform.mesh(2)):
        args = hijax.device_put(s.args, tuple(s.case.shardings or ()))
        compare_declared_types(s, args)
        s.close(
            "The sharded result", jax.jit(lambda *args: s.actual(*args))(*args), s.value(s.args)
        )
        if s.is_differentiable:
            s.close("The sharded gradient", jax.jit(_trees.grad(s.loss))(*args), s.gradient(s.args))


def _rows(s: Subject, count: int) -> list[Any]:
    return [s.sample(n % 4) for n in range(count)]


@operation_check("the sharding that the batch rule, or out_aval, gives the batch axis")
def sharded_vmap(s: Subject) -> None:
    """`vmap` along an axis that is sharded over the mesh, and its gradient."""
    mesh = _platform.mesh()
    # JAX's reshape may forget the sharding of an axis of size 1, which one device would give.
    rows = _rows(s, max(mesh.size, 2))
    values = stack([s.value(row) for row in rows])
    gradients = stack([s.gradient(row) for row in rows]) if s.is_differentiable else ()
    stacked = stack(rows)
    with jax.set_mesh(mesh):
        args = hijax.device_put(stacked, SPLIT)
        result = jax.jit(hijax.vmap(s.actual))(*args)
        s.close("The result", result, values)
        for array in jax.tree.leaves(result):
            require_equal("The sharding of the batch axis", jax.typeof(array).sharding.spec[0], "i")
        if s.is_differentiable:
            total = lambda *args: hijax.vmap(s.loss)(*args).sum()
            s.close("The gradient", jax.jit(_trees.grad(total))(*args), gradients)


@operation_check("the varying axes in out_aval, or in a derivative rule")
def shard_map(s: Subject) -> None:
    """One sample on each device, with and without `check_vma`, with gradients.

    Then only the first argument is split, so that the others' gradients are sums over devices.
    """
    mesh = _platform.mesh()
    for split, check_vma in dict.fromkeys([(len(s.args), True), (len(s.args), False), (1, True)]):
        _compare_on_shards(s, mesh, split, check_vma)


def _compare_on_shards(s: Subject, mesh: jax.sharding.Mesh, split: int, check_vma: bool) -> None:
    rows = [(*row[:split], *s.args[split:]) for row in _rows(s, mesh.size)]
    specs = tuple(SPLIT if n < split else jax.P() for n in range(len(s.args)))
    axes = tuple(0 if n < split else None for n in range(len(s.args)))
    stacked = (*stack(rows)[:split], *s.args[split:])
    what = f"shard_map with in_specs={specs} and check_vma={check_vma}"

    def sharded(function: Callable[..., Tree]) -> Tree:
        mapped = hijax.vmap(function, axes)
        return hijax.shard_map(mapped, in_specs=specs, out_specs=SPLIT, check_vma=check_vma)

    def both(*args: Tree) -> Tree:
        total = lambda *args: sharded(s.loss)(*args).sum()
        result = hijax.vmap(s.view)(sharded(s.case.operation)(*args))
        return result, _trees.grad(total)(*args) if s.is_differentiable else ()

    with jax.set_mesh(mesh):
        result, gradient = jax.jit(both)(*hijax.device_put(stacked, specs))
    s.close(f"The result of {what}", result, stack([s.value(row) for row in rows]))
    if s.is_differentiable:
        each = stack([s.gradient(row) for row in rows])
        summed = [x.sum(axis=0) for x in _trees.floats(hijax.to_arrays(each[split:]))]
        found = gradient[:split], _trees.floats(hijax.to_arrays(gradient[split:]))
        s.close(f"The gradient of {what}", found, (each[:split], summed))
