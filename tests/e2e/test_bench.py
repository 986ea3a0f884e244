"""The benchmarks run from a plain clone, on models too small for their figures to mean anything."""

import json
import math
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
from harness import ROOT, run
from letters import make_letters_model
from tokenizers import Tokenizer

sys.path.append(str(ROOT / "bench"))
from baseline_settings import Baseline, fastest
from measure import read_lines, validation_loss, write_lines
from random_data import support_tickets, token_rows
from random_weights import MODELS, base_shapes, write_base
from sampling import Work
from turns import Schedule, take_turns

SHAPE = {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 64,
    "vocab_size": 512,
}
SMALL = ["--config", *(f"{key}={value}" for key, value in SHAPE.items())]


def script(name, *arguments, status=0):
    result = subprocess.run([sys.executable, ROOT / "bench" / name, *arguments], capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result


def table(result):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in result.stdout.splitlines()[2:]]


def bench(name, *arguments):
    return table(script(name, *arguments))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = write_base(tmp_path_factory.mktemp("bench") / "model", MODELS["SmolLM2-135M"] | SHAPE)
    script("train_tokenizer.py", "byte-level", folder, "--vocabulary=512", "--megabytes=0.01")
    return folder


@pytest.fixture(scope="module")
def questions(tmp_path_factory):
    """A folder laid out as GSM8K's."""
    folder = tmp_path_factory.mktemp("questions")
    for split in ("train", "test"):
        write_lines(
            folder / f"{split}.jsonl", ({key: row[key] for key in ("question", "answer")} for row in support_tickets(8))
        )
    return folder


def test_the_estimate_is_held_against_each_run():
    rows = bench("estimate.py", "--steps=1", "--rounds=1", *SMALL)
    assert len(rows) == 4
    for _, estimated, measured, error in rows:
        assert float(estimated) > 0
        assert float(measured) > 0
        assert re.fullmatch(r"[+-]\d+%", error)


def test_the_comparison_gives_both_sides_the_same_work_and_prints_the_share_of_the_peak():
    arguments = ["--rounds=1", "--timed-steps=1", "--work=answers", "--eager", "--precision", "fp32", "int8"]
    arguments += ["--with=packed", "--try"]
    result = script("compare.py", *arguments, *SMALL)
    for precision, (_, ours, theirs, speed, memory, share) in zip(["fp32", "int8"], table(result), strict=True):
        assert re.fullmatch(rf"{precision}: [\d,]+ tokens/s, [\d,]+ MiB", ours)
        assert re.fullmatch(r"PyTorch, fp32, eager, packed: [\d,]+ tokens/s, [\d,]+ MiB", theirs)
        assert re.fullmatch(r"[\d.]+x \(.+\)", speed)
        assert 0 < float(memory) < 1
        assert re.fullmatch(r"\d+% of [\d,]+ G/s", share)
    ours, theirs = re.findall(r", fp32.*step 1 has (\d+) tokens and a loss of ([\d.]+)", result.stderr)
    assert ours[0] == theirs[0]
    assert float(ours[1]) == pytest.approx(float(theirs[1]), rel=1e-5)


def losses_in(result):
    return [float(loss) for loss in re.findall(r"a loss of ([\d.]+)", result.stderr)]


def test_the_comparison_on_experts_gives_both_sides_the_same_adapter():
    arguments = ["--shape=Granite-3.1-1B-A400M", "--work=lora", "--rounds=1", "--timed-steps=1"]
    arguments += ["--row-tokens=16", "--eager", "--precision=fp32", "--with", "row-by-row", "recompute", "--try"]
    result = script("compare.py", *arguments, *SMALL)
    [(title, _, theirs, *_)] = table(result)
    assert title == "LoRA rank 16, 2 x 16 tokens"
    assert theirs.startswith("PyTorch, fp32, eager, grouped_mm experts, row by row, recomputing: ")
    ours, theirs = losses_in(result)
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_trials_keep_the_changes_that_help_and_run_no_setting_twice():
    tried = []

    def speed_of(baseline):
        tried.append(baseline)
        return 10 + 5 * (baseline.rows == "packed") - 3 * baseline.recompute + 4 * baseline.compiled

    baselines = [Baseline("fp32", compiled) for compiled in (False, True)]
    best = fastest(baselines, ["recompute", "packed", "row-by-row"], speed_of)
    assert best == Baseline("fp32", compiled=True, rows="packed")
    assert len(tried) == len(set(tried)) == 5


# Takes each step once the last one's line is there, and a turn's first only when it has been resumed.
TURN_TAKER = """
import json, pathlib, signal, sys
name, order, output = sys.argv[1], *map(pathlib.Path, sys.argv[2:])
output.mkdir()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCONT])
for step in range(6):
    if step == 3:
        signal.sigwait([signal.SIGCONT])
    with order.open("a") as file:
        file.write(name)
    with (output / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"loss": 0, "tokens": 1, "seconds": 10**step * (1 + (name == "b"))}) + "\\n")
(output / "summary.json").write_text("{}")
"""


def test_trainers_alternate_and_the_step_of_a_suspension_is_not_timed(tmp_path):
    def command(name):
        return lambda output: [sys.executable, "-c", TURN_TAKER, name, tmp_path / "order", output]

    timings = take_turns({name: command(name) for name in "ab"}, Schedule(2, timed_steps=2, untimed_steps=1), threads=1)
    assert (tmp_path / "order").read_text() == "aaabbbaaabbb"
    assert timings["a"].totals("seconds") == [110, 110_000]
    assert timings["a"].speed_over(timings["b"]) == "2.00x (2.00 to 2.00)"


def test_shared_prefixes_are_compared_with_the_same_run_without():
    arguments = ["--work=chats", "--unshared", "--precision=fp32", "--rounds=1", "--timed-steps=1", "--rows=3"]
    result = script("compare.py", *arguments, *SMALL)
    [(title, _, theirs, *_)] = table(result)
    assert title == "LoRA rank 16, 3 x 50 tokens behind a shared 300"
    assert theirs.startswith("fp32, unshared: ")
    shared, unshared = losses_in(result)
    assert shared == pytest.approx(unshared, rel=1e-5)


def test_the_dpo_benchmark_gives_both_sides_the_same_tokens(tmp_path):
    rows = [{"prompt": "a" * size, "chosen": "b" * 2 * size, "rejected": "c"} for size in range(1, 7)]
    arguments = [f"--pairs={write_lines(tmp_path / 'pairs.jsonl', rows)}", f"--model={make_letters_model(tmp_path)}"]
    result = script("dpo.py", *arguments, "--rounds=1", "--timed-steps=1", "--precision=fp32", "--with=pair-by-pair")
    ours, theirs = re.findall(r"step 1 has (\d+) tokens", result.stderr)
    assert ours == theirs
    assert losses_in(result) == pytest.approx([math.log(2)] * 2, rel=1e-5)


def test_the_comparison_on_a_hybrid_gives_both_sides_the_same_work():
    arguments = ["--shape=Qwen3.5-small", "--work=lora", "--rounds=1", "--timed-steps=1"]
    arguments += ["--row-tokens=40", "--eager", "--precision=fp32", "--try", *SMALL, "num_hidden_layers=2"]
    arguments += ["full_attention_interval=2", "linear_num_key_heads=1", "linear_num_value_heads=2"]
    ours, theirs = losses_in(script("compare.py", *arguments))
    assert ours == pytest.approx(theirs, rel=1e-5)


@pytest.mark.parametrize(
    ("shape", "count"), [("Granite-3.1-1B-A400M", 1_334_628_352), ("Qwen3-30B-A3B", 30_532_122_624)]
)
def test_a_shape_has_the_published_number_of_parameters(shape, count):
    assert sum(map(math.prod, base_shapes(MODELS[shape]).values())) == count


def test_a_large_model_is_cut_into_files_that_open_as_one(tmp_path, monkeypatch):
    config = MODELS["Qwen3-30B-A3B"] | SHAPE | {"moe_intermediate_size": 8}
    data = write_lines(tmp_path / "rows.jsonl", token_rows(config["vocab_size"], 1, 9, 9))
    whole = write_base(tmp_path / "whole", config)
    monkeypatch.setattr("random_weights.FILE_BYTES", 200_000)
    cut = write_base(tmp_path / "cut", config)
    assert len(list(cut.glob("model-*.safetensors"))) > 2
    assert validation_loss(cut, f"data.validation={data}") == validation_loss(whole, f"data.validation={data}")


def test_experts_train_from_disk_and_nearly_all_get_tokens():
    result = script("memory.py", "experts", "--row-tokens=128", *SMALL, "moe_intermediate_size=8")
    [(title, _, settings, *_)] = table(result)
    assert title == "Qwen3-30B-A3B, 1 of its layers"
    assert "parallel.offload=disk" in settings
    assert float(re.search(r"([\d.]+)% of them no token", result.stderr)[1]) < 5


def test_merging_is_compared_with_peft():
    (_, ours, theirs, speed), *large = bench("merge.py", "--rounds=1", *SMALL)
    assert all(re.fullmatch(r"[\d.]+ s, [\d,]+ MB", side) for side in (ours, theirs))
    assert re.fullmatch(r"[\d.]+x \(.+\)", speed)
    assert ["extrapolated" in row[1] for row in large] == [True, True]


def test_every_kernel_has_a_benchmark():
    kernels = set(re.findall(r"virtual void (\w+)\(", (ROOT / "src/ops/kernels.h").read_text()))
    results = run("kernel_bench", "--benchmark_filter=tuned", "--benchmark_min_time=1x", "--benchmark_format=json")
    assert {result["name"].split("/")[1] for result in json.loads(results.stdout)["benchmarks"]} == kernels


def test_memory_grows_no_faster_than_the_context():
    *_, (_, _, early), (_, _, late) = bench("context.py", *SMALL, "num_hidden_layers=2")
    # Scores for every pair of tokens would add 16 KiB a token for each head at first, and 44 later.
    assert float(late) < 1.25 * float(early) + 2


def test_offload_is_compared_with_memory():
    [(title, _, _, kept)] = bench("offload.py", "--rounds=1", "--timed-steps=1", "--work=full", *SMALL)
    assert title == "All weights"
    assert re.fullmatch(r"[\d.]+ \(.+\)", kept)


def test_tokenising_is_compared_with_the_library(model, questions):
    arguments = ["--text", questions / "train.jsonl", "--tokenizer", "metaspace", model]
    rows = bench("tokenising.py", "--rounds=1", "--copies=1", *arguments)
    assert [row[0] for row in rows] == ["metaspace", str(model)]


def test_the_data_benchmark_fills_the_cache_and_reads_it(model):
    rows = bench("data_scale.py", "--megabytes=0.2", f"--tokenizer={model}")
    assert [row[:2] for row in rows] == [["0.2 MB", "empty"], ["0.2 MB", "filled"]]
    assert all(re.fullmatch(r"[\d,]+ MiB", row[4]) for row in rows)


def test_int8_is_scored_beside_fp32(model, questions):
    rows = bench("int8.py", f"--model={model}", f"--gsm8k={questions}", "--steps=1", "--batch=1", "--questions=1")
    assert [row[0] for row in rows] == ["not trained", "int8", "fp32"]


def test_qlora_is_scored_beside_lora(model, questions):
    rows = bench("qlora.py", f"--model={model}", f"--gsm8k={questions}", "--steps=1", "--batch=1", "--questions=1")
    assert [row[0] for row in rows] == ["none", "LoRA", "QLoRA", "QLoRA"]
    assert rows[2][2] != rows[3][2]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["int8.py", "--gsm8k=nowhere"], "nowhere/train.jsonl is not a file"),
        (["defaults.py", "sgd"], "give its file with --truthfulqa"),
        (["compare.py", "--try=eager-experts"], "SmolLM2-135M has no experts"),
        (["context.py", "--config", "hidden_size"], "hidden_size is not KEY=JSON"),
    ],
)
def test_a_missing_or_malformed_input_is_named(words, message):
    assert message in script(*words, status=2).stderr


def test_the_grpo_benchmark_gives_both_sides_the_same_prompts(questions, tmp_path):
    arguments = [f"--gsm8k={questions}", f"--model={make_letters_model(tmp_path, max_position_embeddings=2048)}"]
    result = script("grpo.py", *arguments, "--rounds=1", "--steps=2", "--generations=4", "--max-tokens=8")
    ours, theirs = table(result)[:2]
    assert (ours[0].split()[0], theirs[0].split()[0]) == ("shardtune", "TRL")
    assert ours[4] == theirs[4]
    assert all(1 <= float(side[5]) <= 8 for side in (ours, theirs))
    assert re.search(r"Speed in \w+: [\d.]+x \(.+\) for a step, [\d.]+x \(.+\) for a completion", result.stdout)


def test_the_sampling_benchmark_gives_both_sides_the_same_prompts_and_checks_our_answers(model):
    """CI does not compile the llama.cpp that it compares with."""
    work = Work(model.parent, 3, SimpleNamespace(prompt_tokens=8, tokens=2, threads=1))
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    ours = [tokenizer.encode(row["prompt"]).ids for row in read_lines(model.parent / "prompts.jsonl")]
    assert ours == json.loads((model.parent / "prompts.json").read_text())
    assert [len(prompt) for prompt in set(map(tuple, ours))] == [8, 8, 8]
    assert work.seconds_to_answer(2, "model") > 0
    with pytest.raises(SystemExit, match="did not write 2 tokens for each of 3 prompts"):
        work.seconds_to_answer(2, "model", "train.precision=none")
