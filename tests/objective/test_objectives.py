"""Each objective against TRL or PyTorch, and against itself when sharded, offloaded, resumed or healed."""

import json
import math
import random
import shutil
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import yaml
from harness import shardtune
from letters import make_letters_model, stopped_after, text_rows
from methods import train_on_losses
from peft import PeftModel
from reference import (
    Run,
    assert_equal_runs,
    edit_json,
    evaluate,
    load_model,
    loss_on,
    make_adapter,
    read_lines,
    read_tensors,
    train,
    write_lines,
)
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

STEPS, BATCH = 5, 4
RUN = [f"train.steps={STEPS}", f"train.batch={BATCH}", "checkpoint.every=1", "checkpoint.keep=9", "train.eval_every=0"]
CLASSES = ["bad", "so so", "très bien"]


def as_chats(row):
    return {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in row.items()}


def make_classifier(folder, base, **config):
    torch.manual_seed(2)
    shutil.copytree(base, folder)
    AutoModelForSequenceClassification.from_pretrained(base, **config).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objectives")
    base = make_letters_model(folder / "base")
    generator = random.Random(0)
    rows = {
        "answers": text_rows(12, "prompt", "answer"),
        "pairs": text_rows(12, "prompt", "chosen", "rejected"),
        "classes": [row | {"label": generator.choice(CLASSES)} for row in text_rows(12, "text")],
        "numbers": [row | {"label": round(generator.uniform(-2, 2), 2)} for row in text_rows(12, "text")],
    }
    # Not in sorted order: the head's own must hold.
    labels = dict(enumerate(reversed(CLASSES)))
    return SimpleNamespace(
        folder=folder,
        base=base,
        adapter=make_adapter(folder / "adapter", base),
        classifier=make_classifier(folder / "classifier", base, id2label=labels),
        regressor=make_classifier(folder / "regressor", base, num_labels=1),
        rows=rows,
        data={name: write_lines(folder / f"{name}.jsonl", lines) for name, lines in rows.items()},
    )


# The model, the data and the settings.
CASES = {
    "sample": ("base", "answers", ["objective.average=sample"]),
    "dpo": ("base", "pairs", []),
    "dpo-lora": ("base", "pairs", ["lora.init={adapter}", "objective.reference=base", "objective.beta=0.3"]),
    "dpo-lora-start": ("base", "pairs", ["lora.init={adapter}", "objective.nll_weight=2"]),
    "ipo": ("base", "pairs", ["objective.name=ipo", "objective.beta=0.5"]),
    "hinge": ("base", "pairs", ["objective.name=hinge", "objective.beta=0.5"]),
    "cpo": ("base", "pairs", ["objective.name=cpo", "objective.label_smoothing=0.1", "data.template=none"]),
    "simpo": ("base", "pairs", ["objective.name=simpo", "objective.beta=2", "objective.gamma=1", "data.template=none"]),
    "classes": ("classifier", "classes", ["objective.name=classification", "objective.label_smoothing=0.1"]),
    "squared": ("regressor", "numbers", ["objective.name=regression"]),
    "absolute": ("regressor", "numbers", ["objective.error=absolute"]),
}


def train_case(files, case, output, *more, **options):
    model, data, settings = CASES[case]
    settings = [setting.format(adapter=files.adapter) for setting in settings]
    data = files.data[data]
    return train(getattr(files, model), data, output, f"data.validation={data}", *RUN, *settings, *more, **options)


def start_of(files, case):
    return read_tensors(files.adapter if "lora" in case else getattr(files, CASES[case][0]))


@pytest.fixture(scope="module")
def alone(files):
    return cache(lambda case: train_case(files, case, files.folder / f"alone-{case}"))


train_in_pytorch = partial(train_on_losses, steps=STEPS, batch=BATCH)


def test_sample_averaged_cross_entropy_matches_pytorch(files, alone):
    shown = shardtune("data", f"model={files.base}", f"data.train={files.data['answers']}", "--json").stdout
    rows, model = [json.loads(line) for line in shown.splitlines()], load_model(files.base)
    want = train_in_pytorch(model, rows, lambda batch: sum(loss_on(model, [row]) for row in batch) / len(batch))
    assert_equal_runs(alone("sample"), want, start_of(files, "sample"))
    scores = read_lines(alone("sample").folder.parent / "eval.jsonl")[-1]
    assert scores["perplexity"] == pytest.approx(loss_on(model, rows).exp().item(), rel=1e-4)


TRL_SETTINGS = {
    "dpo": {},
    "dpo-lora": {"beta": 0.3},
    "dpo-lora-start": {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 2]},
    "ipo": {"loss_type": "ipo", "beta": 0.5},
    "hinge": {"loss_type": "hinge", "beta": 0.5},
    "cpo": {"label_smoothing": 0.1},
    "simpo": {"loss_type": "simpo", "beta": 2, "simpo_gamma": 1, "cpo_alpha": 0},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", TRL_SETTINGS)
def test_preferences_match_trl(files, alone, case, tmp_path):
    """TRL's trainers tokenise, collate and give each step's loss and the validation metrics."""
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    rows = files.rows["pairs"]
    model = load_model(files.base, files.adapter if "lora" in case else None).train()
    common = {"output_dir": tmp_path, "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings = common | {"report_to": [], "per_device_eval_batch_size": len(rows)} | TRL_SETTINGS[case]
    if case in ("cpo", "simpo"):
        make, arguments = CPOTrainer, {"args": CPOConfig(remove_unused_columns=False, **settings)}
    else:
        rows = [as_chats(row) for row in rows]
        # Left to itself, TRL compares with the adapter that it starts from.
        reference = None if case == "dpo-lora-start" else load_model(files.base)
        make, arguments = DPOTrainer, {"args": DPOConfig(**settings), "ref_model": reference}
    data, tokenizer = Dataset.from_list(rows), AutoTokenizer.from_pretrained(files.base)
    trainer = make(model=model, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **arguments)
    samples = list(trainer.train_dataset)
    want = train_in_pytorch(model, samples, lambda batch: trainer.compute_loss(model, trainer.data_collator(batch)))
    run = alone(case)
    assert_equal_runs(run, want, start_of(files, case))

    theirs = trainer.evaluate() | trainer.state.log_history[-1]
    for ours in (read_lines(run.folder.parent / "eval.jsonl")[-1], evaluate(run.folder.parent, files.data["pairs"])):
        assert ours["loss"] == pytest.approx(theirs["eval_loss"], rel=1e-4)
        assert ours["reward_accuracy"] == pytest.approx(theirs["eval_rewards/accuracies"], rel=1e-6)
        assert ours["reward_margin"] == pytest.approx(theirs["eval_rewards/margins"], rel=1e-4, abs=1e-5)


def outputs_of(model, tokenizer, rows):
    return model(**tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")).logits


@pytest.mark.parametrize("case", ["classes", "squared", "absolute"])
def test_heads_match_transformers(files, alone, case):
    base, rows = getattr(files, CASES[case][0]), files.rows[CASES[case][1]]
    model, tokenizer = AutoModelForSequenceClassification.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    ids = {name: index for index, name in model.config.id2label.items()}

    def labels_of(batch):
        return torch.tensor([ids.get(row["label"], row["label"]) for row in batch])

    def loss_of(batch):
        outputs = outputs_of(model, tokenizer, batch)
        if case == "classes":
            return functional.cross_entropy(outputs, labels_of(batch), label_smoothing=0.1)
        return (functional.mse_loss if case == "squared" else functional.l1_loss)(outputs[:, 0], labels_of(batch))

    run = alone(case)
    assert_equal_runs(run, train_in_pytorch(model, rows, loss_of), start_of(files, case))

    outputs, scores = outputs_of(model, tokenizer, rows), read_lines(run.folder.parent / "eval.jsonl")[-1]
    predictions = read_lines(run.folder.parent / f"predictions/step-{STEPS}.jsonl")
    assert [(one["prompt"], one["expected"]) for one in predictions] == [(row["text"], row["label"]) for row in rows]
    if case == "classes":
        assert scores["accuracy"] == (outputs.argmax(1) == labels_of(rows)).sum().item() / len(rows)
        assert [ids[one["answer"]] for one in predictions] == outputs.argmax(1).tolist()
        assert list(predictions[0]["probabilities"].values()) == pytest.approx(outputs[0].softmax(0).tolist(), abs=1e-4)
    else:
        assert scores["mse"] == pytest.approx(functional.mse_loss(outputs[:, 0], labels_of(rows)).item(), rel=1e-4)
        assert scores["mae"] == pytest.approx(functional.l1_loss(outputs[:, 0], labels_of(rows)).item(), rel=1e-4)


@pytest.mark.parametrize("case", [case for case in CASES if case != "absolute"])
def test_two_sharded_ranks_with_disk_offload_and_a_resume_equal_one_rank(files, alone, case, tmp_path):
    layout = ["parallel.offload=disk", "train.micro_batch_tokens=70"]
    first = train_case(files, case, tmp_path / "first", *layout, ranks=2)
    resumed = train_case(files, case, stopped_after(2, tmp_path / "first", tmp_path / "again"), *layout, ranks=2)
    assert "resuming from" in resumed.stderr
    assert_equal_runs(resumed, alone(case), start_of(files, case))
    assert all(torch.equal(weight, first.weights[name]) for name, weight in resumed.weights.items())
    got, want = (read_lines(run.folder.parent / "eval.jsonl") for run in (resumed, alone(case)))
    assert got == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in want]

    # The reference is carried where there is no base to ask, and so is computed only once.
    carries = case in ("dpo", "dpo-lora-start", "ipo", "hinge")
    assert ("reference's log-probabilities" in first.stderr) == carries
    assert "reference's log-probabilities" not in resumed.stderr
    assert any("carried" in name for name in read_tensors(tmp_path / "first/checkpoints/step-2")) == carries


def test_a_run_that_grows_gets_the_references_of_its_new_samples_from_the_start(files, tmp_path):
    arguments = [files.base, files.data["pairs"]]
    settings = ["train.batch=3", "optimizer.schedule=constant"]
    short = train(*arguments, tmp_path / "grown", *settings, "train.steps=1")
    grown = train(*arguments, tmp_path / "grown", *settings, "train.steps=6")
    assert "log-probabilities of 3 samples" in short.stderr
    assert "log-probabilities of 9 samples" in grown.stderr
    assert_equal_runs(grown, train(*arguments, tmp_path / "long", *settings, "train.steps=6"), read_tensors(files.base))
    assert short.metrics[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)
    assert yaml.safe_load((tmp_path / "long/recipe.yaml").read_text())["objective"]["name"] == "dpo"


def id_pairs(count):
    generator = random.Random(3)
    columns = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [{key: generator.choices(range(300), k=generator.randint(1, 12)) for key in columns} for _ in range(count)]


def test_healing_brings_the_reference(cluster, tmp_path):
    """The newcomer takes over a run alone, with weights that are no longer the reference's."""
    write_lines(cluster.data, id_pairs(24))
    cluster.set("checkpoint.every=0", "objective.nll_weight=1")
    layout = ["--nproc", 2, "parallel.sharding=optim_grads_params"]
    (a,) = cluster.start("a", *layout, faults={"a": ["hold:update:1", "kill:forward:4"]})
    b = cluster.replica("b", *layout, "parallel.offload=disk")
    cluster.let_in(b, a)
    assert "reference's log-probabilities" not in b.process.ends()
    assert [line["replicas"] for line in b.metrics()] == [2, 2, 1, 1, 1]
    want = train(cluster.model, cluster.data, tmp_path / "alone", *cluster.settings)
    got = Run(a.metrics()[:1] + b.metrics(), read_tensors(b.output / "model"))
    assert_equal_runs(got, want, read_tensors(cluster.model))


@pytest.mark.parametrize("objective", ["dpo", "classification"])
def test_diloco_with_a_newcomer(cluster, objective):
    pairs = id_pairs(24)
    labelled = [{"input_ids": row["chosen_ids"], "label": row["chosen_ids"][-1] % 2} for row in pairs]
    write_lines(cluster.data, pairs if objective == "dpo" else labelled)
    cluster.set(f"objective.name={objective}", "train.steps=8", "optimizer.sync=diloco", "optimizer.sync_every=2")
    (a,) = cluster.start("a", faults={"a": ["hold:update:2"]})
    b = cluster.replica("b")
    cluster.let_in(b, a)
    cluster.assert_agree(a, b)
    losses = [line["loss"] for line in a.metrics()]
    assert [line["replicas"] for line in a.metrics()] == [1, 1] + [2] * 6
    assert sum(losses[4:]) < sum(losses[:4])


@pytest.mark.parametrize("settings", [[], ["lora.rank=4"]])
def test_a_new_head_loads_in_transformers_with_the_users_class_names(files, settings, tmp_path):
    rows, data = files.rows["classes"], tmp_path / "reviews.csv"
    data.write_text("Review,Stars\n" + "".join(f"{row['text']}, {row['label']}\n" for row in rows))
    head = ["objective.name=classification", "data.label=Stars", "train.steps=30", "optimizer.lr=1e-2"]
    run = train(files.base, data, tmp_path / "run", *head, *settings, f"data.validation={data}", "eval.best=accuracy")
    assert '3 classes: "bad"' in run.stderr
    shardtune("export", tmp_path / "run/checkpoints/best", tmp_path / "best")
    best = AutoModelForSequenceClassification.from_pretrained(tmp_path / "best")
    assert best.config.id2label == dict(enumerate(CLASSES))
    assert evaluate(tmp_path / "best", data, "data.label=Stars")["accuracy"] == 1

    model = AutoModelForSequenceClassification.from_pretrained(files.base if settings else run.folder, num_labels=3)
    model = PeftModel.from_pretrained(model, run.folder) if settings else model
    outputs = outputs_of(model, AutoTokenizer.from_pretrained(run.folder), rows)
    want = functional.cross_entropy(outputs, torch.tensor([CLASSES.index(row["label"]) for row in rows])).item()
    assert evaluate(run.folder, data, "data.label=Stars")["loss"] == pytest.approx(want, rel=1e-3)
    assert shardtune("generate", run.folder, "--prompt", rows[0]["text"]).stdout == rows[0]["label"] + "\n"
    assert "cannot chat" in shardtune("chat", run.folder, stdin="", status=2).stderr


def test_a_head_is_not_kept_for_classes_that_would_take_each_others_outputs(files, tmp_path):
    rows = [row | {"label": row["label"].replace("so so", "worse")} for row in files.rows["classes"]]
    run = train(files.classifier, write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "run", "train.steps=1")
    assert "and the data has bad, très bien, worse, so a new one is trained" in run.stderr


def test_dora_on_a_quantised_base_starts_at_its_reference(files, tmp_path):
    settings = ["lora.rank=2", "lora.dora=true", "lora.quantize=nf4", "train.steps=1"]
    assert train(files.base, files.data["pairs"], tmp_path, *settings).metrics[0]["loss"] == pytest.approx(math.log(2))


def test_a_run_does_not_resume_once_its_first_adapter_has_another_scale(files, tmp_path):
    start = shutil.copytree(files.adapter, tmp_path / "start")
    train(files.base, files.data["answers"], tmp_path / "run", f"lora.init={start}", "train.steps=1")
    edit_json(start / "adapter_config.json", use_rslora=True)
    again = train(files.base, files.data["answers"], tmp_path / "run", f"lora.init={start}", "train.steps=2", status=2)
    assert "has lora.rslora false, not true" in again.stderr


def test_eval_needs_the_reference_of_a_bare_model(files, alone):
    model, data = alone("dpo").folder, files.data["pairs"]
    assert "--reference" in shardtune("eval", model, f"data.validation={data}", status=2).stderr
    assert evaluate(model, data, "--reference", files.base) == evaluate(model.parent, data)
    assert read_lines(model.parent / "eval.jsonl")[0]["reward_accuracy"] == 0


def test_the_plan_has_room_for_both_sequences_of_a_pair(files, tmp_path):
    def activations(*settings):
        fixed = ["train.batch=1", "train.micro_batch_tokens=1", "train.recompute=false", "data.max_length=500"]
        fixed += ["parallel.offload=cpu"]  # Or some would lie in the gradients' memory, and not be counted.
        planned = shardtune("plan", f"model={files.base}", *fixed, *settings, "--json").stdout
        return json.loads(planned)["host_bytes"]["activations"]

    data = write_lines(tmp_path / "a.jsonl", [{"prompt": "p", "chosen": "a" * 400, "rejected": "b" * 400}])
    one = activations(f"data.train={data}", "data.answer=chosen")
    assert activations(f"data.train={data}") == pytest.approx(2 * one, rel=0.05)
    assert activations("objective.name=dpo") == pytest.approx(2 * activations(), rel=0.05)


def test_the_plan_counts_a_head_for_labels_and_none_for_text(files, alone):
    def trained(*settings):
        planned = shardtune("plan", f"model={files.base}", *settings, "--json").stdout
        return json.loads(planned)["trained_parameters"]

    classifier, regressor = (sum(map(torch.numel, alone(case).weights.values())) for case in ("classes", "squared"))
    assert trained("objective.name=classification", f"data.train={files.data['classes']}") == classifier
    assert trained("objective.name=regression") == regressor


@pytest.mark.parametrize(
    ("model", "data", "setting", "words"),
    [
        ("base", "answers", "objective.name=dpo", "no chosen answer column"),
        ("base", "pairs", "objective.name=cross_entropy", "data.answer=chosen"),
        ("base", "classes", "objective.name=regression", "line 1: the label"),
        ("base", "classes", "data.label=label", "objective.name=classification"),
        ("classifier", "answers", "objective.name=cross_entropy", "has a head for labels"),
    ],
)
def test_an_objective_that_does_not_fit_is_refused(files, model, data, setting, words, tmp_path):
    arguments = [f"model={getattr(files, model)}", f"data.train={files.data[data]}", f"output={tmp_path}/run", setting]
    assert words in shardtune("train", *arguments, status=2).stderr
    assert not (tmp_path / "run").exists()


def test_keys_of_another_objective_are_pointed_out(files):
    idle = ["objective.beta=1", "objective.label_smoothing=0.1", "eval.judge_model=x", "eval.batch=2"]
    said = shardtune("plan", f"model={files.base}", f"data.train={files.data['answers']}", *idle).stderr
    assert all(setting.split("=")[0] + " has no effect" in said for setting in idle)
