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

# A weight of up to _SMALLEST entries is decoded whole, and a larger one in this many pieces. With
# many rows the pieces are fewer, since each one adds to the whole result.
_SMALLEST, _LARGEST = 2**12, 2**17
_PIECES, _PIECES_FOR_MANY_ROWS, _MANY_ROWS = 32, 16, 64


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def with_floats(
    x: jax.Array,
    stored: jax.Array,
    affine: jax.Array,
    coding: Coding,
    q_dtype: Any,
    dot: Dot,
    side: int,
) -> jax.Array:
    """`dot` of `x` and the quantized operand, which is on `side` and has the dtype `q_dtype`."""

    def whole(x: jax.Array, stored: jax.Array, affine: jax.Array) -> jax.Array:
        # An accelerator's compiler fuses the decoding into the product.
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else dot.dtype
        # JAX does not promote 8-bit floats.
        dtype = jnp.promote_types(dtype, q_dtype) if jnp.dtype(dtype).itemsize > 1 else q_dtype
        if dtype == jnp.float16:
            weight = _codec.in_dtype(_codec.unpacked(stored, coding), affine, coding, dtype)
        else:
            weight = _codec.decode(stored, affine, coding).astype(dtype)
        wide = dataclasses.replace(dot, dtype=max(dot.dtype, dtype, key=_width))
        return _apply(wide, side, x.astype(dtype), weight).astype(dot.dtype)

    def in_pieces(x: jax.Array, stored: jax.Array, affine: jax.Array) -> jax.Array:
        wide = max(x.dtype, affine.dtype, dot.dtype, key=_width)
        last = len(coding.shape) - 1
        in_halves = coding.packed_axis == last and (coding.blocks[last] or 2) % 2 == 0
        exact, loop = dataclasses.replace(dot, dtype=wide), _by_nibbles if in_halves else _loop

        def decode(stored: jax.Array, affine: jax.Array, coding: Coding) -> jax.Array:
            return _codec.decode(stored, affine, coding, on_cpu=True).astype(wide)

        return loop(x.astype(wide), stored, affine, coding, exact, side, decode).astype(dot.dtype)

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
    share = size // (_PIECES if rows < _MANY_ROWS else _PIECES_FOR_MANY_ROWS)
    target = min(max(share, _SMALLEST), _LARGEST if rows < _MANY_ROWS else 8 * _LARGEST)
    per_unit = [size // n * coding.unit(axis) for axis, n in enumerate(coding.shape)]
    limit = max(min(per_unit), target)
    axis = next(axis for axis, entries in enumerate(per_unit) if entries <= limit)
    return axis, max(1, target // per_unit[axis])


def _follow(
    dot: Dot, side: int, x_ndim: int, ndim: int, axis: int
) -> tuple[int | None, int | None]:
    """Which axis of `x`, and which of the result, an axis of the weight is. One may be None."""
    if axis in dot.contracting[side]:
        return dot.contracting[1 - side][dot.contracting[side].index(axis)], None
    if axis in dot.batch[side]:
        return dot.batch[1 - side][dot.batch[side].index(axis)], dot.batch[side].index(axis)
    before = len(dot.batch[side]) + side * len(dot.free(1 - side, x_ndim))
    return None, before + dot.free(side, ndim).index(axis)


def _by_nibbles(
    x: jax.Array,
    stored: jax.Array,
    affine: jax.Array,
    coding: Coding,
    dot: Dot,
    side: int,
    decode: Decode,
) -> jax.Array:
    """Even and odd entries of the last axis as two weights, since XLA interleaves them slowly."""
    size, block = coding.shape[-1], coding.blocks[-1]
    half = Coding(
        coding.format,
        stored.shape,
        (*coding.blocks[:-1], block and block // 2),
        None,
        coding.symmetric,
    )
    x_axis, out_axis = _follow(dot, side, x.ndim, stored.ndim, stored.ndim - 1)
    parts = []
    for n in (0, 1):
        own = (
            x
            if x_axis is None
            else lax.index_in_dim(_codec.in_groups(x, x_axis, 2), n, x_axis + 1, False)
        )

        def nibble(piece: jax.Array, affine: jax.Array, coding: Coding, n: int = n) -> jax.Array:
            return decode((piece >> 4 * n) & 15, affine, coding)

        parts.append(_loop(own, stored, affine, half, dot, side, nibble))
    if out_axis is None:
        return parts[0] + parts[1]
    return _codec.ungrouped(jnp.stack(parts, out_axis + 1), out_axis, size)


def _loop(
    x: jax.Array,
    stored: jax.Array,
    affine: jax.Array,
    coding: Coding,
    dot: Dot,
    side: int,
    decode: Decode,
) -> jax.Array:
    """The product, with the weight on the side where XLA's CPU dot need not transpose it."""
    ndim = len(coding.shape)
    if math.prod(coding.shape) <= _SMALLEST or not x.size:
        return _apply(dot, side, x, decode(stored, affine, coding))
    if side == int(ndim - 1 not in dot.contracting[side]):
        return _by_pieces(x, stored, affine, coding, dot, side, decode)
    swapped = dataclasses.replace(dot, contracting=dot.contracting[::-1], batch=dot.batch[::-1])
    result = _by_pieces(x, stored, affine, coding, swapped, 1 - side, decode)
    batch, first = len(dot.batch[0]), len(dot.free(1, ndim if side else x.ndim))
    axes = range(result.ndim)
    return lax.transpose(
        result, (*axes[:batch], *axes[batch + first :], *axes[batch : batch + first])
    )


def _by_pieces(
    x: jax.Array,
    stored: jax.Array,
    affine: jax.Array,
    coding: Coding,
    dot: Dot,
    side: int,
    decode: Decode,
) -> jax.Array:
    """Decode and multiply a piece of the weight at a time, since XLA's CPU dot fuses nothing."""
    axis, units = _plan(coding, math.prod(x.shape[n] for n in dot.free(1 - side, x.ndim)))
    step = units * coding.unit(axis)
    x_axis, out_axis = _follow(dot, side, x.ndim, len(coding.shape), axis)

    def add_piece(index: Any, total: jax.Array, size: int = step) -> jax.Array:
        weight = decode(*_codec.cut(stored, affine, coding, axis, index * units, size))
        part = x if x_axis is None else lax.dynamic_slice_in_dim(x, index * step, size, x_axis)
        product = _apply(dot, side, part, weight)
        if out_axis is None:
            return total + product
        return lax.dynamic_update_slice_in_dim(total, product, index * step, out_axis)

    # Zeros that depended on nothing would be allocated for every layer at the program's start. A
    # loop's carry must also keep its varying axes, which `zeros_like` gives.
    x, zero = lax.optimization_barrier((x, jnp.zeros_like(x, dot.dtype, shape=())))
    total = jnp.zeros_like(_apply(dot, side, x, decode(stored, affine, coding))) + zero
    count, rest = divmod(coding.shape[axis], step)
    if count:
        total = lax.fori_loop(0, count, add_piece, total)
    return add_piece(count, total, rest) if rest else total
