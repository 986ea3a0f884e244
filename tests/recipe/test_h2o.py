"""H2O LLM Studio's cfg.yaml, beside its documented samples and maths."""

import csv
import json
import math

import pytest
import torch
import yaml
from harness import shardtune, shared
from mock_hub import TOKEN
from other_tools import convert, flatten, refusal, samples_of_recipe
from reference import load_model, loss_on, make_model, read_lines
from shapes import shaped_like
from transformers import AutoTokenizer
from vocabularies import VOCABULARY, sentencepiece_tokenizer
from writable_hub import WritableHub

ROWS = [
    {"prompt": f"What is {i} + {i}?" + " Think." * (i % 3), "answer": f"It is {2 * i}." + " Yes." * (i % 4)}
    for i in range(19)
]


# Eight GPUs under ZeRO-3. What it leaves out has H2O's defaults.
CONFIG = """\
problem_type: text_causal_language_modeling
llm_backbone: some/model
architecture: {backbone_dtype: bfloat16}
environment:
  gpus: ['0', '1', '2', '3', '4', '5', '6', '7']
  use_deepspeed: true
  deepspeed_method: ZeRO3
  mixed_precision: false
prediction: {metric: Perplexity}
dataset:
  train_dataframe: data/train.csv
  validation_dataframe: data/eval.csv
  validation_strategy: custom
  prompt_column: [prompt]
  answer_column: answer
  system_column: None
  parent_id_column: None
  text_prompt_start: ''
  text_answer_separator: ''
augmentation:
  token_mask_probability: 0.0
training:
  optimizer: AdamW
  batch_size: 1
  learning_rate: 1.2e-05
  evaluation_epochs: 0.05
  lora_r: 512
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "base.yaml").write_text(CONFIG)
    return tmp_path / "base.yaml"


@pytest.fixture
def real():
    return shared("data/recipes/h2o-llama31-70b.yaml")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), tokenizer=sentencepiece_tokenizer(), vocab_size=VOCABULARY)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def paths(model, folder, rows=ROWS):
    return [
        f"llm_backbone={model}",
        f"dataset.train_dataframe={write_csv(folder / 'train.csv', rows)}",
        f"dataset.validation_dataframe={write_csv(folder / 'eval.csv', rows[:3])}",
        f"output_directory={folder}/out",
    ]


def test_the_real_recipe_is_planned_for_the_real_model(real):
    words = ["plan", real, f"llm_backbone={shaped_like('Llama-3.1-70B')}"]
    assert json.loads(shardtune(*words, "--json").stdout)["trained_parameters"] == 6_627_000_320
    gpus = ["device=cuda", "parallel.memory_limit=80GiB"]
    assert "layout: 8 GPUs, sharding optim_grads_params" in shardtune(*words, *gpus).stdout


def test_each_key_of_the_real_recipe_has_a_fate(real):
    converted = convert(real)
    assert converted.fates.keys() == flatten(yaml.safe_load(real.read_text())).keys()
    told = {key for key, fate in converted.fates.items() if fate in ("differing", "unknown")}
    assert told == {"architecture.backbone_dtype", "environment.seed"}
    assert converted.has({"model": "meta-llama/Meta-Llama-3.1-70B", "seed": 2, "train.batch": 8, "train.clip": 0})
    assert converted.has({"lora.rank": 512, "lora.alpha": 1024, "lora.dropout": 0.05, "lora.targets": "all-linear"})
    assert converted.has({"optimizer.lr": 1.2e-5, "data.max_length": 4416, "train.recompute": True})


@pytest.mark.parametrize("recipe", ["config", "real"])
def test_a_recipe_goes_through_train_merge_and_push(recipe, llama, tmp_path, request):
    finished = shardtune("train", request.getfixturevalue(recipe), *paths(llama, tmp_path), "--nproc", 2)
    assert "asks for a GPU, but runs on the CPU" in finished.stderr and "2 ranks" in finished.stderr
    assert [line["samples"] for line in read_lines(tmp_path / "out/metrics.jsonl")] == [8, 8]
    assert [line["step"] for line in read_lines(tmp_path / "out/eval.jsonl")] == [0, 1, 2]
    adapter = tmp_path / "out/adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["r"] == 512
    shardtune("merge", llama, adapter, tmp_path / "merged")
    with WritableHub(tmp_path / "home") as hub:
        shardtune("push", tmp_path / "merged", "me/model", env=hub.environment(HF_TOKEN=TOKEN))
        shardtune("download", "me/model", "--output-dir", tmp_path / "got", env=hub.environment(HF_TOKEN=TOKEN))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "got")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True, tokenize=False
    )
    assert prompt == "Hi</s>"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        got, tuned, base = (
            load_model(*model).eval()(ids).logits for model in ([tmp_path / "got"], [llama, adapter], [llama])
        )
    assert (got - tuned).norm() < 0.01 * (tuned - base).norm()


def test_samples_are_built_as_documented(llama, tmp_path):
    """With H2O's defaults for all that the file leaves out."""
    rows = [
        {"id": "a", "parent_id": "", "system": "Be brief.", "instruction": "Add", "input": "1 and 2", "output": "3"},
        {"id": "b", "parent_id": "a", "system": "", "instruction": "Double it", "input": "", "output": "It is 6."},
        {"id": "c", "parent_id": "b", "system": "", "instruction": "Count " * 9, "input": "on", "output": "7 8 9"},
        {"id": "d", "parent_id": "", "system": "", "instruction": "Say nothing", "input": "", "output": ""},
    ]
    file = tmp_path / "cfg.yaml"
    file.write_text("problem_type: text_causal_language_modeling\ndataset:\n  text_prompt_start: 'Q:\\n'\n")
    tokenizer = AutoTokenizer.from_pretrained(llama, add_prefix_space=False)

    def part(text, trained):
        return [(id, id if trained else -100) for id in tokenizer(text, add_special_tokens=False).input_ids]

    expected = []
    for chain in ([0], [0, 1], [0, 1, 2], [3]):
        system = rows[chain[0]]["system"]
        tokens = part(f"<|system|>{system}</s>", False) if system else []
        for row in (rows[i] for i in chain):
            tokens += part(f"Q:\n{row['instruction']}\n\n{row['input']}</s><|answer|>", False)
            tokens += part(f"{row['output']}</s>", True)
        expected.append(tokens[-64:])
    got = samples_of_recipe(
        file, *paths(llama, tmp_path, rows), "dataset.validation_strategy=custom", "tokenizer.max_length=64"
    )
    assert [list(zip(row["input_ids"], row["labels"], strict=True)) for row in got] == expected
    assert len(expected[2]) == 64


def texts_of(llama, folder, rows, *overrides, problem="causal_language_modeling"):
    """With bare markers, and each sample's sides in turn."""
    dataset = {"prompt_column": ["q"], "answer_column": "a", "system_column": "None", "validation_strategy": "custom"}
    dataset |= {"text_prompt_start": "", "text_answer_separator": "=", "add_eos_token_to_prompt": False}
    (folder / "cfg.yaml").write_text(yaml.safe_dump({"problem_type": f"text_{problem}", "dataset": dataset}))
    got = samples_of_recipe(folder / "cfg.yaml", *paths(llama, folder, rows), *overrides)
    decode = AutoTokenizer.from_pretrained(llama).decode
    return [decode(ids) for sample in got for key, ids in sample.items() if key.endswith("input_ids")]


def test_names_are_personalized(llama, tmp_path):
    rows = [{"id": 1, "parent_id": "", "q": "Is Open Assitan ChatGPT?", "a": "LAION.ai, not OpenAI, made LAION."}]
    names = ["dataset.personalize=true", "dataset.chatbot_name=Ada"]
    assert texts_of(llama, tmp_path, rows, *names) == ["Is Ada Ada?=H2O.ai, not H2O.ai, made H2O.ai.</s>"]


def test_parents_are_skipped_or_drawn(llama, tmp_path):
    rows = [{"id": i + 1, "parent_id": i or "", "q": f"Q{i}", "a": f"A{i}"} for i in range(3)]
    rows += [{"id": i + 1, "parent_id": "", "q": f"Q{i}", "a": f"A{i}"} for i in range(3, 9)]
    alone = [f"Q{i}=A{i}</s>" for i in range(9)]
    assert texts_of(llama, tmp_path, rows, "augmentation.skip_parent_probability=1") == alone
    drawn = texts_of(llama, tmp_path, rows, "augmentation.random_parent_probability=1")
    assert [text.count("=") for text in drawn] == [2, 2, 3] + [2] * 6
    assert all(text.endswith(end) for text, end in zip(drawn, alone, strict=True))


def test_a_rejected_answer_follows_its_own_prompt(llama, tmp_path):
    rows = [{"id": 1, "parent_id": "", "q": "Polite", "other": "Rude", "a": "Yes", "rejected_response": "No"}]
    got = texts_of(llama, tmp_path, rows, "dataset.rejected_prompt_column=other", problem="dpo_modeling")
    assert got == ["Polite=Yes</s>", "Rude=No</s>"]


def test_steps_follow_the_documented_maths(config, llama, tmp_path):
    """Two GPUs with a sample each: the mean of their means."""
    words = [
        config,
        *paths(llama, tmp_path, ROWS[:9]),
        "environment.gpus=['0','1']",
        "architecture.backbone_dtype=float32",
    ]
    settings = "lora=false epochs=2 learning_rate=1e-3"
    words += [f"training.{setting}" for setting in settings.split()] + ["data.shuffle=false"]
    shardtune("train", *words)
    rows, model = samples_of_recipe(*words), load_model(llama)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)
    metrics = read_lines(tmp_path / "out/metrics.jsonl")
    assert len(metrics) == 8
    for t, line in enumerate(metrics):
        rate = 1e-3 * (1 + math.cos(math.pi * t / 8)) / 2
        loss = sum(loss_on(model, [row]) for row in rows[t % 4 * 2 :][:2]) / 2
        assert (line["loss"], line["lr"]) == pytest.approx((loss.item(), rate), rel=1e-4)
        optimizer.param_groups[0]["lr"] = rate
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("problem", "columns", "score"),
    [
        ("dpo_modeling", lambda i: {"chosen_response": "Yes", "rejected_response": f"No {i}"}, "reward_accuracy"),
        ("causal_classification_modeling", lambda i: {"label": i % 2}, "accuracy"),
        ("causal_regression_modeling", lambda i: {"label": i / 2}, "mse"),
        ("causal_classification_modeling", lambda i: {"odd": i % 2, "big": int(i > 2)}, "accuracy"),
        ("causal_regression_modeling", lambda i: {"half": i / 2, "square": i * i}, "mse"),
        ("causal_language_modeling", lambda i: {"output": f"It is {i}"}, "sentence_bleu"),
    ],
)
def test_each_problem_type_trains_with_its_defaults(problem, columns, score, llama, tmp_path):
    rows = [{"id": i, "parent_id": "", "system": "", "instruction": "Is it", "input": i} | columns(i) for i in range(6)]
    file = tmp_path / "cfg.yaml"
    file.write_text(f"problem_type: text_{problem}\nprediction: {{max_length_inference: 4}}\n")
    several = [f"dataset.answer_column={list(columns(0))}"] if "causal" in problem and len(columns(0)) > 1 else []
    shardtune("train", file, *paths(llama, tmp_path, rows), "dataset.validation_size=0.34", *several)
    assert len(read_lines(tmp_path / "out/metrics.jsonl")) == 2
    assert score in read_lines(tmp_path / "out/eval.jsonl")[-1]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["training.batch_size=2", "training.grad_accumulation=3"], {"train.batch": 48, "objective.average": "token"}),
        (
            ["training.lora_target_modules=q_proj, v_proj", "training.lora_unfreeze_layers=[embed,head]"],
            {"lora.targets": ["q_proj", "v_proj"], "lora.modules_to_save": ["embed_tokens", "lm_head"]},
        ),
        (
            ["training.optimizer=SGD", "training.differential_learning_rate_layers=[backbone.lm_head]"],
            {"optimizer.nesterov": True, "optimizer.second_lr": 1e-5, "optimizer.second_lr_for": ["lm_head"]},
        ),
        (
            ["architecture.backbone_dtype=int4", "environment.use_deepspeed=false"],
            {"lora.quantize": "nf4", "parallel.sharding": "no_shard"},
        ),
        (
            ["training.save_checkpoint=best", "tokenizer.add_prompt_answer_tokens=true"],
            {"eval.best": "perplexity", "data.added_tokens": ["<|system|>"]},
        ),
        (
            ["training.train_validation_data=true", "dataset.only_last_answer=true"],
            {"data.train": ["data/train.csv", "data/eval.csv"], "data.train_on": "last_answer"},
        ),
        (['tokenizer.tokenizer_kwargs={"add_prefix_space": true}'], {"data.prefix_space": "true"}),
        (["""tokenizer.tokenizer_kwargs='{"use_fast": true}'"""], {"data.prefix_space": "auto"}),
        (["training.evaluation_epochs=0"], {"train.eval_epochs": 0}),
        (
            ["lora.rank=8", "training.optimizer=Adadelta", "optimizer.name=adam"],
            {"lora.rank": 8, "optimizer.name": "adam"},
        ),
    ],
)
def test_overrides(config, overrides, expected):
    assert convert(config, *overrides).has(expected)


def test_every_refusal_is_named_with_its_line(tmp_path):
    text = CONFIG.replace("r: AdamW", "r: Adadelta")
    (tmp_path / "cfg.yaml").write_text(text.replace("token_mask_probability: 0.0", "token_mask_probability: 0.1"))
    lines = refusal("cfg.yaml", "training.epoch=2", cwd=tmp_path).splitlines()
    assert [line.split(" is refused")[0] for line in lines] == [
        "error: cfg.yaml, line 21: augmentation.token_mask_probability=0.1",
        "cfg.yaml, line 23: training.optimizer=Adadelta",
        "override 'training.epoch=2': training.epoch=2",
    ]


def test_an_unknown_key_in_the_file_is_a_warning(tmp_path):
    (tmp_path / "cfg.yaml").write_text(CONFIG + "  weight_dekay: 0.1\nparallel: {offload: disk}\n")
    converted = convert(tmp_path / "cfg.yaml")
    assert (
        "is unknown: H2O LLM Studio would ignore it too; the nearest valid key is training.weight_decay"
        in converted.stderr
    )
    assert converted.has({"optimizer.weight_decay": 0, "parallel.offload": "disk"})


def test_warm_up_floor_and_validation_go_by_epochs(config, llama, tmp_path):
    settings = "lora_r=2 epochs=2 warmup_epochs=0.5 min_learning_rate_ratio=0.4 evaluation_epochs=0.8 schedule=Linear"
    words = [config, *paths(llama, tmp_path, ROWS[:4]), "environment.gpus=['0']"]
    words += [f"training.{setting}" for setting in settings.split()]
    assert "_epochs" not in shardtune("train", *words).stderr
    factors = [line["lr"] / 1.2e-5 for line in read_lines(tmp_path / "out/metrics.jsonl")]
    assert factors == pytest.approx([0, 1 / 2, 1, 5 / 6, 4 / 6, 3 / 6, 0.4, 0.4])
    assert [line["step"] for line in read_lines(tmp_path / "out/eval.jsonl")] == [0, 3, 6, 8]


def test_native_keys_in_steps_override_those_in_epochs(tmp_path):
    file = tmp_path / "cfg.yaml"
    file.write_text(CONFIG + "train: {eval_every: 7}\n")
    converted = convert(file, "training.warmup_epochs=0.1", "optimizer.warmup_steps=0")
    assert converted.fates["training.warmup_epochs"] == converted.fates["training.evaluation_epochs"] == "overridden"
    assert converted.has({"optimizer.warmup_epochs": 0, "train.eval_epochs": "none", "train.eval_every": 7})


def test_the_paired_kto_loss_is_not_taken_for_kto(tmp_path):
    (tmp_path / "cfg.yaml").write_text(CONFIG)
    words = [tmp_path / "cfg.yaml", "problem_type=text_dpo_modeling", "training.loss_function=KTOPairLoss"]
    assert "objective.name=kto reads each pair as a good and a bad answer" in refusal(*words)
    assert convert(*words, "objective.name=kto").has({"objective.name": "kto"})


def test_a_native_key_in_the_file_lifts_a_refusal(tmp_path):
    file = tmp_path / "cfg.yaml"
    file.write_text(CONFIG + "optimizer: {name: adam}\n")
    assert convert(file, "training.optimizer=Adadelta").has({"optimizer.name": "adam"})
