"""Calls reward functions as TRL does, for the requests of src/reward/functions.cc.

A request has the function's `name` and `where` it is, and one group's `prompt`, `completions`, `completion_ids`, `row`
and trainer `state`. A reply has `values`, `extra` and `metrics`, or else an `error` and its `fix`. A request whose
`kind` is "find" only asks whether the function is there, and its reply is empty or such an error.

The program holds a copy of this file, which it runs by itself for the functions that a recipe names. So it imports
nothing of the package.
"""

import copy
import functools
import importlib
import importlib.util
import inspect
import json
import math
import os
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from types import ModuleType, SimpleNamespace
from typing import Any


class BadRewardError(Exception):
    """A fault in what a function returns. Its arguments are the cause and the fix."""


def score(function: Callable[..., Any], request: Mapping[str, Any]) -> dict[str, Any]:
    """The reply to a request. Raises what the function raises, or BadRewardError."""
    count = len(request["completions"])
    extra: dict[str, list[Any]] = {}
    metrics: list[tuple[str, float]] = []

    def log_extra(column: str, values: Iterable[Any]) -> None:
        own = [_loggable(value) for value in _listed(values)]
        if len(own) != count:
            raise BadRewardError(f"gave log_extra {len(own)} values for {count} completions", "give one for each")
        extra[_printable(column)] = own

    def log_metric(name: str, value: float) -> None:
        if math.isfinite(value):
            metrics.append((_printable(name), float(value)))

    arguments = {**_columns(request), "log_extra": log_extra, "log_metric": log_metric}
    returned = function(**_accepted_by(function, arguments))
    if inspect.isawaitable(returned):
        returned = _result_of(returned)
    return {"values": _values(returned, count), "extra": extra, "metrics": metrics}


def describe_failure(error: BaseException) -> dict[str, Any]:
    """The reply of a function that has failed."""
    if isinstance(error, BadRewardError):
        return {"error": _printable(error.args[0]), "fix": error.args[1]}
    cause = " ".join(f"raised {type(error).__name__}: {error}".split())[:500].removesuffix(":")
    return {"error": _printable(cause), "fix": "mend the function"}


def _columns(request: Mapping[str, Any]) -> dict[str, Any]:
    texts = request["completions"]
    row = {name: value for name, value in request["row"].items() if name not in ("prompt", "completion")}
    row["prompts"] = request["prompt"]
    is_chat = isinstance(request["prompt"], list)
    return {
        **{name: [copy.deepcopy(value) for _ in texts] for name, value in row.items()},
        "completions": [[{"role": "assistant", "content": text}] for text in texts] if is_chat else texts,
        "completion_ids": request["completion_ids"],
        "trainer_state": SimpleNamespace(**request["state"], is_world_process_zero=True, is_local_process_zero=True),
    }


def _accepted_by(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return arguments
    return {name: value for name, value in arguments.items() if name in parameters}


def _listed(values: Any) -> list[Any]:
    return list(values.tolist() if hasattr(values, "tolist") else values)


def _values(returned: Any, count: int) -> list[float | None]:
    fix = "return a list with a finite number or None for each completion"
    is_scalar = getattr(returned, "ndim", 1) == 0
    if is_scalar or isinstance(returned, (str, bytes, Mapping)) or not isinstance(returned, Iterable):
        raise BadRewardError(f"returned {returned!r:.80}", fix)
    values = _listed(returned)
    if len(values) != count:
        raise BadRewardError(f"returned {len(values)} values for {count} completions", fix)
    for value in values:
        if value is not None and (isinstance(value, str) or not hasattr(value, "__float__")):
            raise BadRewardError(f"gave {value!r:.80}", fix)
        if value is not None and not math.isfinite(value):
            raise BadRewardError(f"gave {'NaN' if math.isnan(value) else float(value)}", fix)
    return [None if value is None else float(value) for value in values]


def _printable(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def _loggable(value: Any) -> Any:
    is_number = isinstance(value, (int, float)) and abs(value) < sys.float_info.max
    return value if value is None or is_number else _printable(value)


@functools.cache
def _event_loop() -> Any:
    """One for all calls, as a client is bound to the loop that it was first used in. A notebook's own is busy."""
    import asyncio  # It would double the time that importing the package takes.

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="shardtune-rewards", daemon=True).start()
    return loop


def _result_of(pending: Awaitable[Any]) -> Any:
    import asyncio

    async def wait() -> Any:
        try:
            return await pending
        except SystemExit as error:  # It would end the loop.
            raise RuntimeError(f"the function called exit({error.code!r})") from error

    future = asyncio.run_coroutine_threadsafe(wait(), _event_loop())
    try:
        return future.result()
    finally:
        future.cancel()


def _import(where: str) -> ModuleType:
    if not where.endswith(".py"):
        sys.path.append(os.getcwd())
        return importlib.import_module(where)
    folder, file = os.path.split(os.path.abspath(where))
    sys.path.insert(0, folder)
    name = file.removesuffix(".py")
    while name in sys.modules:
        name += "_"
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, file))
    if spec is None or spec.loader is None:
        raise ImportError(f"{where} is no Python source")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _function_in(module: ModuleType | Exception, request: Mapping[str, Any]) -> Callable[..., Any]:
    where, name = request["where"], request["name"]
    if isinstance(module, Exception):
        cause = describe_failure(module)["error"]
        raise BadRewardError(f"is in {where}, whose import {cause}", "mend that, or set SHARDTUNE_PYTHON")
    with suppress(AttributeError):
        found: Any = functools.reduce(getattr, name.split("."), module)
        if callable(found):
            return found  # type: ignore[no-any-return]
    raise BadRewardError(f"is no function of {where}", "correct objective.reward")


def _serve(places: Iterable[str]) -> None:
    # What the functions print goes to standard error, and they read nothing.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    modules: dict[str, ModuleType | Exception] = {}
    for where in dict.fromkeys(places):
        try:
            modules[where] = _import(where)
        except Exception as error:
            traceback.print_exc()
            modules[where] = error
    for line in requests:
        request = json.loads(line)
        try:
            function = _function_in(modules[request["where"]], request)
            reply = {} if request["kind"] == "find" else score(function, request)
        except Exception as error:
            if not isinstance(error, BadRewardError):
                traceback.print_exc()
            reply = describe_failure(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _places = sys.argv[1:]
    del sys.argv[1:]
    _serve(_places)
