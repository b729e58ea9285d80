"""Quantizing one weight of a model, with little memory to spare."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

import hijax
from hijax_qarray._array.qarray import QArray, closed, opened
from hijax_qarray._array.quantize import quantize
from hijax_qarray._models.tracing import Found

# Rounding holds its input in float32 and more, so a weight with more entries goes in pieces.
LARGEST_WHOLE = 2**22
_PIECES = 8


@hijax.primitive(like=lambda q, *, inputs: q, name="name_inputs")
def _with_inputs(q: QArray, *, inputs: tuple[int, ...]) -> QArray:
    coded = opened(q)
    return closed(dataclasses.replace(coded, coding=coded.coding._replace(inputs=inputs)))


def quantized(weight: Found, options: Mapping[str, Any], x: jax.Array | np.ndarray) -> QArray:
    """The result knows all its input axes, which adapters need, though its groups span only some."""
    q = quantize(x, **options)
    if len(weight.inputs) < 2 or weight.inputs == jax.typeof(q).input_axes:
        return q
    return _with_inputs(q, inputs=tuple(axis - x.ndim for axis in weight.inputs))


def with_own_key(options: Mapping[str, Any], number: int) -> Mapping[str, Any]:
    key = options.get("key")
    return options if key is None else {**options, "key": jax.random.fold_in(key, number)}


def converted(weight: Found, options: Mapping[str, Any]) -> QArray:
    """The weight, quantized and placed as it was."""
    leaf, is_traced = weight.leaf, isinstance(weight.leaf, jax.core.Tracer)
    sharding = None if is_traced else getattr(leaf, "sharding", None)
    if is_traced or leaf.size <= LARGEST_WHOLE or (axis := _axis_to_cut(weight, options)) is None:
        q = quantized(weight, options, leaf)
    else:
        step, pieces = -(-leaf.shape[axis] // _PIECES), []
        for start in range(0, leaf.shape[axis], step):
            piece = leaf[(slice(None),) * axis + (slice(start, start + step),)]
            pieces.append(_finished(quantized(weight, with_own_key(options, start), piece)))
        q = cast(QArray, hijax.lift(jnp.concatenate, strict=True)(pieces, axis))
    is_placed = isinstance(sharding, jax.NamedSharding) and not isinstance(q, jax.core.Tracer)
    return _finished(hijax.device_put(q, sharding) if is_placed else q)


def _axis_to_cut(weight: Found, options: Mapping[str, Any]) -> int | None:
    """The first long axis that neither a scale nor a device spans."""
    leaf, sharding = weight.leaf, getattr(weight.leaf, "sharding", None)
    outline = jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    (ty,) = jax.make_jaxpr(functools.partial(quantize, **options))(outline).out_avals
    shard = sharding.shard_shape(leaf.shape) if sharding else leaf.shape
    free = [n for n, size in enumerate(leaf.shape) if ty.is_batch_axis(n) and shard[n] == size]
    return max(free, key=lambda axis: min(leaf.shape[axis], _PIECES), default=None)


def _finished(q: QArray) -> QArray:
    """Work that queued up would hold several dense weights on the device at once."""
    return q if isinstance(q, jax.core.Tracer) else jax.block_until_ready(q)
