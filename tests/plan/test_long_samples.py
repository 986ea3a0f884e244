"""Tiles, recomputation layer by layer, and offload of the layers' inputs. bench/context.py runs a real shape."""

import json

import pytest
from harness import shardtune
from reference import make_model, read_lines, read_tensors, write_lines
from shapes import config_like, shaped_like

MIB, GIB = 2**20, 2**30
TWO_THREADS = {"OMP_NUM_THREADS": "2"}  # Attention has scratch memory for each.
LONG_LORA = ["lora.rank=16", "train.batch=1", "data.max_length=16384", "train.precision=fp32"]


def plan(*arguments):
    return json.loads(shardtune("plan", *arguments, "--json", env=TWO_THREADS).stdout)


def offloads(planned):
    return planned["layout"]["parallel.offload_activations"], planned["layout"]["parallel.offload"]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """SmolLM2-135M, with room for the sample."""
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    config = config_like("SmolLM2-360M") | sizes | {"num_key_value_heads": 3, "max_position_embeddings": 16384}
    folder = tmp_path_factory.mktemp("small")
    (folder / "config.json").write_text(json.dumps(config))
    return [f"model={folder}", *LONG_LORA]


def test_the_planner_recomputes_only_as_many_layers_as_it_must(small):
    planned = plan(*small, "parallel.memory_limit=6GiB")
    count = int(planned["layout"]["train.recomputed_layers"])
    assert planned["fits"]
    assert planned["layout"]["parallel.offload_activations"] == "none"
    assert (
        plan(*small, f"train.recomputed_layers={count - 1}", "parallel.memory_limit=1TiB")["peak_host_bytes"] > 6 * GIB
    )

    everything = plan(*small, "train.recompute=true", "parallel.memory_limit=6GiB")
    assert everything["layout"]["train.recomputed_layers"] == "auto"
    assert everything["peak_host_bytes"] < 2.5 * GIB
    said = shardtune("plan", *small, "train.recompute=false", "train.recomputed_layers=3", "parallel.memory_limit=1TiB")
    assert "train.recomputed_layers has no effect" in said.stderr


def test_the_inputs_go_to_disk_before_the_weights_do(small):
    limit = plan(*small, "train.recompute=true")["peak_host_bytes"] - 1000 * MIB
    planned = plan(*small, f"parallel.memory_limit={limit}B")
    assert planned["fits"]
    assert offloads(planned) == ("disk", "none")
    assert planned["step_traffic_bytes"]["disk"] == pytest.approx(2 * 30 * 16384 * 576 * 4, rel=1e-3)


def test_lora_on_16384_tokens_fits_in_a_gibibyte(small):
    assert plan(*small, "parallel.memory_limit=1GiB")["fits"]
    assert not plan(*small, "parallel.memory_limit=1GiB", "parallel.offload_activations=none")["fits"]


def test_a_disk_too_small_for_the_inputs_asks_for_shorter_samples():
    settings = [f"model={shaped_like('Llama-3.1-70B')}", *LONG_LORA, "data.max_length=131072", "train.batch=64"]
    settings += ["train.recompute=true", "parallel.offload_activations=disk", "parallel.memory_limit=1TiB"]
    assert plan(*settings, "--nproc", 64)["obstacle"].endswith("a larger disk, or lower data.max_length")


def test_a_gpu_sends_them_to_the_host():
    settings = [f"model={shaped_like('Llama-3.2-1B')}", *LONG_LORA, "train.precision=bf16", "device=cuda"]
    planned = plan(*settings, "data.max_length=65536", "parallel.memory_limit=12GiB")
    assert planned["fits"]
    assert offloads(planned) == ("cpu", "none")
    assert planned["host_bytes"]["activations"] == pytest.approx(16 * 65536 * 2048 * 4, rel=1e-3)


def test_a_run_within_a_tight_limit_keeps_to_its_plan_and_changes_no_bit(tmp_path):
    hidden, layers, tokens = 192, 12, 2500
    sizes = {"hidden_size": hidden, "intermediate_size": 256, "num_hidden_layers": layers, "head_dim": 8}
    base = make_model(tmp_path / "base", max_position_embeddings=4096, **sizes)
    data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": [index * 7 % 97 for index in range(tokens + 1)]}])
    settings = [f"model={base}", f"data.train={data}", *LONG_LORA, "data.max_length=4096", "train.steps=2"]
    settings += ["train.micro_batch_tokens=1024", "lora.dropout=0.1", "checkpoint.every=0"]
    shardtune("train", *settings, "train.recompute=false", f"output={tmp_path / 'kept'}", env=TWO_THREADS)

    limit = plan(*settings, "train.recompute=true")["peak_host_bytes"] - MIB
    said = shardtune(
        "train", *settings, f"parallel.memory_limit={limit}B", f"output={tmp_path / 'tight'}", env=TWO_THREADS
    ).stderr
    assert "inputs go to disk" in said
    ample, finish = (read_lines(tmp_path / name / "events.jsonl")[-1] for name in ("kept", "tight"))
    assert finish["offloaded_activation_bytes"] == 2 * 2 * layers * tokens * hidden * 4
    assert finish["peak_bytes"] <= limit
    # So small a run is mostly the program, whose size depends on the CPU and is no part of the saving.
    saving = ample["planned_bytes"] - finish["planned_bytes"]
    assert ample["peak_bytes"] - finish["peak_bytes"] == pytest.approx(saving, rel=0.1)
    kept, tight = (read_tensors(tmp_path / name / "adapter") for name in ("kept", "tight"))
    assert all(tight[name].equal(kept[name]) for name in kept)
