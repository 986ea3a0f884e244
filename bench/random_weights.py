"""Models and adapters of real shapes with random weights, streamed out since they need not fit in memory."""

import argparse
import functools
import json
import math
import random
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

type Config = dict[str, Any]
type Shapes = dict[str, list[int]]
type Normal = tuple[float, float]  # A mean and a standard deviation.

WIDTHS = {"F32": 4, "BF16": 2}
FILE_BYTES = 4 * 2**30


def llama(
    layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int, context: int, tied: bool
) -> Config:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": context,
        "tie_word_embeddings": tied,
    }


def family(model_type: str, architecture: str, **settings: float) -> Config:
    return {"model_type": model_type, "architectures": [architecture], **settings}


GRANITE_MOE = family(
    "granitemoe",
    "GraniteMoeForCausalLM",
    num_local_experts=32,
    num_experts_per_tok=8,
    attention_multiplier=0.015625,
    embedding_multiplier=12.0,
    residual_multiplier=0.22,
    logits_scaling=6.0,
)
QWEN3_MOE = family(
    "qwen3_moe",
    "Qwen3MoeForCausalLM",
    head_dim=128,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
    norm_topk_prob=True,
)
QWEN3_5 = family(
    "qwen3_5_text",
    "Qwen3_5ForCausalLM",
    head_dim=256,
    full_attention_interval=4,
    linear_num_key_heads=16,
    linear_num_value_heads=16,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_conv_kernel_dim=4,
)

# The sizes in each model's published config.json.
MODELS = {
    "SmolLM2-135M": llama(30, hidden=576, mlp=1536, heads=9, kv_heads=3, vocab=49152, context=8192, tied=True),
    "SmolLM2-360M": llama(32, hidden=960, mlp=2560, heads=15, kv_heads=5, vocab=49152, context=8192, tied=True),
    "Llama-3.2-1B": llama(16, hidden=2048, mlp=8192, heads=32, kv_heads=8, vocab=128256, context=131072, tied=True),
    "Llama-2-7B": llama(32, hidden=4096, mlp=11008, heads=32, kv_heads=32, vocab=32000, context=4096, tied=False),
    "Llama-3.1-8B": llama(32, hidden=4096, mlp=14336, heads=32, kv_heads=8, vocab=128256, context=131072, tied=False),
    "Llama-3.1-70B": llama(80, hidden=8192, mlp=28672, heads=64, kv_heads=8, vocab=128256, context=131072, tied=False),
    "Granite-3.1-1B-A400M": (
        llama(24, hidden=1024, mlp=512, heads=16, kv_heads=8, vocab=49155, context=131072, tied=True) | GRANITE_MOE
    ),
    "Qwen3-30B-A3B": (
        llama(48, hidden=2048, mlp=6144, heads=32, kv_heads=4, vocab=151936, context=40960, tied=False) | QWEN3_MOE
    ),
    # Qwen3.5-0.8B, with fewer layers and a smaller vocabulary.
    "Qwen3.5-small": (
        llama(8, hidden=1024, mlp=3584, heads=8, kv_heads=2, vocab=32768, context=262144, tied=True) | QWEN3_5
    ),
}


def config_change(text: str) -> tuple[str, Any]:
    key, _, value = text.partition("=")
    try:
        return key, json.loads(value)
    except json.JSONDecodeError:
        raise argparse.ArgumentTypeError(f"{text} is not KEY=JSON, as in num_hidden_layers=2") from None


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--config", nargs="+", type=config_change, default=[], metavar="KEY=JSON", help="changes to config.json"
    )


def config_of(model: str, changes: Iterable[tuple[str, Any]]) -> Config:
    return MODELS[model] | dict(changes)


def has_experts(config: Config) -> bool:
    return "num_experts_per_tok" in config


def inner_width(config: Config) -> int:
    """Of an expert, or else of the MLP."""
    return int(config["moe_intermediate_size" if "moe_intermediate_size" in config else "intermediate_size"])


def attention_shapes(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim", hidden // heads)
    queries, keys = head * heads, head * config["num_key_value_heads"]
    gates = queries if config["model_type"] == "qwen3_5_text" else 0
    shapes = {"q_proj": [queries + gates, hidden], "k_proj": [keys, hidden], "v_proj": [keys, hidden]}
    shapes |= {"o_proj": [hidden, queries]}
    if config["model_type"].startswith("qwen3"):
        shapes |= {"q_norm": [head], "k_norm": [head]}
    return {f"self_attn.{name}.weight": shape for name, shape in shapes.items()}


def delta_net_shapes(config: Config) -> Shapes:
    hidden, heads, head = config["hidden_size"], config["linear_num_value_heads"], config["linear_value_head_dim"]
    convolved = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + heads * head
    outputs = {"qkv": convolved, "z": heads * head, "b": heads, "a": heads}
    shapes = {f"in_proj_{name}.weight": [size, hidden] for name, size in outputs.items()}
    shapes |= {"conv1d.weight": [convolved, 1, config["linear_conv_kernel_dim"]], "A_log": [heads], "dt_bias": [heads]}
    shapes |= {"norm.weight": [head], "out_proj.weight": [hidden, heads * head]}
    return {f"linear_attn.{name}": shape for name, shape in shapes.items()}


def mlp_shapes(config: Config) -> Shapes:
    """Experts are stored as published: Granite's in stacks, and Qwen's each on its own."""
    hidden, inner = config["hidden_size"], inner_width(config)
    if config["model_type"] == "granitemoe":
        experts = config["num_local_experts"]
        shapes = {"router.layer": [experts, hidden], "input_linear": [experts, 2 * inner, hidden]}
        shapes |= {"output_linear": [experts, hidden, inner]}
        return {f"block_sparse_moe.{name}.weight": shape for name, shape in shapes.items()}
    shapes = {"gate_proj": [inner, hidden], "up_proj": [inner, hidden], "down_proj": [hidden, inner]}
    if has_experts(config):
        experts = config["num_experts"]
        shapes = {f"experts.{expert}.{name}": shapes[name] for expert in range(experts) for name in shapes}
        shapes |= {"gate": [experts, hidden]}
    return {f"mlp.{name}.weight": shape for name, shape in shapes.items()}


def base_shapes(config: Config) -> Shapes:
    hidden = config["hidden_size"]
    norms = {f"{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
    shapes = {"model.embed_tokens.weight": [config["vocab_size"], hidden]}
    for layer in range(config["num_hidden_layers"]):
        has_attention = (layer + 1) % config.get("full_attention_interval", 1) == 0
        own = norms | (attention_shapes if has_attention else delta_net_shapes)(config) | mlp_shapes(config)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    shapes["model.norm.weight"] = [hidden]
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = [config["vocab_size"], hidden]
    return shapes


def linear_shapes(config: Config) -> Shapes:
    """[outputs, inputs] of each linear module in the layers of a Llama."""
    shapes = base_shapes(config)
    return {name.removesuffix(".weight"): shape for name, shape in shapes.items() if name.endswith("_proj.weight")}


def base_bytes(config: Config) -> int:
    return WIDTHS["BF16"] * sum(map(math.prod, base_shapes(config).values()))


def distribution_of(config: Config, name: str) -> Normal:
    if name.endswith("norm.weight"):
        adds_one = config["model_type"] == "qwen3_5_text" and "linear_attn" not in name
        return (0 if adds_one else 1), 0
    if name.endswith("dt_bias"):
        return -3, 1  # A state lasts for some tens of tokens.
    if name.endswith("conv1d.weight"):
        return 0, 0.3
    if name.endswith("o_proj.weight") and has_experts(config):
        return 0, 0.0002  # Random attention makes all tokens alike, and they would then choose the same few experts.
    return 0, 0.02


@functools.cache
def random_stretch(normal: Normal, width: int) -> bytes:
    """Its length is prime, so that rows of a matrix which repeats it differ."""
    generator = random.Random(0)
    return b"".join(struct.pack("<f", generator.gauss(*normal))[4 - width :] for _ in range(100_003))


def write_tensors(file: Path, shapes: Shapes, dtype: str, distribution: Callable[[str], Normal]) -> None:
    """Each repeats a stretch of random values from a start of its own, which goes at the speed of the disk."""
    width = WIDTHS[dtype]
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + width * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            stretch = random_stretch(distribution(name), width)
            cut = width * random.Random(name).randrange(len(stretch) // width)
            pattern = stretch[cut:] + stretch[:cut]
            size = width * math.prod(shape)
            for done in range(0, size, len(pattern)):
                out.write(pattern[: size - done])


def write_config(folder: Path, config: Config) -> Path:
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_base(folder: Path, config: Config) -> Path:
    """A large model is cut into files of about FILE_BYTES, with an index."""
    write_config(folder, config)
    parts: dict[int, Shapes] = {}
    size = 0
    for name, shape in base_shapes(config).items():
        parts.setdefault(size // FILE_BYTES, {})[name] = shape
        size += WIDTHS["BF16"] * math.prod(shape)
    files: dict[str, str] = {}
    for number, shapes in enumerate(parts.values(), start=1):
        file = f"model-{number:05}-of-{len(parts):05}.safetensors" if len(parts) > 1 else "model.safetensors"
        write_tensors(folder / file, shapes, "BF16", functools.partial(distribution_of, config))
        files |= dict.fromkeys(shapes, file)
    if len(parts) > 1:
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def write_adapter(folder: Path, config: Config, rank: int) -> Path:
    """A PEFT folder with LoRA on every linear module."""
    shapes = {}
    for module, (outputs, inputs) in linear_shapes(config).items():
        shapes[f"base_model.model.{module}.lora_A.weight"] = [rank, inputs]
        shapes[f"base_model.model.{module}.lora_B.weight"] = [outputs, rank]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "target_modules": sorted({module.rpartition(".")[2] for module in linear_shapes(config)}),
    }
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    write_tensors(folder / "adapter_model.safetensors", shapes, "F32", functools.partial(distribution_of, config))
    return folder
