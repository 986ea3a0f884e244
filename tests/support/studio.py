"""A studio that a test starts, talks to and kills."""

import http.client
import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from harness import BIN
from processes import wait_until

# For the `furnished` workspace.
SHORT = {"model": "models/letters", "data.train": "data/questions.csv", "train.batch": "4", "train.steps": "6"}
ENDLESS = SHORT | {"train.steps": "1000000"}


def overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


def write_questions(path, rows=24):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("question,answer\n" + "".join(f"What is {n} + {n}?,It is {2 * n}.\n" for n in range(rows)))
    return path


class Studio:
    """As a context manager, it ends every process that the studio started. A None in `env` removes that variable."""

    def __init__(self, workspace, *flags, env=None, bind="127.0.0.1:0"):
        self.workspace = Path(workspace)
        self.command = [BIN / "shardtune", "studio", "--bind", bind, "--workspace", self.workspace, *flags]
        self.mark = f"STUDIO_UNDER_TEST={os.getpid()}-{time.monotonic_ns()}"
        merged = os.environ | dict([self.mark.split("=")]) | (env or {})
        self.env = {key: str(value) for key, value in merged.items() if value is not None}
        self.headers = {}
        self.start()

    def start(self):
        self.process = subprocess.Popen(self.command, stdout=subprocess.PIPE, text=True, env=self.env)
        with self.process.stdout as output:
            self.printed = output.readline().strip()
        assert self.printed, "the studio did not start"
        self.port = urlsplit(self.printed).port
        self.url = f"http://127.0.0.1:{self.port}"
        self.command[3] = f"{self.command[3].rpartition(':')[0]}:{self.port}"

    def kill(self):
        self.process.kill()
        self.process.wait()

    def descendants(self, with_reports=False):
        """Those that it started and that still run, whoever their parent now is. Reports come and go unasked."""
        found = []
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_ours = self.mark.encode() in (folder / "environ").read_bytes().split(b"\0")
                if is_ours and (with_reports or (folder / "cmdline").read_bytes().split(b"\0")[1:2] != [b"report"]):
                    found.append(int(folder.name))
        return [process for process in found if process != self.process.pid]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        while processes := self.descendants(with_reports=True):
            for process in processes:
                with suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def request(self, method, path, body=None, headers=None):
        """Sends the path as it is. A dict goes as JSON."""
        connection = self.connect()
        try:
            data = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, path, data, self.headers | (headers or {}))
            response = connection.getresponse()
            return Answer(response.status, response.headers, response.read())
        finally:
            connection.close()

    def call(self, method, path, body=None, status=200, headers=None):
        """Returns the JSON, or if `status` is a failure, its error."""
        answer = self.request(method, path, body, headers)
        assert answer.status == status, f"{method} {path} gave {answer.status}: {answer.body[:2000]}"
        return answer.json() if status == 200 else answer.json()["error"]

    def get(self, path, **options):
        return self.call("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.call("POST", path, body or {}, **options)

    def runs(self):
        return {run["name"]: run for run in self.get("/api/runs")["runs"]}

    def submit(self, name, settings, **request):
        """Returns the run's address."""
        (run,) = self.post("/api/runs", {"name": name, "settings": settings} | request)["runs"]
        return f"/api/runs/{run['id']}"

    def wait_for(self, address, condition):
        """`condition` is a status, or a function of the answer, which is returned."""
        latest = {}

        def holds():
            time.sleep(0.03)
            latest.update(self.get(address))
            reached = condition(latest) if callable(condition) else latest["status"] == condition
            assert reached or latest.get("status") != "failed", latest["error"]
            return reached

        wait_until(holds)
        return latest

    def export(self, run, kind, **body):
        self.post(f"{run}/exports/{kind}", body)
        return self.wait_for(f"{run}/exports", lambda exports: exports[kind]["status"] != "working")[kind]


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
