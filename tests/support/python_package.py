"""The Python package as a wheel lays it out, with the build's program inside it."""

import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from functools import cache

from harness import BIN, ROOT, session_folder


@cache
def site_folder():
    """A folder for PYTHONPATH that holds the package."""
    site = session_folder("site-packages")
    shutil.copytree(ROOT / "python/shardtune", site / "shardtune", ignore=shutil.ignore_patterns("__pycache__"))
    (site / "shardtune/bin").symlink_to(BIN.resolve())
    return site


@contextmanager
def script(code, cwd, **options):
    """Yields a Python that runs the code with no other package, in a process group that does not outlive the block."""
    command = [sys.executable, "-S", "-c", code]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    env = os.environ | {"PYTHONPATH": str(site_folder())}
    with subprocess.Popen(command, cwd=cwd, env=env, text=True, process_group=0, **streams) as python:
        try:
            yield python
        finally:
            with suppress(ProcessLookupError):
                os.killpg(python.pid, signal.SIGKILL)
