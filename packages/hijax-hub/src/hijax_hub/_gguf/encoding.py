"""The GGML type that holds a value exactly, and the value's bytes in it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, cast

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import hijax
from hijax_hub import _exact
from hijax_hub._codebook import Codebook
from hijax_hub._gguf import books
from hijax_hub._gguf.blocks import NVFP4_CODES, PLAIN, TQ2, TYPES, BlockType, Factor
from hijax_qarray import QArray, to_codes

_ADVICE = (
    'Quantize it along its last axis with group_size=32 and scale_dtype="float16", in "int4", '
    '"int5", "int8", "uint4", "uint5" or "iq4_nl"; or in "mxfp4"'
)
# For the scales and any offsets: a number for each block, and any small codes that it multiplies.
Factors = list[tuple[np.ndarray, np.ndarray | None]]


class Encoding(NamedTuple):
    """A type's name, a shape, and the function that gives the tensor as `[..., bytes in a row]`."""

    type: str
    shape: tuple[int, ...]
    encode: Callable[[], np.ndarray]


def choose(name: str, value: Any) -> Encoding:
    """Check all that can fail. The bytes come later, so that a writer holds one tensor at a time."""
    if isinstance(value, QArray | Codebook) and (kinds := books.candidates(value)):
        for kind in kinds:
            if books.encode(kind, value) is not None:
                return Encoding(kind.name, value.shape, functools.partial(_words, kind, value))
        reason = f"its codes are no longer words of {kinds[0].name}'s code book"
        _exact.refuse(name, value, reason, _ADVICE)
    if isinstance(value, QArray):
        return _quantized(name, value)
    _exact.check_is_array(name, value, _ADVICE)
    # The name leaves out the byte order, so an array of the other order is converted.
    dtype = value.dtype.name
    encode = lambda: np.atleast_1d(np.asarray(value, dtype, order="C")).view(np.uint8)
    for label in (label for label, plain in PLAIN.items() if plain == dtype):
        return Encoding(label, value.shape, encode)
    raise ValueError(
        f"{name!r} is {value.dtype}, which GGUF lacks. Convert it to float32 or int32."
    )


def _quantized(name: str, q: QArray) -> Encoding:
    def refuse(reason: str) -> NoReturn:
        _exact.refuse(name, q, f"GGUF {reason}", _ADVICE)

    if not q.ndim or q.shape[-1] % 32:
        raise ValueError(
            f"{name!r} has the shape {list(q.shape)}, and GGUF quantizes only rows that are a "
            "multiple of 32 long. Leave this tensor in floats."
        )
    if (nested := _two_level(q) or _nvfp4(q)) is not None:
        return nested
    if (q.blocks[-1] or 32) % 32:
        refuse("needs each 32 entries of a row to share a scale")
    spread = functools.partial(_exact.spread, q=q, group=32)
    if q.format_name == "mxfp4":
        exponents = spread(np.asarray(to_codes(q).scale))
        if (exponents == 255).any():
            refuse("cannot hold a scale of NaN")
        return Encoding(
            "MXFP4", q.shape, lambda: _blocks(TYPES["MXFP4"], _codes(q), [(exponents, None)])
        )

    factors: Factors = []
    for what, numbers in (("scales", q.scale), ("offsets", q.offset)):
        if numbers is not None:
            if (half := _halves(numbers)) is None:
                refuse(f"has float16 {what}, which would round these")
            factors.append((spread(half), None))
    if (q.format_name, q.blocks[-1], q.symmetric) == ("int2", 256, True) and not q.shape[-1] % 256:
        negated = -factors[0][0][..., ::8]
        return Encoding("TQ2_0", q.shape, lambda: _blocks(TQ2, 1 - _codes(q), [(negated, None)]))
    if q.format_name == "iq4_nl" and q.symmetric:
        return Encoding("IQ4_NL", q.shape, lambda: _blocks(TYPES["IQ4_NL"], _codes(q), factors))
    if (span := _exact.integer_range(q)) is None:
        refuse(f"has no type with the levels of {q.format_name}")
    zeros = np.zeros((), np.int16)
    if q.zero_point is not None:
        if (whole := _exact.converted(q.zero_point, np.int16)) is None:
            refuse("has no zero points that are fractions")
        zeros = spread(whole)
    low, high = span[0] - int(zeros.max()), span[1] - int(zeros.min())
    # A zero point moves into the codes, which may then need another bit.
    for kind in ("Q4_0", "Q5_0", "Q8_0") if q.offset is None else ("Q4_1", "Q5_1"):
        size = 2 ** TYPES[kind].codes.bits
        least = -size // 2 if q.offset is None else 0
        if least <= low and high < least + size:
            return Encoding(
                kind, q.shape, functools.partial(_integers, TYPES[kind], q, zeros, factors)
            )
    refuse(f"has no type for codes from {low} to {high}" + " with offsets" * (q.offset is not None))


def _halves(numbers: ArrayLike) -> np.ndarray | None:
    """The numbers in float16, if that changes none but those of dead groups, and those by a trifle.

    Trained weights have groups that are all but zero, whose scales lie below float16's normal range.
    """
    wide, half = np.asarray(numbers, np.float64), np.finfo(np.float16)
    if np.abs(wide).max(initial=0) > 2**11 * float(half.smallest_subnormal):
        is_dead = np.abs(wide) < float(half.smallest_normal)
        wide = np.where(is_dead, np.where(is_dead, wide, 0).astype(np.float16), wide)
    return _exact.converted(wide, np.float16)


def _two_level(q: QArray) -> Encoding | None:
    """A K-quant or IQ4_XS, if the scales are quantized exactly as that type's are."""
    found = to_codes(q)
    stored = found.scale, found.offset
    if not isinstance(found.scale, QArray) or found.zero_point is not None:
        return None
    along_rows = lambda count: (1,) * (q.ndim - 1) + (count,)

    def fits(factor: Factor | None, part: Any) -> bool:
        if factor is None or factor.codes is None or not isinstance(part, QArray):
            return factor is None and part is None
        layout = part.format_name, part.blocks, part.symmetric, part.dtype
        expected = factor.codes.format, along_rows(factor.codes.count), True, np.float32
        return layout == expected and _exact.converted(part.scale, np.float16) is not None

    for name, kind in TYPES.items():
        same = (q.format_name, q.blocks) == (kind.codes.format, along_rows(kind.group))
        whole = q.shape[-1] % kind.codes.count == 0
        if same and whole and all(map(fits, (kind.scale, kind.offset), stored)):
            parts = [part for part in stored if isinstance(part, QArray)]
            return Encoding(name, q.shape, functools.partial(_nested, kind, q, parts))
    return None


def _nvfp4(q: QArray) -> Encoding | None:
    """NVFP4, if it has no factor for the whole tensor, for which GGUF's blocks have no room."""
    along_rows = (1,) * (q.ndim - 1) + (16,)
    if (q.format_name, q.blocks, q.symmetric) != ("nvfp4", along_rows, True) or q.shape[-1] % 64:
        return None
    sizes = _exact.converted(hijax.materialize(to_codes(q).scale), jnp.float8_e4m3fn)
    if sizes is None or (sizes.view(np.uint8) >= 0x7F).any():
        return None

    def encode() -> np.ndarray:
        blocks = np.zeros((*q.shape[:-1], q.shape[-1] // 64, 36), np.uint8)
        blocks[..., :4] = sizes.view(np.uint8).reshape(*blocks.shape[:-1], 4)
        NVFP4_CODES.write(blocks, _codes(q))
        return blocks.reshape(*q.shape[:-1], -1)

    return Encoding("NVFP4", q.shape, encode)


def _words(kind: books.BookType, value: QArray | Codebook) -> np.ndarray:
    return cast(np.ndarray, books.encode(kind, value))


def _nested(kind: BlockType, q: QArray, parts: list[QArray]) -> np.ndarray:
    return _blocks(kind, _codes(q), [(np.asarray(part.scale), _codes(part)) for part in parts])


def _codes(q: QArray) -> np.ndarray:
    return np.asarray(to_codes(q).codes)


def _integers(kind: BlockType, q: QArray, zeros: np.ndarray, factors: Factors) -> np.ndarray:
    codes = _codes(q).reshape(*q.shape[:-1], -1, 32)
    # The arithmetic wraps around, and the result is known to fit.
    return _blocks(kind, codes.view(np.uint8) - zeros.astype(np.uint8)[..., None], factors)


def _blocks(kind: BlockType, codes: np.ndarray, factors: Factors) -> np.ndarray:
    blocks = np.zeros((*factors[0][0].shape, kind.size), np.uint8)
    kind.codes.write(blocks, codes)
    for factor, (numbers, small) in zip(kind.factors, factors, strict=True):
        factor.write(blocks, numbers, small)
    return blocks.reshape(*blocks.shape[:-2], -1)
