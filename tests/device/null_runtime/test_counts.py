"""Launches, waits and collectives at full size, under the real libtorch_cuda. Any invalid call fails its test."""

import math
import shutil
import sys
from collections import Counter

import null_gpu
import pytest
from footprint import write_zeros
from gpu_scaling import compute_seconds, scaling_cells, step_seconds
from measure import write_lines
from null_gpu import CAPPED, LAUNCHES, METHODS, ONE_PASS, TOKENS, WITH_SINKS, launches, launches_of_layers, steps
from random_data import token_rows
from random_weights import MODELS, base_shapes, write_config
from vocabularies import VOCABULARY, byte_level_tokenizer, prose

slow = pytest.mark.slow_gpu_path

LLAMA = MODELS["Llama-3.1-8B"]
MISTAKES = """
from ctypes import CDLL, byref, c_size_t, c_void_p
cuda, memory, kernel, blas = CDLL(None), c_void_p(), c_void_p(), c_void_p()
cuda.cudaMalloc(byref(memory), c_size_t(64))
cuda.cudaMemsetAsync(memory, 0, c_size_t(65), None)
cuda.cuModuleGetFunction(byref(kernel), None, b"tall")
cuda.cuLaunchKernel(kernel, 1, 65536, 1, 32, 1, 1, 0, None, None, None)
cuda.cublasCreate_v2(byref(blas))
cuda.cublasSgemm_v2(blas, 0, 0, 4, 4, 4, None, memory, 3, memory, 4, None, memory, 4)
cuda.cudnnCreate(None)
"""


def with_depth(config, layers):
    return config | {"num_hidden_layers": layers}


def of_kind(calls, kind):
    return [call for call in calls if call.kind == kind]


def test_the_runtime_names_each_invalid_call():
    with pytest.raises(RuntimeError) as refusal:
        null_gpu.run(sys.executable, "-S", "-c", MISTAKES)
    assert str(refusal.value).splitlines()[-4:] == [
        "cuBLAS fp32 to fp32, 4 x 4 x 4 needs leading dimensions that hold a column",
        "cudnnCreate needs a definition in tests/device/null_runtime",
        "memset needs operands that lie within allocations on the device",
        "tall needs a grid within CUDA's limits",
    ]


@pytest.mark.parametrize(("method", "most"), [("all weights", 45), ("QLoRA with dropout", 100)])
def test_a_dense_layer_takes_few_launches(method, most):
    layer = launches_of_layers(LLAMA, *METHODS[method])
    assert layer.total() <= most, layer
    assert sum(count for name, count in layer.items() if name.startswith("cuBLAS")) >= 8, layer
    assert layer["shardtune_ActivateBackward"] == 1, layer


def test_the_products_of_a_step_are_those_of_the_model():
    """Three for each weight and token, which also shows that nothing escapes the count."""
    config = with_depth(LLAMA, 2)
    matrices = [shape for name, shape in base_shapes(config).items() if len(shape) == 2 and "embed" not in name]
    operations = sum(call.amount for call in of_kind(steps(config, *ONE_PASS).step, "matmul"))
    assert operations == pytest.approx(6 * TOKENS * sum(map(math.prod, matrices)), rel=0.01)


@pytest.mark.parametrize("ranks", [1, 64])
def test_the_host_waits_once_in_a_step(ranks):
    trace = steps(with_depth(LLAMA, 4), *ONE_PASS, f"train.batch={3 * ranks}", ranks=ranks)
    assert trace.waits == 1
    assert not of_kind(trace.step, "memory")


def test_a_step_on_512_gpus_makes_the_calls_of_one_on_8():
    sharded = [*ONE_PASS, "parallel.sharding=optim_grads_params", "parallel.replicas=1"]
    few, many = (steps(with_depth(LLAMA, 4), *sharded, ranks=ranks) for ranks in (8, 512))
    assert len(of_kind(many.step, "collective")) == len(of_kind(few.step, "collective"))
    assert launches(many.step).total() == pytest.approx(launches(few.step).total(), rel=0.02)
    assert len(of_kind(many.step, "message")) <= 3 * len(of_kind(few.step, "message"))
    sent = sum(call.amount for call in of_kind(many.step, "collective")) * 511 / 512
    assert sent == pytest.approx(many.plan["step_traffic_bytes"]["network"], rel=0.01)


def test_collectives_overlap_with_compute_unless_told_not_to():
    """By the order of the streams and events. On a network this slow, traffic takes half as long as compute."""
    sharded = [*ONE_PASS, "parallel.sharding=optim_grads_params", "parallel.replicas=1"]
    ratios = []
    for overlap in ("true", "false"):
        step = steps(LLAMA, *sharded, f"parallel.overlap={overlap}", ranks=16).step
        compute = sum(compute_seconds(call) for call in step if call.kind in LAUNCHES)
        ratios.append(step_seconds(step, ranks=16, replicas=1, network=150e9) / compute)
    assert ratios[0] < 1.1 and ratios[1] > 1.4


@slow
def test_the_benchmark_models_a_step_on_many_hosts():
    layout, _, _, _, from_host, compute, fast, slow_network = scaling_cells(steps(LLAMA, ranks=512), 512)
    assert layout == "optim_grads_params, 64 replicas"
    # Each host's GPUs all-reduce the fp32 gradients between them.
    weights = sum(map(math.prod, base_shapes(LLAMA).values()))
    assert float(from_host) * 1e9 == pytest.approx(2 * 4 * weights * 63 / 64, rel=0.01)
    seconds = [float(cell.split()[0]) for cell in (compute, fast, slow_network)]
    assert seconds[0] < seconds[1] < float(from_host) / 25 < seconds[2]


@pytest.mark.parametrize(
    ("config", "most"),
    [
        pytest.param(CAPPED, 220, id="capped"),
        pytest.param(WITH_SINKS | {"num_local_experts": 2, "num_experts_per_tok": 1}, 110, id="sinks, two experts"),
        pytest.param(MODELS["Qwen3-30B-A3B"], 480, id="128 experts"),
    ],
)
def test_other_layers_take_few_launches_at_8k_tokens(config, most):
    """Of two layers, since they have a window in turn."""
    layers = launches_of_layers(config, layers=2)
    assert layers.total() <= 2 * most, layers


@slow
@pytest.mark.parametrize("capability", [75, 80, 89, 100, 120])
@pytest.mark.parametrize("config", [LLAMA, CAPPED, WITH_SINKS], ids=["dense", "capped", "sinks and experts"])
def test_other_gpus_make_no_invalid_call(config, capability):
    trace = steps(with_depth(config, 2), *METHODS["QLoRA with dropout"], gpu={"CAPABILITY": capability})
    assert of_kind(trace.step, "matmul")


def write_zero_model(folder, config):
    write_zeros(write_config(folder, config) / "model.safetensors", base_shapes(config))
    return shutil.copytree(byte_level_tokenizer(), folder, dirs_exist_ok=True)


@pytest.fixture(scope="module")
def small_model(tmp_path_factory):
    """With few enough weights for the program to read and save."""
    config = with_depth(MODELS["SmolLM2-135M"], 2) | {"vocab_size": VOCABULARY}
    return config, write_zero_model(tmp_path_factory.mktemp("zeros"), config)


@pytest.mark.parametrize(("method", "ranks"), [("QLoRA with dropout", 1), pytest.param("all weights", 2, marks=slow)])
def test_the_program_takes_the_steps_that_are_counted(small_model, tmp_path, method, ranks):
    config, folder = small_model
    data = write_lines(tmp_path / "rows.jsonl", token_rows(VOCABULARY, 3 * ranks, TOKENS, TOKENS))
    settings = [*ONE_PASS, *METHODS[method], f"train.batch={ranks}"]
    train = ["shardtune", "train", f"model={folder}", f"data.train={data}", *settings, "--nproc", ranks]
    shorter, longer = (null_gpu.run(*train, f"train.steps={count}") for count in (2, 3))
    assert "warning" not in longer.messages
    counted = steps(config, *settings, ranks=ranks)
    assert (launches(longer.calls) - launches(shorter.calls)).total() == ranks * launches(counted.step).total()
    assert longer.peak_bytes <= counted.plan["peak_device_bytes"] - counted.plan["device_bytes"]["program"]


def test_generation_takes_few_launches_for_all_its_texts(small_model, tmp_path):
    _, folder = small_model
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "Say more. " * count} for count in range(1, 17)])
    generate = ["shardtune", "generate", folder, "--input", prompts]
    shorter, longer = (null_gpu.run(*generate, "--max-tokens", count) for count in (4, 5))
    token = launches(longer.calls) - launches(shorter.calls)
    # Beside the model's pass, choosing the tokens takes one kernel and the upload of its settings.
    sampling = Counter({"shardtune_SampleTokens": 1, "copy to the device": 1})
    assert sampling <= token
    assert (token - sampling).total() <= 50, token
    assert any("flash_fwd" in name for name in token), token
    assert not any(name.startswith("cuBLAS fp32") for name in token), token


@slow
@pytest.mark.parametrize("method", ["all weights", "QLoRA with dropout"])
def test_a_whole_run_fits_a_gpu_with_just_the_planned_memory(tmp_path, method):
    """It loads, validates, generates and saves, and its micro-batches have many sizes."""
    config = with_depth(MODELS["Llama-3.2-1B"], 2) | {"vocab_size": VOCABULARY}
    folder = write_zero_model(tmp_path / "model", config)
    rows = [{"prompt": prose(10 + 97 * row, seed=row), "answer": prose(20, seed=row)} for row in range(24)]
    settings = [f"model={folder}", f"data.train={write_lines(tmp_path / 'rows.jsonl', rows)}", *METHODS[method]]
    settings += ["data.validation=0.2", "eval.metrics=bleu", "eval.max_tokens=3", "train.batch=4", "train.steps=5"]
    settings += ["parallel.memory_limit=80GiB"]
    plan = null_gpu.run("shardtune", "plan", "--json", *settings).plan
    planned = plan["peak_device_bytes"] - plan["device_bytes"]["program"]
    assert "saved" in null_gpu.run("shardtune", "train", *settings, gpu={"BYTES": planned}).messages
