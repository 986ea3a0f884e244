"""What the tests of adapters and optimizers share."""

import torch
from letters import stopped_after
from peft import LoraConfig, get_peft_model
from reference import train


def moved_adapter(folder, model, **config):
    """An adapter in which every trainable value has moved from its start."""
    torch.manual_seed(1)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | config
    peer = get_peft_model(model, LoraConfig(**settings))
    with torch.no_grad():
        for weight in peer.parameters():
            if weight.requires_grad:
                weight.add_(0.05 * torch.randn_like(weight))
    peer.save_pretrained(folder)
    return folder


def train_sharded_and_resume(base, data, folder, *settings):
    """On two ranks with disk offload, going on from step 3. That must give the bits of the unbroken run."""
    layout = ["parallel.offload=disk", "train.recompute=true", "train.micro_batch_tokens=90", "checkpoint.every=3"]
    first = train(base, data, folder / "first", *settings, *layout, ranks=2)
    resumed = train(base, data, stopped_after(3, folder / "first", folder / "again"), *settings, *layout, ranks=2)
    assert "step-3" in resumed.stderr
    assert all(torch.equal(weight, first.weights[name]) for name, weight in resumed.weights.items())
    return resumed
