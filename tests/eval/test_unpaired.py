"""The metrics of KTO, against transformers."""

import json

import pytest
import torch
from chat_data import write_jsonl
from harness import shardtune
from letters import make_letters_model, text_rows
from reference import load_model, read_lines
from transformers import AutoTokenizer


def answer_log_probs(folder, rows):
    model, tokenizer = load_model(folder), AutoTokenizer.from_pretrained(folder)
    for row in rows:
        ids = tokenizer(f"<user>{row['prompt']}</s><assistant>{row['completion']}</s>", return_tensors="pt").input_ids
        with torch.no_grad():
            log_probs = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        yield log_probs[-len(row["completion"]) - 1 :, 0]


def test_kto_reports_each_answers_reward_in_a_run_and_in_eval(tmp_path):
    start = make_letters_model(tmp_path / "start")
    rows = [row | {"label": i % 3 > 0} for i, row in enumerate(text_rows(9, "prompt", "completion"))]
    data, run = tmp_path / "rows.jsonl", tmp_path / "run"
    write_jsonl(data, rows)
    settings = ["objective.name=kto", "train.steps=2", "train.batch=3", "optimizer.lr=1e-3", "train.precision=fp32"]
    shardtune("train", f"model={start}", f"data.train={data}", f"data.validation={data}", f"output={run}", *settings)

    before, after = (list(answer_log_probs(folder, rows)) for folder in (start, run / "model"))
    rewards = 0.1 * torch.stack([new.sum() - old.sum() for old, new in zip(before, after, strict=True)])
    is_good = torch.tensor([row["label"] for row in rows])
    expected = {
        "loss": (1 - torch.where(is_good, rewards, -rewards).sigmoid()).mean(),
        "perplexity": (-torch.cat([own for own, good in zip(after, is_good, strict=True) if good]).mean()).exp(),
        "reward_accuracy": ((rewards > 0) == is_good).double().mean(),
        "reward_margin": rewards[is_good].mean() - rewards[~is_good].mean(),
    }
    first, *_, last = read_lines(run / "eval.jsonl")
    assert first["reward_accuracy"] == 0
    for scores in (last, json.loads(shardtune("eval", run, "--json").stdout)):
        assert {name: scores[name] for name in expected} == pytest.approx(
            {name: value.item() for name, value in expected.items()}, rel=1e-4, abs=1e-5
        )
    names = ["chosen_reward" if row["label"] else "rejected_reward" for row in rows]
    predictions = read_lines(run / "predictions/step-2.jsonl")
    assert [row[name] for row, name in zip(predictions, names, strict=True)] == pytest.approx(
        rewards.tolist(), abs=1e-4
    )
    assert shardtune("eval", run, "--show", 1).stdout.split()[::2][:2] == ["rewards:", "rejected"]
