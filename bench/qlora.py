"""Trains the same adapter on GSM8K as LoRA and as QLoRA, and scores both on its test questions."""

from gsm8k_trial import Trial, trial_parser
from measure import print_header, print_row, scratch_folder

NF4 = "lora.quantize=nf4"


def main() -> None:
    arguments = trial_parser(__doc__).parse_args()
    with scratch_folder() as folder:
        trial = Trial(arguments, folder)
        lora = trial.score(trial.train("lora", "train.precision=fp32"))
        qlora = trial.train("qlora", "train.precision=fp32", NF4)
        print_header("Adapter", "Scored on", "Validation loss", "Against LoRA")
        print_row("none", "the original weights", f"{trial.score(arguments.model):.4f}", "")
        print_row("LoRA", "the original weights", f"{lora:.4f}", "")
        for base, loss in (("the original weights", trial.score(qlora)), ("NF4", trial.score(qlora, NF4))):
            print_row("QLoRA", base, f"{loss:.4f}", f"{loss / lora - 1:+.2%}")


if __name__ == "__main__":
    main()
