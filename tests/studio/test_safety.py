"""Each of the studio's safety rules."""

import csv
import io
import json
import os
import re
import socket
from pathlib import Path

import pytest
from chat_data import write_jsonl
from harness import ROOT, shardtune
from mock_hub import TOKEN
from second_user import answers_to_second_user, readable_by_second_user
from writable_hub import UploadFault

from studio import SHORT, Studio, overrides, write_questions


def documented_routes():
    found = re.findall(r"`(GET|PUT|POST|PATCH|DELETE) (/[^`?]+)", (ROOT / "docs/studio-api.md").read_text())
    assert len(found) > 25
    return [(method, path) for method, path in found if path != "/api/login"]


def test_it_listens_on_loopback_unless_told(tmp_path):
    assert "127.0.0.1:8765" in shardtune("studio", "--help").stdout
    with socket.socket() as taken:
        taken.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            taken.bind(("127.0.0.1", 8765))
        except OSError:
            pytest.skip("the studio's usual port is in use")
        taken.listen()
        refusal = shardtune("studio", cwd=tmp_path, status=2).stderr
    assert "cannot listen on 127.0.0.1:8765" in refusal and "--bind" in refusal


def test_one_workspace_has_one_studio(served):
    second = shardtune("studio", "--bind", "127.0.0.1:0", "--workspace", served.workspace, status=2)
    assert "another studio" in second.stderr


def test_a_second_user_can_neither_read_nor_start_anything(served):
    start = ("POST", "/api/runs", json.dumps({"settings": SHORT}))
    requests = [("GET", "/"), ("POST", "/api/login"), start, *documented_routes()]
    answers = answers_to_second_user(served.port, *requests)
    assert len(answers) == len(requests)
    assert all(status == 403 and "only the user who started it" in body for status, body in answers)
    assert served.runs() == {}


def test_what_it_writes_is_closed_to_a_second_user(furnished, stand_in):
    usual = os.umask(0o022)
    try:
        shardtune("train", *overrides(SHORT), "lora.rank=2", "output=by-hand", cwd=furnished)
        for path in [furnished, *furnished.rglob("*")]:
            path.chmod(0o755)
        before = readable_by_second_user(furnished)
        with Studio(furnished, env=stand_in.environment(OMP_NUM_THREADS=1)) as studio:
            studio.call("PUT", "/api/files/private.csv", b"question,answer\nWho?,Me.\n")
            studio.wait_for(studio.submit("run", SHORT), "finished")
            assert studio.export(f"/api/runs/{studio.runs()['by-hand']['id']}", "model")["status"] == "ready"
            reports = f"/api/runs/{studio.runs()['by-hand']['id']}/reports"
            studio.post(reports, {"file": "data/private.csv"})
            studio.wait_for(reports, lambda answer: answer["reports"][1]["status"] == "ready")
            assert "data/questions.csv" in before and readable_by_second_user(furnished) == before
    finally:
        os.umask(usual)


@pytest.mark.parametrize(("bind", "flags"), [("0.0.0.0:0", []), ("127.0.0.1:0", ["--allow-host", "studio.test"])])
def test_beyond_loopback_every_route_needs_the_token(furnished, stand_in, bind, flags):
    with Studio(furnished, *flags, bind=bind, env=stand_in.environment()) as studio:
        token = studio.printed.partition("/#token=")[2]
        assert len(token) == 32
        for method, path in documented_routes():
            for headers in ({}, {"Authorization": f"Bearer {token[:-1]}"}, {"Cookie": f"token={token}"}):
                studio.call(method, path, status=401, headers=headers)
        studio.get("/api/runs", headers={"Authorization": f"Bearer {token}"})
        studio.post("/api/login", {"token": "guess"}, status=401)
        cookie = studio.request("POST", "/api/login", {"token": token}).headers["Set-Cookie"]
        assert "HttpOnly" in cookie and "SameSite=Strict" in cookie and token not in cookie
        studio.get("/api/runs", headers={"Cookie": f"other=1; {cookie.partition(';')[0]}"})


def test_a_token_from_the_environment_is_neither_printed_nor_passed_on(furnished, stand_in):
    with Studio(furnished, env=stand_in.environment(SHARDTUNE_STUDIO_TOKEN="open sesame")) as studio:
        assert "sesame" not in studio.printed
        studio.get("/api/runs", status=401)
        studio.headers = {"Authorization": "Bearer open sesame"}
        studio.wait_for(studio.submit("long", SHORT | {"train.steps": 1_000_000}), "running")
        assert b"sesame" not in Path(f"/proc/{studio.descendants()[0]}/environ").read_bytes()


def test_only_its_own_host_names_are_answered(furnished, stand_in, served):
    for host in ("localhost", f"LOCALHOST:{served.port}", "[::1]:9000", "127.0.0.1"):
        served.get("/api/runs", headers={"Host": host})
    for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test", "192.0.2.1", "localhost@other.test", ""):
        for path in ("/", "/api/runs"):
            served.get(path, status=403, headers={"Host": host})
    served.kill()
    env = stand_in.environment(SHARDTUNE_STUDIO_TOKEN="t")
    with Studio(furnished, "--allow-host", "Studio.test:8443", bind="0.0.0.0:0", env=env) as studio:
        studio.headers = {"Authorization": "Bearer t"}
        for host, status in [("studio.test:443", 200), ("192.0.2.1:80", 200), ("other.test", 403)]:
            studio.get("/api/runs", status=status, headers={"Host": host})
        for port, status in [("", 200), (":8443", 200), (":9000", 403)]:
            studio.get("/api/runs", status=status, headers={"Origin": f"https://studio.test{port}"})


def test_other_pages_can_neither_read_nor_act(served):
    own = f"http://127.0.0.1:{served.port}"
    strangers = [{"Origin": origin} for origin in ("http://other.test", "null", "http://127.0.0.1:1", own + ".test")]
    for headers in [*strangers, {"Sec-Fetch-Site": "cross-site"}, {"Sec-Fetch-Site": "same-site"}]:
        for method, path in [*documented_routes(), ("POST", "/api/login"), ("OPTIONS", "/api/runs")]:
            served.call(method, path, status=403, headers=headers)
        served.post("/api/runs", {"settings": SHORT}, status=403, headers=headers)
    answer = served.request("GET", "/api/runs", headers={"Origin": own, "Sec-Fetch-Site": "same-origin"})
    assert answer.json() == {"runs": []} and "Access-Control-Allow-Origin" not in answer.headers
    policy = served.request("GET", "/").headers["Content-Security-Policy"]
    assert "default-src 'self'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy


def test_a_wrong_path_or_method_is_guarded_and_refused_like_any_other_request(served):
    for method, path, status, message in [
        ("PUT", "/api/runs", 405, "/api/runs takes GET or POST"),
        ("GET", "/api/runs/any/stop", 405, "/api/runs/any/stop takes POST"),
        ("OPTIONS", "/app.js", 405, "/app.js takes GET"),
        ("GET", "/app-js", 404, "the studio has nothing at /app-js"),
        ("POST", "/api/two%0Alines", 404, "the studio has nothing at /api/two\nlines"),
    ]:
        answer = served.request(method, path)
        assert (answer.status, answer.json()["error"]["message"]) == (status, message)
        assert answer.headers["X-Content-Type-Options"] == "nosniff"
        served.call(method, path, status=403, headers={"Host": "other.test"})
    assert served.request("HEAD", "/api/runs").status == 200


def test_paths_stay_inside_the_workspace(served, tmp_path):
    outside = write_questions(tmp_path / "outside/secret.csv")
    write_questions(served.workspace / ".hidden/secret.csv")
    (served.workspace / "door").symlink_to(outside.parent)
    (served.workspace / "set").mkdir()
    (served.workspace / "set/train.csv").symlink_to(outside)
    ways_out = [str(outside), "../outside/secret.csv", "door/secret.csv", "set/train.csv", ".hidden/secret.csv"]
    keys = ["model", "data.train", "data.validation", "data.template", "lora.init", "checkpoint.resume"]
    for key in [*keys, "parallel.offload_dir", "eval.judge_prompt"]:
        for path in [*ways_out, "absent/../../outside/secret.csv", "~/secret.csv"]:
            assert served.post("/api/runs", {"settings": SHORT | {key: path}}, status=403)["param"] == key
    for path in ("set", "s*/*.csv", "do*/*.csv", f"{tmp_path}/out*/*.csv", f"[data/questions.csv,{outside}]"):
        for route in (
            "/api/runs",
            "/api/plan",
            *(f"/api/data/{name}" for name in ("columns", "samples", "rows", "splits", "sources")),
        ):
            served.post(route, {"settings": SHORT | {"data.train": path}}, status=403)
    served.post(
        "/api/runs", {"settings": SHORT, "grid": {"data.train": ["data/questions.csv", str(outside)]}}, status=403
    )
    for settings in ({"output": str(tmp_path / "out")}, {"deepspeed": str(outside)}, {f"data.train={outside}": ""}):
        served.post("/api/runs", {"settings": SHORT | settings}, status=400)
    served.post("/api/import", {"text": f"model: x\ndeepspeed: {outside}\n"}, status=403)
    served.post("/api/import", {"text": f"model_name_or_path: x\ndataset: a\ndataset_dir: {tmp_path}\n"}, status=403)
    assert [file["path"] for file in served.get("/api/files")["files"]] == ["data/questions.csv"]

    for name in ("..%2Fout.csv", "%2Ftmp%2Fout.csv", ".out.csv", "..%5Cout.csv", "a%00.csv"):
        assert served.request("PUT", f"/api/files/{name}", b"a,b\n").status in (400, 404)
    assert served.request("GET", "/../data/questions.csv").status == 404
    assert served.get(served.submit("../../up", SHORT))["path"] == "runs/up"
    assert {path.name for path in tmp_path.iterdir()} <= {"workspace", "outside", "hub-home"}


def test_an_allowed_folder_counts_as_the_workspace(furnished, stand_in, tmp_path):
    file = write_questions(tmp_path / "elsewhere/more.csv")
    with Studio(furnished, "--allow-folder", file.parent, env=stand_in.environment()) as studio:
        assert studio.post("/api/data/columns", {"settings": {"data.train": str(file)}})["columns"][0] == "question"
        studio.post("/api/data/columns", {"settings": {"data.train": f"{file.parent}-2/more.csv"}}, status=403)


def test_uploads_have_the_stated_limit(furnished, stand_in):
    with Studio(furnished, "--max-upload", "1KiB", env=stand_in.environment()) as studio:
        assert studio.get("/api/studio")["max_upload_bytes"] == 1024
        assert studio.call("PUT", "/api/files/fits.csv", b"x" * 1024)["bytes"] == 1024
        for body in (b"x" * 1025, iter([b"x" * 1000] * 3)):
            assert "1.0 KiB" in studio.call("PUT", "/api/files/large.csv", body, status=413)["message"]
        with socket.create_connection(("127.0.0.1", studio.port)) as cut:
            cut.sendall(b"PUT /api/files/cut.csv HTTP/1.1\r\nHost: localhost\r\nContent-Length: 900\r\n\r\nq,a\n")
            cut.shutdown(socket.SHUT_WR)
            while cut.recv(4096):
                pass
        assert sorted(file.name for file in (furnished / "data").iterdir()) == ["fits.csv", "questions.csv"]


@pytest.mark.parametrize("source", ["studio", "environment", "file"])
def test_the_hub_token_never_comes_back(furnished, stand_in, source):
    (furnished / "home").mkdir()
    env = stand_in.environment(
        HF_HOME=furnished / "home", HF_TOKEN=TOKEN if source == "environment" else None, OTHER="private"
    )
    with Studio(furnished, env=env) as studio:
        if source == "file":
            (furnished / "home/token").write_text(TOKEN)
        said = [studio.call("PUT", "/api/hub-token", {"token": TOKEN if source == "studio" else ""})]
        assert said[0]["hub_token"] == ("studio" if source == "studio" else "environment")
        run = studio.submit("run", SHORT)
        said.append(studio.wait_for(run, "finished"))
        echo = f'{{"error": "refused {TOKEN}"}}'.encode()
        stand_in.upload_faults.append(UploadFault("create", status=400, body=echo))
        said.append(studio.export(run, "push", repo="me/run"))
        assert "refused" in said[-1]["message"]
        assert studio.export(run, "push", repo="me/run")["status"] == "ready"
        recipe = "model: {_component_: torchtune.models.llama2.llama2_7b}\nseed: ${oc.env:%s}\n"
        said += [studio.post("/api/import", {"text": recipe % name}, status=400) for name in ("HF_TOKEN", "OTHER")]
        assert "needs the environment variable OTHER" in said[-1]["message"]
        said += [studio.request("GET", path).body for path in (f"{run}/log", f"{run}/download/log.txt")]
        assert TOKEN not in str(said)
        if source == "file":
            studio.post("/api/runs", {"settings": SHORT | {"eval.judge_prompt": "home/token"}}, status=403)
    assert not any(TOKEN.encode() in file.read_bytes() for file in (furnished / "runs/run/.studio").glob("train/*"))


def test_no_cell_of_an_exported_table_is_a_formula(served):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", 'a,"b"\n=c', "plain"]
    run = served.submit("run", SHORT)
    served.wait_for(run, "finished")
    (served.workspace / "runs/run/predictions").mkdir()
    rows = [{"answer": text, "loss": -1.5} for text in texts]
    write_jsonl(served.workspace / "runs/run/predictions/step-6.jsonl", rows)
    answer = served.request("GET", f"{run}/download/predictions.csv")
    table = list(csv.DictReader(io.StringIO(answer.body.decode("utf-8-sig"), newline="")))
    assert [row["answer"] for row in table] == [*("'" + text for text in texts[:-2]), *texts[-2:]]
    assert {row["loss"] for row in table} == {"-1.5"}
    assert answer.headers["X-Content-Type-Options"] == "nosniff"
