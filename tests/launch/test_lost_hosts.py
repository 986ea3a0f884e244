"""Hosts that are lost and return, under shardtune's launcher and under torchrun's agent."""

import json
import re
import shutil
import time

import pytest
from harness import shardtune, unavailable
from host_jobs import Job
from hosts import wait_until
from reference import make_model, read_lines
from replicas import RunFiles, free_port

pytest_plugins = ["host_jobs"]

STEPS = 12
RECIPE = [f"train.steps={STEPS}", "train.exact=true", "train.micro_batch_tokens=64"]
ELASTIC = [*RECIPE, "checkpoint.every=0", "fault_tolerance.timeout=2s"]


def hashes(job):
    return [(line["step"], line["weights_hash"]) for line in read_lines(job.output / "metrics.jsonl")]


@pytest.fixture(scope="module")
def faultless(tiny, token_file, tmp_path_factory):
    job = Job(tiny, token_file, tmp_path_factory.mktemp("faultless"))
    shardtune(*job.command(*RECIPE)[1:])
    return hashes(job)


class Drill:
    """Holds a run at chosen steps, and sees that the lines which it had written by then stay as they are."""

    def __init__(self, job, *steps):
        self.job, self.run, self.written = job, RunFiles(job.output), ""
        for step in steps:
            self.run.arm(f"hold:forward:{step}")
        self.env = {"SHARDTUNE_DRILL": self.run.drill}

    def reach(self, step):
        """Lets the run go on from an earlier hold, and waits until it is in that step."""
        wait_until(lambda: self.release(before=step) or (self.run.drill / f"held:forward:{step}").exists())
        self.check_lines()

    def release(self, before=STEPS):
        for held in self.run.drill.glob("held:*"):
            if int(held.name.split(":")[-1]) < before:
                held.unlink()

    def check_lines(self):
        before, self.written = self.written, (self.job.output / "metrics.jsonl").read_text()
        assert self.written.startswith(before)

    def restarts(self):
        return [(line["step"], line["ranks"]) for line in self.run.events("restart")]

    def reasons(self):
        return [line["reason"] for line in self.run.events("restart")]


def test_a_host_of_two_ranks_is_cut_off_and_returns(hosts, job, faultless):
    drill = Drill(job, 4, 8)
    first, second = job.start(hosts, *ELASTIC, "--max-restarts=1", ranks=2, env=drill.env)
    drill.reach(4)
    hosts[1].ip("link set wire down")
    drill.reach(8)
    second.says("for host 0, since too few hosts are here")
    hosts[1].ip("link set wire up")
    second.says("waiting for the end of a step")
    drill.release()
    assert "restart 1 of 1, on 2 ranks of 1 host" in first.ends()
    assert "restart 1" not in second.ends()
    drill.check_lines()
    assert drill.restarts() == [(3, 2), (8, 4)]
    assert "ranks 2-3 on beta were silent" in drill.reasons()[0]
    assert drill.reasons()[1] == "host 1 (beta) returned"
    assert hashes(job) == faultless


def test_the_first_host_dies_with_its_link_and_is_started_again(hosts, job, faultless):
    """Only its lock in the shared output shows that it is gone."""
    words = [*ELASTIC, "checkpoint.resume=none", "--max-restarts=1"]
    drill = Drill(job, 4, 8)
    first, second = job.start(hosts, *words, env=drill.env)
    drill.reach(4)
    wait_until(lambda: (job.output / ".hosts").exists())
    time.sleep(1)
    hosts[0].ip("link set wire down")
    first.kill()
    drill.reach(8)
    hosts[0].ip("link set wire up")
    mistaken = hosts[0].start(*job.on_host(0, *words, "optimizer.lrr=1"))
    assert "optimizer.lrr" in mistaken.ends(2, within=30)
    again = hosts[0].start(*job.on_host(0, *words), env=drill.env)
    again.says("waiting for the end of a step")
    time.sleep(0.5)
    drill.release()
    second.ends()
    assert str(job.output / "model") in again.ends().splitlines()
    drill.check_lines()
    assert drill.restarts() == [(3, 1), (8, 2)]
    assert drill.reasons()[1] == "host 0 (alpha) returned"
    assert hashes(job) == faultless


def test_of_three_hosts_one_loses_a_rank_the_first_dies_and_bad_replacements_are_dropped(hosts, job, faultless):
    """With a timeout that nothing here may wait for."""
    flags = ["--nnodes=2:3", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=2"]
    flags.append("fault_tolerance.timeout=1h")
    drill = Drill(job, 6, 9, 11)
    drill.run.arm("kill:forward:3:2")

    def start(index, *words):
        command = job.command(*RECIPE, "checkpoint.every=0", *flags, f"--node-rank={index}", *words)
        return hosts[0].start(*command, env=drill.env)

    first, second, third = start(0), start(1, "--nproc=1:2"), start(2, "--nproc=1:2")
    drill.reach(6)
    first.kill()
    drill.reach(9)
    stranger = start(0, "optimizer.lr=0.5")
    stranger.says("waiting for the end of a step")
    time.sleep(0.5)
    drill.release(before=10)
    assert "start every rank with the same recipe" in stranger.ends(2)
    drill.reach(11)
    drill.run.arm("fail:load:0")
    ailing = start(0)
    ailing.says("waiting for the end of a step")
    time.sleep(0.5)
    drill.release()
    ailing.ends(1)
    assert "turned away" not in second.ends() + third.ends()
    drill.check_lines()
    assert drill.restarts() == [(2, 4), (5, 3), (9, 3), (11, 3)]
    assert "rank 2 was ended by signal 9" in drill.reasons()[0]
    assert hashes(job) == faultless


def test_a_host_that_was_left_behind_finds_the_run_finished(hosts, job, faultless):
    words = [*ELASTIC, "--max-restarts=1"]
    drill = Drill(job, 4)
    first, second = job.start(hosts, *words, env=drill.env)
    drill.reach(4)
    hosts[1].ip("link set wire down")
    drill.release()
    first.ends()
    assert re.search("the run has finished without this host|has already finished", second.ends())
    hosts[1].ip("link set wire up")
    assert "the run has finished without this host" in hosts[1].start(*job.on_host(1, *words)).ends()
    assert hashes(job) == faultless


def test_hosts_on_which_the_run_does_not_fit_wait_for_a_replacement_and_then_give_up(hosts, job, tmp_path):
    job.model = make_model(tmp_path / "wide", hidden_size=192, intermediate_size=768, num_hidden_layers=4)
    words = ["train.steps=6", "checkpoint.every=1", "parallel.offload=none", "train.recompute=false"]
    words.append("fault_tolerance.shadow=false")
    on_two, on_four = (
        json.loads(shardtune("plan", *job.command(*words)[2:], f"--nproc={ranks}", "--json").stdout)["peak_host_bytes"]
        for ranks in (2, 4)
    )
    words += [f"parallel.memory_limit={(on_two + on_four) // 2 >> 20}MiB", "fault_tolerance.give_up=5s"]
    words.append("--max-restarts=2")
    drill = Drill(job, 3, 5)
    first, second = job.start(hosts, *words, ranks=2, env=drill.env)
    drill.reach(3)
    second.kill()
    drill.release()
    first.says("waiting up to 5s for host 1, since the run cannot go on with the rest")
    second = hosts[1].start(*job.on_host(1, *words, ranks=2), env=drill.env)
    wait_until(drill.run.is_held)
    assert [ranks for _, ranks in drill.restarts()] == [4]
    second.kill()
    drill.release()
    last = first.ends(1).split("error: ")[-1]
    assert last.startswith("waited 5s (fault_tolerance.give_up) in vain for host 1")
    assert "the run needs at least" in last


@pytest.mark.parametrize(
    ("on_first", "on_second", "message"),
    [
        ([], ["optimizer.lr=0.5"], "rank 0 has optimizer.lr 0.001, not 0.5"),
        ([], ["optimizer.lrr=1"], "optimizer.lrr"),
        (["train.batch=some"], [], "train.batch"),
    ],
)
def test_a_mistake_at_the_first_start_ends_every_host(hosts, job, on_first, on_second, message):
    first = hosts[0].start(*job.on_host(0, *on_first, "--max-restarts=1"))
    second = hosts[1].start(*job.on_host(1, *on_second, "--max-restarts=1"))
    for process in (first, second):
        assert message in process.ends(2, within=30)


@pytest.mark.parametrize(
    ("on_first", "on_second", "env", "message"),
    [
        (1, 0, {}, "only some hosts have --max-restarts"),
        (0, 1, {}, "only some hosts have --max-restarts"),
        (1, 2, {}, "host 1 (beta) has --nnodes 1:2 --max-restarts 2"),
        (1, 1, {"SHARDTUNE_SECRET": "the secret of somebody else"}, "it has another secret"),
    ],
)
def test_a_host_of_another_job_is_turned_away(hosts, job, on_first, on_second, env, message):
    first = hosts[0].start(*job.on_host(0, f"--max-restarts={on_first}"))
    assert message in hosts[1].start(*job.on_host(1, f"--max-restarts={on_second}"), env=env).ends(2, within=30)
    first.says("turned away a process at 192.0.2.2")
    assert first.popen.poll() is None


def test_torchrun_gains_an_agent_loses_a_worker_and_loses_the_agent(hosts, job, faultless):
    """The new agent gets rank 0, as its host has the lower name, and only the other knows that the run has begun."""
    torchrun = [shutil.which("torchrun") or unavailable("needs torchrun"), "--no-python", "--nnodes=1:2"]
    torchrun += ["--max-restarts=3", "--rdzv-backend=c10d", "--rdzv-endpoint=beta", "--rdzv-id=job"]
    torchrun.append("--rdzv-conf=last_call_timeout=4,keep_alive_interval=1")
    drill = Drill(job, 3, 9)
    drill.run.arm("kill:forward:6:1")

    def start(host, ranks):
        command = job.command(*RECIPE, "checkpoint.every=0", "checkpoint.resume=none")
        env = drill.env | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1}
        return host.start(*torchrun, f"--nproc-per-node={ranks}", f"--log-dir={host.folder}", *command, env=env)

    first = start(hosts[1], 1)
    drill.reach(3)
    second = start(hosts[0], 2)
    first.says("closing signal SIGTERM")
    drill.reach(9)
    second.kill()
    drill.release()
    first.ends()
    drill.check_lines()
    # An agent that is late for a round causes one more.
    sizes = [ranks for _, ranks in drill.restarts()]
    assert (sizes[0], sizes[-1]) == (3, 1)
    assert drill.reasons()[0] == "torchrun restarted the ranks as a host came or went"
    assert "after a loss: lost the connection to rank 1" in drill.reasons()[1]
    assert hashes(job) == faultless
