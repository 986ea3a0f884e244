"""How a teacher is named, checked, pinned, planned and scored against."""

import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from footprint import measured
from harness import shardtune
from letters import make_letters_model, stopped_after
from mock_hub import MockHub
from reference import (
    assert_equal_runs,
    edit_json,
    evaluate,
    load_model,
    loss_on,
    make_adapter,
    make_model,
    random_rows,
    read_lines,
    read_tensors,
    train,
    write_lines,
)
from releases import make_release
from shapes import shaped_like

ROWS = random_rows(8, vocabulary=100, longest=30)
RUN = ["objective.name=distill", "train.steps=2", "train.batch=4", "checkpoint.every=1"]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teachers")
    student, teacher = make_letters_model(folder / "student"), make_letters_model(folder / "teacher", hidden_size=48)
    data = write_lines(folder / "rows.jsonl", ROWS)

    def distil(named, output, *settings, **options):
        return train(student, data, output, *RUN, f"objective.teacher={named}", *settings, **options)

    def refusal(named, output, *settings, **options):
        words = [f"model={student}", f"data.train={data}", f"output={output}", *RUN, f"objective.teacher={named}"]
        return shardtune(
            "train", *words, "optimizer.lr=1e-3", "data.shuffle=false", *settings, status=2, **options
        ).stderr

    return SimpleNamespace(student=student, teacher=teacher, data=data, distil=distil, refusal=refusal)


def assert_same_bits(run, other):
    assert all(torch.equal(weight, other.weights[name]) for name, weight in run.weights.items())


def test_an_adapter_its_run_and_its_checkpoint_teach_as_the_merged_model_does(files, tmp_path):
    start = make_adapter(tmp_path / "start", files.teacher)
    adapter = train(files.teacher, files.data, tmp_path / "tuned", f"lora.init={start}", *RUN[1:]).folder
    load_model(files.teacher, adapter).merge_and_unload().save_pretrained(tmp_path / "merged")
    wanted = files.distil(tmp_path / "merged", tmp_path / "of-merged")
    checkpoint = tmp_path / "tuned/checkpoints/step-2"
    for index, named in enumerate([adapter, tmp_path / "tuned", checkpoint]):
        run = files.distil(named, tmp_path / f"of-{index}")
        assert_equal_runs(run, wanted, read_tensors(files.student))

    assert (
        "only a checkpoint"
        in shardtune(
            "eval", run.folder.parent, f"data.validation={files.data}", f"objective.teacher={checkpoint}", status=2
        ).stderr
    )
    # The run has its own copy, so the checkpoint's run may delete it.
    shutil.rmtree(checkpoint)
    edit_json(tmp_path / "of-2/run.json", finished=False)
    shutil.rmtree(tmp_path / "of-2/checkpoints/step-2")
    assert_same_bits(files.distil(checkpoint, tmp_path / "of-2"), run)
    assert "base" in files.refusal(files.student, tmp_path / "other", f"objective.teacher_adapter={adapter}")


@pytest.mark.parametrize(("kind", "ranks", "offload"), [("fp8 in small blocks", 2, "none"), ("mxfp4", 1, "disk")])
def test_a_quantised_release_teaches_as_its_decoded_weights_do(kind, ranks, offload, files, tmp_path):
    coded, plain = make_release(tmp_path, kind)
    student = make_model(tmp_path / "student")
    wanted = train(student, files.data, tmp_path / "a", *RUN, f"objective.teacher={plain}")
    settings = [*RUN, f"objective.teacher={coded}", f"parallel.offload={offload}"]
    assert_equal_runs(train(student, files.data, tmp_path / "b", *settings, ranks=ranks), wanted, read_tensors(student))


def test_the_teacher_is_in_no_checkpoint_and_may_move_but_not_change(files, tmp_path):
    teacher = shutil.copytree(files.teacher, tmp_path / "teacher")
    first = files.distil(teacher, tmp_path / "first")
    plain = train(files.student, files.data, tmp_path / "plain", *RUN[1:])
    assert first.weights.keys() == plain.weights.keys()
    sizes = [
        sum(file.stat().st_size for file in (tmp_path / run / "checkpoints/step-2").glob("*.safetensors"))
        for run in ("first", "plain")
    ]
    assert sizes[0] == sizes[1] > 0

    moved = teacher.rename(tmp_path / "moved")
    assert_same_bits(files.distil(moved, stopped_after(1, tmp_path / "first", tmp_path / "again")), first)
    make_letters_model(teacher, hidden_size=48, initializer_range=0.1)
    output = stopped_after(1, tmp_path / "first", tmp_path / "changed")
    assert "learnt from another teacher" in files.refusal(teacher, output)
    assert "has objective.teacher " in files.refusal(files.student, output)


def test_a_teacher_on_the_hub_is_checked_before_its_weights_are_fetched_and_then_pinned(files, tmp_path):
    other = make_letters_model(tmp_path / "other", hidden_size=48, initializer_range=0.1)
    foreign = shutil.copytree(other, tmp_path / "foreign")
    (foreign / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace('"é"', '"ü"'))
    with MockHub(tmp_path / "home") as hub:
        options = {"env": hub.environment()}
        hub.publish("acme/foreign", foreign)
        refusal = files.refusal("acme/foreign", tmp_path / "refused", **options)
        assert 'is "ü" there, and "é" in the student\'s' in refusal
        commit = hub.publish("acme/teacher", files.teacher)
        assert "it would fit with" in files.refusal(
            "acme/teacher", tmp_path / "refused", "parallel.memory_limit=20MiB", **options
        )
        assert not any("safetensors" in name for name in hub.files_requested())

        first = files.distil("acme/teacher", tmp_path / "first", **options)
        assert commit in (tmp_path / "first/recipe.yaml").read_text()
        later = hub.publish("acme/teacher", other)
        output = stopped_after(1, tmp_path / "first", tmp_path / "again")
        assert "objective.teacher_revision" in files.refusal(
            "acme/teacher", output, f"objective.teacher_revision={later}", **options
        )
        assert_same_bits(files.distil("acme/teacher", output, **options), first)


def test_a_teacher_that_cannot_teach_is_refused(files, tmp_path):
    output = tmp_path / "run"
    assert "objective.teacher: " in files.refusal(tmp_path / "absent", output)
    assert "no telling whether the rest is padding" in files.refusal(make_model(tmp_path / "bare"), output)
    assert "no token there" in files.refusal(files.teacher, output, "data.added_tokens=[<new>]")
    classifier = shutil.copytree(files.teacher, tmp_path / "classifier")
    edit_json(classifier / "config.json", architectures=["LlamaForSequenceClassification"])
    assert "name a language model" in files.refusal(classifier, output)
    assert not output.exists()


def test_a_row_of_padding_that_the_student_samples_and_the_teacher_lacks_changes_no_layouts_result(files, tmp_path):
    student = shutil.copytree(files.student, tmp_path / "student")
    make_model(student, vocab_size=300, eos_token_id=2)
    data = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "ab" * count} for count in range(1, 9)])
    settings = [*RUN, f"objective.teacher={files.teacher}", "objective.max_tokens=6", "objective.teacher_weight=0.9"]
    one, two = (train(student, data, tmp_path / str(ranks), *settings, ranks=ranks) for ranks in (1, 2))
    assert_equal_runs(two, one, read_tensors(student))


def test_validation_and_eval_give_the_trained_loss_and_the_students_own_perplexity(files, tmp_path):
    teacher = shutil.copytree(files.teacher, tmp_path / "teacher")
    settings = [f"data.validation={files.data}", "train.batch=8", "train.save_dtype=bf16"]
    run = files.distil(teacher, tmp_path / "run", *settings)
    before, *_, after = read_lines(tmp_path / "run/eval.jsonl")
    assert before["loss"] == pytest.approx(run.metrics[0]["loss"], rel=1e-5)
    assert before["perplexity"] == pytest.approx(math.exp(loss_on(load_model(files.student), ROWS).item()), rel=1e-4)
    scored = evaluate(tmp_path / "run", files.data, "train.precision=fp32")
    assert (scored["loss"], scored["perplexity"]) == pytest.approx((after["loss"], after["perplexity"]), rel=1e-5)

    against_itself = [f"objective.teacher={tmp_path / 'run'}", "objective.teacher_weight=1", "train.precision=fp32"]
    assert evaluate(tmp_path / "run", files.data, *against_itself)["loss"] == pytest.approx(0, abs=1e-6)

    shutil.rmtree(teacher)
    assert "objective.name=cross_entropy" in shardtune("eval", tmp_path / "run", status=2).stderr
    alone = evaluate(tmp_path / "run", files.data, "objective.name=cross_entropy", "train.precision=fp32")
    assert math.exp(alone["loss"]) == pytest.approx(after["perplexity"], rel=1e-5)
    shardtune("generate", tmp_path / "run", "--prompt", "a", "--max-tokens", 2)


def planned(*words, **options):
    return json.loads(shardtune("plan", *words, "--json", **options).stdout)


def test_the_plan_shards_and_offloads_the_teacher_like_a_frozen_base():
    student, teacher = shaped_like("Llama-3.2-1B"), shaped_like("Llama-3.1-70B")
    common = ["train.precision=bf16", "parallel.sharding=optim_grads_params", "parallel.memory_limit=1000GiB"]
    common += ["data.max_length=512", "train.recompute=false", "train.micro_batch_tokens=512", "--nproc", 4]
    distils = [f"model={student}", *common, "objective.name=distill", f"objective.teacher={teacher}"]
    without, both = planned(f"model={student}", *common), planned(*distils)
    assert both["host_bytes"]["weights"] - without["host_bytes"]["weights"] == pytest.approx(70.55e9 * 2 / 4, rel=1e-3)
    for key in ("gradients", "optimizer"):
        assert both["host_bytes"][key] == without["host_bytes"][key]
    assert (both["trained_parameters"], both["disk_bytes"]) == (without["trained_parameters"], without["disk_bytes"])
    assert both["step_traffic_bytes"]["network"] > without["step_traffic_bytes"]["network"] + 70e9 * 2 * 3 / 4
    assert planned(*distils, "parallel.offload=disk")["host_bytes"]["weights"] == 0


def test_a_run_takes_the_planned_memory_which_has_no_room_for_the_logits(tmp_path):
    vocabulary, tokens = 60_000, 1500
    student = make_model(tmp_path / "student", vocab_size=vocabulary, hidden_size=24)
    teacher = make_model(tmp_path / "teacher", vocab_size=vocabulary, hidden_size=96)
    data = write_lines(tmp_path / "rows.jsonl", [{"input_ids": list(range(tokens))}])

    def peaks(output, *settings):
        words = [f"model={student}", f"data.train={data}", f"output={tmp_path / output}", "train.steps=1"]
        words += ["train.precision=fp32", "train.recompute=true", *settings]
        return planned(*words, env={"OMP_NUM_THREADS": "2"})["peak_host_bytes"], measured("train", *words)[1] * 2**20

    planned_alone, taken_alone = peaks("alone")
    plan, taken = peaks("taught", "objective.name=distill", f"objective.teacher={teacher}", "objective.beta=0.5")
    assert taken - taken_alone == pytest.approx(plan - planned_alone, rel=0.1)
    assert taken <= plan < 4 * tokens * vocabulary
