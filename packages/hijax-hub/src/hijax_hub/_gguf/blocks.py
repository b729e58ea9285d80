"""GGML's quantized types, as data: where each block keeps its codes and scales."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from hijax_hub import _bits
from hijax_hub._gguf import books
from hijax_qarray import from_codes


class Piece(NamedTuple):
    """`width` bits of each of a block's codes: for each code, a byte of the block and a shift."""

    width: int
    places: tuple[tuple[int, int], ...]


def planes(start: int, size: int, width: int, run: int) -> Piece:
    """`size` bytes, in runs of `run`. A run holds that many codes in its lowest bits, and so on up."""
    runs, shifts = range(start, start + size, run), range(0, 8, width)
    return Piece(
        width, tuple((at + i, shift) for at in runs for shift in shifts for i in range(run))
    )


def _join(width: int, *spans: tuple[int, int]) -> Piece:
    """Four consecutive bytes from each `(start, shift)`."""
    return Piece(width, tuple((start + i, shift) for start, shift in spans for i in range(4)))


@dataclasses.dataclass(frozen=True)
class Field:
    """Codes in a `QArray` format, whose bits are in pieces, lowest first.

    Those of `intN` have half their range added, except that `int8` is two's complement.
    """

    format: str
    pieces: tuple[Piece, ...]

    @property
    def count(self) -> int:
        return len(self.pieces[0].places)

    @property
    def bits(self) -> int:
        return sum(piece.width for piece in self.pieces)

    def read(self, blocks: np.ndarray) -> np.ndarray:
        """From `[..., blocks, bytes]` to `[..., codes]`."""
        codes, low = np.uint8(0), 0
        for width, places in self.pieces:
            where, shifts = np.array(places).T
            shifts = shifts.astype(np.uint8).reshape((1,) * (blocks.ndim - 1) + (-1,))
            codes = codes | (blocks.take(where, axis=-1) >> shifts & 2**width - 1) << low
            low += width
        flat = codes.reshape(*blocks.shape[:-2], blocks.shape[-2] * self.count)
        if self.format == "int8":
            return flat.view(np.int8)
        return _bits.signed(flat, self.bits) if self.format.startswith("int") else flat

    def write(self, blocks: np.ndarray, codes: np.ndarray) -> None:
        """Undo `read`, into blocks that start as zeros."""
        codes = codes.astype(np.uint8).reshape(*blocks.shape[:-1], self.count)
        if self.format.startswith("int") and self.format != "int8":
            codes = codes + np.uint8(2 ** (self.bits - 1))
        for width, places in self.pieces:
            where, shifts = np.array(places).T
            for shift in set(shifts.tolist()):
                chosen = shifts == shift
                blocks[..., where[chosen]] |= (codes[..., chosen] & 2**width - 1) << shift
            codes = codes >> width


def field(format: str, *pieces: Piece) -> Field:
    return Field(format, pieces)


@dataclasses.dataclass(frozen=True)
class Factor:
    """A block's scale or offset: a float16 at `start`, or one times a small code for each group."""

    start: int
    codes: Field | None = None
    negated: bool = False
    dtype: type[np.generic] = np.float16

    def _bytes(self) -> slice:
        return slice(self.start, self.start + np.dtype(self.dtype).itemsize)

    def read(self, blocks: np.ndarray) -> Any:
        number = blocks[..., self._bytes()].copy().view(self.dtype)[..., 0]
        if self.codes is None:
            return number
        return from_codes(
            self.codes.read(blocks),
            -number if self.negated else number,
            format=self.codes.format,
            blocks=(self.codes.count,),
        )

    def write(self, blocks: np.ndarray, number: np.ndarray, codes: np.ndarray | None) -> None:
        number = np.ascontiguousarray(-number if self.negated else number, self.dtype)
        blocks[..., self._bytes()] = number[..., None].view(np.uint8)
        if self.codes is not None and codes is not None:
            self.codes.write(blocks, codes)


@dataclasses.dataclass(frozen=True)
class BlockType:
    """A block of `size` bytes, whose entries are `level(code) * scale + offset`."""

    size: int
    codes: Field
    scale: Factor
    offset: Factor | None = None

    @property
    def group(self) -> int:
        """How many entries share a scale."""
        return self.codes.count // (self.scale.codes.count if self.scale.codes else 1)

    @property
    def factors(self) -> Iterable[Factor]:
        return filter(None, (self.scale, self.offset))


def _decode(rows: np.ndarray, *, name: str) -> Any:
    kind = TYPES[name]
    blocks = rows.reshape(*rows.shape[:-1], rows.shape[-1] // kind.size, kind.size)
    return from_codes(
        kind.codes.read(blocks),
        kind.scale.read(blocks),
        offset=kind.offset.read(blocks) if kind.offset else None,
        format=kind.codes.format,
        blocks=(kind.group,),
    )


# Q4_K and Q5_K keep eight scales and eight minimums of 6 bits in the twelve bytes from 4 on. The
# first four of each have a byte. The last four have a nibble, and the spare bits of those bytes.
_K_SCALES = Factor(0, field("uint6", _join(4, (4, 0), (12, 0)), _join(2, (4, 4), (4, 6))))
_K_MINIMUMS = Factor(2, field("uint6", _join(4, (8, 0), (12, 4)), _join(2, (8, 4), (8, 6))), True)
_Q2_SCALES = Factor(80, field("uint4", _join(4, (0, 0), (4, 0), (8, 0), (12, 0))))
_Q2_MINIMUMS = Factor(82, field("uint4", _join(4, (0, 4), (4, 4), (8, 4), (12, 4))), True)

TYPES = {
    "Q4_0": BlockType(18, field("int4", planes(2, 16, 4, 16)), Factor(0)),
    "Q4_1": BlockType(20, field("uint4", planes(4, 16, 4, 16)), Factor(0), Factor(2)),
    "Q5_0": BlockType(22, field("int5", planes(6, 16, 4, 16), planes(2, 4, 1, 1)), Factor(0)),
    "Q5_1": BlockType(
        24, field("uint5", planes(8, 16, 4, 16), planes(4, 4, 1, 1)), Factor(0), Factor(2)
    ),
    "Q8_0": BlockType(34, field("int8", planes(2, 32, 8, 32)), Factor(0)),
    "Q2_K": BlockType(84, field("uint2", planes(16, 64, 2, 32)), _Q2_SCALES, _Q2_MINIMUMS),
    "Q3_K": BlockType(
        110,
        field("int3", planes(32, 64, 2, 32), planes(0, 32, 1, 32)),
        Factor(108, field("int6", planes(96, 8, 4, 8), planes(104, 4, 2, 4))),
    ),
    "Q4_K": BlockType(144, field("uint4", planes(16, 128, 4, 32)), _K_SCALES, _K_MINIMUMS),
    "Q5_K": BlockType(
        176, field("uint5", planes(48, 128, 4, 32), planes(16, 32, 1, 32)), _K_SCALES, _K_MINIMUMS
    ),
    "Q6_K": BlockType(
        210,
        field("int6", planes(0, 128, 4, 64), planes(128, 64, 2, 32)),
        Factor(208, field("int8", planes(192, 16, 8, 16))),
    ),
    "IQ4_NL": BlockType(18, field("iq4_nl", planes(2, 16, 4, 16)), Factor(0)),
    "IQ4_XS": BlockType(
        136,
        field("iq4_nl", planes(8, 128, 4, 16)),
        Factor(0, field("int6", planes(4, 4, 4, 1), planes(2, 2, 2, 1))),
    ),
    "MXFP4": BlockType(17, field("mxfp4", planes(1, 16, 4, 16)), Factor(0, dtype=np.uint8)),
}


def _ternary(blocks: np.ndarray, digits: np.ndarray) -> Any:
    """The entries are `(digit - 1) * d`. TQ2_0 also has the digit 3, and `int2` has -2 but no 2."""
    codes = 1 - digits.astype(np.int8).reshape(*blocks.shape[:-2], -1)
    return from_codes(
        codes, -Factor(blocks.shape[-1] - 2).read(blocks), format="int2", blocks=(256,)
    )


def _tq1(rows: np.ndarray) -> Any:
    """A byte is a fraction in base 3, and multiplying by 3 brings its next digit to the front."""
    blocks = rows.reshape(*rows.shape[:-1], -1, 54)
    runs = (0, 32, 5), (32, 16, 5), (48, 4, 4)
    places = [(at + i, 3**n) for at, run, count in runs for n in range(count) for i in range(run)]
    where, powers = np.array(places).T
    powers = powers.astype(np.uint8).reshape((1,) * (blocks.ndim - 1) + (-1,))
    return _ternary(blocks, (blocks.take(where, axis=-1) * powers).astype(np.uint16) * 3 >> 8)


TQ2 = BlockType(66, field("uint2", planes(0, 64, 2, 32)), Factor(64))
NVFP4_CODES = field("nvfp4", planes(4, 32, 4, 8))


def _tq2(rows: np.ndarray) -> Any:
    blocks = rows.reshape(*rows.shape[:-1], -1, TQ2.size)
    return _ternary(blocks, TQ2.codes.read(blocks))


def _nvfp4(rows: np.ndarray) -> Any:
    """Four scales, as 8-bit floats without their signs, and four groups of 16 codes."""
    blocks = rows.reshape(*rows.shape[:-1], -1, 36)
    stored = blocks[..., :4].reshape(*rows.shape[:-1], -1)
    sizes = rows.__array_namespace__().where(stored == 0x7F, 0, stored & 0x7F)  # NaN counts as 0.
    scales = from_codes(sizes, 1.0, format="fp8_e4m3", blocks=(None,) * rows.ndim)
    return from_codes(NVFP4_CODES.read(blocks), scales, format="nvfp4", blocks=(16,))


# From a tensor's bytes, as `[..., bytes in a row]`, to its value.
DECODERS: dict[str, Callable[[np.ndarray], Any]] = {
    **{name: functools.partial(_decode, name=name) for name in TYPES},
    **{name: functools.partial(books.decode, name=name) for name in books.TYPES},
    **{"TQ1_0": _tq1, "TQ2_0": _tq2, "NVFP4": _nvfp4},
}

PLAIN = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F64": "float64",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
