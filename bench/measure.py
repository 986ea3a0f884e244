"""What the benchmarks share: the programs, their inputs, and one measured run of shardtune."""

import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
PROGRAM = Path(os.environ.get("SHARDTUNE_BUILD", ROOT / "build")) / "bin/shardtune"
GSM8K = SHARED / "data/datasets/gsm8k-train.jsonl"
ROW_TOKENS = 512


@dataclass(frozen=True)
class Measurement:
    tokens_per_second: float
    peak_mib: float  # Of the largest process.
    operations_per_second: float = 0  # In products, over all ranks.


def run_measuring_memory(command: Sequence[str | Path], threads: int | None = None) -> tuple[str, float]:
    """Returns the command's output, and the peak resident memory of its largest process in MiB."""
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


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """On the build's disk, since the temporary folder may be kept in memory."""
    if not SHARED.exists():
        sys.exit(f"{SHARED} is missing; put the shared folder beside this checkout")
    return tempfile.TemporaryDirectory(dir=PROGRAM.parent)


def make_model(folder: Path, changes: Sequence[str]) -> Path:
    """The SmolLM2-135M shape with random weights. `changes` are KEY=JSON, for its config."""
    inputs = [SHARED / "data/configs/SmolLM2-135M", SHARED / "data/tokenizers/smollm2"]
    run_measuring_memory([sys.executable, SHARED / "peer/make_model.py", *inputs, folder, *changes])
    return folder


def write_random_rows(path: Path, model: Path, rows: int, tokens: int = ROW_TOKENS) -> Path:
    ids = range(json.loads((model / "config.json").read_text())["vocab_size"])
    generator = random.Random(0)
    path.write_text("".join(json.dumps({"input_ids": generator.choices(ids, k=tokens)}) + "\n" for _ in range(rows)))
    return path


def measure_training(
    model: Path, data: Path, settings: Sequence[str], untimed_steps: int, threads: int | None = None
) -> Measurement:
    with scratch_folder() as folder:
        command: list[str | Path] = [PROGRAM, "train", "--profile", f"model={model}", f"data.train={data}"]
        command += [f"output={folder}", "data.template=none", "data.shuffle=false", "optimizer.lr=1e-5"]
        _, peak_mib = run_measuring_memory([*command, "checkpoint.every=0", *settings], threads)
        steps = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
        ranks = json.loads((Path(folder) / "profile.json").read_text())["ranks"]
    return Measurement(
        statistics.median(step["tokens"] / step["seconds"] for step in steps[untimed_steps:]),
        peak_mib,
        sum(kernel["operations"] / rank["seconds"] for rank in ranks for kernel in rank["kernels"]),
    )


def median_and_range(values: Sequence[float], unit: str = "") -> str:
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))
