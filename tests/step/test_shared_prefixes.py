"""A run that computes shared prefixes once equals the run that does not."""

import json
import math
import random
from functools import cache

import pytest
from harness import shardtune
from letters import make_letters_model, stopped_after, text_rows
from reference import (
    TINY,
    assert_equal_runs,
    evaluate,
    load_model,
    read_lines,
    read_tensors,
    train,
    train_reference,
    write_lines,
)

APART = "train.share_prefixes=false"


def rows_behind(prefix, count=32):
    """Answers of 50 tokens, which differ from their first token on, behind one prefix."""
    generator = random.Random(0)
    start = generator.choices(range(TINY["vocab_size"]), k=prefix)
    answers = [[first, *generator.choices(range(TINY["vocab_size"]), k=49)] for first in range(count)]
    return [{"input_ids": start + answer, "labels": [-100] * prefix + answer} for answer in answers]


def saved(run):
    return [line.get("shared_tokens") for line in run.metrics]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("prefixes") / "rows.jsonl", rows_behind(300))


@pytest.fixture(scope="module")
def alone(tiny, data):
    settings = [f"data.validation={data}", "checkpoint.every=1"]
    return cache(lambda value: train(tiny, data, data.parent / value, f"train.share_prefixes={value}", *settings))


def test_by_default_a_step_computes_the_prefix_once(tiny, alone):
    shared, apart = alone("auto"), alone("false")
    assert (saved(shared), saved(apart)) == ([15 * 299] * 2, [None] * 2)
    assert [line["tokens"] for line in shared.metrics] == [16 * 350] * 2
    assert_equal_runs(shared, apart, read_tensors(tiny))
    assert_equal_runs(shared, train_reference(load_model(tiny), rows_behind(300), 2, 16), read_tensors(tiny))
    losses = [[line["loss"] for line in read_lines(run.folder.parent / "eval.jsonl")] for run in (shared, apart)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


def test_a_copy_of_the_recipe_chooses_anew_unless_sharing_was_off(tiny, data, alone, tmp_path):
    def shares(run, *words):
        plan = shardtune("plan", run.folder.parent / "recipe.yaml", f"output={tmp_path / 'copy'}", *words, "--json")
        return json.loads(plan.stdout)["layout"]["train.share_prefixes"]

    unlike = train(tiny, write_lines(tmp_path / "rows.jsonl", rows_behind(1, count=16)), tmp_path / "unlike")
    assert shares(unlike, f"data.train={data}") == "true"
    assert shares(alone("auto"), "train.neftune=5") == "false"
    assert shares(alone("false")) == "false"


def test_eval_scores_the_same_either_way(tiny, data):
    assert evaluate(tiny, data)["loss"] == pytest.approx(evaluate(tiny, data, APART)["loss"], rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "options", "micro_batches"),
    [
        (["parallel.offload=disk", "train.recompute=true", "train.micro_batch_tokens=500"], {"ranks": 2}, 4),
        (["device=cuda"], {"ranks": 2, "program": "shardtune_on_stand_in"}, 2),
    ],
    ids=["cpus", "gpus"],
)
def test_each_micro_batch_of_each_rank_computes_it_once(tiny, data, alone, tmp_path, settings, options, micro_batches):
    run = train(tiny, data, tmp_path / "run", *settings, **options)
    assert saved(run) == [(16 - micro_batches) * 299] * 2
    assert_equal_runs(run, alone("false"), read_tensors(tiny))


def test_the_key_may_change_on_a_resume(tiny, data, alone, tmp_path):
    output = stopped_after(1, alone("false").folder.parent, tmp_path / "run")
    run = train(tiny, data, output, f"data.validation={data}")
    assert saved(run) == [None, 15 * 299]
    assert_equal_runs(run, alone("false"), read_tensors(tiny))


def test_a_first_token_in_common_changes_nothing(tiny, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", rows_behind(2, count=16))
    runs = [train(tiny, data, tmp_path / value, f"train.share_prefixes={value}") for value in ("true", "false")]
    assert saved(runs[0]) == [None]
    assert all(tensor.equal(runs[1].weights[name]) for name, tensor in runs[0].weights.items())


def test_a_long_prefix_gets_a_micro_batch_with_room_beside_it(tiny, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", rows_behind(5000, count=16))
    words = [f"model={tiny}", f"data.train={data}", "train.batch=16", "data.max_length=6000"]
    layout = json.loads(shardtune("plan", *words, "--json").stdout)["layout"]
    assert (layout["train.share_prefixes"], layout["train.micro_batch_tokens"]) == ("true", "8192")


def test_dropout_rules_it_out(tiny, data, tmp_path):
    words = [f"model={tiny}", f"data.train={data}", "lora.rank=2", "lora.dropout=0.1"]
    assert json.loads(shardtune("plan", *words, "--json").stdout)["layout"]["train.share_prefixes"] == "false"
    refusal = shardtune("train", *words, "train.share_prefixes=true", f"output={tmp_path / 'run'}", status=2).stderr
    assert "train.share_prefixes=true would change the result" in refusal and "lora.dropout" in refusal


# ORPO trains the prompt on one side only. With LoRA, DPO's reference is a pass of each step.
@pytest.mark.parametrize(
    "settings",
    [["objective.name=orpo"], ["objective.name=dpo"], ["objective.name=dpo", "lora.rank=4"], ["data.label=label"]],
    ids=["orpo", "dpo", "dpo-lora", "classes"],
)
def test_other_objectives_learn_the_same(settings, tmp_path):
    base = make_letters_model(tmp_path / "base")
    # Each prompt comes twice, and so do some whole texts.
    rows = text_rows(4, "prompt", "chosen", "rejected")
    rows += [row | {"rejected": other["rejected"]} for row, other in zip(rows, reversed(rows), strict=True)]
    if "data.label=label" in settings:
        rows = [{"text": f"Which is it? {row['prompt']}", "label": "abc"[i % 3]} for i, row in enumerate(rows)]
        settings = [*settings, "objective.name=classification"]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    settings = [*settings, "train.steps=3", "train.batch=8"]
    shared = train(base, data, tmp_path / "shared", *settings)
    apart = train(base, data, tmp_path / "apart", *settings, APART)
    start = train(base, data, tmp_path / "start", *settings, "optimizer.lr=0", "train.steps=1")
    assert min(saved(shared)) > 0
    assert_equal_runs(shared, apart, start.weights)


def test_carried_references_round_as_their_steps_do_however_long_the_run_is(tiny, tmp_path):
    generator = random.Random(0)

    def ids(most):
        return generator.choices(range(TINY["vocab_size"]), k=generator.randint(5, most))

    start = ids(200)
    rows = [{"prompt_ids": start + ids(20), "chosen_ids": ids(30), "rejected_ids": ids(30)} for _ in range(24)]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    settings = ["train.batch=4", "optimizer.schedule=constant", "train.precision=bf16"]
    whole = train(tiny, data, tmp_path / "whole", *settings, "train.steps=6")
    train(tiny, data, tmp_path / "grown", *settings, "train.steps=2")
    grown = train(tiny, data, tmp_path / "grown", *settings, "train.steps=6")
    assert whole.metrics[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert all(tensor.equal(whole.weights[name]) for name, tensor in grown.weights.items())
