"""What a run leaves behind, and using it: in shardtune, transformers and PEFT."""

import json
import math
import shlex
import shutil

import pytest
import torch
import yaml
from harness import shardtune, unwrapped
from peft import AutoPeftModelForCausalLM
from reference import (
    edit_json,
    evaluate,
    load_model,
    loss_on,
    make_model,
    read_lines,
    read_tensors,
    train,
    write_lines,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from vocabularies import VOCABULARY, tokenizer_folder


@pytest.mark.parametrize(
    ("stored", "setting", "saved"),
    [
        (torch.bfloat16, "auto", torch.bfloat16),
        (torch.float16, "auto", torch.float16),
        (torch.float32, "bf16", torch.bfloat16),
        (torch.bfloat16, "fp32", torch.float32),
    ],
)
def test_transformers_loads_the_model_and_agrees_with_eval(token_file, tmp_path, stored, setting, saved):
    base = make_model(tmp_path / "base", dtype=stored)
    run = train(base, token_file, tmp_path / "run", "train.epochs=3", f"train.save_dtype={setting}", ranks=2)
    assert {tensor.dtype for tensor in load_file(run.folder / "model.safetensors").values()} == {saved}
    model, report = AutoModelForCausalLM.from_pretrained(run.folder, dtype="auto", output_loading_info=True)
    assert model.dtype == saved
    assert not any(report.values())

    rows = read_lines(token_file)
    score = evaluate(run.folder, token_file)
    assert score["loss"] == pytest.approx(loss_on(load_model(run.folder), rows).item(), rel=1e-5)
    assert score["loss"] < evaluate(base, token_file)["loss"] - 0.1
    assert score["perplexity"] == pytest.approx(math.exp(score["loss"]))
    assert score["trained_tokens"] == sum(label != -100 for row in rows for label in row["labels"][1:])


@pytest.mark.parametrize("settings", [[], ["lora.targets=[v_proj,up_proj]", "lora.alpha=5.5"]])
def test_peft_loads_the_adapter_and_agrees_with_eval(tiny, token_file, tmp_path, settings):
    run = train(tiny, token_file, tmp_path, "lora.rank=4", "train.epochs=5", "optimizer.lr=1e-2", *settings, ranks=2)
    assert len(run.weights) == (8 if settings else 28)
    loss = loss_on(AutoPeftModelForCausalLM.from_pretrained(run.folder), read_lines(token_file)).item()
    assert loss < evaluate(tiny, token_file)["loss"] - 0.1
    for model in (run.folder, tmp_path):
        assert evaluate(model, token_file)["loss"] == pytest.approx(loss, rel=1e-5)


def test_an_adapter_whose_base_has_moved(tiny, token_file, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base")
    adapter = train(base, token_file, tmp_path / "run", "lora.rank=2").folder
    before = evaluate(adapter, token_file)
    moved = base.rename(tmp_path / "moved")
    assert "model=FOLDER" in shardtune("eval", adapter, f"data.validation={token_file}", status=2).stderr
    assert evaluate(adapter, token_file, f"model={moved}") == before


def test_both_spellings_of_rope_settings(tiny, token_file, tmp_path):
    scaling = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    scaling["original_max_position_embeddings"] = 64
    old, new = (shutil.copytree(tiny, tmp_path / name) for name in ("old", "new"))
    edit_json(old / "config.json", rope_parameters=None, rope_theta=500000.0, rope_scaling=scaling)
    edit_json(new / "config.json", rope_parameters=scaling | {"rope_theta": 500000.0})
    loss = evaluate(old, token_file)["loss"]
    assert loss == evaluate(new, token_file)["loss"] != pytest.approx(evaluate(tiny, token_file)["loss"], rel=1e-4)
    saved = train(old, token_file, tmp_path / "run", "optimizer.lr=0").folder
    assert loss_on(load_model(saved), read_lines(token_file)).item() == pytest.approx(loss, rel=1e-5)

    edit_json(new / "config.json", rope_parameters={"rope_type": "linear", "factor": 4.0, "rope_theta": 100.0})
    want = loss_on(load_model(new), read_lines(token_file)).item()
    assert evaluate(new, token_file)["loss"] == pytest.approx(want, rel=1e-5)


@pytest.mark.parametrize("stored", ["head alone", "both alike", "both different"])
def test_tied_models_as_people_store_them(token_file, tmp_path, stored):
    base = make_model(tmp_path / "base", tie_word_embeddings=True)
    tensors = read_tensors(base)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (2 if stored == "both different" else 1)
    if stored == "head alone":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, base / "model.safetensors", {"format": "pt"})
    rows = read_lines(token_file)
    want = loss_on(load_model(base), rows).item()
    assert evaluate(base, token_file)["loss"] == pytest.approx(want, rel=1e-5)
    saved = train(base, token_file, tmp_path / "run", "optimizer.lr=0").folder
    assert loss_on(load_model(saved), rows).item() == pytest.approx(want, rel=1e-5)


def test_the_output_folder(tiny, token_file, tmp_path):
    arguments = [f"model={tiny}", f"data.train={token_file}", "data.validation=0.1", "train.batch=8", "train.epochs=2"]
    finished = shardtune("train", *arguments, "train.eval_every=4", cwd=tmp_path)
    output = tmp_path / "runs" / f"{tiny.name}-tokens"
    assert tmp_path / finished.stdout.strip() == output / "model"

    metrics = read_lines(output / "metrics.jsonl")
    assert [(line["step"], line["samples"]) for line in metrics] == list(enumerate([8, 8, 4] * 2, 1))
    assert list(metrics[0]) == ["step", "loss", "grad_norm", "lr", "samples", "tokens", "trained_tokens", "seconds"]
    assert sum(line["tokens"] for line in metrics[:3]) == sum(line["tokens"] for line in metrics[3:])
    assert metrics[0]["tokens"] != metrics[3]["tokens"]
    assert [line["step"] for line in read_lines(output / "eval.jsonl")] == [0, 4, 6]
    assert read_lines(output / "events.jsonl")[-1]["event"] == "finish"

    recipe = yaml.safe_load((output / "recipe.yaml").read_text())
    assert (recipe["optimizer"]["lr"], recipe["data"]["format"]) == (2e-5, "tokens")
    # No number means that train.recompute alone decides, as it must if it is overridden.
    assert [key for key, value in recipe["train"].items() if value == "auto"] == ["share_prefixes", "recomputed_layers"]
    shardtune("train", output / "recipe.yaml", "output=again", cwd=tmp_path)
    assert (tmp_path / "again/model/model.safetensors").read_bytes() == (
        output / "model/model.safetensors"
    ).read_bytes()


def test_validation_loss_and_eval_of_a_run(tiny, token_file, tmp_path):
    train(tiny, token_file, tmp_path, "data.validation=0.25", "train.epochs=3", ranks=2)
    logged = read_lines(tmp_path / "eval.jsonl")
    assert json.loads(shardtune("eval", tmp_path, "--json").stdout)["loss"] == pytest.approx(
        logged[-1]["loss"], rel=1e-5
    )
    assert logged[0]["loss"] != logged[-1]["loss"]


def test_eval_of_a_run_never_passes_other_samples_off_as_held_out(tiny, token_file, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", read_lines(token_file))
    train(tiny, data, tmp_path / "run", "data.validation=0.25")
    assert "not the samples" in shardtune("eval", tmp_path / "run", "data.validation=0.5", status=2).stderr
    write_lines(data, read_lines(token_file)[1:])
    assert "not the samples" in shardtune("eval", tmp_path / "run", status=2).stderr


def test_eval_of_a_run_on_a_file_with_other_columns(chat_model, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\nOne?,Two.\n")
    (tmp_path / "b.csv").write_text("prompt,response\nOne?,Two.\n")
    run = train(chat_model, tmp_path / "a.csv", tmp_path / "run", "lora.rank=2", "data.template=none")
    want = evaluate(run.folder.parent, tmp_path / "a.csv")
    assert evaluate(run.folder.parent, tmp_path / "b.csv") == want
    # The adapter's template holds even where the tokenizer must come from the base.
    (run.folder / "tokenizer.json").unlink()
    assert evaluate(run.folder, tmp_path / "b.csv") == want


def test_training_from_scratch_needs_only_a_config(tiny, token_file, tmp_path):
    (tmp_path / "base").mkdir()
    shutil.copy(tiny / "config.json", tmp_path / "base")
    settings = ["train.from_scratch=true", "optimizer.lr=0"]
    one, two = (train(tmp_path / "base", token_file, tmp_path / str(n), *settings, ranks=n).weights for n in (1, 2))
    assert one.keys() == read_tensors(tiny).keys()
    for name, weight in one.items():
        assert torch.equal(weight, two[name])
        assert weight.eq(1).all() if weight.ndim == 1 else weight.std().item() == pytest.approx(0.2, rel=0.15)


def greedy(model, tokenizer, ids, count):
    output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0]
    return tokenizer.decode(output[len(ids) :], skip_special_tokens=True)


ANSWERS = {"What is two,\nplus two?": 'It is\n"four".', "Name a colour": "Blue", "Say hello": "Grüß dich 🦙"}


@pytest.mark.parametrize("template", ["auto", "none"])
@pytest.mark.parametrize(("tokenizer_name", "vocabulary"), [("byte-level", VOCABULARY), ("phi-3-mini", 32064)])
def test_train_on_a_csv_and_then_generate(tmp_path, tokenizer_name, vocabulary, template):
    files = tokenizer_folder(tokenizer_name)
    base = make_model(tmp_path / "base", tokenizer=files, vocab_size=vocabulary, hidden_size=96, initializer_range=0.3)
    quoted = [",".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in ANSWERS.items()]
    (tmp_path / "my.csv").write_bytes("\r\n".join(["Question,Answer", *quoted, ""]).encode("utf-8-sig"))
    settings = [f"data.template={template}", "train.steps=80", "optimizer.lr=2e-2"]
    trained = shardtune("train", f"model={base}", "data.train=my.csv", "lora.rank=16", *settings, cwd=tmp_path)

    suggested = shlex.split(unwrapped(trained.stderr).partition("try it: ")[2])
    assert suggested[1:4] == ["generate", "runs/base-my/adapter", "--prompt"]
    adapter = tmp_path / suggested[2]
    peer, tokenizer = load_model(base, adapter), AutoTokenizer.from_pretrained(adapter)
    peer.generation_config.eos_token_id = json.loads((adapter / "generation_config.json").read_text())["eos_token_id"]
    for question, answer in ANSWERS.items():
        assert shardtune(*suggested[1:4], question, cwd=tmp_path).stdout == answer + "\n"
        ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
        assert greedy(peer, tokenizer, ids["input_ids"], 30) == answer

    after = evaluate(adapter.parent, tmp_path / "my.csv", "--show", 1)
    assert after["exact_match"] == 1
    assert after["answers"] == [{"expected": 'It is\n"four".', "answer": 'It is\n"four".'}]
    assert evaluate(base, tmp_path / "my.csv", "--exact-match")["exact_match"] == 0


@pytest.mark.parametrize("settings", [[], ["train.micro_batch_tokens=7"], ["train.kernels=portable"]])
def test_the_cache_gives_the_text_of_transformers(chat_model, settings):
    prompt = "The cache must hold more than one block of keys, so this prompt goes on. " * 4 + "And"
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    want = greedy(load_model(chat_model), tokenizer, tokenizer.encode(prompt), 20)
    got = shardtune("generate", chat_model, *settings, "--raw", "--prompt", prompt, "--max-tokens", 20).stdout
    assert got == want + "\n"


def test_the_real_smollm2_answers_as_in_transformers(smollm2):
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    question = "What is the capital of France?"
    ids = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    want = greedy(load_model(smollm2), tokenizer, ids["input_ids"], 24)
    assert "Paris" in want
    assert shardtune("generate", smollm2, "--prompt", question, "--max-tokens", 24).stdout == want + "\n"


def test_eval_reads_text_with_the_model_template(chat_model, tmp_path):
    data = write_lines(tmp_path / "rows.jsonl", [{"prompt": q, "answer": a} for q, a in ANSWERS.items()])
    shown = shardtune("data", f"model={chat_model}", f"data.train={data}", "--json").stdout.splitlines()
    want = loss_on(load_model(chat_model), [json.loads(line) for line in shown]).item()
    assert evaluate(chat_model, data)["loss"] == pytest.approx(want, rel=1e-5)
