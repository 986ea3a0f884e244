"""The manual against itself and the program: its links, verbs, examples and variables."""

import re
import shlex
import subprocess
import sys
from functools import cache

import pytest
from harness import ROOT, shardtune

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)
# Overrides in other tools' words, which the program translates.
FOREIGN_KEYS = {"fsdp_cpu_offload", "micro_batch_size", "training.epochs", "use_custom_fsdp"}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return FENCE.sub("", page.read_text())


def links(page):
    """Each relative link or image, as the file and the anchor in it."""
    for target in re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        if "://" not in target:
            path, _, anchor = target.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(page):
    """The words after `shardtune` in each command of the page's shell examples."""
    for language, code in FENCE.findall(page.read_text()):
        if language in ("sh", "console"):
            for arguments in re.findall(r"^(?:\$ |\w+=\S+ |\S+/)?shardtune +(.*)", code, re.MULTILINE):
                yield shlex.split(arguments, comments=True)


@cache
def help_of(*verb):
    text = shardtune(*verb, "--help").stdout
    return shardtune(*verb, "--help-all").stdout + text if "  --help-all" in text else text


def verbs():
    return set(re.findall(r"^  ([a-z]+)  ", help_of(), re.MULTILINE))


def first_words_in_table(page, heading):
    """The first word of each code span in the first column of the table under a heading."""
    section = prose(page).partition(heading + "\n")[2].partition("\n#")[0]
    return set(re.findall(r"`(\w+)[^`]*`", " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))))


@each_page
def test_links_and_images_resolve(page):
    broken = [
        f"{file}#{anchor}"
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert set(PAGES) - {file for file, _ in links(README)} == {README}


def test_the_table_of_commands_has_every_verb():
    assert first_words_in_table(ROOT / "docs/commands.md", "# Commands") == verbs()


def test_the_table_of_variables_has_those_that_the_program_reads():
    sources = [file for file in (ROOT / "src").rglob("*") if file.suffix in (".cc", ".h")]
    read = {name for file in sources for name in re.findall(r'"(SHARDTUNE_[A-Z_]+)"', file.read_text())}
    listed = first_words_in_table(ROOT / "docs/commands.md", "## Variables")
    assert {name for name in listed if name.startswith("SHARDTUNE_")} == read


def test_examples_use_verbs_flags_and_keys_that_exist():
    keys = set(re.findall(r"^\| `([\w.]+)` \|", prose(ROOT / "docs/recipe.md"), re.MULTILINE)) | FOREIGN_KEYS
    commands = [(page.name, words) for page in PAGES for words in examples(page)]
    assert len(commands) > 40
    for name, (verb, *words) in commands:
        assert verb in verbs(), name
        flags = set(re.findall(r"--[\w-]+", help_of(verb)))
        for word in words:
            if word.startswith("--") or "=" in word:
                assert word.partition("=")[0] in flags | keys, f"{name}: shardtune {verb} {word}"


def test_each_measurement_names_a_benchmark_and_flags_that_exist():
    page = (ROOT / "docs/measurements.md").read_text()
    commands = re.findall(r"\./run bench ?([a-z]\w*)?([^`]*)`", page)
    scripts = {name or "compare" for name, _ in commands} - {"kernels"}
    assert len(scripts) > 10
    for script in scripts:
        command = [sys.executable, ROOT / f"bench/{script}.py", "--help"]
        known = re.findall(r"--[\w-]+", subprocess.check_output(command, text=True))
        used = re.findall(r"--[\w-]+", " ".join(words for name, words in commands if (name or "compare") == script))
        assert set(used) <= set(known), script
