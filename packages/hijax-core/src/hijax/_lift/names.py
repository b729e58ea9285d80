"""What a report calls each hi value among a function's arguments."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence

import jax

from hijax._lift import report


class Paths:
    """The paths, such as "params['w']", of the leaves of one call."""

    def __init__(
        self,
        f: Callable[..., object],
        owner: object,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> None:
        self._f, self._owner, self._args, self._kwargs = f, owner, args, kwargs
        self._inherited = report.settings().path

    def of(self, leaf: object) -> report.Path:
        """Inside a rule, a value is a part of the one that the rule is for."""
        key = id(leaf)
        return self._inherited or (lambda: self._by_identity.get(key, ""))

    @functools.cached_property
    def _by_identity(self) -> dict[int, str]:
        named = {f"args[{n}]": arg for n, arg in enumerate(self._args)} | dict(self._kwargs)
        with contextlib.suppress(TypeError, ValueError):
            named = dict(inspect.signature(self._f).bind(*self._args, **self._kwargs).arguments)
        found: dict[int, str] = {}
        for name, tree in {"self": self._owner, **named}.items():
            for path, leaf in jax.tree.leaves_with_path(tree):
                found.setdefault(id(leaf), name + jax.tree_util.keystr(path).removesuffix(".value"))
        return found
