"""Trees of hi parameters, in the form that an optimizer for arrays can move.

A value whose gradient has parts, as a LoRA's does, is *opened* into a dict of those parts. A hi value
that is left has an array for its gradient, and is *rounded*: it cannot hold every small change. So
beside it goes a *residual*, which is what rounding has dropped so far and joins the next update.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from hijax._jax import lowering, values
from hijax._jax.lowering import Value, is_hi
from hijax._jax.values import Tree, Type
from hijax._training.step import apply_tangent
from hijax._trees.arrays import materialize
from hijax._types import retraction, split_join
from hijax._types.pack_unpack import repack, unpack

# A value, a dict of such parts, or None for what does not move.
Opened = Any
Frozen = Callable[[str, Value], bool]


def path_name(keys: tuple[object, ...]) -> str:
    return jax.tree_util.keystr(keys, simple=True, separator="/")


def has_derivatives(ty: Type) -> bool:
    tangent = lowering.tangent_or_none(ty)
    return tangent is not None and any(map(lowering.is_inexact, lowering.lo_types(tangent)))


def opened(params: Any, frozen: Frozen, parallel: Any = None) -> Tree:
    """`params` with each leaf opened, or `parallel`, such as their gradients, in the same form."""
    visit = lambda keys, value, other: _opened(path_name(keys), value, other, frozen)
    return jax.tree.map_with_path(visit, params, params if parallel is None else parallel)


def closed(params: Any, new: Any) -> Tree:
    """`params`, with the parts of `new` in place of those that `opened` gave."""
    return jax.tree.map(_closed, params, new)


def _opened(path: str, value: Value, other: Value, frozen: Frozen) -> Opened:
    if frozen(path, value) or not has_derivatives(ty := values.typeof(value)):
        return None
    if not is_hi(value) or not lowering.has_hi_tangent(ty):
        return other
    if not _moves_by_fields(ty) and _shapes(ty) != _shapes(ty.to_tangent_aval()):
        raise TypeError(
            f"Cannot train the {ty} at {path!r}, because its components do not match those of its "
            "gradient. Make each of its parts a parameter of its own, or name it in `frozen`."
        )
    pairs = zip(_parts(ty, value), _parts(ty, other), strict=True)
    return {name: _opened(f"{path}/{name}", x, y, frozen) for (name, x), (_, y) in pairs}


def _closed(value: Value, new: Opened) -> Value:
    if new is None:
        return value
    if not isinstance(new, Mapping):
        return new
    ty = values.typeof(value)
    parts = [(part, _closed(part, new[name])) for name, part in _parts(ty, value)]
    if _moves_by_fields(ty):
        return repack(ty, [after for _, after in parts])
    tangent = ty.to_tangent_aval()
    changes = [
        after - before if lowering.is_inexact(aval) else values.instantiate_zeros(values.Zero(aval))
        for (before, after), aval in zip(parts, tangent.lo_ty())
    ]
    return apply_tangent(value, split_join.join(tangent, changes))


def _moves_by_fields(ty: Type) -> bool:
    is_fields = lowering.tangent_kind(ty) == "fields"
    return is_fields and not retraction.step_method(ty, ty._declaration.value_class)


def _shapes(ty: Type) -> list[tuple[int, ...]]:
    return [aval.shape for aval in ty.lo_ty()]


def _parts(ty: Type, value: Value) -> Iterator[tuple[str, Value]]:
    """The named parts of a value of type `ty`, or of its gradient."""
    if _moves_by_fields(ty):
        return zip(ty._declaration.components, unpack(value))
    return ((str(n), part) for n, part in enumerate(lowering.components_of(value)))


def residuals(parts: Any) -> dict[str, jax.Array]:
    """A residual of zero for each rounded value in an opened tree, by its path."""
    found = {}
    for keys, value in jax.tree.leaves_with_path(parts):
        if not is_hi(value):
            continue
        if not lowering.stands_for_array(ty := values.typeof(value)):
            raise TypeError(
                f"Cannot train the {ty} at {path_name(keys)!r}, because it stands for no array. "
                "Give its class a `materialize` method, or name it in `frozen`."
            )
        dense = materialize(value)
        dtype = dense.dtype if jnp.finfo(dense.dtype).bits >= 32 else jnp.float32
        found[path_name(keys)] = jnp.zeros_like(dense, dtype)
    return found


def unrounded(parts: Any, residuals: Mapping[str, jax.Array]) -> Tree:
    """An opened tree as arrays: what each value would be if it had never been rounded."""

    def visit(keys: tuple[object, ...], value: Value) -> Value:
        if not is_hi(value):
            return value
        if (residual := residuals.get(path_name(keys))) is None:
            raise ValueError(
                f"The parameter at {path_name(keys)!r} became a {values.typeof(value)} after its "
                "optimizer was made. Make the optimizer once the model has its final types."
            )
        return materialize(value).astype(residual.dtype) + residual

    return jax.tree.map_with_path(visit, parts)


def rounded(parts: Any, targets: Any) -> tuple[Any, dict[str, jax.Array]]:
    """Each part moved as near to its target array as its type allows, and the new residuals."""
    found = {}

    def visit(keys: tuple[object, ...], value: Value, target: jax.Array) -> Value:
        if not is_hi(value):
            return target
        moved = apply_tangent(value, target - materialize(value).astype(target.dtype))
        found[path_name(keys)] = target - materialize(moved).astype(target.dtype)
        return moved

    return jax.tree.map_with_path(visit, parts, targets), found
