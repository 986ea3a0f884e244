"""A run, a checkpoint or an adapter as the start of another run."""

import json
import shutil

import pytest
import torch
import yaml
from harness import ROOT, shardtune
from reference import edit_json, evaluate, read_lines, read_tensors, write_lines

COMMON = ["data.validation=held.jsonl", "train.precision=fp32", "optimizer.lr=1e-2", "train.batch=2"]
# All that decides how the model is prompted differs from the base's.
FIRST = ["data.train=old.jsonl", "data.system_prompt=Be brief.", "data.added_tokens=<sum>", "data.template=plain"]
MORE = ["data.train=new.jsonl", "train.steps=2", *COMMON]


def sums(numbers):
    return [{"prompt": f"<sum> {i}+{i}", "answer": str(2 * i)} for i in numbers]


@pytest.fixture(scope="module")
def first_runs(chat_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    shutil.copytree(chat_model, folder / "base")
    for name, numbers in {"old": range(6), "new": range(10, 16), "held": range(20, 23)}.items():
        write_lines(folder / f"{name}.jsonl", sums(numbers))
    steps = ["train.steps=4", "train.eval_every=2", "checkpoint.every=2"]
    for name, method in {"lora": ["lora.rank=4", "lora.alpha=3"], "full": []}.items():
        shardtune("train", "model=base", *FIRST, *COMMON, *steps, *method, f"output=runs/{name}", cwd=folder)
    return folder


@pytest.fixture
def here(first_runs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(first_runs, tmp_path / "here"))
    return tmp_path / "here"


def losses(run):
    return {line["step"]: line["loss"] for line in read_lines(run / "eval.jsonl")}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(*words):
    return shardtune("train", *MORE, *words, status=2).stderr


@pytest.mark.parametrize(
    ("start", "source", "step", "result"),
    [
        (["model=runs/lora"], "lora", 4, "lora-new/adapter"),
        (["lora.init=runs/lora/", "lora.rank=4"], "lora", 4, "lora-new/adapter"),
        (["model=base", "lora.init=runs/lora"], "lora", 4, "lora-new/adapter"),
        (["model=runs/lora/adapter", "lora.dropout=0.1"], "lora", 4, "lora-new/adapter"),
        (["lora.init=runs/lora/checkpoints/step-2"], "lora", 2, "lora-step-2-new/adapter"),
        (["model=runs/full"], "full", 4, "full-new/model"),
        (["model=runs/full", "lora.rank=2"], "full", 4, "full-new/adapter"),
        (["model=runs/full/checkpoints/step-2", "--nproc=2"], "full", 2, "full-step-2-new/model"),
    ],
)
def test_a_new_run_begins_where_the_old_one_was(here, start, source, step, result):
    old = here / "runs" / source
    before = contents(old)
    settings = [word for word in start if not word.startswith("--")]
    samples = shardtune("data", *MORE, *settings, "--json").stdout
    planned = json.loads(shardtune("plan", *MORE, *settings, "--json").stdout)
    assert sorted(path.name for path in (here / "runs").iterdir()) == ["full", "lora"]

    trained = shardtune("train", *MORE, *start)
    assert trained.stdout == f"runs/{result}\n" and "warning" not in trained.stderr
    new = (here / "runs" / result).parent
    assert losses(new)[0] == pytest.approx(losses(old)[step], rel=1e-6)
    assert contents(old) == before
    assert f"trained parameters: {planned['trained_parameters']:,} " in trained.stderr
    assert samples == shardtune("data", new / "recipe.yaml", "--json").stdout
    assert samples == shardtune("data", "model=base", *FIRST, *MORE, "--json").stdout

    shardtune("export", new, "merged")
    assert evaluate("merged", "held.jsonl")["loss"] == pytest.approx(losses(new)[2], rel=1e-4)


@pytest.mark.parametrize("start", ["runs/lora", "runs/lora/checkpoints/step-2", "runs/full/checkpoints/step-2"])
def test_it_resumes_even_without_the_checkpoint_that_it_started_from(here, start):
    words = ["train", f"model={start}", *MORE, "optimizer.schedule=constant"]
    whole = shardtune(*words, "train.steps=4", "output=whole").stdout.strip()
    shardtune(*words, "output=parts")
    for run in ("lora", "full"):
        shutil.rmtree(here / "runs" / run / "checkpoints/step-2")
    assert "resuming from parts/checkpoints/step-2" in shardtune(*words, "train.steps=3", "output=parts").stderr
    parts = shardtune("train", "parts/recipe.yaml", "train.steps=4").stdout.strip()
    torch.testing.assert_close(read_tensors(here / parts), read_tensors(here / whole), rtol=0, atol=0)
    shardtune("generate", "parts/checkpoints/step-3", "--prompt", "1+1", "--max-tokens", 1)
    other = "model=" + "/".join([*start.split("/")[:2], "checkpoints/step-4"])
    assert "did not start from" in refusal(other, "output=parts")


def test_an_unfinished_run_lends_its_newest_checkpoint_once(here):
    edit_json(here / "runs/lora/run.json", finished=False)
    (here / "runs/lora/checkpoints/step-4").rename(here / "later")
    assert "using its checkpoint of step 2" in shardtune("train", "model=runs/lora", *MORE).stderr
    assert losses(here / "runs/lora-new")[0] == pytest.approx(losses(here / "runs/lora")[2], rel=1e-6)
    (here / "later").rename(here / "runs/lora/checkpoints/step-4")
    said = shardtune("train", "model=runs/lora", *MORE, "train.steps=3").stderr
    assert "resuming" in said and "runs/lora has changed since the run in runs/lora-new started" in said


def test_a_runs_own_recipe_serves_for_the_next(here):
    shardtune("train", "model=runs/lora", *MORE, "output=second")
    again = ["second/recipe.yaml", "model=second", "data.train=old.jsonl"]
    assert "is the run that this one starts from; choose a new folder" in shardtune("train", *again, status=2).stderr
    shardtune("train", *again, "output=third")
    assert losses(here / "third")[0] == pytest.approx(losses(here / "second")[2], rel=1e-6)
    assert yaml.safe_load((here / "third/recipe.yaml").read_text())["lora"]["init"] == "second/adapter"


def test_what_cannot_be_right_is_refused_with_the_fix(here):
    for words, fix in [
        (["model=runs/lora", "lora.rank=8"], "set lora.rank=4 to train that further"),
        (["model=runs/lora", "lora.rank=0"], "`shardtune export runs/lora FOLDER`"),
        (["lora.init=runs/full"], "write model=runs/full"),
        (["model=runs/full", "train.from_scratch=true"], "would discard what runs/full has learnt"),
        (["model=runs/lora", "lora.init=runs/full"], "lora.init names another"),
        (["model=runs/lroa"], "does not exist (did you mean runs/lora?)"),
        (["lora.init=runs/lroa"], "does not exist; did you mean runs/lora?"),
        (["model=runs/lora/checkpoints/step-3"], "step-3 does not exist"),
    ]:
        assert fix in shardtune("train", *MORE, *words, status=2, env={"HF_HUB_OFFLINE": 1}).stderr
    (here / "base").rename(here / "moved")
    edit_json(shutil.copytree(here / "moved", here / "other") / "config.json", rms_norm_eps=0.1)
    assert "is not the base" in refusal("lora.init=runs/lora", "model=other")
    assert sorted(path.name for path in (here / "runs").iterdir()) == ["full", "lora"]


def test_a_base_that_has_moved_can_be_named(here):
    edit_json(here / "runs/lora/adapter/adapter_config.json", base_model_name_or_path=str(here / "base"))
    (here / "base").rename(here / "moved")
    assert "say where it is with lora.init=runs/lora model=FOLDER" in refusal("model=runs/lora")
    shardtune("train", *MORE, "lora.init=runs/lora", "model=moved")
    assert losses(here / "runs/lora-new")[0] == pytest.approx(losses(here / "runs/lora")[4], rel=1e-6)


@pytest.mark.parametrize(
    ("objective", "labels"), [("classification", ["odd", "even", "none"]), ("regression", [100, 900, 400])]
)
@pytest.mark.parametrize("start", ["first", "first/checkpoints/step-2"])
def test_a_head_keeps_its_outputs(here, objective, labels, start):
    for name, count in {"old": 3, "new": 2, "held": 3}.items():
        write_lines(here / f"{name}.jsonl", [{"text": f"{name} {i}", "label": labels[i % count]} for i in range(6)])
    first = ["model=base", *MORE, "data.train=old.jsonl", f"objective.name={objective}", "lora.rank=2", "output=first"]
    shardtune("train", *first)
    shardtune("plan", f"model={start}", *MORE)
    shardtune("train", f"model={start}", *MORE, "output=second")
    metric = "loss" if objective == "classification" else "mse"
    ended, began = read_lines(here / "first/eval.jsonl")[-1], read_lines(here / "second/eval.jsonl")[0]
    assert began[metric] == pytest.approx(ended[metric], rel=1e-5)


def test_a_run_of_release_0_1_keeps_its_system_text(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/runs-0.1", tmp_path / "fixture")
    write_lines(folder / "new.jsonl", sums(range(2)))
    shardtune("train", "model=runs/finished", "data.train=new.jsonl", "train.steps=1", cwd=folder)
    assert "Be brief." in shardtune("data", "runs/finished-new/recipe.yaml", cwd=folder).stdout
