"""Install the packages in each documented way, in clean environments, and run their examples.

`nox -s build installs` runs this. The git installs use the last commit, not the working tree.
"""

import argparse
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
    "qarray-cpu": (
        ["--only-binary", ":all:", *from_wheels("hijax-qarray[cpu]")],
        [".", "packages/hijax-qarray-cpu"],
    ),
    "qarray-gpu": (from_wheels("hijax-qarray[gpu]"), ["packages/hijax-qarray-gpu"]),
    "hub": (from_wheels("hijax-hub"), ["packages/hijax-hub"]),
    "rank1": (from_wheels("hijax-rank1"), ["packages/hijax-rank1"]),
    "sparse": (from_wheels("hijax-sparse"), ["packages/hijax-sparse"]),
    "masked": (from_wheels("hijax-masked"), ["packages/hijax-masked"]),
    "tuple": (from_wheels("hijax-tuple"), ["packages/hijax-tuple"]),
    "testing": (from_wheels("hijax-testing"), ["packages/hijax-core", "packages/hijax-testing"]),
    "root": (
        [REPOSITORY],
        [".", "packages/hijax-rank1", "packages/hijax-sparse", "packages/hijax-tuple"],
    ),
    "clone": (from_readme(".[cpu]"), [".", "packages/hijax-qarray-cpu", "packages/hijax-hub"]),
    "two-urls": (from_readme("$URL"), ["."]),
}


def run_example(python, folder, outside):
    text = (ROOT / folder / "README.md").read_text()
    blocks = re.findall(r"^```python\n(.*?)^```", text, re.S | re.M)
    assert blocks, f"{folder}/README.md has no example"
    command = [python, "-W", "error::UserWarning", "-c", "\n".join(blocks)]
    subprocess.run(command, check=True, cwd=outside)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", help=f"some of {', '.join(WAYS)}; by default, all")
    parser.add_argument("--here", metavar="FOLDER", help="only run this README, with this Python")
    args = parser.parse_args()
    if args.here:
        return run_example(sys.executable, args.here, tempfile.gettempdir())
    for name in args.ways or WAYS:
        requirements, folders = WAYS[name]
        with tempfile.TemporaryDirectory() as outside:
            venv.create(outside, with_pip=True)
            python = f"{outside}/bin/python"
            subprocess.run(
                [python, "-m", "pip", "install", "-q", *requirements], check=True, cwd=ROOT
            )
            for folder in folders:
                run_example(python, folder, outside)
        print(f"{name}: passed", flush=True)


if __name__ == "__main__":
    main()
