"""Each function of the Python package against the command that it stands for, and its errors."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from harness import shardtune
from mock_hub import TOKEN
from python_package import script
from reference import read_lines, write_lines
from writable_hub import WritableHub

SHORT = {"train": {"steps": 3, "batch": 4}, "quiet": True}


def without_seconds(metrics):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in metrics]


def test_a_run_is_that_of_the_command_line_and_serves_as_a_model(api, letters, rows, tmp_path, monkeypatch, capsys):
    data = {"train": rows, "validation": rows[:3]}
    run = api.train(model=letters, data=data, lora={"rank": 4}, train={"steps": 3, "batch": 4}, nproc=2)
    assert "trained parameters" in capsys.readouterr().err
    files = [write_lines(tmp_path / "train.jsonl", rows), write_lines(tmp_path / "test.jsonl", rows[:3])]
    words = [f"model={letters}", f"data.train={files[0]}", f"data.validation={files[1]}", "output=cli"]
    shardtune("train", *words, "lora.rank=4", "train.steps=3", "train.batch=4", "--nproc", 2)
    assert without_seconds(run.metrics) == without_seconds(read_lines(tmp_path / "cli/metrics.jsonl"))
    assert run.validations == read_lines(tmp_path / "cli/eval.jsonl")
    assert run.finished and run.result == run.folder / "adapter" and run.folder.parent == tmp_path / "runs"
    assert api.Run("cli").metrics[-1]["step"] == 3

    assert api.evaluate(run) == json.loads(shardtune("eval", "cli", "--json").stdout)
    assert api.evaluate(run, rows[:3], predictions="p.jsonl")["loss"] == pytest.approx(run.validations[-1]["loss"])
    assert len(read_lines(tmp_path / "p.jsonl")) == 3

    prompts = ["ab", "-c\nd"]
    answers = [shardtune("generate", "cli", "--prompt", one, "--max-tokens", 6).stdout[:-1] for one in prompts]
    chats = [[{"role": "user", "content": one}] for one in prompts]
    for several in (prompts, np.array(prompts), chats, [{"question": one} for one in prompts]):
        assert api.generate(run, several, max_tokens=6) == answers
    assert api.generate(run, prompts[1], max_tokens=6) == api.generate(run, chats[1], max_tokens=6) == answers[1]
    with pytest.warns(UserWarning, match="the prompt has"):
        assert api.generate(run, ["a" * 9999, "ab"], max_tokens=6) == [None, answers[0]]

    merged = api.export(run, "merged", dtype="bf16")
    assert merged == tmp_path / "merged" and json.loads((merged / "config.json").read_text())["dtype"] == "bfloat16"
    with WritableHub(tmp_path / "home") as hub:
        for name, value in hub.environment(HF_TOKEN=TOKEN).items():
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, str(value))
        assert "me/mine" in api.push(run, "me/mine", dtype="bf16")
        assert hub.files("me/mine")["model.safetensors"] == (merged / "model.safetensors").read_bytes()
        assert not any("rows-" in name for name in hub.files("me/mine"))

    further = api.train(run, rows[:5], **SHORT)
    assert further.folder != run.folder and further.result.name == "adapter"


def test_arguments_override_a_recipe(api, letters, rows, tmp_path):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"model: {letters}\noutput: mine\nlora: {{rank: 2}}\ntrain: {{steps: 9}}\n")
    plan = api.plan(data=rows, recipe=recipe, lora={"rank": 4, "targets": ["q_proj"]}, nproc=2)
    file = write_lines(tmp_path / "rows.jsonl", rows)
    words = [recipe, f"data.train={file}", "lora.rank=4", "lora.targets=[q_proj]", "--nproc", 2, "--json"]
    assert plan["fits"]
    assert plan["trained_parameters"] == json.loads(shardtune("plan", *words).stdout)["trained_parameters"]
    assert not Path("runs").exists()
    run = api.train(data=file, recipe=recipe, train={"steps": np.int64(2)}, optimizer={"lr": None}, quiet=True)
    assert run.folder == tmp_path / "mine" and len(run.metrics) == 2


@pytest.mark.parametrize("text", ["no", "1e3", "a: b", "${x}", " two\nlines\t", "C:\\new\\\\", "[a,b]", "'#\"é"])
def test_a_text_reaches_the_program_exactly(api, letters, text):
    data = {"train": [{text: "a", "answer": "b"}], "prompt": text, "system_prompt": text}
    assert api.samples(letters, data)[0].text == f"<s><system>{text}</s><user>a</s><assistant>b</s>"


def test_lists_and_mixes_reach_the_program_exactly(api, letters, tmp_path):
    row = {'x, "y"': "a", " z": "Old\\n", "answer": "c"}
    data = {"prompt": list(row)[:2], "prompt_separator": "", "replace": {"Old\\n": "=, new"}}
    file = write_lines(tmp_path / "{a: b}, [c].jsonl", [row])
    for source in (file, [file], [{"path": file, "weight": 2}], [{"path": [row], "weight": 2}], {"path": str(file)}):
        assert api.samples(letters, data | {"train": source})[0].text == "<s><user>a=, new</s><assistant>c</s>"
    with pytest.raises(api.InputError, match="lora.targets has 'a,b'"):
        api.plan(letters, file, lora={"targets": ["a,b"]})


def test_samples_show_what_is_trained_and_their_text_stays_text(api, letters):
    shown = api.samples(letters, [{"prompt": "<b>", "answer": "<i>"}, {"prompt": "a", "answer": ""}])
    assert shown.train["samples"] == len(shown) == 1 and shown[0].trained == ["<i></s>"]
    assert "⟦<i></s>⟧" in repr(shown) and "empty answer" in shown.problems[0]
    assert "&lt;b&gt;" in shown._repr_html_() and "<mark>&lt;i&gt;&lt;/s&gt;</mark>" in shown._repr_html_()


def test_errors_are_exceptions_with_the_programs_messages(api, letters, rows, tmp_path, capsys):
    with pytest.raises(api.InputError) as refusal:
        api.train(letters, rows, lora={"rnak": 8}, output="deep/run")
    assert f"error: {refusal.value}\n" == shardtune("train", "lora.rnak=8", status=2).stderr
    assert capsys.readouterr().err == "" and list(tmp_path.iterdir()) == []
    with pytest.raises(api.RunError, match="not finite") as failure:
        api.train(letters, rows, optimizer={"lr": 1e30}, lora={"alpha": 3}, **SHORT)
    assert not isinstance(failure.value, api.InputError | api.Stopped)
    assert (
        capsys.readouterr().err == "warning: lora.alpha has no effect while lora.rank is 0, which trains all weights\n"
    )


def test_it_needs_no_other_package(letters, rows, tmp_path):
    code = f"""
import shardtune
print(shardtune.__version__, len(shardtune.train(model={str(letters)!r}, data={rows}, train={{"steps": 2}}).metrics))
"""
    with script(code, tmp_path) as python:
        printed, messages = python.communicate(timeout=60)
    assert printed.split() == [shardtune("--version").stdout.split()[1], "2"], messages


def test_a_launchers_variables_do_not_make_it_wait(api, letters, rows, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "2", "RANK": "0"})
    assert api.train(letters, rows, **SHORT).finished
    os.environ["RANK"] = "1"
    with pytest.raises(api.InputError, match="nproc"):
        api.train(letters, rows, **SHORT)
