"""A run is set up by names alone in Chromium, and the form starts only what can run."""

import re
import shlex

import pytest
from browser import (
    SUGGESTED_MODEL,
    button,
    choose,
    enter,
    field,
    option,
    region,
    setting,
    status,
    title,
    watched_page,
)
from playwright.sync_api import expect

from studio import ENDLESS, lines_of

FILES = {
    "classes": "text,label\n" + "".join(f"Is {n} odd?,{'yes' if n % 2 else 'no'}\n" for n in range(20)),
    "pairs": "prompt,chosen,rejected\n" + "".join(f"Is it {n}?,Yes,No\n" for n in range(20)),
}


@pytest.fixture
def page(suggesting):
    for name, text in FILES.items():
        (suggesting.workspace / f"data/{name}.csv").write_text(text)
    with watched_page(suggesting, allowed=["status of 400"]) as opened:
        opened.goto("/#/new")
        yield opened


def use_data(page, name):
    choose(page, "Suggestions for Training data", f"data/{name}.csv")
    expect(region(page, "the command")).to_contain_text(f"data/{name}.csv")


def give(page, key, value):
    setting(page, key).fill(value)
    page.keyboard.press("Tab")


def finish(page, served):
    """Returns the settings that the run was given."""
    enter(page, "Name", "mine")
    button(page, "Start training").click()
    expect(status(page)).to_have_text("Finished")
    return served.get(f"/api/runs/{served.runs()['mine']['id']}")["settings"]


def test_clicks_alone_lead_from_the_welcome_to_a_run_whose_time_was_told(page, served):
    page.goto("/")
    button(page, "Try it on a sample").click()
    for name in ("Teach answers", "LoRA", "Quick try"):
        expect(option(page, name)).to_be_checked()
    expect(field(page, "Model")).to_have_value(SUGGESTED_MODEL)
    expect(field(page, "Processes")).to_be_hidden()
    expect(region(page, "Time")).to_contain_text(re.compile(r"(Under a|About \d+) minutes?30 steps on this machine"))
    button(page, "Start training").click()
    expect(status(page)).to_have_text("Finished")
    (run,) = served.runs().values()
    assert run["steps"] == 30 and run["validation_loss"] is not None


def test_a_preference_run_is_chosen_by_name(page, served):
    option(page, "Learn preferences").check()
    use_data(page, "pairs")
    option(page, "Quick try").check()
    option(page, "All weights").check()
    expect(option(page, "Quick try")).to_be_checked()
    settings = finish(page, served)
    assert (settings["objective.name"], settings["optimizer.lr"]) == ("dpo", "2e-5") and "lora.rank" not in settings
    first, *_, last = lines_of(served.workspace / "runs/mine/eval.jsonl")
    assert last["loss"] < first["loss"]


def test_a_reward_run_is_chosen_by_name(page, served):
    use_data(page, "questions")
    option(page, "Quick try").check()
    expect(field(page, "What earns a reward")).to_be_hidden()
    option(page, "Learn from rewards").check()
    choose(page, "Suggestions for What earns a reward", "length")
    enter(page, "Longest attempt", "4")
    settings = finish(page, served)
    assert (settings["objective.name"], settings["train.steps"]) == ("grpo", "24") and "optimizer.lr" not in settings
    assert "rewards/length" in lines_of(served.workspace / "runs/mine/metrics.jsonl")[-1]


def test_every_task_method_and_preset_can_be_planned(page):
    def is_planned(word):
        expect(region(page, "the command")).to_contain_text(word)
        expect(region(page, "Memory").locator(".badge")).to_have_text("Fits")
        expect(page.locator("[aria-invalid], [aria-busy]")).to_have_count(0)

    use_data(page, "questions")
    option(page, "Best result").check()
    option(page, "QLoRA").check()
    is_planned("lora.quantize=nf4")
    option(page, "Learn from rewards").check()
    is_planned("eval.best=reward")
    option(page, "Distil a larger model").check()
    expect(field(page, "Teacher")).to_have_attribute("aria-invalid", "true")
    choose(page, "Suggestions for Teacher", "models/letters")
    is_planned("objective.teacher=models/letters")
    enter(page, "Epochs", "2")
    expect(page.get_by_role("radiogroup", name="Preset").locator(":checked")).to_have_count(0)


def test_what_was_set_for_the_last_data_does_not_break_the_next_run(page, served):
    use_data(page, "classes")
    expect(option(page, "Classify")).to_be_checked()
    give(page, "eval.metrics", "accuracy")
    give(page, "objective.label_smoothing", "0.1")
    give(page, "data.split", "train[:90%]")
    give(page, "data.validation", "data/classes.csv")
    option(page, "Quick try").check()
    use_data(page, "questions")
    expect(option(page, "Teach answers")).to_be_checked()
    expect(page.get_by_text(re.compile("have been reset: .*Objective.*Scores of written answers"))).to_be_visible()
    expect(option(page, "Quick try")).to_be_checked()

    give(page, "eval.metrics", "exact_match")
    page.goto("/#/data?file=data/pairs.csv")
    button(page, "Train on this").click()
    expect(option(page, "Learn preferences")).to_be_checked()
    settings = finish(page, served)
    assert [key for key in settings if key.startswith(("eval.", "objective.", "data.split"))] == []
    assert settings["data.validation"] == "0.1"


def test_start_launches_nothing_that_the_page_has_refused(page, served):
    def start_in_vain():
        button(page, "Start training").click()
        expect(button(page, "Start training")).not_to_have_attribute("aria-busy", "true")
        assert served.runs() == {}

    use_data(page, "questions")
    give(page, "eval.metrics", "accuracy")
    field(page, "Search settings").fill("")
    start_in_vain()
    metrics = field(page, "Scores of written answers")
    expect(metrics).to_be_focused()
    expect(metrics).to_have_attribute("aria-invalid", "true")
    expect(metrics).to_have_accessible_description(re.compile("no metric 'accuracy'"))
    expect(region(page, "Memory")).not_to_contain_text("accuracy")

    give(page, "eval.metrics", "")
    give(page, "parallel.memory_limit", "1MiB")
    start_in_vain()
    expect(page.get_by_role("alert").filter(has_text="does not fit, so it was not started")).to_be_visible()

    served.wait_for(served.submit("ahead", ENDLESS), "running")
    enter(page, "Name", "behind")
    button(page, "Start training").click()
    button(page.get_by_role("dialog"), "Queue it").click()
    expect(title(page)).to_have_text("behind")


def test_only_a_model_that_can_be_trained_here_is_offered(page, served, stand_in):
    stand_in.publish("me/tiny", served.workspace / "models/letters")
    files = {"config.json": b'{"model_type": "bert"}', "tokenizer.json": b"{}", "model.safetensors.index.json": b"{}"}
    stand_in.publish("me/tiny-bert", files)
    use_data(page, "questions")
    give(page, "parallel.memory_limit", "1GiB")
    setting(page, "parallel.offload").select_option("none")
    give(page, "lora.targets", "q_proj")
    expect(region(page, "Time")).to_contain_text("steps on this machine")

    button(page, "Browse models").click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(re.compile(r"its time for your \d+ steps"))
    small = dialog.get_by_role("listitem", name="HuggingFaceTB/SmolLM2-360M-Instruct")
    expect(small).to_contain_text(re.compile(r"362M weights · licence: Apache 2.0.*LoRA: (about|under|up to) "))
    field(page, "Search the Hugging Face Hub").fill("me/tiny")
    button(page, "Search the Hub").click()
    region(page, "On the Hub").get_by_text("1 that cannot be trained here").click()
    expect(dialog.get_by_role("listitem", name="me/tiny-bert")).to_contain_text("model_type")
    expect(region(page, "Suggested").locator("details")).to_contain_text("Qwen/Qwen3.8-27B")
    expect(dialog.locator("details button")).to_have_count(0)

    button(page, "Choose me/tiny").click()
    expect(option(page, "All weights")).to_be_checked()
    expect(region(page, "the command")).to_contain_text("model=me/tiny")
    assert not [word for word in shlex.split(region(page, "the command").text_content()) if word.startswith("lora.")]
