"""Runs that learn from rewards, teachers and verdicts: set up, watched and compared in Chromium."""

import csv
import io
import statistics

import pytest
from browser import (
    button,
    chart,
    choose,
    downloaded,
    enter,
    field,
    link,
    open_page,
    region,
    row_of,
    setting,
    status,
    watched_page,
)
from chat_data import write_jsonl
from playwright.sync_api import expect

from studio import SHORT, lines_of

MARKUP = "<img src=x onerror=alert(1)>"
GRPO = {"objective.name": "grpo", "objective.reward": "[pattern,length]", "objective.reward_pattern": "[a-m]"}
GRPO |= {"objective.generations": "3", "objective.max_tokens": "6"}


@pytest.fixture
def page(served):
    # The planner refuses a draft that is half filled in, and the Hub lacks the model that is suggested.
    with watched_page(served, allowed=["status of 400"]) as opened:
        yield opened


def preview(page, served, rows, kind):
    write_jsonl(served.workspace / "data/rows.jsonl", rows)
    page.goto("/#/data?file=data/rows.jsonl")
    choose(page, "Known models", "models/letters")
    field(page, "Each row holds").select_option(label=kind)
    return page.get_by_role("article").first


def train(page, settings):
    button(page, "Train on this").click()
    enter(page, "Name", "mine")
    for key, value in (settings | {"train.steps": "4"}).items():
        if key == "objective.name":
            setting(page, key).select_option(value)
        else:
            setting(page, key).fill(value)
            page.keyboard.press("Tab")
    button(page, "Start training").click()
    expect(status(page)).to_have_text("Finished")
    link(page, "Charts").click()


def test_a_grpo_run_shows_its_rewards_and_completions(page, served):
    rows = [{"question": f"{MARKUP} {n}?", "answer": f"<b>{n}</b>"} for n in range(20)]
    sample = preview(page, served, rows, "A prompt to complete, for a reward")
    expect(sample.locator("pre")).to_have_text([f"<s><user>{MARKUP} 0?</s><assistant>", "Expected: <b>0</b>"])
    train(page, {key: value for key, value in GRPO.items() if key != "objective.name"})

    folder = served.workspace / "runs/mine"
    reward, held_out = (lines_of(folder / log)[-1]["reward"] for log in ("metrics.jsonl", "eval.jsonl"))
    titles = page.locator(".chart h2")
    expect(titles).to_contain_text(["Reward", "Validation reward", "Entropy", "Reward: pattern", "Reward: length"])
    assert titles.first.text_content() == "Reward" and "Validation loss" not in titles.all_text_contents()
    expect(chart(page, "Reward")).to_have_attribute("aria-valuetext", f"Step 4: Reward {reward:#.4g}")
    expect(page.locator(".run-figures")).to_contain_text(f"Validation reward{held_out:#.4g}")

    link(page, "Completions").click()
    field(page, "Step").select_option(label="Step 1")
    expect(page.get_by_text("wrote in step 1,")).to_be_visible()
    saved = lines_of(folder / "completions/step-1.jsonl")
    best_first = sorted(saved[:3], key=lambda line: -line["advantage"])
    group = page.get_by_role("article").first
    expect(group.locator("header")).to_contain_text(MARKUP)
    expect(group.locator("header")).to_contain_text(saved[0]["expected"])
    expect(group.locator("th")).to_have_text(["Completion", "Reward", "pattern", "length", "Advantage", "Tokens"])
    assert group.locator("td:first-child").all_text_contents() == [line["completion"] for line in best_first]
    shown = [float(text) for text in group.locator("td strong").all_text_contents()]
    assert shown == pytest.approx([line["reward"] for line in best_first], rel=1e-3)
    expect(page.locator("main :is(img, b)")).to_have_count(0)
    table = csv.DictReader(io.StringIO(downloaded(page, link(page, "CSV")).decode("utf-8-sig"), newline=""))
    assert [float(row["advantage"]) for row in table] == [line["advantage"] for line in saved]

    served.wait_for(served.submit("plain", SHORT | {"data.validation": "0.25"}), "finished")
    open_page(page, "Runs")
    expect(row_of(page, "mine").locator(".validation")).to_have_text(f"{held_out:#.4g}reward")
    for name in ("mine", "plain"):
        field(page, f"Select {name}").check()
    button(page, "Compare 2 selected").click()
    expect(region(page, "Results of each run")).to_contain_text("Validation reward")
    expect(chart(page, "Reward")).to_have_attribute("aria-valuetext", f"Step 4: mine {reward:#.4g}")
    expect(chart(page, "Validation loss").locator(".line")).to_have_count(1)
    link(page, "plain").click()
    expect(link(page, "Chat")).to_be_visible()
    expect(link(page, "Completions")).to_be_hidden()


@pytest.mark.parametrize(
    ("row", "kind", "seen", "settings", "name"),
    [
        ({"completion": "Yes", "label": False}, "An answer and whether it is good", "label undesirable", {}, "KTO"),
        ({"chosen": "Yes", "rejected": "No"}, "A better and a worse answer", "Yes", {"objective.name": "orpo"}, "ORPO"),
        (
            {"answer": "Yes"},
            "A prompt and its answer",
            "Yes",
            {"objective.name": "distill", "objective.teacher": "models/letters"},
            "Distillation",
        ),
    ],
)
def test_an_objective_starts_from_the_form_and_outlasts_another_look_at_the_data(
    page, served, row, kind, seen, settings, name
):
    rows = [{"prompt": f"Is it {n}?"} | row for n in range(20)]
    expect(preview(page, served, rows, kind)).to_contain_text(seen)
    train(page, settings)
    expect(page.locator(".run-header")).to_contain_text(name)
    expect(chart(page, "Validation loss").locator(".line")).to_have_count(1)

    expect(preview(page, served, rows, kind)).to_contain_text(seen)
    button(page, "Train on this").click()
    objective = served.runs()["mine"]["objective"]
    expect(region(page, "the command")).to_contain_text(f"objective.name={objective}")


def test_the_api_averages_rewards_pages_by_prompt_and_deletes_completions(served):
    run = served.submit("mine", SHORT | GRPO | {"objective.updates": "2", "train.steps": "8"})
    served.wait_for(run, "finished")
    folder = served.workspace / "runs/mine"
    steps = lines_of(folder / "metrics.jsonl")
    curves = served.get(f"{run}/metrics?points=2")["train"]
    for name in ("reward", "rewards/pattern", "entropy", "clipped"):
        means = [statistics.fmean(step[name] for step in half if name in step) for half in (steps[:4], steps[4:])]
        assert curves[name] == pytest.approx(means, abs=1e-6)

    answer = served.get(f"{run}/completions?step=1&offset=1&limit=2")
    saved = lines_of(folder / "completions/step-1.jsonl")
    assert (answer["step"], answer["total"]) == (1, 4)
    shared = ("group", "prompt", "expected")
    lines = [{name: group[name] for name in shared} | one for group in answer["groups"] for one in group["completions"]]
    assert lines == saved[3:9]
    assert "no completions of step 99" in served.get(f"{run}/completions?step=99", status=404)["message"]

    served.call("DELETE", run)
    assert not folder.exists()
