"""A run's output folder, as an object."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from ._errors import InputError


class Run:
    """A training run. `train` returns one, and `Run("runs/mine")` opens an earlier one.

    It may be given wherever a model is taken. Its properties read the folder each time.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder: Path = Path(folder).expanduser().absolute()
        """The output folder."""
        if not (self.folder / "run.json").is_file():
            raise InputError(f"{folder} holds no run; name a run's output folder")

    @property
    def result(self) -> Path:
        """The folder of the trained model or adapter, which transformers or PEFT can load."""
        for name in ("adapter", "model"):
            if (self.folder / name).is_dir():
                if self._has_gone_past(name):
                    warnings.warn(
                        f"{self.folder} has trained on since it saved its result; finish the run", stacklevel=2
                    )
                return self.folder / name
        raise InputError(f"the run in {self.folder} has no result yet; train it further, or export its checkpoint")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """A dict for each step, with `step`, `loss`, `grad_norm`, `lr` and more: the lines of metrics.jsonl."""
        return self._lines("metrics.jsonl")

    @property
    def validations(self) -> list[dict[str, Any]]:
        """A dict for each validation, with `step`, `loss` and the other metrics: the lines of eval.jsonl."""
        return self._lines("eval.jsonl")

    @property
    def finished(self) -> bool:
        """False if the run was interrupted or a callback stopped it, so that the same call would continue it."""
        return json.loads((self.folder / "run.json").read_bytes()).get("finished") is True

    def _has_gone_past(self, result: str) -> bool:
        for event in reversed(self._lines("events.jsonl")):
            if event["event"] == "save" and Path(event.get("path", "")).name == result:
                return False
            if event["event"] == "resume":
                return True
        return False

    def _lines(self, name: str) -> list[dict[str, Any]]:
        file = self.folder / name
        # What follows the last line break is still being written.
        return [json.loads(line) for line in file.read_bytes().split(b"\n")[:-1]] if file.exists() else []

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"
