"""Replicas with other rank counts, strategies and speeds make one run."""

import time

import pytest
from harness import BIN
from reference import make_adapter
from replicas import BATCH, RunFiles, wait_until

LAYOUTS = {
    "a": [],
    "b": ["--nproc", 2, "parallel.sharding=no_shard", "parallel.offload=disk"],
    "c": ["--nproc", 3, "parallel.sharding=optim_grads_params", "parallel.keep_whole=norm"],
}
EXACT_SUMS = ["train.exact=true", "train.micro_batch_tokens=40"]


def column(lines, key):
    return [line[key] for line in lines]


def test_one_two_and_three_ranks_share_the_samples_by_their_ranks(cluster):
    cluster.start_lighthouse("--start_replicas", 3, heartbeat_ms=30_000)
    a, b, c = (cluster.replica(name, *words) for name, words in LAYOUTS.items())
    for replica in (a, b, c):
        replica.arm("hold:vote:3")
        replica.start()
    wait_until(a.is_held)
    listed = [(entry["ranks"], entry["share"]) for entry in cluster.status()["replicas"]]
    assert listed == [(1, 1 / 6), (2, 2 / 6), (3, 3 / 6)]
    assert "<td>3<td>50%<td>" in cluster.page()
    for replica in (a, b, c):
        replica.release()

    cluster.assert_one_result(a, b, c)
    assert column(a.events("join"), "ranks") == [1, 2, 3]
    assert [column(replica.events("share"), "share") for replica in (a, b, c)] == [[1 / 6], [2 / 6], [3 / 6]]
    assert {line["attempts"] for replica in (a, b, c) for line in replica.metrics()} == {1}


@pytest.mark.parametrize("method", ["adamw_8bit", "muon", "lora"])
def test_a_newcomer_heals_from_replicas_that_cut_the_state_otherwise(cluster, method, tmp_path):
    """Each of its ranks reads from another one, and it finishes the job alone."""
    start = make_adapter(tmp_path / "start", cluster.model) if method == "lora" else None
    cluster.set(f"lora.init={start}" if start else f"optimizer.name={method}")
    cluster.start_lighthouse("--start_replicas", 2, heartbeat_ms=3000)
    a, c = (cluster.replica(name, *LAYOUTS[name]) for name in "ac")
    for replica in (a, c):
        replica.arm("hold:update:2")
        replica.arm("kill:forward:5")
        replica.start()
    layout = ["--nproc", 2, "parallel.sharding=optim", "parallel.offload=disk"]
    b = cluster.replica("b", *(["--nproc", 4, "parallel.replicas=2", "parallel.sharding=optim"] if start else layout))
    cluster.let_in(b, a, c)
    b.process.ends()
    assert column(b.metrics(), "replicas") == [3, 3, 1, 1]
    cluster.assert_equals_one_rank(b, a.metrics() + b.metrics(), start)


def test_a_replica_that_loses_a_rank_comes_back_with_fewer_and_the_bits_are_the_faultless_ones(cluster):
    cluster.set(*EXACT_SUMS, "checkpoint.every=0")
    cluster.start_lighthouse("--start_replicas", 2, heartbeat_ms=3000)
    words = ["parallel.sharding=optim_grads_params", "fault_tolerance.min_replicas=2"]
    a = cluster.replica("a", "--nproc=2", *words, "parallel.sharding=no_shard").start()
    b = cluster.replica("b", "--nproc=1:3", "--max-restarts=2", *words)
    b.arm("kill:reduce:3:2")
    b.arm("kill:vote:5:1")
    cluster.assert_one_result(a, b.start())
    assert a.result_hash() == RunFiles(cluster.folder / "alone").result_hash()
    assert column(b.events("restart"), "ranks") == [2, 1]
    assert [line["ranks"] for line in a.events("join") if line["replica"] == "b"] == [3, 2, 1]
    assert column(b.events("heal"), "step") == [2, 4]


def test_exact_replicas_must_form_the_same_micro_batches(cluster):
    cluster.set(*EXACT_SUMS)
    (a,) = cluster.start("a", faults={"a": ["hold:update:2"]}, heartbeat_ms=3000)
    b = cluster.replica("b", "train.micro_batch_tokens=64")
    cluster.let_in(b, a)
    assert "has train.micro_batch_tokens 40, not 64" in b.process.ends(2)


def test_a_local_replica_goes_on_with_fewer_ranks(cluster):
    run = RunFiles(cluster.folder / "run")
    run.arm("kill:forward:3:1")
    words = ["--local-replicas=2", "--nproc=1:2", "fault_tolerance.min_replicas=2"]
    command = [BIN / "shardtune", "train", *cluster.recipe, f"output={run.output}", *words]
    said = cluster.run("run", command, {"SHARDTUNE_DRILL": run.drill, "OMP_NUM_THREADS": 1}).ends()
    assert "starting it again in a moment, on 1 rank" in said
    first, second = (RunFiles(run.output / f"replica-{index}") for index in range(2))
    assert column(first.events("restart") + second.events("restart"), "ranks") == [1]
    assert first.result_hash() == second.result_hash()
    cluster.assert_equals_one_rank(first, first.metrics() + second.metrics())


def test_a_slow_replica_gets_fewer_samples(cluster):
    """b is held in every step until its share has changed, which on a busy machine may take more of them."""
    steps = 60
    cluster.set(f"train.steps={steps}", "checkpoint.every=0")
    a, b = cluster.start("ab", faults={"b": ["hold:forward:1"]}, heartbeat_ms=30_000)
    for step in range(1, steps):
        held = b.drill / f"held:forward:{step}"
        wait_until(held.exists)
        if b.events("share"):
            break
        b.arm(f"hold:forward:{step + 1}")
        time.sleep(0.25)
        held.unlink()
    b.release()
    cluster.assert_agree(a, b)
    slow, fast = b.events("share")[0], a.events("share")[0]
    assert slow["share"] < 0.5 < fast["share"]
    assert slow["samples"] < fast["samples"] == BATCH - slow["samples"]
    assert {line["attempts"] for replica in (a, b) for line in replica.metrics()} == {1}
