"""Write support.md, the table of types by checks, from pytest's JUnit report of a conformance run."""

import collections
import inspect
import pathlib
import re
import sys
from xml.etree import ElementTree

import hijax
from hijax_testing._checks import CHECKS

COLUMNS = {
    "qarray": "`QArray`, `Transformed`",
    "rank1": "`Rank1`, `LowRank`, `LoRA`",
    "sparse": "`SparseMatrix`",
    "masked": "`MaskedArray`",
    "tuple": "`HiTup`",
}
INTRODUCTION = """# What works where

`./nox -s support` generates this table by running the [conformance suite](conformance.md) on CPU.
Each cell counts the cases of a plugin that pass a check. A dash means that the check has nothing to
test there. [Known limits](limits.md) lists what JAX's own functions cannot do.
"""


def outcomes(report: str) -> dict[tuple[str, str], list[bool]]:
    """For each plugin and check, whether each case that it applies to passed."""
    found = collections.defaultdict(list)
    for test in ElementTree.parse(report).iter("testcase"):
        module = re.search(r"test_(\w+)_conformance$", test.attrib["classname"])
        if module and test.find("skipped[@type='pytest.skip']") is None:
            check = test.attrib["name"].removesuffix("]").rpartition("-")[2]
            passed = all(test.find(tag) is None for tag in ("skipped", "failure", "error"))
            found[module[1], check].append(passed)
    return found


def main(report: str) -> None:
    found = outcomes(report)
    rows = [["Check", "What it checks", *COLUMNS.values()]]
    for name, check in CHECKS.items():
        summary = " ".join(inspect.getdoc(check.function).split("\n\n")[0].split())
        cells = [found[plugin, name] for plugin in COLUMNS]
        rows.append([f"`{name}`", summary, *(f"{sum(c)} of {len(c)}" if c else "-" for c in cells)])
    table = "\n".join(hijax.format_table(rows, markdown=True))
    pathlib.Path(__file__).with_name("support.md").write_text(f"{INTRODUCTION}\n{table}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
