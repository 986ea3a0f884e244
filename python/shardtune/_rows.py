"""Turns a table in memory into JSON lines. Tables are known by their methods, so that no library is imported."""

import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

from ._errors import InputError


def is_a(value: object, name: str) -> bool:
    """Whether its class, or a base of that, has this name."""
    return any(base.__name__ == name for base in type(value).__mro__)


def json_lines(table: Any, name: str) -> Iterator[bytes]:
    """A line for each row. `name` is the table's in messages."""
    index = -1
    for index, row in enumerate(_rows(table, name)):
        if not isinstance(row, Mapping):
            raise InputError(f"{name}[{index}] is a {type(row).__name__}; make each row a dict, as in {{'text': ...}}")
        cells = {}
        for column, cell in row.items():
            try:
                cells[str(column)] = _plain(cell)
            except TypeError as error:
                raise InputError(f"{name}[{index}][{column!r}] holds {error}; make it text, or leave it out") from None
        try:
            yield json.dumps(cells, ensure_ascii=False).encode() + b"\n"
        except UnicodeEncodeError:
            raise InputError(f"{name}[{index}] has half of a surrogate pair, which is no text; remove it") from None
    if index < 0:
        raise InputError(f"{name} has no rows; give at least one")


def class_names(table: Any) -> dict[str, list[str]]:
    """The names of each ClassLabel column of a `datasets.Dataset`, which JSON has no place for."""
    features = _features(table) if hasattr(table, "to_parquet") else {}
    return {column: list(feature.names) for column, feature in features.items() if is_a(feature, "ClassLabel")}


def _features(table: Any) -> dict[str, Any]:
    """The column types of a `datasets.Dataset`. There are none for another table, or if a transform makes the rows."""
    features = getattr(table, "features", None)
    if not isinstance(features, dict) or not is_a(features, "Features"):
        return {}
    return {} if getattr(table, "format", {}).get("type") == "custom" else features


def _rows(table: Any, name: str) -> Iterable[Any]:
    if is_a(table, "DataFrame") and hasattr(table, "iloc"):
        columns = [str(column) for column in table.columns]
        if repeated := [column for column in columns if columns.count(column) > 1]:
            raise InputError(f"{name} has two columns named {repeated[0]!r}; rename one")
        # By columns, as a row of pandas has one type for all its numbers.
        cells = zip(*(table.iloc[:, i].array for i in range(len(columns))), strict=True)
        return (dict(zip(columns, row, strict=True)) for row in cells)
    if is_a(table, "DataFrame") and hasattr(table, "to_dicts"):  # Polars
        return list(table.to_dicts())
    if hasattr(table, "to_pylist"):  # Arrow
        return list(table.to_pylist())
    if features := _features(table):
        rows = table.with_format(None)
        return ({column: _unpadded(cell, features.get(column)) for column, cell in row.items()} for row in rows)
    if not isinstance(table, Iterable) or isinstance(table, Mapping | bytes):
        raise InputError(
            f"{name} is a {type(table).__name__}; give a path, a list of dicts, a DataFrame or a datasets.Dataset"
        )
    return table


def _unpadded(cell: Any, feature: Any) -> Any:
    """Arrow gives all structs of a column the same keys, and templates ask whether a message has `tool_calls`."""
    if isinstance(cell, list) and hasattr(feature, "feature"):
        return [_unpadded(item, feature.feature) for item in cell]
    if isinstance(cell, list) and isinstance(feature, list):  # As datasets 3 describes a list of structs.
        return [_unpadded(item, feature[0]) for item in cell]
    if not isinstance(cell, dict) or not isinstance(feature, dict):
        return cell
    content = "content" if "role" in cell else "value" if "from" in cell else None
    return {key: _unpadded(own, feature.get(key)) for key, own in cell.items() if own is not None or key == content}


def _plain(value: Any) -> Any:
    """The value in JSON's types. Raises TypeError with what it is, if it has no spelling."""
    if isinstance(value, Enum):
        return _plain(value.value)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, Mapping):
        return {str(key): _plain(own) for key, own in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime) and value.tzinfo is None and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, Decimal | UUID | timedelta) or is_a(value, "Period") or is_a(value, "Interval"):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise TypeError("binary data that is not UTF-8") from None
    if not hasattr(value, "tolist"):
        raise TypeError(f"a value of the type {type(value).__name__}")
    # What is left is NumPy's or PyTorch's.
    if is_a(value, "ndarray") and value.ndim > 0 and value.dtype.kind in "fmM":
        return [_plain(item) for item in value]
    if is_a(value, "floating"):
        return _plain(float(str(value)))  # Widened, a float32's 0.1 would be 0.10000000149.
    if is_a(value, "datetime64") or is_a(value, "timedelta64"):
        return _plain(value.astype(f"{value.dtype.kind}8[us]").item())  # In nanoseconds, it would be an integer.
    return _plain(value.tolist())
