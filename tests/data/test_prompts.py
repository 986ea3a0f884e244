"""Prompts for a model to complete, with the rows that rewards are given."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_data import chat, reference_tokenizer, run_data, samples, samples_and_log, write, write_jsonl
from chat_templates import OWN_TEMPLATES, model_with
from harness import shared
from vocabularies import byte_level_tokenizer

GRPO = "objective.name=grpo"
DISTILL = ("objective.name=distill", "objective.teacher=any")
TURNS = chat("Hi", "Hello", "2+2?")
ASKED = chat("2+2?")
FOUR = {"role": "assistant", "content": "4"}
VERL = {"data_source": "sums", "prompt": ASKED, "reward_model": {"style": "rule", "ground_truth": "4"}}
# A row, the prompt that a reward gets, and its expected answer.
SHAPES = {
    "a prompt": ({"prompt": "2+2?"}, "2+2?", ""),
    "a text": ({"text": "2+2?"}, "2+2?", ""),
    "a conversational prompt": ({"prompt": TURNS}, TURNS, ""),
    "a conversational completion": ({"prompt": TURNS, "completion": [FOUR]}, TURNS, "4"),
    "gsm8k": ({"question": "2+2?", "answer": "Add.\n#### 4"}, "2+2?", "Add.\n#### 4"),
    "an instruction": ({"instruction": "2+2?", "input": "", "output": "4"}, "2+2?", "4"),
    "messages": ({"messages": [*TURNS, FOUR]}, TURNS, "4"),
    "open messages": ({"messages": TURNS, "ground_truth": "4"}, TURNS, "4"),
    "sharegpt": ({"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]}, ASKED, "4"),
    "a preference": ({"prompt": "2+2?", "chosen": "4", "rejected": "5"}, "2+2?", "4"),
    "whole chats": ({"chosen": [*TURNS, FOUR], "rejected": chat("Hi", "Hello", "2+2?", "5")}, TURNS, "4"),
    "a bad answer": ({"prompt": "2+2?", "completion": "5", "label": False}, "2+2?", ""),
    "verl": (VERL, ASKED, "4"),
    "a problem": ({"problem": "2+2?", "solution": "4"}, "2+2?", "4"),
    "open-r1": ({"problem": "2+2?", "solution": "Add.", "answer": "4", "messages": chat("2+2?", "So 4")}, ASKED, "4"),
}


@pytest.fixture(scope="module")
def smol():
    return byte_level_tokenizer()


def as_asked(tokenizer, prompt, **variables):
    messages = chat(prompt) if isinstance(prompt, str) else prompt
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **variables)


def write_as(kind, folder, rows):
    file = folder / f"a.{kind}"
    if kind == "jsonl":
        return write_jsonl(file, rows)
    if kind == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file)
        return file
    with file.open("w", newline="") as out:
        cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
        csv.writer(out).writerows([rows[0], *cells])
    return file


@pytest.mark.parametrize("kind", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("shape", SHAPES)
def test_each_shape_gives_its_prompt_and_its_answer(smol, shape, kind, tmp_path):
    row, prompt, expected = SHAPES[shape]
    (sample,), log = samples_and_log(smol, write_as(kind, tmp_path, [row]), GRPO)
    assert sample["input_ids"] == as_asked(reference_tokenizer(smol), prompt)
    assert set(sample["labels"]) == {-100}
    assert (sample["prompt"], sample["expected"]) == (prompt, expected)
    assert sample["row"].keys() == row.keys() if kind == "csv" else sample["row"] == row
    assert "1 prompt," in log
    assert "ignoring" not in log


@pytest.mark.parametrize("template", OWN_TEMPLATES)
def test_a_prompt_is_the_start_of_the_sample_that_would_train_its_answer(template, tmp_path):
    model, _ = model_with(template, tmp_path / "model")
    rows = [{"instruction": "Add.", "input": "2, 2", "output": "4"}, {"instruction": "Greet.", "output": "Hi"}]
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    for prompt, whole in zip(samples(model, file, GRPO), samples(model, file), strict=True):
        start = next(i for i, label in enumerate(whole["labels"]) if label != -100)
        assert whole["input_ids"][: len(prompt["input_ids"])] == prompt["input_ids"]
        assert len(prompt["input_ids"]) <= start
        assert prompt["prompt"].startswith("Below is an instruction")


def test_a_row_keeps_its_values_and_their_types(smol, tmp_path):
    line = '{"ask": "2+2?", "price": 1.50, "n": 3, "tests": [[1, 2.5]], "about": {"key": 7}, "none": null}\n'
    file = write(tmp_path / "a.jsonl", line * 2)
    found = samples(smol, file, GRPO, "data.rename=[ask=prompt,price=cost]", "data.answer=cost")
    row = {"prompt": "2+2?", "cost": 1.5, "n": 3, "tests": [[1, 2.5]], "about": {"key": 7}, "none": None}
    assert [(sample["row"], sample["expected"]) for sample in found] == [(row, "1.50")] * 2
    assert samples(smol, file, GRPO, "data.prompt=ask", "data.answer=about.key")[0]["expected"] == "7"
    assert (
        'no answer column named "about.kee"'
        in run_data(smol, file, GRPO, "data.prompt=ask", "data.answer=about.kee", status=2).stderr
    )


def test_a_chat_goes_before_its_source_and_a_first_row_may_lack_the_answer(smol, tmp_path):
    rows = [{"question": "2+2", "prompt": ASKED}, {"question": "2+2", "prompt": ASKED, "answer": 4}]
    found, log = samples_and_log(smol, write_jsonl(tmp_path / "a.jsonl", rows), GRPO)
    assert [(sample["prompt"], sample["expected"]) for sample in found] == [(ASKED, ""), (ASKED, "4")]
    assert "kept 1 row with no expected answer" in log


def test_a_system_text_a_raw_text_and_lines(smol, tmp_path):
    tokenizer = reference_tokenizer(smol)
    file = write(tmp_path / "a.txt", "2+2?\n\nWhy, though?\n")
    found, log = samples_and_log(smol, file, GRPO, "data.system_prompt=Be brief.")
    system = {"role": "system", "content": "Be brief."}
    assert [sample["prompt"] for sample in found] == ["2+2?", "Why, though?"]
    assert found[0]["input_ids"] == as_asked(tokenizer, [system, *ASKED])
    assert "prompts from lines" in log
    assert "skipped 1 row with no prompt" in log
    for raw in ("data.format=lines", "data.template=none"):
        assert samples(smol, file, GRPO, raw)[0]["input_ids"] == tokenizer.encode("2+2?")


def test_token_ids(smol, tmp_path):
    tokenizer = reference_tokenizer(smol)
    asked, answer = tokenizer.encode("What is 2+2?"), tokenizer.encode(" 4<|im_end|>")
    for row, expected in [
        ({"input_ids": asked + answer, "labels": [-100] * len(asked) + answer}, " 4"),
        ({"input_ids": asked, "answer": "4"}, "4"),
        ({"prompt_ids": asked, "completion_ids": answer}, " 4"),
    ]:
        (sample,) = samples(smol, write_jsonl(tmp_path / "a.jsonl", [row]), GRPO)
        assert (sample["input_ids"], sample["prompt"], sample["expected"]) == (asked, "What is 2+2?", expected)


def test_a_long_prompt_is_skipped_and_never_cut(smol, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "2+2?", "answer": "4 " * 99}, {"prompt": "Why? " * 30}])
    exact = len(as_asked(reference_tokenizer(smol), "2+2?"))
    (kept,), log = samples_and_log(smol, file, GRPO, f"data.max_length={exact}")
    assert kept["expected"] == "4 " * 99
    assert f"skipped 1 row with a prompt longer than data.max_length={exact}" in log
    assert "raise data.max_length" in run_data(smol, file, GRPO, f"data.max_length={exact - 1}", status=2).stderr
    assert "data.keep has no effect on prompts" in run_data(smol, file, GRPO, "data.keep=end", status=2).stderr


def test_a_prompt_that_ends_in_an_answer_is_refused(smol, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": ASKED}, {"prompt": [*ASKED, FOUR]}])
    error = run_data(smol, file, GRPO, status=2).stderr
    assert 'a.jsonl, line 2: "prompt" ends in an assistant\'s message' in error
    assert samples(smol, file, GRPO, "data.format=messages", "data.prompt=prompt")[1]["expected"] == "4"


def test_rows_stay_with_their_prompts_through_a_mix_a_hold_out_and_the_cache(smol, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [{"question": f"Q{i % 10}", "answer": "x" * i} for i in range(1, 21)])
    second = write_jsonl(tmp_path / "b.jsonl", [VERL])
    mix = f"[{{path: {first}, weight: 2}}, {second}]"
    found, log = samples_and_log(smol, mix, GRPO, "data.validation=0.2")
    assert "held out 4 prompts" in log or "held out 5 prompts" in log
    tokenizer = reference_tokenizer(smol)
    asked = [sample["prompt"] for sample in found if sample["row"]["question"]]
    assert all(asked.count(prompt) == 2 for prompt in asked)
    for sample in found:
        assert sample["input_ids"] == as_asked(tokenizer, sample["row"]["question"] or ASKED)
        assert sample["expected"] == (sample["row"]["answer"] or "4")
    assert samples(smol, mix, GRPO, "data.validation=0.2") == found
    assert "row" not in samples(smol, first)[0]


def test_the_preview_shows_the_place_and_the_expected_answer(smol):
    file = shared("data/datasets/gsm8k-train.jsonl")
    shown = run_data(smol, file, GRPO)
    first = json.loads(file.read_text().splitlines()[0])
    assert 'prompts from "question", expecting "answer"' in shown.stderr
    assert f"gsm8k-train.jsonl, line 1 ---\n<|im_start|>user\n{first['question']}" in shown.stdout
    assert f"<|im_start|>assistant\n--- expected answer ---\n{first['answer']}" in shown.stdout


@pytest.mark.parametrize(
    ("rows", "is_prompts"),
    [
        ([{"prompt": "2+2?"}], True),
        ([{"prompt": "2+2?", "answer": ""}], True),
        ([{"messages": TURNS}], True),
        ([VERL], True),
        ([{"prompt": "Hi", "answer": ""}, {"prompt": "2+2?", "answer": "4"}], False),
        ([{"messages": ASKED}, {"messages": [*ASKED, FOUR]}], False),
        ([{"problem": "2+2?", "solution": "4"}], False),
        ([{"text": "2+2 is 4."}], False),
        ([{"input_ids": [5, 6, 7]}], False),
    ],
)
def test_distillation_reads_prompts_only_where_there_are_no_answers(smol, rows, is_prompts, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", rows)
    assert samples(smol, file, *DISTILL) == samples(smol, file, *([GRPO] if is_prompts else []))


def test_distillation_refuses_to_mix_prompts_with_answers(smol, tmp_path):
    first = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "2+2?", "answer": "4"}])
    second = write_jsonl(tmp_path / "b.jsonl", [{"prompt": "Hi"}])
    both = f"[{first},{second}]"
    assert "set objective.answers=student" in run_data(smol, both, *DISTILL, status=2).stderr
    assert len(samples(smol, both, *DISTILL, "objective.answers=student")) == 2
    assert "validation: " in run_data(smol, second, *DISTILL, f"data.validation={first}").stderr
