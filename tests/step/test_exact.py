"""train.exact through the program. `./run bench exact agreement` has every method on every layout, for 300 steps."""

import json
import random
import subprocess
import sys
from functools import cache

import pytest
from families import make_family
from harness import ROOT, shardtune
from letters import make_letters_model, stopped_after, text_rows
from reference import assert_equal_runs, make_model, random_rows, read_lines, read_tensors, train, write_lines

sys.path.append(str(ROOT / "bench"))
from cluster import RunFiles
from exact_trial import METHODS, SMALL, Layout, Trial, layouts

STEPS = 4
SHORT = ["train.steps=3", "train.batch=8", "train.micro_batch_tokens=120", "train.exact=true"]
OPENING_ALIKE = [{key: [5, 6, 7] * 5 + ids for key, ids in row.items()} for row in random_rows(22, longest=40)]


def figures(run):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in run.metrics]


@pytest.mark.parametrize(("turn", "method"), list(enumerate(METHODS)), ids=str)
def test_layouts_agree(tmp_path, turn, method):
    """Each method takes two, so that every layout has its turn."""
    with Trial(tmp_path, method, STEPS) as trial:
        wanted = trial.on(Layout())
        assert len({weights for _, _, weights in wanted.steps}) == STEPS
        for layout in layouts(0)[turn :: len(METHODS)]:
            assert trial.on(layout) == wanted, layout


def test_without_it_they_differ_and_with_it_only_the_rounding_changes(tiny, token_file, tmp_path):
    exact = train(tiny, token_file, tmp_path / "exact", *SHORT)
    one, two = (train(tiny, token_file, tmp_path / str(n), *SHORT, "train.exact=false", ranks=n) for n in (1, 2))
    assert RunFiles(one.folder.parent).result_hash() != RunFiles(two.folder.parent).result_hash()
    assert "weights_hash" not in one.metrics[0]
    assert_equal_runs(exact, one, read_tensors(tiny))
    last = exact.metrics[-1]["weights_hash"]
    assert f"hash of the weights after step 3: {last}" in exact.stderr
    assert read_lines(tmp_path / "exact/events.jsonl")[-1]["weights_hash"] == last


def test_restarts_on_fewer_ranks_and_replicas_that_come_and_go_agree(tmp_path):
    with Trial(tmp_path, METHODS[1], 15) as trial:
        wanted = trial.on(Layout())
        assert trial.with_restarts(random.Random(0)) == wanted
        assert trial.with_replicas(2, random.Random(0)) == wanted


@pytest.fixture(scope="module")
def case_of(tmp_path_factory, tiny, token_file):
    """A model, its data and the settings, for the cases below."""
    folder = tmp_path_factory.mktemp("exact")
    letters = cache(lambda: make_letters_model(folder / "letters"))

    def texts(name, *columns):
        rows = text_rows(20, *columns)
        labelled = [row | {"label": index % 3 > 0} for index, row in enumerate(rows)]
        return write_lines(folder / f"{name}.jsonl", labelled if name == "kto" else rows)

    @cache
    def wide():
        return make_model(folder / "wide", hidden_size=192, intermediate_size=320, tie_word_embeddings=True)

    best = ["data.validation=0.3", "train.eval_every=1", "eval.best=loss"]
    # q and k then lie in two buffers, which touch on some layouts.
    muon = ["optimizer.name=muon", "optimizer.second_lr=1e-4", "optimizer.second_lr_for=q_proj"]
    cases = {
        "muon, shared prefixes": lambda: (wide(), write_lines(folder / "alike.jsonl", OPENING_ALIKE), *muon),
        "8 bits": lambda: (wide(), token_file, "optimizer.name=adamw_8bit", "train.precision=int8", "train.neftune=5"),
        "dora on nf4": lambda: (wide(), token_file, "lora.rank=4", "lora.dora=true", "lora.quantize=nf4"),
        "dpo": lambda: (letters(), texts("dpo", "prompt", "chosen", "rejected"), "objective.name=dpo", *best),
        "kto": lambda: (letters(), texts("kto", "prompt", "completion"), "objective.name=kto"),
        "distillation": lambda: (
            letters(),
            texts("distill", "prompt", "completion"),
            "objective.name=distill",
            f"objective.teacher={make_letters_model(folder / 'teacher', hidden_size=48)}",
        ),
    }
    return lambda name: cases[name]() if name in cases else (make_family(folder / name, name), token_file)


@pytest.mark.parametrize(
    "name",
    ["muon, shared prefixes", "8 bits", "dora on nf4", "dpo", "kto", "distillation", "gpt2", "gpt_oss", "qwen3_next"],
)
def test_a_resume_on_other_ranks_and_threads_agrees(case_of, tmp_path, name):
    model, data, *settings = case_of(name)
    settings += [*SHORT, "checkpoint.every=1", "checkpoint.keep=3"]
    first = train(model, data, tmp_path / "first", *settings, env={"OMP_NUM_THREADS": 1})
    output = stopped_after(1, tmp_path / "first", tmp_path / "again")
    layout = ["train.micro_batch_tokens=auto", "train.recompute=true"]
    again = train(model, data, output, *settings, *layout, ranks=2, env={"OMP_NUM_THREADS": 3})
    assert "step-1" in again.stderr
    assert figures(again) == figures(first)
    assert "shared" not in name or first.metrics[0]["shared_tokens"] > 0
    assert read_lines(output / "eval.jsonl") == read_lines(tmp_path / "first/eval.jsonl")
    assert RunFiles(output).result_hash() == RunFiles(tmp_path / "first").result_hash()


def test_a_resume_keeps_its_micro_batches(tiny, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", OPENING_ALIKE)
    run = [f"model={tiny}", f"data.train={data}", f"output={tmp_path / 'run'}"]
    shardtune("train", *run, *SHORT)
    longer = ["train", *run, *SHORT, "train.steps=4"]
    refusal = shardtune(*longer, "train.micro_batch_tokens=200", status=2).stderr
    assert "began with train.exact and train.micro_batch_tokens=120" in refusal
    assert "train.share_prefixes=true" in shardtune(*longer, "train.share_prefixes=false", status=2).stderr
    shardtune(*longer, "train.micro_batch_tokens=200", "train.exact=false")


def test_auto_goes_by_the_data_alone_and_idle_ranks_are_pointed_out(tiny, token_file):
    def plan(*words):
        return shardtune("plan", f"model={tiny}", f"data.train={token_file}", "train.exact=true", *words)

    for words in [], ["--nproc=8"], ["parallel.offload=disk", "train.recompute=true"]:
        layout = json.loads(plan(*words, "--json").stdout)["layout"]
        assert (layout["train.micro_batch_tokens"], layout["train.micro_batches_per_pass"]) == ("1024", "1")
    assert "too few micro-batches for 8 ranks" in plan("--nproc=8").stderr
    assert "too few" not in plan("--nproc=2", "train.batch=22").stderr


def test_memory_advice_keeps_the_micro_batches_if_it_can(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 2000, **sizes}))
    words = ["plan", f"model={tmp_path}", "data.max_length=256", "lora.rank=8", "train.precision=fp32"]
    words += ["train.exact=true", "train.recompute=false", "parallel.offload=none"]
    needed = json.loads(shardtune(*words, "parallel.memory_limit=8GiB", "--json").stdout)["peak_host_bytes"]
    advice = shardtune(*words, f"parallel.memory_limit={needed * 9 // 10}B").stdout
    assert "it would fit with train.recompute=true," in advice


@pytest.mark.parametrize(
    "setting",
    [
        "device=cuda",
        "train.kernels=portable",
        "train.micro_batches_per_pass=2",
        "parallel.reduce_dtype=bf16",
        "parallel.gather_dtype=fp8",
        "parallel.average_in_collective=true",
        "parallel.keep_whole=q_proj",
        "optimizer.sync=diloco",
        "optimizer.eps=1e-15",
        "objective.name=grpo",
        "eval.best=bleu",
    ],
)
def test_what_would_depend_on_the_layout_is_refused(tiny, setting):
    words = [f"model={tiny}", "parallel.memory_limit=8GiB", "train.exact=true", setting]
    refusal = shardtune("plan", *words, status=2).stderr
    assert "train.exact does not go with" in refusal
    assert setting.partition("=")[0] in refusal


def test_a_gradient_too_large_to_sum_ends_the_run(tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"text": text, "label": 1e7} for text in ("ab", "cd", "ef", "gh")])
    run = [f"model={make_letters_model(tmp_path / 'base')}", f"data.train={rows}", "objective.name=regression"]
    run += ["objective.label_scale=1", "data.validation=none", "train.steps=1", f"output={tmp_path / 'run'}"]
    assert "too large for train.exact" in shardtune("train", *run, "train.exact=true", status=1).stderr
    shardtune("train", *run)
    assert read_lines(tmp_path / "run/metrics.jsonl")[0]["grad_norm"] > 2**17


def test_the_benchmark_of_its_cost_runs():
    arguments = ["--work=lora-sharded", "--rounds=1", "--timed-steps=1", "--config"]
    arguments += [f"{key}={value}" for key, value in SMALL.items()]
    result = subprocess.run([sys.executable, ROOT / "bench/exact.py", *arguments], capture_output=True, text=True)
    # On so small a model the figure means nothing, and may miss its bound.
    assert result.returncode == 0 or "missed: LoRA" in result.stderr, result.stderr
    assert result.stdout.splitlines()[-1].count("tokens/s") == 2
