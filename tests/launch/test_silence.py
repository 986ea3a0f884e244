"""A rank or host that falls silent is named, and ends or restarts the run. One that is only slow is waited for."""

import contextlib
import os
import signal
import time

import pytest
from host_jobs import ENDLESS, LONG, Job
from hosts import family, two_hosts, wait_until
from replicas import RunFiles

pytest_plugins = ["host_jobs"]

SHORT = "fault_tolerance.timeout=2s"


def start(hosts, job, *words, ranks=1, faults=()):
    run = RunFiles(job.output)
    for fault in faults:
        run.arm(fault)
    return run, job.start(hosts, *words, ranks=ranks, env={"SHARDTUNE_DRILL": run.drill})


def test_by_default_a_lost_link_or_a_frozen_rank_is_named_within_90_seconds(tiny, token_file, tmp_path):
    """All cases wait out the default timeout together."""
    with contextlib.ExitStack() as stack:

        def begin(name):
            (tmp_path / name).mkdir()
            return stack.enter_context(two_hosts(tmp_path / name)), Job(tiny, token_file, tmp_path / name)

        cut, job = begin("cut")
        cut_run, ending = start(cut, job, *ENDLESS, ranks=2, faults=["hold:forward:3"])
        mended, restarted = begin("mended")
        words = [*LONG, "--max-restarts=1", "fault_tolerance.shadow=false"]
        mended_run, restarting = start(mended, restarted, *words, faults=["hold:forward:4"])
        (host, _), job = begin("frozen")
        frozen_run = RunFiles(job.output)
        frozen_run.arm("hold:forward:3")
        forked = host.start(*job.command(*ENDLESS, "--nproc=2"), env={"SHARDTUNE_DRILL": frozen_run.drill})
        runs = (cut_run, mended_run, frozen_run)
        wait_until(lambda: all(run.is_held() for run in runs))

        began = time.monotonic()
        cut[1].ip("link set wire down")
        mended[1].ip("link set wire down")
        os.kill(forked.ranks()[1], signal.SIGSTOP)
        for run in runs:
            run.release()
        time.sleep(50)
        assert not any("silent" in process.log.read_text() for process in ending + restarting)
        assert all(process.popen.poll() is None for process in (*ending, forked))

        assert "ranks 2-3 on beta were silent for 60s" in ending[0].ends(1)
        assert "rank 0 on alpha was silent for 60s" in ending[1].ends(1)
        assert "error: rank 1 was frozen for 60s" in forked.ends(1)
        restarting[0].says("rank 1 on beta was silent for 60s")
        restarting[1].says("rank 0 on alpha was silent for 60s")
        assert time.monotonic() - began < 90

        mended[1].ip("link set wire up")
        for process in restarting:
            process.ends()
    assert restarted.events("restart")[0] == 2
    restarted.assert_equals_one_rank(*LONG)


def test_a_run_that_needs_all_its_hosts_ends_when_one_stays_away(hosts, job):
    words = [*ENDLESS, SHORT, "fault_tolerance.give_up=3s", "--max-restarts=1", "--nnodes=2:2", "--master-addr=alpha"]
    processes = [host.start(*job.command(*words, f"--node-rank={index}")) for index, host in enumerate(hosts)]
    job.wait_for_step(2)
    hosts[1].ip("link set wire down")
    for process, missing in zip(processes, (1, 0), strict=True):
        last = process.ends(1, within=60).splitlines()[-1]
        assert last.startswith(f"error: waited 3s (fault_tolerance.give_up) in vain for host {missing}, since")


def test_a_frozen_rank_restarts_both_hosts(hosts, job):
    _, processes = start(hosts, job, *LONG, SHORT, "--max-restarts=1", ranks=2, faults=["freeze:forward:4:3"])
    for process in processes:
        assert "rank 3 on beta was silent for 2s" in process.ends()
    job.assert_equals_one_rank(*LONG)


@pytest.mark.parametrize("frozen", [0, 2])
def test_the_tasks_of_another_launcher_name_a_frozen_one(hosts, job, frozen):
    tasks = job.start_as_slurm_tasks(hosts, *ENDLESS, SHORT)
    job.wait_for_step(2)
    os.kill(tasks.pop(frozen).popen.pid, signal.SIGSTOP)
    for task in tasks:
        assert f"error: rank {frozen} on {hosts[frozen // 2].name} was silent for 2s" in task.ends(1, within=30)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rank_in_a_long_step_does_not_wait_for_its_end(hosts, job, ranks):
    faults = [f"hold:forward:2:{rank}" for rank in range(ranks)]
    run, (first, _) = start(hosts, job, SHORT, ranks=ranks, faults=faults)
    wait_until(lambda: len(list(run.drill.glob("held:*"))) == ranks)
    hosts[1].ip("link set wire down")
    assert " on beta w" in first.ends(1, within=30).splitlines()[-1]


@pytest.mark.parametrize("launch", ["one host", "two hosts"])
def test_neither_a_slow_step_nor_a_suspension_of_all_is_silence(hosts, job, launch):
    run = RunFiles(job.output)
    run.arm("hold:forward:2:1")
    env = {"SHARDTUNE_DRILL": run.drill}
    if launch == "one host":
        processes = [hosts[0].start(*job.command(SHORT, "--nproc=2"), env=env)]
    else:
        processes = job.start(hosts, SHORT, ranks=2, env=env)
    wait_until(run.is_held)
    time.sleep(3)
    everyone = [pid for process in processes for pid in family(process.popen.pid)]
    for number, pause in ((signal.SIGSTOP, 6), (signal.SIGCONT, 1)):
        for pid in everyone:
            os.kill(pid, number)
        time.sleep(pause)
    run.release()
    for process in processes:
        process.ends()
    job.assert_equals_one_rank()
