"""What each operation means when entries are missing. The meanings are those of `numpy.ma`.

Every rule replaces the missing entries before it computes, and not after. A NaN that is computed and
then discarded would still reach the gradient, as zero times NaN.

All of the type's axes are batch axes, so core indexes, reshapes and joins masked arrays unaided.
"""

import dataclasses
import functools
import operator
import typing
from types import NotImplementedType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

import hijax
from hijax import operations as ops
from hijax_masked._array import MaskedArray, filled, parts

Answer = MaskedArray | NotImplementedType
rule = functools.partial(hijax.overload, MaskedArray)

# Outside its domain, each of these gives a missing entry and not a NaN or an infinity.
_PARTIAL = {"div", "rem", "pow", "integer_pow", "sqrt", "rsqrt", "log", "log1p", "log2"}
_PARTIAL |= {"asin", "acos", "acosh", "atanh"}


def _neutral(name: str, dtype: np.dtype) -> ArrayLike:
    """The value that a reduction does not notice."""
    if name in ("sum", "any", "prod", "all"):
        return int(name in ("prod", "all"))
    if dtype == np.dtype(bool):
        return name.endswith("min")
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    lowest, highest = (
        (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max) if is_integer else (-np.inf, np.inf)
    )
    return np.asarray(highest if name.endswith("min") else lowest, dtype)


# Entry by entry


@rule(ops.Elementwise)
def entrywise(op: ops.Elementwise | ops.Primitive, *operands: Array) -> MaskedArray:
    data, masks = zip(*map(parts, operands))
    mask = functools.reduce(operator.or_, masks)
    apply = lambda mask: op(*(jnp.where(mask, jnp.ones((), x.dtype), x) for x in data))
    if op.name in _PARTIAL and jnp.issubdtype(data[0].dtype, jnp.inexact):
        mask |= ~jnp.isfinite(lax.stop_gradient(apply(mask)))
    elif op.name in ("div", "rem"):
        mask |= data[1] == 0
    return MaskedArray(apply(mask), mask)


@rule(ops.Where)
def where(op: ops.Where, condition: Array, x: Array, y: Array) -> MaskedArray:
    """Only the entry that is chosen counts, and the condition."""
    chosen = filled(condition, False)
    data, mask = (op(chosen, *pair) for pair in zip(parts(x), parts(y)))
    return MaskedArray(data, mask | parts(condition)[1])


@rule(ops.Cast)
def cast(op: ops.Cast, x: MaskedArray) -> MaskedArray:
    return MaskedArray(op(x.filled(0)), x.mask)


# Along an axis


@rule(ops.Reduce)
def reduce(op: ops.Reduce, x: MaskedArray) -> Array:
    result = op(x.filled(_neutral(op.name, x.dtype)))
    if op.name not in ("argmax", "argmin"):
        return MaskedArray(result, x.mask.all(op.axes))
    # An entry that is present may tie with what stands in for a missing one.
    is_missing = jnp.take_along_axis(x.mask, jnp.expand_dims(result, op.axes), op.axes[0])
    first_present = jnp.argmin(x.mask, op.axes[0]).astype(result.dtype)
    return jnp.where(is_missing.squeeze(op.axes), first_present, result)


@rule(ops.Accumulate)
def accumulate(op: ops.Accumulate, x: MaskedArray) -> MaskedArray:
    fill = _neutral(op.name, x.dtype)
    # The derivative of a sum of exponentials that are all exp(-inf) is not a number.
    fill = jnp.finfo(x.dtype).min if op.name == "logsumexp" else fill
    return MaskedArray(op(x.filled(fill)), x.mask)


# Products


def _pairs(op: ops.Dot | ops.Convolution, left: Array, right: Array) -> Array:
    """For each entry of a product, whether any of its terms has both of these flags."""
    return dataclasses.replace(op, dtype=None)(left.astype("float32"), right.astype("float32")) > 0


@rule(ops.Dot)
def dot(op: ops.Dot, x: Array, y: Array) -> MaskedArray:
    """A term with a missing factor is left out. A sum with no term left is missing."""
    return MaskedArray(op(filled(x, 0), filled(y, 0)), ~_pairs(op, ~parts(x)[1], ~parts(y)[1]))


@rule(ops.Convolution)
def convolution(op: ops.Convolution, x: Array, kernel: Array) -> MaskedArray:
    """A window with a missing entry is missing."""
    left, right = parts(x)[1], parts(kernel)[1]
    mask = _pairs(op, left, jnp.ones_like(right)) | _pairs(op, jnp.ones_like(left), right)
    return MaskedArray(op(filled(x, 0), filled(kernel, 0)), mask)


# Moving entries


@rule(ops.Pad)
def pad(op: ops.Pad, x: Array, fill: Array) -> MaskedArray:
    return MaskedArray(*(op(*pair) for pair in zip(parts(x), parts(fill))))


@rule(ops.Scatter)
def combine(op: ops.Scatter, x: Array, updates: Array, *indices: Array) -> Answer:
    """An entry that is combined with others, as by `.at[].add`, is missing if any of them is."""
    if op.combine == "set" or any(isinstance(index, MaskedArray) for index in indices):
        return NotImplemented
    mask = ops.Scatter(op.axes, "max")(parts(x)[1], parts(updates)[1], *indices)
    return MaskedArray(op(filled(x, 0), filled(updates, 0), *indices), mask)


@rule(ops.Primitive)
def unrecorded(op: ops.Primitive, x: Array, *others: Array) -> Answer | list[Array]:
    if op.name in ("log2", "polynomial", "reduce_precision") or op.name.startswith("shift_"):
        return entrywise(op, x, *others)
    if not isinstance(x, MaskedArray) or any(isinstance(y, MaskedArray) for y in others):
        return NotImplemented
    if op.name == "sort" and op.params["num_keys"] == 1:
        axis = typing.cast(int, op.params["dimension"])
        mask, data, *carried = lax.sort((x.mask, x.filled(0), *others), axis, num_keys=2)
        return [MaskedArray(data, mask), *carried]
    if op.name == "top_k":
        axis, count = typing.cast(tuple[int, int], (op.params.get("axis", -1), op.params["k"]))
        # Sorting from the far end puts equal entries in their own order, and missing ones last.
        back = -lax.broadcasted_iota("int32", x.shape, axis % x.ndim)
        ordered = lax.sort((~x.mask, x.filled(0), back), axis, num_keys=3)
        present, data, back = (
            lax.slice_in_dim(jnp.flip(y, axis), 0, count, axis=axis) for y in ordered
        )
        return [MaskedArray(data, ~present), -back]
    if op.name == "gather":
        # What fills in for an index out of bounds is the same in both, and so is not missing.
        flags = x.mask.astype(x.dtype)
        mask = abs(op(flags, *others)) > abs(op(jnp.zeros_like(flags), *others))
        return MaskedArray(op(x.data, *others), mask)
    return NotImplemented
