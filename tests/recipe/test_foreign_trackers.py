"""Other tools' logger and early-stopping keys."""

import json

import pytest
import yaml
from other_tools import convert

AXOLOTL = {"base_model": "m", "datasets": [{"path": "a/b", "type": "chat_template"}]}
FACTORY = {"model_name_or_path": "m", "do_train": True, "dataset": "rows"}
H2O = {"llm_backbone": "m", "dataset": {"train_dataframe": "a.csv"}, "experiment_name": "trial"}
URL = "http://localhost:5000"


@pytest.fixture
def converted(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").write_text(json.dumps({"rows": {"file_name": "rows.json"}}))

    def convert_config(config, *overrides):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return convert("config.yaml", *overrides, cwd=tmp_path)

    return convert_config


def report_of(result):
    settings = {key.removeprefix("report."): value for key, value in result.native.items() if key.startswith("report.")}
    return {key: value for key, value in settings.items() if value not in ("auto", "none", False)}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (AXOLOTL | {"wandb_project": None, "wandb_name": "trial", "mlflow_tracking_uri": URL}, {}),
        (AXOLOTL | {"wandb_project": "p", "wandb_mode": "disabled"}, {}),
        (
            AXOLOTL | {"wandb_project": "p", "wandb_name": "trial", "wandb_entity": "us", "wandb_mode": "offline"},
            {"to": ["wandb"], "project": "p", "name": "trial", "wandb_entity": "us", "wandb_offline": True},
        ),
        (
            AXOLOTL | {"mlflow_experiment_name": "p", "mlflow_tracking_uri": URL, "use_wandb": True},
            {"to": ["mlflow", "wandb"], "project": "p", "mlflow_url": URL},
        ),
        (FACTORY | {"report_to": "none", "run_name": "trial"}, {}),
        (FACTORY | {"report_to": ["tensorboard", "mlflow"], "run_name": "trial"}, {"to": ["mlflow"], "name": "trial"}),
        (FACTORY | {"report_to": "wandb"}, {"to": ["wandb"]}),
        (
            H2O | {"logging": {"logger": "W&B", "wandb_project": "p", "wandb_entity": ""}},
            {"to": ["wandb"], "project": "p", "name": "trial"},
        ),
        (H2O | {"logging": {"logger": "None", "wandb_project": "p"}}, {}),
    ],
)
def test_logger_keys(converted, config, expected):
    result = converted(config)
    assert report_of(result) == expected and "nothing is sent" not in result.stderr


@pytest.mark.parametrize(
    ("logger", "settings", "expected"),
    [
        ("WandBLogger", ["entity=us"], {"to": ["wandb"], "project": "torchtune", "wandb_entity": "us"}),
        ("MLFlowLogger", [f"tracking_uri={URL}", "run_name=a"], {"to": ["mlflow"], "mlflow_url": URL, "name": "a"}),
        ("CometLogger", [], {}),
    ],
)
def test_torchtunes_loggers(logger, settings, expected):
    overrides = [f"_component_=torchtune.training.metric_logging.{logger}", *settings]
    assert report_of(convert("llama2/7B_full", *(f"metric_logger.{each}" for each in overrides))) == expected


def test_deepspeeds_monitor_adds_to_the_recipes_trackers(converted, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"wandb": {"enabled": True, "team": "us", "project": "p"}}))
    config = FACTORY | {"report_to": "mlflow", "deepspeed": "ds.json"}
    assert report_of(converted(config)) == {"to": ["mlflow", "wandb"], "project": "p", "wandb_entity": "us"}
    assert "to" not in report_of(converted(config, "report.to=none"))


@pytest.mark.parametrize("uri", ["file:./mlruns", "http://me:hunter2@localhost:5000"])
def test_an_address_that_cannot_be_stored_differs_and_is_not_shown(converted, uri):
    result = converted(AXOLOTL | {"use_mlflow": True, "mlflow_tracking_uri": uri, "use_comet": True})
    assert report_of(result) == {"to": ["mlflow"]} and "hunter2" not in result.text + result.stderr
    assert result.fates["mlflow_tracking_uri"] == result.fates["use_comet"] == "differing"


@pytest.mark.parametrize(
    ("config", "patience", "fate"),
    [
        (AXOLOTL | {"early_stopping_patience": 3, "val_set_size": 0.1}, 3, "honoured"),
        (FACTORY | {"early_stopping_steps": 2, "val_size": 0.1}, 2, "honoured"),
        (AXOLOTL | {"early_stopping_patience": 3}, "none", "no effect"),
        (FACTORY | {"early_stopping_steps": 2, "val_size": 0.1, "save_strategy": "no"}, "none", "differing"),
        (FACTORY | {"early_stopping_steps": 2, "val_size": 0.1, "metric_for_best_model": "f1"}, "none", "differing"),
    ],
)
def test_early_stopping(converted, config, patience, fate):
    result = converted(config)
    [key] = [key for key in config if key.startswith("early_stopping")]
    assert (result.native["eval.patience"], result.fates[key]) == (patience, fate)
