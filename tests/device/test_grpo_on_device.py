"""GRPO on the stand-in GPU. The CPU's results are compared with TRL elsewhere."""

import shutil

import pytest
from families import make_family
from reference import read_tensors, train, write_lines
from rollouts import SAMPLING, assert_equal_policies, make_policy, prompt_rows, reward_command


@pytest.mark.parametrize("hold", ["true", "false"])
def test_two_gpus_sample_and_learn_as_one_cpu_does(hold, tmp_path):
    base = make_policy(tmp_path / "base", hidden_size=48)
    data = write_lines(tmp_path / "prompts.jsonl", prompt_rows(6))
    settings = [*SAMPLING, reward_command(tmp_path), "train.steps=4", "train.batch=3", "objective.updates=2"]
    settings += ["objective.beta=0.1", "objective.temperature=0.8", "objective.top_k=40"]
    on_cpu = train(base, data, tmp_path / "cpu", *settings)
    layout = ["device=cuda", f"parallel.hold_weights={hold}", "objective.sampling_batch=4"]
    on_gpu = train(base, data, tmp_path / "gpu", *settings, *layout, ranks=2, program="shardtune_on_stand_in")
    assert_equal_policies(on_gpu, on_cpu, read_tensors(base))


# Keys that layers share, with a window; sinks and experts; and convolutions.
@pytest.mark.parametrize(
    ("family", "config"),
    [("gemma4_text", {}), ("gpt_oss", {"num_experts_per_tok": 5}), ("lfm2", {})],
    ids=["gemma4_text", "gpt_oss", "lfm2"],
)
def test_a_cpu_that_computes_each_prompt_once_learns_as_a_gpu_that_repeats_it(family, config, tmp_path):
    base = make_family(tmp_path / "base", family, **config)
    rows = [{"input_ids": list(range(5 + number, 30 + 2 * number)), "number": number} for number in range(2, 6)]
    for file in make_policy(tmp_path / "letters").glob("tokenizer*"):
        shutil.copy(file, base)
    data = write_lines(tmp_path / "prompts.jsonl", rows)
    settings = [*SAMPLING, reward_command(tmp_path), "train.steps=2", "train.batch=2", "train.recompute=true"]
    # A group fits a micro-batch only if its prompt is shared.
    on_cpu = train(base, data, tmp_path / "cpu", *settings, "train.micro_batch_tokens=90")
    settings += ["device=cuda", "train.share_prefixes=false"]
    on_gpu = train(base, data, tmp_path / "gpu", *settings, program="shardtune_on_stand_in")
    assert all(line["shared_tokens"] > 0 for line in on_cpu.metrics)
    start = read_tensors(base)
    assert_equal_policies(on_cpu, on_gpu, {name: start[name] for name in on_gpu.weights})
