"""Who may join a job, and what a replica says when it cannot."""

import json
import re
import socket

import pytest
from harness import BIN, shardtune
from reference import make_model, random_rows, write_lines
from replicas import wait_until

SECRET = {"SHARDTUNE_SECRET": "open sesame"}


def test_a_replica_that_differs_is_turned_away_with_the_difference_named(cluster, tmp_path):
    other_data = write_lines(tmp_path / "other.jsonl", random_rows(24, seed=1))
    other_model = make_model(tmp_path / "other", initializer_range=0.1)
    differences = {
        "has optimizer.lr 0.001, not 0.01": ["optimizer.lr=0.01"],
        "has other samples in data.train": [f"data.train={other_data}"],
        "has other weights in `model`": [f"model={other_model}"],
        "has fault_tolerance.min_replicas 1, not 2": ["fault_tolerance.min_replicas=2"],
        "has train.kernels tuned, not portable": ["train.kernels=portable"],
        "has a step count of 6, not 9": ["train.steps=9"],
    }
    # While the others start, its heartbeats may be late.
    (a,) = cluster.start("a", faults={"a": ["hold:update:2"]}, heartbeat_ms=3000)
    wait_until(a.is_held)
    strangers = [cluster.replica(f"x{i}", *words).start() for i, words in enumerate(differences.values())]
    # Paths, ranks, offload and names are its own affair.
    copy = tmp_path / "copy.jsonl"
    copy.write_text(cluster.data.read_text())
    b = cluster.replica("b", f"data.train={copy}", "--nproc", 2, "parallel.offload=cpu")
    wait_until(lambda: all(map(cluster.is_asking, strangers)))
    cluster.let_in(b, a)

    for stranger, difference in zip(strangers, differences, strict=True):
        assert f"error: turned away: the job at {cluster.url} {difference}" in stranger.process.ends(2)
        assert stranger.metrics() == stranger.events("heal") == []
    cluster.assert_one_result(a, b)
    assert len(a.events("refusal")) == len(differences)
    assert {line["attempts"] for line in a.metrics()} == {1}


def test_newcomers_that_train_while_the_job_is_busy_are_turned_away_and_save(cluster):
    """They are a majority, so after the join timeout the lighthouse gives them a quorum of their own."""
    cluster.start_lighthouse("--join_timeout_ms", 300, heartbeat_ms=3000)
    a = cluster.replica("a")
    a.arm("hold:vote:3")
    wait_until(a.start().is_held)
    others = [cluster.replica(name, "optimizer.lr=0.01") for name in "xy"]
    for other in others:
        other.arm("hold:vote:3")
        other.start()
    wait_until(lambda: all(other.is_held() for other in others))
    a.arm("hold:update:4")
    a.release()
    wait_until(lambda: cluster.is_asking(a))
    for other in others:
        other.release()
    for other in others:
        said = other.process.ends(1)
        assert "error: turned away: the job at" in said
        assert "has optimizer.lr 0.001, not 0.01" in said
        assert "stopped after step 3 of 6" in said
        assert (other.output / "checkpoints/step-3").exists()
    a.release()
    cluster.assert_one_result(a)


@pytest.mark.parametrize("put_right", [False, True])
def test_a_lighthouse_that_comes_back_with_another_secret_loses_no_step(cluster, put_right):
    words = ["--nproc", 2, f"fault_tolerance.give_up={60 if put_right else 3}s"]
    (a,) = cluster.start("a", *words, faults={"a": ["hold:vote:3"]}, env=SECRET)
    wait_until(a.is_held)
    cluster.lighthouse.kill()
    wrong = cluster.start_lighthouse(env={"SHARDTUNE_SECRET": "another"})
    a.release()
    if put_right:
        a.process.says("waiting: the lighthouse at .* has another secret")
        wrong.kill()
        cluster.start_lighthouse(env=SECRET)
        cluster.assert_one_result(a)
    else:
        assert re.search("error: gave up .* has another secret; .* stopped after step 3 of 6", a.process.ends(1))
        assert (a.output / "checkpoints/step-3").exists()


def test_replicas_started_in_one_folder_get_an_output_each(cluster):
    cluster.start_lighthouse("--start_replicas", 2)
    command = [BIN / "shardtune", "train", *cluster.recipe]
    variables = [{"TORCHFT_LIGHTHOUSE": cluster.url, "REPLICA_GROUP_ID": number} for number in (0, 7)]
    for process in [cluster.run("run", command, env) for env in variables]:
        process.ends()
    results = sorted(path.parent.name for path in cluster.folder.glob("runs/*/model"))
    assert results == [f"{cluster.model.name}-rows-{number}" for number in (0, 7)]


def test_a_secret_keeps_strangers_out_of_the_quorum(cluster):
    (a,) = cluster.start("a", faults={"a": ["hold:update:2"]}, env=SECRET)
    without, wrong = cluster.replica("x").start(), cluster.replica("y", env={"SHARDTUNE_SECRET": "guess"}).start()
    assert "has another secret; set SHARDTUNE_SECRET" in without.process.ends(2)
    assert "has another secret" in wrong.process.ends(2)
    b = cluster.replica("b", env=SECRET)
    cluster.let_in(b, a)
    cluster.assert_agree(a, b)
    assert sorted(entry["id"][0] for entry in cluster.status()["replicas"]) == ["a", "b"]
    written = [path for path in cluster.folder.rglob("*") if path.is_file()]
    assert not any(b"sesame" in path.read_bytes() for path in written)


def test_a_lighthouse_that_is_not_there(cluster):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        cluster.url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        said = cluster.replica("a", "fault_tolerance.give_up=1s").start().process.ends(1)
    assert f"the lighthouse at {cluster.url} does not answer" in said


@pytest.mark.parametrize(
    ("words", "env", "message"),
    [
        (["fault_tolerance.lighthouse=alpha"], {}, "must be none or an address such as http://HOST:29510"),
        (["fault_tolerance.timeout=soon"], {}, "must be auto or a time such as 10s"),
        ([], {"TORCHFT_LIGHTHOUSE": "alpha"}, 'TORCHFT_LIGHTHOUSE is "alpha"; it must be http://HOST:PORT'),
        ([], {"TORCHFT_LIGHTHOUSE": "localhost:1", "TORCHFT_MANAGER_PORT": "x"}, "it must be a port"),
        (["optimizer.sync=diloco"], {}, "optimizer.sync concerns replicas under a lighthouse"),
        (["--nproc=1:2"], {}, "add --max-restarts"),
        (["--nproc=3:2", "--max-restarts=1"], {}, "MIN from 1 to MAX"),
        (["--nproc=1:2", "--max-restarts=0", "--local-replicas=2"], {}, "add --max-restarts"),
        (["--local-replicas=2", "fault_tolerance.lighthouse=localhost:1"], {}, "starts its own lighthouse"),
        (["--local-replicas=2", "model=./nowhere"], {}, "nowhere"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(cluster, words, env, message):
    output = cluster.folder / "run"
    assert message in shardtune("train", *cluster.recipe, f"output={output}", *words, env=env, status=2).stderr
    assert not output.exists()


def test_settings_that_do_nothing_say_so_and_a_plan_counts_what_diloco_keeps(cluster):
    words = ["fault_tolerance.min_replicas=2", "optimizer.outer_lr=0.5", "train.steps=1"]
    said = shardtune("train", *cluster.recipe, f"output={cluster.folder / 'run'}", *words).stderr
    assert "fault_tolerance.min_replicas has no effect without fault_tolerance.lighthouse" in said
    assert "optimizer.outer_lr has no effect without optimizer.sync=diloco" in said

    plain, diloco = (
        json.loads(shardtune("plan", *cluster.recipe, f"optimizer.sync={sync}", "--json").stdout)
        for sync in ("every_step", "diloco")
    )
    assert diloco["peak_host_bytes"] - plain["peak_host_bytes"] >= 8 * plain["trained_parameters"]
