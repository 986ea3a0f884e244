"""Sample data sets, Hub data sets and mixes in Chromium, and searching and checking their rows."""

import json
import shlex

import pytest
import yaml
from browser import button, enter, field, link, open_page, region, status, title, watched_page
from playwright.sync_api import expect

CARD = b"""---
configs:
- {config_name: en, data_files: [{split: train, path: en/train.csv}, {split: test, path: en/test.csv}]}
- {config_name: fr, data_files: [{split: cours, path: fr/a.csv}, {split: examen, path: fr/b.csv}]}
---
"""


def table_of(word, count=8):
    return ("question,answer\n" + "".join(f"{word} {n}?,{n}.\n" for n in range(count))).encode()


@pytest.fixture
def page(suggesting, stand_in):
    files = {"en/train.csv": "Why", "en/test.csv": "Who", "fr/a.csv": "Quoi", "fr/b.csv": "Qui"}
    stand_in.publish("datasets/me/rows", {"README.md": CARD} | {name: table_of(word) for name, word in files.items()})
    with watched_page(suggesting, allowed=["status of 400"]) as opened:
        opened.goto("/#/data")
        yield opened


def settings_in_form(page):
    button(page, "Train on this").click()
    expect(region(page, "the command")).to_contain_text("data.train")
    return dict(word.split("=", 1) for word in shlex.split(region(page, "the command").text_content()) if "=" in word)


def finish_run(page, served):
    button(page, "Start training").click()
    expect(status(page)).to_have_text("Finished")
    (run,) = served.runs().values()
    return yaml.safe_load((served.workspace / run["path"] / "recipe.yaml").read_text())["data"]


def answer_dialog(page, opener, label, text):
    button(page, opener).click()
    field(page.get_by_role("dialog"), label).fill(text)
    page.keyboard.press("Enter")


def test_a_hub_data_set_goes_from_its_id_to_a_finished_run(page, served, stand_in):
    answer_dialog(page, "From the Hub", "Data set", "me/absent")
    expect(region(page, "me/absent").locator(".notice.bad")).to_be_visible()
    answer_dialog(page, "From the Hub", "Data set", "me/rows")
    expect(field(page, "Split").get_by_role("option")).to_have_text(["test", "train"])
    field(page, "Config").select_option("fr")
    expect(field(page, "Split")).to_have_value("cours")
    assert stand_in.files_requested() == {"README.md"}
    button(page, "Download").click()
    expect(region(page, "Rows")).to_contain_text("Quoi 3?")
    field(page, "Held-out rows").select_option(label="The split “examen”")
    settings_in_form(page)

    link(page, "See its columns and samples").click()
    expect(page.get_by_role("article").first).to_contain_text("Quoi 0?")
    expect(field(page, "Config")).to_have_value("fr")
    settings_in_form(page)
    data = finish_run(page, served)
    assert [data[key] for key in ("train", "subset", "split", "validation_split")] == [
        "me/rows",
        "fr",
        "cours",
        "examen",
    ]
    assert not [name for name in stand_in.files_requested() if name.startswith("en/")]

    page.goto("/#/data?file=data/questions.csv")
    settings = settings_in_form(page)
    assert settings["data.validation"] == "0.1" and not {"data.subset", "data.split", "data.validation_split"} & set(
        settings
    )


def test_a_mix_is_made_edited_and_trained(page, served):
    (served.workspace / "data/help, desk.csv").write_text(
        "Topic: area,Ticket,Reply\n" + "".join(f"t,Help {n}!,Yes.\n" for n in range(6))
    )
    page.goto("/#/data?file=data/questions.csv")
    answer_dialog(page, "Mix with…", "File or Hub data set", "data/help, desk.csv")
    desk = page.get_by_role("group", name="help, desk.csv")
    expect(region(page, "Mix")).to_contain_text("Choose a column of help, desk.csv")
    expect(button(page, "Train on this")).to_be_disabled()
    for label, column in [("Prompt", "Ticket"), ("Answer", "Reply"), ("Context (optional)", "Topic: area")]:
        field(desk, label).select_option(column)
    enter(desk, "Weight", "0")
    expect(region(page, "Mix")).to_contain_text("a weight above 0")
    enter(desk, "Weight", "2,5")
    answer_dialog(page, "Add a source", "File or Hub data set", "me/rows")
    button(page, "Download").click()
    expect(region(page, "Samples").locator(".stats")).to_contain_text("Samples38")
    field(page, "Search the rows").fill("help 4")
    expect(region(page, "Rows").get_by_role("row")).to_have_count(2)
    expect(region(page, "Rows")).to_contain_text("data/help, desk.csv, line 6")
    settings_in_form(page)

    link(page, "See its columns and samples").click()
    expect(field(desk, "Weight")).to_have_value("2.5")
    expect(field(desk, "Context (optional)")).to_have_value("Topic: area")
    button(page, "Remove questions.csv from the mix").click()
    expect(region(page, "Samples").locator(".stats")).to_contain_text("Samples14")
    page.reload()
    expect(page.get_by_role("list", name="Data files")).to_contain_text("Mix of help, desk.csv and rows")
    expect(region(page, "Samples").locator(".stats")).to_contain_text("Samples14")
    assert not {"data.prompt", "data.answer", "data.format"} & set(settings_in_form(page))
    read = {"format": "prompt_answer"}
    assert finish_run(page, served)["train"] == [
        read | {"path": "data/help, desk.csv", "weight": 2.5, "prompt": ["Topic: area", "Ticket"], "answer": "Reply"},
        read | {"path": "me/rows", "subset": "en", "prompt": "question", "answer": "answer"},
    ]


def test_a_sample_brings_its_task_and_the_next_data_drops_it(page):
    button(page, "Use this: Sums").click()
    expect(page.get_by_role("article").first).to_contain_text("Expected: 12")
    expect(region(page, "Check of the rows")).to_contain_text("No duplicates")
    settings = settings_in_form(page)
    assert (settings["data.train"], settings["objective.reward"]) == ("data/sample-sums.csv", "number")
    open_page(page, "Data")
    page.get_by_role("link", name="questions.csv").click()
    assert not [key for key in settings_in_form(page) if key.startswith("objective.")]
    expect(title(page)).to_have_text("New run")


def test_rows_are_searched_and_checked(page, served):
    rows = [{"question": f"What follows {n}?", "answer": f"It is {n + 1}."} for n in range(1500)]
    rows += [{"question": "<b>Café</b> (open)?", "answer": answer} for answer in ("Yes.", "No.", "No.")]
    (served.workspace / "data/many.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    page.goto("/#/data?file=data/many.jsonl")
    pager, found = page.locator(".row-browser .pager"), region(page, "Rows")
    expect(pager).to_have_text("1–20 of 1,020+")
    field(page, "Search the rows").fill("follows 14")
    expect(found.get_by_role("row").nth(1)).to_contain_text("line 14")
    button(page, "Next rows").click()
    expect(pager).to_contain_text("21–40 of")
    field(page, "Search the rows").fill("CAFÉ (open")
    expect(pager).to_have_text("1–3 of 3")
    expect(found.get_by_role("row").nth(1).locator("mark")).to_have_text(["Café", "(open"])
    field(page, "Search the rows").fill("nowhere")
    expect(page.get_by_text("No row has “nowhere”")).to_be_visible()

    contradiction, duplicate = (region(page, "Check of the rows").locator(".finding").nth(n) for n in range(2))
    expect(contradiction).to_contain_text("<b>Café</b> (open)?line 1501Yes.line 1502; line 1503No.")
    expect(duplicate).to_contain_text("1 row is the same as an earlier one")
    (served.workspace / "data/held.csv").write_text("question,answer\nWhat follows 7?,8\n")
    page.reload()
    field(page, "Held-out rows").select_option(label="data/held.csv")
    expect(region(page, "Check of the rows")).to_contain_text("data/held.csv, line 2 (held out)")
