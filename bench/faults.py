"""Measures what fault tolerance costs, with and without faults, and soaks replicas in them.

Run it on an otherwise idle machine. Every rank gets one thread. It exits 1 if a figure misses its bound.
"""

import argparse
import contextlib
import random
import signal
import statistics
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cluster import APART, Cluster, Process, RunFiles, free_port, state_hash, wait_until
from fault_schedule import STEPS_PER_FAULT, UNLIKE, USUAL, FaultedJob, check_samples, schedule
from growth import Resources, resources_of, what_grew
from measure import PROGRAM, Line, scratch_folder, write_lines
from random_data import token_rows
from random_weights import MODELS, write_base

BATCH = 6
VOCABULARY = 4096
UNTIMED_STEPS = 3
STEPS_PER_TURN = 4
TURNS = 10
STEPS_BETWEEN_FAULTS = 15
STEPS_AWAY = 4
TIMEOUT_SECONDS = 2
MOST_OVERHEAD = 0.03
LEAST_COMMITTED = 0.9
# The soak compares quarters of its faults.
FEWEST_FAULTS = 4
MOST_FAULTS = 1000
SHAPE = MODELS["SmolLM2-135M"] | {"vocab_size": VOCABULARY}
TINY = SHAPE | {"num_hidden_layers": 2, "hidden_size": 72, "intermediate_size": 64, "vocab_size": 256}


def cluster_in(folder: Path, model: Path, data: Path, steps: int, *words: str) -> Cluster:
    folder.mkdir()
    recipe = [f"model={model}", f"data.train={data}", "data.shuffle=false", f"train.batch={BATCH}"]
    return Cluster(folder, [*recipe, f"train.steps={steps}", *words])


def median_step(lines: Sequence[Line]) -> float:
    return float(statistics.median(line["seconds"] for line in lines))


def wait_for_step(run: RunFiles, step: int) -> None:
    # Slowly, since the replicas need the cores.
    wait_until(lambda: len(run.metrics()) >= step, interval=0.05)


@dataclass
class Side:
    """A job that is stopped except in its turns."""

    run: RunFiles
    processes: list[Process]

    def send(self, number: int) -> None:
        for process in self.processes:
            process.send(number)

    def warm_up(self) -> float:
        """Returns the time of a step."""
        wait_for_step(self.run, UNTIMED_STEPS)
        self.send(signal.SIGSTOP)
        return float(self.run.metrics()[-1]["seconds"])

    def take_turn(self, seconds: float) -> float:
        """Returns the mean time of the steps that lay wholly within the turn."""
        interrupted = len(self.run.metrics()) + 1
        self.send(signal.SIGCONT)
        time.sleep(seconds)
        wait_for_step(self.run, interrupted + 1)
        self.send(signal.SIGSTOP)
        return float(statistics.mean(line["seconds"] for line in self.run.metrics()[interrupted:]))


def start_plain(cluster: Cluster, apart: bool) -> Side:
    run = RunFiles(cluster.folder / "plain")
    command = [PROGRAM, "train", *cluster.recipe, f"output={run.output}", "parallel.replicas=2"]
    meeting = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launches = [[*meeting, f"--node-rank={index}"] for index in range(2)] if apart else [["--nproc=2"]]
    return Side(run, [cluster.run("plain", [*command, *flags], {"OMP_NUM_THREADS": 1}) for flags in launches])


def start_replicas(cluster: Cluster, apart: bool) -> Side:
    # Nobody may take the other side's turn for a failure.
    lighthouse = cluster.start_lighthouse("--min_replicas", 2, heartbeat_ms=600_000)
    replicas = [cluster.replica(name, "fault_tolerance.timeout=600s", env={"SHARDTUNE_DRILL": ""}) for name in "ab"]
    return Side(replicas[0], [lighthouse, *(replica.start(*APART if apart else []).process for replica in replicas)])


def overhead(folder: Path, model: Path, data: Path, rounds: int, apart: bool) -> list[str]:
    """Two replicas of one rank, under a lighthouse and as `parallel.replicas=2`.

    A machine's speed drifts by more than the overhead, so the two jobs take short turns. Each round has new processes.
    """
    ratios = []
    for index in range(rounds):
        with cluster_in(folder / f"overhead-{index}", model, data, 1000, "checkpoint.every=0") as cluster:
            plain = start_plain(cluster, apart)
            turn = STEPS_PER_TURN * plain.warm_up()
            replicas = start_replicas(cluster, apart)
            replicas.warm_up()
            pairs = [(plain.take_turn(turn), replicas.take_turn(turn)) for _ in range(TURNS)]
        without, under = (statistics.mean(times) for times in zip(*pairs, strict=True))
        print(f"a step takes {without:.3f} s with hybrid sharding, and {under:.3f} s under a lighthouse", flush=True)
        ratios += [second / first - 1 for first, second in pairs]
    middle, error = statistics.median(ratios), statistics.stdev(ratios) / len(ratios) ** 0.5
    print(f"overhead: {middle:+.1%}, the median of {len(ratios)} pairs of turns")
    print(f"mean: {statistics.mean(ratios):+.1%}, with a standard error of {error:.1%}")
    return [] if middle < MOST_OVERHEAD else [f"the overhead is not under {MOST_OVERHEAD:.0%}"]


def recovery(folder: Path, model: Path, data: Path, faults: int) -> list[str]:
    """Three replicas. Every 15 steps one is killed or frozen at a random moment, and comes back four steps later."""
    generator = random.Random(0)
    steps = faults * STEPS_BETWEEN_FAULTS
    words = ["checkpoint.every=0", f"fault_tolerance.timeout={TIMEOUT_SECONDS}s"]
    with cluster_in(folder / "recovery", model, data, steps, *words) as cluster:
        cluster.start_lighthouse("--start_replicas", 3)
        observer, *victims = (cluster.replica(name).start() for name in "abc")
        struck: list[tuple[str, int]] = []
        for index in range(faults):
            action, victim = ("kill", "freeze")[index % 2], generator.choice(victims)
            wait_for_step(observer, index * STEPS_BETWEEN_FAULTS + 4)
            time.sleep(generator.uniform(0, observer.metrics()[-1]["seconds"]))
            victim.process.send(signal.SIGKILL if action == "kill" else signal.SIGSTOP)
            struck.append((action, len(observer.metrics())))
            wait_for_step(observer, struck[-1][1] + STEPS_AWAY)
            if action == "kill":
                victim.start()
            victim.process.send(signal.SIGCONT)
        wait_for_step(observer, steps)
        for replica in (observer, *victims):
            replica.process.ends()
        assert len({replica.result_hash() for replica in (observer, *victims)}) == 1
        lines = observer.metrics()
        heals = [line for victim in victims for line in victim.events("heal")]
    return judge_recovery(lines, struck, heals)


def judge_recovery(lines: Sequence[Line], struck: Sequence[tuple[str, int]], heals: Sequence[Line]) -> list[str]:
    """Prints the figures of a replica that was never hit, and returns the bounds that they miss."""
    missed = []
    print(f"a step of all three replicas takes {median_step([line for line in lines if line['replicas'] == 3]):.2f} s")
    for action, done in struck:
        hit, *after = (line for line in lines[done : done + STEPS_AWAY] if line["replicas"] == 2)
        step = median_step(after)
        bound = step + 1 + (TIMEOUT_SECONDS if action == "freeze" else 0)
        cost = hit["seconds"] - step
        print(f"{action}: cost the others {cost:.2f} s; their step is {step:.2f} s, and the bound {bound:.2f} s")
        missed += [f"the {action} after step {done} cost more than its bound"] if cost > bound else []
    begun = sum(line["attempts"] for line in lines)
    print(f"committed: {len(lines)} of {begun} steps begun ({len(lines) / begun:.1%})")
    if len(lines) / begun <= LEAST_COMMITTED:
        missed.append(f"no more than {LEAST_COMMITTED:.0%} of the steps begun were committed")
    seconds = [line["seconds"] for line in heals]
    size = heals[0]["bytes"] / 2**20
    print(f"healing: {len(heals)} times {size:.0f} MiB, in {min(seconds):.2f} to {max(seconds):.2f} s")
    return missed


def thread_names(process: int) -> Counter[str]:
    names: Counter[str] = Counter()
    for task in Path(f"/proc/{process}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            names[(task / "comm").read_text().strip()] += 1
    return names


def faultless_hash(cluster: Cluster, step: int) -> str:
    """Of the state of one rank, which is stopped after `step`."""
    run = RunFiles(cluster.folder / "faultless")
    run.arm(f"hold:update:{step}")
    command = [PROGRAM, "train", *cluster.recipe, f"output={run.output}"]
    process = cluster.run("faultless", command, {"SHARDTUNE_DRILL": run.drill})
    while process.is_running() and not run.is_held():
        time.sleep(0.05)
    process.send(signal.SIGTERM)
    run.release()
    process.ends(status=1)
    return state_hash(run.output / f"checkpoints/step-{step}")


def soak(folder: Path, faults: int, seed: int, alike: bool) -> list[str]:
    """Three replicas under train.exact. Fails on a hang, a wrong sample, other bits than without faults, or growth."""
    model = write_base(folder / "tiny", TINY)
    rows = token_rows(TINY["vocab_size"], 4 * BATCH, 2, 40)
    data = write_lines(folder / "short.jsonl", rows)
    steps = (faults + 1) * STEPS_PER_FAULT
    generator = random.Random(seed)
    usage: list[list[Resources]] = []
    # Each step has a few micro-batches to share out.
    with cluster_in(folder / "soak", model, data, steps, "train.exact=true", "train.micro_batch_tokens=40") as cluster:
        lighthouse = cluster.start_lighthouse(heartbeat_ms=300)
        faulted = FaultedJob(cluster, timeout_ms=400, generator=generator, layouts=[USUAL] if alike else UNLIKE)

        def measure() -> None:
            usage.append([resources_of(pid) for pid in [lighthouse.popen.pid, *faulted.replicas[0].process.children()]])
            if len(usage) % max(faults // 8, 1) == 0:
                names = thread_names(faulted.replicas[0].process.children()[-1])
                print(f"after {len(usage)} faults, the threads of rank 1 are {dict(names)}", flush=True)

        faulted.run(schedule(faults, generator), measure)
        reached = faulted.stop()
        faultless = faultless_hash(cluster, faulted.step)
    check_samples(faulted.lines, rows, BATCH, faulted.step)
    print(f"{faults} faults in {faulted.step} steps: every step had its samples, and the last weights are identical")
    print(f"{len(faulted.saved)} checkpointed states, which were identical wherever two replicas had saved one")
    print(f"the last state's hash is {reached[:16]}, and that of one rank without faults {faultless[:16]}")

    missed = [] if reached == faultless else ["the state is not that of the run without faults"]
    return missed + what_grew(["lighthouse", "rank 0", "rank 1"], usage)


def main() -> None:
    suites = ["overhead", "recovery", "soak"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="*", choices=suites, help="default: all")
    parser.add_argument("--rounds", type=int, default=5, help="of overhead")
    parser.add_argument("--apart", action="store_true", help="of overhead: both sides use sockets, as between hosts")
    parser.add_argument("--recoveries", type=int, default=6, help="the faults of recovery")
    parser.add_argument("--faults", type=int, default=200, help=f"of the soak, up to {MOST_FAULTS}")
    parser.add_argument("--alike", action="store_true", help="of the soak: every replica keeps two ranks")
    parser.add_argument("--seed", type=int, default=0, help="of the soak")
    parser.add_argument("--layers", type=int, default=2, help="of SmolLM2-135M's width; aim for steps of a second")
    arguments = parser.parse_args()
    if not FEWEST_FAULTS <= arguments.faults <= MOST_FAULTS:
        parser.error(f"--faults must be from {FEWEST_FAULTS} to {MOST_FAULTS}")
    chosen = arguments.suite or suites
    missed = []
    with scratch_folder() as folder:
        model = write_base(folder / "model", SHAPE | {"num_hidden_layers": arguments.layers})
        data = write_lines(folder / "rows.jsonl", token_rows(VOCABULARY, 4 * BATCH, 256, 256))
        if "overhead" in chosen:
            missed += overhead(folder, model, data, arguments.rounds, arguments.apart)
        if "recovery" in chosen:
            missed += recovery(folder, model, data, arguments.recoveries)
        if "soak" in chosen:
            missed += soak(folder, arguments.faults, arguments.seed, arguments.alike)
    if missed:
        raise SystemExit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
