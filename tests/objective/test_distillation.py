"""Distillation against TRL, and against itself when sharded, offloaded, resumed, healed or on the stand-in GPU."""

from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from families import load_eager, make_family
from letters import stopped_after
from methods import moved_adapter, train_on_losses, train_sharded_and_resume
from peft import PeftModel
from reference import Run, assert_equal_runs, make_adapter, make_model, random_rows, read_tensors, train, write_lines
from replicas import Job
from rollouts import MAX_TOKENS, STOP_TOKENS, make_policy, prompt_rows

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS, BATCH = 4, 4
ON_GPU = {"program": "shardtune_on_stand_in"}
# The student's head then has two blocks, and the last tile of each is short.
MANY_IDS = 29_300


@dataclass
class Case:
    student: str
    teacher: str
    beta: float
    temperature: float = 1
    teacher_weight: float = 1
    adapter: str | None = None
    data: str = "answers"


CASES = {
    "forward": Case("llama", "qwen3_moe", beta=0),
    "mixture": Case("gemma2", "granite", beta=0.5, temperature=2),
    "reverse": Case("granite", "gemma2", beta=1, temperature=0.7, adapter="lora"),
    "labels": Case("gemma2", "llama", beta=0, teacher_weight=0.5),
    "padded": Case("longer", "long", beta=0.2, temperature=1.5, teacher_weight=0.6, data="many_ids"),
    "rows": Case("long", "longer", beta=1, teacher_weight=0.8, adapter="rows", data="many_ids"),
    "own": Case("policy", "wide_policy", beta=1, temperature=0.8, data="prompts"),
}
ROWS = {
    "answers": random_rows(STEPS * BATCH, longest=50),
    "many_ids": random_rows(STEPS * BATCH, vocabulary=MANY_IDS, longest=12),
    "prompts": prompt_rows(STEPS * BATCH),
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distillation")

    @cache
    def model(name):
        if name.endswith("policy"):
            return make_policy(folder / name, **({"hidden_size": 48} if name == "wide_policy" else {}))
        if not name.startswith("long"):
            return make_family(folder / name, name, **({"hidden_size": 48} if name == "granite" else {}))
        transformers.AutoTokenizer.from_pretrained(model("policy")).save_pretrained(folder / "tokenizer")
        longer = {"vocab_size": MANY_IDS + 90, "tie_word_embeddings": True, "hidden_size": 48}
        sizes = longer if name == "longer" else {"vocab_size": MANY_IDS}
        return make_model(folder / name, tokenizer=folder / "tokenizer", **sizes)

    @cache
    def adapter(name):
        case = CASES[name]
        rows = {"trainable_token_indices": {"lm_head": [7, ROWS["many_ids"][0]["labels"][-1]]}}
        settings = rows if case.adapter == "rows" else {}
        return case.adapter and moved_adapter(folder / f"{name}-adapter", load_eager(model(case.student)), **settings)

    data = {name: write_lines(folder / f"{name}.jsonl", rows) for name, rows in ROWS.items()}
    return SimpleNamespace(folder=folder, model=model, adapter=adapter, data=data)


def inputs_of(files, name):
    return files.model(CASES[name].student), files.data[CASES[name].data]


def settings_of(files, name):
    case = CASES[name]
    settings = ["objective.name=distill", f"objective.teacher={files.model(case.teacher)}"]
    settings += [f"objective.{key}={getattr(case, key)}" for key in ("beta", "temperature", "teacher_weight")]
    settings += [f"objective.max_tokens={MAX_TOKENS}"] if case.data == "prompts" else []
    settings += [f"lora.init={files.adapter(name)}"] if case.adapter else []
    return [*settings, f"train.steps={STEPS}", f"train.batch={BATCH}"]


def start_of(files, name):
    return read_tensors(files.adapter(name) or files.model(CASES[name].student))


@pytest.fixture(scope="module")
def alone(files):
    return cache(lambda name: train(*inputs_of(files, name), files.folder / f"alone-{name}", *settings_of(files, name)))


def student_and_teacher(files, name):
    student = load_eager(files.model(CASES[name].student))
    if files.adapter(name):
        student = PeftModel.from_pretrained(student, files.adapter(name), is_trainable=True)
    return student, load_eager(files.model(CASES[name].teacher)).requires_grad_(False)


def padded(rows, key, padding):
    width = max(len(row[key]) for row in rows)
    return torch.tensor([row[key] + [padding] * (width - len(row[key])) for row in rows])


def loss_of_trl(files, name, student, teacher, folder):
    """That of its DistillationTrainer, which takes all but a row's first token as a completion with gaps."""
    from datasets import Dataset
    from trl import DistillationConfig, DistillationTrainer

    case = CASES[name]
    config = DistillationConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        beta=case.beta,
        temperature=case.temperature,
    )
    trainer = DistillationTrainer(
        model=student,
        teacher_model=teacher,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": "unused"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(files.model("policy")),
    )

    def loss_of(rows):
        ids, labels = padded(rows, "input_ids", 0), padded(rows, "labels", -100)
        inputs = {"prompt_ids": ids[:, :1], "prompt_mask": torch.ones_like(ids[:, :1]), "completion_ids": ids[:, 1:]}
        inputs |= {"completion_mask": torch.ones_like(ids[:, 1:]), "tool_mask": (labels[:, 1:] != -100).long()}
        return trainer.compute_loss(student, inputs)

    return loss_of


@pytest.mark.parametrize("name", ["forward", "mixture", "reverse"])
def test_trls_distillation_trainer_takes_the_same_steps(files, alone, name, tmp_path):
    student, teacher = student_and_teacher(files, name)
    loss_of = loss_of_trl(files, name, student, teacher, tmp_path)
    theirs = train_on_losses(student, ROWS["answers"], loss_of, STEPS, BATCH)
    assert_equal_runs(alone(name), theirs, start_of(files, name))


@pytest.mark.parametrize("name", ["labels", "padded", "rows"])
def test_cross_entropy_is_mixed_with_trls_divergence_over_the_shared_ids(files, alone, name):
    from trl.experimental.gkd import GKDTrainer

    case = CASES[name]
    student, teacher = student_and_teacher(files, name)

    def loss_of(rows):
        ids, labels = padded(rows, "input_ids", 0), padded(rows, "labels", -100)[:, 1:]
        logits, wanted = (
            model(input_ids=ids).logits[:, :-1][labels != -100][:, :MANY_IDS] for model in (student, teacher)
        )
        divergence = GKDTrainer.generalized_jsd_loss(logits, wanted, beta=case.beta, temperature=case.temperature)
        entropy = torch.nn.functional.cross_entropy(logits, labels[labels != -100])
        return (1 - case.teacher_weight) * entropy + case.teacher_weight * divergence

    theirs = train_on_losses(student, ROWS[case.data], loss_of, STEPS, BATCH)
    theirs.weights = {key.replace("_delta.default", "_delta"): value for key, value in theirs.weights.items()}
    assert_equal_runs(alone(name), theirs, start_of(files, name))


def test_on_the_students_own_answers_trl_takes_the_same_steps(files, tmp_path):
    """With top_k 1, so that transformers writes the same completions."""
    run = train(*inputs_of(files, "own"), tmp_path / "run", *settings_of(files, "own"), "objective.top_k=1")
    student, teacher = student_and_teacher(files, "own")
    loss_of = loss_of_trl(files, "own", student, teacher, tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(files.model("policy"))

    def completed(row):
        chat = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        whole = student.generate(
            torch.tensor([prompt]), max_new_tokens=MAX_TOKENS, do_sample=False, eos_token_id=STOP_TOKENS
        )[0].tolist()
        return {"input_ids": whole, "labels": [-100] * len(prompt) + whole[len(prompt) :]}

    theirs = train_on_losses(student, ROWS["prompts"], lambda rows: loss_of([*map(completed, rows)]), STEPS, BATCH)
    assert_equal_runs(run, theirs, start_of(files, "own"))


@pytest.mark.parametrize("name", ["mixture", "rows", "own"])
def test_two_sharded_ranks_with_disk_offload_and_a_resume_equal_one_rank(files, alone, name, tmp_path):
    resumed = train_sharded_and_resume(*inputs_of(files, name), tmp_path, *settings_of(files, name))
    assert_equal_runs(resumed, alone(name), start_of(files, name))


def test_a_rank_with_no_sample_takes_part_in_both_models_gathers(files, tmp_path):
    settings = [*settings_of(files, "padded"), "train.batch=1", "train.steps=2"]
    one, two = (train(*inputs_of(files, "padded"), tmp_path / str(ranks), *settings, ranks=ranks) for ranks in (1, 2))
    assert_equal_runs(two, one, start_of(files, "padded"))


@pytest.mark.parametrize("name", ["labels", "own"])
def test_replicas_survive_a_death(files, alone, name, tmp_path):
    with Job(files.model(CASES[name].student), tmp_path) as job:
        write_lines(job.data, ROWS[CASES[name].data])
        job.set(*settings_of(files, name), "checkpoint.every=0")
        a, _ = job.start("ab", faults={"b": ["kill:forward:3"]})
        a.process.ends()
    assert [line["replicas"] for line in a.metrics()][::3] == [2, 1]
    assert_equal_runs(Run(a.metrics(), read_tensors(a.output / "model")), alone(name), start_of(files, name))


@pytest.mark.parametrize(("name", "offload"), [("mixture", "none"), ("rows", "cpu"), ("own", "none")])
def test_two_gpus_equal_one_cpu_across_a_resume(files, alone, name, offload, tmp_path):
    settings = [*settings_of(files, name), "device=cuda", f"parallel.offload={offload}", "checkpoint.every=2"]
    train(*inputs_of(files, name), tmp_path / "first", *settings, ranks=2, **ON_GPU)
    output = stopped_after(2, tmp_path / "first", tmp_path / "again")
    resumed = train(*inputs_of(files, name), output, *settings, ranks=2, **ON_GPU)
    assert "2 GPUs" in resumed.stderr
    assert_equal_runs(resumed, alone(name), start_of(files, name))


@pytest.mark.parametrize(("beta", "precision"), [(0, "bf16"), (0.5, "int8"), (1, "bf16")])
def test_narrower_matmuls_keep_the_bounds_that_they_have_under_cross_entropy(beta, precision, tmp_path):
    """On the model for which those are stated."""
    sizes = {"intermediate_size": 200, "num_attention_heads": 4, "vocab_size": 1500, "initializer_range": 0.08}
    student = make_model(tmp_path / "student", torch.bfloat16, hidden_size=128, **sizes)
    teacher = make_model(tmp_path / "teacher", torch.bfloat16, hidden_size=160, **sizes)
    start = make_adapter(tmp_path / "adapter", student) if beta > 0 else student
    data = write_lines(tmp_path / "rows.jsonl", random_rows(22, sizes["vocab_size"]))
    settings = ["objective.name=distill", f"objective.teacher={teacher}", f"objective.beta={beta}"]
    settings += ["train.steps=10", "train.batch=5", *([f"lora.init={start}"] if beta > 0 else [])]
    exact, narrow = (
        train(student, data, tmp_path / one, *settings, f"train.precision={one}") for one in ("fp32", precision)
    )
    assert_equal_runs(narrow, exact, read_tensors(start), metric_bound=2e-2, weight_bound=0.15)
    assert narrow.metrics[0]["loss"] != exact.metrics[0]["loss"]
