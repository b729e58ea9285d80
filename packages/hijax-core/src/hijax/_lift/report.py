"""The record of what became of each hi value, and the settings of the `lift` that is running."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

from hijax._errors import MaterializationError
from hijax._jax import lowering
from hijax._jax.equations import Equation
from hijax.typing import Type


@dataclasses.dataclass(frozen=True)
class Step:
    """One operation that met a hi value.

    Attributes:
        operation: The name of the array operation.
        type: The type of the hi value.
        fused: Whether the type's own operation ran, so that no dense array was built.
        nbytes: The size of the dense array that was built, or spared.
        source: The file and line of the operation.
        path: The argument that the value is or came from, such as "params['w']", if there is one.
        reason: Why the array was built, if it was.
        rule: The rule that ran, if one did. It is "core" for an operation on batch axes alone.
    """

    operation: str
    type: Type
    fused: bool
    nbytes: int
    source: str
    path: str = ""
    reason: str = ""
    rule: str = ""


@dataclasses.dataclass(frozen=True)
class Settings:
    """What holds for a `lift` and for those that its rules call.

    Attributes:
        strict: Whether building a dense array is an error.
        steps: Where to record steps, if anywhere.
        is_linear: Whether the code computes tangents, and so may be transposed.
        in_checkpoint: Whether a checkpoint's policy may be asked about the code.
        path: The path of the value whose rule is running.
    """

    strict: bool = False
    steps: list[Step] | None = None
    is_linear: bool = False
    in_checkpoint: bool = False
    path: str = ""


_settings = contextvars.ContextVar("hijax_lift", default=Settings())  # noqa: B039
settings = _settings.get


@contextlib.contextmanager
def under(new: Settings) -> Iterator[None]:
    token = _settings.set(new)
    try:
        yield
    finally:
        _settings.reset(token)


def changed(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return under(Settings(**vars(settings()) | changes))


@contextlib.contextmanager
def tentatively() -> Iterator[None]:
    """Forget the steps that are recorded here, if this ends in an exception."""
    steps = settings().steps
    count = len(steps or ())
    try:
        yield
    except BaseException:
        del (steps or [])[count:]
        raise


def _step(equation: Equation | None, ty: Type, path: str, reason: str, rule: str) -> Step:
    dense = lowering.dense_type(ty)
    name, source = ("return", "the end of the function")
    if equation is not None:
        name, source = equation.name, equation.source
        reason += f" (in {within})" if reason and (within := equation.within) else ""
    nbytes = dense.size * dense.dtype.itemsize
    return Step(name, ty, not reason, nbytes, source, path, reason, rule)


def fused(equation: Equation, ty: Type, path: str, rule: str) -> None:
    if (steps := settings().steps) is not None:
        steps.append(_step(equation, ty, path, "", rule))


def materialized(
    equation: Equation | None, ty: Type, path: str, reason: str, rule: str = ""
) -> None:
    """Record that the array of a `ty` is built, or raise if that is not allowed."""
    now = settings()
    if ty.is_implicit and not now.strict and now.steps is None:
        return
    step = _step(equation, ty, path, reason, rule)
    value = f"{ty}, from {step.path}" if step.path else ty
    if not ty.is_implicit:
        raise MaterializationError(
            f"`{step.operation}` at {step.source} needs the bare array of {value}, whose type is "
            f"implicit=False: {step.reason}. Give the type a rule with @hijax.overload, or ask for "
            "the array with hijax.materialize."
        )
    if now.strict:
        raise MaterializationError(
            f"`{step.operation}` at {step.source} needs the dense array of {value} "
            f"({step.nbytes:,} bytes), which strict=True forbids: {step.reason}. Keep that value "
            "dense, give its type a rule with @hijax.overload, or drop `strict`."
        )
    if now.steps is not None:
        now.steps.append(step)
