"""The loops of a product, arranged so that XLA compiles them well.

Entry `e` links row `sources[e]` of one array to row `targets[e]` of another. If it is padding, both
are out of range. On CPU, XLA runs a gather on every core and a scatter on one, and writes out all
of a scatter's updates first. So wide products gather where they can, and scatter in blocks.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

# Updates of up to this many numbers are written out at once, and more in blocks that stay in cache.
AT_ONCE = 1 << 22
BLOCK = 1 << 16
# From this many columns, finding each row's entries costs less than scattering them.
WIDE = 16
# How many of each row's entries one pass over the result gathers, at most.
UNROLLED = 16
# A scatter adds one term after another, so its error grows with their number. A row counts as long
# if it has this many of a sample of one entry in STRIDE, which takes about 3,000 entries.
STRIDE, LONG = 128, 24


def _read(x: Array, index: Array) -> Array:
    return x.at[index].get(mode="clip", wrap_negative_indices=False)


def _add(y: Array, values: Array, targets: Array, sources: Array, x: Array) -> Array:
    updates = values[:, None] * _read(x, sources)
    return y.at[targets].add(updates, mode="drop", wrap_negative_indices=False)


def _fits_at_once(numbers: int) -> bool:
    return jax.export.is_symbolic_dim(numbers) or numbers <= AT_ONCE


def _block(x: Array) -> int:
    return max(BLOCK // x.shape[1], 1)


def accumulate(values: Array, targets: Array, sources: Array, x: Array, size: int) -> Array:
    """The `size` rows with `y[targets[e]] += values[e] * x[sources[e]]`."""
    if 0 in (size, x.size, values.size):
        return jnp.zeros_like(x, shape=(size, x.shape[1]))
    operands = values, targets, sources, x
    is_short = jax.export.is_symbolic_dim(values.size) or values.size < STRIDE * LONG
    if is_short or not jnp.issubdtype(x.dtype, jnp.inexact):
        return _in_one_pass(size, *operands)
    if size == x.shape[1] == 1:
        return jnp.where(targets < 1, values * _read(x[:, 0], sources), 0).sum()[None, None]
    branches = (functools.partial(f, size) for f in (_in_two_passes, _in_one_pass))
    # For a constant pattern, XLA would spend seconds working out both branches while it compiles.
    targets = lax.optimization_barrier(targets)
    return lax.cond(_has_long_row(targets, size), *branches, values, targets, sources, x)


def _scrambled(count: int) -> Array:
    """Numbers that look random, so that no period of a pattern lines up with them."""
    mixed = jnp.arange(count, dtype=jnp.uint32) * jnp.uint32(0x9E3779B1)
    return (((mixed ^ (mixed >> 15)) * jnp.uint32(0x9E3779B1)) >> 8).astype(jnp.int32)


def _lengths(targets: Array, size: int) -> Array:
    return jnp.zeros(size, targets.dtype).at[targets].add(jnp.ones_like(targets), mode="drop")


def _has_long_row(targets: Array, size: int) -> Array:
    count = targets.size // STRIDE
    sample = _read(
        targets, STRIDE * jnp.arange(count, dtype=jnp.int32) + _scrambled(count) % STRIDE
    )
    return jnp.any((sample < size) & (_read(_lengths(sample, size), sample) >= LONG))


def _in_two_passes(size: int, values: Array, targets: Array, sources: Array, x: Array) -> Array:
    """Deal a long row's k entries out to sqrt(k) extra rows, and then add those up."""
    lengths = _lengths(targets, size)
    shares = jnp.minimum(
        jnp.sqrt(lengths.astype(jnp.float32)).astype(lengths.dtype), lengths // 256
    )
    extra, ends = values.size // 256, jnp.cumsum(shares, dtype=shares.dtype)
    own = _read(shares, targets)
    dealt = size + _read(ends, targets) - 1 - _scrambled(values.size) % jnp.maximum(own, 1)
    targets = jnp.where(targets >= size, size + extra, jnp.where(own > 0, dealt, targets))
    blocks, at_once = (functools.partial(f, size + extra) for f in (_by_blocks, _at_once))
    y = lax.platform_dependent(values, targets, sources, x, cpu=blocks, default=at_once)
    owners = jnp.cumsum(_lengths(ends, extra), dtype=ends.dtype)
    return y[:size].at[owners].add(y[size:], mode="drop")


def _at_once(size: int, values: Array, targets: Array, sources: Array, x: Array) -> Array:
    return _add(jnp.zeros((size, x.shape[1]), x.dtype), values, targets, sources, x)


def _in_one_pass(size: int, values: Array, targets: Array, sources: Array, x: Array) -> Array:
    operands = values, targets, sources, x
    at_once = functools.partial(_at_once, size)
    if _fits_at_once(values.size * x.shape[1]):
        return at_once(*operands)
    return lax.platform_dependent(*operands, cpu=functools.partial(_large, size), default=at_once)


def _large(size: int, values: Array, targets: Array, sources: Array, x: Array) -> Array:
    by_rows, by_blocks = (functools.partial(f, size) for f in (_by_rows, _by_blocks))
    if x.shape[1] < WIDE or values.size < size:
        return by_blocks(values, targets, sources, x)
    can_gather = jnp.all(targets[:-1] <= targets[1:]) & jnp.all(jnp.isfinite(x[0]))
    return lax.cond(can_gather, by_rows, by_blocks, values, targets, sources, x)


def _by_blocks(size: int, values: Array, targets: Array, sources: Array, x: Array) -> Array:
    block = min(_block(x), values.size)
    count, odd = divmod(values.size - 1, block)

    def step(n: Array, y: Array) -> Array:
        start = odd + 1 + n * block
        cut = lambda a: lax.dynamic_slice_in_dim(a, start, block, allow_negative_indices=False)
        return _add(y, cut(values), cut(targets), cut(sources), x)

    zeros = jnp.zeros((size, x.shape[1]), x.dtype)
    first = _add(zeros, values[: odd + 1], targets[: odd + 1], sources[: odd + 1], x)
    return lax.fori_loop(0, count, step, first)


def _by_rows(size: int, values: Array, targets: Array, sources: Array, x: Array) -> Array:
    """Gather the first entries of every row, and scatter those that long rows have left.

    The targets must be sorted, and `x[0]` finite: a short row is filled up with zero times that.
    """
    lengths = _lengths(targets, size)
    starts = jnp.cumsum(lengths, dtype=targets.dtype) - lengths
    gathered = math.ceil(1.25 * values.size / size)
    passes = math.ceil(gathered / UNROLLED)
    width = math.ceil(gathered / passes)

    def gather(n: Array | int) -> Array:
        slots = (n * width + jnp.arange(width)).astype(targets.dtype)[:, None]
        entries, is_entry = starts[None] + slots, slots < lengths[None]
        # Without the barrier, XLA would look these up again for each column.
        weights, rows = lax.optimization_barrier(
            [jnp.where(is_entry, _read(field, entries), 0) for field in (values, sources)]
        )
        terms = (weights[k, :, None] * _read(x, rows[k]) for k in range(width))
        return functools.reduce(jnp.add, terms)

    y = lax.fori_loop(1, passes, lambda n, y: y + gather(n), gather(0))

    # Number the entries that are left, row after row.
    ends = jnp.cumsum(jnp.maximum(lengths - passes * width, 0), dtype=targets.dtype)
    block = _block(x)

    def scatter(n: Array, y: Array) -> Array:
        numbers = n * block + jnp.arange(block, dtype=targets.dtype)
        rows = jnp.searchsorted(ends, numbers, side="right")
        entries = _read(starts, rows) + _read(lengths, rows) - _read(ends, rows) + numbers
        return _add(y, _read(values, entries), rows, _read(sources, entries), x)

    return lax.fori_loop(jnp.zeros_like(ends[-1]), -(-ends[-1] // block), scatter, y)


def sample(targets: Array, sources: Array, y: Array, x: Array) -> Array:
    """The product of the rows `y[targets[e]]` and `x[sources[e]]` for each entry."""
    if 0 in (y.size, x.size, targets.size):
        return jnp.zeros_like(targets, x.dtype)

    # On CPU a product with ones is several times as fast as a sum.
    ones = jnp.ones(x.shape[1], x.dtype)

    def one(entry: tuple[Array, Array]) -> Array:
        target, source = entry
        total = jnp.dot(_read(y, target) * _read(x, source), ones, precision="highest")
        return jnp.where(target < len(y), total, 0)

    if _fits_at_once(targets.size * x.shape[1]):
        return jax.vmap(one)((targets, sources))
    in_blocks = functools.partial(lax.map, one, batch_size=_block(x))
    return lax.platform_dependent((targets, sources), cpu=in_blocks, default=jax.vmap(one))
