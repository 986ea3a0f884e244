"""GRPO on the stand-in GPU. The CPU's results are compared with TRL elsewhere."""

import pytest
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
