"""The help, the answers to slips, and the width of what is printed."""

import re
import shlex
import shutil

import pytest
from harness import shardtune
from reference import write_lines

OFFLINE = {"HF_HUB_OFFLINE": 1}


def too_wide(text):
    return [line for line in text.splitlines() if len(line) > 80]


def test_every_help_fits_80_columns():
    overview = shardtune("--help").stdout
    verbs = re.findall(r"^  ([a-z]+)  ", overview, re.M)
    assert overview.index("shardtune train model=") < overview.index("\nTrain:") and len(verbs) > 15
    texts = [shardtune(verb, "--help").stdout for verb in verbs]
    assert too_wide("".join([overview, *texts, shardtune("train", "--help-all").stdout])) == []
    assert shardtune("help").stdout == overview and shardtune("help", verbs[0]).stdout == texts[0]


@pytest.mark.parametrize("verb", ["train", "plan", "data"])
def test_the_help_leads_with_examples_and_the_common_keys(verb, tmp_path):
    text = shardtune(verb, "--help").stdout
    assert len(text.splitlines()) <= 50
    assert text.index("Examples:") < text.index("\n  data.train ") < text.index("Flags:") < text.index("--help-all")
    assert "--master-addr" not in text and "fault_tolerance" not in text
    assert "  fault_tolerance.lighthouse=" in shardtune(verb, "--help-all").stdout
    (tmp_path / "recipe.yaml").touch()
    examples = re.findall(rf"^  shardtune {verb} (.*)", text.replace("\\\n", ""), re.M)
    assert examples
    for example in examples:
        shardtune("validate", *shlex.split(example.partition(" --")[0]), cwd=tmp_path)


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("trian", "did you mean `shardtune train`?"),
        ("evaluate m", "did you mean `shardtune eval`?"),
        ("banana", "`shardtune --help` lists them"),
        ("model=m", "name a verb first, as in `shardtune train model=m`"),
        ("train --lr 1e-4", "write --lr 1e-4 as optimizer.lr=1e-4"),
        ("train --lr", "write --lr as optimizer.lr=VALUE"),
        ("train --optimizer.lr=1e-4", "write --optimizer.lr=1e-4 as optimizer.lr=1e-4"),
        ("train --learning-rate 1e-4 --epochs=3", "as optimizer.lr=1e-4, and --epochs=3 as train.epochs=3"),
        ("train --nproc 1 --output_dir 'my run'", "write --output_dir 'my run' as 'output=my run'"),
        ("train --bf16 model=m", "write --bf16 as train.precision=bf16"),
        ("train --gradient-checkpointing r.yaml", "write --gradient-checkpointing as train.recompute=true"),
        ("train --config r.yaml", "write --config r.yaml as r.yaml by itself"),
        ("train --nprocs 2", "write --nprocs as --nproc"),
        ("train nproc=2", "write --nproc 2"),
        ("train --teacher m", "as objective.teacher=m"),
        ("train --zebra m", "see `shardtune train --help`"),
        ("plan --lora-r 8", "as lora.rank=8"),
        ("data --model m --data a.csv", "as model=m, and --data a.csv as data.train=a.csv"),
        ("convert r.yaml --batch-size 4", "as train.batch=4"),
        ("validate r.yaml --seed 1", "as seed=1"),
        ("run lora_finetune_single_device --config c --lr 1", "as optimizer.lr=1"),
        ("eval m --dataset a.csv", "as data.validation=a.csv"),
        ("eval --model m", "write --model m as m by itself"),
        ("chat m --device cpu", "as device=cpu"),
        ("chat m --max-new-tokens 9", "write --max-new-tokens as --max-tokens"),
        ("chat m temperature=0.5", "write --temperature 0.5"),
        ("export m out --fromat gguf", "write --fromat as --format"),
    ],
)
def test_a_slip_is_answered_with_what_to_write(typed, advice, tmp_path):
    assert shardtune(*shlex.split(typed), status=2, cwd=tmp_path, env=OFFLINE).stderr.endswith(advice + "\n")


@pytest.fixture(scope="module")
def workspace(chat_model, tmp_path_factory):
    """With names as long as those of a first run."""
    folder = tmp_path_factory.mktemp("workspace")
    shutil.copytree(chat_model, folder / "SmolLM2-135M-Instruct")
    (folder / "data").mkdir()
    rows = [{"question": f"What is {i}+{i}?", "answer": str(2 * i) if i else ""} for i in range(12)]
    write_lines(folder / "data/support-tickets.jsonl", rows)
    return folder


def test_summaries_fit_80_columns_and_their_commands_can_be_copied(workspace):
    recipe = ["model=SmolLM2-135M-Instruct", "data.train=data/support-tickets.jsonl", "data.validation=0.2"]
    recipe += ["lora.rank=2", "lora.quantize=nf4", "train.steps=2"]
    run = "runs/SmolLM2-135M-Instruct-support-tickets"
    printed = {}
    for name, words in {
        "data": ["data", *recipe],
        "plan": ["plan", *recipe, "--nproc=2"],
        "no fit": ["plan", recipe[0], "parallel.memory_limit=1MiB"],
        "train": ["train", *recipe],
        "finished": ["train", *recipe],
        "longer": ["train", *recipe, "train.steps=3"],
        "further": ["train", f"model={run}", recipe[1], "train.steps=1", "output=runs/further"],
        "eval": ["eval", run, "eval.metrics=[exact_match,bleu]", "eval.max_tokens=2"],
        "export": ["export", run, "merged"],
        "ls": ["ls"],
        "convert": ["convert", "llama3_2/1B_lora_single_device"],
    }.items():
        finished = shardtune(*words, cwd=workspace)
        printed[name] = finished.stderr
        notes = [line for line in finished.stdout.splitlines() if name != "convert" or line.startswith("#")]
        assert too_wide(finished.stderr + "\n".join(notes)) == [], name
    command = shlex.split(printed["train"].partition("try it: ")[2].replace("\\\n", ""))
    assert command[1:4] == ["generate", f"{run}/adapter", "lora.quantize=nf4"]
    shardtune(*command[1:], "--max-tokens", 1, cwd=workspace)
