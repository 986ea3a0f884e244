"""LoRA over a base in NF4, against bitsandbytes."""

import json
import sys
from functools import cache

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from families import OneByOne, load_eager, make_family
from footprint import measured
from harness import ROOT, shardtune
from letters import make_letters_model
from methods import moved_adapter, train_sharded_and_resume
from noise import draw_as_shardtune
from peft import PeftModel
from reference import (
    assert_equal_runs,
    evaluate,
    loss_on,
    random_rows,
    read_lines,
    read_tensors,
    train,
    train_reference,
    write_lines,
)
from shapes import config_like
from transformers import AutoTokenizer

sys.path.append(str(ROOT / "bench"))
from random_weights import linear_shapes, write_base

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NF4 = "lora.quantize=nf4"
STEPS = ["train.steps=6", "train.batch=4"]
ROWS = random_rows(24)
# The family, its stored type and PEFT's settings. No matrix ends on a whole block.
CASES = {
    "lora": ("llama", torch.bfloat16, {}),
    "dora": ("phi3", torch.float32, {"use_dora": True, "lora_dropout": 0.2}),
    "saved": ("qwen3", torch.float16, {"target_modules": ["q_proj", "up_proj"], "modules_to_save": ["k_proj"]}),
}


def in_nf4(base, but=()):
    """The model whose layers' matrices are what bitsandbytes decodes them to."""
    model = load_eager(base)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight") and name.split(".")[-2] not in but:
            # As one row of whole blocks: its AVX-512 decoder goes wrong where a block spans two rows.
            row = torch.nn.functional.pad(weight.data.flatten(), (0, -weight.numel() % 64))
            decoded = dequantize_4bit(*quantize_4bit(row, blocksize=64, quant_type="nf4"))
            weight.data = decoded.flatten()[: weight.numel()].view_as(weight)
    return model


def loss_of(model):
    return loss_on(OneByOne(model.eval()), ROWS).item()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module")
def case(tmp_path_factory, data):
    """Gives the base, the adapter to start from, the overrides, and the run on one rank."""

    @cache
    def build(name):
        family, dtype, peft = CASES[name]
        folder = tmp_path_factory.mktemp(name)
        base = make_family(folder / "base", family, dtype)
        adapter = moved_adapter(folder / "start", load_eager(base), **peft)
        settings = [*STEPS, NF4, f"lora.init={adapter}", f"data.validation={data}"]
        return base, adapter, settings, train(base, data, folder / "run", *settings)

    return build


@pytest.mark.parametrize("name", CASES)
def test_qlora_equals_peft_on_the_weights_of_bitsandbytes(case, data, tmp_path, name):
    base, adapter, settings, run = case(name)
    whole = CASES[name][2].get("modules_to_save", [])
    peer = PeftModel.from_pretrained(in_nf4(base, whole), adapter, is_trainable=True)
    reference = train_reference(OneByOne(peer, draw_as_shardtune(peer, 4)), ROWS, 6, 4)
    start = read_tensors(adapter)
    assert_equal_runs(run, reference, start)
    assert_equal_runs(train(base, data, tmp_path, *settings, "train.kernels=portable"), reference, start)
    want = pytest.approx(loss_of(PeftModel.from_pretrained(in_nf4(base, whole), run.folder)), rel=1e-5)
    assert evaluate(run.folder.parent, data, NF4)["loss"] == want


@pytest.mark.parametrize("name", CASES)
def test_the_adapter_is_used_and_merged_on_the_original_weights(case, data, tmp_path, name):
    base, _, _, run = case(name)
    want = pytest.approx(loss_of(PeftModel.from_pretrained(load_eager(base), run.folder)), rel=1e-5)
    assert read_lines(run.folder.parent / "eval.jsonl")[-1]["loss"] == want
    assert evaluate(run.folder.parent, data, NF4)["loss"] != want
    assert evaluate(run.folder.parent, data)["loss"] == want
    for source in (run.folder.parent, run.folder.parent / "checkpoints/step-6"):
        shardtune("export", source, tmp_path / source.name, "--dtype", "fp32")
        assert loss_of(load_eager(tmp_path / source.name)) == want


@pytest.mark.parametrize("name", CASES)
def test_two_sharded_ranks_with_disk_offload_and_a_resume_equal_one_rank(case, data, tmp_path, name):
    base, adapter, settings, alone = case(name)
    assert_equal_runs(train_sharded_and_resume(base, data, tmp_path, *settings), alone, read_tensors(adapter))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (3, ["parallel.reshard_after_forward=false", "parallel.keep_whole=k_proj"]),
        (2, ["parallel.offload=cpu"]),
        (2, ["parallel.sharding=optim", "parallel.overlap=false"]),
        (1, ["parallel.offload=disk"]),
    ],
)
def test_other_layouts(case, data, tmp_path, ranks, layout):
    base, adapter, settings, alone = case("lora")
    assert_equal_runs(train(base, data, tmp_path, *settings, *layout, ranks=ranks), alone, read_tensors(adapter))


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_other_arithmetic(case, data, tmp_path, precision):
    base, _, settings, exact = case("dora")
    run = train(base, data, tmp_path, *settings, f"train.precision={precision}")
    assert [line["loss"] for line in run.metrics] == pytest.approx([line["loss"] for line in exact.metrics], 2e-2)


def test_the_command_that_a_run_suggests_generates_as_it_was_trained(chat_model, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"text": "Once upon a time there was a run."}])
    run = train(chat_model, data, tmp_path / "run", "lora.rank=4", "lora.dora=true", NF4, "train.steps=2")
    assert f"generate {run.folder} {NF4} --raw" in run.stderr
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    ids = tokenizer("Once upon a time", return_tensors="pt").input_ids
    texts = set()
    for base, settings in ((in_nf4(chat_model), [NF4]), (load_eager(chat_model), [])):
        want = PeftModel.from_pretrained(base, run.folder).generate(ids, max_new_tokens=12, do_sample=False)
        got = shardtune("generate", run.folder, *settings, "--raw", "--prompt", "Once upon a time", "--max-tokens", 12)
        assert got.stdout == tokenizer.decode(want[0, ids.shape[1] :]) + "\n"
        texts.add(got.stdout)
    assert len(texts) == 2


def test_generating_straight_from_the_codes_equals_peft(tmp_path):
    """Its rows are whole groups of 64."""
    base = make_letters_model(tmp_path / "base", hidden_size=64, intermediate_size=128, num_attention_heads=4)
    adapter = moved_adapter(tmp_path / "adapter", load_eager(base), use_dora=True)
    tokenizer = AutoTokenizer.from_pretrained(base)
    ids = tokenizer("Once upon a time", return_tensors="pt").input_ids
    want = PeftModel.from_pretrained(in_nf4(base), adapter).generate(ids, max_new_tokens=20, do_sample=False)
    got = shardtune("generate", adapter, NF4, "--raw", "--prompt", "Once upon a time", "--max-tokens", 20)
    assert got.stdout == tokenizer.decode(want[0, ids.shape[1] :], skip_special_tokens=True) + "\n"


def test_a_quantised_weight_takes_under_six_tenths_of_a_byte(tmp_path):
    """By what more layers add to a run's peak memory, which loading would raise if it held them in another form."""
    config = config_like("SmolLM2-360M") | {"vocab_size": 512}
    data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": [1, 2, 3, 4]}])
    settings = [f"data.train={data}", NF4, "lora.rank=1", "lora.targets=layers.0.mlp.up_proj"]
    settings += ["train.precision=fp32", "train.recompute=true"]

    def sizes(layers):
        shape = config | {"num_hidden_layers": layers}
        base = write_base(tmp_path / f"base-{layers}", shape)
        arguments = [f"model={base}", f"output={tmp_path / f'run-{layers}'}", *settings]
        planned = json.loads(shardtune("plan", *arguments, "--json").stdout)["peak_host_bytes"]
        peak = measured("train", *arguments)[1] * 2**20
        (base / "model.safetensors").unlink()
        return sum(rows * cols for rows, cols in linear_shapes(shape).values()), peak, planned

    weights, peak, planned = (more - less for less, more in zip(sizes(2), sizes(32), strict=True))
    assert 0.5 < peak / weights < 0.6
    assert planned == pytest.approx(peak, rel=0.1)
