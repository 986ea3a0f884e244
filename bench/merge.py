"""Measures `shardtune merge`: beside PEFT on the Llama-3.2-1B shape, and alone on layers of the Llama-3.1-70B shape.

Run it on an otherwise idle machine, with 20 GB of free disk. The inputs are read from the page cache. shardtune's times
include waiting for the disk to hold its output, and PEFT's do not.
"""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from measure import PROGRAM, SHARED, run_measuring_memory
from random_weights import linear_shapes, write_base, write_tensors


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_mb: float


def write_adapter(folder: Path, config: dict[str, Any], rank: int) -> Path:
    shapes = {}
    for module, (outputs, inputs) in linear_shapes(config).items():
        shapes[f"base_model.model.{module}.lora_A.weight"] = [rank, inputs]
        shapes[f"base_model.model.{module}.lora_B.weight"] = [outputs, rank]
    targets = sorted({module.rpartition(".")[2] for module in linear_shapes(config)})
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": targets,
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    write_tensors(folder / "adapter_model.safetensors", shapes, "F32")
    return folder


def measure(program: list[str | Path], base: Path, adapter: Path) -> Measurement:
    out = base.parent / "out"
    os.sync()
    start = time.perf_counter()
    _, peak_mib = run_measuring_memory([*program, base, adapter, out])
    seconds = time.perf_counter() - start
    shutil.rmtree(out)
    return Measurement(seconds, peak_mib * 2**20 / 1e6)


def summary(runs: list[Measurement]) -> str:
    return f"{statistics.median(run.seconds for run in runs):.1f} s, {max(run.peak_mb for run in runs):,.0f} MB"


def beside_peft(folder: Path, config: dict[str, Any], rounds: int) -> None:
    inputs = write_base(folder / "base", config), write_adapter(folder / "adapter", config, 512)
    peer: list[str | Path] = [sys.executable, SHARED / "peer/merge.py"]
    pairs = [(measure([PROGRAM, "merge"], *inputs), measure(peer, *inputs)) for _ in range(rounds)]
    speedups = [theirs.seconds / ours.seconds for ours, theirs in pairs]
    print(
        f"| Llama-3.2-1B, rank 512 | {summary([pair[0] for pair in pairs])} | {summary([pair[1] for pair in pairs])} "
        f"| {statistics.median(speedups):.2f}x ({min(speedups):.2f} to {max(speedups):.2f}) |",
        flush=True,
    )


def two_large_layers(folder: Path, config: dict[str, Any], rounds: int) -> None:
    all_layers, config = config["num_hidden_layers"], config | {"num_hidden_layers": 2}
    base = write_base(folder / "base", config)
    for rank in (512, 1024):
        adapter = write_adapter(folder / "adapter", config, rank)
        runs = [measure([PROGRAM, "merge"], base, adapter) for _ in range(rounds)]
        shutil.rmtree(adapter)
        # Errs on the long side: it counts the start, the embedding and the head again for every two layers.
        minutes = statistics.median(run.seconds for run in runs) * all_layers / 2 / 60
        print(
            f"| Llama-3.1-70B with 2 layers, rank {rank} | {summary(runs)}; "
            f"extrapolated to {all_layers} layers, {minutes:.0f} min | | |",
            flush=True,
        )


def main() -> None:
    works = {"1b": ("Llama-3.2-1B", beside_peft), "70b": ("Llama-3.1-70B", two_large_layers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=works, default=list(works))
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--config", nargs="+", default=[], metavar="KEY=JSON", help="changes to each config.json")
    arguments = parser.parse_args()
    if not (SHARED / "peer/merge.py").exists():
        sys.exit(f"the baseline {SHARED / 'peer/merge.py'} is missing; put the shared folder beside this checkout")

    changes = {key: json.loads(value) for key, value in (pair.split("=", 1) for pair in arguments.config)}
    print("| Shape | shardtune | PEFT | Speed |\n| --- | --- | --- | --- |", flush=True)
    for shape, work in (works[name] for name in arguments.work):
        config = json.loads((SHARED / "data/configs" / shape / "config.json").read_text())
        with tempfile.TemporaryDirectory(dir=PROGRAM.parent) as folder:
            work(Path(folder), config | changes, arguments.rounds)


if __name__ == "__main__":
    main()
