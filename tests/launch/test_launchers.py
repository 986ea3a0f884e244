"""Ranks that torchrun, mpirun, srun or the user start, on one host or two, make the same run as one rank."""

import os
import re
import shutil
import signal
import socket
import subprocess

import pytest
from harness import BIN, unavailable
from host_jobs import ENDLESS, LONG, slurm_variables
from hosts import wait_until
from reference import random_rows, write_lines

pytest_plugins = ["host_jobs"]

LOOPBACK = "0100007F"


def program(name):
    return shutil.which(name) or unavailable(f"needs {name}, which ./run test installs")


def mpirun(*options):
    return [program("mpirun"), "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", *options]


def assert_crossed_the_wire(hosts, job):
    weights = (job.model / "model.safetensors").stat().st_size
    assert all(host.bytes_sent() > weights for host in hosts)


def test_two_hosts_under_torchrun(hosts, job):
    torchrun = [program("torchrun"), "--no-python", "--nnodes=2", "--master-addr=alpha"]
    agents = [host.start(*torchrun, f"--node-rank={index}", *job.command()) for index, host in enumerate(hosts)]
    for agent in agents:
        agent.ends()
    job.assert_equals_one_rank()
    assert_crossed_the_wire(hosts, job)


def test_two_hosts_under_mpirun(hosts, job, tmp_path):
    agent = tmp_path / "enter-beta"
    # Like ssh, it is given a host and then the words of a shell command.
    enter = f"nsenter --target={hosts[1].holder.pid} --net --uts --mount"
    agent.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "$*"\n')
    agent.chmod(0o755)
    launcher = mpirun("--prtemca", "plm_ssh_agent", agent, "--host", "alpha:1,beta:2", "-n", 3, "-x", "OMP_NUM_THREADS")
    hosts[0].start(*launcher, *job.command("--master-addr", "alpha")).ends()
    job.assert_equals_one_rank()
    assert job.checkpoint_files() == 3
    assert_crossed_the_wire(hosts, job)


def test_two_hosts_by_flags_with_hybrid_sharding_and_again_once_finished(hosts, job):
    first, second = (process.ends() for process in job.start(hosts, "parallel.replicas=2", ranks=2))
    assert str(job.output / "model") in first.splitlines()
    assert second == ""
    job.assert_equals_one_rank()
    assert_crossed_the_wire(hosts, job)
    assert not list(job.output.glob(".seen*"))

    first, _ = (process.ends() for process in job.start(hosts, "parallel.replicas=2", ranks=2))
    assert "already finished" in first


def test_two_hosts_by_the_variables_of_srun(hosts, job):
    for task in job.start_as_slurm_tasks(hosts):
        task.ends()
    job.assert_equals_one_rank()
    assert job.checkpoint_files() == 3


def test_a_batch_script_without_srun_trains_alone(hosts, job):
    hosts[0].start(*job.command(), env=slurm_variables(0)).ends()
    job.assert_equals_one_rank()
    assert job.checkpoint_files() == 1


def test_standalone_torchrun_restarts_a_killed_rank_from_the_checkpoint(hosts, job):
    torchrun = [program("torchrun"), "--no-python", "--standalone", "--nproc-per-node=2", "--max-restarts=1"]
    agent = hosts[0].start(*torchrun, *job.command(*LONG, "fault_tolerance.shadow=false"))
    job.wait_for_step(4)
    os.kill(agent.ranks()[1], signal.SIGKILL)
    agent.ends()
    (resumed,) = job.events("resume")
    assert 2 <= resumed < 100
    job.assert_equals_one_rank(*LONG)


def test_one_host_under_mpirun(hosts, job):
    hosts[0].start(*mpirun("-n", 2), *job.command()).ends()
    job.assert_equals_one_rank()
    assert job.checkpoint_files() == 2


@pytest.mark.parametrize("launcher", ["own", "open_mpi"])
def test_one_host_listens_on_loopback_only(hosts, job, launcher):
    if launcher == "own":
        hosts[0].start(*job.command(*ENDLESS, "--nproc", 2))
    else:
        # Without mpirun itself, whose sockets are not ours.
        for rank in range(2):
            world = {f"OMPI_COMM_WORLD_{key}": n for key, n in {"RANK": rank, "SIZE": 2, "LOCAL_SIZE": 2}.items()}
            hosts[0].start(*job.command(*ENDLESS), env=world | {"MASTER_ADDR": "alpha"})
    job.wait_for_step(1)
    assert hosts[0].listening() == {LOOPBACK}


@pytest.mark.parametrize(
    ("on_first", "on_second", "message"),
    [
        ([], ["optimizer.lr=0.5"], "rank 2: rank 0 has optimizer.lr 0.001, not 0.5"),
        ([], ["parallel.sharding=optim"], "rank 0 has parallel.sharding optim_grads_params, not optim"),
        ([], ["data.train=other.jsonl"], "rank 0 has other samples in data.train"),
        ([], ["data.train=missing.jsonl"], "rank 2: .*missing.jsonl"),
        (["data.train=missing.jsonl"], [], "rank 0: .*missing.jsonl"),
        ([], ["optimizer.lrr=1"], "optimizer.lrr"),
        (["train.batch=some"], [], "train.batch"),
        ([], ["--max-restart-s=1"], "--max-restart-s"),
        ([], ["optimizer.sync=diloco"], "optimizer.sync concerns replicas"),
    ],
)
def test_bad_or_different_input_ends_all_ranks_with_its_cause(hosts, job, on_first, on_second, message):
    write_lines(hosts[1].folder / "other.jsonl", random_rows(22, seed=1))
    first = hosts[0].start(*job.on_host(0, *on_first, ranks=2))
    second = hosts[1].start(*job.on_host(1, *on_second, ranks=2))
    for process in (first, second):
        assert re.search(message, process.ends(2, within=30))


def test_checkpoints_need_a_shared_output_but_inputs_may_be_copies(hosts, job):
    # Each host has its own working directory.
    for process in job.start(hosts, "output=run"):
        assert "a file system that all hosts share, or do without checkpoints" in process.ends(2)
    job.output = hosts[0].folder / "run"
    assert (job.output / "metrics.jsonl").read_text() == ""

    words = ["output=run", "checkpoint.every=0", "parallel.offload=disk"]
    shutil.copyfile(job.data, hosts[1].folder / "copy.jsonl")
    shutil.copytree(job.model, hosts[1].folder / "copy")
    first = hosts[0].start(*job.on_host(0, *words))
    hosts[1].start(*job.on_host(1, *words, "data.train=copy.jsonl", "model=copy")).ends()
    first.ends()
    job.assert_equals_one_rank()


@pytest.mark.parametrize(("ranks", "victim"), [(2, 1), (1, 0)])
def test_a_killed_rank_ends_the_other_host(hosts, job, ranks, victim):
    processes = job.start(hosts, *ENDLESS, ranks=ranks)
    job.wait_for_step(2)
    os.kill(processes[victim].ranks()[-1], signal.SIGKILL)
    assert "lost the connection to rank" in processes[1 - victim].ends(1, within=15)


def test_sigterm_to_one_rank_saves_and_stops_all(hosts, job):
    words = [*LONG, "checkpoint.every=1000"]
    processes = job.start(hosts, *words, ranks=2)
    job.wait_for_step(2)
    os.kill(processes[1].ranks()[-1], signal.SIGTERM)
    for process in processes:
        assert "the same command continues the run" in process.ends(1)
    stopped = job.events("stop")
    for process in job.start(hosts, *words):
        process.ends()
    assert job.events("resume") == stopped
    job.assert_equals_one_rank(*LONG)


def test_sigterm_ends_the_wait_for_a_host_that_never_comes(hosts, job):
    first = hosts[0].start(*job.on_host(0, ranks=2))
    wait_until(hosts[0].listening)
    first.popen.terminate()
    assert "while waiting for the other hosts" in first.ends(1)


def test_an_unknown_master_is_refused_at_once(hosts, job):
    command = job.command("--nnodes", 2, "--node-rank", 1, "--master-addr", "gamma.invalid")
    assert "check --master-addr" in hosts[1].start(*command).ends(2)


def test_a_task_that_cannot_read_its_recipe_says_so_at_once_and_tells_those_that_come_later(hosts, job):
    recipe = hosts[0].folder / "recipe.yaml"
    recipe.write_text("seed: 1\n")
    command = job.command()
    command.insert(2, "recipe.yaml")
    start = [(hosts[rank // 2], slurm_variables(rank) | {"SLURM_STEP_ID": 0}) for rank in (2, 1, 0)]
    unlucky = start[0][0].start(*command, env=start[0][1])
    unlucky.says("recipe.yaml")
    for task in [host.start(*command, env=env) for host, env in start[1:]]:
        assert re.search("error: rank 2: .*recipe.yaml", task.ends(2, within=30))
    unlucky.ends(2)


def test_the_plan_goes_by_the_host_with_the_least_memory(hosts, job):
    first = hosts[0].start(*job.on_host(0))
    hosts[1].start("prlimit", f"--data={1 << 30}", *job.on_host(1)).ends()
    assert re.search(r"memory: .* for each rank, of \d+\.\d MiB", first.ends())


def test_ranks_that_were_started_apart_tokenise_once_on_a_host(chat_model, tmp_path):
    data = write_lines(
        tmp_path / "rows.jsonl", [{"question": f"What is {i}?", "answer": "A number."} for i in range(4)]
    )
    command = [BIN / "shardtune", "train", f"model={chat_model}", f"data.train={data}", f"output={tmp_path / 'run'}"]
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    env = os.environ | place | {"SHARDTUNE_TOKEN_CACHE": str(tmp_path / "cache")}
    ranks = [subprocess.Popen([*command, "train.steps=1"], env=env | {"RANK": rank}) for rank in "01"]
    assert [rank.wait(timeout=120) for rank in ranks] == [0, 0]
    assert len(list((tmp_path / "cache").glob("*.tokens"))) == 1
