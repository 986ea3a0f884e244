"""Real torchtune, in a process of its own: `real_torchtune.py SAMPLES.jsonl RECIPE --config FILE [overrides]`.

It writes the config's samples, and runs the recipe as `tune run` does.
"""

import json
import os
import runpy
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType, SimpleNamespace

from harness import unavailable


def configs_folder():
    try:
        return Path(metadata.distribution("torchtune").locate_file("recipes/configs"))
    except metadata.PackageNotFoundError:
        unavailable("needs torchtune")


def kd_losses():
    """The module of its distillation losses, which needs nothing else of the package."""
    return SimpleNamespace(**runpy.run_path(str(configs_folder().parents[1] / "torchtune/modules/loss/kd_losses.py")))


def tune_run(recipe, config, output, *overrides):
    """The samples, and the logged values of each step."""
    configs_folder()
    samples = output.with_suffix(".jsonl")
    command = [sys.executable, __file__, samples, recipe, "--config", config, f"output_dir={output}", *overrides]
    finished = subprocess.run(
        command, capture_output=True, text=True, timeout=600, env=os.environ | {"OMP_NUM_THREADS": "1"}
    )
    assert finished.returncode == 0, finished.stderr
    lines = [line.split("|")[1].split() for file in output.glob("logs/log_*.txt") for line in file.open()]
    steps = [{name: float(value) for name, value in (pair.split(":") for pair in line)} for line in lines]
    return [json.loads(line) for line in samples.open()], steps


class Unused:
    def __init__(self, *arguments):
        pass

    def __call__(self, function):
        return function


class AbsentModule(ModuleType):
    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return "0.10.0" if name == "__version__" else Unused


def main():
    # torchtune imports, for quantisation alone, parts of torchao that the version beside it has moved.
    for name in ("", ".dtypes", ".dtypes.nf4tensor", ".quantization", ".quantization.qat", ".quantization.qat.linear"):
        sys.modules[f"torchao{name}"] = AbsentModule(f"torchao{name}")
    from torchtune import config

    _, samples, recipe, *arguments = sys.argv
    sys.argv = [recipe, *arguments]

    def write_samples(settings):
        rows = config.instantiate(settings.dataset, config.instantiate(settings.tokenizer))
        with open(samples, "w") as file:
            for row in map(rows.__getitem__, range(len(rows))):
                print(json.dumps({name: [int(value) for value in values] for name, values in row.items()}), file=file)

    try:
        config.parse(write_samples)()
    except SystemExit:
        runpy.run_path(str(configs_folder().parent / f"{recipe}.py"), run_name="__main__")


if __name__ == "__main__":
    main()
