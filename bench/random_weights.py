"""Models of real shapes with random weights, streamed out since they need not fit in memory."""

import json
import math
import random
import struct
from pathlib import Path
from typing import Any

Shapes = dict[str, list[int]]


def linear_shapes(config: dict[str, Any]) -> Shapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    keys = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"self_attn.q": [hidden, hidden], "self_attn.k": [keys, hidden], "self_attn.v": [keys, hidden]}
    layer |= {"self_attn.o": [hidden, hidden], "mlp.gate": [inner, hidden], "mlp.up": [inner, hidden]}
    layer |= {"mlp.down": [hidden, inner]}
    return {f"model.layers.{i}.{name}_proj": layer[name] for i in range(config["num_hidden_layers"]) for name in layer}


def write_tensors(file: Path, shapes: Shapes, dtype: str) -> None:
    """Repeats a stretch of random values, which is far quicker than drawing all and costs the program the same."""
    generator = random.Random(0)
    width = {"F32": 4, "BF16": 2}[dtype]
    stretch = b"".join(struct.pack("<f", generator.gauss(0, 0.02))[4 - width :] for _ in range(100_003))
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + width * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps({"__metadata__": {"format": "pt"}} | header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(text)) + text)
        for done in range(0, end, len(stretch)):
            out.write(stretch[: end - done])


def write_base(folder: Path, config: dict[str, Any]) -> Path:
    hidden = config["hidden_size"]
    shapes = {f"{module}.weight": shape for module, shape in linear_shapes(config).items()}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}_layernorm.weight": [hidden] for name in ("input", "post_attention")}
    shapes |= {"model.norm.weight": [hidden], "model.embed_tokens.weight": [config["vocab_size"], hidden]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = [config["vocab_size"], hidden]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    write_tensors(folder / "model.safetensors", shapes, "BF16")
    return folder
