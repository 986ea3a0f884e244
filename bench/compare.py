"""Measures shardtune beside the PyTorch baseline on a model of a real shape, in alternating runs.

Run it on an otherwise idle machine. Only the ratios carry over to another one. The rows are random token ids, unless
--gsm8k gives real ones for the work `answers`; those take the tokenizer of SmolLM2 from the Hub.
"""

import argparse
import functools
import json
import os
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gsm8k_trial import CHAT_MODEL, add_gsm8k_option, first_rows
from measure import (
    BASELINES,
    PROGRAM,
    Line,
    Measurement,
    measure_training,
    median_and_range,
    median_speed,
    print_header,
    print_row,
    run_measuring_memory,
    scratch_folder,
    shardtune,
    write_lines,
)
from random_data import ROW_TOKENS, answer_rows, token_rows
from random_weights import MODELS, Config, add_config_option, config_of, has_experts, inner_width, write_base

# Without these instructions, bf16 is several times slower than fp32 on both sides.
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@dataclass(frozen=True)
class Work:
    lora_rank: int = 0
    ranks: int = 1
    rows_per_rank: int = 2
    row_tokens: int = ROW_TOKENS
    answers: bool = False  # Rows of unequal length, whose prompts are not trained.

    @property
    def batch(self) -> int:
        return self.rows_per_rank * self.ranks

    @property
    def title(self) -> str:
        trained = f"LoRA rank {self.lora_rank}" if self.lora_rank else "All weights"
        ranks = f"{self.ranks} ranks of " if self.ranks > 1 else ""
        rows = "questions with answers" if self.answers else f"x {self.row_tokens} tokens"
        return f"{trained}, {ranks}{self.rows_per_rank} {rows}"


WORKS = {
    "full": Work(),
    "lora": Work(lora_rank=16),
    "answers": Work(lora_rank=16, rows_per_rank=8, answers=True),
    "sharded": Work(ranks=2),
}


@dataclass(frozen=True)
class Baseline:
    precision: str
    compiled: bool
    attention: str = "sdpa"
    experts: str | None = None
    row_by_row: bool = False
    recompute: bool = False
    keep_heap: bool = False

    def __str__(self) -> str:
        words = [self.precision, "compiled" if self.compiled else "eager"]
        words += [f"{self.attention} attention"] * (self.attention != "sdpa")
        words += [f"{self.experts} experts"] * bool(self.experts)
        words += ["keeping its heap"] * self.keep_heap
        return ", ".join(words + ["row by row"] * self.row_by_row + ["recomputing"] * self.recompute)

    @property
    def flags(self) -> list[str]:
        flags = [f"--precision={self.precision}", f"--attention={self.attention}"]
        flags += [f"--experts={self.experts}"] * bool(self.experts) + ["--compile"] * self.compiled
        flags += ["--keep-heap"] * self.keep_heap
        return flags + ["--row-by-row"] * self.row_by_row + ["--recompute"] * self.recompute


# What may be changed in the baseline, which starts with SDPA, grouped_mm, padded batches and all activations kept.
CHANGES: dict[str, dict[str, Any]] = {
    "eager-experts": {"experts": "eager"},
    "batched-experts": {"experts": "batched_mm"},
    "eager-attention": {"attention": "eager"},
    "row-by-row": {"row_by_row": True},
    "recompute": {"recompute": True},
    "keep-heap": {"keep_heap": True},
    "bf16": {"precision": "bf16"},
}


@dataclass(frozen=True)
class Comparison:
    work: Work
    model: Path
    data: Path
    steps: int
    untimed_steps: int
    threads: int  # Over all ranks.

    @property
    def threads_per_rank(self) -> int:
        return max(self.threads // self.work.ranks, 1)

    @property
    def settings(self) -> list[str]:
        settings = [f"--nproc={self.work.ranks}", f"train.steps={self.steps}", f"train.batch={self.work.batch}"]
        return [*settings, f"lora.rank={self.work.lora_rank}", "parallel.sharding=optim_grads_params"]

    @functools.cached_property
    def trained_parameters(self) -> int:
        plan = shardtune("plan", f"model={self.model}", f"data.train={self.data}", *self.settings, "--json")
        return int(json.loads(plan)["trained_parameters"])

    def fits_in_memory(self, baseline: Baseline) -> bool:
        """batched_mm copies an expert's matrices for each token that chooses it, and keeps them for backward."""
        if baseline.experts != "batched_mm":
            return True
        config = json.loads((self.model / "config.json").read_text())
        expert = 3 * config["hidden_size"] * inner_width(config)
        copies = self.work.batch * self.work.row_tokens * config["num_experts_per_tok"] * config["num_hidden_layers"]
        # In fp32, with as much again for their gradients.
        return bool(8 * expert * copies < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2)

    def run_baseline(self, baseline: Baseline) -> Measurement:
        work = self.work
        command: list[str | Path] = [sys.executable]
        if work.ranks > 1:
            command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command += [f"--nproc-per-node={work.ranks}"]
        command += [BASELINES / "torch_train.py", self.model, self.data, f"--batch={work.batch}"]
        command += [f"--steps={self.steps}", f"--lora-rank={work.lora_rank}", *baseline.flags]
        report = json.loads(run_measuring_memory(command, self.threads_per_rank)[0].splitlines()[-1])
        if (trained := report["trained_parameters"]) != self.trained_parameters:
            sys.exit(f"the baseline trains {trained:,} parameters, but shardtune {self.trained_parameters:,}")
        steps = report["steps"]
        measurement = Measurement(median_speed(steps[self.untimed_steps :]), report["peak_mib"], steps[0])
        return self.noted(f"PyTorch, {baseline}", measurement)

    def run_shardtune(self, precision: str) -> Measurement:
        settings = [*self.settings, f"train.precision={precision}"]
        measurement = measure_training(self.model, self.data, settings, self.untimed_steps, self.threads_per_rank)
        return self.noted(f"shardtune, {precision}", measurement)

    def noted(self, side: str, measurement: Measurement) -> Measurement:
        first = "step 1 has {tokens} tokens and a loss of {loss:.6f}".format_map(measurement.first_step)
        print(f"{self.work.title}: {side}: {summarise([measurement])}; {first}", file=sys.stderr, flush=True)
        return measurement


class Trials:
    """Finds the baseline's fastest setting, and runs none twice."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison = comparison
        self.speed_of = functools.cache(self.run)

    def run(self, baseline: Baseline) -> float:
        if not self.comparison.fits_in_memory(baseline):
            print(f"{self.comparison.work.title}: PyTorch, {baseline}: does not fit in memory", file=sys.stderr)
            return 0
        return self.comparison.run_baseline(baseline).tokens_per_second

    def fastest(self, baselines: list[Baseline], changes: list[str]) -> Baseline:
        """Tries each change in turn on the first baseline, and gives those that helped to the others too."""
        for change in changes:
            changed = list(dict.fromkeys(replace(baseline, **CHANGES[change]) for baseline in baselines))
            if self.speed_of(baselines[0]) < self.speed_of(changed[0]):
                baselines = changed
        if len(baselines) == 1:
            return baselines[0]
        # A tie within the noise goes to the compiled one, which is seldom the slower.
        return max(baselines, key=lambda baseline: self.speed_of(baseline) * (1.1 if baseline.compiled else 1))


def rows_of(work: Work, vocabulary: int, steps: int, gsm8k: Path | None) -> list[Line]:
    """Token ids, so that both sides train on exactly the same."""
    count = work.batch * steps
    if not work.answers:
        return token_rows(vocabulary, count, work.row_tokens, work.row_tokens)
    if not gsm8k:
        return answer_rows(vocabulary, count)
    with scratch_folder() as folder:
        questions = first_rows(gsm8k, "train", count, folder)
        lines = shardtune("data", f"model={CHAT_MODEL}", f"data.train={questions}", "data.template=none", "--json")
    return [json.loads(line) for line in lines.splitlines()]


def matmul_peak(precision: str, threads: int) -> float:
    """The operations a second of the fastest large matmul, be it ours, oneDNN's or ATen's."""
    command: list[str | Path] = [PROGRAM.parent / "kernel_bench", f"--benchmark_filter=square/{precision}"]
    output, _ = run_measuring_memory([*command, "--benchmark_min_time=2x", "--benchmark_format=json"], threads)
    return max(float(result["operations"]) for result in json.loads(output)["benchmarks"])


def usual_threads(model: Path) -> int:
    """One for each physical core, within a container's quota."""
    plan = subprocess.run([PROGRAM, "plan", f"model={model}"], capture_output=True, text=True, check=True)
    return int(re.findall(r"x (\d+) thread", plan.stdout + plan.stderr)[0])


def summarise(runs: list[Measurement]) -> str:
    speed = statistics.median(run.tokens_per_second for run in runs)
    return f"{speed:,.0f} tokens/s, {statistics.median(run.peak_mib for run in runs):,.0f} MiB"


def compare(comparison: Comparison, baselines: dict[str, Baseline], rounds: int) -> None:
    """`baselines` gives the one to set beside each of our precisions."""
    ours: dict[str, list[Measurement]] = defaultdict(list)
    theirs: dict[Baseline, list[Measurement]] = defaultdict(list)
    peaks: dict[str, float] = defaultdict(float)
    for _ in range(rounds):
        for precision in baselines:
            peaks[precision] = max(peaks[precision], matmul_peak(precision, comparison.threads))
            ours[precision].append(comparison.run_shardtune(precision))
            peaks[precision] = max(peaks[precision], matmul_peak(precision, comparison.threads))
        for baseline in dict.fromkeys(baselines.values()):
            theirs[baseline].append(comparison.run_baseline(baseline))

    for precision, baseline in baselines.items():
        pairs = list(zip(ours[precision], theirs[baseline], strict=True))
        rate = statistics.median(run.operations_per_second for run in ours[precision])
        print_row(
            comparison.work.title,
            f"{precision}: {summarise(ours[precision])}",
            f"{baseline}: {summarise(theirs[baseline])}",
            median_and_range([our.tokens_per_second / their.tokens_per_second for our, their in pairs], "x"),
            f"{statistics.median(our.peak_mib / their.peak_mib for our, their in pairs):.2f}",
            f"{rate / peaks[precision]:.0%} of {peaks[precision] / 1e9:,.0f} G/s",
        )


def choose_candidates(work: Work, config: Config, arguments: argparse.Namespace) -> dict[str, list[Baseline]]:
    """For each of our precisions, the settings of which the baseline may use its fastest."""
    precisions = arguments.precision
    modes = [True] if arguments.compile else [False] if arguments.eager else [False, True]
    given: dict[str, Any] = {"experts": "grouped_mm"} if has_experts(config) else {}
    for change in arguments.given:
        given |= CHANGES[change]

    def baselines(*types: str) -> list[Baseline]:
        return [replace(Baseline(precision, compiled), **given) for precision in types for compiled in modes]

    if precisions:
        usable = [precision for precision in precisions if precision != "int8" or work.lora_rank]
        return {precision: baselines("fp32" if precision == "int8" else precision) for precision in usable}
    automatic = {"bf16": baselines("fp32", "bf16")} if HAS_BF16 else {"fp32": baselines("fp32")}
    return automatic | ({"int8": baselines("fp32")} if work.answers else {})


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=MODELS, default="SmolLM2-135M")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["fp32", "bf16", "int8"],
        help="of both sides, with int8 against fp32; default: each side's fastest, and int8 too for answers",
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--steps", type=int, default=6, help="of each run")
    # torch.compile works in the first, and again in the second if its shapes differ.
    parser.add_argument("--untimed-steps", type=int, default=2, help="at the start of each run")
    parser.add_argument("--row-tokens", type=int, default=ROW_TOKENS, help="in every work but answers")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compile", action="store_true", help="run the baseline only under torch.compile")
    mode.add_argument("--eager", action="store_true", help="run it only without; default: the faster in a trial")
    parser.add_argument("--with", dest="given", nargs="+", choices=CHANGES, default=[], help="change the baseline")
    parser.add_argument(
        "--try",
        dest="tried",
        nargs="*",
        choices=CHANGES,
        help="change it where a trial shows a gain; default: eager-experts, if there are experts",
    )
    parser.add_argument("--trial-layers", type=int, help="of the model in the trials; default: all")
    parser.add_argument("--threads", type=int, help="over all ranks; default: as many as shardtune would take")
    add_config_option(parser)
    add_gsm8k_option(parser, required=False)
    arguments = parser.parse_args()
    if arguments.steps <= arguments.untimed_steps or arguments.rounds < 1:
        parser.error(f"nothing would be timed; ask for a round or more, of more than {arguments.untimed_steps} steps")
    if "bf16" in (arguments.precision or []) and not HAS_BF16:
        parser.error("this CPU has no bf16 instructions; leave --precision out")
    if arguments.precision == ["int8"] and not any(WORKS[name].lora_rank for name in arguments.work):
        parser.error("int8 is for LoRA; add --work lora")
    if arguments.gsm8k and "answers" not in arguments.work:
        parser.error("--gsm8k gives the rows of one work only; add answers to --work")
    usual = ["eager-experts"] if has_experts(MODELS[arguments.shape]) else []
    arguments.tried = usual if arguments.tried is None else arguments.tried
    if not usual and any("experts" in CHANGES[change] for change in arguments.given + arguments.tried):
        parser.error(f"{arguments.shape} has no experts; leave out the changes to them")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    config = config_of(arguments.shape, arguments.config)
    with scratch_folder() as folder:
        model = trial_model = write_base(folder / "model", config)
        if arguments.trial_layers:
            trial_model = write_base(folder / "trial", config | {"num_hidden_layers": arguments.trial_layers})
        threads = arguments.threads or usual_threads(model)
        print_header("Work", "shardtune", "PyTorch", "Speed (range)", "Memory", "Share of matmul peak")
        for work in (replace(WORKS[name], row_tokens=arguments.row_tokens) for name in arguments.work):
            rows = rows_of(work, config["vocab_size"], arguments.steps, arguments.gsm8k)
            data = write_lines(folder / "rows.jsonl", rows)
            comparison = Comparison(work, model, data, arguments.steps, arguments.untimed_steps, threads)
            trials = Trials(replace(comparison, model=trial_model))
            candidates = choose_candidates(work, config, arguments)
            fastest = {ours: trials.fastest(theirs, arguments.tried) for ours, theirs in candidates.items()}
            compare(comparison, fastest, arguments.rounds)


if __name__ == "__main__":
    main()
