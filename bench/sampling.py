"""Compares the speed of decoding with llama.cpp's, on the SmolLM2-360M shape with random weights.

Both sides continue the same prompts, which all differ, greedily and on the same threads. Loading and the pass over the
prompts are left out: shardtune's time is that of `generate` less that of a `generate` which stops at the first token.
llama.cpp is tried with f16 and bf16 weights, with and without flash attention, and its fastest form goes into the
rounds. Run it on an otherwise idle machine.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from measure import (
    BASELINES,
    PROGRAM,
    median_and_range,
    print_header,
    print_row,
    run_measuring_memory,
    scratch_folder,
    shardtune,
    write_lines,
)
from random_data import paragraphs
from random_weights import add_config_option, config_of, write_adapter, write_base
from tokenizers import Tokenizer
from train_tokenizer import train_tokenizer

# Each is a folder and its settings. NF4 is only for the base of an adapter.
WEIGHTS = {
    "bf16": ["model"],
    "int8": ["model", "train.precision=int8"],
    "bf16+lora": ["adapter"],
    "nf4+lora": ["adapter", "lora.quantize=nf4"],
}
GGUF_TYPES = ["fp16", "bf16"]


@dataclass(frozen=True)
class LlamaForm:
    dtype: str
    flash_attention: bool

    def __str__(self) -> str:
        return f"{self.dtype}, {'with' if self.flash_attention else 'without'} flash attention"


class Work:
    """Some texts to continue. Speeds are in tokens a second, over all of them."""

    def __init__(self, folder: Path, texts: int, arguments: argparse.Namespace) -> None:
        self.folder, self.texts, self.arguments = folder, texts, arguments
        tokenizer = Tokenizer.from_file(str(folder / "model/tokenizer.json"))
        ids = tokenizer.encode(" ".join(paragraphs(megabytes=texts * arguments.prompt_tokens * 2e-5))).ids
        cuts = (ids[first : first + arguments.prompt_tokens] for first in range(0, len(ids), arguments.prompt_tokens))
        prompts = list(
            itertools.islice((cut for cut in cuts if tokenizer.encode(tokenizer.decode(cut)).ids == cut), texts)
        )
        (folder / "prompts.json").write_text(json.dumps(prompts))
        write_lines(folder / "prompts.jsonl", ({"prompt": tokenizer.decode(prompt)} for prompt in prompts))

    def speed(self, seconds: float) -> float:
        return float(self.texts * self.arguments.tokens / seconds)

    def seconds_to_answer(self, tokens: int, source: str, *settings: str) -> float:
        command: list[str | Path] = [PROGRAM, "generate", self.folder / source, "device=cpu", *settings, "--raw"]
        command += [f"model={self.folder}/model"] * (source == "adapter")
        command += ["--input", self.folder / "prompts.jsonl", f"--batch={self.texts}", f"--max-tokens={tokens}"]
        environment = os.environ | {"OMP_NUM_THREADS": str(self.arguments.threads)}
        start = time.perf_counter()
        result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
        seconds = time.perf_counter() - start
        reasons = [json.loads(line).get("finish_reason") for line in result.stdout.split("\n") if line]
        if reasons != ["length"] * self.texts:
            sys.exit(f"shardtune did not write {tokens} tokens for each of {self.texts} prompts:\n{result.stderr}")
        return seconds

    def ours(self, weights: str) -> float:
        # A first start may wait for pages that later ones find ready, and that must not count as time saved.
        before = min(self.seconds_to_answer(1, *WEIGHTS[weights]) for _ in range(2))
        return self.speed(self.seconds_to_answer(1 + self.arguments.tokens, *WEIGHTS[weights]) - before)

    def theirs(self, form: LlamaForm) -> float:
        command: list[str | Path] = [self.arguments.llama_python, "-I", BASELINES / "llama_cpp_decode.py"]
        command += [self.folder / f"{form.dtype}.gguf", self.folder / "prompts.json"]
        command += [f"--tokens={self.arguments.tokens}", f"--threads={self.arguments.threads}"]
        command += ["--flash-attention"] * form.flash_attention
        report = json.loads(run_measuring_memory(command, self.arguments.threads)[0])
        speed = self.speed(report["seconds"])
        print(f"llama.cpp, {self.texts} at once, {form}: {speed:.1f} tokens/s; {report['system']}", file=sys.stderr)
        return speed


def compare(work: Work, weights: list[str], rounds: int) -> None:
    best = max(itertools.starmap(LlamaForm, itertools.product(GGUF_TYPES, (False, True))), key=work.theirs)
    theirs: list[float] = []
    ours: dict[str, list[float]] = {name: [] for name in weights}
    for _ in range(rounds):
        theirs.append(work.theirs(best))
        for name, speeds in ours.items():
            speeds.append(work.ours(name))
    for name, speeds in ours.items():
        ratios = [own / other for own, other in zip(speeds, theirs, strict=True)]
        print_row(work.texts, name, spread(speeds), f"{spread(theirs)}; {best}", median_and_range(ratios, "x"))


def spread(speeds: list[float]) -> str:
    return f"{statistics.median(speeds):.1f} ({min(speeds):.1f} to {max(speeds):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-python", type=Path, required=True, help="has llama-cpp-python; ./run names it")
    parser.add_argument("--texts", type=int, nargs="+", default=[1, 16], help="how many are decoded at once")
    parser.add_argument("--weights", nargs="+", choices=WEIGHTS, default=list(WEIGHTS), help="shardtune's")
    parser.add_argument("--prompt-tokens", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=128, help="that are timed, for each text")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5, help="runs of each side")
    add_config_option(parser)
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        config = config_of("SmolLM2-360M", arguments.config)
        model = write_base(folder / "model", config)
        write_adapter(folder / "adapter", config, rank=16)
        train_tokenizer("byte-level", model, min(config["vocab_size"], 16_000), megabytes=0.1)
        for dtype in GGUF_TYPES:
            shardtune("export", model, folder / f"{dtype}.gguf", "--dtype", dtype)
        os.sync()
        print_header("Texts", "Weights", "shardtune, tokens/s", "llama.cpp at 16 bits, tokens/s", "Speed (range)")
        for texts in arguments.texts:
            compare(Work(folder, texts, arguments), arguments.weights, arguments.rounds)


if __name__ == "__main__":
    main()
