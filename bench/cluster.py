"""A lighthouse and replicas on this host, to be watched, held, frozen and killed. The tests use it too."""

import contextlib
import hashlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

from measure import PROGRAM, Line

PATIENCE = 60
# Starts a command with process ids of its own, so that it can share no memory, as on another host.
APART = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]

type Environment = Mapping[str, object] | None


def wait_until(condition: Callable[[], object], interval: float = 0.005) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing happened for {PATIENCE} s")
        time.sleep(interval)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def whole_lines(path: Path) -> list[Line]:
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


class Process:
    """A command in a process group of its own, with all that it prints in a file."""

    def __init__(self, command: Sequence[object], log: Path, env: Environment = None) -> None:
        self.log = log
        variables = os.environ | {key: str(value) for key, value in (env or {}).items()}
        with log.open("w") as file:
            self.popen = subprocess.Popen(
                list(map(str, command)), stdout=file, stderr=file, env=variables, cwd=log.parent, process_group=0
            )

    def is_running(self) -> bool:
        return self.popen.poll() is None

    def children(self) -> list[int]:
        """All but the keeper of its shadows."""
        return [child for child, is_keeper in self._forked() if not is_keeper]

    def keepers(self) -> list[int]:
        return [child for child, is_keeper in self._forked() if is_keeper]

    def _forked(self) -> list[tuple[int, bool]]:
        forked = []
        for child in Path(f"/proc/{self.popen.pid}/task/{self.popen.pid}/children").read_text().split():
            with contextlib.suppress(OSError):
                forked.append((int(child), Path(f"/proc/{child}/comm").read_text() == "shardtune-keep\n"))
        return forked

    def send(self, number: int) -> None:
        if self.is_running():
            os.killpg(self.popen.pid, number)

    def kill(self) -> None:
        self.send(signal.SIGKILL)
        self.popen.wait()

    def says(self, pattern: str) -> re.Match[str]:
        """Waits until it has printed a match."""
        wait_until(lambda: not self.is_running() or re.search(pattern, self.log.read_text()))
        if match := re.search(pattern, self.log.read_text()):
            return match
        raise AssertionError(f"{self.log.name} ended without saying {pattern}:\n{self.log.read_text()}")

    def ends(self, status: int = 0) -> str:
        """Waits, checks the exit status and returns all that it printed."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(PATIENCE)
        if self.popen.returncode != status:
            raise AssertionError(f"{self.log.name} exited {self.popen.returncode}:\n{self.log.read_text()}")
        return self.log.read_text()


class RunFiles:
    """What a run writes, and the folder from which it takes injected faults (SHARDTUNE_DRILL)."""

    def __init__(self, output: Path) -> None:
        self.output = output
        self.drill = output.with_suffix(".drill")
        self.drill.mkdir(exist_ok=True)

    def arm(self, fault: str) -> Path:
        (self.drill / fault).touch()
        return self.drill / fault

    def is_held(self) -> bool:
        return any(self.drill.glob("held:*"))

    def release(self) -> None:
        wait_until(self.is_held)
        for file in self.drill.glob("held:*"):
            file.unlink()

    def metrics(self) -> list[Line]:
        lines = whole_lines(self.output / "metrics.jsonl")
        assert all(first["step"] < second["step"] for first, second in itertools.pairwise(lines)), "steps must rise"
        return lines

    def events(self, kind: str) -> list[Line]:
        return [line for line in whole_lines(self.output / "events.jsonl") if line["event"] == kind]

    def result_hash(self) -> str:
        (weights,) = self.output.glob("*/*.safetensors")
        return hashlib.sha256(weights.read_bytes()).hexdigest()


def state_hash(checkpoint: Path) -> str:
    """Of the weights and the optimizer's state, however many ranks saved them."""
    ranges = {}
    for file in json.loads((checkpoint / "manifest.json").read_text())["files"]:
        content = (checkpoint / file["name"]).read_bytes()
        start = 8 + int.from_bytes(content[:8], "little")
        for key, entry in json.loads(content[8:start]).items():
            if key != "__metadata__":
                vector, _, first = key.rpartition("/")
                begin, end = entry["data_offsets"]
                ranges[vector, int(first)] = content[start + begin : start + end]
    return hashlib.sha256(b"".join(ranges[key] for key in sorted(ranges))).hexdigest()


class Replica(RunFiles):
    process: Process

    def __init__(self, cluster: "Cluster", name: str, words: Sequence[object], env: Environment) -> None:
        super().__init__(cluster.folder / name)
        self.cluster, self.name, self.words = cluster, name, words
        self.env = {"SHARDTUNE_DRILL": self.drill, "OMP_NUM_THREADS": 1, **(env or {})}

    def start(self, *wrapper: str, more: Sequence[object] = ()) -> Self:
        """`more` words are for this start alone."""
        command = [*wrapper, self.cluster.program, "train", *self.cluster.recipe, f"output={self.output}", *self.words]
        self.process = self.cluster.run(self.name, [*command, *more], self.env)
        return self


class Cluster:
    """Nothing that it starts outlives its `with` block."""

    def __init__(self, folder: Path, recipe: Sequence[object]) -> None:
        self.folder, self.recipe = folder, list(recipe)
        self.processes: list[Process] = []
        self.url = self.status_url = ""
        self.program = PROGRAM  # That of the replicas.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        for process in self.processes:
            if error and process.is_running():
                error.add_note(f"--- {process.log.name}\n{process.log.read_text()[-1500:]}")
            process.kill()

    def run(self, name: str, command: Sequence[object], env: Environment = None) -> Process:
        self.processes.append(Process(command, self.folder / f"{name}-{len(self.processes)}.log", env))
        return self.processes[-1]

    def start_lighthouse(self, *flags: object, heartbeat_ms: int = 700, env: Environment = None) -> Process:
        """At a free port, or where the last one was."""
        command = [PROGRAM, "lighthouse", "--bind", self.url or "127.0.0.1:0", "--heartbeat_timeout_ms", heartbeat_ms]
        lighthouse = self.run("lighthouse", [*command, *flags], env)
        self.url, self.status_url = lighthouse.says(r"listening at (\S+); the status page is (\S+)\n").groups()
        return lighthouse

    def page(self, path: str = "/") -> str:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(self.status_url + path) as response:
            return str(response.read().decode())

    def status(self) -> Line:
        return dict(json.loads(self.page("/status.json")))

    def is_asking(self, replica: Replica) -> bool:
        entries = (entry for entry in self.status()["replicas"] if entry["id"].startswith(replica.name + ":"))
        return any(entry["asking"] and entry["alive"] for entry in entries)

    def replica(self, name: str, *words: object, env: Environment = None) -> Replica:
        """Not started yet."""
        return Replica(
            self, name, [f"fault_tolerance.lighthouse={self.url}", f"fault_tolerance.replica={name}", *words], env
        )
