"""Biome and tsc pass a clean script and style sheet, and fail each planted fault."""

import subprocess

import pytest
import web
from harness import ROOT
from sources import find_sources

SCRIPT = "/** @param {number} size */\nexport const twice = (size) => 2 * size;\n"
STYLES = "p {\n  color: red;\n}\n"


def check(command, file, text):
    file.write_text(text)
    result = subprocess.run([*command, file], cwd=ROOT, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("name", "clean", "old", "new", "complaint"),
    [
        ("a.js", SCRIPT, "2 * size", "2 * size * scale", "noUndeclaredVariables"),
        ("a.js", SCRIPT, "2 * size", "2", "noUnusedFunctionParameters"),
        ("a.js", SCRIPT, "2 * size", "2*size", "format"),
        ("a.css", STYLES, "color", "colour", "noUnknownProperty"),
        ("a.css", STYLES, "  color", "color", "format"),
    ],
)
def test_biome_fails_a_planted_fault(tmp_path, name, clean, old, new, complaint):
    assert check(web.CHECK, tmp_path / name, clean)[0] == 0
    status, output = check(web.CHECK, tmp_path / name, clean.replace(old, new))
    assert status != 0 and complaint in output


def test_tsc_fails_a_wrong_type_in_a_comment(tmp_path):
    assert check(web.type_check(), tmp_path / "a.js", SCRIPT)[0] == 0
    status, output = check(web.type_check(), tmp_path / "a.js", SCRIPT.replace("number", "string"))
    assert status != 0 and "TS2363" in output


def test_format_mends_the_layout(tmp_path):
    assert check(web.FORMAT, tmp_path / "a.js", SCRIPT.replace("2 * size;", "2*size"))[0] == 0
    assert (tmp_path / "a.js").read_text() == SCRIPT


def test_the_page_is_among_the_sources():
    sources = find_sources(ROOT)
    assert ROOT / "src/studio/web/app.js" in sources.javascript
    assert ROOT / "src/studio/web/styles/base.css" in sources.css
