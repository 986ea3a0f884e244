"""LLaMA-Factory's configs and dataset_info.json: the fate of their keys, and the samples that they give."""

import json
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
model_name_or_path: some/model
trust_remote_code: true
stage: sft
do_train: true
lora_target: q_proj,v_proj
dataset: tasks, talks
template: zephyr
max_samples: 3
output_dir: out
save_steps: 50
report_to: none
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
learning_rate: 1.0e-3
num_train_epochs: 2.0
warmup_ratio: 0.1
bf16: true
resume_from_checkpoint: null
"""
INFO = {
    "tasks": {"file_name": "tasks.jsonl"},
    "talks": {
        "file_name": "talks.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "log", "system": "rules"},
        "tags": {"role_tag": "who", "content_tag": "said", "user_tag": "client", "assistant_tag": "bot"},
    },
    "follow_ups": {"file_name": "follow_ups.jsonl", "columns": {"prompt": "q", "response": "a", "history": "before"}},
    "pairs": {
        "file_name": "pairs.jsonl",
        "formatting": "sharegpt",
        "ranking": True,
        "columns": {"messages": "conversations", "chosen": "good", "rejected": "bad"},
    },
    "judged": {"file_name": "judged.jsonl", "formatting": "sharegpt", "columns": {"kto_tag": "liked"}},
    "remote": {"hf_hub_url": "some/rows", "ms_hub_url": "other/rows", "subset": "en", "split": "dev", "num_samples": 2},
    "pictures": {"file_name": "pictures.json", "columns": {"images": "images"}},
    "scripted": {"script_url": "rows"},
}
TURNS = [{"who": "client", "said": "Hi"}, {"who": "bot", "said": "Hello"}]
SIDES = {side: {"from": "gpt", "value": side} for side in ("good", "bad")}
ROWS = {
    "tasks": [{"instruction": f"Add {i}.", "input": "To 1." * (i % 2), "output": "Done."} for i in range(5)],
    "talks": [{"log": TURNS, "rules": "Be kind."}],
    "follow_ups": [{"q": "And?", "input": "Not named", "a": "No more.", "before": [["One?", "Yes."]]}],
    "pairs": [{"conversations": [{"from": "human", "value": f"Pick {i}"}]} | SIDES for i in range(3)],
}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = make_model(tmp_path_factory.mktemp("llama"), tokenizer=sentencepiece_tokenizer(), vocab_size=VOCABULARY)
    (model / "chat_template.jinja").write_text(template_file("own-headers").read_text())
    return model


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps(INFO))
    for name, rows in ROWS.items():
        write_jsonl(tmp_path / f"data/{name}.jsonl", rows)
    (tmp_path / "sft.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)


def test_each_key_has_a_fate_and_the_rest_their_defaults():
    converted = convert("sft.yaml", "--nproc", 2)
    described = {"dataset_info": {name: INFO[name] for name in ("tasks", "talks")}}
    assert converted.fates.keys() == keys_in(yaml.safe_load(CONFIG) | described) | {"cutoff_len"}
    told = {key for key, fate in converted.fates.items() if fate in ("differing", "unknown")}
    assert told == {"template", "bf16", "cutoff_len"}
    assert converted.has({"lora.rank": 8, "lora.alpha": 16, "lora.targets": ["q_proj", "v_proj"], "seed": 42})
    assert converted.has({"train.batch": 8, "train.epochs": 2, "checkpoint.every": 50, "data.max_length": 2048})
    assert converted.has({"optimizer.schedule": "linear", "optimizer.warmup_ratio": 0.1, "train.clip": 1})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["dataset=remote"], {"data.train": "some/rows", "data.subset": "en", "data.split": "dev[:2]"}),
        (["dataset=a/b", "dataset_dir=ONLINE"], {"data.train": "a/b", "data.prompt": ["instruction", "input"]}),
        (["dataset=tasks", "dataset_info.tasks.file_name=b.csv"], {"data.train": "data/b.csv"}),
        (["dataset=tasks", "stage=pt"], {"data.format": "text", "data.max_length": "auto"}),
        (["dataset_dir=absent", "data.train=a.csv"], {"data.train": "a.csv", "data.format": "auto"}),
        (["quantization_bit=4", "mask_history=true"], {"lora.quantize": "nf4", "data.train_on": "last_answer"}),
        (["moe_aux_loss_coef=0.01"], {"objective.router_weight": 0.01}),
        (["finetuning_type=full", "bf16=false"], {"lora.rank": 0, "train.precision": "fp32"}),
        (
            ["val_size=0.1", "eval_steps=0.25", "load_best_model_at_end=true"],
            {"train.eval_epochs": 0.5, "eval.best": "loss"},
        ),
        (["stage=dpo", "dataset=pairs", "adapter_name_or_path=a"], {"lora.init": "a", "objective.reference": "base"}),
        (["stage=dpo", "dataset=pairs", "pref_loss=simpo"], {"objective.beta": 0.1, "objective.gamma": 0.5}),
        (
            ["stage=dpo", "dataset=pairs", "pref_loss=orpo", "pref_ftx=0.5"],
            {"objective.name": "orpo", "objective.nll_weight": 1.5},
        ),
        (
            ["stage=kto", "dataset=judged", "kto_chosen_weight=2", "adapter_name_or_path=a"],
            {"objective.desirable_weight": 2, "data.label": "liked", "objective.reference": "base"},
        ),
        (["use_muon=true", "optim=adamw_torch"], {"optimizer.name": "muon", "optimizer.betas": [0.9, 0.999]}),
    ],
)
def test_overrides(overrides, expected):
    assert convert("sft.yaml", *overrides).has(expected)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset=taks", "which data/dataset_info.json does not describe; the nearest is tasks"),
        ("dataset_dir=absent", "absent/dataset_info.json is not there"),
        ("dataset=pictures", "data/dataset_info.json: dataset_info.pictures.columns.images=images is refused"),
        ("dataset=scripted", "scripted is neither a file nor on the Hugging Face Hub"),
        ("dataset=pairs", "the stage dpo needs data sets with ranking"),
        ("stage=ppo", "choose from pt, sft, dpo, kto"),
        ("stage=kto", "the stage kto needs the labels' column"),
        ("do_train=false", "only recipes that train are read"),
        ("mix_strategy=interleave_over", "with a weight for each source"),
        ("use_galore=true", "it is not offered"),
        ("cutof_len=9", "the nearest valid key is cutoff_len"),
    ],
)
def test_a_bad_override_is_refused(override, message):
    assert message in refusal("sft.yaml", override)


def test_each_data_set_is_read_as_it_is_described(llama):
    chats = [chat("Add 0.", "Done."), chat("Add 1.\nTo 1.", "Done."), chat("Add 2.", "Done.")]
    chats += [
        [{"role": "system", "content": "Be kind."}, *chat("Hi", "Hello")],
        chat("One?", "Yes.", "And?", "No more."),
    ]
    got = samples_of_recipe("sft.yaml", f"model_name_or_path={llama}", "dataset=tasks,talks,follow_ups")
    expected = reference_tokenizer(llama).apply_chat_template(chats, return_dict=False)
    assert [sample["input_ids"] for sample in got] == expected


def test_it_trains_and_validates_on_another_kind(llama, tmp_path):
    shardtune("train", "sft.yaml", f"model_name_or_path={llama}", "eval_dataset=follow_ups,tasks")
    assert [line["samples"] for line in read_lines(tmp_path / "out/metrics.jsonl")] == [4, 4]
    first, *_, last = read_lines(tmp_path / "out/eval.jsonl")
    assert last["loss"] < first["loss"]
    assert json.loads((tmp_path / "out/adapter/adapter_config.json").read_text())["r"] == 8


def test_dpo(llama, tmp_path):
    shardtune("train", "sft.yaml", f"model_name_or_path={llama}", "stage=dpo", "dataset=pairs", "warmup_ratio=0")
    first, second = read_lines(tmp_path / "out/metrics.jsonl")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and second["loss"] < first["loss"]
