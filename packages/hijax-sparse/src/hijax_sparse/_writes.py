"""`.at[]`. Each place that is written gets a slot, unless the write can only clear or scale it."""

from types import NotImplementedType

import jax.numpy as jnp
from jax import Array, lax

import hijax
from hijax import operations as ops
from hijax_sparse import _search
from hijax_sparse._entries import Entries, each_matrix, joined, kept
from hijax_sparse._joins import Operand, are_blocks, placed, stored
from hijax_sparse._type import SparseMatrix, entries_of, is_sparse, matrix_of, slots_of


@hijax.overload(SparseMatrix, ops.UpdateSlice)
def update_slice(
    op: ops.UpdateSlice, a: Operand, block: Operand, *starts: Array
) -> SparseMatrix | NotImplementedType:
    if not is_sparse(a) or not are_blocks(a, block) or a.shape[:-2] != block.shape[:-2]:
        return NotImplemented
    height, width = block.shape[-2:]
    top = jnp.clip(jnp.asarray(starts[-2], int), 0, a.m - height).astype(jnp.int32)
    left = jnp.clip(jnp.asarray(starts[-1], int), 0, a.n - width).astype(jnp.int32)
    _, rows, cols = old = entries_of(a)
    is_covered = (rows >= top) & (rows < top + height) & (cols >= left) & (cols < left + width)
    entries = joined(kept(~is_covered, old, a.m, a.n), placed(block, top, left, a.m, a.n))
    return matrix_of(entries, a.m, a.n)


@hijax.overload(SparseMatrix, ops.Scatter)
def scatter(
    op: ops.Scatter, a: Operand, updates: Operand, *indices: Array
) -> SparseMatrix | NotImplementedType:
    if not is_sparse(a) or not are_blocks(a, updates) or min(op.axes) < a.ndim - 2:
        return NotImplemented
    if is_sparse(updates) and (a.ndim > 2 or op.combine not in ("set", "add", "subtract")):
        return NotImplemented
    # An index that is too large for int32 must still be out of range afterwards.
    narrow = {
        axis - a.ndim: jnp.where(i.astype(int) < a.shape[axis], i.astype(jnp.int32), a.shape[axis])
        for axis, i in zip(op.axes, indices)
    }
    if not is_sparse(updates):
        updates = jnp.moveaxis(updates, 0, a.ndim - 2)
    if len(narrow) == 2:
        rows, cols = (jnp.broadcast_to(narrow[axis], updates.shape) for axis in (-2, -1))
        return _write(op.combine, a, Entries(updates, rows, cols))
    if -2 in narrow:
        return _write_rows(op.combine, a, updates, narrow[-2])
    flipped = SparseMatrix(a.values, a.cols, a.rows, a.n, a.m)
    result = _write_rows(op.combine, flipped, updates, narrow[-1])
    return SparseMatrix(result.values, result.cols, result.rows, a.m, a.n)


def _write_rows(combine: str, a: SparseMatrix, updates: Operand, indices: Array) -> SparseMatrix:
    """Row `k` of `updates` goes to row `indices[k]`."""
    values, numbers, cols = stored(updates)
    new = Entries(values, indices.at[numbers].get(mode="fill", fill_value=a.m), cols)
    if combine != "set":
        return _write(combine, a, new)
    # Of several updates to one row the last counts, and what the row held goes.
    order = jnp.arange(len(indices), dtype=jnp.int32)
    last = jnp.full(a.m + 1, -1, jnp.int32).at[indices].max(order)
    old = entries_of(a)
    old = kept(last[old.rows] < 0, old, a.m, a.n)
    new = kept((new.rows < a.m) & (last[new.rows] == numbers), new, a.m, a.n)
    return matrix_of(joined(old, new), a.m, a.n)


def _write(combine: str, a: SparseMatrix, updates: Entries) -> SparseMatrix:
    """Single entries, of which several may have one place."""
    new, rows, cols = kept((updates.rows < a.m) & (updates.cols < a.n), updates, a.m, a.n)
    old = entries_of(a)
    slots = slots_of(SparseMatrix(*old, a.m, a.n), rows, cols)
    if combine != "multiply" and rows.size:
        # The updates of a place that is not stored yet all go to the slot of one of them.
        count, is_absent = rows.shape[-1], (slots == a.capacity) & (rows < a.m)
        first = each_matrix(_search.first_of_each, rows)(rows, cols)
        is_first = first == lax.broadcasted_iota(jnp.int32, rows.shape, rows.ndim - 1)
        room = kept(is_absent & is_first, Entries(jnp.zeros_like(new), rows, cols), a.m, a.n)
        old = joined(old, room)
        slots = jnp.where(is_absent, a.capacity + first, slots)
        slots = jnp.where(rows < a.m, slots, a.capacity + count)
    if not old.rows.size:
        return a

    def one(values: Array, slots: Array, new: Array) -> Array:
        return getattr(values.at[slots], combine)(new, mode="drop")

    values = each_matrix(one, rows)(old.values, slots, new)
    return matrix_of(Entries(values, old.rows, old.cols), a.m, a.n)
