"""Seeing what an unmodified function multiplies each weight by.

A watched weight carries the address of each entry: the number of its matrix, counted through all
the weights, and its row and column there. Whatever moves the entries moves the addresses too, be it
a scan, a gather of experts or a concatenation. A product then tells a listener its other operand,
and the addresses that this met.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from types import NotImplementedType
from typing import NamedTuple, Protocol, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import hijax
from hijax import operations as ops
from hijax_qarray._codec.decoding import common_dtype

Axes: TypeAlias = tuple[int, ...]


class Sighting(NamedTuple):
    """`inputs[samples, k]` times a matrix `[k, n]`.

    Attributes:
        rows: `[k, 3]`, the least address in each row of the matrix.
        columns: `[n, 3]`, the least in each column.
        window: For a convolution, how many consecutive rows belong to one channel.
    """

    inputs: np.ndarray
    rows: np.ndarray
    columns: np.ndarray
    window: int | None = None


class Listener(Protocol):
    """It is called on the host while the function runs, perhaps from several threads."""

    def multiplied(self, product: Sighting) -> None: ...

    def looked_up(self, matrix: int) -> None: ...

    def joined(self, matrices: Sequence[int]) -> None: ...


@hijax.hitype("... m n", tangent="self")
class Whole:
    """Watched matrices whose rows and columns are still their own."""

    values: jax.Array = hijax.component("... m n")
    matrix: jax.Array = hijax.component("...")
    row: jax.Array = hijax.component("... m")
    column: jax.Array = hijax.component("... n")
    listener: Listener

    def materialize(self) -> jax.Array:
        return self.values


@hijax.hitype("... m n", tangent="self")
class Rearranged:
    """Watched entries in any order."""

    values: jax.Array = hijax.component("... m n")
    matrix: jax.Array = hijax.component("... m n")
    row: jax.Array = hijax.component("... m n")
    column: jax.Array = hijax.component("... m n")
    listener: Listener

    def materialize(self) -> jax.Array:
        return self.values


Watched: TypeAlias = Whole | Rearranged
Operand: TypeAlias = Watched | jax.Array


def watched(weight: jax.Array, first: int, listener: Listener) -> Whole:
    """A weight whose matrices are numbered from `first`."""
    *stack, m, n = weight.shape
    matrix = np.arange(first, first + math.prod(stack), dtype=np.int32).reshape(stack)
    row, column = (np.tile(np.arange(size, dtype=np.int32), (*stack, 1)) for size in (m, n))
    found = Whole(weight, jnp.asarray(matrix), jnp.asarray(row), jnp.asarray(column), listener)
    is_sharded = any(jax.typeof(weight).sharding.spec.partitions)
    return hijax.device_put(found, weight.sharding) if is_sharded else found


def _addresses(w: Watched) -> list[jax.Array]:
    """The three numbers, each in a shape that broadcasts against the values."""
    if isinstance(w, Rearranged):
        return [w.matrix, w.row, w.column]
    return [w.matrix[..., None, None], w.row[..., None], w.column[..., None, :]]


def _rule(*targets: type) -> Callable[[Callable[..., object]], Callable[..., object]]:
    return lambda f: hijax.overload(Whole, targets)(hijax.overload(Rearranged, targets)(f))


def _arrays(operands: Sequence[Operand]) -> list[jax.Array] | None:
    """The operands with nothing watched, or None if one is of some other type."""
    found = [x.values if isinstance(x, Watched) else x for x in operands]
    return None if any(isinstance(jax.typeof(x), hijax.HiType) for x in found) else found


# Moving entries


@_rule(ops.Cast)
def _cast(op: ops.Cast, w: Watched) -> Watched | NotImplementedType:
    is_float = jnp.issubdtype(op.dtype, jnp.floating)
    return dataclasses.replace(w, values=op(w.values)) if is_float else NotImplemented


@_rule(ops.Add)
def _add(op: ops.Add, left: Operand, right: Operand) -> Watched | NotImplementedType:
    """An error in the weight is the same error in the sum."""
    w, other = (left, right) if isinstance(left, Watched) else (right, left)
    if not isinstance(w, Watched) or not isinstance(jax.typeof(other), hijax.ShapedArray):
        return NotImplemented
    return dataclasses.replace(w, values=op(w.values, other))


@_rule(ops.Transpose, ops.Reshape, ops.Broadcast, ops.Reverse, ops.Slice, ops.Take, ops.Gather)
def _move(op: ops.Operation, w: Operand, *indices: jax.Array) -> Rearranged | NotImplementedType:
    if not isinstance(w, Watched):
        return NotImplemented
    if isinstance(op, ops.Take | ops.Gather) and w.values.ndim == 2:
        listener = w.listener
        jax.debug.callback(lambda matrix: listener.looked_up(int(matrix)), w.matrix.min())
    values, matrix, row, column = (op(part, *indices) for part in _in_full(w))
    return (
        Rearranged(values, matrix, row, column, w.listener) if values.ndim > 1 else NotImplemented
    )


@_rule(ops.Concatenate)
def _concatenate(op: ops.Concatenate, *pieces: Operand) -> Rearranged | NotImplementedType:
    found = [x for x in pieces if isinstance(x, Watched)]
    if len(found) < len(pieces):
        return NotImplemented
    listener, firsts = found[0].listener, [w.matrix.min() for w in found if w.matrix.size]
    jax.debug.callback(lambda firsts: listener.joined(list(map(int, firsts))), firsts)
    values, matrix, row, column = (op(*parts) for parts in zip(*map(_in_full, found)))
    return Rearranged(values, matrix, row, column, listener)


def _in_full(w: Watched) -> list[jax.Array]:
    zeros = jnp.zeros_like(w.values, jnp.int32)
    return [w.values, *(zeros + part for part in _addresses(w))]


# Products


class _Side(NamedTuple):
    """An operand's batch axes and contracted axes."""

    batch: Axes
    contracted: Axes

    def free(self, ndim: int) -> Axes:
        return tuple(axis for axis in range(ndim) if axis not in (*self.batch, *self.contracted))

    def flattened(self, x: np.ndarray, ndim: int) -> np.ndarray:
        """The first `ndim` axes as `[batch, free, contracted]`."""
        runs = self.batch, self.free(ndim), self.contracted
        sizes = [math.prod(x.shape[axis] for axis in run) for run in runs]
        order = [axis for run in runs for axis in run]
        return x.transpose(*order, *range(ndim, x.ndim)).reshape(*sizes, *x.shape[ndim:])


Sampler: TypeAlias = Callable[..., Iterator[np.ndarray]]


def _tell(
    w: Watched, side: _Side, samples: Sampler, *operands: jax.Array, window: int | None = None
) -> None:
    """Report a product. `samples(*operands)` yields the inputs of each matrix along its batch."""
    listener, shape = w.listener, w.values.shape
    over = side.free(len(shape)), side.contracted
    if 0 in shape or not all(jnp.issubdtype(x.dtype, jnp.number) for x in operands):
        return

    def spread(parts: Sequence[jax.Array], reduced: Axes) -> np.ndarray:
        sizes = [1 if axis in reduced else size for axis, size in enumerate(shape)]
        stacked = np.stack([np.broadcast_to(part, sizes) for part in parts], axis=-1)
        flat = side.flattened(stacked, len(shape))
        return flat.reshape(len(flat), -1, 3)

    def receive(
        is_sum: jax.Array, least: Sequence[Sequence[jax.Array]], *operands: jax.Array
    ) -> None:
        if not is_sum:
            return
        alike: dict[bytes, tuple[np.ndarray, np.ndarray, list[np.ndarray]]] = {}
        for rows, columns, x in zip(*map(spread, least, over), samples(*map(np.asarray, operands))):
            alike.setdefault(rows.tobytes() + columns.tobytes(), (rows, columns, []))[2].append(x)
        for rows, columns, inputs in alike.values():
            listener.multiplied(Sighting(np.concatenate(inputs), rows, columns, window))

    least = [[part.min(axes, keepdims=True) for part in _addresses(w)] for axes in over]
    # The least addresses tell the rest only if each is a term for its row plus one for its column.
    is_sum = jnp.array(True)
    for part, row, column in zip(_addresses(w), *least) if isinstance(w, Rearranged) else ():
        is_sum &= jnp.all(part == row + column - row.min(over[1], keepdims=True))
    jax.debug.callback(receive, is_sum, least, *operands)


def _by_batch(side: _Side, x: np.ndarray) -> Iterator[np.ndarray]:
    return iter(side.flattened(x, x.ndim))


@_rule(ops.Dot)
def _dot(op: ops.Dot, *operands: Operand) -> jax.Array | NotImplementedType:
    if (arrays := _arrays(operands)) is None:
        return NotImplemented
    sides = list(map(_Side, op.batch, op.contracting))
    for n, w in enumerate(operands):
        if isinstance(w, Watched):
            _tell(w, sides[n], functools.partial(_by_batch, sides[1 - n]), arrays[1 - n])
    dtype = common_dtype(*(x.dtype for x in arrays))
    result = op.result_type(*map(jax.typeof, arrays)).dtype
    return dataclasses.replace(op, dtype=result)(*(x.astype(dtype) for x in arrays))


@_rule(ops.RaggedDot)
def _ragged_dot(
    op: ops.RaggedDot, x: Operand, w: Operand, sizes: Operand
) -> jax.Array | NotImplementedType:
    if (arrays := _arrays([x, w, sizes])) is None:
        return NotImplemented

    def by_group(x: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
        rows = _Side((*op.batch[0], op.ragged), op.contracting[0]).flattened(x, x.ndim)
        rows = rows.reshape(-1, x.shape[op.ragged], *rows.shape[1:])
        ends = np.cumsum(sizes, axis=-1).reshape(-1, sizes.shape[-1])
        for own, own_ends in zip(rows, np.broadcast_to(ends, (len(rows), ends.shape[1]))):
            yield from (run.reshape(-1, run.shape[-1]) for run in np.split(own, own_ends)[:-1])

    if isinstance(w, Watched) and op.group is not None and arrays[0].size:
        side = _Side((*op.batch[1], op.group), op.contracting[1])
        _tell(w, side, by_group, arrays[0], arrays[2])
    return op(*arrays)


@_rule(ops.Convolution)
def _convolution(op: ops.Convolution, x: Operand, w: Operand) -> jax.Array | NotImplementedType:
    if (arrays := _arrays([x, w])) is None:
        return NotImplemented
    if isinstance(w, Watched):
        window = [w.values.shape[axis] for axis in op.kernel_axes[2:]]
        size = math.prod(window) * w.values.shape[op.kernel_axes[1]]
        features_last = (0, len(window) + 1, *range(1, len(window) + 1))
        patches = lax.conv_general_dilated_patches(
            arrays[0],
            window,
            op.strides,
            op.padding,
            op.input_dilation,
            op.kernel_dilation,
            lax.ConvDimensionNumbers(op.input_axes, tuple(range(len(window) + 2)), features_last),
            lax.Precision.HIGHEST,
        )
        # The groups of a grouped convolution count as more samples of the same inputs.
        pooled = lambda patches: iter([patches.reshape(-1, size)])
        _tell(w, _Side((), op.kernel_axes[1:]), pooled, patches, window=math.prod(window))
    return op(*arrays)
