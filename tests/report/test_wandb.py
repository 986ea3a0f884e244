"""Runs that W&B's real client records: offline, and against a stand-in for its server."""

import json
import os
import signal
import sys

import pytest
from processes import wait_until
from trackers import STEPS, ReportingRun, isolate, overloaded, reader, stand_in, tracker_program

KEY = "hunter2" + "0" * 33


@pytest.fixture
def run(tiny, token_file, tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("SHARDTUNE_PYTHON", tracker_program("python"))
    monkeypatch.chdir(tmp_path)
    return ReportingRun(tiny, token_file, tmp_path, "report.to=wandb")


def curves_in(rows):
    curves = {}
    for row in rows:
        for name in row.keys() - {"_step", "_timestamp", "_runtime", "train/seconds"}:
            curves.setdefault(name, []).append([row["_step"], row[name]])
    return curves


class Service:
    """As much of W&B's GraphQL and file stream as its client needs to begin, resume and finish a run."""

    def __init__(self):
        self.places, self.lines, self.exit_codes = set(), [], []

    def rows(self):
        return [json.loads(line) for line in self.lines]

    def __call__(self, request):
        answer = {}
        if request.path.endswith("/file_stream"):
            sent = json.loads(request.body)
            if history := sent.get("files", {}).get("wandb-history.jsonl"):
                self.lines[history["offset"] :] = history["content"]
            if sent.get("complete"):
                self.exit_codes.append(sent["exitcode"])
        elif request.path == "/graphql":
            answer = {"data": self.resolve(**json.loads(request.body))}
        return 200, json.dumps(answer).encode()

    def resolve(self, query, variables=None, **_):
        project = {
            "id": "p",
            "name": (variables or {}).get("project") or "shardtune",
            "entity": {"id": "e", "name": "me"},
        }
        bucket = {"id": "b", "name": (variables or {}).get("name"), "historyLineCount": len(self.lines)}
        if "RunResumeStatus" in query:
            stored = {"historyTail": json.dumps(self.lines[-1:]), "eventsTail": "[]", "wandbConfig": '{"t": {}}'}
            stored |= {"summaryMetrics": self.lines[-1] if self.lines else "{}", "config": "{}"}
            stored |= {"logLineCount": 0, "eventsLineCount": 0}
            return {"model": project | {"bucket": bucket | stored if self.places else None}}
        if "UpsertBucket" in query:
            self.places.add((project["name"], bucket["name"]))
            return {"upsertBucket": {"bucket": bucket | {"project": project}}}
        if "CreateRunFiles" in query:
            return {"createRunFiles": {"runID": "b", "uploadHeaders": [], "files": []}}
        if "viewer" in query:
            return {"viewer": {"id": "u", "entity": "me", "username": "me", "flags": "{}"}}
        return {}


def test_an_offline_record_is_one_file_with_the_whole_run(run, tmp_path):
    (tmp_path / "wandb.py").write_text("raise SystemExit")  # The working folder is not where the client comes from.
    settings = ["report.name=first try", "report.wandb_entity=team", "eval.best=loss", "optimizer.lr=1"]
    with reader() as read:
        with run.held("forward:7", *settings, env={"WANDB_PROJECT": "letters"}) as process:
            os.killpg(process.pid, signal.SIGINT)
        [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
        stopped = read("wandb_file", file)
        assert f"W&B: {file.parent}\n" in process.messages
        assert (stopped["exit_code"], curves_in(stopped["rows"])) == (255, run.curves())

        assert "warning" not in run.train(*settings)
        [file] = tmp_path.glob("wandb/offline-run-*/*.wandb")
        record = read("wandb_file", file)
    curves = run.curves()
    results = {name: curves.pop(name)[0][1] for name in list(curves) if name.startswith("result/")}
    assert (record["id"], record["exit_code"], curves_in(record["rows"])) == (stopped["id"], 0, curves)
    assert "result/loss" in results and results.items() <= record["summary"].items()
    assert (record["entity"], record["project"], record["name"]) == ("team", "letters", "first try")
    assert (record["config"]["optimizer"]["lr"], record["config"]["train"]["steps"]) == (1, STEPS)
    assert not {"files", "output", "output_raw", "stats", "environment"} & set(record["kinds"])


def test_an_online_record_goes_on_after_a_kill_and_an_outage(run, monkeypatch):
    service = Service()
    with stand_in(service) as server:
        for name, value in {"WANDB_BASE_URL": server.url, "WANDB_MODE": "online", "WANDB_API_KEY": KEY}.items():
            monkeypatch.setenv(name, value)
        with run.held("forward:8") as process:
            assert any(line.startswith("W&B: ") for line in process.stderr)
            os.killpg(process.pid, signal.SIGKILL)
        wait_until(lambda: service.exit_codes)
        assert (service.exit_codes, curves_in(service.rows())) == ([1], run.curves())

        server.reply = overloaded
        messages = run.train(env={"WANDB_INIT_TIMEOUT": 1})
        assert "step-4" in messages and "W&B is not up to date" in messages and KEY not in messages
        server.reply = service
        assert "warning" not in run.train()
    assert (service.exit_codes, curves_in(service.rows())) == ([1, 0], run.curves())
    assert [project for project, _ in service.places] == ["shardtune"]


def test_without_a_login_the_run_trains_and_says_so(run):
    with stand_in(Service()) as server:
        messages = run.train(env={"WANDB_BASE_URL": server.url, "WANDB_MODE": "online"})
    assert "nothing goes to W&B" in messages and "wandb login" in messages


def test_a_disabled_client_records_nothing(run, tmp_path):
    assert "W&B" not in run.train(env={"WANDB_MODE": "disabled"}) and not (tmp_path / "wandb").exists()


@pytest.mark.parametrize(
    ("python", "message"), [(sys.executable, "run `pip install wandb`"), ("absent", "set SHARDTUNE_PYTHON")]
)
def test_without_the_client_the_run_trains_and_says_so_at_once(run, python, message):
    with run.held("forward:1", env={"SHARDTUNE_PYTHON": python}) as process:
        assert any(message in line for line in process.stderr)
    assert process.returncode == 0
