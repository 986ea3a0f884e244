"""What real models keep beside their weights, through the `data` verb and a run: tokenizers, processors, configs."""

import json
import math

from chat_data import alpaca_rows, chat, samples, write_jsonl
from reference import edit_json, loss_on, make_model, train
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from vocabularies import CHATML, byte_level_tokenizer, hub_tokenizer, prose


def test_granite_chats_get_the_ids_of_transformers(tmp_path):
    folder = hub_tokenizer("ibm-granite/granite-3.1-1b-a400m-instruct")
    system = {"role": "system", "content": "Be brief."}
    tools = [{"type": "function", "function": {"name": "add", "description": "Adds", "parameters": {}}}]
    rows = [
        {"messages": chat("Add  12345 and 6.", "  12351\n", "naïve 日本語 🙂?", prose(40))},
        {"messages": [system, *chat(prose(30, 1), "def f():\n\treturn 1")]},
        {"messages": chat("Add", "3"), "tools": tools},
    ]
    theirs = AutoTokenizer.from_pretrained(folder)
    for row, sample in zip(rows, samples(folder, write_jsonl(tmp_path / "rows.jsonl", rows)), strict=True):
        expected = theirs.apply_chat_template(row["messages"], tools=row.get("tools"))["input_ids"]
        assert sample["input_ids"] == expected[: len(sample["input_ids"])]
        assert not theirs.decode(expected[len(sample["input_ids"]) :]).strip()


def test_a_run_with_a_unigram_tokenizer(tmp_path):
    (tokenizer := tmp_path / "tokenizer").mkdir()
    for file in hub_tokenizer("google-t5/t5-small").glob("tokenizer*.json"):
        (tokenizer / file.name).write_bytes(file.read_bytes())
    model = make_model(tmp_path / "base", tokenizer=tokenizer, vocab_size=32100)
    rows = [{"prompt": row["instruction"], "answer": row["output"]} for row in alpaca_rows(16)]
    file = write_jsonl(tmp_path / "rows.jsonl", rows)
    run = train(model, file, tmp_path / "run")
    theirs, ours = AutoTokenizer.from_pretrained(run.folder), samples(model, file)
    for row, sample in zip(rows, ours, strict=True):
        assert sample["input_ids"] == theirs.apply_chat_template(chat(*row.values()))["input_ids"]
        assert [label for label in sample["labels"] if label != -100] == theirs.encode(row["answer"])
    expected = loss_on(AutoModelForCausalLM.from_pretrained(model), ours).item()
    assert math.isclose(run.metrics[0]["loss"], expected, rel_tol=1e-4)


def test_a_result_keeps_the_processor_and_numbers_that_are_not_finite(tmp_path):
    model = make_model(tmp_path / "base", tokenizer=byte_level_tokenizer(), vocab_size=2048)
    edit_json(model / "config.json", time_step_limit=[-math.inf, math.inf], note='NaN " Infinity', unset=math.nan)
    edit_json(model / "tokenizer_config.json", chat_template=None)
    kept = ["preprocessor_config.json", "video_preprocessor_config.json", "tekken.json"]
    for name in kept:
        (model / name).write_text(f'{{ "file":"{name}" }}')
    (model / "processor_config.json").write_text(json.dumps({"chat_template": CHATML, "patch_size": 14}))
    (model / "chat_template.json").write_text(json.dumps({"chat_template": "outranked"}))
    file = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat("A?", "One")}] * 16)
    result = train(model, file, tmp_path / "run").folder

    config = AutoConfig.from_pretrained(result)
    assert (config.time_step_limit, config.note) == ([-math.inf, math.inf], 'NaN " Infinity')
    assert math.isnan(config.unset)
    assert all((result / name).read_bytes() == (model / name).read_bytes() for name in kept)
    assert (result / "chat_template.jinja").read_text() == CHATML
    assert json.loads((result / "processor_config.json").read_text()) == {"patch_size": 14}
    assert not (result / "chat_template.json").exists()
