"""Codes of fewer than 8 bits, as a little-endian stream of bits along one axis.

Code `i` takes the bits from `i * bits` on, and bit `n` of the stream is bit `n % 8` of byte
`n // 8`. A *pack* is the shortest run of codes that fills whole bytes: 4 codes in a byte at 2 bits,
2 in a byte at 4, 4 in 3 bytes at 6, and 8 in `bits` bytes at odd widths. Zeros fill the last pack.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hijax_qarray._codec.axes import in_groups, replaced, ungrouped

Bytes = TypeVar("Bytes", jax.Array, np.ndarray)


def codes_per_pack(bits: int) -> int:
    return 8 // math.gcd(bits, 8)


def bytes_per_pack(bits: int) -> int:
    return bits // math.gcd(bits, 8)


def packed_size(count: int, bits: int) -> int:
    """The bytes that `count` codes take."""
    return -(-count // codes_per_pack(bits)) * bytes_per_pack(bits)


def _bytes_of(codes: Sequence[Bytes], bits: int) -> list[Bytes]:
    """The bytes of a pack, from its codes."""
    parts: list[list[Bytes]] = [[] for _ in range(bytes_per_pack(bits))]
    for n, code in enumerate(codes):
        byte, shift = divmod(n * bits, 8)
        parts[byte].append(code << shift if shift else code)
        if shift + bits > 8:
            parts[byte + 1].append(code >> (8 - shift))
    return [functools.reduce(operator.or_, own) for own in parts]


@functools.partial(jax.jit, static_argnums=(1, 2))
def pack(codes: jax.Array, axis: int, bits: int) -> jax.Array:
    packs = in_groups(codes, axis, count := codes_per_pack(bits))
    lanes = [lax.index_in_dim(packs, n, axis + 1, keepdims=False) for n in range(count)]
    stored = jnp.stack(_bytes_of(lanes, bits), axis + 1)
    return ungrouped(stored, axis, packed_size(codes.shape[axis], bits))


def pack_on_host(codes: np.ndarray, axis: int, bits: int) -> np.ndarray:
    """`pack` in NumPy, which compiles nothing. The codes may be signed."""
    count, size = codes_per_pack(bits), codes.shape[axis]
    if size % count:
        codes = np.pad(codes, replaced(((0, 0),) * codes.ndim, axis, (0, -size % count)))
    every = lambda n, step: (slice(None),) * axis + (slice(n, None, step),)
    stored = np.empty(replaced(codes.shape, axis, packed_size(size, bits)), np.uint8)
    lanes = [codes[every(n, count)].astype(np.uint8) for n in range(count)]
    for lane in lanes:
        lane &= 2**bits - 1
    for n, byte in enumerate(_bytes_of(lanes, bits)):
        stored[every(n, bytes_per_pack(bits))] = byte
    return stored


def unpack(stored: jax.Array, axis: int, bits: int, size: int) -> jax.Array:
    count, width = codes_per_pack(bits), bytes_per_pack(bits)
    packs = in_groups(stored, axis, width)
    along = lambda x: x.reshape(replaced((1,) * stored.ndim, axis, 1, count))
    starts = np.arange(count) * bits
    if width == 1:
        return ungrouped((packs >> along(starts.astype(np.uint8))) & (2**bits - 1), axis, size)

    def word(first: int) -> jax.Array:
        own = range(first, min(first + 4, width))
        parts = [lax.index_in_dim(packs, n, axis + 1).astype(jnp.uint32) for n in own]
        return functools.reduce(operator.or_, (part << 8 * n for n, part in enumerate(parts)))

    # Each code lies within the pack's first four bytes or its last four.
    late, words = starts + bits > 32, word(0)
    if late.any():
        words = jnp.where(along(late), word(width - 4), words)
    shifts = (starts - late * 8 * (width - 4)).astype(np.uint32)
    return ungrouped(((words >> along(shifts)) & (2**bits - 1)).astype(jnp.uint8), axis, size)


def lanes(stored: jax.Array, axis: int, bits: int) -> list[jax.Array]:
    """For each place in a pack, the codes that lie there, as int32."""
    width = bytes_per_pack(bits)
    packs = in_groups(stored, axis, width)
    bytes_ = [lax.index_in_dim(packs, n, axis + 1, False).astype(jnp.int32) for n in range(width)]

    def lane(byte: int, shift: int) -> jax.Array:
        low = bytes_[byte] >> shift
        return (low | bytes_[byte + 1] << 8 - shift if shift + bits > 8 else low) & (2**bits - 1)

    return [lane(*divmod(n * bits, 8)) for n in range(codes_per_pack(bits))]


def take(stored: jax.Array, indices: jax.Array, axis: int, bits: int) -> jax.Array:
    """The unpacked codes at these positions along the packed axis."""
    indices, count = indices.astype(jnp.int32), codes_per_pack(bits)
    start = indices % count * bits
    byte = indices // count * bytes_per_pack(bits) + start // 8
    read = lambda at: jnp.take(stored, at, axis=axis, mode="clip").astype(jnp.uint16)
    word = read(byte) if 8 % bits == 0 else read(byte) | read(byte + 1) << 8
    shift = (start % 8).astype(jnp.uint16).reshape(replaced((1,) * stored.ndim, axis, start.size))
    return ((word >> shift) & (2**bits - 1)).astype(jnp.uint8)
