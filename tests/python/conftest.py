import importlib

import pytest
from letters import make_letters_model, text_rows
from python_package import site_folder


@pytest.fixture(scope="session")
def api():
    """The package, in this process, which has imported PyTorch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site_folder())
        return importlib.import_module("shardtune")


@pytest.fixture(scope="session")
def letters(tmp_path_factory):
    return make_letters_model(tmp_path_factory.mktemp("models") / "letters")


@pytest.fixture
def rows():
    return text_rows(12, "prompt", "answer")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
