"""`jax.debug`'s ways to look at values while a program runs, for hi values."""

import builtins
import functools
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax

from hijax._jax.lowering import is_hi
from hijax._transforms.callbacks import on_arrays
from hijax._types.stand_ins import unlift
from hijax.typing import Tree

__all__ = ["callback", "print"]


def callback(
    callback: Callable[..., None] | None = None,
    *args: Tree,
    ordered: bool = False,
    partitioned: bool = False,
    **kwargs: Tree,
) -> Callable[..., object] | None:
    """`jax.debug.callback`. With only options, it returns a function that takes the rest."""
    if callback is None:
        return functools.partial(_callback, ordered=ordered, partitioned=partitioned)
    call, parts = on_arrays(callback, args, kwargs, is_observer=True)
    return jax.debug.callback(call, *parts, ordered=ordered, partitioned=partitioned)


_callback = callback


def print(
    fmt: str | None = None,
    *args: Tree,
    ordered: bool = False,
    partitioned: bool = False,
    skip_format_check: bool = False,
    **kwargs: Tree,
) -> Callable[..., object] | None:
    """`jax.debug.print`. The format string gets each hi value itself, so it can say `{q.scale}`."""
    options: dict[str, Any] = {"ordered": ordered, "partitioned": partitioned}
    if fmt is None:
        return functools.partial(print, **options, skip_format_check=skip_format_check)
    if not any(is_hi(unlift(leaf)) for leaf in jax.tree.leaves((args, kwargs))):
        return jax.debug.print(fmt, *args, **options, skip_format_check=skip_format_check, **kwargs)
    if not skip_format_check:
        _check_format(fmt, len(args), kwargs)
    show = lambda args, kwargs: builtins.print(fmt.format(*args, **kwargs))
    return callback(show, args, kwargs, **options)


class _Blank:
    """Takes an argument's place in a format, with any attribute or item, and notes if it is shown."""

    is_shown = False

    def __getattr__(self, name: object) -> Self:
        return self

    def __format__(self, spec: str = "") -> str:
        self.is_shown = True
        return ""

    __getitem__ = __getattr__
    __repr__ = __format__


def _check_format(fmt: str, count: int, names: Iterable[str]) -> None:
    """JAX's own check reads the attributes that a format names, which a tracer does not have."""
    args, kwargs = [_Blank() for _ in range(count)], {name: _Blank() for name in names}
    fmt.format(*args, **kwargs)
    if unused := [key for key, x in (*enumerate(args), *kwargs.items()) if not x.is_shown]:
        raise ValueError(
            f"Unused arguments to hijax.debug.print: {fmt!r} has no field for {unused}. Add one for "
            "each, and do not pass an f-string."
        )
