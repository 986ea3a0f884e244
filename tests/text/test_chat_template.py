"""Chat templates render as in transformers, and raise where they raise there."""

import json
from datetime import date

import pytest
from chat_templates import OWN_TEMPLATES, template_file
from harness import shared
from template_oracle import agree, chat, ours, theirs
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast, ProcessorMixin

SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
SYSTEM = {"role": "system", "content": " Be brief.\n"}
ODD_TEXTS = [
    "",
    " \t\r\n",
    "\u00a0\u3000 padded \u2028\u0085\x1f",
    "\u200b\ufeff not white space \u180e",
    "naïve e\u0301 ß İ 日本語 עברית 👩‍👩‍👧 \U0010ffff",
    "nul \0 bell \a del \x7f quotes ' \" \\ <b>&amp;</b>",
    "{{ bos_token }} {% raw %} {# <|im_end|> </s>",
    "<tool_response>é</tool_response>",
    "<think>\nπ ≈ 3\n</think>\n\n答え",
]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def tool_call(name, arguments, call_id="abcde1234"):
    return {"type": "function", "id": call_id, "function": {"name": name, "arguments": arguments}}


def tool_result(content):
    return {"role": "tool", "tool_call_id": "abcde1234", "content": content}


def from_sharegpt(row):
    convert = {
        "human": user,
        "gpt": assistant,
        "system": lambda value: {"role": "system", "content": value},
        "observation": tool_result,
        "function_call": lambda value: assistant("", tool_calls=[tool_call(**json.loads(value))]),
    }
    return [convert[turn["from"]](turn["value"]) for turn in row["conversations"]]


def real_conversations():
    for name in ["messages-multiturn.jsonl", "oasst-messages.jsonl"]:
        with shared(f"data/datasets/{name}").open() as lines:
            yield from ((json.loads(line)["messages"], {}) for line in lines)
    for row in json.loads(shared("data/datasets/sharegpt-toolcall.json").read_text()):
        tools = [{"type": "function", "function": tool} for tool in json.loads(row["tools"])]
        yield from_sharegpt(row), {"tools": tools}


def awkward_conversations():
    schema = {"type": "object", "properties": {"città": {"type": "array", "items": {}, "minimum": 1e-7}}}
    tools = [{"type": "function", "function": {"name": "météo", "description": "<°C> & \n", "parameters": schema}}]
    call = tool_call("météo", {"z": [1, 2.0, None, True], "a": {}, "città": ODD_TEXTS})
    search = tool_call("brave_search", {"query": "rain"})
    conversations = [[user(text), assistant(text), user(text), assistant(text)] for text in ODD_TEXTS] + [
        [user("a")],
        [assistant("a")],
        [user("a"), user("b")],
        [user("a"), assistant(None)],
        [user("a"), {"role": "assistant"}],
        [user("a"), {"role": "narrator", "content": "b"}],
        [user([{"type": "image"}, {"type": "text", "text": " a "}]), assistant(7)],
        [user("a"), assistant("b", reasoning_content="\nc\n"), user("d"), assistant("e", reasoning_content="f")],
        [user("a"), assistant("b", reasoning="c", reasoning_content=None), user("d"), assistant("e", thinking="f")],
        [user("a"), assistant(None, tool_calls=[call]), tool_result({"content": [1.5, "it's"]}), assistant("b")],
        [user("a"), assistant("b", tool_calls=[call, search]), tool_result("c"), tool_result("d"), assistant("e")],
        [user("a"), assistant("", tool_calls=[search])],
        [user("a"), assistant("", tool_calls=[tool_call("f", '{"x": 1}', call_id="short")])],
        [user("a"), assistant("b", tool_calls=None)],
    ]
    settings = [
        {},
        {"tools": tools},
        {"tools": tools, "tools_in_user_message": False, "date_string": "1 May 2025"},
        {"builtin_tools": ["brave_search", "code_interpreter"], "enable_thinking": False},
    ]
    return [(messages, variables) for messages in conversations for variables in settings]


@pytest.fixture(scope="module")
def awkward_chats():
    result = [chat([SYSTEM])]
    for messages, variables in awkward_conversations():
        for system in [[], [SYSTEM]]:
            result += [chat(system + messages, prompt, **variables) for prompt in [False, True]]
    return result


@pytest.fixture(scope="module")
def chats(awkward_chats):
    # Each of the many real conversations takes one of the same four forms.
    return awkward_chats + [
        chat([SYSTEM] * (i % 2) + messages, i % 4 >= 2, **variables)
        for i, (messages, variables) in enumerate(real_conversations())
    ]


def blank_tokenizer():
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), **SPECIAL_TOKENS)


def apply(tokenizer, source, one):
    options = {"tokenize": False, "add_generation_prompt": one["add_generation_prompt"], **one["variables"]}
    return theirs(tokenizer.apply_chat_template, one["messages"], chat_template=source, **options)


def check(name, template, source, chats):
    tokenizer = blank_tokenizer()
    today = date.today()
    [actual] = ours([template | {"special_tokens": SPECIAL_TOKENS}], chats)
    expected = [apply(tokenizer, source, one) for one in chats]
    if date.today() != today:  # Llama 3.2 writes the date.
        return check(name, template, source, chats)
    for one, mine, reference in zip(chats, actual, expected, strict=True):
        assert agree(mine, reference), f"{name} on {one}:\n{mine}\n{reference}"
    assert sum("text" in result for result in expected) > len(chats) / 3, name


@pytest.mark.parametrize("name", OWN_TEMPLATES)
def test_our_templates(name, awkward_chats):
    source = template_file(name).read_text()
    check(name, {"source": source}, source, awkward_chats)


def test_real_templates(chats):
    files = sorted(shared("data/chat-templates").glob("*.jinja"))
    assert files
    for file in files:
        source = file.read_text()
        check(file.name, {"source": source}, source, chats)


def test_templates_in_tokenizer_configs(chats):
    configs = shared("data/tokenizers").glob("*/tokenizer_config.json")
    sources = {config.parent: json.loads(config.read_text()).get("chat_template") for config in configs}
    assert any(sources.values())
    for folder, source in sources.items():
        if source:
            check(folder.name, {"folder": str(folder)}, source, chats)
        else:
            assert ours([{"folder": str(folder)}], [chat()]) == [[{"error": "no template"}]]


NAMED = [{"name": name, "template": f"config {name}"} for name in ["rag", "tool_use", "default"]]
DEFAULT_FILE = "chat_template.jinja"
TOOL_FILE = "additional_chat_templates/tool_use.jinja"


@pytest.mark.parametrize(
    ("key", "files"),
    [
        ("config", []),
        (NAMED, []),
        ({"default": "config default", "tool_use": "{% broken"}, []),
        ("config", [DEFAULT_FILE]),
        (NAMED, [DEFAULT_FILE]),
        (NAMED, [DEFAULT_FILE, TOOL_FILE]),
        ("config", ["additional_chat_templates/rag.jinja"]),
        (NAMED[:1], []),
        (None, []),
    ],
)
def test_a_folder_gives_the_template_that_transformers_picks(tmp_path, key, files):
    blank_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": key}))
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    chats = [chat([user("a")]), chat([user("a")], tools=[]), chat([user("a")], tools=None)]
    tokenizer = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    [actual] = ours([{"folder": str(tmp_path)}], chats)
    assert [result.get("text") for result in actual] == [apply(tokenizer, None, one).get("text") for one in chats]


@pytest.mark.parametrize(
    "files", [["chat_template.json"], ["processor_config.json"], ["chat_template.json", "processor_config.json"]]
)
def test_a_template_that_only_the_processor_has(tmp_path, files):
    for name in ["tokenizer_config.json", "processor_config.json", *files]:
        (tmp_path / name).write_text(json.dumps({"chat_template": name if name in files else None}))
    expected = ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"]
    assert ours([{"folder": str(tmp_path)}], [chat()]) == [[{"text": expected}]]


def test_a_malformed_template_key_names_the_file(tmp_path):
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": [{"name": "default"}]}')
    [[result]] = ours([{"folder": str(tmp_path)}], [chat()])
    assert f"{tmp_path}/tokenizer_config.json: chat_template must be a string" in result["error"]


def test_a_template_in_another_encoding_names_its_line(tmp_path):
    (tmp_path / DEFAULT_FILE).write_bytes("a\ncafé".encode("latin-1"))
    [[result]] = ours([{"folder": str(tmp_path)}], [chat()])
    assert f"{DEFAULT_FILE}, line 2: the template is not valid UTF-8" in result["error"]
