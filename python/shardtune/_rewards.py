"""The reward functions that are passed in `objective={"reward": [...]}`, and that run in this process."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from ._errors import InputError

Rewards: TypeAlias = Mapping[str, Callable[..., Any]]


def take_rewards(settings: dict[str, Any]) -> Rewards:
    """Replaces each function in the flat settings' `objective.reward` with `python:NAME`, and returns them by name."""
    given = settings.get("objective.reward")
    if not callable(given) and not isinstance(given, list | tuple):
        return {}
    functions: dict[str, Callable[..., Any]] = {}
    entries = []
    for item in [given] if callable(given) else given:
        if isinstance(item, str):
            entries.append(item)
            continue
        if not callable(item) or isinstance(item, type) or hasattr(item, "state_dict"):
            raise InputError(
                f"objective.reward has {item!r:.60}; give the names of built-in rewards, or functions that take "
                "`completions` and return a number for each"
            )
        name = own = _name_of(item)
        for number in range(2, len(functions) + 2):
            name = f"{own}_{number}" if name in functions else name
        functions[name] = item
        entries.append(f"python:{name}")
    settings["objective.reward"] = entries or "auto"
    return functions


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    name = str(getattr(function, "__name__", type(function).__name__))
    return "_".join(re.findall(r"\w+", name)) or "function"
