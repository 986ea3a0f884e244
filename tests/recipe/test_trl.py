"""TRL's configs, and the keys of its trainers in Axolotl's."""

import dataclasses

import pytest
import yaml
from other_tools import convert, keys_in, refusal
from trl import GRPOConfig, KTOConfig, ModelConfig
from trl.experimental.orpo import ORPOConfig

START = {"model_name_or_path": "some/model", "dataset_name": "some/rows"}
GRPO = {
    "reward_funcs": ["my.rewards.is_right", "think_format_reward"],
    "reward_weights": [1, 0.5],
    "num_generations": 4,
    "max_completion_length": 64,
    "temperature": 0.7,
    "top_k": -1,
    "beta": 0.04,
    "num_iterations": 2,
    "epsilon_high": 0.28,
    "loss_type": "dr_grpo",
    "scale_rewards": False,
    "importance_sampling_level": "sequence",
    "mask_truncated_completions": True,
    "chat_template_kwargs": {"enable_thinking": False},
    "use_vllm": True,
    "vllm_server_port": 8001,
    "log_completions": True,
}
NATIVE = {
    "objective.name": "grpo",
    "objective.reward": ["my.rewards:is_right", "trl.rewards:think_format_reward"],
    "objective.reward_weights": [1, 0.5],
    "objective.generations": 4,
    "objective.max_tokens": 64,
    "objective.temperature": 0.7,
    "objective.top_k": 0,
    "objective.beta": 0.04,
    "objective.updates": 2,
    "objective.epsilon_high": 0.28,
    "objective.loss_type": "dr_grpo",
    "objective.scale_rewards": "none",
    "objective.ratio": "sequence",
    "objective.mask_truncated": True,
    "data.thinking": "false",
    "data.max_length": "auto",
    "data.train": "some/rows",
    "train.batch": 6,  # Of 24 completions.
}
CONFIGS = {
    "": START | GRPO | {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3},
    "trl.": {
        "base_model": "some/model",
        "datasets": [{"path": "some/rows"}],
        "rl": "grpo",
        "trl": GRPO,
        "vllm": {"tensor_parallel_size": 2},
        "sequence_len": 100,
        "warmup_ratio": 0.1,
        "micro_batch_size": 4,
        "gradient_accumulation_steps": 3,
    },
}


def write(folder, config):
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def defaults_of(config):
    return {field.name: field.default for field in dataclasses.fields(config)}


@pytest.mark.parametrize("prefix", CONFIGS)
def test_grpo(prefix, tmp_path):
    converted = convert(write(tmp_path, CONFIGS[prefix]), "--nproc", 2)
    assert converted.has(NATIVE)
    assert converted.fates.keys() == keys_in(CONFIGS[prefix])
    told = {key for key, fate in converted.fates.items() if fate in ("differing", "unknown")}
    assert told == {"datasets.0.path" if prefix else "dataset_name"}


@pytest.mark.parametrize("prefix", CONFIGS)
@pytest.mark.parametrize(
    ("override", "message", "fix"),
    [
        ("loss_type=bnpo", "depends on how a step is divided", "objective.loss_type=dapo"),
        ("num_generations=5", "does not divide a step's 12 completions", "train.batch=2"),
        ("reward_funcs=[some/reward-model]", "reward models are not run", "objective.reward=[number]"),
        ("generation_batch_size=48", "a round of sampling is one step's", "{}generation_batch_size=12"),
        ("repetition_penalty=1.1", "it is not offered", "{}repetition_penalty=1"),
        ("sync_ref_model=true", "it is not offered", "{}sync_ref_model=false"),
    ],
)
def test_what_grpo_would_do_otherwise_is_refused(prefix, override, message, fix, tmp_path):
    file = write(tmp_path, CONFIGS[prefix])
    assert message in refusal(file, prefix + override)
    assert convert(file, prefix + override, fix.format(prefix)).has({"objective.name": "grpo"})


@pytest.mark.parametrize(
    ("name", "config", "names"),
    [
        ("grpo", GRPOConfig, {"num_generations": "objective.generations", "epsilon": "objective.epsilon"}),
        ("grpo", GRPOConfig, {"max_completion_length": "objective.max_tokens", "loss_type": "objective.loss_type"}),
        ("kto", KTOConfig, {"max_length": "data.max_length", "desirable_weight": "objective.desirable_weight"}),
        ("orpo", ORPOConfig, {"max_length": "data.max_length"}),
    ],
)
def test_what_is_left_out_has_trls_default(name, config, names, tmp_path):
    converted = convert(write(tmp_path, START | {"use_peft": True}), f"objective.name={name}")
    theirs, model = defaults_of(config), defaults_of(ModelConfig)
    names = names | {"beta": "objective.beta", "num_train_epochs": "train.epochs", "seed": "seed"}
    assert converted.has({native: theirs[key] for key, native in names.items()} | {"objective.name": name})
    assert float(converted.native["optimizer.lr"]) == theirs["learning_rate"]
    assert converted.has({"lora.rank": model["lora_r"], "lora.alpha": model["lora_alpha"]})
    assert converted.has({"lora.dropout": 0 if theirs["disable_dropout"] else model["lora_dropout"]})


def test_a_config_must_show_or_be_told_its_trainer(tmp_path):
    file = write(tmp_path, START | {"eval_strategy": "steps", "eval_steps": 5})
    assert "add objective.name=grpo, kto or orpo" in refusal(file)
    assert "are read for grpo, kto and orpo" in refusal(file, "objective.name=dpo")
    converted = convert(file, "undesirable_weight=2")
    assert converted.has({"objective.name": "kto", "objective.undesirable_weight": 2, "data.validation_split": "test"})
