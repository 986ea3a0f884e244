"""Measures the `data` command on JSON Lines of two sizes: tokenising into an empty cache, and again from the cache."""

import argparse
import json
import os
import resource
import time
from itertools import count
from pathlib import Path

from measure import GSM8K, PROGRAM, SHARED, print_header, print_row, run_measuring_memory, scratch_folder


def write_rows(path: Path, megabytes: float) -> None:
    """GSM8K's questions with their answers, over and over, each with a number of its own."""
    texts = [" ".join(json.loads(line).values()) for line in GSM8K.read_text().splitlines()]
    with path.open("w") as file:
        left = megabytes * 1e6
        for index in count():
            left -= file.write(json.dumps({"text": f"{index}. {texts[index % len(texts)]}"}) + "\n")
            if left <= 0:
                return


def processor_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, nargs="+", default=[100, 1000], help="the files' sizes")
    parser.add_argument("--tokenizer", default="tinyllama", help="one of ../shared/data/tokenizers")
    arguments = parser.parse_args()
    model = SHARED / "data/tokenizers" / arguments.tokenizer
    print_header("JSON Lines", "Cache", "Wall time", "CPU time", "Peak memory", "Size of the cache")
    for megabytes in arguments.megabytes:
        with scratch_folder() as folder:
            data, cache = Path(folder) / "rows.jsonl", Path(folder) / "cache"
            write_rows(data, megabytes)
            os.environ["SHARDTUNE_TOKEN_CACHE"] = str(cache)
            for state in ("empty", "filled"):
                start, used = time.perf_counter(), processor_seconds()
                _, peak_mib = run_measuring_memory([PROGRAM, "data", f"model={model}", f"data.train={data}"])
                times = [f"{seconds:.1f} s" for seconds in (time.perf_counter() - start, processor_seconds() - used)]
                stored = sum(file.stat().st_size for file in cache.iterdir())
                print_row(f"{megabytes:,g} MB", state, *times, f"{peak_mib:,.0f} MiB", f"{stored / 1e6:,.0f} MB")


if __name__ == "__main__":
    main()
