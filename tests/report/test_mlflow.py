"""Runs in a real MLflow server, read back with MLflow's own client."""

import base64
import importlib
import json
import os
import re
import signal
import socket
import subprocess
import urllib.error
import urllib.request

import pytest
import yaml
from harness import shardtune
from letters import make_letters_model, text_rows
from processes import is_running, ranks_of, training, wait_until
from python_package import site_folder
from reference import random_rows, read_lines, write_lines
from trackers import STEPS, ReportingRun, hanging, isolate, overloaded, reader, stand_in, tracker_program

EVERY_STEP = list(range(1, STEPS + 1))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        isolate(patch, folder := tmp_path_factory.mktemp("mlflow"))
        yield folder


@pytest.fixture(scope="module")
def server(home):
    command = [tracker_program("mlflow"), "server", "--backend-store-uri", "sqlite:///runs.db", "--workers", "1"]
    command += ["--host", "127.0.0.1", "--port", "0"]
    env = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, cwd=home, env=env, stdout=log, stderr=log, process_group=0) as process,
    ):
        try:
            while not (address := re.search(r"running on (http://\S+)", (home / "log").read_text())):
                with pytest.raises(subprocess.TimeoutExpired):
                    process.wait(0.1)
            yield address[1]
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def read(home):
    with reader() as function:
        yield function


@pytest.fixture
def run(home, tiny, token_file, tmp_path):
    return ReportingRun(tiny, token_file, tmp_path, "report.to=mlflow")


@pytest.fixture
def records(server, read, tmp_path, monkeypatch):
    """Gives the runs in this test's own experiment."""
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name := f"Grüße & {tmp_path.name}")
    return lambda: read("mlflow_runs", server, name)


def relay_to(server):
    def reply(request):
        headers = {"Content-Type": "application/json"}
        try:
            with urllib.request.urlopen(
                urllib.request.Request(server + request.path, request.body or None, headers)
            ) as ok:
                return ok.status, ok.read()
        except urllib.error.HTTPError as error:
            return error.status, error.read()

    return reply


def steps_in(record, name="train/loss"):
    return [step for step, _ in record["curves"].get(name, [])]


def has_steps(records, count):
    return [len(steps_in(record)) for record in records()] == [count]


def assert_whole(records, run, status="FINISHED"):
    [record] = records()
    assert steps_in(record, "train/seconds") == steps_in(record)
    del record["curves"]["train/seconds"]
    assert (record["status"], record["curves"]) == (status, run.curves())
    return record


def test_a_stopped_run_continues_its_record(run, records, server):
    with run.held("forward:7") as process:
        wait_until(lambda: has_steps(records, 6))
        assert records()[0]["status"] == "RUNNING"
        os.killpg(process.pid, signal.SIGINT)
    assert re.search(rf"^MLflow: {server}/#/experiments/\d+/runs/\w+$", process.messages, re.M)
    record = assert_whole(records, run, "KILLED")
    assert record["name"] == "run" and len(steps_in(record)) < STEPS
    assert (record["params"]["train.batch"], record["params"]["optimizer.lr"]) == ("2", "2.0e-05")

    run.train("--nproc", 2, "train.steps=16", "report.name=longer", "report.project=elsewhere")
    record = assert_whole(records, run)
    assert (steps_in(record), steps_in(record, "eval/loss")) == (list(range(1, 17)), [0, 4, 8, 12, 16])
    assert (record["name"], record["params"]["train.steps"], record["tags"]["train.steps"]) == ("longer", "12", "16")
    assert yaml.safe_load((run.output / "recipe.yaml").read_text())["report"]["to"] == ["mlflow"]


def test_steps_that_are_taken_again_after_a_kill_appear_once(run, records):
    with run.held("forward:8") as process:
        [reporter] = ranks_of(process)
        wait_until(lambda: has_steps(records, 7))
        os.killpg(process.pid, signal.SIGKILL)
    wait_until(lambda: not is_running(reporter))
    assert_whole(records, run, "FAILED")

    run.output = run.output.rename(run.output.with_name("renamed"))
    assert "step-4" in run.train(f"output={run.output}")
    assert steps_in(assert_whole(records, run)) == EVERY_STEP


@pytest.mark.parametrize("shadow", ["true", "false"])
def test_restarts_make_one_record(run, records, shadow):
    (run.drills / "kill:forward:7:1").touch()
    assert "restart 1 of 1" in run.train("--nproc", 2, "--max-restarts", 1, f"fault_tolerance.shadow={shadow}")
    assert steps_in(assert_whole(records, run)) == EVERY_STEP


def test_ranks_that_were_started_apart_make_one_record(run, records):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        meeting = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", listener.getsockname()[1]]
    with training(*run.arguments, *meeting, "--node-rank", 1) as other:
        run.train(*meeting, "--node-rank", 0)
        assert "MLflow" not in other.stderr.read()
    assert steps_in(assert_whole(records, run)) == EVERY_STEP


def test_local_replicas_make_one_record_though_they_stop_and_one_dies(run, records):
    with run.held("forward:6", "--local-replicas", 2) as process:
        os.killpg(process.pid, signal.SIGINT)
    assert re.search(rf"continues the run\s+from\s+{run.output}/replica-./checkpoints/step-\d+\n$", process.messages)
    assert [record["status"] for record in records()] == ["KILLED"]
    (run.drills / "kill:forward:9").touch()
    run.train("--local-replicas", 2)
    [record] = records()
    assert (record["name"], record["status"]) == ("run", "FINISHED")
    assert (steps_in(record), steps_in(record, "eval/loss")) == (EVERY_STEP, [0, 4, 8, 12])


def test_a_run_that_its_caller_ends_is_stopped_and_has_the_callers_metric(records, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site_folder())
    api = importlib.import_module("shardtune")
    api.train(
        make_letters_model(tmp_path / "letters"),
        text_rows(12, "prompt", "answer"),
        output=tmp_path / "run",
        callbacks=lambda event: event.step == 2 and event.stop(),
        metrics={"pass@1": lambda answers, expected: 0.5},
        report={"to": ["mlflow"]},
        **{"data.validation": 0.2, "train.steps": STEPS, "eval.max_tokens": 2},
    )
    [record] = records()
    assert (record["status"], steps_in(record)) == ("KILLED", [1, 2])
    assert record["curves"]["eval/pass_1"] == [[0, 0.5], [2, 0.5]]


def test_the_figures_of_grpo_are_sent(records, tmp_path):
    settings = [f"model={make_letters_model(tmp_path / 'letters')}", f"output={tmp_path / 'run'}", "report.to=mlflow"]
    settings += [f"data.train={write_lines(tmp_path / 'rows.jsonl', text_rows(8, 'prompt'))}", "data.validation=0.25"]
    settings += ["objective.name=grpo", "objective.reward=length", "objective.max_tokens=4"]
    shardtune("train", *settings, "train.steps=2", "train.batch=2")
    [record] = records()
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    for name in ("reward", "rewards/length", "completion_tokens", "entropy", "no_signal"):
        assert record["curves"][f"train/{name.replace('/', '_')}"] == [[step["step"], step[name]] for step in steps]
    assert steps_in(record, "eval/reward")[0] == 0


def test_a_failure_shows_and_another_run_in_its_folder_has_its_own_record(run, records):
    (run.drills / "fail:forward:1").touch()
    run.train(status=1)
    run.train("optimizer.lr=0.5")
    by_rate = {record["params"]["optimizer.lr"]: record for record in records()}
    assert {rate: record["status"] for rate, record in by_rate.items()} == {"2.0e-05": "FAILED", "0.5": "FINISHED"}


def test_a_server_that_comes_back_gets_each_step_once_though_its_answers_were_lost(run, records, server):
    relay, lost = relay_to(server), set()

    def loses_first_answers(request):
        answer = relay(request)
        is_of_points = b'"metrics"' in request.body
        if (request.path.endswith("runs/create") or is_of_points) and request.path not in lost:
            lost.add(request.path)
            return overloaded(request)
        return answer

    with stand_in(overloaded) as front:
        assert "MLflow is not up to date" in run.train("train.steps=4", f"report.mlflow_url={front.url}")
        front.reply = loses_first_answers
        assert any("answered 503" not in run.train("train.steps=4", f"report.mlflow_url={front.url}") for _ in range(3))
        front.reply = overloaded
        with run.held("forward:10", f"report.mlflow_url={front.url}") as process:
            assert any("MLflow will get the steps later" in line for line in process.stderr)
            front.reply = relay
            wait_until(lambda: has_steps(records, 9))
    assert len(lost) == 2 and process.returncode == 0 and "warning" not in process.messages
    assert steps_in(assert_whole(records, run)) == EVERY_STEP


def test_a_run_outlasts_a_server_that_hangs_and_is_sent_when_it_is_repeated(run, records, tmp_path):
    data = write_lines(tmp_path / "short.jsonl", random_rows(22, longest=8))
    longer = [f"data.train={data}", "train.steps=300", "train.eval_every=100", "checkpoint.every=auto"]  # 3 batches.
    with stand_in(hanging) as front:
        assert "not up to date: it does not answer" in run.train(*longer, env={"MLFLOW_TRACKING_URI": front.url})
    assert "not up to date" in run.train(*longer, env={"MLFLOW_TRACKING_URI": front.url})  # Now it refuses.
    for _ in range(2):
        assert "warning" not in run.train(*longer)
    assert steps_in(assert_whole(records, run)) == list(range(1, 301))


def test_credentials_go_only_to_the_users_own_server(run, records, server):
    secrets = {"MLFLOW_TRACKING_TOKEN": "hunter2", "SHARDTUNE_JUDGE_KEY": "hunter3"}
    settings = ["eval.judge_url=http://me:hunter4@127.0.0.1:1/v1?key=hunter5"]
    with stand_in(lambda request: (401, json.dumps({"message": str(request.headers)}).encode())) as front:

        def authorizations(*more, **env):
            front.requests.clear()
            messages = run.train(*settings, *more, env=secrets | env)
            assert not re.search(r"hunter\d", messages)
            return {request.headers["Authorization"] for request in front.requests}

        assert authorizations(f"report.mlflow_url={front.url}") == {None}
        assert authorizations(MLFLOW_TRACKING_URI=front.url) == {"Bearer hunter2"}
        basic = {"Basic " + base64.b64encode(b"me:hunter6").decode()}
        login = {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": "hunter6"}
        assert authorizations(MLFLOW_TRACKING_URI=front.url, **login) == basic
        front.reply = relay_to(server)
        with_password = front.url.replace("//", "//me:hunter6@")
        assert authorizations(MLFLOW_TRACKING_URI=with_password, MLFLOW_TRACKING_TOKEN=None) == basic
    assert assert_whole(records, run)["params"]["eval.judge_url"] == "http://127.0.0.1:1/v1"


@pytest.mark.parametrize("address", [None, "sqlite:///runs.db"])
def test_a_run_without_an_address_trains_and_says_so(run, address):
    assert "set MLFLOW_TRACKING_URI or report.mlflow_url" in run.train(env={"MLFLOW_TRACKING_URI": address})


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("report.to=[mlflow,comet]", "report.to has 'comet', but takes wandb, mlflow"),
        ("report.mlflow_url=localhost:5000", "must be an address such as"),
        ("report.mlflow_url=http://me:hunter2@127.0.0.1:1", "without a password"),
    ],
)
def test_a_bad_setting_is_refused(run, setting, message):
    messages = run.train(setting, status=2)
    assert message in messages and "hunter2" not in messages and not run.output.exists()
