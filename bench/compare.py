"""Measures shardtune beside the PyTorch baseline on a model of a real shape. The two take turns.

Run it on an otherwise idle machine. Only the ratios carry over to another one. The rows are random token ids, unless
--gsm8k gives real ones for the work `answers`; those take the tokenizer of SmolLM2 from the Hub.
"""

import argparse
import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from baseline_settings import CHANGES, HAS_BF16, Baseline, fastest
from gsm8k_trial import add_gsm8k_option
from measure import (
    BASELINES,
    PROGRAM,
    print_header,
    print_row,
    run_measuring_memory,
    scratch_folder,
    shardtune,
    usual_threads,
    write_lines,
)
from random_weights import MODELS, Config, add_config_option, config_of, has_experts, inner_width, write_base
from turns import Command, Schedule, positive, shardtune_command, take_turns
from works import WORKS, Work

TRIAL = Schedule(rounds=1, timed_steps=3, untimed_steps=2)


@dataclass(frozen=True)
class Comparison:
    work: Work
    model: Path
    data: Path
    schedule: Schedule
    threads: int  # Over all ranks.

    @property
    def threads_per_rank(self) -> int:
        return max(self.threads // self.work.ranks, 1)

    @property
    def settings(self) -> list[str]:
        settings = [f"model={self.model}", f"data.train={self.data}", f"train.batch={self.work.batch}"]
        settings += [f"--nproc={self.work.ranks}", "parallel.sharding=optim_grads_params"]
        return [*settings, f"lora.rank={self.work.lora_rank}"]

    def ours(self, *settings: str) -> Command:
        return shardtune_command([*self.settings, *settings], self.schedule)

    def theirs(self, baseline: Baseline) -> Command:
        work = self.work
        command: list[str | Path] = [sys.executable]
        if work.ranks > 1:
            command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command += [f"--nproc-per-node={work.ranks}"]
        command += [BASELINES / "torch_train.py", self.model, self.data, f"--batch={work.batch}"]
        command += [f"--steps={self.schedule.steps}", f"--lora-rank={work.lora_rank}", *baseline.flags]
        return lambda output: [*command, f"--output={output}"]

    def fits_in_memory(self, baseline: Baseline) -> bool:
        """batched_mm copies an expert's matrices for each token that chooses it, and keeps them for backward."""
        if baseline.experts != "batched_mm":
            return True
        config = json.loads((self.model / "config.json").read_text())
        expert = 3 * config["hidden_size"] * inner_width(config)
        copies = self.work.batch * self.work.row_tokens * config["num_experts_per_tok"] * config["num_hidden_layers"]
        # In fp32, with as much again for their gradients.
        return bool(8 * expert * copies < os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2)

    def speed_of(self, baseline: Baseline) -> float:
        name = f"Trial of PyTorch, {baseline}"
        if not self.fits_in_memory(baseline):
            print(f"{name}: does not fit in memory", file=sys.stderr)
            return 0
        return take_turns({name: self.theirs(baseline)}, self.schedule, self.threads_per_rank)[name].tokens_per_second

    def compare(self, peers: dict[str, tuple[str, Command]]) -> None:
        """`peers` names the one to set beside each of our precisions."""
        commands = {f"shardtune, {precision}": self.ours(f"train.precision={precision}") for precision in peers}
        peaks = dict.fromkeys(peers, 0.0)

        def measure_peaks() -> None:
            for precision, best in peaks.items():
                peaks[precision] = max(best, matmul_peak(precision, self.threads))

        timings = take_turns(commands | dict(peers.values()), self.schedule, self.threads_per_rank, measure_peaks)
        planned = json.loads(shardtune("plan", *self.settings, "--json"))["trained_parameters"]
        for precision, (name, _) in peers.items():
            ours, theirs = timings[f"shardtune, {precision}"], timings[name]
            if (trained := theirs.summary.get("trained_parameters", planned)) != planned:
                sys.exit(f"the baseline trains {trained:,} parameters, but shardtune {planned:,}")
            print_row(
                self.work.title,
                f"{precision}: {ours}",
                f"{name}: {theirs}",
                ours.speed_over(theirs),
                f"{ours.peak_mib / theirs.peak_mib:.2f}",
                f"{ours.operations_per_second / peaks[precision]:.0%} of {peaks[precision] / 1e9:,.0f} G/s",
            )


def matmul_peak(precision: str, threads: int) -> float:
    """The operations a second of the fastest large matmul, be it ours, oneDNN's or ATen's."""
    command: list[str | Path] = [PROGRAM.parent / "kernel_bench", f"--benchmark_filter=square/{precision}"]
    output, _ = run_measuring_memory([*command, "--benchmark_min_time=2x", "--benchmark_format=json"], threads)
    return max(float(result["operations"]) for result in json.loads(output)["benchmarks"])


def choose_candidates(work: Work, config: Config, arguments: argparse.Namespace) -> dict[str, list[Baseline]]:
    """For each of our precisions, the settings of which the baseline may use its fastest."""
    modes = [True] if arguments.compile else [False] if arguments.eager else [False, True]
    given: dict[str, Any] = {"experts": "grouped_mm"} if has_experts(config) else {}
    for change in arguments.given:
        given |= CHANGES[change]

    def baselines(*types: str) -> list[Baseline]:
        return [replace(Baseline(precision, compiled), **given) for precision in types for compiled in modes]

    if arguments.precision:
        return {precision: baselines("fp32" if precision == "int8" else precision) for precision in arguments.precision}
    automatic = {"bf16": baselines("fp32", "bf16")} if HAS_BF16 else {"fp32": baselines("fp32")}
    return automatic | ({"int8": baselines("fp32")} if work.kind == "answers" else {})


def is_hybrid(config: Config) -> bool:
    return "full_attention_interval" in config


def usual_trials(work: Work, config: Config) -> list[str]:
    changes = ["keep-heap"] + ["eager-experts"] * has_experts(config)
    return changes + (["row-by-row"] + ["packed"] * (not is_hybrid(config))) * (work.kind != "texts")


def choose_peers(
    comparison: Comparison, trial: Comparison, config: Config, arguments: argparse.Namespace
) -> dict[str, tuple[str, Command]]:
    candidates = choose_candidates(comparison.work, config, arguments)
    if arguments.unshared:
        return {
            ours: (f"{ours}, unshared", comparison.ours(f"train.precision={ours}", "train.share_prefixes=false"))
            for ours in candidates
        }
    changes = usual_trials(comparison.work, config) if arguments.tried is None else arguments.tried
    best = {theirs: fastest(list(theirs), changes, trial.speed_of) for theirs in set(map(tuple, candidates.values()))}
    chosen = {ours: best[tuple(theirs)] for ours, theirs in candidates.items()}
    return {ours: (f"PyTorch, {theirs}", comparison.theirs(theirs)) for ours, theirs in chosen.items()}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=MODELS, default="SmolLM2-135M")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=["full", "lora", "answers", "sharded"])
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["fp32", "bf16", "int8"],
        help="of both sides, with int8 against fp32; default: each side's fastest, and int8 too for answers",
    )
    Schedule.add_options(parser)
    parser.add_argument("--rows", type=positive, help="of each rank in a step; default: the work's own")
    parser.add_argument("--row-tokens", type=positive, help="in every work but answers; default: the work's own")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compile", action="store_true", help="run the baseline only under torch.compile")
    mode.add_argument("--eager", action="store_true", help="run it only without; default: the faster in a trial")
    mode.add_argument("--unshared", action="store_true", help="compare with train.share_prefixes=false instead")
    parser.add_argument("--with", dest="given", nargs="+", choices=CHANGES, default=[], help="change the baseline")
    parser.add_argument(
        "--try",
        dest="tried",
        nargs="*",
        choices=CHANGES,
        help="change it where a trial shows a gain; default: all that are known to gain on such work",
    )
    parser.add_argument("--trial-layers", type=positive, default=4, help="at most, of the model in the trials")
    parser.add_argument("--threads", type=positive, help="over all ranks; default: as many as shardtune would take")
    add_config_option(parser)
    add_gsm8k_option(parser, required=False)
    arguments = parser.parse_args()
    if "bf16" in (arguments.precision or []) and not HAS_BF16:
        parser.error("this CPU has no bf16 instructions; leave --precision out")
    if arguments.gsm8k and "answers" not in arguments.work:
        parser.error("--gsm8k gives the rows of one work only; add answers to --work")
    changes, shape = arguments.given + (arguments.tried or []), MODELS[arguments.shape]
    if not has_experts(shape) and any("experts" in CHANGES[change] for change in changes):
        parser.error(f"{arguments.shape} has no experts; leave out the changes to them")
    if is_hybrid(shape) and "packed" in changes:
        parser.error(f"the recurrences of {arguments.shape} would run from one packed row into the next; leave it out")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    config = config_of(arguments.shape, arguments.config)
    schedule = Schedule.of(arguments)
    with scratch_folder() as folder:
        model = write_base(folder / "model", config)
        trial_layers = min(arguments.trial_layers, config["num_hidden_layers"])
        trial_model = write_base(folder / "trial", config | {"num_hidden_layers": trial_layers})
        threads = arguments.threads or usual_threads(model)
        print_header("Work", "shardtune", "Peer", "Speed (range)", "Memory", "Share of matmul peak")
        for usual in (WORKS[name] for name in arguments.work):
            work = replace(usual, rows_per_rank=arguments.rows or usual.rows_per_rank)
            work = replace(work, row_tokens=arguments.row_tokens or usual.row_tokens)
            data = write_lines(folder / "rows.jsonl", work.rows(config["vocab_size"], schedule.steps, arguments.gsm8k))
            comparison = Comparison(work, model, data, schedule, threads)
            trial = replace(comparison, model=trial_model, schedule=TRIAL)
            comparison.compare(choose_peers(comparison, trial, config, arguments))


if __name__ == "__main__":
    main()
