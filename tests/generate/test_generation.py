"""`generate` and `chat`, against transformers."""

import os
import subprocess

import pytest
import torch
import transformers
from harness import BIN, shardtune
from letters import make_letters_model, make_talkative_model
from reference import edit_json, load_model
from transformers import AutoTokenizer


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    return make_talkative_model(tmp_path_factory.mktemp("letters"))


def greedy(model, tokenizer, ids, count, **settings):
    output = model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False, tokenizer=tokenizer, **settings)
    return tokenizer.decode(output[0, len(ids) :], skip_special_tokens=True)


def complete(model, prompt, *flags):
    return shardtune("generate", model, "--raw", "--prompt", prompt, "--max-tokens", 60, *flags).stdout[:-1]


def mix(value):
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def mix_words(words):
    """ops/noise.h."""
    words = (words ^ words >> 16) * 0x21F0AAAD % 2**32
    words = (words ^ words >> 15) * 0x735A2D97 % 2**32
    return words ^ words >> 15


def race_times(seed, position, vocabulary):
    """base/random.h and ops/sampling.h, in lane 0."""
    stream = mix(seed)
    for coordinate in (len("sampling"), *b"sampling", 0):
        stream = mix(mix(stream + coordinate * 0x9E3779B97F4A7C15))
    key = mix(stream + position * 0x9E3779B97F4A7C15)
    words = mix_words(mix_words(torch.arange(vocabulary) * 0x9E3779B9 % 2**32 ^ key % 2**32) ^ key >> 32)
    return -torch.log1p(-((words >> 1).double() + 0.5) / 2**31)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.5},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_p": 0.0},
        {"repetition_penalty": 1.3, "temperature": 2.0, "top_k": 20, "top_p": 0.8},
    ],
)
def test_sampling_draws_from_the_distribution_of_transformers(letters, settings):
    model, tokenizer = load_model(letters), AutoTokenizer.from_pretrained(letters)
    config = transformers.GenerationConfig(**({"do_sample": True, "top_k": 0} | settings))
    processors = model._get_logits_processor(config, input_ids_seq_length=5, device="cpu")
    ids = prompt = tokenizer.encode("Once")
    for draw in range(60):
        with torch.no_grad():
            weights = processors(torch.tensor([ids]), model(torch.tensor([ids])).logits[:, -1])[0].double().softmax(0)
        token = (weights / race_times(7, draw, len(weights))).argmax().item()
        if token == tokenizer.eos_token_id:
            break
        ids = [*ids, token]
    flags = [word for key, value in settings.items() for word in ("--" + key.replace("_", "-"), value)]
    assert len(ids) > 20
    assert complete(letters, "Once", *flags, "--seed", 7) == tokenizer.decode(ids[len(prompt) :], True)


def test_the_seed_decides(letters):
    texts = [complete(letters, "Once", "--temperature", 1, *seed) for seed in ([], ["--seed", 0], ["seed=1"])]
    assert texts[0] == texts[1] != texts[2]


def test_a_greedy_repetition_penalty_counts_the_prompt(letters):
    model, tokenizer = load_model(letters), AutoTokenizer.from_pretrained(letters)
    prompt = "Once" + complete(letters, "Once")[:20]
    want = greedy(model, tokenizer, tokenizer.encode(prompt), 60, repetition_penalty=1.7)
    assert complete(letters, prompt, "--repetition-penalty", 1.7) == want != complete(letters, prompt)


def test_stop_strings_end_where_transformers_ends_and_are_left_out(chat_model):
    model, tokenizer = load_model(chat_model), AutoTokenizer.from_pretrained(chat_model)
    ids = tokenizer.encode("Once upon")
    whole = greedy(model, tokenizer, ids, 12)
    # Across two tokens, and from inside the prompt.
    end = len(greedy(model, tokenizer, ids, 5))
    across, overhanging = whole[end - 2 : end + 1], "on" + whole[0]
    stopped = greedy(model, tokenizer, ids, 12, stop_strings=["[never,ever]", across])
    assert complete(chat_model, "Once upon", "--stop", "[never,ever]", "--stop", across) == stopped[: end - 2]
    assert greedy(model, tokenizer, ids, 12, stop_strings=[overhanging]) == greedy(model, tokenizer, ids, 1)
    assert complete(chat_model, "Once upon", "--stop", overhanging) == ""


def converse(model, tokenizer, messages, questions, count):
    answers = []
    for question in questions:
        messages = [*messages, {"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answers.append(greedy(model, tokenizer, ids, count))
        messages.append({"role": "assistant", "content": answers[-1]})
    return "".join(answer + "\n" for answer in answers)


def test_a_run_speaks_with_the_system_text_that_it_was_trained_with(letters, tmp_path):
    (tmp_path / "rows.csv").write_text("question,answer\n" + "a,b\n" * 4)
    run, data = tmp_path / "run", [f"data.train={tmp_path / 'rows.csv'}", r"data.system_prompt=Be\nbrief."]
    shardtune("train", f"model={letters}", *data, "train.steps=1", "train.batch=4", f"output={run}")
    model, tokenizer = load_model(run / "model"), AutoTokenizer.from_pretrained(letters)
    for flags, text in [([], "Be\nbrief."), (["--system", "Shout."], "Shout.")]:
        want = converse(model, tokenizer, [{"role": "system", "content": text}], ["one"], 20)
        assert want != converse(model, tokenizer, [], ["one"], 20)
        assert shardtune("generate", run, "--prompt", "one", "--max-tokens", 20, *flags).stdout == want


def test_chat_remembers_until_it_is_cleared(letters):
    model, tokenizer = load_model(letters), AutoTokenizer.from_pretrained(letters)
    system = [{"role": "system", "content": "Be brief."}]
    typed = "one\n\ntwo\\\nlines\r\nthree\nfour\n/clear\nfive\n/exit\nsix"
    got = shardtune("chat", letters, "--system", "Be brief.", "--max-tokens", 9, stdin=typed).stdout
    want = converse(model, tokenizer, system, ["one", "two\nlines", "three", "four"], 9)
    assert got == want + converse(model, tokenizer, system, ["five"], 9)


def test_chat_forgets_what_the_model_has_no_positions_for(tmp_path):
    folder = make_letters_model(tmp_path)
    edit_json(folder / "config.json", max_position_embeddings=40)
    question = "a question of some length"
    talked = shardtune("chat", folder, "--max-tokens", 5, stdin=f"{question}\n" * 2)
    once = converse(load_model(folder), AutoTokenizer.from_pretrained(folder), [], [question], 5)
    assert talked.stdout == 2 * once
    assert "forgot the oldest 1 exchange" in talked.stderr


def test_text_is_printed_as_it_is_written(letters):
    command = [BIN / "shardtune", "generate", letters, "--raw", "--prompt", "Once", "--max-tokens", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            first = os.read(process.stdout.fileno(), 1 << 16)
            assert 0 < len(first) < 4096
            assert process.poll() is None
        finally:
            process.kill()


def test_the_real_smollm2_chats_as_in_transformers(smollm2):
    system = [{"role": "system", "content": "Answer in one sentence."}]
    questions = ["What is the capital of France?", "And of Italy?"]
    want = converse(load_model(smollm2), AutoTokenizer.from_pretrained(smollm2), system, questions, 16)
    assert "Rome" in want
    flags = ["--system", system[0]["content"], "--max-tokens", 16]
    assert shardtune("chat", smollm2, *flags, stdin="\n".join(questions)).stdout == want


@pytest.mark.parametrize(
    "flags",
    [
        ["--temperature", "nan"],
        ["--top-p", 1.1],
        ["--repetition-penalty", 0],
        ["--stop", ""],
        ["--system", "s", "--raw"],
    ],
)
def test_bad_flags_are_refused_by_name(letters, flags):
    assert flags[0] in shardtune("generate", letters, "--prompt", "a", *flags, status=2).stderr
