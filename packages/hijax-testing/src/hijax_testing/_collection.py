"""One pytest test for each case and check."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import pytest

import hijax
from hijax_testing import _runner
from hijax_testing._case import Case
from hijax_testing._checks import Check


def parametrize_with_checks(
    *sources: str | Case, checks: Iterable[str] | None = None
) -> pytest.MarkDecorator:
    """Parametrize `def test(case, check): check(case)` with every case and check.

    Tests have ids such as `tuple-make_tup-vmap`. It asks JAX for 8 CPU devices, unless the backend
    has already started. Meshes shrink to the devices present, and a check that needs more is
    skipped and says so. No cases, an unknown check, or a primitive with no case fails the run.

    A plugin's cases need a value of each type that the plugin lists. Rules of a type that another
    installed plugin lists are left to that plugin's own cases.

    Args:
        *sources: Cases, and the names of installed plugins, whose `hijax_cases` are used. A plugin
            also gets one test that each primitive it lists has a case. A check of rules
            is one test for all of a plugin's cases, and one for all the others.
        checks: The names of the checks to run. The default is all of them, of which those are
            deselected that a case's fields and types give nothing to test.
    """
    params = []
    chosen = None if checks is None else [checks] if isinstance(checks, str) else list(checks)
    loose = [source for source in sources if not isinstance(source, str)]
    groups: list[tuple[Any, list[Case]]] = [(None, loose)] if loose or not sources else []
    for name in (source for source in sources if isinstance(source, str)):
        plugin, cases = _runner.plugin_cases(name)
        groups.append((plugin, cases))
        covered = functools.partial(_cover, plugin)
        params.append(
            pytest.param(cases, covered, id=f"{plugin.name}-coverage", marks=pytest.mark.hijax)
        )
    for plugin, cases in groups:
        selected, prefix = _runner.select(cases, chosen), f"{plugin.name}-" if plugin else ""
        params += [
            _test(
                f"{prefix}{case.name}-{check.name}",
                case,
                functools.partial(_runner.run, check=check),
                applies=None if chosen else functools.partial(_applies, check, case),
            )
            for case in cases
            for check in selected
            if check.scope != "rules"
        ]
        for check in (check for check in selected if check.scope == "rules"):
            run = lambda _, args=(cases, check, plugin): _runner.run_together(*args)
            params.append(_test(prefix + check.name, cases[0], run))
    return pytest.mark.parametrize(("case", "check"), params)


@functools.cache
def _hi_types(case: Case) -> list[hijax.HiType] | None:
    """Those of the case's arguments and results, or None if they cannot be found by tracing."""

    def values() -> object:
        args = case.inputs(jax.random.key(0))
        return args, case.operation(*args)

    try:
        return [
            ty for ty in jax.tree.leaves(jax.eval_shape(values)) if isinstance(ty, hijax.HiType)
        ]
    except Exception:  # If that is a fault, the checks will report it.
        return None


def _applies(check: Check, case: Case) -> bool:
    if check.scope == "operation":
        return check.needs.is_met(case)
    types = _hi_types(case)
    try:
        return types is None or any(map(check.needs.is_met, types))
    except Exception:  # The type lacks a method, and the check will say which.
        return True


def _cover(plugin: Any, cases: list[Case]) -> None:
    _runner.Report([_runner.coverage(plugin, cases)]).raise_failures()


def _test(
    name: str,
    case: Case,
    run: Callable[[Case], _runner.Outcome],
    applies: Callable[[], bool] | None = None,
) -> Any:
    def test(case: Case) -> None:
        outcome = run(case)
        _runner.Report([outcome]).raise_failures()
        if outcome.status == "skipped":
            pytest.skip(f"not applicable: {outcome.detail}")
        if outcome.status in ("known fault", "unsupported"):
            pytest.xfail(f"{outcome.status}: {outcome.detail}")

    return pytest.param(case, test, id=name, marks=pytest.mark.hijax(applies=applies))
