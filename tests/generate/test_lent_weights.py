"""Which form of the weights a run's sampling reads. held_round_test.cc has the equalities."""

import json

import pytest
from harness import shardtune
from reference import train, write_lines
from rollouts import SAMPLING, make_policy, prompt_rows, reward_command


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return make_policy(folder, hidden_size=64, intermediate_size=128, num_attention_heads=4)


@pytest.mark.parametrize(
    ("setting", "kernel"),
    [("lora.quantize=nf4", "product, from codes"), ("train.precision=int8", "int8 product, rounded ahead")],
)
def test_a_round_reads_the_fewest_bytes(base, tmp_path, setting, kernel):
    data = write_lines(tmp_path / "prompts.jsonl", prompt_rows(2))
    settings = [*SAMPLING, reward_command(tmp_path), "train.steps=1", "train.batch=2", "lora.rank=4", setting]
    train(base, data, tmp_path / "run", "--profile", *settings)
    [rank] = json.loads((tmp_path / "run/profile.json").read_text())["ranks"]
    assert kernel in {one["name"] for one in rank["kernels"]}


def test_generate_gives_the_same_text_in_int8_whether_or_not_it_holds_the_weights(base):
    command = ["generate", base, "train.precision=int8", "--prompt", "abc", "--temperature=1", "--seed=3"]
    layouts = [[], ["parallel.hold_weights=false"], ["parallel.offload=disk"]]
    layouts.append(["parallel.offload=disk", "parallel.hold_weights=true"])
    said = [shardtune(*command, *layout) for layout in layouts]
    assert said[0].stdout.strip()
    assert {(one.stdout, one.stderr) for one in said} == {(said[0].stdout, "")}
