"""Parts of a quantized array, without decoding the rest."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

import hijax
from hijax_qarray._codec import packing
from hijax_qarray._codec.axes import replaced
from hijax_qarray._codec.decoding import Coded, Part


def unit(q: Coded, axis: int) -> int:
    """A cut on a multiple of this splits no group and no pack, of the codes or of their scales."""
    coding, block = q.coding, q.coding.blocks[axis]
    if block is None or q.is_flat:
        return coding.unit(axis)
    own = coding.scale_axes.index(axis)
    inner = [block * unit(part, own) for part in q.affine_parts if isinstance(part, Coded)]
    return math.lcm(coding.unit(axis), *inner)


def pieces(q: Coded, entries: int) -> tuple[int, int]:
    """An axis, and a step along it that cuts `q` into pieces of about this many entries."""
    size = math.prod(q.coding.shape)
    per_unit = [size // n * unit(q, axis) for axis, n in enumerate(q.coding.shape)]
    limit = max(min(per_unit), entries)
    axis = next(axis for axis, own in enumerate(per_unit) if own <= limit)
    return axis, max(1, entries // per_unit[axis]) * unit(q, axis)


def fold(
    add: Callable[[int | jax.Array, int, jax.Array], jax.Array],
    size: int,
    step: int,
    total: jax.Array,
) -> jax.Array:
    """Call `add(start, length, total)` on each piece of an axis of `size`, in a loop."""
    count, rest = divmod(size, step)
    if count:
        total = lax.fori_loop(0, count, lambda n, total: add(n * step, step, total), total)
    return add(count * step, rest, total) if rest else total


def by_platform(
    on_cpu: Callable[..., jax.Array],
    elsewhere: Callable[..., jax.Array],
    *args: jax.Array | Coded,
    **accelerators: Callable[..., jax.Array],
) -> jax.Array:
    """Work in pieces on a CPU, and all at once elsewhere, or as given for a platform by name."""
    shapes = [x.coding.shape for x in args if isinstance(x, Coded)]
    if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        return hijax.decode_late(elsewhere, *args)
    at_once = functools.partial(lax.platform_dependent, default=elsewhere, **accelerators)
    locally = functools.partial(at_once, cpu=on_cpu)
    return hijax.decode_late(at_once if accelerators else elsewhere, *args, locally=locally)


def _slice(x: jax.Array, axis: int, start: int | jax.Array, size: int) -> jax.Array:
    if isinstance(start, int):
        return lax.slice_in_dim(x, start, start + size, axis=axis)
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def cut(q: Coded, axis: int, start: int | jax.Array, size: int) -> Coded:
    """`size` entries along `axis`, from `start`, which is a multiple of `q.coding.unit(axis)`.

    A traced `start` must be a multiple of `unit(q, axis)`. A fixed one that is not, and so splits
    a group of quantized scales, gives a result with plain scales.
    """
    if q.is_flat or (isinstance(start, int) and start % unit(q, axis)):
        q = q.with_plain_scales()
    coding, block, affine = q.coding, q.coding.blocks[axis], q.affine
    if block is not None:
        where = coding.scale_axes.index(axis), start // block, -(-size // block)
        affine = q.map_parts(
            lambda x: cut(x, *where) if isinstance(x, Coded) else _slice(x, *where)
        )
    first, count, bits = start, size, coding.grid.bits
    if axis == coding.packed_axis:
        first = start // packing.codes_per_pack(bits) * packing.bytes_per_pack(bits)
        count = packing.packed_size(size, bits)
    return Coded(_slice(q.stored, axis, first, count), affine, coding.resized(axis, size))


def take(q: Coded, indices: jax.Array, axis: int) -> Coded:
    """The entries at `indices` along `axis`, ready to decode. Codes taken from packs stay loose."""
    if q.is_flat:
        q = q.with_plain_scales()
    coding, block, affine = q.coding.resized(axis, indices.size), q.coding.blocks[axis], q.affine
    if block is not None:
        own, groups = coding.scale_axes.index(axis), indices.astype(jnp.int32) // block

        def taken(x: Part) -> Part:
            if isinstance(x, Coded):
                return take(x, groups, own)
            return jnp.take(x, groups, axis=own, mode="clip")

        affine = q.map_parts(taken)
        coding = coding._replace(blocks=replaced(coding.blocks, axis, 1))
    if axis != coding.packed_axis:
        return Coded(jnp.take(q.stored, indices, axis=axis, mode="clip"), affine, coding)
    codes = packing.take(q.stored, indices, axis, coding.grid.bits)
    return Coded(codes, affine, coding._replace(packed_axis=None))
