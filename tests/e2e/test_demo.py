"""The demo, with the Hub and without it."""

import os
import re
import socket
import subprocess

from harness import BIN, ROOT


def run_demo(folder, **variables):
    command = ["bash", ROOT / "demo/run.sh", BIN / "shardtune"]
    finished = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert "layout: 2 ranks" in finished.stderr
    assert finished.stdout.count("expected: SELECT") == 8
    before, after = (
        float(re.search(f"{when}: exact match ([0-9.]+)%", finished.stdout)[1]) for when in ("before", "after")
    )
    assert before <= 10
    assert after >= 75

    train, test = (
        set((folder / "runs/demo" / name).read_text().splitlines()[1:]) for name in ("train.csv", "test.csv")
    )
    assert len(test) == 32 and not train & test
    return finished


def test_lora_on_the_real_model(smollm2, tmp_path):
    finished = run_demo(tmp_path)
    assert "LoRA of rank 16 on 134,515,008 frozen" in finished.stderr
    assert "from scratch" not in finished.stdout


def test_a_tiny_model_when_the_hub_cannot_be_reached(tmp_path):
    # A port of our own that is bound but does not listen refuses every connection.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        finished = run_demo(tmp_path, HF_ENDPOINT=endpoint, HF_HUB_CACHE=str(tmp_path / "cache"), no_proxy="127.0.0.1")
    assert "cannot be fetched from the Hub, so a tiny one is trained from scratch" in finished.stdout


def test_the_grpo_demo_cut_to_one_step_holds_out_its_sums(smollm2, tmp_path):
    program = tmp_path / "shardtune"
    program.write_text(
        f'#!/bin/sh\n[ "$1" = train ] && set -- "$@" train.steps=1 train.batch=1\n'
        f'[ "$1" = sample ] || set -- "$@" eval.answers=4\nexec "{BIN}/shardtune" "$@"\n'
    )
    program.chmod(0o755)
    command = ["bash", ROOT / "demo/grpo.sh", program, "2"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert re.search(r"before: reward [0-9.]+.*\n after: reward [0-9.]+", finished.stdout)
    assert finished.stdout.count("expected: ") == 8

    work = tmp_path / "runs/demo-grpo"
    assert "\nseed: 2\n" in (work / "run/recipe.yaml").read_text()
    train, test = (set((work / name).read_text().splitlines()[1:]) for name in ("train.csv", "test.csv"))
    assert (len(train), len(test), train & test) == (617, 103, set())
