"""A quantized array as a pytree of plain arrays, and the numbers that it stands for."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from hijax_qarray._codec import formats, packing, saturation
from hijax_qarray._codec.axes import in_groups, replaced, ungrouped


class Coding(NamedTuple):
    """How an array is quantized. `blocks` has, per axis, how many share a scale, or None for all.

    Unless it is `symmetric`, each block also has a *shift*: an offset if `additive`, and otherwise
    a zero point.
    """

    format: str
    shape: tuple[int, ...]
    blocks: tuple[int | None, ...]
    packed_axis: int | None
    symmetric: bool
    dtype: np.dtype
    additive: bool = False
    table: tuple[float, ...] | None = None
    round_writes: bool = False
    activations: str | None = None
    inputs: tuple[int, ...] | None = None
    saturates: bool = False
    gradients: str | None = None

    @property
    def definition(self) -> formats.Format:
        return formats.lookup(self.format, self.table)

    @property
    def grid(self) -> formats.Grid:
        return self.definition.grid

    @property
    def wide(self) -> np.dtype:
        return wide_dtype(self.dtype)

    @property
    def scale_axes(self) -> tuple[int, ...]:
        """The axes of the array that the scales have too."""
        return tuple(axis for axis, block in enumerate(self.blocks) if block is not None)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        return tuple(-(-n // b) for n, b in zip(self.shape, self.blocks) if b is not None)

    def unit(self, axis: int) -> int:
        """A cut along `axis` splits no group and no pack if it falls on a multiple of this."""
        pack = packing.codes_per_pack(self.grid.bits) if axis == self.packed_axis else 1
        return math.lcm(self.blocks[axis] or 1, pack)

    def resized(self, axis: int, size: int) -> "Coding":
        return self._replace(shape=replaced(self.shape, axis, size))


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """The dtype in which an array of `dtype` is decoded."""
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def common_dtype(*dtypes: DTypeLike) -> np.dtype:
    """For the operands of a product, which may differ in dtype even under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)


# One number for each block: a scale or a shift.
Part: TypeAlias = "jax.Array | Coded"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coded:
    """The insides of a `QArray`.

    Attributes:
        stored: The packed codes.
        affine: The scales if symmetric. Otherwise the scales and the shifts, along a last axis if
            they are floats of one dtype, and as a tuple if not.
    """

    stored: jax.Array
    affine: "Part | tuple[Part, Part]"
    coding: Coding = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, stored: jax.Array, scale: Part, shift: "Part | None", coding: Coding) -> "Coded":
        if shift is None:
            return cls(stored, scale, coding)
        if isinstance(scale, Coded) or isinstance(shift, Coded) or scale.dtype != shift.dtype:
            return cls(stored, (scale, shift), coding)
        return cls(stored, jnp.stack([scale, shift], axis=-1), coding)

    @property
    def parts(self) -> tuple[Part, "Part | None"]:
        """The scales and any shifts, as they are stored."""
        if isinstance(self.affine, tuple):
            return self.affine
        if self.coding.symmetric or isinstance(self.affine, Coded):
            return self.affine, None
        return self.affine[..., 0], self.affine[..., 1]

    @property
    def affine_parts(self) -> tuple[Part, ...]:
        """The one or two arrays of `affine`."""
        return self.affine if isinstance(self.affine, tuple) else (self.affine,)

    @property
    def is_flat(self) -> bool:
        """Whether the scales were flattened before they were quantized."""
        affine = self.affine
        return isinstance(affine, Coded) and affine.coding.shape != self.coding.scale_shape

    def map_parts(self, f: Callable[[Part], Part]) -> "Part | tuple[Part, Part]":
        """`affine`, with `f` applied to each array of it, whose leading axes are the scales'."""
        affine = self.affine
        return (f(affine[0]), f(affine[1])) if isinstance(affine, tuple) else f(affine)

    def codes(self) -> jax.Array:
        """The codes, one to a byte."""
        axis, coding = self.coding.packed_axis, self.coding
        if axis is None:
            return self.stored
        return packing.unpack(self.stored, axis, coding.grid.bits, coding.shape[axis])

    def numbers(self) -> tuple[jax.Array, jax.Array | None]:
        """The scales and any shifts, as floats."""
        scale, shift = self.parts
        return scales_of(scale, self.coding), None if shift is None else numbers(shift, self.coding)

    def with_plain_scales(self) -> "Coded":
        """The same array, with its scales and shifts as floats of the widest kind."""
        name = self.coding.definition.plain or self.coding.format
        return Coded.of(self.stored, *self.numbers(), self.coding._replace(format=name))

    def wide(self, by_lookup: bool = False) -> jax.Array:
        """The numbers that this stands for, before they are rounded to its dtype."""
        return values_of(self.codes(), *self.numbers(), self.coding, by_lookup)

    def dense(self) -> jax.Array:
        return self.saturated(in_dtype(self.codes(), *self.numbers(), self.coding))

    def saturated(self, values: jax.Array) -> jax.Array:
        """Its decoded `values`, clipped where `saturation` says so."""
        if not self.coding.saturates:
            return values
        limit = float(jnp.finfo(self.coding.dtype).max)
        return jnp.where(self._rounded_past_range(), jnp.clip(values, -limit, limit), values)

    def would_saturate(self) -> jax.Array:
        """The entries that are finite only if the array `saturates`."""
        plain = lax.optimization_barrier(in_dtype(self.codes(), *self.numbers(), self.coding))
        return jnp.isinf(plain) & self._rounded_past_range()

    def _rounded_past_range(self) -> jax.Array:
        coding, (scale, shift) = self.coding, self.numbers()
        zero_point = None if shift is None else per_element(shift, coding)
        numbers = _steps(self.codes(), shift, coding), per_element(scale, coding), zero_point
        return saturation.rounded_past_range(*numbers, coding.grid, coding.dtype)


def numbers(part: Part, coding: Coding) -> jax.Array:
    if isinstance(part, Coded):
        values = part.wide()
        return values if values.shape == coding.scale_shape else values.reshape(coding.scale_shape)
    return part.astype(coding.wide)


def scales_of(part: Part, coding: Coding) -> jax.Array:
    if isinstance(part, Coded) or coding.definition.scales != "e8m0":
        return numbers(part, coding)
    bits = jnp.where(part == 0, 1 << 22, part.astype(jnp.int32) << 23)
    scale = jnp.where(part == 255, jnp.nan, lax.bitcast_convert_type(bits, jnp.float32))
    return scale.astype(coding.wide)


def per_group(
    reduce: Callable[..., jax.Array], x: jax.Array, coding: Coding, neutral: float = 0
) -> jax.Array:
    """Reduce each group to one number."""
    for axis, block in reversed(list(enumerate(coding.blocks))):
        if block is None:
            x = reduce(x, axis=axis, initial=neutral)
        elif block > 1:
            x = reduce(in_groups(x, axis, block, neutral), axis=axis + 1, initial=neutral)
    return x


def any_in_group(mask: jax.Array, coding: Coding) -> jax.Array:
    return per_group(jnp.max, mask.astype(jnp.int8), coding) > 0


def per_element(x: jax.Array, coding: Coding) -> jax.Array:
    """One number per group, in a shape that broadcasts against the array."""
    for axis, (size, block) in enumerate(zip(coding.shape, coding.blocks)):
        if block is None:
            x = jnp.expand_dims(x, axis)
        elif block > 1:
            shape = replaced(x.shape, axis, x.shape[axis], block)
            x = ungrouped(jnp.broadcast_to(jnp.expand_dims(x, axis + 1), shape), axis, size)
    return x


def _steps(
    codes: jax.Array, shift: jax.Array | None, coding: Coding, by_lookup: bool = False
) -> jax.Array:
    levels = (coding.grid.looked_up if by_lookup else coding.grid.decode)(codes, coding.wide)
    return levels if shift is None or coding.additive else levels - per_element(shift, coding)


def values_of(
    codes: jax.Array,
    scale: jax.Array,
    shift: jax.Array | None,
    coding: Coding,
    by_lookup: bool = False,
) -> jax.Array:
    """The numbers that unpacked codes stand for, in the wide dtype."""
    steps = _steps(codes, shift, coding, by_lookup)
    if shift is None or not coding.additive:
        return steps * per_element(scale, coding)
    # A group that spans more than the largest float is worked out in halves.
    reach = max(coding.grid.high, -coding.grid.low)
    share = jnp.where(jnp.abs(scale) > float(jnp.finfo(scale.dtype).max) / 2 / reach, 0.5, 1)
    product = steps * per_element(scale * share, coding)
    # The select keeps the compiler from fusing the product with the sum, which would round once
    # where other decoders round twice, and differently from one program to the next.
    total = jnp.where(jnp.isnan(product), jnp.nan, product) + per_element(shift * share, coding)
    return total * per_element(1 / share, coding)


def in_dtype(
    codes: jax.Array, scale: jax.Array, shift: jax.Array | None, coding: Coding
) -> jax.Array:
    """`values_of` in the array's own dtype."""
    values = values_of(codes, scale, shift, coding)
    if coding.dtype != coding.wide or coding.additive:
        return values.astype(coding.dtype)
    # The largest float, divided by a level and multiplied by it again, may round up to infinity.
    info = jnp.finfo(coding.wide)
    half = _steps(codes, shift, coding) * per_element(scale / 2, coding)
    barely = jnp.abs(half) <= float(info.max) / 2 * (1 + float(info.eps))
    return jnp.where(barely, jnp.clip(values, -info.max, info.max), values)
