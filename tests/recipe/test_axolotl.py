"""Axolotl's configs: the fate of their keys, and the samples that their data sets give."""

import math

import pytest
import yaml
from chat_data import chat, reference_tokenizer, write_jsonl
from chat_templates import template_file
from harness import shardtune
from other_tools import convert, keys_in, refusal, samples_of_recipe
from reference import make_model, read_lines
from vocabularies import VOCABULARY, sentencepiece_tokenizer

CONFIG = """
base_model: some/model
model_type: LlamaForCausalLM
datasets:
  - {path: some/rows, type: alpaca}
dataset_prepared_path:
val_set_size: 0.25
output_dir: out
sequence_len: 300
sample_packing: true
adapter: lora
lora_r: 4
lora_alpha: 12
lora_target_linear: true
micro_batch_size: 2
gradient_accumulation_steps: 3
num_epochs: 2
optimizer: adamw_torch
learning_rate: 1e-3
warmup_ratio: 0.25
evals_per_epoch: 4
bf16: auto
gradient_checkpointing: true
flash_attention: true
wandb_project:
deepspeed:
special_tokens: {pad_token: <unk>}
"""
TASKS = [{"instruction": f"Add {i}.", "input": f"To {i}." * (i % 2), "output": f"It is {2 * i}."} for i in range(8)]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = make_model(
        tmp_path_factory.mktemp("llama"),
        tokenizer=sentencepiece_tokenizer(),
        vocab_size=VOCABULARY,
        initializer_range=0.02,
    )
    (model / "chat_template.jinja").write_text(template_file("own-headers").read_text())
    return model


@pytest.fixture
def config(tmp_path):
    def write(**changes):
        (tmp_path / "config.yml").write_text(yaml.safe_dump(yaml.safe_load(CONFIG) | changes))
        return tmp_path / "config.yml"

    return write


def test_each_key_has_a_fate(config):
    converted = convert(config(), "--nproc", 2)
    assert converted.fates.keys() == keys_in(yaml.safe_load(CONFIG))
    told = {key for key, fate in converted.fates.items() if fate in ("differing", "unknown")}
    assert told == {"val_set_size", "sequence_len", "sample_packing"}
    assert converted.has({"model": "some/model", "data.train": "some/rows", "data.template": "none", "seed": 42})
    assert converted.has({"train.batch": 12, "optimizer.warmup_ratio": 0.25, "train.eval_epochs": 0.25})
    assert converted.has({"lora.rank": 4, "lora.alpha": 12, "data.validation": 0.25, "data.max_length": 300})


def test_what_is_left_out_or_null_has_axolotls_default(tmp_path):
    (tmp_path / "a.yml").write_text("base_model: m\nsequence_len:\ndatasets: [{path: a/b, type: chat_template}]\n")
    converted = convert(tmp_path / "a.yml")
    assert converted.has({"train.batch": 1, "train.epochs": 1, "data.max_length": 512, "output": "model-out"})
    assert converted.has({"lora.rank": 0, "optimizer.warmup_ratio": 0.03, "optimizer.schedule": "cosine"})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["adapter=qlora", "optimizer=paged_adamw_8bit"], {"lora.quantize": "nf4", "optimizer.name": "adamw_8bit"}),
        (["max_steps=20"], {"train.steps": 20, "optimizer.warmup_ratio": 0.25}),
        (["train.steps=8", "eval_steps=0.3"], {"train.steps": 8, "train.eval_every": 3}),
        (["train.epochs=4", "warmup_steps=0.1"], {"train.epochs": 4, "optimizer.warmup_ratio": 0.1}),
        (["num_epochs=0.5"], {"train.epochs": 0.5}),
        (["optimizer.warmup_steps=0"], {"optimizer.warmup_ratio": 0}),
        (["lr_scheduler=constant"], {"optimizer.schedule": "constant", "optimizer.warmup_ratio": 0}),
        (["loraplus_lr_ratio=16"], {"optimizer.second_lr": 0.016, "optimizer.second_lr_for": ["lora_B"]}),
        (
            ["lora_target_linear=false", "lora_target_modules=[q_proj]", "lora_target_parameters=[experts.down_proj]"],
            {"lora.targets": ["q_proj", "experts.down_proj"]},
        ),
        (["val_set_size=100"], {"data.split": "[:-100]", "data.validation_split": "[-100:]"}),
        (
            ["fsdp_config={offload_params: true}"],
            {"parallel.sharding": "optim_grads_params", "parallel.offload": "cpu"},
        ),
        (["--nproc", 4, "tensor_parallel_size=2"], {"train.batch": 12}),
        (
            ["datasets.0.data_files=a.json", "datasets.0.revision=v1"],
            {"data.train": "hf://datasets/some/rows@v1/a.json"},
        ),
        (["rl=simpo", "datasets.0.type=chatml.intel"], {"objective.nll_weight": 1, "data.prompt": "question"}),
        (
            ["rl=orpo", "orpo_alpha=0.2", "datasets.0.type=chat_template.argilla", "lora_dropout=0.1"],
            {"objective.name": "orpo", "objective.beta": 0.2, "data.format": "preference", "lora.dropout": 0},
        ),
        (
            ["rl=kto", "rl_beta=0.5", "kto_undesirable_weight=2", "datasets.0.type=chatml.intel"],
            {
                "objective.beta": 0.5,
                "objective.undesirable_weight": 2,
                "data.prompt": "question",
                "data.label": "label",
            },
        ),
        (
            ["rl=grpo", "trl.num_generations=3", "datasets.0.type=my.transform", "data.prompt=question"],
            {"objective.name": "grpo", "objective.beta": 0, "train.batch": 2, "data.template": "auto"},
        ),
        (
            ["optimizer=muon"],
            {"optimizer.name": "muon", "optimizer.adjust_lr": "match_rms_adamw", "optimizer.betas": [0.95, 0.95]},
        ),
        (
            ["optimizer=muon", "--nproc", 2, "optimizer.adjust_lr=spectral_unclamped"],
            {"optimizer.name": "muon", "optimizer.adjust_lr": "spectral_unclamped"},
        ),
        (
            ["optimizer=dion", "optimizer.name=sgd", "data.train=a.csv"],
            {"optimizer.name": "sgd", "data.train": "a.csv"},
        ),
    ],
)
def test_overrides(config, overrides, expected):
    assert convert(config(), *overrides).has(expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optimizer=muon_8bit", "add optimizer.adjust_lr=spectral_unclamped"),
        ("rl=gdpo", "choose from dpo, ipo, simpo, orpo, kto, grpo"),
        ("rl=grpo", "a Python transform is not run"),
        ("rl=kto", "choose a type of chatml or llama3"),
        ("relora=true", "relora=true is refused: it is not offered"),
        ("plugins=[my.Plugin]", "runs no Python; remove my.Plugin"),
        ("datasets.0.type=my.strategy", "choose chat_template, alpaca"),
        ("lora_rr=2", "the nearest valid key is lora_r"),
    ],
)
def test_a_bad_override_is_refused(config, override, message):
    assert message in refusal(config(), override)


def test_unpaired_answers_are_read_by_their_fields(config, llama, tmp_path):
    file = write_jsonl(
        tmp_path / "a.jsonl", [{"q": "Hi", "a": "Hello", "ok": True}, {"q": "Hi", "a": "Go", "ok": False}]
    )
    fields = {"field_prompt": "q", "field_completion": "a", "field_label": "ok"}
    recipe = config(base_model=str(llama), rl="kto", val_set_size=0, datasets=[{"path": str(file), "type": fields}])
    tokenizer = reference_tokenizer(llama)
    found = [(sample["input_ids"], sample["label"]) for sample in samples_of_recipe(recipe)]
    assert found == [(tokenizer.encode("HiHello</s>"), 1), (tokenizer.encode("HiGo</s>"), 0)]


def test_data_sets_that_are_no_list_are_refused(config):
    assert "write a list of data sets" in refusal(config(datasets={"path": "a/b"}))


def test_unknown_keys_are_told_and_secrets_are_not(config):
    converted = convert(config(weight_dekay=0.1, comet_api_key="hunter2"))
    assert "Axolotl would ignore it too; the nearest valid key is weight_decay" in converted.stderr
    assert "comet_api_key" in converted.fates and "hunter2" not in converted.text + converted.stderr


def test_alpaca_rows_have_no_chat_template(config, llama, tmp_path):
    data = [{"path": str(write_jsonl(tmp_path / "tasks.jsonl", TASKS[:1])), "type": "alpaca"}]
    [sample] = samples_of_recipe(config(base_model=str(llama), datasets=data, val_set_size=0))
    tokenizer = reference_tokenizer(llama)
    prompt = tokenizer(
        "Below is an instruction that describes a task. Write a response that appropriately completes the request."
        "\n\n### Instruction:\nAdd 0.\n\n### Response:\n"
    ).input_ids
    answer = tokenizer("It is 0.</s>", add_special_tokens=False).input_ids
    assert sample == {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def test_a_format_of_ones_own(config, llama, tmp_path):
    own = {"field_input": "input", "format": "Q: {instruction} ({input}\nA:", "no_input_format": "Q: {instruction}\nA:"}
    data = [{"path": str(write_jsonl(tmp_path / "tasks.jsonl", TASKS[:2])), "type": own}]
    got = samples_of_recipe(config(base_model=str(llama), datasets=data, val_set_size=0))
    texts = [reference_tokenizer(llama).decode(sample["input_ids"]) for sample in got]
    assert texts == ["Q: Add 0.\nA: It is 0.</s>", "Q: Add 1. (To 1.\nA: It is 2.</s>"]


def test_unlike_data_sets_are_a_mix_that_converts(config, llama, tmp_path):
    turns = [{"who": "client", "said": "Hi"}, {"who": "bot", "said": "Hello"}]
    chats = {"path": str(write_jsonl(tmp_path / "a.jsonl", [{"log": turns}] * 3)), "type": "chat_template"}
    chats |= {"field_messages": "log", "message_property_mappings": {"role": "who", "content": "said"}}
    chats |= {"roles": {"user": ["client"], "assistant": ["bot"]}, "split": "train[:2]"}
    texts = {"path": str(write_jsonl(tmp_path / "b.jsonl", [{"body": "Plain"}])), "type": "completion", "field": "body"}
    file = config(base_model=str(llama), datasets=[chats, texts], val_set_size=0)
    tokenizer = reference_tokenizer(llama)
    ids = tokenizer.apply_chat_template(chat("Hi", "Hello"), return_dict=False)
    got = samples_of_recipe(file)
    assert [sample["input_ids"] for sample in got] == [ids, ids, tokenizer("Plain</s>").input_ids]
    (tmp_path / "native.yaml").write_text(convert(file).text)
    assert samples_of_recipe(tmp_path / "native.yaml") == got
    assert convert(file, "data.train=c.csv").fates["datasets.0.field_messages"] == "overridden"


@pytest.mark.parametrize(("adapter", "result"), [("qlora", "adapter"), (None, "model")])
def test_it_trains(adapter, result, config, llama, tmp_path):
    data = [{"path": str(write_jsonl(tmp_path / "tasks.jsonl", TASKS)), "type": "alpaca"}]
    shardtune("train", config(base_model=str(llama), datasets=data, adapter=adapter), cwd=tmp_path)
    assert [line["samples"] for line in read_lines(tmp_path / "out/metrics.jsonl")] == [6, 6]
    first, *_, last = read_lines(tmp_path / "out/eval.jsonl")
    assert last["loss"] < first["loss"] and (tmp_path / "out" / result).is_dir()


@pytest.mark.parametrize(
    ("length", "stored_form"),
    [({"num_epochs": 3}, "optimizer.warmup_epochs=1.35"), ({"max_steps": 6}, "optimizer.warmup_steps=3")],
)
def test_a_run_that_stored_its_warmup_ratio_in_another_form_resumes(length, stored_form, config, llama, tmp_path):
    data = [{"path": str(write_jsonl(tmp_path / "tasks.jsonl", TASKS)), "type": "alpaca"}]
    file = config(base_model=str(llama), datasets=data, warmup_ratio=0.45, micro_batch_size=1, save_steps=1, **length)
    earlier = ["optimizer.warmup_ratio=0", stored_form]
    shardtune("train", file, *earlier, "output=whole", cwd=tmp_path)
    (drills := tmp_path / "drills").mkdir()
    (drills / "fail:forward:3").touch()
    shardtune("train", file, *earlier, cwd=tmp_path, env={"SHARDTUNE_DRILL": drills}, status=1)
    assert "warmup" in shardtune("train", file, "warmup_ratio=0.9", cwd=tmp_path, status=2).stderr
    assert "resuming from" in shardtune("train", file, cwd=tmp_path).stderr
    resumed, whole = (read_lines(tmp_path / name / "metrics.jsonl") for name in ("out", "whole"))
    assert [(line["lr"], line["loss"]) for line in resumed] == [(line["lr"], line["loss"]) for line in whole]


def test_dpo(config, llama, tmp_path):
    sides = {side: {"role": "assistant", "content": side} for side in ("chosen", "rejected")}
    rows = [{"conversation": chat(f"Pick {i}")} | sides for i in range(4)]
    data = {"path": str(write_jsonl(tmp_path / "pairs.jsonl", rows)), "field_messages": "conversation"}
    file = config(base_model=str(llama), datasets=[data | {"type": "chat_template.default"}], rl="dpo", val_set_size=0)
    shardtune("train", file, "warmup_ratio=0", cwd=tmp_path)
    first, second = read_lines(tmp_path / "out/metrics.jsonl")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and second["loss"] < first["loss"]
