"""--max-restarts and --local-replicas: what shardtune starts again by itself."""

import os
import signal

import pytest
from harness import BIN
from replicas import RunFiles, free_port, wait_until

SHARDED = ["parallel.sharding=optim_grads_params", "checkpoint.every=2"]


def start(cluster, *words, faults=()):
    run = RunFiles(cluster.folder / "run")
    for fault in faults:
        run.arm(fault)
    command = [BIN / "shardtune", "train", *cluster.recipe, f"output={run.output}", *words]
    return run, cluster.run("run", command, {"SHARDTUNE_DRILL": run.drill, "OMP_NUM_THREADS": 1})


def test_a_dead_and_a_frozen_rank_are_reaped_and_the_run_shrinks(cluster):
    words = ["--nproc=2:3", "--max-restarts=2", "fault_tolerance.timeout=1s", "checkpoint.resume=none"]
    run, process = start(cluster, *SHARDED, *words, faults=["kill:forward:4:2", "freeze:forward:6:1"])
    process.ends()
    killed, frozen = run.events("restart")
    assert [(line["step"], line["ranks"]) for line in (killed, frozen)] == [(2, 2), (4, 2)]
    assert "rank 2 was ended by signal 9" in killed["reason"]
    assert "rank 1 was frozen for 1s" in frozen["reason"]
    cluster.assert_equals_one_rank(run, run.metrics())


def test_a_lone_rank_restarts_only_as_often_as_allowed(cluster):
    run, process = start(cluster, "--max-restarts=1", "checkpoint.every=1", faults=["kill:forward:3", "kill:update:5"])
    assert "error: after 1 restart, rank 0 was ended by signal 9" in process.ends(1)
    assert len(run.metrics()) == 4


def test_a_signal_or_a_failure_that_would_recur_restarts_nothing(cluster):
    run, process = start(cluster, "--max-restarts=3", faults=["hold:update:2"])
    wait_until(run.is_held)
    process.send(signal.SIGTERM)
    process.says("stopping")
    run.release()
    assert "restart" not in process.ends(1).replace(str(cluster.folder), "")

    _, process = start(cluster, "--max-restarts=3", "optimizer.lr=1e30", f"output={cluster.folder / 'wild'}")
    said = process.ends(1)
    assert "is not finite" in said
    assert "restart 1" not in said


def test_a_frozen_replica_is_restarted_and_heals(cluster):
    words = ["--nproc=2", "--max-restarts=1", "fault_tolerance.timeout=1s"]
    a, b = cluster.start("ab", *words, faults={"a": ["hold:update:4"], "b": ["freeze:vote:2:1"]})
    wait_until(lambda: a.is_held() and b.events("restart") and cluster.is_asking(b))
    a.release()
    cluster.assert_one_result(a, b)
    assert [line["from"] for line in b.events("heal")] == ["a"]


def test_a_replica_on_two_hosts_restarts_on_both(cluster):
    cluster.start_lighthouse()
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
    first, second = (cluster.replica("a", *SHARDED, *flags, f"--node-rank={index}") for index in range(2))
    first.arm("kill:forward:4:1")
    cluster.assert_one_result(first.start(), second.start())
    assert [line["step"] for line in first.events("restart")] == [2]


def test_one_command_shows_a_kill_and_a_rejoin(cluster):
    run, process = start(cluster, "--local-replicas=2", "fault_tolerance.min_replicas=2", faults=["hold:update:2"])
    victim = int(process.says(r"kill -9 (\d+)").group(1))
    wait_until(run.is_held)
    os.kill(victim, signal.SIGKILL)
    run.release()
    said = process.ends()
    assert "replica-1 was ended by signal 9 (Killed); starting it again" in said
    assert "[replica-0] lost replica-1" in said
    assert "[replica-1] healed to step" in said
    first, second = (RunFiles(run.output / f"replica-{index}") for index in range(2))
    assert said.splitlines()[-1] in (str(first.output / "model"), str(second.output / "model"))
    assert first.result_hash() == second.result_hash()
    cluster.assert_equals_one_rank(first, first.metrics() + second.metrics())


@pytest.mark.parametrize("ending", ["signal", "straggler"])
def test_local_replicas_leave_no_process_behind(cluster, ending):
    fault = "hold:forward:3" if ending == "signal" else "freeze:forward:3"
    run, process = start(cluster, "--local-replicas=2", "fault_tolerance.timeout=1s", faults=[fault])
    if ending == "signal":
        wait_until(run.is_held)
        process.popen.terminate()
        process.says(r"replica-\d: stopped by a signal")
        run.release()
        assert "error: stopped by a signal; the same command continues the run" in process.ends(1)
        assert len(list(run.output.glob("replica-*/checkpoints/step-2"))) == 2
    else:
        assert "the job finished without replica-" in process.ends()
    with pytest.raises(ProcessLookupError):
        os.killpg(process.popen.pid, 0)
