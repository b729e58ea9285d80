"""Functions on pytrees whose leaves may be hi values."""

import math

import jax
import numpy as np

from hijax._jax import lowering, values
from hijax._jax.lowering import is_hi, stands_for_array
from hijax._trees import graph as _graphs
from hijax._types import split_join, stand_ins
from hijax._types.materialize import materialize_value
from hijax._types.parts import Parts
from hijax.typing import Tree, Type, Value


def materialize(tree: Tree) -> Tree:
    """Replace each hi value that stands for an array by that array. Other leaves pass through."""

    def visit(leaf: object) -> object:
        is_dense = is_hi(leaf) and stands_for_array(values.typeof(leaf))
        return materialize_value(leaf) if is_dense else stand_ins.expose(leaf)

    return _graphs.map_leaves(visit, tree)


def nbytes(tree: Tree) -> int:
    """The bytes that a tree's arrays, and its hi values' components, take up."""
    total = 0
    for leaf in map(stand_ins.unlift, _graphs.leaves(tree)):
        if is_hi(leaf) or lowering.is_hi_type(leaf):
            arrays = (leaf if lowering.is_hi_type(leaf) else values.typeof(leaf)).lo_ty()
        elif isinstance(leaf, bool | int | float | complex):
            arrays = [values.typeof(leaf)]
        else:
            arrays = [leaf] if hasattr(leaf, "shape") and hasattr(leaf, "dtype") else []
        total += sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
    return total


def to_arrays(tree: Tree) -> Tree:
    """Replace each hi leaf by a pytree node of plain arrays, for code that knows only arrays.

    A hi type, as `jax.eval_shape` gives for a hi value, becomes a node of `jax.ShapeDtypeStruct`.
    """

    def visit(leaf: object) -> object:
        if not is_hi(leaf := abstract_value(stand_ins.unlift(leaf))):
            return leaf
        ty = lowering.unplaced(values.typeof(leaf)).normalize()
        return Parts(tuple(lowering.components_of(leaf)), ty)

    return _graphs.map_leaves(visit, tree)


def abstract_value(leaf: Value) -> Value:
    """For a hi type, a value whose components are `jax.ShapeDtypeStruct`s. Other leaves pass."""
    if not lowering.is_hi_type(leaf):
        return leaf

    def shape_of(aval: values.ShapedArray) -> jax.ShapeDtypeStruct:
        sharding = None if aval.sharding.mesh.empty else aval.sharding
        return jax.ShapeDtypeStruct(aval.shape, aval.dtype, sharding=sharding)

    return leaf.raise_val(*map(shape_of, leaf.lo_ty()))


def from_arrays(tree: Tree) -> Tree:
    """Undo `to_arrays`. The arrays may have gained or lost leading batch axes in between."""

    def visit(node: object) -> object:
        if not isinstance(node, Parts):
            return node
        expected = node.type.lo_ty()
        for part, aval in zip(node.components, expected, strict=True):
            if not hasattr(part, "dtype") or (is_code(aval) and part.dtype != aval.dtype):
                raise TypeError(
                    f"A component of {node.type} should be a {aval.dtype} array, but is "
                    f"{getattr(part, 'dtype', part)!r}. Pass the tree from `to_arrays` whole, with "
                    "no leaf filtered out and no integer leaf converted."
                )
        if any(isinstance(part, values.Tracer) for part in node.components):
            return split_join.join(node.type, node.components)
        value = node.type.raise_val(*node.components)
        values.typeof(value)
        return value

    def is_code(aval: Type) -> bool:
        return isinstance(aval.dtype, np.dtype) and aval.dtype.kind in "biu"

    return _graphs.map_leaves(visit, tree, is_leaf=lambda node: isinstance(node, Parts))
