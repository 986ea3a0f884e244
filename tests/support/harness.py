"""What every Python test needs: the built programs, the shared files and a way to run the one on the other."""

import os
import subprocess
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("SHARDTUNE_BUILD", ROOT / "build")) / "bin"
# Real tokenizers, templates, configs, data sets and recipes, which are no part of the repository.
SHARED = Path(os.environ.get("SHARDTUNE_SHARED") or ROOT.parent / "shared").absolute()
SCRATCH = tempfile.TemporaryDirectory(prefix="shardtune-tests-")


def unavailable(reason):
    """Skips the test, or fails it with SHARDTUNE_TEST_ALL=1, where everything must be present."""
    if os.environ.get("SHARDTUNE_TEST_ALL") == "1":
        pytest.fail(reason)
    pytest.skip(reason)


def shared(path):
    """A real file or folder, for a test whose subject it is. Call it inside a test or fixture."""
    if not (SHARED / path).exists():
        unavailable(f"needs {path} in ../shared, or in the folder that SHARDTUNE_SHARED names")
    return SHARED / path


def shared_cases(cases):
    """Parameters that each need real files. Without those only the first remains, to be reported as unavailable."""
    return list(cases) if (SHARED / "data").is_dir() else list(cases)[:1]


def shared_names(folder, pattern="*"):
    """The same for what a folder of real files holds: the names of its entries in which the pattern matches."""
    found = {path.relative_to(SHARED / folder).parts[0] for path in (SHARED / folder).glob(pattern)}
    return sorted(found) or ["absent"]


def session_folder(name):
    """A folder for what is made once and lasts as long as this process."""
    folder = Path(SCRATCH.name) / name
    folder.mkdir(exist_ok=True)
    return folder


class Messages(str):
    """Standard error, in which `in` also finds a phrase that wraps. Where lines break depends on the paths in them."""

    def __contains__(self, phrase):
        return phrase in str(self) or phrase in unwrapped(str(self))


def run(program, *args, status=0, env=None, cwd=None, stdin=None, timeout=600):
    """Runs a built program and checks its exit status. A None in `env` removes that variable."""
    merged = {key: str(value) for key, value in (os.environ | (env or {})).items() if value is not None}
    command = [str(BIN / program), *map(str, args)]
    result = subprocess.run(command, input=stdin, capture_output=True, text=True, env=merged, cwd=cwd, timeout=timeout)
    assert result.returncode == status, f"{command} exited {result.returncode}:\n{result.stderr}"
    result.stderr = Messages(result.stderr)
    return result


def shardtune(*args, program="shardtune", **options):
    return run(program, *args, **options)


def unwrapped(text):
    """With each summary that was wrapped at 80 columns on one line again."""
    return text.replace(" \\\n  ", " ").replace("\n  ", " ")
