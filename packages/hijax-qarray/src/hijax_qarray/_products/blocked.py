"""Products on one device that decode the weight: a piece at a time on a CPU, and else whole."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hijax.operations import Dot
from hijax_qarray._codec import packing, pieces
from hijax_qarray._codec.axes import at_most, in_groups, replaced, ungrouped
from hijax_qarray._codec.decoding import Coded, Coding, common_dtype, per_element
from hijax_qarray._products import accelerated, activations
from hijax_qarray._products.chips import Chip
from hijax_qarray._products.forms import SMALLEST

Decode = Callable[[Coded], jax.Array]
Multiply = Callable[[jax.Array, Coded, Dot, int], jax.Array]

# A weight of up to SMALLEST entries is decoded whole, and a larger one in this many pieces. With
# many rows the pieces are fewer, since each one adds to the whole result.
_LARGEST = 2**17
_PIECES, _PIECES_FOR_MANY_ROWS, _MANY_ROWS = 32, 16, 64
_PIECES_OF_BOTH = 8

# The least magnitude that rounds to infinity.
_FLOAT16_OVERFLOWS = 65520


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def with_floats(x: jax.Array, q: Coded, dot: Dot, side: int, chips: tuple[Chip, ...]) -> jax.Array:
    """`dot` of `x` and the quantized operand, which is on `side`."""
    coding = q.coding

    def decode(q: Coded, by_lookup: bool) -> jax.Array:
        values = q.wide(by_lookup)
        if coding.dtype != jnp.float16:
            return values
        return jnp.where(
            jnp.abs(values) < _FLOAT16_OVERFLOWS, values, q.saturated(values * jnp.inf)
        )

    def as_multiplied(x: jax.Array) -> jax.Array:
        return activations.rounded(x, activations.axes_of(dot, side)) if coding.activations else x

    def whole(x: jax.Array, q: Coded) -> jax.Array:
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else dot.dtype
        # JAX does not promote 8-bit floats.
        dtype = common_dtype(dtype, coding.dtype) if dtype.itemsize > 1 else coding.dtype
        wide = dataclasses.replace(dot, dtype=max(dot.dtype, dtype, key=_width))
        return _apply(
            wide, side, as_multiplied(x).astype(dtype), decode(q, False).astype(dtype)
        ).astype(dot.dtype)

    def in_pieces(x: jax.Array, q: Coded) -> jax.Array:
        wide = max(x.dtype, coding.wide, dot.dtype, key=_width)
        last, lanes = len(coding.shape) - 1, packing.codes_per_pack(coding.grid.bits)
        by_lanes = coding.packed_axis == last and lanes * coding.grid.bits == 8
        loop = _by_lanes if by_lanes and (coding.blocks[last] or lanes) % lanes == 0 else _loop
        exact, q = dataclasses.replace(dot, dtype=wide), q.with_plain_scales() if q.is_flat else q
        total = loop(
            as_multiplied(x).astype(wide), q, exact, side, lambda q: decode(q, True).astype(wide)
        )
        return total.astype(dot.dtype)

    fused = accelerated.branches(x, q, dot, side, chips)
    return pieces.by_platform(in_pieces, whole, x, q, **fused)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def with_decoded(
    x: Coded, q: Coded, dot: Dot, side: int, chips: tuple[Chip, ...], multiply: Multiply
) -> jax.Array:
    """A product with an `x` that is quantized too. `multiply` gets a decoded piece of it at a time."""

    def whole(x: Coded, q: Coded, dot: Dot = dot) -> jax.Array:
        return multiply(x.dense(), q, dot, side)

    def in_pieces(*operands: Coded) -> jax.Array:
        x, q = (own.with_plain_scales() if own.is_flat else own for own in operands)
        shape, wide = x.coding.shape, max(x.coding.wide, q.coding.wide, dot.dtype, key=_width)
        exact, axes = dataclasses.replace(dot, dtype=wide), range(len(shape))
        places = [_follow(dot, 1 - side, len(q.coding.shape), len(shape), n) for n in axes]
        units = [
            math.lcm(pieces.unit(x, n), 1 if theirs is None else pieces.unit(q, theirs))
            for n, (theirs, _) in enumerate(places)
        ]
        counts = [-(-size // unit) for size, unit in zip(shape, units)]
        # Along an axis that q lacks, every piece would decode the whole of q again.
        axis = max(axes, key=lambda n: (min(counts[n], _PIECES_OF_BOTH), places[n][0] is not None))
        q_axis, out_axis = places[axis]

        def add_piece(start: int | jax.Array, size: int, total: jax.Array) -> jax.Array:
            part = q if q_axis is None else pieces.cut(q, q_axis, start, size)
            product = whole(pieces.cut(x, axis, start, size), part, exact)
            if out_axis is None:
                return total + product
            return lax.dynamic_update_slice_in_dim(total, product, start, out_axis)

        step = -(-counts[axis] // _PIECES_OF_BOTH) * units[axis]
        total = pieces.fold(add_piece, shape[axis], step, jnp.zeros_like(whole(x, q, exact)))
        return total.astype(dot.dtype)

    fused = accelerated.branches(x, q, dot, side, chips)
    if at_most(math.prod(x.coding.shape), SMALLEST):
        return pieces.by_platform(whole, whole, x, q, **fused) if fused else whole(x, q)
    return pieces.by_platform(in_pieces, whole, x, q, **fused)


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


@functools.partial(jax.jit, static_argnums=1)
def with_integers(operands: tuple[Coded, Coded], dot: Dot) -> jax.Array:
    """`dot` of two int8 operands, summed exactly in int32 and scaled afterwards."""
    exact = dataclasses.replace(dot, dtype=jnp.int32, precision=None)
    operands = operands[0].with_plain_scales(), operands[1].with_plain_scales()
    side = int(at_most(operands[0].stored.size, operands[1].stored.size))

    def in_pieces(*operands: Coded) -> jax.Array:
        return _loop(operands[1 - side].stored, operands[side], exact, side, lambda q: q.stored)

    total = pieces.by_platform(in_pieces, lambda a, b: exact(a.stored, b.stored), *operands)
    wide = max((q.coding.wide for q in operands), key=_width)
    scales = [
        jnp.broadcast_to(
            per_element(q.numbers()[0].astype(wide), q.coding),
            [1 if axis in axes else size for axis, size in enumerate(q.coding.shape)],
        )
        for q, axes in zip(operands, dot.contracting)
    ]
    outer = dataclasses.replace(dot, dtype=wide, precision=lax.Precision.HIGHEST)
    # The product of two small scales underflows long before the result does. A power of two that
    # lifts each of them, and comes off again at the end, changes no other bit.
    lifts = [jnp.where(jnp.abs(scale) < 2.0**-40, 2.0**32, 1).astype(wide) for scale in scales]
    lifted = outer(*(scale * lift for scale, lift in zip(scales, lifts)))
    return (total.astype(wide) * lifted * outer(*(1 / lift for lift in lifts))).astype(dot.dtype)


def _apply(dot: Dot, side: int, x: jax.Array, weight: jax.Array) -> jax.Array:
    return dot(x, weight) if side else dot(weight, x)


def _plan(q: Coded, rows: int) -> tuple[int, int]:
    """The axis to walk, and the size of a piece along it."""
    size = math.prod(q.coding.shape)
    are_few = at_most(rows, _MANY_ROWS - 1)
    share = size // (_PIECES if are_few else _PIECES_FOR_MANY_ROWS)
    target = min(max(share, SMALLEST), _LARGEST if are_few else 8 * _LARGEST)
    return pieces.pieces(q, target)


def _follow(
    dot: Dot, side: int, x_ndim: int, ndim: int, axis: int
) -> tuple[int | None, int | None]:
    """Which axis of `x`, and which of the result, an axis of the weight is. One may be None."""
    in_x, in_result = dot.places(side, ndim, x_ndim)
    return in_x.get(axis), in_result.get(axis)


def _by_lanes(x: jax.Array, q: Coded, dot: Dot, side: int, decode: Decode) -> jax.Array:
    """Each place in the last axis's bytes as a weight, since XLA interleaves them slowly."""
    coding, bits = q.coding, q.coding.grid.bits
    lanes, block, ndim = 8 // bits, coding.blocks[-1], q.stored.ndim
    blocks = (*coding.blocks[:-1], block and block // lanes)
    bytewise = coding._replace(shape=q.stored.shape, blocks=blocks, packed_axis=None)
    x_axis, out_axis = _follow(dot, side, x.ndim, ndim, ndim - 1)
    parts = []
    for n in range(lanes):
        own = x
        if x_axis is not None:
            own = lax.index_in_dim(in_groups(x, x_axis, lanes), n, x_axis + 1, False)

        def lane(q: Coded, n: int = n) -> jax.Array:
            return decode(dataclasses.replace(q, stored=(q.stored >> bits * n) & (2**bits - 1)))

        size = len(range(n, coding.shape[-1], lanes))
        whole = Coded(q.stored, q.affine, bytewise)
        if x_axis is not None and size < q.stored.shape[-1]:
            # An unused code may stand for infinity, which a zero in `x` would turn into NaN.
            own, whole = (
                lax.slice_in_dim(own, 0, size, axis=x_axis),
                pieces.cut(whole, ndim - 1, 0, size),
            )
        parts.append(_loop(own, whole, dot, side, lane))
    if out_axis is None:
        return sum(parts[1:], parts[0])
    # If `x` has the axis too, the lanes that lack its last entry give one result fewer.
    missing = lambda part: (0, q.stored.shape[-1] - part.shape[out_axis])
    parts = [jnp.pad(p, replaced(((0, 0),) * p.ndim, out_axis, missing(p))) for p in parts]
    return ungrouped(jnp.stack(parts, out_axis + 1), out_axis, coding.shape[-1])


def _loop(x: jax.Array, q: Coded, dot: Dot, side: int, decode: Decode) -> jax.Array:
    """The product, with the weight on the side where XLA's CPU dot need not transpose it."""
    ndim = q.stored.ndim
    if math.prod(q.coding.shape) <= SMALLEST or not x.size:
        return _apply(dot, side, x, decode(q))
    if side == int(ndim - 1 not in dot.contracting[side]):
        return _by_pieces(x, q, dot, side, decode)
    swapped = dataclasses.replace(dot, contracting=dot.contracting[::-1], batch=dot.batch[::-1])
    result = _by_pieces(x, q, swapped, 1 - side, decode)
    batch, first = len(dot.batch[0]), len(dot.free(1, ndim if side else x.ndim))
    axes = range(result.ndim)
    return lax.transpose(
        result, (*axes[:batch], *axes[batch + first :], *axes[batch : batch + first])
    )


def _by_pieces(x: jax.Array, q: Coded, dot: Dot, side: int, decode: Decode) -> jax.Array:
    """Decode and multiply a piece of the weight at a time, since XLA's CPU dot fuses nothing."""
    axis, step = _plan(q, math.prod(x.shape[n] for n in dot.free(1 - side, x.ndim)))
    x_axis, out_axis = _follow(dot, side, x.ndim, q.stored.ndim, axis)

    def add_piece(start: int | jax.Array, size: int, total: jax.Array) -> jax.Array:
        weight = decode(pieces.cut(q, axis, start, size))
        part = x if x_axis is None else lax.dynamic_slice_in_dim(x, start, size, x_axis)
        product = _apply(dot, side, part, weight)
        if out_axis is None:
            return total + product
        return lax.dynamic_update_slice_in_dim(total, product, start, out_axis)

    # Zeros that depended on nothing would be allocated for every layer at the program's start. A
    # loop's carry must also keep its varying axes. The sum of no entries has those, and is linear
    # in `x`, without which JAX 0.11 cannot transpose the barrier.
    x, zero = lax.optimization_barrier((x, x[None][:0].sum(dtype=dot.dtype)))
    total = jnp.zeros_like(_apply(dot, side, x, decode(q))) + zero
    return pieces.fold(add_piece, q.coding.shape[axis], step, total)
