"""Write support.md, the table of each plugin's results, from pytest's JUnit report of a conformance run."""

import collections
import pathlib
import re
import sys
from collections.abc import Mapping
from xml.etree import ElementTree

import hijax
from hijax_testing import check_names

TYPES = {
    "qarray": "`QArray`, `Transformed`",
    "rank1": "`Rank1`, `LowRank`, `LoRA`",
    "sparse": "`SparseMatrix`",
    "masked": "`MaskedArray`",
    "tuple": "`HiTup`",
}
INTRODUCTION = """# What works where

`./nox -s support` writes this table from a run of the [conformance suite](conformance.md) on a CPU. A test is
one [check](api.md#the-checks) on one case. [Known limits](limits.md) lists what JAX's own functions cannot do.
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


def page(found: Mapping[tuple[str, str], list[bool]]) -> str:
    rows = [
        ["Types", "Tests passed", "Checks that a case does not pass", "Checks that were not run"]
    ]
    for plugin, types in TYPES.items():
        results = {f"`{name}`": found.get((plugin, name), []) for name in check_names()}
        tests = [passed for cases in results.values() for passed in cases]
        failed = [name for name, cases in results.items() if not all(cases)]
        skipped = [name for name, cases in results.items() if not cases]
        rows.append([types, f"{sum(tests):,} of {len(tests):,}", *map(listed, (failed, skipped))])
    return "\n".join([INTRODUCTION, *hijax.format_table(rows, markdown=True), ""])


def listed(names: list[str]) -> str:
    return ", ".join(names) or "None"


def main(report: str) -> None:
    pathlib.Path(__file__).with_name("support.md").write_text(page(outcomes(report)))


if __name__ == "__main__":
    main(*sys.argv[1:])
