"""`hijax-check`: check an installed plugin, and print a table of checks by case."""

import argparse
import sys
from collections.abc import Sequence

_MARKS = {"passed": ".", "failed": "F", "skipped": "-", "unsupported": "u", "known fault": "x"}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="hijax-check", description="Check an installed hijax plugin."
    )
    parser.add_argument("plugin", help="the name of the plugin or of its distribution")
    parser.add_argument("--case", action="append", help="run only this case; may be repeated")
    parser.add_argument("--check", action="append", help="run only this check; may be repeated")
    options = parser.parse_args(argv)

    from hijax_testing import _platform, _runner

    try:
        plugin, cases = _runner.plugin_cases(options.plugin)
        report = _runner.Report([_runner.coverage(plugin, cases)])
        names = [case.name for case in cases]
        if unknown := sorted(set(options.case or ()) - set(names)):
            raise ValueError(f"There is no case named {unknown}. The cases are {', '.join(names)}.")
        cases = [case for case in cases if case.name in (options.case or names)]
        checks = _runner.select(cases, options.check)
        print(f"Checking {plugin} on {_platform.platform()}\n")
    except (RuntimeError, TypeError, ValueError) as error:
        print(f"hijax-check: {error}", file=sys.stderr)
        return 2

    width = max(len(check.name) for check in checks)
    for number, case in enumerate(cases, 1):
        print(f"{number:>3}  {case.name}")
    print("\n" + " " * width + "".join(f"{number:>3}" for number in range(1, len(cases) + 1)))
    for check in checks:
        print(check.name.ljust(width), end="", flush=True)
        for case in cases:
            report.append(_runner.run(case, check))
            print(f"{_MARKS[report[-1].status]:>3}", end="", flush=True)
        print()
    print("\n" + "   ".join(f"{mark} {status}" for status, mark in _MARKS.items()))
    failures = _runner.describe_failures(report)
    print(*failures, repr(report), sep="\n\n")
    return int(bool(failures))
