"""Replicas join, fail and heal, and still make the run that one rank makes."""

import fcntl
import random
import signal
import time

import pytest
from harness import BIN
from hosts import ADDRESSES, two_hosts
from reference import make_adapter, random_rows, read_lines, train, write_lines
from replicas import FaultedJob, RunFiles, schedule, wait_until

TWO_RANKS = ["--nproc", 2, "parallel.sharding=optim_grads_params"]


def column(lines, key):
    return [line[key] for line in lines]


def test_a_seeded_schedule_of_faults_in_every_phase(cluster):
    cluster.set("train.steps=80")
    cluster.start_lighthouse()
    generator = random.Random(5)
    faulted = FaultedJob(cluster, timeout_ms=1000, generator=generator)
    faulted.run(schedule(10, generator, ["forward", "reduce", "vote", "heal", "save"]))
    faulted.await_end(status=0)
    assert faulted.compared > 0
    cluster.assert_agree(*faulted.replicas)
    cluster.assert_equals_one_rank(faulted.replicas[0], faulted.lines)


@pytest.mark.parametrize("sharding", ["optim_grads_params", "no_shard"])
def test_a_join_neither_hangs_nor_heals_the_healthy_nor_heals_twice(cluster, sharding, tmp_path):
    """Three faults of torchft's first integration. The newcomer offloads, and has no checkpoint to read."""
    adapter = make_adapter(tmp_path / "start", cluster.model) if sharding == "no_shard" else None
    cluster.set(f"lora.init={adapter or 'none'}", "checkpoint.every=0")
    layout = ["--nproc", 2, f"parallel.sharding={sharding}"]
    a, c = cluster.start("ac", *layout, faults={name: ["hold:update:2"] for name in "ac"}, heartbeat_ms=30_000)
    b = cluster.replica("b", *layout, "parallel.offload=disk", "train.micro_batch_tokens=32")
    cluster.let_in(b, a, c)
    cluster.assert_one_result(a, b, c, start=adapter)

    assert [column(replica.events("heal"), "step") for replica in (a, b, c)] == [[], [2], []]
    assert [(line["replica"], line["step"]) for line in a.events("join")] == [("a", 0), ("c", 0), ("b", 2)]
    assert column(a.metrics(), "replicas") == [2, 2, 3, 3, 3, 3]
    assert column(b.metrics(), "step") == [3, 4, 5, 6]
    # The join discarded nothing.
    assert {line["attempts"] for replica in (a, b, c) for line in replica.metrics()} == {1}
    assert not list(tmp_path.glob("*/checkpoints/*"))


@pytest.mark.parametrize("layout", ["parallel.sharding=optim", "parallel.sharding=optim_grads"])
def test_healing_reaches_weights_that_are_used_in_bf16(cluster, layout):
    """b heals to the last step, so its score comes from the rounded copies that healing made, on both its ranks."""
    validation = write_lines(cluster.folder / "validation.jsonl", random_rows(3, seed=1))
    cluster.set("train.precision=bf16", "train.steps=2", f"data.validation={validation}")
    (a,) = cluster.start("a", "--nproc", 2, layout, faults={"a": ["hold:update:2"]})
    b = cluster.replica("b", "--nproc", 2, layout, "parallel.offload=cpu")
    cluster.let_in(b, a)
    cluster.assert_agree(a, b)
    before, after = read_lines(b.output / "eval.jsonl")
    assert before["loss"] != after["loss"] == read_lines(a.output / "eval.jsonl")[-1]["loss"]


@pytest.mark.parametrize(
    "method",
    [
        ["optimizer.name=adamw_8bit", "train.neftune=5"],
        ["optimizer.name=sgd", "optimizer.momentum=0.9", "train.freeze=layers.0"],
        ["optimizer.name=muon"],
        ["lora.rank=4", "lora.dora=true", "lora.dropout=0.3", "lora.quantize=nf4"],
    ],
    ids=["adamw_8bit", "sgd", "muon", "qdora"],
)
def test_other_methods_survive_a_join_and_a_kill(cluster, method):
    """b finishes the job alone, with the state that it got from a."""
    cluster.set(*method, "checkpoint.every=0")
    (a,) = cluster.start("a", *TWO_RANKS, faults={"a": ["hold:update:2", "kill:reduce:5"]})
    b = cluster.replica("b", *TWO_RANKS, "parallel.offload=disk", "train.recompute=true")
    cluster.let_in(b, a)
    b.process.ends()
    assert column(b.metrics(), "replicas") == [2, 2, 1, 1]
    start = cluster.model
    if "lora.rank=4" in method:
        untrained = [*cluster.settings, "train.steps=1", "optimizer.lr=0"]
        start = train(cluster.model, cluster.data, cluster.folder / "start", *untrained).folder
    cluster.assert_equals_one_rank(b, a.metrics() + b.metrics(), start)


def test_a_killed_replica_loses_no_sample_and_is_mourned_briefly(cluster):
    """The pitfall, and torchft's endless log. Each of the 24 rows counts once."""
    cluster.set("train.steps=4")
    a, b, c = cluster.start("abc", faults={"b": ["kill:reduce:2"]})
    cluster.assert_one_result(a, c)
    b.process.ends(-signal.SIGKILL)
    assert column(a.metrics(), "replicas") == [3, 2, 2, 2]
    assert column(a.metrics(), "samples") == [6, 6, 6, 6]
    assert a.metrics()[1]["attempts"] > 1
    assert [(line["replica"], line["step"]) for line in a.events("loss")] == [("b", 1)]
    assert all(len(replica.process.log.read_text().splitlines()) < 20 for replica in (a, c))


def test_ranks_and_replicas_without_samples_add_nothing(cluster):
    validation = write_lines(cluster.folder / "validation.jsonl", random_rows(1, seed=1))
    cluster.set("train.batch=1", f"data.validation={validation}", "train.eval_every=4")
    a, b = cluster.start("ab", *TWO_RANKS)
    cluster.assert_one_result(a, b)
    scores, alone = (read_lines(cluster.folder / name / "eval.jsonl") for name in ("b", "alone"))
    assert column(scores, "step") == [0, 4, 6]
    assert column(scores, "loss") == pytest.approx(column(alone, "loss"), rel=1e-4)


def test_the_lighthouse_restarts(cluster):
    a, b = cluster.start("ab", faults={name: ["hold:update:2"] for name in "ab"})
    wait_until(lambda: a.is_held() and b.is_held())
    cluster.lighthouse.kill()
    a.release()
    b.release()
    a.process.says("waiting: the lighthouse at .* does not answer")
    assert len(a.metrics()) == 2
    # It counts its quorums from 1 again.
    cluster.start_lighthouse()
    cluster.assert_one_result(a, b)
    assert column(a.metrics(), "replicas") == [2] * 6


def test_after_the_death_of_all_the_newest_checkpoint_wins(cluster):
    cluster.start_lighthouse("--min_replicas", 2)
    a, b = cluster.replica("a", "checkpoint.every=3"), cluster.replica("b", "checkpoint.every=4")
    for replica in (a, b):
        replica.arm("hold:update:5")
        replica.start()
    wait_until(lambda: a.is_held() and b.is_held())
    for replica in (a, b):
        replica.process.kill()
        replica.release()
    cluster.assert_one_result(a.start(), b.start())
    assert [column(replica.events("resume"), "step") for replica in (a, b)] == [[3], [4]]
    assert [(line["step"], line["from"]) for line in a.events("heal")] == [(4, "b")]
    assert column(a.metrics(), "step") == [1, 2, 3, 4, 5, 6]  # It had taken step 4, which stands.


def test_a_vote_that_one_replica_misses_leaves_it_behind_to_heal(cluster):
    a, b = cluster.start(
        "ab", *TWO_RANKS, faults={"b": ["hold:verdict:3:1", "drop:verdict:3:1"], "a": ["hold:update:3"]}
    )
    a.release()
    b.release()
    cluster.assert_one_result(a, b)
    assert [column(replica.events("heal"), "step") for replica in (a, b)] == [[], [3]]


@pytest.mark.parametrize("phase", ["forward", "reduce", "vote"])
def test_an_error_of_its_own_ends_a_replica_and_spares_the_others(cluster, phase):
    a, b = cluster.start("ab", *TWO_RANKS, faults={"b": [f"fail:{phase}:3:1"]})
    assert f"fail:{phase}:3:1" in b.process.ends(status=1)
    cluster.assert_one_result(a)
    assert column(b.metrics(), "step") == [1, 2] and column(a.events("loss"), "replica") == ["b"]


def test_two_versions_of_one_step_become_one(cluster):
    """a commits the last step as both made it, and freezes. b misses that vote, and makes the step again alone."""
    cluster.set("train.steps=3")
    a, b = cluster.start(
        "ab", faults={"a": ["hold:update:3"], "b": ["hold:verdict:3", "drop:verdict:3", "hold:update:3"]}
    )
    wait_until(lambda: a.is_held() and b.is_held())
    a.process.send(signal.SIGSTOP)
    b.release()
    wait_until((b.drill / "held:update:3").exists)
    a.release()
    a.process.send(signal.SIGCONT)
    wait_until(lambda: cluster.is_asking(a))
    b.release()
    cluster.assert_one_result(a, b)
    assert [replica.metrics()[-1]["replicas"] for replica in (a, b)] == [2, 1]
    assert column(a.events("heal") + b.events("heal"), "step") == [3]


def test_a_step_and_a_heal_may_each_take_three_timeouts(cluster):
    timeout = "fault_tolerance.timeout=1500ms"
    a, b = cluster.start("ab", timeout, faults={"a": ["hold:forward:2"], "b": ["hold:update:3"]})
    c = cluster.replica("c", timeout)
    c.arm("hold:heal:0")
    for slow in (a, c):
        wait_until(slow.is_held)
        time.sleep(4.5)
        slow.release()
        if slow is a:
            cluster.let_in(c, b)
    cluster.assert_one_result(a, b, c)
    assert [replica.events("retry") + replica.events("loss") for replica in (a, b, c)] == [[], [], []]
    assert c.events("heal")[0]["seconds"] > 4.5


def test_a_slow_save_is_waited_for_where_no_time_limit_runs(cluster):
    """A lease on its file holds up c's save. Between two steps, the majority would go on without c."""
    cluster.start_lighthouse("--min_replicas", 2, "--start_replicas", 3, "--join_timeout_ms", 2000, heartbeat_ms=3000)
    a, b, c = (cluster.replica(name, "checkpoint.every=4", "fault_tolerance.timeout=1s") for name in "abc")
    c.arm("hold:update:4")
    for replica in (c, a, b):
        replica.start()
    wait_until(c.is_held)
    file = c.output / "checkpoints/step-4.partial/rank-0.safetensors"
    file.parent.mkdir(parents=True)
    file.touch()
    with file.open() as leased:
        # The signal that announces a writer is one that does nothing.
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        c.release()
        wait_until(lambda: fcntl.fcntl(leased, fcntl.F_GETLEASE) == fcntl.F_UNLCK)
        time.sleep(3)
        assert [replica.metrics()[-1]["step"] for replica in (a, b, c)] == [4, 4, 4]
    cluster.assert_one_result(a, b, c)
    assert column(a.metrics(), "replicas")[-3:] == [3, 3, 3]
    assert a.events("loss") == a.events("retry") == []


def test_a_newcomer_that_outwaits_the_join_timeout_displaces_nobody(cluster):
    """The lighthouse then gives the first to ask a quorum with the newcomer, and without the second."""
    cluster.start_lighthouse("--min_replicas", 2, "--join_timeout_ms", 300, heartbeat_ms=30_000)
    a, b, c = map(cluster.replica, "abc")
    for replica in (a, b):
        replica.arm("hold:update:2")
        replica.start()
    wait_until(lambda: a.is_held() and b.is_held())
    before = cluster.status()["quorum_id"]
    cluster.let_in(c, a)
    wait_until(lambda: cluster.status()["quorum_id"] > before)
    b.release()
    cluster.assert_one_result(a, b, c)
    assert a.events("loss") == b.events("heal") == []


def test_a_half_healed_replica_saves_nothing_and_goes_back_to_its_checkpoint(cluster):
    cluster.set("checkpoint.every=2")
    a, b, c = cluster.start("abc", faults={"a": ["hold:update:5"], "b": ["kill:forward:4"], "c": ["kill:forward:4"]})
    wait_until(a.is_held)
    for healer in (b, c):
        healer.arm("hold:heal:0")
        healer.start()
        wait_until(lambda healer=healer: cluster.is_asking(healer))
    a.release()
    wait_until(lambda: b.is_held() and c.is_held())
    a.process.kill()
    c.process.send(signal.SIGTERM)
    for healer in (b, c):
        healer.release()
    assert "stopped by a signal after step 2 of 6" in c.process.ends(1)
    assert [path.name for path in c.output.glob("checkpoints/*")] == ["step-2"]
    cluster.assert_one_result(b)
    assert "goes back to step 2" in b.process.ends()


def test_a_stopped_replica_saves_and_the_rest_go_on(cluster):
    a, b = cluster.start("ab", *TWO_RANKS, faults={"a": ["hold:forward:3"]})
    wait_until(lambda: a.is_held() and len(b.metrics()) == 2)
    # b waits for a's gradient, which could take hours.
    b.process.send(signal.SIGTERM)
    assert "stopped by a signal after step 2" in b.process.ends(1)
    assert (b.output / "checkpoints/step-2").exists()
    a.release()
    cluster.assert_one_result(a)


def test_too_few_replicas_save_and_give_up_with_the_reason(cluster):
    a, _ = cluster.start(
        "ab", "fault_tolerance.min_replicas=2", "fault_tolerance.give_up=4s", faults={"b": ["kill:vote:3"]}
    )
    said = a.process.ends(1)
    assert "gave up after 4s" in said
    assert "the quorum has 1 replica, and fault_tolerance.min_replicas is 2; stopped after step 2 of 6" in said
    assert (a.output / "checkpoints/step-2").exists()


def test_a_rank_that_stays_frozen_ends_its_replica(cluster):
    times = ["fault_tolerance.timeout=1s", "fault_tolerance.give_up=2s"]
    (a,) = cluster.start("a", *TWO_RANKS, *times, faults={"a": ["freeze:forward:2:1"]})
    assert "rank 1 was silent for" in a.process.ends(1)


def test_a_partition_between_two_hosts(cluster, tmp_path):
    """The lighthouse is on alpha, so beta's replica is cut off from it too."""
    with two_hosts(tmp_path) as hosts:
        alpha, beta = hosts
        flags = ["--bind=0.0.0.0:29510", "--start_replicas=2", "--heartbeat_timeout_ms=700"]
        alpha.start(BIN / "shardtune", "lighthouse", *flags)
        a, b = (RunFiles(tmp_path / name) for name in "ab")
        for run, fault in ((a, "hold:reduce:2"), (b, "hold:reduce:2"), (a, "hold:update:4")):
            run.arm(fault)
        processes = [start_on(alpha, cluster, a, "alpha"), start_on(beta, cluster, b, "alpha")]
        wait_until(lambda: a.is_held() and b.is_held())

        # Packets vanish, and no connection is closed.
        for host, other in ((alpha, "beta"), (beta, "alpha")):
            host.ip(f"neighbour replace {ADDRESSES[other]} lladdr 02:00:00:00:00:01 dev wire")
        a.release()
        b.release()
        wait_until((a.drill / "held:update:4").exists)
        wait_until(lambda: "does not answer" in processes[1].log.read_text())
        assert len(b.metrics()) == 1
        for host in hosts:
            host.ip("neighbour flush dev wire nud permanent")
        wait_until(lambda: asks_at(alpha, "beta/b"))
        a.release()
        for process in processes:
            process.ends()
    assert a.result_hash() == b.result_hash()
    assert column(a.metrics(), "replicas") == [2, 1, 1, 1, 2, 2]
    assert "was silent for 1s" in a.events("retry")[0]["reason"]
    cluster.assert_equals_one_rank(b, a.metrics() + b.metrics())


def test_a_newcomer_that_cannot_reach_the_job_leaves_it_in_peace(cluster, tmp_path):
    """a names its lighthouse localhost, and so listens where no other host can reach it."""
    with two_hosts(tmp_path) as (alpha, beta):
        alpha.start(BIN / "shardtune", "lighthouse", "--bind=0.0.0.0:29510", "--heartbeat_timeout_ms=700")
        a, b = (RunFiles(tmp_path / name) for name in "ab")
        a.arm("hold:update:2")
        running = start_on(alpha, cluster, a, "localhost")
        wait_until(a.is_held)
        newcomer = start_on(beta, cluster, b, "alpha")
        wait_until(lambda: asks_at(alpha, "beta/b"))
        a.release()
        assert "error: cannot join the job: alpha/a cannot be reached at 127.0.0.1:" in newcomer.ends(1)
        running.ends()
    assert column(a.metrics(), "attempts") == [1] * 6


def start_on(host, cluster, run, lighthouse):
    words = [f"output={run.output}", "fault_tolerance.timeout=1s", f"fault_tolerance.lighthouse={lighthouse}:29510"]
    return host.start(BIN / "shardtune", "train", *cluster.recipe, *words, env={"SHARDTUNE_DRILL": run.drill})


def asks_at(host, name):
    request = r"exec 3<>/dev/tcp/127.0.0.1/29511; printf 'GET /status HTTP/1.0\r\n\r\n' >&3; cat <&3"
    return f'<tr class="asking"><td>{name}:' in host.start("bash", "-c", request).ends()


@pytest.mark.parametrize("setting", ["parallel.reduce_dtype=bf16", "parallel.replicas=2"])
def test_other_ways_to_reduce_leave_the_same_bits_on_each_replica(cluster, setting):
    a, b = cluster.start("ab", "--nproc", 2, setting)
    if "bf16" in setting:
        cluster.assert_agree(a, b)
    else:
        cluster.assert_one_result(a, b)
    assert column(a.metrics(), "replicas") == [2] * 6
