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
from dataclasses import dataclass
from pathlib import Path

from compare import HAS_BF16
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
        self.kernel_seconds: dict[str, float] = defaultdict(float)

    def run_shardtune(self, seed: int) -> Run:
        given = self.arguments
        settings = [f"model={given.model}", f"data.train={self.questions}", "data.shuffle=false", f"seed={seed}"]
        settings += ["objective.name=grpo", f"objective.reward={BASELINES / 'grpo_reward.py'}:variety"]
        settings += [f"objective.generations={given.generations}", f"objective.max_tokens={given.max_tokens}"]
        settings += [f"train.batch={given.batch}", f"train.steps={given.steps}", f"lora.rank={LORA_RANK}"]
        with scratch_folder() as output:
            settings += [f"output={output}", "optimizer.lr=1e-5", "checkpoint.every=0"]
            _, peak_mib = run_measuring_memory([PROGRAM, "train", "--profile", *settings], given.threads)
            steps = read_lines(output / "metrics.jsonl")
            for kernel in json.loads((output / "profile.json").read_text())["ranks"][0]["kernels"]:
                self.kernel_seconds[kernel["name"]] += kernel["seconds"]
        for step in steps:
            step["prompt_tokens"] = (step["tokens"] - step["trained_tokens"]) / step["samples"]
        return noted("shardtune", Run(steps[UNTIMED_STEPS:], peak_mib))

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


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_gsm8k_option(parser, required=True)
    parser.add_argument("--model", default=CHAT_MODEL, help="a Hub id or a model folder")
    parser.add_argument("--batch", type=int, default=2, help="prompts in a step")
    parser.add_argument("--generations", type=int, default=8, help="completions of each prompt")
    parser.add_argument("--max-tokens", type=int, default=64, help="in a completion")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--steps", type=int, default=3, help="of each run; the first is not timed")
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
        pairs = [(sides.run_shardtune(seed), sides.run_trl(seed, changes)) for seed in range(arguments.rounds)]

    print_header(
        "Trainer", "A step (range)", "Sampling", "The rest", "Prompt tokens", "Completion tokens", "No signal", "Memory"
    )
    print_side("shardtune", [ours for ours, _ in pairs])
    print_side(f"TRL ({', '.join(changes)})", [theirs for _, theirs in pairs])
    by_step = [theirs.mean("seconds") / ours.mean("seconds") for ours, theirs in pairs]
    by_token = [theirs.seconds_per_token / ours.seconds_per_token for ours, theirs in pairs]
    print(f"\nSpeed: {median_and_range(by_step, 'x')} for a step, {median_and_range(by_token, 'x')} for a token")
    total = sum(sides.kernel_seconds.values())
    slowest = sorted(sides.kernel_seconds.items(), key=lambda kernel: -kernel[1])[:8]
    print("shardtune's kernels:", ", ".join(f"{name} {seconds / total:.0%}" for name, seconds in slowest))


if __name__ == "__main__":
    main()
