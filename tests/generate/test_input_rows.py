"""`generate --input`, against transformers and the samples of training."""

import json

import openpyxl
import pandas as pd
import pytest
import torch
from harness import shardtune
from letters import make_talkative_model
from reference import load_model, write_lines
from transformers import AutoModelForSequenceClassification, AutoTokenizer

QUESTIONS = ["one", "a longer, second one", "one", "4"]
TOKENS = 10


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return make_talkative_model(tmp_path_factory.mktemp("letters"), max_position_embeddings=512)


@pytest.fixture(scope="module")
def after(letters):
    """transformers' answer after these token ids."""
    model, tokenizer = load_model(letters), AutoTokenizer.from_pretrained(letters)

    def answer(ids):
        output = model.generate(torch.tensor([ids]), max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)

    return answer


@pytest.fixture(scope="module")
def expected(letters, after):
    tokenizer = AutoTokenizer.from_pretrained(letters)
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    answers = [after(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]) for chat in chats]
    assert len(set(answers)) == 3
    return answers


def lines(model, file, *words):
    printed = shardtune("generate", model, "--input", file, "--max-tokens", TOKENS, *words).stdout
    return [json.loads(line) for line in printed.splitlines()]


def answers(model, file, *words):
    return [line["answer"] for line in lines(model, file, *words)]


def untrained_run(letters, file, *words):
    run = file.parent / "run"
    shardtune(
        "train", f"model={letters}", f"data.train={file}", "train.steps=1", "optimizer.lr=0", f"output={run}", *words
    )
    return run


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.json", "a.parquet", "a.xlsx", "a.txt", "tabs.txt"])
def test_each_row_of_any_file_gets_its_answer(letters, expected, tmp_path, name):
    frame, file = pd.DataFrame({"Question": QUESTIONS, "id": range(4)}), tmp_path / name
    {
        "a.csv": lambda: frame.to_csv(file, index=False),
        "a.jsonl": lambda: frame.to_json(file, orient="records", lines=True),
        "a.json": lambda: frame.to_json(file, orient="records"),
        "a.parquet": lambda: frame.to_parquet(file),
        "a.xlsx": lambda: frame.to_excel(file, index=False),
        "a.txt": lambda: file.write_text("\n".join(QUESTIONS) + "\n"),
        "tabs.txt": lambda: frame.to_csv(file, index=False, sep="\t"),
    }[name]()
    assert lines(letters, file, "--batch", 3) == [{"answer": text, "finish_reason": "length"} for text in expected]


@pytest.mark.parametrize(
    "row",
    [
        lambda text: {"prompt": text, "answer": "unseen"},
        lambda text: {"text": text},
        lambda text: {"messages": [user(text)]},
        lambda text: {"messages": [user(text), assistant("unseen")]},
        lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "unseen"}]},
        lambda text: {"prompt": text, "chosen": "unseen", "rejected": "nor this"},
        lambda text: {"chosen": [user(text), assistant("unseen")], "rejected": [user(text), assistant("no")]},
    ],
)
def test_no_answer_is_shown_to_the_model(letters, expected, tmp_path, row):
    assert answers(letters, write_lines(tmp_path / "rows.jsonl", map(row, QUESTIONS))) == expected


@pytest.mark.parametrize(
    ("rows", "answer", "words"),
    [
        (
            [{"title": "a", "question": "not this", "body": "b c", "reply": "d"}] * 2,
            "reply",
            ["data.prompt=[title,body]", "data.answer=reply", "data.system_prompt=Be brief.", "data.replace=c=z"],
        ),
        (
            [{"instruction": "a", "input": "", "output": "b"}, {"instruction": "c", "input": "d", "output": "e"}],
            "output",
            [],
        ),
        ([{"system": "S", "context": "c", "question": "q", "history": [["h", "i"]], "answer": "a"}], "answer", []),
        (
            [{"id": 1, "up": None, "prompt": "a", "answer": "b"}, {"id": 2, "up": 1, "prompt": "c", "answer": "d"}],
            None,
            ["data.parent=up"],
        ),
        ([{"input_ids": [1, 9, 8, 7, 20, 21], "labels": [-100, -100, -100, -100, 20, 21]}], None, []),
    ],
)
def test_a_run_is_prompted_as_it_was_trained(letters, after, tmp_path, rows, answer, words):
    file = write_lines(tmp_path / "train.jsonl", rows)
    words = [*words, "data.shuffle=false", "data.train_on=last_answer"] if "input_ids" not in rows[0] else words
    samples = shardtune("data", f"model={letters}", f"data.train={file}", *words, "--json").stdout.splitlines()
    starts = []
    for sample in map(json.loads, samples):
        first_trained = next(index for index, label in enumerate(sample["labels"]) if label != -100)
        starts.append(sample["input_ids"][:first_trained])
    run = untrained_run(letters, file, *words)
    unanswered = [{name: cell for name, cell in row.items() if name != answer} for row in rows]
    assert answers(run, write_lines(tmp_path / "new.jsonl", unanswered)) == [after(ids) for ids in starts]


def test_a_file_has_all_of_the_runs_columns_or_none(letters, expected, tmp_path):
    (tmp_path / "train.csv").write_text("title|body|reply\na|b|c\n")
    run = untrained_run(
        letters, tmp_path / "train.csv", "data.prompt=[title,body]", "data.answer=reply", "data.delimiter=|"
    )
    (tmp_path / "commas.csv").write_text("body,title\nb,a\n")
    assert answers(run, tmp_path / "commas.csv") == answers(run, tmp_path / "train.csv")
    assert answers(run, write_lines(tmp_path / "usual.jsonl", [{"prompt": "one"}])) == expected[:1]
    other = write_lines(tmp_path / "other.jsonl", [{"title": "not this", "q": "one"}])
    assert answers(run, other, "data.prompt=q") == expected[:1]
    half = write_lines(tmp_path / "half.jsonl", [{"title": "a", "prompt": "one"}])
    assert '"body"' in shardtune("generate", run, "--input", half, status=2).stderr


def test_a_row_without_an_answer_keeps_its_line(letters, expected, tmp_path):
    rows = [["question", "id"], ["one", 1], [None, None], [None, 2], [None, None], ["x" * 600, 3], ["4", 4]]
    (tmp_path / "a.csv").write_text("".join(",".join(str(cell or "") for cell in row) + "\n" for row in rows))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for name in ("a.csv", "a.xlsx"):
        found = lines(letters, tmp_path / name)
        assert [line["answer"] for line in found] == [expected[0], None, None, None, None, expected[3]]
        errors = [line["error"] for line in found if line["answer"] is None]
        assert all(name in error for error in errors) and "is empty" in errors[1] and "604 tokens" in errors[3]


def test_an_empty_row_under_a_workbooks_header_keeps_its_line(letters, expected, tmp_path):
    book = openpyxl.Workbook()
    for row in (["question", "id"], [None, None], ["one", 1]):
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    assert [line["answer"] for line in lines(letters, tmp_path / "a.xlsx")] == [None, expected[0]]


def test_a_bad_row_is_refused_before_any_answer(letters, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"prompt": "one"}] * 40 + [{"other": "two"}])
    refused = shardtune("generate", letters, "--input", file, status=2)
    assert refused.stdout == "" and "line 41" in refused.stderr
    (tmp_path / "headless.csv").write_text("one\ntwo\n")
    assert "data.prompt" in shardtune("generate", letters, "--input", tmp_path / "headless.csv", status=2).stderr
    (tmp_path / "empty.csv").touch()
    assert "no rows" in shardtune("generate", letters, "--input", tmp_path / "empty.csv", status=2).stderr
    assert "--input FILE" in shardtune("generate", letters, status=2).stderr


def test_the_flags_apply_and_the_batch_does_not_matter(letters, expected, tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"prompt": question} for question in QUESTIONS])
    flags = ["--temperature", 2, "--seed", 3, "--system", "Shout."]
    sampled = answers(letters, file, *flags)
    assert sampled == answers(letters, file, *flags, "--batch", 1) and sampled[0] != sampled[2]

    def alone(*words):
        return shardtune("generate", letters, "--prompt", "one", "--max-tokens", TOKENS, *words).stdout[:-1]

    assert sampled[0] == alone(*flags)
    assert answers(letters, file, "--raw")[0] == alone("--raw") != expected[0]
    stop = expected[1][3:5]
    assert lines(letters, file, f"--stop={stop}")[1] == {"answer": expected[1].split(stop)[0], "finish_reason": "stop"}


@pytest.mark.parametrize(
    ("objective", "labels"), [("classification", ["no", "yes"] * 2), ("regression", [1, 20, 3, 40])]
)
def test_a_head_labels_whole_texts_as_transformers_does(letters, tmp_path, objective, labels):
    file = write_lines(
        tmp_path / "a.jsonl", [{"review": text, "label": label} for text, label in zip(QUESTIONS, labels, strict=True)]
    )
    run = untrained_run(letters, file, f"objective.name={objective}", "optimizer.lr=1e-2", "data.max_length=4")
    model = AutoModelForSequenceClassification.from_pretrained(run / "model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    new = write_lines(tmp_path / "new.jsonl", [{"id": 7, "review": text} for text in QUESTIONS])
    printed = shardtune("generate", run, "--input", new, "--batch", 3).stdout.splitlines()
    for text, line in zip(QUESTIONS, map(json.loads, printed), strict=True):
        with torch.no_grad():
            logits = model(**tokenizer(text, return_tensors="pt")).logits[0]
        if objective == "regression":
            assert line == {"answer": pytest.approx(logits.item(), rel=1e-4)}
        else:
            assert line["answer"] == model.config.id2label[logits.argmax().item()]
            assert list(line["probabilities"].values()) == pytest.approx(logits.softmax(0).tolist(), abs=1e-5)
