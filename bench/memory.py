"""Measures peak memory beside `plan`'s prediction, on models of real shapes with random weights.

usage: ./run bench memory [SUITE...]    The large models need about 70 GB of disk under build/.
"""

import argparse
import json
import math
import shutil
import statistics
import struct
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from measure import PROGRAM, SHARED, run_measuring_memory, write_random_rows

STRATEGIES = ["no_shard", "optim", "optim_grads", "optim_grads_params"]
ROWS_PER_STEP = 2  # Of 512 tokens, for each rank.


@dataclass(frozen=True)
class Case:
    shape: str
    ranks: int
    settings: tuple[str, ...]
    steps: int = 1


UNDER_4_GIB = ("parallel.offload=disk", "parallel.memory_limit=4GiB", "checkpoint.keep=1", "checkpoint.every=3")
SUITES = {
    "small": [
        Case("SmolLM2-135M", 1, ()),
        Case("SmolLM2-135M", 1, ("lora.rank=16",)),
        *(Case("SmolLM2-135M", 2, (f"parallel.sharding={strategy}",)) for strategy in STRATEGIES),
        Case("SmolLM2-135M", 4, ("parallel.sharding=optim_grads_params",)),
    ],
    "large": [
        Case("Llama-3.2-1B", 1, ("train.precision=fp32", "parallel.offload=none")),
        Case("Llama-3.2-1B", 1, ("lora.rank=16",)),
        Case("Llama-3.2-1B", 2, ("lora.rank=16", "parallel.sharding=optim_grads_params")),
    ],
    "offload": [Case("Llama-3.2-1B", 1, UNDER_4_GIB, steps=3), Case("Llama-2-7B", 1, ("lora.rank=16", *UNDER_4_GIB))],
}


def tensor_shapes(config: dict[str, int]) -> Iterator[tuple[str, list[int]]]:
    hidden, wide = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    yield "model.embed_tokens.weight", [config["vocab_size"], hidden]
    yield "model.norm.weight", [hidden]
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", [config["vocab_size"], hidden]
    modules = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
    modules |= {
        f"self_attn.{name}_proj": [rows, hidden]
        for name, rows in zip("qkvo", (hidden, keys, keys, hidden), strict=True)
    }
    modules |= {"mlp.gate_proj": [wide, hidden], "mlp.up_proj": [wide, hidden], "mlp.down_proj": [hidden, wide]}
    for layer in range(config["num_hidden_layers"]):
        yield from ((f"model.layers.{layer}.{name}.weight", shape) for name, shape in modules.items())


def write_model(shape: str, folder: Path) -> Path:
    """Streams bf16 weights out, since the model need not fit in memory. One random stretch is repeated."""
    folder.mkdir()
    config = shutil.copyfile(SHARED / "data/configs" / shape / "config.json", folder / "config.json")
    header, end = {}, 0
    for name, extents in tensor_shapes(json.loads(config.read_text())):
        header[name] = {"dtype": "BF16", "shape": extents, "data_offsets": [end, end := end + 2 * math.prod(extents)]}
    values = np.random.default_rng(0).normal(0, 0.02, 10_000_019).astype(np.float32)
    stretch = (values.view(np.uint32) >> 16).astype(np.uint16).tobytes()
    text = json.dumps(header).encode()
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for offset in range(0, end, len(stretch)):
            file.write(stretch[: end - offset])
    return folder


def measure(case: Case, model: Path) -> str:
    batch = ROWS_PER_STEP * case.ranks
    with tempfile.TemporaryDirectory(dir=model.parent) as folder:
        data = write_random_rows(Path(folder) / "rows.jsonl", model, batch * case.steps)
        arguments = [f"--nproc={case.ranks}", f"model={model}", f"data.train={data}", f"output={folder}"]
        arguments += [f"train.batch={batch}", "checkpoint.every=0", *case.settings]
        plan = json.loads(run_measuring_memory([PROGRAM, "plan", *arguments, "--json"])[0])
        _, peak = run_measuring_memory([PROGRAM, "train", *arguments])
        steps = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    planned = plan["peak_host_bytes"] / 2**20
    state = sum(plan["host_bytes"][purpose] for purpose in ("weights", "gradients", "optimizer")) / 2**20
    speed = statistics.median(step["tokens"] / step["seconds"] for step in steps)
    settings = " ".join(f"`{setting}`" for setting in case.settings if not setting.startswith("checkpoint"))
    cells = [case.shape, case.ranks, settings, f"{state:,.0f}", f"{planned:,.0f}", f"{peak:,.0f}"]
    return "| " + " | ".join(map(str, [*cells, f"{planned / peak - 1:+.1%}", f"{speed:,.0f}"])) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", choices=SUITES)
    cases = [case for suite in parser.parse_args().suites or SUITES for case in SUITES[suite]]
    print("| Shape | Ranks | Settings | State, MiB | Planned, MiB | Measured, MiB | Error | Tokens/s |")
    print("| --- | --- | --- | --- | --- | --- | --- | --- |", flush=True)
    for shape in dict.fromkeys(case.shape for case in cases):
        with tempfile.TemporaryDirectory(dir=PROGRAM.parent) as folder:
            model = write_model(shape, Path(folder) / "model")
            for case in cases:
                if case.shape == shape:
                    print(measure(case, model), flush=True)


if __name__ == "__main__":
    main()
