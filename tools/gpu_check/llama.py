"""A Llama with tied embeddings, and its training, in PyTorch alone. As a program it takes what engine_run does."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Tensors = dict[str, Tensor]

RANK = 16
LORA_SCALE = 2
EPS = 1e-5
THETA = 500_000.0
EMBEDDING = "model.embed_tokens.weight"
PEFT_PREFIX = "base_model.model."
TYPES = {"F32": torch.float32, "BF16": torch.bfloat16}
# Shape's fields, as config.json names them.
CONFIG_KEYS = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    hidden: int
    intermediate: int
    layers: int
    heads: int
    key_heads: int

    def linears(self) -> dict[str, tuple[int, int]]:
        """Outputs and inputs."""
        keys = self.hidden // self.heads * self.key_heads
        widths = {"q": self.hidden, "k": keys, "v": keys, "o": self.hidden}
        shapes = {f"self_attn.{name}_proj": (width, self.hidden) for name, width in widths.items()}
        shapes |= {f"mlp.{name}_proj": (self.intermediate, self.hidden) for name in ("gate", "up")}
        return shapes | {"mlp.down_proj": (self.hidden, self.intermediate)}

    def weights(self) -> int:
        return self.vocabulary * self.hidden + self.layers * sum(rows * cols for rows, cols in self.linears().values())

    def flops_per_token(self, length: int, lora: bool) -> int:
        return (4 if lora else 6) * self.weights() + 6 * self.layers * self.hidden * length


def bytes_of(tensor: Tensor) -> bytearray:
    memory = bytearray(tensor.nbytes)
    torch.frombuffer(memory, dtype=tensor.dtype).copy_(tensor.flatten())
    return memory


def write_safetensors(path: Path, tensors: Tensors) -> None:
    header, end = {}, 0
    for name, tensor in tensors.items():
        type_name = next(key for key, dtype in TYPES.items() if dtype == tensor.dtype)
        header[name] = {"dtype": type_name, "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(bytes_of(tensor) for tensor in tensors.values())


def read_safetensors(path: Path, device: str) -> Tensors:
    """Only a file that write_safetensors made, whose tensors follow in the header's order."""
    tensors = {}
    with path.open("rb") as file:
        for name, entry in json.loads(file.read(int.from_bytes(file.read(8), "little"))).items():
            first, end = entry["data_offsets"]
            values = torch.frombuffer(bytearray(file.read(end - first)), dtype=TYPES[entry["dtype"]])
            tensors[name.removeprefix(PEFT_PREFIX)] = values.view(entry["shape"]).to(device, copy=True)
    return tensors


def write_model(
    folder: Path, shape: Shape, dtype: torch.dtype, tokens: int, deviation: float, device: str = "cpu"
) -> None:
    """A Hugging Face folder, with an adapter and some tokens inside."""
    torch.manual_seed(0)

    def draw(*sizes: int) -> Tensor:
        return deviation * torch.randn(sizes, device=device)

    weights = {EMBEDDING: draw(shape.vocabulary, shape.hidden), "model.norm.weight": 1 + draw(shape.hidden)}
    adapter = {}
    for layer in (f"model.layers.{index}" for index in range(shape.layers)):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"{layer}.{norm}.weight"] = 1 + draw(shape.hidden)
        for module, (rows, cols) in shape.linears().items():
            weights[f"{layer}.{module}.weight"] = draw(rows, cols).to(dtype)
            adapter[f"{PEFT_PREFIX}{layer}.{module}.lora_A.weight"] = draw(RANK, cols)
            adapter[f"{PEFT_PREFIX}{layer}.{module}.lora_B.weight"] = 0.3 * draw(rows, RANK)

    (folder / "adapter").mkdir(parents=True)
    write_safetensors(folder / "model.safetensors", {name: tensor.to(dtype) for name, tensor in weights.items()})
    write_safetensors(folder / "adapter/adapter_model.safetensors", adapter)
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "tie_word_embeddings": True}
    config |= {"rms_norm_eps": EPS, "rope_theta": THETA, **dict(zip(CONFIG_KEYS, astuple(shape), strict=True))}
    (folder / "config.json").write_text(json.dumps(config))
    peft = {"peft_type": "LORA", "r": RANK, "lora_alpha": LORA_SCALE * RANK, "target_modules": list(shape.linears())}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(peft))
    (folder / "tokens.bin").write_bytes(bytes_of(torch.randint(shape.vocabulary, (tokens,), dtype=torch.int32)))


def norm(stream: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(stream, weight.shape, weight, EPS)


def run_layer(stream: Tensor, weights: Tensors, cos: Tensor, sin: Tensor) -> Tensor:
    def linear(x: Tensor, module: str) -> Tensor:
        out = functional.linear(x, weights[f"{module}.weight"])
        if f"{module}.lora_A.weight" not in weights:
            return out
        low_rank = functional.linear(x, weights[f"{module}.lora_A.weight"])
        return out + LORA_SCALE * functional.linear(low_rank, weights[f"{module}.lora_B.weight"])

    def rotate(heads: Tensor) -> Tensor:
        x, y = heads.chunk(2, -1)
        return torch.cat([x * cos - y * sin, y * cos + x * sin], -1).to(heads.dtype)

    normed = norm(stream, weights["input_layernorm.weight"])
    by_head = (*stream.shape[:2], -1, 2 * cos.shape[1])
    query, key, value = (linear(normed, f"self_attn.{name}_proj").view(by_head).transpose(1, 2) for name in "qkv")
    attended = functional.scaled_dot_product_attention(
        rotate(query), rotate(key), value, is_causal=True, enable_gqa=True
    )
    stream = stream + linear(attended.transpose(1, 2).flatten(2), "self_attn.o_proj")
    normed = norm(stream, weights["post_attention_layernorm.weight"])
    return stream + linear(
        functional.silu(linear(normed, "mlp.gate_proj")) * linear(normed, "mlp.up_proj"), "mlp.down_proj"
    )


def run_head(stream: Tensor, norm_weight: Tensor, embedding: Tensor, ids: Tensor) -> Tensor:
    logits = functional.linear(norm(stream[:, :-1], norm_weight), embedding)
    return functional.cross_entropy(logits.float().flatten(0, 1), ids[:, 1:].flatten())


def make_loss(weights: Tensors, shape: Shape, length: int, compiled: bool) -> Callable[[Tensor], Tensor]:
    half = shape.hidden // shape.heads // 2
    angles = torch.outer(torch.arange(length), THETA ** (-torch.arange(half) / half)).to(weights[EMBEDDING].device)
    cos, sin = angles.cos(), angles.sin()
    prefixes = [f"model.layers.{index}." for index in range(shape.layers)]
    layers = [
        {name.removeprefix(p): tensor for name, tensor in weights.items() if name.startswith(p)} for p in prefixes
    ]
    layer_function = torch.compile(run_layer, disable=not compiled)
    head_function = torch.compile(run_head, disable=not compiled)

    def loss(ids: Tensor) -> Tensor:
        stream = functional.embedding(ids, weights[EMBEDDING])
        for layer in layers:
            stream = layer_function(stream, layer, cos, sin)
        return head_function(stream, weights["model.norm.weight"], weights[EMBEDDING], ids)

    return loss


def train(job: dict[str, Any]) -> Iterator[dict[str, float]]:
    """In bf16, with autocast over fp32 trained weights and bf16 frozen ones."""
    folder, device, bf16 = Path(job["model"]), job["device"], job["precision"] == "bf16"
    config = json.loads((folder / "config.json").read_text())
    stored = read_safetensors(folder / "model.safetensors", device)
    weights = {
        name: stored.pop(name).to(torch.bfloat16 if bf16 and job["lora"] else torch.float32) for name in list(stored)
    }
    trained = read_safetensors(folder / "adapter/adapter_model.safetensors", device) if job["lora"] else weights
    parameters = [tensor.requires_grad_() for tensor in trained.values()]
    loss_of = make_loss(weights | trained, Shape(*(config[key] for key in CONFIG_KEYS)), job["length"], job["compile"])
    optimizer = torch.optim.AdamW(parameters, lr=job["lr"], weight_decay=0, fused=True)
    tokens = torch.frombuffer(bytearray((folder / "tokens.bin").read_bytes()), dtype=torch.int32).long().to(device)

    for batch in tokens.view(job["steps"], job["rows"], job["length"]):
        start = time.perf_counter()
        losses = []
        for ids in batch.split(job["rows_at_once"]):
            with torch.autocast(device, torch.bfloat16, enabled=bf16):
                losses.append(loss_of(ids) * len(ids) / len(batch))
            torch.autograd.backward(losses[-1])
        grad_norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        # Reading these waits for the update too.
        yield {
            "loss": torch.stack(losses).sum().item(),
            "grad_norm": grad_norm.item(),
            "seconds": time.perf_counter() - start,
        }


if __name__ == "__main__":
    for step in train(json.loads(sys.argv[1])):
        print(json.dumps(step))
    print("done", flush=True)
    sys.stdin.read()
