"""Measures peak memory beside `plan`'s prediction, on models of real shapes with random weights.

usage: ./run bench memory [SUITE...]    The large models need about 70 GB of disk under build/.
A model that the disk cannot hold beside its run loses layers until it does.
"""

import argparse
import json
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from measure import (
    PROGRAM,
    median_speed,
    print_header,
    print_row,
    read_lines,
    run_measuring_memory,
    scratch_folder,
    shardtune,
    write_lines,
)
from random_data import ROW_TOKENS, token_rows
from random_weights import MODELS, Config, add_config_option, base_bytes, config_of, write_base, write_config

STRATEGIES = ["no_shard", "optim", "optim_grads", "optim_grads_params"]
ROWS_PER_STEP = 2  # For each rank.
SPARE_DISK_BYTES = 2 * 2**30


@dataclass(frozen=True)
class Case:
    shape: str
    ranks: int
    settings: tuple[str, ...]
    steps: int = 1
    row_tokens: int = ROW_TOKENS


FROM_DISK = ("parallel.offload=disk", "parallel.memory_limit=4GiB")
UNDER_4_GIB = (*FROM_DISK, "checkpoint.keep=1", "checkpoint.every=3")
SUITES = {
    "small": [
        Case("SmolLM2-135M", 1, ()),
        Case("SmolLM2-135M", 1, ("lora.rank=16",)),
        *(Case("SmolLM2-135M", 2, (f"parallel.sharding={strategy}",)) for strategy in STRATEGIES),
        Case("SmolLM2-135M", 4, ("parallel.sharding=optim_grads_params",)),
    ],
    "large": [
        Case("Llama-3.2-1B", 1, ("train.precision=fp32", "parallel.offload=none")),
        Case("Llama-3.2-1B", 1, ("lora.rank=16",)),
        Case("Llama-3.2-1B", 2, ("lora.rank=16", "parallel.sharding=optim_grads_params")),
    ],
    "offload": [Case("Llama-3.2-1B", 1, UNDER_4_GIB, steps=3), Case("Llama-2-7B", 1, ("lora.rank=16", *UNDER_4_GIB))],
    "experts": [Case("Qwen3-30B-A3B", 1, ("lora.rank=16", *FROM_DISK))],
}


def prepare(case: Case, model: Path, config: Config, folder: Path) -> list[str]:
    """Writes the case's rows into `folder`, and returns the arguments for `plan` or `train`."""
    batch = ROWS_PER_STEP * case.ranks
    rows = token_rows(config["vocab_size"], batch * case.steps, case.row_tokens, case.row_tokens)
    arguments = [f"--nproc={case.ranks}", f"model={model}", f"data.train={write_lines(folder / 'rows.jsonl', rows)}"]
    arguments += [f"output={folder / 'run'}", f"train.batch={batch}", "train.epochs=1", "checkpoint.every=0"]
    return [*arguments, *case.settings]


def plan_of(arguments: list[str]) -> Any:
    return json.loads(shardtune("plan", *arguments, "--json"))


def cut_to_disk(config: Config, cases: list[Case]) -> Config:
    """With the most layers for which the disk holds both the model and what any of the cases writes."""
    with scratch_folder() as folder:
        room = shutil.disk_usage(folder).free - SPARE_DISK_BYTES
        for layers in range(config["num_hidden_layers"], 0, -1):
            cut = config | {"num_hidden_layers": layers}
            model = write_config(folder / "model", cut)
            left = room - base_bytes(cut)
            if left > 0 and all(plan_of(prepare(case, model, cut, folder))["disk_bytes"] <= left for case in cases):
                return cut
    sys.exit(f"the disk under build/ has no room for even one layer of {cases[0].shape}; free some")


def measure(case: Case, title: str, model: Path, config: Config) -> None:
    with scratch_folder() as folder:
        arguments = prepare(case, model, config, folder)
        plan = plan_of(arguments)
        _, peak = run_measuring_memory([PROGRAM, "train", *arguments])
        steps = read_lines(folder / "run/metrics.jsonl")
    if "idle_experts" in steps[0]:
        load = "the busiest expert got {expert_load:.1f} times the mean, and {idle_experts:.1%} of them no token"
        print(f"{title}: in step 1 {load.format_map(steps[0])}", file=sys.stderr)
    planned = plan["peak_host_bytes"] / 2**20
    state = sum(plan["host_bytes"][purpose] for purpose in ("weights", "gradients", "optimizer")) / 2**20
    settings = " ".join(f"`{setting}`" for setting in case.settings if not setting.startswith("checkpoint"))
    sizes = [f"{mib:,.0f}" for mib in (state, planned, peak)]
    print_row(title, case.ranks, settings, *sizes, f"{planned / peak - 1:+.1%}", f"{median_speed(steps):,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES)
    parser.add_argument("--steps", type=int, help="of every run; default: one to three")
    parser.add_argument("--row-tokens", type=int, default=ROW_TOKENS, help=f"a rank takes {ROWS_PER_STEP} rows a step")
    add_config_option(parser)
    arguments = parser.parse_args()
    cases = [case for suite in arguments.suites or SUITES for case in SUITES[suite]]
    cases = [replace(case, steps=arguments.steps or case.steps, row_tokens=arguments.row_tokens) for case in cases]
    print_header("Shape", "Ranks", "Settings", "State, MiB", "Planned, MiB", "Measured, MiB", "Error", "Tokens/s")
    for shape in dict.fromkeys(case.shape for case in cases):
        own = [case for case in cases if case.shape == shape]
        config = cut_to_disk(config_of(shape, arguments.config), own)
        layers = config["num_hidden_layers"]
        title = shape if layers == MODELS[shape]["num_hidden_layers"] else f"{shape}, {layers} of its layers"
        with scratch_folder() as folder:
            model = write_base(folder / "model", config)
            for case in own:
                measure(case, title, model, config)


if __name__ == "__main__":
    main()
