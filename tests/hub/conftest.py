import random
from dataclasses import dataclass
from pathlib import Path

import pytest
from harness import run
from mock_hub import MockHub

SETTINGS = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
UNWANTED = ["README.md", "pytorch_model.bin", "consolidated.safetensors", "onnx/model.onnx", "original/config.json"]


@dataclass
class Fetched:
    folder: Path | None
    commit: str | None
    stderr: str


class Model:
    """A repository on the mock Hub, and the probe that fetches it."""

    id = "acme/tiny"

    def __init__(self, hub):
        self.hub = hub
        self.settings = {name: f'{{"file": "{name}"}}'.encode() for name in SETTINGS}
        self.weights = random.Random(0).randbytes(300_000)
        self.wanted = self.settings | {"model.safetensors": self.weights}
        self.files = self.wanted | {name: name.encode() for name in UNWANTED}
        self.commit = hub.publish(self.id, self.files)
        self.storage = hub.cache / "models--acme--tiny"

    def fetch(self, parts="settings weights", name=id, revision="main", status=0, cwd=None, **variables):
        env = self.hub.environment(**variables)
        result = run("hub_probe", name, revision, *parts.split(), status=status, env=env, cwd=cwd, timeout=60)
        folder, commit = result.stdout.splitlines() if status == 0 else (None, None)
        return Fetched(folder and Path(folder), commit, result.stderr)

    def cached(self):
        """The snapshot's files and their contents."""
        folder = self.storage / "snapshots" / self.commit
        return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "home") as mock:
        yield mock


@pytest.fixture
def model(hub):
    return Model(hub)


@pytest.fixture
def model_on():
    """Publishes the same model on another mock."""
    return Model
