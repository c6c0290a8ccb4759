"""What a release wrote opens in every later one, and gives the outputs that it gave then."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import outlast

FOLDER = Path(__file__).with_name("format-1")
EXPECTED = load_file(FOLDER / "expected.safetensors")
X = EXPECTED["x"]
PROTECTED = ["spare-bits", "secded+scrub", "guard-weights", "guard-activations"]


def dense(*ending):
    return nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3), *ending).eval()


HEALED = {
    "logits": lambda: outlast.Cluster([dense(), dense()], "weighted"),
    "probabilities": lambda: dense(nn.Softmax(-1)),
    "multilabel": dense,
    "regression": dense,
    "flat": lambda: nn.Sequential(nn.Linear(4, 1), nn.Flatten(0)),
    "paper": lambda: outlast.Cluster([dense(), dense()]),
    "paper-backprop": lambda: outlast.Cluster([dense(), dense()]),
}


def model(name):
    return outlast.load(FOLDER / f"model-{name}.safetensors")


def healer(name):
    rule = outlast.Backprop(0.05, 0.5) if name == "paper-backprop" else None
    return outlast.Healer.load(FOLDER / f"healer-{name}.safetensors", HEALED[name](), rule)


@pytest.mark.parametrize("name", ["plain", "cluster", "regression-cluster", *PROTECTED])
def test_a_model_gives_its_outputs(name):
    torch.testing.assert_close(model(name)(X[:16]), EXPECTED[f"model-{name}"])


@pytest.mark.parametrize("name", PROTECTED[:2])
def test_a_coded_model_still_holds_its_one_error(name):
    assert outlast.scrub(model(name)) == 1


def test_a_cluster_remembers_its_classes():
    assert outlast.load_data("iris", target="none", model=model("cluster")).classes[0] == "setosa"


def test_a_hugging_face_model_gives_its_outputs():
    torch.testing.assert_close(
        model("transformers")(EXPECTED["tokens"]).logits, EXPECTED["model-transformers"]
    )


@pytest.mark.parametrize("name", HEALED)
def test_a_healer_gives_its_outputs_and_carries_on(name):
    resumed = healer(name)
    assert resumed.work.served == 192
    torch.testing.assert_close(before := resumed.answer(X[:16]), EXPECTED[f"healer-{name}"])
    for _ in range(200):
        resumed(X[:64])
    if "paper" in name:  # It keeps no record of the healthy outputs, and only brings its members together.
        first, second = (member(X) for member in resumed.cluster.members)
        assert not torch.equal(resumed.answer(X[:16]), before)
        assert (first.softmax(1) - second.softmax(1)).abs().mean() < 0.05
    else:
        errors = [each - EXPECTED[f"healer-{name}-healthy"] for each in (before, resumed.answer(X[:16]))]
        if name == "logits":  # A shift of all classes changes nothing.
            errors = [each - each.mean(1, keepdim=True) for each in errors]
        assert errors[1].norm() < errors[0].norm() / 2


def test_a_schedule_does_its_damage():
    plain = model("plain")
    with outlast.damage(plain, outlast.Schedule.load(FOLDER / "schedule.csv")) as damaged:
        damaged.advance(100)
        torch.testing.assert_close(plain(X[:16]), EXPECTED["schedule"])


def test_a_result_has_the_same_keys_and_figures_today():
    stored = json.loads((FOLDER / "result.json").read_text("utf-8"))
    today = json.loads(outlast.assess(model("plain"), X, "dead", exhaustive=True).to_json())
    assert today.keys() >= stored.keys()
    assert today["settings"].keys() >= stored["settings"].keys()
    assert (today["format_version"], today["pairs"]) == (stored["format_version"], stored["pairs"])
    assert today["sdc"] == pytest.approx(stored["sdc"])
