"""Answers that are labelled as good or bad, for KTO."""

import json
from types import SimpleNamespace

import pytest
from accelerate import PartialState
from chat_data import chat, reference_tokenizer, run_data, samples, samples_and_log, write, write_jsonl
from datasets import ClassLabel, Dataset
from trl import KTOTrainer
from vocabularies import byte_level_tokenizer, sentencepiece_tokenizer

KTO = "objective.name=kto"
TURNS = chat("Hi", "Hello", "2+2?")
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("4", "It is 5."))
CONVERSATIONAL = {
    "unpaired": [
        {"prompt": TURNS, "completion": [GOOD], "label": True},
        {"prompt": TURNS[:1], "completion": [*TURNS[1:], BAD], "label": False},
    ],
    "pairs": [{"prompt": TURNS, "chosen": [GOOD], "rejected": [BAD]}],
    "whole chats": [{"chosen": [*TURNS, GOOD], "rejected": [*TURNS, BAD]}],
}
STANDARD = {
    "unpaired": [
        {"prompt": "The sky is", "completion": " blue.", "label": True},
        {"prompt": "What is th", "completion": "at?", "label": False},
        {"prompt": "It was ", "completion": "the end", "label": True},
    ],
    "pairs": [{"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}],
    "whole texts": [{"chosen": "It is the café.", "rejected": "It is the cafè or that."}],
}


@pytest.fixture(scope="module")
def smol():
    return byte_level_tokenizer()


def as_in_trl(model, rows):
    PartialState()
    tokenizer = reference_tokenizer(model)
    trainer = SimpleNamespace(_tokenizer=tokenizer, calculate_KL=False)
    arguments = SimpleNamespace(dataset_num_proc=None, max_length=None)
    return [
        {
            "input_ids": row["prompt_ids"] + row["completion_ids"],
            "labels": [-100] * len(row["prompt_ids"]) + row["completion_ids"],
            "label": int(row["label"]),
        }
        for row in KTOTrainer._prepare_dataset(trainer, Dataset.from_list(rows), tokenizer, arguments, "eval")
    ]


def labelled(*labels, column="label"):
    return [{"prompt": f"Q{i}", "completion": "A", column: label} for i, label in enumerate(labels)]


def labels_of(model, file, *overrides):
    return [sample["label"] for sample in samples(model, file, KTO, *overrides)]


@pytest.mark.parametrize("shape", CONVERSATIONAL)
def test_chats_have_trls_tokens(smol, shape, tmp_path):
    rows = CONVERSATIONAL[shape]
    assert samples(smol, write_jsonl(tmp_path / "a.jsonl", rows), KTO) == as_in_trl(smol, rows)


@pytest.mark.parametrize("model", [byte_level_tokenizer, sentencepiece_tokenizer])
@pytest.mark.parametrize("shape", STANDARD)
def test_texts_without_a_template_have_trls_tokens(model, shape, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", STANDARD[shape])
    assert samples(model(), file, KTO, "data.template=none") == as_in_trl(model(), STANDARD[shape])


def test_other_shapes_give_the_same_samples(smol, tmp_path):
    sides = [(GOOD, True), (BAD, False)]
    expected = as_in_trl(smol, [{"prompt": TURNS, "completion": [side], "label": tag} for side, tag in sides])
    start = expected[0]["labels"].count(-100)
    for rows in (
        [{"messages": [*TURNS, side], "kto_tag": tag} for side, tag in sides],
        [{"instruction": "2+2?", "output": s["content"], "history": [["Hi", "Hello"]], "kto_tag": t} for s, t in sides],
        expected,
        [
            {"prompt_ids": row["input_ids"][:start], "completion_ids": row["input_ids"][start:], "label": row["label"]}
            for row in expected
        ],
    ):
        assert samples(smol, write_jsonl(tmp_path / "a.jsonl", rows), KTO) == expected


def test_labels_as_people_type_them(smol, tmp_path):
    words = ["TRUE", "False", "1", "0", "1.0", "0.0", " Yes ", "NO", "Good.", "bad", "👍🏽", "👎", "WAHR", "FALSCH"]
    words += ["Thumbs Up", "thumbs_down", "thumbs-up", "down"]
    lines = [f"Q{i};A;{word}" for i, word in enumerate([*words, "", "N/A"])]
    file = write(tmp_path / "a.csv", "\n".join(["Question;Answer;Feedback", *lines]))
    found, log = samples_and_log(smol, file, KTO)
    assert [sample["label"] for sample in found] == [1, 0] * 9
    assert 'labelled by "Feedback"): 18 samples (9 good, 9 bad)' in log
    assert "skipped 2 rows with no label" in log
    assert "trained, labelled bad ---" in run_data(smol, file, KTO).stdout
    other = write_jsonl(tmp_path / "a.jsonl", labelled(1, -1, column="ok"))
    assert labels_of(smol, other, "data.label=OK") == [1, 0]


def test_numbers_stand_for_the_names_that_a_file_gives_them(smol, tmp_path):
    rows = Dataset.from_list(labelled(0, 1, -1, 0)).cast_column("label", ClassLabel(names=["good", "bad"]))
    rows.to_parquet(tmp_path / "a.parquet")
    assert labels_of(smol, tmp_path / "a.parquet") == [1, 0, 1]


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (labelled(True, "maybe"), [], 'line 2: "label" is "maybe", which is neither good nor bad'),
        (labelled(1, 0, -1), [], "line 3: the labels include both 0 and -1"),
        (labelled(True, False, column="ok"), [], "there is no column named label"),
        (labelled(True, False), ["data.label=none"], "name it with data.label"),
        (labelled(True, False), ["data.train_on=all"], "would have kto judge the prompt"),
        (labelled(True, None), [], "no answer labelled as bad, and 1 row with no label"),
        ([*labelled(True), {"prompt": "Q", "completion": "", "label": False}], [], "none is left to train on"),
        ([{"text": "A", "label": True}], [], "kto needs a prompt and an answer"),
        ([{"prompt": "Q", "completion": "A", "label": True, "kto_tag": False}], [], "could be the label"),
    ],
)
def test_what_is_refused(smol, rows, overrides, message, tmp_path):
    assert message in run_data(smol, write_jsonl(tmp_path / "a.jsonl", rows), KTO, *overrides, status=2).stderr


def test_one_kind_of_label_is_enough(smol, tmp_path):
    found, log = samples_and_log(smol, write_jsonl(tmp_path / "a.jsonl", labelled(False, False)), KTO)
    assert len(found) == 2
    assert "is labelled as bad; kto learns best from both kinds" in log


def test_both_answers_of_a_pair_are_held_out_together_and_mix_with_single_ones(smol, tmp_path):
    pairs = [{"prompt": f"Pick {i}", "chosen": "this", "rejected": "that"} for i in range(10)]
    file = write_jsonl(tmp_path / "a.jsonl", pairs)
    found, log = samples_and_log(smol, file, KTO, "data.validation=0.3")
    prompts = [json.dumps(sample["input_ids"][: sample["labels"].count(-100)]) for sample in found]
    assert [sample["label"] for sample in found] == [1, 0] * 7
    assert prompts[::2] == prompts[1::2]
    assert "held out 6 samples (3 good, 3 bad)" in log
    single = write_jsonl(tmp_path / "b.jsonl", labelled(False, False))
    assert labels_of(smol, f"[{file},{single}]") == [1, 0] * 10 + [0, 0]
