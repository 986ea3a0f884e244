"""Steps that each double a text end in a refusal, not in all the memory."""

import json

import pytest
from harness import run

DOUBLE = {"type": "Replace", "pattern": {"String": "a"}, "content": "aa"}


@pytest.mark.parametrize(
    "stage",
    [
        {"normalizer": {"type": "Sequence", "normalizers": [DOUBLE] * 50}},
        {"decoder": {"type": "Sequence", "decoders": [DOUBLE | {"content": "a" * 50}] * 50}},
    ],
)
def test_a_pipeline_that_multiplies_its_text(stage, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": {"vocab": {"a": 0}, "merges": []}} | stage))
    request = json.dumps({"encode": ["a"], "decode": [[0]]})
    assert "over 64 times as long" in run("tokenizer_probe", tmp_path, stdin=request, status=2).stderr
