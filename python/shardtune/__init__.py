"""Fine-tunes language models.

    import shardtune

    run = shardtune.train(model="HuggingFaceTB/SmolLM2-135M-Instruct", data=rows, lora={"rank": 8})
    print(shardtune.generate(run, "What is the capital of France?"))

Each function runs the `shardtune` program in a process of its own. Their further keyword arguments are the keys of a
recipe, with a dict for each section.
"""

from ._callbacks import Callback, Event, Metric
from ._errors import Error, InputError, RunError, Stopped
from ._process import call as _call
from ._run import Run
from ._samples import Sample, Samples
from ._verbs import evaluate, export, generate, plan, push, samples, train

__all__ = [
    "Callback",
    "Error",
    "Event",
    "InputError",
    "Metric",
    "Run",
    "RunError",
    "Sample",
    "Samples",
    "Stopped",
    "evaluate",
    "export",
    "generate",
    "plan",
    "push",
    "samples",
    "train",
]

__version__: str


def __getattr__(name: str) -> str:
    # The version is the program's, and asking for it would slow every import.
    if name == "__version__":
        return _call(["--version"], quiet=True).split()[1]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
