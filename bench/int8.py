"""Trains on GSM8K in fp32 and in int8, and scores both results in fp32 on its test questions."""

from gsm8k_trial import Trial, trial_parser
from measure import print_header, print_row, scratch_folder


def main() -> None:
    parser = trial_parser(__doc__)
    parser.add_argument("--lora-rank", type=int, default=16, help="0 trains all weights")
    arguments = parser.parse_args()
    with scratch_folder() as folder:
        trial = Trial(arguments, folder, arguments.lora_rank)
        losses = {name: trial.score(trial.train(name, f"train.precision={name}")) for name in ("int8", "fp32")}
        print_header("Trained in", "Validation loss", "Against fp32")
        print_row("not trained", f"{trial.score(arguments.model):.4f}", "")
        for precision, loss in losses.items():
            print_row(precision, f"{loss:.4f}", f"{loss / losses['fp32'] - 1:+.2%}")


if __name__ == "__main__":
    main()
