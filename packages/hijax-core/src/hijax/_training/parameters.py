"""Trees of hi parameters, in the form that an optimizer for arrays can move.

A value whose gradient has parts, as a LoRA's does, is *opened* into a dict of those parts. A hi value
that is left has an array for its gradient, as a quantized one does.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax

from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi
from hijax._training.step import apply_tangent, summed_over_uses
from hijax._trees import graph
from hijax._trees.select import Path, Select, is_selected
from hijax._types import facts, retraction, split_join, tangents
from hijax._types.pack_unpack import repack, unpack
from hijax.typing import Tree, Type, Value

# A value, a dict of such parts, or None for what does not move.
Opened: TypeAlias = "Value | Mapping[str, Opened] | None"
_IsFrozen = Callable[[str, Value], bool]


def has_derivatives(ty: Type) -> bool:
    tangent = lowering.tangent_or_none(ty)
    return tangent is not None and any(map(lowering.is_inexact, lowering.lo_types(tangent)))


def opened(params: Tree, frozen: Select | None, grads: Tree = None) -> Tree:
    """`params` with each leaf opened, or their `grads` in the same form.

    A shared variable is there once, under its first path, with the sum of its gradients.
    """
    is_frozen = lambda path, part: frozen is not None and is_selected(frozen, path, part)
    return _opened_tree(params, is_frozen, grads)


def _opened_tree(params: Tree, frozen: Callable[[Path, Value], bool], grads: Tree = None) -> Tree:
    boxes = graph.box_paths(params)
    uses = {graph.path_name(own[0]): own for own in graph.shared_paths(params)}
    repeats = {keys for own in uses.values() for keys in own[1:]}
    totals = {} if grads is None else summed_over_uses(params, grads)

    def visit(keys: graph.KeyPath, value: Value, other: Value) -> Opened:
        paths = [Path.of(own, boxes) for own in uses.get(graph.path_name(keys), [keys])]

        def is_frozen(field: str, part: Value) -> bool:
            return any(frozen(path._replace(field=field), part) for path in paths)

        if keys in repeats:
            return None
        return _opened(paths[0].short, "", value, totals.get(keys, other), is_frozen)

    return jax.tree.map_with_path(visit, params, params if grads is None else grads)


def closed(params: Tree, new: Tree) -> Tree:
    """`params`, with the parts of `new` in place of those that `opened` gave."""
    return graph.with_ties(jax.tree.map(_closed, params, new), params)


def check_frozen(params: Tree, frozen: Select | None) -> None:
    """Raise if `frozen` names nothing, so that a misspelt name does not train what should stay."""
    if frozen is None:
        return
    seen: dict[str, bool] = {}
    _opened_tree(params, lambda path, x: seen.setdefault(path.short, is_selected(frozen, path, x)))
    if not any(seen.values()):
        raise ValueError(
            f"frozen={frozen!r} matches no parameter. The paths begin {list(seen)[:20]}."
        )


def _opened(path: str, field: str, value: Value, other: Value, frozen: _IsFrozen) -> Opened:
    if frozen(field, value) or not has_derivatives(ty := values.typeof(value)):
        return None
    if not is_hi(value) or not facts.of(ty).has_hi_tangent:
        return other
    if not _moves_by_fields(ty) and _shapes(ty) != _shapes(ty.to_tangent_aval()):
        raise TypeError(
            f"Cannot train the {ty} at {path + field!r}, because its components do not match those of its "
            "gradient. Make each of its parts a parameter of its own, or name it in `frozen`."
        )
    if other is not value and facts.of(ty).shares_integers and not _moves_by_fields(ty):
        other = tangents.align(value, other)  # A sparse gradient may list its places in any order.
    pairs = zip(_parts(ty, value), _parts(ty, other), strict=True)
    return {name: _opened(path, f"{field}/{name}", x, y, frozen) for (name, x), (_, y) in pairs}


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

    def change(before: Value, after: Value, aval: Type) -> Value:
        if lowering.is_float0(aval):
            return values.instantiate_zeros(values.Zero(aval))
        # A tangent's integers say where its numbers belong, as a sparse matrix's indices do.
        return after - before if lowering.is_inexact(aval) else before

    changes = [change(*pair, aval) for pair, aval in zip(parts, tangent.lo_ty())]
    return apply_tangent(value, split_join.join(tangent, changes))


def _moves_by_fields(ty: Type) -> bool:
    is_fields = facts.of(ty).tangent_kind == "fields"
    return is_fields and not retraction.step_method(ty, ty._declaration.value_class)


def _shapes(ty: Type) -> list[tuple[int, ...]]:
    return [aval.shape for aval in ty.lo_ty()]


def _parts(ty: Type, value: Value) -> Iterator[tuple[str, Value]]:
    """The named parts of a value of type `ty`, or of its gradient."""
    if _moves_by_fields(ty):
        return zip(ty._declaration.components, unpack(value))
    return ((str(n), part) for n, part in enumerate(lowering.components_of(value)))
