"""Restarts that go on from the shadows: no checkpoint is read, no step is lost, and no bit changes."""

import json
import os
import re
import shlex
import shutil
import signal
from functools import cache
from pathlib import Path

import pytest
from harness import BIN, shardtune, unavailable
from letters import make_letters_model, text_rows
from processes import is_running
from reference import make_model, read_lines, read_tensors, write_lines
from replicas import Job, RunFiles, free_port, wait_until
from rollouts import SAMPLING, make_policy, prompt_rows, reward_command

SHARDED = ["parallel.sharding=optim_grads_params", "checkpoint.every=0"]
SAME_BITS = [*SHARDED, "train.exact=true", "train.micro_batch_tokens=40", "data.validation=0.2", "train.eval_every=2"]
# The last step that a fault in that phase of step N leaves committed, less N. In the commit, the other ranks may or may
# not be killed before theirs.
COMMITTED = {"forward": {-1}, "backward": {-1}, "commit": {-1, 0}, "update": {0}, "validate": {0}}


def start(cluster, name, *words, faults=(), log=None):
    run = RunFiles(cluster.folder / name)
    for fault in faults:
        run.arm(fault)
    command = [BIN / "shardtune", "train", *cluster.recipe, f"output={run.output}", *words]
    return run, cluster.run(log or name, command, {"SHARDTUNE_DRILL": run.drill, "OMP_NUM_THREADS": 1})


def finished(cluster, name, *words, faults=()):
    run, process = start(cluster, name, *words, faults=faults)
    said = process.ends()
    assert not any(run.drill.iterdir())
    return run, said


def outcome(run):
    """`metrics` checks that no step has two lines."""
    lines = [{key: value for key, value in line.items() if "seconds" not in key} for line in run.metrics()]
    return run.result_hash(), lines, read_lines(run.output / "eval.jsonl")


def restarts(run):
    return [(line["from"], line["step"], line["ranks"]) for line in run.events("restart")]


def keeper_of(process):
    (supervisor,) = process.keepers()
    return supervisor, int(Path(f"/proc/{supervisor}/task/{supervisor}/children").read_text())


def private_bytes(process):
    return int(re.search(r"RssAnon:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())[1]) << 10


def with_just_room_for_shadows(cluster, ranks):
    """Settings for a larger model, and the bytes of all its shadows."""
    model = make_model(cluster.folder / "wide", hidden_size=192, intermediate_size=768, num_hidden_layers=4)
    words = [f"model={model}", *SHARDED, "parallel.offload=none", "train.recompute=false", "train.batch=2"]
    plan = shardtune("plan", *cluster.recipe, *words, f"--nproc={ranks}", "fault_tolerance.shadow=true", "--json")
    limit = json.loads(plan.stdout)["peak_host_bytes"] + (1 << 20)
    weights = sum(tensor.numel() for tensor in read_tensors(model).values())
    return [*words, f"parallel.memory_limit={limit}B"], 16 * weights


@pytest.fixture(scope="module")
def faultless(tiny, tmp_path_factory):
    with Job(tiny, tmp_path_factory.mktemp("faultless")) as cluster:
        return outcome(finished(cluster, "run", *SAME_BITS)[0])


@pytest.mark.parametrize("phase", COMMITTED)
def test_four_ranks_lose_two_in_any_phase(cluster, faultless, phase):
    faults = [f"kill:{phase}:2:3", f"kill:{phase}:4:0"]
    run, said = finished(cluster, "run", *SAME_BITS, "--nproc=2:4", "--max-restarts=2", faults=faults)
    first, second = restarts(run)
    assert first in [("shadows", 2 + later, 3) for later in COMMITTED[phase]]
    assert second in [("shadows", 4 + later, 2) for later in COMMITTED[phase]]
    assert not run.events("resume") and not (run.output / "checkpoints").exists()
    assert "begins again" not in said
    assert outcome(run) == faultless


def test_without_exact_sums_only_the_rounding_changes(cluster):
    faults = ["kill:backward:2:1", "freeze:update:4:0"]
    words = [*SHARDED, "--nproc=2:4", "--max-restarts=2", "fault_tolerance.timeout=1s"]
    run, _ = finished(cluster, "run", *words, faults=faults)
    assert restarts(run) == [("shadows", 1, 3), ("shadows", 4, 2)]
    cluster.assert_equals_one_rank(run, run.metrics())


def test_losses_before_the_first_line_in_a_recovery_and_before_the_result(cluster, faultless):
    faults = ["kill:update:1", "kill:load:1:1", "kill:result:6"]
    run, _ = finished(cluster, "run", *SAME_BITS, "--nproc=1:3", "--max-restarts=3", faults=faults)
    assert restarts(run) == [("shadows", 1, 1), ("shadows", 6, 1)]
    assert outcome(run) == faultless


def test_a_checkpoint_that_a_loss_cut_short_is_saved_and_none_is_read(cluster, faultless):
    words = [*SAME_BITS, "checkpoint.every=2", "checkpoint.keep=3", "--nproc=1:2", "--max-restarts=1"]
    run, process = start(cluster, "run", *words, faults=["hold:forward:4", "kill:save:4"])
    wait_until(run.is_held)
    (run.output / "checkpoints/step-2/manifest.json").write_text("damaged")
    run.release()
    assert "unusable" not in process.ends()
    assert restarts(run) == [("shadows", 4, 1)]
    assert [line["step"] for line in run.events("save")] == [2, 4, 6, 6]
    assert outcome(run) == faultless


@pytest.mark.parametrize(
    ("every", "restart", "place"),
    [(2, ("checkpoint", 2, 2), "the checkpoint of step 2"), (0, ("start", 0, 2), "its start")],
)
def test_a_rank_that_is_lost_with_its_shadow_means_going_back(cluster, faultless, every, restart, place):
    words = [*SAME_BITS, f"checkpoint.every={every}", "--nproc=2:3", "--max-restarts=1"]
    run, said = finished(cluster, "run", *words, faults=["wipe:forward:4", "kill:forward:4"])
    assert f"after step 3 was lost together with its shadow, so the run goes back to {place}" in said
    assert restarts(run) == [restart]
    assert run.events("restart")[0]["reached"] == 3
    assert outcome(run) == faultless


def test_a_keeper_that_dies_costs_no_step_and_is_seeded_again(cluster, faultless):
    words = [*SAME_BITS, "--nproc=2:3", "--max-restarts=1"]
    run, said = finished(cluster, "run", *words, faults=["wipe:forward:2", "kill:forward:4:1"])
    assert "lost a keeper of the shadows in step 2" in said
    assert restarts(run) == [("shadows", 3, 2)]
    assert outcome(run) == faultless


def test_a_run_goes_on_without_a_keeper_that_stays_dead(cluster, faultless):
    run, process = start(cluster, "run", *SAME_BITS, "--nproc=2", "--max-restarts=1", faults=["hold:forward:2"])
    wait_until(run.is_held)
    supervisor, keeper = keeper_of(process)
    os.kill(supervisor, signal.SIGKILL)
    wait_until(lambda: not is_running(keeper))
    run.release()
    assert "going on without some of the shadows" in process.ends()
    assert not restarts(run)
    assert outcome(run) == faultless


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_keeper_has_none_of_the_runs_files_and_ends_with_its_launcher(cluster, ending):
    run, process = start(cluster, "run", *SHARDED, "--max-restarts=1", faults=["hold:forward:2"])
    wait_until(run.is_held)
    both = keeper_of(process)
    opened = {str(link.readlink()).partition(":")[0] for link in Path(f"/proc/{both[1]}/fd").iterdir()}
    assert opened == {"/dev/null", "socket"}
    process.popen.send_signal(ending)
    run.release()
    process.popen.wait()
    wait_until(lambda: not any(map(is_running, both)))


@pytest.mark.parametrize(
    ("holds", "step"),
    [(["hold:backward:3:3"], 2), (["hold:commit:3:1", "hold:update:3:0"], 3)],
    ids=["backward", "commit"],
)
def test_survivors_hand_over_what_a_lost_host_kept_for_them(cluster, faultless, holds, step):
    """Each launcher stands for a host. In the second case rank 0 has committed, and rank 1 has only its gradient."""
    flags = ["--nnodes=2", "--nproc=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
    run, first = start(cluster, "run", *SAME_BITS, *flags, "--node-rank=0", faults=holds)
    _, second = start(cluster, "run", *SAME_BITS, *flags, "--node-rank=1", log="second")
    wait_until(lambda: len(list(run.drill.glob("held:*"))) == len(holds))
    second.kill()
    run.release()
    first.ends()
    assert restarts(run) == [("shadows", step, 2)]
    assert outcome(run) == faultless


@pytest.fixture(scope="module")
def settings_of(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shadows")
    wide = cache(lambda: f"model={make_model(folder / 'wide', hidden_size=96, intermediate_size=200)}")
    second_rate = ["optimizer.second_lr=1e-2", "optimizer.second_lr_for=q_proj", "optimizer.weight_decay=0.1"]
    cases = {
        "8 bits": lambda: [wide(), "optimizer.name=adamw_8bit", *second_rate, "parallel.offload=cpu"],
        "disk": lambda: [wide(), "optimizer.name=adamw_8bit", "parallel.offload=disk", "train.exact=true"],
        "sgd": lambda: ["optimizer.name=sgd", *second_rate, "parallel.sharding=no_shard", "train.precision=bf16"],
        "portable": lambda: [wide(), "optimizer.name=adamw_8bit", "train.kernels=portable", "parallel.sharding=optim"],
        "qlora": lambda: [wide(), "lora.rank=4", "lora.quantize=nf4", "parallel.keep_whole=lora_A"],
        "dpo": lambda: [
            f"model={make_letters_model(folder / 'letters')}",
            f"data.train={write_lines(folder / 'pairs.jsonl', text_rows(20, 'prompt', 'chosen', 'rejected'))}",
            *("objective.name=dpo", "data.validation=0.3", "train.eval_every=1", "eval.patience=3"),
            "checkpoint.every=auto",
        ],
        "grpo": lambda: [
            f"model={make_policy(folder / 'policy')}",
            f"data.train={write_lines(folder / 'prompts.jsonl', prompt_rows(12))}",
            *(*SAMPLING, reward_command(folder), "objective.updates=2", "train.batch=2"),
        ],
    }
    return lambda name: cases[name]()


@pytest.mark.parametrize("name", ["8 bits", "disk", "sgd", "portable", "qlora", "dpo", "grpo"])
def test_the_shadow_has_the_ranks_own_bits(cluster, settings_of, name):
    words = [*SHARDED, *settings_of(name), "--nproc=2"]
    wanted, _ = finished(cluster, "wanted", *words)
    run, said = finished(cluster, "run", *words, "--max-restarts=1", faults=["kill:update:3"])
    assert ("shadows on disk" if name == "disk" else "shadows in memory") in said
    assert restarts(run) == [("shadows", 3, 2)]
    assert outcome(run) == outcome(wanted)


@pytest.mark.parametrize(("setting", "later"), [("true", ("shadows", 4, 2)), ("auto", ("start", 0, 2))])
def test_shadows_that_no_longer_fit_are_loaded_and_then_go_to_disk_or_are_given_up(cluster, setting, later):
    words, shadow_bytes = with_just_room_for_shadows(cluster, 3)
    words += [f"fault_tolerance.shadow={setting}", "--nproc=2:3", "--max-restarts=2"]
    run, process = start(cluster, "run", *words, faults=["kill:update:2", "hold:load:2", "kill:update:4"])
    wait_until(run.is_held)
    assert private_bytes(keeper_of(process)[1]) < shadow_bytes / 2, "the ranks are about to need that memory"
    run.release()
    said = process.ends()
    assert "going on from the shadows, after step 2" in said
    assert ("shadows on disk" in said) == (setting == "true")
    assert restarts(run)[-1] == later
    cluster.set(words[0], "train.batch=2")
    cluster.assert_equals_one_rank(run, run.metrics(), start=cluster.folder / "wide")


def test_a_small_host_keeps_a_large_ones_shadows_on_disk(cluster):
    words, shadow_bytes = with_just_room_for_shadows(cluster, 4)
    words += ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
    run, large = start(cluster, "run", *words, "--nproc=3", "--node-rank=0", faults=["hold:forward:3"])
    _, small = start(cluster, "run", *words, "--nproc=1", "--node-rank=1", log="small")
    wait_until(run.is_held)
    held_by_large, held_by_small = (private_bytes(keeper_of(host)[1]) for host in (large, small))
    assert held_by_small < held_by_large - shadow_bytes / 8
    run.arm("kill:forward:4:1")
    run.release()
    assert "too little memory for the shadows of one with more ranks" in large.ends()
    small.ends()
    assert restarts(run) == [("shadows", 3, 4)]


def test_restarts_do_not_put_off_the_automatic_checkpoint(cluster, faultless):
    words = [*SAME_BITS, "checkpoint.every=auto", "--max-restarts=1"]
    run, _ = finished(cluster, "run", *words, faults=["kill:forward:4"])
    assert [line["step"] for line in run.events("save")] == [3, 6, 6]
    assert outcome(run) == faultless


def test_the_runs_of_one_torchrun_worker_share_no_shadows(cluster, faultless):
    """The first fails and leaves its shadows. The third has the folder of the second, which has finished."""
    failed, run = RunFiles(cluster.folder / "failed"), RunFiles(cluster.folder / "run")
    failed.arm("fail:forward:3")

    def train(files, *words):
        command = ["env", f"SHARDTUNE_DRILL={files.drill}", BIN / "shardtune", "train", *cluster.recipe, *SAME_BITS]
        return shlex.join(map(str, [*command, f"output={files.output}", *words]))

    script = [f"! {train(failed)}", train(run, "optimizer.lr=5e-3"), f"rm -r {run.output}", train(run)]
    torchrun = [shutil.which("torchrun") or unavailable("needs torchrun"), "--standalone", "--max-restarts=1"]
    said = cluster.run("torchrun", [*torchrun, "--no-python", "sh", "-c", " && ".join(script)]).ends()
    assert said.count("shadows in memory") == 3 and "from the shadows" not in said
    assert outcome(run) == faultless


def test_what_a_run_without_shadows_is_told(cluster):
    words = [*cluster.recipe, *SHARDED, "train.steps=1", f"output={cluster.folder / 'run'}"]
    muon = [*words, "optimizer.name=muon", "--max-restarts=1"]
    refusal = shardtune("train", *muon, "fault_tolerance.shadow=true", status=2).stderr
    assert "fault_tolerance.shadow does not go with optimizer.name=muon" in refusal
    assert "the run has no shadows, so each restart begins again" in shardtune("train", *muon).stderr
    idle = shardtune("train", *words, f"output={cluster.folder / 'other'}", "fault_tolerance.shadow=true").stderr
    assert "fault_tolerance.shadow has no effect without --max-restarts" in idle
