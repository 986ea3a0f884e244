"""A run's report in the studio: over the API, and in Chromium."""

import io
import os
import zipfile

import pytest
from browser import PHONE, button, chart, downloaded, field, give_file, link, page_of, region, watched_page
from harness import shardtune
from playwright.sync_api import expect

from studio import ENDLESS, SHORT, overrides, write_questions

MARKUP = "<img src=x onerror=alert(1)>"
LEARNS = SHORT | {"train.steps": "40", "optimizer.lr": "1e-2", "data.validation": "0.5", "lora.rank": "8"}


def wait_for_report(served, run, status, index=0):
    answer = served.wait_for(f"{run}/reports", lambda answer: answer["reports"][index]["status"] == status)
    return answer["reports"][index]


def test_a_finished_run_gets_its_report_and_a_longer_one_another(served):
    run = served.submit("mine", LEARNS)
    wait_for_report(served, run, "ready")
    assert served.get(f"{run}/reports/held-out")["verdict"]["name"] == "better"
    page = served.request("GET", f"{run}/reports/held-out/download")
    assert page.body == (served.workspace / "runs/mine/reports/held-out.html").read_bytes()
    assert "attachment" in page.headers["Content-Disposition"]
    archive = zipfile.ZipFile(io.BytesIO(served.request("GET", f"{run}/download/adapter.zip").body))
    assert b"The tuned model is better" in archive.read("mine-adapter/README.md")

    shardtune("train", "runs/mine/recipe.yaml", "train.steps=41", cwd=served.workspace)
    assert served.get(f"{run}/reports")["reports"][0]["status"] == "absent"
    served.get(f"{run}/reports/held-out", status=409)
    served.post(f"{run}/reports")
    wait_for_report(served, run, "ready")
    assert served.get(f"{run}/reports/held-out")["step"] == 41
    served.call("DELETE", run)


def test_only_files_of_the_workspace_are_evaluated(served, tmp_path):
    run = served.submit("mine", SHORT)
    served.wait_for(run, "finished")
    outside = write_questions(tmp_path / "outside.csv")
    (served.workspace / "data/link.csv").symlink_to(outside)
    for file in (str(outside), "../outside.csv", "data/link.csv"):
        assert served.post(f"{run}/reports", {"file": file}, status=403)["param"] == "file"
    assert served.post(f"{run}/reports", {"file": "data"}, status=400)["param"] == "file"
    served.get(f"{run}/reports/run", status=404)

    shardtune("train", *overrides(LEARNS | {"data.train": outside}), "output=runs/foreign", cwd=served.workspace)
    foreign = f"/api/runs/{served.wait_for('/api/runs', lambda answer: len(answer['runs']) == 2)['runs'][0]['id']}"
    assert "--allow-folder" in served.get(f"{foreign}/reports")["reports"][0]["message"]
    served.post(f"{foreign}/reports", status=403)


def test_reports_make_way_for_training_and_for_deleting(served):
    run = served.submit("mine", SHORT)
    wait_for_report(served, run, "ready")
    # A report then waits for ever to read the recipe.
    (served.workspace / "runs/mine/recipe.yaml").unlink()
    os.mkfifo(served.workspace / "runs/mine/recipe.yaml")
    assert served.post(f"{run}/reports", {"file": "data/questions.csv"})["reports"][1]["status"] == "working"
    endless = served.submit("endless", ENDLESS)
    served.wait_for(endless, "running")
    assert served.get(f"{run}/reports")["reports"][1]["status"] == "waiting"
    served.post(f"{endless}/reports", status=409)
    assert (
        served.post(f"{run}/reports", {"file": "data/questions.csv", "now": True})["reports"][1]["status"] == "working"
    )
    served.call("DELETE", run)
    assert not (served.workspace / "runs/mine").exists()


@pytest.fixture
def page(served):
    with watched_page(served) as opened:
        yield opened


def test_the_page_turns_to_the_report_when_the_run_finishes(page, served):
    rows = "".join(f"{MARKUP} {n}?,It is <b>so</b>.\n" for n in range(24))
    (served.workspace / "data/questions.csv").write_text("question,answer\n" + rows)
    blocker = served.submit("first", ENDLESS)
    run = served.submit("mine", LEARNS)
    page.goto(page_of(run, ""))
    expect(link(page, "Charts")).to_have_attribute("aria-current", "page")
    served.post(f"{blocker}/stop", {"force": True})
    expect(region(page, "Verdict")).to_contain_text("The tuned model is better")
    expect(link(page, "Report")).to_have_attribute("aria-current", "page")

    found = served.get(f"{run}/reports/held-out")
    loss = found["scores"][2]
    expect(region(page, "Score: Loss").locator("dd")).to_have_text([loss["base"]["text"], loss["tuned"]["text"]])
    expect(region(page, "What the curves say")).to_contain_text(found["curves"]["text"])
    expect(chart(page, "Loss")).to_have_attribute("aria-valuemax", "40")
    worst = region(page, "Rows").get_by_role("article").first
    expect(worst).to_contain_text(found["rows"][0]["prompt"])
    expect(worst.get_by_role("group", name="Tuned model")).to_contain_text(found["rows"][0]["tuned"]["answer"])
    assert MARKUP in worst.text_content() and worst.locator("img, b").count() == 0
    button(page, "Next rows").click()
    expect(region(page, "Rows").get_by_role("article")).to_have_count(2)

    saved = downloaded(page, link(page, "Download the report")).decode()
    page.set_viewport_size(PHONE)
    page.wait_for_function("() => document.documentElement.scrollWidth <= innerWidth")
    alone = page.context.new_page()
    alone.set_viewport_size(PHONE)
    alone.set_content(saved)
    expect(alone.get_by_role("article")).to_have_count(12)
    assert alone.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_run_from_the_command_line_is_evaluated_on_a_file_after_a_failure(page, served, tmp_path):
    shardtune("train", *overrides(LEARNS | {"data.validation": "none"}), "output=runs/old", cwd=served.workspace)
    page.goto(page_of(f"/api/runs/{served.runs()['old']['id']}", ""))
    expect(region(page, "Verdict")).to_contain_text("No rows were held out")

    (tmp_path / "test.csv").write_text("question,answer\n")
    give_file(page, "Upload a file", tmp_path / "test.csv")
    expect(page.get_by_role("alert").filter(has_text="could not be made")).to_contain_text("is empty")
    write_questions(served.workspace / "data/test.csv", rows=40)
    button(page, "Try again").click()
    expect(region(page, "Verdict")).to_contain_text("Scored on 40 rows of test.csv")
    expect(page.get_by_text("The run trained on 24 of these 40 rows")).to_be_visible()

    field(page, "File to evaluate on").select_option("data/questions.csv")
    button(page, "Evaluate").click()
    expect(region(page, "Verdict")).to_contain_text("24 rows of questions.csv")
    field(page, "Rows to report on").select_option(label="Held-out rows")
    expect(region(page, "Verdict")).to_contain_text("No rows were held out")
