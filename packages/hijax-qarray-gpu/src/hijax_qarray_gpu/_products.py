"""Arranging the small operand for the kernel, and its partial results for the caller.

XLA fuses both into the operations before and after the product.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hijax_qarray_gpu import _kernel
from hijax_qarray_gpu._kernel import Visits
from hijax_qarray_gpu._tiling import Tiling
from hijax_qarray_gpu._weights import Codes


@functools.partial(jax.jit, static_argnames="t")
def in_runs(x: jax.Array, codes: Codes, matrices: jax.Array | None, t: Tiling) -> jax.Array:
    """The rows of `x` in equal runs, each times one of `matrices`, or else of the whole stack."""
    count = math.prod(t.matrices.stack) if matrices is None else len(matrices)
    runs = _padded(x.reshape(count, -1, x.shape[1]), 1, t.rows)
    each = runs.shape[1] // t.rows
    out = _visit(runs, codes, Visits(None, matrices, count * each, each), t)
    return out.reshape(count, -1, out.shape[-1])[:, : len(x) // count].reshape(len(x), -1)


def most_visits(rows: int, tile: int, experts: int) -> int:
    """The most pairs of an expert and a tile that holds some of its rows."""
    return min(-(-rows // tile) + experts - 1, rows)


@functools.partial(jax.jit, static_argnames="t")
def ragged(x: jax.Array, codes: Codes, sizes: jax.Array, t: Tiling) -> jax.Array:
    """Each expert's run of rows times its matrix. Rows past the last run give zeros."""
    ends = jnp.cumsum(jnp.maximum(sizes.astype(jnp.int32), 0), dtype=jnp.int32)
    row = jnp.arange(len(x), dtype=jnp.int32)
    expert = jnp.sum(ends[None] <= row[:, None], 1, dtype=jnp.int32)
    is_used = expert < len(sizes)
    # A visit begins at each row that starts a tile or a run.
    begins = is_used & ((row % t.rows == 0) | (expert != jnp.roll(expert, 1)))
    visit = jnp.sum(begins[None] & (row[None] <= row[:, None]), 1, dtype=jnp.int32) - 1
    number = jnp.arange(most_visits(len(x), t.rows, len(sizes)), dtype=jnp.int32)
    is_first = begins[None] & (visit[None] == number[:, None])
    of_first = lambda values: jnp.max(jnp.where(is_first, values[None], -1), 1)
    visits = Visits(of_first(row // t.rows), of_first(expert), len(number))
    out = _visit(_padded(x, 0, t.rows), codes, visits, t)
    return jnp.where(is_used[:, None], out[visit, row % t.rows], 0)


def _padded(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    return jnp.pad(x, [(0, -size % multiple * (n == axis)) for n, size in enumerate(x.shape)])


def _visit(x: jax.Array, codes: Codes, visits: Visits, t: Tiling) -> jax.Array:
    """The products, as `[visit, row, output]`."""
    arguments = _arranged(x, t), codes, visits
    leaves = jax.tree.leaves(arguments)
    out = _kernel.run(*arguments, t)
    # Inside `shard_map`, a kernel's result does not say along which axes it varies.
    varying = frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))
    if missing := varying - jax.typeof(out).manual_axis_type.varying:
        out = lax.pcast(out, tuple(sorted(missing, key=str)), to="varying")
    # Unlike a reduction, a chain of additions fuses with the transpose.
    out = sum((out[:, split] for split in range(1, t.splits)), out[:, 0])
    whole = (t.tiles - 1) * t.outputs
    if overlap := -t.cells[0] % t.outputs:
        out = jnp.concatenate([out[:, :, :whole], out[:, :, whole + overlap :]], 2)
    return out.transpose(0, 3, 2, 1).reshape(visits.count, t.rows, -1)


def _arranged(x: jax.Array, t: Tiling) -> jax.Array:
    """For each tile, each part of each lane's rows, with the columns of each step."""
    x = x.reshape(-1, t.rows, t.cells[1], t.lanes[1]).transpose(0, 3, 1, 2)
    whole, rest = divmod(t.cells[1], t.terms)
    if rest:
        zeros = jnp.zeros_like(x[..., : t.terms - rest])
        x = jnp.concatenate([x[..., : whole * t.terms], zeros, x[..., -rest:]], -1)
    x = _padded(x, 3, t.splits * t.steps * t.terms)
    parts = [x]
    if t.x_parts > 1:
        # XLA may skip a rounding that a cast asks for, so the low bits are masked off.
        x = x.astype(jnp.float32)
        high = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0xFFFF0000)
        high = lax.bitcast_convert_type(high, jnp.float32)
        parts = [high, jnp.where(jnp.isinf(x), 0, x - high)]
    x = jnp.stack(parts, 1).astype(t.dtype)
    return _padded(x.reshape(len(x), -1, x.shape[-1]), 1, t.x_height).reshape(-1, x.shape[-1])
