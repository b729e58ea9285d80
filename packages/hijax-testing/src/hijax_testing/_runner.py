"""Running checks on a case, and judging the outcomes."""

import dataclasses
import re
import textwrap
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Literal, NamedTuple

import jax
from packaging.utils import canonicalize_name

import hijax
from hijax_testing import _blame, _platform, _trees
from hijax_testing._case import Case
from hijax_testing._checks import CHECKS, Check
from hijax_testing._checks.registry import REUSED, Suite
from hijax_testing._platform import NotApplicable
from hijax_testing._subject import Mismatch, Subject, WrongValues

Status = Literal["passed", "failed", "skipped", "unsupported", "known fault"]
STATUSES: tuple[Status, ...] = ("passed", "failed", "skipped", "unsupported", "known fault")
_UNSUPPORTED = "As unsupported"

_platform.request_cpu_devices()


class ConformanceError(AssertionError):
    """A case failed one or more checks."""


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What came of one check of one case."""

    case: str
    check: str
    status: Status
    detail: str = ""
    error: BaseException | None = dataclasses.field(default=None, repr=False, compare=False)


class Report(list[Outcome]):
    """The outcomes of a run. It prints as their counts."""

    def __repr__(self) -> str:
        counts = {status: sum(o.status == status for o in self) for status in STATUSES}
        return ", ".join(f"{count} {status}" for status, count in counts.items())

    def raise_failures(self) -> None:
        if failed := [outcome for outcome in self if outcome.status == "failed"]:
            raise ConformanceError("\n\n".join(describe_failures(failed))) from failed[0].error


def describe_failures(outcomes: Iterable[Outcome]) -> list[str]:
    """One block for each fault of each case: its first failure, and the other checks it fails."""
    failed = [outcome for outcome in outcomes if outcome.status == "failed"]
    # A result that is wrong with no transformation is wrong under each, by different numbers.
    wrong_result = {
        o.case: o.error.example
        for o in failed
        if o.check == "eager" and isinstance(o.error, WrongValues)
    }
    groups: dict[tuple[Any, ...], list[Outcome]] = {}
    for outcome in failed:
        error = outcome.error
        if error is None or outcome.detail.startswith(
            _heading(outcome.case, outcome.check) + _UNSUPPORTED
        ):
            cause = outcome.detail  # The fault is in how the case marks this one check.
        elif not isinstance(error, WrongValues):
            cause = str(error)
        elif CHECKS[outcome.check].scope != "operation":
            cause = error.example
        else:
            cause = wrong_result.get(outcome.case, error.example)
        groups.setdefault((outcome.case, type(error), cause), []).append(outcome)

    blocks = []
    for first, *others in groups.values():
        names = ", ".join(outcome.check for outcome in others)
        also = [textwrap.fill(f"Also failing in this way: {names}.", 100)] if others else []
        blocks.append("\n".join([first.detail, *also]))
    return blocks


def _heading(case: str, check: str) -> str:
    return f"The case {case!r} fails the check {check!r}. "


def check_names() -> list[str]:
    """The name of every check. Those whose first word is "type" or "rule" do not check operations."""
    return list(CHECKS)


def select(cases: Sequence[Case], names: Iterable[str] | None) -> list[Check]:
    """The named checks, once the cases are known to be fit to run."""
    names = list(CHECKS) if names is None else [names] if isinstance(names, str) else list(names)
    if not cases or not names:
        raise ValueError(
            f"There are no {'checks' if cases else 'cases'}, so nothing would be tested."
        )
    for case in cases:
        if not isinstance(case, Case):
            raise TypeError(f"Expected a hijax_testing.Case, but got {case!r}.")
    titles = [case.name for case in cases]
    if repeated := sorted({title for title in titles if titles.count(title) > 1}):
        raise ValueError(f"Several cases are named {repeated}. Give each a name of its own.")
    marked = [name for case in cases for name in (*case.unsupported, *case.known_faults)]
    if unknown := sorted({*names, *marked} - set(CHECKS)):
        raise ValueError(f"There is no check named {unknown}. The checks are {', '.join(CHECKS)}.")
    return [CHECKS[name] for name in names]


_subjects: weakref.WeakKeyDictionary[Case, Subject] = weakref.WeakKeyDictionary()


class _Failure(NamedTuple):
    """What a check raised, and the type that it was checking, if it checks types."""

    error: Exception
    type: hijax.HiType | None = None


def _require_need(check: Check, of: Case | hijax.HiType) -> None:
    if not check.needs.is_met(of):
        raise NotApplicable(check.needs.otherwise)


def _run_on_types(check: Check, subject: Subject) -> _Failure | None:
    ran, reason = False, "the case has no hi values"
    for index, value in enumerate(subject.hi_values(0)):
        ty, case = jax.typeof(value), subject.case
        contents = _trees.contents(value) if check.each_value else ()
        judges = case.view, case.oracle, case.invariant, subject.rtol, case.atol
        key = check.name, ty, *contents, *judges
        try:
            if key not in REUSED:
                _require_need(check, ty)
                check.function(subject, lambda seed, n=index: subject.hi_values(seed)[n])
            REUSED[key] = True
            ran = True
        except NotApplicable as skipped:
            reason = str(skipped)
        except Exception as error:
            error.add_note(f"The type is {ty}.")
            return _Failure(error, ty)
    return None if ran else _Failure(NotApplicable(reason))


def _subject(case: Case) -> Subject:
    subject = _subjects.get(case) or _subjects.setdefault(case, Subject(weakref.proxy(case)))
    subject.prepare()
    return subject


def run(case: Case, check: Check) -> Outcome:
    """Run a check of an operation, or of its types."""
    _platform.platform()
    try:
        if check.scope == "type":
            return _judge(case, check, _run_on_types(check, _subject(case)))
        _require_need(check, case)
        check.function(_subject(case))
    except Exception as raised:
        return _judge(case, check, _Failure(raised))
    return _judge(case, check, None)


def run_together(cases: Sequence[Case], check: Check, plugin: Any = None) -> Outcome:
    """Run a check of rules on some cases, or on all of a plugin's. Any of them may mark it."""
    _platform.platform()
    marking = [case for case in cases if check.name in (*case.unsupported, *case.known_faults)]
    title = plugin.name if plugin else ", ".join(case.name for case in cases)
    whole = dataclasses.replace((marking or cases)[0], name=title)
    listed: list[type] = []
    foreign: list[type] = []
    for owner, found in hijax.call_hook("hijax_types"):
        classes = [getattr(cls, "Type", cls) for cls in found.values()]
        if owner == plugin:
            listed += classes
        elif owner.distribution:
            foreign += classes
    try:
        check.function(Suite(list(map(_subject, cases)), tuple(listed), tuple(foreign)))
    except Exception as raised:
        return _judge(whole, check, _Failure(raised))
    return _judge(whole, check, None)


def _judge(case: Case, check: Check, failure: _Failure | None) -> Outcome:
    error, ty = failure or (None, None)

    def outcome(status: Status, detail: str = "") -> Outcome:
        if status == "failed":
            detail = _heading(case.name, check.name) + detail
        return Outcome(case.name, check.name, status, detail, error)

    notes = [note for note in getattr(error, "__notes__", ()) if "JAX_TRACEBACK" not in note]
    said = "" if error is None else "\n".join([str(error), *notes[-1:]])
    if isinstance(error, NotApplicable):
        return outcome("skipped", said)
    if (pattern := case.unsupported.get(check.name)) is not None:
        if error is None or isinstance(error, AssertionError) or not re.search(pattern, str(error)):
            happened = "it passed" if error is None else f"it gave {type(error).__name__}: {said}"
            return outcome(
                "failed", f"{_UNSUPPORTED}, it must raise an error like {pattern!r}, but {happened}"
            )
        return outcome("unsupported", str(error))
    if (reason := case.known_faults.get(check.name)) is not None:
        if error is None:
            return outcome(
                "failed", f"It passes, but is listed as a known fault ({reason}). Remove that."
            )
        return outcome("known fault", reason)
    if error is None:
        return outcome("passed")
    kind = "" if isinstance(error, Mismatch) else f"{type(error).__name__}: "
    is_of_operation = check.scope == "operation"
    advice = _blame.of_operation(case, check) if is_of_operation else _blame.of_type(ty, check)
    if isinstance(error, NotImplementedError):
        advice += f" If it is meant not to work, list {check.name!r} in the case's `unsupported`."
    elif is_of_operation and not isinstance(error, AssertionError):
        advice += (
            " The operation's body may fail in this way on plain arrays too. If JAX itself cannot "
            f"do this, list {check.name!r} in the case's `unsupported`."
        )
    return outcome("failed", f"{advice}\n{kind}{said}")


def check(case: Case, checks: Iterable[str] | None = None) -> Report:
    """Run every check, or the named ones, on one case. Raise `ConformanceError` if any fails.

    Returns a list of outcomes, each with a `check`, a `status` and a `detail`.
    """
    REUSED.clear()  # A rule may have been replaced since the last call.
    report = Report(
        run_together([case], chosen) if chosen.scope == "rules" else run(case, chosen)
        for chosen in select([case], checks)
    )
    report.raise_failures()
    return report


def plugin_cases(name: str) -> tuple[Any, list[Case]]:
    """The record and the cases of the installed plugin with this name or distribution."""
    plugins = hijax.plugins()
    known = {canonicalize_name(n): p for p in plugins for n in (p.distribution, p.name) if n}
    plugin = next((p for p in plugins if p.name == name), known.get(canonicalize_name(name)))
    if plugin is None:
        raise ValueError(
            f"No plugin is named {name!r}. The plugins are {[p.name for p in plugins]}."
        )
    if plugin.error:
        raise ValueError(f"The plugin {plugin} did not load: {plugin.error}")
    cases = [
        case for owner, found in hijax.call_hook("hijax_cases") if owner == plugin for case in found
    ]
    if not cases:
        raise ValueError(
            f"The plugin {plugin} has no cases. Return some from its hijax_cases hook."
        )
    return plugin, cases


def coverage(plugin: Any, cases: Sequence[Case]) -> Outcome:
    """Whether each primitive that a plugin lists is the `primitive` of one of its cases."""
    listed = [
        p for owner, found in hijax.call_hook("hijax_primitives") if owner == plugin for p in found
    ]
    if missing := [p.__name__ for p in listed if not any(case.primitive is p for case in cases)]:
        detail = (
            f"The plugin {plugin} has no case for {missing}. Add one with `primitive=` for each."
        )
        return Outcome(plugin.name, "coverage", "failed", detail)
    return Outcome(plugin.name, "coverage", "passed")
