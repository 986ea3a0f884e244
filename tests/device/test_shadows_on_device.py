"""A keeper updates its shadows on the host, and must get the bits that the stand-in GPU does."""

import pytest
from harness import BIN
from reference import make_model, random_rows, train, write_lines
from replicas import RunFiles, free_port, wait_until

SETTINGS = ["device=cuda", "train.steps=4", "train.batch=4", "checkpoint.every=0", "optimizer.weight_decay=0.1"]


@pytest.mark.parametrize(
    "words",
    [
        ["optimizer.name=adamw_8bit"],
        pytest.param(["optimizer.name=sgd", "train.precision=bf16"], marks=pytest.mark.slow_gpu_path),
        pytest.param(["optimizer.name=adam", "parallel.offload=cpu"], marks=pytest.mark.slow_gpu_path),
    ],
    ids=" ".join,
)
def test_a_restart_from_the_shadows_changes_no_bit(tmp_path, words):
    model = make_model(tmp_path / "base", hidden_size=72, intermediate_size=96)
    data = write_lines(tmp_path / "rows.jsonl", random_rows(16, longest=30))
    wanted, run = RunFiles(tmp_path / "wanted"), RunFiles(tmp_path / "run")
    run.arm("kill:update:3:1")
    for one in (wanted, run):
        options = {"program": "shardtune_on_stand_in", "env": {"SHARDTUNE_DRILL": one.drill}, "ranks": 2}
        train(model, data, one.output, *SETTINGS, *words, "--max-restarts=1", **options)
    assert [(line["from"], line["step"]) for line in run.events("restart")] == [("shadows", 3)]
    assert len(run.metrics()) == 4
    assert run.result_hash() == wanted.result_hash()


def test_a_survivor_hands_over_what_is_on_its_gpu(cluster):
    run = RunFiles(cluster.folder / "run")
    run.arm("hold:backward:3:1")
    command = [BIN / "shardtune_on_stand_in", "train", *cluster.recipe, *SETTINGS, f"output={run.output}"]
    command += ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
    command.append("parallel.sharding=optim_grads_params")
    first, second = (
        cluster.run(f"host-{index}", [*command, f"--node-rank={index}"], {"SHARDTUNE_DRILL": run.drill})
        for index in range(2)
    )
    wait_until(run.is_held)
    second.kill()
    first.ends()
    assert [(line["from"], line["step"], line["ranks"]) for line in run.events("restart")] == [("shadows", 2, 1)]
    cluster.set("train.steps=4", "train.batch=4", "optimizer.weight_decay=0.1")
    cluster.assert_equals_one_rank(run, run.metrics())
