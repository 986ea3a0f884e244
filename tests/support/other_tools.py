"""What `convert` makes of another tool's recipe."""

import json
import re
from dataclasses import dataclass

import yaml
from harness import shardtune, unwrapped

FATES = {"with no effect on the result": "no effect"}


def flatten(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[:-1]: tree}
    return {path: value for key, inner in tree.items() for path, value in flatten(inner, f"{prefix}{key}.").items()}


def keys_in(tree, prefix=""):
    """As a report names them, with the maps in a list numbered."""
    if isinstance(tree, list) and any(isinstance(item, dict) for item in tree):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        return {prefix[:-1]}
    return {path for key, inner in tree.items() for path in keys_in(inner, f"{prefix}{key}.")}


def samples_of_recipe(*words):
    return [json.loads(line) for line in shardtune("data", *words, "--json").stdout.splitlines()]


@dataclass
class Converted:
    text: str
    native: dict  # By the keys' full names.
    fates: dict  # Likewise, of the foreign keys.
    stderr: str

    def has(self, expected):
        assert {key: self.native[key] for key in expected} == expected
        return True


def convert(*arguments, **options):
    finished = shardtune("convert", *arguments, **options)
    finished.stdout = finished.stdout.replace("=\n#       ", "=").replace("\n#       ", " ")
    finished.stderr = unwrapped(finished.stderr)
    fates = {}
    for fate, lines in re.findall(r"^# Keys (.*):\n((?:#   .*\n)+)", finished.stdout, re.M):
        for key in re.findall(r"^#   ([^=]*)=", lines, re.M):
            assert key not in fates
            fates[key] = FATES.get(fate, fate)
    return Converted(finished.stdout, flatten(yaml.safe_load(finished.stdout)), fates, finished.stderr)


def refusal(*arguments, **options):
    finished = shardtune("convert", *arguments, status=2, **options)
    assert finished.stdout == ""
    return finished.stderr
