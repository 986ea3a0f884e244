"""Models that are published in FP8 and MXFP4, against what transformers decodes them to."""

import json
import shutil

import pytest
import torch
from families import OneByOne, as_loaded, load_eager, loaded_weights, make_family, make_family_adapter
from harness import shardtune
from peft import PeftModel
from reference import (
    assert_equal_runs,
    edit_json,
    evaluate,
    loss_on,
    random_rows,
    read_tensors,
    train,
    train_reference,
    write_lines,
)
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

EPS = 1e-6
STEPS = ["train.steps=3", "train.batch=4", f"optimizer.eps={EPS}"]
ROWS = random_rows(12, longest=40)
WIDE = {
    "hidden_size": 256,
    "num_attention_heads": 4,
    "head_dim": 32,
    "intermediate_size": 128,
    "initializer_range": 0.05,
}


def in_fp8(tensors, block):
    """Returns what is published and what that decodes to. Without a block, a tensor has one scale."""
    published, decoded = dict(tensors), dict(tensors)
    for name, weight in tensors.items():
        if not name.endswith("_proj.weight") or "vision" in name:
            continue
        rows, cols = (min(pair) for pair in zip(block or weight.shape, weight.shape, strict=True))
        blocks = weight.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
        scales = blocks.abs().amax((1, 3)) / 448
        published[name] = (blocks / scales[:, None, :, None]).reshape_as(weight).to(torch.float8_e4m3fn)
        published[name + "_scale_inv"] = scales if block else scales.reshape(())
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
    "fp8 in small blocks": ("qwen3", WIDE, lambda t: in_fp8(t, [32, 32])),
    "mxfp4": ("gpt_oss", WIDE | {"hidden_size": 64, "intermediate_size": 96}, in_mxfp4),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    """The published model, and the same in floats."""
    family, sizes, quantise = RELEASES[request.param]
    folder = tmp_path_factory.mktemp("release")
    plain = make_family(folder / "plain", family, **sizes)
    published, decoded, settings = quantise(load_file(plain / "model.safetensors"))
    coded = shutil.copytree(plain, folder / "coded")
    save_file(published, coded / "model.safetensors")
    save_file(decoded, folder / "decoded.safetensors")
    (folder / "decoded.safetensors").replace(plain / "model.safetensors")
    edit_json(coded / "config.json", quantization_config=settings, dtype="bfloat16")
    return coded, plain


def weight_bytes(model, *settings):
    plan = shardtune("plan", f"model={model}", "lora.rank=1", "train.precision=fp32", *settings, "--json")
    return json.loads(plan.stdout)["host_bytes"]["weights"]


def test_an_adapter_trains_on_the_base_as_published(release, data, tmp_path, request):
    coded, plain = release
    adapter = make_family_adapter(tmp_path / "start", plain)
    peer = PeftModel.from_pretrained(load_eager(plain), adapter, is_trainable=True)
    reference = train_reference(OneByOne(peer), ROWS, 3, 4, eps=EPS)
    for ranks, offload in [(1, "none"), (3, "disk")]:
        run = train(
            coded, data, tmp_path / offload, *STEPS, f"lora.init={adapter}", f"parallel.offload={offload}", ranks=ranks
        )
        assert_equal_runs(run, reference, read_tensors(adapter))
        assert "warning" not in run.stderr
    assert evaluate(run.folder, data)["loss"] == pytest.approx(loss_on(OneByOne(peer), ROWS).item(), rel=1e-5)
    # Blocks that are narrower than 128 are decoded as they are loaded.
    assert (weight_bytes(coded) < 0.6 * weight_bytes(plain)) == ("small" not in request.node.name)


def test_full_tuning_decodes_it_and_says_so(release, data, tmp_path):
    coded, plain = release
    run = train(coded, data, tmp_path / "run", *STEPS, ranks=2)
    assert_equal_runs(
        as_loaded(run), train_reference(OneByOne(load_eager(plain)), ROWS, 3, 4, eps=EPS), loaded_weights(plain)
    )
    usual = train(coded, data, tmp_path / "usual", "train.steps=1", "train.save_dtype=auto").folder
    config = json.loads((usual / "config.json").read_text())
    assert "quantization_config" not in config
    assert config["dtype"] == "bfloat16"
    assert load_file(usual / "model.safetensors").keys() == read_tensors(plain).keys()


def test_qlora_on_it_is_that_of_the_decoded_model(release, data, tmp_path, request):
    coded, plain = release
    losses = [
        train(model, data, tmp_path / model.name, *STEPS, "lora.rank=2", "lora.quantize=nf4").metrics[-1]["loss"]
        for model in (coded, plain)
    ]
    # MXFP4 is smaller than NF4, and stays as it is.
    assert losses[0] == pytest.approx(losses[1], rel=5e-2 if "mxfp4" in request.node.name else 1e-6)
