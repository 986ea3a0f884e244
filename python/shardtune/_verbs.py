"""The public functions, each of which is one command of the program."""

import json
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeAlias

from ._callbacks import Event, Metric, Responder, take_metrics
from ._data import data_section, has_splits, stored, stored_briefly
from ._errors import InputError
from ._process import call
from ._rewards import take_rewards
from ._rows import is_a
from ._run import Run
from ._samples import Samples
from ._settings import flatten, options, overrides, positional

Place: TypeAlias = str | os.PathLike[str]
"""A path, a Hub id or a `Run`."""
Data: TypeAlias = Place | Iterable[Any]
"""A path, a list of dicts, a DataFrame, a `datasets.Dataset` or `DatasetDict`, or a recipe's `data` section."""
AnyMetric: TypeAlias = str | Metric | Callable[..., Any]
Metrics: TypeAlias = AnyMetric | Sequence[AnyMetric] | Mapping[str, Metric | Callable[..., Any]]


def train(
    model: Place | None = None,
    data: Data | None = None,
    *,
    recipe: Place | None = None,
    callbacks: Callable[[Event], object] | Iterable[Callable[[Event], object]] | None = None,
    metrics: Metrics | None = None,
    nproc: int | str | None = None,
    max_restarts: int | None = None,
    local_replicas: int | None = None,
    profile: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Fine-tunes a model. Repeating the call continues a run that was stopped, or finds that it has finished.

    Args:
        model: A Hub id, a folder, or a `Run` to train further.
        data: A path or Hub id, a list of dicts, a DataFrame, a `datasets.Dataset` or a `DatasetDict`. A dict is the
            recipe's `data` section, whose `train` and `validation` may be any of those.
        recipe: A recipe file, shardtune's or another tool's, which the other arguments override.
        callbacks: Functions or `Callback`s that get an `Event` for each step and validation, and may stop the run.
        metrics: Functions of the validation's answers, `Metric`s, or names of built-in metrics. A dict names them.
        nproc: The number of ranks.
        max_restarts: How often to restart when a rank dies.
        local_replicas: Trains this many fault-tolerant replicas of `nproc` ranks.
        profile: Reports where the time goes.
        quiet: Shows only warnings.
        **settings: Recipe keys, as in `output="runs/mine", lora={"rank": 8}, train={"epochs": 2}`. The list in
            `objective={"name": "grpo", "reward": [...]}` may hold reward functions with TRL's signature.

    Raises:
        InputError: For a setting, a model or data that you must correct.
        RunError: For any other failure. A reward function's exception is its `__cause__`.
        KeyboardInterrupt: Once a checkpoint is saved, like any exception of a callback or a metric.
    """
    if os.environ.get("RANK", "0") != "0" and "WORLD_SIZE" in os.environ:
        raise InputError("train() starts its own ranks; run the script with plain `python`, and pass nproc=N")
    flat = _recipe_keys(model, data, settings)
    responder = Responder(callbacks, take_metrics(flat, metrics), take_rewards(flat))
    # With --nnodes, the program leaves alone what a Slurm job or another launcher has put in the environment.
    flags = options(nnodes=1, nproc=nproc, max_restarts=max_restarts, local_replicas=local_replicas, profile=profile)
    output = positional("output", flat.get("output", "auto"))
    start = Path.cwd()  # A callback may change it.
    with stored(flat, Path("runs" if output == "auto" else output) / ".data", lambda: responder.was_asked) as in_files:
        result = call(["train", *flags, *_recipe_words(recipe, in_files)], quiet=quiet, responder=responder)
    return Run(start / Path(result.removesuffix("\n")).parent)


def plan(
    model: Place | None = None,
    data: Data | None = None,
    *,
    recipe: Place | None = None,
    nproc: int | None = None,
    nnodes: int | None = None,
    local_replicas: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Predicts a run's layout, memory and time without its weights. The arguments are those of `train`.

    Returns:
        What `shardtune plan --json` prints: `fits`, `obstacle`, `peak_host_bytes`, `steps`, `seconds` and more.
    """
    flat = _recipe_keys(model, data, settings)
    responder = Responder(metrics=take_metrics(flat, flat.pop("metrics", None)), rewards=take_rewards(flat))
    flags = options(json=True, nproc=nproc, nnodes=nnodes, local_replicas=local_replicas)
    with stored_briefly(flat) as in_files:
        printed = call(["plan", *flags, *_recipe_words(recipe, in_files)], quiet=quiet, responder=responder)
    return dict(json.loads(printed))


def samples(
    model: Place | None = None,
    data: Data | None = None,
    *,
    recipe: Place | None = None,
    offset: int = 0,
    quiet: bool = True,
    **settings: Any,
) -> Samples:
    """Shows five training samples, from `offset` on, and what is trained in them. It needs only the tokenizer.

    The other arguments are those of `train`.
    """
    flat = _recipe_keys(model, data, settings)
    responder = Responder(rewards=take_rewards(flat))
    with stored_briefly(flat) as in_files:
        words = ["data", *options(report=True, offset=offset), *_recipe_words(recipe, in_files)]
        printed = call(words, quiet=quiet, responder=responder)
    return Samples(json.loads(printed))


def evaluate(
    model: Place,
    data: Data | None = None,
    *,
    metrics: Metrics | None = None,
    predictions: Place | None = None,
    reference: Place | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, float]:
    """Scores a model.

    Args:
        model: A `Run`, a Hub id, or the folder of a model, an adapter, a run or a checkpoint.
        data: The rows to score, in any form that `train` takes. The default is a run's own validation data.
        metrics: As for `train`.
        predictions: A file to write each sample's prediction to, as JSON lines.
        reference: The model that DPO compares with, if it is not the one that the run started from.
        quiet: Shows only warnings.
        **settings: Recipe keys, as in `eval={"max_tokens": 64}`.

    Returns:
        `loss`, or for GRPO `reward`, and the other metrics, by name.
    """
    flat = flatten({**settings, "data": data_section(data, "validation")})
    responder = Responder(metrics=take_metrics(flat, metrics), rewards=take_rewards(flat))
    flags = options(json=True, predictions=predictions, reference=reference)
    with stored_briefly(flat) as in_files:
        words = ["eval", *flags, positional("model", model), *overrides(in_files)]
        return dict(json.loads(call(words, quiet=quiet, responder=responder)))


def generate(
    model: Place,
    prompt: Data | None = None,
    *,
    data: Data | None = None,
    system: str | None = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Sequence[str] | None = None,
    raw: bool = False,
    batch: int | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Any:
    """Answers one prompt or many, or labels them if the model is a classifier. Each call loads the model.

    Args:
        model: A `Run`, a Hub id, or the folder of a model, an adapter, a run or a checkpoint.
        prompt: A text, or a chat as a list of messages. Or several: a list of those, or rows.
        data: Rows in any form that `train` takes, in place of `prompt`. A dict is the recipe's `data` section.
        system: A system message.
        max_tokens: The most tokens in an answer. The default is 256.
        temperature: Samples at this temperature. The default is to take the likeliest token.
        top_k: Samples among this many of the likeliest tokens.
        top_p: Samples among the fewest tokens that have this probability together.
        repetition_penalty: Above 1, makes the tokens so far less likely.
        seed: The same seed samples the same text.
        stop: Ends an answer before this text, or any of these.
        raw: Continues each prompt as it is, without the chat template.
        batch: The most rows that are answered at once.
        quiet: Shows only warnings.
        **settings: Recipe keys, as in `parallel={"offload": "disk"}`.

    Returns:
        The answer to one prompt, or a list of the answers in the rows' order. There, a row that is empty or too long
        gets None, with a warning.
    """
    flags = options(system=system, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p)
    flags += options(repetition_penalty=repetition_penalty, seed=seed, stop=stop, raw=raw, batch=batch)
    if has_splits(data) or has_splits(prompt):
        raise InputError("generate() answers one split of a DatasetDict; pick it, as in data=splits['test']")
    flat = flatten({**settings, "data": data_section(data, "train")})
    if (prompt is None) == ("data.train" not in flat):
        raise InputError("generate() answers either `prompt` or the rows of `data`; give one of them")
    if isinstance(prompt, list | tuple) and not prompt:
        return []
    is_one = isinstance(prompt, str) or _is_chat(prompt)
    if prompt is not None:
        flat["data.train"] = _prompt_rows([prompt] if is_one else prompt)
    with stored_briefly(flat) as in_files:
        flags += options(input=in_files.pop("data.train"))
        words = ["generate", *flags, positional("model", model), *overrides(in_files)]
        printed = call(words, quiet=quiet or is_one)
    lines = [json.loads(line) for line in printed.split("\n")[:-1]]
    faults = [line["error"] for line in lines if "error" in line]
    if faults and is_one:
        raise InputError(faults[0].partition(": ")[2])
    if faults:
        warnings.warn(f"some rows got None as their answer, the first at {faults[0]}", stacklevel=2)
    return lines[0]["answer"] if is_one else [line["answer"] for line in lines]


def export(
    model: Place,
    out: Place,
    *,
    format: Literal["hf", "peft", "gguf"] | None = None,
    dtype: str | None = None,
    base: Place | None = None,
    device: str | None = None,
    max_shard_size: int | str | None = None,
    quiet: bool = False,
) -> Path:
    """Writes a model as a Hugging Face folder with any adapter merged in, as an adapter, or as a GGUF file.

    Args:
        model: A `Run`, or the folder of a model, an adapter, a run or a checkpoint.
        out: A new folder, or for GGUF a new file.
        format: The default is "gguf" if `out` ends in .gguf, and otherwise "hf".
        dtype: fp32, bf16 or fp16, or for GGUF also a type such as q8_0 or q4_k_m. The default is the model's own.
        base: Where the base model is, if it has moved.
        device: Where to merge: "cpu" or "cuda".
        max_shard_size: The largest file, as in "5GB".
        quiet: Shows only warnings.

    Returns:
        The folder or file that was written.
    """
    flags = options(format=format, dtype=dtype, base=base, device=device, max_shard_size=max_shard_size)
    printed = call(["export", *flags, positional("model", model), positional("out", out)], quiet=quiet)
    return Path(printed.removesuffix("\n")).absolute()


def push(
    model: Place,
    repo: str,
    *,
    public: bool = False,
    only_new: bool = False,
    message: str | None = None,
    merge: bool = False,
    dtype: str | None = None,
    base: Place | None = None,
    device: str | None = None,
    max_shard_size: int | str | None = None,
    staging_dir: Place | None = None,
    connections: int | None = None,
    quiet: bool = False,
) -> str:
    """Uploads a run as a whole model, or a folder or file as it is, to the Hugging Face Hub.

    The token comes from HF_TOKEN, or from `hf auth login`.

    Args:
        model: A `Run`, a checkpoint, any other folder or one file. `run.result` sends an adapter by itself.
        repo: "owner/name", which is created if need be.
        public: Makes a new repository public, or allows one that is.
        only_new: Sends nothing to a repository that exists.
        message: The commit's message.
        merge: Sends an adapter's folder merged into its base, as a run is.
        dtype: As for `export`, like `base`, `device` and `max_shard_size`.
        staging_dir: Where one shard at a time is made.
        connections: How many parts to send at once.
        quiet: Shows only warnings.

    Returns:
        The address of what was uploaded.
    """
    flags = options(public=public, only_new=only_new, message=message, merge=merge, dtype=dtype, base=base)
    flags += options(device=device, max_shard_size=max_shard_size, staging_dir=staging_dir, connections=connections)
    return call(["push", *flags, positional("model", model), positional("repo", repo)], quiet=quiet).removesuffix("\n")


def _recipe_keys(model: Place | None, data: Data | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    named = None if model is None else positional("model", model)
    return flatten({"model": named, "data": data_section(data, "train"), **settings})


def _recipe_words(recipe: Place | None, settings: Mapping[str, Any]) -> list[str]:
    return ([] if recipe is None else [positional("recipe", recipe)]) + overrides(settings)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and all(isinstance(item, Mapping) and "role" in item for item in prompt)


def _prompt_rows(prompts: Any) -> Any:
    # A Series or an array has one dimension, and a Column is that of a datasets.Dataset.
    if not (
        isinstance(prompts, list | tuple | Iterator) or getattr(prompts, "ndim", 0) == 1 or is_a(prompts, "Column")
    ):
        return prompts
    return (
        item if isinstance(item, Mapping) else {"messages" if _is_chat(item) else "prompt": item} for item in prompts
    )
