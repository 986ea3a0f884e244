"""`device=cuda` through the program, whose GPU here is the stand-in of tests/device/stand_in."""

import json
import shutil
from collections import Counter

import pytest
import torch
from harness import ROOT, shardtune
from reference import (
    assert_equal_runs,
    load_model,
    make_adapter,
    make_model,
    random_rows,
    read_lines,
    read_tensors,
    train,
    train_reference,
    write_lines,
)
from replay import replay
from replicas import free_port

PROGRAM = "shardtune_on_stand_in"
STEPS = ["train.steps=3", "train.batch=4", "train.micro_batch_tokens=60", "device=cuda"]
ROWS = random_rows(12, longest=40)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its heads suit flash attention."""
    return make_model(tmp_path_factory.mktemp("base"), hidden_size=48, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_lines(tmp_path_factory.mktemp("data") / "tokens.jsonl", ROWS)


@pytest.fixture(scope="module")
def reference(base):
    return train_reference(load_model(base), ROWS, steps=3, batch=4, weight_decay=0.1)


def traced(path):
    return {"program": PROGRAM, "env": {"STAND_IN_TRACE": path}}


def operators(path):
    return [line["op"] for line in read_lines(path)]


def calls(path):
    """Counts our kernels by name, and all else by operator."""
    return Counter(line.get("kernel", line["op"]) for line in read_lines(path))


@pytest.mark.parametrize(("offload", "ranks"), [("none", 2), ("cpu", 2), ("disk", 1)])
def test_training_matches_transformers(base, data, reference, tmp_path, offload, ranks):
    settings = [*STEPS, "optimizer.weight_decay=0.1", f"parallel.offload={offload}", "checkpoint.every=1"]
    settings += ["parallel.sharding=optim_grads_params"]
    result = train(base, data, tmp_path / "run", *settings, ranks=ranks, **traced(tmp_path / "trace"))
    assert_equal_runs(result, reference, read_tensors(base))
    assert f"layout: {ranks} GPU" in result.stderr
    assert ("all_gather" in operators(tmp_path / "trace")) == (ranks > 1)


def test_a_run_goes_from_a_gpu_to_a_cpu_and_back(base, data, tmp_path):
    settings = [*STEPS, "optimizer.schedule=constant"]
    for steps, device in [(1, "cuda"), (2, "cpu"), (3, "cuda")]:
        result = train(base, data, tmp_path, *settings, f"train.steps={steps}", f"device={device}", program=PROGRAM)
    assert "resuming from" in result.stderr
    wanted = train_reference(load_model(base), ROWS, steps=3, batch=4, schedule="constant")
    assert_equal_runs(result, wanted, read_tensors(base))


@pytest.fixture(scope="module")
def bf16_trace(base, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bf16")
    settings = [*STEPS, "train.precision=auto", "device=auto", "optimizer.weight_decay=0.1"]
    result = train(base, data, folder / "run", *settings, **traced(folder / "trace"))
    return result, folder / "trace"


CUDA_ONLY = ["baddbmm.dtype_out", "_flash_attention_forward", "_flash_attention_backward"]


def test_auto_takes_the_gpu_in_bf16_with_flash_attention(bf16_trace, reference):
    result, trace = bf16_trace
    assert "layout: 1 GPU, nothing to shard; bf16 matmuls" in result.stderr
    assert {f"aten::{name}" for name in CUDA_ONLY} <= set(operators(trace))
    for got, want in zip(result.metrics, reference.metrics, strict=True):
        assert got["loss"] == pytest.approx(want["loss"], rel=2e-2)
        assert got["grad_norm"] == pytest.approx(want["grad_norm"], rel=2e-2)


def test_every_call_fits_its_schema_and_gives_the_shapes_of_its_meta_form(bf16_trace):
    assert {f"aten::{name}" for name in CUDA_ONLY} < replay(bf16_trace[1])


def test_the_list_of_cuda_only_calls_is_whole():
    lines = [line for file in ROOT.glob("src/**/*.*") for line in file.read_text().splitlines()]
    headers = {line.split("/")[-1].removesuffix(".h>") for line in lines if "<ATen/ops/_" in line}
    # The experts' one has a form for every device.
    assert headers == {name for name in CUDA_ONLY if name.startswith("_")} | {"_grouped_mm"}


def test_a_step_waits_once_and_takes_few_calls_for_each_unit(base, data, tmp_path):
    def calls_in(steps):
        trace = tmp_path / f"trace-{steps}"
        settings = [*STEPS, f"train.steps={steps}", "train.batch=2", "checkpoint.every=0", "parallel.sharding=optim"]
        train(base, data, tmp_path / str(steps), *settings, ranks=2, **traced(trace))
        return calls(trace)

    each = {name: count / 2 / 2 for name, count in (calls_in(4) - calls_in(2)).items()}
    assert each["wait"] == 1
    # The embedding, the layers and the final norm.
    units = 2 + json.loads((base / "config.json").read_text())["num_hidden_layers"]
    assert [each[name] for name in ("all_gather", "reduce_scatter", "SumSquares", "AdamW")] == [units] * 4


QLORA = ["lora.quantize=nf4", "train.steps=2"]


@pytest.fixture(scope="module")
def qlora_on_cpu(base, data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("qlora")
    start = make_adapter(folder / "start", base)
    return start, train(base, data, folder / "run", *STEPS, *QLORA, f"lora.init={start}", "device=cpu")


@pytest.mark.parametrize("layout", ["offload=none", "offload=disk", "bucket_size=2048"])
def test_the_gpu_quantises_the_base(base, data, qlora_on_cpu, bf16_trace, tmp_path, layout):
    start, wanted = qlora_on_cpu
    settings = [*STEPS, *QLORA, f"lora.init={start}", "parallel.sharding=optim_grads_params", f"parallel.{layout}"]
    result = train(base, data, tmp_path / "run", *settings, ranks=2, **traced(tmp_path / "trace"))
    assert_equal_runs(result, wanted, read_tensors(start))
    # Each rank's shard of a layer takes one launch. The other run has only those of the check at start-up.
    launches = calls(tmp_path / "trace")["Quantise"] / 2 - calls(bf16_trace[1])["Quantise"]
    assert launches == json.loads((base / "config.json").read_text())["num_hidden_layers"]


def test_eval_generate_and_merge_use_the_gpu(chat_model, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", chat_model, use_dora=True)
    text = write_lines(tmp_path / "text.jsonl", [{"prompt": "Hello", "answer": "Good day"}])

    def on_both(command):
        trace = tmp_path / "trace"
        trace.write_text("")
        results = [shardtune(*command("cpu"), **traced(trace)).stdout]
        assert operators(trace) == []
        results.append(shardtune(*command("cuda"), **traced(trace)).stdout)
        assert any("mm" in name for name in operators(trace))
        return results

    evaluate = ["eval", adapter, f"data.validation={text}", "train.precision=fp32", "--json"]
    on_cpu, on_gpu = on_both(lambda device: [*evaluate, f"device={device}"])
    assert json.loads(on_gpu)["loss"] == pytest.approx(json.loads(on_cpu)["loss"], rel=1e-5)
    generate = ["generate", adapter, "--prompt=Hi", "--max-tokens=5", "train.precision=fp32"]
    on_cpu, on_gpu = on_both(lambda device: [*generate, f"device={device}"])
    assert on_gpu == on_cpu != ""
    on_both(lambda device: ["merge", chat_model, adapter, tmp_path / device, f"--device={device}"])
    torch.testing.assert_close(read_tensors(tmp_path / "cuda"), read_tensors(tmp_path / "cpu"))


def test_a_plan_measures_the_gpu_and_its_link(base, data, tmp_path):
    arguments = [f"model={base}", f"data.train={data}", *STEPS, f"output={tmp_path / 'run'}", "--json"]
    measuring = {"SHARDTUNE_SPEEDS": None, "XDG_CACHE_HOME": tmp_path}
    on_device, offloaded = (
        json.loads(shardtune("plan", *arguments, f"parallel.offload={to}", program=PROGRAM, env=measuring).stdout)
        for to in ("none", "cpu")
    )
    assert on_device["seconds"] > 0 and offloaded["seconds"] > 0
    (kept,) = (tmp_path / "shardtune/speeds").glob("*.json")
    assert [kind for kind, seconds in json.loads(kept.read_text())["seconds"].items() if seconds == 0] == [
        "fp32_matmul"
    ]


def test_the_planner_goes_by_the_gpus_free_memory(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    sizes = {"hidden_size": 1536, "head_dim": 256, "intermediate_size": 4096, "num_hidden_layers": 8}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | sizes))

    def plan(free_bytes):
        arguments = [f"model={tmp_path}", "data.max_length=128", f"output={tmp_path / 'run'}", "--json"]
        return json.loads(
            shardtune("plan", *arguments, program=PROGRAM, env={"STAND_IN_FREE_BYTES": free_bytes}).stdout
        )

    roomy, tight = plan(20 << 30), plan(3 << 30)
    assert roomy["memory_limit_bytes"] == 19 << 30
    assert (roomy["layout"]["parallel.offload"], tight["layout"]["parallel.offload"]) == ("none", "cpu")
    assert tight["fits"]
    assert 0 < tight["peak_device_bytes"] < 3 << 30 < roomy["peak_device_bytes"]


@pytest.mark.parametrize(
    ("program", "arguments", "message"),
    [
        (
            "shardtune",
            [],
            "device is cuda, but this build has no CUDA; the wheel has, as has `./run build-cuda`; to compute",
        ),
        (PROGRAM, ["--nproc=5"], "this host has 4 GPUs for 5 ranks, each of which needs its own"),
        (PROGRAM, ["lora.rank=2", "train.precision=int8"], "int8, which only CPUs have kernels for"),
    ],
)
def test_what_a_gpu_cannot_do_is_refused(base, data, tmp_path, program, arguments, message):
    recipe = [f"model={base}", f"data.train={data}", f"output={tmp_path / 'run'}", "device=cuda"]
    assert message in shardtune("train", *recipe, *arguments, program=program, status=2).stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("gpus", "ranks", "limit"), [(4, 2, "15.2 GiB"), (1, 1, "7.6 GiB")])
def test_local_replicas_spread_over_the_gpus_and_plan_for_their_memory(base, data, tmp_path, gpus, ranks, limit):
    arguments = [f"model={base}", f"data.train={data}", f"output={tmp_path / 'run'}", *STEPS, "--local-replicas=2"]
    env = {"STAND_IN_TRACE": tmp_path / "trace", "STAND_IN_GPUS": gpus}
    log = shardtune("train", *arguments, "--nproc", ranks, program=PROGRAM, env=env).stderr
    assert {line["gpu"] for line in read_lines(tmp_path / "trace") if line["op"] == "select"} == set(range(gpus))
    assert log.count(f"on each GPU, of {limit}") == 2


def test_torchrun_cannot_put_two_ranks_on_one_gpu(base, data, tmp_path):
    env = {"STAND_IN_GPUS": 1, "RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    recipe = [f"model={base}", f"data.train={data}", f"output={tmp_path / 'run'}", "device=cuda"]
    assert "this host has 1 GPU for 2 ranks" in shardtune("train", *recipe, program=PROGRAM, env=env, status=2).stderr


def test_other_verbs_refuse_a_gpu_that_is_not_there(base, data, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", base)
    for command in (
        ["eval", base, f"data.validation={data}", "device=cuda"],
        ["merge", base, adapter, tmp_path / "out", "--device=cuda"],
    ):
        assert "device is cuda, but this build has no CUDA" in shardtune(*command, status=2).stderr


def test_each_rank_logs_the_use_of_its_gpu(base, data, tmp_path):
    shardtune(
        "train", f"model={base}", f"data.train={data}", f"output={tmp_path}", *STEPS, "--nproc", 2, program=PROGRAM
    )
    lines = read_lines(tmp_path / "usage.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3]
    weight_bytes = sum(tensor.numel() for tensor in read_tensors(base).values()) * 4
    for line in lines:
        assert len(line["gpu_bytes"]) == 2 and min(line["gpu_bytes"]) > weight_bytes
        assert len(line["gpu_busy"]) == 2 and all(share is None or 0 <= share <= 1 for share in line["gpu_busy"])
