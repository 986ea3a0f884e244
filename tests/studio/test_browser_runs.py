"""Making, comparing and watching runs in Chromium."""

import json
import re
import shutil

import pytest
from browser import (
    button,
    chart,
    choose,
    downloaded,
    enter,
    field,
    give_file,
    link,
    open_page,
    page_of,
    region,
    row_of,
    status,
    title,
    unzipped,
    watched_page,
)
from harness import ROOT
from playwright.sync_api import expect
from processes import wait_until

from studio import ENDLESS, SHORT, lines_of

RECIPE = "model: models/letters\ndata: {train: data/questions.csv}\ntrain: {steps: 6, batch: 4}\nlora: {rank: 2}\n"


@pytest.fixture
def page(suggesting):
    with watched_page(suggesting) as opened:
        yield opened


def test_an_imported_recipe_becomes_a_grid_that_is_compared(page, tmp_path):
    (tmp_path / "mine.yaml").write_text(RECIPE)
    page.goto("/#/new")
    give_file(page, "Import a recipe", tmp_path / "mine.yaml")
    expect(field(page, "LoRA rank")).to_have_value("2")
    enter(page, "Name", "grid")
    enter(page, "Learning rate", "1e-3")
    button(page, "Try another value of Learning rate").click()
    enter(page, "Learning rate, value 2", "3e-2")
    expect(region(page, "the command")).to_contain_text(re.compile("optimizer.lr=1e-3.*optimizer.lr=3e-2", re.S))
    button(page, "Start 2 runs").click()

    for name in ("grid lr=1e-3", "grid lr=3e-2"):
        expect(status(row_of(page, name))).to_have_text("Finished")
        field(page, f"Select {name}").check()
    button(page, "Compare 2 selected").click()
    expect(chart(page, "Training loss").locator(".line")).to_have_count(2)
    cells = region(page, "Settings of each run").get_by_role("cell")
    expect(cells).to_have_text(["Learning rate optimizer.lr", "0.03", "0.001"])
    field(page, "Differences only").uncheck()
    expect(cells.filter(has_text="models/letters")).to_have_count(2)
    button(page, "Remove grid lr=3e-2").click()
    expect(chart(page, "Training loss").locator(".line")).to_have_count(1)


def test_the_results_of_a_run_that_trains_keep_the_focus(page, served):
    page.goto(f"/#/compare?runs={served.submit('long', ENDLESS).rpartition('/')[2]}")
    results = region(page, "Results of each run")
    results.focus()
    expect(results).not_to_have_text(results.text_content())
    expect(results).to_be_focused()


def test_a_foreign_recipe_shows_where_it_differs(served, tmp_path):
    h2o = "problem_type: text_causal_language_modeling\nllm_backbone: acme/giant\nenvironment: {seed: 2}\n"
    (tmp_path / "cfg.yaml").write_text(
        h2o + "dataset: {train_dataframe: data/questions.csv}\ntraining: {lora_r: 512}\n"
    )
    # The stand-in Hub lacks the recipe's model, so the planner refuses.
    with watched_page(served, allowed=["/api/plan"]) as page:
        page.goto("/#/new")
        give_file(page, "Import a recipe", tmp_path / "cfg.yaml")
        expect(field(page, "LoRA rank")).to_have_value("512")
        expect(page.locator(".notice.warning").filter(has_text="environment.seed=2 differs")).to_be_visible()
        expect(field(page, "Model")).to_have_accessible_description(re.compile("acme/giant"))


def test_a_run_is_copied_renamed_and_deleted(page, served):
    first = served.submit("first", SHORT | {"lora.rank": "2", "lora.targets": "[q_proj,v_proj]"})
    page.goto("/#/new")
    button(page, "Copy a run").click()
    button(page, "Copy").click()
    expect(field(page, "Name")).to_have_value("first copy")
    button(page, "Start training").click()
    expect(status(page)).to_have_text("Finished")
    assert served.get(f"/api/runs/{served.runs()['first copy']['id']}")["settings"] == served.get(first)["settings"]
    link(page, "Settings").click()
    assert downloaded(page, link(page, "Recipe")) == (served.workspace / "runs/first-copy/recipe.yaml").read_bytes()
    link(page, "Export").click()
    wait_until((served.workspace / "runs/first-copy/reports/held-out.json").exists)
    adapter = unzipped(page, link(region(page, "Adapter"), "Download"))
    assert b"## Evaluation" in adapter.pop("README.md")
    assert adapter == {
        file.name: file.read_bytes() for file in (served.workspace / "runs/first-copy/adapter").iterdir()
    }

    open_page(page, "Runs")
    choose(page, "More actions for first copy", "Rename")
    enter(page, "Name", "second")
    button(page, "Rename").click()
    expect(link(page, "second")).to_be_visible()
    choose(page, "More actions for first", "Delete")
    button(page, "Cancel").click()
    assert set(served.runs()) == {"first", "second"}
    choose(page, "More actions for first", "Delete")
    button(page, "Delete").click()
    expect(link(page, "first")).to_have_count(0)

    link(page, "second").click()
    expect(title(page)).to_have_text("second")
    choose(page, "More actions for second", "Delete")
    button(page, "Delete").click()
    expect(link(page, "Add your data")).to_be_visible()
    assert list((served.workspace / "runs").iterdir()) == []


def test_a_failed_run_says_why_and_is_tried_again(page, served):
    page.goto(page_of(served.submit("early", SHORT | {"data.train": "data/later.csv"})))
    expect(page.locator(".notice")).to_contain_text(re.compile("The run failed.*data/later.csv"))
    shutil.copy(served.workspace / "data/questions.csv", served.workspace / "data/later.csv")
    button(page, "Try again").click()
    expect(status(page)).to_have_text("Finished")
    expect(page.locator(".notice")).to_have_count(0)


def test_the_timeline_shows_a_kill_and_the_heal(page, served):
    page.goto(page_of(served.submit("pair", ENDLESS, replicas=2), "replicas"))
    tracks = [page.get_by_role("img", name=f"replica-{index} took steps") for index in range(2)]
    for track in tracks:
        expect(track).to_be_visible()
    events = region(page, "Events").last
    expect(events.get_by_role("cell", name="replica-1").first).to_be_visible()
    button(page, "Kill replica-1").click()
    events.focus()

    def newest(event):
        rows = events.get_by_role("row", name=f"replica-1 {event}")
        return int(rows.first.get_by_role("cell").first.text_content().replace(",", ""))

    # One that joins late heals before the kill too.
    wait_until(lambda: newest("Was lost") <= newest("Healed from replica-0"))
    expect(tracks[1].locator(".marker.failure")).not_to_have_count(0)
    expect(tracks[1].locator(".marker.heal")).not_to_have_count(0)
    expect(tracks[0].locator(".span")).to_have_count(1)
    expect(events).to_be_focused()
    expect(status(page)).to_have_text("Running")


def test_the_page_waits_for_a_killed_studio(served):
    with watched_page(served, allowed=["net::ERR_"]) as page:
        page.goto(page_of(served.submit("long", ENDLESS)))
        expect(status(page)).to_have_text("Running")
        served.kill()
        expect(page.get_by_text("The studio cannot be reached")).to_be_visible()
        served.start()
        expect(page.get_by_text("The studio cannot be reached")).to_be_hidden()
        button(page, "Stop").click()
        expect(status(page)).to_have_text("Stopped")


def test_an_outage_fails_a_deletion_and_a_copy_at_once(served):
    run = served.submit("kept", SHORT)
    served.wait_for(run, "finished")
    with watched_page(served, allowed=["net::ERR_"]) as page:
        page.goto(page_of(run))
        expect(status(page)).to_have_text("Finished")
        served.kill()
        expect(page.get_by_text("The studio cannot be reached")).to_be_visible()
        choose(page, "More actions for kept", "Copy")
        expect(page.get_by_text("Try again when it is back")).to_be_visible()
        choose(page, "More actions for kept", "Delete")
        button(page, "Delete").click()
        expect(page.get_by_role("dialog")).to_contain_text("Try again when it is back")


def test_a_deletion_that_is_cancelled_during_a_slow_poll_is_never_sent(page, served):
    run = served.submit("kept", SHORT)
    served.wait_for(run, "finished")
    page.goto(page_of(run))
    expect(status(page)).to_have_text("Finished")
    held = []
    page.route(f"**{run}", lambda route: held.append(route))

    def next_request():
        # Playwright calls the route's handler only while it is called itself.
        wait_until(lambda: page.title() and held)
        return held.pop(0)

    slow_poll = next_request()
    choose(page, "More actions for kept", "Delete")
    button(page, "Delete").click()
    button(page, "Cancel").click()
    expect(page.locator("dialog", has_text="This deletes")).to_have_count(0)
    slow_poll.continue_()
    for _ in range(2):
        route = next_request()
        assert route.request.method == "GET"
        route.continue_()
    assert set(served.runs()) == {"kept"}


def test_200_runs_and_100000_steps_are_shown(page, served):
    runs = served.workspace / "runs"
    for name in ["long", *(f"run-{index}" for index in range(199))]:
        shutil.copytree(ROOT / "tests/fixtures/run-v1/run", runs / name)
    line = lines_of(runs / "long/metrics.jsonl")[0]
    with (runs / "long/metrics.jsonl").open("w") as log:
        log.writelines(json.dumps(line | {"step": n, "loss": 3 / n**0.2}) + "\n" for n in range(1, 100_001))

    page.goto("/")
    expect(status(page)).to_have_count(200)
    field(page, "Search runs").fill("long")
    expect(status(page)).to_have_count(1)
    link(page, "long").click()
    loss = chart(page, "Training loss")
    expect(loss).to_have_attribute("aria-valuetext", "Step 100000: Training loss 0.3000")
    assert 100 < len(loss.locator(".line").get_attribute("points").split()) <= 500


def test_a_queue_with_time_left_and_two_ways_to_stop(page, served):
    served.submit("first", ENDLESS)
    served.submit("second", ENDLESS)
    page.goto("/")
    first, second = row_of(page, "first"), row_of(page, "second")
    expect(first).to_contain_text(re.compile(r"of 1,000,000 · \d.* left"))
    expect(second).to_contain_text("Next to start")
    button(second, "Start now").click()
    expect(status(second)).to_have_text("Running")

    button(first, "Stop").dblclick(delay=150)
    expect(status(first)).to_have_text("Stopped")
    expect(page.get_by_role("dialog")).to_have_count(0)
    choose(page, "More actions for second", "Force stop")
    button(page, "Force stop").click()
    expect(status(second)).to_have_text("Stopped")
    assert [served.runs()[name]["has_weights"] for name in ("first", "second")] == [True, False]

    link(page, "first").click()
    expect(title(page)).to_have_text("first")
    choose(page, "More actions for first", "Delete")
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
