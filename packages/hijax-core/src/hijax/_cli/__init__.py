"""The `hijax` command."""

import argparse
import json
import os
import sys
from collections.abc import Sequence

from hijax._cli import info, listing
from hijax._plugins.manager import core_version
from hijax._tables import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="hijax", description="New types and primitives for JAX.")
    parser.add_argument("--version", action="version", version=f"hijax {core_version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    about = commands.add_parser("info", help="show versions, plugins, types and rules")
    about.add_argument("--json", action="store_true", help="print JSON instead of tables")
    inspect = commands.add_parser("inspect", help="list the leaves of a checkpoint")
    inspect.add_argument("file", metavar="FILE", help="a file or folder that hijax.load reads")
    options = parser.parse_args(argv)
    try:
        if options.command == "inspect":
            text = listing.render(options.file)
        else:
            report = info.gather()
            text = json.dumps(report, indent=2) if options.json else info.render(report)
    except (OSError, ValueError) as error:
        print(f"hijax: {printable(str(error))}", file=sys.stderr)
        return 1
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:
        # A reader such as `head` has had enough. Python would flush again at exit, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
