"""Install the packages in each documented way, in clean environments, and run their examples.

`nox -s build installs` runs this. The git installs use the last commit, not the working tree.
"""

import pathlib
import re
import shlex
import subprocess
import sys
import tempfile
import venv

ROOT = pathlib.Path(__file__).resolve().parents[1]
REPOSITORY = f"git+{ROOT.as_uri()}"


def from_wheels(package):
    return ["--find-links", str(ROOT / "dist"), package]


def from_readme(marker):
    """The arguments of the README's one `pip install` command that has `marker` in it."""
    commands = re.findall(r"^pip install (.*)", (ROOT / "README.md").read_text(), re.M)
    [command] = [command for command in commands if marker in command]
    return [word.replace("$URL", ROOT.as_uri()) for word in shlex.split(command, comments=True)]


# For each way: pip's arguments, and the folders whose READMEs must then run.
WAYS = {
    "qarray": (from_wheels("hijax-qarray"), [".", "packages/hijax-qarray"]),
    "qarray-cpu": (from_wheels("hijax-qarray[cpu]"), [".", "packages/hijax-qarray-cpu"]),
    "hub": (from_wheels("hijax-hub"), ["packages/hijax-hub"]),
    "rank1": (from_wheels("hijax-rank1"), ["packages/hijax-rank1"]),
    "sparse": (from_wheels("hijax-sparse"), ["packages/hijax-sparse"]),
    "tuple": (from_wheels("hijax-tuple"), ["packages/hijax-tuple"]),
    "testing": (from_wheels("hijax-testing"), ["packages/hijax-core", "packages/hijax-testing"]),
    "root": (
        [REPOSITORY],
        [".", "packages/hijax-rank1", "packages/hijax-sparse", "packages/hijax-tuple"],
    ),
    "clone": (from_readme(".[cpu]"), [".", "packages/hijax-qarray-cpu", "packages/hijax-hub"]),
    "two-urls": (from_readme("$URL"), ["."]),
}


def main(names):
    for name in names or WAYS:
        requirements, folders = WAYS[name]
        with tempfile.TemporaryDirectory() as outside:
            venv.create(outside, with_pip=True)
            python = [f"{outside}/bin/python", "-W", "error::UserWarning"]
            pip = [python[0], "-m", "pip", "install", "-q"]
            subprocess.run([*pip, *requirements], check=True, cwd=ROOT)
            for folder in folders:
                text = (ROOT / folder / "README.md").read_text()
                blocks = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
                assert blocks, f"{folder}/README.md has no example"
                subprocess.run([*python, "-c", "\n".join(blocks)], check=True, cwd=outside)
        print(f"{name}: passed", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
