"""./run in a copy of the checkout, with stand-ins for the package managers, curl and the programs they install."""

import fcntl
import hashlib
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from harness import ROOT

SYSTEM_PROGRAMS = (
    "bash cat chmod cp dirname env flock getconf ln mkdir mv nproc readlink rm sed sha256sum sort touch uname"
)

# Logs its name and arguments. As a package manager it installs itself under the names that ./run calls.
STAND_IN = """#!/usr/bin/env bash
name=${0##*/}
echo "$name $*" >>"$HOME/calls"
env >"$HOME/environment"
case $1 in
  create)
    mkdir -p "$3/bin"
    for program in cmake ctest python; do cp "$HOME/stand-in" "$3/bin/$program"; done ;;
  --preset) touch "$SHARDTUNE_BUILD/build.ninja" ;;
esac
if [[ $name == curl || $name == wget ]]; then cp "$HOME/stand-in" "${@: -2:1}"; fi
[[ -z ${FAIL:-} || "$name $*" != *"$FAIL"* ]]
"""


class Machine:
    def __init__(self, home):
        self.home = home
        self.bin = home / "bin"
        self.cache = home / ".cache/shardtune"
        self.bin.mkdir()
        for name in SYSTEM_PROGRAMS.split():
            (self.bin / name).symlink_to(shutil.which(name))
        self.write_program(home / "stand-in", STAND_IN)
        self.clone = self.new_clone("a clone")

    def write_program(self, path, text):
        path.unlink(missing_ok=True)
        path.write_text(text)
        path.chmod(0o755)

    def install(self, name, script=STAND_IN):
        self.write_program(self.bin / name, script)

    def new_clone(self, name):
        clone = self.home / name
        for folder in ("tools", "envs", "packaging", ".ci"):
            shutil.copytree(ROOT / folder, clone / folder)
        for file in ("run", "environment.yml", "CMakePresets.json"):
            shutil.copy(ROOT / file, clone)
        (clone / "demo").mkdir()
        (clone / "demo/run.sh").write_text('echo "demo $*" >>"$HOME/calls"\n')
        (clone / "demo/grpo.sh").write_text('echo "grpo $*" >>"$HOME/calls"\n')
        return clone

    def start(self, *args, script="run", **variables):
        (self.home / "calls").write_text("")
        env = {"HOME": str(self.home), "PATH": str(self.bin)} | variables
        return subprocess.Popen([self.clone / script, *args], env=env, cwd="/", stderr=subprocess.PIPE, text=True)

    def run(self, *args, status=0, **options):
        process = self.start(*args, **options)
        stderr = process.communicate(timeout=60)[1]
        assert process.returncode == status, stderr
        return stderr

    def calls(self, containing=""):
        """What the last run started."""
        return [line for line in (self.home / "calls").read_text().splitlines() if containing in line]

    def last_environment(self):
        return dict(line.split("=", 1) for line in (self.home / "environment").read_text().splitlines())

    def edit(self, file, pattern, replacement):
        text, count = re.subn(pattern, replacement, (self.clone / file).read_text())
        assert count == 1
        (self.clone / file).write_text(text)


@pytest.fixture
def bare_machine(tmp_path):
    return Machine(tmp_path)


@pytest.fixture
def machine(bare_machine):
    bare_machine.install("micromamba")
    return bare_machine


def dependencies(file):
    return yaml.safe_load((ROOT / file).read_text())["dependencies"]


@pytest.mark.parametrize(
    ("program", "script", "message"),
    [
        ("uname", "[[ $1 == -s ]] && echo Darwin || echo x86_64", "needs Linux on x86-64, and this is Darwin x86_64"),
        ("uname", "[[ $1 == -s ]] && echo Linux || echo aarch64", "this is Linux aarch64"),
        ("getconf", "echo glibc 2.9", "needs glibc 2.28 or newer, and this system has glibc 2.9"),
        ("getconf", "exit 1", "has another C library"),
    ],
)
def test_other_platforms_are_refused_at_once(machine, program, script, message):
    machine.install(program, f"#!/usr/bin/env bash\n{script}\n")
    assert message in machine.run("demo", status=2)
    assert not machine.cache.exists()


def test_the_glibc_of_the_sysroot_is_enough(machine):
    (version,) = [spec.split("=")[1] for spec in dependencies("environment.yml") if spec.startswith("sysroot_")]
    assert f"OLDEST_GLIBC={version} " in (ROOT / "run").read_text()
    machine.install("getconf", f"#!/usr/bin/env bash\necho glibc {version}\n")
    machine.run("build")


def test_an_unknown_command_gets_the_usage(machine):
    assert "usage: ./run COMMAND" in machine.run("biuld", status=2)
    assert machine.calls() == []


@pytest.mark.parametrize("installer", ["micromamba", "mamba", "conda"])
def test_demo_installs_only_what_the_build_needs_from_conda_forge(bare_machine, installer):
    bare_machine.install(installer)
    bare_machine.run("demo")
    create, for_manual, configure, build, demo = bare_machine.calls()
    assert create.startswith(f"{installer} create --prefix {bare_machine.cache}/envs/build-")
    assert "--override-channels --channel conda-forge" in create
    assert create.endswith(" ".join(dependencies("environment.yml")))
    assert for_manual.endswith(" ".join(dependencies("envs/manual.yml")))
    assert configure.startswith("cmake --preset release")
    assert re.fullmatch(rf"cmake --build {bare_machine.clone}/build --parallel [1-9]\d* --target shardtune", build)
    assert demo == f"demo {bare_machine.clone}/build/bin/shardtune"


@pytest.mark.parametrize(("status", "preset", "folder"), [(0, "cuda", "build-cuda"), (9, "release", "build")])
def test_demo_builds_for_cuda_if_the_driver_answers(machine, status, preset, folder):
    machine.install("nvidia-smi", f"#!/usr/bin/env bash\nexit {status}\n")
    machine.run("demo")
    assert machine.calls(f"--preset {preset} -B {machine.clone}/{folder} ")
    assert machine.calls()[-1] == f"demo {machine.clone}/{folder}/bin/shardtune"


def test_demo_grpo_takes_a_seed_and_nothing_else(machine):
    machine.run("demo", "grpo", "2")
    assert machine.calls()[-1] == f"grpo {machine.clone}/build/bin/shardtune 2"
    for words in (["gpro"], ["grpo", "two"], ["grpo", "1", "2"]):
        assert "grpo and perhaps a seed" in machine.run("demo", *words, status=2)


def test_build_cuda_takes_libtorch_from_pip(machine):
    machine.run("build-cuda")
    assert machine.calls("pip install")[0].endswith(" ".join(dependencies("envs/cuda.yml")[-1]["pip"]))
    assert machine.calls()[-1].startswith(f"cmake --build {machine.clone}/build-cuda ")
    assert re.search(r"/envs/cuda-\w+/lib/.*/torch$", machine.last_environment()["SHARDTUNE_TORCH"])


def test_wheel_takes_a_version_of_pytorch(machine):
    machine.run("wheel", "2.11.0")
    assert " torch==2.11.* " in machine.calls("pip install")[0]
    assert "pip wheel" in machine.calls()[-1]
    assert "needs PyTorch 2.11 or later, not 2.9" in machine.run("wheel", "2.9", status=2)
    assert "takes a version of PyTorch" in machine.run("wheel", "latest", status=2)


def test_bench_gets_the_oracles_and_its_arguments(machine):
    machine.run("bench", "--steps", "2")
    *conda_packages, pip_section = dependencies("envs/oracles.yml")
    assert machine.calls("envs/oracles-")[0].endswith(" ".join(conda_packages))
    assert machine.calls("pip install")[0].endswith(" ".join(pip_section["pip"]))
    assert machine.calls()[-1] == "python bench/compare.py --steps 2"


@pytest.mark.parametrize("downloader", ["curl", "wget"])
def test_micromamba_is_fetched_and_run_only_if_its_hash_is_right(bare_machine, downloader):
    bare_machine.install(downloader)
    assert "cannot download" in bare_machine.run("build", status=1, FAIL=downloader)
    assert "has the SHA-256" in bare_machine.run("build", status=1)
    (download,) = bare_machine.calls()
    assert re.search(r"https://github.com/mamba-org/micromamba-releases/.*/micromamba-linux-64$", download)
    assert list((bare_machine.cache / "bin").iterdir()) == []

    bare_machine.edit("tools/environments.sh", "[0-9a-f]{64}", hashlib.sha256(STAND_IN.encode()).hexdigest())
    bare_machine.run("test")
    assert len(bare_machine.calls("github.com")) == 1
    assert len(bare_machine.calls("create --prefix")) == 7


def test_a_new_clone_reuses_the_environment_and_the_compiler_cache(machine, tmp_path):
    cache = tmp_path / "elsewhere"
    machine.run("build", XDG_CACHE_HOME=str(cache))
    machine.clone = machine.new_clone("second")
    machine.run("build", XDG_CACHE_HOME=str(cache))
    assert machine.calls("create") == []
    assert machine.last_environment()["CCACHE_DIR"] == f"{cache}/shardtune/ccache"
    assert machine.last_environment()["CCACHE_BASEDIR"] == str(machine.clone)


def test_a_changed_package_list_gets_a_new_environment_and_a_fresh_configuration(machine):
    machine.run("build")
    first = machine.last_environment()["SHARDTUNE_ENV"]
    machine.edit("environment.yml", "- ninja", "- ninja  # Only a comment.")
    machine.run("build")
    assert machine.calls("create") == machine.calls("--fresh") == []
    machine.edit("environment.yml", "- ninja", "- ninja=1")
    machine.run("build")
    assert len(machine.calls("create")) == len(machine.calls("--fresh")) == 1
    assert machine.last_environment()["SHARDTUNE_ENV"] != first


@pytest.mark.parametrize("step", ["create", "pip install", "--fresh"])
def test_a_step_that_failed_is_redone(machine, step):
    machine.run("bench", status=1, FAIL=step)
    assert step in machine.calls()[-1]
    machine.run("bench")
    assert machine.calls(step)


def test_a_second_run_waits_for_the_first_and_takes_its_environment(machine):
    machine.run("build")
    (marker,) = machine.cache.glob("envs/build-*/.complete")
    marker.unlink()
    with (machine.cache / "envs/.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        second = machine.start("build")
        assert "waiting for another ./run" in second.stderr.readline()
        marker.touch()
    second.communicate(timeout=60)
    assert second.returncode == 0
    assert machine.calls("create") == []


def test_an_active_environment_lends_its_conda_and_nothing_else(bare_machine):
    active = bare_machine.home / "active"
    (active / "bin").mkdir(parents=True)
    bare_machine.write_program(active / "bin/conda", STAND_IN)
    leaks = dict.fromkeys(["CONDA_PREFIX", "PYTHONPATH", "CXXFLAGS", "LD_LIBRARY_PATH"], str(active))
    bare_machine.run("test", PATH=f"{active}/bin:{bare_machine.bin}", **leaks)
    environment = bare_machine.last_environment()
    assert [name for name, value in environment.items() if str(active) in value] == []
    assert environment["PYTHONNOUSERSITE"] == "1"


def test_of_the_library_path_only_the_driver_is_kept(machine):
    names = {
        "compat": ["libcuda.so.1", "libcudart.so.13"],
        "driver libraries": ["libcuda.so.1", "libnvidia-ml.so.1", "libstdc++.so.6"],
    }
    for folder, files in names.items():
        (machine.home / folder).mkdir()
        for file in files:
            (machine.home / folder / file).touch()
    machine.install("nvidia-smi", "#!/usr/bin/env bash\n[[ -e $LD_LIBRARY_PATH/libnvidia-ml.so.1 ]]\n")
    for _ in range(2):
        machine.run("demo", LD_LIBRARY_PATH=f"/absent::{machine.home}/compat:{machine.home}/driver libraries")
        assert machine.calls()[-1] == f"demo {machine.clone}/build-cuda/bin/shardtune"
        links = Path(machine.last_environment()["LD_LIBRARY_PATH"]).iterdir()
        assert {link.readlink().relative_to(machine.home) for link in links} == {
            Path("compat/libcuda.so.1"),
            Path("driver libraries/libnvidia-ml.so.1"),
        }


def test_the_slow_tests_of_the_gpu_path_have_a_command(machine):
    machine.run("test-gpu-path", "-k", "nccl")
    assert machine.calls("--target all")
    assert machine.calls()[-1] == "python -m pytest -m slow_gpu_path -k nccl"


def test_the_emulator_gets_the_quick_tests_and_then_the_arguments(machine):
    (machine.clone / "tests/ops").mkdir(parents=True)
    (machine.clone / "tests/ops/emulated.txt").write_text("# A comment.\nOne.*\nTwo.Three\n")
    machine.run("test-emulated", "--gtest_repeat=2")
    assert machine.calls("--target ops_test")
    assert machine.calls()[-1].startswith("python -m emulated_cpu ")
    assert machine.calls()[-1].endswith("/bin/ops_test --gtest_filter=One.*:Two.Three --gtest_repeat=2")


def test_arguments_choose_the_suite(machine):
    def suites(*args, **options):
        machine.run("test", *args, CMAKE_BUILD_PARALLEL_LEVEL="3", **options)
        assert machine.calls("--parallel 3 --target all")
        return machine.calls("ctest ") + machine.calls("-m pytest")

    ctest = "ctest --preset release --parallel 3 --no-tests=error"
    pytest_ = "python -m pytest --numprocesses 4 --maxprocesses 4 --dist loadfile --durations 20"
    assert suites() == [ctest, pytest_]
    assert suites(FAIL="ctest ", status=1) == [ctest, pytest_]
    assert suites(FAIL="-m pytest", status=1) == [ctest, pytest_]
    assert suites("ctest", "-R", "hub") == [f"{ctest} -R hub"]
    assert suites("-k", "hub") == suites("pytest", "-k", "hub") == ["python -m pytest -k hub"]


def test_ci_installs_chromium_where_it_is_missing(machine):
    machine.install("apt-get")
    machine.run(script=".ci/run")
    update, install = machine.calls("apt-get")
    assert update.startswith("apt-get update") and install.startswith("apt-get install") and " chromium" in install


def test_ci_lints_and_tests(machine):
    machine.install("chromium")
    machine.run(script=".ci/run", status=1, FAIL="lint.py")
    machine.run(script=".ci/run")
    assert machine.calls("python tools/lint.py")
    assert machine.calls("python -m pytest")
