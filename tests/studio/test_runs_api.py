"""The queue, and runs through their whole lives."""

import csv
import io
import json
import math
import os
import resource
import shutil
import signal
import subprocess

import pytest
from harness import BIN, ROOT, shardtune
from processes import steps_logged, training, wait_until

from studio import ENDLESS, SHORT, lines_of, overrides


def has_stepped(run):
    return run["status"] == "running" and run["step"] > 0


def losses(folder):
    return [(line["step"], line["loss"]) for line in lines_of(folder / "metrics.jsonl")]


def test_a_grid_waits_its_turn_in_order(served):
    first = served.submit("first", ENDLESS)
    grid = {"optimizer.lr": ["1e-3", "3e-3"], "lora.rank": [2]}
    queued = served.post("/api/runs", {"name": "grid", "settings": SHORT, "grid": grid})["runs"]
    assert [run["name"] for run in queued] == ["grid lr=1e-3", "grid lr=3e-3"]
    dropped = served.submit("dropped", SHORT)
    running = served.wait_for(first, has_stepped)
    assert running["steps"] == 1_000_000 and running["seconds_left"] > 0 and running["tokens_per_second"] > 0
    positions = {name: run["queue_position"] for name, run in served.runs().items()}
    assert positions == {"dropped": 3, "grid lr=3e-3": 2, "grid lr=1e-3": 1, "first": None}
    assert "needs this file" in served.call("DELETE", "/api/files/questions.csv", status=409)["message"]
    assert served.post(f"{dropped}/stop")["status"] == "stopped"

    served.post(f"{first}/stop")
    done = [served.wait_for(f"/api/runs/{run['id']}", "finished") for run in queued]
    assert [(run["resolved"]["optimizer.lr"], run["method"]) for run in done] == [
        ("0.001", "LoRA 2"),
        ("0.003", "LoRA 2"),
    ]
    earlier, later = (served.workspace / run["path"] for run in done)
    assert (earlier / "events.jsonl").stat().st_mtime < (later / "recipe.yaml").stat().st_mtime
    assert (served.get(first)["status"], served.get(dropped)["status"]) == ("stopped", "stopped")


def test_a_queued_run_can_start_at_once(served):
    served.wait_for(served.submit("long", ENDLESS), has_stepped)
    short = served.submit("short", SHORT)
    served.post(f"{short}/resume", {"now": True})
    served.wait_for(short, "finished")
    assert served.runs()["long"]["status"] == "running"
    assert "has finished" in served.post(f"{short}/resume", status=409)["message"]
    assert "nothing to stop" in served.post(f"{short}/stop", status=409)["message"]


def test_stops_and_a_killed_studio_change_nothing_about_a_run(served, tmp_path):
    settings = SHORT | {"train.steps": 1500, "optimizer.lr": "1e-3"}
    run, output = served.submit("long", settings), served.workspace / "runs/long"
    served.wait_for(run, has_stepped)
    # It is held still, so that it cannot finish before the test has done with it.
    (process,) = served.descendants()
    os.kill(process, signal.SIGSTOP)
    served.submit("next", SHORT)
    served.call("PATCH", run, {"name": "renamed"})
    served.kill()
    before = steps_logged(output)
    os.kill(process, signal.SIGCONT)
    wait_until(lambda: steps_logged(output) > before)
    os.kill(process, signal.SIGSTOP)

    served.start()
    assert {name: run["status"] for name, run in served.runs().items()} == {"renamed": "running", "next": "queued"}
    assert served.post(f"{run}/stop")["status"] == "stopping"
    os.kill(process, signal.SIGCONT)
    stopped = served.wait_for(run, "stopped")
    assert stopped["has_weights"] and 0 < stopped["step"] < 1500
    assert served.post(f"{run}/resume")["status"] in ("queued", "starting")
    served.wait_for(run, "finished")
    assert served.runs()["next"]["status"] == "finished"
    log = served.get(f"{run}/log")
    assert (
        "stopped by a signal" in log["text"]
        and f"resuming from runs/long/checkpoints/step-{stopped['step']}" in log["text"]
    )
    assert served.get(f"{run}/log?from={log['next']}") == {"text": "", "next": log["next"]}

    plain = tmp_path / "plain"
    shardtune("train", *overrides(settings), f"output={plain}", cwd=served.workspace, env={"OMP_NUM_THREADS": 1})
    assert losses(output) == losses(plain)
    assert (output / "model/model.safetensors").read_bytes() == (plain / "model/model.safetensors").read_bytes()


def test_a_failure_says_why_and_the_run_can_be_tried_again(served):
    run = served.submit("early", SHORT | {"data.train": "data/later.csv"})
    assert "data/later.csv" in served.wait_for(run, "failed")["error"]
    shutil.copy(served.workspace / "data/questions.csv", served.workspace / "data/later.csv")
    served.post(f"{run}/resume")
    assert served.wait_for(run, "finished")["error"] is None

    killed = served.submit("killed", ENDLESS)
    served.wait_for(killed, has_stepped)
    os.kill(served.descendants()[0], signal.SIGKILL)
    assert "killed" in served.wait_for(killed, "failed")["error"]


def test_a_signal_from_elsewhere_is_a_stop_and_a_new_run_can_start_from_it(served):
    first = served.submit("first", ENDLESS)
    served.wait_for(first, has_stepped)
    os.kill(served.descendants()[0], signal.SIGTERM)
    assert served.wait_for(first, "stopped")["error"] is None
    settings = SHORT | {"model": "runs/first", "train.steps": None, "train.epochs": 0.5, "optimizer.warmup_ratio": 0.3}
    second = served.submit("second", settings)
    assert served.wait_for(second, "finished")["step"] == 3
    served.call("DELETE", second)
    assert not (served.workspace / "runs/second").exists()


def test_a_frozen_run_can_be_stopped_by_force(served):
    run = served.submit("frozen", ENDLESS, nproc=2)
    served.wait_for(run, has_stepped)
    for process in served.descendants():
        os.kill(process, signal.SIGSTOP)
    served.post(f"{run}/stop", {"force": True})
    served.wait_for(run, "stopped")
    wait_until(lambda: not served.descendants())


@pytest.mark.parametrize("flags", [[], ["--local-replicas", 2]], ids=["plain", "replicas"])
def test_a_run_from_the_command_line_can_be_watched_stopped_and_resumed(served, flags, monkeypatch):
    monkeypatch.chdir(served.workspace)
    with training(*overrides(ENDLESS), "lora.rank=2", "output=trials/cli", *flags) as launcher:
        wait_until(lambda: "trials/cli" in served.runs())
        run = f"/api/runs/{served.runs()['trials/cli']['id']}"
        seen = served.wait_for(run, has_stepped)
        assert (seen["origin"], seen["replicas"]) == ("command_line", 2 if flags else 1)
        assert seen["settings"].items() >= (ENDLESS | {"lora.rank": "2"}).items()
        assert not any(key.startswith(("parallel.", "fault_tolerance.")) for key in seen["settings"])
        assert "stop it first" in served.call("DELETE", run, status=409)["message"]
        served.post(f"{run}/stop")
        assert "stopped by a signal" in launcher.communicate(timeout=60)[1]
    stopped = served.wait_for(run, "stopped")
    served.post(f"{run}/resume")
    served.wait_for(run, lambda now: now["step"] > stopped["step"])
    assert "resuming from" in served.get(f"{run}/log")["text"]


def test_the_timeline_shows_a_killed_replica_heal(served):
    run = served.submit("three", ENDLESS, replicas=3)

    def events(timeline, index):
        return [event["event"] for event in timeline["replicas"][index]["events"]]

    served.wait_for(f"{run}/timeline", lambda now: [bool(one["spans"]) for one in now["replicas"]] == [True] * 3)
    for kills in (1, 2):
        before = served.get(f"{run}/timeline")["replicas"][2]["spans"]
        served.post(f"{run}/replicas/2/kill")
        timeline = served.wait_for(
            f"{run}/timeline", lambda now, before=before: len(now["replicas"][2]["spans"]) > len(before)
        )
        victim = timeline["replicas"][2]
        restarts = [event["step"] for event in victim["events"] if event["event"] == "restart"]
        assert len(restarts) == kills and restarts[-1] == victim["spans"][len(before) - 1][1]
        assert victim["spans"][0][0] == 1 and events(timeline, 2).count("heal") >= kills
    assert len(timeline["replicas"][0]["spans"]) == 1 and "loss" in events(timeline, 0)
    assert served.get(run)["status"] == "running"
    served.post(f"{run}/replicas/3/kill", status=404)
    served.post(f"{run}/stop")
    last = served.wait_for(run, "stopped")["step"]
    assert served.get(f"{run}/metrics?points=100000")["train"]["step"] == list(range(1, last + 1))
    assert served.export(run, "model")["status"] == "ready"


def test_renaming_and_deleting_touch_nothing_else(served):
    run, other = served.submit("a/b: c", SHORT), served.submit("a/b: c", SHORT)
    assert [served.wait_for(one, "finished")["path"] for one in (run, other)] == ["runs/a-b-c", "runs/a-b-c-2"]
    served.call("PATCH", other, {"name": "a/b: c"}, status=409)
    served.call("PATCH", other, {"name": "two\nlines"}, status=400)
    assert served.call("PATCH", other, {"name": " 猫 "})["name"] == "猫"

    served.export(run, "model", dtype="bf16")
    for name in ("notes.md", "model/README.md", "exports/notes.md", "exports/model/mine.gguf", "checkpoints/notes.md"):
        notes = served.workspace / "runs/a-b-c" / name
        notes.write_text("mine")
        assert name in served.call("DELETE", run, status=409)["message"]
        notes.unlink()
    served.call("DELETE", run)
    assert [folder.name for folder in (served.workspace / "runs").iterdir()] == ["a-b-c-2"]
    assert list(served.runs()) == ["猫"]
    served.get(run, status=404)


def test_charts_and_predictions_are_the_runs_own_logs(served):
    scored = {"data.validation": "0.25", "train.eval_every": 3, "eval.metrics": "exact_match"}
    run, output = served.submit("scored", SHORT | scored), served.workspace / "runs/scored"
    summary = served.wait_for(run, "finished")
    steps, scores = lines_of(output / "metrics.jsonl"), lines_of(output / "eval.jsonl")
    assert (summary["loss"], summary["validation_loss"]) == (steps[-1]["loss"], scores[-1]["loss"])
    assert summary["seconds"] == pytest.approx(sum(step["seconds"] for step in steps))
    charts = served.get(f"{run}/metrics")
    for name in ("step", "loss", "lr", "grad_norm"):
        assert charts["train"][name] == pytest.approx([step[name] for step in steps])
    assert charts["train"]["tokens_per_second"] == pytest.approx([step["tokens"] / step["seconds"] for step in steps])
    assert charts["validation"] == {name: [line[name] for line in scores] for name in scores[0]}
    finish = lines_of(output / "events.jsonl")[-1]
    assert charts["memory"]["step"][0] == 1 and charts["memory"]["step"][-1] == 6
    assert 0.8 * finish["peak_bytes"] < charts["memory"]["peak_bytes"][-1] <= finish["peak_bytes"]
    assert set(charts["memory"]["planned_bytes"]) == {finish["planned_bytes"]}

    page = served.get(f"{run}/predictions?step=3&offset=1&limit=2")
    assert (page["steps"], page["total"]) == ([0, 3, 6], 6)
    assert page["rows"] == lines_of(output / "predictions/step-3.jsonl")[1:3]
    table = csv.DictReader(io.StringIO(served.request("GET", f"{run}/download/metrics.csv").body.decode("utf-8-sig")))
    assert [float(row["loss"]) for row in table] == [step["loss"] for step in steps]
    assert served.request("GET", f"{run}/download/recipe.yaml").body == (output / "recipe.yaml").read_bytes()


def test_a_long_run_is_thinned_without_losing_a_spike(served):
    run, output = served.submit("long", SHORT), served.workspace / "runs/long"
    served.wait_for(run, "finished")
    line = lines_of(output / "metrics.jsonl")[0]

    def log(steps, mode):
        with (output / "metrics.jsonl").open(mode) as file:
            file.writelines(json.dumps(line | {"step": n, "loss": 99 if n == 54321 else 1}) + "\n" for n in steps)

    served.get(f"{run}/metrics")
    log(range(1, 100_001), "w")
    curves = served.get(f"{run}/metrics?points=500")["train"]
    assert 250 <= len(curves["step"]) <= 500 and curves["step"][-1] == served.get(run)["step"] == 100_000
    assert max(curves["loss_high"]) == 99 and set(curves["loss_low"]) == {1} and 1 < max(curves["loss"]) < 2
    # A line that is still being written waits.
    log([100_001], "a")
    with (output / "metrics.jsonl").open("a") as file:
        file.write('{"step":100002,"lo')
    assert served.get(f"{run}/metrics")["train"]["step"][-1] == 100_001
    log(range(1, 4), "w")
    assert served.get(f"{run}/metrics")["train"]["step"] == [1, 2, 3]
    assert math.isclose(served.get(run)["seconds"], 3 * line["seconds"])


def test_old_damaged_and_newer_runs_are_listed_and_left_as_they_are(served):
    runs = served.workspace / "runs"
    fixture = ROOT / "tests/fixtures/run-v1/run"
    for name in ("old", "damaged", "newer"):
        shutil.copytree(fixture, runs / name)
    (runs / "damaged/run.json").write_text("{")
    (runs / "newer/.studio").mkdir()
    record = runs / "newer/.studio/record.json"
    record.write_text('{"shardtune_studio_format": 2}')
    wait_until(lambda: len(served.runs()) == 3)
    listed = served.runs()
    assert listed["old"]["has_weights"] and listed["old"]["step"] == steps_logged(fixture)
    assert served.get(f"/api/runs/{listed['old']['id']}")["settings"]["model"]
    assert "run.json" in listed["damaged"]["error"] and "upgrade" in listed["newer"]["error"]
    served.call("PATCH", f"/api/runs/{listed['newer']['id']}", {"name": "x"}, status=400)
    assert record.read_text() == '{"shardtune_studio_format": 2}'


def test_a_queued_run_of_format_1_starts(served):
    record = {"shardtune_studio_format": 1, "name": "kept", "settings": SHORT, "nproc": 2, "replicas": 1}
    (served.workspace / "runs/kept/.studio").mkdir(parents=True)
    served.kill()
    (served.workspace / "runs/kept/.studio/record.json").write_text(
        json.dumps(record | {"wish": "wait", "created": 1798000000.5, "queued": 1798000000.5})
    )
    served.start()
    run = served.wait_for(f"/api/runs/{served.runs()['kept']['id']}", "finished")
    assert (run["nproc"], run["step"], run["created"]) == (2, 6, 1798000000.5)


def test_a_delete_that_a_kill_cut_short_is_finished(served):
    served.kill()
    for name in ("a/metrics.jsonl", "b/notes.txt"):
        file = served.workspace / f"runs/.deleted-{name}"
        file.parent.mkdir(parents=True)
        file.write_text("{}")
    served.start()
    assert [folder.name for folder in (served.workspace / "runs").iterdir()] == [".deleted-b"]


def test_the_base_of_an_adapter_is_not_deleted(served):
    base = served.submit("replica 0", SHORT)
    path = served.wait_for(base, "finished")["path"]
    settings = {"model": f"{path}/model", "lora.rank": 2, "data.validation": 0.2, "eval.best": "loss"}
    tuned = served.submit("tuned", SHORT | settings)
    served.wait_for(tuned, "finished")
    served.kill()
    served.start()
    assert "tuned needs the weights of replica 0" in served.call("DELETE", base, status=409)["message"]
    (served.workspace / "runs/tuned/adapter").rename(served.workspace / "moved")
    assert "its result is no longer in its folder" in served.get(tuned)["error"]
    served.call("DELETE", tuned)
    served.call("DELETE", base)
    assert served.runs() == {}


def test_a_stop_does_not_lose_steps_in_silence(served):
    run = served.submit("full disk", ENDLESS)
    served.wait_for(run, has_stepped)
    (process,) = served.descendants()
    resource.prlimit(process, resource.RLIMIT_FSIZE, (200_000, 200_000))
    served.post(f"{run}/stop")
    assert "File too large" in served.wait_for(run, "failed")["error"]

    run = served.submit("never saves", ENDLESS | {"checkpoint.every": 0})
    served.wait_for(run, has_stepped)
    assert "checkpoint.every=0" in served.post(f"{run}/stop", status=409)["message"]
    served.post(f"{run}/stop", {"force": True})
    served.wait_for(run, "stopped")


def test_a_run_that_cannot_start_does_not_hold_up_the_queue(served):
    first = served.submit("first", ENDLESS | {"data.train": "data/q*.csv"})
    served.call("DELETE", "/api/files/questions.csv", status=409)
    broken, last = served.submit("broken", SHORT), served.submit("last", SHORT)
    obstacle = served.workspace / "runs/broken/.studio/train"
    obstacle.write_text("")
    served.post(f"{first}/stop", {"force": True})
    served.wait_for(last, "finished")
    assert ".studio/train" in served.wait_for(broken, "failed")["error"]
    obstacle.unlink()
    served.post(f"{broken}/resume")
    served.wait_for(broken, "finished")


def test_a_run_that_the_command_line_made_longer_resumes(served):
    run = served.submit("longer", SHORT)
    served.wait_for(run, "finished")
    command = [BIN / "shardtune", "train", *overrides(ENDLESS), "output=runs/longer"]
    with subprocess.Popen(command, cwd=served.workspace, env=served.env):
        served.wait_for(run, lambda now: now["step"] > 6)
        served.post(f"{run}/stop")
    step = served.wait_for(run, "stopped")["step"]
    served.post(f"{run}/resume")
    served.wait_for(run, lambda now: now["step"] > step)


def test_stopping_a_run_of_the_library_spares_the_program_that_called_it(served):
    calls = json.dumps([{"call": "train", "settings": [*overrides(ENDLESS), "output=called"]}])
    with subprocess.Popen([BIN / "library_probe", calls], cwd=served.workspace, env=served.env) as caller:
        wait_until(lambda: "called" in served.runs())
        run = f"/api/runs/{served.runs()['called']['id']}"
        served.wait_for(run, has_stepped)
        served.post(f"{run}/stop")
    assert caller.returncode >= 0
    assert served.wait_for(run, "stopped")["has_weights"]
