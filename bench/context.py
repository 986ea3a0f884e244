"""Measures the peak memory of a LoRA step on one long sample: as it grows, or within a limit."""

import argparse
import json
from pathlib import Path

from measure import measure_training, print_header, print_row, scratch_folder, shardtune, write_lines
from random_data import token_rows
from random_weights import add_config_option, config_of, write_base

LENGTHS = [800, 3200, 8000]
LORA = ["train.batch=1", "lora.rank=16"]
LAYOUT_KEYS = ["train.recompute", "train.recomputed_layers", "parallel.offload_activations", "parallel.offload"]


def write_sample(folder: Path, vocabulary: int, length: int) -> Path:
    return write_lines(folder / "rows.jsonl", token_rows(vocabulary, 1, length, length))


def print_growth(model: Path, vocabulary: int) -> None:
    # Recomputation would hide the growth.
    settings = [*LORA, "train.steps=1", "train.recompute=false", f"data.max_length={LENGTHS[-1]}"]
    print_header("Tokens", "Peak, MiB", "KiB for each token added")
    before: tuple[int, float] | None = None
    for length in LENGTHS:
        data = write_sample(model.parent, vocabulary, length)
        peak = measure_training(model, data, settings, untimed_steps=0).peak_mib
        slope = f"{1024 * (peak - before[1]) / (length - before[0]):,.0f}" if before else ""
        print_row(f"{length:,}", f"{peak:,.0f}", slope)
        before = (length, peak)


def print_within(model: Path, vocabulary: int, length: int, limit: str) -> None:
    data = write_sample(model.parent, vocabulary, length)
    settings = [*LORA, "train.steps=1", f"data.max_length={length}", f"parallel.memory_limit={limit}"]
    plan = json.loads(shardtune("plan", f"model={model}", f"data.train={data}", *settings, "--json"))
    peak = measure_training(model, data, settings, untimed_steps=0).peak_mib
    print_header("Tokens", *(f"`{key}`" for key in LAYOUT_KEYS), "Planned, MiB", "Peak, MiB")
    layout = [plan["layout"][key] for key in LAYOUT_KEYS]
    print_row(f"{length:,}", *layout, f"{plan['peak_host_bytes'] / 2**20:,.0f}", f"{peak:,.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_config_option(parser)
    parser.add_argument("--within", metavar="SIZE", help="take one step with this memory limit, as in 1GiB")
    parser.add_argument("--tokens", type=int, default=16384, help="the sample's length for --within")
    options = parser.parse_args()
    config = config_of("SmolLM2-135M", options.config)
    config["max_position_embeddings"] = max(config["max_position_embeddings"], options.tokens)
    with scratch_folder() as folder:
        model = write_base(folder / "model", config)
        if options.within:
            print_within(model, config["vocab_size"], options.tokens, options.within)
        else:
            print_growth(model, config["vocab_size"])


if __name__ == "__main__":
    main()
