"""The training baseline: transformers, PEFT and fused AdamW, with FSDP2 over Gloo when torchrun starts it.

It reads the same rows of `input_ids` and `labels` as shardtune, in file order.
"""

import argparse
import ctypes
import itertools
import json
import os
import resource
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import packed_attention
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

WORLD_SIZE = int(os.environ.get("WORLD_SIZE", "1"))
RANK = int(os.environ.get("RANK", "0"))
UNTRAINED = -100

type Row = dict[str, list[int]]


@dataclass(frozen=True)
class MicroBatch:
    arguments: dict[str, Tensor]  # Of the model.
    targets: int


@dataclass(frozen=True)
class Batch:
    parts: list[MicroBatch]  # This rank's.
    step_tokens: int  # Over all ranks, without padding.


def padded(rows: Sequence[Row]) -> MicroBatch:
    """Pads on the right, which causal attention never sees. Passing a mask would cost SDPA its fastest kernel."""
    ids, labels = (
        pad_sequence([torch.tensor(row[key]) for row in rows], batch_first=True, padding_value=value)
        for key, value in (("input_ids", 0), ("labels", UNTRAINED))
    )
    return MicroBatch({"input_ids": ids, "labels": labels}, int((labels[:, 1:] != UNTRAINED).sum()))


def end_to_end(rows: Sequence[Row]) -> MicroBatch:
    """Without padding, and with logits only where there is a target."""
    ids = torch.tensor([[token for row in rows for token in row["input_ids"]]])
    following = torch.tensor([label for row in rows for label in [*row["labels"][1:], UNTRAINED]])
    scored = (following != UNTRAINED).nonzero()[:, 0]
    targets = following[scored][None]
    arguments = {"input_ids": ids, "logits_to_keep": scored, "labels": targets, "shift_labels": targets}
    if len(rows) > 1:
        arguments |= packed_attention.layout_of([len(row["input_ids"]) for row in rows])
    return MicroBatch(arguments, len(scored))


def batches(data: Path, rows_per_step: int, layout: str) -> Iterator[Batch]:
    rows = [json.loads(line) for line in data.read_text().splitlines()]
    for step in itertools.batched(itertools.cycle(rows), rows_per_step, strict=True):
        own = step[RANK::WORLD_SIZE]
        groups = itertools.batched(own, 1 if layout == "row-by-row" else len(own), strict=True)
        parts = [(padded if layout == "padded" else end_to_end)(group) for group in groups]
        yield Batch(parts, sum(len(row["input_ids"]) for row in step))


def lora_config(decoder: nn.Module, rank: int) -> LoraConfig:
    """Adapts what shardtune does by default: the layers' linear modules and their experts, but no router."""
    modules = [name for name, module in decoder.named_modules() if isinstance(module, nn.Linear) and name != "lm_head"]
    stacks = [name for name, weight in decoder.named_parameters() if ".experts." in name and weight.ndim == 3]
    return LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=modules, target_parameters=stacks or None)


def load_model(options: argparse.Namespace) -> nn.Module:
    bf16 = options.precision == "bf16"
    is_packed = options.rows == "packed" and options.batch > WORLD_SIZE
    decoder = AutoModelForCausalLM.from_pretrained(
        options.model,
        # Trained weights need fp32 master copies. A frozen base does not, and bf16 saves autocast its casts.
        dtype=torch.bfloat16 if bf16 and options.lora_rank > 0 else torch.float32,
        use_cache=False,
        attn_implementation=packed_attention.NAME if is_packed else options.attention,
        experts_implementation=options.experts,
    )
    layers = list(decoder.model.layers)
    if options.recompute:
        decoder.activation_checkpointing_enable()
    model: nn.Module = decoder
    if options.lora_rank > 0:
        model = get_peft_model(decoder, lora_config(decoder, options.lora_rank))
    if options.compile:
        # Layer by layer, so that one graph serves them all and FSDP's hooks stay outside it.
        decoder.loss_function = torch.compile(decoder.loss_function)
        for layer in layers:
            layer.compile()
        for name, module in decoder.named_modules():
            # PEFT gives adapted experts a new class in every call, which would be compiled anew each time.
            if name.endswith(".experts") and options.lora_rank > 0:
                module.forward = torch.compiler.disable(module.forward)  # type: ignore[no-untyped-call]
    if WORLD_SIZE > 1:
        mesh = init_device_mesh("cpu", (WORLD_SIZE,))
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if bf16 else None)
        for unit in (*layers, model):
            fully_shard(unit, mesh=mesh, mp_policy=policy)
    return model.train()


def trained_weights(model: nn.Module) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def train(model: nn.Module, feed: Iterator[Batch], autocast: bool) -> Iterator[dict[str, float]]:
    """Yields what shardtune's metrics.jsonl has of each step."""
    trained = trained_weights(model)
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    for batch in feed:
        start = time.perf_counter()
        targets = sum(part.targets for part in batch.parts)
        mean_loss = torch.zeros(())
        for part in batch.parts:
            with torch.autocast("cpu", dtype=torch.bfloat16, enabled=autocast):
                loss = model(**part.arguments).loss * (part.targets / targets)
            loss.backward()
            mean_loss += loss.detach() / WORLD_SIZE
        nn.utils.clip_grad_norm_(trained, max_norm=1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds = time.perf_counter() - start
        if WORLD_SIZE > 1:
            dist.all_reduce(mean_loss)
        yield {"loss": mean_loss.item(), "tokens": batch.step_tokens, "seconds": seconds}


def write_step(output: Path, step: dict[str, float]) -> None:
    output.mkdir(exist_ok=True)
    with (output / "metrics.jsonl").open("a") as file:
        file.write(json.dumps(step) + "\n")


def write_summary(output: Path, model: nn.Module) -> None:
    # Of this process alone, so that torch.compile's C++ compiler does not count against it.
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    trained = sum(weight.numel() for weight in trained_weights(model))
    (output / "summary.json").write_text(json.dumps({"peak_mib": peak_mib, "trained_parameters": trained}))


def keep_heap() -> None:
    """glibc otherwise maps each large tensor afresh, and the step pays for its page faults."""
    trim_threshold, mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(trim_threshold, -1)
    libc.mallopt(mmap_max, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face folder")
    parser.add_argument("data", type=Path, help="JSON Lines with input_ids and labels")
    parser.add_argument("--output", type=Path, required=True, help="a folder for metrics.jsonl and summary.json")
    parser.add_argument("--batch", type=int, required=True, help="rows in a step, over all ranks")
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--lora-rank", type=int, default=0, help="0 trains all weights")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32", help="of the matmuls")
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    parser.add_argument("--attention", choices=["sdpa", "eager"], default="sdpa")
    parser.add_argument(
        "--experts", choices=["grouped_mm", "eager", "batched_mm"], help="default: transformers' choice"
    )
    parser.add_argument("--rows", choices=["padded", "packed", "row-by-row"], default="padded", help="in a pass")
    parser.add_argument("--recompute", action="store_true", help="use activation checkpointing")
    parser.add_argument("--keep-heap", action="store_true", help="have malloc reuse memory, and return none")
    arguments = parser.parse_args()
    if arguments.keep_heap:
        keep_heap()
    if arguments.batch < 1 or arguments.batch % WORLD_SIZE != 0:
        parser.error(f"--batch is {arguments.batch}; give a positive multiple of the {WORLD_SIZE} ranks")

    if WORLD_SIZE > 1:
        dist.init_process_group("gloo")
    bf16 = arguments.precision == "bf16"
    model = load_model(arguments)
    feed = itertools.islice(batches(arguments.data, arguments.batch, arguments.rows), arguments.steps)
    # Under FSDP the mixed-precision policy does the casting.
    for step in train(model, feed, autocast=bf16 and WORLD_SIZE == 1):
        if RANK == 0:
            write_step(arguments.output, step)
    if RANK == 0:
        write_summary(arguments.output, model)
    if WORLD_SIZE > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
