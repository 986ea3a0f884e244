"""Models named by Hub id, through the program. tests/hub has the client's finer cases."""

import hashlib
import json
import shutil

import pytest
from harness import shardtune
from mock_hub import TOKEN, Fault, MockHub, dead_endpoint, make_certificates, mock_proxy

ID = "acme/tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Llama whose tokens are single bytes."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    path = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(path)
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=257, bos_token_id=None, eos_token_id=256, **shape)).save_pretrained(path)
    return path


@pytest.fixture
def hub(tmp_path, folder):
    with MockHub(tmp_path / "home") as mock:
        mock.publish(ID, folder)
        yield mock


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{i}+{i}=", "answer": str(2 * i)}) + "\n" for i in range(4)))
    return path


def data(model, rows, **options):
    return shardtune("data", f"model={model}", f"data.train={rows}", "--json", **options)


def generate(model, **options):
    return shardtune("generate", model, "--prompt", "hi", "--max-tokens", "1", **options)


def cached_weights(hub):
    (file,) = hub.cache.glob(f"*/snapshots/*/{WEIGHTS}")
    return file.read_bytes()


def test_data_fetches_all_but_the_weights(hub, folder, rows):
    assert data(ID, rows, env=hub.environment()).stdout == data(folder, rows).stdout
    assert hub.files_requested() == {file.name for file in folder.iterdir()} - {WEIGHTS}


def test_generate_resumes_a_download_and_shows_progress(hub, folder):
    weights = (folder / WEIGHTS).read_bytes()
    blobs = hub.cache / "models--acme--tiny/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hashlib.sha256(weights).hexdigest()}.incomplete").write_bytes(weights[:1000])
    hub.faults = [Fault("GET /storage", cut_after=2000)]
    result = generate(ID, env=hub.environment())
    assert hub.ranges_requested() == ["bytes=1000-", "bytes=3000-"]
    assert cached_weights(hub) == weights
    assert f"{WEIGHTS}: " in result.stderr
    assert result.stdout == generate(folder).stdout


def test_a_private_model_needs_the_token_which_stays_with_the_hub(hub, folder):
    hub.publish(ID, folder, access="private")
    assert "set HF_TOKEN" in generate(ID, env=hub.environment(), status=2).stderr
    assert TOKEN not in generate(ID, env=hub.environment(HF_TOKEN=TOKEN)).stderr
    assert [seen.headers.get("authorization") for seen in hub.storage.seen] == [None]


def test_offline_and_without_a_hub_only_a_cached_model_runs(hub):
    with dead_endpoint() as endpoint:
        offline, cut_off = hub.environment(HF_HUB_OFFLINE=1), hub.environment(HF_ENDPOINT=endpoint)
        assert "HF_HUB_OFFLINE forbids" in generate(ID, env=offline, status=2).stderr
        assert "cannot reach the Hub" in generate(ID, env=cut_off, status=1).stderr
        online = generate(ID, env=hub.environment())
        hub.forget_requests()
        assert generate(ID, env=offline).stdout == online.stdout
        assert "using the cached copy" in generate(ID, env=cut_off).stderr
    assert hub.requests() == []


def test_offline_a_part_of_a_data_set_does_not_pass_for_the_whole(hub, folder, rows):
    hub.publish("datasets/me/rows", {f"train-{i}.jsonl": rows.read_bytes() for i in range(3)})
    offline = hub.environment(HF_HUB_OFFLINE=1)
    data(folder, "hf://datasets/me/rows/train-0.jsonl", env=hub.environment())
    assert (
        "train-1.jsonl of datasets/me/rows is not in the cache" in data(folder, "me/rows", env=offline, status=2).stderr
    )
    whole = data(folder, "me/rows", env=hub.environment()).stdout
    assert data(folder, "me/rows", env=offline).stdout == whole


def test_a_card_decides_what_is_trained_on_and_what_is_held_out(hub, folder, tmp_path):
    (local := tmp_path / "lessons").mkdir()
    splits = "[{split: train, path: lessons.csv}, {split: test, path: exam.csv}]"
    (local / "README.md").write_text(f"---\nconfigs:\n- {{config_name: default, data_files: {splits}}}\n---\n")
    (local / "lessons.csv").write_text("question,answer\nLegs of a crab?,Ten.\n")
    (local / "exam.csv").write_text("question,answer\nLegs of a bee?,Six.\n")
    hub.publish("datasets/me/lessons", local)
    lessons = data(folder, local / "lessons.csv").stdout
    for source in (local, "me/lessons"):
        arguments = [f"model={folder}", f"data.train={source}", f"data.validation={source}", "--json"]
        result = shardtune("data", *arguments, env=hub.environment())
        assert result.stdout == lessons and "shared: 0 of 1 validation sample" in result.stderr


def test_cached_tokens_follow_the_cards_encoding(folder, tmp_path):
    (tmp_path / "a.csv").write_bytes(b"question,answer\nWhich?,\xb3\n")
    found = set()
    for encoding in ("cp1250", "cp1252"):
        (tmp_path / "README.md").write_text(f"---\nconfigs:\n- {{config_name: default, encoding: {encoding}}}\n---\n")
        found.add(data(folder, tmp_path).stdout)
    assert len(found) == 2


def test_a_part_of_a_data_set_is_completed_after_a_429(hub, folder, rows):
    hub.publish("datasets/me/rows", {f"train-{i}.jsonl": rows.read_bytes() for i in range(3)})
    data(folder, "hf://datasets/me/rows/train-0.jsonl", env=hub.environment())
    hub.faults = [Fault("/api/", status=429)]
    assert len(data(folder, "me/rows", env=hub.environment()).stdout.splitlines()) == 12


def test_named_templates_reach_the_samples_the_result_and_the_gguf(hub, chat_model, tmp_path):
    from llama_cpp import serving
    from transformers import AutoTokenizer

    base = shutil.copytree(chat_model, tmp_path / "base")
    default = AutoTokenizer.from_pretrained(base).chat_template
    with_tools = "{% for tool in tools or [] %}You may call {{ tool | tojson }}. {% endfor %}" + default
    templates = {"default": default, "tool_use": with_tools, "rag": "Documents: " + default}
    (base / "chat_template.jinja").write_text(default)
    (base / "additional_chat_templates").mkdir()
    for name in ("tool_use", "rag"):
        (base / f"additional_chat_templates/{name}.jinja").write_text(templates[name])
    hub.publish("acme/tools", base)
    tools = [{"type": "function", "function": {"name": "lookup", "description": "Finds.", "parameters": {}}}]
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    (rows := tmp_path / "rows.jsonl").write_text(json.dumps({"messages": messages, "tools": tools}))

    env = hub.environment()
    sample = json.loads(data("acme/tools", rows, env=env).stdout)
    assert AutoTokenizer.from_pretrained(base).decode(sample["input_ids"]).startswith("You may call")
    recipe = ["model=acme/tools", f"data.train={rows}", f"output={tmp_path}/run", "train.steps=1", "lora.rank=2"]
    shardtune("train", *recipe, env=env)
    shardtune("export", tmp_path / "run", tmp_path / "merged", env=env)
    for result in ("run/adapter", "merged"):
        assert AutoTokenizer.from_pretrained(tmp_path / result).chat_template == templates
    shardtune("export", tmp_path / "run", tmp_path / "model.gguf", env=env)
    assert b"tokenizer.chat_template.rag" in (tmp_path / "model.gguf").read_bytes()
    with serving(tmp_path / "model.gguf") as llama:
        assert "You may call" in llama("/apply-template", messages=messages[:1], tools=tools)["prompt"]
        assert "You may call" not in llama("/apply-template", messages=messages[:1])["prompt"]


def test_a_stored_run_goes_on_offline_from_a_cache_without_lists(hub, rows, tmp_path):
    hub.publish("datasets/me/rows", {"train.jsonl": rows.read_bytes()})
    recipe = [f"model={ID}", "data.train=me/rows", "lora.rank=2", f"output={tmp_path / 'run'}"]
    shardtune("train", *recipe, "train.steps=1", env=hub.environment())
    records = [path for name in ("listings", ".no_exist") for path in hub.home.rglob(name)]
    assert records
    for folder in records:
        shutil.rmtree(folder)
    offline = hub.environment(HF_HUB_OFFLINE=1)
    assert "resuming" in shardtune("train", *recipe, "train.steps=2", env=offline).stderr
    shardtune("export", tmp_path / "run", tmp_path / "merged", env=offline)


def test_a_proxy_and_a_private_ca_are_honoured(folder, rows, tmp_path):
    authority, certificate = make_certificates(tmp_path)
    with MockHub(tmp_path / "home", certificate) as hub, mock_proxy(hub) as proxy:
        hub.publish(ID, folder)
        data(ID, rows, env=hub.environment(HTTPS_PROXY=proxy.url), status=1)
        assert hub.requests() == []
        proxy.seen.clear()
        data(ID, rows, env=hub.environment(HTTPS_PROXY=proxy.url, SSL_CERT_FILE=authority))
    assert {seen.method for seen in proxy.seen} == {"CONNECT"}


@pytest.mark.parametrize("launch", [[], ["--nproc", "2"]])
def test_data_errors_come_before_any_weights_are_requested(hub, tmp_path, launch):
    (tmp_path / "bad.csv").write_text("title,body\nHello,World\n")
    options = {"env": hub.environment(), "cwd": tmp_path, "status": 2}
    assert "bad.csv" in shardtune("train", f"model={ID}", "data.train=bad.csv", *launch, **options).stderr
    assert WEIGHTS not in hub.files_requested()


def test_two_ranks_share_one_download_that_then_serves_offline(hub, folder, rows, tmp_path):
    recipe = [f"model={ID}", f"data.train={rows}", "train.steps=1"]
    shardtune("train", *recipe, "--nproc", "2", env=hub.environment(), cwd=tmp_path)
    assert hub.ranges_requested() == [None]
    assert cached_weights(hub) == (folder / WEIGHTS).read_bytes()
    generate(ID, env=hub.environment(HF_HUB_OFFLINE=1))


def test_a_missing_folder_is_not_looked_for_on_the_hub(hub, rows, tmp_path):
    assert "folder ./typo does not exist" in data("./typo", rows, env=hub.environment(), cwd=tmp_path, status=2).stderr
    assert hub.requests() == []


def test_a_pasted_address_is_a_model_for_every_verb(hub, folder, rows, tmp_path):
    options = {"env": hub.environment(), "cwd": tmp_path}
    hub.publish(ID, {"config.json": b"{}"})
    commit = hub.publish(ID, folder, revision="v2")
    address = f"https://huggingface.co/{ID}/tree/v2?library=transformers"
    assert generate(address, **options).stdout == generate(folder).stdout
    assert shardtune("download", f"hf.co/{ID}/tree/v2/", **options).stdout.endswith(commit + "\n")
    shardtune("export", f"{hub.url}/{ID}/blob/v2/config.json", "copy", **options)
    recipe = [f"data.train={rows}", "train.steps=1"]
    assert (
        shardtune("train", f"model={address}", "lora.rank=2", *recipe, **options).stdout == "runs/tiny-rows/adapter\n"
    )
    further = shardtune("train", "model=runs/tiny-rows", *recipe, **options).stdout.strip()
    recorded = json.loads((tmp_path / further / "adapter_config.json").read_text())
    assert (recorded["base_model_name_or_path"], recorded["revision"]) == (ID, commit)
    shardtune("merge", address, further, "merged", **options)


def test_a_pasted_address_is_a_data_set(hub, folder, rows, tmp_path):
    hub.publish("datasets/me/sums", {"train.jsonl": rows.read_bytes()})
    hub.publish("datasets/me/sums", {"a b.jsonl": rows.read_bytes()}, revision="v2")
    options = {"env": hub.environment(), "cwd": tmp_path}
    page = "https://huggingface.co/datasets/me/sums"
    for address in (page + "/viewer?row=1", page + "/blob/v2/a%20b.jsonl"):
        assert data(folder, address, **options).stdout == data(folder, rows).stdout
    trained = shardtune("train", f"model={ID}", f"data.train={page}/tree/main", "train.steps=1", **options)
    assert trained.stdout == "runs/tiny-sums/model\n"
    assert "is a data set, not a model" in data(page, rows, status=2, **options).stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [("runs/mien", "runs/mine"), ("rnus/mine", "runs/mine"), ("./modle", "./model"), ("my-modle", "my-model")],
)
def test_a_mistyped_folder_is_not_a_missing_token(hub, tmp_path, typed, meant):
    def message(**changes):
        return generate(typed, env=hub.environment(**changes), cwd=tmp_path, status=2).stderr

    (tmp_path / meant).mkdir(parents=True)
    for text in (message(), message(HF_HUB_OFFLINE=1)):
        assert text.startswith(f"error: the model folder {typed} does not exist")
        assert f"did you mean {meant}?" in text and "token" not in text.lower()


def test_nor_is_it_where_a_mirror_refuses_unknown_ids(hub, tmp_path):
    (tmp_path / "runs/mine").mkdir(parents=True)
    hub.faults = [Fault("/api/", status=403)]
    message = generate("runs/mien", env=hub.environment(), cwd=tmp_path, status=2).stderr
    assert message.endswith("does not exist, and the Hub refuses that id; did you mean runs/mine?\n")


def test_a_name_without_an_owner_asks_for_no_token(hub, tmp_path):
    message = generate("my-model", env=hub.environment(), cwd=tmp_path, status=2).stderr
    assert "the model folder my-model does not exist" in message and "TOKEN" not in message
