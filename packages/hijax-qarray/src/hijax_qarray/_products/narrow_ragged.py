"""The products of `narrow.py` for `ragged_dot`, where each row meets the scales of its own expert."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import sequential_vmap

from hijax.operations import RaggedDot
from hijax.typing import Type
from hijax_qarray._codec import formats
from hijax_qarray._codec.axes import on_automatic_axes
from hijax_qarray._codec.decoding import Coded, Coding, wide_dtype
from hijax_qarray._products import narrow


def are_direct(x: Coding, experts: Coding, ragged: RaggedDot) -> bool:
    """Whether `multiply` takes these. JAX has no ragged form of `scaled_dot`."""
    return narrow.are_direct(x, experts, ragged.contracting) and x.format != narrow.MICROSCALED


class _Rows:
    """Which expert each row goes to. Those after the last run go to none, and may hold anything."""

    def __init__(self, sizes: jax.Array, count: int) -> None:
        self.ends = jnp.cumsum(sizes.astype(jnp.int32), dtype=jnp.int32)
        rows = jnp.arange(count, dtype=jnp.int32)
        self.experts = jnp.searchsorted(self.ends, rows, side="right", method="compare_all")

    def of(self, per_expert: jax.Array) -> jax.Array:
        return jnp.take(per_expert, self.experts, axis=0, mode="clip")

    def masked(self, x: jax.Array) -> jax.Array:
        is_used = jnp.expand_dims(self.experts < len(self.ends), range(1, x.ndim))
        return jnp.where(is_used, x, 0)


def _ragged(left: jax.Array, right: jax.Array, sizes: jax.Array, **axes: object) -> jax.Array:
    record = RaggedDot(**axes, **narrow.accumulating(left))  # type: ignore[arg-type]
    numbers = lax.RaggedDotDimensionNumbers(
        (record.contracting, record.batch), (0,), () if record.group is None else (0,)
    )
    product = lambda a, b, n: lax.ragged_dot_general(
        a, b, n, numbers, record.precision, record.dtype
    )
    # JAX maps its own only over every operand at once.
    return sequential_vmap(product)(left, right, sizes).astype(jnp.float32)


def _by_experts(rows: jax.Array, experts: jax.Array, sizes: jax.Array) -> jax.Array:
    """`[m, k]` times `[experts, k, n]`."""
    step = narrow.MOST_TERMS if rows.dtype == jnp.int8 else rows.shape[1]
    parts = [
        _ragged(rows[:, at : at + step], experts[:, at : at + step], sizes)
        for at in range(0, rows.shape[1], step)
    ]
    return sum(parts[1:], parts[0])


def _over_runs(left: jax.Array, right: jax.Array, ends: jax.Array) -> jax.Array:
    """`[m, k]` and `[m, n]`, summed over each run of rows, as `[experts, k, n]`."""
    step, parts = narrow.MOST_TERMS if left.dtype == jnp.int8 else len(left), []
    for at in range(0, len(left), step):
        a, b = left[at : at + step], right[at : at + step]
        sizes = jnp.diff(jnp.clip(ends - at, 0, len(a)), prepend=0)
        parts.append(_ragged(a, b, sizes, contracting=((0,), (0,)), group=None))
    return sum(parts[1:], parts[0])


def _merged(x: jax.Array, *runs: tuple[int, ...]) -> jax.Array:
    """`x` with one axis for each of these runs of its axes."""
    sizes = [math.prod(x.shape[axis] for axis in run) for run in runs]
    return x.transpose([axis for run in runs for axis in run]).reshape(sizes)


def _roles(ragged: RaggedDot, ndim: int) -> tuple[tuple[int, ...], ...]:
    """The group, contracted and free axes of the experts."""
    group, contracted = (ragged.group or 0,), ragged.contracting[1]
    return group, contracted, tuple(a for a in range(ndim) if a not in group + contracted)


def _restored(x: jax.Array, shape: tuple[int, ...], *runs: tuple[int, ...]) -> jax.Array:
    """The inverse of `_merged`."""
    order = [axis for run in runs for axis in run]
    return x.reshape([shape[axis] for axis in order]).transpose(
        [order.index(n) for n in sorted(order)]
    )


@functools.partial(jax.jit, static_argnums=(3, 4))
def multiply(x: Coded, q: Coded, sizes: jax.Array, ragged: RaggedDot, result: Type) -> jax.Array:
    """`ragged` of operands that `are_direct`."""
    own, theirs = ((ragged.ragged,), ragged.contracting[0]), _roles(ragged, len(q.coding.shape))

    def product(x: Coded, q: Coded, sizes: jax.Array) -> jax.Array:
        rows = _Rows(sizes, result.shape[0])
        levels = lambda a, b: _by_experts(_merged(a, *own), _merged(b, *theirs), sizes)
        x_scale = _merged(narrow.scales(x, own[1]), *own)
        q_scale = rows.of(_merged(narrow.scales(q, theirs[1]), *theirs)[:, 0])
        total = narrow.rescaled(narrow.of_levels(levels, x, q), x_scale, q_scale)
        return rows.masked(total).reshape(result.shape).astype(result.dtype)

    return on_automatic_axes(product, x, q, sizes, out=result.sharding)


@functools.partial(jax.jit, static_argnums=(4, 5, 6, 7))
def backward(
    cotangent: jax.Array,
    saved: Coded,
    sizes: jax.Array,
    seed: jax.Array,
    ragged: RaggedDot,
    side: int,
    format: str,
    result: Type,
) -> jax.Array:
    """The gradient of the operand on `side`, from the other one, which was `saved`."""
    format = formats.lookup(format).plain or format
    own = (ragged.ragged,), ragged.contracting[0]
    theirs = _roles(ragged, result.ndim if side else len(saved.coding.shape))

    def of_rows(
        g: jax.Array, q: Coded, rows: _Rows, sizes: jax.Array, seed: jax.Array
    ) -> jax.Array:
        q, scale = narrow.without_scales(q, theirs[1], format, seed)
        g = g * rows.of(_merged(scale, *theirs)[:, 0]).astype(g.dtype)
        coded = narrow.rounded(rows.masked(g), (1,), format, seed)
        levels = lambda a, b: _by_experts(a, _merged(b, *theirs).swapaxes(1, 2), sizes)
        total = narrow.of_levels(levels, coded, q).astype(g.dtype) * narrow.scales(coded, (1,))
        return _restored(total, result.shape, *own)

    def of_experts(g: jax.Array, x: Coded, rows: _Rows, _: jax.Array, seed: jax.Array) -> jax.Array:
        x, scale = narrow.without_scales(x, own[1], format, seed)
        g = rows.masked(g * _merged(scale, *own).astype(g.dtype))
        # Each expert has a sum of its own, and so gets its own scales.
        peaks = jax.ops.segment_max(jnp.abs(g), rows.experts, len(rows.ends), True)
        peaks = jnp.where(peaks > 0, peaks, 1)
        coded = narrow.rounded(g / rows.of(peaks), (0,), format, seed)
        levels = lambda a, b: _over_runs(_merged(a, *own), b, rows.ends)
        total = narrow.of_levels(levels, x, coded).astype(g.dtype)
        total = total * narrow.scales(coded, (0,))[None] * peaks[:, None]
        return _restored(total, result.shape, *theirs)

    def product(g: jax.Array, saved: Coded, sizes: jax.Array, seed: jax.Array) -> jax.Array:
        g, saved = lax.optimization_barrier((g, saved))  # As in `narrow.backward`.
        g = g.reshape(len(g), -1).astype(wide_dtype(g.dtype))
        gradient = of_experts if side else of_rows
        return gradient(g, saved, _Rows(sizes, len(g)), sizes, seed).astype(result.dtype)

    return on_automatic_axes(product, cotangent, saved, sizes, seed, out=result.sharding)
