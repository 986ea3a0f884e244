"""Data in memory: what reaches the program, and where it is kept."""

import datetime
import json
import stat
from decimal import Decimal
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
from harness import shardtune
from reference import read_lines

SHORT = {"train": {"steps": 1, "batch": 4}, "quiet": True}


def stored(run):
    """The rows of the run's first file."""
    recipe = json.loads((run.folder / "run.json").read_text())["fingerprint"]["recipe"]
    return read_lines(Path(recipe["data.train"]))


def test_every_kind_of_table_is_the_same_run(api, letters, rows, capsys):
    run = api.train(letters, rows, **SHORT)
    dataset = datasets.Dataset.from_list(rows)
    for table in (pd.DataFrame(rows), dataset.with_format("pandas"), dataset.to_iterable_dataset(), iter(rows)):
        assert api.train(letters, table, train=SHORT["train"]).folder == run.folder
        assert "already finished" in capsys.readouterr().err
    others = [rows[1:], {"train": rows, "validation": rows[:1]}, {"train": rows, "validation": rows[:2]}]
    assert len({run.folder} | {api.train(letters, data, **SHORT).folder for data in others}) == 4


def test_stored_rows_are_private_and_the_recipe_works_without_python(api, letters, rows, tmp_path):
    run = api.train(letters, {"train": rows, "validation": rows[:2]}, output="mine", **SHORT)
    files = list((tmp_path / "mine/.data").iterdir())
    assert [stat.S_IMODE(file.stat().st_mode) for file in files] == [0o600, 0o600]
    shardtune("train", "mine/recipe.yaml", "train.steps=2")
    assert len(run.metrics) == 2
    with pytest.raises(api.InputError, match="checkpoint.new_samples=true"):
        api.train(letters, {"train": rows[1:], "validation": rows[:2]}, output="mine", train={"steps": 2, "batch": 4})
    assert list((tmp_path / "mine/.data").iterdir()) == files


def test_the_cells_of_a_data_frame_stay_what_they_are(api, letters):
    chat = np.array([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    frame = pd.DataFrame(
        {
            "messages": [chat, chat],
            "id": [2**62 + 1, 7],
            "count": pd.array([3, None], dtype="Int64"),
            "share": np.array([0.1, np.nan], dtype=np.float32),
            "when": pd.to_datetime(["2024-05-01 10:30:00.5", None]),
            "day": pd.to_datetime(["2024-05-01", "2024-05-02"]),
            "kind": pd.Categorical(["x", None]),
            "note": ["007\r\n\u2028é", None],
            0: [Decimal("1.50"), {"at": np.datetime64("2024-05-01T01:02", "ns"), "v": torch.tensor([1]), "n": np.nan}],
            "flag": [True, False],
            "lasts": [datetime.timedelta(hours=1), np.inf],
        }
    )
    first = {"id": 2**62 + 1, "count": 3, "share": 0.1, "when": "2024-05-01T10:30:00.500000", "day": "2024-05-01"}
    first |= {"kind": "x", "note": "007\r\n\u2028é", "0": "1.50", "flag": True, "lasts": "1:00:00"}
    second = dict.fromkeys(first) | {"id": 7, "day": "2024-05-02", "flag": False, "lasts": "inf"}
    second["0"] = {"at": "2024-05-01T01:02:00", "v": [1], "n": None}
    api.train(letters, frame, output="run", **SHORT)
    (file,) = Path("run/.data").iterdir()
    lines = [json.loads(line) for line in file.read_bytes().splitlines()]
    assert lines == [{"messages": list(chat)} | row for row in (first, second)]


def test_a_datasets_messages_get_no_keys_from_other_rows(api, letters):
    call = {"type": "function", "function": {"name": "f", "arguments": "{}"}}
    chats = [
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],
        [{"role": "user", "content": "c"}, {"role": "assistant", "content": None, "tool_calls": [call]}],
    ]
    dataset = datasets.Dataset.from_list([{"messages": chat} for chat in chats]).select([1, 0])
    run = api.train(letters, {"train": dataset, "tools": "text"}, **SHORT)
    assert [row["messages"] for row in stored(run)] == chats[::-1]


def test_a_dataset_dict_brings_its_splits_and_class_names(api, letters):
    names = ["worst", "fair", "best"]
    dataset = datasets.Dataset.from_dict({"text": [f"t{i}" for i in range(10)], "label": [0, 1, 2] * 3 + [-1]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=names))
    splits = datasets.DatasetDict(train=dataset.select(range(3, 10)), validation=dataset.select(range(3)))
    seen = []

    def note(answers, expected):
        seen.append(expected)
        return 0

    run = api.train(letters, splits, objective={"name": "classification"}, metrics=[note], **SHORT)
    assert list(json.loads((run.result / "config.json").read_text())["id2label"].values()) == names
    assert seen[0] == names
    assert api.evaluate(run, splits)["loss"] == pytest.approx(run.validations[-1]["loss"])
    assert api.generate(run, dataset["text"])[0] == api.generate(run, "t0") in names


def test_rows_may_have_a_column_named_path(api, letters):
    assert api.samples(letters, [{"path": "a.py", "prompt": "a", "answer": "b"}])[0].trained == ["b</s>"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([], "data.train has no rows"),
        ([{"text": "a"}, "b"], r"data.train\[1\] is a str"),
        ([{"text": "a", "image": object()}], r"data.train\[0\]\['image'\] holds a value of the type object"),
        ([{"text": "\ud83d"}], r"data.train\[0\] has half of a surrogate pair"),
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
        ({"train": [{"text": "a"}], "test": [{"text": "b"}]}, "data.test holds .* 'validation': others"),
        ({"train": {"text": ["a"]}}, "data.train is a dict"),
        (datasets.DatasetDict(other=datasets.Dataset.from_dict({"text": ["a"]})), "no split named train"),
        ([{"prompt": "a", "answer": "b"}, {"prompt": "a"}], 'line 2: the row has no "answer"'),
    ],
)
def test_bad_data_is_refused_and_leaves_nothing(api, letters, tmp_path, data, message):
    with pytest.raises(api.InputError, match=message):
        api.train(letters, data)
    assert list(tmp_path.iterdir()) == []
