"""Stacks of hi values, sharded along their leading axis."""

from typing import Any

import jax
from jax.sharding import AxisType

import hijax
from hijax.typing import Tree, Value
from hijax_testing import _platform, _trees
from hijax_testing._checks.registry import Values, several, type_check
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject, require, require_equal, require_identical
from hijax_testing._trees import grad, stack

SPLIT = jax.P("i")
_SUSPECTS = "component_axes or partition_spec, or the sharding in lo_ty"


def _require_split(what: str, value: Value, original: Tree, mesh: jax.sharding.Mesh) -> None:
    require_identical(what, value, original)
    for part in _trees.components(value):
        wanted = jax.NamedSharding(mesh, SPLIT)
        placed = not part.size or part.sharding.is_equivalent_to(wanted, part.ndim)
        require(placed, f"{what} is misplaced.\n  expected: {wanted}\n  actual:   {part.sharding}")


@type_check(_SUSPECTS)
def shardings(s: Subject, values: Values) -> None:
    """`device_put`, `reshard`, `with_sharding_constraint`, and `hijax.jit`'s in and out shardings."""
    explicit, auto = _platform.mesh(), _platform.mesh(axis_type=AxisType.Auto)
    stacked = stack([values(n % 3) for n in range(explicit.size)])
    with jax.set_mesh(explicit):
        _require_split("device_put's result", hijax.device_put(stacked, SPLIT), stacked, explicit)
        moved = jax.jit(lambda x: hijax.reshard(x, SPLIT))(stacked)
        _require_split("reshard's result", moved, stacked, explicit)
    split = jax.NamedSharding(auto, SPLIT)
    functions = {
        "with_sharding_constraint": hijax.jit(lambda x: hijax.with_sharding_constraint(x, split)),
        "in_shardings": hijax.jit(lambda x: x, in_shardings=split),
        "out_shardings": hijax.jit(lambda x: x, out_shardings=split),
    }
    for name, function in functions.items():
        _require_split(f"the result of {name}", function(stacked), stacked, auto)


@type_check(f"{_SUSPECTS}, or shard and unshard")
def shard_map(s: Subject, values: Values) -> None:
    """`shard_map`, eager and jitted, with a `jax.P` or an `HiPspec`, with gradients and under `vmap`."""
    mesh, size = _platform.mesh(), s.size
    rows = [values(n % 3) for n in range(mesh.size)]
    stacked, expected = stack(rows), stack([s.size_gradient(row) for row in rows])
    twice = stack([stacked] * 2)
    with jax.set_mesh(mesh):
        placed = hijax.device_put(stacked, SPLIT)
        spec = jax.typeof(placed).partition_spec(SPLIT)
        same = hijax.shard_map(lambda x: x, in_specs=SPLIT, out_specs=SPLIT)
        _require_split("the eager result", same(placed), stacked, mesh)
        plain = jax.jit(jax.shard_map(lambda x: x, in_specs=spec, out_specs=spec))
        _require_split("jax.shard_map's result", plain(placed), stacked, mesh)
        mapped = jax.jit(hijax.vmap(same, axis_size=2))(hijax.device_put(twice, jax.P(None, "i")))
        require_identical("the result of vmap of shard_map", mapped, twice)
        for check_vma in True, False:
            body = hijax.vmap(size, axis_size=1)
            sizes = hijax.shard_map(body, in_specs=spec, out_specs=SPLIT, check_vma=check_vma)
            (gradient,) = jax.jit(grad(lambda x, f=sizes: f(x).sum()))(placed)
            s.close(f"The gradient with check_vma={check_vma}", gradient, expected)


@type_check(f"{_SUSPECTS}, or inc_rank")
def collectives(s: Subject, values: Values) -> None:
    """`all_gather`, `all_to_all` and `ppermute` between two devices, and a gradient through them."""
    a, b, c, d = several(values, 4)
    mesh, stacked = _platform.mesh(2), stack([a, b, c, d])

    def exchange(x: Value) -> Tree:
        swapped = hijax.ppermute(x, "i", [(0, 1), (1, 0)])
        dealt = hijax.all_to_all(swapped, "i", 0, 0, tiled=True)
        return hijax.all_gather(dealt, "i", tiled=True), hijax.all_gather(x, "i")

    def both(x: Value) -> Tree:
        run = hijax.shard_map(exchange, in_specs=SPLIT, out_specs=SPLIT)
        sizes = lambda x: hijax.vmap(s.size, axis_size=4)(exchange(x)[0])
        total = lambda x: hijax.shard_map(sizes, in_specs=SPLIT, out_specs=SPLIT)(x).sum() / 2
        return run(x), grad(total)(x)[0]

    if not jax.typeof(stacked).lo_ty():
        raise NotApplicable("it has no components to move")
    with jax.set_mesh(mesh):
        (joined, gathered), gradient = jax.jit(both)(hijax.device_put(stacked, SPLIT))
    require_identical("the result of tiled collectives", joined, stack([c, a, d, b] * 2))
    require_identical("all_gather's result", gathered, stack([stack([a, b]), stack([c, d])] * 2))
    s.close("The gradient", gradient, stack([s.size_gradient(row) for row in (a, b, c, d)]))


@type_check(f"{_SUSPECTS}, or reshard")
def auto_axes(s: Subject, values: Values) -> None:
    """`auto_axes` around `explicit_axes`, on a sharded stack."""
    mesh = _platform.mesh()
    stacked = stack([values(n % 3) for n in range(mesh.size)])

    def require_axes(x: Value, expected: tuple[str, ...]) -> Any:
        for aval in jax.typeof(x).lo_ty():
            require_equal("A component's explicit axes", aval.sharding.mesh.explicit_axes, expected)
        return x

    inner = hijax.explicit_axes(lambda x: require_axes(x, ("i",)), in_sharding=SPLIT)
    outer = hijax.auto_axes(lambda x: inner(require_axes(x, ())), out_sharding=SPLIT)
    with jax.set_mesh(mesh):
        _require_split(
            "the result", jax.jit(outer)(hijax.device_put(stacked, SPLIT)), stacked, mesh
        )
