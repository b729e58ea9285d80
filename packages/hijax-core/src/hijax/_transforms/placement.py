"""Putting hi values on devices, and fetching them back."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import lax

from hijax._jax import lowering, tracing, values
from hijax._jax.lowering import is_hi
from hijax._trees.graph import with_ties
from hijax._types import split_join
from hijax._types.derived import DerivedType
from hijax._types.parts import Parts, close_tree, open_value
from hijax.typing import Spec, Tree, Type, Value

T = TypeVar("T")


def spread_spec(ty: Type, spec: Spec, has_carriers: bool) -> list[jax.P]:
    """The partition specs of a value's components and carriers, from a spec over its own axes."""
    spec = ty.partition_spec(spec)
    tangent = split_join.for_carriers(ty, spec.to_tangent_spec().to_lo()) if has_carriers else []
    return [*spec.to_lo(), *tangent]


def spread(ty: Type, target: Spec, carriers: int = 0) -> list[Spec]:
    """Where a value's components and carriers go, when the value goes to `target`."""
    named = isinstance(target, jax.NamedSharding)
    if not named and not isinstance(target, jax.P | values.HiPspec):
        return [target] * (len(ty.lo_ty()) + carriers)
    spec, mesh = (target.spec, target.mesh) if named else (target, jax.sharding.get_abstract_mesh())
    specs = spread_spec(ty, spec, bool(carriers))
    if isinstance(ty, DerivedType) and isinstance(spec, jax.P) and not mesh.empty:
        ty._check_pieces(mesh, spec.partitions)
    return [target.update(spec=own) for own in specs] if named else specs


def spread_like(opened: Parts, ty: Type, target: Spec) -> Parts:
    return opened.holding(spread(ty, target, len(opened.carriers or ())))


def per_leaf(name: str, targets: Tree, tree: Tree) -> list[Any]:
    try:
        return values.broadcast_prefix(targets, tree, is_leaf=lambda x: x is None)
    except ValueError:
        raise ValueError(
            f"{name} must be a prefix of the tree {jax.tree.structure(tree)}, but is {targets}."
        ) from None


def _place(move: Callable[..., Any], name: str, tree: Tree, *options: Tree) -> Tree:
    """Call `move(arrays, *options)`, with each option spread over components."""
    leaves, structure = jax.tree.flatten(tree)
    if not any(map(is_hi, leaves)):
        return with_ties(move(tree, *options), tree)
    carry = tracing.may_be_differentiated()
    opened = [open_value(leaf, carry) if is_hi(leaf) else leaf for leaf in leaves]
    spread_options = [
        [
            spread_like(parts, values.typeof(leaf), target) if is_hi(leaf) else target
            for leaf, parts, target in zip(leaves, opened, per_leaf(name, option, tree))
        ]
        for option in options
    ]
    return with_ties(structure.unflatten(close_tree(move(opened, *spread_options))), tree)


def device_put(
    x: Tree, device: Tree = None, *, src: Tree = None, donate: Tree = False, may_alias: Tree = None
) -> Tree:
    """`jax.device_put`. A sharding describes the axes of a hi value, and its components follow."""

    def move(x: Tree, device: Tree, src: Tree, donate: Tree, may_alias: Tree) -> Tree:
        return jax.device_put(x, device, src=src, donate=donate, may_alias=may_alias)

    return _place(move, "Each option of device_put", x, device, src, donate, may_alias)


def reshard(xs: T, out_shardings: Tree) -> T:
    """`jax.reshard`. A sharding describes the axes of a hi value, and its components follow."""
    return _place(jax.reshard, "out_shardings", xs, out_shardings)


def with_sharding_constraint(x: T, shardings: Tree) -> T:
    """`jax.lax.with_sharding_constraint`, on the axes of a hi value."""
    return _place(lax.with_sharding_constraint, "shardings", x, shardings)


def vary(value: Value, axes: Any) -> Value:
    """Mark every component of a hi value as varying along these manual mesh axes."""
    opened = open_value(value, tracing.may_be_differentiated())
    return jax.tree.map(lambda array: values.vary(array, axes), opened).close()


def device_get(x: Tree) -> Tree:
    """`jax.device_get`. Hi values come back with NumPy arrays for components."""
    leaves, tree = jax.tree.flatten(x)
    types = [values.typeof(leaf) if is_hi(leaf) else None for leaf in leaves]
    fetched = jax.device_get(
        [leaf if ty is None else lowering.components_of(leaf) for ty, leaf in zip(types, leaves)]
    )
    found = (own if ty is None else ty.raise_val(*own) for ty, own in zip(types, fetched))
    return with_ties(tree.unflatten(found), x)
