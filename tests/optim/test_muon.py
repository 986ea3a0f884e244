"""Muon against torch.optim.Muon, as it is and with its iteration in fp64, and against itself in other layouts."""

import json
import math
from functools import cache
from unittest import mock

import pytest
import torch
import yaml
from families import OneByOne, as_loaded, load_eager, loaded_weights, make_family, make_family_adapter
from harness import shardtune
from letters import stopped_after
from methods import moved_adapter, train_sharded_and_resume
from reference import (
    Run,
    assert_equal_runs,
    distance,
    load_model,
    make_model,
    random_rows,
    read_tensors,
    train,
    train_reference,
    write_lines,
)
from shapes import shaped_like

MUON = ["optimizer.name=muon", "train.steps=6", "train.batch=4"]
ROWS = random_rows(24)
SECOND_RATE = 4e-3


class Muon(torch.optim.AdamW):
    """torch.optim.Muon for the layers' matrices, with each expert's apart, and AdamW for the rest."""

    def __init__(self, model, in_fp64=True, second=(), lr=1e-3, weight_decay=0, eps=1e-8, **muon):
        self.in_fp64, self.matrices, self.views = in_fp64, [], []
        others, matrices = ([{"params": []}, {"params": [], "lr": SECOND_RATE}] for _ in range(2))
        for name, weight in model.named_parameters():
            group = any(part in name for part in second)
            is_matrix = ".layers." in name and weight.ndim > 1 and "conv" not in name and "bias" not in name
            if weight.requires_grad and is_matrix:
                self.matrices.append(weight)
                self.views.append(list(weight.detach().view(-1, *weight.shape[-2:])))
                matrices[group]["params"] += self.views[-1]
            elif weight.requires_grad:
                others[group]["params"].append(weight)
        super().__init__(others, lr=lr, weight_decay=weight_decay, eps=eps)
        self.muon = torch.optim.Muon(matrices, lr, weight_decay, **({"adjust_lr_fn": "match_rms_adamw"} | muon))

    def step(self):
        for own, scheduled in zip(self.muon.param_groups, self.param_groups, strict=True):
            own["lr"] = scheduled["lr"]
        for weight, views in zip(self.matrices, self.views, strict=True):
            for view, grad in zip(views, weight.grad.reshape(-1, *weight.shape[-2:]), strict=True):
                view.grad = grad
            weight.grad = None
        with mock.patch.object(
            torch.Tensor, "bfloat16", torch.Tensor.double if self.in_fp64 else torch.Tensor.bfloat16
        ):
            self.muon.step()
        super().step()


def train_in_pytorch(model, steps=6, clip=1.0, **settings):
    return train_reference(model, ROWS, steps, 4, clip=clip, optimizer=Muon(model, **settings))


# The recipe's keys, and the same for PyTorch.
CASES = {
    "default": ([], {}),
    "original": (
        ["adjust_lr=original", "momentum=0.8", "nesterov=false", "weight_decay=0.5"],
        {"adjust_lr_fn": "original", "momentum": 0.8, "nesterov": False, "weight_decay": 0.5},
    ),
    "second-rate": (
        ["adjust_lr=spectral_unclamped", "momentum=0", f"second_lr={SECOND_RATE}", "second_lr_for=[lm_head,k_proj]"],
        {"adjust_lr_fn": "spectral_unclamped", "momentum": 0, "second": ["lm_head", "k_proj"]},
    ),
    "lora": (["weight_decay=0.1"], {"weight_decay": 0.1}),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def case(tmp_path_factory, tiny, data):
    """Gives a case's adapter if it has one, its overrides, and its run on one rank."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        adapter = moved_adapter(folder / "start", load_model(tiny)) if name == "lora" else None
        settings = [*MUON, f"lora.init={adapter or 'none'}", *(f"optimizer.{key}" for key in CASES[name][0])]
        return adapter, settings, train(tiny, data, folder / "run", *settings)

    return build


@pytest.mark.parametrize("name", CASES)
def test_it_equals_pytorchs_in_fp64(case, tiny, name):
    adapter, _, run = case(name)
    assert_equal_runs(run, train_in_pytorch(load_model(tiny, adapter), **CASES[name][1]), read_tensors(adapter or tiny))
    assert "warning" not in run.stderr


@pytest.mark.parametrize("name", ["default", "lora"])
def test_six_steps_are_close_to_pytorchs_in_bf16(case, tiny, name):
    adapter, _, run = case(name)
    theirs = train_in_pytorch(load_model(tiny, adapter), in_fp64=False, **CASES[name][1])
    assert_equal_runs(run, theirs, read_tensors(adapter or tiny), metric_bound=2e-4, weight_bound=0.02)


def test_an_update_is_within_the_manuals_bound_of_pytorchs_in_bf16(data, tmp_path):
    """The step has fewer tokens than the matrices have rows, which is where rounding is magnified most."""
    base = make_model(tmp_path / "base", hidden_size=384, intermediate_size=500, initializer_range=0.05)
    ours = train(base, data, tmp_path / "run", *MUON, "train.steps=1").weights
    model, start = load_model(base), read_tensors(base)
    theirs = train_in_pytorch(model, steps=1, in_fp64=False).weights
    for name in (name for name in ours if "_proj" in name):
        bound = 2.2 * 1e-3 * 0.2 * math.sqrt(max(ours[name].shape))
        assert (ours[name] - theirs[name]).norm() < bound < (ours[name] - start[name]).norm() / 2, name


def test_a_gradient_under_the_least_norm_is_not_scaled_up_to_a_whole_step(tiny, data, tmp_path):
    run = train(tiny, data, tmp_path, *MUON, "train.clip=1e-8", "train.freeze=[embed_tokens,lm_head]")
    model = load_model(tiny)
    for name, weight in model.named_parameters():
        weight.requires_grad_("embed_tokens" not in name and "lm_head" not in name)
    want = train_in_pytorch(model, clip=1e-8)
    assert_equal_runs(Run(run.metrics, {name: run.weights[name] for name in want.weights}), want, read_tensors(tiny))


def test_each_expert_is_a_matrix_of_its_own(data, tmp_path):
    base = make_family(tmp_path / "base", "qwen3_next")
    run = train(base, data, tmp_path / "run", *MUON, "train.steps=3", "optimizer.eps=1e-6", ranks=2)
    want = train_in_pytorch(OneByOne(load_eager(base)), steps=3, eps=1e-6)
    assert_equal_runs(as_loaded(run), want, loaded_weights(base))


def test_so_is_each_experts_factor(data, tmp_path):
    """A matrix's update has no singular value above 1.21, and a generic one's largest is above 0.68."""
    base = make_family(tmp_path / "base", "qwen3_moe", num_experts=3, num_experts_per_tok=3)
    start = make_family_adapter(tmp_path / "start", base, r=2)
    settings = [f"lora.init={start}", "train.steps=1", "optimizer.adjust_lr=original", "optimizer.lr=0.1"]
    run = train(base, data, tmp_path / "run", *MUON, *settings)
    stacks = {name: weight for name, weight in read_tensors(start).items() if "experts" in name and "lora_A" in name}
    assert stacks
    for name, weight in stacks.items():
        values = torch.linalg.svdvals((run.weights[name] - weight).view(3, -1, weight.shape[-1]) / 0.1)
        assert 0.68 < values.min() <= values.max() < 1.21, name


@pytest.mark.parametrize("name", ["default", "second-rate", "lora"])
def test_two_sharded_ranks_with_disk_offload_and_a_resume_equal_one_rank(case, tiny, data, tmp_path, name):
    adapter, settings, alone = case(name)
    assert_equal_runs(train_sharded_and_resume(tiny, data, tmp_path, *settings), alone, read_tensors(adapter or tiny))


def test_a_checkpoint_has_only_the_state_that_is_needed_and_resumes_on_other_ranks(case, tiny, data, tmp_path):
    train(tiny, data, tmp_path / "first", *MUON, "checkpoint.every=3", ranks=2)
    saved = {tuple(name.split("/")[:2]) for name in read_tensors(tmp_path / "first/checkpoints/step-3")}
    for tensor in read_tensors(tiny):
        state = {"momentum_buffer"} if "_proj" in tensor else {"exp_avg", "exp_avg_sq"}
        assert {vector for name, vector in saved if name == tensor} == {"weight", *state}
    written = yaml.safe_load((tmp_path / "first/recipe.yaml").read_text())["optimizer"]
    assert (written["momentum"], written["nesterov"]) == (0.95, True)

    again = stopped_after(3, tmp_path / "first", tmp_path / "again")
    resumed = train(tiny, data, again, *MUON, "parallel.sharding=optim", "parallel.offload=cpu", ranks=3)
    assert "step-3" in resumed.stderr
    assert_equal_runs(resumed, case("default")[2], read_tensors(tiny))


def test_in_bf16_it_is_as_close_to_fp32_as_adamw_is(case, tiny, data, tmp_path):
    def error(wide, folder, *settings):
        narrow = train(tiny, data, folder, *MUON, "train.precision=bf16", *settings)
        return distance(wide.weights, narrow.weights) / distance(wide.weights, read_tensors(tiny))

    adamw = train(tiny, data, tmp_path / "wide", *MUON, "optimizer.name=adamw")
    assert (
        0
        < error(case("default")[2], tmp_path / "muon")
        < 1.5 * error(adamw, tmp_path / "adamw", "optimizer.name=adamw")
    )


@pytest.mark.parametrize(
    ("momentum", "sync"),
    [(0, "optimizer.sync=local_sgd"), (0.95, "optimizer.sync=diloco optimizer.outer_lr=1 optimizer.outer_momentum=0")],
    ids=["local_sgd", "diloco"],
)
def test_syncing_one_replica_leaves_the_plain_run(cluster, momentum, sync):
    """The weights of the last sync lie beside the momentum, or in its place."""
    cluster.set("optimizer.name=muon", f"optimizer.momentum={momentum}")
    (a,) = cluster.start("a", "--nproc", 2, *sync.split(), "optimizer.sync_every=4")
    a.process.ends()
    want = train(cluster.model, cluster.data, cluster.folder / "alone", *cluster.settings)
    assert_equal_runs(Run(a.metrics(), read_tensors(a.output / "model")), want, read_tensors(cluster.model))


def test_the_plan_has_room_for_one_matrix_whatever_the_ranks():
    def planned(optimizer, ranks):
        settings = ["train.precision=fp32", "parallel.offload=disk", "parallel.sharding=optim_grads_params"]
        settings += ["train.micro_batch_tokens=512", "train.recompute=true", f"optimizer.name={optimizer}"]
        arguments = [f"model={shaped_like('Qwen3-0.6B')}", *settings, "--nproc", ranks, "--json"]
        return json.loads(shardtune("plan", *arguments).stdout)["host_bytes"]

    for ranks in (1, 8):
        muon, adamw = planned("muon", ranks), planned("adamw", ranks)
        assert muon["workspace"] - adamw["workspace"] == 4 * (2 * 3072 * 1024 + 2 * 1024 * 1024)
        assert muon["transfers"] - adamw["transfers"] <= 9 << 20
