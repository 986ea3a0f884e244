"""Measures an installed wheel beside the checkout's program, at 1,024 tokens a step, in alternating runs."""

import argparse
import statistics

from measure import (
    PROGRAM,
    existing_file,
    measure_training,
    median_and_range,
    print_header,
    print_row,
    scratch_folder,
    write_lines,
)
from random_data import token_rows
from random_weights import add_config_option, config_of, write_base

ROWS = 2
WORKS = {"full": ("All weights, one rank", []), "lora": ("LoRA, two ranks", ["lora.rank=16", "--nproc=2"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", type=existing_file, required=True, help="as in VENV/bin/shardtune")
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side")
    parser.add_argument("--timed-steps", type=int, default=2, help="after one that is not timed")
    add_config_option(parser)
    arguments = parser.parse_args()
    config = config_of("SmolLM2-135M", arguments.config)
    with scratch_folder() as folder:
        model = write_base(folder / "model", config)
        data = write_lines(folder / "rows.jsonl", token_rows(config["vocab_size"], ROWS))
        print_header("Work", "Checkout, tokens/s", "Wheel, tokens/s", "Ratio (range)", "Checkout, MiB", "Wheel, MiB")
        for title, settings in (WORKS[name] for name in arguments.work):
            words = [f"train.batch={ROWS}", f"train.steps={1 + arguments.timed_steps}", "device=cpu", *settings]
            pairs = [
                [measure_training(model, data, words, 1, program=program) for program in (PROGRAM, arguments.command)]
                for _ in range(arguments.rounds)
            ]
            sides = list(zip(*pairs, strict=True))
            speeds = [f"{statistics.median(run.tokens_per_second for run in side):,.0f}" for side in sides]
            ratios = [wheel.tokens_per_second / checkout.tokens_per_second for checkout, wheel in pairs]
            peaks = [f"{max(run.peak_mib for run in side):,.0f}" for side in sides]
            print_row(title, *speeds, median_and_range(ratios), *peaks)


if __name__ == "__main__":
    main()
