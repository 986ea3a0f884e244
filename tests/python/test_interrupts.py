"""A script that is interrupted or killed while it trains, and its progress on a terminal."""

import json
import os
import signal
import time
from contextlib import suppress

import pytest
from processes import is_running, ranks_of, steps_logged, wait_until
from python_package import script
from reference import read_lines


def endless(letters, rows, **settings):
    return f"""
import shardtune
try:
    shardtune.train({str(letters)!r}, {rows}, output="run", train={{"steps": 10**6}}, **{settings})
except BaseException as error:
    print(type(error).__name__, len(list(shardtune.Run("run").folder.glob("checkpoints/*"))), error)
"""


def assert_saved_once(output):
    step = steps_logged(output)
    events = read_lines(output / "events.jsonl")
    assert [(event["event"], event["step"]) for event in events] == [("save", step), ("stop", step)]
    assert json.loads((output / f"checkpoints/step-{step}/manifest.json").read_text())["step"] == step


@pytest.mark.parametrize("send", [os.killpg, os.kill], ids=["terminal", "python alone"])
def test_an_interrupt_saves_and_then_raises(letters, rows, tmp_path, send):
    with script(endless(letters, rows, nproc=2), tmp_path) as python:
        wait_until(lambda: steps_logged(tmp_path / "run") > 1)
        send(python.pid, signal.SIGINT)
        printed, messages = python.communicate(timeout=60)
    assert printed == "KeyboardInterrupt 1 \n"
    assert f"run/checkpoints/step-{steps_logged(tmp_path / 'run')}" in messages and "error" not in messages
    assert_saved_once(tmp_path / "run")


def test_a_second_interrupt_gives_up(letters, rows, tmp_path):
    with script(endless(letters, rows), tmp_path) as python:
        wait_until(lambda: steps_logged(tmp_path / "run") > 1)
        (program,) = ranks_of(python)
        os.kill(program, signal.SIGSTOP)  # As a save that takes too long.
        while is_running(program):
            python.send_signal(signal.SIGINT)
            time.sleep(0.3)
        assert python.communicate(timeout=60)[0] == "KeyboardInterrupt 0 \n"


def test_a_signal_to_the_program_alone_is_an_exception_of_its_own(letters, rows, tmp_path):
    with script(endless(letters, rows), tmp_path) as python:
        wait_until(lambda: steps_logged(tmp_path / "run") > 1)
        os.kill(ranks_of(python)[0], signal.SIGTERM)
        printed = python.communicate(timeout=60)[0]
    assert printed.startswith("Stopped 1 stopped by a signal")
    assert printed.endswith(f"from run/checkpoints/step-{steps_logged(tmp_path / 'run')}\n")


def test_the_run_saves_and_ends_if_python_dies(letters, rows, tmp_path):
    with script(endless(letters, rows, nproc=2), tmp_path) as python:
        wait_until(lambda: steps_logged(tmp_path / "run") > 1)
        (program,) = ranks_of(python)
        python.kill()
        wait_until(lambda: not is_running(program))
    assert_saved_once(tmp_path / "run")


def test_a_terminal_gets_a_bar_that_makes_way_for_what_callbacks_print(letters, rows, tmp_path):
    code = f"""
import shardtune
shardtune.train({str(letters)!r}, {rows}, train={{"steps": 3}}, callbacks=lambda event: print("mine", event.step))
"""
    screen, terminal = os.openpty()
    shown = b""
    with script(code, tmp_path, stdout=terminal, stderr=terminal), open(screen, "rb", buffering=0) as reader:
        os.close(terminal)
        with suppress(OSError):  # At its end.
            while written := reader.read(4096):
                shown += written
    assert "\r\x1b[Ktrain [=====           ] step 1/3" in shown.decode()
    lines = [line.rpartition("\r\x1b[K")[2] for line in shown.decode().split("\r\n")]
    assert [line for line in lines if "mine" in line] == ["mine 1", "mine 2", "mine 3"]
    assert [line[:15] for line in lines if "step " in line and "/3" in line] == ["train: step 3/3"]
