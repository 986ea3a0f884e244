"""A tiny model whose tokens are single characters, so that its text shows its tokens, and data for it."""

import json
import random
import shutil
import string

import torch
from reference import edit_json, load_model, make_model
from tokenizers import Tokenizer, decoders, models, processors
from transformers import PreTrainedTokenizerFast

SPECIAL = ["<pad>", "<s>", "</s>", "<system>", "<user>", "<assistant>"]
CHARACTERS = string.ascii_letters + string.digits + string.punctuation + " \n\té—\u00a0\u3000"
TEMPLATE = (
    "<s>{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def make_letters_model(folder, **config):
    vocabulary = {token: index for index, token in enumerate([*SPECIAL, *CHARACTERS])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    make_model(folder, vocab_size=len(vocabulary), pad_token_id=0, bos_token_id=1, eos_token_id=2, **config)
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **names).save_pretrained(folder)
    return folder


def make_talkative_model(folder, **config):
    """It never writes a special token, so its text shows every token and goes on for as long as it is let."""
    model = load_model(make_letters_model(folder, **config))
    with torch.no_grad():
        model.lm_head.weight[: len(SPECIAL)] = 0
        model.lm_head.weight *= 2
    model.save_pretrained(folder)
    return folder


def words(generator, most):
    count = generator.randint(1, most)
    return " ".join("".join(generator.choices("abcdefgh", k=generator.randint(1, 5))) for _ in range(count))


def text_rows(count, *columns, seed=0):
    generator = random.Random(seed)
    return [{column: words(generator, 6) for column in columns} for _ in range(count)]


def stopped_after(step, finished, output):
    """A copy of a finished run's folder as a kill would have left it, with that checkpoint as its newest."""
    shutil.copytree(finished, output, ignore=shutil.ignore_patterns("model", "adapter"))
    edit_json(output / "run.json", finished=False)
    for folder in (output / "checkpoints").glob("step-*"):
        if json.loads((folder / "manifest.json").read_text())["step"] > step:
            shutil.rmtree(folder)
    return output
