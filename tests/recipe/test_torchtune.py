"""torchtune's commands and configs, beside real torchtune."""

import json
import math
import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
import torch
import yaml
from chat_data import alpaca_rows
from harness import session_folder, shardtune, shared
from methods import train_on_losses
from other_tools import convert, flatten, refusal
from real_torchtune import configs_folder, kd_losses, tune_run
from reference import (
    Run,
    assert_equal_runs,
    distance,
    load_model,
    make_adapter,
    make_model,
    read_lines,
    read_tensors,
    write_lines,
)
from transformers import AutoModelForCausalLM, Qwen2Config
from vocabularies import VOCABULARY, sentencepiece_tokenizer

REAL = {
    "llama2/7B_full": "full_finetune_distributed",
    "llama3_2/1B_lora": "lora_finetune_distributed",
    "qwen2/0.5B_full": "full_finetune_distributed",
}


@cache
def config_file(name="llama2/7B_full"):
    """A built-in config as a file. Like torchtune's own, it leaves the weight decay to the optimizer's default."""
    file = session_folder(name.replace("/", "-")) / "config.yaml"
    file.write_text(shardtune("cat", name).stdout.replace("  weight_decay: 0.01\n", ""))
    return file


def real_config(name):
    return shared(f"data/recipes/torchtune-{name.replace('/', '-')}.yaml")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("llama"), tokenizer=sentencepiece_tokenizer(), vocab_size=VOCABULARY)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    """Has the sizes that torchtune's own builder is given below."""
    folder = tmp_path_factory.mktemp("qwen")
    sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    config = Qwen2Config(
        **sizes, num_key_value_heads=2, vocab_size=151936, initializer_range=0.2, tie_word_embeddings=True
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    shutil.copytree(shared("data/tokenizers/qwen2.5"), folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def alpaca(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("alpaca") / "alpaca.jsonl", alpaca_rows(43))


def paths(model, data, output):
    return [
        f"checkpointer.checkpoint_dir={model}",
        f"tokenizer.path={model}/tokenizer.model",
        "dataset.source=json",
        f"dataset.data_files={data}",
        f"output_dir={output}",
    ]


def resolved(output):
    return flatten(yaml.safe_load((output / "recipe.yaml").read_text()))


def test_the_built_in_config_runs_on_two_ranks_with_offload(llama, alpaca, tmp_path):
    command = "run --nproc_per_node 2 full_finetune_distributed --config llama2/7B_full fsdp_cpu_offload=True"
    finished = shardtune(*command.split(), *paths(llama, alpaca, tmp_path), "max_steps_per_epoch=2", "epochs=2")
    assert "asks for a GPU, but runs on the CPU" in finished.stderr
    assert "2 ranks" in finished.stderr and "sharding optim_grads_params, offload to cpu" in finished.stderr
    assert [(line["samples"], line["lr"]) for line in read_lines(tmp_path / "metrics.jsonl")] == [(4, 2e-5)] * 4
    assert load_model(tmp_path / "model").dtype == torch.float32
    assert distance(read_tensors(tmp_path / "model"), read_tensors(llama)) > 0


def test_a_script_runs_under_a_rendezvous(llama, alpaca, tmp_path):
    config = yaml.safe_load(config_file().read_text()) | {"output_dir": str(tmp_path / "out"), "max_steps_per_epoch": 2}
    config["checkpointer"]["checkpoint_dir"] = str(llama)
    config["dataset"] |= {"source": "json", "data_files": str(alpaca)}
    (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
    flags = f"--nnodes=1 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{free_port()} --nproc-per-node=2 --"
    finished = shardtune(
        "run", *flags.split(), "x/full_finetune_distributed.py", "--config", tmp_path / "c.yaml", "repo_id=x"
    )
    assert "no Python is run" in finished.stderr and "repo_id=x is unknown" in finished.stderr
    assert [line["samples"] for line in read_lines(tmp_path / "out/metrics.jsonl")] == [4, 4]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_two_hosts_meet_at_the_endpoint(llama, alpaca, tmp_path):
    flags = ["run", "--nnodes", 2, "--rdzv_endpoint", f"127.0.0.1:{free_port()}"]
    rest = ["lora_finetune_distributed", "--config", "llama2/7B_lora", *paths(llama, alpaca, tmp_path)]
    assert "add --node-rank" in shardtune(*flags, *rest, status=2).stderr
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda host: shardtune(*flags, "--node_rank", host, *rest, timeout=200), range(2)))
    assert [line["samples"] for line in read_lines(tmp_path / "metrics.jsonl")] == [2 * 8 * 2]


@pytest.mark.parametrize("name", REAL)
def test_a_real_config_trains_and_each_key_has_a_fate(name, llama, alpaca, tmp_path):
    shardtune(
        "run", REAL[name], "--config", real_config(name), *paths(llama, alpaca, tmp_path), "max_steps_per_epoch=1"
    )
    given = yaml.safe_load(real_config(name).read_text())
    (step,) = read_lines(tmp_path / "metrics.jsonl")
    assert step["samples"] == given["batch_size"] * given["gradient_accumulation_steps"] and math.isfinite(step["loss"])
    assert (tmp_path / ("adapter" if "lora" in name else "model")).is_dir()
    converted = convert(real_config(name))
    assert converted.fates.keys() == flatten(given).keys()
    assert {key for key, fate in converted.fates.items() if fate in ("differing", "unknown")} == {
        "dtype",
        "seed",
        "shuffle",
    } | ({"save_adapter_weights_only"} & given.keys())
    assert convert(name).native == converted.native | {"model": converted.native["model"].rstrip("/")}


def test_native_keys_override_and_the_conversion_is_the_same_run(llama, alpaca, tmp_path):
    words = [
        config_file("llama3_2/1B_lora"),
        f"model={llama}",
        f"data.train={alpaca}",
        "train.steps=2",
        "train.batch=3",
    ]
    words += ["optimizer.warmup_steps=0", "optimizer.lr=1e-3"]
    converted = convert(*words, "batch_size=5")
    assert converted.has({"train.batch": 3, "optimizer.lr": 1e-3, "lora.rank": 64, "lora.alpha": 128})
    assert converted.native["lora.targets"] == ["q_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    assert converted.fates["batch_size"] == converted.fates["checkpointer.checkpoint_dir"] == "overridden"
    (tmp_path / "native.yaml").write_text(converted.text)
    shardtune("train", *words, f"output={tmp_path}/a")
    shardtune("train", tmp_path / "native.yaml", f"output={tmp_path}/b")
    assert distance(read_tensors(tmp_path / "a/adapter"), read_tensors(tmp_path / "b/adapter")) == 0


SMALL = """
output_dir: unset
folder: {model}
model:
  _component_: torchtune.models.qwen2.qwen2
checkpointer:
  _component_: torchtune.training.FullModelHFCheckpointer
  checkpoint_dir: ${{folder}}
  checkpoint_files: [model.safetensors]
  output_dir: ${{output_dir}}
  model_type: QWEN2
tokenizer:
  _component_: torchtune.models.qwen2_5.qwen2_5_tokenizer
  path: ${{folder}}/vocab.json
  merges_file: ${{folder}}/merges.txt
  max_seq_len: null
dataset: {{_component_: torchtune.datasets.alpaca_dataset, source: json, data_files: {data}, split: 'train[:35%]'}}
optimizer: {{_component_: torch.optim.AdamW, lr: 1e-3}}
lr_scheduler: {{_component_: torchtune.training.lr_schedulers.get_cosine_schedule_with_warmup, num_warmup_steps: 2}}
loss: {{_component_: torchtune.modules.loss.CEWithChunkedOutputLoss}}
metric_logger: {{_component_: torchtune.training.metric_logging.DiskLogger, log_dir: '${{output_dir}}/logs'}}
batch_size: 2
gradient_accumulation_steps: 2
epochs: 2
max_steps_per_epoch: 3
clip_grad_norm: 1.0
shuffle: False
seed: 0
device: cpu
dtype: fp32
compile: False
optimizer_in_bwd: False
resume_from_checkpoint: False
enable_activation_checkpointing: False
"""
SIZES = "vocab_size=151936 num_layers=2 num_heads=4 num_kv_heads=2 embed_dim=16 intermediate_dim=40 max_seq_len=512"
SIZES += " norm_eps=1e-6 rope_base=10000 tie_word_embeddings=True"


def test_samples_losses_and_weights_are_those_of_torchtune(qwen, alpaca, tmp_path):
    config = tmp_path / "small.yaml"
    config.write_text(SMALL.format(model=qwen, data=alpaca))
    sizes = [f"model.{size}" for size in SIZES.split()]
    # torchtune weighs each batch of a step by its labels before the shift, one too many a sample. Give it one batch.
    whole = ["batch_size=4", "gradient_accumulation_steps=1"]
    samples, steps = tune_run("full_finetune_single_device", config, tmp_path / "theirs", *sizes, *whole)
    ours = [json.loads(line) for line in shardtune("data", config, "--json").stdout.splitlines()]
    assert [row["input_ids"] for row in ours] == [row["tokens"] for row in samples]
    assert [row["labels"][1:] for row in ours] == [row["labels"][1:] for row in samples]
    assert len(ours) == 15

    # Two ranks take the place of the accumulation.
    flags = ["--nproc_per_node", 2, "full_finetune_distributed", "--config", config, "gradient_accumulation_steps=1"]
    shardtune("run", *flags, f"output_dir={tmp_path}/ours", *sizes)
    metrics = read_lines(tmp_path / "ours/metrics.jsonl")
    assert len(steps) == 6
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in metrics] == pytest.approx([step[key] for step in steps], rel=1e-4), key
    # torchtune logs the rate of the step to come.
    assert [line["lr"] for line in metrics[1:]] == pytest.approx([step["lr"] for step in steps[:-1]], rel=1e-9)
    theirs = read_tensors(tmp_path / "theirs/epoch_1")
    assert distance(theirs, read_tensors(tmp_path / "ours/model")) <= 1e-3 * distance(theirs, read_tensors(qwen))


@pytest.mark.parametrize(("loss", "beta"), [("ForwardKLLoss", 0), ("ReverseKLWithChunkedOutputLoss", 1)])
def test_distillation_takes_the_steps_of_torchtunes_losses(loss, beta, llama, alpaca, tmp_path):
    """On two ranks, which take the place of the accumulation."""
    teacher = make_model(tmp_path / "t", tokenizer=sentencepiece_tokenizer(), vocab_size=VOCABULARY, hidden_size=48)
    adapter = make_adapter(tmp_path / "adapter", llama)
    words = [*paths(llama, alpaca, tmp_path / "out"), f"teacher_checkpointer.checkpoint_dir={teacher}"]
    words += [f"kd_loss=torchtune.modules.loss.{loss}", "kd_ratio=0.7", "batch_size=2", "gradient_accumulation_steps=1"]
    words += ["max_steps_per_epoch=3", "shuffle=False", "dtype=fp32", "clip_grad_norm=1", f"lora.init={adapter}"]
    words += ["lora.rank=4", "optimizer.lr=1e-3", "optimizer.weight_decay=0", "lr_scheduler.num_warmup_steps=0"]
    config = "llama3_2/8B_to_1B_KD_lora_distributed"
    shardtune("run", "--nproc_per_node", 2, "knowledge_distillation_distributed", "--config", config, *words)
    assert resolved(tmp_path / "out")["objective.beta"] == beta

    rows = [json.loads(line) for line in shardtune("data", config, *words, "--json").stdout.splitlines()]
    student, frozen = load_model(llama, adapter), load_model(teacher).requires_grad_(False)
    divergence = getattr(kd_losses(), loss.replace("WithChunkedOutput", ""))()

    def loss_of(batch):
        labels = torch.tensor([label for row in batch for label in row["labels"][1:]])
        logits, wanted = (
            torch.cat([model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in batch])
            for model in (student, frozen)
        )
        # Its forward KL is a cross-entropy, and so has the teacher's entropy in it.
        kl = divergence(logits, wanted, labels) - divergence(wanted, wanted, labels)
        return 0.3 * torch.nn.functional.cross_entropy(logits, labels) + 0.7 * kl

    ours = Run(read_lines(tmp_path / "out/metrics.jsonl"), read_tensors(tmp_path / "out/adapter"))
    assert_equal_runs(ours, train_on_losses(student, rows[:12], loss_of, 3, 4), read_tensors(adapter))


def test_distillation_configs_are_torchtunes_own_and_need_their_recipe(llama, alpaca, tmp_path):
    files = sorted(configs_folder().glob("*/*_KD_*.yaml"))
    assert len(files) == 4
    for file in files:
        ours, real = convert(f"{file.parent.name}/{file.stem}").native, convert(file)
        assert "unknown" not in real.fates.values()
        assert real.has({"objective.name": "distill", "objective.beta": 0, "objective.teacher_weight": 0.5})
        assert {key for key, value in real.native.items() if str(ours[key]) != str(value).rstrip("/")} == {"output"}

    words = ["--config", files[1], *paths(llama, alpaca, tmp_path), f"teacher_checkpointer.checkpoint_dir={llama}"]
    assert "has no teacher" in shardtune("run", "lora_finetune_single_device", *words, status=2).stderr
    shardtune("run", "knowledge_distillation_single_device", *words, "max_steps_per_epoch=1")
    assert resolved(tmp_path)["objective.teacher"] == str(llama)


@pytest.mark.parametrize(
    ("recipe", "config"),
    [("lora_dpo_single_device", "llama2/7B_lora_dpo_single_device"), ("full_dpo_distributed", "llama3_1/8B_full_dpo")],
)
def test_dpo_starts_at_its_reference_and_leaves_it(recipe, config, llama, tmp_path):
    rows = [{"question": f"Is {i} odd?", "response_j": str(i % 2 == 1), "response_k": "Who knows"} for i in range(2)]
    data = write_lines(tmp_path / "pairs.jsonl", rows)
    short = ["batch_size=2", "gradient_accumulation_steps=1", "epochs=2", "lr_scheduler=null", "dtype=fp32"]
    shardtune("run", recipe, "--config", config, *paths(llama, data, tmp_path / "out"), *short)
    first, second = read_lines(tmp_path / "out/metrics.jsonl")
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-5) and second["loss"] < first["loss"] - 1e-4


def test_validation_takes_the_other_slice(llama, alpaca, tmp_path):
    held_out = ["dataset_val=${dataset}", "dataset_val.split=train[95%:]", "run_val_every_n_steps=2"]
    words = ["--config", config_file(), *paths(llama, alpaca, tmp_path), *held_out, "max_steps_per_epoch=3"]
    shardtune("run", "full_finetune_distributed", *words)
    assert [line["step"] for line in read_lines(tmp_path / "eval.jsonl")] == [0, 2, 3]
    assert resolved(tmp_path)["data.validation_split"] == "train[95%:]"


def test_built_in_configs_convert_as_torchtunes_own_do():
    theirs = configs_folder()
    listed = [line.split() for line in shardtune("ls").stdout.splitlines()[1:]]
    assert len(listed) > 100 and ["full_finetune_distributed", "llama2/7B_full"] in listed
    registry = (theirs.parents[1] / "torchtune/_recipe_registry.py").read_text()

    def compare(recipe, name):
        ours = convert(name).native
        # Three follow a later release, and are compared with its files above.
        if name in REAL or not (theirs / f"{name}.yaml").exists():
            return False
        if f'"{name}"' in registry:
            assert f'"{name}"' in registry.split(f'name="{recipe}"')[1].split("Recipe(")[0]
        real = convert(theirs / f"{name}.yaml")
        assert "unknown" not in real.fates.values()
        differing = {key for key, value in real.native.items() if ours[key] != value}
        assert differing <= {"model", "output", "objective.teacher"} and ours["model"] == real.native["model"].rstrip(
            "/"
        ), name
        return True

    some = listed if os.environ.get("ALL_CONFIGS") else listed[::9]
    assert sum(compare(recipe, name) for recipe, name in some) > len(some) / 2


def test_ls_cp_and_validate(tmp_path):
    assert "add --make-parents" in shardtune("cp", "llama2/7B_full", tmp_path / "a/b", status=2).stderr
    shardtune("cp", "llama2/7B_full", tmp_path / "a/b", "--make-parents")
    file = tmp_path / "a/b.yaml"
    assert file.read_text() == shardtune("cat", "llama2/7B_full").stdout
    assert "well-formed" in shardtune("validate", file).stdout
    file.write_text(file.read_text().replace("lr:", "rl:"))
    shardtune("cp", "-n", "llama2/7B_full", file)
    assert "the nearest valid key is optimizer.lr" in shardtune("validate", file, status=2).stderr
    assert shardtune("cp", "qwen3/4B_lora", tmp_path / "C.YML").stdout.endswith("C.YML\n")
    assert convert(tmp_path / "C.YML").has({"model": "/tmp/Qwen3-4B", "optimizer.lr": 3e-4, "lora.rank": 8})
    assert "llama2/7B_full" in shardtune("cp", "llama2/7b_ful", file, status=2).stderr


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["~dataset.split", "epochs=${batch_size}"], {"data.split": "train", "train.epochs": 2}),
        (["output_dir=${oc.env:PLACE}/${oc.env:ABSENT,a}-${seed}", "seed=4"], {"output": "here/a-4", "seed": 4}),
        (
            ["optimizer=torch.optim.SGD", "optimizer.momentum=0.5"],
            {"optimizer.name": "sgd", "optimizer.lr": 2e-5, "optimizer.weight_decay": 0},
        ),
        (
            ["clip_grad_norm=2", "optimizer.betas=[0.8, 0.9]"],
            {"train.clip": 2, "optimizer.betas": [0.8, 0.9], "optimizer.weight_decay": 0.01},
        ),
        (
            ["model=torchtune.models.llama2.qlora_llama2_7b", "model.lora_attn_modules=['k_proj']"],
            {"lora.rank": 8, "lora.quantize": "nf4", "lora.targets": ["k_proj"]},
        ),
        (
            ["model=torchtune.models.phi3.lora_phi3_mini", "model.lora_attn_modules=[q_proj,v_proj]"],
            {"lora.targets": ["qkv_proj"]},
        ),
        (
            ["--nproc", 8, "tensor_parallel_dim=2", "data_parallel_replicate_dim=2"],
            {"train.batch": 8, "parallel.replicas": 2},
        ),
        (["loss=torchtune.rlhf.loss.RSOLoss", "loss.gamma=0.3"], {"objective.name": "hinge", "objective.beta": 0.3}),
        (
            ["dataset=torchtune.datasets.instruct_dataset", "dataset.source=a/b", "dataset.column_map.input=q"],
            {"data.train": "a/b", "data.prompt": "q", "data.answer": "output", "data.train_on": "answers"},
        ),
        (
            [
                "dataset=[{_component_: torchtune.datasets.samsum_dataset}, "
                "{_component_: torchtune.datasets.samsum_dataset, source: a/b}]"
            ],
            {"data.train": ["Samsung/samsum", "a/b"], "data.prompt": "dialogue"},
        ),
        (
            ["tokenizer.prompt_template=None", "tokenizer.truncation_type=left"],
            {"data.template": "torchtune_plain", "data.keep": "end"},
        ),
        (["optimizer=torch.optim.RMSprop", "optimizer.name=adam"], {"optimizer.name": "adam"}),
        (
            ["model.use_custom_fsdp=true", "parallel.offload=disk"],
            {"parallel.sharding": "optim_grads_params", "parallel.offload": "disk"},
        ),
    ],
)
def test_overrides(overrides, expected):
    assert convert(config_file(), *overrides, env={"PLACE": "here"}).has(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["dtype=fp16"], "override 'dtype=fp16': dtype=fp16 is refused"),
        (["batch_size=two"], "batch_size is 'two', but must be a whole number"),
        (["epochs=0"], "override 'epochs=0' (epochs): train.epochs is '0'"),
        (["dataset.filter_fn=my.filter"], "runs no Python"),
        (["dataset.spilt=train"], "the nearest valid key is dataset.split"),
        (["train.stpes=2"], "the nearest valid key is train.steps"),
        (["quantizer._component_=x"], "belongs to a recipe that is not offered"),
        (["kd_ratio=0.3"], "name the teacher's folder"),
        (["kd_loss=torchtune.modules.loss.SymmetricKLLoss"], "objective.beta=0.5"),
        (["~absent"], "the config has no absent"),
        (["~optimizer"], "a component cannot be deleted"),
        (["epochs=${absent}"], "epochs refers to ${absent}, which is no key"),
        (["a=${b}", "b=x${a}"], "refers back to itself"),
        (["a.b=${a}"], "refers back to itself"),
        (["a=${oc.env:ABSENT}"], "needs the environment variable ABSENT"),
    ],
)
def test_a_bad_override_is_refused(overrides, message):
    assert message in refusal(config_file(), *overrides)


def test_what_differs_and_what_is_unknown_is_told():
    theirs = configs_folder() / "llama2/7B_full.yaml"
    converted = convert(theirs, "dataset.packed=True", "fsdp_cpu_ofload=True", "tokenizer.path=/other/t.model")
    for message in (
        "dataset.packed=True differs: a batch counts samples",
        "the nearest valid key is fsdp_cpu_offload",
        "tokenizer.path=/other/t.model differs",
        "profiler.*",
    ):
        assert message in converted.stderr


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("qat_distributed --config llama2/7B_full", "the recipe qat_distributed is not offered"),
        ("lora_finetune_distributed --config llama2/7B_full", "needs a model with adapters"),
        ("full_dpo_distributed --config llama2/7B_full", "needs DPOLoss or RSOLoss"),
        ("--nproc_per_node 2 full_finetune_single_device --config llama2/7B_full", "is for one rank"),
        ("--nnodes 1:2 --master-addr a full_finetune_distributed --config llama2/7B_full", "add --max-restarts"),
        ("full_finetune_distributed --config llama2/7B_ful", "the nearest that `shardtune ls` lists is llama2/7B_full"),
        ("full_finetune_distributed", "--config is required"),
    ],
)
def test_a_bad_command_is_refused(command, message):
    assert message in shardtune("run", *command.split(), status=2).stderr


def test_the_settings_of_an_unknown_data_set_differ_and_a_split_layer_validates():
    converted = convert(
        "llama2/7B_full", "dataset._component_=my.rows", "dataset.train_on_input=true", "data.train=a.csv"
    )
    assert converted.fates["dataset.train_on_input"] == "differing"
    assert "well-formed" in shardtune("validate", "llama2/7B_full", "tensor_parallel_dim=2").stdout
