"""GGML's types whose blocks hold words of a code book: IQ1, IQ2 and IQ3.

Each is described by where its fields' bits are, which serves reading and writing alike. The words
have few distinct entries, so a tensor becomes a `QArray` with those as its table of levels.
"""

import dataclasses
import functools
from collections.abc import Iterable

import jax
import numpy as np

import hijax
from hijax_hub._codebook import BLOCK, Codebook, book
from hijax_qarray import QArray, from_codes, to_codes


def _bits(starts: Iterable[int], width: int) -> np.ndarray:
    """Numbers of `width` bits that begin at these bits of a block, as `[numbers, bits]`."""
    return np.array(list(starts))[:, None] + np.arange(width)


def _run(byte: int, count: int, width: int, stride: int | None = None, skip: int = 0) -> np.ndarray:
    """`count` numbers, `stride` bits apart, from bit `skip` of a byte on."""
    return _bits(8 * byte + skip + (stride or width) * np.arange(count), width)


def _fours(byte: int, count: int, width: int, stride: int) -> np.ndarray:
    """Runs of four numbers, which begin `stride` bits apart."""
    return _bits((8 * byte + stride * n + width * i for n in range(count) for i in range(4)), width)


def _read(blocks: np.ndarray, places: np.ndarray) -> np.ndarray:
    """From `[..., blocks, bytes]` to `[..., blocks, numbers]`."""
    numbers: np.ndarray = np.zeros((), np.uint16)
    for low, place in enumerate(places.T):
        shifts = (place % 8).astype(np.uint8).reshape((1,) * (blocks.ndim - 1) + (-1,))
        numbers = (
            numbers | (blocks.take(place // 8, axis=-1) >> shifts & 1).astype(np.uint16) << low
        )
    return numbers


@dataclasses.dataclass(frozen=True, eq=False)
class BookType:
    """A block of `size` bytes. An entry is its word's, times its sign, its group's step and `d`.

    Attributes:
        signs: Eight bits for each eight entries; or seven, and the eighth makes their sum even.
        steps: Each group's step is the odd number `2 * code + 1`, times `unit`.
        delta: IQ1 has no signs, and adds this to a group's words or, by a fourth bit of the step,
            subtracts it. That is the same as negating both the words and the step, and adding it.
    """

    name: str
    size: int
    words: np.ndarray
    signs: np.ndarray | None
    steps: np.ndarray
    unit: float = 1
    delta: float = 0
    d: np.ndarray = dataclasses.field(default_factory=lambda: _run(0, 1, 16))

    @property
    def group(self) -> int:
        return BLOCK // len(self.steps)

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return np.unique(book(self.name))

    @functools.cached_property
    def levels(self) -> tuple[float, ...]:
        """The sizes and then their negatives, each filled up to a power of two."""
        half = np.pad(self.sizes, (0, -len(self.sizes) % 4), "edge")
        return tuple((half + self.delta if self.delta else np.append(half, -half)).tolist())

    @functools.cached_property
    def step_levels(self) -> tuple[float, ...]:
        odd = 2 * np.arange(16) + 1
        return tuple((np.append(odd[:8], -odd[:8]) if self.delta else odd * self.unit).tolist())

    @functools.cached_property
    def ranks(self) -> np.ndarray:
        """The book, with each entry as its place among `sizes`."""
        return np.searchsorted(self.sizes, book(self.name)).astype(np.uint8)


def _joined(*fields: np.ndarray) -> np.ndarray:
    return np.concatenate(fields, axis=1)


_ALL = [
    BookType(
        "IQ2_XXS", 66, _fours(2, 8, 8, 64), _fours(6, 8, 7, 64), _run(6, 8, 4, 64, 28), unit=1 / 8
    ),
    BookType("IQ2_XS", 74, _run(2, 32, 9, 16), _run(2, 32, 7, 16, 9), _run(66, 16, 4), unit=1 / 8),
    BookType(
        "IQ2_S",
        82,
        _joined(_run(2, 32, 8), _run(66, 32, 2)),
        _run(34, 32, 8),
        _run(74, 16, 4),
        unit=1 / 8,
    ),
    BookType(
        "IQ3_XXS", 98, _run(2, 64, 8), _fours(66, 8, 7, 32), _run(66, 8, 4, 32, 28), unit=1 / 4
    ),
    BookType(
        "IQ3_S", 110, _joined(_run(2, 64, 8), _run(66, 64, 1)), _run(74, 32, 8), _run(106, 8, 4)
    ),
    BookType(
        "IQ1_S",
        50,
        _joined(_run(2, 32, 8), _fours(34, 8, 3, 16)),
        None,
        _run(34, 8, 4, 16, 12),
        delta=1 / 8,
    ),
    BookType(
        "IQ1_M",
        56,
        _joined(_run(0, 32, 8), _run(32, 32, 3, 4)),
        None,
        # Two words share a step, and each has its own sign for the delta.
        _joined(_fours(48, 4, 3, 16).repeat(2, axis=0), _run(32, 32, 1, 4, 3)),
        delta=1 / 8,
        d=_run(48, 4, 4, 16, 12).reshape(1, 16),
    ),
]
TYPES = {kind.name: kind for kind in _ALL}


def decode(rows: np.ndarray, *, name: str) -> QArray | Codebook:
    """The value of a tensor's bytes, which are `[..., bytes in a row]`."""
    kind, xp = TYPES[name], rows.__array_namespace__()
    blocks = rows.reshape(*rows.shape[:-1], -1, kind.size)
    field = lambda places: _read(blocks, places).reshape(*rows.shape[:-1], -1)
    words, steps = field(kind.words), field(kind.steps).astype(np.uint8)
    scales = from_codes(
        steps,
        field(kind.d).view(np.float16),
        format="table",
        levels=kind.step_levels,
        blocks=(len(kind.steps),),
    )
    if kind.signs is not None:
        signs = field(kind.signs).astype(np.uint8)
        if kind.signs.shape[1] == 7:
            signs = signs | (xp.bitwise_count(signs) & 1) << 7
        if name == "IQ2_XXS":
            return hijax.pack(Codebook, *jax.device_put((words.astype(np.uint8), signs)), scales)
    codes = xp.asarray(kind.ranks)[words].reshape(*rows.shape[:-1], -1)
    if kind.signs is None:
        codes = xp.where(xp.repeat(steps >= 8, kind.group, axis=-1), 2 - codes, codes)
    else:
        codes = codes | xp.unpackbits(signs, axis=-1, bitorder="little") * (len(kind.levels) // 2)
    return from_codes(codes, scales, format="table", levels=kind.levels, blocks=(kind.group,))


def candidates(value: QArray | Codebook) -> list[BookType]:
    """The types whose `decode` gives this layout. Two have the same one, and differ in their books."""
    if isinstance(value, Codebook):
        scales, kinds = value.scales, [TYPES["IQ2_XXS"]]
    elif value.format_name == "table" and value.symmetric and set(value.blocks[:-1]) <= {1}:
        scales, layout = hijax.unpack(value)[1], (value.levels, value.blocks[-1])
        kinds = [kind for kind in _ALL if (kind.levels, kind.group) == layout]
    else:
        return []
    if not isinstance(scales, QArray) or not scales.symmetric or value.shape[-1] % BLOCK:
        return []
    found = scales.levels, scales.blocks, hijax.unpack(scales)[1].dtype
    along_rows = lambda count: (1,) * (value.ndim - 1) + (count,)
    return [k for k in kinds if found == (k.step_levels, along_rows(len(k.steps)), np.float16)]


def encode(kind: BookType, value: QArray | Codebook) -> np.ndarray | None:
    """Undo `decode`, or return None if the codes have left the book, as training makes them do."""
    scales = to_codes(hijax.unpack(value)[-1])
    steps = np.asarray(scales.codes)
    if isinstance(value, Codebook):
        words, signs = np.asarray(value.words), np.asarray(value.signs)
    else:
        codes, half = np.asarray(to_codes(value).codes), len(kind.levels) // 2
        signs = np.packbits(codes >= half, axis=-1, bitorder="little")
        if kind.signs is None:
            ranks = np.where(np.repeat(steps >= 8, kind.group, axis=-1), 2 - codes, codes)
        else:
            ranks = codes % half
        words = _numbers(kind.ranks, ranks.reshape(*codes.shape[:-1], -1, kind.ranks.shape[1]))
    d = np.asarray(scales.scale).view(np.uint16)
    bits = np.zeros((*d.shape, 8 * kind.size), np.uint8)
    for places, numbers in (
        (kind.d, d),
        (kind.words, words),
        (kind.signs, signs),
        (kind.steps, steps),
    ):
        for low, place in enumerate(() if places is None else places.T):
            bits[..., place] = numbers.reshape(*d.shape, -1) >> low & 1
    rows = np.packbits(bits, axis=-1, bitorder="little").reshape(*d.shape[:-1], -1)
    return rows if _same(value, decode(rows, name=kind.name)) else None


def _numbers(words: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each wanted word is in a book. One that it lacks gets the number of some other."""
    as_number = lambda x: np.ascontiguousarray(x).view(f"u{x.shape[-1]}")[..., 0]
    order = np.argsort(keys := as_number(words))
    return order[np.searchsorted(keys[order], as_number(wanted)).clip(max=len(order) - 1)]


def _same(a: QArray | Codebook, b: QArray | Codebook) -> bool:
    if isinstance(b, Codebook) and not isinstance(a, Codebook):
        b = b.expanded()
    parts = (jax.tree.leaves(hijax.to_arrays(x)) for x in (a, b))
    return all(np.asarray(x).tobytes() == np.asarray(y).tobytes() for x, y in zip(*parts))
