"""`--task` and `--metric`, on every command that takes a model."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import mannwhitneyu
from typer.testing import CliRunner

import outlast
from outlast.cli.app import app

CODE = """
import torch
from sklearn.metrics import roc_auc_score

import outlast


def segmenter():
    model = torch.nn.Conv2d(3, 3, 1, bias=False)
    model.weight.data = torch.eye(3)[..., None, None]
    return model


def autoencoder():
    model = torch.nn.Sequential(torch.nn.Linear(4, 2, bias=False), torch.nn.Linear(2, 4, bias=False))
    model[0].weight.data, model[1].weight.data = torch.eye(2, 4), torch.eye(4, 2)
    return model


class Residuals(outlast.Regression):
    def read(self, output, inputs):
        return output - inputs


def auroc(residuals, is_anomaly):
    return roc_auc_score(is_anomaly, residuals.norm(dim=1))


pixels, residuals = outlast.Segmentation(), Residuals(tolerance=0.5)
"""
# The options that keep each command short, and where its answer has the healthy model's score.
SCORING = {
    "sweep": ("--rates 0.5", lambda answer: answer["healthy"]),
    "harden": ("--fraction 0.2 --methods guard-weights", lambda answer: answer["before"]["clean"]["value"]),
    "lifetime": (
        "--strategies single --horizon 640",
        lambda answer: answer["strategies"]["single"]["healthy_score"],
    ),
}


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("own.py").write_text(CODE)


def run(line):
    words = [*line.split(), "--workers", "1", "--json"]
    return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


@pytest.fixture
def miou():
    """Any of the images in maps.npz give the segmenter this score, as they are all alike."""
    said, truth = np.array([[0, 0, 0], [1, 1, 2]]), np.array([[0, 0, 1], [1, 1, 2]])
    image = np.eye(3)[said].transpose(2, 0, 1)
    np.savez("maps.npz", x=np.stack([image] * 200), y=np.stack([truth] * 200))
    return (2 / 3 + 2 / 3 + 1) / 3


@pytest.fixture
def auroc():
    """The autoencoder's score on alarms.npz. It keeps two features, and anomalies lie in the others."""
    rng, is_anomaly = np.random.default_rng(0), np.arange(600) % 2
    x = rng.normal(size=(600, 4)) * np.where(is_anomaly[:, None], [3, 3, 1, 1], [3, 3, 0.3, 0.3])
    np.savez("alarms.npz", x=x, y=is_anomaly)
    errors = np.hypot(x[:, 2], x[:, 3])
    return mannwhitneyu(errors[1::2], errors[::2]).statistic / 300**2


@pytest.mark.parametrize("task", ["segmentation", "own.py:pixels"])
@pytest.mark.parametrize("command", SCORING)
def test_a_segmenter_is_scored_by_a_named_metric(command, task, miou):
    options, healthy = SCORING[command]
    answer = run(
        f"{command} maps.npz --model own.py:segmenter --task {task} --metric miou --runs 2 {options}"
    )
    assert healthy(answer) == pytest.approx(miou)


@pytest.mark.parametrize("command", SCORING)
def test_an_autoencoder_is_scored_by_the_users_function(command, auroc):
    options, healthy = SCORING[command]
    own = "--model own.py:autoencoder --task own.py:residuals --metric own.py:auroc"
    answer = run(f"{command} alarms.npz {own} --runs 2 {options}")
    # The other commands score only the rows that they hold out.
    assert healthy(answer) == pytest.approx(auroc, abs=1e-6 if command == "sweep" else 0.04)


def test_assess_judges_by_the_task_and_says_that_the_metric_has_no_part(miou, auroc):
    dead = "--fault dead --exhaustive"
    answer = run(f"assess maps.npz --model own.py:segmenter --task segmentation --metric miou {dead}")
    # Of nine links, two turn a class into class 0, which between them spoils three pixels of six.
    assert (answer["sdc"]["value"], answer["accuracy_lost"]["value"]) == pytest.approx((2 / 9, 3 / 6 / 9))
    assert any("miou" in sentence for sentence in answer["assumptions"])

    own = "--model own.py:autoencoder --task own.py:residuals --metric own.py:auroc"
    moved = np.abs(np.load("alarms.npz")["x"][:, :2]) > 0.5  # Two of the 16 links carry each of these.
    assert run(f"assess alarms.npz {own} {dead}")["sdc"]["value"] == pytest.approx(moved.mean() / 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task segmenting", "Choose from: classification"),
        ("--task own.py:segmenter", "Unknown task"),
        ("--task own.py:nothing", "own.py:nothing"),
        ("--task segmentation --metric iou", "auroc, f1, miou"),
        ("--task own.py:pixels --tolerance 1", "not both"),
    ],
)
def test_a_bad_task_or_metric_is_named(options, message, miou):
    with pytest.raises(outlast.InputError, match=message):
        run(f"sweep maps.npz --model own.py:segmenter {options}")


def test_a_prediction_may_go_with_the_name_of_a_task():
    x = np.random.default_rng(0).normal(size=(40, 4))
    said = runpy.run_path("own.py")["autoencoder"]()(torch.tensor(x).float()) > 0.5
    np.savez("tags.npz", x=x, y=said)
    line = "sweep tags.npz --model own.py:autoencoder --task multilabel --prediction probability --rates 0"
    assert run(line)["healthy"] == 1


@pytest.mark.parametrize(("decimals", "task"), [(3, ""), (0, "--task regression")])
def test_a_regression_table_needs_no_model(decimals, task):
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 2)), columns=["a", "b"])
    table.assign(load=(2 * table["a"] - table["b"]).round(decimals)).to_csv("loads.csv", index=False)
    answer = run(f"sweep loads.csv {task} --fault dead --rates 0.9 --runs 2")
    assert answer["settings"]["score"] == "R²"
    assert answer["healthy"] > 0.9 > answer["rates"][0]["mean"]
    answer = run(f"assess loads.csv {task} --tolerance 1 --bits 0,30 --exhaustive")
    assert {row["bit"]: row["sdc"] > 0 for row in answer["by_bit"]} == {0: False, 30: True}
    with pytest.raises(outlast.InputError, match="tolerance"):
        run(f"assess loads.csv {task}")
