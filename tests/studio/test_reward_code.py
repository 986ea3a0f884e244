"""The studio starts no reward program, whoever names it."""

from harness import shardtune
from rollouts import SAMPLING

from studio import SHORT, overrides


def test_a_request_may_name_only_built_in_rewards(served):
    grpo = SHORT | dict(setting.split("=") for setting in SAMPLING)
    for key, value in [("objective.reward_command", "touch started"), ("objective.reward", ["json", "mine.py:f"])]:
        refusal = served.post("/api/runs", {"settings": grpo | {key: value}}, status=400)
        assert refusal["param"] == key and "train from the command line" in refusal["message"]
    rewards = {"objective.reward": ["length", "json"], "objective.reward_weights": [1, 0.5]}
    served.wait_for(served.submit("built in", grpo | rewards), "finished")


def test_a_found_run_with_a_command_is_not_resumed(served):
    command = "objective.reward_command=touch started"
    shardtune("train", *overrides(SHORT), *SAMPLING, command, "output=found", status=1, cwd=served.workspace)
    (served.workspace / "started").unlink()
    run = f"/api/runs/{served.runs()['found']['id']}"
    served.post(f"{run}/resume")
    assert "which the studio" in " ".join(served.wait_for(run, "failed")["error"].split())
    assert not (served.workspace / "started").exists()
