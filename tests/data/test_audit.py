"""Duplicates, contradictions, outliers and shared rows, as the `data` verb reports them."""

import json
import random
from collections import Counter, defaultdict

import pandas as pd
import pytest
from chat_data import chat, run_data, write, write_jsonl
from vocabularies import byte_level_tokenizer


@pytest.fixture(scope="module")
def findings():
    model = byte_level_tokenizer()

    def of(file, *settings):
        report = json.loads(run_data(model, file, *settings, "--report").stdout)
        return {finding["kind"]: finding for finding in report["findings"]}

    return of


def told(finding):
    """Each example as its prompt, and the answer and places of each version."""
    return [
        (example["prompt"], *((version["answer"], version["places"]) for version in example["versions"]))
        for example in finding["examples"]
    ]


def plain_rows(count):
    return [{"question": f"What follows {n}?", "answer": f"It is {n + 1}."} for n in range(count)]


ROWS = [("Why?", "So."), ("Who?", "Her."), ("When?", ""), ("why? ", "so."), ("Who?", "Him."), ("Why?", "So.")]


@pytest.mark.parametrize(
    ("name", "place"),
    [("a.csv", "line {}"), ("a.jsonl", "line {}"), ("a.parquet", "row {}"), ("a.xlsx", "row {}")],
)
@pytest.mark.parametrize("validation", ["none", "0.4"])
def test_rows_are_numbered_as_their_file_has_them(findings, tmp_path, name, place, validation):
    frame, file = pd.DataFrame(ROWS, columns=["question", "answer"]), tmp_path / name
    {
        ".csv": lambda: frame.to_csv(file, index=False),
        ".jsonl": lambda: frame.to_json(file, orient="records", lines=True),
        ".parquet": lambda: frame.to_parquet(file),
        ".xlsx": lambda: frame.to_excel(file, index=False, engine="xlsxwriter"),
    }[file.suffix]()

    def places(*rows):
        return [place.format(row + (file.suffix in (".csv", ".xlsx"))) for row in rows]

    found = findings(file, f"data.validation={validation}")
    assert {kind: finding["count"] for kind, finding in found.items()} == {"contradiction": 2, "duplicate": 2}
    assert told(found["duplicate"]) == [("Why?", ("So.", places(1, 4, 6)))]
    assert told(found["contradiction"]) == [("Who?", ("Her.", places(2)), ("Him.", places(5)))]


def test_a_slice_and_cells_of_several_lines_keep_the_numbers(findings, tmp_path):
    file = write(tmp_path / "a.csv", 'question,answer\nA,B\nA,B\nC,"D\nE"\nA,B\n')
    assert told(findings(file, "data.split=[1:]")["duplicate"]) == [("A", ("B", ["line 3", "line 6 (row 4)"]))]


def test_the_counts_are_those_of_a_plain_tally(findings, tmp_path):
    dice = random.Random(0)
    rows = [(f"Q{dice.randrange(900)}", f"A{dice.randrange(2)}") for _ in range(1500)]
    found = findings(write_jsonl(tmp_path / "a.jsonl", [{"prompt": q, "answer": a} for q, a in rows]))
    answers = defaultdict(list)
    for question, answer in rows:
        answers[question].append(answer)
    assert found["contradiction"]["count"] == sum(len(given) for given in answers.values() if len(set(given)) > 1)
    assert found["duplicate"]["count"] == len(rows) - len(set(rows))
    largest = [count for _, count in Counter(rows).most_common(20)]
    assert [example["versions"][0]["count"] for example in found["duplicate"]["examples"]] == largest


@pytest.mark.parametrize(
    ("objective", "columns", "rows", "text", "versions"),
    [
        (
            "dpo",
            ["prompt", "chosen", "rejected"],
            [("P", "a", "b"), ("P", "b", "a"), ("P", "a", "c"), ("Q", "b", "a")],
            "1 pair of answers has each side preferred",
            ["“a” over “b”", "“b” over “a”"],
        ),
        (
            "kto",
            ["prompt", "completion", "label"],
            [("P", "a", True), ("P", "a", False), ("P", "b", False), ("Q", "a", False)],
            "1 answer has both a good and a bad label",
            ["a (labelled good)", "a (labelled bad)"],
        ),
        (
            "classification",
            ["text", "label"],
            [("P", "glad"), ("P", "sad"), ("Q", "sad")],
            "1 text has different labels",
            ["glad", "sad"],
        ),
        (
            "regression",
            ["text", "score"],
            [("P", 1.5), ("P", 2), ("Q", 2)],
            "1 text has different labels",
            ["1.5", "2"],
        ),
        (
            "grpo",
            ["question", "answer"],
            [("P", "1"), ("P", "2"), ("Q", "2")],
            "1 prompt has different expected answers",
            ["1", "2"],
        ),
    ],
)
def test_each_task_has_its_kind_of_contradiction(findings, tmp_path, objective, columns, rows, text, versions):
    file = write_jsonl(tmp_path / "a.jsonl", [dict(zip(columns, row, strict=True)) for row in rows])
    found = findings(file, f"objective.name={objective}", *["objective.reward=number"] * (objective == "grpo"))
    assert list(found) == ["contradiction"]
    assert found["contradiction"]["text"] == f"{text}, in 2 rows"
    assert told(found["contradiction"]) == [("P", (versions[0], ["line 1"]), (versions[1], ["line 2"]))]


def test_chats_that_only_open_alike_and_the_pieces_of_a_text_are_fine(findings, tmp_path):
    chats = [chat("Hi", "Hello", "Why?", "So."), chat("Hi", "Hello", "Who?", "Her."), chat("Hi", "Hey", "Why?", "No.")]
    assert findings(write_jsonl(tmp_path / "a.jsonl", [{"messages": one} for one in chats])) == {}
    assert findings(write(tmp_path / "a.txt", "la " * 2000), "data.max_length=16") == {}
    assert list(findings(write(tmp_path / "b.csv", "text\nla la\nla li\nla la\n"))) == ["duplicate"]


def test_outliers_come_worst_first_and_a_second_kind_of_row_is_none(findings, tmp_path):
    rows = [row | {"answer": row["answer"] + " And so on." * 6} for row in plain_rows(40)]
    rows[5]["question"] = "Read this: " + "word " * 400 + "What now?"
    rows[9]["answer"] *= 30
    rows[20]["answer"] = "It"
    found = findings(write_jsonl(tmp_path / "a.jsonl", rows))
    assert sorted(places for _, (_, places) in told(found["long"])) == [["line 10"], ["line 6"]]
    lengths = [example["versions"][0]["note"].split()[0].replace(",", "") for example in found["long"]["examples"]]
    assert int(lengths[0]) > int(lengths[1])
    cut = next(prompt for prompt, (_, places) in told(found["long"]) if places == ["line 6"])
    assert cut.startswith("Read this") and cut.endswith("What now?") and len(cut) < 250
    assert told(found["short"]) == [("What follows 20?", ("It", ["line 21"]))]

    hidden = [row | {"question": row["question"] + " Say." * 200} for row in rows[10:]]
    (example,) = findings(write_jsonl(tmp_path / "c.jsonl", hidden))["short"]["examples"]
    assert example["versions"][0]["note"].startswith("an answer of ")

    two_kinds = [row | {"answer": row["answer"] * (30 if n % 4 == 0 else 1)} for n, row in enumerate(plain_rows(40))]
    assert findings(write_jsonl(tmp_path / "b.jsonl", two_kinds)) == {}


def test_shared_rows_and_those_of_a_mix_name_their_files(findings, tmp_path):
    rows = plain_rows(5)
    train, more = write_jsonl(tmp_path / "a.jsonl", rows[:3]), write(tmp_path / "b.csv", "q,a\nWhat follows 0?,No.\n")
    held = write_jsonl(tmp_path / "held.jsonl", [rows[4], rows[1]])
    found = findings(
        f"[{{path: {train}, weight: 3}}, {{path: {more}, prompt: q, answer: a}}]", f"data.validation={held}"
    )
    assert list(found) == ["contradiction", "shared"]
    assert told(found["contradiction"]) == [
        ("What follows 0?", ("It is 1.", [f"{train}, line 1"]), ("No.", [f"{more}, line 2"]))
    ]
    assert told(found["shared"]) == [
        ("What follows 1?", ("It is 2.", [f"{train}, line 2"]), ("It is 2.", [f"{held}, line 2"]))
    ]


def test_the_verb_prints_them_with_advice_and_no_control_characters(tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "Why\x1b[2J?", "answer": "So."}] * 13)
    printed = " ".join(run_data(byte_level_tokenizer(), file).stdout.split())
    assert "12 rows are the same as an earlier one. A repeated row" in printed
    assert printed.endswith("line 9; line 10 and 3 more: So.") and "\x1b" not in printed
