"""`serve`, through OpenAI's client and against transformers."""

import http.client
import json
import os
import re
import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
import torch
from harness import BIN, shardtune
from letters import TEMPLATE, make_talkative_model
from reference import load_model, write_lines
from second_user import answers_to_second_user
from transformers import AutoTokenizer

CHAT = [{"role": "system", "content": "Add."}, {"role": "user", "content": "What is 3 + 3?"}]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
POSITIONS = 100_000


class Served:
    def __init__(self, process):
        self.process = process
        self.printed = process.stdout.readline().strip()
        assert self.printed, "the server did not start"
        self.port = urlsplit(self.printed).port
        self.client = self.client_with("anything")

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1", api_key=key, http_client=direct, max_retries=0
        )

    def chat(self, **fields):
        return self.client.chat.completions.create(**{"model": "mine", "messages": CHAT, "max_tokens": 8} | fields)

    def complete(self, **fields):
        return self.client.completions.create(**{"model": "mine", "prompt": "Once", "max_tokens": 8} | fields)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def status_of(self, method, path, body=None, **headers):
        connection = self.connect()
        connection.request(method, path, body, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        assert response.status == 200 or set(json.load(response)["error"]) == {"message", "type", "param", "code"}
        connection.close()
        return response.status


@contextmanager
def serving(model, *flags, env=None):
    command = [BIN / "shardtune", "serve", *flags, model, "--bind", "127.0.0.1:0", "--name", "mine"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})) as process:
        try:
            served = Served(process)
            with served.client:
                yield served
        finally:
            process.kill()


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    folder = make_talkative_model(tmp_path_factory.mktemp("letters"), max_position_embeddings=POSITIONS)
    tools = "{% for tool in tools or [] %}{{ tool.function.name }};{% endfor %}"
    (folder / "chat_template.jinja").write_text(tools + TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def served(letters):
    with serving(letters) as server:
        yield server


class Reference:
    def __init__(self, folder):
        self.model, self.tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)

    def prompt(self, messages=CHAT, **variables):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **variables)["input_ids"]

    def tokens_after(self, ids, count=8):
        return self.model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()

    def text_after(self, ids, count=8):
        return self.tokenizer.decode(self.tokens_after(ids, count), skip_special_tokens=True)

    def logprobs(self, ids):
        """[len(ids), vocabulary], for the token after each."""
        with torch.no_grad():
            return self.model(torch.tensor([ids])).logits[0].log_softmax(-1)


@pytest.fixture(scope="module")
def reference(letters):
    return Reference(letters)


def text_of(answer):
    return answer.choices[0].message.content


def test_a_chat_gets_transformers_answer_whole_or_streamed(served, reference):
    assert [model.id for model in served.client.models.list()] == [served.client.models.retrieve("mine").id] == ["mine"]
    prompt = reference.prompt()
    want = reference.text_after(prompt)
    whole = served.chat(user="me", frequency_penalty=0)
    assert (text_of(whole), whole.choices[0].finish_reason, whole.model) == (want, "length", "mine")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(prompt), len(prompt) + 8)

    *chunks, last = served.chat(stream=True, stream_options={"include_usage": True})
    assert [chunk.choices[0].delta.content for chunk in chunks] == ["", *want, None]
    assert (chunks[-1].choices[0].finish_reason, last.choices, last.usage) == ("length", [], whole.usage)

    parts = [{"type": "text", "text": CHAT[1]["content"]}]
    assert (
        text_of(served.chat(messages=[{"role": "developer", "content": "Add."}, CHAT[1] | {"content": parts}])) == want
    )
    assert text_of(served.chat(max_tokens=None, max_completion_tokens=3)) == want[:3]
    stopped = served.chat(stop=["never", want[3:5]]).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (want.split(want[3:5])[0], "stop")


def test_tools_reach_the_template(served, reference):
    prompt = reference.prompt(tools=TOOLS)
    answer = served.chat(tools=TOOLS, tool_choice="auto")
    assert (text_of(answer), answer.usage.prompt_tokens) == (reference.text_after(prompt), len(reference.prompt()) + 4)
    assert served.chat(tools=TOOLS, tool_choice="none").usage.prompt_tokens == len(reference.prompt())


def test_choices_differ_and_follow_the_seed(served):
    def sample(**fields):
        return [choice.message.content for choice in served.chat(temperature=2, n=3, **fields).choices]

    texts = sample(seed=1)
    assert len(set(texts)) == 3 and texts == sample(seed=1) != sample(seed=2) and sample() != sample()
    assert sample(top_p=0) == [text_of(served.chat())] * 3
    streamed = ["", "", ""]
    for chunk in served.chat(temperature=2, n=3, seed=1, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == texts


def test_a_chats_logprobs_are_the_models_own(served, reference):
    fields = {"logprobs": True, "top_logprobs": 3, "temperature": 2, "seed": 1, "extra_body": {"repetition_penalty": 2}}
    choice = served.chat(**fields).choices[0]
    entries, prompt = choice.logprobs.content, reference.prompt()
    ids = reference.tokenizer.convert_tokens_to_ids([entry.token for entry in entries])
    assert len(ids) == 8
    for entry, token, row in zip(entries, ids, reference.logprobs(prompt + ids)[len(prompt) - 1 : -1], strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        best = row.topk(3)
        assert [one.token for one in entry.top_logprobs] == reference.tokenizer.convert_ids_to_tokens(best.indices)
        assert [one.logprob for one in entry.top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-4)

    # A stop string's tokens are held back with its text, and then left out.
    text = choice.message.content
    chunks = [chunk.choices[0] for chunk in served.chat(**fields, stop=[text[1] + "\0", text[5:7]], stream=True)]
    for chunk in chunks:
        tokens = [entry.token for entry in chunk.logprobs.content] if chunk.logprobs else []
        assert "".join(tokens) == (chunk.delta.content or "")
    assert "".join(chunk.delta.content or "" for chunk in chunks) == text.split(text[5:7])[0]


def test_the_bytes_of_tokens_make_up_the_text(chat_model):
    with serving(chat_model) as server:
        choice = server.chat(logprobs=True, temperature=5, seed=1, max_tokens=60).choices[0]
        entries = [entry for entry in choice.logprobs.content if not entry.token.startswith("<|")]
        assert any(entry.token.startswith("bytes:\\x") for entry in entries)
        assert b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
        with pytest.raises(openai.BadRequestError, match="leaves out the row's tools"):
            server.chat(tools=TOOLS)


def test_completions_take_texts_and_ids(served, reference):
    prompts = [reference.tokenizer.encode(text) for text in ("Once", "Twice")]
    want = [reference.text_after(ids) for ids in prompts]
    several = served.complete(prompt=["Once", "Twice"], n=2)
    assert [(choice.index, choice.text) for choice in several.choices] == list(enumerate([want[0]] * 2 + [want[1]] * 2))
    assert (several.usage.prompt_tokens, several.usage.completion_tokens) == (11, 32)
    assert "".join(chunk.choices[0].text for chunk in served.complete(prompt=prompts[1], stream=True)) == want[1]
    assert served.complete(max_tokens=None).usage.completion_tokens == 16


def test_a_completions_logprobs_cover_an_echoed_prompt(served, reference):
    ids = reference.tokenizer.encode("Once")
    ids += reference.tokens_after(ids)
    rows = reference.logprobs(ids)[:-1]
    choice = served.complete(echo=True, logprobs=2).choices[0]
    scores = choice.logprobs
    assert (choice.text, scores.tokens) == ("".join(scores.tokens[1:]), reference.tokenizer.convert_ids_to_tokens(ids))
    assert (scores.token_logprobs[0], scores.top_logprobs[0], scores.text_offset) == (None, None, [0, *range(12)])
    assert scores.token_logprobs[1:] == pytest.approx(rows[range(12), ids[1:]].tolist(), abs=1e-4)
    for found, token, row in zip(scores.top_logprobs[1:], ids[1:], rows, strict=True):
        want = {
            reference.tokenizer.convert_ids_to_tokens(one): row[one].item()
            for one in [*row.topk(2).indices.tolist(), token]
        }
        assert found == pytest.approx(want, abs=1e-4)
    assert served.complete(logprobs=0).choices[0].logprobs.text_offset == list(range(4, 12))
    assert served.complete(echo=True, logprobs=0, max_tokens=0).choices[0].logprobs.tokens == scores.tokens[:5]


def test_what_would_change_the_answer_is_refused_by_name(served):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]
    for ask, name, value in [
        (served.chat, "presence_penalty", 1),
        (served.chat, "logit_bias", {"7": 1}),
        (served.chat, "response_format", {"type": "json_object"}),
        (served.chat, "tool_choice", "required"),
        (served.chat, "tools", [{"type": "function"}]),
        (served.chat, "top_logprobs", 21),
        (served.chat, "n", 0),
        (served.chat, "messages", picture),
        (served.chat, "messages", [*CHAT, {"role": "assistant", "content": "It is"}]),
        (served.complete, "suffix", "end"),
        (served.complete, "best_of", 2),
        (served.complete, "prompt", [1, 9999]),
        (served.complete, "prompt", "x" * POSITIONS),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            ask(**{name: value}, stream=True)
        assert refusal.value.param == name
    with pytest.raises(openai.NotFoundError, match="this server has 'mine'"):
        served.chat(model="other")
    assert served.status_of("POST", "/v1/completions", b"{") == 400
    assert served.status_of("POST", "/chat/completions", b"{}") == 404
    assert served.status_of("POST", "/v1/completions", b" " * (5 << 20)) == 413


@pytest.mark.parametrize("stream", [False, True])
def test_clients_wait_their_turn_but_not_for_one_that_has_left(served, reference, stream):
    # It would take hours.
    endless = {"messages": CHAT, "max_tokens": POSITIONS, "n": 128, "stream": stream}
    leaver = served.connect()
    leaver.request("POST", "/v1/chat/completions", json.dumps(endless))
    if stream:
        assert leaver.getresponse().read(5) == b"data:"
    chats = [[{"role": "user", "content": "x" * count}] for count in range(1, 7)]
    with ThreadPoolExecutor(len(chats)) as pool:
        answers = pool.map(lambda chat: text_of(served.chat(messages=chat, timeout=120)), chats)
        assert len(served.client.models.list().data) == 1
        leaver.close()
        assert list(answers) == [reference.text_after(reference.prompt(chat)) for chat in chats]


def test_requests_join_a_running_batch_and_get_the_answers_that_they_would_alone(letters):
    requests = [
        {"prompt": "Once", "max_tokens": 30},
        {"prompt": "Once", "temperature": 1.2, "seed": 1, "n": 5, "max_tokens": 20},
        {"prompt": ["x" * 90, "y"], "top_p": 0.7, "seed": 2, "n": 2, "stop": "e"},
        {"prompt": "Twice upon", "echo": True, "logprobs": 2, "extra_body": {"repetition_penalty": 1.5}},
    ]

    def texts(fields):
        whole = [choice.text for choice in server.complete(**fields).choices]
        streamed = [""] * len(whole)
        for chunk in server.complete(**fields, stream=True):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == whole
        return whole

    with serving(letters, "--batch", "4") as server:
        alone = [texts(fields) for fields in requests]
        # It goes on for all the positions, so the others can only be answered beside it.
        with server.chat(max_tokens=POSITIONS, stream=True) as endless, ThreadPoolExecutor(len(requests)) as pool:
            assert list(pool.map(texts, requests)) == alone
            assert all(next(endless).choices[0].finish_reason is None for _ in range(500))


def test_texts_wait_for_each_other_when_the_cache_cannot_grow(tmp_path):
    """Each may take 183 MiB, and all four would need more than the process is let have."""
    with serving(make_talkative_model(tmp_path, max_position_embeddings=2_000_000)) as server:
        # Each of its threads maps a heap of its own when it first answers.
        for _ in range(12):
            server.complete(temperature=1, n=4)
        mapped = int(re.search(r"VmSize:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
        resource.prlimit(server.process.pid, resource.RLIMIT_AS, ((mapped + 1000 * 1024) * 1024,) * 2)
        answer = server.complete(temperature=1, seed=1, n=4, stop=list("abcd"), max_tokens=1_000_000)
    assert [choice.finish_reason for choice in answer.choices] == ["stop"] * 4


def test_only_its_owners_own_requests_are_answered(served):
    assert served.printed == f"http://127.0.0.1:{served.port}"
    for headers in ({"Host": "evil.example"}, {"Origin": "http://evil.example"}, {"Sec_Fetch_Site": "cross-site"}):
        assert served.status_of("GET", "/v1/models", **headers) == 403
    assert answers_to_second_user(served.port, ("GET", "/v1/models"))[0][0] == 403


@pytest.mark.parametrize(
    ("flags", "env", "ending"),
    [
        (["--allow-host", "proxy.example"], {}, signal.SIGINT),
        ([], {"SHARDTUNE_SERVE_TOKEN": "my own token"}, signal.SIGTERM),
    ],
)
def test_the_token_is_the_key_and_a_signal_ends_it(letters, flags, env, ending):
    with serving(letters, *flags, env=env) as server:
        with pytest.raises(openai.AuthenticationError):
            server.chat()
        assert server.status_of("GET", "/") == 401
        assert ("#token=" in server.printed) != bool(env)
        client = server.client_with(env.get("SHARDTUNE_SERVE_TOKEN") or server.printed.partition("#token=")[2])
        with client, client.completions.create(model="mine", prompt="a", max_tokens=POSITIONS, stream=True) as answer:
            next(answer)
            server.process.send_signal(ending)
            assert server.process.wait() == 0


def test_it_prints_nothing_unless_it_is_ready(served, letters, tmp_path):
    taken = shardtune("serve", letters, "--bind", f"127.0.0.1:{served.port}", status=2)
    assert taken.stdout == "" and "cannot listen" in taken.stderr
    for file in letters.glob("*.j*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    assert shardtune("serve", tmp_path, "--bind", "127.0.0.1:0", status=2).stdout == ""


@pytest.mark.parametrize(
    "words",
    [["data.answer=kind", "data.system_prompt=Be brief."], ["objective.name=classification", "data.label=kind"]],
)
def test_a_run_answers_as_generate_does(letters, tmp_path, words):
    file = write_lines(tmp_path / "a.jsonl", [{"question": "one", "kind": "a"}, {"question": "two", "kind": "b"}])
    run = tmp_path / "run"
    shardtune(
        "train", f"model={letters}", f"data.train={file}", "lora.rank=2", "optimizer.lr=1e-2", f"output={run}", *words
    )
    want = json.loads(shardtune("generate", run, "--input", file, "--max-tokens", 5).stdout.splitlines()[0])
    with serving(run, "--max-tokens", "5") as server:
        choice = server.chat(messages=[{"role": "user", "content": "one"}], max_tokens=None).choices[0]
    assert choice.message.content == want["answer"]
    assert choice.to_dict().get("probabilities", {}) == pytest.approx(want.get("probabilities", {}), abs=1e-5)
