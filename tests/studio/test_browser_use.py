"""Chatting with a run in Chromium, exporting it and pushing it."""

import json
import re
import shutil
from threading import Event

import pytest
from browser import answers, button, downloaded, enter, field, link, open_page, page_of, region, watched_page
from letters import make_talkative_model
from mock_hub import TOKEN
from playwright.sync_api import expect

from studio import SHORT

WORDS = [f"word{index} " for index in range(2000)]


@pytest.fixture
def page(served):
    with watched_page(served) as opened:
        yield opened


def finished(served, settings=SHORT):
    run = served.submit("mine", settings)
    served.wait_for(run, "finished")
    return run


def say(page, text):
    field(page, "Message").fill(text)
    button(page, "Send").click()


def test_both_models_get_the_runs_system_text_and_a_later_run_no_old_chat(page, served):
    run = finished(served, SHORT | {"data.system_prompt": r"Be\nbrief."})
    page.goto(page_of(run, "chat"))
    sent = []
    page.on("request", lambda request: "/v1/chat" in request.url and sent.append(request.post_data_json["messages"]))
    say(page, "Hi")
    answers(page)
    assert sent == [[{"role": "system", "content": "Be\nbrief."}, {"role": "user", "content": "Hi"}]] * 2

    open_page(page, "Runs")
    served.call("DELETE", run)
    assert finished(served) == run
    page.goto(page_of(run, "chat"))
    expect(page.get_by_text("Ask both models the same thing")).to_be_visible()
    expect(page.get_by_role("article")).to_have_count(0)


def test_an_answer_shows_as_it_is_written_and_can_be_stopped_and_cleared(page, served):
    make_talkative_model(served.workspace / "models/talkative", max_position_embeddings=200_000)
    page.goto(page_of(finished(served, SHORT | {"model": "models/talkative"}), "chat"))
    button(page, "Sampling settings").click()
    enter(page, "Longest answer", "100000")
    say(page, "Hi")
    base = page.get_by_role("article", name="Base model")
    expect(base.locator(".text")).not_to_be_empty()
    button(page, "Stop").click()
    expect(base.locator("header")).to_contain_text("stopped")
    button(page, "Clear").click()
    expect(page.get_by_role("article")).to_have_count(0)


def answer_at_once(page):
    """From now on both models answer WORDS, all in one packet. Returns the list of the chats that they are sent."""
    events = [{"choices": [{"delta": {"content": word}}]} for word in WORDS]
    events.append({"choices": [], "usage": {"completion_tokens": len(WORDS)}})
    sent = []

    def answer(route):
        sent.append(route.request.post_data_json["messages"])
        route.fulfill(content_type="text/event-stream", body="".join(f"data: {json.dumps(one)}\n\n" for one in events))

    page.route("**/v1/chat/completions", answer)
    return sent


def test_tokens_that_arrive_together_are_laid_out_together(page, served):
    """Or a page that has fallen behind its model never catches up, and Stop cannot be pressed."""
    answer_at_once(page)
    page.goto(page_of(finished(served), "chat"))
    devtools = page.context.new_cdp_session(page)
    devtools.send("Performance.enable")
    say(page, "Hi")
    assert answers(page) == ["".join(WORDS)] * 2
    counts = {metric["name"]: metric["value"] for metric in devtools.send("Performance.getMetrics")["metrics"]}
    assert counts["LayoutCount"] < len(WORDS) / 10


def test_a_second_turn_carries_the_first_and_is_in_sight_after_another_tab(page, served):
    sent = answer_at_once(page)
    page.goto(page_of(finished(served), "chat"))
    for prompt in ("First", "Second"):
        say(page, prompt)
        answers(page)
    assert [[message["content"] for message in chat] for chat in sent[2:]] == [["First", "".join(WORDS), "Second"]] * 2

    link(page, "Log").click()
    expect(page.get_by_role("article")).to_have_count(0)
    link(page, "Chat").click()
    expect(page.get_by_text("Second", exact=True)).to_be_in_viewport()


def test_a_push_replaces_nothing_unless_allowed_and_shows_its_progress(page, served, stand_in):
    stand_in.publish("me/open", {"README.md": b"Mine"})
    page.goto(page_of(finished(served), "export"))
    card = region(page, "Push to the Hugging Face Hub")
    enter(page, "Repository", "me/open")
    enter(page, "Hub token", "hf_mistyped")
    button(page, "Push").click()
    expect(card).to_contain_text("Check that the Hub token is valid")
    enter(page, "Hub token", TOKEN)
    button(page, "Push").click()
    expect(card).to_contain_text("exists and is public, so nothing was sent")
    assert stand_in.files("me/open") == {"README.md": b"Mine"}

    field(page, "Make it public").check()
    button(page, "Push").click()
    expect(card).to_contain_text("or tick “Allow a repository that exists”")
    field(page, "Make it public").uncheck()
    field(page, "Allow a repository that exists").check()
    button(page, "Push").click()
    expect(card).to_contain_text("Tick “Make it public” to publish there")
    assert stand_in.files("me/open") == {"README.md": b"Mine"} and not stand_in.objects

    may_go_on = Event()
    stand_in.on_put = lambda path: may_go_on.wait(60)
    stand_in.access["me/open"] = "private"
    field(page, "Make it public").check()
    button(page, "Push").click()
    expect(card.get_by_role("progressbar")).to_have_attribute("aria-valuenow", re.compile(r"\d"))
    may_go_on.set()
    expect(card.locator(".notice.warning")).to_contain_text("exists, and stays private")

    enter(page, "Repository", "me/new")
    button(page, "Push").click()
    expect(link(page, f"{stand_in.url}/me/new")).to_be_visible()
    assert stand_in.access["me/new"] == "public"


def test_a_gguf_file_is_downloaded_in_the_chosen_type(page, served, chat_model):
    shutil.copytree(chat_model, served.workspace / "models/chat")
    page.goto(page_of(finished(served, SHORT | {"model": "models/chat"}), "export"))
    card = region(page, "GGUF")
    field(page, "Precision of the GGUF").select_option("fp16")
    button(card, "Prepare").click()
    assert downloaded(page, link(card, "Download")).startswith(b"GGUF")
    expect(card).to_contain_text("fp16 · ")


def test_a_classifier_shows_its_probabilities_and_offers_no_gguf(page, served):
    (served.workspace / "data/moods.csv").write_text("text,label\n" + "Yes,glad\nNo,sad\n" * 8)
    head = {"data.train": "data/moods.csv", "objective.name": "classification", "data.validation": "0.25"}
    page.goto(page_of(finished(served, SHORT | head | {"eval.metrics": "accuracy"}), "predictions"))
    expect(page.locator("[data-column=probabilities]").first).to_have_text(re.compile(r"^glad: [\d.]{1,7}\s+sad: "))
    table = region(page, "Predictions")
    table.focus()
    newest = table.text_content()
    field(page, "Step").select_option(label="Before training")
    expect(table).not_to_have_text(newest)
    expect(table).to_be_focused()
    link(page, "Export").click()
    expect(region(page, "GGUF")).to_contain_text("for models that write text")
    expect(button(region(page, "GGUF"), "Prepare")).to_be_hidden()
