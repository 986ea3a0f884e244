"""Pressing Tab in real shells, and what the program answers them."""

import os
import pty
import re
import select
import shutil
import subprocess

import pytest
from harness import BIN, shardtune

# How to start each shell without the user's settings, and how to load the completion.
SHELLS = {
    "bash": (["--norc", "-i"], "source <(shardtune completion bash)"),
    "zsh": (["-f", "-i"], "bindkey -e; autoload compinit; compinit -D -u; source <(shardtune completion zsh)"),
    "fish": (["--no-config", "-i"], "shardtune completion fish | source"),
}


class Terminal:
    def __init__(self, descriptor):
        self.descriptor = descriptor

    def enter(self, keys):
        """Types a command, and returns what it prints between « and »."""
        os.write(self.descriptor, keys.encode() + b"\r")
        shown = b""
        while not (found := re.search("«(?!%s)(.*)»\r?\n".encode(), shown)):
            assert select.select([self.descriptor], [], [], 60)[0], shown
            shown += os.read(self.descriptor, 4096)
        return found[1].decode()

    def words_after_tab(self, line):
        """A + is typed after the Tab, to show where it left the cursor."""
        return self.enter(f"shardtune {line}\t+\x01show ").split("|")[1:-1]


@pytest.fixture(scope="module", params=SHELLS)
def terminal(request, tmp_path_factory):
    if request.param != "bash" and not shutil.which(request.param):
        pytest.skip(f"needs {request.param}")
    home = tmp_path_factory.mktemp("home")
    (home / "sets").mkdir()
    for name in ("recipe.yaml", "sets/my rows.csv", "novel.txt"):
        (home / name).touch()
    (home / ".bin").mkdir()
    (home / ".bin/show").write_text('#!/bin/sh\necho "«$(printf \'%s|\' "$@")»"\n')
    (home / ".bin/show").chmod(0o755)
    flags, load = SHELLS[request.param]
    env = {"HOME": home, "PATH": f"{home}/.bin:{BIN}:{os.environ['PATH']}", "TERM": "dumb", "LANG": "C.UTF-8"}
    ours, theirs = pty.openpty()
    command = ["setsid", "--ctty", request.param, *flags]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env, cwd=home) as shell:
        try:
            opened = Terminal(ours)
            opened.enter(f"{load}; show")
            yield opened
        finally:
            shell.kill()
            os.close(ours)
            os.close(theirs)


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("tra", ["train", "+"]),
        ("train --prof", ["train", "--profile", "+"]),
        ("train --nproc 2 lora.ra", ["train", "--nproc", "2", "lora.rank=+"]),
        ("train seed=1 optimi", ["train", "seed=1", "optimizer.+"]),
        ("train optimizer.schedule=li", ["train", "optimizer.schedule=linear", "+"]),
        ("train reci", ["train", "recipe.yaml", "+"]),
        ("train data.train=se", ["train", "data.train=sets/+"]),
        ("train data.train=sets/m", ["train", "data.train=sets/my rows.csv", "+"]),
        ("train data.validation=nov", ["train", "data.validation=novel.txt", "+"]),
        ("train seed=nov", ["train", "seed=nov+"]),
        ("export a b --format g", ["export", "a", "b", "--format", "gguf", "+"]),
        ("export a b --device=cu", ["export", "a", "b", "--device=cuda", "+"]),
    ],
)
def test_tab_completes(terminal, typed, words):
    assert terminal.words_after_tab(typed) == words


def offers(*words):
    answer = shardtune("completion", "bash", "--answer", stdin="".join(word + "\n" for word in words)).stdout
    first, *lines = answer.splitlines()
    return {line.split("\t")[0] for line in lines} | ({"FILES"} if first == "files" else set())


def test_every_verb_and_flag_of_the_help_is_offered():
    verbs = set(re.findall(r"^  ([a-z]+)  ", shardtune("--help").stdout, re.MULTILINE))
    assert {"train", "completion"} < verbs == offers("")
    assert offers("--v") == {"--version"}
    for verb, whole in {"train": "--help-all", "lighthouse": "--help", "push": "--help"}.items():
        flags = re.findall(r"^ {2,10}(?:-\w, +)?(--[\w-]+)", shardtune(verb, whole).stdout, re.MULTILINE)
        assert len(flags) > 5 and set(flags) <= offers(verb, "--")


def test_every_key_of_the_help_is_offered():
    keys = re.findall(
        r"^  ([a-z_.0-9]+)[= ]", shardtune("train", "--help-all").stdout.partition("Recipe keys")[2], re.M
    )
    first = offers("eval", "model", "")
    sections = {word for word in first if word.endswith(".")}
    assert (first - sections).union(*(offers("train", section) for section in sections)) - {"FILES"} == {
        key + "=" for key in keys
    }


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        (["train", "train.recompute="], {f"train.recompute={word}" for word in ("auto", "true", "false")}),
        (["train", "data.validation=n"], {"data.validation=none", "FILES"}),
        (["train", "rev"], {"revision=", "FILES"}),
        (["train", "recipe.yaml", "rev"], {"revision="}),
        (["train", "--nproc", ""], set()),
        (["eval", "rev"], {"FILES"}),
        (["merge", "a", "b", "c", ""], set()),
        (["completion", ""], set(SHELLS)),
        (["run", "lora_finetune_s"], {"lora_finetune_single_device"}),
        (["run", "--config", "llama2/7B_qlora_s"], {"llama2/7B_qlora_single_device", "FILES"}),
        (["trian", ""], set()),
    ],
)
def test_only_what_fits_the_place_is_offered(words, offered):
    assert offers(*words) == offered


def test_another_shell_is_refused():
    assert "tcsh not in {bash,fish,zsh}" in shardtune("completion", "tcsh", status=2).stderr
