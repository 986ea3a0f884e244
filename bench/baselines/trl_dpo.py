"""The DPO baseline: TRL's DPOTrainer with PEFT, fused AdamW and no activation checkpointing.

It takes rows with `prompt`, `chosen` and `rejected` texts as chats, in file order.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset  # type: ignore[import-untyped]
from peft import LoraConfig
from torch_train import keep_heap, write_step, write_summary
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, DPOTrainer


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self, output: Path) -> None:
        self.output = output
        self.start = self.seconds = self.tokens = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "loss" in logs:
            tokens, self.tokens = int(logs["num_tokens"] - self.tokens), logs["num_tokens"]
            write_step(self.output, {"loss": logs["loss"], "tokens": tokens, "seconds": self.seconds})


def as_chats(row: dict[str, str]) -> dict[str, Any]:
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}


def config_of(options: argparse.Namespace) -> DPOConfig:
    micro_batch = 1 if options.pair_by_pair else options.batch
    return DPOConfig(
        output_dir=options.output,
        use_cpu=True,
        max_steps=options.steps,
        learning_rate=1e-5,
        optim="adamw_torch_fused",
        bf16=options.bf16,
        activation_checkpointing=False,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=options.batch // micro_batch,
        train_sampling_strategy="sequential",
        max_length=None,
        pad_to_multiple_of=None,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a model folder")
    parser.add_argument("data", type=Path, help="JSON Lines")
    parser.add_argument("--output", type=Path, required=True, help="a folder for metrics.jsonl and summary.json")
    for name in ("batch", "steps", "lora-rank"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--bf16", action="store_true", help="for the base and the matmuls")
    parser.add_argument("--pair-by-pair", action="store_true", help="add up each pair's gradient, and so pad least")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, layer by layer")
    parser.add_argument("--keep-heap", action="store_true", help="have malloc reuse memory, and return none")
    options = parser.parse_args()
    if options.keep_heap:
        keep_heap()

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16 if options.bf16 else torch.float32)
    rows = [as_chats(json.loads(line)) for line in options.data.read_text().split("\n") if line]
    trainer = DPOTrainer(
        model=model,
        args=config_of(options),
        # As in tokenizer.json. AutoTokenizer drops SmolLM2's rule for digits, and would give TRL other tokens.
        processing_class=PreTrainedTokenizerFast.from_pretrained(options.model),
        train_dataset=Dataset.from_list(rows),
        peft_config=LoraConfig(r=options.lora_rank, lora_alpha=2 * options.lora_rank, target_modules="all-linear"),
        callbacks=[Stopwatch(options.output)],
    )
    if options.compile:
        for layer in model.model.layers:
            layer.compile(dynamic=True)
    trainer.train()
    write_summary(options.output, trainer.model)


if __name__ == "__main__":
    main()
