"""Trainers that take turns on one machine, whose speed drifts. Each starts and compiles once, and is then suspended
while the others run."""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil  # type: ignore[import-untyped]
from cluster import whole_lines
from measure import PROGRAM, Line, median_and_range, scratch_folder

POLL_SECONDS = 0.01

# Makes the command of a trainer that appends a line for each step to metrics.jsonl in the given folder.
type Command = Callable[[Path], Sequence[str | Path]]


@dataclass(frozen=True)
class Schedule:
    """One untimed step lies between two rounds: the one in which the trainer is suspended."""

    rounds: int
    timed_steps: int
    untimed_steps: int

    @classmethod
    def add_options(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--rounds", type=positive, default=5, help="turns of each side")
        parser.add_argument("--timed-steps", type=positive, default=6, help="in each turn")
        # torch.compile works in the first, and again in the second if its shapes differ.
        parser.add_argument("--untimed-steps", type=positive, default=2, help="before the first turn")

    @classmethod
    def of(cls, arguments: argparse.Namespace) -> "Schedule":
        return cls(arguments.rounds, arguments.timed_steps, arguments.untimed_steps)

    @property
    def turns(self) -> list[slice]:
        starts = (self.untimed_steps + index * (self.timed_steps + 1) for index in range(self.rounds))
        return [slice(start, start + self.timed_steps) for start in starts]

    @property
    def steps(self) -> int:
        return int(self.turns[-1].stop)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is too few; ask for 1 or more")
    return int(text)


@dataclass(frozen=True)
class Timing:
    steps: list[Line]
    turns: list[slice]
    peak_mib: float  # Of the largest process.
    summary: Line  # A baseline's summary.json, or shardtune's profile.json.

    def totals(self, key: str) -> list[float]:
        return [sum(step[key] for step in self.steps[turn]) for turn in self.turns]

    @property
    def tokens_per_second(self) -> float:
        return statistics.median(a / b for a, b in zip(self.totals("tokens"), self.totals("seconds"), strict=True))

    @property
    def operations_per_second(self) -> float:
        """In shardtune's matmuls, over all ranks. The profile leaves out the first step."""
        operations = sum(kernel["operations"] for rank in self.summary["ranks"] for kernel in rank["kernels"])
        return float(operations / sum(step["tokens"] for step in self.steps[1:]) * self.tokens_per_second)

    def speed_over(self, other: "Timing") -> str:
        """Both took the same samples in each turn."""
        pairs = zip(self.totals("seconds"), other.totals("seconds"), strict=True)
        return median_and_range([theirs / ours for ours, theirs in pairs], "x")

    def __str__(self) -> str:
        return f"{self.tokens_per_second:,.0f} tokens/s, {self.peak_mib:,.0f} MiB"


class Trainer:
    def __init__(self, name: str, command: Command, folder: Path, threads: int) -> None:
        self.name = name
        self.output = folder / "output"
        self.log = folder / "log"
        self.suspended: list[psutil.Process] = []
        with self.log.open("w") as log:
            variables = os.environ | {"OMP_NUM_THREADS": str(threads)}
            self.popen = subprocess.Popen(command(self.output), stdout=log, stderr=log, env=variables)
        self.peak_mib = 0.0

    def steps(self) -> list[Line]:
        return whole_lines(self.output / "metrics.jsonl")

    def has_ended(self) -> bool:
        """Exits if it failed."""
        if self.popen.returncode is None and (ended := os.wait4(self.popen.pid, os.WNOHANG))[0]:
            self.popen.returncode = os.waitstatus_to_exitcode(ended[1])
            self.peak_mib = ended[2].ru_maxrss / 1024
            if self.popen.returncode != 0:
                sys.exit(f"{self.name} failed:\n{self.log.read_text()}")
        return self.popen.returncode is not None

    def processes(self) -> list[psutil.Process]:
        if self.popen.returncode is not None:
            return []
        first = psutil.Process(self.popen.pid)
        return [first, *first.children(recursive=True)]

    def take_turn(self, until: int | None) -> None:
        """Up to the end of that step, or of the run."""
        each(self.suspended, psutil.Process.resume)
        metrics = self.output / "metrics.jsonl"
        while not self.has_ended():
            if until and metrics.exists() and metrics.read_bytes().count(b"\n") >= until:
                break
            time.sleep(POLL_SECONDS)
        self.suspended = self.processes()
        each(self.suspended, psutil.Process.suspend)
        if until and len(self.steps()) > until:
            print(f"{self.name}: its steps are too short for turns, so its figures mean nothing", file=sys.stderr)

    def kill(self) -> None:
        each(self.processes(), psutil.Process.kill)
        self.popen.wait()

    def timing(self, schedule: Schedule) -> Timing:
        [file] = [path for name in ("summary.json", "profile.json") if (path := self.output / name).exists()]
        summary = json.loads(file.read_text())
        return Timing(self.steps(), schedule.turns, summary.get("peak_mib", self.peak_mib), summary)


def each(processes: Sequence[psutil.Process], action: Callable[[psutil.Process], None]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            action(process)


@contextlib.contextmanager
def started(name: str, command: Command, threads: int) -> Iterator[Trainer]:
    with scratch_folder() as folder:
        trainer = Trainer(name, command, folder, threads)
        try:
            yield trainer
        finally:
            trainer.kill()


def take_turns(
    commands: Mapping[str, Command],
    schedule: Schedule,
    threads: int,
    between_rounds: Callable[[], None] = lambda: None,
) -> dict[str, Timing]:
    """`threads` is for each rank. All sides are in memory at once."""
    trainers: dict[str, Trainer] = {}
    with contextlib.ExitStack() as stack:
        for turn in schedule.turns:
            between_rounds()
            for name, command in commands.items():
                if name not in trainers:
                    trainers[name] = stack.enter_context(started(name, command, threads))
                trainers[name].take_turn(turn.stop if turn.stop < schedule.steps else None)
                note(name, trainers[name].steps(), turn)
        return {name: trainer.timing(schedule) for name, trainer in trainers.items()}


def note(name: str, steps: list[Line], turn: slice) -> None:
    seconds = ", ".join(f"{step['seconds']:.2f}" for step in steps[turn])
    first = "step 1 has {tokens} tokens and a loss of {loss:.6f}".format_map(steps[0])
    print(f"{name}: {seconds} s; {first}", file=sys.stderr, flush=True)


def shardtune_command(settings: Sequence[str], schedule: Schedule) -> Command:
    """Rows in the file's order, no checkpoints, and ranks that do not take a suspension for a failure."""
    common = [f"train.steps={schedule.steps}", "data.shuffle=false", "optimizer.lr=1e-5", "checkpoint.every=0"]
    common += ["fault_tolerance.timeout=24h"]
    return lambda output: [PROGRAM, "train", "--profile", f"output={output}", *common, *settings]
