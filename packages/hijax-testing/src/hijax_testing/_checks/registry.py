"""The table of checks, which the modules beside this one fill."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, TypeVar

from hijax.typing import Value
from hijax_testing._subject import Subject

F = TypeVar("F", bound=Callable[..., None])
T = TypeVar("T")
Scope = Literal["operation", "type", "rules"]
Values = Callable[[int], Value]


@dataclasses.dataclass(frozen=True)
class Check:
    """One row of the table.

    Attributes:
        function: For an operation, it takes a `Subject`. For a type, it also takes a function from
            seeds to values. For rules, it takes a `Suite`.
        suspects: The code that a failure points to.
        each_value: Whether a type that has passed is checked again on another case's values.
    """

    name: str
    function: Callable[..., None]
    suspects: str
    scope: Scope
    each_value: bool = False


@dataclasses.dataclass(frozen=True)
class Suite:
    """The cases that are checked together.

    Attributes:
        listed: The classes of the types that their plugin lists.
        foreign: Those that other installed plugins list, and that their own cases check.
    """

    subjects: Sequence[Subject]
    listed: tuple[type, ...]
    foreign: tuple[type, ...]

    def owns(self, cls: type) -> bool:
        return cls not in self.foreign


CHECKS: dict[str, Check] = {}
# What checks leave for later cases, which often have the same types and values.
REUSED: dict[Hashable, Any] = {}


def reused(key: str | tuple[object, ...], make: Callable[[], T]) -> T:
    if key not in REUSED:
        REUSED[key] = make()
    return REUSED[key]


def _register(suspects: str, scope: Scope, each_value: bool = False) -> Callable[[F], F]:
    def add(function: F) -> F:
        prefix = {"operation": "", "type": "type_", "rules": "rule_"}[scope]
        name = prefix + function.__name__.rstrip("_")
        CHECKS[name] = Check(name, function, suspects, scope, each_value)
        return function

    return add


def operation_check(suspects: str) -> Callable[[F], F]:
    """Register a check of a case's operation. `suspects` names the rules that a failure points to."""
    return _register(suspects, "operation")


def rules_check(suspects: str) -> Callable[[F], F]:
    """Register a check that runs once for the rules of all the types in a suite."""
    return _register(suspects, "rules")


def type_check(suspects: str, each_value: bool = False) -> Callable[[F], F]:
    """Register a check that runs for the type of each hi value in a case.

    One that only moves components about, or traces, would do the same for any value of the type.
    One that computes with them sets `each_value`.
    """

    def add(function: F) -> F:
        @functools.wraps(function)
        def check(s: Subject, values: Values) -> None:
            with s.rounding_as(s.view, values(0)):
                function(s, values)

        _register(suspects, "type", each_value)(check)
        return function

    return add


def several(values: Values, count: int) -> Sequence[Value]:
    return [values(seed) for seed in range(count)]
