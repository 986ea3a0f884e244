"""Trains the same LoRA on GSM8K in fp32 and in int8, and scores both adapters in fp32 on its test questions."""

import argparse
import json
from pathlib import Path

from measure import GSM8K, PROGRAM, print_header, print_row, run_measuring_memory, scratch_folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--questions", type=int, default=40, help="to score")
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        questions = Path(folder) / "questions.jsonl"
        lines = GSM8K.with_name("gsm8k-test.jsonl").read_text().splitlines(keepends=True)
        questions.write_text("".join(lines[: arguments.questions]))

        def score(model: str | Path) -> float:
            settings = [f"data.validation={questions}", "train.precision=fp32", "--json"]
            return float(json.loads(run_measuring_memory([PROGRAM, "eval", model, *settings])[0])["loss"])

        def train(precision: str) -> Path:
            output = Path(folder) / precision
            settings = [f"model={arguments.model}", f"data.train={GSM8K}", f"output={output}", "lora.rank=16"]
            settings += [f"train.steps={arguments.steps}", f"train.batch={arguments.batch}"]
            run_measuring_memory([PROGRAM, "train", *settings, f"train.precision={precision}"])
            return output

        losses = {precision: score(train(precision)) for precision in ("int8", "fp32")}
        print_header("Trained in", "Validation loss", "Against fp32")
        print_row("not trained", f"{score(arguments.model):.4f}", "")
        for precision, loss in losses.items():
            print_row(precision, f"{loss:.4f}", f"{loss / losses['fp32'] - 1:+.2%}")


if __name__ == "__main__":
    main()
