"""The laws that a type's own methods must obey."""

import copy
import pathlib
import pickle
import tempfile
from typing import Any

import jax

import hijax
from hijax_testing import _platform, _trees
from hijax_testing._checks.registry import HI_TANGENTS, Values, several, type_check
from hijax_testing._subject import Subject, describe, require, require_equal, require_identical


@type_check("lo_ty, lower_val or raise_val", each_value=True)
def lowering(s: Subject, values: Values) -> None:
    """`lo_ty` describes the real components, and raising them gives the value back."""
    value = values(0)
    ty, parts = jax.typeof(value), _trees.components(value)
    real = [describe(jax.typeof(part)) for part in parts]
    require_equal("lo_ty", list(map(describe, ty.lo_ty())), real)
    require_identical("raise_val(*lower_val(x))", ty.raise_val(*parts), value)
    s.close("The raised value", s.view(ty.raise_val(*parts)), s.view(value))


@type_check("__eq__ or __hash__", each_value=True)
def equality(s: Subject, values: Values) -> None:
    """Values of one kind have equal types with equal hashes, and a stack of them has another."""
    first, second = (jax.typeof(value) for value in several(values, 2))
    require_equal("The type of a second sample", second, first)
    require_equal("The hash of an equal type", hash(second), hash(first))
    arrays = [*first.lo_ty(), jax.typeof(0.0)]
    require(all(first != aval for aval in arrays), f"{first} equals an array's type.")
    stacked = jax.typeof(_trees.stack(several(values, 2)))
    require(not first.lo_ty() or stacked != first, f"{first} equals the type of a stack of them.")


@type_check("dec_rank, inc_rank or leading_axis_spec")
def rank(s: Subject, values: Values) -> None:
    """`inc_rank` gives the type of a real stack, and `dec_rank` undoes it."""
    ty = jax.typeof(values(0))
    spec = ty.leading_axis_spec()
    stacked = ty.inc_rank(3, spec)
    require_equal("inc_rank", stacked, jax.typeof(_trees.stack(several(values, 3))))
    require_equal("dec_rank of inc_rank", stacked.dec_rank(3, spec), ty)


@type_check("shard, unshard or partition_spec")
def shards(s: Subject, values: Values) -> None:
    """`shard` gives the type of one device's part, and `unshard` undoes it."""
    mesh = _platform.mesh()
    rows = [values(n % 2) for n in range(2 * mesh.size)]
    stacked, local = _trees.stack(rows), jax.typeof(_trees.stack(rows[:2]))
    with jax.set_mesh(mesh):
        ty = jax.typeof(hijax.device_put(stacked, jax.P("i")))
        spec = ty.partition_spec(jax.P("i"))
        shard = ty.shard(mesh, frozenset("i"), True, spec)
        whole = shard.unshard(mesh, True, spec)
    require_equal("shard", [a.shape for a in shard.lo_ty()], [a.shape for a in local.lo_ty()])
    require_equal(
        "unshard of shard", list(map(describe, whole.lo_ty())), list(map(describe, ty.lo_ty()))
    )


@type_check("to_tangent_aval or to_ct_aval")
def tangents(s: Subject, values: Values) -> None:
    """Tangent types are closed, commute with stacking, and are the types of real gradients."""
    ty = jax.typeof(values(0))
    tangent, spec = ty.to_tangent_aval(), ty.leading_axis_spec()
    require_equal("The tangent of the tangent", tangent.to_tangent_aval(), tangent)
    require_equal(
        "The tangent of a stack",
        ty.inc_rank(3, spec).to_tangent_aval(),
        tangent.inc_rank(3, tangent.leading_axis_spec()),
    )
    (gradient,) = _trees.grad(lambda value: _trees.weighted_sum(s.view(value)))(values(0))
    found, declared = (
        list(map(describe, t.lo_ty())) for t in (jax.typeof(gradient), ty.to_ct_aval())
    )
    require_equal("The type of a gradient", found, declared)


@type_check("vspace_zero or vspace_add", needs=HI_TANGENTS)
def vector_space(s: Subject, values: Values) -> None:
    """Where tangents are hi values: zero is an identity, and addition commutes and associates."""
    ty = jax.typeof(values(0)).to_tangent_aval()
    x, y, z = (_trees.random_like(ty, seed) for seed in range(3))
    add = ty.vspace_add
    require_equal("The type of zero", jax.typeof(ty.vspace_zero()), ty)
    s.close("x + 0", add(x, ty.vspace_zero()), x)
    s.close("y + x", add(y, x), add(x, y))
    s.close("x + (y + z)", add(x, add(y, z)), add(add(x, y), z))
    s.close("x + y under jit", jax.jit(lambda x, y: add(x, y))(x, y), add(x, y))


@type_check("the value class or its type, which must both pickle", each_value=True)
def pickling(s: Subject, values: Values) -> None:
    """Values and types survive `pickle` and `copy.deepcopy`."""
    value = values(0)
    require_identical("a pickled value", pickle.loads(pickle.dumps(value)), value)
    require_identical("a copied value", copy.deepcopy(value), value)
    require_equal(
        "A pickled type", pickle.loads(pickle.dumps(jax.typeof(value))), jax.typeof(value)
    )


@type_check("to_json, from_json or hijax_types", each_value=True)
def storage(s: Subject, values: Values) -> None:
    """`hijax.save` and `hijax.load` give back the same type and bits."""
    tree: Any = {"value": values(0)}
    with tempfile.TemporaryDirectory() as folder:
        hijax.save(path := pathlib.Path(folder, "value.safetensors"), tree)
        require_identical("a loaded value", hijax.load(path), tree)
