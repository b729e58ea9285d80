"""Giving each group an axis of its own, for work that goes back and forth between groups and entries.

A group's number then reaches its entries by a plain broadcast, which XLA fuses. With groups along
an axis, that takes a reshape too, and XLA writes the result out. The scales keep their shape.
"""

import jax

from hijax_qarray._codec import packing
from hijax_qarray._codec.axes import in_groups, replaced, ungrouped
from hijax_qarray._codec.decoding import Coded, Coding


def _grouped_axes(coding: Coding) -> list[tuple[int, int]]:
    """Each axis that holds whole groups, with their size. A short last group would need padding."""
    sizes = enumerate(zip(coding.shape, coding.blocks))
    return [
        (axis, block)
        for axis, (size, block) in sizes
        if block and block > 1 and isinstance(size, int) and size % block == 0
    ]


def unfolded_array(x: jax.Array, coding: Coding) -> jax.Array:
    for axis, block in reversed(_grouped_axes(coding)):
        x = in_groups(x, axis, block)
    return x


def folded_array(x: jax.Array, coding: Coding) -> jax.Array:
    for axis, _ in _grouped_axes(coding):
        x = ungrouped(x, axis, coding.shape[axis])
    return x


def unfolded(q: Coded) -> Coded:
    """The same scales, and unpacked codes with an axis for the entries of each group."""
    codes, blocks = unfolded_array(q.codes(), q.coding), q.coding.blocks
    for axis, _ in reversed(_grouped_axes(q.coding)):
        blocks = replaced(blocks, axis, 1, None)
    coding = q.coding._replace(shape=codes.shape, blocks=blocks, packed_axis=None, inputs=None)
    return Coded(codes, q.affine, coding)


def folded(q: Coded, coding: Coding) -> Coded:
    """Undo `unfolded`, for an array that had this coding."""
    codes = folded_array(q.stored, coding)
    if coding.packed_axis is not None:
        codes = packing.pack(codes, coding.packed_axis, coding.grid.bits)
    return Coded(codes, q.affine, coding)
