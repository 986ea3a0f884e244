"""Chatting with a run, downloading it and pushing it."""

import io
import json
import os
import shutil
import signal
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import openai
import pytest
import torch
from harness import shardtune
from mock_hub import TOKEN
from peft import PeftModel
from processes import wait_until
from reference import load_model
from transformers import AutoTokenizer

from studio import ENDLESS, SHORT, Studio

TUNED = SHORT | {"lora.rank": 4, "optimizer.lr": "1e-2", "train.steps": 40, "train.precision": "fp32"}
QUESTION = [{"role": "user", "content": "What is 3 + 3?"}]


@pytest.fixture
def run(served):
    address = served.submit("tuned", TUNED)
    served.wait_for(address, "finished")
    return address


@pytest.fixture
def client(served):
    http = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{served.url}/v1", api_key="none", http_client=http, max_retries=0) as connected:
        yield connected


def reference_answer(served, messages, tuned, tokens):
    base = served.workspace / "models/letters"
    model = (
        PeftModel.from_pretrained(load_model(base), served.workspace / "runs/tuned/adapter")
        if tuned
        else load_model(base)
    )
    tokenizer = AutoTokenizer.from_pretrained(base)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(written, skip_special_tokens=True), prompt["input_ids"].shape[1]


def test_the_openai_client_gets_transformers_answers_from_both_models(served, run, client):
    assert [model.id for model in client.models.list()] == ["tuned", "tuned:base"]
    chat = [{"role": "system", "content": "Add."}, *QUESTION, {"role": "assistant", "content": "6"}, *QUESTION]

    def ask(model):
        chunks = list(
            client.chat.completions.create(
                model=model, messages=chat, max_tokens=12, stream=True, stream_options={"include_usage": True}
            )
        )
        pieces = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices]
        assert len([piece for piece in pieces if piece]) > 1 and chunks[-2].choices[0].finish_reason
        return "".join(piece or "" for piece in pieces), chunks[-1].usage.prompt_tokens

    with ThreadPoolExecutor() as pool:
        tuned, base, again = pool.map(ask, ["tuned", "tuned:base", run.rpartition("/")[2]])
    assert tuned == again == reference_answer(served, chat, True, 12)
    assert base == reference_answer(served, chat, False, 12) != tuned
    assert len(served.descendants()) == 2

    whole = client.chat.completions.create(model="tuned", messages=chat, max_completion_tokens=3, n=1, user="me")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (tuned[0][:3], "length")
    assert (whole.usage.completion_tokens, whole.usage.total_tokens) == (3, tuned[1] + 3)
    cut = client.chat.completions.create(model="tuned", messages=chat, stop=tuned[0][2:4]).choices[0]
    assert (cut.message.content, cut.finish_reason) == (tuned[0].split(tuned[0][2:4])[0], "stop")

    def sample(**options):
        answer = client.chat.completions.create(model="tuned:base", messages=chat, max_tokens=12, **options)
        return answer.choices[0].message.content

    assert sample(temperature=2, seed=1) == sample(temperature=2, seed=1) != sample(temperature=2, seed=2)
    assert sample(temperature=2, top_p=0) == sample(temperature=2, extra_body={"top_k": 1}) == base[0]

    two = client.chat.completions.create(model="tuned", messages=chat, max_tokens=3, n=2, logprobs=True).choices
    assert ["".join(entry.token for entry in choice.logprobs.content) for choice in two] == [tuned[0][:3]] * 2

    # A run needs their memory.
    served.wait_for(served.submit("next", SHORT), "finished")
    assert served.descendants() == []


def test_bad_chats_are_refused_and_the_model_goes_on(served, run, client):
    for changes, cause in [
        ({"presence_penalty": 1}, "presence_penalty is not supported"),
        ({"tools": [{"type": "function"}]}, "tools must be"),
        ({"temperature": -1}, "temperature must be"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "wizard"),
        ({"messages": [{"role": "user", "content": "x" * 3000}], "stream": True}, "leaves no room"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            client.chat.completions.create(**{"model": "tuned", "messages": QUESTION} | changes)
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="models/letters", messages=QUESTION)

    (speaker,) = served.descendants()
    long = {"max_tokens": 2000, "temperature": 50, "seed": 3}
    with client.chat.completions.create(model="tuned", messages=QUESTION, stream=True, **long) as abandoned:
        next(abandoned)
    answer = client.chat.completions.create(model="tuned", messages=QUESTION, max_tokens=8).choices[0].message.content
    assert answer == reference_answer(served, QUESTION, True, 8)[0]
    assert served.descendants() == [speaker]
    served.kill()
    wait_until(lambda: not served.descendants())


def test_chat_in_json_answers_each_line(furnished):
    requests = [{"messages": QUESTION, "max_tokens": 4}, {"messages": QUESTION, "beams": 2}, {"messages": QUESTION}]
    text = "".join(json.dumps(request) + "\n" for request in requests) + "[\n"
    printed = shardtune("chat", furnished / "models/letters", "--json", "--max-tokens", 2, stdin=text).stdout
    events = [json.loads(line) for line in printed.splitlines()]
    assert [event["completion_tokens"] for event in events if "finish_reason" in event] == [4, 2]
    assert ["beams" in event["error"] for event in events if "error" in event] == [True, False]


def unzipped(served, url, folder):
    answer = served.request("GET", url)
    assert answer.status == 200 and answer.headers["Content-Disposition"].startswith("attachment")
    zipfile.ZipFile(io.BytesIO(answer.body)).extractall(folder)
    (top,) = folder.iterdir()
    return top


def test_the_downloads_load_in_peft_and_transformers(served, run, tmp_path):
    exports = served.get(f"{run}/exports")
    assert [exports[kind]["status"] for kind in exports] == ["ready", "absent", "absent", "absent"]
    served.get(f"{run}/download/model.zip", status=409)
    adapter = unzipped(served, exports["adapter"]["url"], tmp_path / "adapter")
    expected = PeftModel.from_pretrained(load_model(served.workspace / "models/letters"), adapter).merge_and_unload()
    merged = load_model(unzipped(served, served.export(run, "model")["url"], tmp_path / "merged"))
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    smaller = served.export(run, "model", dtype="bf16")
    assert json.loads((served.workspace / smaller["path"] / "config.json").read_text())["dtype"] == "bfloat16"
    assert served.post(f"{run}/exports/model", {"dtype": "q8_0"}, status=400)["param"] == "dtype"
    served.call("DELETE", run)


def test_gguf_is_the_file_that_export_writes(furnished, stand_in, chat_model, tmp_path):
    with Studio(furnished, "--allow-folder", chat_model, env=stand_in.environment()) as studio:
        run = studio.submit("whole", SHORT | {"model": str(chat_model), "train.steps": 1})
        studio.wait_for(run, "finished")
        exports = studio.get(f"{run}/exports")
        assert (exports["adapter"]["status"], exports["model"]["path"]) == ("unavailable", "runs/whole/model")
        gguf = studio.export(run, "gguf", dtype="fp16")
        shardtune("export", "./runs/whole", tmp_path / "own.gguf", "--dtype", "fp16", cwd=furnished)
        assert studio.request("GET", gguf["url"]).body == (tmp_path / "own.gguf").read_bytes()
        modelfile = studio.request("GET", gguf["url"].replace("model.gguf", "Modelfile")).body.decode()
        assert modelfile == (tmp_path / "Modelfile").read_text().replace("own.gguf", "model.gguf")
        rest = studio.request("GET", gguf["url"], headers={"Range": "bytes=1-3"})
        assert (rest.status, rest.body) == (206, b"GUF")


def test_an_export_is_of_the_newest_weights(served):
    run = served.submit("long", ENDLESS | {"lora.rank": 2})
    assert served.get(f"{run}/exports")["model"]["status"] == "unavailable"
    for _ in range(2):
        before = served.get(run)["step"]
        served.wait_for(run, lambda now, before=before: now["step"] > before)
        served.post(f"{run}/stop")
        step = served.wait_for(run, "stopped")["step"]
        for kind in ("model", "adapter"):
            assert served.get(f"{run}/exports")[kind]["status"] == "absent"
            assert served.export(run, kind)["step"] == step
        served.post(f"{run}/resume")


def test_the_adapter_of_a_stopped_run_is_downloaded_and_pushed(served, stand_in, tmp_path):
    run = served.submit("long", ENDLESS | {"lora.rank": 2})
    served.wait_for(run, lambda now: now["step"] > 1)
    served.post(f"{run}/stop")
    served.wait_for(run, "stopped")
    served.get(f"{run}/download/adapter.zip", status=409)
    assert served.post(f"{run}/exports/adapter", {"dtype": "bf16"}, status=400)["param"] == "dtype"
    adapter = unzipped(served, served.export(run, "adapter")["url"], tmp_path / "adapter")
    expected = PeftModel.from_pretrained(load_model(served.workspace / "models/letters"), adapter).merge_and_unload()
    merged = load_model(served.workspace / served.export(run, "model")["path"])
    torch.testing.assert_close(merged.state_dict(), expected.state_dict())
    served.call("PUT", "/api/hub-token", {"token": TOKEN})
    assert served.export(run, "push", repo="me/adapter", adapter=True)["status"] == "ready"
    assert "adapter_model.safetensors" in stand_in.files("me/adapter")
    served.call("DELETE", run)


def test_a_push_shows_progress_and_outlives_the_studio(served, run, stand_in):
    failed = served.export(run, "push", repo="me/tuned")
    assert failed["status"] == "failed" and "token" in failed["message"]
    assert served.post(f"{run}/exports/push", {"repo": "--public"}, status=400)["param"] == "repo"

    served.call("PUT", "/api/hub-token", {"token": TOKEN})
    may_go_on = Event()
    stand_in.on_put = lambda path: may_go_on.wait(60)
    served.post(f"{run}/exports/push", {"repo": "me/tuned"})
    working = served.wait_for(f"{run}/exports", lambda exports: exports["push"]["progress"])["push"]
    assert working["status"] == "working" and 0 <= working["progress"]["fraction"] <= 1
    served.call("DELETE", run, status=409)
    served.kill()
    may_go_on.set()
    served.start()
    pushed = served.wait_for(f"{run}/exports", lambda exports: exports["push"]["status"] != "working")["push"]
    assert (pushed["status"], pushed["url"]) == ("ready", f"{stand_in.url}/me/tuned")
    assert "model.safetensors" in stand_in.files("me/tuned") and stand_in.access["me/tuned"] == "private"

    served.call("PUT", "/api/hub-token", {"token": TOKEN})
    assert served.export(run, "push", repo="me/adapter", adapter=True, public=True)["status"] == "ready"
    assert "adapter_config.json" in stand_in.files("me/adapter") and stand_in.access["me/adapter"] == "public"


def test_exporting_again_keeps_other_files_and_on_failure_the_last_export(served, run):
    folder = served.workspace / served.export(run, "model")["path"]
    (folder / "mine.txt").write_text("mine")
    wide = (folder / "model.safetensors").stat().st_size
    assert served.export(run, "model", dtype="bf16")["status"] == "ready"
    narrow = (folder / "model.safetensors").read_bytes()
    assert len(narrow) < 0.6 * wide and (folder / "mine.txt").read_text() == "mine"
    (served.workspace / "models/letters").rename(served.workspace / "models/moved")
    assert served.export(run, "model")["status"] == "failed"
    assert (folder / "model.safetensors").read_bytes() == narrow


def test_a_run_that_goes_on_does_not_take_an_export_away(served):
    run = served.submit("long", ENDLESS | {"lora.rank": 2, "checkpoint.every": 50, "checkpoint.keep": 1000})
    served.wait_for(run, lambda now: now["has_weights"])
    made = served.export(run, "model")
    served.wait_for(f"{run}/exports", lambda now: now["gguf"]["step"] > made["step"])
    assert served.get(f"{run}/exports")["model"] == made
    assert served.request("GET", made["url"]).status == 200


def test_chat_finds_a_base_beside_the_run_and_outlives_its_processes(served, client):
    project = served.workspace / "project"
    shutil.copytree(served.workspace / "models/letters", project / "base")
    settings = ["model=base", "data.train=../data/questions.csv", "train.steps=1", "lora.rank=2", "output=run"]
    shardtune("train", *settings, cwd=project)
    wait_until(served.runs)
    expected = reference_answer(served, QUESTION, tuned=False, tokens=4)[0]
    for _ in range(2):
        answer = client.chat.completions.create(model="project/run:base", messages=QUESTION, max_tokens=4)
        assert answer.choices[0].message.content == expected
        (speaker,) = served.descendants()
        os.kill(speaker, signal.SIGKILL)
        wait_until(lambda speaker=speaker: os.listdir(f"/proc/{speaker}/task") == [str(speaker)])
        wait_until(lambda speaker=speaker: ") Z " in Path(f"/proc/{speaker}/stat").read_text())


def test_the_modelfile_of_an_export_is_deleted_with_its_run(served):
    run = served.submit("run", SHORT)
    served.wait_for(run, "finished")
    (served.workspace / "runs/run/exports/gguf").mkdir(parents=True)
    (served.workspace / "runs/run/exports/gguf/Modelfile").write_text("FROM ./model.gguf\n")
    served.call("DELETE", run)
    assert not (served.workspace / "runs/run").exists()
