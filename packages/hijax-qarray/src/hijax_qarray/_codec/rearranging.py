"""Cutting, joining and reshaping quantized arrays. Every entry keeps its code and its scale."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from hijax_qarray._codec import packing
from hijax_qarray._codec import pieces as _pieces
from hijax_qarray._codec.axes import replaced
from hijax_qarray._codec.decoding import Coded, Coding, Part

# Groups may be divided until this few entries share a scale. Beyond, it is a dense array in disguise.
_FEWEST_SHARING = 8


class Unfit(Exception):
    """The groups do not allow this, so the result is no quantized array."""


def _loose(q: Coded) -> Coded:
    return Coded(q.codes(), q.affine, q.coding._replace(packed_axis=None))


def _packed(q: Coded, axis: int | None) -> Coded:
    if axis == q.coding.packed_axis or axis is None:
        return q
    stored = packing.pack(q.codes(), axis, q.coding.grid.bits)
    return Coded(stored, q.affine, q.coding._replace(packed_axis=axis))


def _with_parts(q: Coded, parts: Sequence[Part]) -> Coded:
    return dataclasses.replace(q, affine=(parts[0], parts[1]) if len(parts) > 1 else parts[0])


def _with_free_groups(q: Coded) -> Coded:
    """The same array, with scales in plain arrays and a format that allows any groups."""
    is_bound = q.coding.definition.scales or any(isinstance(x, Coded) for x in q.affine_parts)
    return q.with_plain_scales() if is_bound else q


def _check_sharing(old: Coding, new: Coding) -> None:
    before, after = (math.prod(b or n for n, b in zip(old.shape, c.blocks)) for c in (old, new))
    if after < min(before, _FEWEST_SHARING):
        raise Unfit


def _regrouped(q: Coded, axis: int, block: int) -> Coded:
    """Divide the groups along `axis` into ones of `block`, by repeating their scales."""
    if (old := q.coding.blocks[axis]) == block:
        return q
    q = _with_free_groups(q)
    coding = q.coding._replace(blocks=replaced(q.coding.blocks, axis, block))
    _check_sharing(q.coding, coding)
    own = coding.scale_axes.index(axis)
    count = coding.scale_shape[own]

    def repeated(x: Part) -> Part:
        assert not isinstance(x, Coded)
        x = x if old else jnp.expand_dims(x, own)
        times = old // block if old and x.shape[own] > 1 else count
        return lax.slice_in_dim(jnp.repeat(x, times, own), 0, count, axis=own)

    return Coded(q.stored, q.map_parts(repeated), coding)


def sliced(q: Coded, axis: int, start: int, size: int) -> Coded:
    """`size` entries along `axis`, from any `start`."""
    offset, block = start % q.coding.unit(axis), q.coding.blocks[axis]
    q = _pieces.cut(q, axis, start - offset, size + offset)
    if not offset:
        return q
    q = _regrouped(q, axis, math.gcd(block, offset)) if block else q
    loose = _loose(q) if axis == q.coding.packed_axis else q
    return _packed(_pieces.cut(loose, axis, offset, size), q.coding.packed_axis)


def taken(q: Coded, indices: jax.Array, axis: int) -> Coded:
    """The entries at `indices` along `axis`."""
    if q.coding.blocks[axis] not in (1, None):
        q = _with_free_groups(q)
    result = _pieces.take(q, indices, axis)
    _check_sharing(q.coding, result.coding)
    return _packed_like(result, q)


def _packed_like(new: Coded, old: Coded) -> Coded:
    parts = [
        _packed_like(x, was) if isinstance(x, Coded) and isinstance(was, Coded) else x
        for x, was in zip(new.affine_parts, old.affine_parts)
    ]
    return _packed(_with_parts(new, parts), old.coding.packed_axis)


def concatenated(pieces: Sequence[Coded], axis: int) -> Coded:
    """Arrays that are coded alike, end to end. Groups along `axis` are divided to fit the seams."""
    pieces = [q for q in pieces if q.coding.shape[axis]] or pieces[:1]
    if len(pieces) == 1:
        return pieces[0]
    sizes, blocks = zip(*((q.coding.shape[axis], q.coding.blocks[axis]) for q in pieces))
    block = math.gcd(*sizes[:-1], *(b for n, b in zip(sizes, blocks) if b and b < n))
    block = blocks[0] if blocks[0] and block % blocks[0] == 0 else block
    pieces = [_regrouped(q.with_plain_scales() if q.is_flat else q, axis, block) for q in pieces]
    try:
        return _joined(pieces, axis)
    except Unfit:
        return _joined([q.with_plain_scales() for q in pieces], axis)


def _joined(pieces: Sequence[Coded], axis: int) -> Coded:
    first, sizes = pieces[0], [q.coding.shape[axis] for q in pieces]
    kind = lambda q: q.coding.resized(axis, 0)._replace(
        packed_axis=None, round_writes=False, inputs=None
    )
    if len({(kind(q), len(q.affine_parts)) for q in pieces}) > 1:
        raise Unfit
    own = first.coding.scale_axes.index(axis)
    parts = [_joined_parts(same, own) for same in zip(*(q.affine_parts for q in pieces))]
    packed, count = first.coding.packed_axis, packing.codes_per_pack(first.coding.grid.bits)
    if axis == packed and any(size % count for size in sizes[:-1]):
        pieces = list(map(_loose, pieces))
    else:
        pieces = [_packed(q, packed) for q in pieces]
    coding = pieces[0].coding.resized(axis, sum(sizes))
    coding = coding._replace(round_writes=any(q.coding.round_writes for q in pieces))
    whole = Coded(lax.concatenate([q.stored for q in pieces], axis), first.affine, coding)
    return _packed(_with_parts(whole, parts), packed)


def _joined_parts(parts: Sequence[Part], axis: int) -> Part:
    coded = [x for x in parts if isinstance(x, Coded)]
    arrays = [x for x in parts if not isinstance(x, Coded)]
    if not arrays:
        return concatenated(coded, axis)
    if coded or len({x.dtype for x in arrays}) > 1:
        raise Unfit
    return lax.concatenate(arrays, axis)


def updated(q: Coded, block: Coded, starts: Sequence[jax.Array]) -> Coded:
    """`q` with a block that is coded alike written in. It starts and ends on whole units."""
    coding, bits = q.coding, q.coding.grid.bits
    groups = [start // size for start, size in zip(starts, coding.blocks) if size]

    def part(old: Part, new: Part) -> Part:
        if isinstance(old, Coded) and isinstance(new, Coded):
            stack = len(old.coding.shape) - 1
            return updated(old, new, [*groups[:stack], groups[0] * 0] if q.is_flat else groups)
        assert not isinstance(old, Coded) and not isinstance(new, Coded)
        corner = [*groups, *[starts[0] * 0] * (old.ndim - len(groups))]
        return lax.dynamic_update_slice(old, new, corner, allow_negative_indices=False)

    corner = list(starts)
    if (axis := coding.packed_axis) is not None:
        corner[axis] = starts[axis] // packing.codes_per_pack(bits) * packing.bytes_per_pack(bits)
    stored = lax.dynamic_update_slice(q.stored, block.stored, corner, allow_negative_indices=False)
    return _with_parts(
        Coded(stored, q.affine, coding), list(map(part, q.affine_parts, block.affine_parts))
    )


def reshaped(q: Coded, shape: tuple[int, ...]) -> Coded:
    """The same entries in row-major order. Each run of axes is merged into one, and split again."""
    if not shape or 0 in shape:
        raise Unfit
    old, source, runs = q.coding, q, matching_runs(q.coding.shape, shape)
    first = min(old.inputs or (0,))
    if first and old.shape[first:] != shape[first:]:
        q = dataclasses.replace(q, coding=old._replace(inputs=None))
    q, merged = q.with_plain_scales() if q.is_flat else q, []
    for axes, _ in runs:
        q, block = _as_one_axis(q, axes)
        merged.append(block)
    q = _with_scales_for(q, tuple(math.prod(sizes) for _, sizes in runs), tuple(merged))
    blocks: list[int | None] = []
    for axis, (_, sizes) in enumerate(runs):
        block, own = _split_block(merged[axis], sizes)
        q = _regrouped(q, axis, block) if block else q
        blocks += own
    q = _with_scales_for(q, shape, tuple(blocks))
    if (packed := old.packed_axis) is None:
        return dataclasses.replace(q, stored=q.stored.reshape(shape))
    count = packing.codes_per_pack(old.grid.bits)
    for axis, size in enumerate(shape):
        is_whole = size == old.shape[packed] or size % count == old.shape[packed] % count == 0
        if is_whole and math.prod(shape[axis + 1 :]) == math.prod(old.shape[packed + 1 :]):
            stored = q.stored.reshape(replaced(shape, axis, -1))
            return Coded(stored, q.affine, q.coding._replace(packed_axis=axis))
    loose = Coded(source.codes().reshape(shape), q.affine, q.coding._replace(packed_axis=None))
    return _packed(loose, max((n for n, b in enumerate(blocks) if b != 1), default=len(shape) - 1))


def matching_runs(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old axes that hold the same entries as new ones, and those ones' sizes."""
    before, after = (list(itertools.accumulate(s, lambda a, b: a * b)) for s in (old, new))
    ends = [0, *(sorted(set(before) & set(after) - {1}) or [1])]
    return [
        (
            [axis for axis, total in enumerate(before) if low < total <= high],
            [size for size, total in zip(new, after) if low < total <= high],
        )
        for low, high in itertools.pairwise(ends)
    ]


def _as_one_axis(q: Coded, axes: Sequence[int]) -> tuple[Coded, int | None]:
    """Regroup so that along `axes` a group is consecutive in row-major order, and give its length."""
    shape, blocks = q.coding.shape, q.coding.blocks
    outer, inner = [axis for axis in axes if shape[axis] > 1], 1
    if len(outer) < 2:
        return q, blocks[outer[0]] if outer else 1
    while outer and (blocks[outer[-1]] or math.inf) >= shape[outer[-1]]:
        inner *= shape[outer.pop()]
    if not outer:
        return q, None
    last = outer.pop()
    block = blocks[last] or shape[last]
    block = math.gcd(block, shape[last]) if outer else block
    for axis in outer:
        q = _regrouped(q, axis, 1)
    return _regrouped(q, last, block), inner * block


def _split_block(block: int | None, sizes: Sequence[int]) -> tuple[int | None, list[int | None]]:
    """The longest part of a group that is a block of axes of these sizes, and that block."""
    if block is None:
        return None, [None if size > 1 else 1 for size in sizes]
    blocks: list[int | None] = [1] * len(sizes)
    rest, length = block, 1
    for axis, size in reversed(list(enumerate(sizes))):
        if size == 1:
            continue
        if math.prod(sizes[:axis]) == 1:
            blocks[axis] = rest
        elif rest <= size or rest % size:
            blocks[axis] = math.gcd(rest, size)
        else:
            blocks[axis], rest, length = None, rest // size, length * size
            continue
        return length * (blocks[axis] or 1), blocks
    return block, blocks


def _with_scales_for(q: Coded, shape: tuple[int, ...], blocks: tuple[int | None, ...]) -> Coded:
    """Reshape the scales, whose order stays, to suit this shape. The codes are left as they are."""
    if (size := q.coding.definition.group_size) and [b for b in blocks if b != 1] != [size]:
        q = q.with_plain_scales()
    coding, rank = q.coding._replace(shape=shape, blocks=blocks), len(q.coding.scale_shape)

    def part(x: Part) -> Part:
        if isinstance(x, Coded):
            return reshaped(x, coding.scale_shape)
        return x.reshape((*coding.scale_shape, *x.shape[rank:]))

    try:
        return Coded(q.stored, q.map_parts(part), coding)
    except Unfit:
        return _with_scales_for(q.with_plain_scales(), shape, blocks)
