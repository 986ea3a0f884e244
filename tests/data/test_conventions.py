"""Rows as TRL, Axolotl, LLaMA-Factory, ms-swift and OpenAI document them, in JSON Lines and in CSV."""

import csv
import json
from functools import partial

import pytest
from chat_data import chat, run_data, samples, samples_and_log, write, write_jsonl
from chat_templates import model_with, trained_spans
from datasets import Dataset
from reference import make_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from vocabularies import sentencepiece_tokenizer

END = "<|im_end|>"
SYSTEM = {"role": "system", "content": "Be brief."}
FUNCTION = {"name": "add", "description": "Adds", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALL = {"name": "add", "arguments": {"a": 1.5}}


def answer(text, **keys):
    return {"role": "assistant", "content": text, **keys}


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(
            {key: cell if isinstance(cell, str) else json.dumps(cell) for key, cell in row.items()} for row in rows
        )
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with("own-tools", tmp_path_factory.mktemp("model"))


TWO = {"messages": [SYSTEM, *chat("A?", "One", "B?", "Two")]}
LAST = {"messages": [SYSTEM, *chat("A?"), answer("One", weight=0), *chat("B?", "Two")]}
CALLING = [
    *chat("A?"),
    answer("", tool_calls=[{"type": "function", "function": CALL}] * 2),
    {"role": "tool", "content": "3"},
    answer("One"),
]
TOOL_USE = {"messages": CALLING, "tools": TOOLS}
PAIR = {"prompt": [SYSTEM, *chat("A?")], "chosen": [answer("One")], "rejected": [answer("Two")]}


def last_by(**keys):
    return {"messages": [SYSTEM, *chat("A?"), answer("One", **keys), *chat("B?", "Two")]}


ALIKE = {
    "trl completion": ({"prompt": TWO["messages"][:4], "completion": TWO["messages"][4:]}, LAST),
    "llama-factory history": (
        {"instruction": "B?", "output": "Two", "system": "Be brief.", "history": [["A?", "One"]]},
        TWO,
    ),
    "ms-swift query": (
        {"system_prompt": "Be brief.", "query": "B?", "response": "Two", "history": [["A?", "One"]]},
        TWO,
    ),
    "ms-swift exchanges": (
        {
            "system": "Be brief.",
            "conversation": [{"human": "A?", "assistant": "One"}, {"human": "B?", "assistant": "Two"}],
        },
        TWO,
    ),
    "system beside messages": ({"system": "Be brief.", "messages": TWO["messages"][1:]}, TWO),
    "roles as typed": ({"messages": [one | {"role": f" {one['role'].upper()} "} for one in TWO["messages"]]}, TWO),
    "ms-swift loss": (last_by(loss=False), LAST),
    "ms-swift loss_scale": (last_by(loss_scale=0.0), LAST),
    "axolotl train": (last_by(train=False), LAST),
    "axolotl training": (last_by(training=False), LAST),
    "sharegpt train": (
        {
            "conversations": [
                {
                    "from": one["role"],
                    "value": one["content"],
                    "train": one.get("weight", 1) == 1 and one["role"] == "assistant",
                }
                for one in LAST["messages"]
            ]
        },
        LAST,
    ),
    "context": ({"context": "C.", "question": "A?", "answer": "One"}, {"messages": chat("C.\n\nA?", "One")}),
    "no context": ({"context": "", "question": "A?", "answer": "One"}, {"messages": chat("A?", "One")}),
    "ms-swift calls": (
        {
            "tools": [json.dumps(TOOLS[0])],
            "messages": [
                *chat("A?"),
                *[{"role": "tool_call", "content": json.dumps(CALL)}] * 2,
                {"role": "tool_response", "content": "3"},
                answer("One"),
            ],
        },
        TOOL_USE,
    ),
    "llama-factory calls": (
        {
            "tools": json.dumps([FUNCTION]),
            "conversations": [
                {"from": role, "value": text}
                for role, text in [
                    ("human", "A?"),
                    ("function_call", json.dumps([CALL] * 2)),
                    ("observation", "3"),
                    ("gpt", "One"),
                ]
            ],
        },
        TOOL_USE,
    ),
    "openai functions": (
        {
            "functions": [FUNCTION],
            "messages": [*chat("A?"), {"role": "assistant", "function_call": CALL | {"arguments": '{"a": 1.5}'}}],
        },
        {"tools": TOOLS, "messages": [*chat("A?"), answer("", tool_calls=[{"function": CALL}])]},
    ),
    "tools beside a completion": ({"prompt": CALLING[:1], "completion": CALLING[1:], "tools": TOOLS}, TOOL_USE),
    "openai pair": (
        {
            "input": {"messages": PAIR["prompt"]},
            "preferred_output": PAIR["chosen"],
            "non_preferred_output": PAIR["rejected"],
        },
        PAIR,
    ),
    "ms-swift pair": ({"messages": PAIR["prompt"] + PAIR["chosen"], "rejected_response": "Two"}, PAIR),
    "ms-swift whole pair": (
        {"messages": PAIR["prompt"] + PAIR["chosen"], "rejected_messages": PAIR["prompt"] + PAIR["rejected"]},
        PAIR,
    ),
    "axolotl pair": (
        {"system": "Be brief.", "question": "A?", "chosen_response": "One", "rejected_response": "Two"},
        PAIR,
    ),
    "json as an answer": (
        {"prompt": "A?", "answer": '[{"role": "CEO"}]'},
        {"messages": chat("A?", '[{"role": "CEO"}]')},
    ),
    "reasoning": (
        {"messages": chat("A?", "One"), "reasoning_content": "Hm"},
        {"messages": chat("A?", "<think>\nHm\n</think>\n\nOne")},
    ),
    "context beside whole pairs": (
        {"context": "C.", "chosen": chat("A?", "One"), "rejected": chat("A?", "Two")},
        {"prompt": "C.\n\nA?", "chosen": "One", "rejected": "Two"},
    ),
    "an answer with its end": ({"prompt": "A?", "answer": f"One{END}\n"}, {"messages": chat("A?", "One")}),
}


@pytest.mark.parametrize("name", ALIKE)
def test_a_convention_gives_the_samples_of_plain_messages(model, tmp_path, name):
    row, plain = ALIKE[name]
    wanted = samples(model[0], write_jsonl(tmp_path / "plain.jsonl", [plain]))
    assert samples(model[0], write_jsonl(tmp_path / "rows.jsonl", [row])) == wanted
    assert samples(model[0], write_csv(tmp_path / "rows.csv", [row])) == wanted


def trained(model, tmp_path, row, *settings):
    found = samples(model[0], write_jsonl(tmp_path / "rows.jsonl", [row]), *settings)
    return [text for sample in found for _, text in trained_spans(sample, model[1])]


def test_parts_of_messages_and_prompts_are_trained_as_marked(model, tmp_path):
    detail = [{"begin_offset": 0, "end_offset": 3, "train": False}, {"begin_offset": 4, "end_offset": 7, "train": True}]
    assert trained(model, tmp_path, {"messages": [*chat("A?"), answer("Hé, then", train_detail=detail)]}) == [
        "then" + END
    ]
    parts = [{"type": "text", "text": text, "train": text != " no"} for text in ("yes", " no", " again")]
    assert trained(model, tmp_path, {"messages": [*chat("A?"), answer(parts)]}) == ["yes", " again" + END]
    asked = [{"role": "user", "content": "A?", "train": True}, answer("One")]
    assert trained(model, tmp_path, {"messages": asked}) == ["A?", "One" + END]
    segments = [{"label": False, "text": "<s>A?"}, {"label": True, "text": "One</s>"}]
    assert trained(model, tmp_path, {"segments": segments}) == ["One</s>"]


def test_names_and_texts_can_be_changed(model, tmp_path):
    row = {"talk": [{"who": "me", "says": "Are you X?"}, {"who": "bot", "says": "I am X."}]}
    settings = ["data.rename=[talk=messages,who=role,says=content,me=user,bot=assistant]", "data.replace=[X=Ada]"]
    assert trained(model, tmp_path, row, *settings) == ["I am Ada." + END]


def test_text_with_its_special_tokens_does_not_get_them_twice(model, tmp_path):
    folder, tokenizer = model
    prompt = tokenizer.apply_chat_template(chat("A?"), add_generation_prompt=True, tokenize=False)
    (sample,) = samples(folder, write_jsonl(tmp_path / "rows.jsonl", [{"prompt": prompt, "completion": "One" + END}]))
    assert trained_spans(sample, tokenizer) == [(prompt, "One" + END)]
    llama = sentencepiece_tokenizer()
    (sample,) = samples(llama, write_jsonl(tmp_path / "rows.jsonl", [{"text": "<s>One</s>"}]))
    assert [sample["input_ids"].count(token) for token in (1, 2)] == [1, 1]


def test_masks_beside_token_ids(model, tmp_path):
    row = {"input_ids": [9, 8, 7, 6, 2], "completion_mask": [0, 0, 0, 1, 1]}
    (sample,) = samples(model[0], write_jsonl(tmp_path / "rows.jsonl", [row]))
    assert sample["labels"] == [-100] * 3 + [6, 2]
    row = {"input_ids": [1, 2, 3, 4, 5], "assistant_masks": [0, 1, 0, 0, 1], "seq_lengths": [2, 3]}
    assert [one["labels"] for one in samples(model[0], write_jsonl(tmp_path / "rows.jsonl", [row]))] == [
        [-100, 2],
        [-100, -100, 5],
    ]


def test_a_bad_answer_is_never_trained(model, tmp_path):
    folder, tokenizer = model
    rated = [{"prompt": "Do cats bark?", "completion": text, "label": text == "No."} for text in ("No.", "Yes.")]
    rows = write_jsonl(tmp_path / "rows.jsonl", rated)
    for settings in ([], ["data.format=prompt_answer", "data.answer=completion"]):
        found, log = samples_and_log(folder, rows, *settings)
        assert [trained_spans(one, tokenizer)[0][1] for one in found] == ["No." + END]
        assert "skipped 1 row with an answer that is labelled as bad" in log
    numbers = write(tmp_path / "rows.csv", "prompt,answer,label\nA?,One,1\nB?,Two,0\n")
    error = run_data(folder, numbers, status=2).stderr
    assert "line 2" in error and "data.label=none" in error and "data.label=label" in error
    assert [len(samples(folder, numbers, f"data.label={choice}")) for choice in ("label", "none")] == [1, 2]


@pytest.mark.parametrize(
    ("row", "choice"),
    [
        ({"text": "Fine", "label": "good"}, "data.format=text"),
        ({"question": "A?", "history": "Smokes", "answer": "One"}, "data.rename=history=unused"),
        ({"question": "A?", "tools": "wrench", "answer": "One"}, "data.rename=tools=unused"),
        (TWO | {"system": "Be long."}, "data.system=none"),
        ({"messages": chat("<image>What?", "A cat"), "images": ["cat.png"]}, "data.rename=images=unused"),
    ],
)
def test_a_column_that_changes_the_meaning_stops_auto(model, tmp_path, row, choice):
    file = write_jsonl(tmp_path / "rows.jsonl", [row])
    assert choice in run_data(model[0], file, status=2).stderr
    assert len(samples(model[0], file, choice)) == 1


def test_a_bad_answer_is_only_context_in_a_chain(model, tmp_path):
    rows = write(tmp_path / "rows.csv", "id,parent_id,prompt,answer,kto_tag\n1,,A?,Bad,false\n2,1,B?,Two,true\n")
    (sample,) = samples(model[0], rows, "data.parent=parent_id")
    assert [text for _, text in trained_spans(sample, model[1])] == ["Two" + END]


def test_calls_that_a_template_would_drop_are_refused(tmp_path):
    folder, _ = model_with("gpt-oss", tmp_path / "model")
    assert "writes only one call" in run_data(folder, write_jsonl(tmp_path / "rows.jsonl", [TOOL_USE]), status=2).stderr


def test_a_template_that_writes_calls_only_beside_null_content(model, tmp_path):
    """As DeepSeek-V3's. transformers leaves a null key out, and with it the call."""
    template = write(
        tmp_path / "calls.jinja",
        "{% for m in messages %}<|im_start|>{{ m.role }}:{{ m.tool_calls[0].function | tojson if m.content is none "
        "else m.content }}<|im_end|>{% endfor %}{{ '<|im_start|>assistant:' if add_generation_prompt }}",
    )
    row = {"messages": [*chat("A?"), answer(None, tool_calls=[{"type": "function", "function": CALL}])]}
    (sample,) = samples(model[0], write_jsonl(tmp_path / "rows.jsonl", [row]), f"data.template={template}")
    assert [text for _, text in trained_spans(sample, model[1])] == [json.dumps(CALL) + END]


def test_auto_uses_system_and_context(model, tmp_path):
    row = {"system": "You run a library.", "context": "Loan 57 ends in May", "question": "Until?", "answer": "May."}
    rows = write_csv(tmp_path / "rows.csv", [row])
    assert samples(model[0], rows) == samples(model[0], rows, "data.system=system", "data.prompt=[context,question]")
    assert "Loan 57" in model[1].decode(samples(model[0], rows)[0]["input_ids"]).split("assistant")[0]


@pytest.fixture(scope="module")
def trl_model(model, tmp_path_factory):
    folder = make_model(tmp_path_factory.mktemp("trl"), tokenizer=model[0], vocab_size=len(model[1]))
    (folder / "chat_template.jinja").write_text((model[0] / "chat_template.jinja").read_text())
    return folder


def prepared_by(trainer, config, folder, row, tmp_path):
    arguments = config(str(tmp_path / "trl"), use_cpu=True, bf16=False, max_length=None, report_to=[])
    network, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    return trainer(network, args=arguments, train_dataset=Dataset.from_list([row]), processing_class=tokenizer)


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        ({"text": "The sky is blue."}, []),
        ({"prompt": "The sky is", "completion": " blue."}, ["data.template=none"]),
        (TWO, ["data.train_on=all"]),
        ({"messages": CALLING, "tools": json.dumps(TOOLS)}, ["data.train_on=all"]),
        (ALIKE["trl completion"][0], []),
        ({"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}, []),
    ],
    ids=["text", "completion", "messages", "tools", "chat completion", "tokens"],
)
def test_samples_equal_those_of_trl(trl_model, tmp_path, row, settings):
    config = partial(SFTConfig, completion_only_loss=True) if "completion_mask" in row else SFTConfig
    trainer = prepared_by(SFTTrainer, config, trl_model, row, tmp_path)
    theirs = {key: value[0].tolist() for key, value in trainer.data_collator([trainer.train_dataset[0]]).items()}
    (ours,) = samples(trl_model, write_jsonl(tmp_path / "rows.jsonl", [row]), *settings)
    assert ours["input_ids"] == theirs["input_ids"]
    if isinstance(row.get("completion"), list):
        theirs["labels"][-1] = -100  # The newline after the end of turn, which is never generated.
    assert ours["labels"] == theirs["labels"]


@pytest.mark.parametrize(
    ("row", "settings"),
    [
        (PAIR, []),
        ({side: PAIR["prompt"] + PAIR[side] for side in ("chosen", "rejected")}, []),
        ({"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}, ["data.template=none"]),
    ],
    ids=["chat", "implicit prompt", "text"],
)
def test_pairs_equal_those_of_trl(trl_model, tmp_path, row, settings):
    theirs = prepared_by(DPOTrainer, DPOConfig, trl_model, row, tmp_path).train_dataset[0]
    (ours,) = samples(trl_model, write_jsonl(tmp_path / "rows.jsonl", [row]), *settings)
    for prefix, side in (("", "chosen"), ("rejected_", "rejected")):
        assert ours[prefix + "input_ids"] == theirs["prompt_ids"] + theirs[f"{side}_ids"]
        assert next(i for i, label in enumerate(ours[prefix + "labels"]) if label != -100) == len(theirs["prompt_ids"])
