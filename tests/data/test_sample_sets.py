"""The synthetic data sets that the program makes."""

import csv
import io
import json
import re

import pytest
from chat_data import run_data, write
from harness import shardtune
from vocabularies import byte_level_tokenizer

NAMES = ["orders", "replies", "sums", "messages", "reviews", "sql"]


def rows_of(name):
    return list(csv.reader(io.StringIO(shardtune("sample", name).stdout)))[1:]


@pytest.fixture(scope="module")
def listed():
    return dict(re.findall(r"^(\w+) +(.*(?:\n .*)*)", shardtune("sample").stdout, re.MULTILINE))


@pytest.mark.parametrize("name", NAMES)
def test_each_is_clean_and_loads_with_its_settings(listed, name, tmp_path):
    assert list(listed) == NAMES and listed[name].startswith("Synthetic")
    file = write(tmp_path / "rows.csv", shardtune("sample", name).stdout)
    settings = [word for word in listed[name].split() if "=" in word]
    report = json.loads(run_data(byte_level_tokenizer(), file, *settings, "--report").stdout)
    assert report["problems"] == report["findings"] == []
    rows = rows_of(name)
    assert report["train"]["samples"] + report["validation"]["samples"] == len({row[0] for row in rows}) == len(rows)
    assert report["validation"]["samples"] == round(len(rows) / 10)


def test_the_answers_follow_from_the_questions():
    for question, answer in rows_of("sums"):
        assert sum(map(int, re.findall(r"\d+", question))) == int(answer)
    for question, slip in rows_of("orders"):
        count, drink, size, where = re.fullmatch(r"(\d) x (.+), (.+), (.+)", slip).groups()
        assert f"{['one', 'two', 'three', 'four', 'five'][int(count) - 1]} {size} {drink}" in question
        assert (where == "takeaway") == bool(re.search("to go|take away|the road", question))


def test_an_unknown_name_gets_the_list():
    assert ", ".join(NAMES) in shardtune("sample", "order", status=2).stderr
