"""Drives Weights & Biases' client for wandb.cc, which embeds this script and gives it one line of JSON at a time.

Each line is answered with one. So is the script itself, once the client is loaded.
"""

from __future__ import annotations

import importlib
import json
import os
import queue
import shutil
import signal
import sys
import threading
from pathlib import Path
from typing import Any

Message = dict[str, Any]

# The client would describe this script and its process, which are not the run's.
ONLY_WHAT_IS_LOGGED = {
    "console": "off",
    "save_code": False,
    "disable_git": True,
    "disable_job_creation": True,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class Client:
    def __init__(self) -> None:
        self.wandb = importlib.import_module("wandb")
        self.run: Any = None

    def open(self, request: Message) -> Message:
        usual = self.wandb.setup().settings
        self.run = self.wandb.init(
            id=request["run_id"],
            project=request["project"] or usual.project or "shardtune",
            entity=request["entity"] or None,
            name=request["name"] or usual.run_name or request["folder_name"],
            mode="offline" if request["is_offline"] else None,
            resume=None if request["is_offline"] else "allow",
            config=request["config"],
            allow_val_change=True,
            settings=self.wandb.Settings(**ONLY_WHAT_IS_LOGGED),
        )
        notes = {"run_id": self.run.id, "project": self.run.project, "entity": self.run.entity or ""}
        if not request["is_offline"]:
            return {"notes": notes, "next_step": self.run.step, "place": self.run.url}

        # An offline run cannot be resumed, and syncing two with one id keeps only the second. So this one gets every
        # step, and takes the place of the one before.
        folder = Path(self.run.dir).parent
        for earlier in folder.parent.glob("offline-run-*"):
            if earlier.name == request["offline_folder"] and earlier != folder:
                shutil.rmtree(earlier, ignore_errors=True)
        return {"notes": notes | {"offline_folder": folder.name}, "next_step": 0, "place": str(folder)}

    def log(self, request: Message) -> Message:
        for row in request["rows"]:
            self.run.log(row["figures"], step=row["step"], commit=True)
        return {}

    def finish(self, request: Message) -> Message:
        self.run.summary.update(request["summary"])
        self.run.finish(exit_code=request["exit_code"])
        self.wandb.teardown()
        return {}

    def answer(self, request: Message) -> Message:
        try:
            return {"open": self.open, "log": self.log, "finish": self.finish}[request["do"]](request)
        except Exception as error:
            errors = self.wandb.errors
            return failure(error, is_lasting=isinstance(error, (errors.UsageError, errors.AuthenticationError)))


def failure(error: Exception, is_lasting: bool) -> Message:
    return {"error": " ".join(str(error).split()).rstrip(".") or type(error).__name__, "is_lasting": is_lasting}


def read_requests(requests: queue.SimpleQueue[Message]) -> None:
    for line in sys.stdin:
        requests.put(json.loads(line))
    os._exit(0)  # Nobody is listening, and the client may be waiting for a server.


def main() -> None:
    # Whatever else is printed must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    # A scheduler signals every process of a job, and the steps up to the stop are still to come.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
    threading.Thread(target=read_requests, args=(requests,), daemon=True).start()

    try:
        client = Client()
        answer = {"mode": client.wandb.setup().settings.mode.replace("dryrun", "offline")}
    except ImportError as error:
        fix = "run `pip install wandb`, or set SHARDTUNE_PYTHON to a Python that has it"
        answer = {"error": f"{sys.executable} cannot import wandb ({error}); {fix}", "is_lasting": True}
    except Exception as error:
        answer = failure(error, is_lasting=True)
    while True:
        print(f"\n{json.dumps(answer)}", file=answers)
        request = requests.get()
        answer = client.answer(request)


if __name__ == "__main__":
    main()
