"""Which rows a folder or a Hub data set gives, against the real `datasets`."""

import gzip
import json
import os
import subprocess
import sys

import pandas as pd
import pytest
import yaml
from harness import run
from mock_hub import MockHub


def rows_of(name):
    """Rows that tell which file they are from."""
    return [{"question": f"{name} {i}?", "answer": f"Café, {i}"} for i in range(2)]


def contents(name, rows):
    frame = pd.DataFrame(rows)
    if name.endswith(".gz"):
        return gzip.compress(contents(name.removesuffix(".gz"), rows))
    if name.endswith(".parquet"):
        return frame.to_parquet()
    if name.endswith(".csv"):
        return frame.to_csv(index=False).encode()
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def files(*names, **card):
    made = {name: contents(name, rows_of(name)) for name in names}
    return made | ({"README.md": f"---\n{yaml.safe_dump(card)}---\n# Rows\n\n---\n".encode()} if card else {})


def config(name="default", **keys):
    return {"config_name": name} | keys


def splits(**paths):
    return [{"split": split, "path": path} for split, path in paths.items()]


def save(folder, made):
    for name, data in made.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def read(source, subset="", split="", *role, **options):
    result = run("source_probe", source, subset, split, *role, timeout=60, **options)
    return [json.loads(line) for line in result.stdout.splitlines()]


def refusal(source, subset="", split="", **options):
    return run("source_probe", source, subset, split, status=2, timeout=60, **options).stderr


def rows_in(*names):
    return [row for name in names for row in rows_of(name)]


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "home") as mock:
        mock.page_size = 3
        yield mock


LESSONS = files(
    "lessons.csv", "holdout.csv", configs=[config(data_files=splits(train="lessons.csv", test="holdout.csv"))]
)
LANGUAGES = [
    "data/en/train-00000-of-00001.parquet",
    "data/en/test-00000-of-00001.parquet",
    "data/fr/train-00000-of-00001.parquet",
]
EN = config("en", data_files=splits(train="data/en/train-*", test="data/en/test-*"))
FR = config("fr", data_files=splits(train="data/fr/train-*"))
AT_TOP = [config("small", data_files="small.jsonl"), config("large", data_files=["small.jsonl", "rest.jsonl"])]

LAYOUTS = {
    "lessons": LESSONS,
    "windows": LESSONS | {"README.md": b"\r\n" + LESSONS["README.md"].replace(b"\n", b"\r\n")},
    "standalone": LESSONS
    | {".huggingface.yaml": yaml.safe_dump({"configs": [config(data_files="holdout.csv")]}).encode()},
    "flagged": files(*LANGUAGES, configs=[EN, FR | {"default": True}]),
    "named": files(*LANGUAGES, configs=[FR, EN | {"config_name": "default"}]),
    "described": files("small.jsonl", "rest.jsonl", configs=AT_TOP, dataset_info={"config_name": "large"}),
    "undecided": files("small.jsonl", "rest.jsonl", configs=AT_TOP),
    "folders": files(
        "v1/train.csv",
        "v1/test.csv",
        "v2/a.csv",
        "v2/more/b.csv",
        configs=[config("old", data_dir="v1"), config("new", data_dir="v2", default=True)],
    ),
    "patterns": files(
        *(f"{name}.jsonl" for name in ("z", "a/b", "a/c/d", ".e", "__old/f", "y/g1", "y/g2")),
        configs=[config(data_files=splits(train=["y/g[2].jsonl", "*.jsonl"], all_sft="**/*.jsonl", dev="a/**"))],
    ),
    "both": files("a.csv", "x/a.csv", "x/b.csv", configs=[config(data_dir="x", data_files="a.csv")]),
    "separator": {
        "a.csv": "question|answer\nWhy; or, how?|Café\n".encode("latin-1"),
        **files(configs=[config(data_files="a.csv", sep="|", encoding="latin-1", header=0, chunksize=5)]),
    },
    "pushed": files(
        *(f"data/{split}-0000{i}-of-00002.parquet" for split in ("train", "train_sft", "test", "eval") for i in (0, 1)),
        license="mit",
    ),
    "in-folders": files("train/b.csv", "train/test-yourself.csv", "my_training/a.csv", "dev-1/a.csv", "x/test/a.csv"),
    "in-names": files("a_train.jsonl", "train2.jsonl", "training.jsonl", "train10.jsonl", "val.jsonl", "my-eval.jsonl"),
    "no-splits": files("latest.jsonl", "contest.jsonl", "constraints.jsonl", ".hidden.jsonl", "__MACOSX/a.jsonl"),
}

# In a process of its own, as `datasets` reads its variables once.
ORACLE = """
import json, sys
import datasets

# Each would call a host other than the endpoint.
datasets.config.USE_PARQUET_EXPORT = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False

def load(source, name):
    try:
        return {split: rows.to_list() for split, rows in datasets.load_dataset(source, name or None).items()}
    except ValueError as error:
        assert "Config name is missing" in str(error), error

found = {}
for source in sys.argv[1:]:
    names = datasets.get_dataset_config_names(source)
    found[source] = {name: load(source, name) for name in ["", *names][: 1 if names == ["default"] else None]}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """Every layout as a folder and on a stand-in Hub, and the rows of each config and split as `datasets` has them."""
    home = tmp_path_factory.mktemp("layouts")
    with MockHub(home / "ours") as hub:
        hub.page_size = 4
        sources = {}
        for name, made in LAYOUTS.items():
            hub.publish(f"datasets/me/{name}", made)
            sources[name] = {"folder": str(save(home / name, made)), "hub": f"me/{name}"}
        theirs = hub.environment(HF_HOME=home / "theirs", HF_HUB_DISABLE_TELEMETRY=1)
        env = {key: str(value) for key, value in (os.environ | theirs).items() if value is not None}
        command = [sys.executable, "-c", ORACLE, *(source for both in sources.values() for source in both.values())]
        oracle = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
        assert oracle.returncode == 0, oracle.stderr[-3000:]
        yield hub, sources, json.loads(oracle.stdout)


@pytest.mark.parametrize("place", ["folder", "hub"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_rows_are_those_of_datasets(published, layout, place):
    hub, sources, theirs = published
    source, env = sources[layout][place], hub.environment()
    for subset, by_split in theirs[source].items():
        if by_split is None:
            assert "has the configs small, large; choose one with data.subset" in refusal(source, env=env)
            continue
        assert read(source, subset, env=env) == by_split["train"]
        for split, rows in by_split.items():
            assert read(source, subset, split, env=env) == rows, (subset, split)
        if held_out := by_split.get("validation") or by_split.get("dev") or by_split.get("test"):
            assert read(source, subset, "", "validation", env=env) == held_out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_configs_and_splits_on_offer_are_those_of_datasets(published, layout):
    hub, sources, theirs = published
    source = sources[layout]["hub"]
    for subset, by_split in theirs[source].items():
        (offer,) = read(source, subset, "", "offer", env=hub.environment())
        assert [name for name in offer["subsets"] if name != "default"] == [
            name for name in theirs[source] if name not in ("", "default")
        ]
        assert set(offer["splits"] or ["train"]) == set(by_split or ["train"])
        assert read(source, offer["subset"], env=hub.environment()) == (by_split or theirs[source]["small"])["train"]


def test_without_a_card_the_folders_are_on_offer(hub):
    hub.publish("datasets/me/rows", files(*LANGUAGES))
    offer = {"subsets": ["data/en", "data/fr"], "subset": "data/en", "splits": ["test", "train"]}
    assert read("me/rows", "", "", "offer", env=hub.environment()) == [offer]
    assert not hub.files_requested()
    assert read("me/rows", "data/fr", env=hub.environment()) == rows_of(LANGUAGES[2])


def test_only_the_card_and_the_files_of_the_split_are_downloaded(hub):
    hub.publish("datasets/me/rows", LAYOUTS["named"])
    assert read("me/rows", env=hub.environment()) == rows_of(LANGUAGES[0])
    assert hub.files_requested() == {"README.md", LANGUAGES[0]}
    assert read("me/rows", env=hub.environment(HF_HUB_OFFLINE=1)) == rows_of(LANGUAGES[0])
    assert read("me/rows", env=hub.environment(HF_TOKEN="hf_expired")) == rows_of(LANGUAGES[0])


def test_offline_a_card_that_is_not_cached_is_not_done_without(hub):
    hub.publish("datasets/me/rows", LESSONS)
    read("hf://datasets/me/rows/*.csv", env=hub.environment())
    assert "README.md of datasets/me/rows is not in the cache" in refusal(
        "me/rows", env=hub.environment(HF_HUB_OFFLINE=1)
    )


def with_keys(**keys):
    return files("a.csv", configs=[config(data_files="a.csv", **keys)])


REFUSED = {
    "unknown config": (LAYOUTS["flagged"], "de", "", "are en, fr; choose one"),
    "a folder for a config": (LAYOUTS["flagged"], "data", "", "are en, fr; choose one"),
    "two defaults": (
        files(*LANGUAGES, configs=[EN | {"default": True}, FR | {"default": True}]),
        "",
        "",
        "data.subset",
    ),
    "unknown split": (LESSONS, "", "dev", "only test (holdout.csv), train (lessons.csv); choose one with data.split"),
    "no train": (files("a.csv", configs=[config(data_files=splits(train_sft="a.csv"))]), "", "", "only train_sft"),
    "no splits": (files("a.csv"), "", "test", "has no splits"),
    "configs in folders": (files(*LANGUAGES), "", "", "(data/en, data/fr); choose one with data.subset"),
    "configs only named": (files("en.csv", "fr.csv", configs=["en", "fr"]), "", "", "has the configs en, fr"),
    "shards of two splits": (files("train_a-00000-of-00001.csv", "train_b-00000-of-00001.csv"), "", "", "train_a ("),
    "test in a train folder": (files("training/train.csv", "training/test.csv"), "", "", "more than one split"),
    "two splits in a name": (files("train_test_split.csv"), "", "", "more than one split"),
    "a file of no split": (files("a.csv", "staff-training.csv"), "", "", "a.csv would be left out"),
    "wrapped rows": (files("train.csv") | {"b.json": b'{"data": [{"a": 1}]}'}, "", "", "b.json would be left out"),
    "an old workbook": (files("a.csv") | {"b.xls": b"x"}, "", "", "b.xls cannot be read"),
    "a shard is missing": (files("data/train-00001-of-00003.csv"), "", "", "has only 1 of the 3 files"),
    "a file is missing": ({"README.md": LESSONS["README.md"]} | files("holdout.csv"), "", "", "the card names"),
    "a path that leaves": (files("a.csv", configs=[config(data_files="../a.csv")]), "", "", "the card names"),
    "broken YAML": (files("a.csv") | {"README.md": b"---\nconfigs:\n- [a\n---\n"}, "", "", "of the card's metadata"),
    "no path": (files("a.csv", configs=[config(data_files=[{"split": "train"}])]), "", "", "line 5 of the card"),
    "UTF-16": (LESSONS | {"README.md": LESSONS["README.md"].decode().encode("utf-16")}, "", "", "save it as UTF-8"),
    "no header": (with_keys(header=None), "", "", "the card sets header"),
    "other names": (with_keys(names=["a", "b"]), "", "", "the card sets names"),
    "skipped rows": (with_keys(skiprows=1), "", "", "the card sets skiprows"),
    "a long separator": (with_keys(sep="::"), "", "", "the card sets sep"),
    "lines": ({"a.txt": b"a\n"} | files(configs=[config(sample_by="line")]), "", "", "data.format=lines"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_is_left_open_is_refused_with_the_way_out(tmp_path, case):
    made, subset, split, words = REFUSED[case]
    assert words in refusal(save(tmp_path, made), subset, split)


def test_without_a_card_a_subset_is_a_folder_or_a_file(tmp_path):
    assert read(save(tmp_path / "a", files(*LANGUAGES)), "fr") == rows_of(LANGUAGES[2])
    assert read(save(tmp_path / "b", files("en.csv", "fr.csv", configs=["en", "fr"])), "fr") == rows_of("fr.csv")
    assert read(save(tmp_path / "c", files("train/en/a.csv", "test/en/a.csv", "train/fr/a.csv")), "en") == rows_of(
        "train/en/a.csv"
    )
    assert read(save(tmp_path / "d", files("data/rl/a.csv", "data/evaluation/a.csv")), "data/evaluation") == rows_of(
        "data/evaluation/a.csv"
    )


@pytest.mark.parametrize("line_break", [b"\r\n", b"\r"])
def test_a_card_as_an_editor_saves_it_counts(tmp_path, line_break):
    card = b"\xef\xbb\xbf" + LESSONS["README.md"].replace(b"\n", line_break)
    made = files("lessons.csv", "holdout.csv") | {"Readme.md": card}
    assert read(save(tmp_path, made)) == rows_of("lessons.csv")


def test_capitals_do_not_hide_a_split_and_prose_is_no_card(tmp_path):
    save(tmp_path, files("Train.csv", "TEST.csv") | {"README.md": b"---\nNotes: [mine: of: old\n---\n"})
    assert read(tmp_path) == rows_of("Train.csv")


def test_files_of_two_types_are_both_read_unless_their_rows_are_the_same(tmp_path):
    assert read(save(tmp_path, files("train.csv", "train.jsonl"))) == rows_in("train.csv", "train.jsonl")
    chat = [{"role": "user", "content": "Hi"}]
    rows = [{"id": i, "good": i > 0, "share": 0.5, "note": None, "chat": chat} for i in range(4)]
    flat = pd.DataFrame([row | {"chat": json.dumps(chat)} for row in reversed(rows)])
    copies = {"train.csv": flat.to_csv().encode(), "train-0.parquet": contents(".parquet", rows[:1])}
    copies |= {"train-1.parquet": contents(".parquet", rows[1:])}
    save(tmp_path, copies | {name: contents(name, rows) for name in ("train.jsonl", "train.jsonl.gz")})
    assert [row["id"] for row in read(tmp_path)] == [0, 1, 2, 3]
    save(tmp_path, {"train.jsonl": contents(".jsonl", [*rows[:3], rows[3] | {"note": "new"}])})
    assert len(read(tmp_path)) == 8


def test_a_workbook_beside_a_csv_file(tmp_path):
    pd.DataFrame(rows_of("b")).to_excel(tmp_path / "a.xlsx", index=False)
    save(tmp_path, files("a.csv") | {"~$a.xlsx": b"open in Excel"})
    assert read(tmp_path) == rows_in("a.csv", "b")
    pd.DataFrame(rows_of("a.csv")).to_excel(tmp_path / "a.xlsx", index=False)
    assert read(tmp_path) == rows_of("a.csv")


def test_a_file_of_no_split_is_left_out_if_no_row_goes_with_it(tmp_path):
    copies = {"all.jsonl": rows_in("test.csv", "train.csv"), "rows.parquet": rows_of("train.csv"), "empty.csv": []}
    save(tmp_path, files("train.csv", "test.csv") | {name: contents(name, rows) for name, rows in copies.items()})
    save(tmp_path, {"stats.json": b'{"rows": 4, "sizes": {"train": 2}}', "empty.csv": b"", "plot.png": b""})
    assert read(tmp_path) == rows_of("train.csv")


def test_links_lose_no_rows(tmp_path):
    folder = save(tmp_path / "set", files("a.csv"))
    (folder / "loop").symlink_to(".")
    assert read(folder) == rows_of("a.csv")
    (folder / "b.csv").symlink_to("gone.csv")
    assert "b.csv" in refusal(folder)
    (folder / "more").symlink_to(save(tmp_path / "elsewhere", files("c.csv")))
    assert "more is a link to a folder" in refusal(folder)


def test_a_split_must_be_true_of_the_files_that_are_named(tmp_path):
    save(tmp_path, files("en/train.csv", "en/test.csv", "fr/test.csv", "rows.csv"))
    assert read(tmp_path / "*/test.csv", "", "test") == rows_in("en/test.csv", "fr/test.csv")
    assert read(tmp_path / "rows.csv", "", "validation", "validation") == rows_of("rows.csv")
    assert "data.split names test, but" in refusal(tmp_path / "rows.csv", "", "test")
    assert "train.csv has no splits" in refusal(tmp_path / "en/*.csv", "", "test")
    assert "other folders too" in refusal(tmp_path / "*/test.csv", "en")


@pytest.mark.parametrize(
    "pattern", ["*.jsonl", "**/*.jsonl", "a/**", "?/*/[b-c].jsonl", "**/a/**/c.*", "a/x", "b [1].jsonl"]
)
def test_patterns_on_the_hub_are_local_ones(hub, tmp_path, pattern):
    made = files("a.jsonl", "b [1].jsonl", ".b.jsonl", "a/b.jsonl", "a/x/c.jsonl", "a/x/d.jsonl", "a/.y/c.jsonl")
    hub.publish("datasets/me/rows", made)
    local = read(save(tmp_path / "rows", made) / pattern)
    assert local and read(f"hf://datasets/me/rows/{pattern}", env=hub.environment()) == local


def test_the_hubs_parquet_copy(hub):
    names = ["en/train/0000", "en/train_sft/0000", "en/test-part0/0000", "en/test-part1/0000", "fr/partial-train/0000"]
    names = [f"{name}.parquet" for name in names]
    hub.publish("datasets/me/rows", {"rows.py": b""})
    hub.publish("datasets/me/rows", files(*names), revision="refs/convert/parquet")
    env = hub.environment()
    for revision in ("refs/convert/parquet", "refs%2Fconvert%2Fparquet"):
        for source in (f"me/rows@{revision}", f"hf://datasets/me/rows@{revision}"):
            assert read(source, "en", env=env) == rows_of(names[0])
        assert read(f"{source}/fr/*/*.parquet", env=env) == rows_of(names[4])
    assert read(source, "en", "test", env=env) == rows_in(*names[2:4])
    assert "has the configs en, fr" in refusal(source, env=env)
    assert "only the first rows" in refusal(source, "fr", env=env)


def test_what_save_to_disk_wrote(hub, tmp_path):
    from datasets import Dataset, DatasetDict, load_from_disk

    parts = {split: Dataset.from_list(rows_in(split, "more")) for split in ("train", "train_sft", "holdout")}
    DatasetDict(parts).save_to_disk(tmp_path / "all", num_shards=dict.fromkeys(parts, 2))
    parts["holdout"].select([3, 0]).save_to_disk(tmp_path / "one")
    load_from_disk(tmp_path / "one").map(lambda row: {"answer": "cached"})
    assert list(tmp_path.glob("one/cache-*.arrow"))
    assert read(tmp_path / "one") == load_from_disk(tmp_path / "one").to_list()
    hub.publish("datasets/me/saved", tmp_path / "all")
    for source in (tmp_path / "all", "me/saved"):
        assert read(source, env=hub.environment()) == parts["train"].to_list()
        assert read(source, "", "holdout", env=hub.environment()) == parts["holdout"].to_list()
    assert "only holdout, train, train_sft" in refusal(tmp_path / "all", "", "test")
    (tmp_path / "all/train/data-00001-of-00002.arrow").unlink()
    assert "data-00001-of-00002.arrow is missing" in refusal(tmp_path / "all")
