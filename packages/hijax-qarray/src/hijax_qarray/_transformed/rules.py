"""Array operations on a `Transformed`, for `hijax.lift`. Each is the same operation on its base."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from types import NotImplementedType
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax import operations as ops
from hijax.typing import Value
from hijax_qarray._array.qarray import QArray, is_quantized
from hijax_qarray._codec import rearranging
from hijax_qarray._codec.axes import replaced
from hijax_qarray._codec.decoding import wide_dtype
from hijax_qarray._products import rules as products
from hijax_qarray._rules import overloads
from hijax_qarray._transformed.matrix import (
    OTHER,
    Basis,
    Frame,
    Transformed,
    base_of,
    hadamard,
    is_transformed,
    put_together,
    taken_apart,
)

Answer: TypeAlias = Transformed | jax.Array | NotImplementedType


def _fits(w: Value, x: Value, op: ops.Dot | ops.RaggedDot | ops.Convolution) -> bool:
    """Whether this is a product of a `Transformed` with an array of floats."""
    is_array = isinstance(jax.typeof(x), hijax.ShapedArray)
    dtypes = (x.dtype, op.dtype or x.dtype)
    return is_transformed(w) and is_array and all(jnp.issubdtype(d, jnp.inexact) for d in dtypes)


def _varies_only_along(w: Value, axes: Iterable[int | None]) -> bool:
    frame = jax.typeof(w)._frame
    return {frame.axis, *(a for a in frame.exponent_axes if w.shape[a] != 1)} <= set(axes)


def _result_dtype(op: ops.Operation, *operands: Value) -> np.dtype:
    return op.result_type(*map(jax.typeof, operands)).dtype


def _mapped(basis: Basis, change: Callable[[jax.Array, tuple[int, ...]], jax.Array]) -> Basis:
    """Apply `change(component, the matrix's axes that it has)` to both components."""
    exponents, rotated, frame = basis
    return Basis(change(exponents, frame.exponent_axes), change(rotated, frame.stack_axes), frame)


def _taken(basis: Basis, axis: int, indices: jax.Array) -> Basis:
    return _mapped(
        basis, lambda x, own: ops.Take(own.index(axis))(x, indices) if axis in own else x
    )


def _rebuilt(base: QArray | jax.Array, basis: Basis) -> Value:
    """What was picked from a base, which may have come as an array."""
    if is_quantized(base):
        return put_together(base, basis)
    return basis.out_of(base).astype(base.dtype)


# Products


@hijax.overload(Transformed, ops.Dot, traced=True)
def dot(op: ops.Dot, *operands: Value) -> Answer:
    return _product(op, operands, products.dot)


@hijax.overload(Transformed, ops.TakenDot, traced=True)
def taken_dot(op: ops.TakenDot, left: Value, right: Value, stack: Value, at: jax.Array) -> Answer:
    def of_base(dot: ops.Dot, left: Value, right: Value) -> Value:
        found = products.taken_dot(ops.TakenDot(dot, op.side), left, right, base_of(stack), at)
        return products.dot(dot, left, right) if found is NotImplemented else found

    return _product(op.dot, (left, right), of_base) if is_transformed(stack) else NotImplemented


def _product(op: ops.Dot, operands: Sequence[Value], of_base: Callable[..., Value]) -> Answer:
    """`x (F R B) = (x F R) B`, or `(F R B) x = F R (B x)`."""
    side = int(is_transformed(operands[1]))
    w, x = operands[side], operands[1 - side]
    if not _fits(w, x, op) or jax.typeof(w)._frame.axis in op.batch[side]:
        return NotImplemented
    (in_x, in_result), dtype = op.places(side, w.ndim, x.ndim), _result_dtype(op, *operands)
    base, basis = taken_apart(w)

    def times(x: jax.Array, dtype: np.dtype) -> jax.Array:
        return of_base(dataclasses.replace(op, dtype=dtype), *((x, base) if side else (base, x)))

    if _varies_only_along(w, in_x):
        return times(basis.of_inputs(x, in_x), dtype)
    if _varies_only_along(w, in_result):
        wide = dtype if dtype.itemsize >= 4 else wide_dtype(dtype)
        return basis.out_of(times(x, wide), in_result).astype(dtype)
    return NotImplemented


@hijax.overload(Transformed, ops.RaggedDot, traced=True)
def ragged_dot(op: ops.RaggedDot, x: Value, w: Value, sizes: jax.Array) -> Answer:
    if not _fits(w, x, op) or op.group is None or sizes.ndim > 1:
        return NotImplemented
    places = dict(zip((*op.contracting[1], *op.batch[1]), (*op.contracting[0], *op.batch[0])))
    places[op.group] = op.ragged
    if not _varies_only_along(w, places) or jax.typeof(w)._frame.axis not in op.contracting[1]:
        return NotImplemented
    base, basis = taken_apart(w)
    rows = jnp.arange(x.shape[op.ragged], dtype=sizes.dtype)
    groups = jnp.searchsorted(jnp.cumsum(sizes), rows, side="right", method="compare_all")
    inputs = _taken(basis, op.group, groups).of_inputs(x, places)
    op = dataclasses.replace(op, dtype=_result_dtype(op, x, w, sizes))
    return products.ragged_dot(op, inputs, base, sizes)


@hijax.overload(Transformed, ops.Convolution, traced=True)
def convolution(op: ops.Convolution, x: Value, w: Value) -> Answer:
    channels = op.kernel_axes[1]
    if not _fits(w, x, op) or not _varies_only_along(w, [channels]):
        return NotImplemented
    base, basis = taken_apart(w)
    # Each group of features meets the same input axis of the kernel.
    repeated = jnp.tile(jnp.arange(w.shape[channels]), op.feature_groups)
    basis = _taken(basis, channels, repeated) if op.feature_groups > 1 else basis
    inputs = basis.of_inputs(x, {channels: op.input_axes[1]})
    op = dataclasses.replace(op, dtype=_result_dtype(op, x, w))
    return products.convolution(op, inputs, base)


# Casts and scalings


@hijax.overload(Transformed, ops.Cast, traced=True)
def cast(op: ops.Cast, w: Transformed) -> Answer:
    if not jnp.issubdtype(op.dtype, jnp.floating):
        return NotImplemented
    if jnp.finfo(op.dtype).maxexp < jnp.finfo(w.dtype).maxexp:
        return NotImplemented  # The base's entries can be far larger than the matrix's.
    base, basis = taken_apart(w)
    found = overloads.cast(op, base)
    return put_together(found, basis) if is_quantized(found) else NotImplemented


@hijax.overload(Transformed, ops.Scale, traced=True)
def scale(op: ops.Scale, w: Value, factor: jax.Array) -> Answer:
    if not is_transformed(w):
        return NotImplemented
    base, basis = taken_apart(w)
    return _rebuilt(hijax.lift(op)(base, factor), basis)


# Picking and rearranging entries


@hijax.overload(Transformed, ops.Slice, traced=True)
def slice_(op: ops.Slice, w: Transformed) -> Answer:
    _, axis, block = jax.typeof(w)._frame
    if op.start[axis] % block or op.stop[axis] % block or (op.step[axis] > 1 and block > 1):
        if w.ndim != 2 or op.stop[axis] - op.start[axis] != 1:
            return NotImplemented
        row = take(ops.Take(axis), w, jnp.array([op.start[axis]]))
        return ops.Slice(replaced(op.start, axis, 0), replaced(op.stop, axis, 1), op.step)(row)

    def cut(x: jax.Array, own: tuple[int, ...]) -> jax.Array:
        return x[tuple(slice(op.start[a], op.stop[a], op.step[a]) for a in own)]

    base, basis = taken_apart(w)
    return _rebuilt(hijax.lift(op)(base), _mapped(basis, cut))


@hijax.overload(Transformed, ops.Take, traced=True)
def take(op: ops.Take, w: Value, indices: jax.Array) -> Answer:
    if not is_transformed(w):
        return NotImplemented
    base, basis = taken_apart(w)
    if op.axis != basis.frame.axis or basis.frame.block == 1:
        return _rebuilt(hijax.lift(op)(base, indices), _taken(basis, op.axis, indices))
    if w.ndim != 2:
        return NotImplemented
    # Each of these rows is spread over a block of the base's.
    block, within = basis.frame.block, indices % basis.frame.block
    around = (indices - within)[:, None] + jnp.arange(block, dtype=indices.dtype)[None]
    blocks = hijax.materialize(hijax.lift(op)(base, around.ravel())).astype(wide_dtype(w.dtype))
    blocks = jnp.moveaxis(blocks, op.axis, 0).reshape(len(indices), block, w.shape[1 - op.axis])
    turn = jnp.where(basis.rotated, hadamard(block), np.eye(block)).astype(blocks.dtype)
    rows = jnp.moveaxis((turn[within][:, :, None] * blocks).sum(1), 0, op.axis)
    taken = _taken(basis, op.axis, indices)
    return taken._replace(frame=taken.frame._replace(block=1)).out_of(rows).astype(w.dtype)


@hijax.overload(Transformed, ops.Reshape, traced=True)
def reshape(op: ops.Reshape, w: Transformed) -> Answer:
    if (frame := _reshaped(jax.typeof(w)._frame, w.shape, op.shape)) is None:
        return NotImplemented
    base, (exponents, rotated, _) = taken_apart(w)
    sized = functools.partial(map, op.shape.__getitem__)
    exponents = exponents.reshape(tuple(sized(frame.exponent_axes)))
    rotated = rotated.reshape(tuple(sized(frame.stack_axes)))
    return _rebuilt(hijax.lift(op)(base), Basis(exponents, rotated, frame))


def _reshaped(frame: Frame, old: tuple[int, ...], new: tuple[int, ...]) -> Frame | None:
    """The frame after a reshape that merges no axes of different roles, and splits no block."""
    if 0 in old or old[frame.axis] == 1:
        return None
    roles: list[str] = []
    rotated = 0
    for axes, sizes in rearranging.matching_runs(old, new):
        long = [axis for axis in axes if old[axis] > 1]
        if len(kinds := {frame.roles[axis] for axis in long}) > 1:
            return None
        role = kinds.pop() if kinds else OTHER
        if frame.axis in long:
            last = max(n for n, size in enumerate(sizes) if size > 1)
            if frame.block > 1 and (frame.axis != long[-1] or sizes[last] % frame.block):
                return None
            rotated = len(roles) + last
        roles += [role] * len(sizes)
    return Frame("".join(roles), rotated, frame.block)
