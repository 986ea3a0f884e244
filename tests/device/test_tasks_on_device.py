"""Objectives, evaluation and sampling on the stand-in GPU. The CPU's results are compared with PyTorch elsewhere."""

import json
import shutil

import pytest
import torch
from families import load_eager, make_family
from harness import shardtune
from letters import make_letters_model, stopped_after, text_rows
from reference import assert_equal_runs, make_adapter, read_lines, read_tensors, train, write_lines
from replay import replay
from transformers import AutoTokenizer

ON_GPU = {"program": "shardtune_on_stand_in"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_letters_model(tmp_path_factory.mktemp("letters"), hidden_size=48)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rows = [row | {"label": i % 3} for i, row in enumerate(text_rows(12, "prompt", "chosen", "rejected"))]
    return write_lines(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.mark.parametrize(
    "settings",
    [
        ["objective.name=dpo", "parallel.offload=cpu"],
        ["objective.name=ipo", "lora.init={adapter}"],
        ["objective.name=classification"],
        [
            "data.answer=chosen",
            "data.label=none",
            "objective.average=sample",
            "eval.metrics=bleu",
            "eval.max_tokens=6",
            "eval.batch=2",
        ],
    ],
    ids=lambda settings: settings[0],
)
def test_an_objective_trains_resumes_and_is_scored(base, data, settings, tmp_path):
    adapter = make_adapter(tmp_path / "adapter", base) if "lora.init={adapter}" in settings else None
    settings = [setting.format(adapter=adapter) for setting in settings]
    steps = [
        "train.steps=3",
        "train.batch=4",
        "train.micro_batch_tokens=70",
        "checkpoint.every=2",
        "train.eval_every=0",
    ]
    steps += ["data.validation=0.3", *settings]
    on_cpu = train(base, data, tmp_path / "cpu", *steps, "parallel.offload=none")
    first = train(base, data, tmp_path / "first", *steps, "device=cuda", ranks=2, **ON_GPU)
    output = stopped_after(2, tmp_path / "first", tmp_path / "gpu")
    on_gpu = train(base, data, output, *steps, "device=cuda", ranks=2, **ON_GPU)
    assert "2 GPUs" in first.stderr
    assert "resuming from" in on_gpu.stderr
    # A new head has moved from about nothing.
    start = {name: 0 * weight for name, weight in on_cpu.weights.items()} | read_tensors(adapter or base)
    assert_equal_runs(on_gpu, on_cpu, {name: start[name] for name in on_cpu.weights})

    want = read_lines(tmp_path / "cpu/eval.jsonl")
    assert read_lines(output / "eval.jsonl") == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in want]
    answers = [
        [one.get("answer") for one in read_lines(run / "predictions/step-3.jsonl")]
        for run in (output, tmp_path / "cpu")
    ]
    assert answers[0] == answers[1]

    metrics = [setting for setting in settings if setting.startswith("eval.")]
    exact = ["device=cuda", "train.precision=fp32"]
    scored = shardtune("eval", output / "checkpoints/step-3", *exact, *metrics, "--json", **ON_GPU)
    scores = json.loads(scored.stdout) | {"step": 3}
    assert {name: scores[name] for name in want[-1]} == pytest.approx(want[-1], rel=1e-4, abs=1e-5)


def test_a_chat_samples_the_same_text(base, tmp_path):
    command = ["chat", base, "--max-tokens", 12, "--top-p", 0.9, "--repetition-penalty", 1.2, "train.precision=fp32"]
    traced = ON_GPU | {"env": {"STAND_IN_TRACE": tmp_path / "trace"}}
    on_cpu = shardtune(*command, stdin="one\ntwo\n").stdout
    assert len(on_cpu) > 12
    assert shardtune(*command, "device=cuda", stdin="one\ntwo\n", **traced).stdout == on_cpu
    assert any("mm" in line["op"] for line in read_lines(tmp_path / "trace"))


def with_letters(folder, family, base, **config):
    model = make_family(folder, family, vocab_size=106, pad_token_id=0, bos_token_id=1, eos_token_id=2, **config)
    for file in [*base.glob("tokenizer*"), *base.glob("chat_template*")]:
        shutil.copy(file, model)
    return model


def calls_of(trace, operator):
    return [line["arguments"] for line in read_lines(trace) if line["op"] == operator]


# A window, and then also sinks. Every expert is chosen, so that rounding cannot change a choice.
@pytest.mark.parametrize(
    ("family", "config"),
    [("mistral", {"head_dim": 8, "sliding_window": 6}), ("gpt_oss", {"num_experts_per_tok": 5})],
    ids=["mistral", "gpt_oss"],
)
def test_generation_takes_bf16_and_flash_attention_over_its_cache(base, tmp_path, family, config):
    model = with_letters(tmp_path / "model", family, base, initializer_range=0.1, **config)
    prompt = list(range(10, 30))
    request = {"prompts": [prompt], "max_tokens": 6, "logprobs": 0}
    options = ON_GPU | {"env": {"STAND_IN_TRACE": tmp_path / "trace"}, "stdin": json.dumps(request) + "\n"}
    events = map(json.loads, shardtune("chat", model, "--json", **options).stdout.splitlines())
    tokens = [token for event in events for token in event.get("tokens", [])]
    ids = AutoTokenizer.from_pretrained(base).convert_tokens_to_ids([token["token"] for token in tokens])
    with torch.no_grad():
        want = load_eager(model)(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    assert [token["logprob"] for token in tokens] == pytest.approx(want[range(6), ids].tolist(), abs=0.03)

    most_queries = {arguments[5] for arguments in calls_of(tmp_path / "trace", "aten::_flash_attention_forward")}
    assert most_queries == {1, len(prompt)}
    assert "aten::_flash_attention_forward" in replay(tmp_path / "trace")


@pytest.mark.parametrize(("capability", "takes_bf16"), [(80, True), (75, False)])
def test_eval_takes_bf16_where_the_gpu_has_it(base, data, tmp_path, capability, takes_bf16):
    command = ["eval", base, f"data.validation={data}", "data.answer=chosen", "data.label=none", "--json"]
    want = json.loads(shardtune(*command).stdout)["loss"]
    env = {"STAND_IN_TRACE": tmp_path / "trace", "STAND_IN_CAPABILITY": str(capability)}
    got = json.loads(shardtune(*command, env=env, **ON_GPU).stdout)["loss"]
    assert got == pytest.approx(want, rel=1e-2 if takes_bf16 else 1e-5)
    assert bool(calls_of(tmp_path / "trace", "aten::_flash_attention_forward")) == takes_bf16


@pytest.mark.parametrize("family", ["gemma2", "qwen3_next", "nemotron_h"])
def test_texts_that_advance_together_are_the_cpus(base, tmp_path, family):
    model = with_letters(tmp_path / "model", family, base, dtype=torch.bfloat16)
    rows = write_lines(tmp_path / "rows.jsonl", text_rows(4, "prompt"))
    command = ["generate", model, "--input", rows, "--max-tokens", 6, "train.precision=fp32"]
    on_cpu = shardtune(*command).stdout
    assert len({json.loads(line)["answer"] for line in on_cpu.splitlines()}) > 1
    assert shardtune(*command, "device=cuda", **ON_GPU).stdout == on_cpu


def test_tokens_are_drawn_on_the_gpu_as_on_the_cpu(base, tmp_path):
    request = {"prompts": ["Once upon", "a"], "n": 3, "max_tokens": 5, "seed": 1}
    request |= {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.2}
    command, line = ["chat", base, "--json", "train.precision=fp32"], json.dumps(request) + "\n"
    options = ON_GPU | {"env": {"STAND_IN_TRACE": tmp_path / "trace"}, "stdin": line}
    assert shardtune(*command, "device=cuda", **options).stdout == shardtune(*command, stdin=line).stdout
    assert any(name.startswith("aten::sort") for name in replay(tmp_path / "trace"))
