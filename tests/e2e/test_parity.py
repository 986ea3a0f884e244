"""Training equals transformers and PEFT, on any number of ranks."""

import json
from functools import cache

import pytest
import torch
from harness import shardtune, shared
from reference import (
    assert_equal_runs,
    instruction_sets,
    load_model,
    loss_on,
    make_adapter,
    make_model,
    random_rows,
    read_lines,
    read_tensors,
    train,
    train_reference,
    write_lines,
)
from transformers import AutoTokenizer

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
MODELS = {
    "untied": {},
    # Several vocabulary blocks and files, and sizes that let q, k and v share one product.
    "tied": {
        "tie_word_embeddings": True,
        "vocab_size": 17000,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "rope_parameters": LLAMA3_ROPE,
        "dtype": torch.bfloat16,
        "shard_size": "100KB",
    },
    "biased": {"attention_bias": True, "mlp_bias": True, "head_dim": 20, "dtype": torch.float16},
}
STEPS = ["train.steps=10", "train.batch=5", "optimizer.warmup_steps=2", "optimizer.weight_decay=0.1"]


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """Gives a model, its data, the overrides for a method, the reference run and the starting weights."""

    @cache
    def build(model, method):
        folder = tmp_path_factory.mktemp(f"{model}-{method}")
        base = make_model(folder / "base", **MODELS[model])
        # The last step of each epoch has two samples, so one of three ranks has none.
        rows = random_rows(22, MODELS[model].get("vocab_size", 301))
        adapter = make_adapter(folder / "adapter", base) if method == "lora" else None
        reference = train_reference(load_model(base, adapter), rows, 10, 5, warmup_steps=2, weight_decay=0.1)
        overrides = STEPS + ([f"lora.init={adapter}"] if adapter else [])
        return base, write_lines(folder / "rows.jsonl", rows), overrides, reference, read_tensors(adapter or base)

    return build


@pytest.mark.parametrize("ranks", [1, 2, 3])
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("model", MODELS)
def test_ten_steps_equal_the_reference(case, tmp_path, model, method, ranks):
    base, data, overrides, reference, start = case(model, method)
    assert_equal_runs(train(base, data, tmp_path, *overrides, ranks=ranks), reference, start)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, ["train.kernels=portable"]),
        (3, ["train.kernels=portable", "train.micro_batch_tokens=60"]),
        (1, ["train.micro_batch_tokens=1"]),
        (1, ["train.recompute=true"]),
        (2, ["train.recompute=true", "train.micro_batch_tokens=60"]),
    ],
)
def test_how_it_is_computed_does_not_change_the_result(case, tmp_path, method, ranks, settings):
    base, data, overrides, reference, start = case("tied", method)
    assert_equal_runs(train(base, data, tmp_path, *overrides, *settings, ranks=ranks), reference, start)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("model", MODELS)
def test_parity_on_every_instruction_set_that_the_cpu_has(case, tmp_path, model, method):
    base, data, overrides, reference, start = case(model, method)
    for target in instruction_sets(base):
        environment = {"SHARDTUNE_VECTORS": target}
        run = train(base, data, tmp_path / target, *overrides, env=environment)
        assert f"tuned kernels ({target})" in run.stderr
        assert_equal_runs(run, reference, start)
        if model == "tied":
            run = train(base, data, tmp_path / f"{target}-bf16", *overrides, "train.precision=bf16", env=environment)
            assert_equal_runs(run, reference, start, metric_bound=2e-2, weight_bound=0.15)


@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize(("ranks", "kernels"), [(1, "tuned"), (2, "tuned"), (1, "portable")])
def test_bf16_stays_within_its_bounds(case, tmp_path, method, ranks, kernels):
    base, data, overrides, reference, start = case("tied", method)
    run = train(base, data, tmp_path, *overrides, "train.precision=bf16", f"train.kernels={kernels}", ranks=ranks)
    assert_equal_runs(run, reference, start, metric_bound=2e-2, weight_bound=0.15)
    assert run.metrics[0]["loss"] != pytest.approx(reference.metrics[0]["loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("overrides", "settings"),
    [
        (["optimizer.schedule=linear", "optimizer.warmup_steps=3"], {"schedule": "linear", "warmup_steps": 3}),
        (["optimizer.schedule=constant", "train.clip=0"], {"schedule": "constant", "clip": 0}),
        (
            ["optimizer.betas=[0.5,0.8]", "optimizer.eps=1e-3", "train.clip=4"],
            {"betas": (0.5, 0.8), "eps": 1e-3, "clip": 4},
        ),
    ],
)
def test_optimizer_settings(tiny, token_file, tmp_path, overrides, settings):
    reference = train_reference(load_model(tiny), read_lines(token_file), 10, 5, **settings)
    run = train(tiny, token_file, tmp_path, "train.epochs=2", "train.batch=5", *overrides)
    assert_equal_runs(run, reference, read_tensors(tiny))


@pytest.mark.parametrize("method", ["full", "lora"])
def test_matmuls_that_are_large_enough_for_winograds_identity(tmp_path, method):
    sizes = {"hidden_size": 128, "intermediate_size": 320, "num_attention_heads": 4, "max_position_embeddings": 512}
    base = make_model(tmp_path / "base", **sizes)
    adapter = make_adapter(tmp_path / "adapter", base) if method == "lora" else None
    rows = random_rows(25, longest=300)
    data = write_lines(tmp_path / "rows.jsonl", rows)
    settings = [*STEPS, "train.micro_batch_tokens=2048", *([f"lora.init={adapter}"] if adapter else [])]
    reference = train_reference(load_model(base, adapter), rows, 10, 5, warmup_steps=2, weight_decay=0.1)
    run = train(base, data, tmp_path / "kept", *settings)
    assert_equal_runs(run, reference, read_tensors(adapter or base))
    recomputed = train(base, data, tmp_path / "again", *settings, "train.recompute=true").weights
    assert all(torch.equal(weight, recomputed[name]) for name, weight in run.weights.items())


def test_an_adapter_on_some_modules_of_the_top_layer(tiny, token_file, tmp_path):
    targets = ["q_proj", "v_proj", "down_proj"]
    adapter = make_adapter(tmp_path / "start", tiny, target_modules=targets, layers_to_transform=[1], use_rslora=True)
    rows = read_lines(token_file)
    peer = load_model(tiny, adapter)
    reference = train_reference(peer, rows, 10, 5)
    run = train(tiny, token_file, tmp_path / "run", "train.steps=10", "train.batch=5", f"lora.init={adapter}", ranks=2)
    assert_equal_runs(run, reference, read_tensors(adapter))
    assert loss_on(load_model(tiny, run.folder), rows).item() == pytest.approx(loss_on(peer, rows).item(), rel=1e-5)


def test_a_new_adapter_starts_as_in_peft_on_any_number_of_ranks(tiny, token_file, tmp_path):
    settings = ["lora.rank=8", "train.steps=1", "optimizer.lr=0"]
    one = train(tiny, token_file, tmp_path / "one", *settings).weights
    three = train(tiny, token_file, tmp_path / "three", *settings, ranks=3).weights
    other_seed = train(tiny, token_file, tmp_path / "seed", *settings, "seed=1").weights
    assert len(one) == 2 * 7 * 2
    for name, weight in one.items():
        assert torch.equal(weight, three[name])
        if "lora_B" in name:
            assert not weight.any()
            continue
        bound = weight.shape[1] ** -0.5
        assert 0.95 * bound < weight.abs().max() <= bound
        assert weight.std().item() == pytest.approx(bound / 3**0.5, rel=0.15)
        assert not torch.equal(weight, other_seed[name])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_repeated_run_gives_the_same_bits(tiny, token_file, tmp_path, ranks):
    first, second = (
        train(tiny, token_file, tmp_path / name, "train.steps=4", "data.shuffle=true", ranks=ranks) for name in "ab"
    )
    assert (first.folder / "model.safetensors").read_bytes() == (second.folder / "model.safetensors").read_bytes()


def test_the_real_smollm2_first_loss_on_gsm8k(smollm2, tmp_path):
    data = shared("data/datasets/gsm8k-train.jsonl")
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    rows = []
    for record in read_lines(data)[:4]:
        question = [{"role": "user", "content": record["question"]}]
        prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
        ids = tokenizer.apply_chat_template([*question, {"role": "assistant", "content": record["answer"]}])[
            "input_ids"
        ]
        rows.append({"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) : -1] + [-100]})
    shown = shardtune("data", f"model={smollm2}", f"data.train={data}", "--json").stdout.splitlines()
    assert [json.loads(line) for line in shown[:4]] == rows

    # Only the loss and the gradient are compared, so the reference needs no optimizer's state.
    model = load_model(smollm2)
    want = train_reference(model, rows, 1, 4, clip=0, optimizer=torch.optim.SGD(model.parameters(), lr=0)).metrics[0]
    settings = ["train.steps=1", "train.batch=4", "train.save_dtype=auto", "checkpoint.every=0"]
    got = train(smollm2, data, tmp_path, *settings, ranks=2).metrics[0]
    assert got["loss"] == pytest.approx(want["loss"], rel=1e-4)
    assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=1e-4)
