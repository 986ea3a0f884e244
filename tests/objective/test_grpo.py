"""GRPO against TRL's trainer, and against itself when sharded, offloaded, resumed or healed."""

import math
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from harness import shardtune
from letters import stopped_after
from reference import EXACT, Run, edit_json, load_model, make_adapter, read_lines, read_tensors, train, write_lines
from replicas import Job
from rollouts import (
    GENERATIONS,
    MAX_TOKENS,
    PROGRAM,
    SAMPLING,
    STOP_TOKENS,
    assert_equal_policies,
    make_policy,
    prompt_rows,
    recorded,
    reward_command,
    reward_of,
)

STEPS, BATCH = 6, 3
RUN = [*SAMPLING, f"train.steps={STEPS}", f"train.batch={BATCH}", "checkpoint.every=1", "checkpoint.keep=9"]
ROWS = prompt_rows(STEPS * BATCH)

# Our keys that TRL names otherwise.
TRL_NAMES = {
    "updates": "num_iterations",
    "ratio": "importance_sampling_level",
    "mask_truncated": "mask_truncated_completions",
}
CASES = {
    "dapo": {},
    "grpo": {"loss_type": "grpo", "scale_rewards": "batch", "temperature": 0.7, "mask_truncated": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.2, "temperature": 1.3},
    "updates": {"updates": 3, "epsilon": 0.05, "epsilon_high": 0.1, "mask_truncated": True},
    "sequence": {"updates": 2, "ratio": "sequence", "loss_type": "grpo", "epsilon": 0.03, "beta": 0.1},
    "lora": {"updates": 2, "beta": 0.3, "epsilon": 0.02},
}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    base = make_policy(folder / "base")
    return SimpleNamespace(
        folder=folder,
        base=base,
        adapter=make_adapter(folder / "adapter", base),
        data=write_lines(folder / "prompts.jsonl", ROWS),
        command=reward_command(folder),
    )


def settings_of(files, case):
    adapter = [f"lora.init={files.adapter}", "objective.reference=base"] if case == "lora" else []
    return [*RUN, *adapter, *(f"objective.{key}={str(value).lower()}" for key, value in CASES[case].items())]


def train_case(files, case, output, *more, **options):
    return train(files.base, files.data, output, *settings_of(files, case), files.command, *more, **options)


def start_of(files, case):
    return read_tensors(files.adapter if case == "lora" else files.base)


@pytest.fixture(scope="module")
def alone(files):
    @cache
    def run(case):
        record = files.folder / f"{case}.jsonl"
        return train_case(files, case, files.folder / f"alone-{case}", env={"RECORD": str(record)})

    return run


def trainer_that_replays(files, case, model, completions, folder):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(files.base)
    rows = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
    numbers = {row["prompt"]: row["number"] for row in ROWS}

    def replay(prompts, _trainer):
        return {
            "prompt_ids": [
                tokenizer.apply_chat_template(one, add_generation_prompt=True)["input_ids"] for one in prompts
            ],
            "completion_ids": [
                completions[numbers[one[0]["content"]]][i % GENERATIONS] for i, one in enumerate(prompts)
            ],
            "logprobs": None,
        }

    def reward(completion_ids, number, **_):
        return [reward_of({"number": own}, ids) for own, ids in zip(number, completion_ids, strict=True)]

    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        num_generations=GENERATIONS,
        max_completion_length=MAX_TOKENS,
        per_device_train_batch_size=BATCH * GENERATIONS,
        **{TRL_NAMES.get(key, key): value for key, value in CASES[case].items()},
    )
    trainer = GRPOTrainer(
        model, reward, config, Dataset.from_list(rows), processing_class=tokenizer, rollout_func=replay
    )
    trainer.eos_token_ids, trainer.current_gradient_accumulation_steps = STOP_TOKENS, 1
    # Left to itself, TRL compares with the adapter that it starts from.
    if case == "lora":
        model.delete_adapter("ref")
    return trainer, rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CASES)
def test_given_our_completions_trl_takes_the_same_steps(files, alone, case, tmp_path):
    run, updates = alone(case), CASES[case].get("updates", 1)
    model = load_model(files.base, files.adapter if case == "lora" else None).train()
    trainer, rows = trainer_that_replays(files, case, model, recorded(files.folder / f"{case}.jsonl"), tmp_path)
    trained = {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = torch.optim.AdamW(trained.values(), lr=1e-3, weight_decay=0)
    scheduler = transformers.get_scheduler("cosine", optimizer, 0, STEPS)
    logged, metrics = trainer._metrics["train"], []
    for step in range(STEPS):
        if step % updates == 0:
            prompts = rows[step // updates * BATCH :][:BATCH]
            batch = trainer._generate_and_score_completions([dict(row) for row in prompts for _ in range(GENERATIONS)])
        loss = trainer.compute_loss(model, batch)
        loss.backward()
        norm = math.sqrt(sum(p.grad.double().square().sum().item() for p in trained.values()))
        line = {"loss": loss.item(), "grad_norm": norm, "lr": scheduler.get_last_lr()[0]}
        line |= {key: logged[key][-1] for key in ("reward", "reward_std", "kl") if key in logged}
        line["completion_tokens"] = logged["completions/mean_length"][-1]
        if case == "dapo":
            line |= {"entropy": logged["entropy"][-1], "no_signal": logged["frac_reward_zero_std"][-1]}
        if case in ("updates", "lora"):
            line["clipped"] = logged["clip_ratio/region_mean"][-1]
        metrics.append(line)
        torch.nn.utils.clip_grad_norm_(trained.values(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert_equal_policies(run, Run(metrics, {name: p.detach() for name, p in trained.items()}), start_of(files, case))
    assert any(0 < line["cut_off"] < 1 for line in run.metrics)
    assert any(line["no_signal"] > 0 for line in run.metrics)
    assert updates == 1 or any(line["clipped"] > 0 for line in run.metrics)


@pytest.mark.parametrize("case", ["dapo", "updates", "sequence", "lora"])
def test_two_sharded_ranks_with_disk_offload_and_a_resume_equal_one_rank(files, alone, case, tmp_path):
    """With several updates, the resume falls inside a round."""
    layout = ["parallel.offload=disk", "train.micro_batch_tokens=70", "objective.sampling_batch=5"]
    layout.append(f"parallel.hold_weights={'true' if case in ('dapo', 'sequence') else 'false'}")
    first = train_case(files, case, tmp_path / "first", *layout, ranks=2)
    resumed = train_case(files, case, stopped_after(1, tmp_path / "first", tmp_path / "again"), *layout, ranks=2)
    assert "resuming from" in resumed.stderr
    assert_equal_policies(resumed, alone(case), start_of(files, case))
    assert all(torch.equal(weight, first.weights[name]) for name, weight in resumed.weights.items())


def job_of(files, case, folder):
    job = Job(files.base, folder)
    write_lines(job.data, ROWS)
    job.set(*settings_of(files, case), files.command, "checkpoint.every=0")
    return job


@pytest.mark.parametrize(("case", "fault"), [("dapo", "kill:forward:3"), ("sequence", "kill:vote:4")])
def test_replicas_share_the_sampling_and_survive_a_death(files, alone, case, fault, tmp_path):
    with job_of(files, case, tmp_path) as job:
        job.lighthouse = job.start_lighthouse("--start_replicas", 2)
        a, b = (job.replica(name, env={"RECORD": f"{tmp_path / name}.jsonl"}) for name in "ab")
        b.arm(fault)
        a.start()
        b.start()
        a.process.ends()
    assert_equal_policies(Run(a.metrics(), read_tensors(a.output / "model")), alone(case), start_of(files, case))
    assert [line["replicas"] for line in a.metrics()][::5] == [2, 1]
    # No prompt of the first round was sampled twice.
    assert sorted(number for name in "ab" for number in recorded(tmp_path / f"{name}.jsonl") if number < BATCH) == [
        0,
        1,
        2,
    ]


def test_a_newcomer_heals_into_the_middle_of_a_round_and_takes_over(files, alone, tmp_path):
    sharded = "parallel.sharding=optim_grads_params"
    with job_of(files, "updates", tmp_path) as job:
        (a,) = job.start("a", "--nproc", 2, sharded, faults={"a": ["hold:update:1", "kill:forward:4"]})
        b = job.replica("b", "--nproc", 3, sharded)
        job.let_in(b, a)
        b.process.ends()
    got = Run(a.metrics()[:1] + b.metrics(), read_tensors(b.output / "model"))
    assert_equal_policies(got, alone("updates"), start_of(files, "updates"))


def test_sample_completions_are_saved_with_their_rewards(files, alone):
    run = alone("dapo")
    heard = recorded(files.folder / "dapo.jsonl")
    lines = read_lines(run.folder.parent / "completions/step-2.jsonl")
    assert [line["prompt"] for line in lines[::GENERATIONS]] == [row["prompt"] for row in ROWS[BATCH : 2 * BATCH]]
    assert [line["tokens"] for line in lines[:GENERATIONS]] == [len(ids) for ids in heard[BATCH]]
    assert [line["reward"] for line in lines[:GENERATIONS]] == [reward_of(ROWS[BATCH], ids) for ids in heard[BATCH]]
    assert sum(line["advantage"] for line in lines) == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_reward_that_fails_stops_the_run_with_a_checkpoint_and_the_mended_one_goes_on(files, alone, ranks, tmp_path):
    broken = PROGRAM.replace("    print(", "    assert row['number'] != 7\n    print(")
    settings = ["checkpoint.every=auto", reward_command(tmp_path, broken)]
    arguments = [f"model={files.base}", f"data.train={files.data}", f"output={tmp_path / 'run'}", *EXACT, *RUN]
    stopped = shardtune("train", *arguments, *settings, "--nproc", ranks, status=1).stderr
    assert "prompts.jsonl, line 8" in stopped
    assert "after step 2 of 6" in stopped
    assert (tmp_path / "run/checkpoints/step-2").is_dir()
    mended = train_case(files, "dapo", tmp_path / "run", "checkpoint.every=auto", reward_command(tmp_path), ranks=ranks)
    assert_equal_policies(mended, alone("dapo"), start_of(files, "dapo"))


def test_a_corrected_row_is_taken_between_rounds_and_refused_within_one(files, alone, tmp_path):
    corrected = write_lines(tmp_path / "prompts.jsonl", [*ROWS[:-1], ROWS[-1] | {"prompt": "corrected"}])
    settings = [*settings_of(files, "updates"), files.command, "checkpoint.new_samples=true"]
    within, between = (stopped_after(n, alone("updates").folder.parent, tmp_path / str(n)) for n in (2, 3))
    arguments = [f"model={files.base}", f"data.train={corrected}", f"output={within}", *EXACT, *settings]
    assert "lies within a round of sampling" in shardtune("train", *arguments, status=2).stderr
    for data, output in ((corrected, between), (files.data, within)):
        run = train(files.base, data, output, *settings)
        assert all(torch.equal(weight, alone("updates").weights[name]) for name, weight in run.weights.items())


def test_a_step_whose_completions_are_all_masked_changes_nothing(files, tmp_path):
    edited = make_policy(tmp_path / "model")
    edit_json(edited / "generation_config.json", eos_token_id=2)
    settings = ["objective.max_tokens=1", "objective.top_k=1", "objective.mask_truncated=true", "train.steps=1"]
    run = train(edited, files.data, tmp_path / "run", *RUN, files.command, *settings)
    assert [(line["loss"], line["grad_norm"], line["cut_off"]) for line in run.metrics] == [(0, 0, 1)]
    assert "nothing was learnt in this run" in run.stderr
    assert "raise objective.max_tokens" in run.stderr
    assert all(torch.equal(run.weights[name], weight) for name, weight in read_tensors(edited).items())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("objective.generations=1", "grpo compares a prompt's completions"),
        ("objective.name=auto", "only grpo learns from rewards"),
        ("objective.teacher=other", "only distill has a teacher"),
        ("optimizer.sync=diloco", "must come from one model"),
    ],
)
def test_settings_that_cannot_work_are_refused(files, setting, message):
    arguments = [f"model={files.base}", f"data.train={files.data}", *SAMPLING, files.command, setting]
    assert message in shardtune("plan", *arguments, status=2).stderr
