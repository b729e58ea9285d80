"""What `jax.experimental.hijax` offers to a batch rule, for hi values and on every JAX."""

from collections.abc import Callable
from typing import Any

import jax

from hijax._jax import batching, lowering, values
from hijax._jax.auxiliary import with_aux
from hijax._jax.values import fill
from hijax._primitives import prefixes
from hijax._primitives.autodiff import is_zero, nonzero
from hijax._types import batch_dims
from hijax._types.parts import move_batch_axis
from hijax.typing import AxisData, Spec, Tree, Type, Value


def _flatten(tree: Tree, dims: Tree) -> tuple[list[Any], list[Any], Any]:
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_zero)
    return leaves, prefixes.spread(dims, structure), structure


def _stacked(axis_data: AxisData, aval: Type, dim: Spec) -> Type:
    if dim is None:
        return aval
    if not lowering.is_hi_type(aval):
        return batching.stacked_array_type(axis_data, aval, dim % (aval.ndim + 1))
    return batch_dims.batched_type(axis_data, aval, batch_dims.new_axis_spec(aval, dim))


def unmap_avals(axis_data: AxisData, avals: Tree, dims: Tree) -> Tree:
    """The types of batches of `avals`, along `dims`. A dim of None leaves its type as it is."""
    leaves, flat_dims, tree = _flatten(avals, dims)
    return tree.unflatten(_stacked(axis_data, *pair) for pair in zip(leaves, flat_dims))


def bdims_at_front(axis_data: AxisData, args: Tree, dims: Tree) -> Tree:
    """`args` with each batch axis first. One whose dim is None is broadcast."""
    leaves, flat_dims, tree = _flatten(args, dims)
    return tree.unflatten(move_batch_axis(axis_data, *pair) for pair in zip(leaves, flat_dims))


def vmap_rule(
    axis_data: AxisData,
    f: Callable[..., Tree],
    in_axes: Tree,
    out_axes: Tree,
    *,
    sum_match: bool = False,
) -> Callable[..., Tree]:
    """`f`, mapped along the axis of a batch rule. An argument or a result may be a `Zero`.

    With `sum_match`, a result that is batched although its entry of `out_axes` is None is summed.
    """

    def placed(value: Value, source: Spec, wanted: Spec) -> Value:
        if wanted is None and source is not None and not sum_match:
            raise ValueError(
                f"vmap_rule's out_axes say None for a {values.typeof(value)}, but it is batched. "
                "Give it an axis, or pass sum_match=True."
            )
        if type(wanted) is int and wanted < 0 and not lowering.is_hi(value):
            wanted += values.typeof(value).ndim + (source is None)
        return move_batch_axis(axis_data, value, source, wanted)

    def mapped(*args: Tree) -> Tree:
        leaves, dims, tree = _flatten(args, in_axes)
        types = [x.aval if is_zero(x) else values.typeof(x) for x in leaves]
        dims = [d % ty.ndim if type(d) is int and d < 0 else d for d, ty in zip(dims, types)]
        present = [not is_zero(x) for x in leaves]
        zeros = [
            values.Zero(ty.dec_rank(axis_data.size, dim)) if is_zero(x) and dim is not None else x
            for x, ty, dim in zip(leaves, types, dims)
        ]

        def run(*elements: Value) -> tuple[list[Value], tuple[Tree, ...]]:
            outputs, wanted, out_tree = _flatten(
                f(*tree.unflatten(fill(present, elements, zeros))), out_axes
            )
            return nonzero(outputs), (
                [x if is_zero(x) else None for x in outputs],
                wanted,
                out_tree,
            )

        live_dims = [dim for dim, marked in zip(dims, present) if marked]
        batches, (out_zeros, wanted, out_tree) = with_aux(
            batching.run_batched, run, axis_data, nonzero(leaves), live_dims
        )
        found = zip(*batches)
        return out_tree.unflatten(
            placed(*next(found), dim)
            if zero is None
            else values.Zero(_stacked(axis_data, zero.aval, dim))
            for zero, dim in zip(out_zeros, wanted)
        )

    return mapped
