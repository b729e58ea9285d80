"""Keeping factors within their dtype's range whenever the matrix is.

`left @ right` is unchanged if a column of `left` is divided by a number and that row of `right` is
multiplied by it. With a power of two nothing is rounded, so these functions change no result that
was in range already. Factors have the shapes `[*batch, *rows, r]` and `[*batch, r, *columns]`.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

Factors = tuple[jax.Array, jax.Array]
Axes = tuple[int, ...]

_BEYOND = 1 << 14  # Further from zero than any sum of a few exponents.


def working_dtype(*dtypes: DTypeLike) -> np.dtype:
    """The dtype for intermediate results: at least float32, and as wide as any of these."""
    inexact = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    is_double = any(jnp.finfo(dtype).bits > 32 for dtype in inexact)
    if any(jnp.issubdtype(dtype, jnp.complexfloating) for dtype in inexact):
        return np.dtype(np.complex128 if is_double else np.complex64)
    return np.dtype(np.float64 if is_double else np.float32)


def widest(*dtypes: DTypeLike) -> np.dtype:
    """A dtype that holds every value of each of these floating-point dtypes."""
    distinct = {np.dtype(dtype) for dtype in dtypes}
    return distinct.pop() if len(distinct) == 1 else working_dtype(*distinct)


def keeps_range(source: DTypeLike, target: DTypeLike) -> bool:
    """Whether a cast may go to a matrix's parts. In a narrower range, they could overflow alone."""
    if not jnp.issubdtype(target, jnp.floating):
        return False
    return jnp.finfo(target).bits > 8 and jnp.finfo(target).maxexp >= jnp.finfo(source).maxexp


def widened(x: jax.Array) -> jax.Array:
    return x.astype(working_dtype(x.dtype))


def is_per_device() -> bool:
    """Whether this is inside `shard_map`, where a factor that all devices share must stay shared."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def _has_size(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x) & (x != 0)


@jax.jit
def exponent(x: jax.Array) -> jax.Array:
    """`floor(log2(abs(x)))`, or 0 where that is not finite."""
    x = widened(lax.stop_gradient(x))
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(jnp.abs(x), f"int{info.bits}")
    return jnp.where(_has_size(x), (bits >> info.nmant).astype(jnp.int32) + info.minexp - 1, 0)


def power_of_two(n: jax.Array, dtype: DTypeLike) -> jax.Array:
    """`2**n`, limited to the float32 or float64 numbers whose reciprocals are normal too."""
    info = jnp.finfo(dtype)
    biased = jnp.clip(n, info.minexp, -info.minexp) + 1 - info.minexp
    return lax.bitcast_convert_type(biased.astype(f"int{info.bits}") << info.nmant, dtype)


@jax.jit
def times_power(x: jax.Array, n: jax.Array) -> jax.Array:
    """`x * 2**n` in the working dtype, even if that cannot hold `2**n`."""
    x = widened(x)
    return x * power_of_two(n // 2, x.dtype) * power_of_two(n - n // 2, x.dtype)


class _Span(NamedTuple):
    """For each of the r terms, the least and greatest exponents of a factor's nonzero entries."""

    low: jax.Array
    high: jax.Array
    is_zero: jax.Array


def _span(x: jax.Array, axes: Axes, added: jax.Array | int = 0) -> _Span:
    exponents, counted = exponent(x) + added, _has_size(x)
    low = exponents.min(axes, where=counted, initial=_BEYOND)
    high = exponents.max(axes, where=counted, initial=-_BEYOND)
    return _Span(low, high, low > high)


def _own_axes(left: jax.Array, right: jax.Array, batch: int | None) -> tuple[Axes, Axes]:
    batch = left.ndim - 2 if batch is None else batch
    return tuple(range(batch, left.ndim - 1)), tuple(range(batch + 1, right.ndim))


def _evening_shift(left: _Span, right: _Span) -> jax.Array:
    """The exponent to move from left to right so that both peak alike, or at 1 beside a zero."""
    left_high, right_high = (jnp.where(span.is_zero, 0, span.high) for span in (left, right))
    difference = left_high - right_high
    return jnp.where(left.is_zero | right.is_zero, difference, difference // 2)


@functools.partial(jax.jit, static_argnames=("batch", "only_on_cpu"))
def balanced(
    left: jax.Array, right: jax.Array, batch: int | None = None, only_on_cpu: bool = False
) -> Factors:
    """Factors of about one size, in the working dtype, with no entry lost to underflow.

    The size of `x @ left` then lies between those of `x` and of `x @ left @ right`.
    """
    dtype = working_dtype(left.dtype, right.dtype)
    left, right = left.astype(dtype), right.astype(dtype)
    rows, columns = _own_axes(left, right, batch)
    left_span, right_span, least = _span(left, rows), _span(right, columns), jnp.finfo(dtype).minexp
    shift = jnp.clip(
        _evening_shift(left_span, right_span), least - right_span.low, left_span.low - least
    )
    if only_on_cpu:
        shift = lax.platform_dependent(shift, cpu=lambda shift: shift, default=jnp.zeros_like)
    return (
        left * jnp.expand_dims(power_of_two(-shift, dtype), rows),
        right * jnp.expand_dims(power_of_two(shift, dtype), columns),
    )


@functools.partial(jax.jit, static_argnames=("dtype", "batch"))
def fitted(
    left: jax.Array,
    right: jax.Array,
    dtype: np.dtype,
    left_scale: jax.Array | float = 1.0,
    right_scale: jax.Array | float = 1.0,
    batch: int | None = None,
) -> Factors:
    """Factors in `dtype` of `(left * left_scale) @ (right * right_scale)`.

    They are those two products themselves, unless an entry would leave the range of `dtype`.
    """
    wide, info = working_dtype(left.dtype, right.dtype, dtype), jnp.finfo(dtype)
    left, right = left.astype(wide), right.astype(wide)
    left_scale, right_scale = jnp.asarray(left_scale, wide), jnp.asarray(right_scale, wide)
    if is_per_device():
        return (left * left_scale).astype(dtype), (right * right_scale).astype(dtype)
    rows, columns = _own_axes(left, right, batch)
    left_span = _span(left, rows, exponent(left_scale))
    right_span = _span(right, columns, exponent(right_scale))
    # Between these two shifts nothing underflows. If they cross, the large entries come first.
    lower, upper = info.minexp - right_span.low, left_span.low - info.minexp
    even = jnp.clip(_evening_shift(left_span, right_span), upper, lower)
    shift = jnp.where(lower <= upper, jnp.clip(0, lower, upper), even)
    # Two mantissas multiply to less than 4, and that may round up.
    top = info.maxexp - 3
    shift = jnp.clip(shift, left_span.high - top, top - right_span.high)

    def moved(factor: jax.Array, scale: jax.Array, shift: jax.Array) -> jax.Array:
        mantissa = times_power(scale, -exponent(scale))
        return (times_power(factor, exponent(scale) + shift) * mantissa).astype(dtype)

    return (
        moved(left, left_scale, jnp.expand_dims(-shift, rows)),
        moved(right, right_scale, jnp.expand_dims(shift, columns)),
    )


def normalized(left: jax.Array, right: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Matrices L and R whose entries peak near 1, and n, with `left @ right = 2**n * L @ R`.

    Entries that are negligible beside the largest may be lost.
    """
    left_span, right_span = _span(left, (-2,)), _span(right, (-1,))
    is_zero, sizes = left_span.is_zero | right_span.is_zero, left_span.high + right_span.high
    largest = sizes.max(-1, where=~is_zero, initial=-_BEYOND)
    largest = jnp.where(is_zero.all(-1), 0, largest)
    deficit = jnp.where(is_zero, 0, sizes - largest[..., None])
    return (
        times_power(left, (deficit // 2 - left_span.high)[..., None, :]),
        times_power(right, (deficit - deficit // 2 - right_span.high)[..., :, None]),
        largest,
    )


@functools.partial(jax.jit, static_argnames="axes")
def peak_exponent(x: jax.Array, axes: Axes) -> jax.Array:
    """The exponent of the largest finite entry along `axes`, or 0 if all are zero."""
    span = _span(x, axes)
    return jnp.where(span.is_zero, 0, span.high)
