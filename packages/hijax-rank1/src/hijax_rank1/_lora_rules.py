"""What `lift` does with a `LoRA`: the base's own operation, and ordinary code on the factors.

Below, the LoRA is `B + s L R`. A scaling by a vector has no rule, so that it waits for a product.
"""

import dataclasses
import functools
import math
import typing
from types import NotImplementedType
from typing import Any

import jax
import jax.numpy as jnp

import hijax
from hijax import operations
from hijax_rank1._contract import Term, contract, factor_terms, labels_of
from hijax_rank1._lora import LoRA, is_lora
from hijax_rank1._ranges import Factors, balanced, fitted, keeps_range, widest, working_dtype
from hijax_rank1._types import is_sharded

adapted = functools.partial(hijax.overload, LoRA)


def _groups(w: LoRA) -> tuple[range, range, range]:
    return jax.typeof(w).axis_groups


def _is_array(x: object) -> bool:
    return isinstance(jax.typeof(x), hijax.ShapedArray)


def _balanced(w: LoRA) -> Factors:
    # On a GPU the search takes more launches than the product, and guards only against sums near 1e38.
    return balanced(w.left, w.right, batch=len(_groups(w)[0]), only_on_cpu=True)


def _summed(op: Any, operands: tuple[Any, ...], update: jax.Array) -> jax.Array:
    """The product `op` with the base, plus the update's, with neither rounded before the sum."""
    result = op.result_type(*map(jax.typeof, operands))
    (w,) = filter(is_lora, operands)
    wide = dataclasses.replace(op, dtype=working_dtype(result.dtype, *(x.dtype for x in operands)))
    with_base = hijax.materialize(hijax.lift(wide)(*(w.base if x is w else x for x in operands)))
    dtype = working_dtype(with_base.dtype, update.dtype)
    return (with_base.astype(dtype) + w.scale * update.astype(dtype)).astype(result.dtype)


@adapted(operations.Dot)
def dot(op: operations.Dot, left: jax.Array, right: jax.Array) -> jax.Array | NotImplementedType:
    """x (B + s L R) = x B + s (x L) R."""
    left_labels, right_labels, out = labels_of(op, left.ndim, right.ndim)
    if is_lora(left):
        w, labels, x = left, left_labels, Term(right, right_labels)
    else:
        w, labels, x = typing.cast(LoRA, right), right_labels, Term(left, left_labels)
    result = op.result_type(jax.typeof(left), jax.typeof(right))
    if not _is_array(x.array) or result.sharding.spec.unreduced:
        return NotImplemented
    terms = [x, *factor_terms(*_balanced(w), labels, -1, out)]
    return _summed(op, (left, right), contract(terms, out, op.precision, result))


@adapted(operations.RaggedDot)
def ragged_dot(
    op: operations.RaggedDot, x: jax.Array, w: LoRA, sizes: jax.Array
) -> jax.Array | NotImplementedType:
    """Each run of rows goes through its own expert's two factors."""
    if not _is_array(x) or _groups(w) != (range(1), range(1, 2), range(2, 3)):
        return NotImplemented
    is_plain = (x.ndim, op.ragged, op.group, op.batch) == (2, 0, 0, ((), ()))
    if not is_plain or len(op.contracting[1]) != 1 or is_sharded(jax.typeof(x), jax.typeof(w)):
        return NotImplemented
    left, right = _balanced(w)
    first, second = (left, right) if op.contracting[1] == (1,) else (right, left)
    dtype = working_dtype(x.dtype, left.dtype)
    # The rank is in the same place in the second factor as the summed axis is in the first.
    through = dataclasses.replace(op, dtype=dtype)
    update = through(
        through(x.astype(dtype), first.astype(dtype), sizes), second.astype(dtype), sizes
    )
    return _summed(op, (x, w, sizes), update)


@adapted(operations.Convolution)
def convolution(
    op: operations.Convolution, x: jax.Array, w: LoRA
) -> jax.Array | NotImplementedType:
    """A convolution into r channels, then a product that mixes them into the outputs."""
    if not _is_array(x) or op.batch_groups != 1 or is_sharded(jax.typeof(x), jax.typeof(w)):
        return NotImplemented
    (batch, rows, columns), outputs = _groups(w), op.kernel_axes[0]
    left, right = _balanced(w)
    if list(columns) == [outputs]:
        kernel, mixer = _without_batch_axes(left, right, len(batch))
    elif list(rows) == [outputs] and not batch:
        kernel, mixer = right, left.T
    else:
        return NotImplemented
    # Each group of features needs its own r channels, and mixes them into its own outputs.
    groups, (rank, width), channels = op.feature_groups, mixer.shape, op.output_axes[1]
    dtype = working_dtype(x.dtype, kernel.dtype)
    kernel = jnp.concatenate([kernel.astype(dtype)] * groups, outputs)
    low = jnp.moveaxis(dataclasses.replace(op, dtype=dtype)(x.astype(dtype), kernel), channels, -1)
    mixed = jnp.einsum(
        "...gr,rgo->...go",
        low.reshape(*low.shape[:-1], groups, rank),
        mixer.astype(dtype).reshape(rank, groups, width // groups),
        precision=op.precision,
    )
    update = jnp.moveaxis(mixed.reshape(*low.shape[:-1], width), -1, channels)
    return _summed(op, (x, w), update)


def _without_batch_axes(left: jax.Array, right: jax.Array, batch: int) -> Factors:
    """One update for a whole stack of them, in which each has r terms of its own."""
    count, rank = math.prod(left.shape[:batch]), left.shape[-1]
    is_own = jnp.eye(count, dtype=bool)[:, None, :, None]
    spread = jnp.where(is_own, left.reshape(count, -1, 1, rank), 0)
    return spread.reshape(*left.shape[:-1], count * rank), right.reshape(count * rank, -1)


@adapted(operations.Transpose)
def transpose(op: operations.Transpose, w: LoRA) -> LoRA | NotImplementedType:
    """The axes may move within their groups, and the rows may change places with the columns."""
    (batch, rows, columns), order, rank = _groups(w), op.permutation, w.ndim
    of_rows, of_columns = factor_terms(w.left, w.right, list(range(w.ndim)), rank, out=())
    for group, first, second in (rows, of_rows, of_columns), (columns, of_columns, of_rows):
        start, stop = len(batch), len(batch) + len(group)
        if set(order[:start]) == set(batch) and set(order[start:stop]) == set(group):
            left = jnp.einsum(*first, [*order[:stop], rank])
            right = jnp.einsum(*second, [*order[:start], rank, *order[stop:]])
            return LoRA(hijax.lift(op)(w.base), left, right, w.scale)
    return NotImplemented


@adapted(operations.Reshape)
def reshape(op: operations.Reshape, w: LoRA) -> LoRA | NotImplementedType:
    """The axes may be regrouped within the batch axes, within the rows and within the columns."""
    if is_sharded(jax.typeof(w)):
        return NotImplemented
    count, m, _ = (math.prod(w.shape[axis] for axis in axes) for axes in _groups(w))
    for stop in reversed(range(1, len(op.shape))):
        for start in reversed(range(stop)):
            batch, rows, columns = op.shape[:start], op.shape[start:stop], op.shape[stop:]
            if (math.prod(batch), math.prod(rows)) == (count, m) and count * m:
                rank = w.left.shape[-1]
                left, right = (
                    w.left.reshape(*batch, *rows, rank),
                    w.right.reshape(*batch, rank, *columns),
                )
                return LoRA(hijax.lift(op)(w.base), left, right, w.scale)
    return NotImplemented


@adapted(operations.Cast)
def cast(op: operations.Cast, w: LoRA) -> LoRA | NotImplementedType:
    if not keeps_range(w.dtype, op.dtype):
        return NotImplemented
    # If the base leaves a cast up for the next product to absorb, then so does the LoRA.
    is_up = jnp.dtype(op.dtype).itemsize > w.dtype.itemsize
    try:
        return LoRA(hijax.lift(op, strict=is_up)(w.base), w.left, w.right, w.scale)
    except hijax.MaterializationError:
        return NotImplemented


@adapted(operations.Scale)
def scale(op: operations.Scale, w: LoRA, factor: jax.Array) -> LoRA:
    dtype = widest(w.dtype, w.left.dtype, w.right.dtype)
    left, right = fitted(w.left, w.right, dtype, left_scale=factor, batch=len(_groups(w)[0]))
    return LoRA(hijax.lift(op)(w.base, factor), left, right, w.scale)


@adapted(operations.Slice)
def slice_(op: operations.Slice, w: LoRA) -> LoRA | NotImplementedType:
    if any(jax.typeof(w).sharding.spec.partitions):
        return NotImplemented
    cuts = list(map(slice, op.start, op.stop, op.step))
    batch, rows, columns = ([cuts[axis] for axis in axes] for axes in _groups(w))
    return LoRA(
        hijax.lift(op)(w.base), w.left[*batch, *rows], w.right[*batch, :, *columns], w.scale
    )


@adapted(operations.Take)
def take(op: operations.Take, w: LoRA, indices: jax.Array) -> LoRA | NotImplementedType:
    if any(jax.typeof(w).sharding.spec.partitions):
        return NotImplemented
    (batch, rows, columns), left, right = _groups(w), w.left, w.right
    if op.axis not in columns:
        left = op(left, indices)
    if op.axis not in rows:
        axis = op.axis if op.axis in batch else op.axis - len(rows) + 1
        right = operations.Take(axis)(right, indices)
    return LoRA(hijax.lift(op)(w.base, indices), left, right, w.scale)
