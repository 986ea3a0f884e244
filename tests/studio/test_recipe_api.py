"""What the form asks: the schema, checks, plans and imports."""

import json
import re
import shlex

import pytest
import yaml
from harness import shardtune, shared

from studio import SHORT, lines_of, overrides


def test_the_schema_has_every_key_with_a_default_that_it_accepts(served):
    keys = served.get("/api/schema")["keys"]
    in_help = re.findall(r"^  ([a-z_0-9.]+)[= ]", shardtune("train", "--help-all").stdout.split("Recipe keys")[1], re.M)
    assert [key["name"] for key in keys] == [name for name in in_help if name != "output"]
    assert all(key["help"] and key["accepts"] for key in keys)
    assert [key["name"] for key in keys if key.get("common") == 1] == ["model"]
    defaults = {key["name"]: key["default"] for key in keys if key["default"]}
    assert served.post("/api/check", {"settings": defaults | SHORT})["errors"] == {}


def test_each_mistake_is_named_at_its_key(served):
    settings = {"model": "models/letters", "train.batch": "many", "lora.rnak": 4, "output": "x", "seed": 3}
    checked = served.post("/api/check", {"settings": settings, "grid": {"optimizer.lr": [1e-3, -1]}})
    assert checked["runs"] == []
    assert set(checked["errors"]) == {"data.train", "train.batch", "lora.rnak", "output", "optimizer.lr"}
    assert checked["errors"]["train.batch"] == "train.batch is 'many', but must be auto or a whole number (at least 1)"
    assert "lora.rank" in checked["errors"]["lora.rnak"]
    clash = served.post("/api/check", {"settings": SHORT | {"lora.rank": 2, "lora.alpha": 0}})
    assert list(clash["errors"]) == ["lora.alpha"]
    assert served.post("/api/runs", {"settings": SHORT, "nproc": 0}, status=400)["param"] == "nproc"
    assert served.post("/api/runs", {"settings": SHORT, "ranks": 2}, status=400)["param"] == "ranks"
    too_many = {"settings": SHORT, "grid": {"seed": list(range(65))}}
    assert "over 64 runs" in served.post("/api/runs", too_many, status=400)["message"]
    assert "not JSON" in served.call("POST", "/api/runs", b"{", status=400)["message"]
    assert served.runs() == {}


def test_the_command_that_is_shown_trains_the_same_run(served):
    settings = SHORT | {"lora.rank": 2, "lora.targets": ["q_proj", "v_proj"], "data.system_prompt": "it's $HOME"}
    (shown,) = served.post("/api/check", {"name": "by hand", "settings": settings, "nproc": 2})["runs"]
    shardtune(*shlex.split(shown["command"])[1:], cwd=served.workspace, env={"OMP_NUM_THREADS": 1})
    served.wait_for(served.submit("by studio", settings, nproc=2), "finished")
    by_hand, by_studio = (served.workspace / "runs" / name for name in ("by-hand", "by-studio"))
    weights = "adapter/adapter_model.safetensors"
    assert (by_hand / weights).read_bytes() == (by_studio / weights).read_bytes()
    assert len(lines_of(by_studio / "metrics.jsonl")) == 6
    assert served.runs()["by-hand"]["nproc"] == 2


def test_the_plan_is_the_verbs_and_follows_the_settings(served):
    def plan(request=None, **changes):
        return served.post("/api/plan", {"settings": SHORT | changes} | (request or {}))

    limited = SHORT | {"parallel.memory_limit": "2GiB"}
    printed = json.loads(
        shardtune("plan", "--json", *overrides(limited), "--nproc", 2, "--max-restarts", 3, cwd=served.workspace).stdout
    )
    whole = plan({"nproc": 2}, **limited)
    assert whole["fits"] and whole["trained_parameters"] == printed["trained_parameters"]
    assert whole["host_bytes"]["optimizer"] == printed["host_bytes"]["optimizer"]
    assert plan(**{"lora.rank": 1})["trained_parameters"] < whole["trained_parameters"]
    tight = plan(**{"parallel.memory_limit": "1MiB"})
    assert not tight["fits"] and "memory" in tight["obstacle"]
    alone, among_four = plan(), plan({"replicas": 4})
    assert among_four["memory_limit_bytes"] < alone["memory_limit_bytes"] / 2
    assert among_four["peak_host_bytes"] > alone["peak_host_bytes"]


def test_a_native_recipe_is_imported_without_its_defaults(served):
    text = "model: models/letters\noutput: elsewhere\nseed: 0\nlora: {rank: 4, targets: [q_proj]}\n"
    imported = served.post("/api/import", {"name": "mine.yaml", "text": text})
    assert imported["settings"] == {"model": "models/letters", "lora.rank": "4", "lora.targets": "[q_proj]"}
    refusal = served.post("/api/import", {"name": "mine.yaml", "text": "seed: 1\nlora: {rnak: 4}\n"}, status=400)
    assert refusal["message"].startswith("mine.yaml, line 2")


@pytest.mark.parametrize("name", ["built-in", "h2o-llama31-70b.yaml", "torchtune-llama2-7B_full.yaml"])
def test_other_tools_recipes_are_imported_as_convert_reads_them(served, name, tmp_path):
    shardtune("cp", "llama3_2/1B_lora", copy := tmp_path / "mine.yaml")
    file = copy if name == "built-in" else shared(f"data/recipes/{name}")
    imported = served.post("/api/import", {"name": file.name, "text": file.read_text()})
    converted = yaml.safe_load(shardtune("convert", file).stdout)
    assert float(imported["settings"].get("optimizer.lr", 2e-5)) == converted["optimizer"]["lr"]
    assert int(imported["settings"].get("train.batch", 16)) == converted["train"]["batch"]
    assert "honoured" in imported["messages"][0]


def test_a_misspelt_field_is_refused(served):
    for path in ("check", "plan", "import", "runs", "data/columns", "data/samples"):
        assert served.post(f"/api/{path}", {"setings": {}}, status=400)["param"] == "setings"
    assert served.call("PUT", "/api/hub-token", {"tokn": "x"}, status=400)["param"] == "tokn"


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"eval.metrics": "accuracy", "data.validation": "0.25"}, "eval.metrics"),
        ({"objective.name": "classification"}, "data.train"),
        ({"model": "me/absent"}, "model"),
        ({"lora.quantize": "nf4"}, "lora.quantize"),
    ],
)
def test_a_plan_that_is_refused_names_the_key_at_fault(served, settings, key):
    assert served.post("/api/plan", {"settings": SHORT | settings}, status=400)["param"] == key


def test_the_check_foresees_what_a_plan_lets_pass(served):
    def faults(settings):
        return list(served.post("/api/check", {"settings": SHORT | settings})["errors"])

    assert faults({"data.train": "data/absent.csv"}) == ["data.train"]
    assert faults({"data.validation": "absent.csv"}) == faults({"eval.best": "loss"}) == ["data.validation"]
    assert faults({"data.train": "me/set.json"}) == faults({"data.train": "data/q*.csv"}) == []
    assert faults({"eval.best": "loss", "data.validation": "0.25"}) == []
