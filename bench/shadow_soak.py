"""Puts a run with shadows and no checkpoints through a seeded schedule of faults."""

import argparse
import contextlib
import itertools
import json
import random
import signal
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import psutil  # type: ignore[import-untyped]
from cluster import Process, RunFiles, free_port, wait_until
from exact_trial import Method, Trial
from growth import Resources, resources_of, what_grew
from measure import PROGRAM, Line

KEEPER = "shardtune-keep"
PHASES = ["forward", "backward", "commit", "update"]
# `anywhere` is a signal at a random moment, and `load` a second death during the recovery from a first.
FAULTS = [*itertools.product(["kill"], [*PHASES, "anywhere", "load"]), ("freeze", "anywhere"), ("wipe", "backward")]
FAULTS_OF_HOSTS = [("kill", "host")]
# Enough for a keeper that was lost to be seeded again.
STEPS_BETWEEN_FAULTS = 3
MOST_STEPS = 100_000


class Tail:
    """The lines of a log so far, each read once."""

    def __init__(self, path: Path) -> None:
        self.path, self.read_bytes = path, 0
        self.seen: list[Line] = []

    def lines(self) -> list[Line]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.read_bytes)
            for line in file.read().split(b"\n")[:-1]:
                self.read_bytes += len(line) + 1
                self.seen.append(json.loads(line))
        return self.seen

    def await_more(self, count: int) -> None:
        wanted = len(self.lines()) + count
        wait_until(lambda: len(self.lines()) >= wanted)


class ShadowedJob:
    """Hosts of two ranks each. The first host's launcher and keeper are never killed, so that a leak would add up."""

    def __init__(self, trial: Trial, hosts: int, generator: random.Random) -> None:
        self.trial, self.generator, self.ranks = trial, generator, 2 * hosts
        self.run = trial.new_run()
        self.steps, self.events = Tail(self.run.output / "metrics.jsonl"), Tail(self.run.output / "events.jsonl")
        self.words = ["--nproc=2", f"--max-restarts={MOST_STEPS}", "parallel.sharding=optim_grads_params"]
        self.words += [f"output={self.run.output}", "fault_tolerance.timeout=1s"]
        if hosts > 1:
            self.words += [f"--nnodes={hosts}", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        self.launchers = [self.start(index, hosts) for index in range(hosts)]
        self.await_steps()

    def start(self, index: int, hosts: int) -> Process:
        command = [PROGRAM, "train", *self.trial.recipe, *self.words, *([f"--node-rank={index}"] if hosts > 1 else [])]
        return self.trial.run(f"host-{index}", command, {"SHARDTUNE_DRILL": self.run.drill, "OMP_NUM_THREADS": 1})

    def restarts(self) -> list[Line]:
        return [line for line in self.events.lines() if line["event"] == "restart"]

    def await_steps(self) -> None:
        self.steps.await_more(STEPS_BETWEEN_FAULTS)

    @contextlib.contextmanager
    def restart_on(self, ranks: int) -> Iterator[None]:
        before = len(self.restarts())
        yield
        wait_until(lambda: any(line["ranks"] == ranks for line in self.restarts()[before:]))
        self.await_steps()

    def inject(self, action: str, phase: str) -> None:
        rank = self.generator.randrange(self.ranks)
        if action == "wipe":
            fault = self.run.arm(f"wipe:{phase}:1:{self.ranks - 1}")
            wait_until(lambda: not fault.exists())
            self.await_steps()
        elif phase == "host":
            with self.restart_on(self.ranks - 2):
                self.launchers[-1].kill()
            with self.restart_on(self.ranks):
                self.launchers[-1] = self.start(len(self.launchers) - 1, len(self.launchers))
        else:
            with self.restart_on(self.ranks):
                self.strike(action, phase, rank)

    def strike(self, action: str, phase: str, rank: int) -> None:
        if phase != "anywhere":
            self.run.arm(f"{action}:{phase}:1:{rank}")
        if phase in ("anywhere", "load"):
            time.sleep(self.generator.uniform(0, 0.05))
            children = psutil.Process(self.generator.choice(self.launchers).popen.pid).children()
            victim = self.generator.choice([child for child in children if child.name() != KEEPER][-2:])
            victim.send_signal(signal.SIGKILL if action == "kill" else signal.SIGSTOP)

    def long_lived(self) -> list[int]:
        """The first launcher, and the last process under it that keeps shadows."""
        launcher = psutil.Process(self.launchers[0].popen.pid)
        [supervisor] = [child for child in launcher.children() if child.name() == KEEPER]
        return [launcher.pid, supervisor.children()[0].pid]

    def stop(self) -> None:
        for launcher in self.launchers:
            launcher.send(signal.SIGTERM)
        for launcher in self.launchers:
            launcher.ends(status=1)


def faultless_lines(trial: Trial, steps: int) -> list[Line]:
    run = trial.new_run()
    process = trial.run("faultless", [PROGRAM, "train", *trial.recipe, f"output={run.output}"], {"OMP_NUM_THREADS": 1})
    tail = Tail(run.output / "metrics.jsonl")
    while len(tail.lines()) < steps:
        tail.await_more(1)
    process.kill()
    return tail.lines()[:steps]


def check_against_faultless(trial: Trial, run: RunFiles, written: list[Line]) -> None:
    """`written` has every line that was ever appended."""
    assert written == run.metrics(), "a line was written twice"
    assert [line["step"] for line in written] == list(range(1, len(written) + 1)), "a line is missing"
    assert {line["from"] for line in run.events("restart")} == {"shadows"}
    for line, wanted in zip(written, faultless_lines(trial, len(written)), strict=True):
        assert all(line[key] == wanted[key] for key in ("loss", "grad_norm", "tokens", "weights_hash")), (line, wanted)


def soak_on(folder: Path, hosts: int, count: int, generator: random.Random) -> list[list[Resources]]:
    """Goes through every kind of fault before it repeats one. Returns what the long-lived processes took after each."""
    kinds = FAULTS + (FAULTS_OF_HOSTS if hosts > 1 else [])
    rounds = (generator.sample(kinds, len(kinds)) for _ in itertools.count())
    faults = list(itertools.islice(itertools.chain.from_iterable(rounds), count))
    usage = []
    with Trial(folder, Method(lora=False, precision="fp32", experts=False), MOST_STEPS) as trial:
        job = ShadowedJob(trial, hosts, generator)
        for fault in faults:
            job.inject(*fault)
            usage.append([resources_of(process) for process in job.long_lived()])
        job.stop()
        lines = job.steps.lines()
        check_against_faultless(trial, job.run, lines)
    print(f"{hosts} host(s): {count} faults and {len(job.restarts())} restarts in {len(lines)} steps")
    print(", ".join(f"{action}:{phase} {times}" for (action, phase), times in sorted(Counter(faults).items())))
    print(f"every step was logged once with the faultless hash, the last with {lines[-1]['weights_hash']}", flush=True)
    return usage


def soak(folder: Path, arguments: argparse.Namespace) -> list[str]:
    """Half of the faults on one host, and half on two. Fails on a hang, a step that is lost, other bits, or growth."""
    generator = random.Random(arguments.seed)
    # On one host the keeper is wiped too, so only the launcher lives through it all.
    alone = soak_on(folder / "one-host", 1, arguments.faults // 2, generator)
    grown = what_grew(["the launcher of one host"], alone)
    apart = soak_on(folder / "two-hosts", 2, arguments.faults - arguments.faults // 2, generator)
    return grown + what_grew(["the launcher of two hosts", "its keeper"], apart)
