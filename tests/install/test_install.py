"""The three ways to get shardtune, each used outside the checkout: `cmake --install`, the conda package, a clone."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import BIN, ROOT, shardtune
from letters import make_letters_model, text_rows
from reference import write_lines

BUILD = BIN.parent
VERSION = re.search(r"project\(shardtune VERSION (\S+)", (ROOT / "CMakeLists.txt").read_text())[1]
COMPLETIONS = {
    "bash": "share/bash-completion/completions/shardtune",
    "zsh": "share/zsh/site-functions/_shardtune",
    "fish": "share/fish/vendor_completions.d/shardtune.fish",
}
# Those of examples/fine_tune.cc.
SETTINGS = ["data.validation=0.1", "lora.rank=8", "--nproc", "2"]


def call(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command} exited {result.returncode}:\n{result.stdout}\n{result.stderr}"
    return result.stdout


def as_user(home, *command):
    """With no environment activated."""
    return call(*command, cwd=home, env={"HOME": home, "PATH": "/usr/bin:/bin"})


def version_among_stray_libraries(program, home):
    """A downloaded model's folder could hold files of these names. Loading one fails."""
    folder = home / "download"
    folder.mkdir()
    for name in ("libc.so.6", "libm.so.6", "librt.so.1"):
        (folder / name).write_text("not a library")
    return as_user(folder, program, "--version")


def configured(name):
    return Path(re.search(rf"^{name}:\w+=(.*)", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)[1])


class Task:
    """A small fine-tune, and what the checkout's program makes of it."""

    def __init__(self, folder):
        self.model = make_letters_model(folder / "model")
        self.data = write_lines(folder / "rows.jsonl", text_rows(40, "prompt", "answer"))
        self.adapter = self.train(BIN / "shardtune", folder)
        self.loss = json.loads(shardtune("eval", folder / "run", "--json", cwd=folder).stdout)["loss"]
        self.answer = shardtune("generate", folder / "run", "--prompt", "abc").stdout

    def train(self, program, home):
        as_user(home, program, "train", f"model={self.model}", f"data.train={self.data}", "output=run", *SETTINGS)
        return (home / "run/adapter/adapter_model.safetensors").read_bytes()

    def check_example(self, prefix, home, compiler):
        source = shutil.copytree(prefix / "share/doc/shardtune/examples", home / "example")
        with (source / "CMakeLists.txt").open("a") as file:
            file.write('message(STATUS "version ${shardtune_VERSION}.")\n')
        cmake = configured("CMAKE_COMMAND")
        options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_COMPILER={compiler}", "-GNinja"]
        options += [
            f"-DCMAKE_MAKE_PROGRAM={configured('CMAKE_MAKE_PROGRAM')}",
            "-DCMAKE_CXX_FLAGS=-Wall -Wextra -Werror",
        ]
        assert f"version {VERSION}." in as_user(home, cmake, "-S", source, "-B", "example/build", *options)
        as_user(home, cmake, "--build", "example/build")
        said = as_user(home, "example/build/fine_tune", self.model, self.data, "by-example", "abc")
        adapter, loss, answer = re.fullmatch(r"adapter: (.*?)\nloss: (.*?)\nanswer: (.*)", said, re.DOTALL).groups()
        assert (home / adapter / "adapter_model.safetensors").read_bytes() == self.adapter
        assert (loss, answer) == (f"{self.loss:.6g}", self.answer)

    def check_installation(self, prefix, home, compiler):
        assert version_among_stray_libraries(prefix / "bin/shardtune", home) == f"shardtune {VERSION}\n"
        assert self.train(prefix / "bin/shardtune", home) == self.adapter
        for shell, path in COMPLETIONS.items():
            assert (prefix / path).read_text() == shardtune("completion", shell).stdout
        assert (prefix / "share/doc/shardtune/LICENSE").read_text() == (ROOT / "LICENSE").read_text()
        self.check_example(prefix, home, compiler)


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    return Task(tmp_path_factory.mktemp("task"))


def test_the_built_program_loads_no_library_from_the_current_folder(tmp_path):
    assert version_among_stray_libraries(BIN / "shardtune", tmp_path) == f"shardtune {VERSION}\n"


def test_an_installation_trains_by_program_and_by_library_after_it_is_moved(task, tmp_path):
    call(configured("CMAKE_COMMAND"), "--install", BUILD, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "a prefix")
    assert [str(file.relative_to(prefix)) for file in prefix.rglob("*.h")] == ["include/shardtune/shardtune.h"]
    task.check_installation(prefix, tmp_path, configured("CMAKE_CXX_COMPILER"))


# With the installer that ./run itself finds or fetches.
INSTALL = 'say() { :; }; source tools/environments.sh; install_packages "$@"'


def test_the_package_trains_in_a_new_environment(task, tmp_path):
    package = Path(call(ROOT / "run", "package").strip())
    assert package.name.startswith(f"shardtune-{VERSION}-")
    channel = shutil.copytree(package.parents[1], tmp_path / "channel")
    prefix = tmp_path / "environment"
    try:
        call("bash", "-c", INSTALL, "install", prefix, "--channel", channel.as_uri(), "shardtune", cwd=ROOT)
        (record,) = (json.loads(file.read_text()) for file in prefix.glob("conda-meta/shardtune-*.json"))
        assert record["license"] == "Apache-2.0"
        assert not (prefix / "bin/python").exists()
        # Not an earlier package of the same name, from the installer's cache.
        assert (prefix / "lib/libshardtune.a").read_bytes() == (BUILD / "libshardtune.a").read_bytes()

        # Only the C library comes from outside, and nothing names the place where it was built.
        loaded = re.findall(r"=> (.*?)(?: \(0x|$)", as_user(tmp_path, "ldd", prefix / "bin/shardtune"), re.MULTILINE)
        outside = {Path(path).name.split(".")[0] for path in loaded if not path.startswith(str(prefix))}
        assert {"libc"} <= outside <= {"libc", "libm", "libdl", "librt", "libpthread", "libresolv", "libutil"}
        for file in record["files"]:
            for place in (ROOT, configured("CMAKE_PREFIX_PATH") / "lib"):
                assert os.fsencode(f"{place}") not in (prefix / file).read_bytes(), file

        # The system's compiler, which may be older than the one that built the library.
        task.check_installation(
            prefix, tmp_path, shutil.which("g++", path="/usr/bin") or configured("CMAKE_CXX_COMPILER")
        )
    finally:
        shutil.rmtree(prefix, ignore_errors=True)


def test_a_clone_builds_from_the_cache_and_trains(task, tmp_path):
    # Of the files as they are, committed or not, which are those that the cache has seen.
    git = [
        "git",
        f"--git-dir={tmp_path}/origin.git",
        f"--work-tree={ROOT}",
        "-c",
        "user.name=a",
        "-c",
        "user.email=a@b",
    ]
    call("git", "init", "--bare", tmp_path / "origin.git")
    call(*git, "add", "--all", cwd=ROOT)
    call(*git, "commit", "--no-verify", "--no-gpg-sign", "--message", "Everything", cwd=ROOT)
    call("git", "clone", (tmp_path / "origin.git").as_uri(), tmp_path / "clone")

    call(tmp_path / "clone/run", "build", cwd="/", env=os.environ | {"CCACHE_STATSLOG": str(tmp_path / "ccache.log")})
    assert task.train(tmp_path / "clone/build/bin/shardtune", tmp_path) == task.adapter
    outcomes = (tmp_path / "ccache.log").read_text().split()
    assert outcomes.count("cache_miss") < outcomes.count("direct_cache_hit") / 10
    shutil.rmtree(tmp_path / "clone")
