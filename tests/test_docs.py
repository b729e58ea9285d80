"""The code blocks of the READMEs and the manual. Each page's Python runs in a process of its own."""

import importlib.util
import os
import pathlib
import re
import subprocess
import sys
import tomllib

import pytest

from helpers import import_nnx

ROOT = pathlib.Path(__file__).resolve().parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("packages/*/README.md")]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def words(output):
    return re.sub(r"\S+\.py:\d+", "file:line", " ".join(output.split()))


@pytest.mark.manual
@pytest.mark.parametrize(
    "page",
    sorted(page for page in PAGES if blocks(page, "python")),
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_the_examples_run(page, tmp_path):
    if page.parent.name == "hijax-qarray-cpu" and not importlib.util.find_spec("hijax_qarray_cpu"):
        pytest.skip("the optional kernels are not installed")
    if any("nnx" in block for block in blocks(page, "python")):
        import_nnx()
    script = tmp_path / "page.py"
    script.write_text("\n".join(blocks(page, "python")))
    # As a reader runs it: on one device, unless the page asks for more, and with XLA's own settings.
    env = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command = [sys.executable, script]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for shown in blocks(page, "text"):
        assert words(shown) in words(done.stdout)


def test_the_plugin_metadata_is_the_example_plugins():
    [shown] = map(tomllib.loads, blocks(ROOT / "docs/plugins.md", "toml"))
    real = tomllib.loads((ROOT / "docs/examples/diag/pyproject.toml").read_text())
    assert shown == {"project": {key: real["project"][key] for key in shown["project"]}}


def test_ci_runs_the_readmes_nox_commands():
    def sessions(script):
        return {
            name for names in re.findall(r"\./nox -s ([\w. ]+)", script) for name in names.split()
        }

    shown = sessions("".join(blocks(ROOT / "README.md", "sh")))
    assert shown and shown <= sessions((ROOT / ".ci/run").read_text())


def test_the_support_table_names_only_checks_that_exist():
    from hijax_testing import check_names

    named = set(re.findall(r"`([a-z_]+)`", (ROOT / "docs/support.md").read_text()))
    assert named and named <= set(check_names())
