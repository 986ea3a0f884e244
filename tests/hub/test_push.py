"""`push` and `download` on a stand-in Hub, which huggingface_hub uses too."""

import hashlib
import os
import random
import shutil
import threading
import time
from pathlib import Path

import httpx2
import pytest
from adapters import contents_of
from footprint import started
from harness import shardtune
from huggingface_hub import HfApi, ModelCard, constants, set_client_factory
from huggingface_hub.utils._http import default_client_factory
from mock_hub import TOKEN, Fault
from processes import wait_until
from reference import train
from writable_hub import UploadFault, WritableHub

REPO = "me/model"
FILES = {
    "config.json": b"{}",
    "empty.bin": b"",
    "large.safetensors": random.Random(0).randbytes(620_000),
    "nested/a b é.txt": b"text",
    "small.safetensors": random.Random(1).randbytes(9_000),
}
LARGE, SMALL = (hashlib.sha256(FILES[f"{name}.safetensors"]).hexdigest() for name in ("large", "small"))


@pytest.fixture
def hub(tmp_path):
    with WritableHub(tmp_path / "home") as mock:
        yield mock
        assert not any("authorization" in seen.headers for seen in mock.storage.seen)


@pytest.fixture
def api(hub, monkeypatch):
    """The real client, which can reach no other Hub."""

    def stay_on_the_stand_in(request):
        assert str(request.url).startswith((f"{hub.url}/", f"{hub.storage.url}/")), request.url

    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    hooks = {"request": [stay_on_the_stand_in]}
    set_client_factory(lambda: httpx2.Client(event_hooks=hooks, follow_redirects=True, trust_env=False))
    yield HfApi(endpoint=hub.url, token=TOKEN)
    set_client_factory(default_client_factory)


@pytest.fixture
def folder(tmp_path):
    for name, contents in FILES.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(contents)
    return tmp_path / "folder"


@pytest.fixture(scope="module")
def lora_run(tiny, token_file, tmp_path_factory):
    return train(tiny, token_file, tmp_path_factory.mktemp("run"), "lora.rank=4").folder.parent


def on(hub, *arguments, status=0, **variables):
    finished = shardtune(
        *arguments, env=hub.environment(**({"HF_TOKEN": TOKEN} | variables)), status=status, timeout=60
    )
    assert not any(secret in finished.stdout + finished.stderr for secret in (TOKEN, "signature", "hf_wrongToken"))
    return finished


def published(folder):
    files = contents_of(Path(folder))
    return {name: files[name] for name in files if not name.startswith((".gitattributes", ".cache/huggingface/"))}


def test_the_real_client_downloads_what_was_pushed(hub, api, folder):
    for hidden in (".env", ".git/config", "notes.ignored"):
        (folder / hidden).parent.mkdir(exist_ok=True)
        (folder / hidden).write_text("not for the Hub")
    both_under_way = threading.Barrier(2, timeout=20)
    hub.on_put = lambda path: path.endswith((f"{LARGE}/1/", f"{LARGE}/2/")) and both_under_way.wait()
    assert on(hub, "push", folder, "model", "--message", "First try").stdout == f"{hub.url}/{REPO}\n"
    assert not both_under_way.broken
    assert (hub.access[REPO], hub.summaries, hub.verified) == ("private", ["First try"], {LARGE, SMALL})
    assert published(api.snapshot_download(REPO, cache_dir=hub.cache)) == FILES

    hub.forget_requests()
    assert "nothing to commit" in on(hub, "push", folder, REPO).stderr
    assert len(hub.summaries) == 1 and not hub.storage.seen
    on(hub, "push", folder / "large.safetensors", "team/other", "--public")
    assert hub.access["team/other"] == "public" and hub.files("team/other").keys() == {"large.safetensors"}
    on(hub, "push", folder, "team/other", "--public")
    assert hub.files("team/other") == FILES and hub.arrivals == {LARGE: 1, SMALL: 1}


@pytest.mark.parametrize("has_commit", [True, False])
def test_nothing_goes_to_a_public_repository_without_the_flag(hub, folder, lora_run, has_commit):
    hub.publish(REPO, {})
    if not has_commit:
        hub.faults = [Fault("/revision/main", times=2, status=404)]
    for source in (folder, lora_run):
        assert "is public, so nothing was sent; add --public" in on(hub, "push", source, REPO, status=2).stderr
    assert [seen.path for seen in hub.requests() if seen.method != "GET"] == ["/api/repos/create"] * 2


def test_a_hub_that_does_not_say_is_taken_for_public(hub, folder):
    hub.publish(REPO, {})
    hub.faults = [Fault(f"GET /api/models/{REPO}", times=2, body=b'{"sha": "abc", "siblings": []}')]
    assert "does not say whether" in on(hub, "push", folder, REPO, status=2).stderr
    assert not hub.objects and not hub.summaries


def test_a_card_that_the_hub_refuses_stops_the_push_before_any_file(hub, api, folder, lora_run):
    (folder / "README.md").write_text("---\nlicense: mine\n---\n")
    assert '"license: mine" is not allowed' in on(hub, "push", folder, REPO, status=2).stderr
    with pytest.raises(ValueError, match='"license: mine" is not allowed'):
        api.upload_folder(repo_id=REPO, folder_path=folder)
    hub.refused_metadata = "library_name"
    assert "refuses the metadata of README.md" in on(hub, "push", lora_run, REPO, status=2).stderr
    assert not hub.objects and not hub.summaries
    (folder / "README.md").write_text("Mine.")
    assert "README.md: empty or missing yaml" in on(hub, "push", folder, REPO).stderr


def test_a_model_replaces_files_on_any_page_of_the_tree(hub, tiny):
    hub.page_size = 2
    old = {"additional_chat_templates/tool_use.jinja": b"old", "model-00001-of-00001.safetensors": b"old"}
    hub.publish(REPO, FILES | old, access="private")
    on(hub, "push", tiny, REPO)
    assert hub.files(REPO) == FILES | contents_of(tiny)


def test_no_part_of_a_model_is_left_out(hub, folder, tmp_path):
    (folder / "model.safetensors").symlink_to(tmp_path / "deleted")
    assert "model.safetensors is a link to no file" in on(hub, "push", folder, REPO, status=2).stderr
    (folder / "model.safetensors").unlink()
    hub.gitignore = "*.safetensors"
    assert "would leave out large.safetensors" in on(hub, "push", folder, REPO, status=2).stderr
    assert not hub.summaries


def test_only_new_spares_a_repository_with_files_or_an_audience(hub, api, folder):
    api.create_repo("team/open", private=False)
    assert "exists and is public" in on(hub, "push", folder, "team/open", "--only-new", status=2).stderr
    api.create_repo(REPO, private=True)
    on(hub, "push", folder / "large.safetensors", REPO, "--only-new")
    assert "nothing was sent" in on(hub, "push", folder, REPO, "--only-new", status=2).stderr
    assert hub.files("team/open") == {} and hub.files(REPO).keys() == {"large.safetensors"}


def test_what_the_real_client_pushed_is_downloaded_and_not_sent_again(hub, api, folder):
    api.create_repo(REPO, private=True)
    api.upload_folder(repo_id=REPO, folder_path=folder)
    snapshot = on(hub, "download", REPO).stdout.strip()
    assert published(snapshot) == FILES
    assert api.snapshot_download(REPO, cache_dir=hub.cache, local_files_only=True) == snapshot
    hub.forget_requests()
    assert api.snapshot_download(REPO, cache_dir=hub.cache) == snapshot
    assert "nothing to commit" in on(hub, "push", snapshot, REPO).stderr
    assert not hub.storage.seen and hub.arrivals == {LARGE: 1, SMALL: 1}


def test_download_uses_the_real_clients_cache(hub, api, tmp_path):
    hub.publish(REPO, FILES)
    snapshot = api.snapshot_download(REPO, cache_dir=hub.cache)
    hub.forget_requests()
    assert on(hub, "download", REPO).stdout.strip() == snapshot
    on(hub, "download", REPO, "--output-dir", tmp_path / "plain", HF_HUB_OFFLINE=1)
    assert not hub.files_requested()
    assert published(tmp_path / "plain") == FILES
    assert not any(file.is_symlink() or file.stat().st_nlink > 1 for file in (tmp_path / "plain").glob("?*.*"))


def test_download_into_a_folder_keeps_out_of_the_cache_and_continues(hub, tmp_path):
    hub.publish(REPO, {"other.txt": b"main"})
    hub.publish(REPO, FILES, revision="v2")
    out = tmp_path / "out"
    command = ["download", REPO, "--output-dir", out, "--revision", "v2", "--ignore-patterns", "*.bin,nested/"]
    hub.faults.append(Fault("large.safetensors?signature", cut_after=300_000, stall=True))
    with started(*command, env=hub.environment()):
        wait_until(lambda: any(file.stat().st_size == 300_000 for file in out.rglob(f"{LARGE}*")))
    assert not (out / "large.safetensors").exists()
    hub.forget_requests()
    on(hub, *command)
    assert hub.ranges_requested() == ["bytes=300000-", None]
    assert published(out) == {name: FILES[name] for name in ("config.json", "large.safetensors", "small.safetensors")}
    assert not hub.cache.exists()

    hub.forget_requests()
    on(hub, "download", REPO, "--output-dir", out, "--revision", "v2", "--allow-patterns", "*.safetensors")
    assert hub.files_requested() == {"large.safetensors", "small.safetensors"} and not hub.storage.seen


@pytest.mark.parametrize("first", ["download", "copy from the cache", "huggingface_hub"])
def test_download_updates_what_a_download_left_and_spares_what_was_edited(hub, api, tmp_path, first):
    out = tmp_path / "out"
    command = ["download", REPO, "--output-dir", out]
    hub.publish(REPO, FILES)
    if first == "copy from the cache":
        on(hub, "download", REPO)
    if first == "huggingface_hub":
        api.snapshot_download(REPO, local_dir=out)
    else:
        on(hub, *command)

    mine = {"config.json": b"[]", "notes.txt": b"mine"}
    for name, contents in mine.items():
        (out / name).write_bytes(contents)
    assert f"edited or put in {out}: config.json;" in on(hub, *command, status=2).stderr
    newer = FILES | {"small.safetensors": b"newer", "nested/a b é.txt": b"newer", "notes.txt": b"theirs"}
    hub.publish(REPO, newer)
    assert ": config.json, notes.txt; move or delete" in on(hub, *command, status=2).stderr
    assert published(out) == FILES | mine
    on(hub, *command, "--ignore-patterns", "config.json,notes.txt")
    assert published(out) == newer | mine


def test_huggingface_hub_takes_a_downloaded_folder_for_its_own(hub, api, tmp_path):
    hub.publish(REPO, FILES)
    on(hub, "download", REPO, "--output-dir", tmp_path / "out")
    hub.forget_requests()
    api.snapshot_download(REPO, local_dir=tmp_path / "out")
    assert not hub.files_requested()


def test_an_edit_during_a_download_is_spared(hub, tmp_path):
    out = tmp_path / "out"
    hub.publish(REPO, FILES)
    hub.faults.append(Fault("large.safetensors?signature", cut_after=300_000, stall=True))
    with started("download", REPO, "--output-dir", out, env=hub.environment()) as process:
        wait_until(lambda: any(file.stat().st_size == 300_000 for file in out.rglob(f"{LARGE}*")))
        (out / "small.safetensors").write_text("mine")
        hub.closing.set()
        assert process.wait(60) == 2
    assert (out / "small.safetensors").read_text() == "mine"


def test_a_url_is_no_place_to_download_to(hub, tmp_path):
    hub.publish(REPO, FILES)
    command = ["download", REPO, "--output-dir", "s3://bucket/model"]
    assert "only local folders" in shardtune(*command, env=hub.environment(), cwd=tmp_path, status=2).stderr
    assert not list(tmp_path.iterdir()) and not hub.requests()


def test_offline_a_part_of_a_repository_does_not_pass_for_the_whole(hub, api):
    hub.publish(REPO, FILES)
    api.hf_hub_download(REPO, "config.json", cache_dir=hub.cache)
    assert "the list of the files of" in on(hub, "download", REPO, status=2, HF_HUB_OFFLINE=1).stderr
    snapshot = on(hub, "download", REPO, "--ignore-patterns", "large*").stdout
    assert "large.safetensors of" in on(hub, "download", REPO, status=2, HF_HUB_OFFLINE=1).stderr
    assert on(hub, "download", REPO, "--ignore-patterns", "large*", HF_HUB_OFFLINE=1).stdout == snapshot


def test_offline_an_adapter_is_not_merged_without_its_own_template(hub, tiny, lora_run, tmp_path):
    hub.publish(REPO, contents_of(lora_run / "adapter") | {"chat_template.jinja": b"{{ messages }}"})
    on(hub, "download", REPO, "--ignore-patterns", "*.jinja")
    assert "chat_template.jinja of" in on(hub, "merge", tiny, REPO, tmp_path / "out", status=2, HF_HUB_OFFLINE=1).stderr


@pytest.mark.parametrize("name", ["../escaped", "a/../../escaped", "{tmp}/escaped", ".git/hooks/post-checkout"])
def test_a_hostile_file_name_is_not_downloaded(hub, tmp_path, name):
    hub.publish(REPO, {"config.json": b"{}", name.format(tmp=tmp_path): b"x"})
    for options in ([], ["--output-dir", tmp_path / "out"]):
        assert "no safe name" in on(hub, "download", REPO, *options, status=2).stderr
    assert not contents_of(tmp_path)


@pytest.mark.parametrize(
    "faults",
    [
        [UploadFault(f"{LARGE}/2/"), UploadFault(f"{LARGE}/3/", status=500), UploadFault(f"{LARGE}/11/", status=429)],
        [UploadFault("lfs/whole"), UploadFault("/commit/", status=500)],
        [UploadFault("lfs/whole", once_done=True), UploadFault("/commit/", once_done=True)],
        [UploadFault("lfs/join", status=500, once_done=True), UploadFault("/commit/", status=504, once_done=True)],
        [UploadFault("create", status=409, body=b'{"error": "another conflicting operation is in progress"}')],
        [UploadFault("batch", status=500), UploadFault("verify"), UploadFault("lfs/whole", status=403)],
    ],
    ids=["parts", "requests cut", "answers cut", "answers lost", "busy", "calls and an expired address"],
)
def test_files_arrive_whole_and_once_through_faults(hub, folder, faults):
    hub.upload_faults = faults
    on(hub, "push", folder, REPO)
    assert not any(fault.times for fault in faults)
    assert hub.files(REPO) == FILES and len(hub.summaries) == 1
    assert hub.arrivals == {LARGE: 1, SMALL: 1} and set(hub.part_arrivals.values()) == {1}
    assert hub.verified == {LARGE, SMALL}


def test_a_rate_limit_is_waited_out(hub, folder):
    hub.upload_faults = [UploadFault("preupload", status=429, headers={"RateLimit": '"api";r=0;t=1'})]
    start = time.monotonic()
    assert "HTTP 429; trying again in 2s" in on(hub, "push", folder, REPO).stderr
    assert time.monotonic() - start >= 2
    assert hub.files(REPO) == FILES


def staged_bytes(process, folder):
    """The sizes of the nameless files that a process has open in a folder."""
    links = {link: os.readlink(link) for link in Path(f"/proc/{process.pid}/fd").iterdir() if link.is_file()}
    return [
        link.stat().st_size for link, to in links.items() if to.startswith(f"{folder}/") and to.endswith("(deleted)")
    ]


def test_a_killed_push_of_a_run_holds_one_shard_and_sends_none_twice(hub, api, lora_run, tmp_path):
    shards = ["--max-shard-size", "60KB", "--dtype", "fp32"]
    shardtune("export", lora_run, tmp_path / "exported", *shards)
    wanted, before = contents_of(tmp_path / "exported"), contents_of(lora_run)
    third = next(contents for name, contents in wanted.items() if name.startswith("model-00003"))
    stall = UploadFault(hashlib.sha256(third).hexdigest(), stall=True)
    hub.upload_faults = [stall]
    hub.publish(REPO, {"model.safetensors": b"an earlier model", "notes.txt": b"kept"}, access="private")
    with started("push", lora_run, REPO, *shards, "--connections", 1, env=hub.environment(HF_TOKEN=TOKEN)) as process:
        wait_until(lambda: not stall.times)
        assert staged_bytes(process, lora_run) == [len(third)]
    assert contents_of(lora_run) == before
    assert len(hub.arrivals) == 2 and not hub.summaries

    finished = on(hub, "push", lora_run, REPO, *shards, "--staging-dir", tmp_path / "staging")
    assert finished.stderr.count("already stored") == 2
    assert set(hub.arrivals.values()) == {1} and len(hub.summaries) == 1
    assert published(api.snapshot_download(REPO, cache_dir=hub.cache)) == wanted | {"notes.txt": b"kept"}
    assert not list((tmp_path / "staging").iterdir())


def test_an_adapter_goes_as_it_is_unless_merged_and_merges_from_the_hub(hub, tiny, lora_run, tmp_path):
    adapter = lora_run / "adapter"
    on(hub, "push", adapter, "me/adapter")
    assert hub.files("me/adapter") == contents_of(adapter)
    assert "sent as it is" in on(hub, "push", adapter, REPO, "--dtype", "bf16", status=2).stderr

    hub.publish("acme/base", contents_of(tiny) | {"LICENSE": b"terms", "README.md": b"---\nlicense: mit\n---\n"})
    # Left there, it would be applied to the merged model again.
    on(hub, "push", adapter, REPO)
    on(hub, "push", adapter, REPO, "--merge", "--base", "acme/base")
    on(hub, "merge", "acme/base", "me/adapter", tmp_path / "merged")
    merged = contents_of(tmp_path / "merged")
    assert hub.files(REPO) == merged and merged["LICENSE"] == b"terms"
    card = ModelCard(merged["README.md"].decode()).data
    assert (card.base_model, card.license) == ("acme/base", "mit")
    assert not any(TOKEN.encode() in contents for contents in merged.values())


def test_refusals_name_the_cause_and_publish_nothing(hub, folder, tmp_path):
    assert "set HF_TOKEN" in on(hub, "push", folder, REPO, status=2, HF_TOKEN=None).stderr
    assert "token in HF_TOKEN" in on(hub, "push", folder, REPO, status=2, HF_TOKEN="hf_wrongToken").stderr
    assert "HF_HUB_OFFLINE" in on(hub, "push", folder, REPO, status=2, HF_HUB_OFFLINE=1).stderr
    assert "not a Hub id" in on(hub, "push", folder, "a/b/c", status=2).stderr
    assert "does not exist" in on(hub, "push", tmp_path / "absent", REPO, status=2).stderr
    leaky = shutil.copytree(folder, tmp_path / "leaky")
    for before in (0, (64 << 20) - 12):
        (leaky / "train.log").write_text(" " * before + f"HF_TOKEN={TOKEN}")
        assert "train.log contains your Hub token" in on(hub, "push", leaky, REPO, status=2).stderr
    (leaky / "shardtune-unfinished.json").touch()
    assert "is unfinished" in on(hub, "push", leaky, REPO, status=2).stderr
    assert not hub.access

    hub.ignores_visibility = True
    assert "public though asked for a private one" in on(hub, "push", folder, REPO, status=1).stderr
    assert "exists and is public" in on(hub, "push", folder, REPO, status=2).stderr
    assert not hub.objects and not hub.summaries


def test_a_token_that_may_write_but_not_create_and_a_folder_of_many_files(hub, tmp_path):
    files = {f"{number}.txt": b"%d" % number for number in range(300)}
    (tmp_path / "many").mkdir()
    for name, contents in files.items():
        (tmp_path / "many" / name).write_bytes(contents)
    hub.publish(REPO, {}, access="private")
    hub.upload_faults = [UploadFault("create", status=403)]
    on(hub, "push", tmp_path / "many", REPO)
    assert hub.files(REPO) == files
