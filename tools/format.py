"""Rewrites C++, Python, JavaScript and CSS files in the project's format. Started by `./run format [PATH...]`."""

import subprocess
import sys
from pathlib import Path

import web
from sources import ROOT, find_sources


def main() -> int:
    sources = find_sources(ROOT, [Path(argument) for argument in sys.argv[1:]])
    commands = [
        (["clang-format", "-i"], sources.cpp),
        (["ruff", "check", "--quiet", "--select", "I", "--fix"], sources.python),
        (["ruff", "format", "--quiet"], sources.python),
        (web.FORMAT, sources.javascript + sources.css),
    ]
    return max((subprocess.call([*command, *files]) for command, files in commands if files), default=0)


if __name__ == "__main__":
    sys.exit(main())
