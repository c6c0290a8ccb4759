import json

import pytest
import typer
from typer.testing import CliRunner

import outlast
from outlast.cli.assess import assess, sweep

app = typer.Typer()
app.command()(assess)
app.command()(sweep)


def run(*words):
    words = [*map(str, words), "--workers", "1", "--json"]
    return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


def test_assess_trains_a_network_when_given_none_and_finds_the_exponent(tmp_path):
    answer = run("assess", "iris", "--bits", "0-2,30", "--exhaustive", "--out", tmp_path)
    assert {row["bit"]: row["sdc"] > 0 for row in answer["by_bit"]} == {
        0: False,
        1: False,
        2: False,
        30: True,
    }
    assert 0 < answer["accuracy_lost"]["value"] <= answer["sdc"]["value"] < answer["any_input"]["value"]


def test_sweep(tmp_path):
    answer = run("sweep", "iris", "--fault", "dead", "--rates", "0.01,0.9", "--runs", 6, "--out", tmp_path)
    assert answer["rates"][0]["mean"] > 0.85 > answer["rates"][1]["mean"]


@pytest.mark.parametrize(
    ("words", "fault"),
    [
        (("--burst", "1:3,2:1", "--interleave", 4), outlast.Burst({1: 0.75, 2: 0.25}, 4)),
        (("--fault", "burst", "--interleave", 2), outlast.Burst({1: 90, 2: 9, 3: 1}, 2)),
        (("--fault", "dead", "--block", "row"), outlast.Block("dead", (1, None))),
        (
            ("--bits", 30, "--block", "2x4", "--on", "activations"),
            outlast.Block(outlast.BitFlip([30]), (2, 4)),
        ),
    ],
)
def test_options_make_bursts_and_blocks(words, fault, tmp_path):
    assert run("assess", "iris", *words, "--budget", 50, "--out", tmp_path)["settings"]["fault"] == repr(
        fault
    )


@pytest.mark.parametrize(
    "words",
    [
        ("assess", "--burst", "two"),
        ("assess", "--block", "3"),
        ("sweep", "--interleave", "2"),
        ("assess", "--bits", "top"),
        ("assess", "--fault", "dead", "--bits", "3"),
        ("sweep", "--rates", "1%"),
    ],
)
def test_a_bad_option_is_named(words):
    with pytest.raises(outlast.InputError, match=words[-2]):
        run(*words)
