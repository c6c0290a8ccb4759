import json

import pandas as pd
import pytest
import torch
import typer
from typer.testing import CliRunner

import outlast
from outlast.cli import reproduce as command
from outlast.papers.reproduce import reproduce
from outlast.papers.reproduction import means

app = typer.Typer()
app.command()(command.reproduce)


@pytest.mark.slow
def test_the_command_gives_the_calls_answer_whatever_the_workers(tmp_path):
    words = ["ghosh-tanaka", "--runs", "20", "--seed", "3", "--steepness", "0.5", "--workers", "2", "--json"]
    answer = json.loads(
        CliRunner().invoke(app, [*words, "--out", str(tmp_path)], catch_exceptions=False).stdout
    )
    assert list(answer["means"]) == ["usual", "learning_2", "learning_4", "testing_2", "testing_4"]
    assert len(answer["tables"]["summary"]) == 60
    assert "Ghosh and Tanaka" in (tmp_path / "report.html").read_text()

    random_state = torch.get_rng_state()
    called = reproduce("ghosh-tanaka", runs=20, seed=3, steepness=0.5, jobs=outlast.Jobs(1))
    assert called.to_dict()["means"] == answer["means"]
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(
    ("paper", "settings", "cause"),
    [
        ("ghosh", {}, "Choose from: ghosh-tanaka, lincoln-skrzypek"),
        ("ghosh-tanaka", {"runs": 3}, "at least 8"),
        ("ghosh-tanaka", {"runs": 10**12}, "records of 1,000,000,000,000 runs"),
        ("lincoln-skrzypek", {"seed": -1}, "seed"),
        ("lincoln-skrzypek", {"steepness": 0}, "steepness must be between"),
    ],
)
def test_bad_settings_are_named(paper, settings, cause):
    with pytest.raises(outlast.InputError, match=cause):
        reproduce(paper, **settings)


def test_intervals_count_runs_and_not_rows():
    table = pd.DataFrame({"arm": [*"zzzzaaaa"], "run": [0, 0, 1, 1] * 2, "score": [0, 2, 3, 3, 5, 5, 5, 5]})
    found = means(table, ["arm"], "score")
    assert found.loc["z"].tolist() == pytest.approx([2, 2 - 12.706, 2 + 12.706], abs=1e-3)
    assert found.loc["a"].tolist() == [5, 5, 5]
