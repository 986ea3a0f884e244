"""What holds on every page: text stays text, a phone is wide enough, and the token is asked for."""

import csv
import re

from browser import (
    PHONE,
    answers,
    button,
    chart,
    choose,
    enter,
    field,
    link,
    open_page,
    page_of,
    region,
    status,
    title,
    watched_page,
)
from playwright.sync_api import expect

from studio import SHORT, Studio

MARKUP = "<img src=x onerror=alert(1)><b>bold"
LONG_WORD = "Donaudampfschifffahrtsgesellschaftskapitaensmuetzenabzeichen"


def visit_every_page(page, served, text, check):
    """Puts `text` into a file, its name and its header, and into runs. Calls `check` with each place that shows it."""
    file = f"data/{text}.csv"
    with (served.workspace / file).open("w") as table:
        csv.writer(table).writerows([("question", "answer", text), *((f"{n} {text}", text, n) for n in range(8))])
    scored = {"data.train": file, "data.validation": "0.25", "eval.metrics": "exact_match", "eval.max_tokens": 4}
    run = served.submit(text, SHORT | scored | {"lora.rank": 2, "data.system_prompt": text})
    failed = served.submit("failed", SHORT | {"data.prompt": text})
    served.wait_for(run, "finished")
    served.wait_for(failed, "failed")

    page.goto("/")
    check(link(page, text))
    choose(page, f"More actions for {text}", "Delete")
    check(page.get_by_role("dialog"))
    button(page, "Cancel").click()
    choose(page, f"More actions for {text}", "Copy")
    expect(page.get_by_role("meter")).to_be_visible()
    check(region(page, "the command"))
    field(page, "Search settings").fill("a")
    button(page, "Suggestions for Training data").click()
    check(page.get_by_role("menu"))
    page.keyboard.press("Escape")

    link(page, "See its columns and samples").click()
    check(page.get_by_role("list", name="Data files"))
    check(region(page, "Rows").get_by_role("columnheader").last)
    check(page.get_by_role("article").first.locator("mark"))

    open_page(page, "Compare")
    for name in (text, "failed"):
        field(page, "Run to add").select_option(label=name)
        button(page, "Add").click()
        expect(link(page, name)).to_be_visible()
    chart(page, "Training loss").hover()
    check(chart(page, "Training loss"))
    check(region(page, "Settings of each run"))

    page.goto(page_of(failed, "log"))
    check(page.locator(".notice"))
    check(region(page, "Log"))

    page.goto(page_of(run))
    expect(title(page)).to_have_text(text)
    contents = {
        "Charts": chart(page, "Exact match"),
        "Chat": button(page, f"0 {text}"),
        "Predictions": region(page, "Predictions").get_by_text(text).first,
        "Timeline": region(page, "Timeline"),
        "Log": region(page, "Log"),
        "Settings": region(page, "Settings of the run").get_by_text(text).first,
        "Export": region(page, "Adapter"),
    }
    for tab, content in contents.items():
        link(page, tab).click()
        expect(content).to_be_visible()
        check(title(page))
    link(page, "Chat").click()
    field(page, "Message").fill(text)
    button(page, "Send").click()
    answers(page)
    check(page.get_by_role("log"))


def test_markup_stays_text(served):
    def check(place):
        expect(place).to_contain_text(MARKUP)
        expect(page.locator("img[onerror], b")).to_have_count(0)

    with watched_page(served) as page:
        visit_every_page(page, served, MARKUP, check)


def test_markup_that_a_model_writes_stays_text(served):
    (served.workspace / "data/tags.csv").write_text("question,answer\n" + "Hi,<b>x\n" * 8)
    learning = {"data.train": "data/tags.csv", "train.steps": 80, "optimizer.lr": "1e-2"}
    run = served.submit("tags", SHORT | learning | {"data.validation": "0.25", "eval.metrics": "exact_match"})
    served.wait_for(run, "finished")
    with watched_page(served) as page:
        page.goto(page_of(run, "predictions"))
        expect(page.locator("[data-column=answer]").first).to_have_text("<b>x")
        link(page, "Chat").click()
        button(page, "Hi").click()
        assert answers(page)[1] == "<b>x"


def test_no_page_is_wider_than_a_phone(served):
    def check(place):
        expect(place).to_contain_text(LONG_WORD)
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"], page.url

    with watched_page(served, viewport=PHONE) as page:
        visit_every_page(page, served, LONG_WORD, check)


def test_a_token_is_asked_for_or_taken_from_the_printed_address(furnished, stand_in):
    with Studio(furnished, "--allow-host", "studio.example", env=stand_in.environment()) as studio:
        token = studio.printed.partition("#token=")[2]
        studio.headers = {"Authorization": f"Bearer {token}"}
        run = studio.submit("private", SHORT)
        with watched_page(studio, allowed=["status of 401"]) as page:
            page.goto(page_of(run))
            enter(page, "Token", "guess")
            button(page, "Sign in").click()
            expect(page.get_by_role("dialog")).to_contain_text("not this studio’s token")
            expect(page.get_by_text("private")).to_have_count(0)
            enter(page, "Token", token)
            button(page, "Sign in").click()
            expect(status(page)).to_have_text("Finished")

        with watched_page(studio) as page:
            page.goto(f"/#token={token}")
            expect(link(page, "private")).to_be_visible()
            expect(page).not_to_have_url(re.compile(token))
            page.reload()
            expect(link(page, "private")).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_chosen(served):
    with watched_page(served) as page:
        page.emulate_media(color_scheme="dark")
        page.goto("/")
        expect(page.locator("html")).to_have_css("color-scheme", "dark")
        page.get_by_title("Switch to the light theme").click()
        page.reload()
        expect(page.locator("html")).to_have_css("color-scheme", "light")
