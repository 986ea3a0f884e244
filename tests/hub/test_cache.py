"""The cache: where it is, when it stands in for the Hub, and that huggingface_hub shares it."""

import os
from pathlib import Path

import huggingface_hub
import pytest
from harness import run, unavailable
from mock_hub import Fault, dead_endpoint


def layout(storage):
    """Every blob, link and ref of one repository's folder."""
    files = [file for part in ("blobs", "refs", "snapshots") for file in (storage / part).rglob("*") if file.is_file()]
    return {file.relative_to(storage): os.readlink(file) if file.is_symlink() else file.read_bytes() for file in files}


def python_download(model, cache, patterns):
    options = {"endpoint": model.hub.url, "token": False, "allow_patterns": list(patterns)}
    return Path(huggingface_hub.snapshot_download(model.id, cache_dir=cache, **options))


@pytest.fixture
def python_client(monkeypatch):
    """Lets huggingface_hub reach the mock on a machine that has a proxy."""
    monkeypatch.setenv("no_proxy", "127.0.0.1,127.0.0.2")
    huggingface_hub.close_session()
    yield
    huggingface_hub.close_session()


def test_huggingface_hub_takes_our_cache_for_its_own(hub, model, tmp_path, python_client):
    folder = model.fetch().folder
    python_download(model, tmp_path / "theirs", model.wanted)
    assert layout(model.storage) == layout(tmp_path / "theirs" / model.storage.name)

    assert huggingface_hub.scan_cache_dir(hub.cache).warnings == []
    assert huggingface_hub.snapshot_download(model.id, cache_dir=hub.cache, local_files_only=True) == str(folder)
    absent = huggingface_hub.try_to_load_from_cache(model.id, "tokenizer.model", cache_dir=hub.cache)
    assert absent is huggingface_hub._CACHED_NO_EXIST


def test_a_cache_filled_by_huggingface_hub_needs_no_request(hub, model, python_client):
    del model.files["chat_template.jinja"]
    commit = hub.publish(model.id, model.files)
    folder = python_download(model, hub.cache, model.wanted)
    hub.forget_requests()
    for result in (model.fetch(HF_HUB_OFFLINE=1), model.fetch(revision=commit)):
        assert (result.folder, result.stderr) == (folder, "")
    assert hub.requests() == []


def test_a_partial_cache_is_refused_offline_and_completed_online(hub, model, python_client):
    folder = python_download(model, hub.cache, set(model.wanted) - {"chat_template.jinja"})
    refusal = model.fetch(status=2, HF_HUB_OFFLINE=1).stderr
    assert "chat_template.jinja of acme/tiny is not in the cache" in refusal and str(folder) in refusal
    with dead_endpoint() as endpoint:
        assert "chat_template.jinja of acme/tiny is not cached" in model.fetch(status=3, HF_ENDPOINT=endpoint).stderr
    hub.forget_requests()
    model.fetch(revision=model.commit)
    assert hub.files_requested() == {"chat_template.jinja"}


def test_real_settings_equal_those_of_huggingface_hub(tmp_path):
    repo, storage = "HuggingFaceTB/SmolLM2-135M-Instruct", "models--HuggingFaceTB--SmolLM2-135M-Instruct"
    patterns = ["config.json", "generation_config.json", "tokenizer*", "special_tokens*", "vocab.json", "merges.txt"]
    try:
        theirs = huggingface_hub.snapshot_download(repo, cache_dir=tmp_path / "theirs", allow_patterns=patterns)
    except OSError as error:
        unavailable(f"needs the Hub: {error}")
    result = run("hub_probe", repo, "main", "settings", env={"HF_HUB_CACHE": tmp_path / "ours"})
    assert result.stdout.split()[1] == Path(theirs).name
    assert layout(tmp_path / "ours" / storage) == layout(tmp_path / "theirs" / storage)


def test_the_variables_choose_the_folder_in_order(model, tmp_path):
    places = {
        "HOME": ".cache/huggingface/hub",
        "XDG_CACHE_HOME": "huggingface/hub",
        "HF_HOME": "hub",
        "HUGGINGFACE_HUB_CACHE": "",
        "HF_HUB_CACHE": "",
    }
    variables = dict.fromkeys(places)
    for name, below in places.items():
        variables[name] = tmp_path / name
        assert model.fetch("", **variables).folder.parents[2] == tmp_path / name / below
    assert model.fetch("", HOME=tmp_path, HF_HUB_CACHE="~/mine").folder.parents[2] == tmp_path / "mine"


def test_a_cache_that_cannot_be_made_names_the_variable(model, tmp_path):
    (tmp_path / "file").touch()
    assert "set HF_HUB_CACHE" in model.fetch(status=2, HF_HUB_CACHE=tmp_path / "file/cache").stderr


def test_a_cached_commit_needs_no_request_and_a_branch_needs_one(hub, model):
    model.fetch()
    hub.forget_requests()
    assert model.fetch(revision=model.commit).stderr == ""
    assert hub.requests() == []
    model.fetch()
    assert len(hub.requests()) == 1


def test_a_new_commit_reuses_the_blobs_that_did_not_change(hub, model):
    model.fetch()
    model.commit = hub.publish(model.id, model.files | {"config.json": b"{}"}, revision="refs/pr/1")
    hub.forget_requests()
    model.fetch(revision="refs/pr/1")
    assert model.cached() == model.wanted | {"config.json": b"{}"}
    assert hub.storage.seen == []
    assert (model.storage / "refs/refs/pr/1").read_text() == model.commit


def test_a_deleted_blob_is_fetched_again(model):
    (model.fetch().folder / "model.safetensors").resolve().unlink()
    model.fetch(revision=model.commit)
    assert model.cached() == model.wanted


def test_without_symbolic_links_files_are_moved_or_copied(hub, model):
    model.fetch("weights")
    hub.publish(model.id, model.files | {"README.md": b"new"})
    folder = model.fetch(HF_HUB_DISABLE_SYMLINKS=1).folder
    assert {file.name: file.read_bytes() for file in folder.iterdir() if not file.is_symlink()} == model.wanted
    assert model.cached() == {"model.safetensors": model.weights}
    assert len(list((model.storage / "blobs").iterdir())) == 1


@pytest.mark.parametrize("offline", [{"HF_HUB_OFFLINE": "1"}, {"TRANSFORMERS_OFFLINE": "True"}])
def test_offline_serves_what_is_cached_and_names_what_is_not(hub, model, offline):
    assert f"{next(iter(offline))} forbids" in model.fetch(status=2, **offline).stderr
    assert hub.requests() == []
    model.fetch("settings")
    hub.forget_requests()
    assert model.fetch("settings", **offline).commit == model.commit
    assert "model.safetensors of acme/tiny is not in the cache" in model.fetch(status=2, **offline).stderr
    assert hub.requests() == []


def test_an_interrupted_fetch_does_not_pass_for_whole_offline(hub, model):
    hub.faults = [Fault("chat_template.jinja", status=400)]
    model.fetch("settings", status=1)
    assert "config.json of" in model.fetch("settings", revision=model.commit, status=2, HF_HUB_OFFLINE=1).stderr


def test_named_templates_are_settings_too(hub, model, python_client):
    templates = {f"additional_chat_templates/{name}.jinja": name.encode() for name in ("rag", "tool_use")}
    model.commit = hub.publish(model.id, model.files | templates | {"additional_chat_templates/notes.txt": b""})
    python_download(model, hub.cache, model.settings)
    assert "rag.jinja of acme/tiny is not in the cache" in model.fetch("settings", status=2, HF_HUB_OFFLINE=1).stderr
    (model.storage / "trees" / f"{model.commit}.json").unlink()
    model.fetch("settings", revision=model.commit)
    assert model.cached() == model.settings | templates


def test_a_processors_files_are_settings_too(hub, model, python_client):
    names = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "tekken.json"]
    files = {name: name.encode() for name in [*names, "chat_template.json"]}
    model.commit = hub.publish(model.id, model.files | files | {"onnx/preprocessor_config.json": b""})
    python_download(model, hub.cache, model.settings)
    assert "tekken.json of acme/tiny is not cached" in model.fetch("settings", HF_HUB_OFFLINE=1).stderr
    model.fetch("settings")
    assert model.cached() == model.settings | files


def test_a_cached_copy_that_lacks_a_file_gets_every_retry(hub, model):
    model.fetch("settings")
    hub.faults = [Fault("/api/", times=2, status=429, headers={"Retry-After": 0})]
    assert "HTTP 429; trying again" in model.fetch().stderr
    assert model.cached() == model.wanted


def test_an_unreachable_hub_falls_back_on_the_cache(hub, model):
    model.fetch("settings")
    with dead_endpoint() as endpoint:
        result = model.fetch("settings", HF_ENDPOINT=endpoint)
        assert "using the cached copy of acme/tiny" in result.stderr
        assert result.commit == model.commit
        assert "model.safetensors of acme/tiny is not cached" in model.fetch(status=3, HF_ENDPOINT=endpoint).stderr

    hub.faults = [Fault("/api/", status=503)]
    result = model.fetch("settings")
    assert "HTTP 503; using the cached copy" in result.stderr
    assert "trying again" not in result.stderr
