"""Measures a whole GRPO step beside TRL's GRPOTrainer, on a real model and GSM8K's questions, in alternating runs.

Run it on an otherwise idle machine. Each side samples its own completions, so their tokens are counted. The reward
gives nearly every group a signal, since shardtune skips the backward pass of a group that has none.
"""

import argparse
import json
import os
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from baseline_settings import HAS_BF16
from gsm8k_trial import CHAT_MODEL, add_gsm8k_option, first_rows
from measure import (
    BASELINES,
    PROGRAM,
    Line,
    median_and_range,
    print_header,
    print_row,
    read_lines,
    run_measuring_memory,
    scratch_folder,
)

LORA_RANK = 16
UNTIMED_STEPS = 1

# The flags of trl_grpo.py, and those of them that gained in trials on two cores.
CHANGES = ["keep-heap", "bf16", "static-cache", "continuous-batching", "eager-attention", "compile"]
CHANGES += [f"micro-batch={count}" for count in (1, 2, 4, 8)]
USUAL_CHANGES = ["keep-heap", "micro-batch=4", "static-cache"] + ["bf16"] * HAS_BF16


@dataclass(frozen=True)
class Run:
    steps: list[Line]  # The timed ones.
    peak_mib: float
    kernel_shares: dict[str, float] = field(default_factory=dict)  # Of the time, the largest first.

    def mean(self, name: str) -> float:
        """Over the steps, which differ in their prompts."""
        return statistics.fmean(step[name] for step in self.steps)

    @property
    def seconds_per_token(self) -> float:
        return self.mean("seconds") / self.mean("completion_tokens")


class Sides:
    def __init__(self, arguments: argparse.Namespace, questions: Path) -> None:
        self.arguments = arguments
        self.questions = questions

    def run_shardtune(self, seed: int, precision: str) -> Run:
        given = self.arguments
        settings = [f"model={given.model}", f"data.train={self.questions}", "data.shuffle=false", f"seed={seed}"]
        settings += ["objective.name=grpo", f"objective.reward={BASELINES / 'grpo_reward.py'}:variety"]
        settings += [f"objective.generations={given.generations}", f"objective.max_tokens={given.max_tokens}"]
        settings += [f"train.batch={given.batch}", f"train.steps={given.steps}", f"lora.rank={LORA_RANK}"]
        with scratch_folder() as output:
            settings += [f"output={output}", "optimizer.lr=1e-5", "checkpoint.every=0", f"train.precision={precision}"]
            _, peak_mib = run_measuring_memory([PROGRAM, "train", "--profile", *settings], given.threads)
            steps = read_lines(output / "metrics.jsonl")
            [profile] = json.loads((output / "profile.json").read_text())["ranks"]
        shares = {kernel["name"]: kernel["seconds"] / profile["seconds"] for kernel in profile["kernels"]}
        for step in steps:
            step["prompt_tokens"] = (step["tokens"] - step["trained_tokens"]) / step["samples"]
        return noted(f"shardtune ({precision})", Run(steps[UNTIMED_STEPS:], peak_mib, shares))

    def run_trl(self, seed: int, changes: list[str]) -> Run:
        given = self.arguments
        flags = [f"batch={given.batch}", f"generations={given.generations}", f"max-tokens={given.max_tokens}"]
        flags += [f"steps={given.steps}", f"lora-rank={LORA_RANK}", f"seed={seed}", *changes]
        command: list[str | Path] = [sys.executable, BASELINES / "trl_grpo.py", given.model, self.questions]
        output, _ = run_measuring_memory([*command, *(f"--{flag}" for flag in flags)], given.threads)
        report = json.loads(output.splitlines()[-1])
        return noted(f"TRL ({', '.join(changes)})", Run(report["steps"][UNTIMED_STEPS:], report["peak_mib"]))

    def fastest_changes(self) -> list[str]:
        """Tries each change in turn, and keeps it if it gains."""
        changes: list[str] = self.arguments.given
        if not self.arguments.tried:
            return changes
        best = self.run_trl(0, changes).seconds_per_token
        for change in self.arguments.tried:
            changed = [other for other in changes if other.split("=")[0] != change.split("=")[0]] + [change]
            if (seconds := self.run_trl(0, changed).seconds_per_token) < best:
                best, changes = seconds, changed
        return changes


def noted(side: str, run: Run) -> Run:
    steps = ", ".join(f"{step['seconds']:.2f} s ({step['sampling_seconds']:.2f} s sampling)" for step in run.steps)
    print(f"{side}: {steps}", file=sys.stderr, flush=True)
    return run


def print_side(title: str, runs: list[Run]) -> None:
    print_row(
        title,
        median_and_range([run.mean("seconds") for run in runs], " s"),
        f"{statistics.median(run.mean('sampling_seconds') for run in runs):.2f} s",
        f"{statistics.median(run.mean('seconds') - run.mean('sampling_seconds') for run in runs):.2f} s",
        f"{statistics.fmean(run.mean('prompt_tokens') for run in runs):.1f}",
        f"{statistics.fmean(run.mean('completion_tokens') for run in runs):.1f}",
        f"{statistics.fmean(run.mean('no_signal') for run in runs):.0%}",
        f"{statistics.median(run.peak_mib for run in runs):,.0f} MiB",
    )


def print_comparison(precision: str, ours: list[Run], theirs: list[Run]) -> None:
    pairs = list(zip(ours, theirs, strict=True))
    by_step = median_and_range([their.mean("seconds") / our.mean("seconds") for our, their in pairs], "x")
    by_token = median_and_range([their.seconds_per_token / our.seconds_per_token for our, their in pairs], "x")
    print(f"\nSpeed in {precision}: {by_step} for a step, {by_token} for a completion's token")
    slowest = list(ours[-1].kernel_shares.items())[:8]
    print("Its kernels:", "; ".join(f"{name} {share:.0%}" for name, share in slowest))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_gsm8k_option(parser, required=True)
    parser.add_argument("--model", default=CHAT_MODEL, help="a Hub id or a model folder")
    parser.add_argument("--batch", type=int, default=2, help="prompts in a step")
    parser.add_argument("--generations", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--max-tokens", type=int, default=64, help="in a completion")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--steps", type=int, default=3, help="of each run; the first is not timed")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["fp32", "bf16", "int8"],
        default=["bf16" if HAS_BF16 else "fp32"],
        help="of shardtune; default: what it would take",
    )
    parser.add_argument("--threads", type=int, help="of each side; default: its own choice")
    parser.add_argument(
        "--with", dest="given", nargs="*", choices=CHANGES, default=USUAL_CHANGES, help="TRL's settings"
    )
    parser.add_argument("--try", dest="tried", nargs="+", choices=CHANGES, help="more, where a trial shows a gain")
    arguments = parser.parse_args()
    if arguments.steps <= UNTIMED_STEPS or arguments.rounds < 1:
        parser.error(f"nothing would be timed; ask for a round or more, of more than {UNTIMED_STEPS} step")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["SHARDTUNE_PYTHON"] = sys.executable
    with scratch_folder() as folder:
        sides = Sides(arguments, first_rows(arguments.gsm8k, "train", arguments.batch * arguments.steps, folder))
        changes = sides.fastest_changes()
        ours: dict[str, list[Run]] = defaultdict(list)
        theirs = []
        for seed in range(arguments.rounds):
            for precision in arguments.precision:
                ours[precision].append(sides.run_shardtune(seed, precision))
            theirs.append(sides.run_trl(seed, changes))

    print_header(
        "Trainer", "A step (range)", "Sampling", "The rest", "Prompt tokens", "Completion tokens", "No signal", "Memory"
    )
    for precision, runs in ours.items():
        print_side(f"shardtune ({precision})", runs)
    print_side(f"TRL ({', '.join(changes)})", theirs)
    for precision, runs in ours.items():
        print_comparison(precision, runs, theirs)


if __name__ == "__main__":
    main()
