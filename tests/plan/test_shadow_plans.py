"""Where the planner puts the shadows, and what it counts for them."""

import json

import pytest
from harness import shardtune
from reference import make_model, random_rows, write_lines

SHADOW = "fault_tolerance.shadow=true"


@pytest.fixture(scope="module")
def words(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shadows")
    base = make_model(folder / "base", hidden_size=384, intermediate_size=1536, num_hidden_layers=4, vocab_size=8192)
    data = write_lines(folder / "rows.jsonl", random_rows(8))
    return [f"model={base}", f"data.train={data}", f"output={folder / 'run'}", "train.precision=fp32"]


def plan(*arguments, ranks=2):
    return json.loads(shardtune("plan", *arguments, "--nproc", ranks, "--json").stdout)


@pytest.mark.parametrize(("ranks", "sharding"), [(1, "no_shard"), (2, "no_shard"), (4, "optim_grads_params")])
def test_a_shadow_is_one_more_share_of_the_state(words, ranks, sharding):
    plain, shadowed = (plan(*words, f"parallel.sharding={sharding}", *more, ranks=ranks) for more in ([], [SHADOW]))
    assert "shadow" not in plain and shadowed["shadow"] == "memory"
    more = shadowed["peak_host_bytes"] - plain["peak_host_bytes"]
    assert more == shadowed["host_bytes"]["shadow"]
    assert more - 16 * 2**20 == pytest.approx(16 * plain["trained_parameters"] / ranks, rel=0.01)


def test_a_shadow_that_memory_has_no_room_for_goes_to_disk_and_changes_no_layout(words):
    plain = plan(*words)
    tight = plan(*words, SHADOW, f"parallel.memory_limit={plain['peak_host_bytes'] + 20 * 2**20}")
    assert tight["fits"] and tight["shadow"] == "disk" and tight["layout"] == plain["layout"]
    assert tight["disk_bytes"] - plain["disk_bytes"] == pytest.approx(16 * plain["trained_parameters"], rel=0.01)


def test_a_run_that_offloads_to_disk_keeps_its_shadow_there(words):
    assert plan(*words, SHADOW, "parallel.offload=disk")["shadow"] == "disk"


def test_restarts_bring_shadows_wherever_they_fit(words):
    assert plan(*words, "--max-restarts=1")["shadow"] == "memory"
    tight = f"parallel.memory_limit={plan(*words)['peak_host_bytes'] + 2**20}"
    for obstacle in (tight, "optimizer.name=muon", "fault_tolerance.shadow=false"):
        planned = plan(*words, "--max-restarts=1", obstacle)
        assert planned["fits"] and "shadow" not in planned


def test_a_replica_is_refused_a_shadow(words):
    refused = shardtune("plan", *words, SHADOW, "fault_tolerance.lighthouse=127.0.0.1:1", status=2)
    assert "fault_tolerance.shadow does not go with a lighthouse" in refused.stderr
