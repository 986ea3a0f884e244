"""A fault in the recipe stops `shardtune train` with status 2 before it looks for the model or the data."""

import pytest
from harness import shardtune

START = "model: ./absent-model\ndata:\n  train: absent.csv\n"


def refusal(tmp_path, recipe, *overrides):
    (tmp_path / "r.yaml").write_text(START + recipe)
    result = shardtune("train", "r.yaml", *overrides, status=2, cwd=tmp_path, env={"HF_HUB_OFFLINE": "1"})
    assert result.stdout == ""
    assert "absent" not in result.stderr
    assert [file.name for file in tmp_path.iterdir()] == ["r.yaml"]
    return result.stderr


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("lora:\n  rnak: 4\n", "line 5: unknown key 'lora.rnak'; the nearest valid key is lora.rank"),
        ("seed: 1\nseed: 2\n", "line 5: seed is already given on line 4"),
        ("train:\n\tbatch: 2\n", "line 5: this line is indented with a tab"),
        ("output: a: b\n", "line 4: invalid YAML"),
    ],
)
def test_a_fault_in_the_file_has_its_line(tmp_path, recipe, message):
    assert f"r.yaml, {message}" in refusal(tmp_path, recipe)


def test_a_misspelt_override_is_quoted(tmp_path):
    message = "override 'lr=1e-4': unknown key 'lr'; the nearest valid key is optimizer.lr"
    assert message in refusal(tmp_path, "", "lr=1e-4")
    assert message in shardtune("train", "lr=1e-4", status=2, cwd=tmp_path).stderr


def test_a_list_is_one_override(tmp_path):
    assert "optimizer.betas is '[0.9,2]'" in refusal(tmp_path, "", "optimizer.betas=[0.9,2]")


@pytest.mark.parametrize("rate", ["1e-5x", ".nan", "-1e-5"])
def test_a_bad_rate_is_refused(tmp_path, rate):
    assert f"r.yaml, line 5: optimizer.lr is '{rate}'" in refusal(tmp_path, f"optimizer:\n  lr: {rate}\n")
    assert f"optimizer.lr is '{rate}'" in refusal(tmp_path, "", f"optimizer.lr={rate}")


def test_help_lists_every_key(tmp_path):
    text = shardtune("train", "--help-all").stdout
    keys = ["model", "revision", "output", "seed", "device"]
    for section in ["data", "train", "optimizer", "lora", "parallel", "checkpoint", "fault_tolerance"]:
        # Giving a section a value lists its keys.
        keys += refusal(tmp_path, "", f"{section}=1").split("one of its keys: ")[1].strip().split(", ")
    assert "optimizer.warmup_steps" in keys
    assert [key for key in keys if f"  {key}" not in text] == []
