"""Two small tokenizers of the kinds that real models have, trained on made-up prose once in each process."""

import json
import random
from functools import cache
from pathlib import Path

from harness import session_folder, shared, unavailable
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

VOCABULARY = 2048
OWN_TOKENIZERS = ["byte-level", "sentencepiece"]
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role ~ '\\n' ~ turn.content }}<|im_end|>{{ '\\n' }}{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)

# The commonest come first.
WORDS = """
the a is of and to in it that you I for on with as was not this be are at or one two three four by from have
user assistant system What It The Yes No Hi Hello there text word answer question prompt time upon Once Say Count
Add Row sky blue green token tokenizer able other long short each must more than so past grow which change
naïve café größer Привет 日本語 🙂 it's we've I'll 42 1900 31415
""".split()  # noqa: SIM905
SYLLABLES = [start + vowel + end for start in "bdfghklmnprstvw" for vowel in "aeiou" for end in ("", "", "n", "r", "s")]


def prose(words, seed=0):
    """Sentences and indented lines of about that many words, of which half are common and half are nonsense."""
    generator = random.Random(seed)
    common = generator.choices(WORDS, [1 / (rank + 20) for rank in range(len(WORDS))], k=words)
    gaps = generator.choices([" ", ", ", ". ", "? ", ".\n", ":\n\n", "\n    "], [60, 6, 4, 1, 2, 1, 1], k=words)

    def nonsense():
        return "".join(generator.choices(SYLLABLES, k=generator.randint(1, 3)))

    return "".join((nonsense() if i % 2 else common[i]) + gaps[i] for i in range(words)).strip()


def train(tokenizer, size, **options):
    trainer = trainers.BpeTrainer(vocab_size=size, show_progress=False, **options)
    tokenizer.train_from_iterator([prose(12_000), *["\n".join(WORDS)] * 20], trainer)
    assert tokenizer.get_vocab_size() == size
    return tokenizer


def save(name, tokenizer, **config):
    folder = session_folder(name)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"clean_up_tokenization_spaces": False}))
    return folder


@cache
def byte_level_tokenizer():
    """As SmolLM2's: it adds no BOS, splits digits, and has ChatML's markers as the ids 1 and 2, and its template."""
    tokenizer = Tokenizer(models.BPE())
    splits = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(splits), decoders.ByteLevel()
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    train(tokenizer, VOCABULARY, special_tokens=special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    roles = {"unk_token": special[0], "bos_token": special[1], "eos_token": special[2], "pad_token": special[2]}
    return save("byte-level", tokenizer, tokenizer_class="GPT2Tokenizer", chat_template=CHATML, **roles)


@cache
def sentencepiece_tokenizer():
    """As Llama 2's: it adds a BOS and a leading space, falls back on bytes, and has no template."""
    special = ["<unk>", "<s>", "</s>"]
    first = [*special, *(f"<0x{byte:02X}>" for byte in range(256))]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("\n", "removed"), pre_tokenizers.Metaspace()])
    indents = ["▁▁", "▁▁▁▁"]
    letters = [chr(code) for code in range(0x21, 0x7F)]
    learnt = train(learner, VOCABULARY - len(first) - len(indents), initial_alphabet=letters).get_vocab()
    pieces = [*sorted(learnt, key=learnt.get), *indents]
    vocabulary = {piece: index for index, piece in enumerate(first + pieces)}
    # SentencePiece joins any two pieces that make a third, so every way to cut a piece in two is a merge.
    cuts = ((piece[:at], piece[at:]) for piece in pieces for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]

    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    tokenizer.add_special_tokens(special)
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    roles = dict(zip(("unk_token", "bos_token", "eos_token"), special, strict=True))
    return save("sentencepiece", tokenizer, tokenizer_class="LlamaTokenizer", add_bos_token=True, legacy=False, **roles)


def tokenizer_folder(name):
    """One of those above, or a real model's. Copy it before changing it."""
    own = {"byte-level": byte_level_tokenizer, "sentencepiece": sentencepiece_tokenizer}
    return own[name]() if name in own else shared(f"data/tokenizers/{name}")


def hub_tokenizer(name):
    """The folder with a real model's tokenizer and config, fetched without its weights."""
    from huggingface_hub import snapshot_download

    patterns = ["config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"]
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except OSError as error:
        return unavailable(f"needs {name} from the Hub: {error}")
