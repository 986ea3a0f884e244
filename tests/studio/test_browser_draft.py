"""A run that is being set up in Chromium keeps what the user gave it, and shows what it will do."""

import re
import shlex

import pytest
import xlsxwriter
from browser import button, choose, enter, field, give_file, link, open_page, region, title, watched_page
from mock_hub import TOKEN
from playwright.sync_api import expect

BASE = "model: models/letters\ntrain: {steps: 6, batch: 4}\n"


@pytest.fixture
def page(suggesting):
    with watched_page(suggesting, allowed=["status of 400"]) as opened:
        yield opened


@pytest.fixture
def imported(page, tmp_path):
    def bring(text):
        (tmp_path / "mine.yaml").write_text(BASE + text)
        page.goto("/#/new")
        give_file(page, "Import a recipe", tmp_path / "mine.yaml")
        expect(region(page, "the command")).to_contain_text("train.steps=6")

    return bring


def command(page):
    expect(region(page, "the command")).to_contain_text("shardtune")
    return shlex.split(region(page, "the command").text_content())


def visit_the_samples(page):
    link(page, "See its columns and samples").click()
    return page.get_by_role("article").first.locator("pre").first


def come_back(page):
    button(page, "Train on this").click()
    expect(title(page)).to_have_text("New run")


def test_the_samples_are_those_of_the_draft_and_leave_it_as_it_was(page, imported, served):
    (served.workspace / "data/notes.csv").write_text("question,answer,note\nWhy?,So.,Rain.\n")
    data = "train: data/notes.csv, prompt: [note, answer], answer: question, system_prompt: Hi, train_on: all"
    imported(f'data: {{{data}, prompt_separator: " "}}\n')
    assert "data.prompt_separator= " in command(page)
    enter(page, "Epochs", "2")
    expect(field(page, "Epochs")).to_have_accessible_description(re.compile("No effect now, as Steps is 6"))
    expect(region(page, "the command")).to_contain_text("train.epochs=2")
    before = command(page)

    sample = visit_the_samples(page)
    expect(sample.locator("mark")).to_contain_text("Hi</s><user>Rain. So.</s><assistant>Why?")
    expect(field(page, "Context (optional)")).to_have_value("note")
    come_back(page)
    assert command(page) == before


def test_a_new_mapping_keeps_the_objective_and_the_grid(page, imported, served):
    (served.workspace / "data/pairs.csv").write_text("prompt,chosen,rejected,worst\n" + "Hi,Yes,No,Never\n" * 4)
    imported("data: {train: data/pairs.csv}\nobjective: {name: simpo}\n")
    button(page, "Try another value of Model").click()
    enter(page, "Model, value 2", "./models/letters")
    expect(button(page, "Start 2 runs")).to_be_visible()
    visit_the_samples(page)
    field(page, "Worse answer").select_option("worst")
    come_back(page)
    words = command(page)
    assert words.count("objective.name=simpo") == words.count("data.rejected=worst") == 2


def test_columns_stay_for_a_file_that_has_them_and_go_for_one_that_does_not(page, imported, served):
    for name in ("sums", "more"):
        (served.workspace / f"data/{name}.csv").write_text("sum,outcome\n" + "1 + 1,2\n" * 4)
    imported("data: {train: data/sums.csv, prompt: sum, answer: outcome}\n")
    with page.expect_response("**/api/data/columns"):
        choose(page, "Suggestions for Training data", "data/more.csv")
    expect(region(page, "the command")).to_contain_text("data/more.csv")
    assert "data.prompt=sum" in command(page)
    choose(page, "Suggestions for Training data", "data/questions.csv")
    expect(page.get_by_text("have been reset: Prompt column, Answer column.")).to_be_visible()
    expect(region(page, "the command")).not_to_contain_text("data.prompt")
    expect(region(page, "Memory").locator(".badge")).to_have_text("Fits")


def test_a_grid_fits_only_if_all_its_runs_do(page, imported):
    imported("data: {train: data/questions.csv}\nlora: {rank: 4}\nparallel: {memory_limit: 400MiB, offload: none}\n")
    verdict = region(page, "Memory").locator(".badge")
    for _ in range(2):
        button(page, "Try another value of LoRA rank").click()
    enter(page, "LoRA rank, value 2", "8")
    expect(verdict).to_have_text("All fit")
    expect(button(page, "Start 2 runs")).to_be_visible()
    enter(page, "LoRA rank, value 3", "65536")
    expect(verdict).to_have_text("No room for 1 of 3")


def test_an_encoding_is_named_and_a_context_found(page, served):
    (served.workspace / "data/old.csv").write_bytes("instruction,context,response\n何,昔,今\n".encode("shift_jis"))
    page.goto("/#/data?file=data/old.csv")
    enter(page, "Encoding", "shift_jis")
    expect(region(page, "Rows")).to_contain_text("昔")
    expect(field(page, "Context (optional)")).to_have_value("context")
    come_back(page)
    assert {"data.encoding=shift_jis", "data.prompt=[context,instruction]"} <= set(command(page))


def test_a_workbook_is_uploaded_and_its_sheet_named(page, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
        for name in ("Old", "New"):
            sheet = book.add_worksheet(name)
            sheet.write_row(0, 0, ["prompt", "answer"])
            sheet.write_row(1, 0, ["Which?", f"The {name.lower()} one"])
    page.goto("/#/data")
    give_file(page, "Choose a file", tmp_path / "book.xlsx")
    expect(region(page, "book.xlsx")).to_contain_text('"Old", "New"')
    enter(page, "Sheet", "New")
    expect(region(page, "Rows")).to_contain_text("The new one")
    come_back(page)
    assert "data.sheet=New" in command(page)


def test_a_column_with_a_comma_and_quotes_is_joined(page, served):
    (served.workspace / "data/names.csv").write_text('"Name, ""first""",question,answer\nada,who,her\n')
    page.goto("/#/data?file=data/names.csv")
    field(page, "Context (optional)").select_option('Name, "first"')
    come_back(page)
    assert 'data.prompt=["Name, ""first""",question]' in command(page)
    page.goto("/#/data?file=data/names.csv")
    expect(field(page, "Context (optional)")).to_have_value('Name, "first"')


def test_a_token_opens_a_gated_model_and_private_data(page, served, stand_in, tmp_path):
    stand_in.publish("me/gated", served.workspace / "models/letters", access="gated")
    (tmp_path / "set").mkdir()
    (tmp_path / "set/train.csv").write_text("question,answer\nwho,her\n")
    stand_in.publish("datasets/me/set", tmp_path / "set", access="private")
    asked = {"settings": {"data.train": "me/set"}}
    served.post("/api/data/columns", asked, status=400)
    page.goto("/#/new")
    enter(page, "Model", "me/gated")
    expect(field(page, "Model")).to_have_accessible_description(re.compile("me/gated is gated.*Hub token"))
    expect(page.get_by_role("main")).not_to_contain_text("HF_TOKEN")
    button(page, "Enter a Hub token").click()
    page.get_by_role("dialog").get_by_label("Token").fill(TOKEN)
    page.keyboard.press("Enter")
    expect(region(page, "Memory").locator(".badge")).to_have_text("Fits")
    expect(field(page, "Model")).not_to_have_attribute("aria-invalid", "true")
    assert TOKEN not in page.content()
    assert served.post("/api/data/columns", asked)["columns"] == ["question", "answer"]


def test_an_upload_goes_on_while_another_page_is_shown(page, tmp_path):
    (tmp_path / "slow.csv").write_text("question,answer\na,b\n")
    held = []
    page.route("**/api/files/slow.csv", lambda route: held.append(route))
    page.goto("/#/data")
    give_file(page, "Choose a file", tmp_path / "slow.csv")
    open_page(page, "Runs")
    open_page(page, "Data")
    expect(page.get_by_role("progressbar", name="Uploading slow.csv")).to_be_visible()
    held[0].continue_()
    expect(page.get_by_role("list", name="Data files")).to_contain_text("slow.csv")
