"""What every Python test needs: the built programs, the shared files and a way to run the one on the other."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SHARDTUNE_BUILD", ROOT / "build")) / "bin"
SHARED = ROOT.parent / "shared"


def unavailable(reason):
    """Skips the test, or fails it under CI, where everything must be present."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def shared(path):
    """A file or folder under ../shared. Call it inside a test or fixture."""
    if not (SHARED / path).exists():
        unavailable(f"needs ../shared/{path}")
    return SHARED / path


def run(program, *args, status=0, env=None, cwd=None, stdin=None, timeout=600):
    """Runs a built program and checks its exit status. A None in `env` removes that variable."""
    merged = {key: str(value) for key, value in (os.environ | (env or {})).items() if value is not None}
    command = [str(BIN / program), *map(str, args)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=merged, cwd=cwd, timeout=timeout)
    assert result.returncode == status, f"{command} exited {result.returncode}:\n{result.stderr}"
    return result


def shardtune(*args, program="shardtune", **options):
    return run(program, *args, **options)
