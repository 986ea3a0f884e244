"""The wheel, in a new virtual environment outside the checkout, with nothing but that on PATH.

SHARDTUNE_TEST_INSTALL names something else to give pip: a wheel for another PyTorch, or a git URL.
"""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
import urllib.request
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from harness import BIN, ROOT, unavailable, unwrapped
from letters import make_letters_model, text_rows
from reference import write_lines

ROWS = [{"prompt": f"What is {n} and {n}?", "answer": f"It is {2 * n}."} for n in range(8)]
# Runs a command with a /dev of its own.
WITH_A_GPU = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
WITH_A_GPU += ['mount -t tmpfs none /dev && touch /dev/null /dev/nvidiactl && exec "$@"', "sh"]


def call(*command, status=0, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == status, f"{command} exited {result.returncode}:\n{result.stdout}\n{result.stderr}"
    return result


class Installation:
    def __init__(self, folder, source, *flags):
        self.folder = folder
        call(sys.executable, "-m", "venv", "--without-pip", folder)
        call(sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-compile", *flags, source)
        (self.packages,) = folder.glob("lib/python*/site-packages")
        kept = ("HOME", "HF_", "SSL_CERT", "OMP_WAIT_POLICY", "XDG_", "SHARDTUNE_TOKEN_CACHE", "SHARDTUNE_SPEEDS")
        self.variables = {name: value for name, value in os.environ.items() if name.startswith(kept)}
        self.variables["PATH"] = str(folder / "bin")

    def run(self, *command, cwd, status=0, **variables):
        return call(*command, cwd=cwd, status=status, env=self.variables | variables)


@pytest.fixture(scope="module")
def source():
    return os.environ.get("SHARDTUNE_TEST_INSTALL") or call(ROOT / "run", "wheel").stdout.strip()


@pytest.fixture(scope="module")
def wheel(source):
    if not source.endswith(".whl"):
        pytest.skip("pip keeps no wheel of a git URL")
    return Path(source)


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    installation = Installation(tmp_path_factory.mktemp("with dependencies"), source)
    yield installation
    shutil.rmtree(installation.folder)


@pytest.fixture
def alone(wheel, tmp_path):
    return Installation(tmp_path / "alone", wheel, "--no-deps", "--no-index")


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """The settings of a small run, but for its data."""
    model = make_letters_model(tmp_path_factory.mktemp("letters"))
    return [f"model={model}", "lora.rank=4", "train.steps=4", "train.batch=4", "train.precision=fp32"]


@pytest.fixture
def rows(tmp_path):
    """Writes the same as rows.jsonl and as rows.parquet."""
    table = text_rows(16, "prompt", "answer")
    write_lines(tmp_path / "rows.jsonl", table)
    pq.write_table(pa.Table.from_pylist(table), tmp_path / "rows.parquet")


def adapter_in(run):
    return (run / "adapter/adapter_model.safetensors").read_bytes()


def pretend_package(installation, name, file, version):
    (installation.packages / name).mkdir()
    (installation.packages / name / "__init__.py").touch()
    (installation.packages / name / file).write_text(f"# Generated.\n__version__ = '{version}'\n")


def pretend_driver(installation, folder):
    """Variables with which a libcuda loads, though it has nothing that CUDA wants."""
    shutil.copy(installation.packages / "shardtune/lib/libbz2.so.1.0", folder / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder)}


def test_it_is_one_small_manylinux_wheel_for_all_pythons(wheel):
    assert wheel.name.endswith("-py3-none-manylinux_2_28_x86_64.whl")
    assert wheel.stat().st_size < 55e6
    verdict = " ".join(call(sys.executable, "-m", "auditwheel", "show", wheel).stdout.split())
    glibc = re.search(r'is consistent with the following platform tag: "manylinux_2_(\d+)_x86_64"', verdict)
    assert glibc and int(glibc[1]) <= 28, verdict


def test_it_holds_kernels_for_turing_to_blackwell(wheel):
    with zipfile.ZipFile(wheel) as archive:
        library = archive.read(next(name for name in archive.namelist() if name.endswith("/libshardtune_cuda.so")))
    # A fatbin is a header, and then a header and a payload for each GPU.
    start = library.index(struct.pack("<IH", 0xBA55ED50, 1))
    header_bytes, size = struct.unpack_from("<HQ", library, start + 6)
    entry, found = start + header_bytes, []
    while entry < start + header_bytes + size:
        kind, entry_bytes, payload_bytes, capability = struct.unpack_from("<H2xIQ12xI", library, entry)
        found.append(f"{'sm' if kind == 2 else 'compute'}_{capability}")
        entry += entry_bytes + payload_bytes
    assert found == ["sm_75", "sm_80", "sm_90", "sm_100", "sm_120", "compute_80"]


def test_it_takes_only_the_c_library_from_the_system(installed, tmp_path):
    loaded = installed.run(installed.packages / "shardtune/bin/shardtune", cwd=tmp_path, LD_TRACE_LOADED_OBJECTS="1")
    outside = {line.split()[0].split(".")[0] for line in loaded.stdout.splitlines() if "=> /" in line} - {
        file.name.split(".")[0] for file in installed.packages.glob("shardtune/lib/*")
    }
    assert {"libc"} <= outside <= {"libc", "libm", "libdl", "librt", "libpthread", "libresolv", "libutil"}
    assert loaded.stdout.count(str(installed.packages)) == loaded.stdout.count("=> /") - len(outside)


def test_the_command_and_python_train_the_real_model_alike_on_two_ranks(installed, smollm2, tmp_path):
    write_lines(tmp_path / "rows.jsonl", ROWS)
    settings = [f"model={smollm2}", "data.train=rows.jsonl", "lora.rank=8", "train.steps=3", "train.batch=4"]
    said = installed.run("shardtune", "train", *settings, "output=command", "--nproc", "2", cwd=tmp_path).stderr
    assert "try it: shardtune generate" in said
    assert "warning" not in said
    script = f"""
import torch, shardtune
torch.ones(3).sum()
run = shardtune.train(model={smollm2!r}, data={ROWS}, lora={{"rank": 8}}, train={{"steps": 3, "batch": 4}},
                      output="python", nproc=2)
print(run.metrics[0]["loss"], run.metrics[-1]["loss"])
"""
    first, last = map(float, installed.run("python", "-c", script, cwd=tmp_path).stdout.split())
    assert last < first
    assert adapter_in(tmp_path / "python") == adapter_in(tmp_path / "command")


def test_it_gives_the_bits_of_the_checkout_from_parquet_on_two_ranks(installed, letters, rows, tmp_path):
    train = ["train", *letters, "data.train=rows.parquet", "--nproc", "2"]
    installed.run("shardtune", *train, "output=wheel", cwd=tmp_path)
    installed.run(BIN / "shardtune", *train, "output=checkout", cwd=tmp_path)
    assert adapter_in(tmp_path / "wheel") == adapter_in(tmp_path / "checkout")


def test_atens_kernels_agree_with_ours(installed, letters, rows, tmp_path):
    """They are what a GPU runs."""
    losses = {}
    for kernels in ("tuned", "portable"):
        settings = ["data.train=rows.jsonl", f"train.kernels={kernels}", f"output={kernels}"]
        installed.run("shardtune", "train", *letters, *settings, cwd=tmp_path)
        lines = (tmp_path / kernels / "metrics.jsonl").read_text().splitlines()
        losses[kernels] = [json.loads(line)["loss"] for line in lines]
    assert losses["portable"] == pytest.approx(losses["tuned"], rel=1e-4)


def test_it_opens_the_studio(installed, tmp_path):
    command = ["shardtune", "studio", "--bind", "127.0.0.1:0"]
    with subprocess.Popen(command, cwd=tmp_path, env=installed.variables, stdout=subprocess.PIPE, text=True) as studio:
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with opener.open(studio.stdout.readline().strip()) as page:
                assert b"<title>" in page.read()
        finally:
            studio.terminate()


def test_it_asks_pytorchs_cuda_once_there_is_a_driver(installed, letters, rows, tmp_path):
    """All that our CUDA code calls is bound by then."""
    train = ["shardtune", "train", *letters, "data.train=rows.jsonl"]
    assert "no NVIDIA driver" in installed.run(*train, "device=cuda", cwd=tmp_path, status=2).stderr
    driver = pretend_driver(installed, tmp_path)
    said = installed.run(*train, "--nproc", "2", cwd=tmp_path, **driver).stderr
    assert "computing on the CPU, as the NVIDIA driver is too old" in said


def test_a_gpu_whose_library_is_not_found_is_not_passed_over_in_silence(installed, tiny):
    """As in a container that is given the device, with libcuda in a folder that the loader does not search."""
    if subprocess.run([*WITH_A_GPU, "true"]).returncode != 0:
        unavailable("needs user and mount namespaces")
    for program, cause in (
        (installed.folder / "bin/shardtune", "NVIDIA's driver cannot be loaded (libcuda.so.1: cannot open"),
        (BIN / "shardtune", "this build has no CUDA"),
    ):
        said = unwrapped(call(*WITH_A_GPU, program, "plan", f"model={tiny}").stderr)
        assert f"warning: computing on the CPU, as {cause}" in said


def test_json_lines_need_no_pyarrow(alone, letters, rows, tmp_path):
    alone.run("shardtune", "train", *letters, "data.train=rows.jsonl", cwd=tmp_path)
    parquet = ["shardtune", "train", *letters, "data.train=rows.parquet"]
    said = unwrapped(alone.run(*parquet, cwd=tmp_path, status=2).stderr)
    assert "rows.parquet: pyarrow is not installed; pip install 'pyarrow==" in said
    pretend_package(alone, "pyarrow", "_generated_version.py", "14.0.1")
    assert "but 14.0.1 is installed" in unwrapped(alone.run(*parquet, cwd=tmp_path, status=2).stderr)
    alone.run("shardtune", "train", *letters, "data.train=rows.jsonl", "output=again", cwd=tmp_path)


def test_another_pytorch_is_named_and_never_loaded(alone, letters, rows, tmp_path):
    pretend_package(alone, "torch", "version.py", "2.9.1+cu128")
    (metadata,) = alone.packages.glob("shardtune-*.dist-info/METADATA")
    pin = metadata.read_text().split("Requires-Dist: torch==")[1].split(".*")[0]
    message = f"built for torch {pin}, but 2.9.1+cu128 is installed; pip install 'torch=={pin}.*'"
    train = ["shardtune", "train", *letters, "data.train=rows.jsonl"]
    assert message in alone.run(*train, "--nproc", "2", cwd=tmp_path, status=2).stderr.split("error: ")[1]
    said = alone.run(*train, cwd=tmp_path, status=2, **pretend_driver(alone, tmp_path)).stderr
    assert "cannot use the GPU" in said and message in said
    assert message in alone.run(*train, cwd=tmp_path).stderr.split("warning: ")[1]
