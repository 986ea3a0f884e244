"""Every family and method, and replicas, on the stand-in GPU. The CPU's runs are compared with PyTorch elsewhere."""

import pytest
from families import make_family, make_family_adapter
from harness import BIN
from reference import assert_equal_runs, make_adapter, random_rows, read_tensors, train, write_lines
from replay import replay

PROGRAM = "shardtune_on_stand_in"
STEPS = ["train.steps=3", "train.batch=4", "train.micro_batch_tokens=100"]


def assert_same_on_both(model, folder, *settings, start=None, ranks=1, kernel="aten::baddbmm.out"):
    data = write_lines(folder / "rows.jsonl", random_rows(12, longest=50))
    on_cpu = train(model, data, folder / "cpu", *STEPS, *settings)
    options = {"program": PROGRAM, "env": {"STAND_IN_TRACE": folder / "trace"}, "ranks": ranks}
    on_gpu = train(model, data, folder / "gpu", *STEPS, *settings, "device=cuda", **options)
    assert_equal_runs(on_gpu, on_cpu, read_tensors(start or model))
    assert kernel in replay(folder / "trace")


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gemma3_text", "phi3", "granite"])
def test_a_family(family, tmp_path):
    assert_same_on_both(make_family(tmp_path / "base", family), tmp_path, "train.recompute=true")


@pytest.mark.parametrize("family", ["qwen3_next", "lfm2_moe", "gpt_oss", "nemotron_h", "deepseek_v3", "gemma4_text"])
def test_experts_and_hybrids(family, tmp_path):
    settings = ["train.recompute=true", "optimizer.eps=1e-6", "parallel.offload=cpu"]
    assert_same_on_both(make_family(tmp_path / "base", family), tmp_path, *settings)


def assert_close_in_bf16(model, folder, *settings, start=None, capability=90):
    """Returns the names of the GPU's operators."""
    data = write_lines(folder / "rows.jsonl", random_rows(12, longest=50))
    settings = [*STEPS, "optimizer.eps=1e-6", *settings]
    on_cpu = train(model, data, folder / "cpu", *settings)
    options = {"program": PROGRAM, "env": {"STAND_IN_TRACE": folder / "trace", "STAND_IN_CAPABILITY": str(capability)}}
    on_gpu = train(model, data, folder / "gpu", *settings, "device=cuda", "train.precision=bf16", **options)
    assert_equal_runs(on_gpu, on_cpu, read_tensors(start or model), metric_bound=2e-2, weight_bound=0.15)
    return replay(folder / "trace")


@pytest.mark.parametrize(("method", "capability"), [("full", 100), ("lora", 90), ("full", 80)])
def test_bf16_experts_take_atens_grouped_matmul_where_it_has_a_kernel(tmp_path, method, capability):
    # Every expert is chosen, so that rounding cannot change a choice.
    sizes = {"hidden_size": 48, "head_dim": 8, "moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 4}
    base = start = make_family(tmp_path / "base", "qwen3_moe", **sizes)
    settings = ["objective.router_weight=0.1", "train.micro_batch_tokens=800"]
    if method == "lora":
        start = make_family_adapter(tmp_path / "start", base, r=8)
        settings += [f"lora.init={start}", "lora.dropout=0.1"]
    operators = assert_close_in_bf16(base, tmp_path, *settings, start=start, capability=capability)
    assert ("aten::_grouped_mm" in operators) == (capability != 80)


def test_bf16_capped_attention_under_lora_with_dropout(tmp_path):
    base = make_family(tmp_path / "base", "gemma2")
    start = make_family_adapter(tmp_path / "start", base, r=8)
    operators = assert_close_in_bf16(base, tmp_path, f"lora.init={start}", "lora.dropout=0.1", start=start)
    assert "aten::baddbmm.dtype_out" in operators
    assert "aten::_flash_attention_forward" not in operators


def test_muon_in_bf16(tiny, tmp_path):
    assert_close_in_bf16(tiny, tmp_path, "optimizer.name=muon")


def test_attention_dropout(tmp_path):
    assert_same_on_both(make_family(tmp_path / "base", "mistral", attention_dropout=0.2), tmp_path)


def test_a_block_on_autograd(tmp_path):
    base = make_family(tmp_path / "base", "gpt2")
    # The keys' bias has a gradient that is only rounding error, of which Adam makes a full step at the usual eps.
    assert_same_on_both(
        base, tmp_path, "parallel.offload=cpu", "optimizer.eps=1e-6", ranks=2, kernel="aten::gelu_backward.grad_input"
    )


@pytest.mark.parametrize(
    "settings",
    [
        ["optimizer.name=sgd", "optimizer.momentum=0.9", "optimizer.lr=0.1", "train.neftune=5"],
        ["optimizer.name=adam", "optimizer.weight_decay=0.1", "parallel.fuse_grad_accumulation=false"],
        ["optimizer.name=adamw_8bit", "train.steps=2"],
        ["optimizer.name=adamw_8bit", "train.steps=2", "parallel.offload=cpu"],
        ["optimizer.name=muon"],
    ],
    ids=" ".join,
)
def test_an_optimizer(tiny, tmp_path, settings):
    assert_same_on_both(tiny, tmp_path, *settings, ranks=2)


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_dora_with_dropout_over_a_quantised_base(tiny, tmp_path, offload):
    start = make_adapter(tmp_path / "start", tiny, use_dora=True)
    settings = [f"lora.init={start}", "lora.dropout=0.2", "lora.quantize=nf4", f"parallel.offload={offload}"]
    assert_same_on_both(tiny, tmp_path, *settings, start=start, ranks=2)


@pytest.mark.parametrize("offload", ["none", "cpu"])
def test_replicas_lose_one_and_heal_another(cluster, offload):
    cluster.program = BIN / PROGRAM
    layout = ["device=cuda", "--nproc", 2, f"parallel.offload={offload}"]
    faults = {"a": ["hold:update:2"], "c": ["hold:update:2", "kill:reduce:4"]}
    a, c = cluster.start("ac", *layout, "parallel.sharding=optim_grads", faults=faults)
    # One of its ranks gets each sum from the other.
    b = cluster.replica("b", *layout, "parallel.sharding=no_shard")
    cluster.let_in(b, a, c)
    cluster.assert_one_result(a, b)
    assert [line["step"] for line in b.events("heal")] == [2]
    assert [line["replica"] for line in a.events("loss")] == ["c"]
    assert "2 GPUs" in b.process.log.read_text()


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_the_layers_inputs_wait_off_the_device(tmp_path, place):
    base = make_family(tmp_path / "base", "qwen3", num_hidden_layers=4)
    assert_same_on_both(base, tmp_path, f"parallel.offload_activations={place}", "train.recomputed_layers=3")
