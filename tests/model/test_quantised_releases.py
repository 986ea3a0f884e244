"""Models that are published in FP8 and MXFP4, against what transformers decodes them to."""

import json

import pytest
from families import OneByOne, as_loaded, load_eager, loaded_weights, make_family_adapter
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
from releases import RELEASES, make_release
from safetensors.torch import load_file
from vocabularies import VOCABULARY, byte_level_tokenizer

EPS = 1e-6
STEPS = ["train.steps=3", "train.batch=4", f"optimizer.eps={EPS}"]
ROWS = random_rows(12, longest=40)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("rows") / "rows.jsonl", ROWS)


@pytest.fixture(scope="module", params=RELEASES)
def release(request, tmp_path_factory):
    return make_release(tmp_path_factory.mktemp("release"), request.param)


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


@pytest.mark.parametrize("kind", ["fp8 experts", "mxfp4"])
def test_generating_decodes_the_experts_that_are_chosen(tmp_path, kind):
    coded, plain = make_release(tmp_path, kind, tokenizer=byte_level_tokenizer(), vocab_size=VOCABULARY)

    def text_of(model, *settings):
        return shardtune("generate", model, *settings, "--raw", "--prompt", "Once", "--max-tokens", 12).stdout

    assert text_of(coded) == text_of(coded, "parallel.offload=disk") == text_of(plain)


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
