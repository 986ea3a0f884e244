"""Measures what shadows cost, with and without faults, and soaks a run that has them in faults.

Run it on an otherwise idle machine. It exits 1 if a figure misses its bound.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

import psutil  # type: ignore[import-untyped]
from cluster import Cluster, RunFiles, wait_until
from measure import PROGRAM, median_and_range, print_header, print_row, scratch_folder, usual_threads, write_lines
from random_weights import add_config_option, config_of, write_base
from shadow_soak import soak
from turns import Schedule, positive, shardtune_command, take_turns
from works import Work

MOST_COST = 0.05
MOST_SECONDS = 5
# The state and a gradient in fp32, under AdamW.
SHARE_BYTES_PER_WEIGHT = 16
KEEPER_MIB = 32
# The soak compares quarters of each half of its faults.
FEWEST_FAULTS = 8
WORKS = {
    "full": Work(ranks=2, rows_per_rank=8, kind="answers"),
    "lora": Work(lora_rank=16, ranks=2, rows_per_rank=8, kind="answers"),
    "short": Work(ranks=2),
}


def settings_for(work: Work, folder: Path, arguments: argparse.Namespace, steps: int) -> list[str]:
    config = config_of("SmolLM2-135M", arguments.config)
    model = folder / "model" if (folder / "model").exists() else write_base(folder / "model", config)
    data = write_lines(folder / "rows.jsonl", work.rows(config["vocab_size"], steps, None))
    settings = [f"model={model}", f"data.train={data}", f"train.batch={work.batch}", f"lora.rank={work.lora_rank}"]
    return [*settings, "parallel.sharding=optim_grads_params", *arguments.set]


def cost(folder: Path, arguments: argparse.Namespace) -> list[str]:
    """The keeper shares the ranks' cores, so all of its work shows."""
    schedule, missed = Schedule.of(arguments), []
    print_header("Work", "Without", "With shadows", "Cost (range)")
    for work in (WORKS[name] for name in arguments.work):
        settings = [*settings_for(work, folder, arguments, schedule.steps), f"--nproc={work.ranks}", "--max-restarts=1"]
        sides = ["fault_tolerance.shadow=false", "fault_tolerance.shadow=true"]
        commands = {side: shardtune_command([*settings, side], schedule) for side in sides}
        threads = max(usual_threads(folder / "model") // work.ranks, 1)
        plain, shadowed = take_turns(commands, schedule, threads).values()
        pairs = zip(shadowed.totals("seconds"), plain.totals("seconds"), strict=True)
        costs = [100 * (ours / theirs - 1) for ours, theirs in pairs]
        speeds = (f"{side.tokens_per_second:,.0f} tokens/s" for side in (plain, shadowed))
        print_row(f"{work.title}, batch {work.batch}", *speeds, median_and_range(costs, "%"))
        if statistics.median(costs) >= 100 * MOST_COST:
            missed.append(f"{work.title} costs {MOST_COST:.0%} or more")
    return missed


def family_mib(pid: int) -> float:
    """Pages that several of its processes have count once."""
    launcher = psutil.Process(pid)
    return float(sum(one.memory_full_info().pss for one in [launcher, *launcher.children(recursive=True)]) / 2**20)


def memory(folder: Path, arguments: argparse.Namespace) -> list[str]:
    """Of all the run's processes, held after their second update."""
    used = {}
    with Cluster(folder, settings_for(WORKS["short"], folder, arguments, 3)) as cluster:
        for side in ("false", "true"):
            run = RunFiles(folder / f"memory-{side}")
            run.arm("hold:forward:3")
            words = [f"output={run.output}", "--nproc=2", "--max-restarts=1", f"fault_tolerance.shadow={side}"]
            process = cluster.run(side, [PROGRAM, "train", *cluster.recipe, *words], {"SHARDTUNE_DRILL": run.drill})
            wait_until(run.is_held, interval=0.1)
            used[side] = family_mib(process.popen.pid)
            process.kill()
    weights = sum(file.stat().st_size for file in (folder / "model").glob("*.safetensors")) // 2  # They are bf16.
    share, more = SHARE_BYTES_PER_WEIGHT * weights / 2**20, used["true"] - used["false"]
    print(f"{used['false']:,.0f} MiB without shadows and {more:,.0f} more with them; the state is {share:,.0f} MiB")
    return [] if more <= share + KEEPER_MIB else ["shadows take more than one share of the state"]


def lose_rank(run: RunFiles, step: int, left: int, generator: random.Random) -> tuple[float, float]:
    """Returns the seconds from the death until the state is loaded, and until the step is done less a usual step."""
    restarts = len(run.events("restart"))
    fault = run.arm(f"kill:backward:{step}:{generator.randrange(left + 1)}")
    wait_until(lambda: not fault.exists())
    death = time.monotonic()
    wait_until(lambda: len(run.events("restart")) > restarts, interval=0.02)
    loaded = time.monotonic()
    wait_until(lambda: len(run.metrics()) >= step, interval=0.02)
    done = time.monotonic()
    wait_until(lambda: len(run.metrics()) > step, interval=0.02)
    event = run.events("restart")[-1]
    assert (event["from"], event["step"], event["ranks"]) == ("shadows", step - 1, left), event
    return loaded - death, done - death - run.metrics()[step]["seconds"]


def recovery(folder: Path, arguments: argparse.Namespace) -> list[str]:
    """Four ranks lose one in a backward pass, twice. Every step has the same number of tokens."""
    generator, times = random.Random(0), []
    with Cluster(folder, settings_for(WORKS["short"], folder, arguments, 6)) as cluster:
        for index in range(arguments.rounds):
            run = RunFiles(folder / f"recovery-{index}")
            words = [f"output={run.output}", "--nproc=2:4", "--max-restarts=2", "checkpoint.every=0", "train.steps=6"]
            process = cluster.run("train", [PROGRAM, "train", *cluster.recipe, *words], {"SHARDTUNE_DRILL": run.drill})
            times += [lose_rank(run, step, left, generator) for step, left in ((2, 3), (4, 2))]
            process.kill()
    loading, extra = zip(*times, strict=True)
    print(f"the state is loaded {median_and_range(loading, ' s')} after a death")
    print(f"a lost rank costs the step in progress and {median_and_range(extra, ' s')}")
    return [] if max(*loading, *extra) < MOST_SECONDS else [f"a lost rank cost {MOST_SECONDS} s or more"]


def main() -> None:
    suites = {"cost": cost, "memory": memory, "recovery": recovery, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="*", choices=suites, help="default: all")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS), help="of cost")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for all but the soak")
    Schedule.add_options(parser)
    parser.set_defaults(timed_steps=2, untimed_steps=2)
    add_config_option(parser)
    parser.add_argument("--faults", type=positive, default=200, help="of the soak")
    parser.add_argument("--seed", type=int, default=0, help="of the soak")
    arguments = parser.parse_args()
    if arguments.faults < FEWEST_FAULTS:
        parser.error(f"--faults must be {FEWEST_FAULTS} or more")
    with scratch_folder() as folder:
        missed = [miss for name in arguments.suite or suites for miss in suites[name](folder, arguments)]
    if missed:
        raise SystemExit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
