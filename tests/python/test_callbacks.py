"""Callbacks, and metrics that are Python functions."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from reference import read_lines, read_tensors

SIX_STEPS = {"train": {"steps": 6, "batch": 4, "eval_every": 2}, "optimizer": {"lr": 1e-2}, "quiet": True}
SHORT_ANSWERS = {"max_tokens": 4}


@pytest.fixture
def data(rows):
    return {"train": rows, "validation": rows[:3]}


def losses(run):
    return [line["loss"] for line in run.metrics]


def have_same_weights(first, second):
    ours, theirs = read_tensors(first), read_tensors(second)
    return all(torch.equal(ours[name], theirs[name]) for name in theirs)


def checkpoints(folder):
    return sorted(path.name for path in Path(folder, "checkpoints").iterdir())


@pytest.mark.parametrize("nproc", [1, 2])
def test_a_stopped_run_is_usable_and_continues_as_if_unbroken(api, letters, data, nproc):
    events = []
    whole = api.train(letters, data, output="whole", callbacks=[events.append], nproc=nproc, **SIX_STEPS)
    assert "".join(f"{event.kind[0]}{event.step}" for event in events) == "v0s1s2v2s3s4v4s5s6v6"
    assert [event.metrics for event in events if event.kind == "step"] == whole.metrics
    assert [event.metrics for event in events if event.kind == "validation"] == whole.validations

    class StopAtThree(api.Callback):
        def on_step(self, event):
            if event.step == 3:
                event.stop()

    run = api.train(letters, data, callbacks=[StopAtThree()], nproc=nproc, **SIX_STEPS)
    assert losses(run) == losses(whole)[:3] and checkpoints(run) == ["step-3"] and not run.finished
    assert run.validations[-1]["step"] == 3
    for model in (run, run.result):
        assert api.evaluate(model, data["validation"])["loss"] == pytest.approx(run.validations[-1]["loss"])

    api.train(letters, data, nproc=nproc, **SIX_STEPS)
    assert run.finished and losses(run) == losses(whole) and run.validations == whole.validations
    assert have_same_weights(run.result, whole.result)


def test_the_step_of_a_stop_may_be_the_best(api, letters, data):
    def stop(event):
        if event.step == 3:
            event.stop()

    run = api.train(letters, data, callbacks=[stop], eval={"best": "loss"}, **SIX_STEPS)
    scores = {line["step"]: line["loss"] for line in run.validations}
    assert scores[3] < scores[2]
    assert api.evaluate(run.result, data["validation"])["loss"] == pytest.approx(scores[3])


def test_a_refusal_in_mid_run_keeps_the_rows_and_an_old_result_says_so(api, letters, data):
    def stop(event):
        if event.step == 1:
            event.stop()

    def refuse(event):
        if event.step == 3:
            raise api.InputError("not this")

    with pytest.raises(api.InputError, match="not this"):
        api.train(letters, data, output="refused", callbacks=[refuse], **SIX_STEPS)
    assert api.train(recipe="refused/recipe.yaml", quiet=True).finished

    run = api.train(letters, data, callbacks=[stop], **SIX_STEPS)
    with pytest.raises(api.InputError, match="not this"):
        api.train(letters, data, callbacks=[refuse], **SIX_STEPS)
    with pytest.warns(UserWarning, match="has trained on since"):
        assert run.result.is_dir()


@pytest.mark.parametrize(("step", "saved"), [(0, []), (2, ["step-2"])])
def test_a_validation_may_stop_the_run(api, letters, data, step, saved):
    def stop(event):
        if (event.kind, event.step) == ("validation", step):
            event.stop()

    run = api.train(letters, data, callbacks=stop, **SIX_STEPS)
    assert len(run.metrics) == step and [path.name for path in run.folder.glob("checkpoints/*")] == saved
    assert have_same_weights(run.result, letters) == (step == 0)


@pytest.mark.parametrize("culprit", ["callback", "metric"])
def test_an_exception_is_raised_once_the_run_has_saved(api, letters, data, culprit, capsys):
    steps = []

    def callback(event):
        steps.append(event.step)
        return culprit == "callback" and 1 / (event.step - 2)

    def metric(answers, expected):
        return 1 / (steps[-1] - 2) if steps else 0

    settings = SIX_STEPS | {"output": "run", "eval": SHORT_ANSWERS, "nproc": 2}
    with pytest.raises(ZeroDivisionError):
        api.train(letters, data, callbacks=[callback], metrics=[metric], **settings)
    assert steps[-1] == 2 and checkpoints("run") == ["step-2"]
    assert "run/checkpoints/step-2" in capsys.readouterr().err
    run = api.train(letters, data, metrics={"metric": lambda answers, expected: 1}, **settings)
    assert [(line["step"], line["metric"]) for line in run.validations] == [(0, 0), (2, 1), (4, 1), (6, 1)]


def test_a_slow_callback_is_no_silence_and_a_restart_gets_no_stale_reply(api, letters, rows):
    steps = []

    def callback(event):
        steps.append(event.step)
        if steps == [1]:
            time.sleep(3)
        if steps == [1, 2, 3]:
            (launcher,) = [child for child in children(os.getpid()) if b"output=run" in cmdline(child)]
            os.kill(children(launcher)[0], signal.SIGKILL)
            event.stop()

    def children(process):
        return [int(word) for word in Path(f"/proc/{process}/task/{process}/children").read_text().split()]

    def cmdline(process):
        return Path(f"/proc/{process}/cmdline").read_bytes()

    settings = {"checkpoint": {"every": 1}, "train": {"steps": 4}}
    settings["fault_tolerance"] = {"timeout": "2s", "shadow": False}
    run = api.train(letters, rows, output="run", callbacks=callback, nproc=2, max_restarts=1, **settings)
    assert steps == [1, 2, 3, 3, 4] and run.finished


def test_a_function_is_a_metric_like_the_built_in_ones(api, letters, data):
    scores = iter([0.0, 0.5, 0.2, 0.3, 0.4])
    seen = []

    def length(answers, expected, prompts):
        seen.append((prompts, expected, answers))
        return np.array([len(answers[0]), np.nan, len(answers[2]) + 1])

    error = api.Metric(lambda answers, expected: next(scores, 0.2), name="error", greater_is_better=False)
    settings = {"train": {"steps": 9, "batch": 4, "eval_every": 1}, "nproc": 2}
    options = SHORT_ANSWERS | {"metrics": ["bleu", length], "best": error, "patience": 2}
    run = api.train(letters, data, eval=options, **settings)
    assert [(line["step"], line["error"]) for line in run.validations] == [
        *enumerate([0.0, 0.5, 0.2, 0.3, 0.4]),
        (2, 0.2),
    ]
    assert run.finished and len(run.metrics) == 4

    predictions = read_lines(run.folder / "predictions/step-2.jsonl")
    assert seen[-1] == tuple([row[key] for row in predictions] for key in ("prompt", "expected", "answer"))
    lengths = [len(predictions[0]["answer"]), None, len(predictions[2]["answer"]) + 1]
    assert [row["length"] for row in predictions] == lengths
    scored = api.evaluate(run, metrics=[length, "bleu"], eval=SHORT_ANSWERS)
    assert scored["length"] == run.validations[-1]["length"] == (lengths[0] + lengths[2]) / 2
    assert scored["bleu"] == run.validations[-1]["bleu"]


def test_what_cannot_work_is_refused(api, letters, data, rows):
    def loss(answers, expected):
        return 0

    for settings, message in [
        ({"callbacks": [api.Callback]}, "give functions, or instances"),
        ({"metrics": [lambda answers, expected: 0]}, "has no name"),
        ({"metrics": [loss]}, "'loss' is taken"),
        ({"metrics": {"mine": loss}, "data": rows}, "a metric needs samples to validate on"),
        ({"callbacks": print, "local_replicas": 2}, "take no callbacks"),
    ]:
        with pytest.raises(api.InputError, match=message):
            api.train(**{"model": letters, "data": data} | settings)
    for value, message in [({"a": 1}, "returned a dict"), ([1, 2], "returned 2 numbers; return 1, or 3")]:
        with pytest.raises(api.InputError, match=message):
            api.evaluate(letters, rows[:3], metrics={"mine": lambda *_, value=value: value}, eval=SHORT_ANSWERS)
