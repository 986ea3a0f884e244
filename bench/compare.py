"""Measures shardtune beside the PyTorch baseline on the SmolLM2-135M shape, in alternating runs.

Run it on an otherwise idle machine. Only the ratios carry over to another one.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from measure import (
    GSM8K,
    PROGRAM,
    SHARED,
    Measurement,
    make_model,
    measure_training,
    median_and_range,
    print_header,
    print_row,
    run_measuring_memory,
    scratch_folder,
    write_random_rows,
)

UNTIMED_STEPS = 2  # As in the baseline.
# Without these instructions, bf16 is several times slower than fp32 on both sides.
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@dataclass(frozen=True)
class Work:
    title: str
    lora_rank: int = 0
    ranks: int = 1
    rows_per_rank: int = 2
    gsm8k: bool = False


WORKS = {
    "full": Work("All weights, 2 x 512 tokens"),
    "lora": Work("LoRA rank 16, 2 x 512 tokens", lora_rank=16),
    "gsm8k": Work("LoRA rank 16, GSM8K, batch 8", lora_rank=16, rows_per_rank=8, gsm8k=True),
    "sharded": Work("All weights, 2 ranks of 2 x 512 tokens", ranks=2),
}


@dataclass(frozen=True)
class Peer:
    precision: str
    compiled: bool

    def __str__(self) -> str:
        return f"{self.precision}, {'compiled' if self.compiled else 'eager'}"


@dataclass(frozen=True)
class Contest:
    work: Work
    model: Path
    steps: int
    threads: int  # Over all ranks.

    @property
    def threads_per_rank(self) -> int:
        return max(self.threads // self.work.ranks, 1)

    def run_peer(self, peer: Peer) -> Measurement:
        work = self.work
        command: list[str | Path] = [sys.executable]
        if work.ranks > 1:
            command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            command += [f"--nproc-per-node={work.ranks}"]
        command += [SHARED / "peer/train.py", self.model, f"--batch={work.rows_per_rank}", f"--steps={self.steps}"]
        command += [f"--lora={work.lora_rank}", f"--precision={peer.precision}"]
        command += [f"--data={GSM8K}"] if work.gsm8k else []
        command += ["--compile"] if peer.compiled else []
        report = json.loads(run_measuring_memory(command, self.threads_per_rank)[0].splitlines()[-1])
        return self.noted(f"PyTorch, {peer}", Measurement(report["tokens_per_second"], report["peak_rss_mib"]))

    def run_shardtune(self, precision: str) -> Measurement:
        work = self.work
        batch = work.rows_per_rank * work.ranks
        data = GSM8K if work.gsm8k else write_random_rows(self.model.parent / "rows.jsonl", self.model, batch)
        settings = [f"--nproc={work.ranks}", f"train.steps={self.steps}", f"train.batch={batch}"]
        settings += [f"train.precision={precision}", f"lora.rank={work.lora_rank}"]
        settings += ["parallel.sharding=optim_grads_params"]
        measurement = measure_training(self.model, data, settings, UNTIMED_STEPS, self.threads_per_rank)
        return self.noted(f"shardtune, {precision}", measurement)

    def fastest(self, peers: list[Peer]) -> Peer:
        if len(peers) == 1:
            return peers[0]
        speeds = {peer: self.run_peer(peer).tokens_per_second for peer in peers}
        # A tie within the noise goes to the compiled one, which is seldom the slower.
        return max(peers, key=lambda peer: speeds[peer] * (1.1 if peer.compiled else 1))

    def noted(self, side: str, measurement: Measurement) -> Measurement:
        print(f"{self.work.title}: {side}: {summarise([measurement])}", file=sys.stderr, flush=True)
        return measurement


def product_peak(precision: str, threads: int) -> float:
    """The operations a second of the fastest large product, be it ours, oneDNN's or ATen's."""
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


def compare(contest: Contest, rivals: dict[str, list[Peer]], rounds: int) -> None:
    """`rivals` gives, for each of our precisions, the settings of which the baseline may use its fastest."""
    fastest = {peers: contest.fastest(list(peers)) for peers in dict.fromkeys(map(tuple, rivals.values()))}
    ours: dict[str, list[Measurement]] = defaultdict(list)
    theirs: dict[Peer, list[Measurement]] = defaultdict(list)
    peaks: dict[str, float] = defaultdict(float)
    for _ in range(rounds):
        for precision in rivals:
            peaks[precision] = max(peaks[precision], product_peak(precision, contest.threads))
            ours[precision].append(contest.run_shardtune(precision))
            peaks[precision] = max(peaks[precision], product_peak(precision, contest.threads))
        for peer in dict.fromkeys(fastest.values()):
            theirs[peer].append(contest.run_peer(peer))

    for precision, peers in rivals.items():
        peer = fastest[tuple(peers)]
        pairs = list(zip(ours[precision], theirs[peer], strict=True))
        rate = statistics.median(run.operations_per_second for run in ours[precision])
        print_row(
            contest.work.title,
            f"{precision}: {summarise(ours[precision])}",
            f"{peer}: {summarise(theirs[peer])}",
            median_and_range([our.tokens_per_second / their.tokens_per_second for our, their in pairs], "x"),
            f"{statistics.median(our.peak_mib / their.peak_mib for our, their in pairs):.2f}",
            f"{rate / peaks[precision]:.0%} of {peaks[precision] / 1e9:,.0f} G/s",
        )


def choose_rivals(work: Work, precisions: list[str] | None, modes: list[bool]) -> dict[str, list[Peer]]:
    def peers(*types: str) -> list[Peer]:
        return [Peer(precision, compiled) for precision in types for compiled in modes]

    if precisions:
        usable = [precision for precision in precisions if precision != "int8" or work.lora_rank]
        return {precision: peers("fp32" if precision == "int8" else precision) for precision in usable}
    automatic = {"bf16": peers("fp32", "bf16")} if HAS_BF16 else {"fp32": peers("fp32")}
    return automatic | ({"int8": peers("fp32")} if work.gsm8k else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["fp32", "bf16", "int8"],
        help="of both sides, with int8 against fp32; default: each side's fastest, and int8 too on GSM8K",
    )
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--steps", type=int, default=6, help=f"of each run; the first {UNTIMED_STEPS} are not timed")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--compile", action="store_true", help="run the baseline only under torch.compile")
    mode.add_argument("--eager", action="store_true", help="run it only without; default: the faster in a trial")
    parser.add_argument("--threads", type=int, help="over all ranks; default: as many as shardtune would take")
    parser.add_argument("--config", nargs="+", default=[], metavar="KEY=JSON", help="changes to config.json")
    arguments = parser.parse_args()
    if arguments.steps <= UNTIMED_STEPS or arguments.rounds < 1:
        parser.error(f"nothing would be timed; ask for a round or more, of more than {UNTIMED_STEPS} steps")
    if "bf16" in (arguments.precision or []) and not HAS_BF16:
        parser.error("this CPU has no bf16 instructions; leave --precision out")
    if arguments.precision == ["int8"] and not any(WORKS[name].lora_rank for name in arguments.work):
        parser.error("int8 is for LoRA; add --work lora")
    modes = [True] if arguments.compile else [False] if arguments.eager else [False, True]

    with scratch_folder() as folder:
        model = make_model(Path(folder) / "model", arguments.config)
        print_header("Work", "shardtune", "PyTorch", "Speed (range)", "Memory", "Share of product peak")
        for work in (WORKS[name] for name in arguments.work):
            contest = Contest(work, model, arguments.steps, arguments.threads or usual_threads(model))
            compare(contest, choose_rivals(work, arguments.precision, modes), arguments.rounds)


if __name__ == "__main__":
    main()
