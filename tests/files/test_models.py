import importlib
import pickle
import sys

import pytest
import torch
from safetensors.torch import save_model
from torch import nn

from outlast import InputError
from outlast.files.models import as_device, load_model
from outlast.jobs.shipping import pack, unpack

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
import torch
from sizes_beside_it import WIDTH

@dataclass
class Options:
    width: int = WIDTH

class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (torch.nn.Linear(Options().width, WIDTH) for _ in range(2))
        self.second.weight = self.first.weight

def broken():
    return 1 / 0

def number():
    return 3

if __name__ == "__main__":
    raise SystemExit("trained for a week")
"""


@pytest.fixture(autouse=True)
def _code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "tied_network.py").write_text(SOURCE)
    (tmp_path / "sizes_beside_it.py").write_text("WIDTH = 3")


def trained():
    model = load_model("tied_network.py:Tied")
    for parameter in model.parameters():
        parameter.data += 1
    return model


BESIDE = """
import {name}, torch

class Scaled(torch.nn.Module):
    def forward(self, x):
        return x * {name}.FACTOR
"""


@pytest.mark.parametrize("name", ["random", "json", "colorsys", "numpy"])
def test_a_file_beside_the_model_comes_first_as_under_python(tmp_path, name):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / f"{name}.py").write_text("FACTOR = 7")
    (tmp_path / "code" / "network.py").write_text(BESIDE.format(name=name))
    before = sys.modules.get(name)
    model = load_model("code/network.py:Scaled")
    assert model(1) == unpack(pack(model))(1) == 7
    assert sys.modules.get(name) is before
    assert not hasattr(importlib.import_module(name), "FACTOR")


def test_two_models_each_get_their_own_neighbour(tmp_path):
    for factor in "23":
        (tmp_path / factor).mkdir()
        (tmp_path / factor / "factor_beside_it.py").write_text(f"FACTOR = {factor}")
        (tmp_path / factor / "network.py").write_text(BESIDE.format(name="factor_beside_it"))
    assert [load_model(f"{factor}/network.py:Scaled")(1) for factor in "232"] == [2, 3, 2]


def test_a_file_and_a_module_give_the_same_model_every_time():
    generator = torch.get_rng_state()
    first, second = load_model("tied_network.py:Tied"), load_model("tied_network:Tied")
    torch.testing.assert_close(first.state_dict(), second.state_dict())
    assert not first.training
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("w.safetensors", save_model),
        ("w.pt", lambda model, path: torch.save(model.state_dict(), path)),
        ("w.ckpt", lambda model, path: torch.save({"epoch": 3, "state_dict": model.state_dict()}, path)),
        ("w.pth", lambda model, path: torch.save(model.state_dict(prefix="module."), path)),
    ],
)
def test_weights_load(name, write):
    write(trained(), name)
    torch.testing.assert_close(load_model("tied_network.py:Tied", name).state_dict(), trained().state_dict())


def test_nothing_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return open, ("ran", "w")

    torch.save({"first.weight": Marker()}, "zipped.pt")
    (tmp_path / "bare.pt").write_bytes(pickle.dumps(Marker(), 2))
    for name in ("zipped.pt", "bare.pt"):
        with pytest.raises(InputError, match="pickled objects"):
            load_model("tied_network.py:Tied", name)
        with pytest.raises(InputError, match="does not describe a network"):
            load_model(name)
    assert not (tmp_path / "ran").exists()


def test_weights_that_do_not_fit_are_refused():
    state = trained().state_dict()
    for other, cause in [
        ({**state, "third.bias": torch.ones(1)}, "no place for: third.bias"),
        ({name: value for name, value in state.items() if name != "first.bias"}, "lacks: first.bias"),
        ({**state, "first.bias": torch.ones(9)}, "size mismatch for first.bias"),
        (torch.ones(1), "not hold a state dict"),
    ]:
        torch.save(other, "w.pt")
        with pytest.raises(InputError, match=cause):
            load_model("tied_network.py:Tied", "w.pt")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("tied_network.py", "names no model"),
        ("absent.py:f", "no file absent.py"),
        ("absent.module:f", "No module named 'absent'"),
        ("tied_network.py:absent", "no attribute 'absent'"),
        ("tied_network.py:broken", r"ZeroDivisionError at .*tied_network\.py:\d+"),
        ("tied_network.py:number", "gave int"),
    ],
)
def test_bad_specs_are_refused(spec, cause):
    with pytest.raises(InputError, match=cause):
        load_model(spec)


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "meta"])
def test_an_absent_device_is_refused(name):
    with pytest.raises(InputError, match=f"device '{name}'"):
        as_device(name)


def test_a_library_class_is_a_function_too():
    assert isinstance(load_model("torch.nn:Identity"), nn.Identity)
