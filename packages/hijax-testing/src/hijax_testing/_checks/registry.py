"""The table of checks, which the modules beside this one fill."""

import dataclasses
import functools
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Subject

P = ParamSpec("P")
F = TypeVar("F", bound=Callable[..., None])


@dataclasses.dataclass(frozen=True)
class Check:
    """`function` takes a `Subject` or, if `of_type`, that and a function from seeds to values."""

    name: str
    function: Callable[..., None]
    suspects: str
    of_type: bool


CHECKS: dict[str, Check] = {}
# What checks that have passed leave for later cases, which often have the same types and values.
REUSED: dict[Hashable, Any] = {}

Values = Callable[[int], Any]


def _register(suspects: str, of_type: bool) -> Callable[[F], F]:
    def add(function: F) -> F:
        name = ("type_" if of_type else "") + function.__name__.rstrip("_")
        CHECKS[name] = Check(name, function, suspects, of_type)
        return function

    return add


def operation_check(suspects: str) -> Callable[[F], F]:
    """Register a check of a case's operation. `suspects` names the rules that a failure points to."""
    return _register(suspects, of_type=False)


def type_check(suspects: str) -> Callable[[F], F]:
    """Register a check that runs for the type of each hi value in a case."""

    def add(function: F) -> F:
        @functools.wraps(function)
        def check(s: Subject, values: Values) -> None:
            with s.rounding_as(s.view, values(0)):
                function(s, values)

        _register(suspects, of_type=True)(check)
        return function

    return add


def skipping_what_is_missing(function: Callable[P, None]) -> Callable[P, None]:
    """Make a check skip a type or primitive that lacks one of the optional methods that it needs."""

    @functools.wraps(function)
    def check(*args: P.args, **kwargs: P.kwargs) -> None:
        try:
            function(*args, **kwargs)
        except NotImplementedError as error:
            if not re.search(r"[Dd]efine `", str(error)):
                raise
            raise NotApplicable(str(error)) from None

    return check


def several(values: Values, count: int) -> Sequence[Any]:
    return [values(seed) for seed in range(count)]
