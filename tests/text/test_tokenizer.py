"""Ids, spans and decoded text against Python `tokenizers`, and special tokens against transformers."""

import csv
import functools
import itertools
import json
import random
import sys
import unicodedata

import pytest
from harness import run, shared, shared_cases, shared_names
from tokenizers import Tokenizer, decoders, normalizers, pre_tokenizers
from vocabularies import OWN_TOKENIZERS, hub_tokenizer, prose, tokenizer_folder

REAL_NAMES = shared_names("data/tokenizers", "*/tokenizer.json")
NAMES = [*OWN_TOKENIZERS, *REAL_NAMES]

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
BEHAVIORS = ["Removed", "Isolated", "MergedWithPrevious", "MergedWithNext", "Contiguous"]
FRAGMENTS = [
    *["the", "The", "THE", "in", "and", "token", "tokenizer", "'s", "'LL", "'ve", "'ſ", "1", "42", "31415", "²", "½"],
    *["٣", "Ⅷ", "-", "--", "_", "...", "?!", "$", "/", "</", ">", "▁", "▁▁", "Ġ", "<0x41>"],
    *["naïve", "İstanbul", "ΟΔΟΣ", "ẞ", "Привет", "日本語", "한국어", "\u1112\u1161\u11ab", "\uac00\u11a7", "ﬁ", "ﷺ"],
    *["e\u0301", "\u0323\u0307", "\u0307\u0323", "\u0316\u0301", "\u0344", "\u212b", "\u0958", "\u0b47\u0b3e"],
    *["😀", "👩\u200d👩\u200d👧", "🇩🇪", "❤\ufe0f", "\0", "\x01", "\x1f", "\x7f", "\ufeff", "\ufffd", "\U0010ffff"],
    *[" ", " ", " ", "  ", " " * 9, "\t", "\t\t", "\n", "\n\n", "\r\n", "\x0b", "\x85", "\xa0", "\u2028", "\u3000"],
]
ALL_CHARACTERS = [range(0x250), range(0x250, 0xD800), range(0xE000, 0x20000), range(0x10000, sys.maxunicode + 1)]


def probe(folder, texts=(), id_lists=()):
    request = json.dumps({"encode": texts, "decode": id_lists})
    return json.loads(run("tokenizer_probe", folder, stdin=request).stdout)


def strings_in(value):
    if isinstance(value, str):
        return [value]
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [text for child in children for text in strings_in(child)]


@pytest.fixture(scope="module")
def data_set_texts():
    texts = []
    for path in sorted(shared("data/datasets").iterdir()):
        with path.open(encoding="utf-8-sig", newline="") as file:
            read = {
                ".csv": lambda f: list(csv.reader(f)),
                ".json": json.load,
                ".jsonl": lambda f: [*map(json.loads, f)],
            }
            texts += strings_in(read[path.suffix](file) if path.suffix in read else file.read())
    return list(dict.fromkeys(texts))


@functools.cache
def old_characters():
    """Those that the Unicode 9 tables in `tokenizers` know: on each, it agrees with the standard library's."""
    nfkd, accents, punctuation = normalizers.NFKD(), normalizers.StripAccents(), pre_tokenizers.Punctuation()

    def is_old(character):
        category, between_marks = unicodedata.category(character), f"\u0345{character}\u0334"
        return (
            category != "Cn"
            and nfkd.normalize_str(between_marks) == unicodedata.normalize("NFKD", between_marks)
            and (accents.normalize_str(character) == "") == category.startswith("M")
            and (len(punctuation.pre_tokenize_str("a" + character)) == 2) == category.startswith("P")
        )

    ranges = [range(0x80, 0x3400), range(0xAC00, 0xAD00), range(0xF900, 0x10000), range(0x1D100, 0x1D800)]
    return [range(0x80), [code for code in itertools.chain(*ranges) if is_old(chr(code))]]


def random_texts(rng, count, reference, characters):
    added = [token.content for token in reference.get_added_tokens_decoder().values()] or ["<none>"]
    sources = {
        lambda: rng.choice(FRAGMENTS): 10,
        lambda: chr(rng.choice(rng.choice(characters))): 6,
        lambda: chr(rng.randrange(0x300, 0x370)): 1,
        lambda: rng.choice(added): 2,
        lambda: rng.choice(added)[:-1]: 1,
    }
    lengths = (rng.randrange(30) for _ in range(count))
    return ["".join(make() for make in rng.choices([*sources], [*sources.values()], k=n)) for n in lengths]


def byte_spans(text, offsets):
    if text.isascii():
        return offsets
    starts = [0, *itertools.accumulate(len(character.encode()) for character in text)]
    return [(starts[begin], starts[end]) for begin, end in offsets]


def loses_bytes(reference, text):
    """Whether the text has a byte that the vocabulary lacks, as SmolLM2's lacks some control characters."""
    if not isinstance(reference.decoder, decoders.ByteLevel):
        return False
    words = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
    return any(reference.token_to_id(byte) is None for word, _ in words for byte in set(word))


def check_encoding(folder, reference, texts, spans="equal"):
    """`spans` is "equal"; "covering" where Python leaves out marks that were composed; or "ordered" where its offsets
    slip, after a dropped character or a byte of a prefix."""
    expected = reference.encode_batch(texts, add_special_tokens=False)
    decoded = reference.decode_batch([encoding.ids for encoding in expected], skip_special_tokens=False)
    for text, ours, theirs, round_trip in zip(texts, probe(folder, texts)["encoded"], expected, decoded, strict=True):
        assert ours["ids"] == theirs.ids, repr(text)
        assert ours["text"] == round_trip, repr(text)
        begins, ends = ours["bounds"][::2], ours["bounds"][1::2]
        assert begins == sorted(begins) and max(ends, default=0) <= len(text.encode()), repr(text)
        if spans == "ordered":
            continue
        our_spans, their_spans = list(zip(begins, ends, strict=True)), byte_spans(text, theirs.offsets)
        if spans == "equal":
            assert our_spans == their_spans or loses_bytes(reference, text), repr(text)
        else:
            assert all(a <= c and d <= b for (a, b), (c, d) in zip(our_spans, their_spans, strict=True)), repr(text)


def check_decoding(folder, reference, rng, count):
    # The first ids are mostly single bytes, and the last are added tokens or lie outside the vocabulary.
    size = reference.get_vocab_size()
    pools = [range(min(size, 300)), range(size), range(size - 20, size + 5)]
    id_lists = [[rng.choice(rng.choice(pools)) for _ in range(rng.randrange(12))] for _ in range(count)]
    for ids, ours in zip(id_lists, probe(folder, id_lists=id_lists)["decoded"], strict=True):
        assert ours == [reference.decode(ids, skip_special_tokens=skip) for skip in (False, True)], ids


def check_random(folder, seed, count, characters, spans="equal"):
    rng, reference = random.Random(seed), Tokenizer.from_file(str(folder / "tokenizer.json"))
    check_encoding(folder, reference, random_texts(rng, count, reference, characters), spans)
    check_decoding(folder, reference, rng, count)


@pytest.mark.parametrize("name", REAL_NAMES)
def test_data_sets(name, data_set_texts):
    folder = tokenizer_folder(name)
    check_encoding(folder, Tokenizer.from_file(str(folder / "tokenizer.json")), data_set_texts)


@pytest.mark.parametrize("name", NAMES)
def test_random_unicode(name):
    check_random(tokenizer_folder(name), name, 3000, ALL_CHARACTERS)


@pytest.mark.parametrize("name", [*OWN_TOKENIZERS, *shared_cases(["smollm2", "tinyllama"])])
def test_one_long_word(name):
    folder = tokenizer_folder(name)
    texts = ["".join(random.Random(0).choices("ether", k=100_000)), " " * 100_000]
    check_encoding(folder, Tokenizer.from_file(str(folder / "tokenizer.json")), texts)


# Variants of our two tokenizers, for the components that these lack.


def part(type, **settings):
    return {"type": type, **settings}


def split(pattern, behavior="Isolated", invert=False, kind="Regex"):
    return part("Split", pattern={kind: pattern}, behavior=behavior, invert=invert)


def byte_level(add_prefix_space=False, use_regex=False):
    return part("ByteLevel", add_prefix_space=add_prefix_space, trim_offsets=False, use_regex=use_regex)


def metaspace(**settings):
    component = part("Metaspace", replacement="▁", **settings)
    return {"normalizer": None, "pre_tokenizer": component, "decoder": component}


def splitting(*components):
    return {"pre_tokenizer": part("Sequence", pretokenizers=list(components))}


def normalizing(*components):
    return {"normalizer": part("Sequence", normalizers=list(components))}


def replace(pattern, content, kind="String"):
    return part("Replace", pattern={kind: pattern}, content=content)


def write_variant(folder, name, changes):
    spec = json.loads((tokenizer_folder(name) / "tokenizer.json").read_text())
    spec = spec | changes | {"model": spec["model"] | changes.get("model", {})}
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    return folder


BYTE_LEVEL_VARIANTS = {
    "llama3": splitting(split(LLAMA3_WORDS), byte_level()) | {"model": {"ignore_merges": True}},
    "ignore_merges": {"model": {"ignore_merges": True, "merges": []}},
    "mistral_tekken": splitting(split(TEKKEN_WORDS), byte_level()),
    "phi4": splitting(split(LLAMA3_WORDS, "Removed", invert=True), byte_level()),
    "prefix_space": splitting(part("Digits", individual_digits=False), byte_level(True, True)),
    "split_after_bytes": splitting(byte_level(), split("..?.?")),
    "whitespace": splitting(part("Whitespace"), byte_level(True)),
    "whitespace_split": splitting(part("WhitespaceSplit"), byte_level(True)),
    "delimiter": splitting(part("CharDelimiterSplit", delimiter="é"), byte_level(True)),
    "punctuation": splitting(part("Punctuation"), byte_level(True)),
    "punctuation_runs": splitting(part("Punctuation", behavior="Contiguous"), byte_level(True)),
    "lowercase": normalizing(part("Lowercase"), part("StripAccents")),
    "nmt": normalizing(part("Nmt")),
    "strip_right": normalizing(part("Strip", strip_left=False, strip_right=True)),
    "replace": normalizing(replace(r"\s{2,}", "_", "Regex"), replace("th", ""), replace("(?<=.)e*", "é", "Regex")),
    "no_decoder": {"decoder": None},
} | {
    # The prefix space shows where each word starts, even where no merge would have crossed.
    f"split_{behavior}_{invert}_{kind}": splitting(split(pattern, behavior, invert, kind), byte_level(True))
    for behavior in BEHAVIORS
    for invert in (False, True)
    for kind, pattern in (("String", "."), ("Regex", r"\s|\d*"))
}
SENTENCEPIECE_VARIANTS = {
    "gemma": {"normalizer": replace(" ", "▁"), "pre_tokenizer": split(" ", "MergedWithPrevious", kind="String")},
    "legacy_prefix": metaspace(add_prefix_space=True, str_rep="▁"),
    "legacy_no_prefix": metaspace(add_prefix_space=False, prepend_scheme="never"),
    "first_after_strip": metaspace(prepend_scheme="first")
    | normalizing(part("Strip", strip_left=True, strip_right=True)),
    "first_after_split": metaspace() | splitting(split(r"\d"), metaspace(prepend_scheme="first")["pre_tokenizer"]),
    "unknown": {"model": {"byte_fallback": False, "fuse_unk": False}},
    "fused_unknown": {"model": {"byte_fallback": False}},
    "unfused_decoder": {"decoder": part("Strip", content="▁", start=2, stop=0)},
} | {
    f"metaspace_{scheme}_{cut}": metaspace(prepend_scheme=scheme, split=cut)
    for scheme in ("always", "first", "never")
    for cut in (False, True)
}


@pytest.mark.parametrize("variant", BYTE_LEVEL_VARIANTS | SENTENCEPIECE_VARIANTS)
def test_pipeline_variant(variant, tmp_path):
    name, variants = (
        ("byte-level", BYTE_LEVEL_VARIANTS)
        if variant in BYTE_LEVEL_VARIANTS
        else ("sentencepiece", SENTENCEPIECE_VARIANTS)
    )
    check_random(write_variant(tmp_path, name, variants[variant]), variant, 200, old_characters())


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_form(form, tmp_path):
    folder = write_variant(tmp_path, "sentencepiece", {"normalizer": part(form)})
    check_random(folder, form, 1000, old_characters(), spans="covering")


def test_spans_stay_in_place_after_a_dropped_byte(tmp_path):
    """SmolLM2's vocabulary lacks some control characters."""
    model = {"vocab": {"?": 0, "Ġ": 1, "n": 2, "o": 3, "no": 4, "Ġno": 5}, "merges": [["n", "o"], ["Ġ", "no"]]}
    folder = write_variant(tmp_path, "byte-level", {"model": model, "added_tokens": []})
    [encoded] = probe(folder, ["\x04? no"])["encoded"]
    assert (encoded["text"], encoded["bounds"]) == ("? no", [1, 2, 2, 5])


def test_a_composed_character_covers_its_marks(tmp_path):
    [encoded] = probe(write_variant(tmp_path, "sentencepiece", {"normalizer": part("NFC")}), ["1e\u03012"])["encoded"]
    assert (encoded["text"], encoded["bounds"]) == ("1é2", [0, 1, 1, 4, 4, 5])


@pytest.mark.parametrize("seed", range(12))
def test_added_token_settings(seed, tmp_path):
    rng = random.Random(seed)
    added = []
    for content in ["<a>", "<a><b>", "<b>", "The", "in", "é", "42", "日本", "a b", "\n\n"]:
        flags = {flag: rng.random() < 0.4 for flag in ("single_word", "lstrip", "rstrip", "normalized", "special")}
        # Python panics on whitespace that strips to its left, and fails to skip a special token that is respelt.
        flags["lstrip"] &= not content.isspace()
        flags["special"] &= not flags["normalized"]
        added.append({"id": 0, "content": content, **flags})
    name, changes = [("byte-level", normalizing(part("Lowercase"))), ("sentencepiece", {})][seed % 2]
    folder = write_variant(tmp_path, name, changes | {"added_tokens": added})
    check_random(folder, seed, 300, old_characters())


@pytest.mark.parametrize("seed", range(24))
def test_random_model(seed, tmp_path):
    """Merges in any order, repeated and across "▁"; prefixes and suffixes; and only some of the byte tokens."""
    rng = random.Random(seed)
    prefix, suffix = rng.choice([("", ""), ("", ""), ("##", ""), ("", "</w>"), ("##", "</w>")])
    tokens = [before + letter + after for letter in "ab▁é" for before in ("", prefix) for after in ("", suffix)]
    merges = []
    for _ in range(60):
        left, right = rng.choice(tokens), rng.choice([token for token in tokens if token.startswith(prefix)])
        merges.append([left, right])
        tokens.append(left + right.removeprefix(prefix))
    rng.shuffle(merges)
    tokens += ["<unk>", *(f"<0x{byte:02X}>" for byte in range(0x80))]
    model = {
        "vocab": {token: id for id, token in enumerate(dict.fromkeys(tokens))},
        "merges": merges if seed % 2 else [" ".join(pair) for pair in merges],
        "continuing_subword_prefix": prefix,
        "end_of_word_suffix": suffix,
        "unk_token": rng.choice(["<unk>", "<unk>", None]),
    } | {flag: rng.random() < 0.5 for flag in ("fuse_unk", "byte_fallback", "ignore_merges")}
    decoder = {"decoder": part("BPEDecoder", suffix=suffix)} if suffix else {}
    folder = write_variant(
        tmp_path, "sentencepiece", {"model": model, "added_tokens": [], "post_processor": None} | decoder
    )
    texts = ["".join(rng.choices("aaabbb   éxü", k=rng.randrange(20))) for _ in range(200)]
    check_encoding(folder, Tokenizer.from_file(str(folder / "tokenizer.json")), texts, spans="ordered")


# Unigram.


@pytest.mark.parametrize("name", ["google-t5/t5-small", "FacebookAI/xlm-roberta-base"])
def test_real_unigram(name, data_set_texts):
    folder, rng = hub_tokenizer(name), random.Random(name)
    reference = Tokenizer.from_file(str(folder / "tokenizer.json"))
    # Runs of one letter can be cut in several orders of the same tokens, between which only rounding decides.
    runs = [letter * count for letter in "0a.-ه" for count in range(1, 40)]
    texts = [*data_set_texts[::10], *runs, "".join(prose(5000).split())]
    texts += random_texts(rng, 3000, reference, old_characters())
    # Python's offsets slip when the first character of a text is dropped, or the one after a ligature.
    dropped = {one for one in set("".join(texts)) if not reference.normalizer.normalize_str(one)}
    check_encoding(folder, reference, [text for text in texts if dropped.isdisjoint(text)] + ["a\x01b c"])
    check_encoding(folder, reference, [text for text in texts if not dropped.isdisjoint(text)], spans="ordered")
    check_decoding(folder, reference, rng, 500)


def test_unigram_spans_stay_in_place_after_a_dropped_character():
    [encoded] = probe(hub_tokenizer("google-t5/t5-small"), ["\x01the cat"])["encoded"]
    assert (encoded["text"], encoded["bounds"]) == ("the cat", [1, 4, 5, 8])


@pytest.mark.parametrize("seed", range(12))
def test_random_unigram(seed, tmp_path):
    """Scores that tie or nearly do, repeated tokens, characters that only longer tokens have, and some byte tokens."""
    rng = random.Random(seed)
    tokens = ["".join(rng.choices("aabb▁é", k=rng.randint(1, 4))) for _ in range(40)] + ["xa", "üü", ""]
    tokens += [f"<0x{byte:02X}>" for byte in range(0x80)]
    scores = [-1, -2.0, -3] if seed % 2 else [-rng.random() * 10 ** rng.randint(-6, 2) for _ in range(3)]
    vocabulary = [[token, rng.choice(scores)] for token in tokens]
    vocabulary.insert(seed, ["<unk>", 0.0])
    spec = json.loads((tokenizer_folder("sentencepiece") / "tokenizer.json").read_text())
    model = part("Unigram", vocab=vocabulary, unk_id=seed, byte_fallback=seed % 3 > 0)
    spec |= {"model": model, "added_tokens": [], "post_processor": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(spec))
    texts = ["".join(rng.choices([*"aaabbb   éxü", "<unk>"], k=rng.randrange(30))) for _ in range(300)]
    check_encoding(tmp_path, Tokenizer.from_file(str(tmp_path / "tokenizer.json")), texts)


# The files beside tokenizer.json, as transformers reads them.


def auto_tokenizer(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def check_special_tokens(folder):
    ours, theirs = probe(folder), auto_tokenizer(folder)
    whole, bare = theirs.encode("a"), theirs.encode("a", add_special_tokens=False)
    assert ours["start"] == whole[: whole.index(bare[0])]
    assert ours["roles"] == theirs.special_tokens_map
    assert (ours["eos"], ours["size"]) == (theirs.eos_token_id, len(theirs))
    assert ours["added"] == [[id, t.content, t.special] for id, t in sorted(theirs.added_tokens_decoder.items())]
    return theirs


@pytest.mark.parametrize("name", NAMES)
def test_special_tokens(name):
    check_special_tokens(tokenizer_folder(name))


def template(*ids):
    single = [{"SpecialToken": {"id": "start", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    special_tokens = {"start": {"id": "start", "ids": ids, "tokens": ["start"] * len(ids)}}
    return part("TemplateProcessing", single=single, pair=single, special_tokens=special_tokens)


CONFIG_VARIANTS = {
    "bos_refused_in_vain": ({}, {"add_bos_token": False}, {}),
    "bos_asked_for_in_vain": ({"post_processor": None}, {"add_bos_token": True}, {}),
    "llama3_processor": ({"post_processor": part("Sequence", processors=[byte_level(), template(2, 1)])}, {}, {}),
    "roberta_processor": (
        {
            "post_processor": part(
                "RobertaProcessing", cls=["<s>", 1], sep=["</s>", 2], trim_offsets=False, add_prefix_space=False
            )
        },
        {},
        {},
    ),
    "map_wins": ({}, {}, {"eos_token": {"content": "<new>", "rstrip": True}, "pad_token": "<unk>"}),
    "config_wins": ({}, {"added_tokens_decoder": {}}, {"eos_token": "<unk>"}),
    "new_roles": ({}, {"pad_token": "<new>", "image_token": "the", "additional_special_tokens": ["<extra>"]}, {}),
    "named_extras": ({}, {"extra_special_tokens": {"boi_token": "<new>"}}, {}),
    "more_added_tokens": (
        {},
        {
            "added_tokens_decoder": {
                "2": {"content": "</s>", "special": True, "rstrip": True},
                "9999": {"content": "<new>"},
            }
        },
        {},
    ),
    "truncation_and_padding": (
        {
            "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
            "padding": {
                "strategy": {"Fixed": 50},
                "direction": "Right",
                "pad_id": 0,
                "pad_type_id": 0,
                "pad_token": "<unk>",
            },
        },
        {"pad_token": "<unk>"},
        {},
    ),
}


@pytest.mark.parametrize("variant", CONFIG_VARIANTS)
def test_config_variant(variant, tmp_path):
    changes, config, legacy_map = CONFIG_VARIANTS[variant]
    folder = write_variant(tmp_path, "sentencepiece", changes)
    base = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(base | config))
    (folder / "special_tokens_map.json").write_text(json.dumps(legacy_map))
    text = "<s>bathe </s>  a <new>  b<extra>"
    expected = check_special_tokens(folder).encode(text, add_special_tokens=False)
    assert probe(folder, [text])["encoded"][0]["ids"] == expected


def old_form(folder, name="byte-level", **config):
    """A tokenizer as GPT-2's class once saved it."""
    whole = json.loads((tokenizer_folder(name) / "tokenizer.json").read_text())
    size = len(whole["model"]["vocab"])
    merges = [merge if isinstance(merge, str) else " ".join(merge) for merge in whole["model"]["merges"]]
    (folder / "vocab.json").write_text(json.dumps(whole["model"]["vocab"]))
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *merges, ""]))
    (folder / "added_tokens.json").write_text(json.dumps({"<b>": size + 1, "<c>": size}))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "GPT2Tokenizer"} | config))
    return folder


@pytest.mark.parametrize("name", ["byte-level", "byte-level with a prefix space", "qwen2.5", "phi-2"])
def test_vocab_json_with_merges_txt(name, tmp_path):
    source, is_old = name.split()[0], name == "qwen2.5"
    folder = tokenizer_folder(source) if is_old else old_form(tmp_path, source, add_prefix_space="space" in name)
    reference = Tokenizer.from_str(check_special_tokens(folder).backend_tokenizer.to_str())
    reference.post_processor = None
    rng = random.Random(name)
    check_encoding(folder, reference, random_texts(rng, 1000, reference, old_characters()), spans="ordered")
    check_decoding(folder, reference, rng, 200)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class"),
    [
        *((name, None) for name in ["qwen2_5_vl", "qwen3_moe", "qwen3_next", "qwen3_vl", "qwen3_vl_moe", "phi"]),
        *((name, "Qwen2Tokenizer") for name in ["qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text"]),
        ("qwen3_5_text", None),
        ("llama", "Qwen3_5Tokenizer"),
    ],
)
def test_the_models_type_chooses_the_rules_of_the_old_form(model_type, tokenizer_class, tmp_path):
    old_form(tmp_path, tokenizer_class=tokenizer_class)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    # This merge crosses from a letter to a mark, which only Qwen 3.5 leaves in one word.
    vocabulary = json.loads((tmp_path / "vocab.json").read_text())
    (tmp_path / "vocab.json").write_text(json.dumps(vocabulary | {"qÌ": len(vocabulary)}))
    (tmp_path / "merges.txt").write_text((tmp_path / "merges.txt").read_text() + "q Ì\n")
    # transformers chooses Qwen 3.5's class, but that takes a vocabulary only as arguments.
    merges = [tuple(line.split(" ")) for line in (tmp_path / "merges.txt").read_text().splitlines()[1:]]
    theirs = type(auto_tokenizer(tmp_path))(vocab=json.loads((tmp_path / "vocab.json").read_text()), merges=merges)
    (tmp_path / "added_tokens.json").unlink()
    text = "q\u0301 cafe\u0301 31415 I'LL\n\n"
    ours = probe(tmp_path, [text])
    assert (ours["encoded"][0]["ids"], ours["roles"]) == (theirs.encode(text), theirs.special_tokens_map)


@pytest.mark.parametrize(
    ("file", "contents", "words"),
    [
        ("merges.txt", None, "merges.txt is missing"),
        ("merges.txt", b"#version: 0.2\na b\na b c\n", "merges.txt, line 3"),
        ("merges.txt", b"a \xff\n", "merges.txt, line 1"),
        ("merges.txt", b"a nosuchtoken\n", "vocab.json with merges.txt"),
        ("vocab.json", b"[]", "vocab.json"),
        ("vocab.json", b'{"a": -1}', 'the id of "a"'),
        ("tokenizer_config.json", b'{"tokenizer_class": "RobertaTokenizer"}', '"RobertaTokenizer"'),
        ("tokenizer_config.json", b'{"tokenizer_class": "GPT2Tokenizer", "add_bos_token": true}', "add_bos_token"),
    ],
)
def test_an_old_form_that_cannot_be_followed(file, contents, words, tmp_path):
    (old_form(tmp_path) / file).unlink()
    if contents:
        (tmp_path / file).write_bytes(contents)
    assert words in run("tokenizer_probe", tmp_path, status=2).stderr
