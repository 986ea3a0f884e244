import os

from harness import ROOT, run

MARKER = "<!-- The rest is made from the table of keys: UPDATE_DOCS=1 ./run test tests/recipe -->\n\n"


def test_the_reference_page_is_the_table_of_keys():
    page = ROOT / "docs/recipe.md"
    current = page.read_text().partition(MARKER)[0] + MARKER + run("recipe_probe", "--reference").stdout
    if os.environ.get("UPDATE_DOCS"):
        page.write_text(current)
    assert page.read_text() == current
