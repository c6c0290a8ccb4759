import json

import pytest
import torch
import typer
from typer.testing import CliRunner

import outlast
from outlast.cli.harden import harden

app = typer.Typer()
app.command()(harden)


def run(*words):
    words = [*map(str, words), "--runs", "16", "--workers", "1", "--json"]
    return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


def test_it_writes_a_model_that_loads_and_can_be_fitted_to_a_chip(tmp_path):
    answer = run("iris", "--fault", "bitflip", "--fraction", 0.01, "--out", tmp_path / "first")
    assert answer["methods"][0] == "spare-bits"
    assert answer["after"]["damaged"]["value"] > answer["before"]["damaged"]["high"]
    file = tmp_path / "first" / "model.safetensors"
    model = outlast.load(file)
    assert outlast.scrub(model) == 0

    chip = outlast.Wear("dead", when=outlast.Exactly(fraction=0.6)).sample(model)
    chip.save(tmp_path / "chip.csv")
    answer = run("iris", "--model", file, "--chip", tmp_path / "chip.csv", "--out", tmp_path / "second")
    assert answer["methods"] == ["retrain"]
    fitted, x = outlast.load(tmp_path / "second" / "model.safetensors"), torch.rand(5, 4)
    healthy = fitted(x)
    with outlast.damage(fitted, chip):
        assert torch.equal(fitted(x), healthy)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ([], "what to harden against"),
        (["--chip", "chip.csv", "--fraction", 0.1], "cannot go with"),
        (["--fraction", 0.1, "--methods", "luck"], "Unknown method"),
    ],
)
def test_bad_options_are_named(words, cause):
    with pytest.raises(outlast.InputError, match=cause):
        run(*words)
