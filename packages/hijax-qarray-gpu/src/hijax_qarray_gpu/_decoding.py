"""Codes to numbers, in registers and in float32, as `hijax.materialize` computes them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hijax_qarray_gpu import _instructions
from hijax_qarray_gpu._weights import Codes, Numbers


class Field(NamedTuple):
    """Codes that lie in the int32 `words`, from bit `start` on."""

    words: jax.Array
    start: int


@dataclasses.dataclass(frozen=True)
class Place:
    """Entries of the matrix `(outer, inner)` of a stack. `row` and `column` have `layout`."""

    outer: jax.Array
    inner: jax.Array
    row: jax.Array
    column: jax.Array
    layout: Any

    def index(self, shape: tuple[int, int], inners: int) -> jax.Array:
        """Where they are in a stack of matrices of this shape, in row-major order."""
        first = (self.outer * (shape[0] * inners) + self.inner) * shape[1]
        return self.row * (inners * shape[1]) + self.column + first


def divided(x: jax.Array, divisor: int) -> jax.Array:
    """For numbers that are not negative, which spares the corrections of `//`."""
    if divisor & (divisor - 1):
        return lax.div(x, jnp.int32(divisor))
    return x >> (divisor.bit_length() - 1)


def levels(codes: Codes, field: Field, layout: Any) -> jax.Array:
    (words, start), mask = field, 2**codes.bits - 1
    if codes.kind in ("int", "uint"):
        # Under an exponent that makes bit `start` worth one, the code is a float already. That takes
        # one logical operation and a subtraction, where a conversion runs at a quarter of their rate.
        sign, exponent = (mask + 1) // 2 if codes.kind == "int" else 0, 23 - start
        bits = (words & (mask << start)) ^ ((127 + exponent) << 23 | sign << start)
        return lax.bitcast_convert_type(bits, jnp.float32) - float(2**exponent + sign)
    code = (words >> start) & mask
    if codes.kind == "table":
        return _instructions.gather(codes.table, code, layout)
    # Both kinds of float8 fit in the fields of a float16, which every chip converts.
    half = lambda bits: lax.bitcast_convert_type(bits.astype(jnp.uint16), jnp.float16)
    if codes.kind == "e5m2":
        return half(code << 8).astype(jnp.float32)
    value = half((code & 0x7F) << 7 | (code & 0x80) << 8).astype(jnp.float32) * 256.0
    return jnp.where(code & 0x7F == 0x7F, jnp.float32(jnp.nan), value)


def scaled(codes: Codes, level: jax.Array, scale: jax.Array, shift: jax.Array | None) -> jax.Array:
    if shift is None:
        return level * scale
    return level * scale + shift if codes.is_additive else (level - shift) * scale


def scale_and_shift(codes: Codes, at: Place) -> tuple[jax.Array, jax.Array | None]:
    """Those of the blocks that hold these entries."""
    (rows, columns), (tall, wide) = codes.matrices.shape, codes.matrices.blocks
    blocks = dataclasses.replace(at, row=divided(at.row, tall), column=divided(at.column, wide))

    def read(part: Numbers | Codes) -> jax.Array:
        if isinstance(part, Codes):
            return scaled(part, _levels_at(part, blocks), *scale_and_shift(part, blocks))
        index = blocks.index((-(-rows // tall), -(-columns // wide)), codes.matrices.stack[1])
        values = _instructions.gather(part.values, index * part.stride + part.offset, at.layout)
        if part.are_exponents:
            return _power_of_two(values.astype(jnp.int32))
        is_integer = jnp.issubdtype(values.dtype, jnp.integer)
        return (values.astype(jnp.int32) if is_integer else values).astype(jnp.float32)

    return read(codes.scale), None if codes.shift is None else read(codes.shift)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """E8M0, whose least number is not normal in float32, and whose last code is NaN."""
    bits = exponent << 23
    bits = jnp.where((exponent == 0) | (exponent == 255), bits | 1 << 22, bits)
    return lax.bitcast_convert_type(bits, jnp.float32)


def _levels_at(codes: Codes, at: Place) -> jax.Array:
    """The levels of scattered entries, read a byte at a time."""
    shape, axis, bits = list(codes.matrices.shape), codes.matrices.packed_axis, codes.bits
    if axis is not None:
        count = 8 // min(bits & -bits, 8)
        shape[axis] = -(-shape[axis] // count) * count * bits // 8
    name = "column" if axis else "row"

    def byte_of(bit: jax.Array) -> jax.Array:
        place = dataclasses.replace(at, **{name: bit >> 3})
        index = place.index((shape[0], shape[1]), codes.matrices.stack[1])
        return _instructions.gather(codes.stored, index, at.layout).astype(jnp.int32)

    first = getattr(at, name) * bits
    words = byte_of(first)
    if 8 % bits:
        words |= byte_of(first + (bits - 1)) << 8
    return levels(codes, Field(words >> (first & 7), 0), at.layout)
