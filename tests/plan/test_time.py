"""The steps and the time in a plan. timing_test.cc checks the counts, and bench/estimate.py how close they come."""

import json
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import BIN, shardtune
from reference import read_lines

TIMES = ("seconds", "seconds_per_million_tokens", "seconds_by_part", "unknown_time")


def plan(*words, **options):
    return json.loads(shardtune("plan", *words, "--json", **options).stdout)


def test_the_steps_are_those_of_the_run_which_measures_nothing(tiny, token_file, tmp_path):
    words = [
        f"model={tiny}",
        f"data.train={token_file}",
        "train.batch=8",
        "train.epochs=2",
        f"output={tmp_path / 'run'}",
    ]
    planned = plan(*words)
    assert re.search(r"\nsteps: 6\ntime: about \d+ seconds?\n", shardtune("plan", *words).stdout)
    shardtune("train", *words, env={"SHARDTUNE_SPEEDS": None, "XDG_CACHE_HOME": tmp_path})
    assert not (tmp_path / "shardtune/speeds").exists()
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    assert (planned["steps"], planned["batch"], planned["at_most"]) == (len(steps), 8, False)
    assert planned["mean_tokens"] == round(
        sum(step["tokens"] for step in steps) / sum(step["samples"] for step in steps)
    )
    assert planned["seconds"] == pytest.approx(sum(planned["seconds_by_part"].values()), rel=0.02)


def test_a_config_is_enough(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    words = [f"model={tmp_path}", "data.max_length=100", "train.batch=10"]
    open_ended = plan(*words)
    assert (open_ended["steps"], open_ended["seconds"], open_ended["mean_tokens"]) == (None, None, None)
    assert "train.steps" in open_ended["unknown_time"]
    assert "for each million tokens" in shardtune("plan", *words).stdout
    a_million = plan(*words, "train.steps=1000")
    assert a_million["seconds_by_part"]["steps"] == open_ended["seconds_per_million_tokens"]
    assert "time: at most about" in shardtune("plan", *words, "train.steps=1000").stdout


@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_plans_share_one_measurement_which_changes_no_other_figure(tiny, token_file, tmp_path, precision):
    words = [f"model={tiny}", f"data.train={token_file}", "parallel.memory_limit=4GiB", f"train.precision={precision}"]
    measuring = {"env": {"SHARDTUNE_SPEEDS": None, "XDG_CACHE_HOME": tmp_path / "cache"}, "cwd": tmp_path}
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: plan(*words, **measuring), range(2))
    assert first["seconds"] > 0
    assert first == second
    assert [entry.name for entry in tmp_path.iterdir()] == ["cache"]

    (kept,) = (tmp_path / "cache/shardtune/speeds").glob("*.json")
    unmeasured = {kind for kind, seconds in json.loads(kept.read_text())["seconds"].items() if seconds == 0}
    assert unmeasured == {"host_link", "host_update"}
    assert plan(*words, env={"SHARDTUNE_SPEEDS": kept}) == first

    untimed = plan(*words, env={"SHARDTUNE_SPEEDS": "none"})
    assert (untimed["seconds"], untimed["unknown_time"]) == (None, "SHARDTUNE_SPEEDS is none")
    assert {key: first[key] for key in first if key not in TIMES} == {
        key: untimed[key] for key in untimed if key not in TIMES
    }


def test_a_measurement_that_fails_leaves_the_rest_of_the_plan(tiny, tmp_path, monkeypatch):
    monkeypatch.delenv("SHARDTUNE_SPEEDS")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    small_files = ["prlimit", f"--fsize={16 << 20}"]
    command = [*small_files, BIN / "shardtune", "plan", f"model={tiny}", "train.steps=1", "--json"]
    planned = json.loads(subprocess.run(command, capture_output=True, check=True, cwd=tmp_path).stdout)
    assert (planned["fits"], planned["steps"], planned["seconds"]) == (True, 1, None)
    assert "could not be measured" in planned["unknown_time"]


def test_a_wrong_file_of_speeds_is_refused(tiny, tmp_path):
    file = tmp_path / "speeds.json"
    assert "which is no file" in shardtune("plan", f"model={tiny}", env={"SHARDTUNE_SPEEDS": file}, status=2).stderr
    file.write_text('{"seconds": {"matmul": "fast"}}')
    said = shardtune("plan", f"model={tiny}", env={"SHARDTUNE_SPEEDS": file}, status=2).stderr
    assert "seconds.matmul must be a number" in said
