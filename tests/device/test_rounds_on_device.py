"""Rounds of sampling from NF4 codes on the stand-in GPU."""

import pytest
from methods import moved_adapter
from reference import load_model, read_lines, read_tensors, train, write_lines
from rollouts import SAMPLING, assert_equal_policies, make_policy, prompt_rows, reward_command


@pytest.mark.parametrize(("ranks", "layout"), [(2, "parallel.hold_weights=true"), (1, "parallel.hold_weights=false")])
def test_offloaded_codes_give_the_cpus_completions(ranks, layout, tmp_path):
    base = make_policy(tmp_path / "base", hidden_size=64, intermediate_size=128, num_attention_heads=4, head_dim=16)
    start = moved_adapter(tmp_path / "start", load_model(base))
    data = write_lines(tmp_path / "prompts.jsonl", prompt_rows(4))
    settings = [*SAMPLING, reward_command(tmp_path), "train.steps=2", "train.batch=2", "objective.max_tokens=4"]
    settings += [f"lora.init={start}", "lora.quantize=nf4"]
    on_cpu = train(base, data, tmp_path / "cpu", *settings)
    options = {"ranks": ranks, "program": "shardtune_on_stand_in", "env": {"STAND_IN_TRACE": tmp_path / "trace"}}
    on_gpu = train(base, data, tmp_path / "gpu", *settings, "device=cuda", "parallel.offload=cpu", layout, **options)
    assert_equal_policies(on_gpu, on_cpu, read_tensors(start))
    # Each GPU's start-up check launches it four times.
    assert [line.get("kernel") for line in read_lines(tmp_path / "trace")].count("Nf4Matmul") > 4 * ranks
