import contextlib
import gc
import os
from pathlib import Path

from vocabularies import VOCABULARY, byte_level_tokenizer

# Tests share the cores, and a thread that spins would keep the one that it waits for from running.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# It loads the C++ library that PyTorch needs, before pyarrow can load the system's older one.
import numpy  # noqa: F401
import pytest
from harness import unavailable

# These start first and in this order, so that no worker ends long after the others. Those that mostly wait lead.
LONGEST_FILES = [
    "launch/test_silence.py",
    "install/test_wheel.py",
    "device/null_runtime/test_counts.py",
    "install/test_install.py",
    "e2e/test_demo.py",
    "studio/test_browser_first_try.py",
    "quorum/test_replicas.py",
    "launch/test_restarts.py",
    "launch/test_launchers.py",
    "export/test_saving.py",
    "e2e/test_parity.py",
    "e2e/test_families.py",
    "e2e/test_bench.py",
    "checkpoint/test_checkpoints.py",
    "model/test_adapters.py",
    "plan/test_planner.py",
    "train/test_base_models.py",
    "studio/test_browser_runs.py",
    "studio/test_runs_api.py",
    "text/test_tokenizer.py",
]


def pytest_configure():
    # Gloo's reader thread wakes, displaces its own rank, and then spins on the lock that the rank holds. Under this
    # policy, which all that the tests start inherits, a thread that wakes displaces none.
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / file: place for place, file in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: places.get(item.path, len(places)))


def pytest_collection_finish():
    # PyTorch and transformers have left millions of objects, which each full collection would go through again.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def token_cache(tmp_path_factory):
    """Keeps the tests' tokenised sets out of the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDTUNE_TOKEN_CACHE", str(tmp_path_factory.mktemp("token-cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def fixed_speeds():
    """No plan measures this machine, so each is quick and gives the same time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHARDTUNE_SPEEDS", str(Path(__file__).absolute().parent / "plan/speeds.json"))
        yield


@pytest.fixture(scope="session", autouse=True)
def user_secret(tmp_path_factory):
    """Keeps the tests' secret out of the user's home. Other programs still find their settings."""
    config = tmp_path_factory.mktemp("config")
    for entry in Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config").glob("*"):
        if entry.name != "shardtune":
            (config / entry.name).symlink_to(entry)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(config))
        patch.delenv("SHARDTUNE_SECRET", raising=False)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny model without a tokenizer. Copy it before changing it."""
    from reference import make_model

    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def token_file(tmp_path_factory):
    """22 samples of unequal length for the tiny model."""
    from reference import random_rows, write_lines

    return write_lines(tmp_path_factory.mktemp("tokens") / "tokens.jsonl", random_rows(22))


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A tiny model with a byte-level tokenizer and ChatML's template."""
    from reference import make_model

    tokenizer = byte_level_tokenizer()
    return make_model(
        tmp_path_factory.mktemp("chat"), tokenizer=tokenizer, vocab_size=VOCABULARY, tie_word_embeddings=True
    )


@pytest.fixture(scope="session")
def smollm2():
    """The id of the real model, once it is in the cache."""
    from huggingface_hub import snapshot_download

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        snapshot_download(name, allow_patterns=["model.safetensors", "*config.json", "tokenizer.json"])
    except Exception as error:
        unavailable(f"needs {name} from the Hub: {error}")
    return name


@pytest.fixture
def cluster(tiny, tmp_path):
    """Starts a lighthouse and replicas of the tiny model, and ends them all."""
    from replicas import Job

    with Job(tiny, tmp_path) as job:
        yield job
