"""Measures the peak memory of a LoRA step on one sample, as the sample grows from 800 to 8,000 tokens."""

import argparse
from pathlib import Path

from measure import make_model, measure_training, print_header, print_row, scratch_folder, write_random_rows

LENGTHS = [800, 3200, 8000]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", nargs="+", default=[], metavar="KEY=JSON", help="changes to config.json")
    arguments = parser.parse_args()
    # Recomputation would hide the growth.
    settings = ["train.batch=1", "lora.rank=16", "train.recompute=false", f"data.max_length={LENGTHS[-1]}"]
    with scratch_folder() as folder:
        model = make_model(Path(folder) / "model", arguments.config)
        print_header("Tokens", "Peak, MiB", "KiB for each token added")
        before: tuple[int, float] | None = None
        for length in LENGTHS:
            data = write_random_rows(Path(folder) / "rows.jsonl", model, 1, length)
            peak = measure_training(model, data, settings, untimed_steps=0).peak_mib
            slope = f"{1024 * (peak - before[1]) / (length - before[0]):,.0f}" if before else ""
            print_row(f"{length:,}", f"{peak:,.0f}", slope)
            before = (length, peak)


if __name__ == "__main__":
    main()
