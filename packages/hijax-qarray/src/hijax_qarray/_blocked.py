"""Products with a quantized operand on one device, as operations on plain arrays."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hijax.operations import Dot
from hijax_qarray import _codec
from hijax_qarray._codec import Coding

Decode = Callable[[jax.Array, jax.Array, Coding], jax.Array]

# A piece of the weight has at most 1/_PIECES of its entries, unless that is under _SMALLEST.
_PIECES = 32
_SMALLEST = 2**12
# With few rows, decoding takes most of the time, and is fastest when a piece stays in cache.
_FEW_ROWS, _CACHED = 16, 2**16


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def with_floats(
    x: jax.Array, stored: jax.Array, affine: jax.Array, coding: Coding, dot: Dot, side: int
) -> jax.Array:
    """`dot` of `x` and the quantized operand, which is on `side`."""

    def whole(x: jax.Array, stored: jax.Array, affine: jax.Array) -> jax.Array:
        # An accelerator's compiler fuses the decoding into the product.
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else dot.dtype
        return _apply(
            dot, side, x.astype(dtype), _codec.decode(stored, affine, coding).astype(dtype)
        )

    def in_pieces(x: jax.Array, stored: jax.Array, affine: jax.Array) -> jax.Array:
        wide = max(x.dtype, affine.dtype, dot.dtype, key=_width)
        storage = stored.dtype
        if jnp.issubdtype(storage, jnp.floating):
            # XLA would widen a whole float8 array before slicing it.
            stored = lax.bitcast_convert_type(stored, jnp.uint8)

        def decode(piece: jax.Array, affine: jax.Array, coding: Coding) -> jax.Array:
            return _codec.decode(piece.view(storage), affine, coding).astype(wide)

        exact = dataclasses.replace(dot, dtype=wide)
        return _loop(x.astype(wide), stored, affine, coding, exact, side, decode).astype(dot.dtype)

    return _by_platform(in_pieces, whole, x, stored, affine)


def _width(dtype: Any) -> tuple[bool, bool, int]:
    is_complex = jnp.issubdtype(dtype, jnp.complexfloating)
    return is_complex, jnp.issubdtype(dtype, jnp.inexact), jnp.dtype(dtype).itemsize


def fits_int32(codings: tuple[Coding, Coding], dot: Dot) -> bool:
    """Whether the scales factor out of the sum, and a sum of the codes' products cannot overflow."""
    terms = math.prod(codings[0].shape[axis] for axis in dot.contracting[0])
    return terms * 128**2 < 2**31 and all(
        coding.format == "int8" and coding.symmetric and all(coding.blocks[a] is None for a in axes)
        for coding, axes in zip(codings, dot.contracting)
    )


@functools.partial(jax.jit, static_argnums=(2, 3))
def with_integers(codes: Any, scales: Any, codings: tuple[Coding, Coding], dot: Dot) -> jax.Array:
    """`dot` of two int8 operands, summed exactly in int32 and scaled afterwards."""
    exact = dataclasses.replace(dot, dtype=jnp.int32, precision=None)
    side = int(codes[1].size >= codes[0].size)

    def in_pieces(*codes: jax.Array) -> jax.Array:
        keep: Decode = lambda stored, *_: stored
        return _loop(codes[1 - side], codes[side], scales[side], codings[side], exact, side, keep)

    total = _by_platform(in_pieces, exact, *codes)
    spread = [
        jnp.broadcast_to(
            _codec.per_element(scale, coding),
            [1 if axis in axes else size for axis, size in enumerate(coding.shape)],
        )
        for scale, coding, axes in zip(scales, codings, dot.contracting)
    ]
    wide = jnp.promote_types(scales[0].dtype, scales[1].dtype)
    outer = dataclasses.replace(dot, dtype=wide, precision=lax.Precision.HIGHEST)
    return (total.astype(wide) * outer(*spread)).astype(dot.dtype)


def _by_platform(on_cpu: Any, elsewhere: Any, *args: jax.Array) -> jax.Array:
    # Where the compiler chooses shardings, slicing a weight would make it gather the weight.
    meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(arg).sharding.mesh for arg in args)]
    if any(mesh.shape[name] > 1 for mesh in meshes for name in mesh.auto_axes):
        return elsewhere(*args)
    return lax.platform_dependent(*args, cpu=on_cpu, default=elsewhere)


def _apply(dot: Dot, side: int, x: jax.Array, weight: jax.Array) -> jax.Array:
    return dot(x, weight) if side else dot(weight, x)


def _plan(coding: Coding, rows: int) -> tuple[int, int]:
    """The axis to walk, and how many of its units make a piece."""
    size = math.prod(coding.shape)
    target = max(_SMALLEST, min(size // _PIECES, _CACHED if rows <= _FEW_ROWS else size))
    per_unit = [size // n * coding.unit(axis) for axis, n in enumerate(coding.shape)]
    limit = max(min(per_unit), size // _PIECES, target)
    axis = next(axis for axis, entries in enumerate(per_unit) if entries <= limit)
    return axis, max(1, target // per_unit[axis])


def _loop(
    x: jax.Array,
    stored: jax.Array,
    affine: jax.Array,
    coding: Coding,
    dot: Dot,
    side: int,
    decode: Decode,
) -> jax.Array:
    """Decode and multiply a piece of the weight at a time, since XLA's CPU dot fuses nothing."""
    if math.prod(coding.shape) <= _SMALLEST or not x.size:
        return _apply(dot, side, x, decode(stored, affine, coding))
    x_free, free = dot.free(1 - side, x.ndim), dot.free(side, len(coding.shape))
    axis, units = _plan(coding, math.prod(x.shape[n] for n in x_free))
    step = units * coding.unit(axis)
    shared = dict(
        zip(
            dot.contracting[side] + dot.batch[side], dot.contracting[1 - side] + dot.batch[1 - side]
        )
    )
    if axis in free:
        out_axis = len(dot.batch[side]) + side * len(x_free) + free.index(axis)
    else:
        out_axis = dot.batch[side].index(axis) if axis in dot.batch[side] else -1

    def add_piece(index: Any, total: jax.Array, size: int = step) -> jax.Array:
        weight = decode(*_codec.cut(stored, affine, coding, axis, index * units, size))
        part = (
            lax.dynamic_slice_in_dim(x, index * step, size, shared[axis]) if axis in shared else x
        )
        product = _apply(dot, side, part, weight)
        if out_axis < 0:
            return total + product
        return lax.dynamic_update_slice_in_dim(total, product, index * step, out_axis)

    # Zeros like the result have its varying axes, which a loop's carry must keep.
    total = jnp.zeros_like(_apply(dot, side, x, decode(stored, affine, coding)))
    count, rest = divmod(coding.shape[axis], step)
    if count:
        total = lax.fori_loop(0, count, add_piece, total)
    return add_piece(count, total, rest) if rest else total
