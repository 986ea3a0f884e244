"""`train --profile`, and through its counts the work that a step leaves out."""

import json
import re
from collections import Counter

import pytest
from harness import BIN, shardtune
from hosts import two_hosts
from reference import make_adapter, make_model, random_rows, train, write_lines

HIDDEN, WIDE, KEYS, VOCABULARY, LAYERS = 64, 96, 32, 301, 3


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its sizes let q, k and v share one product."""
    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDE, "num_attention_heads": 4, "num_hidden_layers": LAYERS}
    return make_model(tmp_path_factory.mktemp("model"), **sizes)


def profile(model, rows, folder, *overrides, ranks=1):
    """Every rank's figures, with the kernels by name. Each step has all the rows."""
    data = write_lines(folder / "rows.jsonl", rows)
    train(
        model, data, folder / "run", "--profile", "train.steps=1", f"train.batch={len(rows)}", *overrides, ranks=ranks
    )
    figures = json.loads((folder / "run/profile.json").read_text())["ranks"]
    return [rank | {"kernels": {kernel["name"]: kernel for kernel in rank["kernels"]}} for rank in figures]


def answered(prompt, answer, first=0):
    """Rows that have the same first id share a prefix."""
    ids = list(range(first, first + prompt + answer))
    return {"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]}


def test_the_table_and_the_trace_show_kernels_peers_and_disk(tiny, token_file, tmp_path):
    settings = ["train.steps=4", "parallel.offload=disk", "parallel.overlap=false"]
    run = train(tiny, token_file, tmp_path / "run", "--profile", *settings, ranks=2)
    for row in ("product, forward", "attention_backward", "adamw", "waiting on peers", "waiting on disk", "whole step"):
        assert re.search(rf"^  {row} +[\d.]+ +[\d.]+%", run.stderr, re.M), run.stderr

    figures = json.loads((tmp_path / "run/profile.json").read_text())
    assert figures["version"] == 1
    assert len(figures["ranks"]) == 2
    for rank in figures["ranks"]:
        assert rank["steps"] == 3
        assert rank["waiting_on_peers"] > 0
        assert rank["waiting_on_disk"] > 0
        # Negative if any time were counted twice.
        assert 0 < rank["other"] < rank["seconds"]

    spans = [
        event for event in json.loads((tmp_path / "run/trace.json").read_text())["traceEvents"] if event["ph"] == "X"
    ]
    assert Counter(span["pid"] for span in spans if span["name"] == "step") == {1: 4, 2: 4}
    assert {span["cat"] for span in spans} >= {"kernel", "peers", "disk"}
    # Perfetto drops a span that overlaps another of its thread without lying inside it.
    open_ends = {}
    for span in sorted(spans, key=lambda span: (span["ts"], -span["dur"])):
        ends = [end for end in open_ends.get(span["tid"], []) if end > span["ts"] + 0.002]
        assert all(span["ts"] + span["dur"] <= end + 0.002 for end in ends), span
        open_ends[span["tid"]] = [*ends, span["ts"] + span["dur"]]

    plain = train(tiny, token_file, tmp_path / "plain", *settings, ranks=2)
    assert (plain.folder / "model.safetensors").read_bytes() == (run.folder / "model.safetensors").read_bytes()
    assert not (tmp_path / "plain/trace.json").exists()


def test_a_layer_takes_four_products_and_the_last_skips_the_prompt(model, tmp_path):
    [rank] = profile(model, [answered(50, 10), answered(30, 5, first=1)], tmp_path)
    tokens, trained = 59 + 34, 15
    before_attention = HIDDEN * (HIDDEN + 2 * KEYS)
    after_attention = HIDDEN * (HIDDEN + 3 * WIDE)
    weights_by_rows = LAYERS * before_attention * tokens + after_attention * ((LAYERS - 1) * tokens + trained)
    for name in ("product, forward", "product, backward", "product, weight gradient"):
        assert rank["kernels"][name]["calls"] == 4 * LAYERS + 1
        assert rank["kernels"][name]["operations"] == 2 * (weights_by_rows + HIDDEN * VOCABULARY * trained)


def test_the_backward_pass_stops_at_the_lowest_trained_weight(model, tmp_path):
    top = {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [LAYERS - 1]}
    adapter = make_adapter(tmp_path / "adapter", model, **top)
    [rank] = profile(model, [answered(20, 20)], tmp_path, f"lora.init={adapter}")
    assert rank["kernels"]["attention"]["calls"] == LAYERS
    assert rank["kernels"]["attention_backward"]["calls"] == 1
    # The head, and the top layer but for its input's gradient.
    assert rank["kernels"]["product, backward"]["calls"] == 1 + 3


def test_lora_hands_its_additions_to_the_frozen_weights_product(model, tmp_path):
    [rank] = profile(model, [answered(20, 20)], tmp_path, "lora.rank=4")
    # Each group's A on the way up, and each module's B on the way down.
    assert rank["kernels"]["product, LoRA or bias"]["calls"] == (4 + 7) * LAYERS


def test_ranks_are_balanced_by_tokens_not_by_samples(model, tmp_path):
    rows = [answered(0, 121), *(answered(0, 21, first) for first in range(1, 7))]
    ranks = profile(model, rows, tmp_path, ranks=2)
    assert len({rank["kernels"]["product, forward"]["operations"] for rank in ranks}) == 1


@pytest.mark.parametrize("settings", [[], ["lora.rank=8", "train.precision=int8"]])
def test_a_steady_step_touches_no_new_memory(model, tmp_path, settings):
    [rank] = profile(model, random_rows(16, longest=200), tmp_path, "train.steps=12", *settings)
    # A step works on thousands of pages. The profile's own record takes a few.
    assert rank["page_faults"] / rank["steps"] < 40


def test_a_finished_run_has_no_profile_to_write(tiny, token_file, tmp_path):
    settings = [f"model={tiny}", f"data.train={token_file}", f"output={tmp_path}", "train.steps=1"]
    shardtune("train", *settings)
    shardtune("train", *settings, "--profile")
    assert not (tmp_path / "profile.json").exists()


def test_a_profile_that_cannot_be_written_costs_no_result(tiny, token_file, tmp_path):
    train(tiny, token_file, tmp_path, "train.steps=1")
    (tmp_path / "trace.json/in-the-way").mkdir(parents=True)
    run = train(tiny, token_file, tmp_path, "train.steps=2", "--profile")
    assert "the profile was not saved" in run.stderr
    assert len(run.metrics) == 2


def test_the_flag_on_one_host_profiles_both(tiny, token_file, tmp_path):
    recipe = [f"model={tiny}", f"data.train={token_file}", f"output={tmp_path / 'run'}", "train.steps=2"]
    command = [BIN / "shardtune", "train", *recipe, "--nnodes=2", "--nproc=1", "--master-addr=alpha"]
    with two_hosts(tmp_path) as (alpha, beta):
        for process in [alpha.start(*command, "--node-rank=0"), beta.start(*command, "--node-rank=1", "--profile")]:
            process.ends()
    assert [bool(rank["kernels"]) for rank in json.loads((tmp_path / "run/profile.json").read_text())["ranks"]] == [
        True
    ] * 2
