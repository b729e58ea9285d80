"""The table of checks, which the modules beside this one fill."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import hijax
from hijax.typing import Value
from hijax_testing._subject import Subject

F = TypeVar("F", bound=Callable[..., None])
T = TypeVar("T")
Scope = Literal["operation", "type", "rules"]
Values = Callable[[int], Value]


class Need(NamedTuple):
    """What a case, or a type, must have for a check to have anything to test, and why it may not."""

    is_met: Callable[[Any], bool]
    otherwise: str


NOTHING = Need(lambda _: True, "")
HI_TANGENTS = Need(
    lambda ty: isinstance(ty.to_tangent_aval(), hijax.HiType), "its tangents are arrays"
)


@dataclasses.dataclass(frozen=True)
class Check:
    """One row of the table.

    Attributes:
        function: For an operation, it takes a `Subject`. For a type, it also takes a function from
            seeds to values. For rules, it takes a `Suite`.
        suspects: The code that a failure points to.
        each_value: Whether a type that has passed is checked again on another case's values.
        needs: Of the type, for a check of types, and otherwise of the case.
    """

    name: str
    function: Callable[..., None]
    suspects: str
    scope: Scope
    each_value: bool = False
    needs: Need = NOTHING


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


def _register(
    suspects: str, scope: Scope, each_value: bool = False, needs: Need = NOTHING
) -> Callable[[F], F]:
    def add(function: F) -> F:
        prefix = {"operation": "", "type": "type_", "rules": "rule_"}[scope]
        name = prefix + function.__name__.rstrip("_")
        CHECKS[name] = Check(name, function, suspects, scope, each_value, needs)
        return function

    return add


def operation_check(suspects: str, needs: Need = NOTHING) -> Callable[[F], F]:
    """Register a check of a case's operation. `suspects` names the rules that a failure points to."""
    return _register(suspects, "operation", needs=needs)


def rules_check(suspects: str) -> Callable[[F], F]:
    """Register a check that runs once for the rules of all the types in a suite."""
    return _register(suspects, "rules")


def type_check(suspects: str, each_value: bool = False, needs: Need = NOTHING) -> Callable[[F], F]:
    """Register a check that runs for the type of each hi value in a case.

    One that only moves components about, or traces, would do the same for any value of the type.
    One that computes with them sets `each_value`.
    """

    def add(function: F) -> F:
        @functools.wraps(function)
        def check(s: Subject, values: Values) -> None:
            with s.rounding_as(s.view, values(0)):
                function(s, values)

        _register(suspects, "type", each_value, needs)(check)
        return function

    return add


def several(values: Values, count: int) -> Sequence[Value]:
    return [values(seed) for seed in range(count)]
