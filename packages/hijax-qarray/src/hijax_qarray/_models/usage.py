"""Errors for a call of `quantize_model` whose arguments are missing or out of place."""

import functools
import inspect
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import jax
import numpy as np

from hijax_qarray._codec import formats

P = ParamSpec("P")
R = TypeVar("R")
_USAGE = (
    "The call is quantize_model(f, tree, batch, format), where `f(tree, batch)` runs the model, as "
    'in `quantize_model(lambda model, x: model(x), model, x, "int4")`. For several inputs, pass a '
    '`batch` that is a tuple: `quantize_model(lambda model, xs: model(*xs), model, (a, b), "int4")`.'
)


def with_usage(function: Callable[P, R]) -> Callable[P, R]:
    """Check the leading arguments first. Python's own error would not show how to correct them."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            given = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"quantize_model: {error}. {_USAGE}") from None
        if mistake := _mistake(given["f"], given["batch"], given.get("format")):
            raise TypeError(f"quantize_model: {mistake}. {_USAGE}")
        return function(*args, **kwargs)

    return checked


def _mistake(f: object, batch: object, format: object) -> str | None:
    if not callable(f):
        return f"`f` must be a function, but the first argument is a {type(f).__name__}"
    if (leaves := jax.tree.leaves(batch)) and all(map(_is_format, leaves)):
        missing = "batch" if _takes_two(f) and jax.tree_util.all_leaves([f]) else "f"
        return f"`{missing}` is missing, so the format {batch!r} was taken for the batch"
    if isinstance(format, jax.Array | np.ndarray):
        return "`format` is an array"
    return None if _takes_two(f) else "`f` must take two arguments, the model and the batch"


def _is_format(x: object) -> bool:
    return isinstance(x, str) and x in formats.FORMATS


def _takes_two(f: Callable[..., object]) -> bool:
    try:
        inspect.signature(f, follow_wrapped=False).bind(None, None)
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # It has no signature to judge by.
    return True
