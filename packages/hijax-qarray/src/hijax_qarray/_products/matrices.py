"""A product with any dimension numbers, seen as products of matrices without moving the weight."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hijax.operations import Dot
from hijax_qarray._array.qarray import QArrayTy


class Declined(Exception):
    """A kernel leaves a product to XLA. The message says why."""


class Matrices(NamedTuple):
    """The buffers of a quantized array, as a stack of matrices.

    Attributes:
        shape: The rows and columns of one matrix, as it is stored.
        blocks: How many rows and columns share a scale.
        packed_axis: Which of the two the codes are packed along, if they have under 8 bits.
        contract: Which of the two is summed over.
        stack: `(outer, inner)`. The matrices are stored as `[outer * rows, inner * columns]`.
    """

    shape: tuple[int, int]
    blocks: tuple[int, int]
    packed_axis: int | None
    contract: int
    stack: tuple[int, int]

    @classmethod
    def of(cls, q: QArrayTy, stacked: Sequence[int], contracted: Sequence[int]) -> "Matrices":
        """Each entry of the axes `stacked` is a matrix. Raises `Declined` if the buffers disagree."""
        own = [axis for axis in range(q.ndim) if axis not in stacked]
        free = [axis for axis in own if axis not in contracted]
        if not free or not contracted:
            raise Declined("the weight is not used as a matrix")
        contract = int(own[0] in free)
        rows, cols = (free, sorted(contracted)) if contract else (sorted(contracted), free)
        outer, inner = range(rows[0]), range(rows[-1] + 1, cols[0])
        if [*outer, *rows, *inner, *cols] != list(range(q.ndim)):
            raise Declined("the weight's contracted, free and batch axes are interleaved")
        packed = None if q.packed_axis is None else q.packed_axis + q.ndim
        if packed in stacked or any(q.blocks[axis] != 1 for axis in stacked):
            raise Declined("the weight shares scales or bytes along a batch axis")
        blocks = [merged_block(q, axes) for axes in (rows, cols)]
        if blocks[0] is None or blocks[1] is None:
            raise Declined(
                "the weight's groups are not runs of a matrix's rows or columns. Quantize it with "
                "`axis` set to the axes that this product sums over"
            )
        size = lambda axes: math.prod(q.shape[axis] for axis in axes)
        return cls(
            (size(rows), size(cols)),
            (blocks[0], blocks[1]),
            None if packed is None else int(packed in cols),
            contract,
            (size(outer), size(inner)),
        )


def merged_block(q: QArrayTy, axes: Sequence[int]) -> int | None:
    """The block along the one axis that these make, if codes and scales each run along it."""
    packed = None if q.packed_axis is None else q.packed_axis + q.ndim
    if packed in axes and len(axes) > 1 and (packed != axes[-1] or q.padded):
        return None
    sizes, blocks, inner = [q.shape[a] for a in axes], [q.blocks[a] for a in axes], 1
    while blocks and blocks[-1] is None:
        blocks.pop()
        inner *= sizes.pop()
    if not blocks:
        return inner
    last = blocks.pop() or 1
    return None if set(blocks) - {1} or (blocks and sizes[-1] % last) else last * inner


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """How the other operand and the result of a `dot` meet the matrices of its weight.

    Attributes:
        dot: The product.
        side: Which operand the weight is.
        shape: The weight's shape.
        taken: For `dot_q_taken`, how many leading axes of the weight come from the indices.
    """

    dot: Dot
    side: int
    shape: tuple[int, ...]
    taken: int = 0

    @property
    def stacked(self) -> tuple[int, ...]:
        """The weight's axes that have a matrix at each entry."""
        return tuple(sorted({*range(self.taken), *self.dot.batch[self.side]}))

    def axes_in(self, stack: QArrayTy) -> tuple[list[int], list[int]]:
        """The stacked and contracted axes of the weight, or of the stack that it was taken from."""
        more, own = stack.ndim - len(self.shape), self.stacked[self.taken :]
        contracted = [a + more for a in self.dot.contracting[self.side] if a not in self.stacked]
        return [*range(self.taken + more), *(axis + more for axis in own)], contracted

    def places(self, indices: jax.Array) -> jax.Array:
        """Where each matrix of a weight that was taken at `indices` lies in the stack."""
        each = math.prod(self.shape[axis] for axis in self.stacked[self.taken :])
        first = indices.astype(jnp.int32).reshape(-1, 1) * each
        return (first + np.arange(each, dtype=np.int32)[None]).ravel()

    def rows(self, x: jax.Array) -> jax.Array:
        """`x` as a matrix, with a run of rows for each matrix of the weight."""
        partners, _ = self.dot.places(self.side, len(self.shape), x.ndim)
        leading = [partners[axis] for axis in self.stacked if axis in partners]
        inner = [partners[axis] for axis in sorted(partners) if axis not in self.stacked]
        terms = math.prod(x.shape[axis] for axis in inner)
        x = x.transpose(*leading, *self.dot.free(1 - self.side, x.ndim), *inner)
        x = jnp.expand_dims(x, [n for n, axis in enumerate(self.stacked) if axis not in partners])
        counts = [self.shape[axis] for axis in self.stacked]
        return jnp.broadcast_to(x, (*counts, *x.shape[len(counts) :])).reshape(-1, terms)

    def result(self, out: jax.Array, x_shape: Sequence[int]) -> jax.Array:
        """The product, from what the matrices make of those rows."""
        own, other = self.side, 1 - self.side
        shapes = {own: self.shape, other: x_shape}
        free = {n: [(n, axis) for axis in self.dot.free(n, len(shapes[n]))] for n in shapes}
        labels = [(own, axis) for axis in self.stacked]
        labels += free[other] + [label for label in free[own] if label not in labels]
        wanted = [(own, axis) for axis in self.dot.batch[own]] + free[0] + free[1]
        summed = [label for label in labels if label not in wanted]
        out = out.reshape([shapes[n][axis] for n, axis in labels])
        out = out.transpose([labels.index(label) for label in summed + wanted])
        return out.sum(range(len(summed))) if summed else out
