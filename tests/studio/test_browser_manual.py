"""The manual that the program carries, and the links into it."""

import re

import pytest
from browser import PHONE, link, open_page, title, watched_page
from harness import ROOT
from playwright.sync_api import expect

WEB = ROOT / "src/studio/web"
# Shows a page of the manual. Gives the anchors that lead to no heading on it, and its own links.
REACHES = """async ([name, anchors]) => {
  const { manualPage } = await import("/pages/manual/page.js");
  const page = await manualPage({ route: { path: ["manual", name] } });
  document.querySelector("main").replaceChildren(page.element);
  const missed = anchors.filter((at) => {
    document.activeElement.blur();
    page.show({ query: new URLSearchParams({ at }) });
    return !document.activeElement.matches("h1, h2, h3, h4");
  });
  return [missed, [...page.element.querySelectorAll("article a")].map((link) => link.getAttribute("href"))];
}"""


@pytest.fixture
def page(suggesting):
    with watched_page(suggesting) as opened:
        yield opened


def places_in(addresses):
    found = [re.fullmatch(r"#/manual/([\w-]+)(?:\?at=(.*))?", address) for address in addresses if "://" not in address]
    assert all(found), addresses
    return {(match[1], match[2] or "") for match in found}


def test_every_key_has_a_plain_label_of_its_own(served):
    keys = served.get("/api/schema")["keys"]
    assert [key["name"] for key in keys if not (key.get("label") and key.get("manual"))] == []
    labels = [key["label"] for key in keys]
    assert [label for label in labels if labels.count(label) > 1 or not re.fullmatch(r"[A-Z][^_.]+", label)] == []


def test_every_link_into_the_manual_reaches_its_heading(page, served):
    page.goto("/#/new")
    expect(link(page, "Manual: Task")).to_be_visible()
    expect(page.locator(".setting:not(:has(.explanation))")).to_have_count(0)
    wanted = places_in(page.locator(".explanation").evaluate_all("links => links.map(a => a.getAttribute('href'))"))
    for source in WEB.rglob("*.js"):
        wanted |= set(re.findall(r'manualLink\(\s*"([^"]*)",\s*"([^"]*)"', source.read_text()))

    pages = {entry["name"]: entry["title"] for entry in served.get("/api/manual")["pages"]}
    assert pages == {file.stem: file.read_text().splitlines()[0].removeprefix("# ") for file in ROOT.glob("docs/*.md")}
    for name in pages:
        wanted |= places_in(page.evaluate(REACHES, [name, []])[1])
    assert len(wanted) > 150 and {name for name, _ in wanted} <= set(pages)
    anchors = {name: [at for other, at in wanted if other == name and at] for name in pages}
    assert [f"{name}#{at}" for name in pages for at in page.evaluate(REACHES, [name, anchors[name]])[0]] == []


def test_a_field_opens_its_section_beside_the_form(page):
    page.goto("/#/new")
    with page.expect_popup() as opening:
        link(page, "Manual: Learning rate").click()
    manual = opening.value
    expect(title(manual)).to_have_text("Defaults")
    expect(manual.get_by_role("heading", name="Rates")).to_be_in_viewport()
    expect(manual.get_by_role("cell", name="2e-5", exact=True)).to_be_visible()
    expect(title(page)).to_have_text("New run")
    manual.set_viewport_size(PHONE)
    open_page(manual, "Manual")
    link(manual, "Recipe").click()
    expect(title(manual)).to_have_text("Recipe")
    assert manual.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
