"""Quantization on plain arrays: grouping, calibration, packing, and their inverses."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hijax_qarray._formats import FORMATS, Format

# The factors on a group's range that "mse" tries. They lie closest near 1, where 8 bits do best.
_SHRINKS = tuple(1 - 0.55 * (n / 24) ** 1.5 for n in range(1, 25)) + (1.01, 1.02, 1.04, 1.07)


class Coding(NamedTuple):
    """How an array is quantized. `blocks` has, per axis, how many share a scale, or None for all."""

    format: str
    shape: tuple[int, ...]
    blocks: tuple[int | None, ...]
    packed_axis: int | None
    symmetric: bool

    @property
    def grid(self) -> Format:
        return FORMATS[self.format]

    @property
    def scale_axes(self) -> tuple[int, ...]:
        """The axes of the array that the scales have too."""
        return tuple(axis for axis, block in enumerate(self.blocks) if block is not None)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return tuple(-(-n // b) for n, b in zip(self.shape, self.blocks) if b is not None)

    def unit(self, axis: int) -> int:
        """A cut along `axis` splits no group and no byte if it falls on a multiple of this."""
        block = self.blocks[axis] or 1
        return 2 * block if axis == self.packed_axis and block % 2 else block

    def resized(self, axis: int, size: int) -> "Coding":
        return self._replace(shape=_with(self.shape, axis, size))


def _with(entries: tuple[Any, ...], axis: int, *new: Any) -> tuple[Any, ...]:
    return (*entries[:axis], *new, *entries[axis + 1 :])


def _pad(x: jax.Array, axis: int, multiple: int) -> jax.Array:
    extra = -x.shape[axis] % multiple
    return jnp.pad(x, _with(((0, 0),) * x.ndim, axis, (0, extra))) if extra else x


def _reshape(x: jax.Array, axis: int, count: int, sizes: tuple[int, ...]) -> jax.Array:
    """Replace `count` axes by axes of these sizes, of which the first keeps the sharding."""
    sharding = jax.typeof(x).sharding
    spec = tuple(sharding.spec.partitions)
    spec = (*spec[: axis + 1], *[None] * (len(sizes) - 1), *spec[axis + count :])
    out = sharding.update(spec=jax.P(*spec)) if any(spec) else None
    return lax.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + count :]), out_sharding=out)


def in_groups(x: jax.Array, axis: int, size: int) -> jax.Array:
    x = _pad(x, axis, size)
    return _reshape(x, axis, 1, (x.shape[axis] // size, size))


def ungrouped(x: jax.Array, axis: int, size: int) -> jax.Array:
    x = _reshape(x, axis, 2, (x.shape[axis] * x.shape[axis + 1],))
    return x if x.shape[axis] == size else lax.slice_in_dim(x, 0, size, axis=axis)


def pack(codes: jax.Array, axis: int) -> jax.Array:
    """Put 4-bit codes two to a byte along `axis`, the even index in the low bits."""
    pairs = in_groups(codes, axis, 2)
    even, odd = (lax.index_in_dim(pairs, n, axis + 1, keepdims=False) for n in (0, 1))
    return even | (odd << 4)


def unpack(packed: jax.Array, axis: int, size: int) -> jax.Array:
    shifts = jnp.arange(2, dtype=jnp.uint8) * 4
    shifts = shifts.reshape(_with((1,) * packed.ndim, axis, 1, 2))
    return ungrouped((jnp.expand_dims(packed, axis + 1) >> shifts) & 15, axis, size)


def _per_group(reduce: Any, x: jax.Array, coding: Coding) -> jax.Array:
    """Reduce each group to one number. Padding is zero, which no reduction here notices."""
    for axis, block in reversed(list(enumerate(coding.blocks))):
        if block is None:
            x = reduce(x, axis=axis, initial=0)
        elif block > 1:
            x = reduce(in_groups(x, axis, block), axis=axis + 1, initial=0)
    return x


def per_element(per_group: jax.Array, coding: Coding) -> jax.Array:
    """One number per group, in a shape that broadcasts against the array."""
    x = per_group
    for axis, (size, block) in enumerate(zip(coding.shape, coding.blocks)):
        if block is None:
            x = jnp.expand_dims(x, axis)
        elif block > 1:
            shape = _with(x.shape, axis, x.shape[axis], block)
            x = ungrouped(jnp.broadcast_to(jnp.expand_dims(x, axis + 1), shape), axis, size)
    return x


def _affine(low: jax.Array, high: jax.Array, coding: Coding, exact: bool) -> jax.Array:
    """The scales, and zero points, that map each range onto the grid.

    With `exact`, no value in the range is clipped, so that stochastic rounding has no bias.
    """
    grid = coding.grid
    if coding.symmetric:
        return jnp.maximum(-low, high) / (grid.high if exact else grid.reach)
    # Rounding an integer zero point shifts the range by up to half a step.
    margin = 0.5 if exact and grid.is_integer else 0.0
    steps = grid.high - grid.low - 2 * margin
    scale = high / steps - low / steps
    zero_point = jnp.where(scale > 0, grid.low + margin - low / _nonzero(scale), 0)
    return jnp.stack([scale, jnp.round(zero_point) if grid.is_integer else zero_point], axis=-1)


def _nonzero(scale: jax.Array) -> jax.Array:
    return jnp.where(scale > 0, scale, 1)


def _split(affine: jax.Array, coding: Coding) -> tuple[jax.Array, jax.Array | None]:
    if coding.symmetric:
        return per_element(affine, coding), None
    return per_element(affine[..., 0], coding), per_element(affine[..., 1], coding)


def _codes(x: jax.Array, affine: jax.Array, coding: Coding, noise: jax.Array | None) -> jax.Array:
    scale, zero_point = _split(affine, coding)
    # XLA may multiply by a reciprocal, and that of a huge scale would be flushed to zero.
    shrink = jnp.where(jnp.abs(scale) > jnp.finfo(scale.dtype).max / 8, 0.125, 1).astype(
        scale.dtype
    )
    on_grid = x * shrink / _nonzero(scale * shrink)
    if zero_point is not None:
        on_grid += zero_point
    return coding.grid.encode(jnp.clip(on_grid, coding.grid.low, coding.grid.high), noise)


def _steps_and_scale(
    on_grid: jax.Array, affine: jax.Array, coding: Coding
) -> tuple[jax.Array, jax.Array]:
    scale, zero_point = _split(affine, coding)
    return (on_grid if zero_point is None else on_grid - zero_point), scale


def values_of(
    codes: jax.Array, affine: jax.Array, coding: Coding, on_cpu: bool = False
) -> jax.Array:
    """The numbers that unpacked codes stand for, in the dtype of the scales."""
    on_grid = (coding.grid.decode_on_cpu if on_cpu else coding.grid.decode)(codes, affine.dtype)
    steps, scale = _steps_and_scale(on_grid, affine, coding)
    return steps * scale


def _least_error(x: jax.Array, low: jax.Array, high: jax.Array, coding: Coding) -> jax.Array:
    size = per_element(_nonzero(jnp.maximum(-low, high)), coding)

    def error(shrink: jax.Array) -> jax.Array:
        affine = _affine(low * shrink, high * shrink, coding, exact=False)
        difference = values_of(_codes(x, affine, coding, None), affine, coding) - x
        return _per_group(jnp.sum, (difference / size) ** 2, coding)

    def consider(best: Any, shrink: jax.Array) -> Any:
        found = error(shrink)
        return (jnp.minimum(found, best[0]), jnp.where(found < best[0], shrink, best[1])), None

    start = error(jnp.ones((), x.dtype)), jnp.ones_like(high)
    (_, shrink), _ = lax.scan(consider, start, jnp.asarray(_SHRINKS, x.dtype))
    return _affine(low * shrink, high * shrink, coding, exact=False)


@functools.partial(jax.jit, static_argnums=(2, 3))
def encode(
    x: jax.Array, noise: jax.Array | None, coding: Coding, calibration: str
) -> tuple[jax.Array, jax.Array]:
    """The stored codes, and the scales with any zero points."""
    x = x.astype(scale_dtype(x.dtype))
    finite = jnp.isfinite(x)
    x = jnp.where(finite, x, 0)
    low = jnp.minimum(_per_group(jnp.min, x, coding), 0)
    high = jnp.maximum(_per_group(jnp.max, x, coding), 0)
    if calibration == "mse":
        affine = _least_error(x, low, high, coding)
    else:
        affine = _affine(low, high, coding, exact=noise is not None)
    codes = _codes(x, affine, coding, noise)
    # A group that held a NaN or an infinity must never come back as plausible numbers.
    spoiled = _per_group(jnp.max, (~finite).astype(jnp.int8), coding) > 0
    affine = jnp.where(spoiled if coding.symmetric else spoiled[..., None], jnp.nan, affine)
    return (codes if coding.packed_axis is None else pack(codes, coding.packed_axis)), affine


def unpacked(stored: jax.Array, coding: Coding) -> jax.Array:
    axis = coding.packed_axis
    return stored if axis is None else unpack(stored, axis, coding.shape[axis])


def decode(stored: jax.Array, affine: jax.Array, coding: Coding, on_cpu: bool = False) -> jax.Array:
    return values_of(unpacked(stored, coding), affine, coding, on_cpu)


def in_dtype(codes: jax.Array, affine: jax.Array, coding: Coding, dtype: Any) -> jax.Array:
    """`values_of` in `dtype`. A value that only rounding took past its range stays finite."""
    steps, scale = _steps_and_scale(coding.grid.decode(codes, affine.dtype), affine, coding)
    limit = min(float(jnp.finfo(dtype).max), float(jnp.finfo(affine.dtype).max))
    # Rounding adds at most a step, and under a quarter to a value that is its group's largest.
    size = jnp.abs(steps)
    least = size - jnp.minimum(coding.grid.widest_step, size / 4)
    fits = least * jnp.abs(scale) <= limit
    values = steps * scale
    return jnp.where(fits, jnp.clip(values, -limit, limit), values).astype(dtype)


def scale_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def cut(
    stored: jax.Array, affine: jax.Array, coding: Coding, axis: int, units: Any, size: int
) -> tuple[jax.Array, jax.Array, Coding]:
    """`size` entries along `axis`, from the one at `units * coding.unit(axis)`."""
    block = coding.blocks[axis]
    per_byte = 2 if axis == coding.packed_axis else 1

    def part(x: jax.Array, x_axis: int, ratio: int) -> jax.Array:
        first, count = units * (coding.unit(axis) // ratio), -(-size // ratio)
        if isinstance(units, int):
            return lax.slice_in_dim(x, first, first + count, axis=x_axis)
        return lax.dynamic_slice_in_dim(x, first, count, x_axis, allow_negative_indices=False)

    if block is not None:
        affine = part(affine, coding.scale_axes.index(axis), block)
    return part(stored, axis, per_byte), affine, coding.resized(axis, size)
