"""`hijax-check`: check an installed plugin, and print a table of checks by case."""

import argparse
import sys
from collections.abc import Sequence

_MARKS = {"passed": ".", "failed": "F", "skipped": "-", "unsupported": "u", "known fault": "x"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hijax-check", description="Check an installed hijax plugin."
    )
    parser.add_argument("plugin", nargs="?", help="the name of the plugin or of its distribution")
    parser.add_argument("--list", action="store_true", help="list the checks, or a plugin's cases")
    parser.add_argument("--case", action="append", help="run only this case; may be repeated")
    parser.add_argument("--check", action="append", help="run only this check; may be repeated")
    options = parser.parse_args(argv)
    if options.plugin is None and not options.list:
        parser.error("name a plugin, or pass --list")

    from hijax_testing import _platform, _runner

    if options.plugin is None:
        print(*_runner.check_names(), sep="\n")
        return 0
    try:
        plugin, cases = _runner.plugin_cases(options.plugin)
        names = [case.name for case in cases]
        if options.list:
            print(*names, sep="\n")
            return 0
        coverage = _runner.coverage(plugin, cases)
        if unknown := sorted(set(options.case or ()) - set(names)):
            raise ValueError(f"There is no case named {unknown}. The cases are {', '.join(names)}.")
        # The cases that are left out may be the only ones that reach a rule.
        every_case, cases = cases, [case for case in cases if case.name in (options.case or names)]
        checks = _runner.select(cases, options.check)
        print(f"Checking {plugin} on {_platform.platform()}\n")
    except (RuntimeError, TypeError, ValueError) as error:
        print(f"hijax-check: {error}", file=sys.stderr)
        return 2

    # Coverage runs nothing, so it counts only when it fails.
    report = _runner.Report([coverage] if coverage.status == "failed" else [])
    width = max(len(check.name) for check in checks)
    for number, case in enumerate(cases, 1):
        print(f"{number:>3}  {case.name}")
    print("\n" + " " * width + "".join(f"{number:>3}" for number in range(1, len(cases) + 1)))
    for check in checks:
        print(check.name.ljust(width), end="", flush=True)
        for case in cases[:1] if check.scope == "rules" else cases:
            if check.scope == "rules":
                report.append(_runner.run_together(every_case, check, plugin))
            else:
                report.append(_runner.run(case, check))
            print(f"{_MARKS[report[-1].status]:>3}", end="", flush=True)
        print()
    print("\n" + "   ".join(f"{mark} {status}" for status, mark in _MARKS.items()))
    failures = _runner.describe_failures(report)
    print(*failures, repr(report), sep="\n\n")
    if all(outcome.status == "skipped" for outcome in report):
        reasons = "; ".join(dict.fromkeys(outcome.detail for outcome in report))
        print(
            f"hijax-check: nothing was tested, since every check was skipped: {reasons}",
            file=sys.stderr,
        )
        return 2
    return int(bool(failures))
