"""Where the program is, and what it must be told of the Python that it was installed into."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path

PROGRAM = Path(__file__).parent / "bin" / "shardtune"


def environment() -> dict[str, str]:
    """This process's variables, with the folders of the packages whose libraries the program loads."""
    variables = {"SHARDTUNE_PYTHON": sys.executable, **os.environ}
    for package in ("torch", "pyarrow"):
        if (spec := find_spec(package)) and spec.origin:
            variables[f"SHARDTUNE_{package.upper()}_PACKAGE"] = str(Path(spec.origin).parent)
    return variables
