"""Measures what train.exact costs, in turns with the same run without it, and checks that layouts and faults agree.

It exits 1 if the cost misses its bound or any bit differs.
"""

import argparse
import random
import statistics
from pathlib import Path

from exact_trial import METHODS, Layout, Trial, layouts
from measure import median_and_range, print_header, print_row, scratch_folder, usual_threads, write_lines
from random_weights import add_config_option, config_of, write_base
from turns import Schedule, positive, shardtune_command, take_turns
from works import Work

MOST_COST = 0.1
REPLICA_FAULTS = 4
# The batch is 16, as by default.
WORKS = {
    "full": Work(rows_per_rank=16, kind="answers"),
    "lora": Work(lora_rank=16, rows_per_rank=16, kind="answers"),
    "full-sharded": Work(ranks=2, rows_per_rank=8, kind="answers"),
    "lora-sharded": Work(lora_rank=16, ranks=2, rows_per_rank=8, kind="answers"),
}


def cost(folder: Path, arguments: argparse.Namespace) -> list[str]:
    """Each side has the layout that the planner chooses for it."""
    config, schedule = config_of("SmolLM2-135M", arguments.config), Schedule.of(arguments)
    model = write_base(folder / "model", config)
    missed = []
    print_header("Work", "Without", "With train.exact", "Cost (range)")
    for work in (WORKS[name] for name in arguments.work):
        data = write_lines(folder / "rows.jsonl", work.rows(config["vocab_size"], schedule.steps, None))
        settings = [f"model={model}", f"data.train={data}", f"train.batch={work.batch}", f"--nproc={work.ranks}"]
        settings += [f"lora.rank={work.lora_rank}", *arguments.set]
        sides = ["train.exact=false", "train.exact=true"]
        commands = {side: shardtune_command([*settings, side], schedule) for side in sides}
        plain, exact = take_turns(commands, schedule, max(usual_threads(model) // work.ranks, 1)).values()
        costs = [
            ours / theirs - 1 for ours, theirs in zip(exact.totals("seconds"), plain.totals("seconds"), strict=True)
        ]
        print_row(work.title, plain, exact, median_and_range([100 * one for one in costs], "%"))
        missed += [f"{work.title} costs {MOST_COST:.0%} or more"] if statistics.median(costs) >= MOST_COST else []
    return missed


def agreement(folder: Path, arguments: argparse.Namespace) -> list[str]:
    """Every step's loss, norm and hash, and the result's bytes, against those of one rank with one thread."""
    missed = []
    print_header("Method", "Hash", "Layouts that agree", "Restarts", "Replicas", "Without train.exact")
    for turn, method in enumerate(METHODS):
        if arguments.method and str(method) not in arguments.method:
            continue
        generator = random.Random(f"{arguments.seed} {method}")
        with Trial(folder / str(method), method, arguments.steps) as trial:
            wanted = trial.on(Layout())
            others = [layout for layout in layouts(turn) if trial.on(layout) != wanted]
            faulted = {"restarts": trial.with_restarts(generator)}
            faulted["replicas"] = trial.with_replicas(REPLICA_FAULTS, generator)
            plain = {trial.on(Layout(ranks), "train.exact=false").result for ranks in (1, 2)}
        count = len(layouts(turn))
        verdicts = ["agree" if outcome == wanted else "differ" for outcome in faulted.values()]
        control = "1 and 2 ranks " + ("agree" if len(plain) == 1 else "differ")
        print_row(method, wanted.steps[-1][2], f"{count - len(others)} of {count}", *verdicts, control)
        missed += [f"{method} differs on {layout}" for layout in others]
        missed += [f"{method} differs with {name}" for name, outcome in faulted.items() if outcome != wanted]
    return missed


def main() -> None:
    suites = {"cost": cost, "agreement": agreement}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=suites, default="cost")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS), help="of cost")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for both sides of cost")
    Schedule.add_options(parser)
    parser.set_defaults(timed_steps=2, untimed_steps=1)
    add_config_option(parser)
    parser.add_argument("--method", nargs="+", choices=list(map(str, METHODS)), help="of agreement; default: all")
    parser.add_argument("--steps", type=positive, default=300, help="of agreement; at least 20")
    parser.add_argument("--seed", type=int, default=0, help="of the faults")
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        missed = suites[arguments.suite](folder, arguments)
    if missed:
        raise SystemExit(f"missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
