"""The trackers' own programs, servers on the loopback interface that stand in for them, and runs that report."""

import gzip
import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

from harness import ROOT, shardtune, unavailable
from processes import training, wait_until
from reference import read_lines

STEPS = 12


def tracker_program(name):
    if not os.environ.get("SHARDTUNE_TRACKERS_ENV"):
        unavailable("needs the environment of envs/trackers.yml, in the folder that SHARDTUNE_TRACKERS_ENV names")
    return str(Path(os.environ["SHARDTUNE_TRACKERS_ENV"]) / "bin" / name)


def isolate(patch, home):
    """No setting, key or proxy of the machine's reaches a tracker, and no tracker reaches beyond the machine."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")) or name.lower() in ("http_proxy", "https_proxy", "all_proxy"):
            patch.delenv(name)
    patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    patch.setenv("WANDB_ERROR_REPORTING", "false")
    patch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        patch.setenv(name, str(home))
    patch.setenv("NETRC", str(home / "netrc"))


@contextmanager
def reader():
    """Yields a function that calls those of tests/report/read_back.py by name."""
    command = [tracker_program("python"), ROOT / "tests/report/read_back.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def read(*call):
            print(json.dumps(list(map(str, call))), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield read


@contextmanager
def stand_in(reply):
    """Yields a server whose `reply(request)` gives a status and a body. It may wait for `request.closing`."""
    served = SimpleNamespace(reply=reply, requests=[])
    closing = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            request = SimpleNamespace(
                method=self.command, path=self.path, headers=self.headers, body=body, closing=closing
            )
            served.requests.append(request)
            status, answer = served.reply(request)
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(answer)))
                self.end_headers()
                self.wfile.write(answer)

        def do_GET(self):
            self.do_POST()

        def do_PUT(self):
            self.do_POST()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        served.url = f"http://127.0.0.1:{server.server_port}"
        try:
            yield served
        finally:
            closing.set()
            server.shutdown()


def overloaded(_):
    return 503, b"try later"


def hanging(request):
    request.closing.wait()
    return 503, b""


class ReportingRun:
    """A run of the tiny model that validates and saves every four steps."""

    def __init__(self, model, data, folder, *settings):
        self.output, self.drills = folder / "run", folder / "drills"
        self.drills.mkdir()
        self.arguments = [f"model={model}", f"data.train={data}", f"output={self.output}", f"train.steps={STEPS}"]
        self.arguments += [
            "train.batch=2",
            "data.validation=0.1",
            "train.eval_every=4",
            "checkpoint.every=4",
            *settings,
        ]

    def train(self, *more, env=None, **options):
        env = {"SHARDTUNE_DRILL": self.drills} | (env or {})
        return shardtune("train", *self.arguments, *more, env=env, **options).stderr

    @contextmanager
    def held(self, drill, *more, env=None):
        """Yields the process once it stalls at `drill`, as in forward:7. It goes on when the block ends."""
        (self.drills / f"hold:{drill}").touch()
        with training(*self.arguments, *more, env={"SHARDTUNE_DRILL": str(self.drills)} | (env or {})) as process:
            wait_until(lambda: process.poll() is not None or any(self.drills.glob("held:*")))
            assert process.poll() is None, process.stderr.read()
            yield process
            for marker in self.drills.glob("held:*"):
                marker.unlink()
            process.messages = process.stderr.read()
            process.wait()

    def curves(self, folder=""):
        """As a tracker should have them, but for the seconds, which differ when a step is taken again."""
        curves = {}
        for section, log in (("train", "metrics.jsonl"), ("eval", "eval.jsonl")):
            for line in read_lines(self.output / folder / log):
                for name in line.keys() - {"step", "seconds", "result"}:
                    points = curves.setdefault(f"{'result' if 'result' in line else section}/{name}", [])
                    points.append([line["step"], line[name]])
        return curves
