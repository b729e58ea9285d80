"""`vmap`. JAX maps the arrays, and hi values step in and out of the same batch beside them."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hijax._adapter import batching, values
from hijax._components.opened import move_batch_axis
from hijax._protocol import batch_dims, lowering
from hijax._protocol.lowering import is_hi
from hijax._transforms.placement import per_leaf


def vmap(
    fun: Callable[..., Any],
    in_axes: Any = 0,
    out_axes: Any = 0,
    axis_name: Hashable | None = None,
    axis_size: int | None = None,
    spmd_axis_name: Any = None,
    sum_match: bool = False,
) -> Callable[..., Any]:
    """`jax.vmap`, with hi values mapped by integers or specs, and no need for `axis_size`.

    Unlike `jax.vmap`, it can broadcast a hi result, and map a hi value along a sharded axis.
    """
    if not callable(fun):
        raise TypeError(f"Expected a function, but got {fun!r}.")

    @functools.wraps(fun, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        positional = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        leaves, tree = jax.tree.flatten((args, kwargs))
        specs = per_leaf("vmap's in_axes", positional, args) + [0] * len(jax.tree.leaves(kwargs))
        hi = {
            index: values.typeof(leaf).axis_spec(spec) if type(spec) is int else spec
            for index, (leaf, spec) in enumerate(zip(leaves, specs))
            if spec is not None and is_hi(leaf) and values.typeof(leaf).lo_ty()
        }
        stand_ins = [s for index, spec in hi.items() if (s := _stand_in(leaves[index], spec))]
        arrays = [
            None if is_hi(leaf) or spec is None else leaf for leaf, spec in zip(leaves, specs)
        ]
        array_axes = [None if array is None else spec for array, spec in zip(arrays, specs)]
        _check_sizes(arrays, array_axes, stand_ins, axis_size)
        late_out_axes: list[Any] = []  # JAX reads out_axes only after the function has run.
        left = []

        def run(elements: list[Any], _: Any) -> list[Any]:
            flat = [
                batching.enter(leaf, hi.get(index)) if element is None else element
                for index, (leaf, element) in enumerate(zip(leaves, elements))
            ]
            args, kwargs = tree.unflatten(flat)
            result = fun(*args, **kwargs)
            outputs, out_tree = jax.tree.flatten(result)
            wanted = per_leaf("vmap's out_axes", out_axes, result)
            batches = [batching.leave(out) if is_hi(out) else None for out in outputs]
            left.append((out_tree, batching.current_axis(), batches, wanted))
            late_out_axes.extend(None if b else spec for b, spec in zip(batches, wanted))
            return [None if batch else out for batch, out in zip(batches, outputs)]

        size = stand_ins[0][0] if stand_ins and axis_size is None else axis_size
        sharded = [jnp.zeros(n, bool, out_sharding=s) for n, s, _ in stand_ins[:1] if s is not None]
        outputs = jax.vmap(
            run, (array_axes, 0), late_out_axes, axis_name, size, spmd_axis_name, sum_match
        )(arrays, sharded)
        out_tree, axis, batches, wanted = left.pop()
        return out_tree.unflatten(
            _finish(axis, *batch, spec, sum_match) if batch else out
            for out, batch, spec in zip(outputs, batches, wanted)
        )

    return mapped


def _stand_in(value: Any, spec: Any) -> tuple[int, Any, Any] | None:
    """The size and sharding of the axis that `spec` maps, and the value's type."""
    ty = values.typeof(value)
    size = batch_dims.mapped_size(ty, spec)
    if size is None:
        return None
    for aval, dim in zip(ty.lo_ty(), batch_dims.component_dims(ty.dec_rank(size, spec), spec)):
        if dim is not None and (entry := values.partitions(aval)[dim]) is not None:
            return size, jax.NamedSharding(aval.sharding.mesh, jax.P(entry)), ty
    return size, None, ty


def _check_sizes(arrays: Sequence[Any], axes: Sequence[Any], stand_ins: Any, size: Any) -> None:
    found = {(n, s and s.spec[0]): ty for n, s, ty in stand_ins}
    for array, axis in zip(arrays, axes) if stand_ins else ():
        if type(axis) is int and -(aval := values.typeof(array)).ndim <= axis < aval.ndim:
            found[aval.shape[axis], values.partitions(aval)[axis]] = aval
    if len(found) > 1 or (size is not None and any(n != size for n, _ in found)):
        listed = [
            f"{n}{f'@{on}' if on else ''} in {ty.str_short()}" for (n, on), ty in found.items()
        ]
        listed += [] if size is None else [f"axis_size={size}"]
        raise ValueError(
            f"vmap's axes must agree in size and sharding, but got {', '.join(listed)}."
        )


def _finish(axis: Any, value: Any, source: Any, destination: Any, may_sum: bool) -> Any:
    ty = values.typeof(value)
    element = ty if source is None else ty.dec_rank(axis.size, source)
    destination = batch_dims.new_axis_spec(element, destination)
    old, new = (batch_dims.component_dims(element, spec) for spec in (source, destination))
    is_summed = any(a is not None and b is None for a, b in zip(old, new))
    if is_summed and may_sum and not lowering.adds_componentwise(element):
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
