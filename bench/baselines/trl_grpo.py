"""The GRPO baseline: TRL's GRPOTrainer with PEFT, fused AdamW and no activation checkpointing.

It takes rows with a `question`, in file order, and prints one line of JSON.
"""

import argparse
import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset  # type: ignore[import-untyped]
from grpo_reward import variety
from peft import LoraConfig
from torch_train import keep_heap, trained_weights
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Stopwatch(TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []
        self.start = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.steps.append({})
        self.start = time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.steps[-1]["seconds"] = time.perf_counter() - self.start

    def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
        if "reward" in logs:
            self.steps[-1]["no_signal"] = logs["frac_reward_zero_std"]
            self.steps[-1]["completion_tokens"] = logs["completions/mean_length"]


class TimedTrainer(GRPOTrainer):  # type: ignore[misc]
    def __init__(self, **arguments: Any) -> None:
        self.stopwatch = Stopwatch()
        super().__init__(callbacks=[self.stopwatch], **arguments)

    def _generate_single_turn(self, prompt_ids: list[list[int]], *rest: object, **named: object) -> Any:
        start = time.perf_counter()
        completions = super()._generate_single_turn(prompt_ids, *rest, **named)
        self.stopwatch.steps[-1]["sampling_seconds"] = time.perf_counter() - start
        self.stopwatch.steps[-1]["prompt_tokens"] = sum(map(len, prompt_ids)) / len(prompt_ids)
        return completions


def config_of(options: argparse.Namespace, output: str) -> GRPOConfig:
    completions = options.batch * options.generations
    micro_batch = options.micro_batch or completions
    return GRPOConfig(
        output_dir=output,
        use_cpu=True,
        seed=options.seed,
        max_steps=options.steps,
        learning_rate=1e-5,
        optim="adamw_torch_fused",
        bf16=options.bf16,
        model_init_kwargs={
            "dtype": torch.bfloat16 if options.bf16 else torch.float32,
            "attn_implementation": "eager" if options.eager_attention else "sdpa",
        },
        activation_checkpointing=False,
        torch_compile=options.compile,
        num_generations=options.generations,
        max_completion_length=options.max_tokens,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=completions // micro_batch,
        shuffle_dataset=False,
        pad_to_multiple_of=None,  # "auto" pads to multiples of 128 under SDPA, on a CPU too.
        cache_implementation="static" if options.static_cache else None,
        use_transformers_continuous_batching=options.continuous_batching,
        # It would otherwise take half of the memory, and time to clear it.
        transformers_continuous_batching_config={"page_size": 32, "num_blocks": 256, "max_batch_tokens": 512},
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Hub id or a model folder")
    parser.add_argument("data", type=Path, help="JSON Lines")
    parser.add_argument("--batch", type=int, required=True, help="prompts in a step")
    for name in ("generations", "max-tokens", "steps", "lora-rank"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--micro-batch", type=int, help="completions in a backward pass; default: all of a step")
    parser.add_argument("--bf16", action="store_true", help="for the base and the matmuls")
    parser.add_argument("--eager-attention", action="store_true", help="in place of SDPA")
    parser.add_argument("--static-cache", action="store_true", help="allocate the KV cache once")
    parser.add_argument("--continuous-batching", action="store_true", help="sample with generate_batch")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, which TRL keeps from sampling")
    parser.add_argument("--keep-heap", action="store_true", help="have malloc reuse memory, and return none")
    options = parser.parse_args()
    if options.micro_batch and options.batch * options.generations % options.micro_batch != 0:
        parser.error(f"--micro-batch is {options.micro_batch}; give a divisor of a step's completions")
    if options.keep_heap:
        keep_heap()

    questions = [json.loads(line)["question"] for line in options.data.read_text().split("\n") if line]
    with tempfile.TemporaryDirectory() as output:
        trainer = TimedTrainer(
            model=options.model,
            reward_funcs=variety,
            args=config_of(options, output),
            train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions]),
            peft_config=LoraConfig(r=options.lora_rank, lora_alpha=2 * options.lora_rank, target_modules="all-linear"),
        )
        trainer.train()
    trained = sum(weight.numel() for weight in trained_weights(trainer.model))
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"steps": trainer.stopwatch.steps, "peak_mib": peak_mib, "trained_parameters": trained}))


if __name__ == "__main__":
    main()
