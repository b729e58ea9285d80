"""Every Python block of the READMEs and the manual runs, each page in a process of its own."""

import importlib.util
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).resolve().parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.S | re.M)
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


@pytest.mark.parametrize(
    "page",
    sorted(page for page in PAGES if BLOCK.search(page.read_text())),
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_run(page, tmp_path):
    if page.parent.name == "hijax-qarray-cpu" and not importlib.util.find_spec("hijax_qarray_cpu"):
        pytest.skip("the optional kernels are not installed")
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text())))
    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_support_table_has_every_check():
    from hijax_testing import check_names

    assert (
        re.findall(r"^\| `(\w+)` \|", (ROOT / "docs/support.md").read_text(), re.M) == check_names()
    )
