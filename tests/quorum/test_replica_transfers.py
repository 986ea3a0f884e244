"""How replicas sum their gradients: beside the backward pass, and through shared memory if they share a host."""

import contextlib
import json
from pathlib import Path

import pytest
from harness import BIN, shardtune
from hosts import Host
from reference import make_model, read_tensors
from replicas import APART, STEPS, Job, RunFiles, wait_until


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its layers take two tiles each."""
    return make_model(tmp_path_factory.mktemp("wide"), hidden_size=192, intermediate_size=2048, initializer_range=0.05)


@pytest.mark.parametrize("apart", ["", "c"])
def test_replicas_that_see_each_other_keep_gradients_off_the_sockets(wide, tmp_path, apart):
    runs = {name: RunFiles(tmp_path / name) for name in "abc"}
    job = Job(wide, tmp_path)
    # A host of its own, whose loopback carries nothing else.
    with contextlib.closing(Host("alpha", tmp_path, ["unshare", "--map-root-user"])) as host:
        host.start(BIN / "shardtune", "lighthouse", "--start_replicas=3")
        processes = [
            host.start(
                *(APART if name == apart else []),
                *[BIN / "shardtune", "train", *job.recipe, f"output={run.output}", "checkpoint.every=0"],
                "fault_tolerance.lighthouse=localhost:29510",
            )
            for name, run in runs.items()
        ]
        for process in processes:
            process.ends()
        counters = Path(f"/proc/{host.holder.pid}/net/dev").read_text().splitlines()
        on_sockets = next(int(line.split()[9]) for line in counters if "lo:" in line)

    # In each half of a sum, each of a pair sends the other a third.
    gradient = sum(tensor.nbytes for tensor in read_tensors(wide).values())
    pairs_on_sockets = on_sockets / (STEPS * 4 * gradient / 3)
    assert pairs_on_sockets == pytest.approx(2 if apart else 0, abs=0.1)
    assert len({run.result_hash() for run in runs.values()}) == 1
    job.assert_equals_one_rank(runs["a"], runs["a"].metrics())


def test_unlike_replicas_sum_and_heal_shards_of_several_tiles(wide, tmp_path):
    """a shares no memory with b, and b passes each sum from one of its copies to the next."""
    with Job(wide, tmp_path) as job:
        job.set("checkpoint.every=0", "train.steps=3")
        job.start_lighthouse(heartbeat_ms=3000)
        a = job.replica("a")
        a.arm("hold:update:1")
        wait_until(a.start(*APART).is_held)
        b = job.replica("b", "--nproc", 3, "parallel.sharding=no_shard")
        job.let_in(b, a)
        job.assert_one_result(a, b)


def early_exchanges(replica):
    """Those that began before a step's backward pass had reached the lowest layer's attention."""
    events = [
        event for event in json.loads((replica.output / "trace.json").read_text())["traceEvents"] if "ts" in event
    ]
    count = 0
    # The first step's include those that make the link.
    for step in [event for event in events if event["name"] == "step"][1:]:
        within = [event for event in events if step["ts"] <= event["ts"] < step["ts"] + step["dur"]]
        last = max((event["ts"] for event in within if event["name"] == "attention_backward"), default=0)
        count += sum(event["name"] == "exchange" and event["ts"] < last for event in within)
    return count


def test_the_sum_begins_during_the_backward_pass_unless_overlap_is_off(wide, tmp_path):
    with Job(wide, tmp_path) as job:
        job.start_lighthouse("--min_replicas", 2)
        a = job.replica("a", "--profile").start()
        b = job.replica("b", "--profile", "parallel.overlap=false").start()
        job.assert_one_result(a, b)
    assert early_exchanges(a) > 0
    assert early_exchanges(b) == 0


@pytest.mark.parametrize("offload", ["none", "disk"])
def test_a_plan_counts_what_a_replica_adds(wide, tmp_path, offload):
    with Job(wide, tmp_path) as job:
        job.set(f"parallel.offload={offload}", "checkpoint.every=0")
        a, *others = job.start("abc")
        job.assert_agree(a, *others)
    threads = {"OMP_NUM_THREADS": "1"}

    def more_than_a_plain_run(name, **env):
        plain = RunFiles(tmp_path / name)
        shardtune("train", *job.recipe, f"output={plain.output}", env=threads | env)
        return a.events("finish")[0]["peak_bytes"] - plain.events("finish")[0]["peak_bytes"]

    alone, joined = (
        json.loads(shardtune("plan", *job.recipe, *words, "--json", env=threads).stdout) for words in ([], a.words)
    )
    assert joined["peak_host_bytes"] == a.events("finish")[0]["planned_bytes"]
    assert joined["peak_host_bytes"] - alone["peak_host_bytes"] >= more_than_a_plain_run("plain")
    # Apart from libtorch, which only the replica loads.
    taken = more_than_a_plain_run("with-libtorch", LD_PRELOAD=BIN.parent / "lib/libshardtune_torch.so")
    # The rest is room for the activations of any share of the samples.
    assert taken / 2 < joined["host_bytes"]["transfers"] - alone["host_bytes"]["transfers"] < 2 * taken
