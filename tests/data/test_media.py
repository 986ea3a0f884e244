"""Only text is trained, so a row with an image, a video or audio is refused, in the forms that data sets have."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_data import chat, run_data, samples, samples_and_log, write, write_jsonl
from vocabularies import byte_level_tokenizer

PNG = b"\x89PNG\r\n\x1a\n\xff"
QUESTION = {"type": "text", "text": "What?"}
CHAT = {"messages": chat("What?", "A cat")}
PAIR = {"question": "What?", "answer": "A cat"}
LLAVA = {"conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "A cat"}]}


def asking(*parts):
    return {"messages": chat([*parts, QUESTION], [{"type": "text", "text": "A cat"}])}


def with_result(content):
    return {"messages": [*chat("Look", "Yes"), {"role": "tool", "content": content}, *chat("What?", "A cat")]}


def refusal(file, *overrides):
    return run_data(byte_level_tokenizer(), file, *overrides, status=2).stderr


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


IN_MESSAGES = {
    "trl": (asking({"type": "image"}), "message 1 has an image"),
    "filled with text": (asking({"type": "image", "text": "", "index": 0}), "message 1 has an image"),
    "openai": (asking({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}}), "1 has an image"),
    "responses": (asking({"type": "input_image", "file_id": "f"}), "message 1 has an image"),
    "qwen": (asking({"image": "cat.png"}), "message 1 has an image"),
    "video": (asking({"type": "video", "video": ["1.jpg", "2.jpg"]}), "message 1 has a video"),
    "audio": (asking({"type": "audio", "path": "cat.wav"}), "message 1 has audio"),
    "input_audio": (asking({"type": "input_audio", "input_audio": {"data": "AA"}}), "message 1 has audio"),
    "ollama": ({"messages": [CHAT["messages"][0] | {"images": ["AA"]}, CHAT["messages"][1]]}, "1 has an image"),
    "tool's result": (with_result([{"type": "image", "data": "AA", "mimeType": "image/png"}]), "3 has an image"),
}


@pytest.mark.parametrize("name", IN_MESSAGES)
def test_a_message_with_media_is_refused(name, tmp_path):
    row, cause = IN_MESSAGES[name]
    error = refusal(write_jsonl(tmp_path / "rows.jsonl", [CHAT, row]))
    assert "rows.jsonl, line 2" in error and cause in error


@pytest.mark.parametrize(
    ("row", "media", "overrides", "cause"),
    [
        (LLAVA, {"image": "coco/1.jpg"}, ["data.prompt=conversations"], 'an image in "image"'),
        (CHAT, {"videos": ["cat.mp4"], "audios": ["cat.wav"]}, [], 'a video in "videos"'),
        (PAIR, {"audio": {"path": "cat.wav"}}, ["data.prompt=question", "data.answer=answer"], 'audio in "audio"'),
        (PAIR, {"Image_Path": "cat.png"}, [], 'an image in "Image_Path"'),
        ({"text": "A cat"}, {"image_1": "cat.png"}, [], 'an image in "image_1"'),
        ({"prompt": "What?", "chosen": "A cat", "rejected": "No"}, {"images": ["cat.png"]}, [], 'an image in "images"'),
        ({"input_ids": [5, 6, 7]}, {"pixel_values": [[0.0]]}, [], 'an image in "pixel_values"'),
    ],
)
@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_column_with_media_is_refused_until_it_is_given_up(row, media, overrides, cause, kind, tmp_path):
    save = write_jsonl if kind == "jsonl" else write_parquet
    file = save(tmp_path / f"rows.{kind}", [row | dict.fromkeys(media), row | media])
    error = refusal(file, *overrides)
    assert f"rows.{kind}, {'line' if kind == 'jsonl' else 'row'} 2: the row has {cause}" in error
    assert len(samples(byte_level_tokenizer(), file, *overrides, error.split()[-1].strip("'"))) == 2


@pytest.mark.parametrize(
    ("column", "empty", "filled"),
    [
        ("image", {"bytes": None, "path": None}, {"bytes": PNG, "path": None}),
        ("images", [], [{"bytes": PNG, "path": None}]),
        ("images", [None], [PNG]),
        ("image", None, PNG),
        ("photo", None, {"bytes": PNG, "path": None}),
    ],
)
def test_a_picture_inside_parquet_is_refused(column, empty, filled, tmp_path):
    error = refusal(write_parquet(tmp_path / "rows.parquet", [CHAT | {column: empty}, CHAT | {column: filled}]))
    assert "rows.parquet, row 2: the row has an image" in error and f'"{column}"' in error


def test_rows_with_only_text_are_trained(tmp_path):
    model = byte_level_tokenizer()
    [expected] = samples(model, write_jsonl(tmp_path / "plain.jsonl", [CHAT]))
    rows = [
        asking(),
        {"messages": chat([QUESTION | {"image": None, "index": None}], "A cat")},
        CHAT | {"image": None, "images": [], "video": "", "audios": [None], "image_id": 7, "video_title": "Cats"},
    ]
    assert samples(model, write_jsonl(tmp_path / "rows.jsonl", rows)) == [expected] * len(rows)
    hits = with_result([{"type": "video", "title": "Cats", "url": "cats"}])
    assert samples(model, write_jsonl(tmp_path / "hits.jsonl", [hits]))


def test_a_text_column_beside_chosen_ones_in_csv_is_only_ignored(tmp_path):
    named = ["data.prompt=question", "data.answer=answer"]
    file = write(tmp_path / "rows.csv", "question,image,answer\nWhat?,ubuntu:24.04,A cat\n")
    found, log = samples_and_log(byte_level_tokenizer(), file, *named)
    assert len(found) == 1 and "image" in log
    assert 'an image in "image"' in refusal(file)
    for cells in ("<image>What?,cat.png", "What?," + json.dumps(["cat.png"])):
        assert "line 2" in refusal(write(file, f"question,image,answer\n{cells},A cat\n"), *named)


def test_a_picture_earlier_in_a_chain_is_refused(tmp_path):
    rows = [PAIR | {"id": 2, "parent": 1}, PAIR | {"id": 1, "parent": None, "image": "cat.png"}]
    error = refusal(write_jsonl(tmp_path / "rows.jsonl", rows), "data.parent=parent")
    assert 'line 1: a row before it in its chain has an image in "image"' in error
