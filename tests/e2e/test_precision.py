"""The choice of `train.precision`, and training in 8 bits."""

import json
from pathlib import Path

import pytest
import torch
from harness import shared
from reference import (
    assert_equal_runs,
    evaluate,
    instruction_sets,
    load_model,
    make_adapter,
    make_model,
    random_rows,
    read_tensors,
    train,
    train_reference,
    write_lines,
)

INT8 = "train.precision=int8"
SIZES = {"hidden_size": 128, "intermediate_size": 200, "num_attention_heads": 4, "vocab_size": 1500}


def assert_weights_are_multiplied_in_8_bits(folder):
    names = {kernel["name"] for kernel in json.loads((folder / "profile.json").read_text())["ranks"][0]["kernels"]}
    assert {"int8 product, forward", "int8 product, backward"} <= names
    assert not {"product, forward", "product, backward"} & names


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    """Gives a function that trains in 8 bits, PEFT's run in fp32, and the starting weights."""
    folder = tmp_path_factory.mktemp("int8")
    base = make_model(folder / "base", torch.bfloat16, initializer_range=0.08, **SIZES)
    adapter = make_adapter(folder / "adapter", base)
    rows = random_rows(22, SIZES["vocab_size"])
    data = write_lines(folder / "rows.jsonl", rows)

    def in_int8(output, *overrides, **options):
        settings = ["train.steps=10", "train.batch=5", f"lora.init={adapter}", INT8]
        return train(base, data, output, *settings, *overrides, **options)

    return in_int8, train_reference(load_model(base, adapter), rows, 10, 5), read_tensors(adapter)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, []),
        (1, ["train.kernels=portable"]),
        (1, ["train.recompute=true", "train.micro_batch_tokens=60"]),
        (3, ["parallel.offload=disk"]),
    ],
)
def test_int8_stays_within_the_bounds_of_bf16(lora, tmp_path, ranks, settings):
    in_int8, reference, start = lora
    run = in_int8(tmp_path, *settings, ranks=ranks)
    assert_equal_runs(run, reference, start, metric_bound=2e-2, weight_bound=0.15)
    assert run.metrics[0]["loss"] != pytest.approx(reference.metrics[0]["loss"], rel=1e-6)
    assert "int8 matmuls" in run.stderr


def test_int8_on_every_instruction_set_that_the_cpu_has(lora, tiny, tmp_path):
    in_int8, reference, start = lora
    for target in instruction_sets(tiny):
        run = in_int8(tmp_path / target, env={"SHARDTUNE_VECTORS": target})
        assert_equal_runs(run, reference, start, metric_bound=2e-2, weight_bound=0.15)


def test_every_frozen_product_runs_in_8_bits(lora, tmp_path):
    lora[0](tmp_path, "--profile")
    assert_weights_are_multiplied_in_8_bits(tmp_path)


def test_a_resumed_int8_run_gives_the_same_bits(lora, tmp_path):
    settings = ["optimizer.schedule=constant", "train.micro_batch_tokens=256"]
    whole = lora[0](tmp_path / "whole", *settings)
    lora[0](tmp_path / "parts", *settings, "train.steps=4")
    resumed = lora[0](tmp_path / "parts", *settings, "train.precision=auto")
    assert all(torch.equal(weight, resumed.weights[name]) for name, weight in whole.weights.items())


@pytest.mark.parametrize(("ranks", "settings"), [(1, []), (2, ["train.recompute=true"])])
def test_all_weights_train_in_int8_within_the_same_bounds(tmp_path, ranks, settings):
    base = make_model(tmp_path / "base", initializer_range=0.08, **SIZES)
    rows = random_rows(22, SIZES["vocab_size"])
    data = write_lines(tmp_path / "rows.jsonl", rows)
    run = train(
        base, data, tmp_path / "run", "train.steps=10", "train.batch=5", INT8, "--profile", *settings, ranks=ranks
    )
    reference = train_reference(load_model(base), rows, 10, 5)
    assert_equal_runs(run, reference, read_tensors(base), metric_bound=2e-2, weight_bound=0.15)
    assert_weights_are_multiplied_in_8_bits(tmp_path / "run")


def test_auto_takes_bf16_where_the_cpu_has_it_and_never_int8(tiny, token_file, tmp_path):
    run = train(tiny, token_file, tmp_path, "train.steps=1", "lora.rank=4", "train.precision=auto")
    expected = "bf16" if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else "fp32"
    assert f"{expected} matmuls" in run.stderr


def test_int8_copes_with_the_outlier_channels_of_the_real_smollm2(smollm2, tmp_path):
    data = tmp_path / "rows.jsonl"
    data.write_text("".join(shared("data/datasets/gsm8k-train.jsonl").read_text().splitlines(keepends=True)[:2]))
    settings = ["train.steps=1", "lora.rank=16", "optimizer.eps=1"]  # With this eps, the update is the gradient.
    exact = train(smollm2, data, tmp_path / "fp32", *settings)
    rounded = train(smollm2, data, tmp_path / "int8", *settings, INT8)
    assert rounded.metrics[0]["loss"] == pytest.approx(exact.metrics[0]["loss"], rel=0.02)
    updates = [
        torch.cat([w.flatten() for name, w in run.weights.items() if "lora_B" in name]) for run in (exact, rounded)
    ]
    assert torch.cosine_similarity(*updates, dim=0) > 0.9
    assert evaluate(smollm2, data, INT8)["loss"] == pytest.approx(rounded.metrics[0]["loss"], rel=1e-3)
