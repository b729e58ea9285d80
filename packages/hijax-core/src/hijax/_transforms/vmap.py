"""`vmap`. JAX maps the arrays, and hi values step in and out of the same batch beside them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

import jax
import jax.numpy as jnp

from hijax._jax import batching, values
from hijax._jax.auxiliary import with_aux
from hijax._jax.lowering import is_hi
from hijax._jax.values import TreeDef
from hijax._transforms.placement import per_leaf
from hijax._types import batch_dims, facts
from hijax._types.parts import move_batch_axis
from hijax._types.specs import MappingSpec
from hijax.typing import AxisData, Tree, Type, Value

P = ParamSpec("P")
R = TypeVar("R")
# Where a leaf has its batch axis, or None if it has none.
Dim = int | MappingSpec | None


def vmap(
    fun: Callable[P, R],
    in_axes: Tree = 0,
    out_axes: Tree = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Hashable | tuple[Hashable, ...] | None = None,
    sum_match: bool = False,
) -> Callable[P, R]:
    """`jax.vmap`, with hi values mapped by integers or specs, and no need for `axis_size`.

    Unlike `jax.vmap`, it can broadcast a hi result, and map a hi value along a sharded axis.
    """
    if not callable(fun):
        raise TypeError(f"Expected a function, but got {fun!r}.")

    @functools.wraps(fun, updated=())
    def mapped(*args: P.args, **kwargs: P.kwargs) -> R:
        inputs = _Inputs(in_axes, args, kwargs)
        size = inputs.agreed_size(axis_size)
        array_out_axes: list[Dim] = []  # JAX reads out_axes only after the function has run.

        def on_elements(arrays: list[Value], _: object) -> tuple[list[Value], _Outputs]:
            args, kwargs = inputs.entered(arrays)
            outputs = _Outputs(fun(*args, **kwargs), out_axes)
            array_out_axes.extend(outputs.array_dims)
            return outputs.arrays, outputs

        def map_arrays(f: Callable[..., list[Value]]) -> list[Value]:
            axes = (inputs.array_dims, 0), array_out_axes
            by_jax = jax.vmap(f, *axes, axis_name, size, spmd_axis_name, sum_match)
            return by_jax(inputs.arrays, inputs.sharded_stand_in())

        arrays, outputs = with_aux(map_arrays, on_elements)
        return outputs.whole(arrays, sum_match)

    return mapped


class _Extent(NamedTuple):
    """The axis along which one leaf is mapped: its size, the mesh axes that split it, and where."""

    size: int
    mesh_axes: Hashable
    type: Type
    mesh: jax.sharding.AbstractMesh | None = None

    def __str__(self) -> str:
        on = f"@{self.mesh_axes}" if self.mesh_axes else ""
        return f"{self.size}{on} in {self.type.str_short()}"


def _extent_of_hi(ty: Type, dim: Dim) -> _Extent | None:
    if (size := batch_dims.mapped_size(ty, dim)) is None:
        return None
    for part, axis in zip(ty.lo_ty(), batch_dims.component_dims(ty.dec_rank(size, dim), dim)):
        if axis is not None and (entry := values.partitions(part)[axis]) is not None:
            return _Extent(size, entry, ty, part.sharding.mesh)
    return _Extent(size, None, ty)


def _extent_of_array(array: Value, dim: Dim) -> _Extent | None:
    if type(dim) is not int or not -(ty := values.typeof(array)).ndim <= dim < ty.ndim:
        return None  # JAX reports it.
    return _Extent(ty.shape[dim], values.partitions(ty)[dim], ty)


class _Inputs:
    """The leaves of a call.

    Attributes:
        arrays: Those that JAX maps, with None in the place of each other leaf.
        array_dims: Their axes.
    """

    def __init__(self, in_axes: Tree, args: Sequence[Tree], kwargs: dict[str, Tree]) -> None:
        self._leaves, self._tree = jax.tree.flatten((args, kwargs))
        positional = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        dims = per_leaf("vmap's in_axes", positional, args) + [0] * len(jax.tree.leaves(kwargs))
        self.arrays: list[Value] = [None] * len(dims)
        self.array_dims: list[Dim] = [None] * len(dims)
        self._hi_dims: list[Dim] = [None] * len(dims)
        self._extents: list[_Extent] = []
        for index, (leaf, dim) in enumerate(zip(self._leaves, dims)):
            if dim is None:
                continue
            if not is_hi(leaf):
                self.arrays[index], self.array_dims[index] = leaf, dim
            elif (ty := values.typeof(leaf)).lo_ty():
                self._hi_dims[index] = dim = ty.axis_spec(dim) if type(dim) is int else dim
                self._extents += filter(None, [_extent_of_hi(ty, dim)])

    def agreed_size(self, axis_size: int | None) -> int | None:
        """The size to give JAX, which sees no hi value and so cannot check their axes."""
        if not self._extents:
            return axis_size
        every = [*self._extents, *map(_extent_of_array, self.arrays, self.array_dims)]
        distinct = {(extent.size, extent.mesh_axes): extent for extent in filter(None, every)}
        size = self._extents[0].size
        if len(distinct) > 1 or axis_size not in (None, size):
            listed = list(map(str, distinct.values()))
            listed += [] if axis_size is None else [f"axis_size={axis_size}"]
            raise ValueError(
                f"vmap's axes must agree in size and sharding, but got {', '.join(listed)}."
            )
        return size

    def sharded_stand_in(self) -> jax.Array | None:
        """If the hi values' axis is sharded, an array from which JAX can learn that."""
        if not self._extents or (first := self._extents[0]).mesh is None:
            return None
        sharding = jax.NamedSharding(first.mesh, jax.P(first.mesh_axes))
        return jnp.zeros(first.size, bool, out_sharding=sharding)

    def entered(self, elements: Sequence[Value]) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        """The arguments inside the batch, given JAX's elements of `arrays`."""
        return self._tree.unflatten(
            batching.enter(leaf, dim) if element is None else element
            for leaf, dim, element in zip(self._leaves, self._hi_dims, elements)
        )


class _Outputs:
    """The leaves of a result, seen inside the batch. `arrays` and `array_dims` are as in `_Inputs`."""

    def __init__(self, result: Tree, out_axes: Tree) -> None:
        self._tree: TreeDef
        leaves, self._tree = jax.tree.flatten(result)
        self._axis = batching.current_axis()
        self._dims = per_leaf("vmap's out_axes", out_axes, result)
        self._batches = [batching.leave(leaf) if is_hi(leaf) else None for leaf in leaves]
        self.arrays = [None if is_hi(leaf) else leaf for leaf in leaves]
        self.array_dims = [None if is_hi(leaf) else dim for leaf, dim in zip(leaves, self._dims)]

    def whole(self, stacked: Sequence[Value], may_sum: bool) -> Tree:
        """The result outside the batch, given what JAX made of `arrays`."""
        return self._tree.unflatten(
            array if batch is None else _finish(self._axis, *batch, dim, may_sum)
            for array, batch, dim in zip(stacked, self._batches, self._dims)
        )


def _finish(axis: AxisData, value: Value, source: Dim, destination: Dim, may_sum: bool) -> Value:
    ty = values.typeof(value)
    element = ty if source is None else ty.dec_rank(axis.size, source)
    destination = batch_dims.new_axis_spec(element, destination)
    old, new = (batch_dims.component_dims(element, spec) for spec in (source, destination))
    is_summed = any(a is not None and b is None for a, b in zip(old, new))
    if is_summed and may_sum and not facts.of(element).adds_componentwise:
        raise ValueError(
            f"vmap's sum_match cannot sum a {element}, since that is not the sum of its components. "
            "Return `hijax.materialize` of it."
        )
    if is_summed and not may_sum:
        raise ValueError(
            f"vmap's out_axes say {destination} for a {element}, but that leaves unmapped a part of "
            "it that differs along the batch. Give that part an axis."
        )
    return move_batch_axis(axis, value, source, destination)
