"""Summing `x.T @ x` over the inputs of as many matrices as fit in memory."""

import collections
import dataclasses
import threading
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hijax_qarray._calibration.watching import Sighting
from hijax_qarray._calibration.weights import Directory, Matrix, Use, Weight

_TOO_LARGE = "an infinity, or numbers whose squares overflow float32"


@dataclasses.dataclass(eq=False)
class Moments:
    """The sum of the outer products of a matrix's inputs, and how many were not zero."""

    gram: np.ndarray
    count: float = 0


class _Samples(NamedTuple):
    """Values for a matrix's inputs `own`, and a checksum of both."""

    checksum: int
    values: np.ndarray
    own: np.ndarray


def bytes_for(matrix: Matrix) -> int:
    return 4 * matrix.inputs**2


class Collector:
    """Listens to watched weights. Matrices that have had the same inputs share their `Moments`.

    Attributes:
        seen: For each matrix that has had an input other than zero, how many.
        met: For each weight that a product took, even with inputs of zero, how the first did.
        read: The weights of which rows were looked up.
        together: Sets of weights that were joined into one array.
    """

    def __init__(self, weights: Sequence[Weight], max_bytes: int) -> None:
        self.seen: collections.Counter[Matrix] = collections.Counter()
        self.met: dict[Weight, Use] = {}
        self.read: set[Weight] = set()
        self.together: set[frozenset[Weight]] = set()
        self._directory, self._lock = Directory(weights), threading.Lock()
        self.max_bytes = max_bytes
        self.start(None)

    def start(self, wanted: Collection[Matrix] | None) -> None:
        """Begin a pass over the batches, for as many as fit of these matrices, or of all."""
        self._wanted, self._room = wanted, self.max_bytes
        self._moments: dict[Matrix, Moments | None] = {}
        self._waiting: dict[Matrix, list[_Samples]] = {}
        self._known: dict[int, _Samples] = {}
        self._fault: str | None = None

    def close(self) -> None:
        """Let go of the weights. Caches of types keep a listener alive long after its use."""
        self.seen, self.met, self.read, self.together = collections.Counter(), {}, set(), set()
        self._directory = Directory(())
        self.start(None)

    def __len__(self) -> int:
        return len(self._moments)

    def looked_up(self, matrix: int) -> None:
        self.read.add(self._directory.owner(matrix))

    def joined(self, matrices: Sequence[int]) -> None:
        self.together.add(frozenset(map(self._directory.owner, matrices)))

    def multiplied(self, product: Sighting) -> None:
        if np.iscomplexobj(product.inputs):
            inputs = np.concatenate([product.inputs.real, product.inputs.imag])
            product = product._replace(inputs=inputs)
        with self._lock, np.errstate(over="ignore"):
            for matrix, own, theirs in self._directory.parts(product):
                self.met.setdefault(matrix.weight, matrix.use)
                if self._wanted is None or matrix in self._wanted:
                    is_all = len(theirs) == product.inputs.shape[1]
                    self._take(matrix, product.inputs if is_all else product.inputs[:, theirs], own)

    def _take(self, matrix: Matrix, values: np.ndarray, own: np.ndarray) -> None:
        values = np.ascontiguousarray(values, np.float32)
        norms = np.einsum("ij,ij->i", values, values)
        if not np.isfinite(norms).all() and self._fault is None:
            what = "a NaN" if np.isnan(norms).any() else _TOO_LARGE
            self._fault = f"{matrix.name!r} hold {what}"
        if not (count := int(np.count_nonzero(norms))):
            return
        if self._wanted is None:
            self.seen[matrix] += count
        if matrix not in self._moments:
            if self._moments and bytes_for(matrix) > self._room:
                return
            self._moments[matrix], self._room = None, self._room - bytes_for(matrix)
        values = values if count == len(values) else values[norms > 0]
        some = values[:, :: max(len(own) // 16, 1)].tobytes()
        found = _Samples(zlib.crc32(some, zlib.crc32(own.tobytes())), values, own)
        known = self._known.setdefault(found.checksum, found)
        is_same = known is found or (
            np.array_equal(known.values, values) and np.array_equal(known.own, own)
        )
        self._waiting.setdefault(matrix, []).append(known if is_same else found)

    def end_batch(self, number: int) -> None:
        if self._fault is not None:
            raise _bad_inputs(number, self._fault)
        alike: dict[tuple[Moments | None, tuple[int, ...]], list[Matrix]] = {}
        for matrix, samples in self._waiting.items():
            # Products may run in any order, and the sums must not depend on it.
            samples.sort(key=lambda found: found.checksum)
            alike.setdefault((self._moments[matrix], tuple(map(id, samples))), []).append(matrix)
        holders = collections.Counter(self._moments.values())
        for (moments, _), matrices in alike.items():
            holders[moments] -= len(matrices)
            if moments is None:
                moments = Moments(np.zeros((matrices[0].inputs,) * 2, np.float32))
            elif holders[moments]:
                moments = Moments(moments.gram.copy(), moments.count)
            with np.errstate(over="ignore", invalid="ignore"):
                _add(moments, self._waiting[matrices[0]])
            if not np.isfinite(moments.gram.diagonal()).all():
                raise _bad_inputs(number, f"{matrices[0].name!r} hold {_TOO_LARGE}")
            self._moments.update(dict.fromkeys(matrices, moments))
        self._waiting, self._known = {}, {}

    def results(self) -> Iterator[tuple[Matrix, Moments]]:
        """Hand over what this pass collected, and forget each in turn."""
        for matrix in list(self._moments):
            moments = self._moments.pop(matrix)
            assert moments is not None
            yield matrix, moments


def _bad_inputs(batch: int, fault: str) -> ValueError:
    return ValueError(
        f"In batch {batch}, the inputs of {fault}. Check that batch, and that the model runs on it "
        "before it is quantized."
    )


def _add(moments: Moments, samples: Sequence[_Samples]) -> None:
    size, by_inputs = len(moments.gram), collections.defaultdict(list)
    for found in samples:
        by_inputs[found.own.tobytes()].append(found)
    for same in by_inputs.values():
        own = same[0].own
        x = same[0].values if len(same) == 1 else np.concatenate([found.values for found in same])
        moments.count += len(x) * len(own) / size
        if not np.array_equal(own, np.arange(size)):
            # A product may meet the inputs in another order, miss some, or meet one twice.
            placed = np.zeros((size, len(x)), np.float32)
            if len(np.unique(own)) == len(own):
                placed[own] = x.T
            else:
                np.add.at(placed, own, x.T)
            x = placed.T
        moments.gram += x.T @ x
