"""The vocabularies in GGUF files: llama.cpp must cut texts as tokenizers does."""

import json
import shutil

import pytest
from adapters import make_base
from harness import shardtune
from llama_cpp import TEXTS, assert_tokenises_alike, serving
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35
from vocabularies import VOCABULARY, sentencepiece_tokenizer, tokenizer_folder

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
LLAMA3 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"


def by_case(ending, digits):
    words = f"{LEAD}{UPPER}*{LOWER}+{ending}|{LEAD}{UPPER}+{LOWER}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"


def splits(*expressions):
    return [pre_tokenizers.Split(Regex(expression), "isolated") for expression in expressions]


# The steps before ByteLevel, and `ignore_merges`. DeepSeek V2's class of letters is cut short.
SPLITTERS = {
    "Llama 3, GLM-4": (splits(LLAMA3), True),
    "LFM2": (splits(LLAMA3), False),
    "OLMo, Granite 4": ([pre_tokenizers.Split(Regex(LLAMA3), "removed", invert=True)], False),
    "Qwen 2": (splits(LLAMA3.replace("{1,3}", "")), False),
    "Qwen3.5": (splits(QWEN35), False),
    "Tekken, Nemotron": (splits(by_case("", "")), True),
    "gpt-oss": (splits(by_case(f"{CONTRACTION}?", "{1,3}")), True),
    "DeepSeek V2": (
        [
            *splits("[\r\n]", r"\s?[A-Za-z" "\xb5À-ÖØ-öø-ƺ\u03f7-\u0481]+"),
            *splits("\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+", r"\s+$"),
            *splits("[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"),
            pre_tokenizers.Digits(individual_digits=True),
        ],
        False,
    ),
    "DeepSeek V3": (
        splits(
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|"""
            "[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
        ),
        False,
    ),
}
MARKS = "नमस्ते दुनिया"


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("weights"), vocab_size=VOCABULARY + 10, num_hidden_layers=1)


def with_tokenizer(weights, folder, tokenizer):
    shutil.copytree(weights, folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "</s>"}))
    return folder


def exported(base):
    shardtune("export", base, base.parent / "model.gguf")
    return base.parent / "model.gguf"


@pytest.mark.parametrize("name", SPLITTERS)
def test_byte_level_texts_are_split_alike(weights, tmp_path, name):
    steps, takes_whole_words = SPLITTERS[name]
    # Where words are cut by case, llama.cpp also cuts them at combining marks.
    texts = TEXTS if name in ("Tekken, Nemotron", "gpt-oss") else [*TEXTS, MARKS]
    tokenizer = Tokenizer(models.BPE(ignore_merges=takes_whole_words))
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([*steps, to_bytes]), decoders.ByteLevel()
    # Each word becomes one token, so a cut in another place shows.
    trainer = trainers.BpeTrainer(
        show_progress=False, special_tokens=["</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator(texts, trainer)
    base = with_tokenizer(weights, tmp_path / "base", tokenizer)
    with serving(exported(base)) as llama:
        assert_tokenises_alike(llama, base / "tokenizer.json", texts)


def test_gemmas_runs_of_spaces_are_read_and_written(weights, tmp_path):
    tokenizer = Tokenizer.from_file(str(sentencepiece_tokenizer() / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "▁▁▁▁", "\n\n", "<table>")])
    # A name that must not make llama.cpp look for Phi-3's tokens.
    base = with_tokenizer(weights, tmp_path / "not-phi3", tokenizer)
    text = "<table> a\n\n    b  c"
    file = exported(base)
    assert b"tokenizer.ggml.merges" in file.read_bytes()  # For Ollama.
    with serving(file) as llama:
        assert_tokenises_alike(llama, base / "tokenizer.json", [*TEXTS, text])
        assert llama("/detokenize", tokens=tokenizer.encode(text).ids[1:])["content"] == text


@pytest.mark.parametrize(
    ("name", "rows", "chat"),
    [
        ("phi-2", 50400, "<|endoftext|> Hi"),
        ("tinyllama", 32000, "Hi</s> there"),
        ("phi-3-mini", 32064, "<|user|>\nHi there<|end|>\n<|assistant|>\nHello<|endoftext|>\n"),
    ],
)
def test_real_tokenizers_cut_alike(tmp_path, name, rows, chat):
    base = make_base(tmp_path / "base", tokenizer=tokenizer_folder(name), vocab_size=rows, num_hidden_layers=1)
    with serving(exported(base)) as llama:
        assert_tokenises_alike(llama, base / "tokenizer.json", [*TEXTS, chat])


def test_rules_that_llama_cpp_lacks_are_refused(weights, tmp_path):
    words = Tokenizer(models.BPE({"</s>": 0, "a": 1}, []))
    words.pre_tokenizer = pre_tokenizers.Sequence([*splits(r"\w+"), pre_tokenizers.ByteLevel()])
    unigram = Tokenizer(models.Unigram([("</s>", 0.0), ("a", -1.0)], unk_id=0))
    for tokenizer, named in [(words, "pre_tokenizer"), (unigram, "Unigram")]:
        tokenizer.decoder = decoders.ByteLevel()
        base = with_tokenizer(weights, tmp_path / str(len(named)), tokenizer)
        assert named in shardtune("export", base, tmp_path / "model.gguf", status=2).stderr
