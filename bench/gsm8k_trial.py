"""Short LoRA runs of a real model on GSM8K, scored in fp32 on its test questions."""

import argparse
import json
from pathlib import Path

from measure import GSM8K, PROGRAM, run_measuring_memory


def read_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--questions", type=int, default=40, help="to score")
    return parser.parse_args()


class Trial:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self.folder = folder
        self.settings = [f"model={arguments.model}", f"data.train={GSM8K}", "lora.rank=16"]
        self.settings += [f"train.steps={arguments.steps}", f"train.batch={arguments.batch}"]
        self.questions = folder / "questions.jsonl"
        lines = GSM8K.with_name("gsm8k-test.jsonl").read_text().splitlines(keepends=True)
        self.questions.write_text("".join(lines[: arguments.questions]))

    def train(self, name: str, *settings: str) -> Path:
        run_measuring_memory([PROGRAM, "train", *self.settings, f"output={self.folder / name}", *settings])
        return self.folder / name

    def score(self, model: str | Path, *settings: str) -> float:
        usual = [f"data.validation={self.questions}", "train.precision=fp32", "--json"]
        return float(json.loads(run_measuring_memory([PROGRAM, "eval", model, *usual, *settings])[0])["loss"])
