"""Early stopping by eval.patience."""

import json
from types import SimpleNamespace

import pytest
import torch
from harness import shardtune
from letters import stopped_after
from reference import evaluate, random_rows, read_lines, train, write_lines

# Four samples are soon learnt by heart, and the loss of others then rises.
OVERFITS = ["train.steps=40", "train.eval_every=2", "optimizer.lr=1e-2", "checkpoint.every=1", "checkpoint.keep=40"]


@pytest.fixture(scope="module")
def patient(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patience")
    rows = random_rows(4)
    data = write_lines(folder / "train.jsonl", rows)
    validation = write_lines(folder / "validation.jsonl", [*rows[:2], *random_rows(2, seed=1)])

    def run(output, *overrides, **options):
        return train(tiny, data, output, f"data.validation={validation}", *OVERFITS, *overrides, **options)

    first = run(folder / "run", "eval.patience=3")
    return SimpleNamespace(run=run, first=first, output=folder / "run", validation=validation)


def state_of(output):
    state = json.loads((output / "run.json").read_text())
    return state["finished"], state["result_step"], state.get("last_step")


def test_the_run_ends_that_many_validations_after_its_best_which_is_the_result(patient):
    lines = [line for line in read_lines(patient.output / "eval.jsonl")[1:] if "result" not in line]
    best = min(lines, key=lambda line: line["loss"])
    last = best["step"] + 3 * 2
    assert best["step"] > 2 and len(patient.first.metrics) == lines[-1]["step"] == last < 40
    assert state_of(patient.output) == (True, best["step"], last)
    assert read_lines(patient.output / "events.jsonl")[-1]["step"] == last
    assert evaluate(patient.output, patient.validation)["loss"] == pytest.approx(best["loss"], rel=1e-5)
    assert "best: loss" in (patient.output / "recipe.yaml").read_text()
    assert "already finished" in patient.run(patient.output, "eval.patience=3").stderr
    assert "already finished" in shardtune("train", patient.output / "recipe.yaml").stderr


def test_two_ranks_end_at_the_same_step(patient, tmp_path):
    patient.run(tmp_path, "eval.patience=3", ranks=2)
    assert state_of(tmp_path) == state_of(patient.output)


@pytest.mark.parametrize("steps_left", [3, 0])
def test_the_count_survives_a_resume(patient, tmp_path, steps_left):
    output = stopped_after(len(patient.first.metrics) - steps_left, patient.output, tmp_path / "run")
    resumed = patient.run(output, "eval.patience=3")
    assert state_of(output) == state_of(patient.output)
    assert read_lines(output / "eval.jsonl") == read_lines(patient.output / "eval.jsonl")
    assert all(torch.equal(tensor, resumed.weights[name]) for name, tensor in patient.first.weights.items())


def test_more_patience_continues_the_run(patient, tmp_path):
    ended = len(patient.run(tmp_path, "eval.patience=2").metrics)
    assert "resuming" in patient.run(tmp_path, "eval.patience=3").stderr
    assert state_of(tmp_path) == state_of(patient.output) and state_of(tmp_path)[2] == ended + 2


def test_it_is_refused_or_warned_of_where_it_cannot_work(tiny, token_file, tmp_path):
    words = ["train", f"model={tiny}", f"data.train={token_file}", f"output={tmp_path}/run", "eval.patience=2"]
    assert "eval.patience needs samples to validate on" in shardtune(*words, status=2).stderr
    words += ["data.validation=0.2", "train.steps=3", "train.eval_every=1"]
    assert "eval.patience keeps a checkpoint" in shardtune(*words, "checkpoint.every=0", status=2).stderr
    assert "cannot agree to end early" in shardtune(*words, "--local-replicas", 2, status=2).stderr
    assert "eval.patience has no effect" in shardtune(*words).stderr


def test_by_default_the_run_validates_often_enough_for_it(tiny, token_file, tmp_path):
    words = [f"model={tiny}", f"data.train={token_file}", f"output={tmp_path}", "data.validation=0.5", "train.batch=1"]
    assert "no effect" not in shardtune("train", *words, "train.steps=18", "eval.patience=2").stderr
    assert [line["step"] for line in read_lines(tmp_path / "eval.jsonl")[:3]] == [0, 2, 4]
