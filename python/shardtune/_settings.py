"""Spells keyword arguments as `key=value` overrides, which the program takes literally and not as YAML."""

import json
import os
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from typing import Any

from ._errors import InputError

SOURCE_KEYS = ("data.train", "data.validation")
_REWARD_KEYS = ("objective.reward", "objective.reward_command")
# These take one text or a list, whose items may be quoted. Other lists hold plain names or numbers.
_TEXT_LIST_KEYS = (*SOURCE_KEYS, "data.prompt", "data.label", "data.rename", "data.replace", *_REWARD_KEYS)
# These are lists of OLD=NEW, and may be given as a dict.
_PAIR_KEYS = ("data.rename", "data.replace")
# In these the program reads a backslash as an escape, and `none` as the empty text.
_ESCAPED_KEYS = (
    *_PAIR_KEYS,
    "data.system_prompt",
    "data.default_system",
    "data.prompt_separator",
    "data.system_start",
    "data.prompt_start",
    "data.answer_start",
)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """The settings under their full names, as in `lora.rank`, without those that are None."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        is_section = isinstance(value, Mapping) and key not in (*SOURCE_KEYS, *_PAIR_KEYS, "eval.metrics")
        for inner, own in (flatten(value, key + ".") if is_section else {key: value}).items():
            if own is None:
                continue
            if inner in flat:
                raise InputError(f"{inner} is given twice; keep one")
            flat[inner] = own
    return flat


def overrides(settings: Mapping[str, Any]) -> list[str]:
    """`settings` are flat, and their data is in files."""
    return [f"{key}={_spell(key, _exact(key, value))}" for key, value in settings.items()]


def options(**values: object) -> list[str]:
    """Flags such as `--max-tokens 9`. One that is None or False is left out, and a list repeats its flag."""
    words = []
    for name, value in values.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            words.append(flag)
        elif value is not None and value is not False:
            for item in value if isinstance(value, list | tuple) else [value]:
                words += [flag, _text(name, item)]
    return words


def positional(name: str, value: object) -> str:
    """A path or a Hub id that cannot be taken for a flag."""
    text = os.path.expanduser(_text(name, value))
    return "./" + text if text.startswith("-") else text


def _text(key: str, value: object) -> str:
    if isinstance(value, Enum):
        return _text(key, value.value)
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if not isinstance(value, str | int | float | Decimal) and not hasattr(value, "isoformat"):
        if getattr(value, "shape", None) == ():
            return _text(key, value.tolist())  # type: ignore[attr-defined]
        raise InputError(
            f"{key} holds a value of the type {type(value).__name__}; give a text, a number, a path or a list of "
            "those, and pass rows as data=rows or data={'train': rows, 'validation': others}"
        )
    text = str(value)
    if "\0" in text:
        raise InputError(f"{key} has a null character; remove it")
    return text


def _exact(key: str, value: Any) -> Any:
    """A text, or a list of texts and of a mix's entries, from which the program reads back `value`."""
    if isinstance(value, Mapping) and key in _PAIR_KEYS:
        if any("=" in str(old) for old in value):
            raise InputError(f"{key} cannot replace a text that has an =; change it in the data")
        value = [f"{old}={new}" for old, new in value.items()]
    if getattr(value, "ndim", 0) == 1:
        value = value.tolist()
    if isinstance(value, set | frozenset):
        value = sorted(value)
    if isinstance(value, list | tuple):
        return [_exact_item(key, item) for item in value] or "none"
    return _exact_item(key, value)


def _exact_item(key: str, value: Any) -> Any:
    if isinstance(value, Mapping) and key in SOURCE_KEYS:
        return {name: _exact(f"data.{name}", own) for name, own in value.items() if own is not None}
    text = _text(key, value)
    return (text.replace("\\", "\\\\") or "none") if key in _ESCAPED_KEYS else text


def _spell(key: str, value: Any) -> str:
    if isinstance(value, str) and not (key in _TEXT_LIST_KEYS and value.startswith(("[", "{"))):
        return value
    items = value if isinstance(value, list) else [value]
    # A list of sources that seems to hold a map is read as YAML, which JSON is.
    as_json = json.dumps(items, ensure_ascii=False)
    if key in SOURCE_KEYS and ":" in as_json.partition("{")[2]:
        return as_json
    if key in _TEXT_LIST_KEYS:
        return "[" + ",".join('"' + item.replace('"', '""') + '"' for item in items) + "]"
    for item in items:
        if "," in item or item != item.strip(" '\""):
            raise InputError(f"{key} has {item!r}; give names with no comma, and no space or quote around them")
    return "[" + ",".join(items) + "]"
