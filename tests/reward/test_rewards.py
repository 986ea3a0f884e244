"""Rewards through the program: in a run, in its validation, and in `eval`."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import pytest
import yaml
from harness import shardtune, unwrapped
from mock_judge import ENVIRONMENT, mock_judge
from processes import is_running, training, wait_until
from reference import read_lines
from rollouts import GENERATIONS, MAX_TOKENS, SAMPLING, make_policy, prompt_rows, reward_command

ENV = ENVIRONMENT | {"SHARDTUNE_PYTHON": sys.executable}
STEPS = ["train.steps=2", "train.batch=2", "data.shuffle=false", "optimizer.lr=1e-2", "train.precision=fp32"]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return make_policy(tmp_path_factory.mktemp("models") / "policy")


@pytest.fixture
def job(policy, tmp_path):
    """The words of a short run on `rows`, in the test's folder."""

    def words(*settings, rows=None, output="run"):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows or prompt_rows(4)))
        data = [f"model={policy}", f"data.train={tmp_path / 'rows.jsonl'}", f"output={tmp_path / output}"]
        return [*data, *SAMPLING, *STEPS, *settings]

    return words


@pytest.fixture
def train(job, tmp_path):
    def run(*settings, status=0, **options):
        return unwrapped(shardtune("train", *job(*settings, **options), status=status, env=ENV, cwd=tmp_path).stderr)

    return run


def with_answers(*answers):
    return [row | {"answer": answer} for row, answer in zip(prompt_rows(len(answers)), answers, strict=True)]


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("answers", "reward"),
    [(["So.\n#### 1,200", -3, "12 apples"], "number"), (["7", "Apollo 11"], "exact_match")],
)
def test_the_default_goes_by_the_answers(train, tmp_path, answers, reward):
    train(rows=with_answers(*answers))
    assert yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["objective"]["reward"] == [reward]
    assert all(line["reward"] == line[f"rewards/{reward}"] for line in read_lines(tmp_path / "run/metrics.jsonl"))


@pytest.mark.parametrize(
    ("settings", "answers", "message"),
    [
        ([], None, "line 1.* has no answer to compare completions with"),
        (["objective.reward=[number,length]"], None, "line 1.* has no answer, which the reward 'number' needs"),
        (["objective.reward=number"], ["4", "four"], 'line 2.* has no number in its answer "four"'),
        ([], ["5", "six", "7"], 'line 2.* has no number in its answer "six", but most answers look like numbers'),
        ([], ["5", "", "7"], "line 2.* has no answer .*; fill it in, or remove the row"),
        ([], ["2,1", "0,5"], "line 1.* does not tell what is the decimal mark"),
        (["objective.reward=number"], ["4", "10:01"], 'line 2.* has no single plain number in its answer "10:01"'),
        (
            ["objective.reward=length", "data.validation=rows.jsonl", "eval.best=exact_match"],
            None,
            "line 1.* has no answer for the metric 'exact_match'",
        ),
        (["objective.reward=accuracy"], None, "objective.reward has 'accuracy'; use exact_match, number"),
        (["objective.reward=pattern"], None, "set objective.reward_pattern"),
        (["objective.reward=judge"], None, "needs eval.judge_url"),
        (["objective.reward=json", "objective.reward_weights=[1,-2]"], None, "has 2 weights; give one for each"),
        (["objective.reward=absent.py:f"], None, "there is no file absent.py"),
        (["objective.reward=python:f"], None, "a function that is passed in Python"),
        (["objective.reward_command=no-such-grader --fast"], None, "there is no program no-such-grader"),
        (["objective.reward_command=rows.jsonl"], None, "rows.jsonl is not executable"),
        (
            ["objective.reward=json", "data.validation=rows.jsonl", "eval.best=loss"],
            None,
            "use one of reward, rewards/json",
        ),
    ],
)
def test_rewards_that_cannot_work_are_refused_before_the_run_begins(train, tmp_path, settings, answers, message):
    assert re.search(message, train(*settings, rows=answers and with_answers(*answers), status=2))
    assert not (tmp_path / "run/run.json").exists()


FRAGILE = """
import json, os, sys
print("the grader is up", file=sys.stderr)
for line in sys.stdin:
    heard = json.loads(line)
    fails = heard["row"]["number"] == 2 and os.path.exists("broken")
    print(float("nan") if fails else sum(heard["completion_ids"]) % 7, flush=True)
"""


def test_a_failure_stops_all_ranks_with_a_checkpoint_and_the_mended_run_equals_an_unbroken_one(train, tmp_path):
    settings = ["--nproc", "2", reward_command(tmp_path, FRAGILE)]
    assert train(*settings, output="whole").count("the grader is up") == 1
    (tmp_path / "broken").touch()
    assert re.search(r"rows.jsonl, line 3.*: the reward 'command' gave NaN", train(*settings, status=1))
    assert (tmp_path / "run/checkpoints/step-1").is_dir()
    (tmp_path / "broken").unlink()
    train(*settings, "objective.reward_timeout=5min")
    assert weights(tmp_path / "run") == weights(tmp_path / "whole")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_program_that_hangs_ends_with_the_run_and_so_do_its_children(job, tmp_path, how):
    ids = tmp_path / "ids"
    command = f"objective.reward_command=sleep 600 & read -r line; echo $$ $! > {ids}; wait"
    with training(*job(command)) as process:
        wait_until(lambda: ids.exists() and ids.read_text().endswith("\n"))
        os.kill(process.pid, how)
        process.wait(timeout=60)
        wait_until(lambda: not any(map(is_running, ids.read_text().split())))
        assert how == signal.SIGKILL or "stopped by a signal" in process.stderr.read()


FUNCTIONS = """
import asyncio
from helper import SCALE

def letters(prompts, completions, completion_ids, number, trainer_state, log_metric, log_extra, **rest):
    print("this is not a reply")
    assert prompts == [prompts[0]] * len(completions) and trainer_state.max_steps == 2
    log_metric("step", trainer_state.global_step)
    log_extra("row", number)
    return [SCALE * len(text) for text in completions]

async def odd(completion_ids, number):
    await asyncio.sleep(0)
    return [1 if own % 2 else None for own in number]

def wrong(completions, **columns):
    return [1 / 0 for _ in completions]
"""


def write_functions(folder):
    (folder / "my code").mkdir()
    (folder / "my code/helper.py").write_text("SCALE = 3")
    (folder / "my code/graders.py").write_text(FUNCTIONS)


def test_functions_are_named_by_their_file_and_validation_and_eval_score_greedy_completions(train, tmp_path):
    write_functions(tmp_path)
    rewards = "objective.reward=[my code/graders.py:letters, my code/graders.py:odd, length]"
    validation = ["data.validation=rows.jsonl", "eval.answers=3", "eval.patience=5", "train.eval_every=1"]
    train("--nproc", "2", rewards, "objective.reward_weights=[1,0.5,2]", *validation)
    run = tmp_path / "run"
    assert [line["logged/step"] for line in read_lines(run / "metrics.jsonl")] == [0, 1]
    assert yaml.safe_load((run / "recipe.yaml").read_text())["eval"]["best"] == "reward"

    lines = read_lines(run / "eval.jsonl")
    best = max(line["reward"] for line in lines[1:])
    assert lines[-1]["reward"] == best and "loss" not in lines[-1]
    predictions = read_lines(run / f"predictions/step-{lines[-1]['step']}.jsonl")
    asked = shardtune("generate", run, "--input", tmp_path / "rows.jsonl", "--max-tokens", MAX_TOKENS).stdout
    greedy = [json.loads(line)["answer"] for line in asked.splitlines()[:3]]
    assert [row["answer"] for row in predictions] == [text.strip() for text in greedy]
    assert [row["rewards/odd"] for row in predictions] == [None, 1, None]
    assert [row["notes"] for row in predictions] == [{"row": number} for number in range(3)]
    for row in predictions:
        total = row["rewards/letters"] + 0.5 * (row["rewards/odd"] or 0) + 2 * row["rewards/length"]
        assert row["reward"] == pytest.approx(total)
    assert best == pytest.approx(sum(row["reward"] for row in predictions) / 3)

    (tmp_path / "my code/graders.py").write_text(FUNCTIONS.replace("max_steps == 2", "max_steps == 0"))
    scored = shardtune("eval", run, "--json", rewards, "eval.answers=3", env=ENV, cwd=tmp_path)
    assert json.loads(scored.stdout)["reward"] == pytest.approx(best)


def test_a_function_that_fails_is_named_with_the_row(train, tmp_path):
    write_functions(tmp_path)
    printed = train("objective.reward=my code/graders.py:wrong", status=1)
    assert re.search(r"rows.jsonl, line \d.*: the reward 'wrong' raised ZeroDivisionError: division by zero", printed)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("g = 1", "is no function of mine.py"),
        ("import absent", "is in mine.py, whose import raised ModuleNotFoundError"),
        ("raise SystemExit(3)", "could not be imported, as its Python exited with the status 3"),
    ],
)
def test_a_function_that_cannot_be_imported_is_refused_and_no_row_is_blamed(train, tmp_path, source, message):
    (tmp_path / "mine.py").write_text(source)
    printed = train("--nproc", "2", "objective.reward=mine.py:f", status=2)
    assert f"objective.reward: 'f' {message}" in printed and "rows.jsonl, line" not in printed


def test_a_key_that_a_row_lacks_is_none_and_a_validation_without_a_reward_says_so(train, tmp_path):
    (tmp_path / "mine.py").write_text("def f(tag, **rest): return tag")
    rows = prompt_rows(4)
    rows[3]["tag"] = 2
    settings = ["objective.reward=mine.py:f", "data.validation=rows.jsonl", "eval.answers=2"]
    printed = train(*settings, rows=rows)
    assert [line.get("reward") for line in read_lines(tmp_path / "run/metrics.jsonl")] == [None, 2]
    assert "every completion of this validation was declined by f" in printed
    assert "validation without a score after step 2" in printed
    assert "there is no score" in shardtune("eval", "run", *settings, status=1, env=ENV, cwd=tmp_path).stderr


def test_text_metrics_accept_any_member_of_a_list_and_leave_out_rows_without_an_answer(policy, tmp_path):
    def score(answers):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in with_answers(*answers)))
        settings = ["objective.name=grpo", "objective.reward=[exact_match,length]", "objective.max_tokens=6"]
        settings += ["data.validation=rows.jsonl", "eval.metrics=[exact_match,bleu]", "--predictions", "out.jsonl"]
        scores = json.loads(shardtune("eval", policy, "--json", *settings, cwd=tmp_path).stdout)
        return scores, [row["answer"] for row in read_lines(tmp_path / "out.jsonl")]

    _, written = score(["x"] * 8)
    answers = [None] * 8
    first, second, *_ = (i for i, text in enumerate(written) if text)
    answers[first], answers[second] = ["x", written[first]], ["x", "y"]
    scores, _ = score(answers)
    assert (scores["exact_match"], scores["rewards/exact_match"]) == (0.5, 0.5)
    assert scores["sentence_bleu"] == pytest.approx(50)


def test_a_file_with_semicolons_has_decimal_commas_if_its_answers_tell(policy, tmp_path):
    def run(*answers, status):
        (tmp_path / "rows.csv").write_text("Question;Answer\n" + "".join(f"a b;{text}\n" for text in answers))
        settings = ["objective.name=grpo", "objective.max_tokens=2", "data.validation=rows.csv"]
        return shardtune("eval", policy, *settings, status=status, cwd=tmp_path)

    assert "rewards/number" in run("1,250", "2,1", "1.234,5", status=0).stdout
    assert re.search('line 3.* has no clear number in its answer "1,250"', unwrapped(run(4, "1,250", status=2).stderr))


def test_a_run_from_elsewhere_starts_no_program_unless_the_user_names_it(train, job, tmp_path):
    command = "objective.reward_command=touch started; while read -r line; do echo 2; done"
    train(command, "objective.reward=length", "data.validation=rows.jsonl")
    run = shutil.move(tmp_path / "run", tmp_path / "downloaded")
    started = Path(tmp_path / "started")
    started.unlink()
    for model in (run, run / "checkpoints/step-2"):
        refusal = unwrapped(shardtune("eval", model, status=2, cwd=tmp_path).stderr)
        assert f"if you trust it, add '{command}'" in refusal
    assert "rewards/json" in shardtune("eval", run, "objective.reward=json", "--show", 1, cwd=tmp_path).stdout
    (tmp_path / "answers.csv").write_text("prompt,answer\na,b\n")
    as_text = ["objective.name=cross_entropy", "data.validation=answers.csv"]
    assert "perplexity" in shardtune("eval", run, *as_text, cwd=tmp_path).stdout
    shardtune("generate", run, "--prompt", "a", "--max-tokens", 2, cwd=tmp_path)
    shardtune("train", *job("objective.reward=json", f"model={run}"), cwd=tmp_path)
    forbidden = {"SHARDTUNE_NO_REWARD_CODE": 1}
    assert (
        "runs a program"
        in shardtune("train", run / "recipe.yaml", "output=again", status=2, env=forbidden, cwd=tmp_path).stderr
    )
    assert not started.exists()
    assert json.loads(shardtune("eval", run, "--json", command, cwd=tmp_path).stdout)["rewards/command"] == 2


def judged_by(judge):
    return ["objective.reward=[judge,length]", f"eval.judge_url={judge.url}", "eval.judge_model=wise"]


def test_a_completion_without_a_verdict_is_left_out_and_does_not_count_as_zero(train, tmp_path):
    unclear = prompt_rows(4)[1]["prompt"]
    with mock_judge(lambda request: "Hm." if f"\n{unclear}\n" in request.text else "SCORE: 8") as judge:
        printed = train(*judged_by(judge), "objective.reward_weights=[1,0]")
    assert len(judge.requests) == 4 * GENERATIONS and "<reference>" not in judge.requests[0].text
    assert re.search('line 2.*: the judge gave no score, but "Hm."', printed)
    lines = read_lines(tmp_path / "run/metrics.jsonl")
    assert [(line["reward"], line.get("judge_failures")) for line in lines] == [(8, GENERATIONS), (8, None)]


@pytest.mark.parametrize(("reply", "message"), [((404, "gone"), "failed: .* answered 404"), ("Fine.", "got no number")])
def test_a_judge_that_fails_stops_the_run(train, reply, message):
    with mock_judge(lambda _: reply) as judge:
        assert re.search(rf"line \d.*: the reward 'judge' {message}", train(*judged_by(judge), status=1))
