"""Our lighthouse with torchft's clients, and our replicas with torchft's lighthouse."""

import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
from harness import BIN, shardtune
from hosts import two_hosts
from replicas import RunFiles, free_port, wait_until
from torchft.coordination import LighthouseClient, ManagerClient, ManagerServer

LONG = timedelta(seconds=30)


def start_torchft_lighthouse(cluster, *flags):
    address = f"127.0.0.1:{free_port()}"
    program = Path(sys.executable).with_name("torchft_lighthouse")
    cluster.run("torchft", [program, "--bind", address, *flags]).says("listening on")
    cluster.url = f"http://{address}"


def ask(cluster, name, timeout=LONG, **fields):
    return LighthouseClient(cluster.url, LONG).quorum(name, timeout, **fields)


def ask_together(cluster, requests):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(ask, cluster, name, **fields) for name, fields in requests.items()]
        (outcome,) = {(c.result().quorum_id, "".join(m.replica_id for m in c.result().participants)) for c in calls}
    return outcome


def leave_a_request(cluster, name):
    """It stays joined, although its caller has gone."""
    with pytest.raises(TimeoutError):
        ask(cluster, name, timeout=timedelta(seconds=0.3))


@pytest.mark.parametrize("whose", ["ours", "torchft's"])
def test_torchft_clients_get_the_same_quorums_from_either_lighthouse(cluster, whose):
    if whose == "ours":
        cluster.start_lighthouse("--min-replicas", 2, heartbeat_ms=60_000)
    else:
        start_torchft_lighthouse(cluster, "--min_replicas", "2", "--heartbeat_timeout_ms", "60000")
    leave_a_request(cluster, "b")
    fields = {"address": "http://a:1", "store_address": "a:2", "step": 7, "world_size": 4, "data": {"x": [1, "é"]}}
    quorum = ask(cluster, "a", **fields)
    assert (quorum.quorum_id, [member.replica_id for member in quorum.participants]) == (1, ["a", "b"])
    assert {key: getattr(quorum.participants[0], key) for key in fields} == fields
    assert quorum.created.seconds > 1_700_000_000

    assert ask_together(cluster, {"a": {}, "b": {}}) == (1, "ab")
    leave_a_request(cluster, "c")
    assert ask_together(cluster, {"a": {"shrink_only": True}, "b": {}}) == (1, "ab")
    leave_a_request(cluster, "c")
    assert ask_together(cluster, {"a": {}, "b": {}}) == (2, "abc")


def test_torchft_managers_learn_who_heals(cluster):
    cluster.start_lighthouse("--min_replicas", 2)
    beat = timedelta(milliseconds=100)
    managers = [
        ManagerServer(name, cluster.url, "127.0.0.1", "127.0.0.1:0", f"{name}:1", 1, beat, LONG, 0) for name in "ab"
    ]

    def quorum(manager, step):
        options = {"checkpoint_metadata": "", "shrink_only": False, "init_sync": True, "commit_failures": 0}
        return ManagerClient(manager.address(), LONG)._quorum(0, step, timeout=LONG, **options)

    try:
        with ThreadPoolExecutor() as pool:
            ahead, behind = pool.map(quorum, managers, [5, 0])
        assert (ahead.heal, ahead.recover_dst_replica_ranks) == (False, [1])
        assert (behind.heal, behind.max_step, behind.store_address) == (True, 5, "a:1")
    finally:
        for manager in managers:
            manager.shutdown()


def test_replicas_train_under_torchft_lighthouse_by_its_variables(cluster):
    """There the secret cannot keep a stranger out of the quorum, but still keeps it from the weights."""
    start_torchft_lighthouse(cluster, "--min_replicas", "2", "--heartbeat_timeout_ms", "700")
    port = free_port()
    a, b, stranger = (cluster.replica(name) for name in "abx")
    for number, replica in enumerate((a, b, stranger)):
        replica.words = ["--nproc", 2]
        secret = "guess" if replica is stranger else "open sesame"
        replica.env |= {"TORCHFT_LIGHTHOUSE": cluster.url, "REPLICA_GROUP_ID": number, "SHARDTUNE_SECRET": secret}
    a.env["TORCHFT_MANAGER_PORT"] = port
    b.arm("kill:reduce:3:1")
    a.start()
    b.start().process.ends(1)
    socket.create_connection(("127.0.0.1", port)).close()

    # With one replica left, the lighthouse waits for any second.
    a.arm("hold:update:3")
    assert "has another SHARDTUNE_SECRET" in stranger.start().process.ends(2)
    assert stranger.events("heal") == []
    wait_until(a.is_held)
    a.release()
    cluster.assert_one_result(a, b.start())
    assert [line["replica"] for line in a.events("loss")] == ["1"]
    assert [line["from"] for line in b.events("heal")] == ["0"]


def test_the_status_page_says_who_is_there_and_why_the_quorum_waits(cluster):
    cluster.start_lighthouse("--min_replicas", 2, heartbeat_ms=60_000)
    with pytest.raises(TimeoutError):
        ask(cluster, "<b>old", timeout=timedelta(seconds=0.3), step=41, world_size=2)
    LighthouseClient(cluster.url, LONG).heartbeat("loading")

    status = cluster.status()
    assert (status["quorum_id"], status["next_quorum"]) == (
        0,
        "1 of 2 live replicas have asked, and --min_replicas is 2",
    )
    old, loading = status["replicas"]
    assert (old["id"], old["step"], old["ranks"], old["asking"], loading["asking"]) == ("<b>old", 41, 2, True, False)
    assert old["heartbeat_age_ms"] > loading["heartbeat_age_ms"]
    page = cluster.page()
    assert status["next_quorum"] in page
    assert "<td>&#60;b&#62;old<td><td>2<td><td>41" in page


def test_by_default_nothing_listens_beyond_loopback(cluster, tmp_path):
    run = RunFiles(tmp_path / "run")
    run.arm("hold:update:1")
    with two_hosts(tmp_path) as (host, _):
        host.start(BIN / "shardtune", "lighthouse")
        words = [f"output={run.output}", "fault_tolerance.lighthouse=http://localhost:29510"]
        host.start(BIN / "shardtune", "train", *cluster.recipe, *words, env={"SHARDTUNE_DRILL": run.drill})
        wait_until(run.is_held)
        # 127.0.0.1, perhaps written as an IPv6 address.
        assert {address[-8:] for address in host.listening()} == {"0100007F"}


def test_it_shares_its_ports_with_nobody_and_ends_on_a_signal(cluster):
    lighthouse = cluster.start_lighthouse()
    assert "the port is taken" in shardtune("lighthouse", "--bind", cluster.url, status=2).stderr
    flags = ["--bind=127.0.0.1:0", f"--status-bind={cluster.status_url}"]
    assert "change --status_bind" in shardtune("lighthouse", *flags, status=2).stderr
    assert "must be HOST:PORT" in shardtune("lighthouse", "--bind=29510", status=2).stderr
    lighthouse.send(signal.SIGTERM)
    assert cluster.url in lighthouse.ends().splitlines()
