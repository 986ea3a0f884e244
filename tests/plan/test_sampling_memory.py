"""What the planner gives to sampling: the cache, and copies of the weights for a round."""

import json
from pathlib import Path

import pytest
from harness import shardtune
from reference import read_lines, write_lines
from rollouts import SAMPLING, make_policy, prompt_rows, reward_command

SHARDED = "parallel.sharding=optim_grads_params"


def plan(*arguments, ranks=1):
    return json.loads(shardtune("plan", *arguments, "--nproc", ranks, "--json").stdout)


def limit(size):
    return f"parallel.memory_limit={size // 1024}KiB"


@pytest.fixture(scope="module")
def medium(tmp_path_factory):
    """The arguments of a run whose weights, in 4 bytes each, are a large part of its memory."""
    folder = tmp_path_factory.mktemp("medium")
    base = make_policy(folder / "base", hidden_size=480, intermediate_size=2048, num_hidden_layers=8)
    data = write_lines(folder / "prompts.jsonl", prompt_rows(4))
    steps = ["train.batch=2", "train.steps=1", "train.precision=fp32", "lora.rank=4", "checkpoint.every=0"]
    steps += ["train.recompute=true", "train.micro_batch_tokens=64", "train.micro_batches_per_pass=1"]
    return [f"model={base}", f"data.train={data}", *SAMPLING, reward_command(folder), *steps]


@pytest.mark.parametrize(("ranks", "setting"), [(2, SHARDED), (1, "train.precision=int8")])
def test_the_plan_counts_the_copies_that_a_round_reads(medium, tmp_path, ranks, setting):
    planned = plan(*medium, setting, ranks=ranks)
    assert planned["sampling"] == {"texts_at_once": 8 // ranks, "holds_weights": True}
    share = 2 if ranks == 2 else 9 / 8 / 4
    assert planned["host_bytes"]["held"] == pytest.approx(share * planned["host_bytes"]["weights"], rel=0.05)
    assert plan(*medium, setting, "parallel.hold_weights=false", ranks=ranks)["host_bytes"]["held"] == 0

    def peak(hold):
        output = tmp_path / hold
        shardtune("train", *medium, setting, f"parallel.hold_weights={hold}", f"output={output}", "--nproc", ranks)
        return read_lines(output / "events.jsonl")[-1]["peak_bytes"]

    taken = peak("auto")
    assert taken <= planned["peak_host_bytes"]
    # The peaks move in huge pages of 2 MiB, a few at a time.
    assert taken - peak("false") == pytest.approx(planned["host_bytes"]["held"], abs=8 * 2**20)


def test_frozen_bf16_weights_are_packed_for_many_texts_if_they_fit(medium):
    def planned(*settings):
        # AMX reads no packed weights, so it is left unused.
        arguments = [*medium, "train.precision=bf16", "objective.generations=80", "objective.sampling_batch=160"]
        return json.loads(shardtune("plan", *arguments, *settings, "--json", env={"SHARDTUNE_VECTORS": "AVX2"}).stdout)

    roomy = planned()
    copy = roomy["host_bytes"]["held"]
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        assert copy == 0
        return
    assert copy == pytest.approx(roomy["host_bytes"]["weights"], rel=0.1)
    tight = planned(limit(roomy["peak_host_bytes"] - copy // 2))
    assert tight["fits"] and tight["peak_host_bytes"] == roomy["peak_host_bytes"] - copy
    for setting in ("objective.sampling_batch=8", "parallel.hold_weights=false"):
        assert planned(setting)["host_bytes"]["held"] == 0


def test_weights_that_do_not_fit_are_streamed(medium):
    roomy = plan(*medium, SHARDED, ranks=2)
    tight = limit(roomy["peak_host_bytes"] - roomy["host_bytes"]["held"] // 2)
    said = shardtune("plan", *medium, SHARDED, tight, "--nproc", 2)
    assert "the weights gathered for each token" in " ".join(said.stdout.split())
    assert "It fits." in said.stdout
    assert "much slower" in said.stderr
    insisting = plan(*medium, SHARDED, tight, "parallel.hold_weights=true", "parallel.offload=none", ranks=2)
    assert not insisting["fits"]


def test_fewer_texts_are_sampled_at_once_before_anything_is_offloaded(medium, tmp_path):
    many = [*medium, "objective.generations=32"]
    roomy = plan(*many)
    assert roomy["sampling"]["texts_at_once"] == 64
    tight = limit(roomy["peak_host_bytes"] - roomy["host_bytes"]["cache"] * 6 // 10)
    fewer = plan(*many, tight)
    assert fewer["fits"] and fewer["layout"]["parallel.offload"] == "none"
    assert fewer["sampling"]["texts_at_once"] == 16
    given = plan(*many, tight, "objective.sampling_batch=64", "parallel.offload=none")
    assert "objective.sampling_batch=16" in given["obstacle"]

    assert "samples 16 at once" in shardtune("train", *many, tight, f"output={tmp_path}").stderr
    assert "sampling_batch: 16" in (tmp_path / "recipe.yaml").read_text()


def test_a_copy_of_a_runs_recipe_is_not_held_to_its_small_batch_or_its_optimizers_momentum(medium, tmp_path):
    shardtune("train", *medium, f"output={tmp_path / 'first'}")
    copy = [tmp_path / "first/recipe.yaml", f"output={tmp_path / 'copy'}"]
    assert plan(*copy, "train.batch=4")["sampling"]["texts_at_once"] == 16
    shardtune("train", *copy, "optimizer.name=muon")
    assert "momentum: 0.95" in (tmp_path / "copy/recipe.yaml").read_text()


def test_a_result_whose_base_fits_only_in_nf4_is_not_streamed_for_its_score(medium, tmp_path):
    qlora = [*medium, "lora.quantize=nf4", "data.validation=0.25"]

    def is_scored_as_saved(output, *settings):
        said = shardtune("train", *qlora, *settings, f"output={output}").stderr
        last = read_lines(output / "eval.jsonl")[-1]
        assert last["step"] == 1
        assert ("fits in memory only in NF4" in said) != ("result" in last)
        return "result" in last

    assert is_scored_as_saved(tmp_path / "roomy")
    assert not is_scored_as_saved(tmp_path / "tight", limit(plan(*qlora)["peak_host_bytes"] + 16 * 2**20))


def test_a_run_that_samples_nothing_holds_nothing(medium, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": "a", "answer": "b"}] * 4)
    settings = [medium[0], f"data.train={data}", SHARDED]
    said = shardtune("plan", *settings, "parallel.hold_weights=true", "--nproc", 2, "--json")
    assert json.loads(said.stdout)["host_bytes"]["held"] == 0
    assert "parallel.hold_weights has no effect" in said.stderr
    answering = plan(*settings, f"data.validation={data}", "eval.metrics=exact_match", ranks=2)
    assert answering["sampling"]["holds_weights"] and answering["host_bytes"]["held"] > 0
