"""One pytest test for each case and check."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import pytest

from hijax_testing import _runner
from hijax_testing._case import Case
from hijax_testing._checks import Check


def parametrize_with_checks(
    *sources: str | Case, checks: Iterable[str] | None = None
) -> pytest.MarkDecorator:
    """Parametrize `def test(case, check): check(case)` with every case and check.

    Args:
        *sources: Cases, and the names of installed plugins, whose `hijax_cases` are used. A plugin
            also gets one test that each primitive it lists has a case.
        checks: The names of the checks to run. The default is all of them.
    """
    params, chosen = (
        [],
        None if checks is None else [checks] if isinstance(checks, str) else list(checks),
    )
    loose = [source for source in sources if not isinstance(source, str)]
    groups = [("", loose)] if loose or not sources else []
    for name in (source for source in sources if isinstance(source, str)):
        plugin, cases = _runner.plugin_cases(name)
        groups.append((f"{plugin.name}-", cases))
        covered = functools.partial(_cover, plugin)
        params.append(
            pytest.param(cases, covered, id=f"{plugin.name}-coverage", marks=pytest.mark.hijax)
        )
    for prefix, cases in groups:
        selected = _runner.select(cases, chosen)
        params += [
            pytest.param(
                case,
                _tester(check),
                id=f"{prefix}{case.name}-{check.name}",
                marks=pytest.mark.hijax,
            )
            for case in cases
            for check in selected
        ]
    return pytest.mark.parametrize(("case", "check"), params)


def _cover(plugin: Any, cases: list[Case]) -> None:
    _runner.Report([_runner.coverage(plugin, cases)]).raise_failures()


def _tester(check: Check) -> Callable[[Case], None]:
    def test(case: Case) -> None:
        outcome = _runner.run(case, check)
        _runner.Report([outcome]).raise_failures()
        if outcome.status == "skipped":
            pytest.skip(f"not applicable: {outcome.detail}")
        if outcome.status in ("known fault", "unsupported"):
            pytest.xfail(f"{outcome.status}: {outcome.detail}")

    return test
