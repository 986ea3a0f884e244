"""The models that the form offers: the catalogue, those that are here, and those on the Hub."""

import json
import shutil
from pathlib import Path

import pytest
from browser import SUGGESTED_MODEL
from harness import shardtune, shared
from mock_hub import TOKEN, Fault

from studio import Studio

AMPLE = {"data.max_length": "64", "parallel.memory_limit": "4000GiB"}
CARD = "---\nlicense: mit\n---\nlicense: none of the metadata\n"


def plan(studio, model, status=200, **settings):
    return studio.post("/api/models/plan", {"settings": {"model": model} | AMPLE | settings}, status=status)


def test_the_catalogue_is_planned_without_the_hub_as_the_real_configs_are(served, stand_in):
    catalogue = served.get("/api/models")["catalogue"]
    assert catalogue[0]["name"] == SUGGESTED_MODEL and not any(model["downloaded"] for model in catalogue)
    for model in catalogue:
        name = Path(model["name"]).name
        # The tuned model has the shape of its base.
        folder = "configs/SmolLM2-135M" if model["name"] == SUGGESTED_MODEL else f"current-configs/{name}"
        words = [
            f"model={shared(f'data/{folder}')}",
            "lora.rank=4",
            *(f"{key}={value}" for key, value in AMPLE.items()),
        ]
        real = json.loads(shardtune("plan", "--json", *words, cwd=served.workspace).stdout)
        adapted = plan(served, model["name"], **{"lora.rank": "4"})
        assert adapted["trained_parameters"] == real["trained_parameters"], name
        assert adapted["host_bytes"]["weights"] == real["host_bytes"]["weights"], name
        assert model["weight_bytes"] == pytest.approx(real["host_bytes"]["weights"], rel=0.06), name
        assert model["parameters"] == plan(served, model["name"])["trained_parameters"], name
    assert stand_in.requests() == []


def test_what_is_here_has_its_licence_and_only_weights_count_as_downloaded(suggesting):
    (suggesting.workspace / "models/letters/README.md").write_text(CARD)
    suggesting.post("/api/plan", {"settings": {"model": SUGGESTED_MODEL}})
    assert suggesting.get("/api/models")["models"] == [
        {"name": "models/letters", "source": "workspace", "licence": "mit", "downloaded": True, "obstacle": None},
        {"name": SUGGESTED_MODEL, "source": "cache", "licence": "apache-2.0", "downloaded": False},
    ]
    (suggesting.workspace / "models/letters/tokenizer.json").unlink()
    assert "no tokenizer" in suggesting.get("/api/models")["models"][0]["obstacle"]


def test_a_search_tells_what_rules_a_model_out_and_a_plan_fetches_only_its_config(served, stand_in):
    letters = served.workspace / "models/letters"
    (letters / "README.md").write_text(CARD)
    stand_in.publish("me/Small-one", letters)
    stand_in.publish("me/small-gated", letters, access="gated")
    stand_in.publish("me/small-private", letters, access="private")
    stand_in.publish("me/small-gguf", {"model.gguf": b"GGUF"})
    stand_in.publish("me/other", letters)

    def search():
        return {model["name"]: model for model in served.get("/api/models/search?q=small")["models"]}

    found = search()
    assert list(found) == ["me/Small-one", "me/small-gated", "me/small-gguf"]
    weights = plan(served, "me/Small-one")["trained_parameters"]
    facts = {"name": "me/Small-one", "licence": "mit", "parameters": weights, "gated": False, "obstacle": None}
    assert found["me/Small-one"] == facts
    assert stand_in.files_requested() == {"config.json"} and not stand_in.cache.exists()
    assert "safetensors" in found["me/small-gguf"]["obstacle"] and found["me/small-gated"]["gated"]
    assert plan(served, "me/small-gated", status=400)["code"] == "hub_token_missing"

    served.call("PUT", "/api/hub-token", {"token": "hf_wrongToken"})
    assert search() == found
    served.call("PUT", "/api/hub-token", {"token": TOKEN})
    assert "me/small-private" in search() and plan(served, "me/small-gated")["fits"]


def test_a_refusal_names_the_model_and_not_its_copy(served, stand_in):
    stand_in.publish("me/bert", {"config.json": b'{"model_type": "bert"}'})
    message = plan(served, "me/bert", status=400)["message"]
    assert "me/bert" in message and ".studio" not in message


def test_bad_requests_and_a_failing_hub_are_refused(served, stand_in, tmp_path):
    shutil.copytree(served.workspace / "models/letters", tmp_path / "outside")
    assert plan(served, str(tmp_path / "outside"), status=403)["param"] == "model"
    assert plan(served, "models/letters", status=400, **{"data.train": "data/questions.csv"})["param"] == "data.train"
    assert served.get("/api/models/search?q=%20", status=400)["param"] == "q"
    stand_in.faults += [Fault("/api/models?", status=503), Fault("/api/models?", body=b"<html>Sign in</html>")]
    assert "503" in served.get("/api/models/search?q=a", status=500)["message"]
    assert "not with models" in served.get("/api/models/search?q=a", status=500)["message"]


def test_offline_nothing_is_searched(furnished, stand_in):
    with Studio(furnished, env=stand_in.environment(HF_HUB_OFFLINE=1)) as studio:
        assert "HF_HUB_OFFLINE" in studio.get("/api/models/search?q=a", status=400)["message"]
        assert plan(studio, SUGGESTED_MODEL)["fits"]
    assert stand_in.requests() == []
