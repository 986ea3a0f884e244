"""What every benchmark uses: the program, a scratch folder, a measured run and a Markdown table."""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
BASELINES = ROOT / "bench/baselines"
BUILD = Path(os.environ.get("SHARDTUNE_BUILD", ROOT / "build"))
PROGRAM = BUILD / "bin/shardtune"

type Line = dict[str, Any]


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    peak_mib: float  # Of the largest process.


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """On the build's disk, since the temporary folder may be kept in memory."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        yield Path(folder)


def existing_file(text: str) -> Path:
    """A type for argparse."""
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return Path(text)


def read_lines(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_text().split("\n") if line]


def write_lines(path: Path, rows: Iterable[Mapping[str, object]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def run_measuring_memory(command: Sequence[str | Path], threads: int | None = None) -> tuple[str, float]:
    """Returns the command's output, and the peak resident memory of its largest process in MiB.

    Linux starts a child's peak at its parent's, so a script that reports memory must itself stay small.
    """
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as messages:
        process = subprocess.Popen(command, stdout=output, stderr=messages, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        messages.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(map(str, command))} failed:\n{messages.read()}")
        return output.read(), usage.ru_maxrss / 1024


def shardtune(*words: str | Path) -> str:
    return run_measuring_memory([PROGRAM, *words])[0]


def usual_threads(model: str | Path) -> int:
    """One for each physical core, within a container's quota."""
    plan = subprocess.run([PROGRAM, "plan", f"model={model}"], capture_output=True, text=True, check=True)
    return int(re.findall(r"x (\d+) thread", plan.stdout + plan.stderr)[0])


def validation_loss(model: str | Path, *settings: str) -> float:
    return float(json.loads(shardtune("eval", model, *settings, "--json"))["loss"])


def median_speed(steps: Sequence[Line]) -> float:
    return float(statistics.median(step["tokens"] / step["seconds"] for step in steps))


def measure_training(
    model: Path,
    data: Path,
    settings: Sequence[str],
    untimed_steps: int,
    threads: int | None = None,
    program: Path = PROGRAM,
) -> Measurement:
    with scratch_folder() as output:
        command: list[str | Path] = [program, "train", f"model={model}", f"data.train={data}"]
        command += [f"output={output}", "data.shuffle=false", "optimizer.lr=1e-5", "checkpoint.every=0"]
        _, peak_mib = run_measuring_memory([*command, *settings], threads)
        steps = read_lines(output / "metrics.jsonl")
    return Measurement(median_speed(steps[untimed_steps:]), peak_mib)


def median_and_range(values: Sequence[float], unit: str = "") -> str:
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
