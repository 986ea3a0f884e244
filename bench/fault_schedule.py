"""Kills and freezes three replicas by a seeded schedule, in every phase of a step, and checks what they leave."""

import itertools
import json
import random
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cluster import Cluster, Replica, state_hash, wait_until
from measure import Line

# `anywhere` is a signal to the whole replica at a random moment. The others are injected into one rank.
PHASES = ["forward", "reduce", "vote", "verdict", "heal", "serve", "save", "anywhere"]
# The most steps that one fault and the recovery from it take.
STEPS_PER_FAULT = 7


@dataclass(frozen=True)
class Fault:
    action: str
    phase: str


@dataclass(frozen=True)
class Layout:
    ranks: int
    sharding: str
    more: tuple[str, ...] = ()

    def words(self) -> list[str]:
        return [f"--nproc={self.ranks}", f"parallel.sharding={self.sharding}", *self.more]


USUAL = Layout(2, "optim_grads_params")
UNLIKE = [
    USUAL,
    Layout(1, "no_shard"),
    Layout(2, "no_shard"),
    Layout(2, "optim_grads", ("parallel.offload=disk",)),
    Layout(3, "optim"),
    Layout(3, "optim_grads_params"),
    Layout(4, "optim_grads_params", ("parallel.replicas=2",)),
]


def schedule(count: int, generator: random.Random, phases: Sequence[str] = PHASES) -> list[Fault]:
    """Goes through every pair of action and phase before it repeats one."""
    faults: list[Fault] = []
    while len(faults) < count:
        pairs = [Fault(*pair) for pair in itertools.product(["kill", "freeze"], phases)]
        faults += generator.sample(pairs, len(pairs))
    return faults[:count]


class FaultedJob:
    """Lets the job take one step at a time, so that it needs no timing and cannot end early.

    The first replica is only ever frozen, so that a leak would add up in it. It has the usual layout, and the
    others draw one of `layouts` at each start.
    """

    def __init__(
        self, cluster: Cluster, timeout_ms: int, generator: random.Random, layouts: Sequence[Layout] = (USUAL,)
    ) -> None:
        self.cluster, self.generator, self.layouts = cluster, generator, layouts
        words = ["checkpoint.every=2", f"fault_tolerance.timeout={timeout_ms}ms"]
        self.replicas = [cluster.replica(name, *words) for name in "abc"]
        self.ranks: dict[Replica, int] = {}
        self.step = 0
        self.lines: list[Line] = []  # Of all metrics, also those that a restart drops.
        self.saved: dict[tuple[int, str], set[str]] = {}
        self.compared = 0

    def run(self, faults: Sequence[Fault], after_each: Callable[[], None] = lambda: None) -> None:
        first, *late = self.replicas
        self.advance(partial(self.start, first))
        for replica in late:
            self.bring_back(replica, partial(self.start, replica))
        for fault in faults:
            self.inject(fault)
            after_each()

    def start(self, replica: Replica) -> None:
        layout = USUAL if replica is self.replicas[0] else self.generator.choice(self.layouts)
        self.ranks[replica] = layout.ranks
        replica.start(more=layout.words())

    def stop(self) -> str:
        """Ends the job by a signal, at which all must save the same state. Returns its hash."""
        while not all(map(self.is_at_front, self.replicas)):
            for replica in self.replicas:
                self.bring_back(replica, lambda: None)
        for replica in self.replicas:
            replica.process.send(signal.SIGTERM)
        self.await_end(status=1)
        hashes = {state_hash(replica.output / f"checkpoints/step-{self.step}") for replica in self.replicas}
        assert len(hashes) == 1, "the weights differ"
        return hashes.pop()

    def await_end(self, status: int) -> None:
        self.clear_holds()
        for replica in self.replicas:
            replica.process.ends(status)
            self.lines += replica.metrics()

    def advance(self, meanwhile: Callable[[], object] = lambda: None) -> None:
        """Returns once some replica has committed one more step."""
        self.step += 1
        for replica in self.replicas:
            replica.arm(f"hold:update:{self.step}")
        self.clear_holds(keep=self.step)
        meanwhile()
        wait_until(lambda: any(map(self.is_at_front, self.replicas)))

    def clear_holds(self, keep: int | None = None) -> None:
        # In this order, as the one turns into the other.
        for pattern, replica in itertools.product(["hold:*", "held:*"], self.replicas):
            for file in replica.drill.glob(pattern):
                if not file.name.endswith(f":{keep}"):
                    file.unlink(missing_ok=True)

    def inject(self, fault: Fault) -> None:
        victim = self.generator.choice(self.replicas[1:] if fault.action == "kill" else self.replicas)
        if fault.phase == "anywhere":
            self.advance(lambda: self.signal_soon(victim, signal.SIGKILL if fault.action == "kill" else signal.SIGSTOP))
        else:
            self.inject_in_phase(victim, fault)
        # The others go on without it.
        self.advance()
        if fault.action == "kill":
            victim.process.kill()
            self.lines += victim.metrics()[-STEPS_PER_FAULT:]
            self.bring_back(victim, partial(self.start, victim))
        else:
            self.bring_back(victim, lambda: victim.process.send(signal.SIGCONT))
        self.compare_checkpoints()

    def signal_soon(self, victim: Replica, number: int) -> None:
        time.sleep(self.generator.uniform(0, 0.01))
        victim.process.send(number)

    def inject_in_phase(self, victim: Replica, fault: Fault) -> None:
        ranks = [self.generator.randrange(self.ranks[victim])]
        healer = victim
        if fault.phase == "serve":
            healer = self.generator.choice([other for other in self.replicas if self.reads_from(other, victim)])
            # Which of its ranks are read depends on both layouts.
            ranks = list(range(self.ranks[victim]))
        pending = [victim.arm(f"{fault.action}:{fault.phase}:{self.step + 1}:{rank}") for rank in ranks]
        while all(file.exists() for file in pending):
            # Whoever misses a commit must heal.
            if fault.phase in ("heal", "serve") and not any(healer.drill.glob("drop:*")):
                healer.arm(f"drop:verdict:{self.step + 1}")
                self.advance()
            self.advance()
        for file in pending:
            file.unlink(missing_ok=True)

    def reads_from(self, healer: Replica, source: Replica) -> bool:
        """A healer's ranks take the other replicas in turn."""
        return source in [other for other in self.replicas if other is not healer][: self.ranks[healer]]

    def bring_back(self, replica: Replica, start: Callable[[], object]) -> None:
        """Returns once it has committed a step with the others."""
        start()
        while True:
            wait_until(lambda: self.cluster.is_asking(replica) or self.is_at_front(replica))
            if self.is_at_front(replica):
                return
            self.advance()

    def is_at_front(self, replica: Replica) -> bool:
        return (replica.drill / f"held:update:{self.step}").exists()

    def compare_checkpoints(self) -> None:
        """Replicas that claim the same step and lineage must have saved the same values."""
        for replica in self.replicas:
            for path in replica.output.glob("checkpoints/step-*[0-9]/manifest.json"):
                try:
                    manifest = json.loads(path.read_text())
                    saved = state_hash(path.parent)
                except FileNotFoundError:
                    continue
                hashes = self.saved.setdefault((manifest["step"], manifest["lineage"]), set())
                self.compared += len(hashes)
                hashes.add(saved)
                assert len(hashes) == 1, f"the replicas hold different weights at step {manifest['step']}"


def one_for_each_step(lines: Sequence[Line]) -> list[Line]:
    by_step = {line["step"]: line for line in lines}
    return [by_step[step] for step in sorted(by_step)]


def check_samples(lines: Sequence[Line], rows: Sequence[Line], batch: int, steps: int) -> None:
    """The logged counts are sums of what each replica computed, and rows of unequal length make them telling."""
    assert [line["step"] for line in one_for_each_step(lines)] == list(range(1, steps + 1))
    batches = list(itertools.batched(rows, batch, strict=False))
    for line in lines:
        own = batches[(line["step"] - 1) % len(batches)]
        tokens = sum(len(row["input_ids"]) for row in own)
        trained = sum(label >= 0 for row in own for label in row["labels"][1:])
        assert (line["samples"], line["tokens"], line["trained_tokens"]) == (len(own), tokens, trained), line
