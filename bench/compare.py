"""Measures shardtune beside the PyTorch baseline on the SmolLM2-135M shape, in alternating runs.

Run it on an otherwise idle machine. Only the ratios carry over to another one.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
PROGRAM = Path(os.environ.get("SHARDTUNE_BUILD", ROOT / "build")) / "bin/shardtune"
GSM8K = SHARED / "data/datasets/gsm8k-train.jsonl"
STEPS = 6
UNTIMED_STEPS = 2  # As in the baseline.
ROW_TOKENS = 512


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
class Measurement:
    tokens_per_second: float
    peak_mib: float  # Of the largest process.


def run_measuring_memory(command: list[str | Path], threads: int | None = None) -> tuple[str, float]:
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


def measure_peer(work: Work, model: Path, precision: str, threads: int, compiled: bool) -> Measurement:
    command: list[str | Path] = [sys.executable]
    if work.ranks > 1:
        command += [
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={work.ranks}",
        ]
    command += [SHARED / "peer/train.py", model, f"--batch={work.rows_per_rank}", f"--steps={STEPS}"]
    command += [f"--lora={work.lora_rank}", f"--precision={precision}"]
    command += [f"--data={GSM8K}"] if work.gsm8k else []
    command += ["--compile"] if compiled else []
    output, _ = run_measuring_memory(command, threads)
    report = json.loads(output.splitlines()[-1])
    return Measurement(report["tokens_per_second"], report["peak_rss_mib"])


def measure_shardtune(work: Work, model: Path, precision: str, threads: int) -> Measurement:
    batch = work.rows_per_rank * work.ranks
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        data = GSM8K if work.gsm8k else write_random_rows(Path(folder) / "rows.jsonl", model, batch * STEPS)
        command: list[str | Path] = [PROGRAM, "train", f"--nproc={work.ranks}", f"model={model}", f"output={folder}"]
        command += [f"data.train={data}", "data.template=none", "data.shuffle=false", "optimizer.lr=1e-5"]
        command += [f"train.steps={STEPS}", f"train.batch={batch}", f"train.precision={precision}"]
        command += [f"lora.rank={work.lora_rank}", "checkpoint.every=0", "parallel.sharding=optim_grads_params"]
        _, peak_mib = run_measuring_memory(command, threads)
        steps = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return Measurement(statistics.median(step["tokens"] / step["seconds"] for step in steps[UNTIMED_STEPS:]), peak_mib)


def write_random_rows(path: Path, model: Path, rows: int) -> Path:
    ids = range(json.loads((model / "config.json").read_text())["vocab_size"])
    generator = random.Random(0)
    path.write_text(
        "".join(json.dumps({"input_ids": generator.choices(ids, k=ROW_TOKENS)}) + "\n" for _ in range(rows))
    )
    return path


def make_model(folder: Path, changes: list[str]) -> Path:
    inputs = [SHARED / "data/configs/SmolLM2-135M", SHARED / "data/tokenizers/smollm2"]
    run_measuring_memory([sys.executable, SHARED / "peer/make_model.py", *inputs, folder, *changes])
    return folder


def table_row(work: Work, precision: str, pairs: list[tuple[Measurement, Measurement]]) -> str:
    cells = [work.title, precision]
    for side in (0, 1):
        speed = statistics.median(pair[side].tokens_per_second for pair in pairs)
        memory = statistics.median(pair[side].peak_mib for pair in pairs)
        cells.append(f"{speed:,.0f} tokens/s, {memory:,.0f} MiB")
    speedups = [ours.tokens_per_second / peer.tokens_per_second for ours, peer in pairs]
    cells.append(f"{statistics.median(speedups):.2f}x ({min(speedups):.2f} to {max(speedups):.2f})")
    cells.append(f"{statistics.median(ours.peak_mib / peer.peak_mib for ours, peer in pairs):.2f}")
    return "| " + " | ".join(cells) + " |"


def main() -> None:
    cpu = Path("/proc/cpuinfo").read_text()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=["full", "lora"])
    parser.add_argument("--precision", nargs="+", choices=["fp32", "bf16"], help="default: bf16 too if the CPU has it")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--compile", action="store_true", help="run the baseline under torch.compile")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="over all ranks")
    parser.add_argument(
        "--config", nargs="+", default=[], metavar="KEY=JSON", help="changes to the model's config.json"
    )
    arguments = parser.parse_args()
    if not (SHARED / "peer/train.py").exists():
        sys.exit(f"the baseline {SHARED / 'peer/train.py'} is missing; put the shared folder beside this checkout")

    print(f"| Work | Products | shardtune | PyTorch, {'compiled' if arguments.compile else 'eager'} | Speed | Memory |")
    print("| --- | --- | --- | --- | --- | --- |", flush=True)
    with tempfile.TemporaryDirectory(dir=PROGRAM.parent) as folder:
        model = make_model(Path(folder) / "model", arguments.config)
        for work in (WORKS[name] for name in arguments.work):
            threads = max(arguments.threads // work.ranks, 1)
            for precision in arguments.precision or ["fp32", *(["bf16"] if "avx512_bf16" in cpu else [])]:
                pairs = [
                    (
                        measure_shardtune(work, model, precision, threads),
                        measure_peer(work, model, precision, threads, arguments.compile),
                    )
                    for _ in range(arguments.rounds)
                ]
                print(table_row(work, precision, pairs), flush=True)


if __name__ == "__main__":
    main()
