"""Measures tokenising beside Python's tokenizers, on all cores, in alternating runs.

shardtune's time is that of the whole `data` command: starting, loading the tokenizer and parsing the file too.
The library's is that of its fastest call alone.
"""

import argparse
import json
import os
import statistics
import time
from pathlib import Path

from measure import (
    GSM8K,
    PROGRAM,
    SHARED,
    median_and_range,
    print_header,
    print_row,
    run_measuring_memory,
    scratch_folder,
)
from tokenizers import Tokenizer

TOKENIZERS = ["smollm2", "phi-3-mini", "tinyllama"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side")
    parser.add_argument("--copies", type=int, default=8, help="of the texts, which are about 2 MB")
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        texts = [" ".join(json.loads(line).values()) for line in GSM8K.read_text().splitlines()]
        texts += GSM8K.with_name("tiny-shakespeare.txt").read_text().strip().split("\n\n")
        texts *= arguments.copies
        megabytes = sum(len(text.encode()) for text in texts) / 1e6
        data = Path(folder) / "texts.jsonl"
        data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))

        print_header("Tokenizer", "shardtune, MB/s", "tokenizers, MB/s", "Speed (range)")
        for name in TOKENIZERS:
            model = SHARED / "data/tokenizers" / name
            library = Tokenizer.from_file(str(model / "tokenizer.json"))
            pairs = []
            for number in range(arguments.rounds):
                os.environ["SHARDTUNE_TOKEN_CACHE"] = str(Path(folder) / f"empty-cache-{number}")
                start = time.perf_counter()
                run_measuring_memory([PROGRAM, "data", f"model={model}", f"data.train={data}"])
                middle = time.perf_counter()
                encodings = library.encode_batch_fast(texts, add_special_tokens=False)
                pairs.append((megabytes / (middle - start), megabytes / (time.perf_counter() - middle)))
                del encodings  # Off the clock.
            speeds = [f"{statistics.median(side):.1f}" for side in zip(*pairs, strict=True)]
            print_row(name, *speeds, median_and_range([ours / theirs for ours, theirs in pairs], "x"))


if __name__ == "__main__":
    main()
