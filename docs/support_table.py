"""Write support.md, the table of types by checks, from a run of the conformance suite."""

import inspect
import pathlib

import hijax
from hijax_testing import _runner
from hijax_testing._checks import CHECKS

COLUMNS = {
    "qarray": "`QArray`",
    "rank1": "`Rank1`, `LowRank`, `LoRA`",
    "sparse": "`SparseMatrix`",
    "tuple": "`HiTup`",
}
INTRODUCTION = """# What works where

`./nox -s support` generates this table by running the [conformance suite](conformance.md) on CPU.
Each cell counts the cases of a plugin that pass a check. A dash means that the check has nothing to
test there. [Known limits](limits.md) lists what JAX's own functions cannot do.
"""


def cell(cases: list, check: object) -> str:
    report = _runner.Report(_runner.run(case, check) for case in cases)
    report.raise_failures()
    ran = [outcome.status for outcome in report if outcome.status != "skipped"]
    return f"{ran.count('passed')} of {len(ran)}" if ran else "-"


def main() -> None:
    cases = [_runner.plugin_cases(name)[1] for name in COLUMNS]
    rows = [["Check", "What it checks", *COLUMNS.values()]]
    for name, check in CHECKS.items():
        summary = " ".join(inspect.getdoc(check.function).split("\n\n")[0].split())
        rows.append([f"`{name}`", summary, *(cell(own, check) for own in cases)])
        print(*rows[-1][:1], *rows[-1][2:], sep="  ", flush=True)
    table = "\n".join(hijax.format_table(rows, markdown=True))
    pathlib.Path(__file__).with_name("support.md").write_text(f"{INTRODUCTION}\n{table}\n")


if __name__ == "__main__":
    main()
