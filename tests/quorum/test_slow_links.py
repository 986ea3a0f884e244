"""LocalSGD and DiLoCo against plain PyTorch loops."""

import copy
import math

import pytest
import torch
from reference import Run, assert_equal_runs, load_model, loss_on, read_tensors
from replicas import BATCH, ROWS, wait_until

STEPS = 7
EVERY = 3
SETTINGS = [f"train.steps={STEPS}", f"optimizer.sync_every={EVERY}", "optimizer.schedule=constant"]
DILOCO = ["optimizer.sync=diloco", "optimizer.outer_lr=0.6", "optimizer.outer_momentum=0.8"]


def trained_tokens(rows):
    return sum(label >= 0 for row in rows for label in row["labels"][1:])


def train_in_pytorch(model, method, intervals):
    """`intervals` are (steps, the workers that take part, whether the interval commits)."""
    workers = [copy.deepcopy(model) for _ in range(2)]
    optimizers = [torch.optim.AdamW(worker.parameters(), lr=1e-3, weight_decay=0) for worker in workers]
    outer = torch.optim.SGD(model.parameters(), lr=0.6, momentum=0.8, nesterov=True)
    metrics = []
    for steps, count, commits in intervals:
        for worker in workers:
            worker.load_state_dict(model.state_dict())
        for step in steps:
            rows = ROWS[(step - 1) * BATCH % len(ROWS) :][:BATCH]
            line = {"loss": 0, "grad_norm": 0, "lr": 1e-3}
            for index, (worker, optimizer) in enumerate(zip(workers[:count], optimizers, strict=False)):
                own = rows[index::count]
                loss = loss_on(worker, own)
                loss.backward()
                line["loss"] += loss.item() * trained_tokens(own) / trained_tokens(rows)
                line["grad_norm"] += math.sqrt(sum(p.grad.double().square().sum() for p in worker.parameters())) / count
                torch.nn.utils.clip_grad_norm_(worker.parameters(), 1.0)
                for state in optimizer.state.values():
                    state["step"].fill_(step - 1)
                optimizer.step()
                optimizer.zero_grad()
            metrics += [line] if commits else []
        if not commits:
            continue
        with torch.no_grad():
            for shared, *own in zip(model.parameters(), *(w.parameters() for w in workers[:count]), strict=True):
                mean = torch.stack(own).mean(0)
                if method == "local_sgd":
                    shared.copy_(mean)
                else:
                    shared.grad = shared - mean
        if method == "diloco":
            outer.step()
    return Run(metrics, {name: weight.detach() for name, weight in model.named_parameters()})


def assert_equals_pytorch(cluster, replica, method, intervals):
    run = Run(replica.metrics(), read_tensors(replica.output / "model"))
    assert_equal_runs(run, train_in_pytorch(load_model(cluster.model), method, intervals), read_tensors(cluster.model))


@pytest.mark.parametrize("method", ["local_sgd", "diloco"])
def test_two_sharded_replicas_equal_the_loop(cluster, method):
    cluster.set(*SETTINGS, *(DILOCO if method == "diloco" else ["optimizer.sync=local_sgd"]))
    offload = "disk" if method == "diloco" else "none"
    cluster.start_lighthouse("--start_replicas", 2)
    layout = ["parallel.sharding=optim_grads_params", f"parallel.offload={offload}"]
    # The shares decide the result, and so stay even whatever the ranks.
    a = cluster.replica("a", "--nproc", 2, *layout).start()
    b = cluster.replica("b", "--nproc", 3 if method == "diloco" else 2, *layout).start()
    cluster.assert_agree(a, b)
    assert_equals_pytorch(cluster, a, method, [([1, 2, 3], 2, True), ([4, 5, 6], 2, True), ([7], 2, True)])


def test_an_interval_that_loses_a_replica_is_done_again_and_the_momentum_heals(cluster):
    cluster.set(*SETTINGS, *DILOCO, "checkpoint.every=2")
    a, b = cluster.start("ab", faults={"a": ["hold:update:6"], "b": ["kill:vote:4"]})
    wait_until(lambda: not b.process.is_running())
    cluster.let_in(b, a)
    cluster.assert_agree(a, b)
    assert [line["samples"] for line in a.metrics()] == [BATCH] * STEPS
    assert [line["replicas"] for line in a.metrics()] == [2, 2, 2, 1, 1, 1, 2]
    assert [line["step"] for line in b.events("resume") + b.events("heal")] == [3, 6]


def test_a_lost_interval_leaves_only_the_moments_changed(cluster):
    cluster.set(*SETTINGS, *DILOCO)
    a, _ = cluster.start("ab", faults={"b": ["kill:vote:4"]})
    a.process.ends()
    intervals = [([1, 2, 3], 2, True), ([4, 5, 6], 2, False), ([4, 5, 6], 1, True), ([7], 1, True)]
    assert_equals_pytorch(cluster, a, "diloco", intervals)
