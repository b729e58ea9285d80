"""Indexing a ref of a hi value, by indexing the ref of each of its components."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from jax._src import tree_util
from jax._src.state import indexing, primitives, types

from hijax._jax.tracing import Program
from hijax._jax.values import TreeDef
from hijax.typing import Type, Value

# One index for each axis. It holds types in place of arrays while JAX asks for a result's type.
Indexer: TypeAlias = indexing.NDIndexer


def make_indexable(type_class: type) -> None:
    """Have `ref.at[...]` ask this class's `transform_ndindexer` for the type of a view."""
    indexing.indexer_transform_type_registry.add(type_class)


def indexers(transforms: Sequence[object]) -> list[Indexer]:
    found = [transform for transform in transforms if isinstance(transform, indexing.NDIndexer)]
    if len(found) != len(transforms):
        raise TypeError("A ref of a hi value can be indexed, but not reshaped, transposed or cast.")
    return found


def of_equation(args: Sequence[Type], tree: TreeDef) -> list[Indexer]:
    return indexers(tree_util.tree_unflatten(tree, args))


def of_view(view: Any, last: Indexer) -> tuple[Value, list[Indexer]]:
    """The value class around the refs of the components, and the indexers to apply in turn."""
    return view.ref._refs, indexers([*view.transforms, last])


def reading(result: Type) -> tuple[Type, set[object]]:
    return result, {types.ReadEffect(0)}


def writing(result: Type) -> tuple[Type, set[object]]:
    return result, {types.WriteEffect(0)}


def cut_axes(indexer: Indexer) -> list[int]:
    """The axes that are not taken whole."""

    def is_whole(index: object, size: int) -> bool:
        if not isinstance(index, indexing.Slice) or not isinstance(index.start, int):
            return False
        return (index.start, index.size, index.stride) == (0, size, 1)

    pairs = enumerate(zip(indexer.indices, indexer.shape))
    return [axis for axis, pair in pairs if not is_whole(*pair)]


def sources(indexer: Indexer) -> tuple[int | None, ...]:
    """For each axis of the result, the axis that it is a slice of, or None for an index's own."""
    sliced = [n for n, index in enumerate(indexer.indices) if isinstance(index, indexing.Slice)]
    picked = [n for n in range(len(indexer.shape)) if n not in sliced]
    are_adjacent = picked and picked[-1] - picked[0] == len(picked) - 1
    start = picked[0] if are_adjacent else 0
    return (*sliced[:start], *[None] * len(indexer.int_indexer_shape), *sliced[start:])


def for_component(indexer: Indexer, aval: Type, axes: Sequence[int | None]) -> Indexer:
    """The indexer of a component whose axes follow these axes of the value."""
    cut = cut_axes(indexer)
    indices = tuple(
        indexer.indices[axis] if axis in cut else indexing.Slice(0, size)
        for axis, size in zip(axes, aval.shape)
    )
    return dataclasses.replace(indexer, indices=indices, shape=aval.shape, validate=False)


def read(ref: Value, path: Sequence[Indexer]) -> Value:
    return primitives.ref_get(types.TransformedRef(ref, tuple(path)))


def swap(ref: Value, path: Sequence[Indexer], array: Value) -> Value:
    return primitives.ref_swap(types.TransformedRef(ref, tuple(path)), None, array)


def holds_refs(ty: Type) -> bool:
    return any(isinstance(aval, types.AbstractRef) for aval in ty.lo_ty())


def writes(positions: Iterable[int]) -> frozenset[object]:
    """The effects of an equation that may read and write the refs among its operands at these places."""
    return frozenset(map(types.WriteEffect, positions))


def effects_on(program: Program, owners: Sequence[int]) -> frozenset[object]:
    """A program's effects on its arguments, as those of an equation. `owners` are their operands."""
    places = dict(zip(map(id, program.binders[len(program.consts) :]), owners))
    touched = (e for e in program.jaxpr.effects if isinstance(e, types.RefEffect))
    return frozenset(e.replace(places[id(e.input)]) for e in touched if id(e.input) in places)
