"""Mixtures of experts: their groups in every layout, their stored forms, their adapters and their balancing loss."""

import json
from types import SimpleNamespace

import pytest
import torch
from families import OneByOne, as_loaded, load_eager, loaded_weights, make_family, make_family_adapter
from harness import shardtune
from peft import PeftModel
from reference import (
    assert_equal_runs,
    evaluate,
    loss_on,
    random_rows,
    read_tensors,
    train,
    train_reference,
    write_lines,
)
from replicas import Job
from safetensors.torch import save_file
from transformers.models.qwen3_moe.modeling_qwen3_moe import load_balancing_loss_func
from vocabularies import VOCABULARY, byte_level_tokenizer

EPS = 1e-6
STEPS = ["train.steps=3", "train.batch=4", f"optimizer.eps={EPS}"]
# Some end in tokens that are not trained, which only the balancing loss needs.
ROWS = random_rows(12, longest=50)
TRAILING = [
    row | {"labels": row["labels"][:-2] + [-100] * 2} if row["labels"][-3:][0] >= 0 and len(row["labels"]) > 3 else row
    for row in ROWS
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_family(tmp_path_factory.mktemp("base"), "qwen3_moe")


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its 23 experts are more than twice what a group holds, and no group ends on a block."""
    sizes = {"num_experts": 23, "num_experts_per_tok": 3, "moe_intermediate_size": 901, "initializer_range": 0.1}
    return make_family(tmp_path_factory.mktemp("wide"), "qwen3_moe", num_hidden_layers=1, **sizes)


@pytest.fixture(scope="module")
def wide_reference(wide):
    return train_reference(OneByOne(load_eager(wide)), ROWS, 3, 4, eps=EPS)


@torch.no_grad()
def loss_of(model):
    return loss_on(OneByOne(model), ROWS).item()


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, ["train.micro_batch_tokens=50"]),
        (
            2,
            [
                "parallel.sharding=optim",
                "train.recompute=true",
                "train.micro_batch_tokens=50",
                "train.micro_batches_per_pass=2",
            ],
        ),
        (3, ["parallel.offload=disk"]),
        (2, ["parallel.sharding=no_shard", "parallel.replicas=2", "parallel.offload=cpu"]),
    ],
)
def test_groups_of_experts_equal_transformers_in_any_layout(wide, wide_reference, data, tmp_path, ranks, layout):
    run = train(wide, data, tmp_path, *STEPS, *layout, ranks=ranks)
    assert_equal_runs(as_loaded(run), wide_reference, loaded_weights(wide))


@pytest.mark.parametrize("method", [["lora.rank=3"], ["optimizer.name=adamw_8bit"]], ids=" ".join)
def test_groups_resume_on_other_ranks(wide, data, tmp_path, method):
    settings = [*STEPS, *method, "optimizer.schedule=constant", "checkpoint.every=1", "checkpoint.keep=3"]
    whole = train(wide, data, tmp_path / "whole", *settings)
    train(wide, data, tmp_path / "parts", *settings, "train.steps=1", ranks=2)
    resumed = train(wide, data, tmp_path / "parts", *settings)
    for got, wanted in zip(resumed.metrics, whole.metrics, strict=True):
        assert got["loss"] == pytest.approx(wanted["loss"], rel=1e-4)


def test_an_adapter_on_groups_equals_peft_and_so_does_its_checkpoint(wide, data, tmp_path):
    adapter = make_family_adapter(tmp_path / "start", wide)
    peer = PeftModel.from_pretrained(load_eager(wide), adapter, is_trainable=True)
    reference = train_reference(OneByOne(peer), ROWS, 3, 4, eps=EPS)
    run = train(wide, data, tmp_path / "run", *STEPS, f"lora.init={adapter}", "parallel.offload=disk", ranks=2)
    assert_equal_runs(run, reference, read_tensors(adapter))
    (checkpoint,) = (tmp_path / "run" / "checkpoints").glob("step*")
    shardtune("merge", wide, checkpoint, tmp_path / "merged")
    assert loss_of(load_eager(tmp_path / "merged")) == pytest.approx(loss_of(peer), rel=1e-5)


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": "all-linear"},
        {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj"]},
        {"target_modules": ["q_proj"], "target_parameters": ["mlp.experts.down_proj"], "use_rslora": True},
    ],
    ids=str,
)
def test_pefts_other_adapters_go_on_training(base, data, tmp_path, targets):
    adapter = make_family_adapter(tmp_path / "start", base, **{"target_parameters": None} | targets)
    peer = PeftModel.from_pretrained(load_eager(base), adapter, is_trainable=True)
    reference = train_reference(OneByOne(peer), ROWS, 3, 4, eps=EPS)
    run = train(base, data, tmp_path / "run", *STEPS, f"lora.init={adapter}")
    assert_equal_runs(run, reference, read_tensors(adapter))
    assert loss_of(PeftModel.from_pretrained(load_eager(base), run.folder)) == pytest.approx(loss_of(peer), rel=1e-5)


@pytest.mark.parametrize(
    ("settings", "adapts_experts"),
    [
        ([], True),
        (["lora.dropout=0.2"], True),
        (["lora.targets=[q_proj,gate_proj,up_proj,down_proj]"], True),
        (["lora.dora=true"], False),
    ],
    ids=str,
)
def test_a_new_adapter_reaches_the_experts_but_no_router_and_loads_in_peft(
    base, data, tmp_path, settings, adapts_experts
):
    run = train(base, data, tmp_path, *STEPS, "lora.rank=4", "optimizer.lr=1e-2", *settings)
    assert any(".experts." in name for name in run.weights) == adapts_experts
    assert not any(".gate." in name for name in run.weights)
    assert all(tensor.any() for tensor in run.weights.values())
    tuned = loss_of(PeftModel.from_pretrained(load_eager(base), run.folder))
    assert evaluate(run.folder, data)["loss"] == pytest.approx(tuned, rel=1e-5)


def test_the_experts_dropout_has_the_gradient_of_its_loss(base, data, tmp_path):
    """A small step of SGD lowers the loss by the rate times the gradient's square, if the masks stay the same."""
    adapter = make_family_adapter(
        tmp_path / "start", base, target_modules=[], target_parameters=["gate_up_proj", "experts.down_proj"]
    )
    settings = ["train.steps=1", "train.batch=4", "optimizer.name=sgd", "train.clip=0", "lora.dropout=0.3"]
    first = train(base, data, tmp_path / "first", *settings, f"lora.init={adapter}", "optimizer.lr=3e-3")
    again = train(base, data, tmp_path / "again", *settings, f"lora.init={first.folder}").metrics[0]
    start = first.metrics[0]
    assert start["loss"] - again["loss"] == pytest.approx(3e-3 * start["grad_norm"] ** 2, rel=0.03)


@pytest.mark.parametrize(("method", "bound"), [("lora.quantize=nf4", 5e-2), ("train.precision=int8", 2e-2)])
def test_rounded_experts_stay_near_the_base(wide, wide_reference, data, tmp_path, method, bound):
    losses = [
        train(wide, data, tmp_path / str(ranks), *STEPS, "lora.rank=4", method, ranks=ranks).metrics[0]["loss"]
        for ranks in (1, 2)
    ]
    assert losses[0] != wide_reference.metrics[0]["loss"]
    assert losses[0] == pytest.approx(wide_reference.metrics[0]["loss"], rel=bound)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_all_experts_train_in_int8(wide, wide_reference, data, tmp_path):
    run = train(wide, data, tmp_path, *STEPS, "train.precision=int8")
    wanted = [line["loss"] for line in wide_reference.metrics]
    assert [line["loss"] for line in run.metrics] == pytest.approx(wanted, rel=2e-2)


@pytest.mark.parametrize(
    ("family", "turned"), [("qwen3_5_moe", False), ("qwen3_vl_moe", False), ("qwen3_vl_moe", True)]
)
def test_fused_experts_are_read_and_written_as_they_lie(data, tmp_path, family, turned):
    base = make_family(tmp_path / "base", family)
    model = load_eager(base)
    tensors = {name: t.mT if turned and "experts." in name else t for name, t in model.state_dict().items()}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, base / "model.safetensors")
    run = train(base, data, tmp_path / "run", *STEPS)
    assert_equal_runs(as_loaded(run), train_reference(OneByOne(model), ROWS, 3, 4, eps=EPS), loaded_weights(base))
    assert {name: t.shape for name, t in run.weights.items()} == {name: t.shape for name, t in tensors.items()}


class Balanced(OneByOne):
    """Adds transformers' balancing loss over all the tokens of the batch."""

    def __call__(self, input_ids, labels):
        first = self.batches * len(labels) % len(TRAILING)
        outputs = [
            self.model(torch.tensor([row["input_ids"]]), output_router_logits=True)
            for row in TRAILING[first:][: len(labels)]
        ]
        logits = tuple(torch.cat(layer) for layer in zip(*(output.router_logits for output in outputs), strict=True))
        balance = load_balancing_loss_func(logits, self.model.num_experts, self.model.num_experts_per_tok)
        return SimpleNamespace(loss=super().__call__(input_ids, labels).loss + 0.7 * balance)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, []),
        (
            3,
            [
                "train.micro_batch_tokens=50",
                "train.recompute=true",
                "parallel.average_in_collective=true",
                "train.kernels=portable",
            ],
        ),
    ],
)
def test_the_balancing_loss_is_that_of_the_whole_step(base, tmp_path, ranks, layout):
    assert TRAILING != ROWS
    reference = train_reference(Balanced(load_eager(base)), TRAILING, 3, 4, eps=EPS)
    rows = write_lines(tmp_path / "rows.jsonl", TRAILING)
    run = train(base, rows, tmp_path / "run", *STEPS, "objective.router_weight=0.7", *layout, ranks=ranks)
    assert_equal_runs(as_loaded(run), reference, loaded_weights(base))
    assert run.metrics[0]["router_loss"] > 2


def test_generating_from_disk_reads_the_experts_that_are_chosen(tmp_path):
    sizes = {"num_experts": 23, "num_experts_per_tok": 3, "moe_intermediate_size": 901, "num_hidden_layers": 1}
    base = make_family(tmp_path / "base", "qwen3_moe", tokenizer=byte_level_tokenizer(), vocab_size=VOCABULARY, **sizes)
    adapter = make_family_adapter(tmp_path / "adapter", base)

    def text_of(*settings):
        return shardtune("generate", adapter, *settings, "--raw", "--prompt", "Once", "--max-tokens", 12).stdout

    assert text_of("parallel.offload=disk") == text_of()


@pytest.mark.parametrize("entry", ["gate", "mlp.gate", "*.gate"])
def test_freezing_the_gate_freezes_only_the_routers(base, entry):
    def trained(*settings):
        return json.loads(shardtune("plan", f"model={base}", *settings, "--json").stdout)["trained_parameters"]

    routers = sum(tensor.numel() for name, tensor in read_tensors(base).items() if ".gate." in name)
    assert trained() - trained(f"train.freeze={entry}") == routers > 0


def test_replicas_balance_the_whole_step_when_one_is_lost(base, tmp_path):
    with Job(base, tmp_path) as job:
        job.set("objective.router_weight=0.7", f"optimizer.eps={EPS}")
        a, b, _ = job.start("abc", faults={"c": ["kill:reduce:3"]})
        job.assert_one_result(a, b)


def test_the_load_is_logged_and_the_balancing_loss_is_off_whatever_the_config_says(data, tmp_path):
    base = make_family(tmp_path / "base", "qwen3_moe", router_aux_loss_coef=0.9, mlp_only_layers=[1, 2])
    line = train(base, data, tmp_path / "run", *STEPS, ranks=2).metrics[0]
    model = load_eager(base)
    # The last token of a sample predicts nothing, and so is not computed.
    logits = torch.cat(
        [model(torch.tensor([row["input_ids"][:-1]]), output_router_logits=True).router_logits[0] for row in ROWS[:4]]
    )
    counts = logits.topk(2).indices.flatten().bincount(minlength=6).double()
    assert line["expert_load"] == pytest.approx((counts.max() / counts.mean()).item())
    assert line["idle_experts"] == 0
    assert "router_loss" not in line
    assert line["loss"] == pytest.approx(loss_on(OneByOne(model), ROWS[:4]).item(), rel=1e-5)


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", ["objective.router_weight=0.1"], "this one has none"),
        ("mixtral", ["lora.rank=4", "lora.dora=true", "lora.targets=[w2]"], "no DoRA"),
        ("mixtral", ["lora.rank=4", "lora.modules_to_save=[mlp]"], "no module that PEFT can copy"),
        ("qwen3_vl", ["train.from_scratch=true"], "without its parts for images"),
    ],
)
def test_what_cannot_be_done_is_refused(data, tmp_path, family, settings, words):
    arguments = [f"model={make_family(tmp_path / 'base', family)}", f"data.train={data}", f"output={tmp_path / 'run'}"]
    assert words in shardtune("train", *arguments, *settings, status=2).stderr
