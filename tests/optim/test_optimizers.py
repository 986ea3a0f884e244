"""Adam, SGD, 8-bit AdamW and the second learning rate, against torch.optim and torchao."""

import json
from functools import cache, partial

import pytest
import torch
from harness import shardtune
from letters import stopped_after
from methods import moved_adapter, train_sharded_and_resume
from reference import (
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
from torchao.optim import AdamW8bit

STEPS = ["train.steps=6", "train.batch=4"]
ROWS = random_rows(24)
# torchao codes the state only of tensors that fill whole blocks. Here k and v are too small for it, as the norms are.
IN_BLOCKS = {"vocab_size": 320, "hidden_size": 64, "intermediate_size": 100, "num_attention_heads": 4}

# The recipe's keys, the same optimizer in PyTorch, and the parts of names that have the second rate.
OPTIMIZERS = {
    "adam": (
        ["name=adam", "weight_decay=0.1", "betas=[0.8,0.95]"],
        partial(torch.optim.Adam, lr=1e-3, weight_decay=0.1, betas=(0.8, 0.95)),
        [],
    ),
    "sgd": (["name=sgd", "lr=0.1", "momentum=0"], partial(torch.optim.SGD, lr=0.1), []),
    "momentum": (
        ["name=sgd", "lr=0.1", "weight_decay=0.01"],
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
        [],
    ),
    "nesterov": (
        ["name=sgd", "lr=0.1", "momentum=0.7", "nesterov=true", "second_lr=4e-3", "second_lr_for=*.1.*_proj.weight"],
        partial(torch.optim.SGD, lr=0.1, momentum=0.7, nesterov=True),
        ["1.self_attn", "1.mlp"],
    ),
    "8-bit": (
        ["name=adamw_8bit", "weight_decay=0.1"],
        partial(AdamW8bit, lr=torch.tensor(1e-3, dtype=torch.float64), weight_decay=0.1),
        [],
    ),
    "second-rate": (
        ["weight_decay=0.1", "second_lr=4e-3", "second_lr_for=[embed_tokens,layers.0.mlp,k_proj]"],
        partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.1),
        ["embed_tokens", "layers.0.mlp", "k_proj"],
    ),
    "lora-plus": (
        ["second_lr=4e-3", "second_lr_for=lora_B"],
        partial(torch.optim.AdamW, lr=1e-3, weight_decay=0),
        ["lora_B"],
    ),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def case(tmp_path_factory, tiny, data):
    """Gives an optimizer's base, its adapter if it has one, its overrides, and its run on one rank."""

    @cache
    def build(name):
        folder = tmp_path_factory.mktemp(name)
        base = make_model(folder / "base", **IN_BLOCKS) if name == "8-bit" else tiny
        adapter = moved_adapter(folder / "start", load_model(base)) if name == "lora-plus" else None
        settings = [*STEPS, f"lora.init={adapter or 'none'}", *(f"optimizer.{key}" for key in OPTIMIZERS[name][0])]
        return base, adapter, settings, train(base, data, folder / "run", *settings)

    return build


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_equals_pytorchs(case, data, tmp_path, name):
    _, make, second = OPTIMIZERS[name]
    base, adapter, settings, run = case(name)
    model = load_model(base, adapter)
    groups = [{"params": []}, {"params": [], "lr": 4e-3}]
    for path, parameter in model.named_parameters():
        if parameter.requires_grad:
            groups[any(part in path for part in second)]["params"].append(parameter)
    with torch.compiler.set_stance("force_eager"):
        reference = train_reference(model, ROWS, 6, 4, optimizer=make(groups))
    start = read_tensors(adapter or base)
    assert_equal_runs(run, reference, start)
    assert "warning" not in run.stderr
    assert_equal_runs(train(base, data, tmp_path, *settings, "train.kernels=portable"), reference, start)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_two_sharded_ranks_with_disk_offload_and_a_resume_equal_one_rank(case, data, tmp_path, name):
    base, adapter, settings, alone = case(name)
    assert_equal_runs(train_sharded_and_resume(base, data, tmp_path, *settings), alone, read_tensors(adapter or base))


def test_8_bit_state_with_a_short_last_block_resumes_on_other_ranks(tiny, data, tmp_path):
    settings = [*STEPS, "optimizer.name=adamw_8bit", "checkpoint.every=3"]
    alone = train(tiny, data, tmp_path / "alone", *settings)
    again = stopped_after(3, tmp_path / "alone", tmp_path / "again")
    resumed = train(tiny, data, again, *settings, "parallel.sharding=optim", "parallel.offload=cpu", ranks=3)
    assert "step-3" in resumed.stderr
    assert_equal_runs(resumed, alone, read_tensors(tiny))
    # The bound that was just met tells the two kinds of state apart.
    wide = train(tiny, data, tmp_path / "wide", *STEPS)
    assert distance(wide.weights, alone.weights) > 3e-3 * distance(wide.weights, read_tensors(tiny))


@pytest.mark.parametrize(
    ("settings", "bytes_each"),
    [
        (["name=adam"], 8),
        (["name=adamw_8bit"], 2 + 8 / 256),
        (["name=sgd"], 4),
        (["name=sgd", "momentum=0"], 0),
        (["name=muon"], 4),
        (["name=muon", "momentum=0"], 0),
    ],
)
def test_the_size_of_the_state(settings, bytes_each):
    """In fp32 the weights are their own master copy, so the optimizer's memory is its state alone."""
    arguments = [f"model={shaped_like('Qwen3-0.6B')}", "train.precision=fp32", "parallel.offload=none"]
    arguments += ["train.freeze=embed_tokens", *(f"optimizer.{key}" for key in settings)]
    plan = json.loads(shardtune("plan", *arguments, "--json").stdout)
    assert plan["trained_parameters"] == 596_049_920 - 151_936 * 1024
    assert plan["host_bytes"]["optimizer"] / plan["trained_parameters"] == pytest.approx(bytes_each, abs=0.002)


@pytest.mark.parametrize(("pattern", "layers"), [("layers.1", [1]), ("0.mlp", [0]), ("[*.[13].*]", [1, 3])])
@pytest.mark.parametrize("key", ["train.freeze", "optimizer.second_lr_for"])
def test_a_number_in_a_name_counts_whole(data, tmp_path, key, pattern, layers):
    base = make_model(tmp_path / "base", num_hidden_layers=11)
    rate = ["optimizer.second_lr=0"] if key.startswith("optimizer") else []
    run = train(base, data, tmp_path / "run", "train.steps=1", f"{key}={pattern}", *rate)
    same = [name for name, weight in read_tensors(base).items() if torch.equal(weight, run.weights[name])]
    assert sorted({int(name.split(".")[2]) for name in same}) == layers
    assert len(same) == (3 if "mlp" in pattern else 9 * len(layers))


@pytest.mark.parametrize("names", ["lm_head", "[embed_tokens,lm_head]"])
def test_either_name_of_a_tied_pair_gives_it_the_second_rate(data, tmp_path, names):
    base = make_model(tmp_path / "base", tie_word_embeddings=True)
    run = train(base, data, tmp_path / "run", *STEPS, "optimizer.second_lr=0", f"optimizer.second_lr_for={names}")
    same = [name for name, weight in read_tensors(base).items() if torch.equal(weight, run.weights[name])]
    assert same == ["model.embed_tokens.weight"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (["optimizer.second_lr=1e-4"], "give both"),
        (["optimizer.second_lr_for=mlp"], "give both"),
        (["optimizer.second_lr=1e-4", "optimizer.second_lr_for=mlp", "optimizer.lr=0"], "use train.freeze"),
        (["optimizer.second_lr=1e-4", "optimizer.second_lr_for=lora_B"], '"lora_B" matches no trained tensor'),
        (["optimizer.second_lr=1e-4", "optimizer.second_lr_for=mlp", "train.freeze=mlp"], "no trained tensor"),
        (["optimizer.name=sgd", "optimizer.momentum=0", "optimizer.nesterov=true"], "needs momentum"),
        (["optimizer.name=lion"], "adamw, adam, adamw_8bit, sgd or muon"),
        (["optimizer.name=muon", "optimizer.adjust_lr=original"], "or give optimizer.lr"),
    ],
)
def test_settings_that_cannot_be_followed(tiny, data, tmp_path, settings, words):
    arguments = [f"model={tiny}", f"data.train={data}", f"output={tmp_path / 'run'}", *settings]
    assert words in shardtune("train", *arguments, status=2).stderr
    assert not any(tmp_path.iterdir())


def test_another_optimizers_keys_are_pointed_out(tiny):
    plan = partial(shardtune, "plan", f"model={tiny}", "optimizer.eps=1e-6", "optimizer.nesterov=true")
    assert "optimizer.nesterov has no effect without optimizer.name=sgd" in plan().stderr
    assert "optimizer.adjust_lr has no effect without" in plan("optimizer.adjust_lr=original").stderr
    assert "no effect" not in plan("optimizer.name=muon").stderr
    assert "optimizer.eps has no effect with optimizer.name=sgd" in plan("optimizer.name=sgd").stderr
