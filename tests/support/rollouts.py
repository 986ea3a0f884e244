"""A tiny model whose completions end at many lengths, prompts for it, and a reward program that keeps what it hears."""

import json
import shlex
import sys
from dataclasses import replace

import pytest
from letters import make_letters_model, text_rows
from reference import assert_equal_runs, edit_json

STOP_TOKENS = [2, *range(60, 72)]
GENERATIONS, MAX_TOKENS = 4, 12
SAMPLING = ["objective.name=grpo", f"objective.generations={GENERATIONS}", f"objective.max_tokens={MAX_TOKENS}"]

# It declines some completions, and gives those of one row in six no signal.
RULE = "1.0 if row['number'] % 6 == 1 else None if ids[0] % 7 == 0 else sum(ids) % 5 / 2"
PROGRAM = f"""
import json, os, sys
for line in sys.stdin:
    heard = json.loads(line)
    if "RECORD" in os.environ:
        with open(os.environ["RECORD"], "a") as record:
            record.write(line)
    row, ids = heard["row"], heard["completion_ids"]
    print(json.dumps({RULE}), flush=True)
"""


def reward_of(row, ids):
    return eval(RULE, {"row": row, "ids": ids})


def make_policy(folder, **config):
    make_letters_model(folder, **config)
    edit_json(folder / "generation_config.json", eos_token_id=STOP_TOKENS)
    return folder


def prompt_rows(count):
    return [row | {"number": number} for number, row in enumerate(text_rows(count, "prompt"))]


def reward_command(folder, program=PROGRAM):
    """The setting for a program in `folder`."""
    script = folder / "reward.py"
    script.write_text(program)
    return "objective.reward_command=" + shlex.join([sys.executable, "-I", str(script)])


def recorded(record):
    """The ids of each row's completions, in order."""
    groups = {}
    for heard in map(json.loads, record.read_text().splitlines()):
        groups.setdefault(heard["row"]["number"], []).append(heard["completion_ids"])
    return groups


def assert_equal_policies(run, reference, start):
    """GRPO's loss is what is left of terms near 1 that cancel, so it is compared on their scale."""
    for key in (
        "loss",
        "reward",
        "reward_std",
        "kl",
        "clipped",
        "completion_tokens",
        "cut_off",
        "no_signal",
        "entropy",
    ):
        got, want = ([line.get(key) for line in one.metrics] for one in (run, reference))
        if key == "loss" or any(value is not None for value in want):
            assert got == pytest.approx(want, rel=1e-4, abs=1e-5), key
    but_for_loss = (replace(one, metrics=[line | {"loss": 1} for line in one.metrics]) for one in (run, reference))
    assert_equal_runs(*but_for_loss, start)
