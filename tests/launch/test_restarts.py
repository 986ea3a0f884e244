"""--max-restarts and --local-replicas: what shardtune starts again by itself."""

import json
import os
import re
import resource
import signal

import pytest
from harness import BIN, shardtune
from mock_hub import TOKEN
from reference import evaluate, make_model, read_tensors
from replicas import RunFiles, free_port, wait_until
from writable_hub import WritableHub

SHARDED = ["parallel.sharding=optim_grads_params", "checkpoint.every=2"]


def start(cluster, *words, faults=(), env=None):
    run = RunFiles(cluster.folder / "run")
    for fault in faults:
        run.arm(fault)
    command = [BIN / "shardtune", "train", *cluster.recipe, f"output={run.output}", *words]
    return run, cluster.run("run", command, {"SHARDTUNE_DRILL": run.drill, "OMP_NUM_THREADS": 1} | (env or {}))


def test_a_dead_and_a_frozen_rank_are_reaped_and_the_run_shrinks(cluster):
    words = ["--nproc=2:3", "--max-restarts=2", "fault_tolerance.timeout=1s", "checkpoint.resume=none"]
    words.append("fault_tolerance.shadow=false")
    run, process = start(cluster, *SHARDED, *words, faults=["kill:forward:4:2", "freeze:forward:6:1"])
    process.ends()
    killed, frozen = run.events("restart")
    assert [(line["step"], line["ranks"]) for line in (killed, frozen)] == [(2, 2), (4, 2)]
    assert "rank 2 was ended by signal 9" in killed["reason"]
    assert "rank 1 was frozen for 1s" in frozen["reason"]
    cluster.assert_equals_one_rank(run, run.metrics())


def test_a_run_that_would_not_fit_on_fewer_ranks_keeps_them(cluster):
    model = make_model(cluster.folder / "wide", hidden_size=192, intermediate_size=768, num_hidden_layers=4)
    words = [f"model={model}", *SHARDED, "parallel.offload=none", "train.recompute=false", "train.steps=4"]
    on_two, on_three = (
        json.loads(shardtune("plan", *cluster.recipe, *words, f"--nproc={ranks}", "--json").stdout)["peak_host_bytes"]
        for ranks in (2, 3)
    )
    limit = f"parallel.memory_limit={(on_two + on_three) // 2 >> 20}MiB"
    run, process = start(cluster, *words, limit, "--nproc=2:3", "--max-restarts=1", faults=["kill:forward:4:2"])
    assert "staying on 3 ranks, since on fewer the run needs at least" in process.ends()
    assert [(line["step"], line["ranks"]) for line in run.events("restart")] == [(2, 3)]
    assert len(run.metrics()) == 4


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


def on_two_hosts():
    return ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]


@pytest.mark.parametrize("full", [0, 1])
def test_a_full_disk_on_one_host_restarts_neither(cluster, full):
    flags = on_two_hosts()
    runs, hosts = zip(
        *(start(cluster, *SHARDED, *flags, f"--node-rank={i}", faults=["hold:update:3"] * (1 - i)) for i in range(2)),
        strict=True,
    )
    wait_until(runs[0].is_held)
    resource.prlimit(hosts[full].children()[0], resource.RLIMIT_FSIZE, (50_000, 50_000))
    runs[0].release()
    assert f"error: rank {full}: cannot write" in hosts[full].ends(1)
    said = hosts[1 - full].ends(1)
    assert re.search(rf"error: rank {full} on \S+ failed: cannot write", said)
    assert "restart 1" not in said


def test_a_replica_on_two_hosts_restarts_on_both(cluster):
    cluster.start_lighthouse()
    flags = on_two_hosts()
    first, second = (cluster.replica("a", *SHARDED, *flags, f"--node-rank={index}") for index in range(2))
    first.arm("kill:forward:4:1")
    cluster.assert_one_result(first.start(), second.start())
    assert [line["step"] for line in first.events("restart")] == [2]


def test_one_command_shows_a_kill_and_a_rejoin(cluster):
    """The interface is one for a job over several hosts, and means nothing here."""
    words = ["--local-replicas=2", "fault_tolerance.min_replicas=2"]
    run, process = start(cluster, *words, faults=["hold:update:2"], env={"GLOO_SOCKET_IFNAME": "absent0"})
    victim = int(process.says(r"kill -9 (\d+)").group(1))
    wait_until(run.is_held)
    os.kill(victim, signal.SIGKILL)
    run.release()
    taken_meanwhile = b"x" * (256 << 20)
    said = process.ends()
    del taken_meanwhile
    assert "replica-1 was ended by signal 9 (Killed); starting it again" in said
    assert "[replica-0] lost replica-1" in said
    assert "[replica-1] healed to step" in said
    first, second = (RunFiles(run.output / f"replica-{index}") for index in range(2))
    assert said.splitlines()[-1] in (str(first.output / "model"), str(second.output / "model"))
    assert first.result_hash() == second.result_hash()
    cluster.assert_equals_one_rank(first, first.metrics() + second.metrics())
    # The one that came back has the share of the memory that it had before.
    (share,) = {re.search(r"memory_limit: .*", (one.output / "recipe.yaml").read_text())[0] for one in (first, second)}
    assert "auto" not in share


@pytest.mark.parametrize(("ranks", "frozen"), [(1, r"replica-\d"), (2, r"replica-\d: rank 1")])
def test_a_frozen_local_replica_is_reaped_and_heals(cluster, ranks, frozen):
    words = ["--local-replicas=2", f"--nproc={ranks}", "fault_tolerance.min_replicas=2", "fault_tolerance.timeout=1s"]
    run, process = start(cluster, *words, faults=[f"freeze:forward:3:{ranks - 1}"])
    assert re.search(rf"{frozen} was frozen for 1s \(fault_tolerance.timeout\); starting it again", process.ends())
    first, second = (RunFiles(run.output / f"replica-{index}") for index in range(2))
    assert first.result_hash() == second.result_hash()
    assert len(first.events("heal") + second.events("heal")) == 1
    cluster.assert_equals_one_rank(first, first.metrics() + second.metrics())


def test_a_longer_local_job_ends_without_a_straggler_and_stands_for_the_replica_that_finished(cluster):
    """The straggler has left the job once before, and has a result from then."""
    words = ["--local-replicas=2", "--max-restarts=0", "fault_tolerance.timeout=1s", "optimizer.schedule=constant"]
    start(cluster, *words, "train.steps=2")[1].ends()
    run, process = start(cluster, *words, faults=["hold:update:4"])
    straggler = int(process.says(r"replica-0 is process (\d+)")[1])
    wait_until(run.is_held)
    os.kill(straggler, signal.SIGSTOP)
    run.release()
    assert "the job finished without replica-0" in process.ends()

    said = shardtune("export", run.output, cluster.folder / "exported").stderr
    assert f"using {run.output / 'replica-1'}" in said
    exported, trained = (read_tensors(path) for path in (cluster.folder / "exported", run.output / "replica-1/model"))
    assert exported.keys() == trained.keys()
    assert all(exported[name].equal(trained[name]) for name in trained)
    assert evaluate(run.output, cluster.data) == evaluate(run.output / "replica-1", cluster.data)
    with WritableHub(cluster.folder / "home") as hub:
        shardtune("push", run.output, "me/model", env=hub.environment(HF_TOKEN=TOKEN))
        assert "model.safetensors" in hub.files("me/model")
        assert not any(name.startswith("replica-") for name in hub.files("me/model"))


@pytest.mark.parametrize("ending", ["signal", "straggler"])
def test_local_replicas_leave_no_process_behind(cluster, ending):
    fault = "hold:forward:3" if ending == "signal" else "freeze:forward:3"
    run, process = start(
        cluster, "--local-replicas=2", "--max-restarts=0", "fault_tolerance.timeout=1s", faults=[fault]
    )
    if ending == "signal":
        wait_until(run.is_held)
        process.popen.terminate()
        process.says(r"replica-\d: stopped by a signal")
        run.release()
        messages = process.ends(1)
        assert "\nstopped by a signal;" in messages and "error:" not in messages
        assert len(list(run.output.glob("replica-*/checkpoints/step-2"))) == 2
    else:
        assert "the job finished without replica-" in process.ends()
    with pytest.raises(ProcessLookupError):
        os.killpg(process.popen.pid, 0)
