"""What a finished run offers in Chromium, and what Compare and a phone show of several."""

import csv
import io
import json
import os
import shutil
import subprocess
import sys

import httpx
import ollama
import pytest
from browser import (
    PHONE,
    answers,
    button,
    chart,
    downloaded,
    enter,
    field,
    give_file,
    link,
    page_of,
    region,
    status,
    title,
    watched_page,
)
from harness import BIN
from playwright.sync_api import expect
from processes import training, wait_until

from studio import ENDLESS, SHORT, Studio, lines_of, overrides, write_questions

ODD_NAME = 'it\'s "$(touch x)" `y`'


@pytest.fixture
def page(served):
    with watched_page(served) as opened:
        yield opened


def finished(studio, name, settings=SHORT, **request):
    run = studio.submit(name, settings, **request)
    studio.wait_for(run, "finished")
    return run


def take_step(page, run, name):
    page.goto(page_of(run))
    page.get_by_role("navigation", name="Next steps").get_by_text(name, exact=True).click()


def in_shell(command, **options):
    return subprocess.run(["sh", "-c", command], check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("method", [{"lora.rank": 2, "lora.targets": "[q_proj]"}, {}], ids=["adapter", "all"])
def test_training_further_begins_where_the_run_ended(page, served, method):
    learning = SHORT | method | {"optimizer.lr": "1e-2", "train.batch": 24}
    take_step(page, finished(served, "mine", learning), "Train further")
    button(page, "Start training").click()
    expect(title(page)).to_have_text("mine further")
    expect(status(page)).to_have_text("Finished")
    before, after = (lines_of(served.workspace / "runs" / run / "metrics.jsonl") for run in ("mine", "mine-further"))
    assert after[0]["loss"] <= before[-1]["loss"] < before[0]["loss"]
    assert (served.workspace / "runs/mine-further/adapter").exists() == bool(method)


def test_any_two_runs_chat_and_a_reload_keeps_each_conversation(page, served):
    other = finished(served, "other", SHORT | {"data.system_prompt": "Be long."})
    run = finished(served, "mine", SHORT | {"data.system_prompt": "Be brief."})
    sent = []
    page.on("request", lambda request: "/v1/chat" in request.url and sent.append(request.post_data_json))
    take_step(page, run, "Chat side by side")
    button(page, "Sampling settings").click()
    enter(page, "Longest answer", "4")
    field(page, "Message").fill("First")
    button(page, "Send").click()
    first = answers(page)
    field(page, "Message").fill("Second")
    page.reload()
    assert answers(page) == first
    button(page, "Send").click()
    expect(page.get_by_role("article")).to_have_count(4)
    answers(page)
    assert [message["content"] for message in sent[-1]["messages"]] == ["Be brief.", "First", first[1], "Second"]
    assert sent[-1]["max_tokens"] == 4

    ids = [address.rpartition("/")[2] for address in (other, run)]
    page.goto(f"/#/compare?runs={','.join(ids)}")
    link(page, "Chat with both").click()
    field(page, "Message").fill("Third")
    button(page, "Send").click()
    for name in ("other", "mine"):
        expect(page.get_by_role("article", name=name, exact=True).locator("header")).to_contain_text("token")
    chats = {one["model"]: [message["content"] for message in one["messages"]] for one in sent[-2:]}
    assert chats == {ids[0]: ["Third"], ids[1]: ["Be brief.", "Third"]}
    page.reload()
    expect(page.get_by_role("article", name="other", exact=True)).to_be_visible()
    field(page, "Compare with").select_option("base")
    expect(page.get_by_role("article")).to_have_count(4)
    button(page, "Clear").click()
    page.reload()
    expect(page.get_by_text("Ask both models the same thing")).to_be_visible()


def test_an_uploaded_file_is_labelled_and_downloaded(page, served, tmp_path):
    take_step(page, finished(served, "mine"), "Label a file")
    (tmp_path / "new.csv").write_text("id,asked\n1,<b>Hi\n2,=Ho\n")
    give_file(page, "Upload", tmp_path / "new.csv")
    field(page, "Column to answer").select_option("asked")
    enter(page, "Longest answer", "3")
    button(page, "Label every row").click()
    expect(region(page, "The first labelled rows")).to_contain_text("<b>Hi")
    page.reload()
    rows = list(csv.DictReader(io.StringIO(downloaded(page, link(page, "Download CSV")).decode("utf-8-sig"))))
    assert [row["asked"] for row in rows] == ["<b>Hi", "'=Ho"] and all(row["model-labelled answer"] for row in rows)


@pytest.mark.parametrize("token", [None, "a-token-of-ours"])
def test_the_examples_of_serving_work_as_they_are_copied(furnished, tmp_path, token):
    variables = {"OMP_NUM_THREADS": "1"} | ({"SHARDTUNE_STUDIO_TOKEN": token} if token else {})
    environment = os.environ | variables | {"PATH": f"{BIN}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    with Studio(furnished, env=variables) as studio, watched_page(studio) as page:
        studio.headers = {"Authorization": f"Bearer {token}"} if token else {}
        run = finished(studio, ODD_NAME)
        page.goto(f"/#token={token}" if token else "/")
        expect(link(page, ODD_NAME)).to_be_visible()
        take_step(page, run, "Use it from a program")
        curl = region(page, "the curl command").text_content()
        answer = json.loads(in_shell(curl, env=environment, cwd=tmp_path))["choices"][0]["message"]["content"]
        python = [sys.executable, "-c", region(page, "the Python example").text_content()]
        assert subprocess.check_output(python, env=environment).decode() == answer + "\n"
        serve = region(page, "the serve command").text_content()
    if token:
        return
    command = ["sh", "-c", f"exec {serve} --bind 127.0.0.1:0"]
    with subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            models = httpx.get(f"{server.stdout.readline().strip()}/v1/models", trust_env=False).json()
        finally:
            server.terminate()
    assert [model["id"] for model in models["data"]] == [ODD_NAME] and not (tmp_path / "x").exists()


def test_the_commands_for_ollama_work_here_and_on_the_downloads(page, served, chat_model, tmp_path):
    shutil.copytree(chat_model, served.workspace / "models/chat")
    take_step(page, finished(served, ODD_NAME, SHORT | {"model": "models/chat"}), "Download or publish")
    card = region(page, "GGUF")
    field(page, "Precision of the GGUF").select_option("q8_0")
    button(card, "Prepare").click()
    for name in ("Download", "Modelfile"):
        with page.expect_download() as download:
            link(card, name).click()
        download.value.save_as(tmp_path / "downloads" / download.value.suggested_filename)
    with ollama.serving() as server:
        for what, folder in (("this machine", tmp_path), ("a download", tmp_path / "downloads")):
            create, run = region(page, f"the commands for {what}").text_content().splitlines()
            in_shell(create, env=server.environment, cwd=folder)
            assert run == "ollama run it-s-touch-x-y"
            assert server.post("/api/show", model="it-s-touch-x-y")["details"]["quantization_level"] == "Q8_0"
            in_shell("ollama rm it-s-touch-x-y", env=server.environment)


def test_each_rank_has_its_memory_and_its_gpus_use_drawn(page, served):
    run = finished(served, "mine", nproc=2)
    page.goto(page_of(run))
    expect(chart(page, "Memory of each rank").locator(".line")).to_have_count(2)
    expect(chart(page, "GPU use")).to_have_count(0)
    line = {"step": 6, "peak_bytes": [2**20] * 9, "gpu_bytes": [2**30] * 9, "gpu_busy": [n / 10 for n in range(9)]}
    (served.workspace / "runs/mine/usage.jsonl").write_text(json.dumps(line) + "\n")
    page.reload()
    expect(chart(page, "GPU use")).to_have_attribute("aria-valuetext", "Step 6: Rank 8 80%, Rank 0 0%")
    expect(region(page, "Memory and use of each rank").get_by_role("row").nth(5)).to_have_text("Rank 41 MiB1 GiB40%")


def test_compare_lists_all_that_it_draws_and_a_phone_shows_whole_names(served):
    scored = {"data.validation": "0.25", "eval.metrics": "[exact_match,bleu]", "eval.max_tokens": 2}
    shutil.copytree(served.workspace / "models/letters", served.workspace / "models/SmolLM2-135M-Instruct")
    request = {"settings": SHORT | scored | {"model": "models/SmolLM2-135M-Instruct"}}
    runs = served.post("/api/runs", request | {"grid": {"optimizer.lr": ["1e-4", "3e-4"]}})["runs"]
    for run in runs:
        served.wait_for(f"/api/runs/{run['id']}", "finished")

    def assert_whole(names):
        expect(names).to_have_count(2)
        for name in names.all():
            assert name.evaluate("name => name.scrollWidth <= name.clientWidth"), name.text_content()

    with watched_page(served, viewport=PHONE) as page:
        page.goto("/")
        assert_whole(page.locator(".runs .name a"))
        page.goto(f"/#/compare?runs={runs[0]['id']},{runs[1]['id']}")
        assert_whole(page.locator(".chip a"))
        chart(page, "Training loss").focus()
        assert_whole(chart(page, "Training loss").get_by_text("SmolLM2"))

        drawn = page.locator(".chart h2").all_text_contents()
        results = region(page, "Results of each run")
        assert "BLEU" in drawn and results.locator("td:first-child").all_text_contents()[3:] == drawn
        last = [lines_of(served.workspace / run["path"] / "eval.jsonl")[-1]["perplexity"] for run in runs]
        shown = results.get_by_role("row", name="Perplexity").get_by_role("cell").all_text_contents()[1:]
        assert [float(text) for text in shown] == pytest.approx(last, rel=1e-3)

        take_step(page, f"/api/runs/{runs[0]['id']}", "Label a file")
        expect(button(page, "Upload")).to_be_in_viewport()


def test_a_run_from_another_folder_is_resumed_with_its_own_data(page, served, monkeypatch):
    write_questions(served.workspace / "project/data/questions.csv", rows=10)
    monkeypatch.chdir(served.workspace / "project")
    with training(*overrides(ENDLESS | {"model": "../models/letters"}), "output=cli") as launcher:
        wait_until(lambda: served.runs().get("project/cli", {}).get("step"))
        launcher.terminate()
        launcher.communicate(timeout=60)
    stopped = served.runs()["project/cli"]
    run = f"/api/runs/{stopped['id']}"
    page.goto(page_of(run, "log"))
    button(page, "Resume").click()
    expect(region(page, "Log")).to_contain_text("resuming from")
    served.wait_for(run, lambda now: now["step"] > stopped["step"])
