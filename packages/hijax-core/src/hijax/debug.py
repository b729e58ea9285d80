"""`jax.debug`'s ways to look at values while a program runs, for hi values."""

import builtins
import functools
from collections.abc import Callable
from typing import Any

import jax

from hijax._adapter.values import Tree
from hijax._components.stand_ins import unlift
from hijax._protocol.lowering import is_hi
from hijax._transforms.callbacks import on_arrays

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
    show = lambda args, kwargs: builtins.print(fmt.format(*args, **kwargs))
    return callback(show, args, kwargs, **options)
