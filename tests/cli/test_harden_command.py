import json

import pytest
import torch
import typer
from safetensors.torch import load_file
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


def test_a_testers_map_of_cells_gives_the_levels_to_write(tmp_path):
    torch.manual_seed(0)
    outlast.save(torch.nn.Sequential(torch.nn.Linear(4, 3)), file := tmp_path / "float.safetensors")
    (chip := tmp_path / "map.csv").write_text("Layer,Row,Column,Stuck\n0,3,0,On\n0,2,5,off\n0,1,2,0.4\n")
    words = "iris", "--model", file, "--levels", 16, "--chip", chip, "--methods", "compensate"
    assert run(*words, "--out", tmp_path / "out")["after"]["storage_bytes"] == 12 + 2 * 12 + 4 + 3 + 3
    levels = load_file(tmp_path / "out" / "cells.safetensors")["0.crossbar.levels"]
    assert levels[[3, 2, 1], [0, 5, 2]].tolist() == [15, 0, 6]
    assert torch.equal((15 * outlast.load(tmp_path / "out")[0].crossbar.cells).round(), levels.float())
    for row, cause in (
        ("0,4,0,on", r"\(4, 0\) is outside"),
        ("1,0,0,on", "It has: 0"),
        ("0,0,0,up", "stuck = up"),
    ):
        chip.write_text(f"layer,row,column,stuck\n{row}\n")
        with pytest.raises(outlast.InputError, match=cause):
            run(*words, "--out", tmp_path / row)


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
