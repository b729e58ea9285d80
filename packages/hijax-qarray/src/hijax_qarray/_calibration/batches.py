"""Going through any iterable of batches more than once, with one of them in memory at a time."""

import contextlib
import pickle
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Protocol

import jax
import numpy as np

import hijax
from hijax_qarray._models.batch import Batch, Form, split


class Batches(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, number: int) -> Batch: ...


class _Spooled:
    """Batches that were read once, into a file."""

    def __init__(self, batches: Iterable[object], file: IO[bytes]) -> None:
        self._file, self._starts = file, []
        kinds: dict[tuple[Form, tuple[object, ...]], int] = {}
        for form, arrays in map(split, batches):
            placed = tuple(x.sharding if getattr(x, "committed", False) else None for x in arrays)
            self._starts.append(file.tell())
            pickle.dump((kinds.setdefault((form, placed), len(kinds)), arrays), file)
        self._kinds = list(kinds)

    def __len__(self) -> int:
        return len(self._starts)

    def __getitem__(self, number: int) -> Batch:
        self._file.seek(self._starts[number])
        kind, arrays = pickle.load(self._file)
        form, placed = self._kinds[kind]
        return form, [hijax.device_put(x, at) if at else x for x, at in zip(arrays, placed)]


class _Listed:
    def __init__(self, batches: Sequence[object] | jax.Array | np.ndarray) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __getitem__(self, number: int) -> Batch:
        return split(self._batches[number])


@contextlib.contextmanager
def repeatable(batches: Iterable[object]) -> Iterator[Batches]:
    if isinstance(batches, Mapping | str) or not any(
        hasattr(batches, name) for name in ("__iter__", "__getitem__")
    ):
        raise TypeError(
            f"`batches` must be an iterable of batches, but is a {type(batches).__name__}. For one "
            "batch, pass [batch]."
        )
    with contextlib.ExitStack() as stack:
        found: Batches = (
            _Listed(batches)
            if isinstance(batches, Sequence | jax.Array | np.ndarray)
            else _Spooled(batches, stack.enter_context(tempfile.TemporaryFile()))
        )
        if not len(found):
            raise ValueError(
                "`batches` is empty, so there is nothing to calibrate on. If it is a generator, it "
                "may have been used up. To quantize without data, use quantize_model."
            )
        yield found


def spread(numbers: Sequence[int], count: int) -> list[int]:
    """`count` of the numbers: evenly spaced if there are enough, and otherwise round and round."""
    step = max(len(numbers) / max(count, 1), 1)
    return [numbers[int(n * step) % len(numbers)] for n in range(count)]
