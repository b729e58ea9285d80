"""Which of a config's regular expressions a layer's name matches first."""

import collections
import re
from collections.abc import Iterable
from typing import Annotated

import pydantic

_SPELLED_OUT = re.compile(r"\^?((?:\w|\\?[.-])+)\$?")


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is a bad pattern ({error})") from None


Pattern = Annotated[str, pydantic.AfterValidator(lambda text: compiled(text).pattern)]


class Patterns:
    """Patterns that match the start of a name or, with `at_end`, its last dotted parts.

    A config may have a pattern for each layer, and trying all of them on every layer takes quadratic
    time. Such patterns spell out a name, except that a dot matches anything. So they are filed by
    their length and the places of their dots, of which there are few kinds, and then by their letters.
    """

    def __init__(self, patterns: Iterable[str], *, at_end: bool = False) -> None:
        self._at_end = at_end
        self._compiled: list[re.Pattern[str]] = []
        self._unfiled: list[int] = []
        self._filed: dict[tuple[int, tuple[int, ...]], dict[str, list[int]]] = {}
        for number, pattern in enumerate(patterns):
            self._compiled.append(compiled(rf"(.*\.)?({pattern})$" if at_end else pattern))
            if found := _SPELLED_OUT.fullmatch(pattern):
                letters = re.findall(r"\\?.", found[1])
                places = tuple(n for n, letter in enumerate(letters) if letter != ".")
                kind = self._filed.setdefault((len(letters), places), collections.defaultdict(list))
                kind["".join(letters[n][-1] for n in places)].append(number)
            else:
                self._unfiled.append(number)

    def first(self, name: str) -> int | None:
        """The position of the first pattern that matches."""
        candidates = list(self._unfiled)
        for (length, places), kind in self._filed.items():
            if length <= len(name):
                part = name[-length:] if self._at_end else name
                candidates += kind.get("".join(part[n] for n in places), ())
        return next((n for n in sorted(candidates) if self._compiled[n].match(name)), None)
