"""Labelling a file, the ranks' usage, errors' codes, and runs that were begun in another folder."""

import csv
import io
import json
import shutil

import pytest
from harness import shardtune
from letters import make_talkative_model
from processes import training, wait_until

from studio import ENDLESS, SHORT, Studio, lines_of, overrides, write_questions


def finished(studio, settings=SHORT, **request):
    run = studio.submit("mine", settings, **request)
    studio.wait_for(run, "finished")
    return run


def labelled(studio, run, **body):
    studio.post(f"{run}/labels", body)
    studio.wait_for(f"{run}/labels", "ready")
    table = studio.request("GET", f"{run}/download/labelled.csv").body.decode("utf-8-sig")
    return list(csv.DictReader(io.StringIO(table, newline="")))


def test_the_base_of_an_adapter_that_was_trained_further_is_the_earlier_run(served):
    learning = SHORT | {"lora.rank": "8", "train.steps": "40", "optimizer.lr": "1e-2"}
    finished(served, learning)
    served.wait_for(served.submit("further", SHORT | {"model": "runs/mine"}), "finished")
    request = {"messages": [{"role": "user", "content": "What is 1?"}], "max_tokens": 8}
    base, earlier, start = (
        served.post("/v1/chat/completions", request | {"model": model})["choices"][0]["message"]["content"]
        for model in ("mine:base", "mine", "further:base")
    )
    assert base != earlier == start


def test_a_labelled_file_has_every_row_with_the_answer_that_generate_gives(served):
    run = finished(served, SHORT | {"data.rename": "[question=prompt]"})
    served.get(f"{run}/download/labelled.csv", status=409)
    rows = [{"question": "=1+1", "id": 7, "model-labelled answer": "old"}, {"question": "", "id": 8}]
    rows += [{"question": f"What is {n}?", "id": n} for n in range(40)]
    (served.workspace / "-new.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    table = labelled(served, run, file="-new.jsonl", max_tokens=3)

    printed = shardtune("generate", "runs/mine", "--input=-new.jsonl", "--max-tokens", 3, cwd=served.workspace).stdout
    answers = [json.loads(line)["answer"] for line in printed.splitlines()]
    lines = [json.loads(line) for line in served.request("GET", f"{run}/download/labelled.jsonl").body.splitlines()]
    assert all(line.items() >= row.items() for line, row in zip(lines, rows, strict=True))
    assert [line.get("model-labelled answer 2", line["model-labelled answer"]) for line in lines] == answers
    assert [row["id"] for row in table] == [str(row["id"]) for row in rows]
    assert table[0]["question"] == "'=1+1" and "the prompt is empty" in table[1]["model-labelled note"]
    state = served.get(f"{run}/labels")
    assert (state["file"], state["step"], state["rows"]) == ("-new.jsonl", 6, lines[:10])
    assert "1 row got no answer" in state["warnings"][0]
    served.call("DELETE", run)


def test_a_classifier_labels_the_chosen_column_with_probabilities(served):
    (served.workspace / "data/moods.csv").write_text("text,label\n" + "Yes,glad\nNo,sad\n" * 8)
    run = finished(served, SHORT | {"data.train": "data/moods.csv", "objective.name": "classification"})
    (served.workspace / "data/new.csv").write_text('who,"said, twice"\nAl,Yes\nBo,No\n')
    for row in labelled(served, run, file="data/new.csv", column="said, twice"):
        chances = {name: float(row[f"model-labelled probability of {name}"]) for name in ("glad", "sad")}
        assert row["model-labelled answer"] == max(chances, key=chances.get)
    served.post(f"{run}/labels", {"file": "data/new.csv", "column": "absent"})
    assert "absent" in served.wait_for(f"{run}/labels", lambda now: now["status"] != "working")["message"]
    served.get(f"{run}/download/labelled.csv", status=409)


def test_labelling_stays_in_the_workspace_and_can_be_stopped(served, tmp_path):
    make_talkative_model(served.workspace / "models/talkative", max_position_embeddings=200_000)
    run = finished(served, SHORT | {"model": "models/talkative"})
    outside = write_questions(tmp_path / "outside.csv")
    (served.workspace / "data/link.csv").symlink_to(outside)
    for file in (str(outside), "../outside.csv", "data/link.csv"):
        assert served.post(f"{run}/labels", {"file": file}, status=403)["param"] == "file"
    for file in ("data/*.csv", "data", "data/absent.csv"):
        assert served.post(f"{run}/labels", {"file": file}, status=400)["param"] == "file"

    endless = {"file": "data/questions.csv", "max_tokens": 100_000}
    assert served.post(f"{run}/labels", endless)["status"] == "working"
    served.post(f"{run}/labels", endless, status=409)
    served.call("DELETE", run, status=409)
    assert served.call("DELETE", f"{run}/labels")["status"] == "absent"
    served.call("DELETE", run)


def test_every_ranks_memory_is_logged_ever_more_rarely(served):
    run = finished(served, SHORT | {"train.steps": 71}, nproc=2)
    lines = lines_of(served.workspace / "runs/mine/usage.jsonl")
    assert [line["step"] for line in lines] == [*range(1, 65), 66, 68, 70, 71]
    first_peak = lines_of(served.workspace / "runs/mine/memory.jsonl")[0]["peak_bytes"]
    assert lines[0]["peak_bytes"][0] == pytest.approx(first_peak, rel=0.05)
    for rank, usage in enumerate(served.get(f"{run}/usage")["ranks"]):
        steps, peaks = [line["step"] for line in lines], [line["peak_bytes"][rank] for line in lines]
        assert usage == {"replica": None, "rank": rank, "step": steps, "peak_bytes": peaks}
    assert rank == 1


def test_a_refusal_of_the_hub_has_a_code_in_a_request_a_verb_and_a_run(served):
    error = served.post("/api/data/columns", {"settings": {"data.train": "acme/secret"}}, status=400)
    assert error["code"] == "hub_token_missing" and "HF_TOKEN" not in error["cause"]
    hidden = SHORT | {"model": "acme/secret"}
    error = served.post("/api/plan", {"settings": hidden}, status=400)
    assert error["code"] == "hub_token_missing" and "acme/secret" in error["cause"]
    assert served.wait_for(served.submit("run", hidden), "failed")["error_code"] == "hub_token_missing"


@pytest.fixture
def project(served):
    """A folder inside the workspace with inputs of its own, whose names the workspace has too."""
    folder = served.workspace / "project"
    shutil.copytree(served.workspace / "models", folder / "models")
    write_questions(folder / "data/questions.csv", rows=10)
    return folder


def stopped_in(folder, monkeypatch, output, **changes):
    monkeypatch.chdir(folder)
    with training(*overrides(ENDLESS | {"lora.rank": 2} | changes), f"output={output}") as launcher:
        metrics = folder / output / "metrics.jsonl"
        wait_until(lambda: metrics.exists() and metrics.stat().st_size > 0)
        launcher.terminate()
        launcher.communicate(timeout=60)
    return metrics.parent


def as_an_older_release_left_it(output):
    state = json.loads((output / "run.json").read_text())
    del state["started_in"]
    (output / "run.json").write_text(json.dumps(state))


def only_run(studio):
    wait_until(studio.runs)
    (run,) = studio.runs().values()
    return f"/api/runs/{run['id']}"


def assert_resumes(studio, run):
    step = studio.wait_for(run, "stopped")["step"]
    studio.post(f"{run}/resume", {"now": True})
    studio.wait_for(run, lambda now: now["step"] > step)
    assert "resuming from" in studio.get(f"{run}/log")["text"]
    studio.post(f"{run}/stop")


@pytest.mark.parametrize("case", ["older", "absolute", "upwards", "mix"])
def test_a_run_from_another_folder_keeps_its_inputs(served, project, monkeypatch, case):
    output = {"absolute": served.workspace / "runs/cli", "upwards": "../runs/cli"}.get(case, "runs/cli")
    data = {"data.train": "[{path: data/questions.csv, weight: 2}, 'data/q*.csv']"} if case == "mix" else {}
    folder = stopped_in(project, monkeypatch, output, **data)
    if case == "older":
        as_an_older_release_left_it(folder)
    run = only_run(served)
    settings = served.get(run)["settings"]
    assert settings["model"] == "project/models/letters" and "project/data/questions.csv" in settings["data.train"]
    assert_resumes(served, run)
    if case == "absolute":
        assert_resumes(served, run)


def test_an_older_run_whose_folder_cannot_be_known_is_refused(served, project, monkeypatch):
    write_questions(project / "own.csv")
    folder = stopped_in(project, monkeypatch, served.workspace / "runs/cli", **{"data.train": "own.csv"})
    as_an_older_release_left_it(folder)
    run = only_run(served)
    assert "cannot tell where its own.csv (data.train) is" in served.post(f"{run}/resume", status=409)["message"]
    assert served.get(run)["status"] == "stopped"


def test_a_run_whose_inputs_are_outside_the_workspace_needs_their_folder_allowed(furnished, monkeypatch):
    stopped_in(furnished, monkeypatch, "runs/cli")
    with Studio(furnished / "runs") as studio:
        for body in ({}, {"now": True}):
            assert "--allow-folder" in studio.post(f"{only_run(studio)}/resume", body, status=403)["message"]
    with Studio(furnished / "runs", "--allow-folder", furnished, env={"OMP_NUM_THREADS": 1}) as studio:
        assert_resumes(studio, only_run(studio))
