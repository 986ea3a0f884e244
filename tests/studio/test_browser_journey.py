"""From a CSV to a published model in Chromium, with the mouse and with the keyboard alone."""

import re
import shlex

import pytest
from browser import (
    SUGGESTED_MODEL,
    answers,
    button,
    chart,
    choose,
    downloaded,
    enter,
    field,
    give_file,
    link,
    region,
    status,
    title,
    unzipped,
    watched_page,
)
from mock_hub import TOKEN
from playwright.sync_api import expect
from processes import wait_until

from studio import write_questions


@pytest.fixture
def page(served):
    with watched_page(served) as opened:
        opened.goto("/")
        yield opened


def upload_and_map(page, file):
    file.write_text("sum,outcome\n" + "".join(f"What is {n} + {n}?,It is {2 * n}.\n" for n in range(20)))
    link(page, "Add your data").click()
    give_file(page, "Choose a file", file)
    expect(region(page, "Rows")).to_contain_text("What is 3 + 3?")
    expect(button(page, "Train on this")).to_be_disabled()
    choose(page, "Known models", "models/letters")
    field(page, "Prompt").select_option("sum")
    field(page, "Answer").select_option("outcome")
    sample = page.get_by_role("article").first.locator("pre")
    expect(sample).to_have_text("<s><user>What is 0 + 0?</s><assistant>It is 0.</s>")
    expect(sample.locator("mark")).to_have_text("It is 0.</s>")
    button(page, "Next samples").click()
    expect(sample.locator("mark")).to_have_text("It is 10.</s>")
    button(page, "Train on this").click()


def set_up_run(page):
    """Returns the command that the form showed."""
    meter, command = page.get_by_role("meter", name="Memory"), region(page, "the command")
    verdict = region(page, "Memory").locator(".badge")
    expect(verdict).to_have_text("Fits")
    small = meter.get_attribute("aria-valuenow")
    enter(page, "LoRA rank", "4096")
    wait_until(lambda: int(meter.get_attribute("aria-valuenow")) > int(small))
    expect(command).to_contain_text("lora.rank=4096")
    field(page, "Search settings").fill("memory_limit")
    enter(page, "Memory limit", "1MiB")
    expect(verdict).to_have_text("Does not fit")
    enter(page, "Memory limit", "")

    enter(page, "LoRA rank", "many")
    expect(field(page, "LoRA rank")).to_have_accessible_description(re.compile("many"))
    for label, text in [("LoRA rank", "4"), ("Learning rate", "1e-2"), ("Epochs", "100000"), ("Name", "sums")]:
        enter(page, label, text)
    expect(command).to_contain_text("output=runs/sums")
    shown = command.text_content()
    button(page, "Start training").click()
    expect(title(page)).to_have_text("sums")
    return shown


def watch_the_chart_pass(page, step):
    loss = chart(page, "Training loss")
    wait_until(lambda: int(loss.get_attribute("aria-valuemax") or 0) > step)
    return int(loss.get_attribute("aria-valuemax"))


def stop(page, served):
    button(page, "Stop").click()
    expect(status(page)).to_have_text("Stopped")
    step = served.runs()["sums"]["step"]
    expect(chart(page, "Training loss")).to_have_attribute("aria-valuemax", str(step))
    # It was the Stop button, and takes no click until the page has caught up with that one.
    expect(button(page, "Resume")).not_to_have_attribute("aria-busy", "true")
    return step


def chat(page, served):
    link(page, "Chat").click()
    button(page, "Sampling settings").click()
    enter(page, "Longest answer", "12")
    button(page, "What is 1 + 1?").click()
    request = {"messages": [{"role": "user", "content": "What is 1 + 1?"}], "max_tokens": 12}
    shown = answers(page)
    replies = [served.post("/v1/chat/completions", request | {"model": model}) for model in ("sums:base", "sums")]
    assert shown == [reply["choices"][0]["message"]["content"] for reply in replies] and shown[0] != shown[1]
    base, tuned = (answer.bounding_box() for answer in page.get_by_role("article").all())
    assert base["y"] == tuned["y"] and base["x"] + base["width"] <= tuned["x"]


def download_and_push(page, stand_in):
    link(page, "Export").click()
    button(region(page, "Merged model"), "Prepare").click()
    merged = unzipped(page, link(region(page, "Merged model"), "Download"))

    enter(page, "Repository", "me/sums")
    enter(page, "Hub token", TOKEN)
    button(page, "Push").click()
    expect(link(page, f"{stand_in.url}/me/sums")).to_be_visible()
    assert stand_in.files("me/sums")["model.safetensors"] == merged["model.safetensors"]
    assert stand_in.access["me/sums"] == "private"
    expect(field(page, "Hub token")).to_have_value("")


def test_a_csv_becomes_a_published_model(page, served, stand_in, tmp_path):
    upload_and_map(page, tmp_path / "sums.csv")
    command = set_up_run(page)
    assert command == served.get(f"/api/runs/{served.runs()['sums']['id']}")["command"]
    assert {"data.train=data/sums.csv", "data.prompt=sum", "lora.rank=4"} <= set(shlex.split(command))

    watch_the_chart_pass(page, watch_the_chart_pass(page, 30))
    stopped_at = stop(page, served)
    button(page, "Resume").click()
    watch_the_chart_pass(page, stopped_at)
    stop(page, served)
    link(page, "Log").click()
    expect(region(page, "Log")).to_contain_text(f"resuming from runs/sums/checkpoints/step-{stopped_at}")
    assert b"stopped by a signal" in downloaded(page, link(page, "Whole log"))

    chat(page, served)
    download_and_push(page, stand_in)


def tab_to(page, target, key="Tab"):
    """Presses `key` until `target` has the focus, and checks that this shows."""
    expect(target).to_be_visible()
    for _ in range(80):
        if target.evaluate("element => element === document.activeElement"):
            expect(target).to_have_css("outline-style", "solid")
            expect(target).to_be_in_viewport()
            return
        page.keyboard.press(key)
    raise AssertionError(f"{key} never reaches {target}")


def test_the_keyboard_alone_goes_the_same_way(page, served, stand_in, tmp_path):
    def press(target, key="Tab"):
        tab_to(page, target, key)
        page.keyboard.press("Enter")

    def write(label, text, key="Tab"):
        tab_to(page, field(page, label), key)
        page.keyboard.press("Control+A")
        page.keyboard.type(text)

    stand_in.publish(SUGGESTED_MODEL, served.workspace / "models/letters")
    press(link(page, "Skip to the content"))
    press(link(page, "Add your data"))
    with page.expect_file_chooser() as chooser:
        press(button(page, "Choose a file"))
    chooser.value.set_files(write_questions(tmp_path / "typed.csv"))
    press(button(page, "Train on this"))

    press(button(page, "Browse models"))
    press(button(page, "Choose models/letters"))
    expect(button(page, "Browse models")).to_be_focused()
    write("Epochs", "100000")
    write("Name", "typed")
    press(button(page, "Start training"))
    expect(title(page)).to_have_text("typed")
    expect(title(page)).to_be_focused()

    watch_the_chart_pass(page, 1)
    press(button(page, "Stop"))
    expect(button(page, "Resume")).to_be_focused()
    last = served.runs()["typed"]["step"]
    watch_the_chart_pass(page, last - 1)
    tab_to(page, chart(page, "Training loss"))
    page.keyboard.press("End")
    expect(chart(page, "Training loss")).to_contain_text(f"Step {last:,}")

    press(link(page, "Chat"), "Shift+Tab")
    write("Message", "Hello\n")
    assert answers(page)[0]
    press(link(page, "Export"), "Shift+Tab")
    write("Repository", "me/typed")
    write("Hub token", f"{TOKEN}\n")
    expect(link(page, f"{stand_in.url}/me/typed")).to_be_visible()
    assert "model.safetensors" in stand_in.files("me/typed")

    press(button(page, "More actions for typed"), "Shift+Tab")
    press(page.get_by_role("menuitem", name="Rename"), "ArrowDown")
    expect(field(page, "Name")).to_be_focused()
    page.keyboard.type("renamed\n")
    expect(button(page, "More actions for renamed")).to_be_focused()
