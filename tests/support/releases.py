"""Tiny models as they would be published in FP8 and MXFP4, and what transformers decodes them to."""

import shutil

import torch
from families import make_family
from reference import edit_json
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

WIDE = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "head_dim": 32,
    "intermediate_size": 128,
    "initializer_range": 0.05,
}


def in_fp8(tensors, block, suffix="_scale_inv"):
    """Returns what is published and what that decodes to. Without a block, a tensor has one scale."""
    published, decoded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if not name.endswith("_proj.weight") or "vision" in name:
            continue
        rows, cols = (min(pair) for pair in zip(block or weight.shape, weight.shape, strict=True))
        blocks = weight.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
        scales = blocks.abs().amax((1, 3)) / 448
        published[name] = (blocks / scales[:, None, :, None]).reshape_as(weight).to(torch.float8_e4m3fn)
        published[name + suffix] = scales if block else scales.reshape(())
        if not block:
            published[name.removesuffix("weight") + "activation_scale"] = torch.tensor(0.1)
        decoded[name] = Fp8Dequantize(None)._dequantize_one(published[name], scales, torch.float32)
    return published, decoded, {"quant_method": "fp8", "weight_block_size": block}


def in_mxfp4(tensors):
    published, decoded = dict(tensors), dict(tensors)
    for name in [name for name in tensors if "experts" in name and name.endswith("_proj")]:
        experts, inputs, outputs = published.pop(name).shape
        codes = published[name + "_blocks"] = torch.randint(
            256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8
        )
        scales = published[name + "_scales"] = torch.randint(120, 124, codes.shape[:-1], dtype=torch.uint8)
        decoded[name] = convert_moe_packed_tensors(codes, scales, dtype=torch.float32)
    return published, decoded, {"quant_method": "mxfp4"}


RELEASES = {
    "fp8 experts": (
        "qwen3_moe",
        WIDE | {"moe_intermediate_size": 128, "num_experts": 3},
        lambda t: in_fp8(t, [128, 128]),
    ),
    "fp8 by tensor": ("mistral3", WIDE, lambda t: in_fp8(t, None)),
    "fp8 in small blocks": ("qwen3", WIDE, lambda t: in_fp8(t, [32, 32], "_scale")),
    "mxfp4": ("gpt_oss", WIDE | {"hidden_size": 64, "intermediate_size": 96}, in_mxfp4),
}


def make_release(folder, kind, **config):
    """The published model, and the same in floats."""
    family, sizes, quantise = RELEASES[kind]
    plain = make_family(folder / "plain", family, **sizes, **config)
    published, decoded, settings = quantise(load_file(plain / "model.safetensors"))
    coded = shutil.copytree(plain, folder / "coded")
    save_file(published, coded / "model.safetensors")
    save_file(decoded, folder / "decoded.safetensors")
    (folder / "decoded.safetensors").replace(plain / "model.safetensors")
    edit_json(coded / "config.json", quantization_config=settings, dtype="bfloat16")
    return coded, plain
