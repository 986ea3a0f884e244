"""Reward functions that are passed to `train`."""

import asyncio
import functools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from rollouts import make_policy, prompt_rows
from trl.rewards import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return make_policy(tmp_path_factory.mktemp("models") / "policy")


@pytest.fixture
def train(api, policy):
    def run(rewards, rows=None, objective=None, **settings):
        return api.train(
            policy,
            rows or prompt_rows(4),
            objective={"name": "grpo", "generations": 4, "max_tokens": 12, "reward": rewards, **(objective or {})},
            **{"train": {"steps": 2, "batch": 2}, "data.shuffle": False, "output": "run", "quiet": True, **settings},
        )

    return run


def test_functions_are_called_as_trl_calls_them_once_for_each_group_in_any_layout(api, train):
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in prompt_rows(4)]
    calls, loops = [], set()

    def spy(prompts, completions, completion_ids, number, trainer_state, **_):
        signal.alarm(0)
        assert threading.current_thread() is threading.main_thread()
        calls.append((trainer_state.global_step, number, prompts, completions, completion_ids))
        return np.array([len(completion[0]["content"]) for completion in completions])

    async def later(number, factor, **_):
        loops.add(asyncio.get_running_loop())
        return [factor if own % 2 else None for own in number]

    theirs = [think_format_reward, get_soft_overlong_punishment(12, 8), get_repetition_penalty_reward(1)]
    rewards = [spy, functools.partial(later, factor=2), lambda completions, **_: [1] * 4, "length", *theirs]
    run = train(rewards, rows)
    alone, calls = sorted(calls), []
    assert [(step, number) for step, number, *_ in alone] == [(row // 2, [row] * 4) for row in range(4)]
    assert [call[2] for call in alone] == [[row["prompt"]] * 4 for row in rows]
    assert {(message["role"], len(message)) for call in alone for (message,) in call[3]} == {("assistant", 2)}
    for line in run.metrics:
        step = [call for call in alone if call[0] == line["step"] - 1]
        columns = {"completions": step[0][3] + step[1][3], "completion_ids": step[0][4] + step[1][4]}
        for function in theirs:
            assert line[f"rewards/{function.__name__}"] == pytest.approx(np.mean(function(**columns)))
        assert (line["rewards/later"], line["rewards/lambda"]) == (2, 1)
        means = [value for name, value in line.items() if name.startswith("rewards/")]
        assert len(means) == 7 and line["reward"] == pytest.approx(sum(means) - 1)

    train(rewards, rows, nproc=2, output="two")
    assert sorted(calls)[:2] == alone[:2] and len(calls) == 4 and len(loops) == 1
    assert api.evaluate(run, rows, objective={"reward": rewards[1]}, quiet=True)["reward"] == 2


def test_samples_and_plan_take_the_same_objective(api, policy):
    objective = {"name": "grpo", "reward": [think_format_reward], "max_tokens": 12}
    rows = prompt_rows(4)
    assert rows[0]["prompt"] in str(api.samples(policy, rows, objective=objective))
    assert api.plan(policy, rows, objective=objective, quiet=True)["fits"]


def test_an_exception_stops_the_run_with_the_row_and_the_same_functions_continue_it(api, train):
    broken = True

    def fragile(number, **_):
        if broken and number[0] == 2:
            raise KeyError("solution")
        return range(4)

    with pytest.raises(api.RunError, match=r"line 3.*: the reward 'fragile' raised KeyError: 'solution'") as failure:
        train([fragile])
    assert isinstance(failure.value.__cause__, KeyError) and Path("run/checkpoints/step-1").is_dir()
    with pytest.raises(api.InputError, match=r"has objective.reward \[python:fragile\], not \[length\]"):
        train(["length"])
    with pytest.raises(api.InputError, match="pass it again"):
        api.train(recipe="run/recipe.yaml")
    broken = False
    assert [line["reward"] for line in train(fragile).metrics] == [1.5, 1.5]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ([0, 1, float("nan"), 1], "gave NaN"),
        ([1], "returned 1 values for 4"),
        (1.0, "returned 1.0"),
        ("abcd", "returned 'abcd'"),
    ],
)
def test_what_is_no_list_of_finite_numbers_stops_the_run(api, train, returned, message):
    with pytest.raises(api.RunError, match=f"the reward 'lambda' {message}"):
        train([lambda **_: returned])


@pytest.mark.parametrize("on_main_thread", [True, False])
def test_a_function_that_hangs_is_given_up(api, train, on_main_thread):
    released = threading.Event()

    def stuck(**_):
        released.wait()

    call = functools.partial(train, [stuck], objective={"reward_timeout": "100ms"})
    with ThreadPoolExecutor() as pool, pytest.raises(api.RunError, match=r"the reward 'stuck' gave no answer in 0\.4s"):
        call() if on_main_thread else pool.submit(call).result()
    released.set()


def test_an_interrupt_inside_a_function_saves_and_is_raised(train):
    def interrupted(number, **_):
        if number[0] == 2:
            raise KeyboardInterrupt
        return range(4)

    with pytest.raises(KeyboardInterrupt):
        train([interrupted])
    assert Path("run/checkpoints/step-1").is_dir()
