"""The public library against the program, and as a guest in someone else's process."""

import json
import os
import signal
import subprocess
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from harness import BIN, run, shardtune
from letters import make_letters_model, text_rows
from processes import is_running, ranks_of, steps_logged, wait_until
from reference import evaluate, read_lines, write_lines


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_letters_model(tmp_path_factory.mktemp("letters"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("data") / "rows.jsonl", text_rows(12, "prompt", "answer"))


@pytest.fixture
def settings(model, data):
    return lambda output, *more: [f"model={model}", f"data.train={data}", f"output={output}", "train.batch=4", *more]


def library(*calls, **options):
    return json.loads(run("library_probe", json.dumps(calls, default=str), **options).stdout)


@contextmanager
def caller(*calls):
    command = [BIN / "library_probe", json.dumps(calls, default=str)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, process_group=0) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def weights(result):
    (file,) = result.glob("*.safetensors")
    return file.read_bytes()


def test_a_file_and_settings_train_and_export_as_in_the_program(model, settings, tmp_path):
    (tmp_path / "recipe.yaml").write_text("lora: {rank: 2}\ntrain: {epochs: 7}\n")
    shardtune("train", "recipe.yaml", *settings("program", "train.epochs=2"), cwd=tmp_path)
    shardtune("export", "program", "program-merged", "--dtype", "bf16", cwd=tmp_path)
    version, adapter, merged, without_base = library(
        {"call": "version"},
        {"call": "train", "file": "recipe.yaml", "settings": settings("library", "train.epochs=2")},
        {"call": "export", "model": "library", "out": "merged", "dtype": "bf16"},
        {"call": "export", "model": "library", "out": "other", "base": "./no-such-base"},
        cwd=tmp_path,
    )
    assert shardtune("--version").stdout == f"shardtune {version}\n"
    assert steps_logged(tmp_path / "library") == 6
    assert weights(tmp_path / adapter) == weights(tmp_path / "program/adapter")
    assert weights(tmp_path / merged) == weights(tmp_path / "program-merged")
    assert "no-such-base" in without_base["BadInput"]


@pytest.mark.parametrize("limit", ["4GiB", "1MiB"])
def test_the_plan_is_the_programs(settings, tmp_path, limit):
    words = settings(tmp_path / "run", f"parallel.memory_limit={limit}")
    expected = {"obstacle": ""} | json.loads(shardtune("plan", *words, "--nproc", 2, "--json").stdout)
    (plan,) = library({"call": "plan", "settings": words, "ranks": 2})
    assert plan["fits"] == (limit == "4GiB")
    assert plan == {name: expected[name] for name in plan}


def test_scores_and_answers_are_the_programs(model, data):
    ask = {"call": "generate", "model": model, "prompt": "abc", "max_tokens": 12}
    sampling = {"seed": 5, "system": "s", "temperature": 1.5, "top_k": 30, "top_p": 0.9}
    scores, greedy, raw, sampled, interrupted = library(
        {"call": "evaluate", "model": model, "settings": [f"data.validation={data}"]},
        ask,
        ask | {"raw": True},
        ask | sampling,
        ask | {"interrupt": True},
    )
    assert scores == evaluate(model, data)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    for answer, more in [(greedy, []), (raw, ["--raw"]), (sampled, flags)]:
        assert answer["text"] + "\n" == shardtune("generate", model, "--prompt=abc", "--max-tokens=12", *more).stdout
        assert len(answer["pieces"]) > 1 and "".join(answer["pieces"]) == answer["text"]
    assert interrupted == {"own": "enough"}
    stop = greedy["text"][-1]
    assert library(ask | {"stop": [stop]})[0]["text"] == greedy["text"].partition(stop)[0]


def test_bad_input_is_told_from_other_failures(model, settings, tmp_path):
    misspelt, no_ranks, no_tokens, diverged = library(
        {"call": "train", "settings": settings(tmp_path / "a", "lora.rnak=2")},
        {"call": "train", "settings": settings(tmp_path / "b"), "ranks": 0},
        {"call": "generate", "model": model, "prompt": "a", "max_tokens": -1},
        {"call": "train", "settings": settings(tmp_path / "c", "optimizer.lr=1e30", "train.steps=50")},
    )
    assert f"error: {misspelt['BadInput']}\n" == shardtune("train", "lora.rnak=2", status=2).stderr
    assert no_ranks == {"BadInput": "ranks is 0, but must be from 1 to 1024"}
    assert "max_tokens is -1" in no_tokens["BadInput"]
    assert list(diverged) == ["Error"]


def test_a_caller_with_threads_and_signal_handlers_trains_on_several_ranks(model, data, settings, tmp_path):
    trainings = [{"call": "train", "settings": settings(tmp_path / name), "ranks": 2} for name in "ab"]
    threads, _, _, results, handlers = library(
        {"call": "use_openmp"},
        {"call": "reap_children"},
        {"call": "evaluate", "model": model, "settings": [f"data.validation={data}"]},
        {"call": "at_once", "calls": trainings},
        {"call": "handlers"},
        env={"OMP_NUM_THREADS": 2, "OMP_WAIT_POLICY": "passive"},
    )
    assert threads == 3
    assert results == [str(tmp_path / name / "model") for name in "ab"]
    assert weights(tmp_path / "a/model") == weights(tmp_path / "b/model")
    assert handlers == {"reaps": True, "catches_stop": False}


def endless(settings, output, **more):
    return {"call": "train", "settings": settings(output, "train.steps=1000000"), "ranks": 2} | more


def assert_saved_its_last_step(output):
    assert (output / f"checkpoints/step-{read_lines(output / 'metrics.jsonl')[-1]['step']}/manifest.json").exists()


def test_a_run_that_is_asked_to_stop_saves(settings, tmp_path):
    with caller(endless(settings, tmp_path / "run", stop_at=tmp_path / "stop")) as process:
        wait_until(lambda: steps_logged(tmp_path / "run") > 0)
        (tmp_path / "stop").touch()
        assert list(json.loads(process.communicate(timeout=60)[0])[0]) == ["Stopped"]
    assert_saved_its_last_step(tmp_path / "run")
    assert list(library(endless(settings, tmp_path / "at-once", stop_at=tmp_path / "stop"))[0]) == ["Stopped"]


def test_a_run_saves_and_ends_when_its_caller_dies(settings, tmp_path):
    with caller(endless(settings, tmp_path)) as process:
        wait_until(lambda: steps_logged(tmp_path) > 0)
        (worker,) = ranks_of(process)
        process.kill()
        wait_until(lambda: not is_running(worker))
    assert_saved_its_last_step(tmp_path)


def test_a_crash_is_an_error_that_the_caller_survives(settings, tmp_path):
    with caller(endless(settings, tmp_path), {"call": "version"}) as process:
        wait_until(lambda: steps_logged(tmp_path) > 0)
        os.kill(ranks_of(process)[0], signal.SIGKILL)
        crash, _ = json.loads(process.communicate(timeout=60)[0])
    assert "ended by signal 9" in crash["Error"]


def test_a_killed_rank_is_restarted(settings, tmp_path):
    with caller(endless(settings, tmp_path, max_restarts=1)) as process:
        wait_until(lambda: steps_logged(tmp_path) > 0)
        (worker,) = ranks_of(process)
        os.kill(ranks_of(SimpleNamespace(pid=worker))[-1], signal.SIGKILL)
        wait_until(lambda: "was ended by signal 9" in (tmp_path / "events.jsonl").read_text())
        assert process.poll() is None


def test_without_a_number_of_ranks_it_heeds_a_launcher(settings, tmp_path):
    call = {"call": "train", "settings": settings(tmp_path)}
    heeded, overruled = library(call, call | {"ranks": 1}, env={"RANK": 5, "WORLD_SIZE": 2})
    assert "torchrun gives this process the rank 5 of 2" in heeded["BadInput"]
    assert overruled == str(tmp_path / "model")
