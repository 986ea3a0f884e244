"""Holds the time that `plan` estimates against that of the whole `train` command, on the SmolLM2-135M shape."""

import argparse
import json
import os
import statistics
import time

from measure import print_header, print_row, scratch_folder, shardtune, write_lines
from random_data import answer_rows
from random_weights import add_config_option, config_of, write_base

BATCH = 8
WORKS = {
    "full": ("All weights", []),
    "lora": ("LoRA rank 16", ["lora.rank=16"]),
    "offload": ("All weights, offloaded to disk", ["parallel.offload=disk"]),
    "sharded": ("All weights, 2 sharded ranks", ["parallel.sharding=optim_grads_params", "--nproc=2"]),
}


def seconds_to_train(settings: list[str]) -> float:
    with scratch_folder() as output:
        start = time.perf_counter()
        shardtune("train", *settings, f"output={output}")
        return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--steps", type=int, default=4, help=f"of {BATCH} questions with answers")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each work")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="more settings for every work")
    add_config_option(parser)
    arguments = parser.parse_args()
    config = config_of("SmolLM2-135M", arguments.config)
    with scratch_folder() as folder:
        # The first plan measures the machine, as it does for a new user.
        os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
        rows = answer_rows(config["vocab_size"], BATCH * (arguments.steps + 1))
        common = [
            f"model={write_base(folder / 'model', config)}",
            f"data.train={write_lines(folder / 'train.jsonl', rows[BATCH:])}",
            f"data.validation={write_lines(folder / 'validation.jsonl', rows[:BATCH])}",
            f"train.batch={BATCH}",
            "train.epochs=1",
        ]
        print_header("Work", "Estimated, s", "Measured, s", "Error")
        for title, own in (WORKS[name] for name in arguments.work):
            settings = [*common, *arguments.set, *own]
            plan = json.loads(shardtune("plan", *settings, f"output={folder / 'run'}", "--json"))
            if plan["seconds"] is None:
                raise SystemExit(f"{title}: the time is unknown, as {plan['unknown_time']}")
            measured = statistics.median(seconds_to_train(settings) for _ in range(arguments.rounds))
            print_row(title, f"{plan['seconds']:.3g}", f"{measured:.3g}", f"{plan['seconds'] / measured - 1:+.0%}")


if __name__ == "__main__":
    main()
