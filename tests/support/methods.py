"""What the tests of adapters, optimizers and objectives share."""

import math

import torch
import transformers
from letters import stopped_after
from peft import LoraConfig, get_peft_model
from reference import Run, train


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


def train_on_losses(model, rows, loss_of, steps, batch):
    """With AdamW, on what `loss_of` makes of each batch of rows in turn."""
    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-3, weight_decay=0)
    scheduler = transformers.get_scheduler("cosine", optimizer, 0, steps)
    metrics = []
    for step in range(steps):
        first = step * batch % len(rows)
        loss = loss_of(rows[first : first + batch])
        loss.backward()
        norm = math.sqrt(sum(p.grad.double().square().sum().item() for p in trained.values()))
        metrics.append({"loss": loss.item(), "grad_norm": norm, "lr": scheduler.get_last_lr()[0]})
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return Run(metrics, {name: p.detach() for name, p in trained.items()})


def train_sharded_and_resume(base, data, folder, *settings):
    """On two ranks with disk offload, going on from step 3. That must give the bits of the unbroken run."""
    layout = ["parallel.offload=disk", "train.recompute=true", "train.micro_batch_tokens=90", "checkpoint.every=3"]
    first = train(base, data, folder / "first", *settings, *layout, ranks=2)
    resumed = train(base, data, stopped_after(3, folder / "first", folder / "again"), *settings, *layout, ranks=2)
    assert "step-3" in resumed.stderr
    assert all(torch.equal(weight, first.weights[name]) for name, weight in resumed.weights.items())
    return resumed
