"""Finds the tables in memory among a call's data, and stores them as files that only the user can read."""

import filecmp
import hashlib
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ._errors import InputError
from ._rows import class_names, is_a, json_lines
from ._settings import SOURCE_KEYS

_SPLITS = {"data.train": ("train",), "data.validation": ("validation", "test")}


def data_section(data: Any, role: str) -> Any:
    """The `data` argument as a recipe's section. Unless it is one already, it is that section's `role`."""
    if has_splits(data):
        # Never the test split, on which no step must be chosen unless the caller says so.
        has_validation = role == "train" and "validation" in data
        return {role: data, "validation": data} if has_validation else {role: data}
    if data is None or isinstance(data, Mapping):
        return data
    if isinstance(data, list | tuple) and data and isinstance(data[0], Mapping):
        return {role: iter(data)}  # Rows, even if they have a column named `path` as the entries of a mix do.
    return {role: data}


@contextmanager
def stored(
    settings: Mapping[str, Any], folder: Path, is_in_use: Callable[[], bool] = lambda: False
) -> Iterator[dict[str, Any]]:
    """Yields the flat `settings` with a file in `folder` for each table.

    The files are named after the contents of them all, and so is a run's default output. They stay, unless the call is
    refused before `is_in_use` holds.
    """
    store = _Store(folder.absolute())
    try:
        staged = {key: _replace_tables(key, settings[key], store.add) for key in SOURCE_KEYS if key in settings}
        store.publish()
        yield {**settings, **staged}
    except InputError:
        if not is_in_use():
            store.undo()
        raise
    finally:
        store.remove_drafts()


@contextmanager
def stored_briefly(settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Likewise, for a call that leaves nothing that would name the files."""
    with tempfile.TemporaryDirectory(prefix="shardtune-") as folder, stored(settings, Path(folder)) as in_files:
        yield in_files


def has_splits(data: object) -> bool:
    return is_a(data, "DatasetDict") or is_a(data, "IterableDatasetDict")


def _replace_tables(key: str, source: Any, add: Callable[[Any, str], os.PathLike[str]]) -> Any:
    if isinstance(source, str | os.PathLike | int | float) or getattr(source, "shape", None) == ():
        return source
    if has_splits(source):
        for split in _SPLITS[key]:
            if split in source:
                return add(source[split], key)
        raise InputError(f"{key} has no split named {' or '.join(_SPLITS[key])}; pick one of {', '.join(source)}")
    if isinstance(source, Mapping) and "path" in source:
        return {**source, "path": _replace_tables(key, source["path"], add)}
    is_list = isinstance(source, list | tuple) and len(source) > 0
    if is_list and all("path" in item for item in source if isinstance(item, Mapping)):
        return [_replace_tables(key, item, add) for item in source]
    return add(source, key)


class _File:
    """A table's file, whose name is known only once all tables have been read."""

    def __init__(self, path: Path, ending: str) -> None:
        self.path = path
        self.ending = ending

    def __fspath__(self) -> str:
        return str(self.path)


class _Store:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._digest = hashlib.sha256()
        self._files: list[_File] = []
        self._drafts: list[Path] = []
        self._new_files: list[Path] = []
        self._new_folders = [path for path in (folder, *folder.parents) if not os.path.exists(path)]

    def add(self, table: Any, key: str) -> _File:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(suffix=".partial", dir=self._folder)  # With the mode 0600.
        except OSError as error:
            raise InputError(f"cannot store {key} in {self._folder}: {error.strerror}; choose another output") from None
        self._drafts.append(Path(draft))
        classes = class_names(table)
        self._digest.update(json.dumps([key, classes]).encode())
        with open(descriptor, "wb") as file:
            for line in json_lines(table, key):
                self._digest.update(line)
                if not classes:
                    file.write(line)
            if classes:
                table.to_parquet(file)
        mark = f"-{key.removeprefix('data.')}-{len(self._files)}" if self._files else ""
        self._files.append(_File(Path(draft), mark + (".parquet" if classes else ".jsonl")))
        return self._files[-1]

    def publish(self) -> None:
        for file in self._files:
            draft, file.path = file.path, self._folder / f"rows-{self._digest.hexdigest()[:12]}{file.ending}"
            if not file.path.exists():
                self._new_files.append(file.path)
            elif filecmp.cmp(draft, file.path, shallow=False):
                continue  # The token cache knows this file.
            draft.replace(file.path)
        self.remove_drafts()

    def remove_drafts(self) -> None:
        for draft in self._drafts:
            draft.unlink(missing_ok=True)

    def undo(self) -> None:
        self.remove_drafts()
        for file in self._new_files:
            file.unlink(missing_ok=True)
        for folder in self._new_folders if self._drafts else []:
            with suppress(OSError):
                folder.rmdir()
