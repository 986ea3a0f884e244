"""Debian's Chromium, driven by Playwright, with a watch on its console and on where its requests go."""

import io
import shutil
import zipfile
from contextlib import ExitStack, contextmanager
from functools import cache

from harness import unavailable
from playwright.sync_api import expect, sync_playwright

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 360, "height": 740}
PATIENCE_MS = 60_000
LOOPBACK_ONLY = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
SUGGESTED_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


RUNNING = ExitStack()


@cache
def chromium():
    """Starting one takes longer than most tests, so it lasts until `close_chromium`."""
    program = shutil.which("chromium")
    if not program:
        unavailable("needs Chromium: apt-get install chromium")
    driver = RUNNING.enter_context(sync_playwright())
    return RUNNING.enter_context(driver.chromium.launch(executable_path=program, args=LOOPBACK_ONLY))


def close_chromium():
    chromium.cache_clear()
    RUNNING.close()


@contextmanager
def watched_page(studio, allowed=(), viewport=LAPTOP):
    """A page with empty storage. At the end it must have asked only the studio, and logged only `allowed` errors."""
    expect.set_options(timeout=PATIENCE_MS)
    errors, requests = [], []
    with chromium().new_context(base_url=studio.url, viewport=viewport) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("request", lambda request: requests.append(request.url))
        context.on("weberror", lambda error: errors.append(str(error.error)))
        context.on("console", lambda said: said.type == "error" and errors.append(f"{said.text} at {said.location}"))
        try:
            yield context.new_page()
        finally:
            print(*errors, sep="\n")  # They often explain a wait that failed.
    assert not [error for error in errors if not any(text in error for text in allowed)], errors
    foreign = [url for url in requests if not url.startswith(f"{studio.url}/")]
    assert not foreign, foreign


def page_of(run, tab="charts"):
    """The address of a run's page, from its address in the API."""
    return f"/#{run.removeprefix('/api')}/{tab}"


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


def field(scope, label):
    return scope.get_by_label(label, exact=True)


def setting(page, key):
    """The field of a recipe key in the form of a new run, brought into view."""
    field(page, "Search settings").fill(key)
    return page.locator(f'[name="{key}"]').first


def option(page, name):
    return page.get_by_role("radio", name=name, exact=True)


def region(scope, name):
    return scope.get_by_role("region", name=name, exact=True)


def chart(page, title):
    return page.get_by_role("slider", name=f"{title} by step", exact=True)


def title(page):
    return page.get_by_role("heading", level=1)


def status(scope):
    return scope.locator(":is(.run-header, .status) .badge")


def row_of(page, name):
    return page.get_by_role("row").filter(has=link(page, name))


def open_page(page, name):
    link(page.get_by_role("navigation", name="Pages"), name).click()
    expect(title(page)).to_have_text(name)


def choose(page, opener, item):
    """Picks from the menu of the button `opener`."""
    button(page, opener).click()
    page.get_by_role("menuitem", name=item).click()


def enter(page, label, text):
    field(page, label).fill(text)
    field(page, label).blur()


def give_file(page, opener, file):
    with page.expect_file_chooser() as chooser:
        button(page, opener).click()
    chooser.value.set_files(file)


def downloaded(page, control):
    with page.expect_download() as download:
        control.click()
    return download.value.path().read_bytes()


def unzipped(page, control):
    """The files of a downloaded archive, by their bare names."""
    archive = zipfile.ZipFile(io.BytesIO(downloaded(page, control)))
    return {name.rpartition("/")[2]: archive.read(name) for name in archive.namelist()}


def answers(page):
    """The texts of the base and the tuned model's newest answers, once both have ended."""
    both = [page.get_by_role("article", name=name, exact=True).last for name in ("Base model", "Tuned model")]
    for answer in both:
        expect(answer.locator("header")).to_contain_text("token")
    return [answer.locator(".text").text_content() for answer in both]
