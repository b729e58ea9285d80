"""Stacks of hi values, sharded along their leading axis."""

from typing import Any

import jax
from jax.sharding import AxisType

import hijax
from hijax_testing import _platform, _trees
from hijax_testing._checks.registry import Values, type_check
from hijax_testing._checks.values import size_of
from hijax_testing._subject import Subject, require, require_identical
from hijax_testing._trees import grad, stack

SPLIT = jax.P("i")
_SUSPECTS = "component_axes or partition_spec, or the sharding in lo_ty"


def _require_split(what: str, value: Any, original: Any, mesh: Any) -> None:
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
    mesh, size = _platform.mesh(), size_of(s)
    rows = [values(n % 3) for n in range(mesh.size)]
    stacked, each = stack(rows), jax.jit(grad(size))
    expected, twice = stack([each(row)[0] for row in rows]), stack([stacked] * 2)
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
