"""Warm-up and validation counted in epochs, and the floor under the learning rate."""

import math
from types import SimpleNamespace

import pytest
import torch
from harness import shardtune
from reference import make_model, random_rows, read_lines, write_lines
from transformers import TrainingArguments, get_cosine_schedule_with_warmup

# Two epochs of five steps.
RUN = ["train.batch=2", "train.epochs=2", "optimizer.lr=1e-3"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    rows = write_lines(folder / "rows.jsonl", random_rows(10, longest=8))
    return [f"model={make_model(folder / 'model')}", f"data.train={rows}", f"data.validation={rows}", *RUN]


def rates(output):
    return [line["lr"] for line in read_lines(output / "metrics.jsonl")]


def validated_steps(output):
    return [line["step"] for line in read_lines(output / "eval.jsonl")]


@pytest.mark.parametrize(
    ("schedule", "fall"),
    [("cosine", lambda part: (1 + math.cos(math.pi * part)) / 2), ("linear", lambda part: 1 - part)],
)
def test_rates_and_validations_follow_the_formula(schedule, fall, inputs, tmp_path):
    keys = ["optimizer.warmup_epochs=0.7", "optimizer.min_lr_ratio=0.4", "train.eval_epochs=0.9"]
    finished = shardtune("train", *inputs, *keys, f"optimizer.schedule={schedule}", f"output={tmp_path}")
    assert "no effect" not in finished.stderr
    factors = [t / 3 if t < 3 else max(fall((t - 3) / 7), 0.4) for t in range(10)]
    assert factors[1] < 0.4 == factors[-2]
    assert rates(tmp_path) == pytest.approx([1e-3 * factor for factor in factors], rel=1e-12)
    assert validated_steps(tmp_path) == [0, 4, 8, 10]


def test_a_stopped_run_resumes_by_its_command_or_its_recipe(inputs, tmp_path):
    keys = ["optimizer.warmup_epochs=1", "optimizer.min_lr_ratio=0.5", "train.eval_epochs=0.6", "checkpoint.every=2"]
    whole = tmp_path / "whole"
    shardtune("train", *inputs, *keys, "checkpoint.keep=9", f"output={whole}")
    for way, words in {"command": inputs + keys, "recipe": [whole / "recipe.yaml"]}.items():
        resume = [f"checkpoint.resume={whole}/checkpoints/step-2", f"output={tmp_path / way}"]
        assert "_epochs" not in shardtune("train", *words, *resume).stderr
        assert rates(tmp_path / way) == rates(whole)[2:]
        assert validated_steps(tmp_path / way) == [3, 6, 9, 10]
    # More epochs leave the warm-up and the interval as they were.
    shardtune("train", *inputs, *keys, "train.epochs=3", f"output={whole}")
    assert rates(whole)[10:] == pytest.approx([5e-4] * 5) and validated_steps(whole)[-2:] == [12, 15]
    changed = ["train.epochs=3", "optimizer.min_lr_ratio=0.1", f"output={whole}"]
    assert "has optimizer.min_lr_ratio 0.5, not 0.1" in shardtune("train", *inputs, *keys, *changed, status=2).stderr


def test_keys_in_steps_win_with_a_warning(inputs, tmp_path):
    keys = ["optimizer.warmup_epochs=1", "optimizer.warmup_steps=1", "train.eval_epochs=1", "train.eval_every=7"]
    keys += ["optimizer.schedule=constant", "optimizer.min_lr_ratio=0.5"]
    warnings = shardtune("train", *inputs, *keys, f"output={tmp_path}").stderr
    for key in ("optimizer.warmup_epochs", "train.eval_epochs", "optimizer.min_lr_ratio"):
        assert f"{key} has no effect" in warnings
    assert rates(tmp_path) == [0] + [1e-3] * 9
    assert validated_steps(tmp_path) == [0, 7, 10]


@pytest.mark.parametrize(("epochs", "ratio"), [(0.5, 0.1), (2.5, 0.25)])
def test_fractions_are_rounded_up_as_by_transformers(epochs, ratio, inputs, tmp_path):
    words = ["train", *inputs, f"optimizer.warmup_ratio={ratio}", f"output={tmp_path}"]

    def expected(length):
        steps = math.ceil(length * 5)
        warmup = TrainingArguments.get_warmup_steps(SimpleNamespace(warmup_steps=ratio), steps)
        schedule = get_cosine_schedule_with_warmup(torch.optim.SGD([torch.zeros(1)]), warmup, steps)
        return [1e-3 * schedule.lr_lambdas[0](step) for step in range(steps)]

    shardtune(*words, f"train.epochs={epochs}")
    first = expected(epochs)
    assert rates(tmp_path) == pytest.approx(first, rel=1e-12)
    assert "warning" not in shardtune(*words, "train.epochs=4").stderr
    assert rates(tmp_path) == pytest.approx(first + expected(4)[len(first) :], rel=1e-12)
    assert "  epochs: 4\n" in (tmp_path / "recipe.yaml").read_text()


@pytest.mark.parametrize("winner", ["warmup_steps=2", "warmup_epochs=0.4"])
def test_a_ratio_yields_to_the_other_warm_ups(winner, inputs, tmp_path):
    finished = shardtune("train", *inputs, "optimizer.warmup_ratio=0.9", f"optimizer.{winner}", f"output={tmp_path}")
    assert f"warmup_ratio has no effect, as optimizer.{winner.partition('=')[0]} is given" in finished.stderr
    assert rates(tmp_path)[:3] == pytest.approx([0, 5e-4, 1e-3])
