"""KTO and ORPO against TRL's trainers, and against themselves when sharded, offloaded, resumed or healed."""

import random
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from letters import make_letters_model, stopped_after, text_rows
from methods import train_on_losses
from reference import (
    Run,
    assert_equal_runs,
    evaluate,
    load_model,
    make_adapter,
    read_lines,
    read_tensors,
    train,
    write_lines,
)
from replicas import Job
from transformers import AutoTokenizer

STEPS, BATCH = 5, 4
RUN = [f"train.steps={STEPS}", f"train.batch={BATCH}", "train.eval_every=0"]

# The recipe's keys, and the same for TRL.
CASES = {
    "kto": (["objective.name=kto"], {}),
    "kto-lora": (
        ["objective.name=kto", "objective.reference=base", "objective.beta=0.3", "objective.undesirable_weight=1.5"],
        {"beta": 0.3, "undesirable_weight": 1.5},
    ),
    "kto-lora-start": (["objective.name=kto", "objective.desirable_weight=2"], {"desirable_weight": 2}),
    "orpo": (["objective.name=orpo", "data.template=none"], {}),
    "orpo-lora": (["objective.name=orpo", "objective.beta=2", "data.template=none"], {"beta": 2}),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kto-and-orpo")
    base = make_letters_model(folder / "base")
    # Most answers are desirable, so all become likelier and KTO's baseline leaves its floor.
    unpaired = [row | {"label": index % 3 != 1} for index, row in enumerate(text_rows(12, "prompt", "completion"))]
    rows = {"kto": unpaired, "orpo": text_rows(12, "prompt", "chosen", "rejected")}
    data = {name: write_lines(folder / f"{name}.jsonl", lines) for name, lines in rows.items()}
    return SimpleNamespace(folder=folder, base=base, adapter=make_adapter(folder / "start", base), rows=rows, data=data)


def data_of(files, case):
    return files.data[case.split("-")[0]]


def adapter_of(files, case):
    return files.adapter if "lora" in case else None


def start_of(files, case):
    return read_tensors(adapter_of(files, case) or files.base)


def settings_of(files, case):
    return [*RUN, *CASES[case][0], f"lora.init={adapter_of(files, case) or 'none'}"]


def train_case(files, case, output, *more, **options):
    data = data_of(files, case)
    return train(files.base, data, output, f"data.validation={data}", *settings_of(files, case), *more, **options)


@pytest.fixture(scope="module")
def alone(files):
    return cache(lambda case: train_case(files, case, files.folder / f"alone-{case}"))


def make_trainer(files, case, rows, folder, **settings):
    """TRL's own, which tokenises, pairs and collates. It shuffles KTO's training set, but not its validation set."""
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    settings |= {"output_dir": folder, "use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    settings |= {"per_device_train_batch_size": BATCH, "per_device_eval_batch_size": len(rows)} | CASES[case][1]
    if case.startswith("orpo"):
        make, arguments = ORPOTrainer, {"args": ORPOConfig(remove_unused_columns=False, **settings)}
    else:
        roles = {"prompt": "user", "completion": "assistant"}
        rows = [row | {key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]
        # Left to itself, TRL compares with the adapter that it starts from.
        reference = None if case == "kto-lora-start" else load_model(files.base)
        make, arguments = KTOTrainer, {"args": KTOConfig(**settings), "ref_model": reference}
    model = load_model(files.base, adapter_of(files, case)).train()
    data, tokenizer = Dataset.from_list(rows), AutoTokenizer.from_pretrained(files.base)
    return make(model=model, train_dataset=data, eval_dataset=data, processing_class=tokenizer, **arguments)


def train_in_trl(trainer):
    def loss_of(batch):
        return trainer.compute_loss(trainer.model, trainer.data_collator(batch))

    return train_on_losses(trainer.model, list(trainer.eval_dataset), loss_of, STEPS, BATCH)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["kto", "kto-lora", "kto-lora-start"])
def test_kto_matches_trl(files, alone, case, tmp_path):
    trainer, run = make_trainer(files, case, files.rows["kto"], tmp_path), alone(case)
    assert_equal_runs(run, train_in_trl(trainer), start_of(files, case))
    baselines = trainer._metrics["train"]["kl"]
    assert [line["kl"] for line in run.metrics] == pytest.approx(baselines, rel=1e-3, abs=1e-4)
    assert max(baselines) > 0.05

    # With no mismatched answers, TRL's baseline is 0 as well.
    trainer.calculate_KL = False
    theirs = trainer.evaluate() | trainer.state.log_history[-1]
    for ours in (read_lines(run.folder.parent / "eval.jsonl")[-1], evaluate(run.folder.parent, files.data["kto"])):
        assert ours["loss"] == pytest.approx(theirs["eval_loss"], rel=1e-4)
        assert ours["reward_margin"] == pytest.approx(theirs["eval_rewards/margins"], rel=1e-3, abs=1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("limit", [None, 200])
def test_kto_with_a_mismatched_sample_that_is_longer_than_any_other(files, tmp_path, limit):
    texts = [("ab", "ab cd " * 30), ("dc ba " * 30, "cd"), ("ca", "ac bd " * 30), ("da cb " * 30, "ba")]
    rows = [{"prompt": prompt, "completion": answer, "label": answer != "ba"} for prompt, answer in texts]
    settings = [*settings_of(files, "kto"), "train.micro_batch_tokens=1", f"data.max_length={limit or 'auto'}"]
    # At the usual beta such answers saturate the sigmoid, whose slope TRL then has to only a few digits.
    run = train(
        files.base, write_lines(tmp_path / "rows.jsonl", rows), tmp_path / "run", *settings, "objective.beta=0.01"
    )
    trainer = make_trainer(files, "kto", rows, tmp_path, max_length=limit, beta=0.01)
    assert_equal_runs(run, train_in_trl(trainer), start_of(files, "kto"))
    assert max(line["kl"] for line in run.metrics) > 0.05


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["orpo", "orpo-lora"])
def test_orpo_matches_trl(files, alone, case, tmp_path):
    trainer, run = make_trainer(files, case, files.rows["orpo"], tmp_path), alone(case)
    assert_equal_runs(run, train_in_trl(trainer), start_of(files, case))
    theirs = trainer.evaluate() | trainer.state.log_history[-1]
    for ours in (read_lines(run.folder.parent / "eval.jsonl")[-1], evaluate(run.folder.parent, files.data["orpo"])):
        assert ours["loss"] == pytest.approx(theirs["eval_loss"], rel=1e-4)
        assert ours["reward_accuracy"] == pytest.approx(theirs["eval_rewards/accuracies"], rel=1e-6)
        assert ours["reward_margin"] == pytest.approx(theirs["eval_rewards/margins"], rel=1e-4, abs=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_orpo_has_room_to_score_prompts_that_are_far_longer_than_their_answers(files, tmp_path):
    generator = random.Random(0)
    rows = [
        {"prompt": "".join(generator.choices("abc ", k=400)) + ".", "chosen": "a", "rejected": "b"}
        for _ in range(BATCH)
    ]
    data = write_lines(tmp_path / "rows.jsonl", rows)
    run = train(files.base, data, tmp_path / "run", f"data.validation={data}", *settings_of(files, "orpo"))
    assert_equal_runs(run, train_in_trl(make_trainer(files, "orpo", rows, tmp_path)), start_of(files, "orpo"))


@pytest.mark.parametrize("case", CASES)
def test_two_sharded_ranks_with_disk_offload_and_a_resume_equal_one_rank(files, alone, case, tmp_path):
    layout = ["parallel.offload=disk", "train.micro_batch_tokens=70", "checkpoint.every=2", "checkpoint.keep=9"]
    first = train_case(files, case, tmp_path / "first", *layout, ranks=2)
    resumed = train_case(files, case, stopped_after(2, tmp_path / "first", tmp_path / "again"), *layout, ranks=2)
    assert "resuming from" in resumed.stderr
    assert_equal_runs(resumed, alone(case), start_of(files, case))
    assert all(torch.equal(weight, first.weights[name]) for name, weight in resumed.weights.items())
    got, want = (read_lines(run.folder.parent / "eval.jsonl") for run in (resumed, alone(case)))
    assert got == [pytest.approx(line, rel=1e-4, abs=1e-5) for line in want]


@pytest.mark.parametrize("case", ["kto", "kto-lora", "orpo"])
def test_a_newcomer_heals_and_outlives_the_first_replica(files, alone, case, tmp_path):
    """While there are two, each has half of a step, and must still use the whole step's baseline or count of tokens."""
    with Job(files.base, tmp_path) as job:
        write_lines(job.data, read_lines(data_of(files, case)))
        job.set(*settings_of(files, case), "checkpoint.every=0")
        (a,) = job.start("a", faults={"a": ["hold:update:1", "kill:reduce:5"]})
        b = job.replica("b", "parallel.offload=disk")
        job.let_in(b, a)
        b.process.ends()
    assert [line["replicas"] for line in b.metrics()] == [2, 2, 2, 1]
    want = alone(case)
    got = Run(a.metrics()[:1] + b.metrics(), read_tensors(b.output / want.folder.name))
    assert_equal_runs(got, want, start_of(files, case))
    assert [line.get("kl") for line in got.metrics] == [
        pytest.approx(line.get("kl"), abs=1e-3) for line in want.metrics
    ]


@pytest.mark.parametrize("case", ["kto", "orpo-lora"])
def test_on_the_stand_in_gpu(files, alone, case, tmp_path):
    run = train_case(files, case, tmp_path, "device=cuda", program="shardtune_on_stand_in", ranks=2)
    assert_equal_runs(run, alone(case), start_of(files, case))
