"""`eval RUN` keeps the run's objective on any file, and takes another without the run's settings."""

import json

import pytest
from chat_data import write_jsonl
from harness import shardtune, unwrapped
from letters import text_rows
from rollouts import SAMPLING, make_policy

ROWS = [row | {"label": i % 2 == 0} for i, row in enumerate(text_rows(10, "question", "answer"))]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return make_policy(tmp_path_factory.mktemp("models") / "policy")


@pytest.fixture
def train(policy, tmp_path):
    def run(*settings, rows=ROWS):
        data = write_jsonl(tmp_path / "rows.jsonl", rows)
        common = ["train.steps=1", "train.batch=2", "optimizer.lr=1e-2", f"output={tmp_path / 'run'}"]
        shardtune("train", f"model={policy}", f"data.train={data}", *common, *settings)
        return tmp_path / "run"

    return run


def scores(run, *settings):
    return json.loads(shardtune("eval", run, "--json", *settings).stdout)


@pytest.mark.parametrize("objective", ["grpo", "kto", "distill"])
def test_other_names_of_columns_give_the_same_scores(train, policy, tmp_path, objective):
    settings = {
        "grpo": [*SAMPLING, "objective.reward=length"],
        "kto": [],
        "distill": [f"objective.teacher={policy}", "objective.answers=student", "objective.max_tokens=8"],
    }
    run = train(f"objective.name={objective}", *settings[objective])
    renamed = [{"prompt": row["question"], "completion": row["answer"], "label": row["label"]} for row in ROWS]
    other = write_jsonl(tmp_path / "other.jsonl", renamed)
    assert scores(run, f"data.validation={other}") == scores(run, f"data.validation={tmp_path / 'rows.jsonl'}")


def test_another_objective_scores_the_rows_that_the_run_held_out(train, tmp_path):
    rows = text_rows(10, "question", "answer")
    run = train(*SAMPLING, "objective.reward=length", "objective.beta=0.1", "data.validation=0.3", rows=rows)
    held = {json.loads(line)["prompt"] for line in (run / "predictions/step-1.jsonl").read_text().splitlines()}
    file = write_jsonl(tmp_path / "held.jsonl", [row for row in rows if row["question"].strip() in held])
    as_text = "objective.name=cross_entropy"
    named = shardtune("eval", run, "--json", as_text, f"data.validation={file}")
    assert "warning" not in named.stderr
    assert scores(run, as_text) == json.loads(named.stdout)

    write_jsonl(tmp_path / "rows.jsonl", rows[1:])
    assert "not the samples that the run held out" in unwrapped(shardtune("eval", run, as_text, status=2).stderr)
