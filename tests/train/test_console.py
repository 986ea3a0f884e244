"""What a person sees during a run."""

import contextlib
import os
import pty
import re
import subprocess

import pytest
from harness import BIN, shardtune, unwrapped
from reference import read_tensors, train

PROGRESS = r"step \d+/\d+  loss \d+\.\d+  [\d,]+ tokens/s  "


def test_plain_lines_off_a_terminal(tiny, token_file, tmp_path):
    run = train(tiny, token_file, tmp_path, "train.steps=30", ranks=2)
    before, after = unwrapped(run.stderr).split("train: step 1/30")
    assert "steps: 30" in before
    assert f"trained parameters: {sum(tensor.numel() for tensor in read_tensors(tiny).values()):,}" in before
    assert re.search(r"layout: 2 ranks x \d+ threads?, sharding optim_grads_params; fp32 matmuls on tuned", before)
    assert re.search(PROGRESS + r"\w+ left\n", run.stderr)
    assert run.stderr.count("step 30/30") == 1
    assert f"saved {run.folder}\ntry it: " in after
    assert "\r" not in run.stderr and "\033" not in run.stderr


def test_a_bar_on_a_terminal(tiny, token_file, tmp_path):
    ours, theirs = pty.openpty()
    arguments = [f"model={tiny}", f"data.train={token_file}", f"output={tmp_path}", "train.steps=30"]
    screen = b""
    with subprocess.Popen([BIN / "shardtune", "train", *arguments], stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):  # How a terminal says that its other side has closed.
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert re.search(r"\r\033\[Ktrain \[[= ]+\] " + PROGRESS + r"\w+ left", screen.decode())


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_ranks_share_the_cores(tiny, token_file, tmp_path):
    def threads(ranks, setting=None):
        run = train(tiny, token_file, tmp_path / f"{ranks}-{setting}", ranks=ranks, env={"OMP_NUM_THREADS": setting})
        return int(re.search(r"x (\d+) thread", run.stderr)[1])

    assert threads(2) == max(threads(1) // 2, 1)
    assert threads(2, 3) == 3


def test_version_and_help():
    assert re.fullmatch(r"shardtune \d+\.\d+\.\d+\n", shardtune("--version").stdout)
    listed = shardtune("--help").stdout
    assert all(verb in listed for verb in ("train", "data", "eval", "generate"))
