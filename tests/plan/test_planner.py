"""Predicting memory, choosing a layout and refusing what cannot fit. bench/memory.py does the real shapes."""

import json
import re
import shutil
import subprocess

import pytest
from families import make_family
from harness import BIN, shardtune, shared, shared_cases
from reference import make_model, random_rows, read_lines, train, write_lines
from second_user import as_second_user
from shapes import SHAPES, shaped_like

MIB, GIB = 2**20, 2**30


def plan(*arguments, ranks=1):
    return json.loads(shardtune("plan", *arguments, "--nproc", ranks, "--json").stdout)


@pytest.fixture(scope="module")
def medium(tmp_path_factory):
    """The arguments of a run whose state and activations outweigh the program itself."""
    folder = tmp_path_factory.mktemp("medium")
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 8192}
    base = make_model(folder / "base", initializer_range=0.02, **sizes)
    data = write_lines(folder / "rows.jsonl", random_rows(8, longest=250))
    # The second step is the first that has the optimizer's state, and later ones take no more memory.
    two_steps = ["train.batch=8", "train.epochs=2"]
    return [f"model={base}", f"data.train={data}", *two_steps, "train.precision=fp32", "checkpoint.every=0"]


def finish_of(output, *arguments, ranks=1):
    stderr = shardtune("train", *arguments, f"output={output}", "--nproc", ranks).stderr
    return read_lines(output / "events.jsonl")[-1] | {"stderr": stderr}


@pytest.mark.parametrize(
    ("ranks", "setting"),
    [(1, "train.recompute=true"), (2, "parallel.sharding=no_shard"), (2, "parallel.sharding=optim_grads_params")],
)
def test_the_plan_is_within_a_tenth_of_the_peak(medium, tmp_path, ranks, setting):
    planned = plan(*medium, setting, ranks=ranks)
    assert planned["peak_device_bytes"] == 0
    assert planned["peak_host_bytes"] == pytest.approx(
        finish_of(tmp_path, *medium, setting, ranks=ranks)["peak_bytes"], rel=0.1
    )


def test_a_step_of_one_long_pass_takes_less_memory_and_gives_the_same_weights(medium, tmp_path):
    rows = [{"input_ids": list(range(first, first + 400))} for first in range(4)]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    settings = [*medium, f"data.train={data}", "train.batch=2", "train.epochs=1", "train.precision=bf16"]
    settings += ["train.micro_batch_tokens=1024", "train.recompute=false", "train.save_dtype=fp32"]
    # Offload has neither saving.
    lean, plain = (plan(*settings, f"parallel.offload={offload}") for offload in ("none", "cpu"))
    state = sum(lean["host_bytes"][purpose] for purpose in ("weights", "gradients", "optimizer"))
    assert state < 16.5 * lean["trained_parameters"]
    assert lean["host_bytes"]["activations"] < plain["host_bytes"]["activations"] - 3 * lean["trained_parameters"]
    assert lean["peak_host_bytes"] == pytest.approx(finish_of(tmp_path / "lean", *settings)["peak_bytes"], rel=0.1)
    finish_of(tmp_path / "plain", *settings, "parallel.offload=cpu")
    first, second = ((tmp_path / run / "model/model.safetensors").read_bytes() for run in ("lean", "plain"))
    assert first == second


def test_the_plan_covers_the_kernels_of_many_sizes_of_micro_batch(medium, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", random_rows(60, longest=40))
    varied = [*medium, f"data.train={data}", "train.batch=2", "train.epochs=auto", "lora.rank=16"]
    assert plan(*varied)["peak_host_bytes"] == pytest.approx(
        finish_of(tmp_path / "run", *varied)["peak_bytes"], rel=0.1
    )


@pytest.mark.parametrize(
    ("strategy", "optimizer"),
    [
        *((strategy, "adamw") for strategy in ("no_shard", "optim", "optim_grads", "optim_grads_params")),
        *((strategy, "muon") for strategy in ("no_shard", "optim")),
    ],
)
def test_the_planned_traffic_is_what_moves(tiny, tmp_path, strategy, optimizer):
    data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": list(range(20))}] * 12)
    settings = [
        "train.steps=10",
        "train.micro_batch_tokens=1",
        "parallel.replicas=2",
        "parallel.offload=disk",
        "checkpoint.every=0",
        f"optimizer.name={optimizer}",
    ]
    train(tiny, data, tmp_path / "run", *settings, "train.recompute=false", f"parallel.sharding={strategy}", ranks=4)
    moved = read_lines(tmp_path / "run/events.jsonl")[-1]
    planned = plan(tmp_path / "run/recipe.yaml", ranks=4)["step_traffic_bytes"]
    assert 10 * planned["network"] == pytest.approx(moved["gather_bytes"] + moved["reduce_bytes"], rel=0.1)
    assert 10 * planned["disk"] == pytest.approx(moved["disk_read_bytes"] + moved["disk_written_bytes"], rel=0.1)


def test_what_a_strategy_shards_falls_as_one_over_the_ranks():
    model = f"model={shaped_like('Llama-3.2-1B')}"
    sharded = {"no_shard": [], "optim": ["optimizer"], "optim_grads": ["optimizer", "gradients"]}
    sharded["optim_grads_params"] = ["optimizer", "gradients", "weights"]
    for strategy, purposes in sharded.items():
        settings = [model, f"parallel.sharding={strategy}", "parallel.offload=none", "train.precision=bf16"]
        settings += ["data.max_length=256", "train.micro_batch_tokens=256", "train.recompute=false"]
        eight, hybrid = plan(*settings, ranks=8), plan(*settings, "parallel.replicas=2", ranks=8)
        assert eight["trained_parameters"] == 1_235_814_400
        for purpose, bytes_each in {"weights": 2, "gradients": 4, "optimizer": 12}.items():
            for planned, owners in ((eight, 8), (hybrid, 4)):
                whole = bytes_each * planned["trained_parameters"]
                assert planned["host_bytes"][purpose] == pytest.approx(
                    whole / owners if purpose in purposes else whole, rel=1e-3
                )


@pytest.mark.parametrize("name", shared_cases(SHAPES))
def test_a_published_config_has_the_plan_of_its_shape(name):
    settings = ["device=cuda", "parallel.memory_limit=80GiB"]
    real, ours = (plan(f"model={model}", *settings) for model in (shared(f"data/configs/{name}"), shaped_like(name)))
    for key in ("trained_parameters", "layout", "peak_device_bytes"):
        assert real[key] == ours[key]


def test_hardware_that_is_not_present():
    settings = [f"model={shaped_like('Llama-3.1-70B')}", "device=cuda", "parallel.memory_limit=80GiB"]
    full, lora = plan(*settings, ranks=8), plan(*settings, "lora.rank=512", ranks=8)
    assert (full["trained_parameters"], lora["trained_parameters"]) == (70_553_706_496, 6_627_000_320)
    assert (full["layout"]["parallel.offload"], lora["layout"]["parallel.offload"]) == ("cpu", "none")
    assert full["fits"] and lora["fits"]
    assert 0 < full["peak_device_bytes"] < 80 * GIB < 18 * full["trained_parameters"] / 8 < full["peak_host_bytes"]
    assert not plan(*settings, "parallel.offload=none", ranks=8)["fits"]
    text = shardtune("plan", *settings, "--nproc", 8, "--nnodes", 4).stdout
    assert all(words in text for words in ("32 GPUs", "activations", "optimizer", "traffic", "It fits"))


def test_auto_takes_the_fastest_layout_that_fits():
    settings = [
        f"model={shaped_like('SmolLM2-360M')}",
        "data.max_length=512",
        "train.precision=fp32",
        "checkpoint.every=0",
    ]
    settings += ["train.micro_batch_tokens=512"]
    chosen = []
    for limit in (64, 5, 3.6, 1):
        planned = plan(*settings, f"parallel.memory_limit={limit}GiB", ranks=2)
        assert planned["fits"] and planned["peak_host_bytes"] <= limit * GIB
        chosen.append((planned["layout"]["parallel.sharding"], planned["layout"]["parallel.offload"]))
    assert [offload for _, offload in chosen] == ["none", "none", "none", "disk"]
    assert (chosen[0][0], chosen[2][0]) == ("optim", "optim_grads_params")


def test_the_default_limit_is_a_share_of_what_is_free(tiny):
    with open("/proc/meminfo") as file:
        available = 1024 * int(re.search(r"MemAvailable: *(\d+)", file.read())[1])
    one, four = (plan(f"model={tiny}", ranks=ranks)["memory_limit_bytes"] for ranks in (1, 4))
    assert 0 < one < 1.2 * available
    assert four == pytest.approx(one / 4, rel=0.2)


def test_a_limit_beyond_the_host_is_pointed_out():
    settings = [f"model={shaped_like('Llama-3.1-70B')}", "parallel.memory_limit=5000GiB", "--nproc", 64]
    assert "parallel.memory_limit is for each rank" in shardtune("plan", *settings).stderr


def test_auto_falls_to_disk_says_so_and_keeps_the_limit(medium, tmp_path):
    finish = finish_of(tmp_path, *medium, "parallel.memory_limit=400MiB")
    assert re.search("offloads to disk.*LoRA", finish["stderr"])
    assert finish["peak_bytes"] <= 400 * MIB


def test_a_run_that_cannot_fit_is_refused_with_what_would(medium, tmp_path):
    settings = [*medium, "parallel.offload=none", "parallel.memory_limit=400MiB"]
    assert not plan(*settings)["fits"]
    message = shardtune("train", *settings, status=2, cwd=tmp_path).stderr
    assert not any(tmp_path.iterdir())
    changes, limit = re.search(r"it would fit with (.*), or with a limit of (\w+)", message).groups()
    assert changes == "parallel.offload=disk"
    assert plan(*settings, changes)["fits"] and plan(*settings, f"parallel.memory_limit={limit}")["fits"]
    assert "LoRA" in shardtune("train", *medium, "parallel.memory_limit=10MiB", status=2, cwd=tmp_path).stderr


def test_the_disk_check_counts_one_checkpoint_more_than_are_kept(tiny, token_file, tmp_path):
    settings = [f"model={tiny}", f"data.train={token_file}", f"output={tmp_path / 'run'}"]
    planned = plan(*settings, "checkpoint.keep=3")
    assert planned["disk_bytes"] == (4 * 12 + 4) * planned["trained_parameters"]
    too_many = 2 * shutil.disk_usage(tmp_path).free // (12 * planned["trained_parameters"])
    message = shardtune("train", *settings, f"checkpoint.keep={too_many}", status=2).stderr
    assert f"for {too_many + 1} checkpoints" in message and "it would fit with checkpoint.keep=" in message
    assert not any(tmp_path.iterdir())


def train_within(limit, output, *arguments, status=0, wrapper=()):
    command = [*wrapper, "prlimit", limit, BIN / "shardtune", "train", *arguments, f"output={output}"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert finished.returncode == status, finished.stderr
    assert output.exists() == (status == 0)
    return finished.stderr


@pytest.mark.parametrize(("resource", "flag", "ranks"), [("as", "v", 1), ("data", "d", 1), ("as", "v", 2)])
def test_a_run_is_planned_within_ulimit(medium, tmp_path, resource, flag, ranks):
    settings = [*medium, "train.steps=2", f"--nproc={ranks}"]
    # What the program maps varies with its libraries, so a first run has to tell.
    ample = 8 * GIB
    brief = ["data.max_length=8", "data.keep=end", "train.steps=1", "parallel.memory_limit=1000GiB"]
    said = train_within(f"--{resource}={ample}", tmp_path / "ample", *settings, *brief)
    assert "offloads" not in said
    left = int(re.search(r"memory_limit: (\d+)MiB", (tmp_path / "ample/recipe.yaml").read_text())[1]) * MIB
    taken = ample - left

    said = train_within(f"--{resource}={taken + 350 * MIB}", tmp_path / "tight", *settings)
    assert re.search(f"what `ulimit -{flag}` .* leaves, so it offloads to disk", said)
    said = train_within(f"--{resource}={taken + 50 * MIB}", tmp_path / "none", *settings, status=2)
    assert re.search(f"`ulimit -{flag}` .* leaves .*; it would fit with a higher ulimit", said)


def test_limits_on_files_are_met_before_step_1(tiny, token_file, tmp_path):
    settings = [f"model={tiny}", f"data.train={token_file}", "train.batch=4", "train.steps=2"]
    assert "more than `ulimit -f`" in train_within("--fsize=100000", tmp_path / "a", *settings, status=2)
    assert "`ulimit -n` is 16" in train_within("--nofile=16", tmp_path / "b", *settings, "--nproc=4", status=2)
    train_within("--nofile=16:40", tmp_path / "c", *settings, "--nproc=4")


def test_a_limit_on_processes_is_named(tiny, token_file, tmp_path):
    settings = [f"model={tiny}", f"data.train={token_file}"]
    # Root has no such limit.
    wrapper = [*as_second_user(), "env", f"SHARDTUNE_TOKEN_CACHE={tmp_path / 'cache'}"]
    assert "`ulimit -u`" in train_within("--nproc=1", tmp_path / "run", *settings, status=1, wrapper=wrapper)


def test_offload_to_memory_that_is_not_there_does_not_fit():
    settings = ["output=/dev/shm/run", "parallel.offload=disk", "data.max_length=256"]
    planned = plan(f"model={shaped_like('Llama-3.1-70B')}", *settings)
    assert "/dev/shm/run is kept in memory, so the run would need" in planned["obstacle"]


def test_recomputation_lowers_the_peak_on_any_number_of_ranks(medium):
    for ranks in (1, 2):
        settings = [medium[0], "train.batch=64", "data.max_length=512", "parallel.sharding=optim_grads_params"]
        on, off = (
            plan(*settings, f"train.recompute={flag}", ranks=ranks)["peak_host_bytes"] for flag in ("true", "false")
        )
        assert on < 0.9 * off


@pytest.mark.parametrize(
    "method",
    [
        "lora.rank=16 lora.dora=true lora.dropout=0.1 lora.quantize=nf4 lora.modules_to_save=lm_head train.neftune=5",
        "optimizer.name=adamw_8bit train.freeze=[embed_tokens,layers.0,layers.1]",
        "optimizer.name=muon parallel.offload=disk",
    ],
    ids=["adapter", "optimizer", "muon"],
)
def test_the_plan_holds_for_other_families_and_methods(medium, tmp_path, method):
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 8, "vocab_size": 8192}
    base = make_family(tmp_path / "base", "gemma3_text", layer_types=None, initializer_range=0.02, **sizes)
    settings = [*medium, f"model={base}", *method.split()]
    planned = plan(*settings)["peak_host_bytes"]
    assert planned == pytest.approx(finish_of(tmp_path / "run", *settings)["peak_bytes"], rel=0.1)


def test_the_plan_counts_a_block_that_runs_on_autograd(medium, tmp_path):
    sizes = {"hidden_size": 96, "n_inner": 8192, "num_hidden_layers": 1, "n_positions": 256, "vocab_size": 512}
    base = make_family(tmp_path / "base", "gpt2", initializer_range=0.02, **sizes)
    data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": list(range(256))}] * 8)
    # Its temporaries are then nearly a third of the whole.
    settings = [*medium, f"model={base}", f"data.train={data}", "train.micro_batch_tokens=2048", "lora.rank=4"]
    planned = plan(*settings)["peak_host_bytes"]
    assert planned == pytest.approx(finish_of(tmp_path / "run", *settings)["peak_bytes"], rel=0.1)
