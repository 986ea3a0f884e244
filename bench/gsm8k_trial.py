"""GSM8K from the user's copy, and short runs of a real model on it, scored in fp32 on its test questions."""

import argparse
from pathlib import Path

from measure import existing_file, read_lines, shardtune, validation_loss, write_lines

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINING_ROWS = 2000  # The order of samples depends on their number, and the published figures used so many.


def gsm8k_folder(text: str) -> Path:
    for split in ("train", "test"):
        existing_file(f"{text}/{split}.jsonl")
    return Path(text)


def add_gsm8k_option(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--gsm8k",
        type=gsm8k_folder,
        required=required,
        metavar="FOLDER",
        help="with train.jsonl and test.jsonl: grade_school_math/data of https://github.com/openai/grade-school-math",
    )


def first_rows(gsm8k: Path, split: str, count: int, scratch: Path) -> Path:
    return write_lines(scratch / f"gsm8k-{split}.jsonl", read_lines(gsm8k / f"{split}.jsonl")[:count])


def trial_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    add_gsm8k_option(parser, required=True)
    parser.add_argument("--model", default=CHAT_MODEL, help="a Hub id or a model folder")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--questions", type=int, default=40, help="to score")
    return parser


class Trial:
    def __init__(self, arguments: argparse.Namespace, folder: Path, lora_rank: int = 16) -> None:
        self.folder = folder
        rows = first_rows(arguments.gsm8k, "train", TRAINING_ROWS, folder)
        self.settings = [f"model={arguments.model}", f"data.train={rows}", f"lora.rank={lora_rank}"]
        self.settings += [f"train.steps={arguments.steps}", f"train.batch={arguments.batch}"]
        self.questions = first_rows(arguments.gsm8k, "test", arguments.questions, folder)

    def train(self, name: str, *settings: str) -> Path:
        shardtune("train", *self.settings, f"output={self.folder / name}", *settings)
        return self.folder / name

    def score(self, model: str | Path, *settings: str) -> float:
        return validation_loss(model, f"data.validation={self.questions}", "train.precision=fp32", *settings)
