"""Each benchmark runs, on a model too small for its figures to mean anything."""

import json
import re
import subprocess
import sys

from harness import ROOT, run, shared

SMALL = ["--config", "num_hidden_layers=1", "hidden_size=72", "intermediate_size=64", "vocab_size=512"]


def bench(name, *arguments):
    shared("peer/train.py")
    table = subprocess.run([sys.executable, ROOT / "bench" / name, *arguments], capture_output=True, text=True)
    assert table.returncode == 0, table.stderr
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.stdout.splitlines()[2:]]


def test_the_comparison_prints_both_sides_and_the_share_of_the_peak():
    rows = bench(
        "compare.py", "--rounds=1", "--steps=3", "--work=lora", "--eager", "--precision", "fp32", "int8", *SMALL
    )
    for precision, (_, ours, theirs, speed, memory, share) in zip(["fp32", "int8"], rows, strict=True):
        assert re.fullmatch(rf"{precision}: [\d,]+ tokens/s, [\d,]+ MiB", ours)
        assert re.fullmatch(r"fp32, eager: [\d,]+ tokens/s, [\d,]+ MiB", theirs)
        assert re.fullmatch(r"[\d.]+x \(.+\)", speed)
        assert 0 < float(memory) < 1
        assert re.fullmatch(r"\d+% of [\d,]+ G/s", share)


def test_every_kernel_has_a_benchmark():
    kernels = set(re.findall(r"virtual void (\w+)\(", (ROOT / "src/ops/kernels.h").read_text()))
    arguments = ["--benchmark_filter=tuned", "--benchmark_min_time=1x", "--benchmark_format=json"]
    results = json.loads(run("kernel_bench", *arguments).stdout)["benchmarks"]
    assert {result["name"].split("/")[1] for result in results} == kernels


def test_memory_grows_no_faster_than_the_context():
    *_, (_, _, early), (_, _, late) = bench("context.py", *SMALL, "num_hidden_layers=2")
    # Scores for every pair of tokens would add 16 KiB a token for each head at first, and 44 later.
    assert float(late) < 1.25 * float(early) + 2


def test_offload_is_compared_with_memory():
    [(title, _, _, kept)] = bench("offload.py", "--rounds=1", "--timed-steps=1", "--work=full", *SMALL)
    assert title == "All weights"
    assert re.fullmatch(r"[\d.]+ \(.+\)", kept)


def test_tokenising_is_compared_with_the_library():
    rows = bench("tokenising.py", "--rounds=1", "--copies=1")
    assert [row[0] for row in rows] == ["smollm2", "phi-3-mini", "tinyllama"]


def test_int8_is_scored_beside_fp32(chat_model):
    rows = bench("int8.py", f"--model={chat_model}", "--steps=1", "--batch=1", "--questions=1")
    assert [row[0] for row in rows] == ["not trained", "int8", "fp32"]


def test_qlora_is_scored_beside_lora(chat_model):
    rows = bench("qlora.py", f"--model={chat_model}", "--steps=1", "--batch=1", "--questions=1")
    assert [row[0] for row in rows] == ["none", "LoRA", "QLoRA", "QLoRA"]
    assert rows[2][2] != rows[3][2]


def test_the_data_benchmark_fills_the_cache_and_reads_it():
    rows = bench("data_scale.py", "--megabytes", "0.2")
    assert [row[:2] for row in rows] == [["0.2 MB", "empty"], ["0.2 MB", "filled"]]
    assert all(re.fullmatch(r"[\d,]+ MiB", row[4]) for row in rows)
