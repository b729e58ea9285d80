"""Progress bars."""

import dataclasses
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

Item = TypeVar("Item")


@dataclasses.dataclass(frozen=True)
class Progress:
    """With `shown=None`, bars show on a terminal."""

    shown: bool | None

    def __call__(
        self, items: Iterable[Item], title: str, unit: str, total: int | None = None
    ) -> Iterable[Item]:
        hidden = None if self.shown is None else not self.shown
        return tqdm(items, title, total, leave=False, unit=unit, disable=hidden)
