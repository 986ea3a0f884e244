"""Measures a step of DPO with LoRA beside TRL's DPOTrainer, on a real model and the user's pairs. The two take turns.

Run it on an otherwise idle machine. Both sides compute the reference in each step, and no pair is taken twice.
"""

import argparse
import sys
from pathlib import Path

from baseline_settings import HAS_BF16
from gsm8k_trial import CHAT_MODEL
from measure import BASELINES, existing_file, print_header, print_row, read_lines, usual_threads
from turns import Command, Schedule, positive, shardtune_command, take_turns

LORA_RANK = 16

# The flags of trl_dpo.py, and those of them that gained in trials on two cores.
CHANGES = ["keep-heap", "pair-by-pair", "compile", "bf16"]
USUAL_CHANGES = ["keep-heap", "pair-by-pair", "compile"] + ["bf16"] * HAS_BF16


def trl_command(arguments: argparse.Namespace, schedule: Schedule) -> Command:
    command: list[str | Path] = [sys.executable, BASELINES / "trl_dpo.py", arguments.model, arguments.pairs]
    flags = [f"batch={arguments.batch}", f"steps={schedule.steps}", f"lora-rank={LORA_RANK}", *arguments.given]
    return lambda output: [*command, *(f"--{flag}" for flag in flags), f"--output={output}"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=existing_file, required=True, help="JSON Lines with prompt, chosen, rejected")
    parser.add_argument("--model", default=CHAT_MODEL, help="a Hub id or a model folder")
    parser.add_argument("--batch", type=positive, default=2, help="pairs in a step")
    parser.add_argument(
        "--precision",
        nargs="+",
        choices=["fp32", "bf16", "int8"],
        default=["bf16" if HAS_BF16 else "fp32"],
        help="of shardtune; default: what it would take",
    )
    parser.add_argument("--with", dest="given", nargs="*", choices=CHANGES, default=USUAL_CHANGES, help="TRL's flags")
    Schedule.add_options(parser)
    arguments = parser.parse_args()
    if (needed := arguments.batch * Schedule.of(arguments).steps) > (count := len(read_lines(arguments.pairs))):
        parser.error(f"the steps need {needed} pairs, and {arguments.pairs} has {count}; ask for fewer or smaller ones")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    schedule = Schedule.of(arguments)
    settings = [f"model={arguments.model}", f"data.train={arguments.pairs}", "objective.name=dpo"]
    settings += [f"train.batch={arguments.batch}", f"lora.rank={LORA_RANK}"]
    commands = {
        f"shardtune, {precision}": shardtune_command([*settings, f"train.precision={precision}"], schedule)
        for precision in arguments.precision
    }
    trl = ", ".join(["TRL", *arguments.given])
    timings = take_turns(commands | {trl: trl_command(arguments, schedule)}, schedule, usual_threads(arguments.model))
    theirs = timings.pop(trl)
    print_header("shardtune", "Peer", "Speed (range)", "Memory")
    for name, ours in timings.items():
        if ours.totals("tokens") != theirs.totals("tokens"):
            sys.exit(f"the turns had {ours.totals('tokens')} tokens in shardtune, but {theirs.totals('tokens')} in TRL")
        memory = f"{ours.peak_mib / theirs.peak_mib:.2f}"
        print_row(f"{name}: {ours}", f"{trl}: {theirs}", ours.speed_over(theirs), memory)


if __name__ == "__main__":
    main()
