"""Files, their rows, and the samples that they become."""

import gzip
import json
import re
from pathlib import Path

import pytest
from chat_data import chat, write_jsonl
from harness import shardtune, shared
from tokenizers import Tokenizer

from studio import SHORT, overrides


def test_an_upload_never_replaces_a_file(served):
    def upload(name, data):
        return served.call("PUT", f"/api/files/{name}", data)["path"]

    assert upload("a%20b.csv", b"q,a\n1,2\n") == upload("a%20b.csv", b"q,a\n1,2\n") == "data/a b.csv"
    assert upload("a%20b.csv", b"q,a\n1,3\n") == "data/a b-2.csv"
    assert (served.workspace / "data/a b.csv").read_bytes() == b"q,a\n1,2\n"
    assert [upload("c.jsonl.gz", gzip.compress(row)) for row in (b"{}", b"{ }")] == [
        "data/c.jsonl.gz",
        "data/c-2.jsonl.gz",
    ]
    # As it is, a recipe would take it for a pattern.
    assert upload("sums%20%5B1%5D.csv", b"q,a\n1,2\n") == "data/sums _1_.csv"
    assert "saved as .xlsx" in served.call("PUT", "/api/files/book.ods", b"PK", status=400)["message"]
    assert "is empty" in served.call("PUT", "/api/files/none.csv", b"", status=400)["message"]

    served.call("DELETE", "/api/files/a%20b-2.csv")
    listed = {file["path"] for file in served.get("/api/files")["files"]}
    assert listed == {f"data/{file.name}" for file in (served.workspace / "data").iterdir()}
    assert len(listed) == 5


def test_files_and_models_anywhere_in_the_workspace_can_be_picked(served, stand_in):
    write_jsonl(served.workspace / "mine.jsonl", [{"text": "x"}])
    stand_in.publish("org/letters", served.workspace / "models/letters")
    shardtune("download", "org/letters", env=stand_in.environment())
    assert [file["path"] for file in served.get("/api/files")["files"]] == ["mine.jsonl", "data/questions.csv"]
    models = [(model["name"], model["source"], model["downloaded"]) for model in served.get("/api/models")["models"]]
    assert models == [("models/letters", "workspace", True), ("org/letters", "cache", True)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_first_rows_are_read_as_a_run_would_read_them(served, encoding):
    served.call("PUT", "/api/files/saved.csv", 'Frage;Antwort\r\ncafé;"a;b"\r\n'.encode(encoding))
    table = served.post("/api/data/columns", {"settings": {"data.train": "data/saved.csv"}})
    assert (table["columns"], table["rows"]) == (["Frage", "Antwort"], [["café", "a;b"]])


def test_every_real_data_set_shows_its_rows(served):
    for file in shared("data/datasets").iterdir():
        if file.suffix in (".csv", ".json", ".jsonl", ".parquet", ".txt", ".tsv"):
            path = served.call("PUT", f"/api/files/{file.name}", file.read_bytes())["path"]
            table = served.post("/api/data/columns", {"settings": {"data.train": path}})
            assert table["rows"] and {len(row) for row in table["rows"]} == {len(table["columns"])}, file


def test_samples_mark_what_is_trained_and_count_the_problems(served):
    rows = [{"x": f"q{n}", "y": f"a{n}"} for n in range(8)] + [{"x": "q", "y": ""}, {"x": "q", "y": "a" * 50}]
    write_jsonl(served.workspace / "rows.jsonl", rows)
    write_jsonl(served.workspace / "held.jsonl", rows[:2])
    settings = SHORT | {"data.train": "rows.jsonl", "data.validation": "held.jsonl", "data.max_length": 30}
    assert '"x"' in served.post("/api/data/samples", {"settings": settings}, status=400)["message"]

    settings |= {"data.prompt": "x", "data.answer": "y"}
    report = served.post("/api/data/samples", {"settings": settings, "offset": 6})
    assert {problem["kind"]: problem["count"] for problem in report["problems"]} == {
        "cut": 1,
        "empty_answer": 1,
        "shared": 2,
    }
    assert report["chosen"] == {"data.format": "prompt_answer", "data.prompt": "x", "data.answer": "y"}
    assert report["train"]["samples"] == sum(lengths["count"] for lengths in report["train"]["lengths"]) == 9
    assert [sample["index"] for sample in report["samples"]] == [6, 7, 8]
    assert report["samples"][0]["parts"] == [
        {"text": "<s><user>q6</s><assistant>", "trained": False},
        {"text": "a6</s>", "trained": True},
    ]
    tokenizer = Tokenizer.from_file(str(served.workspace / "models/letters/tokenizer.json"))
    printed = shardtune("data", "--json", *overrides(settings), cwd=served.workspace).stdout.splitlines()
    for sample, line in zip(report["samples"], printed[6:], strict=True):
        trained = tokenizer.decode([label for label in json.loads(line)["labels"] if label >= 0], False)
        assert "".join(part["text"] for part in sample["parts"] if part["trained"]) == trained


def test_preferences_show_both_sides_and_classes_their_label(served):
    write_jsonl(served.workspace / "pairs.jsonl", [{"prompt": "p", "chosen": "c", "rejected": "r"}])
    write_jsonl(served.workspace / "moods.jsonl", [{"prompt": "a", "label": "glad"}, {"prompt": "b", "label": "sad"}])

    def samples(**changes):
        return served.post("/api/data/samples", {"settings": SHORT | changes})["samples"]

    pair = samples(**{"data.train": "pairs.jsonl"})
    assert [(side["side"], side["parts"][-1]["text"]) for side in pair] == [("chosen", "c</s>"), ("rejected", "r</s>")]
    moods = samples(**{"data.train": "moods.jsonl", "objective.name": "classification"})
    assert [sample["label"] for sample in moods] == ["glad", "sad"]


def test_a_connection_goes_on_after_a_request_without_a_length(served):
    connection = served.connect()
    for method, path, status in [
        ("DELETE", "files/questions.csv", 200),
        ("POST", "absent", 404),
        ("GET", "files", 200),
    ]:
        connection.putrequest(method, f"/api/{path}")
        connection.endheaders()
        with connection.getresponse() as answer:
            assert answer.status == status, answer.read()
            answer.read()
    connection.close()


def test_a_sample_set_is_written_once_and_privately(served):
    listed = served.get("/api/samples")["samples"]
    assert [one["task"] for one in listed[:5]] == ["answers", "preferences", "rewards", "classify", "number"]
    entry = served.post("/api/samples/orders")
    assert entry["settings"] == listed[0]["settings"] | {"data.train": "data/sample-orders.csv"}
    file = served.workspace / entry["path"]
    assert file.read_text() == shardtune("sample", "orders").stdout and file.stat().st_mode & 0o077 == 0
    assert served.post("/api/samples/orders")["path"] == entry["path"]
    file.write_text("question,answer\nMine,now\n")
    assert served.post("/api/samples/orders")["settings"]["data.train"] == "data/sample-orders-2.csv"
    served.post("/api/samples/absent", status=404)


def search(served, path, words="", offset=0, status=200, **settings):
    body = {"settings": {"data.train": path} | settings, "search": words, "offset": offset}
    return served.post("/api/data/rows", body, status=status)


def test_a_search_pages_through_the_whole_file(served):
    rows = [{"messages": chat(f"Row {n}", "ÉTÉ" if n % 100 == 7 else "no")} for n in range(3000)]
    rows[-1]["note"] = "x" * 5000 + " needle"
    write_jsonl(served.workspace / "rows.jsonl", rows)
    pages = [search(served, "rows.jsonl", "été  row", offset) for offset in (0, 20, 40)]
    assert [place for page in pages for place in page["places"]] == [f"line {n}" for n in range(8, 3000, 100)]
    assert {(page["total"], page["has_more"]) for page in pages} == {(30, False)}
    assert search(served, "rows.jsonl", "content")["total"] == 0
    found = search(served, "rows.jsonl", "needle")
    assert found["columns"] == ["messages", "note"] and found["rows"][0][1] == "…" + "x" * 59 + " needle"
    everything = search(served, "rows.jsonl", offset=40)
    assert (everything["places"][0], everything["total"], everything["has_more"]) == ("line 41", 1060, True)
    assert search(served, "rows.jsonl", **{"data.split": "[-2:]"})["places"] == ["line 2999", "line 3000"]


def test_a_bad_row_stops_only_a_search_that_needs_it(served):
    (served.workspace / "torn.jsonl").write_text('{"text": "whole"}\n' * 30 + '{"te')
    assert search(served, "torn.jsonl")["has_more"]
    assert "line 31" in search(served, "torn.jsonl", offset=20, status=400)["message"]


def test_a_search_keeps_no_rows_but_those_it_returns(served):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{served.process.pid}/status").read_text())[1]) / 1024

    row = "x" * 200 + ",y\n"
    (served.workspace / "large.csv").write_text("question,answer\n" + row * 250_000 + "the last,one\n")
    search(served, "data/questions.csv")
    before = peak()
    assert search(served, "large.csv", "last")["places"] == ["line 250002"]
    assert search(served, "large.csv", "xx", offset=249_990)["total"] == 250_000
    assert peak() - before < 20


def test_a_mix_is_taken_apart(served):
    mix = "[{path: data/questions.csv, weight: 0.5, prompt: ['a, b', c], sheet: '1'}, org/rows]"
    assert served.post("/api/data/sources", {"settings": {"data.train": mix}})["sources"] == [
        {"path": "data/questions.csv", "weight": 0.5, "keys": {"prompt": ["a, b", "c"], "sheet": "1"}},
        {"path": "org/rows", "weight": 1, "keys": {}},
    ]
