"""The configs of real models, as published."""

import json

import torch
from harness import shardtune, shared
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

REFUSED = {
    "DeepSeek-V4-Flash": '"deepseek_v4"',
    "GLM-5.2": '"glm_moe_dsa"',
    "Llama-4-Scout-17B-16E-Instruct": '"llama4"',
    "MiniMax-M2.5": '"minimax_m2"',
    "Gemma-4-31B-IT-NVFP4": '"NVFP4"',
    "Qwen3.6-35B-A3B-NVFP4": '"modelopt"',
}
# One layout, since searching them all for the largest models takes seconds.
LAYOUT = [
    "parallel.memory_limit=99999GiB",
    "train.recompute=true",
    "train.micro_batch_tokens=2048",
    "train.micro_batches_per_pass=1",
    "device=cuda",
]


def text_parameters(folder):
    config = AutoConfig.from_pretrained(folder)
    is_wrapper = config.get_text_config() is not config
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if is_wrapper else AutoModelForCausalLM).from_config(config)
    trained = ("model.language_model.", "lm_head.") if is_wrapper else ""
    return sum(parameter.numel() for name, parameter in model.named_parameters() if name.startswith(trained))


def test_plan_counts_as_transformers_does_or_refuses_by_name():
    folders = [path.parent for path in sorted(shared("data/current-configs").glob("*/config.json"))]
    assert len(folders) - len(REFUSED) >= 34
    for folder in folders:
        if folder.name in REFUSED:
            assert REFUSED[folder.name] in shardtune("plan", f"model={folder}", status=2).stderr
            continue
        plan = json.loads(shardtune("plan", f"model={folder}", *LAYOUT, "--json").stdout)
        assert plan["trained_parameters"] == text_parameters(folder), folder.name
