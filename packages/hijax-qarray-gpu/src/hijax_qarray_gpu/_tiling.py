"""How the kernel cuts a product into work for thread blocks.

The kernel reads the codes as 16-bit words. A *cell* is the smallest rectangle of a matrix whose
codes fill whole words: 1 by 4 entries for 4 bits that are packed along a row, 2 by 2 if they are
packed down a column, and 1 by 16, in three words, for 3 bits along a row. The entries at one place
of every cell make a *plane*, which is an ordinary matrix. So the kernel never interleaves codes.
It multiplies plane by plane, and the small operand and the result are rearranged to match.

Sizes here count cells, unless they say otherwise.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import TypeVar

import jax.numpy as jnp
import numpy as np

from hijax_qarray.kernels import Chip, Declined, Matrices

T = TypeVar("T")
#: The outputs and the terms that one matrix instruction takes from the weight.
OUTPUTS, TERMS = 64, 16

_SHARED_BYTES = 96 * 1024
# For each thread. The decoding needs most of the other 127.
_ACCUMULATORS = 128
# Several blocks on a multiprocessor hide each other's waits for memory.
_BLOCKS_PER_CORE = 4
_MOST_UNROLLED = _MOST_SPLITS = 16


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Everything that the kernel is compiled for, apart from the kinds of codes and scales.

    Attributes:
        matrices: The weight's layout.
        bits: The width of a code.
        dtype: What the matrix units multiply.
        x_parts: 2 if the other operand is the sum of two arrays of that dtype, and otherwise 1.
        weight_parts: The same for the decoded weight.
        rows: The rows of the other operand that a block takes.
        outputs: The cells along the free axis that a block takes.
        terms: The cells along the contracted axis that it takes at each step.
        splits: How many blocks share each sum.
        capability: The chip's.
    """

    matrices: Matrices
    bits: int
    dtype: np.dtype
    x_parts: int
    weight_parts: int
    capability: int
    rows: int = 8
    outputs: int = OUTPUTS
    terms: int = TERMS
    splits: int = 1

    @property
    def cell(self) -> tuple[int, int]:
        """The rows and columns of entries in a cell."""
        if self.matrices.packed_axis == 0:
            return 8 // math.gcd(self.bits, 8), 2
        return 1, 16 // math.gcd(self.bits, 16)

    @property
    def words(self) -> int:
        """How many words a cell fills."""
        return math.prod(self.cell) * self.bits // 16

    @property
    def lanes(self) -> tuple[int, int]:
        """A cell's entries along the free axis and along the contracted one."""
        return self.oriented(self.cell)

    @property
    def cells(self) -> tuple[int, int]:
        """A matrix's cells along the free axis and along the contracted one."""
        (rows, columns), (tall, wide) = self.matrices.shape, self.cell
        return self.oriented((rows // tall, columns // wide))

    @property
    def tiles(self) -> int:
        """How many blocks cover the free axis. The last one overlaps its neighbour if it must."""
        return -(-self.cells[0] // self.outputs)

    @property
    def steps(self) -> int:
        """The steps of each block."""
        return -(-self.cells[1] // (self.terms * self.splits))

    @property
    def x_height(self) -> int:
        """The rows of the other operand's tile, which has each part of each lane, one below another."""
        height = self.x_parts * self.lanes[1] * self.rows
        # Ampere's copies share the tiles of eight rows among four warps.
        multiple = 8 if self.capability >= 90 else 32 * TERMS // self.terms
        return -(-height // multiple) * multiple

    @property
    def x_width(self) -> int:
        """The entries across each tile of shared memory that holds it."""
        return TERMS if self.capability < 90 and self.x_height % 32 else self.terms

    @property
    def is_strided(self) -> bool:
        """Whether a cell's words are neighbours, so that those of one plane are not."""
        return self.matrices.packed_axis == 1 and self.words > 1

    @property
    def swizzled_width(self) -> int:
        """The words across a tile of shared memory. Every copy must start at a multiple of it."""
        (rows, columns), across = (
            self.oriented((self.outputs, self.terms)),
            self.oriented(self.cells)[1],
        )
        return math.gcd(columns, across, 32 if self.capability < 90 and rows < 32 else 64)

    @property
    def is_copied(self) -> bool:
        """Whether the codes can come through shared memory. Otherwise threads load their own."""
        rows, across = self.oriented(self.cells)
        if not self.is_strided:
            return rows % 8 == 0 and self.swizzled_width >= 16
        width = self.oriented((self.outputs, self.terms))[1] * self.words
        return self.capability >= 90 and across * self.words % 8 == 0 and width <= 256

    @property
    def words_across(self) -> int:
        return self.words if self.is_strided else 1

    @property
    def uses_wgmma(self) -> bool:
        """Hopper's own instruction spares loading the other operand, which pays with many rows."""
        return self.capability // 10 == 9 and self.rows > 16

    @property
    def stage_bytes(self) -> int:
        return 2 * self.terms * (self.x_height + self.outputs * self.words * self.is_copied)

    @property
    def stages(self) -> int:
        """How many steps' copies are in flight."""
        return min(4, _SHARED_BYTES // self.stage_bytes)

    def oriented(self, pair: Sequence[T]) -> tuple[T, T]:
        """`(rows, columns)` as `(free, contracted)`, or the reverse."""
        return (pair[0], pair[1]) if self.matrices.contract else (pair[1], pair[0])


def most_rows(chip: Chip) -> int:
    """Beyond this, decoding the weight once for XLA's own dot should be faster."""
    return 256 if (chip.capability or 0) // 10 == 9 else 64


def tile(
    matrices: Matrices,
    bits: int,
    dtypes: tuple[np.dtype, np.dtype],
    rows: int,
    runs: int,
    chip: Chip,
) -> Tiling:
    """The tiling for `runs` products of `rows` rows. `dtypes` are the operand's and the weight's."""
    # The matrix units have no float32. A sum of two bfloat16 arrays has 16 bits, which is more than
    # the 11 of the TF32 that XLA would use.
    dtype = jnp.dtype(jnp.float16 if set(dtypes) == {np.dtype(np.float16)} else jnp.bfloat16)
    x_parts, weight_parts = (1 + (own != dtype) for own in dtypes)
    tiling = Tiling(matrices, bits, dtype, x_parts, weight_parts, chip.capability or 0)
    if any(size % count for size, count in zip(matrices.shape, tiling.cell)):
        raise Declined(f"the weight's matrices are no multiple of {tiling.cell} entries")
    (free, contracted), lanes = tiling.cells, tiling.lanes
    if free < OUTPUTS or contracted < TERMS:
        least = f"{OUTPUTS * lanes[0]} outputs and {TERMS * lanes[1]} inputs"
        raise Declined(f"the kernel needs at least {least} of this format")

    # A thread holds half an accumulator for each row, lane and 64 outputs.
    most = min(2 * _ACCUMULATORS // lanes[0], 512 // (x_parts * lanes[1]), most_rows(chip))
    height = -(-rows // (8 * -(-rows // most))) * 8
    # Each block reads all of the other operand, so with many rows there should be fewer blocks.
    is_tall = height > 16 and lanes[0] == 1 and height <= _ACCUMULATORS and free >= 2 * OUTPUTS
    tiling = dataclasses.replace(tiling, rows=height, outputs=OUTPUTS * (1 + is_tall))
    for terms in 32, 64:
        wider = dataclasses.replace(tiling, terms=terms)
        unrolled = math.prod(lanes) * (terms // TERMS) * (1 + is_tall)
        is_even = contracted % terms == 0 or contracted >= 8 * terms
        if is_even and unrolled <= _MOST_UNROLLED and wider.stages == 4:
            tiling = wider

    blocks = tiling.tiles * runs * -(-rows // height)
    # The partial results stay under an eighth of the dense weight's bytes.
    affordable = contracted * lanes[1] // (16 * height * -(-rows // height))
    wanted = _BLOCKS_PER_CORE * (chip.cores or 128) // blocks
    splits = max(1, min(wanted, affordable, tiling.steps // 2, _MOST_SPLITS))
    return dataclasses.replace(tiling, splits=-(-tiling.steps // -(-tiling.steps // splits)))
