"""Going through any iterable of batches more than once, with one of them in memory at a time."""

import contextlib
import dataclasses
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

import jax
import numpy as np

import hijax
from hijax_qarray._models.batch import Batch, Form, split


class _Spooled:
    """Writes each batch to a file as it is first read, and reads it from there afterwards."""

    def __init__(self, batches: Iterable[object], file: IO[bytes]) -> None:
        self._unread: Iterable[object] | None = batches
        self._file, self._count = file, 0
        self._kinds: dict[tuple[Form, tuple[object, ...]], int] = {}

    def __iter__(self) -> Iterator[Batch]:
        unread, self._unread = self._unread, None
        return self._read() if unread is None else self._write(unread)

    def _write(self, batches: Iterable[object]) -> Iterator[Batch]:
        for form, arrays in map(split, batches):
            placed = tuple(x.sharding if getattr(x, "committed", False) else None for x in arrays)
            kind = self._kinds.setdefault((form, placed), len(self._kinds))
            pickle.dump((kind, arrays), self._file)
            self._count += 1
            yield form, arrays

    def _read(self) -> Iterator[Batch]:
        self._file.seek(0)
        kinds = list(self._kinds)
        for _ in range(self._count):
            kind, arrays = pickle.load(self._file)
            form, placed = kinds[kind]
            yield form, [hijax.device_put(x, at) if at else x for x, at in zip(arrays, placed)]


@dataclasses.dataclass
class _Listed:
    batches: Iterable[object]

    def __iter__(self) -> Iterator[Batch]:
        return map(split, self.batches)


@contextlib.contextmanager
def repeatable(batches: Iterable[object]) -> Iterator[Iterable[Batch]]:
    if isinstance(batches, Mapping | str) or not any(
        hasattr(batches, name) for name in ("__iter__", "__getitem__")
    ):
        raise TypeError(
            f"`batches` must be an iterable of batches, but is a {type(batches).__name__}. For one "
            "batch, pass [batch]."
        )
    if isinstance(batches, Sequence | jax.Array | np.ndarray):
        yield _Listed(batches)
    else:
        with tempfile.TemporaryFile() as file:
            yield _Spooled(batches, file)
