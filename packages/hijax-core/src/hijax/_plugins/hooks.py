"""The hooks that a plugin can implement."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("hijax")
hookimpl = pluggy.HookimplMarker("hijax")


@hookspec
def hijax_types() -> Mapping[str, type] | None:
    """Return the plugin's types by the names that stored files use, which must never change.

    Each is a `HiType` subclass or a `@hitype` class. Start a name with the distribution's name and
    a slash, so that a reader who lacks the plugin is told what to install.
    """


@hookspec
def hijax_primitives() -> Iterable[Any] | None:
    """Return the plugin's `HiPrim` subclasses and `@primitive` functions."""


@hookspec
def hijax_rule(primitive: Any, transformation: str) -> Any:
    """Return a rule that `primitive`, an instance, does not define itself, or None.

    A rule has the signature of the `HiPrim` method, without `self`. For "jvp", "batch" and
    "transpose" it is one function; for "vjp" the pair `(vjp_fwd, vjp_bwd_retval)`; and for
    "linearize" the pair `(lin, linearized)`. Two answers are an error.
    """


@hookspec
def hijax_kernel(primitive: Any, platform: str) -> Callable[..., Any] | None:
    """Return a faster `expand` for this instance on "cpu", "cuda", "rocm" or "tpu", or None."""


@hookspec
def hijax_why_no_kernel(primitive: Any, platform: str) -> str | None:
    """Return why this instance has no kernel, for `explain` to show, or None if it needs none."""


@hookspec
def hijax_why_dense(primitive: Any, platform: str) -> str | None:
    """Return why `expand` builds an operand's dense array on "cuda", "rocm" or "tpu", or None.

    Unless a kernel takes the primitive, `explain` shows this and `strict=True` raises it.
    """


@hookspec
def hijax_overload(operation: Any, operand_types: tuple[Any, ...]) -> Callable[..., Any] | None:
    """Return a function that applies `operation` to operands of these types, or None.

    `operation` is a record from `hijax.operations`. The function returns an array, or a hi value
    that stands for one.

    This is for a plugin that decides from types alone, or that adds rules to other packages' types.
    Hooks are asked before any `@overload` rule, and are not asked about whole functions.
    """


@hookspec
def hijax_reader(path: str) -> Any:
    """Return a `hijax.Contents` if this file or folder has a format that the plugin reads, or None.

    It is asked about a safetensors file only if another tool wrote it and a model's config lies
    beside it, and about every other path. The first answer wins. Read only headers here. Raise
    `ValueError` for a fault of the file; core adds the path to its message.
    """


@hookspec
def hijax_cases() -> Iterable[Any] | None:
    """Return the plugin's `hijax_testing.Case` objects. Import `hijax_testing` inside the hook."""
